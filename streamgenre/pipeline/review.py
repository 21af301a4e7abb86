"""Decides which pending boundaries to withdraw. Each method takes the pending segments followed by the open one."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from streamgenre.pipeline.boundaries import (
    MAX_PENDING_S,
    MAX_REVIEW_S,
    MUSIC,
    NOISE,
    SPEECH,
    BoundaryContext,
    BoundaryDetector,
)
from streamgenre.pipeline.segment_buffer import SegmentBuffer
from streamgenre.pipeline.titles import TitleTracker

MAX_INTERLUDE_S = 30
"""Speech or noise of up to this duration can be part of a track."""
MIN_TRACK_S = 15
"""Speech or noise after less music than this is not an interlude."""


class BoundaryReviewer:
    """Combines the boundary detector's scores with the segments' kinds and with the title changes."""

    def __init__(
        self, detector: BoundaryDetector, titles: TitleTracker, predict_genres: Callable[[SegmentBuffer], set[str]]
    ) -> None:
        self._detector = detector
        self._titles = titles
        self._predict_genres = predict_genres

    def find_music_start(self, buffers: Sequence[SegmentBuffer]) -> int:
        """Return the start of the consecutive music segments that end with the last of `buffers`."""
        return min([buffers[-1].start, *(buffer.start for buffer in takewhile(_is_music, reversed(buffers)))])

    def accepts_candidate(self, head: SegmentBuffer, tail: SegmentBuffer) -> bool:
        """Return whether a new track boundary passes its first review."""
        return self._detector.reviews_sequences or not self._is_same_track(head.start, head, tail)

    def is_oldest_due(self, buffers: Sequence[SegmentBuffer]) -> bool:
        """Return whether the oldest boundary is due for its final review."""
        boundary_s = buffers[0].end
        age_s = buffers[-1].end - boundary_s
        if age_s >= MAX_PENDING_S or (age_s >= MAX_REVIEW_S and not self._titles.may_be_slogan(boundary_s)):
            return True
        return not self._can_merge_later(buffers)

    def _can_merge_later(self, buffers: Sequence[SegmentBuffer]) -> bool:
        """Return whether more audio can still change the review of the oldest boundary."""
        head, tail = buffers[:2]
        if head.kind == MUSIC and self._is_interlude(tail):
            return len(buffers) == 2 or buffers[2].kind == MUSIC
        return self._is_comparable(head, tail) and (len(buffers) == 2 or self._can_merge_later(buffers[1:]))

    def count_latest_merges(self, buffers: Sequence[SegmentBuffer]) -> int:
        """Return the number of segments before the open one that are evidently the same track: 0, 1 or 2."""
        *earlier, tail = buffers
        confirmed_s = self._find_confirmed_boundaries(buffers)
        if not earlier or tail.start in confirmed_s:
            return 0
        head = earlier[-1]
        if len(earlier) > 1 and head.start not in confirmed_s and self._surrounds_interlude(*buffers[-3:]):
            return 2
        starts_s = {head.start, self.find_music_start(earlier)}
        return int(self._is_comparable(head, tail) and any(self._is_same_track(s, head, tail) for s in starts_s))

    def count_oldest_merges(self, buffers: Sequence[SegmentBuffer], is_closing: bool) -> int:
        """Return the number of segments after the oldest one that are the same track, in a final review: 0, 1 or 2."""
        head, tail = buffers[:2]
        confirmed_s = self._find_confirmed_boundaries(buffers)
        if tail.start in confirmed_s:
            return 0
        if len(buffers) > 2 and tail.end not in confirmed_s and self._surrounds_interlude(*buffers[:3]):
            return 2
        is_closed = is_closing or len(buffers) > 2
        return int(self._is_comparable(head, tail) and self._is_same_track(head.start, head, tail, True, is_closed))

    def _find_confirmed_boundaries(self, buffers: Sequence[SegmentBuffer]) -> set[int]:
        return self._titles.find_confirmed_boundaries([buffer.start for buffer in buffers])

    def _is_interlude(self, buffer: SegmentBuffer) -> bool:
        """Return whether `buffer` is not music, but may be part of the track before it."""
        if not self._detector.reviews_sequences or len(buffer) > MAX_INTERLUDE_S:
            return False
        if buffer.kind == SPEECH:
            return self._detector.is_possible_passage(buffer.start, buffer.end)
        return buffer.kind == NOISE and not buffer.has_recent_anomaly

    def _is_comparable(self, head: SegmentBuffer, tail: SegmentBuffer) -> bool:
        """Return whether two adjacent segments can be one track: music, with music or with noise that is its fade."""
        if head.kind == tail.kind == MUSIC:
            return True
        music, noise = (head, tail) if head.kind == MUSIC else (tail, head)
        return (
            (music.kind, noise.kind) == (MUSIC, NOISE)
            and self._is_interlude(noise)
            and self._detector.is_possible_fade(range(noise.start, noise.end), range(music.start, music.end))
        )

    def _surrounds_interlude(self, head: SegmentBuffer, interlude: SegmentBuffer, tail: SegmentBuffer) -> bool:
        return (
            head.kind == tail.kind == MUSIC
            and len(head) >= MIN_TRACK_S
            and self._is_interlude(interlude)
            and self._is_same_track(head.start, head, tail)
        )

    def _is_same_track(
        self, start_s: int, head: SegmentBuffer, tail: SegmentBuffer, is_final: bool = False, is_closed: bool = False
    ) -> bool:
        """Compare `tail` with the audio from `start_s` to the end of `head`."""
        end_s = min(tail.end, tail.start + MAX_REVIEW_S)
        context = BoundaryContext(start_s, head.end, tail.start, end_s, is_closed and end_s == tail.end)
        is_same_track = self._detector.is_same_track(context, is_final)
        return self._predict_genres(head) == self._predict_genres(tail) if is_same_track is None else is_same_track


def _is_music(buffer: SegmentBuffer) -> bool:
    return buffer.kind == MUSIC
