"""The SQLite database of a listening test: genres, excerpts, votes and cached file digests."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from streamgenre.annotate.digests import FileDigest
from streamgenre.annotate.excerpts import Excerpt
from streamgenre.database import open_database
from streamgenre.errors import StreamgenreError

MIGRATIONS = (
    """
    CREATE TABLE genres (name TEXT PRIMARY KEY);
    CREATE TABLE excerpts (id INTEGER PRIMARY KEY, track TEXT NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL);
    CREATE TABLE votes (
        listener TEXT NOT NULL, excerpt INTEGER NOT NULL REFERENCES excerpts, genre TEXT NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (listener, excerpt)
    );
    """,
    """
    ALTER TABLE excerpts ADD COLUMN content TEXT;
    CREATE TABLE files (track TEXT PRIMARY KEY, stamp TEXT NOT NULL, content TEXT NOT NULL);
    """,
)


class VoteStore:
    """The votes file. A vote is never deleted, even if its track or genre is removed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(open_database(self._path, MIGRATIONS, write=True)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise StreamgenreError(f"{self._path}: {error}") from None

    def get_genres(self) -> list[str]:
        """Return the offered genres, in display order."""
        with self._open_transaction() as database:
            return [name for (name,) in database.execute("SELECT name FROM genres ORDER BY rowid")]

    def set_genres(self, genres: Sequence[str]) -> None:
        with self._open_transaction() as database:
            database.execute("DELETE FROM genres")
            database.executemany("INSERT OR IGNORE INTO genres VALUES (?)", [(name,) for name in genres])

    def get_file_digests(self) -> dict[str, FileDigest]:
        with self._open_transaction() as database:
            return {track: FileDigest(*fields) for track, *fields in database.execute("SELECT * FROM files")}

    def set_file_digests(self, digests: Mapping[str, FileDigest]) -> None:
        with self._open_transaction() as database:
            database.execute("DELETE FROM files")
            rows = [(track, *digest) for track, digest in digests.items()]
            database.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)

    def get_excerpts(self) -> list[Excerpt]:
        with self._open_transaction() as database:
            return [Excerpt(*row) for row in database.execute("SELECT * FROM excerpts ORDER BY track, start")]

    def add_track(self, track: str, content_digest: str, intervals: Sequence[tuple[int, int]]) -> None:
        with self._open_transaction() as database:
            rows = [(track, start, end, content_digest) for start, end in intervals]
            database.executemany("INSERT INTO excerpts VALUES (NULL, ?, ?, ?, ?)", rows)

    def update_excerpts(self, excerpts: Sequence[Excerpt]) -> None:
        """Store the `track` and `content_digest` of each of `excerpts`."""
        with self._open_transaction() as database:
            rows = [(excerpt.track, excerpt.content_digest, excerpt.id) for excerpt in excerpts]
            database.executemany("UPDATE excerpts SET track = ?, content = ? WHERE id = ?", rows)

    def cast_vote(self, listener: str, excerpt_id: int, genre: str) -> None:
        """Store a vote, replacing the listener's previous vote on that excerpt."""
        with self._open_transaction() as database:
            database.execute(
                "INSERT OR REPLACE INTO votes VALUES (?, ?, ?, ?)", (listener, excerpt_id, genre, time.time())
            )

    def get_listener_votes(self, listener: str) -> dict[int, str]:
        """Return the genre that `listener` voted for, by excerpt ID."""
        with self._open_transaction() as database:
            return dict(database.execute("SELECT excerpt, genre FROM votes WHERE listener = ?", (listener,)))

    def get_last_vote_times(self) -> dict[int, float]:
        """Return the Unix time of the latest vote, by excerpt ID."""
        with self._open_transaction() as database:
            return dict(database.execute("SELECT excerpt, max(time) FROM votes GROUP BY excerpt"))

    def count_votes(self) -> dict[Excerpt, Counter[str]]:
        """Return the votes for each excerpt that has any."""
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        with self._open_transaction() as database:
            for excerpt_id, genre in database.execute("SELECT excerpt, genre FROM votes ORDER BY genre"):
                counts[excerpt_id][genre] += 1
        return {excerpt: counts[excerpt.id] for excerpt in self.get_excerpts() if excerpt.id in counts}
