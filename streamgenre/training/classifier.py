"""Fits the genre classifier of a model. `train` saves the result, and `evaluate` scores it in each fold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamgenre.arrays import Ints
from streamgenre.learners import Guest, calibration
from streamgenre.model.meta_predictors import ConfidenceCalibrator
from streamgenre.model.model import Classifier
from streamgenre.training import folds
from streamgenre.training.feature_table import FeatureTable
from streamgenre.training.registry import SINGLE_LEARNERS, EnsembleOptions, build_learner

INNER_SPLIT = "artist"
"""The split of the inner folds that calibrate a classifier. It does not depend on the split of an evaluation."""
CONFIDENCE_FOLD_COUNT = 3
MIN_CONFIDENCE_GROUP_COUNT = 12


def _fit_confidence(
    learner_name: str, table: FeatureTable, group_ids: Ints, ensemble_options: EnsembleOptions
) -> ConfidenceCalibrator:
    """Fit the probability that the top-1 genre is correct, on held-out rows."""
    fold_ids = folds.assign_folds(group_ids, CONFIDENCE_FOLD_COUNT, INNER_SPLIT, seed=0)
    top1_shares, is_correct = [], []
    for index in range(CONFIDENCE_FOLD_COUNT):
        is_test = fold_ids == index
        learner = build_learner(learner_name, table.labels, table.taxonomy, ensemble_options)
        learner.fit(table.features[~is_test], table.targets[~is_test], group_ids[~is_test])
        classifier = Classifier(
            name="", genre_predictor=learner.predictor_, labels=table.labels, taxonomy=table.taxonomy
        )
        prediction = classifier.predict(table.features[is_test])
        predicted_rows = np.flatnonzero(prediction.predicted.any(axis=1))
        top1_columns = (prediction.scores * (prediction.predicted & classifier.is_top_level)).argmax(axis=1)
        top1_shares.append(classifier.compute_top1_share(prediction)[predicted_rows])
        is_correct.append(table.targets[is_test][predicted_rows, top1_columns[predicted_rows]])
    slopes, offsets = calibration.fit_platt_scaling(
        np.concatenate(top1_shares)[:, None], np.concatenate(is_correct)[:, None]
    )
    return ConfidenceCalibrator(float(slopes[0]), float(offsets[0]))


def fit_classifier(
    learner_name: str,
    table: FeatureTable,
    group_ids: Ints,
    ensemble_options: EnsembleOptions,
    auxiliary_data: Sequence[Guest] = (),
    cache_directory: str | None = None,
) -> Classifier:
    """Fit a learner on `table`, with `group_ids` assigned by INNER_SPLIT. `table.clips` is not read.

    A single learner on audio features also gets a confidence calibration. Ensembles calibrate their own scores, and
    share fitted members through `cache_directory`.
    """
    learner = build_learner(
        learner_name, table.labels, table.taxonomy, ensemble_options, auxiliary_data, cache_directory
    )
    learner.fit(table.features, table.targets, group_ids)
    classifier = Classifier(
        name=learner_name, genre_predictor=learner.predictor_, labels=table.labels, taxonomy=table.taxonomy
    )
    if table.columns or learner_name not in SINGLE_LEARNERS or group_ids.max() + 1 < MIN_CONFIDENCE_GROUP_COUNT:
        return classifier
    return replace(classifier, confidence=_fit_confidence(learner_name, table, group_ids, ensemble_options))
