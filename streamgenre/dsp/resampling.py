"""Downmixes audio of any sample rate and channel count, and resamples it to SAMPLE_RATE.

The filter is a Kaiser-windowed sinc of the same design as FFmpeg's. Unlike FFmpeg's and soxr's resamplers, it has no
per-stream state, and it is faster.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.errors import SourceError

CUTOFF = 0.97
"""The -6 dB frequency, as a fraction of the output's Nyquist frequency. The response is flat to 7 kHz."""
ZERO_CROSSINGS = 16
KAISER_BETA = 9
BAND_SAMPLES = 16
"""Output samples per weight matrix. A narrow matrix has few zeros, and BLAS starts no threads for it."""
BANDS_PER_STACK = 10
MAX_EXACT_RATE_HZ = 50_000
"""A higher rate is rounded to a multiple of 100 Hz, since the matrices for 700,001 Hz, say, would be huge."""

SUPPORTED_SAMPLE_RATES = range(1000, 768001)
MAX_AMPLITUDE = 1e6
"""Far above full scale, yet small enough that no power overflows float32."""
MIN_COHERENT_CORRELATION = 0.6
"""Channels above this absolute correlation carry the same signal. If it is negative, one is inverted."""

Channels = Floats | list[Floats]
"""(channels, samples), as one array or as a list of arrays."""


class SincResampler:
    """Resamples whole seconds from `rate` to SAMPLE_RATE. It is stateless, so streams share an instance."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._bandwidth = min(CUTOFF * SAMPLE_RATE / rate, 1)
        self.margin = 0 if rate == SAMPLE_RATE else math.ceil(ZERO_CROSSINGS / self._bandwidth)
        """The input samples of context required on each side of a second."""
        self._period_count = math.gcd(rate, 100)
        """How many times per second the input and output grids coincide. Every period uses the same weights."""
        self._band_step = BAND_SAMPLES * rate // SAMPLE_RATE
        """The input samples between the starts of consecutive bands."""
        first_outputs = (
            range(0, SAMPLE_RATE // self._period_count, BANDS_PER_STACK * BAND_SAMPLES) if self.margin else ()
        )
        self._stacks = [self._build_stack(first_output) for first_output in first_outputs]

    def _build_stack(self, first_output: int) -> tuple[int, Floats]:
        """Return the first input index for the stack at `first_output`, and its (bands, inputs, outputs) weights."""
        outputs = first_output + np.arange(BANDS_PER_STACK * BAND_SAMPLES).reshape(BANDS_PER_STACK, 1, BAND_SAMPLES)
        centres = outputs * self.rate / SAMPLE_RATE + self.margin
        first_input = int(centres.min()) - self.margin + 1
        starts = first_input + self._band_step * np.arange(BANDS_PER_STACK).reshape(-1, 1, 1)
        width = int(centres.max()) + self.margin + 1 - starts.max()
        distances = starts + np.arange(width)[:, None] - centres
        window_argument = np.maximum(1 - (distances / self.margin) ** 2, 0)
        weights = (
            np.sinc(distances * self._bandwidth) * np.i0(KAISER_BETA * np.sqrt(window_argument)) * (window_argument > 0)
        )
        return first_input, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    def resample_second(self, samples: Floats) -> Floats:
        """Resample one second, given as a contiguous float32 array that includes both margins."""
        if not self._stacks:
            return samples
        item_bytes = samples.itemsize
        strides = (self._band_step * item_bytes, self.rate // self._period_count * item_bytes, item_bytes)
        output = np.empty((self._period_count, len(self._stacks), BANDS_PER_STACK, BAND_SAMPLES), np.float32)
        for index, (first_input, weights) in enumerate(self._stacks):
            shape = (BANDS_PER_STACK, self._period_count, weights.shape[1])
            inputs: Floats = np.ndarray(shape, np.float32, samples, first_input * item_bytes, strides)
            np.matmul(inputs, weights, out=output[:, index].swapaxes(0, 1))
        return output.reshape(SAMPLE_RATE)

    def resample_tail(self, samples: Floats) -> Floats:
        """Resample the end of a stream, given with its leading margin only."""
        output_count = round((len(samples) - self.margin) * SAMPLE_RATE / self.rate)
        padded = np.pad(samples, (0, 2 * (self.rate + self.margin) - len(samples)))
        seconds = [
            self.resample_second(padded[: self.rate + 2 * self.margin]),
            self.resample_second(padded[self.rate :]),
        ]
        return np.concatenate(seconds)[:output_count]


@lru_cache(16)
def get_resampler(rate: int) -> SincResampler:
    return SincResampler(rate if rate <= MAX_EXACT_RATE_HZ else round(rate, -2))


def to_float(samples: NDArray[Any]) -> Floats:
    """Convert to float32, mapping an integer type's range to -1..1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    full_scale = 2.0 ** (8 * samples.dtype.itemsize - 1)
    scaled = np.multiply(samples, 1 / full_scale, dtype=np.float32)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _compute_energy(samples: Floats) -> float:
    return float(np.vdot(samples, samples))


