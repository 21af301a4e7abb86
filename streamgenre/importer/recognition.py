"""Recognizes the tracks of an import. It runs in the main process, batch by batch, so `--jobs` cannot affect it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from streamgenre.dsp.fingerprint import FRAME_RATE, FingerprintChunk
from streamgenre.errors import StreamgenreError
from streamgenre.events import Segment
from streamgenre.importer.batch_writer import trim_segments_before
from streamgenre.importer.labelling import BatchResult, FingerprintedStream
from streamgenre.intervals import Interval
from streamgenre.tracks.index import IndexBusyError, TrackIndex
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.records import Discovery, Play

BUSY_TIMEOUT_S = 5.0
RETRY_BUSY_TIMEOUT_S = 0.05
"""The timeout for a batch after one that failed."""
SEGMENT_DELAY_S = 10
"""A segment is passed to the recognizer this long after its end, about as a live one is."""
MAX_CONTINUATION_GAP_S = 30.0
MAX_CONTINUATION_DRIFT_S = 5.0


def _clip_chunks(chunks: Sequence[FingerprintChunk], start_s: float, end_s: float) -> Iterator[FingerprintChunk]:
    for chunk in chunks:
        first, end = (max(round((position_s - chunk.start_s) * FRAME_RATE), 0) for position_s in (start_s, end_s))
        if len(fingerprints := chunk.fingerprints[first:end]):
            yield FingerprintChunk(chunk.start_s + first / FRAME_RATE, fingerprints)


def _is_continuation(previous: Play, play: Play) -> bool:
    drift_s = (play.start_time - play.offset_s) - (previous.start_time - previous.offset_s)
    is_adjacent = play.start_time - previous.end_time <= MAX_CONTINUATION_GAP_S
    return play.track_id == previous.track_id and is_adjacent and abs(drift_s) <= MAX_CONTINUATION_DRIFT_S


class ImportRecognizer:
    """Turns the fingerprints of consecutive batches into plays. An unusable index is reported to `warn` once."""

    def __init__(self, state_dir: Path, source: str, warn: Callable[[str], None]) -> None:
        self.max_used_id = 0
        """The highest track ID in the history."""
        self._state_dir = state_dir
        self._source = source
        self._warn = warn
        self._last_end_time = 0.0
        self._last_play: Play | None = None
        self._stale_intervals: list[Interval] = []
        self._busy_timeout_s = BUSY_TIMEOUT_S
        self._has_warned = False

    def forget_intervals(self, intervals: Sequence[Interval]) -> None:
        """Before the next batch, delete the unrecognized audio of `intervals`, whose files get other times."""
        self._stale_intervals += intervals

    def recognize_batch(self, result: BatchResult) -> None:
        """Replace `result.streams` by `result.plays`, which omit the time that the previous batch has covered."""
        streams, result.streams = result.streams, []
        if streams and result.segments:
            try:
                with TrackIndex(
                    self._state_dir,
                    self._busy_timeout_s,
                    open_timeout_s=self._busy_timeout_s,
                    max_used_id=self.max_used_id,
                ) as index:
                    self._recognize_streams(index, streams, result)
                self._busy_timeout_s = BUSY_TIMEOUT_S
            except StreamgenreError as error:
                self._busy_timeout_s = RETRY_BUSY_TIMEOUT_S
                result.is_recognition_incomplete = True
                if not self._has_warned:
                    self._warn(f"{error}; labelling continues, and `import --replace` can recognize the tracks later")
                self._has_warned = True
        if result.segments:
            self._last_end_time = max(self._last_end_time, result.segments[-1].end_time or 0)

    def _recognize_streams(self, index: TrackIndex, streams: list[FingerprintedStream], result: BatchResult) -> None:
        while self._stale_intervals:
            index.delete_unrecognized(self._source, *self._stale_intervals[-1])
            self._stale_intervals.pop()
        with index.convert_errors():
            first_revision = index.get_last_revision()
        for stream in streams:
            segments = [
                segment for segment in stream.segments if _get_start(segment) <= _get_start(result.segments[-1])
            ]
            for play in self._iter_plays(index, stream, trim_segments_before(self._last_end_time, segments)):
                is_continuation = bool(self._last_play and _is_continuation(self._last_play, play))
                self._last_play = replace(play, is_continuation=play.is_continuation or is_continuation)
                result.plays.append(self._last_play)
        result.first_plays = [
            revision.play
            for _, revision in index.read_revisions(first_revision)
            if isinstance(revision, Discovery) and revision.play.source == self._source
        ]

    def _iter_plays(self, index: TrackIndex, stream: FingerprintedStream, segments: list[Segment]) -> Iterator[Play]:
        if not segments:
            return
        recognizer = TrackRecognizer(index, self._source, stream.timeline.to_timestamp, is_live=False)
        pending = deque(segments)
        for chunk in _clip_chunks(stream.chunks, segments[0].start, segments[-1].end):
            closed_segments = []
            while pending and pending[0].end + SEGMENT_DELAY_S <= chunk.end_s:
                closed_segments.append(pending.popleft())
            yield from recognizer.push([chunk], closed_segments)
            _check_progress(recognizer, index)
        yield from recognizer.push([], pending) + recognizer.close()
        _check_progress(recognizer, index)


def _get_start(segment: Segment) -> float:
    return segment.start_time or 0


def _check_progress(recognizer: TrackRecognizer, index: TrackIndex) -> None:
    if recognizer.is_blocked:
        raise IndexBusyError(f"{index.directory}: the track index is locked by another process")
