"""The `recordings` table, which locates imported audio in its files. Each function runs in its caller's transaction."""

import os
import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from streamgenre.intervals import subtract_intervals


class RecordedInterval(NamedTuple):
    """An interval of a source's history that was labelled from one file. Those of a source never overlap."""

    source: str
    start_time: float
    end_time: float
    path: str
    """Absolute. It is stored as bytes, since a path need not be valid UTF-8."""
    offset_s: float
    """The position in the file that corresponds to `start_time`."""
    file_duration_s: float
    """The duration that decoding the whole file gave."""
    fingerprint: str
    """An encoded `FileFingerprint`."""
    playable: bool
    """False if the source's excerpts are turned off."""

    @property
    def file_start_time(self) -> float:
        return self.start_time - self.offset_s

    def clip_to(self, start_time: float, end_time: float) -> "RecordedInterval":
        offset_s = self.offset_s + start_time - self.start_time
        return self._replace(start_time=start_time, end_time=end_time, offset_s=offset_s)


_COLUMNS = ", ".join(RecordedInterval._fields)


def _parse_row(row: tuple[object, ...]) -> RecordedInterval:
    recording = RecordedInterval._make(row)
    return recording._replace(path=os.fsdecode(recording.path))


def select_recordings(
    database: sqlite3.Connection, source: str, start_time: float, end_time: float
) -> list[RecordedInterval]:
    """Return the recordings of `source` that overlap the range, in order."""
    # They never overlap, so the first that ends after `end_time` bounds the index scan.
    statement = (
        f"SELECT {_COLUMNS} FROM recordings WHERE source = :source AND end_time > :start AND start_time < :end"
        " AND end_time <= coalesce((SELECT min(end_time) FROM recordings WHERE source = :source AND end_time >= :end),"
        " :end) ORDER BY end_time"
    )
    return list(map(_parse_row, database.execute(statement, {"source": source, "start": start_time, "end": end_time})))


def delete_recordings(database: sqlite3.Connection, source: str, start_time: float, end_time: float) -> None:
    """Remove the range from the recordings of `source`, clipping those that straddle it."""
    for recording in select_recordings(database, source, start_time, end_time):
        database.execute("DELETE FROM recordings WHERE source = ? AND end_time = ?", (source, recording.end_time))
        for interval in subtract_intervals(recording.start_time, recording.end_time, [(start_time, end_time)]):
            _insert_row(database, recording.clip_to(*interval))


def _insert_row(database: sqlite3.Connection, recording: RecordedInterval) -> None:
    values = recording._asdict() | {"path": os.fsencode(recording.path)}
    database.execute(f"INSERT INTO recordings ({_COLUMNS}) VALUES ({', '.join(f':{name}' for name in values)})", values)


def insert_recordings(database: sqlite3.Connection, recordings: Iterable[RecordedInterval]) -> None:
    """Insert `recordings`, which replace any others in their time."""
    for recording in recordings:
        delete_recordings(database, recording.source, recording.start_time, recording.end_time)
        _insert_row(database, recording)


def update_path(database: sqlite3.Connection, recording: RecordedInterval, path: str) -> None:
    statement = "UPDATE recordings SET path = ? WHERE source = ? AND end_time = ?"
    database.execute(statement, (os.fsencode(path), recording.source, recording.end_time))


def update_playable(database: sqlite3.Connection, playable_by_source: Mapping[str, bool]) -> None:
    database.executemany(
        "UPDATE recordings SET playable = :playable WHERE source = :source AND playable != :playable",
        [{"source": source, "playable": playable} for source, playable in playable_by_source.items()],
    )
