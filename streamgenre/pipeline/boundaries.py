"""Detects segment boundaries: changes of kind, and track boundaries within music."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Bools, Floats
from streamgenre.events import KINDS
from streamgenre.model.scorers import LinearScorer
from streamgenre.model.segmentation import BoundaryClassifier, NoveltyModel
from streamgenre.pipeline.segment_buffer import SecondFeatures

MUSIC, SPEECH, NOISE, SILENCE = range(len(KINDS))
MAX_BACKDATE_S = 30
"""A change of kind is backdated by at most this much."""

MAX_EVIDENCE = 3.0
"""The limit for one second's negative log-odds of a kind."""
CUSUM_DRIFT = 0.5
"""Subtracted from each second's evidence for a change, so that ambiguous seconds never accumulate to one."""
KIND_CHANGE_THRESHOLDS = (
    (0.0, 7.0, 15.0, 7.0),
    (6.0, 0.0, 10.0, 7.0),
    (5.0, 4.0, 0.0, 12.0),
    (4.0, 4.0, 5.0, 0.0),
)
"""The CUSUM threshold from the row's kind to the column's. Music has pauses and effects, so it is hard to leave."""
CERTAIN_NOISE_EVIDENCE = [0.0 if kind == NOISE else -MAX_EVIDENCE for kind in range(len(KINDS))]

MIN_BEFORE_S = 6
MIN_AFTER_S = 3
"""The audio required after a track boundary before it is accepted."""
MAX_BEFORE_S = 30
MAX_AFTER_S = 12
TITLE_TOLERANCE_S = 6
"""Within this distance of a title change, the threshold for a track boundary is far lower."""

RESIDUAL_VARIANCE = 0.5
"""The fraction of a second's variance that averaging does not remove, because the sections of a track differ."""
TITLE_THRESHOLD_RATIO = 0.35
"""Scales the novelty threshold near a title change."""

STEP_S = 3
"""The length of the windows whose mean embeddings are compared."""
EVALUATION_AGES_S = (3, 4, 7, 12, 22)
"""The ages at which a candidate is scored."""
MAX_REVIEW_S = 60
"""A boundary is pending for this long, and its reviews use at most this much audio after it."""
MAX_PENDING_S = 120
"""A boundary at a title that may be a slogan is pending for this long."""
MAX_CODA_S = 8
"""Music that ends within this time of a boundary belongs to the earlier track."""
MIN_UNCERTAIN_LOG_ODDS = -2.0
"""The threshold for a candidate of at least MAX_AFTER_S, which is then accepted only if its genres are new."""
TITLE_BONUS_LOG_ODDS = 3.0
_STEP_WEIGHTS = np.repeat([-1 / STEP_S, 1 / STEP_S], STEP_S).astype(np.float32)
_NEXT_STEP_WEIGHTS = np.repeat([0, -1 / STEP_S, 1 / (STEP_S - 1)], [1, STEP_S, STEP_S - 1]).astype(np.float32)
"""The weights for the step one second later, truncated to the available seconds."""


def compute_kind_evidence(scores: Floats, audible: Bools) -> Floats:
    """Convert (seconds, 3) scores to (seconds, 4) log-odds relative to the best kind, with silence last."""
    evidence = np.full((len(scores), len(KINDS)), -MAX_EVIDENCE)
    log_odds = np.log((scores + 1e-9) / (scores.max(axis=1, keepdims=True) + 1e-9))
    evidence[:, :SILENCE] = np.where(audible[:, None], np.maximum(log_odds, -MAX_EVIDENCE), -MAX_EVIDENCE)
    evidence[:, SILENCE] = np.where(audible, -MAX_EVIDENCE, 0)
    return evidence