def _detect_polarities(channels: list[Floats], energies: list[float]) -> list[bool]:
    """Return for each channel True to add it, or False to subtract it so that it does not cancel an earlier one."""
    polarities = [True]
    for index in range(1, len(channels)):
        correlations = [
            float(np.vdot(channels[index], channels[earlier_index]))
            / (math.sqrt(energies[index] * energies[earlier_index]) or 1)
            for earlier_index in range(index)
        ]
        strongest = max(correlations, key=abs)
        is_coherent = abs(strongest) > MIN_COHERENT_CORRELATION
        polarities.append(polarities[correlations.index(strongest)] == (strongest > 0) if is_coherent else True)
    return polarities


def _downmix(channels: list[Floats], output: Floats) -> None:
    """Average `channels` into `output`, correcting inverted polarity and zeroing NaN and out-of-range samples."""
    energies = [_compute_energy(channel) for channel in channels]
    if not sum(energies) <= MAX_AMPLITUDE**2 * len(channels) * len(output):
        channels = [np.where(np.abs(channel) <= MAX_AMPLITUDE, channel, 0) for channel in channels]
        energies = [_compute_energy(channel) for channel in channels]
    total = channels[0]
    for channel, is_positive in zip(channels[1:], _detect_polarities(channels, energies)[1:], strict=True):
        total = (np.add if is_positive else np.subtract)(total, channel, out=output)
    np.multiply(total, 1 / len(channels), out=output)


class MonoResampler:
    """Converts one stream, whose format may change, to mono blocks of one second at SAMPLE_RATE.

    It processes whole seconds, so the output does not depend on the input's block sizes.
    """

    def __init__(self) -> None:
        self._format = (0, 0)
        self._resampler: SincResampler | None = None
        self._pending: list[Channels] = []
        self._overlap: Floats = np.zeros(0, np.float32)
        """The mono input samples that the next second shares with the previous one."""
        self.missing_sample_count = 0
        """The input samples still needed to complete a block, or 0 before the first `push`."""

    def push(self, channels: Channels, rate: int) -> list[Floats]:
        """Add input at `rate` Hz. Return the completed blocks."""
        blocks = []
        if (len(channels), rate) != self._format:
            blocks = self.flush()
            self._set_format(len(channels), rate)
        while len(channels[0]) >= self.missing_sample_count:
            self._pending.append([channel[: self.missing_sample_count] for channel in channels])
            channels = [channel[self.missing_sample_count :] for channel in channels]
            blocks.append(self._resample_next_second())
        if remaining_count := len(channels[0]):
            self._pending.append(np.array(channels))  # A copy, since the caller may reuse its buffer.
            self.missing_sample_count -= remaining_count
        return blocks

    def flush(self) -> list[Floats]:
        """Return the remaining blocks at the end of the stream, and reset the state."""
        tail = self._resampler.resample_tail(self._downmix_pending()) if self._resampler else self._overlap[:0]
        self._format = (0, 0)
        self._resampler = None
        self.missing_sample_count = 0
        return [tail[start : start + SAMPLE_RATE] for start in range(0, len(tail), SAMPLE_RATE)]

    def _set_format(self, channel_count: int, rate: int) -> None:
        if rate not in SUPPORTED_SAMPLE_RATES:
            min_rate, max_rate = SUPPORTED_SAMPLE_RATES[0], SUPPORTED_SAMPLE_RATES[-1]
            raise SourceError(f"the sample rate must be from {min_rate} to {max_rate} Hz, not {rate}")
        self._format = (channel_count, rate)
        self._resampler = get_resampler(rate)
        self._overlap = np.zeros(self._resampler.margin, np.float32)
        self.missing_sample_count = self._resampler.rate + self._resampler.margin

    def _downmix_pending(self) -> Floats:
        """Consume the pending input. Return it as mono, preceded by the overlap."""
        if not self._pending:
            return self._overlap
        chunks_by_channel = zip(*self._pending, strict=True)
        channels = [
            np.concatenate(chunks) if chunks[1:] else np.ascontiguousarray(chunks[0]) for chunks in chunks_by_channel
        ]
        self._pending.clear()
        mono = np.empty(len(self._overlap) + len(channels[0]), np.float32)
        mono[: len(self._overlap)] = self._overlap
        _downmix(channels, mono[len(self._overlap) :])
        return mono

    def _resample_next_second(self) -> Floats:
        assert self._resampler
        mono = self._downmix_pending()
        self._overlap = mono[self._resampler.rate :].copy()
        self.missing_sample_count = self._resampler.rate
        return self._resampler.resample_second(mono)
