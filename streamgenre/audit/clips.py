"""Reads a source's spans, clipped to periods."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from streamgenre.history.query import Query
from streamgenre.history.schema import Span, format_span_columns, read_spans
from streamgenre.periods import Period

ClippedSpan = tuple[Span, float, float]
"""A span, and the start and end of a part of it that is within a period."""
_END_OF_INTERVALS = (math.inf, math.inf, 0)
_COLUMNS = format_span_columns("title", "seq", "confidence", "detail", "track_id")


def iter_clipped_spans(spans: Iterable[Span], periods: Sequence[Period]) -> Iterator[tuple[int, ClippedSpan]]:
    """Yield each part of `spans`, which are sorted by start, that is in one of `periods`, with the period's index."""
    intervals = ((start, end, index) for index, period in enumerate(periods) for start, end in period.intervals)
    interval_start, interval_end, period_index = next(intervals, _END_OF_INTERVALS)
    counted_until = 0.0
    for span in spans:
        start, end = span.start_time, span.end_time
        if start < counted_until:  # Spans stored under schema 1 may overlap.
            start = counted_until
        if end <= start:
            continue
        counted_until = end
        while interval_end < end:
            if interval_end > start:
                yield period_index, (span, max(start, interval_start), interval_end)
            interval_start, interval_end, period_index = next(intervals, _END_OF_INTERVALS)
        if interval_start < end:
            yield period_index, (span, start if start > interval_start else interval_start, end)


def read_clipped_spans(
    database: sqlite3.Connection, source: str, periods: Sequence[Period], include_scores: bool
) -> Iterator[list[ClippedSpan]]:
    """Yield the closed and open spans of `source` in each of `periods`, in order of time and without overlaps.

    For speed, the fields that no estimate uses are None.
    """
    if not periods:
        return
    query = Query((source,), since=periods[0].intervals[0][0], until=periods[-1].intervals[-1][1])
    condition, parameters = query.build_where_clause(database)
    rows = database.execute(
        f"SELECT {_COLUMNS} FROM {'scored_spans' if include_scores else 'closed_spans'} WHERE {condition}"
        f" UNION ALL SELECT {_COLUMNS} FROM open_spans WHERE {condition} ORDER BY start_time",
        parameters * 2,
    )
    current_index = 0
    clips: list[ClippedSpan] = []
    for period_index, clip in iter_clipped_spans(read_spans(rows), periods):
        while current_index < period_index:
            yield clips
            current_index, clips = current_index + 1, []
        clips.append(clip)
    for _ in range(current_index, len(periods)):
        yield clips
        clips = []
