"""Fits a complete model: its genre classifier, and its segmentation model where the bundled one cannot be used."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
from sklearn.ensemble import ExtraTreesClassifier
from threadpoolctl import threadpool_limits

from streamgenre import __version__
from streamgenre.arrays import Floats
from streamgenre.dsp.features import Features
from streamgenre.errors import DataError
from streamgenre.events import KINDS
from streamgenre.learners import LabelPowerset
from streamgenre.model.model import Model, TableModel
from streamgenre.model.predictors import ColumnSlicePredictor
from streamgenre.model.segmentation import NoveltyModel, SegmentationModel
from streamgenre.model.serialization import load_model
from streamgenre.pipeline.analyzer import ClipStatistics
from streamgenre.pipeline.boundaries import MIN_AFTER_S, SILENCE, compute_novelty
from streamgenre.training import extraction, folds
from streamgenre.training.auxiliary import AuxiliaryTable, build_auxiliary_tables
from streamgenre.training.classifier import INNER_SPLIT, fit_classifier
from streamgenre.training.cross_validation import CrossValidationPlan, warn_of_rare_labels
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.error_rates import FOLD_COUNT, cross_validate_genre_errors
from streamgenre.training.feature_table import FeatureTable, FeatureTableBuilder
from streamgenre.training.fine_tuning import sample_background
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.registry import DEFAULT_LEARNER, EnsembleOptions

DEFAULT_WINDOW_S = 5
"""The texture window of a model that is trained on whole clips."""
KIND_WINDOW_S = 3
MIN_RELIABLE_TRACK_COUNT = 5
CONTRAST_DIRECTION_COUNT = 32
CONTRAST_BLOCK_S = 4
MIN_TRACK_S = 12
MAX_TRACK_S = 120
NOVELTY_QUANTILE = 0.99
"""The novelty threshold is set so that this fraction of the training clips would not be split."""


class TrainingResult(NamedTuple):
    """A fitted model, and the number of clips that it was fitted on."""

    model: Model | TableModel
    clip_count: int


def _get_audible_means(_: Features, statistics: ClipStatistics) -> Floats:
    return statistics.seconds.mean[statistics.seconds.seconds > 0][:MAX_TRACK_S]


def fit_contrast(tracks: Sequence[Floats], direction_count: int = CONTRAST_DIRECTION_COUNT) -> Floats:
    """Return the (features, directions) projection that maximises between-track relative to within-track variance.

    Each track is (seconds, features), and is averaged in blocks of CONTRAST_BLOCK_S seconds.
    """
    track_blocks = [
        track[: len(track) // CONTRAST_BLOCK_S * CONTRAST_BLOCK_S]
        .reshape(-1, CONTRAST_BLOCK_S, track.shape[1])
        .mean(axis=1)
        for track in tracks
    ]
    within_covariance = np.cov(np.concatenate([blocks - blocks.mean(axis=0) for blocks in track_blocks]).T)
    within_covariance += np.diag(0.02 * within_covariance.diagonal() + 1e-12)
    between_covariance = np.cov(np.array([blocks.mean(axis=0) for blocks in track_blocks]).T)
    ratios, axes = scipy.linalg.eigh(between_covariance, within_covariance)
    ratios, axes = ratios[-direction_count:].clip(0), axes[:, -direction_count:]
    return np.asarray(axes * np.sqrt(ratios / (1 + ratios) / len(ratios)))


def _compute_peak_novelty(points: Floats) -> float:
    """Return the highest novelty that the boundary detector would see while `points` arrive second by second."""
    curves = (compute_novelty(points[:elapsed_s]) for elapsed_s in range(1, len(points) + 1))
    return float(max(curve[MIN_AFTER_S - 1 :].max(initial=0) for curve in curves))


def fit_segmentation_model(
    clips: Sequence[Clip], features: Features, cache_directory: Path, runner: TaskRunner
) -> SegmentationModel:
    """Fit the kind classifier and the novelty model on clips of music, speech and, optionally, noise."""
    clips = [clip for clip in clips if clip.kind != "silence"]
    clips, windows = extraction.extract_features(
        clips, features, partial(extraction.sample_window_vectors, KIND_WINDOW_S), cache_directory, runner
    )
    kind_indexes = np.repeat([KINDS.index(clip.kind) for clip in clips], [len(vectors) for vectors in windows])
    forest = ExtraTreesClassifier(40, min_samples_leaf=2, class_weight="balanced", random_state=0)
    kind_learner = LabelPowerset(forest).fit(np.concatenate(windows), np.eye(SILENCE, dtype=int)[kind_indexes])
    music_clips = [clip for clip in clips if clip.kind == "music"]
    _, tracks = extraction.extract_features(music_clips, features, _get_audible_means, cache_directory, runner)
    tracks = [track for track in tracks if len(track) >= MIN_TRACK_S]
    if len(tracks) < 2:
        raise DataError(
            f"fitting the boundary model needs at least 2 music clips of {MIN_TRACK_S} s or more,"
            f" and there are {len(tracks)}"
        )
    contrast = fit_contrast(tracks)
    threshold = np.quantile([_compute_peak_novelty(track @ contrast) for track in tracks], NOVELTY_QUANTILE)
    return SegmentationModel(kind_learner.predictor_, KIND_WINDOW_S, NoveltyModel(contrast, float(threshold)))


def fit_model(
    name: str,
    dataset: Dataset,
    table: FeatureTable,
    features: Features | None,
    window_s: int | None,
    learner: str,
    ensemble_options: EnsembleOptions,
    builder: FeatureTableBuilder,
    auxiliary_tables: Sequence[AuxiliaryTable] = (),
) -> Model | TableModel:
    """Fit `learner` on `table`, which was built from `dataset` with `features` and `window_s`.

    The model reuses the bundled segmentation model, which was trained on far more speech than most data sets contain.
    The exception is handcrafted features on a data set with speech: that model fits its own, and needs no encoder.
    """
    if len(table.features) < 2 or not ((table.targets == 1).any(axis=0) & (table.targets == 0).any(axis=0)).any():
        raise DataError(
            f"{table.name}: every clip has the same genres, so there is nothing to learn;"
            f" add other music{dataset.label_hint}"
        )
    track_ids = folds.assign_groups(table.clips, "random")
    warn_of_rare_labels(table, track_ids, MIN_RELIABLE_TRACK_COUNT, "tracks", builder.runner)
    auxiliary_data = [auxiliary.to_guest() for auxiliary in auxiliary_tables]
    group_ids = folds.assign_groups(table.clips, INNER_SPLIT)
    with threadpool_limits(1):
        classifier = fit_classifier(learner, table, group_ids, ensemble_options, auxiliary_data)
    metadata = {"learner": learner, "data": f"{table.name}, {len(table.features)} rows", "streamgenre": __version__}
    classifier = replace(classifier, name=name, metadata=metadata)
    model_fields = {field.name: getattr(classifier, field.name) for field in fields(classifier)}
    if features is None:
        return TableModel(**model_fields, columns=table.columns)
    model_fields["window_s"] = window_s or DEFAULT_WINDOW_S
    if features.encoder:
        segmentation = load_model().segmentation
    elif any(clip.kind == "speech" for clip in dataset.clips):
        segmentation = fit_segmentation_model(dataset.clips, features, builder.cache_directory, builder.runner)
    else:
        bundled_model = load_model()
        features = replace(features, encoder=bundled_model.features.encoder)
        model_fields["genre_predictor"] = ColumnSlicePredictor(
            classifier.genre_predictor, features.encoder_width, features.width
        )
        return Model(**model_fields, features=features, segmentation=bundled_model.segmentation)
    model_fields["background"] = sample_background(classifier, table.features)
    return Model(**model_fields, features=features, segmentation=segmentation)


def train_model(
    name: str,
    dataset: Dataset,
    builder: FeatureTableBuilder,
    *,
    learner: str = DEFAULT_LEARNER,
    ensemble_options: EnsembleOptions | None = None,
    feature_preset: str | None = None,
    frame_size: int | None = None,
    window_s: int | None = None,
    auxiliary_datasets: Sequence[Dataset] = (),
    genre_mapping: Mapping[str, str] | None = None,
) -> TrainingResult:
    """Extract the features of `dataset`, and fit a model called `name` on them.

    `feature_preset`, `frame_size` (samples) and `window_s` are as in `extraction.select_features`. Without `window_s`,
    each clip is one row. `auxiliary_datasets` and `genre_mapping` are as in `build_auxiliary_tables`.
    """
    features = extraction.select_features(dataset, feature_preset, frame_size, window_s)
    table = builder(dataset, features, window_s)
    auxiliary_tables = build_auxiliary_tables(
        table, auxiliary_datasets, genre_mapping or {}, builder, features, window_s
    )
    ensemble_options = ensemble_options or EnsembleOptions()
    model = fit_model(name, dataset, table, features, window_s, learner, ensemble_options, builder, auxiliary_tables)
    # The kinds' rates belong to the bundled segmentation model. Without them, the genres' rates bound no share.
    if (
        isinstance(model, Model)
        and model.segmentation is load_model().segmentation
        and (rates := load_model().error_rates)
    ):
        plan = CrossValidationPlan((learner,), ensemble_options, FOLD_COUNT)
        genre_counts = cross_validate_genre_errors(table, plan, builder.runner, auxiliary_tables)
        model = replace(model, error_rates=replace(rates, genres=genre_counts))
    return TrainingResult(model, len(set(table.clips)))
