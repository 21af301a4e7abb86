"""Computes audio fingerprints from magnitude spectra, after Haitsma and Kalker (2002).

A hash has 32 bits and covers one second. Each bit is the sign of the change over time in the difference between the log
levels of two adjacent bands, so gain and equalization cancel. Stored track indexes depend on every constant here.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.spectrum import FRAME_SAMPLES

Hashes = NDArray[np.uint32]
"""A hash of 0 is blank: its audio is silent or constant, and it matches nothing."""
Fingerprints = NDArray[np.uint32]
"""(frames, pitch variants, 2): each HASH, and its FLAGS."""
HASH, FLAGS = 0, 1

FRAME_RATE = 32
"""Fingerprint frames per second."""
PITCH_RATIOS = (1.0, 1.02, 0.98)
"""Each variant's bands are shifted by this ratio, which cancels a change of playback speed."""
KEY_MASK = np.uint32((1 << 28) - 1)
"""The bits of a hash that form its look-up key. In FLAGS, these mark the two key bits that are nearest to flipping."""
DYNAMIC_FLAG = np.uint32(1 << 31)
"""Set in FLAGS if the spectrum changes more than that of stationary noise does."""

_BIT_COUNT = 32
_MIN_HZ, _MAX_HZ, _MEL_BREAK_HZ = 100, 5000, 400
_BIN_COUNT = 168
_MAGNITUDE_FLOOR = np.float32(0.004)
"""About the band magnitude of white noise at -76 dBFS."""
_SMOOTHING_FRAMES = 20
_DELAY_FRAMES = FRAME_RATE // 2
_MIN_CHANGE = 0.01
_MIN_DYNAMIC_CHANGE = 0.15
"""Both limits apply to the upper quartile of a frame's absolute changes, in nepers."""
_BIT_INDEXES = np.arange(_BIT_COUNT, dtype=np.uint32)
_VALUE_MASK = np.uint32(0x7FFFFFFF & -_BIT_COUNT)
"""Clears a float32's sign and lowest 5 bits. The result sorts like the absolute value."""


class FingerprintChunk(NamedTuple):
    """Consecutive fingerprints. Frame i is centred on the stream position `start_s + i / FRAME_RATE`."""

    start_s: float
    fingerprints: Fingerprints

    @property
    def end_s(self) -> float:
        return self.start_s + len(self.fingerprints) / FRAME_RATE


@cache
def _make_filterbank() -> Floats:
    """Return triangular mel filters, (bins, bands * pitch variants)."""
    edges_hz = np.geomspace(_MIN_HZ + _MEL_BREAK_HZ, _MAX_HZ + _MEL_BREAK_HZ, _BIT_COUNT + 3) - _MEL_BREAK_HZ
    bins_hz = np.arange(_BIN_COUNT) * SAMPLE_RATE / FRAME_SAMPLES
    filters = np.column_stack(
        [
            np.interp(bins_hz, ratio * edges_hz[band : band + 3], [0, 1, 0])
            for band in range(_BIT_COUNT + 1)
            for ratio in PITCH_RATIOS
        ]
    )
    return np.asarray(filters / filters.sum(axis=0), np.float32)


@cache
def _make_change_filter() -> Floats:
    """Return the matrix that maps two seconds of frames to the smoothed change at each frame of the second one."""
    window = np.hanning(_SMOOTHING_FRAMES + 2)[1:-1]
    padding = np.zeros(FRAME_RATE - _SMOOTHING_FRAMES)
    kernel = (np.r_[padding, window] - np.r_[window, padding]) / window.sum()
    return np.array([np.pad(kernel, (row + 1, FRAME_RATE - row - 1)) for row in range(FRAME_RATE)], np.float32)


def _compute_slopes(spectra: Floats) -> Floats:
    """Return the log ratios of adjacent bands, (streams, seconds, FRAME_RATE, bits * pitch variants)."""
    bands = spectra @ _make_filterbank()
    bands += _MAGNITUDE_FLOOR
    levels = np.log(bands, out=bands)
    return np.asarray(levels[..., len(PITCH_RATIOS) :] - levels[..., : -len(PITCH_RATIOS)])


