"""Calibrates the probability that the top-1 genre is correct, allowing for the errors in the corpus's labels."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from recipe.corpus import CorpusClip
from recipe.genre_predictor import IS_TOP_LEVEL, compute_clip_weights
from recipe.genres import LABELS
from streamgenre.arrays import Floats
from streamgenre.model.meta_predictors import ConfidenceCalibrator
from streamgenre.model.model import Classifier
from streamgenre.model.scorers import logit, sigmoid

CHANCE_AGREEMENT = 0.1
"""The probability that a wrong label equals the prediction."""
LABEL_ACCURACY = 0.85
"""The assumed share of the corpus's labels that a listener would confirm. The corpus cannot identify it."""


def fit_confidence(model: Classifier, clips: Sequence[CorpusClip], vectors: Floats) -> ConfidenceCalibrator:
    """Fit by maximum likelihood on the single-genre clips, with the genres weighted equally."""
    prediction = model.predict(vectors)
    top1_columns = (prediction.scores * IS_TOP_LEVEL).argmax(axis=1)
    is_agreed = [LABELS[column] == clip.single_genre for column, clip in zip(top1_columns, clips, strict=True)]
    clip_weights, log_odds = compute_clip_weights(clips), logit(model.compute_top1_share(prediction))

    def compute_loss(parameters: Floats) -> float:
        slope, offset = parameters
        agreement = LABEL_ACCURACY * sigmoid(slope * log_odds + offset) + (1 - LABEL_ACCURACY) * CHANCE_AGREEMENT
        return -float(np.average(np.log(np.where(is_agreed, agreement, 1 - agreement) + 1e-9), weights=clip_weights))

    return ConfidenceCalibrator(*minimize(compute_loss, [1, 1]).x.tolist())
