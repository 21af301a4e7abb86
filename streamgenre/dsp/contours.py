"""Describes how the level changes within each second: the evidence for gaps, fades and tempo."""

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.spectrum import FRAME_SAMPLES

LEVEL_COUNT = 8
"""The number of levels in a second."""
ONSET_COUNT = 64
"""The number of onset strengths in a second, one for each frame."""
_BAND_EDGES = np.array([1, 4, 8, 14, 24, 40, 72, 128, 224])
_BINS = np.arange(FRAME_SAMPLES // 2 + 1)[:, None]
_BANDS = ((_BAND_EDGES[:-1] <= _BINS) & (_BAND_EDGES[1:] > _BINS)).astype(np.float32)
_BAND_WEIGHTS = np.full(_BANDS.shape[1], 1 / _BANDS.shape[1], np.float32)
_MIN_BAND_MAGNITUDE = 0.01


def compute_contours(magnitude: Floats) -> Floats:
    """Convert (seconds, frames, bins) to rows of LEVEL_COUNT levels in dB, then ONSET_COUNT onset strengths.

    A level is the mean of the bands' levels, with an arbitrary reference. An onset strength is their mean increase.
    """
    band_db = 20 * np.log10(magnitude @ _BANDS + _MIN_BAND_MAGNITUDE)
    levels = (band_db @ _BAND_WEIGHTS).reshape(len(magnitude), LEVEL_COUNT, -1).mean(axis=2)
    onsets = np.maximum(band_db[:, 1:] - band_db[:, :-1], 0) @ _BAND_WEIGHTS
    return np.concatenate([levels, onsets.mean(axis=1, keepdims=True), onsets], axis=1)
