"""Follows the order of the stored audio that a stream plays, and merges the parts of a song that was learned split."""

from typing import NamedTuple

from streamgenre.dsp.fingerprint import FRAME_RATE
from streamgenre.tracks.editing import count_transition, merge_tracks
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import Track
from streamgenre.tracks.schema import STRIDE
from streamgenre.tracks.timeline import Timeline

MAX_GAP_FRAMES = 3 * FRAME_RATE
MAX_EDGE_DISTANCE_S = 3.0
MAX_CHAIN_FRAMES = 8 * 60 * FRAME_RATE
"""A longer repeated sequence is a playlist or a programme, and not one song."""
MIN_COUNTS_ACROSS_BOUNDARY = (3, 2, 4)
"""How often two parts that the segmenter divides must air in sequence to merge, if 0, 1 or 2 of them are short."""
MIN_CONSISTENT_COUNT = 3
"""After this many airings in a row inside one segment, parts merge even if they have aired apart before."""


class Part(NamedTuple):
    """The frames `start` to `end` of a run, and the addresses of the first and last hash that hold their audio."""

    start: int
    end: int
    first_address: int
    last_address: int


class _Link(NamedTuple):
    """A repeated transition."""

    left: Part
    right: Part
    repeat_count: int
    has_boundary: bool


class PartSequence:
    """Collects a chain of parts that have aired in the same order before. Its methods need an open transaction."""

    def __init__(self, index: TrackIndex, timeline: Timeline) -> None:
        self._index = index
        self._timeline = timeline
        self._last_part: Part | None = None
        self._chain: list[_Link] = []
        self._chain_start = 0
        self._is_chain_music = False

    def add_part(self, part: Part) -> bool:
        """Append `part`. Return whether it also followed the previous part when that last aired."""
        timeline = self._timeline
        previous, self._last_part = self._last_part, part
        is_music = timeline.is_mostly_music(part.start, part.end)
        count = 0
        if previous and part.start - previous.end <= MAX_GAP_FRAMES:
            timestamp = timeline.to_timestamp(part.start)
            count = count_transition(self._index, previous.last_address, part.first_address, timestamp)
        if not previous or count < 2:
            self.end_chain()
            self._chain_start, self._is_chain_music = part.start, is_music
            return False
        self._is_chain_music &= is_music
        self._chain.append(_Link(previous, part, count, not timeline.is_inside_music(part.start)))
        if part.end - self._chain_start > MAX_CHAIN_FRAMES:
            self._chain.clear()
        return True

    def extend_part(self, end: int, last_address: int) -> None:
        assert self._last_part
        self._last_part = self._last_part._replace(end=end, last_address=last_address)

    def end_chain(self) -> None:
        """Merge the chain's tracks. The second pass joins short parts to a song that is not their direct neighbour."""
        if not self._chain:
            return
        frames_outside = self._chain_start + self._timeline.end - self._chain[-1].right.end
        is_song_like = self._is_chain_music and frames_outside > 2 * MAX_GAP_FRAMES
        for link in [*self._chain, *reversed(self._chain)]:
            if is_song_like or not link.has_boundary:
                self._merge_link(link)
        self._chain.clear()

    def _locate_address(self, address: int) -> tuple[Track, int] | None:
        """Return the learned track that holds `address`, and the address's frame in it."""
        span = self._index.spans.find_span(address)
        track = self._index.get_track(span.track_id) if span else None
        return (track, span.get_frame(address)) if span and track and not track.is_library else None

    def _merge_link(self, link: _Link) -> None:
        """Merge the link's tracks if it joins the end of one to the start of the other, and they never air apart."""
        left_location = self._locate_address(link.left.last_address)
        right_location = self._locate_address(link.right.first_address)
        if not left_location or not right_location:
            return
        (left, left_last), (right, right_start) = left_location, right_location
        left_end = left_last + STRIDE
        short_count = left.is_short + right.is_short
        # A song may have had a partial play, or several without its short intro or outro.
        play_count = max(track.play_count for track in (left, right) if track.is_short or short_count == 0)
        is_consistent = short_count < 2 and not link.has_boundary and link.repeat_count >= MIN_CONSISTENT_COUNT
        if (
            left.track_id != right.track_id
            and max(left.end_s - left_end / FRAME_RATE, right_start / FRAME_RATE - right.start_s) <= MAX_EDGE_DISTANCE_S
            and (play_count <= link.repeat_count + (short_count == 0) or is_consistent)
            and (not link.has_boundary or link.repeat_count >= MIN_COUNTS_ACROSS_BOUNDARY[short_count])
        ):
            shift = left_end + link.right.start - link.left.end - right_start
            merge_tracks(self._index, left.track_id, right.track_id, left_end, shift)
