"""Bounds a true share from the model's predictions and its measured error rates.

Stations with known shares are simulated from the error rates. A period's interval holds the true shares of the
simulated stations whose predictions resemble its own. This is approximate Bayesian computation, with a regression as
the summary statistic (Fearnhead and Prangle, 2012).
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from streamgenre.arrays import Floats
from streamgenre.audit import confusion
from streamgenre.audit.targets import QuotaTarget
from streamgenre.genres import get_ancestors, get_primary_lineage, normalize_label
from streamgenre.history.schema import decode_genres
from streamgenre.intervals import Interval
from streamgenre.model.error_rates import RATED_KINDS, ErrorRates

TAIL_PROBABILITY = 0.035
"""More than 2.5%, since the simulated stations have far more of the easily confused genres than real ones do."""
UNSEEN_FALSE_POSITIVE_RATE = 0.015
"""A station may play a style that the collections lack, and that the model takes for the target."""
MIN_MARGIN = 0.02
"""Clips do not show the errors at the boundaries of segments, which affect about this share of airtime."""
MIN_GENRE_ERROR_RATE = 0.12
"""An interval always allows for this rate of false positives, or of misses, in case the regression extrapolates."""
BIN_COUNT = 40
ERROR_WEIGHT = 2.5
"""How far `_fit_bounds` moves a true share outward, in units of its regression error."""
MIN_CLIP_COUNT = 5
"""A genre with fewer clips has no measured error rates."""
SEGMENT_COUNTS = (1, 3, 6, 12, 25, 50)
"""Stations repeat their tracks, and the errors with them, so further segments do not narrow an interval."""
_MUSIC = RATED_KINDS.index("music")
"""Also the first class of music. For a genre quota it holds the target, and other top-level genres follow it."""
_NON_MUSIC_WEIGHTS = np.array([0.85, 0.15, 0.0])


class _Bound(NamedTuple):
    """One end of the interval: a regression on the predicted shares, and the bound in each bin of its output."""

    coefficients: Floats
    bin_edges: list[float]
    values: list[float]

    def look_up(self, features: Floats) -> float:
        return self.values[bisect_right(self.bin_edges, float(features @ self.coefficients))]


def _compute_features(predicted: Floats, target_shares: Floats | float) -> Floats:
    """Return the regressors, along the last axis. `target_shares` must broadcast against `predicted`."""
    roots = np.sqrt(predicted)
    return np.concatenate([predicted, roots, target_shares * predicted, target_shares**0.5 * roots], axis=-1)


def _fit_bounds(features: Floats, true_shares: Floats) -> list[_Bound]:
    """Return the lower and the upper bound.

    Each regresses the true share, moved outward by the errors on its side, so that stations are binned by their
    uncertainty as well as by their estimate.
    """
    gram = features.T @ features + np.eye(features.shape[1])
    residuals = true_shares - features @ np.linalg.solve(gram, features.T @ true_shares)
    bounds = []
    for quantile, errors in ((TAIL_PROBABILITY, residuals.clip(max=0)), (1 - TAIL_PROBABILITY, residuals.clip(min=0))):
        coefficients = np.linalg.solve(gram, features.T @ (true_shares + ERROR_WEIGHT * errors))
        summaries = features @ coefficients
        edges = np.unique(np.quantile(summaries, np.linspace(0, 1, BIN_COUNT + 1)[1:-1])).tolist()
        values = [
            round(float(np.quantile(true_shares[(summaries >= start) & (summaries <= end)], quantile)), 3)
            for start, end in pairwise([-np.inf, *edges, np.inf])
        ]
        bounds.append(_Bound(coefficients, edges, values))
    return bounds


class ShareCalibrator:
    """Converts one model's predicted shares to an interval for one target's true share."""

    def __init__(self, rates: ErrorRates, target: QuotaTarget) -> None:
        self._rates = rates
        self._target = target
        self._target_class = RATED_KINDS.index(target.kind) if target.kind else _MUSIC
        self._first_counted_class = _MUSIC if target.is_share_of_music else 0
        labels = {label for matrix in rates.genres.values() for true, row in matrix.items() for label in (true, *row)}
        other_roots = sorted({self._get_root(label) for label in labels if not target.includes_genre(label)})
        self._genre_classes = {root: index for index, root in enumerate(other_roots, _MUSIC + 1)}
        self.class_count = len(RATED_KINDS) + (len(other_roots) if target.genres else 0)
        self._get_calibration = cache(self._fit_calibration)

    def _get_root(self, genre: str) -> str:
        return normalize_label([*get_ancestors(genre, self._target.parents), genre][0])

    def _get_genre_class(self, genre: str) -> int:
        if self._target.includes_genre(genre):
            return _MUSIC
        return self._genre_classes.get(self._get_root(genre), self.class_count - 1)

    def find_class(self, kind: str, genres_json: str) -> int:
        if kind == "music" and self._target.genres:
            return self._get_genre_class(get_primary_lineage(decode_genres(genres_json), self._target.parents)[-1])
        return RATED_KINDS.index(kind)

    def _draw_genre_mix(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return the true and the predicted shares of each station's music, as (stations, classes)."""
        genre_count = self.class_count - _MUSIC
        if not self._target.genres:
            return np.ones((confusion.STATION_COUNT, 1)), np.ones((confusion.STATION_COUNT, 1))
        rows = confusion.collect_rows(
            self._rates.genres, lambda name: self._get_genre_class(name) - _MUSIC, genre_count
        )
        for class_rows in rows.values():
            class_rows[:, 0] += UNSEEN_FALSE_POSITIVE_RATE * class_rows.sum(axis=1)
        target_shares = confusion.draw_shares(0.4, 0.05, rng)
        shares = (1 - target_shares) * confusion.draw_formats(confusion.weigh_neighbours(rows, genre_count), rng)
        shares[:, :1] = target_shares
        return shares, confusion.draw_predictions(shares, rows, len(self._rates.genres), rng)

    def _simulate_stations(self) -> tuple[Floats, Floats]:
        """Return the true and the predicted shares of each station's airtime, as (stations, classes)."""
        rng = np.random.default_rng(0)
        music_shares = confusion.draw_shares(0.05, 0.25, rng)
        kind_shares = (1 - music_shares) * confusion.draw_formats(_NON_MUSIC_WEIGHTS, rng)
        kind_shares[:, _MUSIC:] = music_shares
        rows = confusion.collect_rows(self._rates.kinds, RATED_KINDS.index, len(RATED_KINDS))
        predicted_kinds = confusion.draw_predictions(kind_shares, rows, len(self._rates.kinds), rng)
        shares, predicted = (
            np.hstack([kinds[:, :_MUSIC], kinds[:, _MUSIC:] * genres])
            for kinds, genres in zip((kind_shares, predicted_kinds), self._draw_genre_mix(rng), strict=True)
        )
        return shares, predicted

    def _compute_target_shares(self, shares: Floats) -> Floats:
        return np.asarray(shares[:, self._target_class] / (shares[:, self._first_counted_class :].sum(axis=1) + 1e-12))

    def _fit_calibration(self, segment_count: int) -> list[_Bound]:
        shares, predicted = self._simulate_stations()
        counts = np.random.default_rng(0).multinomial(segment_count, predicted / predicted.sum(axis=1, keepdims=True))
        observed = counts / segment_count
        features = _compute_features(observed, self._compute_target_shares(observed)[:, None])
        return _fit_bounds(features, self._compute_target_shares(shares))

    def bound_share(self, class_s: list[float], segment_count: float) -> Interval:
        """Return the interval for the true share, given each predicted class's seconds in `segment_count` segments."""
        lower, upper = self._get_calibration(SEGMENT_COUNTS[bisect_right(SEGMENT_COUNTS, segment_count + 0.5) - 1])
        predicted_share = class_s[self._target_class] / (sum(class_s[self._first_counted_class :]) or 1)
        features = _compute_features(np.array(class_s) / sum(class_s), predicted_share)
        error_rate = MIN_GENRE_ERROR_RATE if self._target.genres else 0.0
        lower_bound = min(
            lower.look_up(features), predicted_share - max(MIN_MARGIN, error_rate * (1 - predicted_share))
        )
        upper_bound = max(upper.look_up(features), predicted_share + max(MIN_MARGIN, error_rate * predicted_share))
        return max(0.0, lower_bound), min(1.0, upper_bound)


