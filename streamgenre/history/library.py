"""Stores the tags of a station's music library."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from streamgenre.history.plays import store_plays
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.history.track_revisions import RevisionReader


class LibraryTrack(NamedTuple):
    """A file's track in the index, and its tags."""

    track_id: int
    title: str | None
    """Such as "Artist - Title"."""
    genres: Sequence[str]
    """In the history's spelling, with each subgenre preceded by its ancestors."""
    duration_s: float


def add_library_tracks(database: sqlite3.Connection, state_dir: Path, tracks: Sequence[LibraryTrack]) -> None:
    """Add or update the tags of `tracks`, and give them the plays of the learned tracks that were merged into them."""
    database.executemany(
        "INSERT INTO tracks (id, library_title, library_genres, library_duration_s) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (id) DO UPDATE SET library_title = excluded.library_title,"
        " library_genres = excluded.library_genres, library_duration_s = excluded.library_duration_s",
        [
            (track_id, title or None, json.dumps(list(genres), ensure_ascii=False) if genres else None, duration_s)
            for track_id, title, genres, duration_s in tracks
        ],
    )
    refresh_tracks(database, {track.track_id for track in tracks})
    with closing(RevisionReader(state_dir)) as revisions:
        store_plays(database, revisions, [])
