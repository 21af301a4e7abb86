"""The entry to track recognition for one stream: fingerprints and closed segments in, plays out."""

from collections import deque
from collections.abc import Callable, Iterable

from streamgenre.dsp.fingerprint import FRAME_RATE, FingerprintChunk
from streamgenre.events import Segment
from streamgenre.tracks.follower import TrackFollower
from streamgenre.tracks.index import IndexBusyError, TrackIndex
from streamgenre.tracks.learner import TrackLearner
from streamgenre.tracks.records import LiveMatch, Play
from streamgenre.tracks.timeline import MAX_SONG_FRAMES, Timeline

RETRY_FRAMES = 10 * FRAME_RATE
MAX_BUFFERED_FRAMES = 2 * MAX_SONG_FRAMES
"""While the index cannot be written, older audio than this is dropped."""
MAX_ENDED_RUN_COUNT = 4


class _Run:
    """One continuous run of a stream."""

    def __init__(self, index: TrackIndex, source: str, start_s: float) -> None:
        self.timeline = Timeline(source, start_s)
        self.follower = TrackFollower(index)
        self.is_ended = False
        self.due_frame: float = MAX_SONG_FRAMES
        """The length of the run at which `process_audio` should be called next."""
        self._index = index
        self._learner = TrackLearner(index, self.timeline)

    @property
    def end_s(self) -> float:
        return self.timeline.start_s + self.timeline.end / FRAME_RATE

    def process_audio(self, plays: list[Play]) -> None:
        """Append the plays that have become final to `plays`, committing each step."""
        timeline = self.timeline
        self.due_frame = timeline.end + RETRY_FRAMES
        timeline.advance_cursor(max(timeline.cursor, timeline.end - MAX_BUFFERED_FRAMES))
        is_overdue = timeline.end - timeline.cursor >= MAX_SONG_FRAMES
        forced_end = timeline.end if self.is_ended else timeline.end - MAX_SONG_FRAMES // 2 if is_overdue else 0
        while timeline.cursor < (horizon := min(max(timeline.closed_end, forced_end), timeline.end)):
            with self._index.open_transaction():
                new_plays = self._learner.process_next(horizon, is_forced=timeline.cursor < forced_end)
            if new_plays is None:
                buffered_count = timeline.end - timeline.cursor
                self.due_frame = timeline.end + max(min(buffered_count, MAX_SONG_FRAMES - buffered_count), RETRY_FRAMES)
                break
            plays += new_plays
        else:
            self.due_frame = timeline.cursor + MAX_SONG_FRAMES
        timeline.release_memory()
        if self.is_ended:
            with self._index.open_transaction():
                self._learner.close()


class TrackRecognizer:
    """Recognizes and learns the tracks of one source. Many recognizers in one thread can share `index`.

    Args:
        index: The track index.
        source: The source's name.
        to_timestamp: Converts the stream position of audio that has just been pushed to Unix time.
        is_live: Whether to maintain `live_match`. The plays are the same without it.
    """

    def __init__(
        self, index: TrackIndex, source: str, to_timestamp: Callable[[float], float], is_live: bool = True
    ) -> None:
        self._index = index
        self._source = source
        self._to_timestamp = to_timestamp
        self._is_live = is_live
        self._runs: deque[_Run] = deque(maxlen=MAX_ENDED_RUN_COUNT + 1)
        """All but the last have ended, and remain only while the index is busy."""
        self._plays: list[Play] = []
        self.is_blocked = False
        """Whether the latest attempt to write found the index busy."""
        self.matched_until = 0.0
        """The stream position up to which the latest live match has been confirmed."""

    @property
    def live_match(self) -> LiveMatch | None:
        """The track that is playing, or None. It is provisional, and a play that is returned later may differ."""
        return self._runs[-1].follower.live_match if self._runs and not self._runs[-1].is_ended else None

    def push(self, chunks: Iterable[FingerprintChunk], segments: Iterable[Segment] = ()) -> list[Play]:
        """Process a labeler's new fingerprints and closed segments. Return the plays that have become final.

        A jump in the stream position ends the run, as `close` does. If the index is busy, a later call continues.

        Raises:
            TrackIndexError: If the index cannot be read or written. The recognizer remains usable.
        """
        live_chunks = [(self._add_chunk(chunk), chunk) for chunk in chunks]
        for segment in segments:
            if run := next((run for run in reversed(self._runs) if run.timeline.start_s < segment.end - 0.01), None):
                run.timeline.add_segment(segment)
                run.due_frame = 0
        try:
            self._process_runs()
        except IndexBusyError:
            self.is_blocked = True
        if self._is_live:
            with self._index.convert_errors():
                for run, chunk in live_chunks:
                    run.follower.push(chunk)
                    self.matched_until = max(self.matched_until, run.follower.matched_until)
        plays, self._plays = self._plays, []
        return plays

    def close(self) -> list[Play]:
        """End the run, after its last segment was pushed, and return the remaining plays. `push` may follow."""
        if self._runs:
            self._runs[-1].is_ended = True
        return self.push([])

    def shift_timestamps(self, step_s: float) -> None:
        """Apply a step of the wall clock to the audio whose plays have not been returned."""
        for run in self._runs:
            run.timeline.shift_timestamps(step_s)

    def _add_chunk(self, chunk: FingerprintChunk) -> _Run:
        if self._runs and abs(self._runs[-1].end_s - chunk.start_s) > 0.01:
            self._runs[-1].is_ended = True
        if not self._runs or self._runs[-1].is_ended:
            self._runs.append(_Run(self._index, self._source, chunk.start_s))
        self._runs[-1].timeline.add_fingerprints(chunk.fingerprints, self._to_timestamp(chunk.start_s))
        return self._runs[-1]

    def _process_runs(self) -> None:
        while self._runs and self._runs[0].is_ended:
            self._runs[0].process_audio(self._plays)
            self._runs.popleft()
            self.is_blocked = False
        if self._runs and self._runs[0].timeline.end >= self._runs[0].due_frame:
            self._runs[0].process_audio(self._plays)
            self.is_blocked = False