def covers_target(rates: ErrorRates, target: QuotaTarget) -> bool:
    """Return whether `rates` has clips of every kind, of each genre of `target`, and of some other genre."""
    if (
        target.category
        or target.kind == "silence"
        or {kind for matrix in rates.kinds.values() for kind in matrix} != set(RATED_KINDS)
    ):
        return False
    clip_counts = [(label, sum(row.values())) for matrix in rates.genres.values() for label, row in matrix.items()]
    totals = [sum(n for label, n in clip_counts if target.is_within(label, genre)) for genre in target.genres]
    other_total = sum(n for label, n in clip_counts if not target.includes_genre(label))
    return not totals or min(*totals, other_total) >= MIN_CLIP_COUNT


@lru_cache(256)
def _create_calibrator(rates_json: str, target: QuotaTarget) -> ShareCalibrator | None:
    rates = msgspec.json.decode(rates_json, type=ErrorRates)
    return ShareCalibrator(rates, target) if covers_target(rates, target) else None


def select_calibrators(database: sqlite3.Connection, target: QuotaTarget) -> Mapping[int | None, ShareCalibrator]:
    """Return a calibrator by `Span.error_rates_id`, for each of the history's models that covers `target`."""
    rows = database.execute("SELECT id, rates FROM error_rates WHERE rates IS NOT NULL")
    return {rates_id: calibrator for rates_id, rates in rows if (calibrator := _create_calibrator(rates, target))}
