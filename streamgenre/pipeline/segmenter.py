"""Splits a stream into segments, and labels each from its own statistics."""

from streamgenre.arrays import Floats
from streamgenre.events import KINDS, Change, Segment
from streamgenre.model.model import GenrePrediction, Model
from streamgenre.model.segmentation import BoundaryClassifier, BoundaryModel, SongBoundaryModel
from streamgenre.pipeline.boundaries import (
    MUSIC,
    NOISE,
    SILENCE,
    BoundaryDetector,
    KindChangeDetector,
    LearnedBoundaryDetector,
    NoveltyBoundaryDetector,
)
from streamgenre.pipeline.dead_air import DeadAirInterval, DeadAirTracker
from streamgenre.pipeline.debouncer import GenreDebouncer
from streamgenre.pipeline.options import Options
from streamgenre.pipeline.patches import PatchScheduler
from streamgenre.pipeline.review import BoundaryReviewer
from streamgenre.pipeline.segment_buffer import SecondFeatures, SegmentBuffer
from streamgenre.pipeline.song_boundaries import SongBoundaryDetector
from streamgenre.pipeline.titles import MAX_TITLE_OFFSET_S, MIN_TITLE_DURATION_S, TitleTracker

MIN_SEGMENT_S = 3
"""No boundary creates a shorter segment. A segment that began without a boundary is announced at this length."""
REVIEW_INTERVAL_S = 10
SETTLED_SEGMENT_S = 60
SETTLED_PREDICTION_INTERVAL_S = 24
"""After SETTLED_SEGMENT_S, one patch barely changes a segment's genres, so they are predicted only this often."""
TITLE_TIMEOUT_S = MAX_TITLE_OFFSET_S + MIN_SEGMENT_S
"""A title change of this age with no boundary near it becomes a boundary."""


def _create_boundary_detector(model: BoundaryModel) -> BoundaryDetector:
    if isinstance(model, SongBoundaryModel):
        return SongBoundaryDetector(model)
    return LearnedBoundaryDetector(model) if isinstance(model, BoundaryClassifier) else NoveltyBoundaryDetector(model)


