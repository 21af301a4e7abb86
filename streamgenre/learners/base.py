"""The base class of all learners: input validation, and prediction through a NumPy predictor."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from streamgenre.arrays import Floats, Ints
from streamgenre.errors import DataError
from streamgenre.model.predictors import Prediction, Predictor

UNKNOWN = -1
"""The target value for a missing annotation: the label is not known to be present or absent."""


class Learner(ClassifierMixin, BaseEstimator, ABC):
    """A multi-label method. `fit` sets `predictor_`, which predicts with NumPy alone and can be saved."""

    predictor_: Predictor

    @abstractmethod
    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        """Fit on validated input. `groups` holds an integer ID from 0 upward for each row."""

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the learner and return it.

        Args:
            X: Finite features, (rows, features), with at least 2 rows.
            y: Targets, (rows, labels): 1 for present, 0 for absent and UNKNOWN (-1).
            groups: A key for each row, such as its artist. Rows with one key stay in one fold of any inner
                cross-validation. By default each row is its own group.
        """
        features = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        targets = np.asarray(y)
        has_valid_shape = targets.ndim == 2 and len(targets) == len(features) and targets.size > 0
        if not has_valid_shape or not np.isin(targets, (1, 0, UNKNOWN)).all():
            raise DataError(
                f"y must have shape ({len(features)}, labels) and values among 1, 0 and -1; got shape {targets.shape}"
            )
        if groups is None:
            group_ids = np.arange(len(features))
        else:
            group_ids = np.unique(np.asarray(groups), return_inverse=True)[1]
        with config_context(assume_finite=True):
            self.predictor_ = self._fit_predictor(features, targets.astype(np.int8), group_ids)
        self.classes_ = np.arange(targets.shape[1])
        return self

    def _run_predictor(self, X: ArrayLike) -> Prediction:
        check_is_fitted(self)
        return self.predictor_(validate_data(self, X, dtype=np.float64, reset=False))

    def predict(self, X: ArrayLike) -> Ints:
        """Return (rows, labels) of 1 and 0 for `X`, which is (rows, features)."""
        return self._run_predictor(X).predicted.astype(int)

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return (rows, labels) of scores from 0 to 1 for `X`, which is (rows, features)."""
        return self._run_predictor(X).scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        return tags
