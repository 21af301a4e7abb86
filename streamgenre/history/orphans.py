"""Finds and deletes orphans: excerpt files whose segment is not in the history."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamgenre.excerpts.names import hash_source
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.former_spans import select_former_span
from streamgenre.history.plays import get_excerpt_time
from streamgenre.history.query import select_source_names
from streamgenre.history.recutting import select_plays
from streamgenre.history.schema import MAX_SPAN_S, open_transaction

FILES_PER_TRANSACTION = 2000
_START_TOLERANCE_S = 0.00051
"""Segment ids and excerpt file names round `start_time` to the millisecond."""


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def lock_for_import(state_dir: Path) -> Iterator[None]:
    """Suspend `delete_orphans` in all processes, since an import writes excerpts long before their segments."""
    with _lock_directory(state_dir, fcntl.LOCK_SH):
        yield


def _is_import_running(state_dir: Path) -> bool:
    try:
        with _lock_directory(state_dir, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def has_segment(database: sqlite3.Connection, source: str, start_time: float) -> bool:
    """Return whether `source` has a closed segment that starts at `start_time`, to the millisecond."""
    statement = (
        "SELECT 1 FROM spans WHERE source = :source AND end_time BETWEEN :start - 1 AND :start + :max_length + 1"
        " AND abs(start_time - :start) < :tolerance AND kind != 'outage' LIMIT 1"
    )
    parameters = {"source": source, "start": start_time, "max_length": MAX_SPAN_S, "tolerance": _START_TOLERANCE_S}
    return database.execute(statement, parameters).fetchone() is not None


def _is_referenced(database: sqlite3.Connection, source: str, time: float) -> bool:
    """Return whether an excerpt stored under `time` belongs to a segment, a re-cut segment or a play."""
    return (
        has_segment(database, source, time)
        or select_former_span(database, source, time) is not None
        or any(
            abs(get_excerpt_time(play["start_time"]) - time) < _START_TOLERANCE_S
            for play in select_plays(database, source, (time, time))
        )
    )


def delete_orphans(state_dir: Path, modified_before: float) -> bool:
    """Delete the orphans last modified before the Unix time `modified_before`.

    Return False, having deleted nothing, if an import is running.
    """
    if _is_import_running(state_dir):
        return False
    excerpts = ExcerptStore(state_dir)
    files = excerpts.list_segment_files()
    for offset in range(0, len(files), FILES_PER_TRANSACTION):
        with open_transaction(state_dir) as database:
            sources = {hash_source(source): source for source in select_source_names(database)}
            orphans = [
                file.name
                for file in files[offset : offset + FILES_PER_TRANSACTION]
                if not (
                    file.source_hash in sources and _is_referenced(database, sources[file.source_hash], file.start_time)
                )
            ]
        excerpts.delete_files(orphans, modified_before)
    return True
