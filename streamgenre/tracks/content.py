"""Tests whether fingerprints are of audio that can be a track."""

import numpy as np

from streamgenre.dsp.fingerprint import DYNAMIC_FLAG, FLAGS, FRAME_RATE, HASH, Fingerprints
from streamgenre.tracks.alignment import count_errors
from streamgenre.tracks.schema import STRIDE

MIN_DYNAMIC_FRACTION = 0.3
MAX_LOOP_PERIOD_FRAMES = 12 * FRAME_RATE
MIN_LOOP_REPEAT_COUNT = 3
MAX_LOOP_ERRORS = 3.5
"""The limit for a loop's mean bit errors against one period earlier."""
_PROBE_COUNT = 24


def _is_loop(fingerprints: Fingerprints) -> bool:
    hashes = fingerprints[FRAME_RATE:-FRAME_RATE, 0, HASH]
    max_period = min(len(hashes) // MIN_LOOP_REPEAT_COUNT, MAX_LOOP_PERIOD_FRAMES)
    periods = np.arange(STRIDE, max_period)[:, None]
    frames = np.flatnonzero(hashes[max_period:]) + max_period
    if not len(periods) or not len(frames):
        return False
    frames = frames[np.linspace(0, len(frames) - 1, _PROBE_COUNT).astype(int)]
    return bool(count_errors(hashes[frames], hashes[frames - periods]).mean(axis=1).min() <= MAX_LOOP_ERRORS)


def is_distinctive(fingerprints: Fingerprints) -> bool:
    """Return False for silence, for stationary audio such as a tone, hum or hiss, and for a short loop."""
    dynamic_count = np.count_nonzero(fingerprints[:, 0, FLAGS] & DYNAMIC_FLAG)
    min_count = max(MIN_DYNAMIC_FRACTION * len(fingerprints), 2.5 * FRAME_RATE)  # Its two edges alone give 2 s.
    return bool(dynamic_count >= min_count) and not _is_loop(fingerprints)
