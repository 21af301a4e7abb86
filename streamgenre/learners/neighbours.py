"""The two methods built on nearest neighbours (thesis 2.5.3 and 2.5.4)."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from streamgenre.arrays import Floats, Ints
from streamgenre.learners.base import Learner
from streamgenre.learners.single_label import fit_binary_classifiers, invert_spread
from streamgenre.model.predictors import IblrPredictor, MlKnnPredictor, Predictor
from streamgenre.model.scorers import LinearScorer, NeighbourIndex


def _build_index(features: Floats, targets: Ints, k: int) -> tuple[NeighbourIndex, Ints]:
    """Index the range-scaled features. Also return each row's neighbour count for each label, excluding itself."""
    centre = features.mean(axis=0)
    scale = invert_spread(np.ptp(features, axis=0))
    neighbours = NeighbourIndex((features - centre) * scale, targets == 1, centre, scale, min(k, len(features) - 1))
    nearest_indices = neighbours.find_nearest(neighbours.points, exclude_self=True)
    return neighbours, neighbours.labels[nearest_indices].sum(axis=1)


class MLkNN(Learner):
    """ML-kNN: applies Bayes' rule to how many of a row's nearest neighbours have each label.

    Args:
        k: The number of neighbours, capped at the number of training rows minus 1. Default 10.
        smoothing: The pseudo-count of the Laplace smoothing. Default 1.0.
    """

    def __init__(self, k: int = 10, smoothing: float = 1.0) -> None:
        self.k = k
        self.smoothing = smoothing

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        neighbours, counts = _build_index(features, targets, self.k)
        joint_probabilities = []
        for target_value in (1, 0):
            has_value = targets == target_value
            histogram = np.array([((counts == count) & has_value).sum(axis=0) for count in range(neighbours.k + 1)])
            smoothed = histogram + self.smoothing
            joint_probabilities.append((histogram.sum(axis=0) + self.smoothing) * smoothed / smoothed.sum(axis=0))
        return MlKnnPredictor(neighbours, joint_probabilities[0] / (joint_probabilities[0] + joint_probabilities[1]))


class IBLR(Learner):
    """IBLR: logistic regression on the fraction of a row's nearest neighbours that have each label.

    Args:
        k: The number of neighbours, capped at the number of training rows minus 1. Default 10.
        C: The inverse strength of the L2 penalty, which keeps the weights of rare labels finite. Default 1.0.
    """

    def __init__(self, k: int = 10, C: float = 1.0) -> None:
        self.k = k
        self.C = C

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        neighbours, counts = _build_index(features, targets, self.k)
        estimator = LogisticRegression(C=self.C, max_iter=500)
        scorer = fit_binary_classifiers(estimator, counts / neighbours.k, targets.T)
        assert isinstance(scorer, LinearScorer)
        return IblrPredictor(neighbours, scorer)