class Segmenter:
    """Segments one continuous run of audio. Times are whole seconds from its start.

    The caller pushes each second to `dead_air` and `patches` before pushing it here.
    """

    def __init__(self, model: Model, options: Options, dead_air: DeadAirTracker, patches: PatchScheduler) -> None:
        self._model = model
        self._dead_air = dead_air
        self._patches = patches
        self._is_fixed_length = options.fixed_segment_s is not None
        self._max_segment_s = options.fixed_segment_s or options.max_segment_s
        self._kind_detector = KindChangeDetector()
        self._boundary_detector = _create_boundary_detector(model.segmentation.boundary_model)
        self._titles = TitleTracker()
        self._reviewer = BoundaryReviewer(self._boundary_detector, self._titles, self._predict_genre_set)
        self._open = SegmentBuffer(0, None, [])
        self._pending: list[SegmentBuffer] = []
        """The segments before the open one whose ends are pending boundaries, oldest first."""
        self._is_announced = False
        self._announced_start_s = 0
        self._last_boundary_s = 0
        self._last_update_s = 0
        self._dead_air_s = options.dead_air_s
        self._dead_air_interval: DeadAirInterval | None = None
        self._events: list[Change | Segment] = []
        self.debouncer = GenreDebouncer()
        self.closed_vectors: list[tuple[Segment, Floats]] = []
        """Each closed music segment with its feature vector. The caller clears the list."""

    def push(self, second: SecondFeatures, embedding: Floats) -> list[Change | Segment]:
        """Add one second and its boundary `embedding`. Return the new events."""
        self._close_if_full()
        self._titles.push(second.title)
        self._open.append(second)
        self._boundary_detector.push(second, embedding)
        if not self._is_announced and len(self._open) >= MIN_SEGMENT_S:
            if not self._is_fixed_length:
                self._open.kind = self._open.estimate_kind()
            self._announce_segment(self._open)
        if not self._is_fixed_length and self._open.kind is not None:
            self._detect_boundary(second)
            self._finalize_due_boundaries()
        if self._is_announced and self._run_tagger_if_due():
            self._update_genres()
        events, self._events = self._events, []
        return events

    def close(self) -> list[Change | Segment]:
        if len(self._open):
            if not self._is_fixed_length:
                self._split_at_title_change(range(MIN_TITLE_DURATION_S, TITLE_TIMEOUT_S))
            self._close_open_segment()
        return self._events

    def get_drafts(self) -> list[Segment]:
        """Return the pending segments and the open one. Their genres may be a few seconds out of date."""
        buffers = [buffer for buffer in (*self._pending, self._open) if buffer]
        return [self._build_segment(buffer, buffer.prediction or self._predict_genres(buffer)) for buffer in buffers]

    def _close_if_full(self) -> None:
        while self._pending and self._open.end - self._pending[0].start >= self._max_segment_s:
            self._finalize_oldest_boundary()
        if len(self._open) >= self._max_segment_s:
            self._close_open_segment()
            self._open = SegmentBuffer(self._open.end, self._open.kind, [])
            self._last_boundary_s = self._open.start
            self._is_announced = False

    def _detect_boundary(self, second: SecondFeatures) -> None:
        assert self._open.kind is not None
        previous = self._dead_air_interval
        current = self._dead_air_interval = self._dead_air.confirmed_interval
        min_silence_s = self._boundary_detector.get_min_silence_s() if self._open.kind == MUSIC else 0
        if current and not previous and not current.is_silent and self._open.kind != SILENCE:
            self._start_segment(NOISE, len(current))
        elif change := self._kind_detector.push(second.evidence, self._open.kind, min(min_silence_s, self._dead_air_s)):
            self._start_segment(*change)
        elif previous and not current and self._open.kind == NOISE and self._open.start < previous.end:
            self._start_segment(None, self._open.end - previous.end)
        elif self._open.kind == MUSIC:
            self._detect_track_boundary()
        self._split_at_title_change(range(TITLE_TIMEOUT_S, TITLE_TIMEOUT_S + 1))

    def _start_segment(self, kind: int | None, age_s: int) -> None:
        """Start a segment `age_s` seconds ago. If `kind` is None, it is estimated from those seconds."""
        self._kind_detector.reset()
        age_s = min(age_s, self._open.max_tail_s)
        if len(self._open) - age_s >= MIN_SEGMENT_S:
            self._insert_boundary(*self._open.split_tail(age_s, kind), is_track_boundary=False)
        elif kind is not None and kind != self._open.kind:
            self._open.kind = kind  # The last boundary stands, but the kind after it was wrong.
            self._finalize_due_boundaries()
            self._announce_segment(self._open)

    def _detect_track_boundary(self) -> None:
        if self._pending and len(self._open) % REVIEW_INTERVAL_S == 0:
            while count := self._reviewer.count_latest_merges([*self._pending, self._open]):
                self._merge_pending(len(self._pending) - count, count)
            self._announce_withdrawal(self._open)
        unmatched_changes_s = (
            change_s
            for change_s in self._titles.change_positions
            if not self._titles.matches_boundary(change_s, self._open.start)
        )
        candidate = self._boundary_detector.find_candidate(
            self._open.start if self._boundary_detector.reviews_sequences else self._last_boundary_s,
            self._reviewer.find_music_start([*self._pending, self._open]),
            max(unmatched_changes_s, default=None),
        )
        if candidate is None or self._kind_detector.is_uncertain:
            return
        head, tail = self._open.split_tail(self._open.end - candidate.position_s, MUSIC)
        if candidate.is_uncertain and self._predict_genre_set(head) & self._predict_genre_set(tail):
            return
        if candidate.replaces_pending:
            head.merge_previous(self._pending.pop())
            self._announce_segment(head)
        if candidate.has_title_change or self._reviewer.accepts_candidate(head, tail):
            self._insert_boundary(head, tail, is_track_boundary=True)

    def _split_at_title_change(self, ages_s: range) -> None:
        """Split the open music segment at a title change whose age is in `ages_s`, unless a boundary is near it."""
        now_s = self._open.end
        for change_s in self._titles.change_positions:
            is_due = now_s - change_s in ages_s and self._open.kind == MUSIC
            if is_due and not self._titles.matches_boundary(change_s, self._open.start):
                max_age_s = min(self._open.max_tail_s, len(self._open) - MIN_SEGMENT_S)
                positions_s = range(max(change_s - MAX_TITLE_OFFSET_S, now_s - max_age_s), now_s - MIN_SEGMENT_S + 1)
                position_s = self._boundary_detector.locate_title_change(change_s, positions_s)
                self._insert_boundary(*self._open.split_tail(now_s - position_s, MUSIC), is_track_boundary=True)

    def _insert_boundary(self, head: SegmentBuffer, tail: SegmentBuffer, is_track_boundary: bool) -> None:
        if not self._is_announced:
            self._announce_segment(head)
        tail.kind = tail.estimate_kind()
        self._pending.append(head)
        self._open = tail
        self._last_boundary_s = tail.start
        if not self._boundary_detector.reviews_sequences:
            while len(self._pending) > 1:
                self._finalize_oldest_boundary()
            if not is_track_boundary:
                self._emit_segment(self._pending.pop())
        self._finalize_due_boundaries()
        self._announce_segment(tail)

    def _finalize_due_boundaries(self) -> None:
        while self._pending and self._reviewer.is_oldest_due([*self._pending, self._open]):
            self._finalize_oldest_boundary()

    def _finalize_oldest_boundary(self, is_closing: bool = False) -> None:
        """Review the oldest pending boundary for the last time. Withdraw it, or emit the segment before it."""
        if count := self._reviewer.count_oldest_merges([*self._pending, self._open], is_closing):
            self._announce_withdrawal(self._merge_pending(0, count))
        else:
            self._emit_segment(self._pending.pop(0))

    def _merge_pending(self, index: int, count: int) -> SegmentBuffer:
        """Merge `count` pending segments from `index` into the segment after them, and return that."""
        successor = [*self._pending, self._open][index + count]
        for buffer in reversed(self._pending[index : index + count]):
            successor.merge_previous(buffer)
        successor.kind = MUSIC
        del self._pending[index : index + count]
        return successor

    def _announce_withdrawal(self, buffer: SegmentBuffer) -> None:
        """Replace the last change event if its boundary has been merged into `buffer`."""
        if buffer.start < self._announced_start_s < buffer.end:
            self._announce_segment(buffer)

    def _close_open_segment(self) -> None:
        if not self._is_announced:
            self._announce_segment(self._open)
        while self._pending:
            self._finalize_oldest_boundary(is_closing=True)
        self._emit_segment(self._open)

    def _run_tagger_if_due(self) -> bool:
        """Run the tagger on the last PATCH_S seconds if they are music and a patch is due. Return whether it ran."""
        buffer = self._open
        patch = self._patches.run_tagger_if_due(
            len(buffer), buffer.count_untagged_s(), lambda: buffer.latest.audible and buffer.estimate_kind() == MUSIC
        )
        if patch:
            buffer.latest.patch_weight_s, buffer.latest.tagger_residual = patch
        return patch is not None

    def _update_genres(self) -> None:
        if len(self._open) > SETTLED_SEGMENT_S and self._open.end - self._last_update_s < SETTLED_PREDICTION_INTERVAL_S:
            return
        self._last_update_s = self._open.end
        prediction = self._predict_genres(self._open)
        if self.debouncer.detect_genre_change(prediction, self._open.end):
            self._emit_change(self._open, prediction)

    def _compute_vector(self, buffer: SegmentBuffer) -> Floats | None:
        if buffer.estimate_kind() != MUSIC:
            return None
        moments, tagger_residual = buffer.compute_statistics()
        return self._model.features.compute_vectors(moments, tagger_residual) if moments.seconds[0] else None

    def _predict_genres(self, buffer: SegmentBuffer) -> GenrePrediction:
        buffer.prediction = self._classify_vector(self._compute_vector(buffer))
        return buffer.prediction

    def _predict_genre_set(self, buffer: SegmentBuffer) -> set[str]:
        return set(self._predict_genres(buffer).genres)

    def _classify_vector(self, vector: Floats | None) -> GenrePrediction:
        return self._model.make_empty_prediction() if vector is None else self._model.predict_genres(vector)[0]

    def _announce_segment(self, buffer: SegmentBuffer) -> None:
        """Emit a change event for `buffer`, with an up-to-date prediction."""
        if buffer is self._open:
            self._run_tagger_if_due()
        self._emit_change(buffer, self._predict_genres(buffer))

    def _emit_change(self, buffer: SegmentBuffer, prediction: GenrePrediction) -> None:
        kind = KINDS[buffer.estimate_kind()]
        genres, _, confidence = prediction
        self.debouncer.set_labels(kind, prediction)
        self._events.append(
            Change(start=buffer.start, at=self._open.end, kind=kind, genres=genres, confidence=confidence)
        )
        self._is_announced = True
        self._announced_start_s = buffer.start

    def _emit_segment(self, buffer: SegmentBuffer) -> None:
        vector = self._compute_vector(buffer)
        segment = self._build_segment(buffer, self._classify_vector(vector))
        self._events.append(segment)
        self._titles.finalize_segment(buffer.start, buffer.end, is_music=segment.kind == "music")
        if vector is not None:
            self.closed_vectors.append((segment, vector[0]))

    def _build_segment(self, buffer: SegmentBuffer, prediction: GenrePrediction) -> Segment:
        kind = buffer.estimate_kind()
        cause = self._dead_air.get_segment_cause(buffer.start, buffer.end, is_silent=kind == SILENCE)
        return Segment(
            start=buffer.start,
            end=buffer.end,
            kind=KINDS[kind],
            genres=prediction.genres,
            scores=prediction.scores,
            confidence=prediction.confidence,
            title=self._titles.select_title(buffer.start, buffer.end, is_music=kind == MUSIC),
            model=self._model.name,
            dead_air=cause is not None,
            detail=cause,
        )
