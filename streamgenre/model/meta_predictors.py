"""Predictors that wrap other predictors: ensembles, calibration, label selection and fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.genres import trace_lineage
from streamgenre.model.predictors import HierarchyPredictor, Prediction, Predictor
from streamgenre.model.scorers import LinearScorer, logit, sigmoid

SET_RULES = ("intersection", "union", "majority")
SCORE_RULES = ("min", "max", "mean", "topk")
ENSEMBLE_RULES = (*SET_RULES, *SCORE_RULES, "select")
NO_PARENT = -1
"""The parent column of a top-level genre."""
MIN_SCORE = 2e-4
"""Scores are clipped to this before their logarithm is taken, so that fine-tuning can raise any of them."""


def mask_top_k(scores: Floats, count: int) -> Bools:
    """Return a mask of the `count` highest scores along the last axis."""
    return np.asarray(np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1) < count)


def combine_predictions(members: Sequence[Prediction], rule: str, k: int, n: int) -> Prediction:
    """Combine `members` by one of ENSEMBLE_RULES. SET_RULES and "select" report the members' mean score.

    "topk" averages each label's `k` highest scores. "select" keeps `k` labels, by votes for each member's top `n`.
    """
    scores = np.stack([member.scores for member in members])
    vote_counts = np.sum([member.predicted for member in members], axis=0)
    if rule in SCORE_RULES:
        sorted_scores = np.sort(scores, axis=0)
        selection = {"min": slice(1), "max": slice(-1, None), "mean": slice(None), "topk": slice(-k, None)}[rule]
        combined_scores = sorted_scores[selection].mean(axis=0)
        return Prediction(combined_scores, combined_scores >= 0.5)
    mean_scores = scores.mean(axis=0)
    if rule == "select":
        return Prediction(mean_scores, mask_top_k(mask_top_k(scores, n).sum(axis=0) + mean_scores / 2, k))
    min_vote_count = {"intersection": len(members), "union": 1, "majority": len(members) / 2}[rule]
    return Prediction(mean_scores, vote_counts >= min_vote_count)


@dataclass(frozen=True, eq=False)
class EnsemblePredictor(Predictor):
    """Combines its members' predictions by one of the thesis's rules; see `combine_predictions`."""

    members: tuple[Predictor, ...]
    rule: str
    k: int
    n: int

    def __call__(self, features: Floats) -> Prediction:
        return combine_predictions([member(features) for member in self.members], self.rule, self.k, self.n)


@dataclass(frozen=True, eq=False)
class CalibratedPredictor(Predictor):
    """Converts each label's score to a probability by Platt scaling. The predicted labels do not change."""

    inner: Predictor
    slope: Floats
    offset: Floats

    def calibrate_scores(self, scores: Floats) -> Floats:
        return sigmoid(self.slope * logit(scores) + self.offset)

    def __call__(self, features: Floats) -> Prediction:
        scores, predicted = self.inner(features)
        return Prediction(self.calibrate_scores(scores), predicted)


@dataclass(frozen=True, eq=False)
class ThresholdPredictor(Predictor):
    """Predicts the labels that reach their thresholds, limited to the `max_label_count` highest scores."""

    inner: Predictor
    thresholds: Floats
    max_label_count: int

    def __call__(self, features: Floats) -> Prediction:
        scores = self.inner(features).scores
        is_eligible = scores >= self.thresholds
        return Prediction(scores, is_eligible & mask_top_k(np.where(is_eligible, scores, 0), self.max_label_count))


def substitute_labels(prediction: Prediction, ancestor_columns: Ints) -> Prediction:
    """Move each label's prediction to `ancestor_columns[label]`, which gets the highest of the scores moved to it."""
    scores, predicted = np.zeros_like(prediction.scores), np.zeros_like(prediction.predicted)
    np.maximum.at(scores.T, ancestor_columns, prediction.scores.T)
    np.logical_or.at(predicted.T, ancestor_columns, prediction.predicted.T)
    return Prediction(scores, predicted)


@dataclass(frozen=True, eq=False)
class SubstitutionPredictor(Predictor):
    """Hierarchical Label Substitution."""

    inner: Predictor
    ancestor_columns: Ints
    """(labels,): the column that replaces each label."""

    def __call__(self, features: Floats) -> Prediction:
        return substitute_labels(self.inner(features), self.ancestor_columns)


@dataclass(frozen=True, eq=False)
class CrossSourceVotePredictor(Predictor):
    """Predicts the target data set's genres by a vote with auxiliary predictors. Subgenres are not voted on."""

    target_predictor: HierarchyPredictor
    auxiliary_predictors: tuple[Predictor, ...]
    mappings: tuple[Bools, ...]
    """(auxiliary genres, target genres) for each auxiliary predictor."""
    target_weight: int
    """The number of ballots that the target predictor casts."""
    min_vote_fraction: float
    """The fraction of the non-empty ballots that a genre needs."""

    def __call__(self, features: Floats) -> Prediction:
        target_prediction = self.target_predictor.genre_predictor(features)
        ballots = [target_prediction.predicted] * self.target_weight
        ballots += [
            predictor(features).predicted @ mapping
            for predictor, mapping in zip(self.auxiliary_predictors, self.mappings, strict=True)
        ]
        vote_counts = np.sum(ballots, axis=0)
        ballot_counts = np.sum([ballot.any(axis=1, keepdims=True) for ballot in ballots], axis=0)
        predicted = (vote_counts > 0) & (vote_counts >= self.min_vote_fraction * ballot_counts - 1e-9)
        scores = (vote_counts + target_prediction.scores) / (ballot_counts + 1)
        return self.target_predictor.predict_subgenres(features, Prediction(scores, predicted))


