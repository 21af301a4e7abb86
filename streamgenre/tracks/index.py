"""The track index in the state directory: its transactions, capacity, deletion and log of revisions."""

import math
import sqlite3
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from streamgenre.database import OPEN_TIMEOUT_S, connect_versioned
from streamgenre.dsp.fingerprint import FRAME_RATE
from streamgenre.errors import StreamgenreError
from streamgenre.tracks.hash_store import HashStore
from streamgenre.tracks.intros import IntroBank
from streamgenre.tracks.records import Discovery, Play, Reassignment, Revision, Track
from streamgenre.tracks.schema import HASH_RATE, MIGRATIONS
from streamgenre.tracks.spans import Span, SpanTable

DIRECTORY_NAME = "tracks"
MAX_TRACK_HOURS = 6200.0
MAX_UNRECOGNIZED_HOURS = 500.0
"""Together these limits keep the index under 1 GB."""
MAX_REVISION_COUNT = 50_000
DELETIONS_PER_TRANSACTION = 200
_REVISION_DECODER = msgspec.msgpack.Decoder(Revision)


class TrackIndexError(StreamgenreError):
    """The track index cannot be read or written."""


class IndexBusyError(TrackIndexError):
    """Another process held the write lock for longer than the timeout."""


class TrackIndex:
    """One thread's connection to the index, which is created if it is missing.

    Above `max_track_hours`, the least recently played tracks that are not pinned are evicted. Above
    `max_unrecognized_hours`, the unrecognized audio that was stored first is. New track IDs exceed `max_used_id`.
    """

    def __init__(
        self,
        state_dir: Path,
        busy_timeout_s: float = 30.0,
        max_track_hours: float = MAX_TRACK_HOURS,
        max_unrecognized_hours: float = MAX_UNRECOGNIZED_HOURS,
        open_timeout_s: float = OPEN_TIMEOUT_S,
        max_used_id: int = 0,
    ) -> None:
        self.directory = state_dir / DIRECTORY_NAME
        self._max_track_count = min(max_track_hours, MAX_TRACK_HOURS) * 3600 * HASH_RATE
        self._max_unrecognized_count = min(max_unrecognized_hours, MAX_UNRECOGNIZED_HOURS) * 3600 * HASH_RATE
        with ExitStack() as stack, self.convert_errors():
            self.directory.mkdir(parents=True, exist_ok=True)
            self.database = connect_versioned(
                self.directory / "index.sqlite3",
                MIGRATIONS,
                write=True,
                busy_timeout_s=open_timeout_s,
                open_timeout_s=open_timeout_s,
            )
            stack.callback(self.database.close)
            self.store = HashStore(self.directory)
            stack.callback(self.store.close)
            self.spans = SpanTable(self.database, self.store)
            self.intros = IntroBank(self.database, self.spans)
            if not self.store.has_files():
                with self.open_transaction():
                    self.store.create_files()
            self.reserve_track_ids(max_used_id)
            self.database.execute(f"PRAGMA busy_timeout = {round(1000 * busy_timeout_s)}")
            self.database.execute("PRAGMA secure_delete = FAST")
            self._stack = stack.pop_all()

    def __enter__(self) -> "TrackIndex":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Raise TrackIndexError in place of a SQLite or file error."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
            error_type = IndexBusyError if is_busy else TrackIndexError
            raise error_type(f"{self.directory}: cannot use the track index: {error}") from None

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Hold the write lock, which also covers the hash store. Evict what exceeds the capacity, then commit."""
        with self.convert_errors(), self.database:
            self.database.execute("BEGIN IMMEDIATE")
            yield
            self._evict_excess()

    def get_track(self, track_id: int) -> Track | None:
        """Return a track, or None if it was merged, evicted or deleted."""
        row = self.database.execute("SELECT is_library, play_count FROM tracks WHERE id = ?", (track_id,)).fetchone()
        if not row or not (spans := self.spans.get_track_spans(track_id)):
            return None
        end_frame = max(span.end_frame for span in spans)
        return Track(track_id, spans[0].start_frame / FRAME_RATE, end_frame / FRAME_RATE, bool(row[0]), row[1])

    def count_tracks(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM tracks").fetchone()[0])

    def insert_track(self, play_count: int, is_library: bool = False) -> int:
        """Add a track with no hashes in the open transaction, and return its ID. IDs are never reused."""
        values = (is_library, is_library, play_count, time.time())
        return self.database.execute("INSERT INTO tracks VALUES (NULL, ?, ?, ?, ?)", values).lastrowid or 0

    def count_play(self, track_id: int) -> None:
        self.database.execute(
            "UPDATE tracks SET play_count = play_count + 1, used_time = ? WHERE id = ?", (time.time(), track_id)
        )

    def reserve_track_ids(self, max_used_id: int) -> None:
        """Make new IDs exceed `max_used_id`, which a history may hold from an index that was removed."""
        with self.convert_errors():
            if self._get_sequence("tracks") >= max_used_id:
                return
        with self.open_transaction():
            self.database.execute("INSERT OR IGNORE INTO tracks VALUES (?, 0, 0, -1, 0)", (max_used_id,))
            self.database.execute("DELETE FROM tracks WHERE id = ? AND play_count < 0", (max_used_id,))

    def pin_track(self, track_id: int, is_pinned: bool = True) -> None:
        """Exempt a track from eviction, or end the exemption. Library tracks are always pinned."""
        with self.open_transaction():
            self.database.execute("UPDATE tracks SET is_pinned = ? OR is_library WHERE id = ?", (is_pinned, track_id))

    def remove_track(self, track_id: int) -> None:
        """Remove a track in the open transaction."""
        for span in self.spans.get_track_spans(track_id):
            self.spans.free_span(span)
        self.database.execute("DELETE FROM tracks WHERE id = ?", (track_id,))
        self.database.execute("DELETE FROM cuts WHERE track_id = ?", (track_id,))

    def _evict_excess(self) -> None:
        while self.spans.count_hashes()[0] > self._max_unrecognized_count:
            clause = "INDEXED BY unrecognized_spans WHERE track_id < 0 ORDER BY stored_time LIMIT 1"
            self.spans.free_span(self.spans.select_spans(clause)[0])
        while self.spans.count_hashes()[1] > self._max_track_count:
            query = "SELECT id FROM tracks INDEXED BY evictable_tracks WHERE NOT is_pinned ORDER BY used_time LIMIT 1"
            if not (row := self.database.execute(query).fetchone()):
                hours = self._max_track_count / HASH_RATE / 3600
                raise TrackIndexError(f"{self.directory}: the track index is full: it holds {hours:g} hours of tracks")
            self.remove_track(row[0])

    def delete_tracks(self, track_ids: Iterable[int]) -> None:
        for track_id in track_ids:
            with self.open_transaction():
                self.remove_track(track_id)

    def delete_learned(
        self,
        source: str | None,
        since: float = -math.inf,
        until: float = math.inf,
        retained_ids: Container[int] = (),
    ) -> None:
        """Delete the hashes that were learned from `source`, or from any source if None, between two Unix times.

        The tracks in `retained_ids`, which still have plays elsewhere, keep their hashes and lose only the record of
        their origin. A later call deletes those hashes once their track is not in its `retained_ids`.
        """
        clause = (
            f"WHERE (source = ifnull(?, source) AND start_time < ? AND start_time + length / {HASH_RATE}.0 > ? "
            "OR source IS NULL AND NOT (SELECT is_library FROM tracks WHERE id = track_id))"
        )
        with self.convert_errors():
            spans = self.spans.select_spans(clause, source, until, since)
        addresses = [span.address for span in spans if span.source is not None or span.track_id not in retained_ids]
        for index in range(0, len(addresses), DELETIONS_PER_TRANSACTION):
            batch = ", ".join(map(str, addresses[index : index + DELETIONS_PER_TRANSACTION]))
            with self.open_transaction():
                for span in self.spans.select_spans(f"{clause} AND address IN ({batch})", source, until, since):
                    self._delete_span(span, span.track_id in retained_ids)
        with self.open_transaction():
            self.database.executemany(
                "DELETE FROM revisions WHERE id = ?",
                [
                    (number,)
                    for number, revision in self.read_revisions(0)
                    if isinstance(revision, Discovery)
                    and source in (None, revision.play.source)
                    and since < revision.play.end_time
                    and revision.play.start_time < until
                ],
            )

    def delete_unrecognized(self, source: str, since: float, until: float) -> None:
        """Delete the unrecognized audio of `source` between two Unix times, so that nothing is discovered there."""
        clause = f"WHERE track_id < 0 AND source = ? AND start_time < ? AND start_time + length / {HASH_RATE}.0 > ?"
        with self.open_transaction():
            for span in self.spans.select_spans(clause, source, until, since):
                self.spans.free_span(span)

    def _delete_span(self, span: Span, is_retained: bool) -> None:
        if is_retained:
            self.database.execute(
                "UPDATE spans SET source = NULL, start_time = NULL WHERE address = ?", (span.address,)
            )
            return
        self.spans.free_span(span)
        if span.track_id > 0 and not self.spans.get_track_spans(span.track_id):
            self.remove_track(span.track_id)

    def _get_sequence(self, table: str) -> int:
        row = self.database.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", (table,)).fetchone()
        return int(row[0]) if row else 0

    def get_last_revision(self) -> int:
        return self._get_sequence("revisions")

    def log_revision(self, revision: Revision) -> None:
        self.database.execute("INSERT INTO revisions VALUES (NULL, ?)", (msgspec.msgpack.encode(revision),))
        self.database.execute("DELETE FROM revisions WHERE id <= ?", (self.get_last_revision() - MAX_REVISION_COUNT,))

    def read_revisions(self, after: int) -> list[tuple[int, Revision]]:
        """Return the revisions with a number above `after`, in order, each with its number."""
        with self.convert_errors():
            rows = self.database.execute("SELECT id, body FROM revisions WHERE id > ? ORDER BY id", (after,))
            return [(number, _REVISION_DECODER.decode(body)) for number, body in rows]

    def update_play(self, play: Play) -> list[Play]:
        """Return `play` after the merges and splits that have happened since it was reported."""
        plays, last_number = [play], play.revision
        for number, revision in self.read_revisions(play.revision):
            last_number = number
            if isinstance(revision, Reassignment):
                plays = [part for old_play in plays for part in revision.reassign_play(old_play)]
        return [msgspec.structs.replace(part, revision=last_number) for part in plays]
