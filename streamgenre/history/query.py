"""Queries the history for spans and alerts."""

import json
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from streamgenre.database import get_schema_version
from streamgenre.errors import ConfigError
from streamgenre.events import Alert
from streamgenre.genres import (
    UNSURE,
    find_label,
    find_matching_labels,
    format_suggestion,
    normalize_label,
    require_label,
)
from streamgenre.history.former_spans import select_former_span
from streamgenre.history.genres import select_genre_parents
from streamgenre.history.schema import MAX_SPAN_S, Span, decode_genres, open_transaction, read_spans
from streamgenre.kinds import NON_MUSIC_CATEGORIES, SPAN_KINDS, parse_kind
from streamgenre.periods import DayPart
from streamgenre.text import replace_surrogates
from streamgenre.times import parse_time, parse_zone, to_local_datetime

MAX_TIMESTAMP = 1e11


@dataclass(frozen=True)
class Query:
    """Filters for the history. An empty filter matches everything. A span matches if it overlaps the time range."""

    sources: tuple[str, ...] = ()
    genres: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    since: float = 0.0
    until: float = MAX_TIMESTAMP
    zone: tzinfo | None = None
    day_part: DayPart = field(default_factory=DayPart)
    track_ids: tuple[int, ...] = ()

    @classmethod
    def parse(
        cls,
        sources: Iterable[str],
        genres: Iterable[str],
        kinds: Iterable[str],
        since: str | None,
        until: str | None,
        tz: str | None,
        days: str | None = None,
        hours: str | None = None,
    ) -> "Query":
        """Build a query from command-line or URL parameters. Raise ConfigError if one is invalid."""
        zone = parse_zone(tz)
        now = time.time()
        query = cls(
            sources=tuple(dict.fromkeys(sources)),
            genres=tuple(dict.fromkeys(genre.strip() for genre in genres)),
            kinds=tuple(dict.fromkeys(map(parse_kind, kinds))),
            since=parse_time(since, zone, now) if since else 0.0,
            until=parse_time(until, zone, now) if until else MAX_TIMESTAMP,
            zone=zone,
            day_part=DayPart.parse(days, hours),
        )
        if query.until <= query.since:
            raise ConfigError("the range is empty: until is not after since (a date alone means its midnight)")
        return query

    def build_where_clause(self, database: sqlite3.Connection) -> tuple[str, list[object]]:
        """Return a WHERE clause for `closed_spans` or `open_spans` and its parameters, valid on `database` only."""
        clauses = [
            "end_time > ?",
            "end_time < ?",
            "start_time >= 0 AND start_time < ?",
            "(end_time > start_time OR seq IS NOT NULL)",
        ]
        parameters: list[object] = [self.since, self.until + MAX_SPAN_S, self.until]
        for column, allowed_values in (("source", self.sources), ("kind", self.kinds), ("track_id", self.track_ids)):
            if allowed_values:
                clauses.append(f"{column} IN (SELECT value FROM json_each(?))")
                parameters.append(json.dumps(allowed_values))
        if self.genres:
            parents = select_genre_parents(database)
            keys = {
                normalize_label(name)
                for genre in self.genres
                for name in (genre, *find_matching_labels(genre, parents))
            }

            @lru_cache(1 << 14)
            def has_genre(kind: str, genres_json: str) -> bool:
                return kind == "music" and not keys.isdisjoint(
                    map(normalize_label, decode_genres(genres_json) or [UNSURE])
                )

            database.create_function("has_genre", 2, has_genre)
            clauses.append(f"has_genre(kind, genres) AND coalesce(category, '') NOT IN {NON_MUSIC_CATEGORIES}")
        if not self.day_part.is_unrestricted:

            def overlaps_day_part(start: float, end: float) -> bool:
                return bool(self.day_part.get_intervals(max(start, self.since), min(end, self.until), self.zone))

            database.create_function("overlaps_day_part", 2, overlaps_day_part)
            clauses.append("overlaps_day_part(start_time, end_time)")
        return " AND ".join(clauses), parameters


def select_source_names(database: sqlite3.Connection) -> list[str]:
    """Return the sorted names of the sources that have a span or a sequence counter."""
    names = {topic.split("/")[1] for (topic,) in database.execute("SELECT topic FROM counters")}
    if get_schema_version(database) > 1:  # Schema 1 has no index on source, and no imported spans.
        name = ""
        while name := database.execute("SELECT min(source) FROM spans WHERE source > ?", (name,)).fetchone()[0]:
            names.add(name)
    return sorted(names)


def list_sources(state_dir: Path) -> list[str]:
    with open_transaction(state_dir) as database:
        return select_source_names(database)


def read_genre_parents(state_dir: Path) -> dict[str, str | None]:
    with open_transaction(state_dir) as database:
        return select_genre_parents(database)


def validate_query_names(state_dir: Path, query: Query) -> None:
    """Raise ConfigError, suggesting the closest name, if `query` has a source or genre unknown to the history."""
    if not (query.sources or query.genres):
        return
    with open_transaction(state_dir) as database:
        # Scanning every span is slow, so it is only a fallback for names that the indexed look-up misses.
        sources = set(select_source_names(database))
        if not sources.issuperset(query.sources):
            sources.update(name for (name,) in database.execute("SELECT DISTINCT source FROM spans"))
        genres = {*select_genre_parents(database), UNSURE}
        if not all(find_label(genre, genres) for genre in query.genres):
            for (genres_json,) in database.execute("SELECT genres FROM spans UNION SELECT genres FROM open_spans"):
                genres.update(decode_genres(genres_json))
    for source in query.sources:
        if source not in sources:
            raise ConfigError(f"the history has no source {source!r}{format_suggestion(source, sorted(sources))}")
    for genre in query.genres:
        if genre.lower() in SPAN_KINDS and not find_label(genre, genres):
            raise ConfigError(f"{genre!r} is a kind, not a genre")
        require_label(genre, sorted(genres))


