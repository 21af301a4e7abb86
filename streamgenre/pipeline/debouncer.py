"""Debounces the genres of the open segment."""

from typing import NamedTuple

from streamgenre.events import Kind
from streamgenre.model.model import GenrePrediction

MIN_CLEAR_LEAD_RATIO = 1.25
"""A genre with this multiple of the announced genre's score replaces it after SHORT_DEBOUNCE_S, not LONG_DEBOUNCE_S."""
SHORT_DEBOUNCE_S = 3
LONG_DEBOUNCE_S = 24


class CurrentLabels(NamedTuple):
    """The debounced labels of the open segment."""

    kind: Kind
    genres: list[str]
    confidence: float | None


class GenreDebouncer:
    """Tracks the open segment's genres, and changes the top-1 genre only after another has led for long enough."""

    def __init__(self) -> None:
        self.current_labels: CurrentLabels | None = None
        self._candidate: tuple[list[str], int] | None = None
        """A different top-1 genre, as a list of at most one, and the position at which it took the lead."""

    def set_labels(self, kind: Kind, prediction: GenrePrediction) -> None:
        self.current_labels = CurrentLabels(kind, prediction.genres, prediction.confidence)
        self._candidate = None

    def detect_genre_change(self, prediction: GenrePrediction, position_s: int) -> bool:
        """Update with the open segment's latest `prediction`. Return whether a change event is due."""
        assert self.current_labels
        top1, announced_top1 = prediction.genres[:1], self.current_labels.genres[:1]
        if top1 == announced_top1:
            self.set_labels(self.current_labels.kind, prediction)
            return False
        if self._candidate is None or self._candidate[0] != top1:
            self._candidate = top1, position_s
        if not announced_top1:
            return True
        scores = prediction.scores
        has_clear_lead = bool(top1) and scores[top1[0]] >= MIN_CLEAR_LEAD_RATIO * scores[announced_top1[0]]
        return position_s - self._candidate[1] >= (SHORT_DEBOUNCE_S if has_clear_lead else LONG_DEBOUNCE_S)
