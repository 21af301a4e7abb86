"""Selects each segment's excerpt from a stream, with bounded memory.

A change event arrives some seconds after its segment starts, and the segment event may arrive minutes after the most
representative audio. The recorder therefore buffers only the last `EXCERPT_SAMPLES`, captures candidate clips while a
segment is open, and stores the best candidate when it closes.
"""

from collections.abc import Sequence
from functools import partial

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.events import AnyEvent, Change, Segment
from streamgenre.excerpts.clips import Clip, DiskClip, MemoryClip
from streamgenre.excerpts.store import EXCERPT_S, SegmentFeatures
from streamgenre.excerpts.writer import ExcerptWriter
from streamgenre.pipeline.labeler import Labeler

EXCERPT_SAMPLES = EXCERPT_S * SAMPLE_RATE
CLIP_OFFSETS_S = (0, 40)
"""The offsets of the candidate clips in a segment: its start, in case it is short, and after a song's intro."""
MAX_TRACK_CLIP_COUNT = 32
MIN_TRACK_CLIP_SAMPLES = 2 * SAMPLE_RATE
_TOLERANCE_SAMPLES = SAMPLE_RATE // 100


def _score_clip(clip: Clip, start: int, end: int) -> tuple[int, int]:
    """Return a sort key for `clip`: its overlap with the segment `start` to `end`, then its closeness to the middle."""
    overlap = min(clip.end, end) - max(clip.start, start)
    distance_from_middle = abs(clip.start + clip.end - start - end)
    return overlap, -distance_from_middle


class ExcerptRecorder:
    """Submits an excerpt and a feature vector to `writer` for each segment of `labeler`. It does no I/O itself.

    A live source's recorder buffers 128 kB, and its excerpts are eligible for the reserve. Without `is_live`, it
    buffers a few megabytes and takes half the CPU time.
    """

    def __init__(self, labeler: Labeler, writer: ExcerptWriter, is_live: bool = True) -> None:
        self._labeler = labeler
        self._writer = writer
        self._is_live = is_live
        self._buffer = MemoryClip(0)
        self._feature_identity = ""
        """As of the last audio block, because replacing the model closes a segment that has the old features."""
        self._latest_segment_start = -1
        self._pending_offsets: list[int] = []
        """The sample offsets of the clips that are scheduled but not yet captured."""
        self._candidate_clips: list[Clip] = []
        self._track_clips: dict[int, DiskClip] = {}
        """By track ID, the clips of live matches whose plays are not final yet."""

    def push(self, blocks: Sequence[Floats], events: Sequence[AnyEvent]) -> None:
        """Process one call of the labeler: the `blocks` that it received, if any, and the `events` that it returned.

        A segment is stored under its `source` and `start_time`, and is skipped if `start_time` is None.
        """
        if blocks:
            self._append_audio(blocks)
        for event in events:
            if isinstance(event, Change):
                self._schedule_clips(round(event.start * SAMPLE_RATE))
        self._capture_due_clips()
        for event in events:
            if isinstance(event, Segment):
                self._close_segment(event)
        self._buffer = self._buffer.slice_samples(self._buffer.end - EXCERPT_SAMPLES, EXCERPT_SAMPLES)
        if self._is_live:
            self._buffer = self._buffer.to_encoded()

    def capture_track_clip(self, track_id: int, start_s: float, end_s: float) -> None:
        """Retain the buffered audio between two stream positions for `store_track_clip`."""
        start = max(round(start_s * SAMPLE_RATE), self._buffer.start)
        clip = self._buffer.slice_samples(start, max(round(end_s * SAMPLE_RATE) - start, 0))
        if clip.end - clip.start >= MIN_TRACK_CLIP_SAMPLES and track_id not in self._track_clips:
            self._track_clips[track_id] = DiskClip(clip, self._writer)
        if len(self._track_clips) > MAX_TRACK_CLIP_COUNT:
            self._track_clips.pop(next(iter(self._track_clips))).release_storage()

    def store_track_clip(self, track_id: int, source: str, excerpt_time: float) -> None:
        """Store the retained clip of a track, if there is one, under `source` and `excerpt_time`."""
        if clip := self._track_clips.pop(track_id, None):
            self._writer.submit_task(partial(self._store_audio, source, excerpt_time, clip, clip.start, clip.end))
            clip.release_storage()

    def _append_audio(self, blocks: Sequence[Floats]) -> None:
        start = round(self._labeler.position_s * SAMPLE_RATE) - sum(map(len, blocks))
        if abs(start - self._buffer.end) > _TOLERANCE_SAMPLES:  # The labeler has skipped a gap.
            self._buffer = MemoryClip(start)
            self._pending_offsets = []
        self._buffer = self._buffer.with_appended(blocks)
        self._feature_identity = self._labeler.model.features.identity

    def _schedule_clips(self, segment_start: int) -> None:
        if segment_start <= self._latest_segment_start:
            return
        self._latest_segment_start = segment_start
        self._pending_offsets = [offset for offset in self._pending_offsets if offset < segment_start]
        self._pending_offsets += [segment_start + offset_s * SAMPLE_RATE for offset_s in CLIP_OFFSETS_S]

    def _capture_due_clips(self) -> None:
        while self._pending_offsets and self._pending_offsets[0] + EXCERPT_SAMPLES <= self._buffer.end:
            clip = self._buffer.slice_samples(self._pending_offsets.pop(0), EXCERPT_SAMPLES)
            self._candidate_clips.append(DiskClip(clip, self._writer) if self._is_live else clip)

    def _close_segment(self, segment: Segment) -> None:
        start = round(segment.start * SAMPLE_RATE)
        end = round(segment.end * SAMPLE_RATE)
        if segment.start_time is not None:
            candidates = [*self._candidate_clips, self._buffer.slice_samples(start, EXCERPT_SAMPLES)]
            best_clip = max(candidates, key=lambda clip: _score_clip(clip, start, end))
            self._writer.submit_task(
                partial(self._store_audio, segment.source, segment.start_time, best_clip, start, end)
            )
            if self._is_live and segment.end_time is not None and not segment.dead_air:
                duration_s = segment.end_time - segment.start_time
                self._writer.submit_task(
                    partial(self._writer.store.add_to_reserve, segment.source, segment.start_time, duration_s)
                )
            if (vector := self._labeler.get_feature_vector(segment)) is not None:
                features = SegmentFeatures(self._feature_identity, vector)
                self._writer.submit_task(
                    partial(self._writer.store.add_features, segment.source, segment.start_time, features)
                )
        self._pending_offsets = [offset for offset in self._pending_offsets if offset >= end]
        for clip in [clip for clip in self._candidate_clips if clip.end <= end + _TOLERANCE_SAMPLES]:
            self._candidate_clips.remove(clip)
            clip.release_storage()

    def _store_audio(self, source: str, start_time: float, clip: Clip, start: int, end: int) -> None:
        """Store the part of `clip` between the sample offsets `start` and `end`. Runs on the writer's thread."""
        if codes := clip.read_codes()[max(start - clip.start, 0) : max(end - clip.start, 0)]:
            self._writer.store.add_audio(source, start_time, codes)
