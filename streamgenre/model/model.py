"""The top-level model classes, which map feature vectors to genre labels."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Bools, Floats
from streamgenre.dsp.features import Features
from streamgenre.genres import get_lineage
from streamgenre.model.error_rates import ErrorRates
from streamgenre.model.meta_predictors import ConfidenceCalibrator, LabelSelector, ThresholdPredictor
from streamgenre.model.predictors import ColumnSlicePredictor, Prediction, Predictor
from streamgenre.model.segmentation import SegmentationModel


class GenrePrediction(NamedTuple):
    """The genres of one feature vector, in the form that events carry."""

    genres: list[str]
    """By descending score, with a parent before its subgenre."""
    scores: dict[str, float]
    confidence: float | None
    """The probability that the top-1 genre is correct. None if `genres` is empty."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Classifier:
    """Predicts genres from feature vectors."""

    name: str
    genre_predictor: Predictor
    labels: tuple[str, ...]
    taxonomy: dict[str, str]
    """Maps each subgenre to its parent."""
    confidence: ConfidenceCalibrator | None = None
    """If None, the confidence is the top-1 genre's score."""
    background: Floats | None = None
    """(rows, features), float16: typical music, on which `train --extend` preserves the other genres' scores."""
    error_rates: ErrorRates | None = None
    """If None, a quota has no verdict until it is audited."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Human-readable notes on how the model was trained."""

    @property
    def thresholds(self) -> dict[str, float] | None:
        """The minimum score at which each label can be predicted. None if the learner has its own decision rule."""
        predictor = self.genre_predictor
        if isinstance(predictor, ColumnSlicePredictor):
            predictor = predictor.inner
        if not isinstance(predictor, ThresholdPredictor | LabelSelector):
            return None
        return dict(zip(self.labels, predictor.thresholds.tolist(), strict=True))

    @cached_property
    def is_top_level(self) -> Bools:
        return np.array([label not in self.taxonomy for label in self.labels])

    @cached_property
    def _child_parent_columns(self) -> list[tuple[int, int]]:
        """(child, parent) columns, deepest first."""
        children = sorted(self.taxonomy, key=lambda label: -len(get_lineage(label, self.taxonomy)))
        return [(self.labels.index(child), self.labels.index(self.taxonomy[child])) for child in children]

    def predict(self, vectors: Floats) -> Prediction:
        """Predict for (rows, features). A subgenre implies its parent, which scores at least as high."""
        scores, predicted = self.genre_predictor(vectors)
        for child, parent in self._child_parent_columns:
            scores[:, parent] = np.maximum(scores[:, parent], scores[:, child])
            predicted[:, parent] |= predicted[:, child]
        return Prediction(scores, predicted)

    def compute_top1_share(self, prediction: Prediction) -> Floats:
        """Return the top-1 genre's share of the total top-level score, which is the input of `confidence`."""
        top1_scores = (prediction.scores * prediction.predicted).max(axis=1)
        return np.asarray(top1_scores / (prediction.scores @ self.is_top_level + 1e-12))

    def predict_genres(self, vectors: Floats) -> list[GenrePrediction]:
        return self.decode_prediction(self.predict(vectors))

    def decode_prediction(self, prediction: Prediction) -> list[GenrePrediction]:
        """Convert the result of `predict` to genres and confidences, for serving and for evaluation."""
        scores, predicted = prediction
        if self.confidence:
            confidences = self.confidence(self.compute_top1_share(prediction))
        else:
            confidences = (scores * predicted).max(axis=1)
        genre_predictions = []
        rows = zip(scores.round(3).tolist(), predicted.tolist(), confidences.tolist(), strict=True)
        for row_scores, row_predicted, confidence in rows:
            label_scores = dict(zip(self.labels, row_scores, strict=True))
            genres = [label for label, is_predicted in zip(self.labels, row_predicted, strict=True) if is_predicted]
            genres.sort(key=lambda genre: (-label_scores[genre], genre in self.taxonomy, genre))
            genre_predictions.append(GenrePrediction(genres, label_scores, round(confidence, 3) if genres else None))
        return genre_predictions

    def make_empty_prediction(self) -> GenrePrediction:
        """Return the prediction for audio that is not music."""
        return GenrePrediction([], dict.fromkeys(self.labels, 0.0), None)


@dataclass(frozen=True, eq=False)
class FeatureMigration:
    """An affine estimate of a model's feature vectors from those of an earlier model."""

    identity: str
    """The `Features.identity` of the earlier model."""
    weights: Floats
    """(earlier features, features)"""
    bias: Floats

    def __call__(self, vectors: Floats) -> Floats:
        return vectors @ self.weights + self.bias


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Classifier):
    """A classifier of audio, with its feature extraction and its segmentation model."""

    features: Features
    window_s: int
    segmentation: SegmentationModel
    feature_migrations: tuple[FeatureMigration, ...] = ()
    """These keep the vectors that were stored with corrections usable after an upgrade."""

    def convert_vector(self, vector: Floats, identity: str | None) -> Floats | None:
        """Convert `vector` from the features with `identity` to this model's. Return None if it has no migration."""
        if identity == self.features.identity:
            return vector
        return next((migrate(vector) for migrate in self.feature_migrations if migrate.identity == identity), None)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableModel(Classifier):
    """A classifier of precomputed features: ARFF or AcousticBrainz columns."""

    columns: tuple[str, ...]