def query_spans(state_dir: Path, query: Query, limit: int | None = None, include_open: bool = False) -> Iterator[Span]:
    """Yield the matching spans, or the latest `limit` of them, ordered by `start_time`.

    The result is a snapshot in a temporary table, so a slow consumer holds no transaction on the history. An open
    transaction would prevent checkpoints, and the write-ahead log would grow without limit.
    """
    with open_transaction(state_dir) as database:
        condition, parameters = query.build_where_clause(database)
        views = ["closed_spans", "open_spans"] if include_open else ["closed_spans"]
        statement = " UNION ALL ".join(f"SELECT * FROM {view} WHERE {condition}" for view in views)
        if limit:
            statement = f"SELECT * FROM ({statement} ORDER BY end_time DESC LIMIT {int(limit)})"
        database.execute(f"CREATE TEMP TABLE snapshot AS {statement} ORDER BY start_time", parameters * len(views))
        database.commit()
        yield from read_spans(database.execute("SELECT * FROM temp.snapshot ORDER BY rowid"))


def select_segment(database: sqlite3.Connection, segment_id: str) -> Span:
    """Return the segment with `segment_id` or, if plays have re-cut that, the one that holds its middle."""
    match = re.fullmatch(r"(.+)@([0-9]{1,15})", segment_id)
    if match and segment_id == replace_surrogates(segment_id):
        start_time = int(match[2]) / 1000
        rows = database.execute(
            "SELECT * FROM closed_spans WHERE source = ? AND end_time BETWEEN ? AND ? ORDER BY end_time DESC",
            (match[1], start_time - 1, start_time + MAX_SPAN_S + 1),
        )
        for span in read_spans(rows):
            if span.id == segment_id:
                return span
        former_span = select_former_span(database, match[1], start_time)
        if former_span and (successor := select_segment_at(database, match[1], former_span.middle_time)):
            return successor
    raise ConfigError(f"the history has no segment {segment_id!r}; `streamgenre history` lists the ids")


def select_segment_at(database: sqlite3.Connection, source: str, timestamp: float) -> Span | None:
    """Return the closed segment of `source` that contains the Unix time `timestamp`, if there is one."""
    rows = database.execute(
        "SELECT * FROM closed_spans WHERE source = :source AND end_time > :time AND end_time < :time + :max_span_s"
        " AND start_time <= :time AND kind != 'outage' ORDER BY end_time LIMIT 1",
        {"source": source, "time": timestamp, "max_span_s": MAX_SPAN_S},
    )
    return next(read_spans(rows), None)


def find_segment(state_dir: Path, segment_id: str) -> Span:
    with open_transaction(state_dir) as database:
        return select_segment(database, segment_id)


def find_segment_id_at(state_dir: Path, source: str, time_text: str, zone: tzinfo | None) -> str:
    """Return the id of the closed segment of `source` at `time_text`, in any format of `parse_time`."""
    timestamp = parse_time(time_text, zone, time.time())
    # Tables truncate start times to the second, so select the last segment that starts within that second.
    spans = list(query_spans(state_dir, Query((source,), since=timestamp, until=timestamp + 1), include_open=True))
    if not spans or spans[-1].kind == "outage":
        raise ConfigError(f"{source} has no segment at {time_text!r}")
    if spans[-1].id is None:
        raise ConfigError(f"the segment of {source} at {time_text!r} is still open; correct it after it closes")
    return spans[-1].id


def query_alerts(state_dir: Path, query: Query, limit: int | None = None) -> list[Alert]:
    """Return the alerts for the query's sources and time range, or the latest `limit` of them, oldest first."""
    statement = (
        "SELECT body FROM events WHERE type = 'alert' AND time >= :since AND time < :until"
        " AND (:sources = '[]' OR source IN (SELECT value FROM json_each(:sources)))"
        " ORDER BY time DESC, seq DESC LIMIT :limit"
    )
    parameters = {
        "since": query.since,
        "until": query.until,
        "sources": json.dumps(query.sources),
        "limit": limit or -1,
    }
    with open_transaction(state_dir) as database:
        alerts = [msgspec.json.decode(body, type=Alert) for (body,) in database.execute(statement, parameters)]
    return alerts[::-1]


def span_to_dict(span: Span, zone: tzinfo | None) -> dict[str, Any]:
    """Return the JSON representation of `span`, with `started` in `zone`."""
    return {
        "source": span.source,
        "started": to_local_datetime(span.start_time, zone).isoformat(timespec="seconds"),
        "start_time": span.start_time,
        "end_time": span.end_time,
        "seconds": round(span.duration_s, 3),
        "kind": span.kind,
        "genres": decode_genres(span.genres),
        "category": span.category,
        "track_id": span.track_id,
        "title": span.title,
        "seq": span.seq,
        "id": span.id,
        "confidence": span.confidence,
        "model": span.model,
        "detail": span.detail,
        "open": bool(span.open),
        "corrected": span.is_reviewed,
        "label_origin": span.label_origin,
        "model_kind": span.model_kind,
        "model_genres": None if span.model_genres is None else decode_genres(span.model_genres),
    }
