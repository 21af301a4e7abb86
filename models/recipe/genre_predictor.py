"""Builds the genre predictor from the heads: each genre's weight, and the rule that selects the genre set."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq

from recipe.corpus import CorpusClip
from recipe.genres import LABELS, TAXONOMY
from streamgenre.arrays import Floats
from streamgenre.model.meta_predictors import NO_PARENT, EnsemblePredictor, LabelSelector, ScoreNormalizer
from streamgenre.model.predictors import BinaryRelevancePredictor
from streamgenre.model.scorers import LinearScorer, sigmoid

GENRE_SCALES = {"reggae": 1.5, "latin": 0.8, "world": 0.4}
"""Factors for the weights of genres whose probabilities are fitted to the corpus's labels."""
ASSUMED_SHARES = {
    "alternative": 0.04,
    "disco": 0.01,
    "hard rock": 0.012,
    "house": 0.004,
    "opera": 0.006,
    "techno": 0.008,
}
"""The fraction of music for which to predict each subgenre that has no tag or always scores far below its parent."""
BALANCE_EXPONENT = 0.6
"""How far each genre's weight moves toward the one at which it would get its true share of the corpus."""
MIN_SCORE_RATIO = 0.65
MIN_SUBGENRE_SHARE = 0.6
MIN_SCORE = 0.05
MAX_GENRE_COUNT = 3
PARENTS = np.array([LABELS.index(TAXONOMY[label]) if label in TAXONOMY else NO_PARENT for label in LABELS])
IS_TOP_LEVEL = PARENTS == NO_PARENT


def _build_label_selector(heads: Floats, weights: Floats, residual_score: float) -> LabelSelector:
    """Build the genre predictor from `heads`, which is (MEMBER_COUNT, LABELS, features + 1)."""
    members = tuple(
        BinaryRelevancePredictor(LinearScorer(member_heads[:, :-1].T.copy(), member_heads[:, -1].copy()))
        for member_heads in heads
    )
    normalizer = ScoreNormalizer(EnsemblePredictor(members, "max", k=1, n=1), PARENTS, weights, residual_score)
    thresholds = np.full(len(LABELS), MIN_SCORE)
    return LabelSelector(normalizer, PARENTS, thresholds, MIN_SCORE_RATIO, MIN_SUBGENRE_SHARE, MAX_GENRE_COUNT)


def _inherit_parent_weights(weights: Floats) -> Floats:
    return np.where(IS_TOP_LEVEL, weights, weights[PARENTS])


def compute_clip_weights(clips: Sequence[CorpusClip]) -> Floats:
    """Weight the single-genre clips so that each genre totals 1. Other clips get 0."""
    genres = np.array([clip.single_genre or "" for clip in clips])
    return np.array([1 / (genres == genre).sum() if genre else 0 for genre in genres])


def _balance_weights(probabilities: Floats, weights: Floats, clips: Sequence[CorpusClip]) -> Floats:
    """Move `weights` toward those at which equal amounts of each genre would be reported as equal."""
    clip_weights, scores = compute_clip_weights(clips), probabilities * weights
    factors = np.ones(len(LABELS))
    for _ in range(200):
        sharpened = (scores * factors * IS_TOP_LEVEL) ** 4  # A smooth approximation of the top-1 genre.
        reported = clip_weights @ (sharpened / sharpened.sum(axis=1, keepdims=True))
        factors[IS_TOP_LEVEL] *= (reported[IS_TOP_LEVEL].mean() / reported[IS_TOP_LEVEL]) ** 0.1
    factors[LABELS.index("world")] = 1  # Too heterogeneous to detect: a higher weight only adds false positives.
    return _inherit_parent_weights(weights * factors**BALANCE_EXPONENT)


def build_genre_predictor(heads: Floats, clips: Sequence[CorpusClip], vectors: Floats) -> LabelSelector:
    """Weight the genres of `heads` on the labelled `clips`, which have a row each in `vectors`."""
    heads = heads.copy()
    probabilities = sigmoid(heads @ np.c_[vectors, np.ones(len(vectors))].T).max(axis=0).T
    np.maximum.at(probabilities.T, PARENTS[~IS_TOP_LEVEL], probabilities.T[~IS_TOP_LEVEL])
    scales = np.array([GENRE_SCALES.get(label, 1) for label in LABELS])
    initial_weights = _inherit_parent_weights(scales / np.sqrt(probabilities.mean(axis=0) + 1e-9))
    weights = _balance_weights(probabilities, initial_weights, clips)
    residual_score = float(np.median((probabilities * weights) @ IS_TOP_LEVEL)) / 4

    def compute_share_error(bias_shift: float, column: int) -> float:
        shifted_heads = heads.copy()
        shifted_heads[:, column, -1] += bias_shift
        predicted = _build_label_selector(shifted_heads, weights, residual_score)(vectors).predicted
        return float(predicted[:, column].mean() - ASSUMED_SHARES[LABELS[column]])

    for column in map(LABELS.index, ASSUMED_SHARES):
        heads[:, column, -1] += brentq(compute_share_error, -10, 40, (column,), xtol=0.01)
    return _build_label_selector(heads, weights, residual_score)
