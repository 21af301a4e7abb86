"""Reports the track that a live stream is playing, within seconds."""

import numpy as np

from streamgenre.dsp.fingerprint import FRAME_RATE, HASH, FingerprintChunk, Fingerprints
from streamgenre.tracks.alignment import BIT_COUNT, Line, count_errors
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import LiveMatch
from streamgenre.tracks.search import align_seeds, find_seeds
from streamgenre.tracks.spans import Reference

STEP_FRAMES = 3 * FRAME_RATE
SEARCH_FRAMES = 2 * FRAME_RATE
WINDOW_FRAMES = 3 * STEP_FRAMES
MAX_CLEAN_ERROR_RATE = 0.25
MAX_FOLLOWED_ERROR_RATE = 0.42
"""Between these two rates a match continues, as under talk, but the index is searched for a better one."""
MAX_MISS_COUNT = 2
_SHIFTS = np.array([0, -1, 1, -2, 2, -3, 3])[:, None]


class TrackFollower:
    """Searches the index every STEP_FRAMES until a track matches, and then compares with that track only."""

    def __init__(self, index: TrackIndex) -> None:
        self._index = index
        self._pending: list[Fingerprints] = []
        self._new_frame_count = 0
        self._alignment: tuple[Reference, Line] | None = None
        """Its line maps to the frames of the latest window."""
        self._miss_count = 0
        self.live_match: LiveMatch | None = None
        self.matched_until = 0.0
        """The stream position up to which the latest match has been confirmed."""

    def push(self, chunk: FingerprintChunk) -> None:
        """Process the next chunk of a continuous run. Of a long chunk, only the last WINDOW_FRAMES are examined."""
        self._pending.append(chunk.fingerprints)
        self._new_frame_count += len(chunk.fingerprints)
        if self._new_frame_count < STEP_FRAMES - FRAME_RATE // 2:
            return
        frames = np.concatenate(self._pending)
        window = frames[-WINDOW_FRAMES:]
        first_new_frame = max(len(window) - self._new_frame_count, 0)
        self._pending, self._new_frame_count = [window], 0
        start_s = chunk.start_s + (len(chunk.fingerprints) - len(window)) / FRAME_RATE
        is_clean = self._follow_match(window, len(frames) - len(window), start_s)
        if not is_clean:
            self._search_index(window, first_new_frame, start_s)

    def _follow_match(self, window: Fingerprints, dropped_count: int, start_s: float) -> bool:
        """Compare the last step with the current match, and correct its drift. Return whether it matches cleanly."""
        if not self._alignment:
            return False
        reference, line = self._alignment
        line = line._replace(intercept=line.intercept - dropped_count)
        bounds = [line.to_reference_frame(len(window) - count) for count in (STEP_FRAMES, 0)]
        first, end = reference.frames.searchsorted(bounds)
        frames = line.to_query_frames(reference.frames[first:end]) + _SHIFTS
        hashes = window[:, line.variant, HASH].take(frames, mode="clip")
        errors = count_errors(hashes, reference.hashes[first:end]).sum(axis=1)
        error_rate = int(errors.min()) / BIT_COUNT / (end - first) if end > first else 0.5
        if error_rate <= MAX_FOLLOWED_ERROR_RATE:
            line = line._replace(intercept=line.intercept + int(_SHIFTS[errors.argmin(), 0]))
            self.matched_until = start_s + int(frames[0, -1]) / FRAME_RATE
        self._miss_count = 0 if error_rate <= MAX_FOLLOWED_ERROR_RATE else self._miss_count + 1
        self._alignment = reference, line
        if end == len(reference.frames) or self._miss_count >= MAX_MISS_COUNT:
            self._alignment = self.live_match = None
        return bool(self._alignment) and error_rate <= MAX_CLEAN_ERROR_RATE

    def _search_index(self, window: Fingerprints, first_new_frame: int, start_s: float) -> None:
        seeds = find_seeds(self._index.store, window, max(len(window) - SEARCH_FRAMES, 0), len(window))
        for match in align_seeds(self._index, window, seeds, tracks_only=True):
            if match.end >= len(window) - STEP_FRAMES and match.last < len(match.reference.frames) - 1:
                self._begin_match(match.reference, match.line, match.reference_start, start_s)
                return
        if not self._alignment and (intro := self._index.intros.find_intro(window, first_new_frame)):
            reference, line = intro
            self._begin_match(reference, line, int(reference.frames[0]), start_s)

    def _begin_match(self, reference: Reference, line: Line, first_frame: int, window_start_s: float) -> None:
        if not self.live_match or self.live_match.track_id != reference.track_id:
            start = window_start_s + max(line.intercept + line.slope * first_frame, 0) / FRAME_RATE
            offset_s = (first_frame - int(reference.frames[0])) / FRAME_RATE
            self.live_match = LiveMatch(reference.track_id, round(start, 3), offset_s)
        self.matched_until = window_start_s + WINDOW_FRAMES / FRAME_RATE
        self._alignment, self._miss_count = (reference, line), 0
