"""The handcrafted frame features of the thesis (sections 2.2 and 4.2.2), all computed from one FFT."""

from dataclasses import dataclass

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.spectrum import Frames, FrontEnd

MFCC_COUNT = 13
ROLLOFF_FRACTION = 0.85
HANDCRAFTED_FEATURE_NAMES = (
    *(f"mfcc{index}" for index in range(MFCC_COUNT)),
    *("zcr", "centroid", "rolloff", "flux"),
    *(f"chroma{index}" for index in range(12)),
    *("rms", "low_energy"),
)


@dataclass(frozen=True, eq=False)
class FilterBanks:
    """Filter matrices. They are stored in the model, so inference does not depend on librosa or on its version."""

    front_end: FrontEnd
    mel: Floats
    """(bins, mel bands)"""
    cosines: Floats
    """(mel bands, MFCC_COUNT): the DCT basis."""
    chroma: Floats
    """(bins, 12)"""


class HandcraftedFeatureExtractor:
    """Computes HANDCRAFTED_FEATURE_NAMES for each frame of one stream."""

    def __init__(self, filters: FilterBanks) -> None:
        self._filters = filters
        self._frequencies_hz = np.fft.rfftfreq(filters.front_end.frame_samples, 1 / SAMPLE_RATE).astype(np.float32)
        self._previous_spectrum = np.zeros((1, len(self._frequencies_hz)), np.float32)

    def _sum_frames(self, values: Floats, frame_length: int, shape: tuple[int, ...]) -> Floats:
        frames = np.lib.stride_tricks.sliding_window_view(values, frame_length)[:: self._filters.front_end.hop_samples]
        return np.asarray(frames.sum(axis=1)).reshape(shape)

    def push(self, frames: Frames) -> Floats:
        """Return (seconds, frames per second, len(HANDCRAFTED_FEATURE_NAMES))."""
        magnitude, frame_samples = frames.magnitude, self._filters.front_end.frame_samples
        shape = magnitude.shape[:2]
        power = magnitude**2
        mfcc = 10 * np.log10(np.maximum(power @ self._filters.mel, 1e-10)) @ self._filters.cosines
        chroma = power @ self._filters.chroma
        chroma /= np.maximum(chroma.max(axis=2, keepdims=True), 1e-20)

        cumulative = magnitude.cumsum(axis=2)
        total = cumulative[..., -1]
        centroid = magnitude @ self._frequencies_hz / np.maximum(total, 1e-20)
        rolloff = self._frequencies_hz[(cumulative >= ROLLOFF_FRACTION * total[..., None]).argmax(axis=2)]
        spectra = magnitude.reshape(-1, len(self._frequencies_hz))
        flux = np.abs(np.diff(spectra, axis=0, prepend=self._previous_spectrum)).sum(axis=1).reshape(shape)
        self._previous_spectrum = spectra[-1:].copy()

        zcr = self._sum_frames(np.diff(frames.signal < 0).astype(np.float32), frame_samples - 1, shape) / frame_samples
        rms = np.sqrt(self._sum_frames(frames.signal**2, frame_samples, shape) / frame_samples)
        low_energy = rms < rms.mean(axis=1, keepdims=True)
        return np.dstack([mfcc, zcr, centroid, rolloff, flux, chroma, rms, low_energy])
