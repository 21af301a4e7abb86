"""Passes corrections and library tags on when the index merges or splits tracks, in the caller's transaction."""

import sqlite3

from streamgenre.history.correction_log import select_track_correction
from streamgenre.history.former_spans import FormerSpan, select_former_span
from streamgenre.history.schema import MAX_SPAN_S, parse_segment_id
from streamgenre.history.splitting import Row, insert_row, select_rows
from streamgenre.kinds import NON_MUSIC_CATEGORIES

_LIBRARY_COLUMNS = "library_title, library_genres, library_duration_s"


def merge_tracks(database: sqlite3.Connection, old_id: int, new_id: int) -> None:
    """Give the corrections and the tags of `old_id` to `new_id`.

    If both have corrections the latest applies, and undoing it reveals the earlier one.
    """
    parameters = {"old": old_id, "new": new_id}
    database.execute("UPDATE corrections SET track_id = :new WHERE track_id = :old", parameters)
    database.execute("INSERT OR IGNORE INTO tracks (id) VALUES (:new)", parameters)
    database.execute(
        f"UPDATE tracks SET ({_LIBRARY_COLUMNS}) = (SELECT {_LIBRARY_COLUMNS} FROM tracks WHERE id = :old)"
        " WHERE id = :new AND library_duration_s IS NULL",
        parameters,
    )
    database.execute("DELETE FROM tracks WHERE id = :old", parameters)


def _describes_track(database: sqlite3.Connection, correction: Row, track_id: int) -> bool:
    """Return whether the excerpt of the segment on which `correction` was made lies in a play of `track_id`."""
    source, start_time = parse_segment_id(correction["segment"])
    span = select_former_span(database, source, start_time) or FormerSpan(start_time, start_time + 8)
    statement = (
        "SELECT 1 FROM plays WHERE track_id = :id AND source = :source AND start_time <= :time"
        f" AND end_time > :time AND end_time < :time + {MAX_SPAN_S}"
    )
    return bool(database.execute(statement, {"id": track_id, "source": source, "time": span.excerpt_time}).fetchone())


def split_track(database: sqlite3.Connection, old_id: int, new_id: int) -> None:
    """Give each correction of `old_id` to the part that the user heard. Both parts of an advert or jingle stay one."""
    is_short_item = select_track_correction(database, old_id).category in NON_MUSIC_CATEGORIES
    for correction in select_rows(database, "corrections", "track_id = :id ORDER BY number", {"id": old_id}):
        other_id = new_id
        if _describes_track(database, correction, new_id):
            database.execute("UPDATE corrections SET track_id = ? WHERE number = ?", (new_id, correction["number"]))
            other_id = old_id
        if is_short_item and correction["kind"]:
            insert_row(database, "corrections", correction | {"number": None, "track_id": other_id, "title": None})