@dataclass(frozen=True, eq=False)
class LabelSelector(Predictor):
    """Predicts the best top-level genre, those that score close to it, and the best likely subgenre of each."""

    inner: Predictor
    parents: Ints
    """(labels,): the column of each label's parent, or NO_PARENT."""
    thresholds: Floats
    """(labels,): the minimum score at which each label is predicted."""
    min_score_ratio: float
    """The fraction of the best score that another top-level genre must reach."""
    min_subgenre_ratio: float
    """The fraction of its parent's score that a subgenre must reach."""
    max_genre_count: int
    """The maximum number of top-level genres in a set."""

    def __call__(self, features: Floats) -> Prediction:
        scores = self.inner(features).scores
        is_top_level = self.parents == NO_PARENT
        is_eligible = scores >= self.thresholds
        top_level_scores = np.where(is_top_level & is_eligible, scores, 0)
        is_near_best = top_level_scores >= self.min_score_ratio * top_level_scores.max(axis=1, keepdims=True)
        predicted = is_top_level & is_eligible & is_near_best & mask_top_k(top_level_scores, self.max_genre_count)
        is_near_parent = scores >= self.min_subgenre_ratio * scores[:, self.parents]
        is_candidate = ~is_top_level & is_eligible & predicted[:, self.parents] & is_near_parent
        is_sibling = self.parents[:, None] == self.parents
        is_outscored = (is_sibling & is_candidate[:, None, :] & (scores[:, None, :] > scores[:, :, None])).any(axis=2)
        return Prediction(scores, predicted | (is_candidate & ~is_outscored))


@dataclass(frozen=True, eq=False)
class ScoreNormalizer(Predictor):
    """Divides each weighted score by the sum over the top-level genres. A parent scores at least as its subgenres."""

    inner: Predictor
    parents: Ints
    """(labels,): the column of each label's parent, which must be top-level, or NO_PARENT."""
    weights: Floats
    """(labels,)"""
    residual_score: float
    """Added to the sum, so that music that fits no genre gets only low scores."""

    def __call__(self, features: Floats) -> Prediction:
        scores = self.inner(features).scores * self.weights
        is_top_level = self.parents == NO_PARENT
        np.maximum.at(scores.T, self.parents[~is_top_level], scores.T[~is_top_level])
        shares = scores / (scores @ is_top_level + self.residual_score)[:, None]
        return Prediction(shares, shares >= 0.5)


@dataclass(frozen=True, eq=False)
class ConfidenceCalibrator:
    """Converts the top-1 genre's share of the top-level scores to the probability that it is correct."""

    slope: float
    offset: float

    def __call__(self, top1_shares: Floats) -> Floats:
        return sigmoid(self.slope * logit(top1_shares) + self.offset)


def _sort_subgenre_columns(parents: Ints) -> list[int]:
    """Return the columns of the subgenres by depth, so that each follows its parent's."""
    parent_by_column = {column: parent for column, parent in enumerate(parents.tolist()) if parent != NO_PARENT}
    return sorted(parent_by_column, key=lambda column: len(trace_lineage(column, parent_by_column.get)))


def compute_conditional_log_scores(scores: Floats, parents: Ints) -> Floats:
    """Return (rows, len(parents)): the log of each top-level score, and of each subgenre's ratio to its parent.

    The columns beyond those of `scores` are new labels, with the value 0.
    """
    base_label_count = scores.shape[1]
    conditional_scores = np.zeros((len(scores), len(parents)))
    conditional_scores[:, :base_label_count] = scores
    children = _sort_subgenre_columns(parents)
    for child in reversed(children):
        parent = parents[child]
        conditional_scores[:, parent] = np.maximum(conditional_scores[:, parent], conditional_scores[:, child])
    conditional_scores[:, children] /= np.maximum(conditional_scores[:, parents[children]], MIN_SCORE)
    conditional_scores[:, base_label_count:] = 1
    return np.log(np.maximum(conditional_scores, MIN_SCORE))


@dataclass(frozen=True, eq=False)
class FineTunedPredictor(Predictor):
    """Redistributes the scores of `inner` over its labels and appended new ones. The top-level sum is preserved."""

    inner: Predictor
    shift: LinearScorer
    """Its margins are added to `compute_conditional_log_scores`. They are zero for labels that had no examples."""
    parents: Ints
    """(labels,): the column of each label's parent, or NO_PARENT."""

    def __call__(self, features: Floats) -> Prediction:
        base_scores = self.inner(features).scores
        base_label_count = base_scores.shape[1]
        log_scores = compute_conditional_log_scores(base_scores, self.parents)
        is_top_level = self.parents == NO_PARENT
        base_sums = np.exp(log_scores[:, :base_label_count]) @ is_top_level[:base_label_count]
        log_scores += self.shift.compute_margins(features)
        log_sums = np.logaddexp.reduce(log_scores[:, is_top_level], axis=1)
        log_scores[:, is_top_level] += (np.log(base_sums) - log_sums)[:, None]
        scores = np.exp(np.minimum(log_scores, 0))
        for child in _sort_subgenre_columns(self.parents):
            scores[:, child] *= scores[:, self.parents[child]]
        return Prediction(scores, scores >= 0.5)
