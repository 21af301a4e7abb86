"""HOMER, the Hierarchy Of Multi-label classifiERs (thesis 2.5.7)."""

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from streamgenre.arrays import Floats, Ints
from streamgenre.errors import ConfigError
from streamgenre.learners.base import UNKNOWN, Learner
from streamgenre.learners.single_label import fit_binary_classifiers
from streamgenre.model.predictors import HomerPredictor, Predictor

MAX_ITERATION_COUNT = 20
RESTART_COUNT = 5


def _cluster_points(points: Floats, cluster_count: int, rng: np.random.Generator) -> tuple[float, Ints]:
    """Run balanced k-means, and return the inertia and each point's cluster.

    Points are assigned in order of distance to the centres, and a full cluster accepts no more.
    """
    centres = points[rng.choice(len(points), cluster_count, replace=False)]
    capacity = math.ceil(len(points) / cluster_count)
    assignments = np.full(len(points), -1)
    for _ in range(MAX_ITERATION_COUNT):
        distances = cdist(points, centres, "sqeuclidean")
        previous_assignments = assignments
        assignments = np.full(len(points), -1)
        pair_order = np.argsort(distances, axis=None, kind="stable")
        for point, centre in zip(*np.divmod(pair_order, cluster_count), strict=True):
            if assignments[point] < 0 and (assignments == centre).sum() < capacity:
                assignments[point] = centre
        if (assignments == previous_assignments).all():
            break
        for centre in np.unique(assignments):
            centres[centre] = points[assignments == centre].mean(axis=0)
    return float(distances[np.arange(len(points)), assignments].sum()), assignments


class HOMER(Learner):
    """Clusters co-occurring labels into a tree, and fits a binary classifier for each node on its parent's rows.

    Args:
        estimator: The base classifier: "svm" (default), "tree", "logistic", "extra-trees", or an instance of LinearSVC,
            LogisticRegression, DecisionTreeClassifier, ExtraTreesClassifier or RandomForestClassifier.
        clusters: The maximum number of children of a node; at least 2. Default 3.
        random_state: The seed of the clustering. Default 0.
    """

    def __init__(self, estimator: Any = "svm", clusters: int = 3, random_state: int = 0) -> None:
        self.estimator = estimator
        self.clusters = clusters
        self.random_state = random_state

    def _split_labels(self, labels: Ints, targets: Ints, rng: np.random.Generator) -> list[Ints]:
        if len(labels) <= self.clusters:
            return list(labels[:, None])
        points = (targets[:, labels] == 1).T.astype(float)
        results = [_cluster_points(points, self.clusters, rng) for _ in range(RESTART_COUNT)]
        assignments = min(results, key=lambda result: result[0])[1]
        return [labels[assignments == index] for index in np.unique(assignments)]

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        if self.clusters < 2:
            raise ConfigError(f"clusters must be at least 2 for HOMER, not {self.clusters}")
        rng = np.random.default_rng(self.random_state)
        nodes = [(labels, -1) for labels in self._split_labels(np.arange(targets.shape[1]), targets, rng)]
        task_targets: list[Ints] = []
        leaf_nodes = np.zeros(targets.shape[1], int)
        for index, (labels, parent) in enumerate(nodes):  # Breadth-first: the loop appends to `nodes`.
            node_targets = np.where((targets[:, labels] == 1).any(axis=1), 1, targets[:, labels].min(axis=1))
            if parent >= 0:
                node_targets = np.where(task_targets[parent] == 1, node_targets, UNKNOWN)
            task_targets.append(node_targets)
            if len(labels) == 1:
                leaf_nodes[labels] = index
            else:
                nodes += [(child_labels, index) for child_labels in self._split_labels(labels, targets, rng)]
        scorer = fit_binary_classifiers(self.estimator, features, task_targets)
        return HomerPredictor(scorer, np.array([parent for _, parent in nodes]), leaf_nodes)
