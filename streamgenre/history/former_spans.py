"""The `former_spans` table: the original bounds of re-cut segments, so that their ids and excerpts still work."""

import sqlite3
from typing import NamedTuple

from streamgenre.history.schema import MAX_SPAN_S
from streamgenre.intervals import Interval

_START_TOLERANCE_S = 0.00051
_EXCERPT_CENTRES_S = (4.0, 44.0)
"""The middles of the clips between which `ExcerptRecorder` chooses, as offsets in a segment."""


class FormerSpan(NamedTuple):
    """A segment's bounds before it was first split or joined."""

    start_time: float
    end_time: float

    @property
    def middle_time(self) -> float:
        return (self.start_time + self.end_time) / 2

    @property
    def excerpt_time(self) -> float:
        """The middle of the audio in its excerpt."""
        centres = (self.start_time + offset_s for offset_s in _EXCERPT_CENTRES_S)
        centre = min(centres, key=lambda time: abs(time - self.middle_time))
        return min(centre, self.end_time - min(_EXCERPT_CENTRES_S[0], self.middle_time - self.start_time))


def insert_former_span(database: sqlite3.Connection, source: str, interval: Interval) -> None:
    database.execute("INSERT OR IGNORE INTO former_spans VALUES (?, ?, ?)", (source, *interval))


def select_former_spans(database: sqlite3.Connection, source: str, interval: Interval) -> list[FormerSpan]:
    """Return the former spans that overlap `interval`, in order."""
    rows = database.execute(
        "SELECT start_time, end_time FROM former_spans WHERE source = ? AND start_time > ? AND start_time < ?"
        " AND end_time > ? ORDER BY start_time",
        (source, interval[0] - MAX_SPAN_S, interval[1], interval[0]),
    )
    return list(map(FormerSpan._make, rows))


def select_former_span(database: sqlite3.Connection, source: str, start_time: float) -> FormerSpan | None:
    """Return the former span that started at `start_time`, to the millisecond."""
    row = database.execute(
        "SELECT start_time, end_time FROM former_spans WHERE source = ? AND start_time BETWEEN ? AND ?",
        (source, start_time - _START_TOLERANCE_S, start_time + _START_TOLERANCE_S),
    ).fetchone()
    return FormerSpan._make(row) if row else None


def delete_former_spans(database: sqlite3.Connection, source: str, interval: Interval) -> list[float]:
    """Delete the former spans whose excerpts lie in `interval`, and return their start times."""
    start_times = [
        span.start_time
        for span in select_former_spans(database, source, interval)
        if interval[0] <= span.excerpt_time < interval[1]
    ]
    statement = "DELETE FROM former_spans WHERE source = ? AND start_time = ?"
    database.executemany(statement, [(source, start_time) for start_time in start_times])
    return start_times