class KindChangeDetector:
    """Page's cumulative-sum (CUSUM) test of each other kind against the current one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sums = [0.0] * len(KINDS)
        self._run_s = [0] * len(KINDS)

    @property
    def is_uncertain(self) -> bool:
        """Whether the last second or two indicate another kind."""
        return max(self._sums) > MAX_EVIDENCE - 2 * CUSUM_DRIFT

    def push(self, evidence: Sequence[float], current_kind: int, min_silence_s: int = 0) -> tuple[int, int] | None:
        """Return the new kind and its age in seconds once its threshold is exceeded, and otherwise None.

        A change to silence also requires an age of `min_silence_s`, and a silent last second.
        """
        for kind, value in enumerate(evidence):
            total = self._sums[kind] = max(0.0, self._sums[kind] + value - evidence[current_kind] - CUSUM_DRIFT)
            self._run_s[kind] = self._run_s[kind] + 1 if total else 0
        if min_silence_s and (self._run_s[SILENCE] < min_silence_s or evidence[SILENCE] < 0):
            self._sums[SILENCE] = min(self._sums[SILENCE], KIND_CHANGE_THRESHOLDS[current_kind][SILENCE])
        detected_kinds = [
            kind for kind, total in enumerate(self._sums) if total > KIND_CHANGE_THRESHOLDS[current_kind][kind]
        ]
        if not detected_kinds:
            return None
        kind = max(detected_kinds, key=self._sums.__getitem__)
        change = kind, min(self._run_s[kind], MAX_BACKDATE_S)
        self.reset()
        return change


class BoundaryCandidate(NamedTuple):
    """A position at which a new track appears to start."""

    position_s: int
    has_title_change: bool
    """Whether the stream title changed within TITLE_TOLERANCE_S."""
    is_uncertain: bool = False
    """If true, it is a boundary only if its two sides have no genre in common."""
    replaces_pending: bool = False
    """If true, the last pending boundary is moved here."""


class BoundaryContext(NamedTuple):
    """The intervals on both sides of a boundary. There is an interlude between them if the head ends earlier."""

    head_start_s: int
    head_end_s: int
    tail_start_s: int
    tail_end_s: int
    is_tail_closed: bool = False
    """Whether the tail has ended."""


class EmbeddingBuffer:
    """The embeddings of the last `capacity_s` seconds, indexed by stream position."""

    def __init__(self, dimension_count: int, capacity_s: int) -> None:
        self._rows = np.zeros((capacity_s + capacity_s // 4, dimension_count), np.float32)
        self._capacity_s = capacity_s
        self._first_s = -capacity_s
        self.end = 0

    def push(self, embedding: Floats | Sequence[float] | None) -> None:
        """Append one second. None, for a silent second, repeats the previous embedding."""
        if self.end - self._first_s == len(self._rows):
            self._rows[: self._capacity_s] = self._rows[-self._capacity_s :]
            self._first_s = self.end - self._capacity_s
        row = self.end - self._first_s
        self._rows[row] = self._rows[row - 1] if embedding is None else embedding
        self.end += 1

    def get_range(self, start: int, end: int) -> Floats:
        return self._rows[start - self._first_s : end - self._first_s]


class BoundaryDetector(ABC):
    """Proposes track boundaries in one stream, and reviews them."""

    reviews_sequences = False
    """Whether several boundaries can be pending at once, including changes of kind."""

    def __init__(self, embeddings: EmbeddingBuffer) -> None:
        self.embeddings = embeddings

    def push(self, second: SecondFeatures, embedding: Floats) -> None:
        self.embeddings.push(embedding if second.audible else None)

    def get_min_silence_s(self) -> int:
        """Return the duration from which the current silence ends a track, or 0 for the usual threshold."""
        return 0

    def is_possible_passage(self, start_s: int, end_s: int) -> bool:
        """Return whether the speech from `start_s` to `end_s`, which follows music, may be a passage of that track."""
        return False

    def is_possible_fade(self, noise_s: range, music_s: range) -> bool:
        """Return whether the noise during `noise_s` may be the start or the end of the adjacent music."""
        return False

    def locate_title_change(self, position_s: int, positions_s: range) -> int:
        """Return the most probable boundary in `positions_s` for a title change at `position_s`."""
        return position_s

    @abstractmethod
    def find_candidate(
        self, track_start_s: int, confirmed_start_s: int, title_change_s: int | None
    ) -> BoundaryCandidate | None:
        """Search for a boundary in the music since `track_start_s`, given the position of the last title change.

        `confirmed_start_s` is the same start, or the previous one while the boundary at `track_start_s` is pending.
        """

    @abstractmethod
    def is_same_track(self, context: BoundaryContext, is_final: bool) -> bool | None:
        """Return whether both sides of a boundary are the same track, or None if their genres should decide.

        `is_final` is true for the boundary's last review.
        """


def is_near_title_change(position_s: int, title_change_s: int | None) -> bool:
    return title_change_s is not None and abs(position_s - title_change_s) <= TITLE_TOLERANCE_S


@cache
def _build_novelty_weights(length_s: int) -> Floats:
    """Return weights whose row i is the mean of the last i + 1 seconds minus that of the rest, over its deviation."""
    weights = np.zeros((min(MAX_AFTER_S, length_s - MIN_BEFORE_S), length_s))
    for after_s, row in enumerate(weights, 1):
        before_s = length_s - after_s
        row[:before_s] = -1 / before_s
        row[before_s:] = 1 / after_s
        row /= np.sqrt(RESIDUAL_VARIANCE + 1 / before_s + 1 / after_s)
    return weights


def compute_novelty(embeddings: Floats) -> Floats:
    """Return the novelty of a boundary 1, 2, ... seconds before the end of `embeddings`."""
    embeddings = embeddings[-MAX_BEFORE_S:]
    if len(embeddings) <= MIN_BEFORE_S:
        return np.zeros(0)
    differences = _build_novelty_weights(len(embeddings)) @ embeddings
    return np.asarray(np.vecdot(differences, differences))


class NoveltyBoundaryDetector(BoundaryDetector):
    """Proposes a boundary where the last few embeddings are far from the preceding ones."""

    def __init__(self, model: NoveltyModel) -> None:
        super().__init__(EmbeddingBuffer(model.contrast.shape[1], MAX_BEFORE_S))
        self._threshold = model.threshold

    def find_candidate(
        self, track_start_s: int, confirmed_start_s: int, title_change_s: int | None
    ) -> BoundaryCandidate | None:
        now_s = self.embeddings.end
        novelties = compute_novelty(self.embeddings.get_range(max(track_start_s, now_s - MAX_BEFORE_S), now_s))
        if not len(novelties):
            return None
        age_s = int(novelties.argmax()) + 1
        has_title_change = is_near_title_change(now_s - age_s, title_change_s)
        threshold = self._threshold * (TITLE_THRESHOLD_RATIO if has_title_change else 1)
        if age_s >= MIN_AFTER_S and novelties.max() >= threshold:
            return BoundaryCandidate(now_s - age_s, has_title_change)
        return None

    def is_same_track(self, context: BoundaryContext, is_final: bool) -> None:
        return None


def compute_step_distance(embeddings: Floats, weights: Floats = _STEP_WEIGHTS) -> float:
    """Return the squared distance between the means of the two halves of 2 * STEP_S embeddings."""
    step = weights @ embeddings
    return float(step @ step)


def compute_boundary_features(before: Floats, after: Floats) -> Floats:
    """Return the classifier's features for the embeddings `before` and `after` a candidate.

    A new verse resembles some earlier window of the same track, whereas a new track resembles none.
    """
    embeddings = np.concatenate([before, after])
    embeddings -= before.sum(axis=0) / len(before)
    windows = (embeddings[2:] + embeddings[1:-1] + embeddings[:-2]) / STEP_S
    old_windows, new_windows = windows[: len(before) - 2], windows[len(before) :]
    old_norms, new_norms = np.vecdot(old_windows, old_windows), np.vecdot(new_windows, new_windows)
    distances = old_norms[:, None] + new_norms - 2 * old_windows @ new_windows.T
    nearest_distances = distances.min(axis=0)
    mean_shift = new_windows.sum(axis=0) / len(new_windows)
    steps = embeddings[1:] - embeddings[:-1]
    step_norms = np.vecdot(steps, steps)
    features = [
        mean_shift @ mean_shift,
        nearest_distances.min(),
        nearest_distances.sum() / len(new_windows),
        distances[-1, 0],
        distances[-1].min(),
        old_norms.sum() / len(old_windows),
        old_norms[-1],
        step_norms[: len(before) - 1].sum() / (len(before) - 1),
        step_norms[len(before) - 1],
        step_norms[len(before) :].sum() / (len(after) - 1),
        len(before),
        len(after),
    ]
    return np.log(np.maximum(features, 1e-3))


class StepPeakFinder:
    """Makes each peak of the step distance above `min_distance` a candidate, which is due at each of `ages_s`."""

    def __init__(self, embeddings: EmbeddingBuffer, min_distance: float, ages_s: tuple[int, ...]) -> None:
        self._embeddings = embeddings
        self._min_distance = min_distance
        self._ages_s = ages_s
        self._candidates: list[int] = []
        self._last_distance = 0.0

    def update(self, min_position_s: int) -> list[int]:
        """Add any new candidate and drop the expired ones. Return the positions that are due for scoring."""
        now_s = self._embeddings.end
        newest_s = now_s - STEP_S
        latest_embeddings = self._embeddings.get_range(newest_s - STEP_S, now_s)
        distance = compute_step_distance(latest_embeddings)
        if distance > max(self._last_distance, self._min_distance):
            self._candidates = [position_s for position_s in self._candidates if position_s != newest_s - 1]
            self._candidates.append(newest_s)
        self._last_distance = distance
        earliest_s = max(min_position_s, now_s - self._ages_s[-1])
        self._candidates = [position_s for position_s in self._candidates if position_s >= earliest_s]
        due_positions = [position_s for position_s in self._candidates if now_s - position_s in self._ages_s]
        if newest_s in due_positions and compute_step_distance(latest_embeddings, _NEXT_STEP_WEIGHTS) > distance:
            due_positions.remove(newest_s)  # The distance is still rising, so the peak is probably later.
        return due_positions


class LearnedBoundaryDetector(BoundaryDetector):
    """Makes each peak of the step distance a candidate, and scores it with the classifier at EVALUATION_AGES_S."""

    def __init__(self, classifier: BoundaryClassifier) -> None:
        super().__init__(EmbeddingBuffer(classifier.contrast.shape[1], MAX_REVIEW_S + MAX_PENDING_S))
        self._classifier = classifier
        self._peak_finder = StepPeakFinder(self.embeddings, classifier.min_step_distance, EVALUATION_AGES_S)

    def _compute_log_odds(
        self, scorer: LinearScorer, start_s: int, boundary_s: int, end_s: int, max_side_s: int
    ) -> float:
        before = self.embeddings.get_range(max(start_s, boundary_s - max_side_s), boundary_s)
        after = self.embeddings.get_range(boundary_s, min(end_s, boundary_s + max_side_s))
        return float(scorer.compute_margins(compute_boundary_features(before, after))[0])

    def find_candidate(
        self, track_start_s: int, confirmed_start_s: int, title_change_s: int | None
    ) -> BoundaryCandidate | None:
        best_candidate, best_log_odds = None, -np.inf
        for position_s in self._peak_finder.update(track_start_s + MIN_BEFORE_S):
            has_title_change = is_near_title_change(position_s, title_change_s)
            log_odds = self._compute_log_odds(
                self._classifier.early_scorer, confirmed_start_s, position_s, self.embeddings.end, MAX_BEFORE_S
            )
            log_odds += TITLE_BONUS_LOG_ODDS if has_title_change else 0
            threshold = MIN_UNCERTAIN_LOG_ODDS if self.embeddings.end - position_s >= MAX_AFTER_S else 0
            if log_odds > max(best_log_odds, threshold):
                best_candidate = BoundaryCandidate(position_s, has_title_change, is_uncertain=log_odds <= 0)
                best_log_odds = log_odds
        return best_candidate

    def is_same_track(self, context: BoundaryContext, is_final: bool) -> bool:
        start_s, _, boundary_s, end_s, _ = context
        if end_s - boundary_s <= MAX_AFTER_S:
            has_ended = end_s < self.embeddings.end
            return has_ended and end_s - boundary_s <= MAX_CODA_S
        return self._compute_log_odds(self._classifier.late_scorer, start_s, boundary_s, end_s, MAX_REVIEW_S) < 0
