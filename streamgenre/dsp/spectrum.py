"""Chunks audio into whole seconds, and computes their magnitude spectrograms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats

FRAME_SAMPLES = 512
"""The frame size for the networks, the anomaly detector and the boundary detector."""


class OneSecondChunker:
    """Regroups one stream's blocks, of any size, into whole seconds."""

    def __init__(self) -> None:
        self.remainder: Floats = np.zeros(0, np.float32)
        """The samples of the incomplete last second."""

    def push(self, blocks: Sequence[Floats]) -> Floats:
        """Return the completed (seconds, SAMPLE_RATE), which may have no rows."""
        samples = np.concatenate([self.remainder, *blocks])
        whole_sample_count = len(samples) // SAMPLE_RATE * SAMPLE_RATE
        self.remainder = samples[whole_sample_count:].copy()
        return samples[:whole_sample_count].reshape(-1, SAMPLE_RATE)


def get_hop_samples(frame_samples: int) -> int:
    """Return a hop of about half a frame that divides SAMPLE_RATE, so every second has the same frame count."""
    return next((hop for hop in (125, 250, 500, 1000) if frame_samples < 3 * hop), 2000)


@dataclass(frozen=True)
class FrontEnd:
    """The preprocessing that a feature group requires. A model with an unsupported front end is rejected."""

    sample_rate: int
    frame_samples: int
    hop_samples: int
    input: str
    """The representation of each frame: `magnitude` or `mel power`."""

    @classmethod
    def from_frame_size(cls, frame_samples: int, input: str = "magnitude") -> "FrontEnd":
        """Return the supported front end for `frame_samples`."""
        return cls(SAMPLE_RATE, frame_samples, get_hop_samples(frame_samples), input)


class Frames(NamedTuple):
    """Whole seconds of framed audio. Frame i ends with hop i, so there is no lookahead."""

    signal: Floats
    """(overlap + seconds * SAMPLE_RATE,): the samples, preceded by the first frame's overlap with earlier audio."""
    magnitude: Floats
    """(seconds, frames per second, bins), computed with a periodic Hann window."""


@cache
def _make_scaled_window(frame_samples: int) -> Floats:
    # NumPy's FFT stays in float32, which is 7 times faster, only if it normalizes. This scale cancels that.
    return (np.hanning(frame_samples + 1)[:-1] * frame_samples).astype(np.float32)


def compute_magnitudes(signals: Floats, frame_samples: int) -> Floats:
    """Convert (..., samples) from `Framer.prepend_overlap` to (..., seconds, frames per second, bins)."""
    hop_samples = get_hop_samples(frame_samples)
    frames = np.lib.stride_tricks.sliding_window_view(signals, frame_samples, axis=-1)[..., ::hop_samples, :]
    magnitude = np.abs(np.fft.rfft(frames * _make_scaled_window(frame_samples), norm="forward"))
    return np.asarray(magnitude.reshape(*signals.shape[:-1], -1, SAMPLE_RATE // hop_samples, magnitude.shape[-1]))


def compute_mean_spectra(magnitude: Floats) -> Floats:
    """Average (seconds, frames per second, bins) over its frames. A matrix product is faster than `mean`."""
    frame_count = magnitude.shape[1]
    return np.full(frame_count, 1 / frame_count, np.float32) @ magnitude


class Framer:
    """Splits one stream into overlapping frames. The start is padded with zeros."""

    def __init__(self, frame_samples: int) -> None:
        self.frame_samples = frame_samples
        self.hop_samples = get_hop_samples(frame_samples)
        self._overlap = np.zeros(frame_samples - self.hop_samples, np.float32)

    def prepend_overlap(self, seconds: Floats) -> Floats:
        """Flatten the next (seconds, SAMPLE_RATE), and prepend its first frame's overlap with earlier audio."""
        signal = np.concatenate([self._overlap, seconds.ravel()])
        self._overlap = signal[-len(self._overlap) :].copy()
        return signal

    def push(self, seconds: Floats) -> Frames:
        """Frame the next (seconds, SAMPLE_RATE)."""
        signal = self.prepend_overlap(seconds)
        return Frames(signal, compute_magnitudes(signal, self.frame_samples))
