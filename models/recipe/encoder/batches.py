"""Samples training batches from the rendered excerpts, with cheap augmentations on mel frames.

A batch holds, in order: MUSIC_CROP_COUNT crops of augmented music, degraded copies of the first DEGRADED_CROP_COUNT of
those, and KIND_CROP_COUNT crops that train only the kind head.

The targets have the names of the student's heads. From musicnn: `tags`, `embedding` and `detail` (its feature maps).
From YAMNet: `genres`, `logits` (of all its music classes) and `sound` (its embedding).
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from recipe.encoder.excerpts import CROP_S
from recipe.encoder.network import KINDS
from recipe.kinds.sounds import EXCERPT_S
from recipe.mel import BAND_COUNT, FRAMES_PER_S
from recipe.musicnn import PATCH_FRAMES, Musicnn
from recipe.shards import read_shards
from streamgenre.arrays import Bools, Floats
from streamgenre.model.scorers import sigmoid

CROP_FRAMES = CROP_S * FRAMES_PER_S
MUSIC_CROP_COUNT = 24
"""Music that is mixed, stretched and shifted. musicnn's targets are recomputed for it."""
DEGRADED_CROP_COUNT = 12
DISTILLED_CROP_COUNT = MUSIC_CROP_COUNT + DEGRADED_CROP_COUNT
"""The crops that have teacher targets."""
KIND_CROP_COUNT = 10
"""Speech, noise, singing, and transitions between those and music."""

YAMNET_SPEECH_COLUMN, YAMNET_MUSIC_COLUMN = 0, 132
YAMNET_MUSIC_CLASS_COLUMNS = np.r_[24:33, 132:277]
YAMNET_GENRE_COLUMNS = np.r_[211:261, 269]
MUSIC, SPEECH, NOISE = range(len(KINDS))
UNKNOWN_KIND = -1


class Crop(NamedTuple):
    """CROP_S seconds of music, with its targets."""

    mels: Floats
    """(1 or 2, frames, bands): the clean frames and, if requested, the degraded ones."""
    targets: dict[str, Floats]
    """For each of its two patches."""
    kind: int


class Batch(NamedTuple):
    """The crops of one training step."""

    mel: Tensor
    targets: dict[str, Tensor]
    """For each patch of the first DISTILLED_CROP_COUNT crops."""
    feature_maps: Tensor
    """musicnn's, for each second of those crops."""
    kinds: Tensor
    """For each second of every crop. May be UNKNOWN_KIND."""


def _fit_scaler(values: Floats) -> Callable[[Floats], Floats]:
    """Return a function that centres and scales halfway to unit variance, so that flat columns still count less."""
    mean, std = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
    scale = np.sqrt(std * std.mean()) + 1e-3
    return lambda values: (values - mean) / scale


def _average_by_patch(values: Floats) -> Floats:
    """Reduce (excerpts, seconds, width) to (excerpts, 3 s patches, width)."""
    return np.asarray(values.reshape(len(values), -1, 3, values.shape[-1]).mean(axis=2, dtype=np.float32))


def _compute_yamnet_targets(music: dict[str, Floats]) -> dict[str, Floats]:
    logits = _average_by_patch(np.maximum(music["logits"][..., YAMNET_MUSIC_CLASS_COLUMNS], -12))
    embeddings = np.sqrt(_average_by_patch(music["sound"]))
    return {
        "genres": _average_by_patch(np.sqrt(sigmoid(music["logits"][..., YAMNET_GENRE_COLUMNS].astype(np.float32)))),
        "logits": _fit_scaler(logits)(logits),
        "sound": _fit_scaler(embeddings)(embeddings),
    }


def detect_spoken_excerpts(yamnet_logits: Floats) -> Bools:
    """Return which excerpts of music, (excerpts, seconds, classes), are comedy records or spoken introductions."""
    scores = sigmoid(yamnet_logits[..., [YAMNET_SPEECH_COLUMN, YAMNET_MUSIC_COLUMN]].astype(np.float32))
    speech_scores, music_scores = scores.mean(axis=1).T
    return (speech_scores > 0.6) & (music_scores < 0.15)


def _add_powers(first_mel: Floats, second_mel: Floats) -> Floats:
    """Mix two arrays of mel amplitudes as uncorrelated signals."""
    return np.sqrt(first_mel * first_mel + second_mel * second_mel)


