"""Assigns contiguous wall-clock timestamps to a source's segments and outages. It reads no clock and does no I/O."""

from collections.abc import Sequence

from streamgenre.daemon.messages import StreamPosition
from streamgenre.events import Segment
from streamgenre.history.schema import MAX_SPAN_S, Span

MAX_OUTAGE_SPAN_S = 3600.0
OUTAGE_SPLIT_S = 3000.0
"""An outage over MAX_OUTAGE_SPAN_S is split into spans of this length. The rest stays open for a burst to fill."""
REVISION_WINDOW_S = 120.0
MIN_REVISION_S = 2.0
"""A run's start is moved back if, within REVISION_WINDOW_S, its estimate becomes this much earlier."""


class TimestampMapper:
    """Maps stream positions to Unix times.

    Each span starts where the previous one ended, and ends at the air time of its audio, which is never in the future.
    `air_time` is a monotonic time, and `position_s` is an offset in the labeler's stream. Other times are Unix times.
    A run is a stretch of audio with no outage in it.
    """

    def __init__(self, source: str, position: StreamPosition) -> None:
        self.wall_offset = position.wall_offset
        self.counted_until = position.counted_until
        self.is_interrupted = False
        self._source = source
        self._next_start = round(position.open_from, 3)
        self._next_position_s = position.position_s
        """The stream position of `_next_start`, where the next span starts."""
        self._lag_s = self._next_start - self._next_position_s
        """The offset that converts a stream position to a Unix time."""
        self._revision_deadline = 0.0
        self._revision_threshold = 0.0
        self._outage_start: float | None = None
        """The start of the open outage. No segment follows it yet, so its end can still move."""
        self._changed_outages: dict[float, Span] = {}

    def _to_unix_time(self, monotonic_time: float) -> float:
        return round(monotonic_time + self.wall_offset, 3)

    @property
    def open_from(self) -> float:
        return self._next_start if self._outage_start is None else self._outage_start

    def get_position(self, position_s: float, audio_s: float) -> StreamPosition:
        analyzed_until = self.to_timestamp(position_s)
        return StreamPosition(self.counted_until, self.open_from, self.wall_offset, position_s, analyzed_until, audio_s)

    def to_timestamp(self, position_s: float) -> float:
        if position_s <= self._next_position_s:
            return self._next_start
        return max(round(position_s + self._lag_s, 3), self._next_start)

    def align_position(self, position_s: float, air_time: float) -> None:
        """Record that `position_s` was broadcast at `air_time`."""
        self._lag_s = air_time + self.wall_offset - position_s
        if air_time < self._revision_deadline:
            start = max(round(self._next_position_s + self._lag_s, 3), self.counted_until)
            if start < self._revision_threshold:
                self._revision_threshold = self._next_start = start
                self._end_outage_at(start)

    def timestamp_segment(self, segment: Segment) -> None:
        """Set the timestamps of a closed `segment`."""
        self.counted_until = self._next_start = self.timestamp_drafts([segment])
        self._next_position_s = segment.end
        self._outage_start = None
        self._revision_deadline = 0.0

    def timestamp_drafts(self, drafts: Sequence[Segment]) -> float:
        """Set provisional timestamps on `drafts`, and return the end time of the last."""
        end = self._next_start
        for draft in drafts:
            start = end
            end = self.to_timestamp(draft.end)
            draft.start_time = max(start, end - MAX_SPAN_S)
            draft.end_time = end
        return end

    def begin_outage(self) -> None:
        """Begin an outage at the end of the last segment."""
        self.is_interrupted = True
        self._revision_deadline = 0.0
        self._outage_start = self.open_from

    def extend_outage(self, now: float) -> None:
        """Extend the current outage, if any, to the monotonic time `now`."""
        if self.is_interrupted:
            self._end_outage_at(self._to_unix_time(now))

    def begin_run(self, position_s: float, air_time: float) -> float:
        """Begin a run at `air_time`. Return the preceding outage in seconds, by which the position advances."""
        start = max(self._to_unix_time(air_time), self.counted_until)
        outage_s = max(start - self._next_start, 0.0) if self.is_interrupted else 0.0
        self._end_outage_at(start)
        self.is_interrupted = False
        self._next_start = start
        self._next_position_s = round(position_s + outage_s, 3)
        self._lag_s = start - self._next_position_s
        self._revision_deadline = air_time + REVISION_WINDOW_S
        self._revision_threshold = start - MIN_REVISION_S
        return outage_s

    def apply_clock_step(self, wall_offset: float) -> None:
        """Shift all open spans by the step of the wall clock, so that no time is gained or lost."""
        step_s = round(wall_offset - self.wall_offset, 3)
        self.wall_offset = wall_offset
        if self._outage_start is not None:
            self._end_outage_at(self._outage_start)
            self._outage_start = round(self._outage_start + step_s, 3)
        self.counted_until = round(self.counted_until + step_s, 3)
        self._next_start = round(self._next_start + step_s, 3)
        self._lag_s += step_s
        self._revision_threshold += step_s

    def reissue_outage(self) -> None:
        """Record the open outage again with its shifted times, after `apply_clock_step` has withdrawn it."""
        self._end_outage_at(self._next_start)

    def pop_outages(self) -> list[Span]:
        """Return the changed outages. Each replaces the stored one with the same start; an empty one deletes it."""
        outages = list(self._changed_outages.values())
        self._changed_outages.clear()
        return outages

    def _end_outage_at(self, end: float) -> None:
        if self._outage_start is None:
            return
        while end - self._outage_start > MAX_OUTAGE_SPAN_S:
            self.counted_until = round(self._outage_start + OUTAGE_SPLIT_S, 3)
            self._record_outage(self._outage_start, self.counted_until)
            self._outage_start = self.counted_until
        self._record_outage(self._outage_start, max(end, self._outage_start))

    def _record_outage(self, start: float, end: float) -> None:
        self._changed_outages[start] = Span(self._source, start, end, "outage")
