"""Finds a song's intro under talk, where too few hashes survive for a look-up, by comparing with recent songs."""

import sqlite3

import numpy as np

from streamgenre.arrays import Floats, Ints
from streamgenre.dsp.fingerprint import FRAME_RATE, HASH, Fingerprints, Hashes
from streamgenre.tracks.alignment import BIT_COUNT, Line, count_errors
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from streamgenre.tracks.spans import Reference, SpanTable

MAX_INTRO_COUNT = 500
SEARCHES_PER_REFRESH = 40
_PROBE_INDEXES = np.arange(2 * HASH_RATE, 6 * HASH_RATE, 2)
"""The hashes of each intro that are compared with every alignment."""
ALIGNMENT_STEP_FRAMES = 4
MAX_PROBE_ERRORS = 108
"""Of 256 bits."""
INTRO_HASH_COUNT = 9 * HASH_RATE
MIN_INTRO_SCORE = 19.5
"""The errors below chance, divided by the root of the hash count. For unrelated audio its standard deviation is 3.2."""
MIN_REFINED_FRACTION = 0.7
"""The best candidate is aligned to the frame if it has this fraction of MIN_INTRO_SCORE."""
_SHIFTS = np.arange(-2, 3)


class IntroBank:
    """Holds the first INTRO_HASH_COUNT hashes of the MAX_INTRO_COUNT tracks that were played or added last."""

    def __init__(self, database: sqlite3.Connection, spans: SpanTable) -> None:
        self._database = database
        self._spans = spans
        self._intros: dict[int, Hashes] = {}
        self._intro_matrix = np.zeros((0, INTRO_HASH_COUNT), np.uint32)
        self._words = np.zeros((len(_PROBE_INDEXES) // 2, 1, 0), np.uint64)
        self._search_count = 0

    def _read_reference(self, track_id: int) -> Reference | None:
        spans = self._spans.get_track_spans(track_id)
        return self._spans.read_reference(track_id, spans) if spans else None

    def _read_intro(self, track_id: int) -> Hashes:
        reference = self._read_reference(track_id)
        hashes = reference.hashes if reference else np.zeros(1, np.uint32)
        return np.pad(hashes, (0, INTRO_HASH_COUNT))[:INTRO_HASH_COUNT].copy()

    def _refresh_probes(self) -> None:
        rows = self._database.execute("SELECT id FROM tracks ORDER BY used_time DESC LIMIT ?", (MAX_INTRO_COUNT,))
        track_ids = {track_id for (track_id,) in rows}
        if track_ids and track_ids != self._intros.keys():
            self._intros = {
                key: self._intros[key] if key in self._intros else self._read_intro(key) for key in track_ids
            }
            self._intro_matrix = np.array(list(self._intros.values()))
            self._words = self._intro_matrix.take(_PROBE_INDEXES, axis=1).view(np.uint64).T.copy()[:, None]

    def find_intro(self, window: Fingerprints, first_new_frame: int) -> tuple[Reference, Line] | None:
        """Return a track whose probe ends in the new frames of `window`, and its alignment."""
        if self._search_count % SEARCHES_PER_REFRESH == 0:
            self._refresh_probes()
        self._search_count += 1
        probe_frames = STRIDE * _PROBE_INDEXES
        first_start = max(first_new_frame - probe_frames[-1], -FRAME_RATE)
        starts = np.arange(first_start, len(window) - probe_frames[-1], ALIGNMENT_STEP_FRAMES)
        hashes = window[:, 0, HASH]
        if not len(starts) or not self._intros or 2 * np.count_nonzero(hashes) < len(hashes):
            return None
        words = hashes.take(starts[:, None] + probe_frames).view(np.uint64).T.copy()[:, :, None]
        errors = np.bitwise_count(words ^ self._words).sum(axis=0, dtype=np.uint8)
        start_indexes, track_indexes = np.divmod(np.flatnonzero(errors <= MAX_PROBE_ERRORS), len(self._intros))
        if not len(track_indexes):
            return None
        scores = _score_intros(hashes, self._intro_matrix[track_indexes], starts[start_indexes])
        best = int(scores.argmax())
        if scores[best] < MIN_REFINED_FRACTION * MIN_INTRO_SCORE:
            return None
        shifted_starts = starts[start_indexes[best]] + _SHIFTS
        scores = _score_intros(hashes, self._intro_matrix[track_indexes[best]][None], shifted_starts)
        if scores.max() < MIN_INTRO_SCORE:
            return None
        reference = self._read_reference(list(self._intros)[track_indexes[best]])
        if not reference:
            return None
        return reference, Line(int(shifted_starts[scores.argmax()] - reference.frames[0]), 1.0, 0)


def _score_intros(hashes: Hashes, intros: Hashes, starts: Ints) -> Floats:
    """Score each row of `intros` against `hashes` from its frame in `starts`. Under 5 s of overlap scores 0."""
    frames = starts[:, None] + STRIDE * np.arange(INTRO_HASH_COUNT)
    query = hashes.take(frames, mode="clip")
    is_compared = (frames >= 0) & (frames < len(hashes)) & (intros != 0) & (query != 0)
    counts = is_compared.sum(axis=1)
    margins = BIT_COUNT // 2 * counts - (count_errors(query, intros) * is_compared).sum(axis=1, dtype=np.intp)
    return np.asarray(margins * (counts >= 5 * HASH_RATE) / np.sqrt(counts.clip(1)), np.float32)
