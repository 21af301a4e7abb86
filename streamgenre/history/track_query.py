"""Lists tracks with their plays, and orders them for review."""

import sqlite3
from collections.abc import Sequence
from datetime import tzinfo
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamgenre.history.query import Query, span_to_dict
from streamgenre.history.schema import Span, open_transaction
from streamgenre.history.track_labels import is_slogan

MAX_JINGLE_S = 14.0
"""Most adverts last 15 s or more."""
SHORT_ITEM_INTERVAL = 4
"""While songs remain, only every fourth item for review is a short repeated one."""

_UNCERTAINTY = "1 - coalesce(confidence, iif(kind = 'music' AND genres = '[]', 0, 1))"
_AIRTIME = "sum(end_time - start_time)"
_IS_SHORT = "coalesce((SELECT is_short FROM tracks WHERE tracks.id = track_id), false)"
_IS_UNREVIEWED = "coalesce(label_origin, 'pool') = 'pool'"


class TrackSummary(NamedTuple):
    """A track's plays in a range, or one segment that has no track."""

    span: Span
    """The latest play, preferably one that has the track's labels."""
    play_count: int
    airtime_s: float
    is_short: bool

    @property
    def suggested_category(self) -> str | None:
        """What a short track probably is, unless a user or the library has labelled it."""
        if not self.is_short or self.span.label_origin != "pool":
            return None
        return "jingle" if self.airtime_s / self.play_count <= MAX_JINGLE_S else "advert"


def _select_summaries(
    database: sqlite3.Connection, query: Query, condition: str, order: str, limit: int | None, is_tracked: bool = True
) -> list[TrackSummary]:
    """Summarize the segments that match `query` and the SQL `condition`: by track, or else each untracked one."""
    filters, parameters = query.build_where_clause(database)
    key = "track_id" if is_tracked else "source, start_time"
    # With one max(), SQLite takes the bare columns from the row that has the maximum.
    rows = database.execute(
        f"SELECT *, count(*), {_AIRTIME}, {_IS_SHORT}, max(end_time - iif(label_origin = 'play', 1e12, 0))"
        f" FROM closed_spans WHERE {filters} AND {condition} AND track_id IS {'NOT NULL' if is_tracked else 'NULL'}"
        f" GROUP BY {key} ORDER BY {order}, end_time DESC LIMIT ?",
        [*parameters, limit or -1],
    )
    return [
        TrackSummary(msgspec.convert(fields, Span, strict=False), play_count, airtime_s, bool(is_short))
        for *fields, play_count, airtime_s, is_short, _ in rows
    ]


def list_tracks(state_dir: Path, query: Query, limit: int | None = None) -> list[TrackSummary]:
    """Return the tracks that have plays which match `query`, most played first."""
    with open_transaction(state_dir) as database:
        return _select_summaries(database, query, "true", f"count(*) DESC, {_AIRTIME} DESC", limit)


def list_slogans(state_dir: Path, query: Query) -> set[str]:
    """Return the titles of the spans that match `query` which name a station or a programme, and no track."""
    with open_transaction(state_dir) as database:
        filters, parameters = query.build_where_clause(database)
        rows = database.execute(
            f"SELECT * FROM (SELECT DISTINCT title FROM closed_spans WHERE {filters} AND track_id IS NOT NULL)"
            " AS used WHERE NOT EXISTS (SELECT 1 FROM tracks WHERE tracks.title = used.title)",
            parameters,
        )
        return {title for (title,) in rows.fetchall() if title and is_slogan(database, title)}


def _get_priority(summary: TrackSummary) -> float:
    """Return the expected seconds of airtime with a wrong label, as `_UNCERTAINTY` does."""
    span = summary.span
    if span.confidence is None:
        return summary.airtime_s if (span.kind, span.genres) == ("music", "[]") else 0.0
    return summary.airtime_s * (1 - span.confidence)


def _interleave_items(songs: Sequence[TrackSummary], short_items: Sequence[TrackSummary]) -> list[TrackSummary]:
    items = list(songs)
    for number, item in enumerate(short_items, 1):
        items.insert(number * SHORT_ITEM_INTERVAL - 1, item)
    return items


def query_review_queue(state_dir: Path, query: Query, limit: int) -> list[TrackSummary]:
    """Return up to `limit` unreviewed tracks and untracked segments, by airtime times uncertainty.

    Short tracks of any kind are interleaved, by airtime. The rest is music, unless `query.kinds` is set.
    """
    kinds = "kind != 'outage'" if query.kinds else "kind = 'music'"
    condition, order = f"{_IS_UNREVIEWED} AND {kinds} AND NOT {_IS_SHORT}", f"{_AIRTIME} * ({_UNCERTAINTY}) DESC"
    with open_transaction(state_dir) as database:
        songs = _select_summaries(database, query, condition, order, limit)
        songs += _select_summaries(database, query, condition, order, limit, is_tracked=False)
        short_items = _select_summaries(database, query, f"{_IS_UNREVIEWED} AND {_IS_SHORT}", f"{_AIRTIME} DESC", limit)
    return _interleave_items(sorted(songs, key=_get_priority, reverse=True), short_items)[:limit]


def summary_to_dict(summary: TrackSummary, zone: tzinfo | None) -> dict[str, Any]:
    """Return the JSON representation of `summary.span`, with the totals of all the plays."""
    return span_to_dict(summary.span, zone) | {
        "play_count": summary.play_count,
        "airtime_seconds": round(summary.airtime_s, 3),
        "suggested_category": summary.suggested_category,
    }
