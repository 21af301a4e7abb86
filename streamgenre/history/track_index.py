"""Keeps the track index in step with the history's corrections, deletions and retention."""

from __future__ import annotations

import math
import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING

from streamgenre.history.schema import open_transaction
from streamgenre.intervals import Interval

if TYPE_CHECKING:
    from streamgenre.tracks.index import TrackIndex

_IS_CORRECTED = "id IN (SELECT track_id FROM corrections WHERE track_id IS NOT NULL)"
_IS_UNPLAYED = "library_duration_s IS NULL AND NOT EXISTS (SELECT 1 FROM plays WHERE track_id = tracks.id)"


def open_existing_index(state_dir: Path, timeout_s: float = 30.0) -> TrackIndex | None:
    """Open the track index, or return None if `state_dir` has none."""
    from streamgenre.tracks.index import DIRECTORY_NAME, TrackIndex  # Imported lazily: NumPy slows start-up.

    if not (state_dir / DIRECTORY_NAME).is_dir():
        return None
    return TrackIndex(state_dir, timeout_s, open_timeout_s=timeout_s)


def pin_corrected_tracks(state_dir: Path) -> None:
    """Exempt the tracks that have a correction, and only those, from eviction."""
    with open_transaction(state_dir) as database:
        changes = database.execute(f"SELECT NOT is_pinned, id FROM tracks WHERE is_pinned != ({_IS_CORRECTED})")
        pins = changes.fetchall()
    if pins and (index := open_existing_index(state_dir)):
        with index:
            for is_pinned, track_id in pins:
                index.pin_track(track_id, is_pinned)
        with open_transaction(state_dir, write=True) as database:
            database.executemany("UPDATE tracks SET is_pinned = ? WHERE id = ?", pins)


def delete_unplayed_tracks(database: sqlite3.Connection, track_ids: set[int]) -> list[int]:
    """Delete, with their corrections, those of `track_ids` that have no plays and are not in the library."""
    statement = f"DELETE FROM tracks WHERE id = ? AND {_IS_UNPLAYED}"
    deleted_ids = [track_id for track_id in track_ids if database.execute(statement, (track_id,)).rowcount]
    database.executemany("DELETE FROM corrections WHERE track_id = ?", [(track_id,) for track_id in deleted_ids])
    return deleted_ids


def delete_learned(state_dir: Path, source: str | None, interval: Interval) -> None:
    """Delete the fingerprints that were learned from `source`, or from any, but those of the history's tracks."""
    if index := open_existing_index(state_dir):
        with index:
            with open_transaction(state_dir) as database:
                retained_ids = {track_id for (track_id,) in database.execute("SELECT id FROM tracks")}
            index.delete_learned(source, *interval, retained_ids)


def prune_index(state_dir: Path, before: float | None) -> None:
    """Update the pins. With `before`, delete older plays, and the uncorrected tracks that then have none."""
    pin_corrected_tracks(state_dir)
    if before is None:
        return
    with open_transaction(state_dir, write=True) as database:
        database.execute(
            "DELETE FROM plays WHERE end_time < ? AND NOT EXISTS (SELECT 1 FROM spans WHERE track_id = plays.track_id"
            " AND end_time > plays.start_time AND start_time < plays.end_time AND source = plays.source"
            " AND end_time < plays.end_time + 60)",
            (before,),
        )
        database.execute(f"DELETE FROM tracks WHERE {_IS_UNPLAYED} AND NOT {_IS_CORRECTED}")
    delete_learned(state_dir, None, (-math.inf, before))
