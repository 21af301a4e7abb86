"""Adds whole files, such as a station's music library, to the index."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.fingerprint import FRAME_RATE, HASH, Fingerprinter, Fingerprints
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer, OneSecondChunker
from streamgenre.errors import DataError
from streamgenre.tracks.alignment import Match
from streamgenre.tracks.editing import replace_track
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from streamgenre.tracks.search import MIN_MATCH_S, align_seeds, find_seeds

MIN_COVERAGE = 0.8
MIN_DUPLICATE_COVERAGE = 0.95
MAX_DUPLICATE_ERROR_RATE = 0.12
SEARCH_FRAMES = 60 * FRAME_RATE


class LibraryFile(NamedTuple):
    """One version of a file, with its absolute path."""

    path: str
    size_bytes: int
    modified_ns: int


class LibraryFiles:
    """Records which track each library file is, so that a later run need not decode it."""

    def __init__(self, index: TrackIndex) -> None:
        self._index = index

    def get_track_id(self, file: LibraryFile) -> int | None:
        query = (
            "SELECT track_id FROM library_files JOIN tracks ON tracks.id = track_id "
            "WHERE path = ? AND size_bytes = ? AND modified_ns = ?"
        )
        with self._index.convert_errors():
            row = self._index.database.execute(query, (os.fsencode(file.path), *file[1:])).fetchone()
        return int(row[0]) if row else None

    def list_paths(self, track_id: int) -> list[str]:
        with self._index.convert_errors():
            rows = self._index.database.execute("SELECT path FROM library_files WHERE track_id = ?", (track_id,))
            return [os.fsdecode(path) for (path,) in rows]

    def add_file(self, file: LibraryFile, track_id: int) -> None:
        values = (os.fsencode(file.path), *file[1:], track_id)
        with self._index.open_transaction():
            self._index.database.execute("INSERT OR REPLACE INTO library_files VALUES (?, ?, ?, ?)", values)


def compute_fingerprints(blocks: Iterable[Floats]) -> Fingerprints:
    """Return the fingerprints of a whole recording, given as mono float32 blocks at SAMPLE_RATE."""
    chunker, framer, fingerprinter = OneSecondChunker(), Framer(FRAME_SAMPLES), Fingerprinter()

    def push_block(block: Floats) -> None:
        if len(seconds := chunker.push([block])):
            Fingerprinter.push_batch([(fingerprinter, framer.push(seconds).magnitude)])

    for block in blocks:
        push_block(block)
    push_block(np.zeros(SAMPLE_RATE * 3 // 2, np.float32))  # Flushes the last second and the filter's delay.
    return np.concatenate([chunk.fingerprints for chunk in fingerprinter.pop_chunks()])


def _get_coverage(match: Match) -> float:
    """Return the fraction of the reference's hashes that `match` covers, ignoring blank ones."""
    hashes = match.reference.hashes
    return int(np.count_nonzero(hashes[match.first : match.last + 1])) / int(np.count_nonzero(hashes))


def _is_duplicate(match: Match, hash_count: int) -> bool:
    coverage = min(_get_coverage(match), match.duration_s * HASH_RATE / hash_count)
    return coverage >= MIN_DUPLICATE_COVERAGE and match.error_rate <= MAX_DUPLICATE_ERROR_RATE


def add_library_track(index: TrackIndex, fingerprints: Fingerprints) -> int:
    """Add a recording as one track that is never split, merged or evicted, and return its ID.

    If the library has the same audio already, return that track's ID. Learned tracks that are parts of the recording
    are merged into the new track.

    Raises:
        DataError: If the recording has too little audio to be recognized.
        TrackIndexError: If the index is full or cannot be written.
    """
    hashes = fingerprints[::STRIDE, 0, HASH]
    indexes = np.flatnonzero(hashes)
    if len(indexes) < MIN_MATCH_S * HASH_RATE:
        raise DataError(
            f"too little audio to recognize: a track needs {MIN_MATCH_S:.0f} s that are not silent or constant"
        )
    first, end = int(indexes[0]), int(indexes[-1]) + 1
    with index.open_transaction():
        starts = range(0, len(fingerprints), SEARCH_FRAMES)
        seeds = [
            seed for start in starts for seed in find_seeds(index.store, fingerprints, start, start + SEARCH_FRAMES)
        ]
        parts: dict[int, Match] = {}
        for match in align_seeds(index, fingerprints, seeds, tracks_only=True):
            track = index.get_track(match.track_id)
            is_library = bool(track and track.is_library)
            if is_library and _is_duplicate(match, end - first):
                return match.track_id
            if not is_library and _get_coverage(match) >= MIN_COVERAGE:
                parts.setdefault(match.track_id, match)
        track_id = index.insert_track(0, is_library=True)
        for match in parts.values():
            replace_track(index, match.track_id, track_id, match.start - match.reference_start)
        index.spans.add_hashes(track_id, STRIDE * first, hashes[first:end], None)
    return track_id
