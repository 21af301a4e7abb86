"""Derives a segment's or a track's corrected values from `corrections`, in the caller's transaction.

A row with a `track_id` applies to the track, and any other to its `segment` alone. A row sets the labels if it has a
`kind`, and the title if it has a `title`.
"""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from streamgenre.history.schema import MAX_SPAN_S, format_segment_id
from streamgenre.history.splitting import Row, select_rows


class CorrectedValues(NamedTuple):
    """The result of a sequence of corrections. A value that none of them sets is None."""

    kind: str | None = None
    genres: str | None = None
    category: str | None = None
    this_play: bool | None = None
    title: str | None = None


def _reduce_corrections(rows: Iterable[Row], track_id: int | None) -> CorrectedValues:
    """Apply `rows` in order. One for another `track_id` clears what it sets, since it supersedes the earlier ones."""
    values = CorrectedValues()
    for row in rows:
        applied = row if row["track_id"] == track_id else dict.fromkeys(row)
        if row["kind"] is not None:
            values = values._replace(**{name: applied[name] for name in ("kind", "genres", "category", "this_play")})
        if row["title"] is not None:
            values = values._replace(title=applied["title"] or None)
    return values


def select_track_correction(database: sqlite3.Connection, track_id: int) -> CorrectedValues:
    rows = select_rows(database, "corrections", "track_id = :id ORDER BY number", {"id": track_id})
    return _reduce_corrections(rows, track_id)


def update_corrected_columns(database: sqlite3.Connection, source: str, start_time: float) -> None:
    """Copy the result of a segment's own corrections to its row in `spans`."""
    parameters = {"segment": format_segment_id(source, start_time)}
    values = _reduce_corrections(
        select_rows(database, "corrections", "segment = :segment ORDER BY number", parameters), None
    )
    database.execute(
        "UPDATE spans SET corrected_kind = :kind, corrected_genres = :genres, corrected_category = :category,"
        " this_play = :this_play, corrected_title = :title WHERE source = :source AND start_time = :start"
        f" AND end_time BETWEEN :start AND :start + {MAX_SPAN_S} AND kind != 'outage'",
        values._asdict() | {"source": source, "start": start_time},
    )
