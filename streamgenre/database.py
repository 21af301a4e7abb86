"""Opens and migrates SQLite databases that have a versioned schema."""

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from streamgenre.errors import StreamgenreError

MIN_SQLITE_VERSION = (3, 32, 0)
"""The first version with `iif`, which is the newest feature in use."""
OPEN_TIMEOUT_S = 30
MAX_WAL_BYTES = 64 << 20
"""The write-ahead log is truncated to this size after a large transaction, such as a migration."""


@cache
def check_sqlite_library() -> None:
    """Raise StreamgenreError if SQLite is too old, or lacks the JSON functions, which were optional before 3.38."""
    requirement = f"streamgenre needs SQLite {'.'.join(map(str, MIN_SQLITE_VERSION))} or later with the JSON functions"
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        raise StreamgenreError(f"{requirement}, but this Python uses SQLite {sqlite3.sqlite_version}")
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.execute("SELECT json_valid('[]')")
        except sqlite3.OperationalError:
            raise StreamgenreError(
                f"{requirement}, but this Python's SQLite {sqlite3.sqlite_version} was built without them"
            ) from None


def get_schema_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _get_uri_parameters(path: Path, write: bool) -> str:
    if write:
        return "mode=rwc"
    # Reading in WAL mode needs the -wal file, which the last writer deletes and this user cannot create.
    if not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists():
        return "mode=ro&immutable=1"
    return "mode=ro"


def _enable_wal(database: sqlite3.Connection, timeout_s: float) -> None:
    """Switch to WAL mode. Retry, since SQLite ignores the busy timeout when two processes create a file at once."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            threading.Event().wait(0.01)  # time.sleep fails under libfaketime.
    database.executescript(f"PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = {MAX_WAL_BYTES};")


def _apply_migrations(database: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Apply each missing migration atomically. One that another process applies first is skipped."""
    while (version := get_schema_version(database)) < len(migrations):
        try:
            database.executescript(
                f"BEGIN IMMEDIATE; {migrations[version]} PRAGMA user_version = {version + 1}; COMMIT;"
            )
        except sqlite3.Error:
            database.rollback()
            if get_schema_version(database) == version:
                raise


def connect_versioned(
    path: Path, migrations: Sequence[str], write: bool, busy_timeout_s: float, open_timeout_s: float = OPEN_TIMEOUT_S
) -> sqlite3.Connection:
    """Connect to `path`. `migrations[i]` takes the schema from version i to i + 1, and never changes once released.

    With `write`, create or migrate the file. Otherwise open it read-only, which is safe beside a writer.
    `busy_timeout_s` applies to later statements; opening waits up to `open_timeout_s` for a lock.
    """
    check_sqlite_library()
    database = sqlite3.connect(
        f"{path.absolute().as_uri()}?{_get_uri_parameters(path, write)}", open_timeout_s, uri=True
    )
    try:
        version = get_schema_version(database)
        if version > len(migrations):
            raise StreamgenreError(f"{path}: written by a newer release (schema {version}); upgrade streamgenre")
        if write:
            _enable_wal(database, open_timeout_s)
            _apply_migrations(database, migrations)
        database.execute(f"PRAGMA busy_timeout = {round(1000 * busy_timeout_s)}")
    except BaseException:
        database.close()
        raise
    return database


def open_database(path: Path, migrations: Sequence[str], write: bool, busy_timeout_s: float = 5) -> sqlite3.Connection:
    """Call `connect_versioned`, and convert a SQLite error to StreamgenreError."""
    try:
        return connect_versioned(path, migrations, write, busy_timeout_s)
    except sqlite3.Error as error:
        raise StreamgenreError(f"{path}: cannot open the database: {error}") from None
