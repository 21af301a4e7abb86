"""Allocates addresses for spans of hashes, and reads, moves and frees them. Writes need an open transaction."""

import sqlite3
import time
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Ints
from streamgenre.dsp.fingerprint import Hashes
from streamgenre.tracks.hash_store import HashStore
from streamgenre.tracks.schema import HASH_RATE, STRIDE

MAX_FRAME = 1 << 48
MAX_SPAN_LENGTH = 1024
"""Bounds the search for the spans that overlap a frame."""
_SELECT = "SELECT address, length, track_id, start_frame, source, start_time FROM spans"


class Origin(NamedTuple):
    """The source and Unix time at which audio was broadcast."""

    source: str
    time: float


class Span(NamedTuple):
    address: int
    length: int
    track_id: int
    start_frame: int
    source: str | None
    start_time: float | None

    @property
    def end_frame(self) -> int:
        return self.start_frame + STRIDE * self.length

    def get_frame(self, address: int) -> int:
        return self.start_frame + STRIDE * (address - self.address)

    def get_origin(self, address: int) -> Origin | None:
        if self.source is None or self.start_time is None:
            return None
        return Origin(self.source, self.start_time + (address - self.address) / HASH_RATE)


class Reference(NamedTuple):
    """The stored hashes of one track, with each one's address and frame, in the order of the frames."""

    track_id: int
    frames: Ints
    addresses: Ints
    hashes: Hashes


class SpanTable:
    """The `spans` table with its free list, kept consistent with the hash store."""

    def __init__(self, database: sqlite3.Connection, store: HashStore) -> None:
        self._execute = database.execute
        self._store = store

    def select_spans(self, clause: str, *parameters: object) -> list[Span]:
        return [Span(*row) for row in self._execute(f"{_SELECT} {clause}", parameters)]

    def find_span(self, address: int) -> Span | None:
        spans = self.select_spans("WHERE address <= ? ORDER BY address DESC LIMIT 1", address)
        return next((span for span in spans if address < span.address + span.length), None)

    def find_origin(self, address: int) -> Origin | None:
        span = self.find_span(address)
        return span.get_origin(address) if span else None

    def get_track_spans(self, track_id: int, start_frame: int = -MAX_FRAME, end_frame: int = MAX_FRAME) -> list[Span]:
        """Return the spans of `track_id` that overlap the frames, in order."""
        clause = "WHERE track_id = ? AND start_frame > ? AND start_frame < ? ORDER BY start_frame"
        spans = self.select_spans(clause, track_id, start_frame - STRIDE * MAX_SPAN_LENGTH, end_frame)
        return [span for span in spans if span.end_frame > start_frame]

    def read_reference(self, track_id: int, spans: list[Span]) -> Reference:
        """Read `spans`, of which there must be at least one."""
        addresses = np.concatenate([np.arange(span.address, span.address + span.length) for span in spans])
        frames = np.concatenate([np.arange(span.start_frame, span.end_frame, STRIDE) for span in spans])
        order = frames.argsort(kind="stable")
        return Reference(track_id, frames[order], addresses[order], self._store.read_hashes(addresses[order]))

    def count_hashes(self) -> tuple[int, int]:
        """Return the number of hashes of unrecognized audio, and that of tracks."""
        (unrecognized_count,), (track_count,) = self._execute("SELECT hash_count FROM usage ORDER BY is_track")
        return unrecognized_count, track_count

    def add_hashes(self, track_id: int, start_frame: int, hashes: Hashes, origin: Origin | None) -> tuple[int, int]:
        """Store `hashes`, which must not be empty. Return the addresses of the first and the last."""
        self._store.reserve_buckets(sum(self.count_hashes()) + len(hashes))
        addresses = []
        index = 0
        while index < len(hashes):
            address, length = self._allocate_range(min(len(hashes) - index, MAX_SPAN_LENGTH))
            self._store.write_hashes(address, hashes[index : index + length])
            source, start_time = (origin.source, origin.time + index / HASH_RATE) if origin else (None, None)
            self._insert_span(Span(address, length, track_id, start_frame + STRIDE * index, source, start_time))
            addresses += [address, address + length - 1]
            index += length
        return addresses[0], addresses[-1]

    def _insert_span(self, span: Span) -> None:
        self._execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)", (*span, time.time()))

    def _allocate_range(self, max_length: int) -> tuple[int, int]:
        """Take up to `max_length` addresses from the smallest free range that is long enough to be searchable."""
        address, free_length = self._execute(
            "SELECT address, length FROM free_ranges WHERE length >= ? ORDER BY length LIMIT 1",
            (min(max_length, 16 * HASH_RATE),),
        ).fetchone()
        length = min(max_length, free_length)
        self._execute("DELETE FROM free_ranges WHERE address = ?", (address,))
        if length < free_length:
            self._execute("INSERT INTO free_ranges VALUES (?, ?)", (address + length, free_length - length))
        return address, length

    def free_span(self, span: Span) -> None:
        start, end = span.address, span.address + span.length
        self._store.erase_hashes(span.address, span.length)
        self._execute("DELETE FROM spans WHERE address = ?", (start,))
        self._execute("DELETE FROM transitions WHERE from_address >= ? AND from_address < ?", (start, end))
        neighbours = self._execute("SELECT * FROM free_ranges WHERE address <= ? ORDER BY address DESC LIMIT 2", (end,))
        for address, length in neighbours.fetchall():
            if address == end or address + length == start:
                start, end = min(start, address), max(end, address + length)
                self._execute("DELETE FROM free_ranges WHERE address = ?", (address,))
        self._execute("INSERT INTO free_ranges VALUES (?, ?)", (start, end - start))

    def _divide_spans(self, track_id: int, frame: int) -> None:
        for span in self.get_track_spans(track_id, frame, frame):
            length = -((span.start_frame - frame) // STRIDE)
            if length < span.length:
                address = span.address + length
                source, start_time = span.get_origin(address) or (None, None)
                self._execute("UPDATE spans SET length = ? WHERE address = ?", (length, span.address))
                self._insert_span(
                    Span(address, span.length - length, track_id, span.get_frame(address), source, start_time)
                )

    def move_frames(self, old_id: int, start_frame: int, end_frame: int, new_id: int, shift: int) -> None:
        """Give the hashes from `start_frame` to `end_frame` to the track `new_id`, adding `shift` to their frames."""
        self._divide_spans(old_id, start_frame)
        self._divide_spans(old_id, end_frame)
        self._execute(
            "UPDATE spans SET track_id = ?, start_frame = start_frame + ? "
            "WHERE track_id = ? AND start_frame >= ? AND start_frame < ?",
            (new_id, shift, old_id, start_frame, end_frame),
        )