def _shift_bands(mel: Floats, rng: Generator) -> Floats:
    """Shift up or down by at most two bands."""
    return mel[..., np.clip(np.arange(BAND_COUNT) + rng.binomial(4, 0.5) - 2, 0, BAND_COUNT - 1)]


def _apply_random_eq(mel: Floats, rng: Generator) -> Floats:
    """Apply a random smooth frequency response."""
    gain_db = np.interp(np.arange(BAND_COUNT), np.linspace(0, BAND_COUNT - 1, 6), rng.normal(0, 2, 6))
    return mel * (10 ** (gain_db / 20)).astype(np.float32)


class BatchSampler:
    """Holds the rendered excerpts in memory, and samples each step's batch from them."""

    def __init__(self, directory: Path, musicnn: Musicnn) -> None:
        self.music = read_shards(directory, "music")
        self._musicnn = musicnn
        self._scale_embedding = _fit_scaler(self.music["embedding"])
        sample_targets = self._compute_musicnn_targets(self.music["mel"][::100, :CROP_FRAMES])
        self._scale_feature_maps = _fit_scaler(sample_targets["detail"])
        self.targets = {"tags": self.music["tags"], "embedding": self._scale_embedding(self.music["embedding"])}
        """Each head's targets, as (excerpts, 3 s patches, width)."""
        self.targets |= _compute_yamnet_targets(self.music)
        self._other_mels = {name: read_shards(directory, name)["mel"] for name in ("speech", "noise", "singing")}
        is_spoken = detect_spoken_excerpts(self.music["logits"])
        self._kinds = np.where(is_spoken, UNKNOWN_KIND, MUSIC)
        strength = np.concatenate([self.targets[name].mean(axis=1) for name in ("tags", "genres")], axis=1) ** 2
        rarity = np.sqrt((strength / strength.mean(axis=0)).mean(axis=1))
        weights = np.clip(rarity, 0.6, 2) * ~self.music["held_out"].astype(bool) * np.where(is_spoken, 0.2, 1)
        self._cumulative_weights = np.cumsum(weights, dtype=float) / weights.sum(dtype=float)

    def _compute_musicnn_targets(self, mels: Floats) -> dict[str, Floats]:
        """Return musicnn's tags and embedding for each crop's two patches, and its feature maps for each second."""
        outputs = map(self._musicnn.run_at_reference_level, torch.from_numpy(mels).float().split(4))
        tags, embedding, feature_maps = (
            torch.cat(tensors).unflatten(0, (-1, 2)) for tensors in zip(*outputs, strict=True)
        )
        return {
            "tags": tags.numpy(),
            "embedding": self._scale_embedding(embedding.numpy()),
            "detail": feature_maps.unflatten(3, (-1, FRAMES_PER_S)).mean(4).mT.flatten(1, 2).numpy(),
        }

    def _sample_music(self, rng: Generator, stretch: float = 1.0, with_degraded: bool = False) -> Crop:
        """Crop a random excerpt, and interpolate its targets from the patches that the crop overlaps."""
        index = self._cumulative_weights.searchsorted(rng.random())
        frames = np.round(np.arange(CROP_FRAMES) * stretch).astype(int)
        start = rng.integers((CROP_S if with_degraded else EXCERPT_S) * FRAMES_PER_S - frames[-1])
        positions = np.clip(start / PATCH_FRAMES + (np.arange(2) + 0.5) * stretch - 0.5, 0, EXCERPT_S // 3 - 1)
        overlaps = np.maximum(1 - np.abs(positions[:, None] - np.arange(EXCERPT_S // 3)), 0).astype(np.float32)
        mels = np.stack([self.music[name][index, start + frames] for name in ("mel", "aired")[: 1 + with_degraded]])
        targets = {name: overlaps @ values[index] for name, values in self.targets.items()}
        return Crop(torch.from_numpy(mels).float().numpy(), targets, self._kinds[index])

    def _sample_augmented_music(self, rng: Generator, with_degraded: bool) -> Crop:
        """Stretch, shift, mix and equalise. YAMNet needs a waveform, so its targets are mixed as the crops are."""
        stretch = rng.uniform(0.87, 1.0 if with_degraded else 1.15) if rng.random() < 0.5 else 1.0
        mels, targets, kind = self._sample_music(rng, stretch, with_degraded)
        mels = _shift_bands(mels, rng)
        if rng.random() < (0.4 if with_degraded else 0.7):
            other_mels, other_targets, _ = self._sample_music(rng, with_degraded=with_degraded)
            weight = rng.uniform(0.1, 0.5)
            if rng.random() < 0.5:
                mels = mels ** (1 - weight) * other_mels**weight
            else:
                mels = _add_powers(mels * (1 - weight), other_mels * weight)
            targets = {name: targets[name] * (1 - weight) + other_targets[name] * weight for name in targets}
        return Crop(_apply_random_eq(mels, rng), targets, kind)

    def _sample_other_mel(self, category: str, rng: Generator) -> Floats:
        """Crop a random excerpt of `category`: speech, noise or singing."""
        excerpts = self._other_mels[category]
        start = rng.integers((EXCERPT_S - CROP_S) * FRAMES_PER_S + 1)
        return np.asarray(excerpts[rng.integers(len(excerpts)), start : start + CROP_FRAMES], np.float32)

    def _sample_single_kind(self, rng: Generator) -> tuple[Floats, int]:
        category = rng.choice(["speech", "bed", "outdoors", "noise", "singing"], p=[0.28, 0.32, 0.06, 0.24, 0.1])
        if category in ("bed", "outdoors"):
            background = self._sample_music(rng).mels[0] if category == "bed" else self._sample_other_mel("noise", rng)
            speech = self._sample_other_mel("speech", rng)
            return _add_powers(speech, background * 10 ** (-rng.uniform(5, 24) / 20)), SPEECH
        return self._sample_other_mel(category, rng), {"speech": SPEECH, "noise": NOISE, "singing": MUSIC}[category]

    def _sample_kind_crop(self, rng: Generator) -> tuple[Floats, Floats]:
        """Return a crop, which may cut or fade to or from music, and the kind of each of its seconds."""
        mel, kind = self._sample_single_kind(rng)
        if rng.random() < 0.6:
            return mel, np.full(CROP_S, kind)
        sides = [(mel, kind), (self._sample_music(rng).mels[0] * 10 ** rng.normal(0, 0.25), MUSIC)]
        (first_mel, first_kind), (second_mel, second_kind) = sides[:: rng.choice([1, -1])]
        boundary_frame = rng.uniform(FRAMES_PER_S, CROP_FRAMES - FRAMES_PER_S)
        fade = (np.arange(CROP_FRAMES) - boundary_frame) / rng.choice([1, 1, 32, 96]) + 0.5
        fade = np.clip(fade, 0, 1).astype(np.float32)[:, None]
        mean_fade = fade.reshape(CROP_S, -1).mean(axis=1)
        kinds = np.select([mean_fade < 0.3, mean_fade > 0.7], [first_kind, second_kind], UNKNOWN_KIND)
        return _add_powers(first_mel * (1 - fade), second_mel * fade), kinds

    def sample_batch(self, step: int) -> Batch:
        """Return the batch for `step`, which is also its seed."""
        rng = np.random.default_rng(step)
        crops = [self._sample_augmented_music(rng, index < DEGRADED_CROP_COUNT) for index in range(MUSIC_CROP_COUNT)]
        clean_mels = np.stack([crop.mels[0] for crop in crops])
        degraded_mels = [crop.mels[1] for crop in crops[:DEGRADED_CROP_COUNT]]
        targets = {name: np.stack([crop.targets[name] for crop in crops]) for name in self.targets}
        targets |= self._compute_musicnn_targets(clean_mels)
        feature_maps = self._scale_feature_maps(targets.pop("detail"))
        crop_indices = np.arange(DISTILLED_CROP_COUNT) % MUSIC_CROP_COUNT
        kind_crops = [self._sample_kind_crop(rng) for _ in range(KIND_CROP_COUNT)]
        kind_mels = [_apply_random_eq(_shift_bands(mel, rng), rng) for mel, _ in kind_crops]
        music_kinds = [[crops[index].kind] * CROP_S for index in crop_indices]
        return Batch(
            torch.from_numpy(np.concatenate([clean_mels, degraded_mels, kind_mels], dtype=np.float32)),
            {name: torch.from_numpy(values[crop_indices]) for name, values in targets.items()},
            torch.from_numpy(feature_maps[crop_indices]),
            torch.from_numpy(np.r_[music_kinds, [kinds for _, kinds in kind_crops]]),
        )
