"""The `plays` table, and the index's revisions of it. Each function runs in its caller's transaction.

The plays of a source never overlap. They are stored apart from `spans`, so either may be written first.
"""

import sqlite3
from collections.abc import Iterable, Sequence

from streamgenre.history.former_spans import delete_former_spans
from streamgenre.history.partition import get_duration_s
from streamgenre.history.recutting import recut_spans, select_plays
from streamgenre.history.schema import MAX_SPAN_S
from streamgenre.history.splitting import Row, clip_row, cut_rows, insert_row, select_rows, shift_row
from streamgenre.history.track_inheritance import merge_tracks, split_track
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.history.track_revisions import RevisionReader
from streamgenre.intervals import Interval
from streamgenre.tracks.records import Discovery, Play, Reassignment

MAX_GAP_S = 30.0
"""Two parts of one airing are joined across an interruption of up to this long."""
OFFSET_TOLERANCE_S = 2.0
MAX_SPEED_ERROR = 0.04
MIN_PLAY_S = 2.0
"""What a new play leaves of an earlier one is dropped if it is shorter."""
_EXCERPT_DELAY_S = 0.501
_PLAY_COLUMNS = ("track_id", "source", "start_time", "end_time", "offset_s")


def get_excerpt_time(start_time: float) -> float:
    """Return the time under which a play's own excerpt is stored. It differs from a segment's at `start_time`."""
    return round(start_time + _EXCERPT_DELAY_S, 3)


def select_max_track_id(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(id), 0) FROM tracks").fetchone()[0])


def cut_plays(database: sqlite3.Connection, source: str, interval: Interval) -> list[Row]:
    """Remove `interval` from the plays of `source`, and return the removed parts."""
    return cut_rows(database, "plays", select_plays(database, source, interval), interval)


def _is_same_airing(first: Row, second: Row, is_continuation: bool) -> bool:
    """Return whether `second` resumes `first`, as opposed to starting its track again."""
    elapsed_s = second["start_time"] - first["start_time"]
    offset_error_s = abs(second["offset_s"] - first["offset_s"] - elapsed_s)
    return (
        first["track_id"] == second["track_id"]
        and second["end_time"] - first["start_time"] < MAX_SPAN_S
        and (is_continuation or offset_error_s <= OFFSET_TOLERANCE_S + MAX_SPEED_ERROR * elapsed_s)
    )


def insert_play(database: sqlite3.Connection, play: Row, is_continuation: bool = False) -> set[int]:
    """Insert `play` over any others, joined with the rest of its airing. Return the tracks that lost time."""
    source, start_time, end_time = play["source"], play["start_time"], play["end_time"]
    track_ids = {row["track_id"] for row in cut_plays(database, source, (start_time, end_time))}
    neighbours = select_plays(database, source, (start_time - MAX_GAP_S, end_time + MAX_GAP_S))
    previous = next((row for row in reversed(neighbours) if row["start_time"] < start_time), None)
    following = next((row for row in neighbours if row["start_time"] > start_time), None)
    removed_rows = [row for row in neighbours if get_duration_s(row) < MIN_PLAY_S]
    if previous and _is_same_airing(previous, play, is_continuation):
        play = previous | {"end_time": end_time}
        removed_rows.append(previous)
    if following and _is_same_airing(play, following, False):
        play = play | {"end_time": following["end_time"]}
        removed_rows.append(following)
    database.executemany("DELETE FROM plays WHERE rowid = ?", [(row["rowid"],) for row in removed_rows])
    insert_row(database, "plays", play)
    return track_ids


def _insert_plays(database: sqlite3.Connection, plays: Sequence[Play]) -> set[int]:
    """Insert `plays`, re-cut their spans, and return the tracks that changed."""
    track_ids = {play.track_id for play in plays}
    for play in plays:
        row = shift_row({name: getattr(play, name) for name in _PLAY_COLUMNS}, 0)  # Rounds to the millisecond.
        if get_duration_s(row) > 0:
            row = clip_row(row, row["start_time"], row["start_time"] + MAX_SPAN_S - 1)
            track_ids |= insert_play(database, row, play.is_continuation)
    return track_ids | recut_spans(database, plays)


def _apply_reassignment(database: sqlite3.Connection, revision: Reassignment) -> set[int]:
    """Move the plays and the users' work, and return the tracks that changed."""
    rows = select_rows(database, "plays", "track_id = :id", {"id": revision.old_track_id})
    revised_plays = []
    for row in rows:
        play = Play(*(row[name] for name in _PLAY_COLUMNS))
        if (parts := revision.reassign_play(play)) != [play]:
            database.execute("DELETE FROM plays WHERE rowid = ?", (row["rowid"],))
            revised_plays += parts
    track_ids = _insert_plays(database, revised_plays)
    if revision.is_merge:
        merge_tracks(database, revision.old_track_id, revision.new_track_id)
        return track_ids | {revision.new_track_id}
    if revised_plays:
        split_track(database, revision.old_track_id, revision.new_track_id)
    return track_ids


def store_plays(database: sqlite3.Connection, reader: RevisionReader, plays: Iterable[Play]) -> None:
    """Apply the revisions that the history has not seen, insert `plays`, and update their spans and tracks."""
    (applied_number,) = database.execute("SELECT coalesce(max(number), 0) FROM track_revision").fetchone()
    changes = reader.read_changes(applied_number, plays)
    track_ids: set[int] = set()
    for revision in changes.revisions:
        if isinstance(revision, Discovery):
            track_ids |= _insert_plays(database, [revision.play])
        else:
            track_ids |= _apply_reassignment(database, revision)
    refresh_tracks(database, track_ids | _insert_plays(database, changes.plays))
    if changes.last_number != applied_number:
        database.execute("DELETE FROM track_revision")
        database.execute("INSERT INTO track_revision VALUES (?)", (changes.last_number,))


def shift_plays(database: sqlite3.Connection, source: str, shifts: Sequence[tuple[Interval, float]]) -> None:
    """Shift the plays in each of the sorted intervals by its number of seconds, as its span was."""
    plays = []
    for interval, shift_s in shifts:
        delete_former_spans(database, source, interval)
        plays += [shift_row(play, shift_s) for play in cut_plays(database, source, interval)]
    for play in plays:
        insert_play(database, play)
