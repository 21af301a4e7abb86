"""Estimates the true share of a period's monitored time without an audit: from error rates and corrections."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from streamgenre.audit.clips import ClippedSpan
from streamgenre.audit.model_bounds import ShareCalibrator
from streamgenre.audit.tallies import (
    ShareEstimate,
    add_tallies,
    compute_bounds,
    compute_denominator,
    compute_share,
    create_tally,
    intersect_bounds,
    split_seconds,
)
from streamgenre.audit.targets import Outcome, QuotaTarget
from streamgenre.history.schema import REVIEWED_ORIGINS
from streamgenre.intervals import Interval
from streamgenre.kinds import NON_AIRTIME_KINDS, NON_MUSIC_CATEGORIES

EXCLUDED_TIME_WEIGHT = 0.01
"""In a share of music, this fraction of the other kinds' time is counted, since it may be music."""


class _Labels(NamedTuple):
    """The fields of a span that decide how it counts."""

    kind: str
    genres: str
    category: str | None
    model_kind: str | None
    model_genres: str | None
    error_rates_id: int | None
    label_origin: str | None


class _Treatment(NamedTuple):
    """How the time with some `_Labels` counts."""

    outcome: Outcome
    proven_outcome: Outcome
    """UNKNOWN, unless a review or a measurement settles it."""
    calibrator: ShareCalibrator | None = None
    """None if no error rates apply."""
    predicted_class: int = 0
    denominator_weight: float = 1.0


_get_labels = attrgetter(*_Labels._fields)


class UnauditedEstimator:
    """Estimates the share of `target`. `calibrators` is keyed by `Span.error_rates_id`."""

    def __init__(self, target: QuotaTarget, calibrators: Mapping[int | None, ShareCalibrator]) -> None:
        self.target = target
        self._calibrators = calibrators
        self._get_treatment = cache(self._choose_treatment)

    def _is_exact(self, labels: _Labels) -> bool:
        """Return whether `labels` are taken as true: no classifier chose them, so no error rate describes them."""
        has_no_airtime = labels.kind in NON_AIRTIME_KINDS or labels.model_kind in NON_AIRTIME_KINDS
        return has_no_airtime or labels.category in NON_MUSIC_CATEGORIES or "silence" in (labels.kind, self.target.kind)

    def _choose_treatment(self, *fields: str | int | None) -> _Treatment:
        labels = _Labels._make(fields)
        outcome = self.target.classify_labels(labels.kind, labels.genres, labels.category)
        if self._is_exact(labels):
            return _Treatment(outcome, outcome)
        proven_outcome = outcome if labels.label_origin in REVIEWED_ORIGINS else Outcome.UNKNOWN
        kind, genres_json = labels.model_kind or labels.kind, labels.model_genres or labels.genres
        predicted_outcome = self.target.classify_labels(kind, genres_json, None)
        calibrator = self._calibrators.get(labels.error_rates_id)
        if calibrator is None or predicted_outcome == Outcome.UNKNOWN or kind == "silence":
            return _Treatment(outcome, proven_outcome)
        weight = EXCLUDED_TIME_WEIGHT if predicted_outcome == Outcome.EXCLUDED else 1.0
        return _Treatment(outcome, proven_outcome, calibrator, calibrator.find_class(kind, genres_json), weight)

    def estimate_share(self, clips: Iterable[ClippedSpan]) -> ShareEstimate:
        """Return the interval that the model's original predictions imply, within the limits that reviews prove.

        Users choose what they correct, so corrected labels are not evidence about the other segments.
        """
        labelled_s, reviewed_s, bounded_s = create_tally(), create_tally(), create_tally()
        predictions: dict[ShareCalibrator, list[tuple[int, float, float]]] = defaultdict(list)
        for span, start, end in clips:
            outcome, proven_outcome, calibrator, predicted_class, weight = self._get_treatment(*_get_labels(span))
            seconds = end - start
            labelled_s[outcome] += seconds
            reviewed_s[proven_outcome] += seconds
            if calibrator:
                predictions[calibrator].append((predicted_class, seconds, weight))
            else:
                bounded_s[proven_outcome] += seconds
        unrated_s, rated_s = bounded_s[Outcome.UNKNOWN], 0.0
        for calibrator, segments in predictions.items():
            denominator_s, bounds = _bound_predictions(calibrator, segments)
            bounded_s = add_tallies(bounded_s, split_seconds(denominator_s, *bounds))
            rated_s += denominator_s
        lower_bound, upper_bound = compute_bounds(bounded_s)
        share = compute_share(labelled_s)
        if share is not None:  # Corrections that take the share beyond a bound have refuted it.
            lower_bound = lower_bound if share >= lower_bound - 1e-9 else 0.0
            upper_bound = upper_bound if share <= upper_bound + 1e-9 else 1.0
        bounds = intersect_bounds(compute_bounds(reviewed_s), (lower_bound, upper_bound))
        denominator_s = compute_denominator(labelled_s) or compute_denominator(bounded_s)
        return ShareEstimate(share, *bounds, denominator_s, labelled_s, reviewed_s, rated_s > unrated_s)


def _bound_predictions(
    calibrator: ShareCalibrator, segments: Iterable[tuple[int, float, float]]
) -> tuple[float, Interval]:
    """Return the denominator and the interval, from each segment's class, duration and weight in the denominator."""
    class_s = [0.0] * calibrator.class_count
    squares = denominator_s = 0.0
    for predicted_class, seconds, weight in segments:
        class_s[predicted_class] += seconds
        squares += seconds * seconds
        denominator_s += weight * seconds
    return denominator_s, calibrator.bound_share(class_s, segment_count=sum(class_s) ** 2 / squares)
