"""Decides when the tagger runs. Segments and training clips share this schedule, so their vectors agree."""

from collections.abc import Callable
from typing import NamedTuple

from streamgenre.arrays import Floats
from streamgenre.dsp.features import Features
from streamgenre.dsp.networks import DEFAULT_LATE_INTERVAL_S, PATCH_S, PatchBuffer

PATCH_INTERVALS_S = ((6, PATCH_S), (30, 6), (90, 12))
"""Pairs of a segment length and the interval between patches up to that length. The tagger sets the later interval."""
MIN_WEIGHT_LIMIT_S = 12
"""A patch that was delayed represents at most this long, or its interval if that is longer."""


class TaggedPatch(NamedTuple):
    weight_s: int
    """The number of seconds that the patch represents."""
    residual: Floats | None
    """None if the model has no tagger."""


class PatchScheduler:
    """Buffers one stream's latest seconds, and runs the tagger on them when a patch is due.

    Patches are also due without a tagger, because they set the interval at which genres are predicted.
    """

    def __init__(self, features: Features) -> None:
        self._buffer = PatchBuffer(features.tagger) if features.tagger else None
        self._late_interval_s = features.tagger.late_interval_s if features.tagger else DEFAULT_LATE_INTERVAL_S
        self._encoder_width = features.encoder_width

    def push(self, magnitude: Floats, mean: Floats, audible: bool) -> None:
        """Add one second's (frames, bins) magnitudes and its feature means."""
        if self._buffer:
            self._buffer.push(magnitude, mean[: self._encoder_width], audible)

    def end_batch(self) -> None:
        if self._buffer:
            self._buffer.end_batch()

    def run_tagger_if_due(
        self, length_s: int, untagged_s: int, is_eligible: Callable[[], bool] = lambda: True
    ) -> TaggedPatch | None:
        """Return the patch that ends now, or None if none is due or its seconds are not all audible.

        `length_s` is the segment's length so far, and `untagged_s` the time since its last patch. `is_eligible` is
        called only when a patch is due, and can reject it.
        """
        intervals_s = (interval_s for max_length_s, interval_s in PATCH_INTERVALS_S if length_s <= max_length_s)
        interval_s = next(intervals_s, self._late_interval_s)
        if untagged_s < interval_s or not is_eligible():
            return None
        residual = None
        if self._buffer and (residual := self._buffer.run_tagger()) is None:
            return None
        return TaggedPatch(min(untagged_s, max(interval_s, MIN_WEIGHT_LIMIT_S)), residual)
