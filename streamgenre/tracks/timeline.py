"""Buffers the fingerprints, segments and timestamps of one continuous run until its plays are final."""

import secrets
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from streamgenre.dsp.fingerprint import FRAME_RATE, PITCH_RATIOS, Fingerprints
from streamgenre.events import Segment
from streamgenre.tracks.records import MAX_SHORT_S

MIN_SONG_FRAMES = round(MAX_SHORT_S * FRAME_RATE)
"""Shorter music becomes a track only when it repeats."""
MAX_SONG_FRAMES = 15 * 60 * FRAME_RATE
BOUNDARY_TOLERANCE_FRAMES = 5 * FRAME_RATE


class Section(NamedTuple):
    """A segment in frames of the run."""

    start: int
    end: int
    is_music: bool
    is_noise: bool
    music_start: int
    """The end of the last segment before this one that was not music."""


class Timeline:
    """The frames from `cursor` to `end` of a run that began at the stream position `start_s`."""

    def __init__(self, source: str, start_s: float) -> None:
        self.source = source
        self.run_id = -1 - secrets.randbits(62)
        """The `track_id` of this run's unrecognized audio."""
        self.start_s = start_s
        self.cursor = 0
        self.end = 0
        self.closed_end = 0
        """The end of the last closed segment."""
        self.sections: list[Section] = []
        self._music_start = 0
        self._chunks = [np.zeros((0, len(PITCH_RATIOS), 2), np.uint32)]
        self._anchors: list[tuple[int, float]] = []
        """(frame, Unix time) pairs, in order."""

    @property
    def fingerprints(self) -> Fingerprints:
        if len(self._chunks) > 1:
            self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0]

    def add_fingerprints(self, fingerprints: Fingerprints, timestamp: float) -> None:
        if not self._anchors or abs(self.to_timestamp(self.end) - timestamp) > 0.05:
            self._anchors.append((self.end, timestamp))
        self._chunks.append(fingerprints)
        self.end += len(fingerprints)

    def shift_timestamps(self, step_s: float) -> None:
        self._anchors = [(frame, timestamp + step_s) for frame, timestamp in self._anchors]

    def add_segment(self, segment: Segment) -> None:
        """Add a closed segment. The fingerprints of dead air are blanked."""
        start, end = (round((position - self.start_s) * FRAME_RATE) for position in (segment.start, segment.end))
        is_music = segment.kind == "music" and not segment.dead_air
        self.sections.append(Section(start, end, is_music, segment.kind == "noise", self._music_start))
        self._music_start = self._music_start if is_music else end
        self.closed_end = end
        if segment.dead_air:
            self.fingerprints[max(start - self.cursor, 0) : max(end - self.cursor, 0)] = 0

    def advance_cursor(self, frame: int) -> None:
        self._chunks = [self.fingerprints[frame - self.cursor :]]
        self.cursor = frame
        self.sections = [section for section in self.sections if section.end >= frame - 2 * BOUNDARY_TOLERANCE_FRAMES]
        del self._anchors[: self._find_anchor(frame)]

    def release_memory(self) -> None:
        """Free the frames before the cursor."""
        self._chunks = [self.fingerprints.copy()]

    def _find_anchor(self, frame: int) -> int:
        return max(bisect_right(self._anchors, frame, key=lambda anchor: anchor[0]) - 1, 0)

    def to_timestamp(self, frame: int) -> float:
        anchor_frame, timestamp = self._anchors[self._find_anchor(frame)]
        return round(timestamp + (frame - anchor_frame) / FRAME_RATE, 3)

    def is_mostly_music(self, start: int, end: int) -> bool:
        """Return whether music segments cover most of the frames from `start` to `end` that are in closed segments."""
        overlaps = [(min(section.end, end) - max(section.start, start), section.is_music) for section in self.sections]
        return sum(count if is_music else -count for count, is_music in overlaps if count > 0) > 0

    def is_inside_music(self, frame: int) -> bool:
        """Return whether `frame` is in a closed music segment, and not near either of its boundaries."""
        margin = BOUNDARY_TOLERANCE_FRAMES
        return any(
            section.is_music and section.start + margin <= frame <= section.end - margin for section in self.sections
        )
