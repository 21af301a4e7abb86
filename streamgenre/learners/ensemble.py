"""Heterogeneous ensembles with the thesis's combination rules (section 5.2), and label substitution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from sklearn.utils.validation import check_memory

from streamgenre.arrays import Floats, Ints
from streamgenre.errors import ConfigError, DataError
from streamgenre.learners import calibration
from streamgenre.learners.base import Learner
from streamgenre.model.meta_predictors import (
    ENSEMBLE_RULES,
    CalibratedPredictor,
    EnsemblePredictor,
    SubstitutionPredictor,
    ThresholdPredictor,
    combine_predictions,
)
from streamgenre.model.predictors import Prediction, Predictor


def _fit_member(
    member: Learner, features: Floats, targets: Ints, groups: Ints, fold_count: int
) -> tuple[Predictor, Prediction]:
    """Return the member with calibrated scores, and its out-of-fold predictions."""
    scores, predicted = np.zeros(targets.shape), np.zeros(targets.shape, bool)
    if groups.max() + 1 < fold_count:
        groups = np.arange(len(features))
    for train, test in GroupKFold(fold_count).split(features, groups=groups):
        fold_predictor = clone(member).fit(features[train], targets[train], groups[train]).predictor_
        scores[test], predicted[test] = fold_predictor(features[test])
    predictor = clone(member).fit(features, targets, groups).predictor_
    calibrated = CalibratedPredictor(predictor, *calibration.fit_platt_scaling(scores, targets))
    return calibrated, Prediction(calibrated.calibrate_scores(scores), predicted)


class Ensemble(Learner):
    """Combines learners whose scores are first calibrated to probabilities by an inner cross-validation.

    Args:
        members: The learners to combine. The default is empty, and `fit` needs at least one.
        rule: "intersection", "union" or "majority" combines the members' label sets. "min", "max", "mean" (default)
            or "topk" combines their scores. "select" predicts the labels most often among each member's best.
        k: For "topk", how many of a label's highest scores are averaged. For "select", how many labels are
            predicted. Default 3.
        n: For "select", how many labels each member votes for; at least `k`. Default 3.
        most_labels: The maximum number of predicted labels. If set, the combined score is calibrated too, and each
            label gets its own threshold. Default None: `rule` alone decides.
        cv: The number of inner folds. Default 3.
        memory: A directory or `joblib.Memory` that caches fitted members, as in a Pipeline. Default None: no cache.
    """

    def __init__(
        self,
        members: Sequence[Learner] = (),
        rule: str = "mean",
        k: int = 3,
        n: int = 3,
        most_labels: int | None = None,
        cv: int = 3,
        memory: Any = None,
    ) -> None:
        self.members = members
        self.rule = rule
        self.k = k
        self.n = n
        self.most_labels = most_labels
        self.cv = cv
        self.memory = memory

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        if self.rule not in ENSEMBLE_RULES or not self.members:
            raise ConfigError(
                f"an ensemble needs at least 1 member and a rule among {', '.join(ENSEMBLE_RULES)};"
                f" got rule={self.rule!r} and {len(self.members or ())} members"
            )
        if self.k < 1 or (self.rule == "select" and self.n < self.k):
            raise ConfigError(f"k must be at least 1, and at most n for the rule 'select'; got k={self.k}, n={self.n}")
        if len(features) < 2 * self.cv:
            raise DataError(f"an ensemble needs at least {2 * self.cv} clips to train on, not {len(features)}")
        fit_member = check_memory(self.memory).cache(_fit_member)
        results = [fit_member(member, features, targets, groups, self.cv) for member in self.members]
        members, out_of_fold_predictions = zip(*results, strict=True)
        ensemble = EnsemblePredictor(members, self.rule, self.k, self.n)
        if self.most_labels is None:
            return ensemble
        scores = combine_predictions(out_of_fold_predictions, self.rule, self.k, self.n).scores
        calibrated = CalibratedPredictor(ensemble, *calibration.fit_platt_scaling(scores, targets))
        thresholds = calibration.fit_thresholds(calibrated.calibrate_scores(scores), targets)
        return ThresholdPredictor(calibrated, thresholds, self.most_labels)


class LabelSubstitution(Learner):
    """Hierarchical Label Substitution: replaces each predicted label with an ancestor.

    Args:
        estimator: The learner whose predictions are substituted. Required.
        ancestors: For each label column, the column that replaces it, which may be itself. Required.
    """

    def __init__(self, estimator: Learner, ancestors: Sequence[int]) -> None:
        self.estimator = estimator
        self.ancestors = ancestors

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        predictor = clone(self.estimator).fit(features, targets, groups).predictor_
        return SubstitutionPredictor(predictor, np.array(self.ancestors))
