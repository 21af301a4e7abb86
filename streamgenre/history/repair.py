"""Rebuilds a corrupt history from its readable rows, and keeps the corrupt file as a backup."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from streamgenre.database import connect_versioned
from streamgenre.events import AnyEvent, Segment
from streamgenre.files import lock_state_dir
from streamgenre.history.orphans import delete_orphans
from streamgenre.history.recutting import recut_spans
from streamgenre.history.schema import (
    HISTORY_FILE_NAME,
    MAX_SPAN_S,
    MIGRATIONS,
    HistoryError,
    Span,
    StoredGenres,
    StoredScores,
    is_corruption,
    require_history_file,
    translate_database_errors,
)
from streamgenre.history.spans import insert_segment, segment_to_span
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.model.error_rates import ErrorRates

MAX_BATCH_ROW_COUNT = 500
MAX_ROWID = 2**62
_RECOVERED_TABLES = (
    *("spans", "events", "drafts", "corrections", "counters", "genres"),
    *("error_rates", "audits", "audit_frames", "audit_draws", "recordings"),
    *("plays", "tracks", "former_spans", "track_revision"),
)
_READ_ERRORS = (sqlite3.DatabaseError, ValueError)
_NUMERIC_COLUMNS = {
    "audit_frames": ("audit", "start_time", "end_time", "sampled"),
    "audit_draws": ("audit", "position", "time", "rate", "sort_key"),
    "recordings": ("start_time", "end_time", "offset_s", "file_duration_s"),
    "plays": ("start_time", "end_time", "track_id", "offset_s"),
    "tracks": ("id", "is_short"),
    "former_spans": ("start_time", "end_time"),
    "track_revision": ("number",),
}
_JSON_COLUMN_TYPES: dict[str, Any] = {
    "genres": StoredGenres,
    "corrected_genres": StoredGenres,
    "library_genres": StoredGenres,
    "scores": StoredScores,
    "rates": ErrorRates,
    "request": dict,
    "body": AnyEvent,
    "segments": list[Segment],
}


def _try_read_rows(corrupt: sqlite3.Connection, table: str, rowid: int, limit: int) -> list[sqlite3.Row] | None:
    """Return up to `limit` rows starting at `rowid`, or None if they are unreadable."""
    try:
        return corrupt.execute(
            f"SELECT rowid AS rowid, * FROM {table} WHERE rowid >= ? LIMIT ?", (rowid, limit)
        ).fetchall()
    except _READ_ERRORS:
        return None


def _find_readable_rowid(corrupt: sqlite3.Connection, table: str, rowid: int) -> int | None:
    """Return the first readable rowid after `rowid`, found by exponential and then binary search."""
    step = 1
    while _try_read_rows(corrupt, table, rowid + step, 1) is None:
        rowid += step
        step *= 2
        if rowid + step > MAX_ROWID:
            return None
    while step > 1:
        step //= 2
        if _try_read_rows(corrupt, table, rowid + step, 1) is None:
            rowid += step
    return rowid + 1


def _iter_rows_by_rowid(corrupt: sqlite3.Connection, table: str) -> Iterator[sqlite3.Row]:
    rowid: int | None = 0
    limit = MAX_BATCH_ROW_COUNT
    while rowid is not None and (rows := _try_read_rows(corrupt, table, rowid, limit)) != []:
        if rows and rowid <= rows[-1]["rowid"] < MAX_ROWID:
            yield from rows
            rowid = rows[-1]["rowid"] + 1
            limit = min(2 * limit, MAX_BATCH_ROW_COUNT)
        elif limit > 1:
            limit = 1
        else:
            rowid = _find_readable_rowid(corrupt, table, rowid)


def _validate_row(table: str, row: dict[str, Any]) -> None:
    """Raise ValueError if `row` is malformed although SQLite can read it."""
    if table == "spans":
        msgspec.convert([row.get(name, Span._field_defaults.get(name)) for name in Span._fields], Span)
    msgspec.convert([row[column] for column in _NUMERIC_COLUMNS.get(table, ())], list[float])
    for column, expected_type in _JSON_COLUMN_TYPES.items():
        if row.get(column) is not None:
            msgspec.json.decode(str(row[column]), type=expected_type)


def _iter_readable_rows(corrupt: sqlite3.Connection, table: str) -> Iterator[dict[str, Any]]:
    if table in ("counters", "genres"):  # WITHOUT ROWID tables.
        with suppress(*_READ_ERRORS):
            yield from map(dict, corrupt.execute(f"SELECT * FROM {table}"))
    else:
        for row in map(dict, _iter_rows_by_rowid(corrupt, table)):
            del row["rowid"]
            yield row


def _copy_table(corrupt: sqlite3.Connection, rebuilt: sqlite3.Connection, table: str) -> None:
    for row in _iter_readable_rows(corrupt, table):
        with suppress(ValueError):
            _validate_row(table, row)
            placeholders = ", ".join("?" * len(row))
            rebuilt.execute(
                f"INSERT OR IGNORE INTO {table} ({', '.join(row)}) VALUES ({placeholders})", list(row.values())
            )


def _restore_from_events(rebuilt: sqlite3.Connection) -> None:
    """Restore missing spans and counters from `events`, which duplicates the daemon's segments and each `seq`."""
    missing_segments = rebuilt.execute(
        "SELECT body FROM events WHERE type = 'segment' AND (source, seq) IN"
        " (SELECT source, seq FROM events WHERE type = 'segment' EXCEPT SELECT source, seq FROM spans)"
    )
    for (body,) in missing_segments:
        with suppress(ValueError):
            segment = msgspec.json.decode(body, type=Segment)
            if segment.start_time is not None and segment.end_time is not None:
                insert_segment(rebuilt, segment_to_span(segment))
    rebuilt.execute("DELETE FROM counters WHERE typeof(seq) != 'integer' OR topic NOT LIKE '%/%/'")
    rebuilt.execute(
        "INSERT INTO counters SELECT type || '/' || source || '/', max(seq) FROM events WHERE typeof(seq) = 'integer'"
        " GROUP BY source, type ON CONFLICT (topic) DO UPDATE SET seq = max(seq, excluded.seq)"
    )


