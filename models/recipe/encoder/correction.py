"""Corrects the encoder's genre scores with the corpus's labels, under a strong penalty to avoid overfitting."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from recipe.corpus import CorpusClip
from recipe.encoder.export import KIND_COLUMNS
from recipe.genres import LABELS, TAXONOMY
from streamgenre.arrays import Floats
from streamgenre.learners import UNKNOWN
from streamgenre.training.feature_table import build_target_matrix

L2_PENALTY = 100
UNPENALISED_SCALE = 30.0
"""Scaling a column by this makes its penalty negligible."""
MIN_POSITIVE_COUNT = 8
UNCORRECTED_LABELS = ("alternative", "hard rock", "pop", "punk")
"""In the corpus, these labels come from one collection's tags or from a few artists."""


def fit_correction_matrix(clips: Sequence[CorpusClip], features: Floats) -> Floats:
    """Return a (features, features) matrix that adds a correction, fitted to the labels, to each genre's feature."""
    targets = build_target_matrix([clip.dataset_clip for clip in clips], LABELS, TAXONOMY)
    features = features.copy()
    features[:, slice(*KIND_COLUMNS)] = 0
    matrix = np.eye(features.shape[1])
    for column, label in enumerate(LABELS):
        is_known = targets[:, column] != UNKNOWN
        if label not in UNCORRECTED_LABELS and (targets[:, column] == 1).sum() >= MIN_POSITIVE_COUNT:
            inputs = np.c_[UNPENALISED_SCALE * features[is_known, column], features[is_known]]
            regression = LogisticRegression(C=1 / L2_PENALTY, solver="newton-cholesky")
            weights = regression.fit(inputs, targets[is_known, column]).coef_[0]
            matrix[:, column] += weights[1:] / (UNPENALISED_SCALE * weights[0])
    return matrix
