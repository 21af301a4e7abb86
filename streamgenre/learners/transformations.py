"""Problem transformation methods, which reduce a multi-label problem to single-label ones (thesis 2.5)."""

from itertools import chain, combinations
from math import ceil, comb
from typing import Any

import numpy as np

from streamgenre.arrays import Floats, Ints
from streamgenre.learners.base import UNKNOWN, Learner
from streamgenre.learners.single_label import clone_base_estimator, fit_binary_classifiers, fit_label_set_classifier
from streamgenre.model.predictors import (
    BinaryRelevancePredictor,
    LabelPowersetPredictor,
    LabelRankingPredictor,
    Predictor,
    RakelPredictor,
)
from streamgenre.model.scorers import LabelSetClassifier

TREE_COUNT_PER_LABEL = 340
"""The tree budget of one label over all its tasks, in Calibrated Label Ranking with "extra-trees"."""


class BinaryRelevance(Learner):
    """Fits one binary classifier for each label.

    Args:
        estimator: The base classifier: "svm" (default), "tree", "logistic", "extra-trees", or an instance of LinearSVC,
            LogisticRegression, DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier.
    """

    def __init__(self, estimator: Any = "svm") -> None:
        self.estimator = estimator

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        return BinaryRelevancePredictor(fit_binary_classifiers(self.estimator, features, targets.T))


def _fit_powerset(base: Any, features: Floats, targets: Ints) -> LabelSetClassifier:
    """Fit on the rows with no unknown label. If they are fewer than half, fit on all, with unknown as absent."""
    is_complete = (targets != UNKNOWN).all(axis=1)
    selected_rows = is_complete if is_complete.mean() >= 0.5 else slice(None)
    return fit_label_set_classifier(base, features[selected_rows], targets[selected_rows] == 1)


class LabelPowerset(Learner):
    """Fits one class for each label set. A label scores the total probability of the classes that contain it.

    Args:
        estimator: The base classifier: "svm" (default), "tree", "logistic", "extra-trees", or an instance of LinearSVC,
            LogisticRegression, DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier.
    """

    def __init__(self, estimator: Any = "svm") -> None:
        self.estimator = estimator

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        return LabelPowersetPredictor(_fit_powerset(self.estimator, features, targets))


class RAkEL(Learner):
    """Fits Label Powerset on random subsets of the labels, and predicts by majority vote.

    Args:
        estimator: The base classifier: "svm" (default), "tree", "logistic", "extra-trees", or an instance of LinearSVC,
            LogisticRegression, DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier.
        subset_size: The number of labels in a subset, capped at the number of labels. Default 3.
        subsets: The number of subsets. It is raised until every label is in one, and capped at the number of distinct
            subsets. Default None: twice the number of labels.
        random_state: The seed for drawing the subsets. Default 0.
    """

    def __init__(
        self, estimator: Any = "svm", subset_size: int = 3, subsets: int | None = None, random_state: int = 0
    ) -> None:
        self.estimator = estimator
        self.subset_size = subset_size
        self.subsets = subsets
        self.random_state = random_state

    def _draw_subsets(self, label_count: int) -> Ints:
        rng = np.random.default_rng(self.random_state)
        size = min(self.subset_size, label_count)
        order = rng.permutation(label_count)
        starts = range(0, label_count, size)
        subsets = {frozenset(order.take(range(start, start + size), mode="wrap")) for start in starts}
        while len(subsets) < min(self.subsets or 2 * label_count, comb(label_count, size)):
            subsets.add(frozenset(rng.choice(label_count, size, replace=False)))
        return np.array(sorted(map(sorted, subsets)))

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        subsets = self._draw_subsets(targets.shape[1])
        members = tuple(_fit_powerset(self.estimator, features, targets[:, subset]) for subset in subsets)
        return RakelPredictor(members, subsets)


class CalibratedLabelRanking(Learner):
    """Fits Binary Relevance, and a classifier for each pair of labels on the rows that have exactly one of them.

    Args:
        estimator: The base classifier: "svm" (default), "tree", "logistic", "extra-trees", or an instance of LinearSVC,
            LogisticRegression, DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier.
    """

    def __init__(self, estimator: Any = "svm") -> None:
        self.estimator = estimator

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        columns = np.ascontiguousarray(targets.T)
        pairs = [(a, b) for a, b in combinations(range(len(columns)), 2) if (columns[a] + columns[b] == 1).any()]
        pair_targets = (np.where(columns[a] + columns[b] == 1, columns[a], UNKNOWN) for a, b in pairs)
        estimator = clone_base_estimator(self.estimator)
        if self.estimator == "extra-trees":  # A label is paired with every other, so many small forests suffice.
            estimator.n_estimators = min(estimator.n_estimators, ceil(TREE_COUNT_PER_LABEL / len(columns)))
        scorer = fit_binary_classifiers(estimator, features, chain(columns, pair_targets))
        return LabelRankingPredictor(scorer, np.array(pairs, int).reshape(-1, 2), len(columns))
