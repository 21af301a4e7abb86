"""Joins the segments of consecutive batches, and writes them to the history."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from streamgenre.events import Segment
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.replacement import BOUNDARY_TOLERANCE_S
from streamgenre.importer.labelling import BatchResult
from streamgenre.intervals import Interval

SEGMENTS_PER_TRANSACTION = 200
"""Keeps transactions short, since each one blocks the daemon's writes."""


def _get_interval(segment: Segment) -> Interval:
    assert segment.start_time is not None and segment.end_time is not None
    return segment.start_time, segment.end_time


def trim_segments_before(cutoff_time: float, segments: Sequence[Segment]) -> list[Segment]:
    """Return `segments` without the time before `cutoff_time`.

    If only a short fragment of the first segment remains, its time goes to the next segment.
    """
    remaining = [segment for segment in segments if _get_interval(segment)[1] > cutoff_time]
    if not remaining or _get_interval(remaining[0])[0] >= cutoff_time:
        return remaining
    start, end = _get_interval(remaining[0])
    is_fragment = end - cutoff_time < min(BOUNDARY_TOLERANCE_S, cutoff_time - start)
    if is_fragment and len(remaining) > 1 and remaining[1].start_time == end:
        del remaining[0]
    first, *others = remaining
    shift_s = cutoff_time - _get_interval(first)[0]
    return [replace(first, start_time=cutoff_time, start=round(first.start + shift_s, 3)), *others]


class BatchWriter:
    """Writes batches to the history in order. A segment whose start is trimmed keeps its excerpt."""

    def __init__(self, history: ImportWriter, excerpts: ExcerptStore) -> None:
        self._history = history
        self._excerpts = excerpts
        self._last_end_time = 0.0
        self.stored_s = 0.0

    def add_result(self, result: BatchResult) -> None:
        """Store the recordings and the plays first, so that no interruption leaves a segment without them."""
        self._history.add_recordings(result.recordings)
        self._history.add_plays(result.plays)
        self.add_segments(result.segments)

    def add_segments(self, segments: Sequence[Segment]) -> None:
        trimmed = trim_segments_before(self._last_end_time, segments)
        original_start_times = {segment.start_time for segment in segments}
        for offset in range(0, len(trimmed), SEGMENTS_PER_TRANSACTION):
            for stored in self._history.add_segments(trimmed[offset : offset + SEGMENTS_PER_TRANSACTION]):
                start, end = _get_interval(stored)
                self.stored_s += end - start
                if start not in original_start_times:
                    original = next(segment for segment in segments if _get_interval(segment)[1] >= end)
                    with suppress(OSError):
                        self._excerpts.copy_excerpt(original.source, _get_interval(original)[0], start)
        if trimmed:
            self._last_end_time = _get_interval(trimmed[-1])[1]
