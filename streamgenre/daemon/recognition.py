"""Recognizes the tracks of a worker's sources. No failure of the track index reaches the labelling."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from streamgenre.daemon.messages import MatchChange, SourceUpdate
from streamgenre.dsp.fingerprint import FRAME_RATE, FingerprintChunk, Fingerprinter
from streamgenre.errors import StreamgenreError
from streamgenre.events import AnyEvent, Segment
from streamgenre.excerpts.recorder import ExcerptRecorder
from streamgenre.guard import ExceptionGuard
from streamgenre.history.plays import get_excerpt_time
from streamgenre.tracks.follower import STEP_FRAMES
from streamgenre.tracks.index import IndexBusyError, TrackIndex
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.records import Play

BUSY_TIMEOUT_S = 0.005
BUSY_REOPEN_DELAY_S = 0.5
REOPEN_DELAY_S = 30.0
ERROR_LOG_INTERVAL_S = 600.0
FLUSH_TIMEOUT_S = 0.3
MAX_QUEUED_STEP_COUNT = 60
"""The steps that a source retains while the index cannot be opened. A live source adds one every 3 s."""
MAX_RECENT_MATCH_COUNT = 64
log = logging.getLogger(__name__)


class _Step(NamedTuple):
    """The output of one call of a labeler."""

    chunks: list[FingerprintChunk]
    segments: list[Segment]
    is_run_end: bool = False


def _split_chunk(chunk: FingerprintChunk) -> Iterator[FingerprintChunk]:
    """Yield chunks of up to STEP_FRAMES, so that a backlog has the same live matches as real-time audio."""
    for frame in range(0, len(chunk.fingerprints), STEP_FRAMES):
        yield FingerprintChunk(chunk.start_s + frame / FRAME_RATE, chunk.fingerprints[frame : frame + STEP_FRAMES])


def _find_main_track(intervals: Sequence[tuple[int, float, float]], start: float, end: float) -> int | None:
    """Return the track whose (track ID, start, end) `intervals` cover more than half of `start` to `end`."""
    durations_s: dict[int, float] = {}
    for track_id, track_start, track_end in intervals:
        durations_s[track_id] = durations_s.get(track_id, 0) + max(min(end, track_end) - max(start, track_start), 0)
    return next((track_id for track_id, duration_s in durations_s.items() if 2 * duration_s > end - start), None)


class SourceRecognizer:
    """One source's recognition. Only `process_steps` does I/O; the processor calls the methods before it."""

    def __init__(
        self, source: str, to_timestamp: Callable[[float], float], get_recorder: Callable[[], ExcerptRecorder | None]
    ) -> None:
        self._get_recorder = get_recorder
        self.fingerprinter = Fingerprinter(STEP_FRAMES // FRAME_RATE)
        self._source = source
        self._to_timestamp = to_timestamp
        self._steps: list[_Step] = []
        self._timestamps: dict[float, float] = {}
        """The Unix time of each queued chunk, by its stream position."""
        self._recognizer: TrackRecognizer | None = None
        self._position_s = 0.0
        self._current_match: MatchChange | None = None
        self._recent_matches: list[tuple[int, float, float]] = []
        """The track ID and the stream positions of each live match that has ended."""
        self._recent_plays: list[Play] = []

    def queue_events(self, events: Sequence[AnyEvent]) -> None:
        """Queue the new fingerprints and the segments among `events`. Call it before those segments are timestamped."""
        chunks = [part for chunk in self.fingerprinter.pop_chunks() for part in _split_chunk(chunk)]
        segments = [event for event in events if isinstance(event, Segment)]
        if chunks:
            end_s = chunks[-1].end_s  # An earlier position may be in a closed segment, which has no mapping.
            offset_s = self._to_timestamp(end_s) - end_s
            self._timestamps |= {chunk.start_s: chunk.start_s + offset_s for chunk in chunks}
        if chunks or segments:
            self._steps.append(_Step(chunks, segments))

    def queue_run_end(self) -> None:
        self._steps.append(_Step([], [], is_run_end=True))

    def apply_clock_step(self, step_s: float) -> None:
        self._timestamps = {position_s: timestamp + step_s for position_s, timestamp in self._timestamps.items()}
        self._recent_plays = []
        if self._recognizer:
            self._recognizer.shift_timestamps(step_s)

    @property
    def is_blocked(self) -> bool:
        """Whether plays await the index's write lock."""
        return bool(self._recognizer and self._recognizer.is_blocked)

    @property
    def has_work(self) -> bool:
        return bool(self._steps) or self.is_blocked

    def process_steps(self, index: TrackIndex, update: SourceUpdate) -> None:
        """Recognize the queued audio, and add the plays, live matches and track IDs to `update`."""
        self._recognizer = recognizer = self._recognizer or TrackRecognizer(
            index, self._source, lambda position_s: self._timestamps.pop(position_s)
        )
        if recognizer.is_blocked:
            update.plays += recognizer.push([])
        while self._steps:
            step = self._steps.pop(0)
            for chunk in step.chunks:
                update.plays += recognizer.push([chunk])
                self._position_s = round(chunk.end_s, 3)
                self._record_match(recognizer, update)
            if step.segments:
                update.plays += recognizer.push([], step.segments)
            if step.is_run_end:
                update.plays += recognizer.close()
                self._record_match(recognizer, update)
        self._set_track_ids(update)
        if recorder := self._get_recorder():
            self._record_excerpts(index, recorder, update)

    def _record_excerpts(self, index: TrackIndex, recorder: ExcerptRecorder, update: SourceUpdate) -> None:
        """Store excerpts of short plays, which their segment's excerpt may not cover."""
        for track_id, start, _ in update.match_changes:
            with index.convert_errors():
                track = index.get_track(track_id) if track_id else None
            if track and track.is_short:
                recorder.capture_track_clip(track.track_id, start, start + track.duration_s)
        for play in update.plays:
            recorder.store_track_clip(play.track_id, play.source, get_excerpt_time(play.start_time))

    def discard_steps(self, retained_count: int = 0) -> None:
        """Drop all but the last `retained_count` queued steps."""
        if len(self._steps) > retained_count:
            del self._steps[: len(self._steps) - retained_count]
            positions = [chunk.start_s for step in self._steps for chunk in step.chunks]
            self._timestamps = {key: self._timestamps[key] for key in positions if key in self._timestamps}

    def reset_recognizer(self, update: SourceUpdate) -> None:
        """Drop the state that an exception has left unknown, and end the live match in `update`."""
        self.discard_steps()
        self._timestamps.clear()
        self._recognizer = None
        self._end_match(self._position_s, update)

    def _record_match(self, recognizer: TrackRecognizer, update: SourceUpdate) -> None:
        match, current = recognizer.live_match, self._current_match
        if current and not (match and (match.track_id, match.start) == (current.track_id, current.start)):
            self._end_match(match.start if match else recognizer.matched_until, update)
        if match and not self._current_match:
            self._current_match = MatchChange(match.track_id, match.start, self._position_s)
            update.match_changes.append(self._current_match)

    def _end_match(self, end: float, update: SourceUpdate) -> None:
        if (match := self._current_match) and match.track_id:
            end = round(min(max(end, match.start), self._position_s), 3)
            self._recent_matches = [*self._recent_matches[-MAX_RECENT_MATCH_COUNT:], (match.track_id, match.start, end)]
            self._current_match = None
            update.match_changes.append(MatchChange(None, end, self._position_s))

    def _set_track_ids(self, update: SourceUpdate) -> None:
        """Give each segment and draft the track that fills most of it: by the plays, or else by the live matches."""
        self._recent_plays = [*self._recent_plays[-MAX_RECENT_MATCH_COUNT:], *update.plays]
        segments = [event for event in update.events if isinstance(event, Segment)]
        for segment in (*segments, *(update.drafts or ())):
            plays = [(play.track_id, play.start_time, play.end_time) for play in self._recent_plays]
            matches = list(self._recent_matches)
            if (match := self._current_match) and match.track_id:
                matches.append((match.track_id, match.start, math.inf))
            if not segment.dead_air:
                segment.track_id = _find_main_track(
                    plays, segment.start_time or 0, segment.end_time or 0
                ) or _find_main_track(matches, segment.start, segment.end)


class WorkerRecognition:
    """Runs the recognizers of one worker on one connection to the index, which is opened on first use."""

    def __init__(self, state_dir: Path, max_used_id: int) -> None:
        self._max_used_id = max_used_id
        self.recognizers: dict[str, SourceRecognizer] = {}
        """By source name."""
        self._state_dir = state_dir
        self._index: TrackIndex | None = None
        self._next_open_time = 0.0
        self._next_log_time = 0.0
        self._flush_deadline: float | None = None
        self._guard = ExceptionGuard("track recognition")

    def complete_update(self, update: SourceUpdate) -> None:
        """Add the results of recognition to `update`, if its source has a recognizer."""
        if (recognizer := self.recognizers.get(update.source)) and (recognizer.has_work or update.drafts):
            with self._guard, self._handle_errors(recognizer, update):
                if index := self._open_index():
                    recognizer.process_steps(index, update)
                else:
                    recognizer.discard_steps(MAX_QUEUED_STEP_COUNT)

    def remove_source(self, source: str, is_stopping: bool) -> SourceUpdate | None:
        """Remove the recognizer of an ended `source`, and return the plays that a busy index had deferred.

        With `is_stopping`, all calls together wait up to FLUSH_TIMEOUT_S for the write lock.
        """
        update = SourceUpdate(source)
        if is_stopping and self._flush_deadline is None:
            self._flush_deadline = time.monotonic() + FLUSH_TIMEOUT_S
        while (recognizer := self.recognizers.get(source)) and recognizer.is_blocked:
            self.complete_update(update)
            if time.monotonic() >= (self._flush_deadline or 0):
                break
        self.recognizers.pop(source, None)
        return update if update.plays else None

    def _open_index(self) -> TrackIndex | None:
        if not self._index and time.monotonic() >= self._next_open_time:
            try:
                self._index = TrackIndex(
                    self._state_dir, BUSY_TIMEOUT_S, open_timeout_s=BUSY_TIMEOUT_S, max_used_id=self._max_used_id
                )
            except IndexBusyError:
                self._next_open_time = time.monotonic() + BUSY_REOPEN_DELAY_S
            except StreamgenreError as error:
                self._next_open_time = time.monotonic() + REOPEN_DELAY_S
                self._log_error(error)
        return self._index

    @contextmanager
    def _handle_errors(self, recognizer: SourceRecognizer, update: SourceUpdate) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            recognizer.reset_recognizer(update)
            if not isinstance(error, StreamgenreError):
                raise
            self._log_error(error)

    def _log_error(self, error: StreamgenreError) -> None:
        if time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + ERROR_LOG_INTERVAL_S
            log.error("%s; labelling continues, but tracks may not be recognized", error)
