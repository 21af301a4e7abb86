"""Derives each track's labels and title, which the views give to all its plays, from corrections, tags and the pool."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from streamgenre.history.correction_log import CorrectedValues, select_track_correction
from streamgenre.history.pooling import Evidence, pool_evidence
from streamgenre.history.schema import IS_TITLED_SONG, decode_genres
from streamgenre.tracks.records import MAX_SHORT_S

MAX_POOLED_PLAY_COUNT = 200
"""Only this many of the latest plays are pooled, which bounds the cost of storing one more."""
MIN_SLOGAN_TRACK_COUNT = 3
"""A stream title that this many songs have had names a station or a programme. Two may be versions of one song."""

_LATEST_PLAYS = f"track_id = ? ORDER BY end_time DESC LIMIT {MAX_POOLED_PLAY_COUNT}"


class TrackInfo(NamedTuple):
    """What is known of a track. `kind` and `label_origin` are None if nothing has labelled it."""

    track_id: int
    kind: str | None
    genres: tuple[str, ...]
    confidence: float | None
    category: str | None
    title: str | None
    label_origin: str | None
    is_short: bool

    @property
    def is_corrected(self) -> bool:
        """Whether the labels are a user's or the library's, as opposed to the model's."""
        return self.label_origin in ("track", "library")


class _Labels(NamedTuple):
    label_origin: str | None = None
    kind: str | None = None
    genres: str | None = None
    confidence: float | None = None


def select_track_info(database: sqlite3.Connection, track_id: int) -> TrackInfo | None:
    statement = "SELECT kind, genres, confidence, category, title, label_origin, is_short FROM tracks WHERE id = ?"
    if not (row := database.execute(statement, (track_id,)).fetchone()):
        return None
    kind, genres_json, confidence, category, title, label_origin, is_short = row
    genres = decode_genres(genres_json or "[]")
    return TrackInfo(track_id, kind, genres, confidence, category, title, label_origin, bool(is_short))


def _choose_labels(
    database: sqlite3.Connection, track_id: int, correction: CorrectedValues, library_genres: str | None
) -> _Labels:
    if correction.kind:
        return _Labels("track", correction.kind, correction.genres, None if correction.genres == "[]" else 1.0)
    if library_genres:
        return _Labels("library", "music", library_genres, 1.0)
    weight = "(end_time - start_time) * coalesce(purity, 1)"
    statement = f"SELECT {weight}, kind, genres, scores, confidence FROM spans WHERE {_LATEST_PLAYS}"
    if not (evidence := list(map(Evidence._make, database.execute(statement, (track_id,))))):
        return _Labels()
    kind, genres, confidence = pool_evidence(evidence)
    return _Labels("pool", kind, json.dumps(genres, ensure_ascii=False), confidence)


def is_slogan(database: sqlite3.Connection, title: str) -> bool:
    """Return whether `title` is the stream title of too many songs to name any of them."""
    statement = (
        f"SELECT DISTINCT track_id FROM spans WHERE title = ? AND {IS_TITLED_SONG} LIMIT {MIN_SLOGAN_TRACK_COUNT}"
    )
    return len(database.execute(statement, (title,)).fetchall()) == MIN_SLOGAN_TRACK_COUNT


def _choose_stream_title(database: sqlite3.Connection, track_id: int, slogans: set[str]) -> str | None:
    """Return the title of most of the track's titled plays, if any. Add the slogans among them to `slogans`."""
    rows = database.execute(f"SELECT title FROM spans WHERE {_LATEST_PLAYS}", (track_id,))
    counts = Counter(title for (title,) in rows if title)
    slogans.update(title for title in counts.keys() - slogans if is_slogan(database, title))
    counts = Counter({title: count for title, count in counts.items() if title not in slogans})
    return next((str(title) for title, count in counts.most_common(1) if 2 * count > counts.total()), None)


def _refresh_track(database: sqlite3.Connection, track_id: int, slogans: set[str]) -> None:
    database.execute("INSERT OR IGNORE INTO tracks (id) VALUES (?)", (track_id,))
    library_title, library_genres, duration_s = database.execute(
        "SELECT library_title, library_genres, coalesce(library_duration_s, (SELECT max(end_time - start_time)"
        f" FROM (SELECT * FROM plays WHERE {_LATEST_PLAYS}))) FROM tracks WHERE id = ?",
        (track_id, track_id),
    ).fetchone()
    is_short = duration_s is not None and duration_s <= MAX_SHORT_S
    correction = select_track_correction(database, track_id)
    if duration_s is None and correction == CorrectedValues():  # Merged, or its last play is gone.
        database.execute("DELETE FROM tracks WHERE id = ?", (track_id,))
        return
    labels = _choose_labels(database, track_id, correction, library_genres)
    category = correction.category or ("song" if labels.kind == "music" and not is_short else None)
    # A stream keeps the previous song's title through adverts and jingles.
    title = (
        correction.title or library_title or (None if is_short else _choose_stream_title(database, track_id, slogans))
    )
    database.execute(
        "UPDATE tracks SET (label_origin, kind, genres, confidence, category, title, is_short) = (?, ?, ?, ?, ?, ?, ?)"
        " WHERE id = ?",
        (*labels, category, title, is_short, track_id),
    )


def refresh_tracks(database: sqlite3.Connection, track_ids: Iterable[int]) -> None:
    """Derive the rows of `tracks` again, after a change to their plays, corrections or tags."""
    slogans: set[str] = set()
    for track_id in track_ids:
        _refresh_track(database, track_id, slogans)
    for slogan in list(slogans):
        for (track_id,) in database.execute("SELECT id FROM tracks WHERE title = ?", (slogan,)).fetchall():
            _refresh_track(database, track_id, slogans)
