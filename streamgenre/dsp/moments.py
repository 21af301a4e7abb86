"""Mergeable Gaussian statistics.

Frames are reduced once to each second's mean and variance. A window or a segment pools those, so a frame costs O(1).
Nothing is subtracted from a running total, so rounding error does not accumulate over a long stream.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Floats


class Moments(NamedTuple):
    """Statistics of intervals of audio. `seconds`, their weight, has shape (...); the others (..., features)."""

    seconds: Floats
    mean: Floats
    variance: Floats

    @classmethod
    def from_frames(cls, frames: Floats) -> "Moments":
        """Reduce (seconds, frames per second, features) to one row for each second."""
        return cls(np.ones(len(frames)), frames.mean(axis=1, dtype=np.float64), frames.var(axis=1, dtype=np.float64))

    @classmethod
    def concatenate(cls, parts: Sequence["Moments"]) -> "Moments":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate(field) for field in zip(*parts, strict=True)))

    def select_rows(self, index: slice | np.ndarray) -> "Moments":
        return Moments(self.seconds[index], self.mean[index], self.variance[index])

    def pool_last_axis(self) -> "Moments":
        """Merge along the last axis of `seconds`. Rows with 0 seconds have no weight."""
        seconds = self.seconds.sum(axis=-1)
        weights = (self.seconds / np.maximum(seconds, 1e-9)[..., None])[..., None]
        mean = (weights * self.mean).sum(axis=-2)
        variance = (weights * (self.variance + (self.mean - mean[..., None, :]) ** 2)).sum(axis=-2)
        return Moments(seconds, mean, variance)

    def merge_rows(self) -> "Moments":
        """Merge all rows into one."""
        return self.select_rows(np.arange(len(self.seconds))[None]).pool_last_axis()


class TextureWindow:
    """A sliding window: the moments of the last `window_s` seconds, for every second of a stream."""

    def __init__(self, window_s: int) -> None:
        self._window_s = window_s
        self._history: Moments | None = None

    def push(self, seconds: Moments) -> Moments:
        """Add one row per second. Return the moments of the window that ends with each row."""
        if self._window_s == 1:
            return seconds
        if self._history is None:
            self._history = Moments(*(np.zeros((self._window_s - 1, *field.shape[1:])) for field in seconds))
        buffered = Moments.concatenate([self._history, seconds])
        row_count = len(seconds.seconds)
        self._history = buffered.select_rows(np.arange(row_count, row_count + self._window_s - 1))
        return buffered.select_rows(np.arange(row_count)[:, None] + np.arange(self._window_s)).pool_last_axis()
