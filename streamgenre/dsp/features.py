"""Combines the feature groups, and extracts each second's feature moments from audio."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.handcrafted import HANDCRAFTED_FEATURE_NAMES, FilterBanks, HandcraftedFeatureExtractor
from streamgenre.dsp.moments import Moments
from streamgenre.dsp.networks import Encoder, Tagger
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer, Frames, FrontEnd, compute_magnitudes

BATCH_S = 16
"""Seconds per batch: enough to amortize Python's overhead, few enough to fit in the CPU cache."""


@dataclass(frozen=True, eq=False)
class Features:
    """The feature groups that a model uses. The tagger requires the encoder."""

    encoder: Encoder | None = None
    filters: FilterBanks | None = None
    tagger: Tagger | None = None

    @property
    def encoder_width(self) -> int:
        return self.encoder.width if self.encoder else 0

    @property
    def width(self) -> int:
        handcrafted_width = 2 * len(HANDCRAFTED_FEATURE_NAMES) if self.filters else 0
        return self.encoder_width + handcrafted_width + (self.tagger.width if self.tagger else 0)

    @property
    def front_ends(self) -> dict[str, FrontEnd]:
        groups = {"encoder": self.encoder, "handmade": self.filters, "tagger": self.tagger}
        return {name: group.front_end for name, group in groups.items() if group}

    @cached_property
    def identity(self) -> str:
        """A hash of the feature space: models with the same identity compute the same vectors."""
        digest = hashlib.sha256(self.encoder.onnx if self.encoder else b"")
        if self.filters:
            digest.update(b"".join(map(bytes, (self.filters.mel, self.filters.cosines, self.filters.chroma))))
        if self.tagger:
            digest.update(self.tagger.onnx + bytes(self.tagger.estimate_weights))
        return digest.hexdigest()[:16]

    def compute_texture(self, moments: Moments) -> Floats:
        """Return the leading columns of the vectors: all means, then the handcrafted features' standard deviations.

        The encoder's deviations are omitted: at one frame per second they reflect an interval's length more than its
        audio.
        """
        if not self.filters:
            return moments.mean
        return np.concatenate([moments.mean, np.sqrt(moments.variance[:, self.encoder_width :])], axis=1)

    def compute_vectors(self, moments: Moments, tagger_residual: Floats | None = None) -> Floats:
        """Return the classifiers' input, (rows, width): the texture features, then the tagger's embedding.

        `tagger_residual` is the weighted mean of `PatchBuffer.run_tagger` over the audio, or None if it has no patch.
        """
        if not self.tagger:
            return self.compute_texture(moments)
        embedding = self.tagger.estimate_embedding(moments.mean[:, : self.encoder_width])
        if tagger_residual is not None:
            embedding += tagger_residual
        return np.concatenate([self.compute_texture(moments), embedding], axis=1)


class ExtractedFeatures(NamedTuple):
    """The extractor's output, with one row per second."""

    moments: Moments
    level_db: Floats
    """In dBFS."""
    magnitude: Floats
    """(seconds, frames per second, bins), for frames of FRAME_SAMPLES."""


class FeatureExtractor:
    """Extracts the features of one stream. Seconds below `silence_db` get a weight of 0."""

    def __init__(self, features: Features, silence_db: float) -> None:
        self._encoder = features.encoder
        self._silence_db = silence_db
        self._framer = Framer(FRAME_SAMPLES)
        self._encoder_state = features.encoder.create_initial_state() if features.encoder else []
        self._handcrafted = HandcraftedFeatureExtractor(features.filters) if features.filters else None
        self._handcrafted_framer = None
        if features.filters and features.filters.front_end.frame_samples != FRAME_SAMPLES:
            self._handcrafted_framer = Framer(features.filters.front_end.frame_samples)

    def push(self, seconds: Floats) -> ExtractedFeatures:
        """Process (seconds, SAMPLE_RATE) samples. At most BATCH_S seconds at a time is fastest."""
        return self.push_batch([self], seconds[None])[0]

    @staticmethod
    def push_batch(extractors: Sequence["FeatureExtractor"], samples: Floats) -> list[ExtractedFeatures]:
        """Process (streams, seconds, SAMPLE_RATE) in one batch. All `extractors` must have the same features."""
        encoder = extractors[0]._encoder
        if encoder and len(extractors) > 1 and not encoder.supports_batching:
            return [extractor.push(seconds) for extractor, seconds in zip(extractors, samples, strict=True)]
        signals = np.array(
            [extractor._framer.prepend_overlap(seconds) for extractor, seconds in zip(extractors, samples, strict=True)]
        )
        magnitude = compute_magnitudes(signals, FRAME_SAMPLES)
        centred = samples - samples.sum(axis=2, keepdims=True) / SAMPLE_RATE
        level_db = 10 * np.log10(np.vecdot(centred, centred).astype(float) / SAMPLE_RATE + 1e-12)
        encoded = (
            encoder.encode_spectra(magnitude, [extractor._encoder_state for extractor in extractors])
            if encoder
            else samples[..., :0]
        )
        return [
            extractor._assemble_features(
                samples[row], Frames(signals[row], magnitude[row]), encoded[row], level_db[row]
            )
            for row, extractor in enumerate(extractors)
        ]

    def _assemble_features(
        self, seconds: Floats, frames: Frames, encoded: Floats, level_db: Floats
    ) -> ExtractedFeatures:
        mean = encoded.astype(float)
        variance = _get_zeros(mean.shape)
        if self._handcrafted:
            handcrafted_frames = self._handcrafted_framer.push(seconds) if self._handcrafted_framer else frames
            handcrafted = Moments.from_frames(self._handcrafted.push(handcrafted_frames))
            mean = np.hstack([mean, handcrafted.mean])
            variance = np.hstack([variance, handcrafted.variance])
        audible = (level_db > self._silence_db).astype(float)
        return ExtractedFeatures(Moments(audible, mean, variance), level_db, frames.magnitude)


@lru_cache(maxsize=4 * BATCH_S)
def _get_zeros(shape: tuple[int, ...]) -> Floats:
    """Return a read-only broadcast array, for the variance of the encoder's single frame per second."""
    return np.broadcast_to(0.0, shape)
