"""Fits probability calibration and decision thresholds on held-out scores. Targets may be probabilities."""

import numpy as np
from scipy.optimize import minimize

from streamgenre.arrays import Floats, Ints
from streamgenre.learners.base import UNKNOWN
from streamgenre.model.scorers import logit, sigmoid

THRESHOLD_RANGE = (0.2, 0.5)


def fit_platt_scaling(scores: Floats, targets: Ints | Floats) -> tuple[Floats, Floats]:
    """Fit a slope and an offset on the log-odds of each label. An L2 penalty pulls them toward 1 and 0."""
    slopes, offsets = np.ones(targets.shape[1]), np.zeros(targets.shape[1])

    def compute_loss(parameters: Floats, log_odds: Floats, label_targets: Ints) -> tuple[float, Floats]:
        margins = parameters[0] * log_odds + parameters[1]
        deviation = parameters - (1, 0)
        residuals = sigmoid(margins) - label_targets
        loss = np.logaddexp(0, margins).sum() - margins @ label_targets + 0.25 * deviation @ deviation
        return float(loss), np.array([residuals @ log_odds, residuals.sum()]) + 0.5 * deviation

    for column, is_known in enumerate(targets.T != UNKNOWN):
        arguments = logit(scores[is_known, column]), targets[is_known, column]
        result = minimize(compute_loss, [1, 0], arguments, jac=True, bounds=[(0.02, 20), (-50, 50)])
        slopes[column], offsets[column] = result.x
    return slopes, offsets


def fit_thresholds(probabilities: Floats, targets: Ints | Floats) -> Floats:
    """Return half of each label's maximum F1, clipped to THRESHOLD_RANGE.

    For calibrated scores that is the optimal threshold, and it has less variance than the one at which F1 peaks.
    """
    order = np.argsort(-probabilities, axis=0)
    ranked_targets = np.take_along_axis(targets, order, axis=0)
    true_positive_counts = np.cumsum(ranked_targets.clip(0), axis=0)
    predicted_counts = np.cumsum(ranked_targets != UNKNOWN, axis=0)
    max_f1 = (2 * true_positive_counts / np.maximum(predicted_counts + true_positive_counts[-1], 1)).max(axis=0)
    return np.asarray(np.clip(max_f1 / 2, *THRESHOLD_RANGE).round(3))
