"""Finds the stored excerpts that hold a segment's audio. They are stored under the times from before any re-cut."""

import sqlite3
from collections.abc import Iterator

from streamgenre.excerpts.names import SegmentKey
from streamgenre.history.former_spans import select_former_spans
from streamgenre.history.plays import get_excerpt_time
from streamgenre.history.query import select_segment_at
from streamgenre.history.recutting import select_plays
from streamgenre.history.schema import Span, read_spans

MAX_SEARCHED_PLAY_COUNT = 20


def _represents_span(database: sqlite3.Connection, span: Span, excerpt_time: float) -> bool:
    """Return whether the excerpt is of `span`, or of another part of its segment that is no play either."""
    if span.start_time <= excerpt_time < span.end_time:
        return True
    holder = None if span.track_id else select_segment_at(database, span.source, excerpt_time)
    return holder is not None and holder.track_id is None


def list_excerpt_keys(database: sqlite3.Connection, span: Span) -> list[SegmentKey]:
    """Return the keys under which an excerpt of the closed segment `span` may be stored."""
    interval = span.start_time, span.end_time
    former_spans = select_former_spans(database, span.source, interval)
    times = [former.start_time for former in former_spans if _represents_span(database, span, former.excerpt_time)]
    if all(former.start_time != span.start_time for former in former_spans):
        times.append(span.start_time)
    if span.track_id:
        plays = [play for play in select_plays(database, span.source, interval) if play["track_id"] == span.track_id]
        times = [get_excerpt_time(play["start_time"]) for play in plays] + times
    return [(span.source, time) for time in times]


def iter_latest_plays(database: sqlite3.Connection, track_id: int) -> Iterator[Span]:
    """Yield up to MAX_SEARCHED_PLAY_COUNT plays of a track, latest first."""
    statement = f"SELECT * FROM closed_spans WHERE track_id = ? ORDER BY end_time DESC LIMIT {MAX_SEARCHED_PLAY_COUNT}"
    return read_spans(database.execute(statement, (track_id,)))


def iter_plays(database: sqlite3.Connection, span: Span) -> Iterator[Span]:
    """Yield `span`, and then the latest other plays of its track, whose audio can stand for it."""
    yield span
    if span.track_id:
        yield from (play for play in iter_latest_plays(database, span.track_id) if play.id != span.id)


def iter_track_excerpt_keys(database: sqlite3.Connection, span: Span) -> Iterator[SegmentKey]:
    """Yield the keys for `span`, and then for the latest other plays of its track."""
    for play in iter_plays(database, span):
        yield from list_excerpt_keys(database, play)