def _quantize_changes(changes: Floats) -> Fingerprints:
    """Convert (rows, bits) to (rows, 2)."""
    ranked = changes.view(np.uint32) & _VALUE_MASK
    ranked |= _BIT_INDEXES
    ranked[:, int(KEY_MASK).bit_length() :] |= _VALUE_MASK
    ranked.sort(axis=1)
    quartile = ranked[:, 20].view(np.float32)
    weak_bits = np.uint32(1) << (ranked[:, :2] & np.uint32(_BIT_COUNT - 1))
    result = np.empty((len(changes), 2), np.uint32)
    result[:, HASH] = np.packbits(changes > 0, bitorder="little").view("<u4") * (quartile > _MIN_CHANGE)
    result[:, FLAGS] = weak_bits[:, 0] | weak_bits[:, 1] | DYNAMIC_FLAG * (quartile > _MIN_DYNAMIC_CHANGE)
    return result


class Fingerprinter:
    """Holds one stream's filter state, and its fingerprints until `pop_chunks`. They lag the audio by half a second.

    Audio is processed in multiples of `step_s` seconds. Three seconds at once cost little more than one.
    """

    def __init__(self, step_s: int = 1) -> None:
        self._step_s = step_s
        self._chunks: list[FingerprintChunk] = []
        self._pending_spectra: list[Floats] = []
        """One array of (FRAME_RATE, _BIN_COUNT) for each second."""
        self.begin_run(0.0)

    def begin_run(self, start_s: float) -> None:
        """Start a continuous run of audio at the stream position `start_s`, after finishing the previous run."""
        if self._pending_spectra:
            self._process_seconds([self], len(self._pending_spectra))
        self._run_start_s = start_s
        self._next_frame = -_DELAY_FRAMES
        self._last_slopes: Floats = np.zeros((FRAME_RATE, _BIT_COUNT * len(PITCH_RATIOS)), np.float32)

    def pop_chunks(self) -> list[FingerprintChunk]:
        chunks, self._chunks = self._chunks, []
        return chunks

    def _append_chunk(self, fingerprints: Fingerprints) -> None:
        start_s = self._run_start_s + max(self._next_frame, 0) / FRAME_RATE
        self._chunks.append(FingerprintChunk(start_s, fingerprints[max(-self._next_frame, 0) :].copy()))
        self._next_frame += len(fingerprints)

    @staticmethod
    def push_batch(streams: Sequence[tuple["Fingerprinter", Floats]]) -> None:
        """Process each stream's float32 magnitudes, (seconds, frames per second, bins), which share one shape.

        Every matrix product covers one second, so the result does not depend on the batch or the block size.
        """
        groups: dict[int, list[Fingerprinter]] = {}
        for fingerprinter, magnitude in streams:
            pending = fingerprinter._pending_spectra
            pending.extend(magnitude[:, ::2, :_BIN_COUNT] + magnitude[:, 1::2, :_BIN_COUNT])
            if second_count := len(pending) - len(pending) % fingerprinter._step_s:
                groups.setdefault(second_count, []).append(fingerprinter)
        for second_count, fingerprinters in groups.items():
            Fingerprinter._process_seconds(fingerprinters, second_count)

    @staticmethod
    def _process_seconds(streams: Sequence["Fingerprinter"], second_count: int) -> None:
        slopes = _compute_slopes(np.array([fingerprinter._pending_spectra[:second_count] for fingerprinter in streams]))
        previous_slopes = np.empty_like(slopes)
        previous_slopes[:, 1:] = slopes[:, :-1]
        for row, fingerprinter in enumerate(streams):
            del fingerprinter._pending_spectra[:second_count]
            previous_slopes[row, 0] = fingerprinter._last_slopes
            fingerprinter._last_slopes[:] = slopes[row, -1]
        changes = _make_change_filter() @ np.concatenate([previous_slopes, slopes], axis=2)
        rows = changes.reshape(-1, _BIT_COUNT, len(PITCH_RATIOS)).transpose(0, 2, 1).reshape(-1, _BIT_COUNT)
        batch = _quantize_changes(rows).reshape(len(streams), -1, len(PITCH_RATIOS), 2)
        for fingerprinter, fingerprints in zip(streams, batch, strict=True):
            fingerprinter._append_chunk(fingerprints)
