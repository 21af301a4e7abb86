"""Tracks intervals of silence and anomalies, and decides when they are dead air. Times are seconds into the run."""

from collections import Counter
from dataclasses import dataclass, field

from streamgenre.dsp.dead_air import Anomaly
from streamgenre.events import DeadAir

RECOVERY_S = 3
"""Dead air ends after this much programme, so neither a click nor a change from silence to hiss ends it."""
MAX_CONFIRMATION_S = 15
"""An anomaly of this duration gets its own segment, even if `dead_air_s` is longer."""
CAUSE_WINDOW_S = 15
CAUSE_SWITCH_RATIO = 2
"""During dead air, a cause replaces the reported one if it has over this many times its seconds in CAUSE_WINDOW_S."""
MAX_INTERVAL_COUNT = 4096


@dataclass(slots=True)
class CauseInterval:
    """Consecutive seconds of a DeadAirInterval that have the same cause."""

    start: int
    end: int
    cause: DeadAir


@dataclass
class DeadAirInterval:
    """An interval with no programme. It is dead air once it lasts `dead_air_s`."""

    start: int
    end: int
    cause: DeadAir
    """The debounced cause of the latest seconds."""
    cause_intervals: list[CauseInterval] = field(default_factory=list)
    """In chronological order. Only the latest MAX_INTERVAL_COUNT are stored."""

    def __len__(self) -> int:
        return self.end - self.start

    def add_cause(self, start: int, end: int, cause: DeadAir) -> None:
        """Extend this interval to cover `start` to `end`. Seconds that it already covers keep their cause."""
        if start < self.start:
            self.cause_intervals.insert(0, CauseInterval(start, self.start, cause))
            self.start = start
        if self.cause_intervals and self.cause_intervals[-1].cause == cause:
            self.cause_intervals[-1].end = end
        else:
            self.cause_intervals.append(CauseInterval(self.end, end, cause))
        del self.cause_intervals[:-MAX_INTERVAL_COUNT]
        self.end = end

    def count_causes(self, start: int, end: int) -> Counter[DeadAir]:
        """Return the number of seconds of each cause between `start` and `end`."""
        durations_s: Counter[DeadAir] = Counter()
        for cause_interval in reversed(self.cause_intervals):
            if cause_interval.end <= start:
                break
            if cause_interval.start < end:
                durations_s[cause_interval.cause] += min(cause_interval.end, end) - max(cause_interval.start, start)
        return durations_s

    def update_cause(self, switch_ratio: int) -> None:
        """Switch to the most frequent recent cause if it has over `switch_ratio` times the seconds of `cause`."""
        durations_s = self.count_causes(self.end - CAUSE_WINDOW_S, self.end)
        cause, duration_s = durations_s.most_common(1)[0]
        if duration_s > switch_ratio * durations_s[self.cause]:
            self.cause = cause

    @property
    def is_silent(self) -> bool:
        return all(cause_interval.cause == "silence" for cause_interval in self.cause_intervals)


class DeadAirTracker:
    """Merges one stream's silent and anomalous seconds into intervals."""

    def __init__(self, dead_air_s: int) -> None:
        self._dead_air_s = dead_air_s
        self._elapsed_s = 0
        self._interval: DeadAirInterval | None = None
        self._last_dead_air: DeadAirInterval | None = None
        self._unconfirmed_interval: DeadAirInterval | None = None
        """The last interval that ended unconfirmed. An anomaly that is backdated to its end resumes it."""

    def continue_from(self, previous: "DeadAirTracker") -> None:
        """Resume the interval in which the previous run ended, so that dead air accumulates across disconnections."""
        interval = previous._interval
        if interval and interval.end == previous._elapsed_s:
            cause_intervals = [
                CauseInterval(
                    cause_interval.start - interval.end, cause_interval.end - interval.end, cause_interval.cause
                )
                for cause_interval in interval.cause_intervals
            ]
            self._interval = DeadAirInterval(-len(interval), 0, interval.cause, cause_intervals)

    def clear_interval(self) -> None:
        self._interval = None

    def push(self, audible: bool, anomaly: Anomaly | None) -> None:
        self._elapsed_s += 1
        if audible and anomaly is None:
            if self._interval:
                may_resume = self.confirmed_interval or self._interval.start < 0
                if not may_resume or self._elapsed_s - self._interval.end >= RECOVERY_S:
                    self._unconfirmed_interval = None if may_resume else self._interval
                    self._interval = None
            return
        cause: DeadAir = anomaly.cause if audible and anomaly else "silence"
        start = max(self._elapsed_s - (anomaly.duration_s if audible and anomaly else 1), 0)
        if self._interval is None:
            self._interval = (
                self._unconfirmed_interval
                if self._unconfirmed_interval and start <= self._unconfirmed_interval.end
                else DeadAirInterval(start, start, cause)
            )
            self._unconfirmed_interval = None
        was_dead_air = len(self._interval) >= self._dead_air_s
        self._interval.add_cause(start, self._elapsed_s, cause)
        self._interval.update_cause(CAUSE_SWITCH_RATIO if was_dead_air else 1)
        if len(self._interval) >= self._dead_air_s:
            self._last_dead_air = self._interval

    @property
    def confirmed_interval(self) -> DeadAirInterval | None:
        """The current interval, once it is too long to be part of the programme."""
        return (
            self._interval
            if self._interval and len(self._interval) >= min(self._dead_air_s, MAX_CONFIRMATION_S)
            else None
        )

    @property
    def cause(self) -> DeadAir | None:
        """The cause of the current dead air, or None if there is none."""
        return self._interval.cause if self._interval and self._interval is self._last_dead_air else None

    def get_segment_cause(self, start: int, end: int, is_silent: bool) -> DeadAir | None:
        """Return the dominant cause of an open or just closed segment, or None if it is not dead air."""
        interval = self._last_dead_air
        if interval and 2 * (min(end, interval.end) - max(start, interval.start)) > end - start:
            durations_s = interval.count_causes(start, end)
            return "silence" if is_silent else max(durations_s, key=durations_s.__getitem__, default=interval.cause)
        return "silence" if is_silent and end - start >= self._dead_air_s else None
