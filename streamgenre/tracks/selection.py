"""Selects the next match in a run's buffered audio, rejecting those that are not an airing of a track."""

from streamgenre.dsp.fingerprint import FRAME_RATE
from streamgenre.tracks.alignment import Match
from streamgenre.tracks.content import MAX_LOOP_PERIOD_FRAMES, is_distinctive
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import MAX_SHORT_S
from streamgenre.tracks.schema import HASH_RATE
from streamgenre.tracks.search import align_seeds, find_seeds, select_disjoint
from streamgenre.tracks.timeline import BOUNDARY_TOLERANCE_FRAMES, MIN_SONG_FRAMES, Timeline

SLICE_FRAMES = 24 * FRAME_RATE
"""Audio outside songs is stored in slices, so that an item can be discovered twice in one segment."""
LOOKAHEAD_FRAMES = 8 * FRAME_RATE
"""The audio after a slice that is searched with it, so that a match which starts in the slice is found."""
MIN_SONG_COVERAGE = 0.75
"""A song's segment is searched in full unless a match in its first slice covers this much of it."""
MAX_REFRAIN_LAG_FRAMES = 150 * FRAME_RATE
MIN_CONTEXT_ERROR_RATE = 0.42
"""Below this, the audio around a repetition is related too, as with a bed under different talk."""


def _is_other_mix(match: Match) -> bool:
    """Return whether `match` is a short passage of a song that otherwise only resembles the audio."""
    is_passage = match.duration_s <= MAX_SHORT_S < len(match.reference.frames) / HASH_RATE
    return match.track_id > 0 and is_passage and match.context_error_rate < MIN_CONTEXT_ERROR_RATE


class MatchSelector:
    """Searches from a timeline's cursor, from which the frames of its matches count."""

    def __init__(self, index: TrackIndex, timeline: Timeline) -> None:
        self._index = index
        self._timeline = timeline

    def find_first_match(self, frame_count: int) -> Match | None:
        """Return the first match that starts within `frame_count` frames. A known song needs only a short search."""
        query = self._timeline.fingerprints
        search_end = frame_count + LOOKAHEAD_FRAMES
        short_end = min(search_end, SLICE_FRAMES + LOOKAHEAD_FRAMES)
        matches = align_seeds(self._index, query, find_seeds(self._index.store, query, 0, short_end))
        if short_end < search_end and not any(
            match.end - match.start > MIN_SONG_COVERAGE * frame_count for match in matches
        ):
            matches = align_seeds(self._index, query, find_seeds(self._index.store, query, 0, search_end))
        if frame_count > MIN_SONG_FRAMES:
            matches = [match for match in matches if not _is_other_mix(match)]
        loop_end = max((match.end for match in matches if self._is_loop(match)), default=0)
        matches = [match for match in select_disjoint(matches) if self._is_plausible(match, loop_end)]
        return matches[0] if matches and matches[0].start < frame_count else None

    def _is_loop(self, match: Match) -> bool:
        """Return whether `match` repeats the audio just before the cursor."""
        lag = self._timeline.cursor + match.start - match.reference_start
        return match.track_id == self._timeline.run_id and lag <= MAX_LOOP_PERIOD_FRAMES

    def _is_refrain(self, match: Match) -> bool:
        """Return whether `match` repeats a passage that was stored from the music that is still playing."""
        timeline = self._timeline
        start, end = timeline.cursor + match.start, timeline.cursor + match.end
        section = next((section for section in timeline.sections if section.end > (start + end) // 2), None)
        origin = self._index.spans.find_origin(int(match.reference.addresses[match.first]))
        if not section or not origin or origin.source != timeline.source or match.duration_s > MAX_SHORT_S:
            return False
        lag = (timeline.to_timestamp(start) - origin.time) * FRAME_RATE
        is_same_music = (
            FRAME_RATE < lag <= min(start - section.music_start + BOUNDARY_TOLERANCE_FRAMES, MAX_REFRAIN_LAG_FRAMES)
        )
        is_item = match.track_id > 0 and len(match.reference.frames) <= MAX_SHORT_S * HASH_RATE
        return is_same_music and not is_item and (timeline.is_inside_music(start) or timeline.is_inside_music(end))

    def _is_plausible(self, match: Match, loop_end: int) -> bool:
        if self._is_refrain(match):
            return False
        if match.track_id > 0:
            return True
        if match.start < loop_end - 2 * FRAME_RATE:
            return False
        if match.duration_s > MAX_SHORT_S:
            return True
        fingerprints = self._timeline.fingerprints[match.start : match.end]
        return match.context_error_rate >= MIN_CONTEXT_ERROR_RATE and is_distinctive(fingerprints)