def _restore_tracks(rebuilt: sqlite3.Connection) -> None:
    """Restore lost plays from `spans`, and derive from the plays the boundaries and labels that were lost."""
    rebuilt.execute(
        "INSERT INTO plays SELECT source, start_time, end_time, track_id, 0 FROM spans WHERE track_id IS NOT NULL"
        " AND NOT EXISTS (SELECT 1 FROM plays WHERE plays.source = spans.source AND plays.start_time < spans.end_time"
        f" AND plays.end_time BETWEEN spans.start_time + 0.001 AND spans.end_time + {MAX_SPAN_S}"
        " AND plays.track_id = spans.track_id)"
    )
    used_ids = "SELECT track_id FROM plays UNION SELECT track_id FROM corrections WHERE track_id IS NOT NULL"
    if track_ids := {row[0] for row in rebuilt.execute(used_ids)}:
        untracked = rebuilt.execute("SELECT source, start_time, end_time, kind FROM spans WHERE track_id IS NULL")
        refresh_tracks(rebuilt, track_ids | recut_spans(rebuilt, [Span(*row) for row in untracked]))


def _copy_recoverable_data(corrupt: sqlite3.Connection, rebuilt: sqlite3.Connection) -> None:
    for table in _RECOVERED_TABLES:
        _copy_table(corrupt, rebuilt, table)
    _restore_from_events(rebuilt)
    _restore_tracks(rebuilt)
    # Without counters, `seq` restarts. The new `daemon` id then tells subscribers so.
    if rebuilt.execute("SELECT 1 FROM counters").fetchone():
        for row in _iter_readable_rows(corrupt, "identity"):
            rebuilt.execute("UPDATE identity SET daemon = coalesce(?, daemon)", (row["daemon"],))


def _connect_for_recovery(path: Path) -> sqlite3.Connection:
    corrupt = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    corrupt.row_factory = sqlite3.Row
    with suppress(*_READ_ERRORS):
        corrupt.execute("PRAGMA writable_schema = ON")  # SQLite then reads a truncated file.
        corrupt.execute("PRAGMA cell_size_check = ON")
    return corrupt


def is_history_intact(state_dir: Path) -> bool:
    """Read the whole history, and return whether it is free of corruption."""
    with closing(_connect_for_recovery(require_history_file(state_dir))) as database:
        try:
            tables = {row["name"] for row in database.execute("SELECT name FROM sqlite_master")}
            for table in ("spans", "events", "drafts", *tables & {"error_rates", "audits", *_NUMERIC_COLUMNS}):
                for row in database.execute(f"SELECT * FROM {table}"):
                    _validate_row(table, dict(row))
            return bool(database.execute("PRAGMA integrity_check(1)").fetchone()[0] == "ok")
        except _READ_ERRORS as error:
            if not is_corruption(error):
                raise HistoryError(f"{state_dir / HISTORY_FILE_NAME}: {error}") from None
            return False


def repair_history(state_dir: Path) -> str:
    """Replace the history with a rebuilt copy, and return a summary for the user. No daemon may have it open."""
    path = state_dir / HISTORY_FILE_NAME
    rebuilt_path = state_dir / "history-rebuilt.sqlite"
    backup_path = state_dir / f"history-damaged-{time.time_ns() // 1_000_000}.sqlite"
    rebuilt_path.unlink(missing_ok=True)
    try:
        with (
            translate_database_errors(state_dir),
            closing(_connect_for_recovery(path)) as corrupt,
            closing(connect_versioned(rebuilt_path, MIGRATIONS, write=True, busy_timeout_s=0)) as rebuilt,
            rebuilt,
        ):
            _copy_recoverable_data(corrupt, rebuilt)
            (span_count,) = rebuilt.execute("SELECT count(*) FROM spans").fetchone()
        _copy_permissions(path, rebuilt_path)
        for suffix in ("-shm", "-wal", ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{backup_path}{suffix}")
        rebuilt_path.rename(path)
    finally:
        rebuilt_path.unlink(missing_ok=True)
    return f"{span_count:,} segments and outages were saved, and the damaged file is kept as {backup_path}"


def repair_if_corrupt(state_dir: Path, on_rebuilt: Callable[[str], None]) -> bool:
    """Rebuild the history if it is corrupt, and delete the excerpts of lost segments. Return whether it was corrupt.

    `on_rebuilt` receives the summary from `repair_history`. Raise ConfigError if a daemon holds the state directory.
    """
    if is_history_intact(state_dir):
        return False
    with lock_state_dir(state_dir):
        on_rebuilt(repair_history(state_dir))
        delete_orphans(state_dir, time.time())
    return True


def _copy_permissions(source_path: Path, target_path: Path) -> None:
    """Copy the mode and the owner, so that the daemon can still write a history that root repaired."""
    status = source_path.stat()
    target_path.chmod(status.st_mode)
    with suppress(PermissionError):
        os.chown(target_path, status.st_uid, status.st_gid)
