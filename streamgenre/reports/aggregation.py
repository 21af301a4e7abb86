"""Aggregates spans by source and period, counting each second once."""

import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from streamgenre.audit.clips import iter_clipped_spans
from streamgenre.genres import UNSURE, find_label, get_ancestors, get_primary_lineage, normalize_label
from streamgenre.history.genres import select_genre_parents
from streamgenre.history.query import Query
from streamgenre.history.schema import REVIEWED_ORIGINS, Span, decode_genres, format_span_columns, read_spans
from streamgenre.intervals import Interval
from streamgenre.kinds import NON_AIRTIME_KINDS, NON_MUSIC_CATEGORIES
from streamgenre.periods import DayPart, Period

MIN_SONG_S = 15
MAX_SONG_S = 600
MIN_AIRTIME_SHARE = 0.01
_COLUMNS = format_span_columns("seq", "confidence", "error_rates_id")


@dataclass(frozen=True, eq=False)
class GenreSet:
    """A segment's genres."""

    names: tuple[str, ...]
    primary_lineage: tuple[str, ...]
    """The genres that are credited with the segment's time when each second counts once."""
    parents: tuple[tuple[str, str], ...]
    """(subgenre, nearest ancestor) pairs, where both are in `names`."""


def get_counted_kind(span: Span) -> str:
    """Return the kind that the time of `span` counts under. For an advert or a jingle, that is its category."""
    return span.category if span.category and span.category in NON_MUSIC_CATEGORIES else span.kind


def _make_accumulator() -> defaultdict[Any, float]:
    return defaultdict(float)


@dataclass
class PeriodTotals:
    """The accumulated durations and song counts of one source in one period."""

    requested_s: float
    kind_s: dict[str, float] = field(default_factory=_make_accumulator)
    """By the result of `get_counted_kind`."""
    dead_air_s: dict[str, float] = field(default_factory=_make_accumulator)
    """By cause."""
    model_s: dict[str, float] = field(default_factory=_make_accumulator)
    reviewed_s: dict[str, float] = field(default_factory=_make_accumulator)
    """By the user's action: "corrected" or "confirmed"."""
    music_s: dict[GenreSet, float] = field(default_factory=_make_accumulator)
    song_counts: dict[GenreSet, float] = field(default_factory=_make_accumulator)

    def add_span(self, span: Span, genres: GenreSet, seconds: float) -> None:
        """Add the `seconds` of `span` that fall within this period."""
        kind = get_counted_kind(span)
        self.kind_s[kind] += seconds
        if span.model:
            self.model_s[span.model] += seconds
        if span.label_origin in REVIEWED_ORIGINS:
            self.reviewed_s["corrected" if span.is_relabelled else "confirmed"] += seconds
        if kind == "music":
            self.music_s[genres] += seconds
        elif kind == "dead_air":
            self.dead_air_s[span.detail or "unknown"] += seconds

    @property
    def monitored_s(self) -> float:
        return sum(self.kind_s.values())

    @property
    def airtime_s(self) -> float:
        return sum(seconds for kind, seconds in self.kind_s.items() if kind not in NON_AIRTIME_KINDS)

    @property
    def coverage(self) -> float:
        return min(1.0, self.monitored_s / self.requested_s) if self.requested_s else 0.0

    def has_too_little_airtime(self, period_s: float) -> bool:
        """Return whether the airtime is too short for its shares to describe a period that lasts `period_s`."""
        return self.airtime_s < min(MIN_SONG_S, MIN_AIRTIME_SHARE * period_s)

    @classmethod
    def from_parts(cls, parts: Iterable["PeriodTotals"], requested_s: float) -> "PeriodTotals":
        total = cls(requested_s)
        for part in parts:
            for name in (attribute.name for attribute in fields(cls) if attribute.name != "requested_s"):
                accumulator = getattr(total, name)
                for key, amount in getattr(part, name).items():
                    accumulator[key] += amount
        return total


def select_time_extent(database: sqlite3.Connection, query: Query) -> Interval | None:
    """Return the first and last times within the query's range at which one of its sources has a span."""
    condition, parameters = _keep_source_and_time_filters(query).build_where_clause(database)
    extents = [
        database.execute(f"SELECT min(start_time), max(end_time) FROM {view} WHERE {condition}", parameters).fetchone()
        for view in ("closed_spans", "open_spans")
    ]
    timestamps = [timestamp for extent in extents for timestamp in extent if timestamp is not None]
    return (max(min(timestamps), query.since), min(max(timestamps), query.until)) if timestamps else None


