"""Fits scikit-learn's single-label classifiers and converts them to NumPy scorers."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.errors import ConfigError
from streamgenre.learners.base import UNKNOWN
from streamgenre.model.scorers import (
    FlatTrees,
    LabelSetClassifier,
    LinearLabelSetClassifier,
    LinearScorer,
    Scorer,
    TreeLabelSetClassifier,
    TreeScorer,
)

BASE_CLASSIFIERS = {
    "svm": LinearSVC(C=0.5, dual=False, tol=1e-3),
    "tree": DecisionTreeClassifier(max_depth=8, min_samples_leaf=8, max_features=0.5, ccp_alpha=0.002, random_state=0),
    "logistic": LogisticRegression(C=0.05, max_iter=500),
    "extra-trees": ExtraTreesClassifier(50, min_samples_leaf=3, random_state=0),
}
_TREE_CLASSIFIERS = (DecisionTreeClassifier, ExtraTreesClassifier, RandomForestClassifier)
SVM_MARGIN_SCALE = 3.0
"""An SVM has no probabilities. Its decision function is scaled so that a margin of 1 scores 0.95."""
CONSTANT_LOG_ODDS = 20.0
"""The magnitude of the log-odds for a task whose training rows all have one class."""


def clone_base_estimator(base: Any) -> Any:
    if isinstance(base, str) and base in BASE_CLASSIFIERS:
        return clone(BASE_CLASSIFIERS[base])
    if isinstance(base, (*_TREE_CLASSIFIERS, LinearSVC, LogisticRegression)):
        return clone(base)
    raise ConfigError(
        f"the base classifier must be one of {', '.join(BASE_CLASSIFIERS)}, or a LinearSVC, LogisticRegression,"
        f" DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier, not {base!r}"
    )


def invert_spread(spread: Floats) -> Floats:
    """Return 1 / spread, and 0 for a constant feature."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-12)


def _fit_copy(estimator: Any, features: Floats, classes: Ints) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # Label sets may all differ.
        return copy.copy(estimator).fit(features, classes)


def _fit_linear(estimator: Any, features: Floats, classes: Ints) -> tuple[Floats, Floats]:
    """Return weights and biases for unscaled features. An SVM is fitted on range-scaled ones, as in Weka."""
    if not len(classes) or classes.min() == classes.max():
        return np.zeros((features.shape[1], 1)), np.array([CONSTANT_LOG_ODDS if classes.any() else -CONSTANT_LOG_ODDS])
    is_svm = isinstance(estimator, LinearSVC)
    centre = features.mean(axis=0)
    scale = invert_spread(np.ptp(features, axis=0) if is_svm else features.std(axis=0))
    fitted = _fit_copy(estimator, (features - centre) * scale, classes)
    gain = SVM_MARGIN_SCALE if is_svm else 1
    weights = gain * scale[:, None] * fitted.coef_.T
    return weights, gain * fitted.intercept_ - centre @ weights


def _fit_trees(estimator: Any, features: Floats, classes: Ints) -> list[Any]:
    if not len(classes):
        features, classes = np.zeros((1, features.shape[1])), np.zeros(1, int)
    fitted = _fit_copy(estimator, features, classes)
    return [tree.tree_ for tree in getattr(fitted, "estimators_", [fitted])]


def _flatten_trees(trees: list[Any]) -> FlatTrees:
    node_counts = np.array([tree.node_count for tree in trees])
    roots = (np.cumsum(node_counts) - node_counts).astype(np.int32)
    children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
    children = np.where(children < 0, np.arange(len(children))[:, None], children + roots.repeat(node_counts)[:, None])
    feature = np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32)
    return FlatTrees(roots, feature, np.concatenate([tree.threshold for tree in trees]), children.astype(np.int32))


def fit_binary_classifiers(base: Any, features: Floats, task_targets: Iterable[Ints]) -> Scorer:
    """Fit one classifier for each vector in `task_targets`, on the rows where it is not UNKNOWN."""
    estimator = clone_base_estimator(base)
    estimator._validate_params()
    tasks = ((features[targets != UNKNOWN], targets[targets != UNKNOWN]) for targets in task_targets)
    with config_context(skip_parameter_validation=True):
        if not isinstance(estimator, _TREE_CLASSIFIERS):
            weights, biases = zip(*(_fit_linear(estimator, *task) for task in tasks), strict=True)
            return LinearScorer(np.hstack(weights), np.concatenate(biases))
        trees: list[Any] = []
        positive_fractions = []
        first_tree = []
        for known_features, targets in tasks:
            first_tree.append(len(trees))
            for tree in _fit_trees(estimator, known_features, targets):
                trees.append(tree)
                positive_fractions.append(tree.value[:, 0, -1] if targets.any() else np.zeros(tree.node_count))
    return TreeScorer(
        _flatten_trees(trees), np.concatenate(positive_fractions).astype(np.float32), np.array(first_tree)
    )


def fit_label_set_classifier(base: Any, features: Floats, targets: Bools) -> LabelSetClassifier:
    """Fit one classifier whose classes are the label sets."""
    estimator = clone_base_estimator(base)
    label_sets, classes = np.unique(targets, axis=0, return_inverse=True)
    if isinstance(estimator, _TREE_CLASSIFIERS):
        trees = _fit_trees(estimator, features, classes)
        majority_class = np.concatenate([tree.value[:, 0].argmax(axis=1) for tree in trees]).astype(np.int32)
        label_fractions = np.concatenate([tree.value[:, 0] @ label_sets for tree in trees], dtype=np.float32)
        return TreeLabelSetClassifier(_flatten_trees(trees), majority_class, label_fractions, label_sets)
    weights, bias = _fit_linear(estimator, features, classes)
    if len(label_sets) == 2:
        weights, bias = np.hstack([np.zeros_like(weights), weights]), np.r_[0, bias]
    return LinearLabelSetClassifier(LinearScorer(weights, bias), label_sets)