def _keep_source_and_time_filters(query: Query) -> Query:
    return replace(query, genres=(), kinds=(), day_part=DayPart())


class _MusicInterval(NamedTuple):
    start: float
    end: float
    title: str | None
    genres: GenreSet
    track_id: int | None


def _join_parts(parts: Sequence[_MusicInterval]) -> list[_MusicInterval]:
    """Return the songs in consecutive segments with one title: one for each recognized track, or else one in all."""
    tracked_parts = [part for part in parts if part.track_id]
    songs = (list(group) for _, group in groupby(tracked_parts or parts, key=attrgetter("track_id")))
    return [
        max(song, key=lambda part: part.end - part.start)._replace(start=song[0].start, end=song[-1].end)
        for song in songs
    ]


def _find_songs(music: Iterable[_MusicInterval]) -> Iterator[tuple[float, GenreSet]]:
    """Yield each song's start and genres. Consecutive segments with one title are one song, up to MAX_SONG_S."""
    for title, group in groupby(music, key=attrgetter("title")):
        parts = list(group)
        if title and len(parts) > 1 and parts[-1].end - parts[0].start <= MAX_SONG_S:
            parts = _join_parts(parts)
        for start, end, _, genres, _ in parts:
            if end - start >= MIN_SONG_S:
                yield start, genres


class SpanAggregator:
    """Aggregates the history's closed and open spans into a list of periods."""

    def __init__(self, database: sqlite3.Connection, periods: Sequence[Period]) -> None:
        self._database = database
        self._periods = periods
        self._intervals = [
            (start, end, period_index) for period_index, period in enumerate(periods) for start, end in period.intervals
        ]
        self._interval_ends = [end for _, end, _ in self._intervals]
        self._parents = select_genre_parents(database)
        self._spellings = {normalize_label(genre): genre for genre in self._parents}
        self._get_genre_set = cache(self._build_genre_set)

    def _build_genre_set(self, genres_json: str) -> GenreSet:
        """Decode `genres_json`, and unify the spellings of different models."""
        spellings = (self._spellings.setdefault(normalize_label(genre), genre) for genre in decode_genres(genres_json))
        names = tuple(dict.fromkeys(spellings))
        lineage = tuple(get_primary_lineage(names, self._parents))
        ancestors = {genre: [name for name in get_ancestors(genre, self._parents) if name in names] for genre in names}
        return GenreSet(
            names or (UNSURE,), lineage, tuple((genre, chain[-1]) for genre, chain in ancestors.items() if chain)
        )

    def resolve_genre(self, genre: str) -> str:
        """Return the spelling under which the user-entered `genre` is aggregated."""
        return find_label(genre, self._spellings.values()) or genre.lower()

    def aggregate_sources(self, sources: Sequence[str]) -> dict[str, list[PeriodTotals]]:
        """Return the totals per period for each of `sources` that has spans. Empty `sources` selects all."""
        if not self._intervals:
            return {}
        query = Query(tuple(sources), since=self._intervals[0][0], until=self._intervals[-1][1])
        condition, parameters = query.build_where_clause(self._database)
        rows = self._database.execute(
            f"SELECT {_COLUMNS} FROM closed_spans WHERE {condition}"
            f" UNION ALL SELECT {_COLUMNS} FROM open_spans WHERE {condition} ORDER BY source, start_time",
            parameters * 2,
        )
        return {
            source: self._aggregate_source(spans)
            for source, spans in groupby(read_spans(rows), key=attrgetter("source"))
        }

    def _aggregate_source(self, spans: Iterable[Span]) -> list[PeriodTotals]:
        period_totals = [PeriodTotals(period.duration_s) for period in self._periods]
        for start, genres in _find_songs(self._add_spans(spans, period_totals)):
            interval_index = bisect_right(self._interval_ends, start)
            if interval_index < len(self._intervals) and self._intervals[interval_index][0] <= start:
                period_totals[self._intervals[interval_index][2]].song_counts[genres] += 1
        return period_totals

    def _add_spans(self, spans: Iterable[Span], period_totals: list[PeriodTotals]) -> Iterator[_MusicInterval]:
        """Add each span to the periods that it overlaps, and yield those that are music."""
        previous_span = None
        for period_index, (span, start, end) in iter_clipped_spans(spans, self._periods):
            genres = self._get_genre_set(span.genres)
            period_totals[period_index].add_span(span, genres, end - start)
            if span is not previous_span and get_counted_kind(span) == "music":
                yield _MusicInterval(span.start_time, span.end_time, span.title, genres, span.track_id)
            previous_span = span
