"""The evaluation result of one learner or model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from streamgenre.arrays import Ints
from streamgenre.genres import SUBGENRE_SEPARATOR, find_label, get_lineage, get_top_level_genre, restrict_taxonomy
from streamgenre.learners import UNKNOWN
from streamgenre.model.model import Classifier
from streamgenre.model.predictors import Prediction
from streamgenre.training.datasets.base import Clip
from streamgenre.training.feature_table import FeatureTable, build_target_matrix
from streamgenre.training.folds import Grouping
from streamgenre.training.metrics import (
    ClipPrediction,
    Confusion,
    build_clip_predictions,
    compute_confusion,
    compute_label_metrics,
    compute_metrics,
    compute_task_metrics,
    compute_top1_metrics,
)
from streamgenre.training.registry import DBIS_RUNS


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one learner or model on one table, and its prediction for each row."""

    learner: str
    metrics: dict[str, float]
    """Mulan's metrics are computed per fold and averaged. All other fields are computed on the pooled folds."""
    per_label: dict[str, dict[str, float | None]]
    task_metrics: dict[str, float] | None
    confusion: Confusion
    clips: list[Clip]
    predictions: list[ClipPrediction]
    cpu_s: float
    unscored_reasons: dict[str, str]
    """For each label without an average precision, the reason."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The values of the swept parameters in this run."""
    grouping: Grouping | None = None
    """None for a model that was scored without cross-validation."""

    @property
    def mean_average_precision(self) -> float | None:
        values = [value for row in self.per_label.values() if (value := row["average_precision"]) is not None]
        return fmean(values) if values else None


def _average_fold_metrics(table: FeatureTable, prediction: Prediction, fold_ids: Ints) -> dict[str, float]:
    is_scored = (table.targets != UNKNOWN).any(axis=1)
    fold_masks = [is_scored & (fold_ids == index) for index in np.unique(fold_ids[is_scored])]
    fold_metrics = [
        compute_metrics(table.targets[mask], Prediction(prediction.scores[mask], prediction.predicted[mask]))
        for mask in fold_masks
    ]
    if not fold_metrics:
        return {}
    return {name: fmean(values[name] for values in fold_metrics) for name in fold_metrics[0]}


def build_result(
    name: str,
    table: FeatureTable,
    prediction: Prediction,
    fold_ids: Ints,
    true_genres: Sequence[str | None],
    clip_predictions: list[ClipPrediction],
    cpu_s: float,
) -> EvaluationResult:
    """Score `prediction` against `table.targets`, and `clip_predictions` against `true_genres`."""
    metrics = _average_fold_metrics(table, prediction, fold_ids)
    if metrics:
        metrics |= compute_top1_metrics(true_genres, clip_predictions, table.taxonomy)
    per_label = dict(zip(table.labels, compute_label_metrics(table.targets, prediction), strict=True))
    task_metrics = None
    if name in DBIS_RUNS or any(SUBGENRE_SEPARATOR in label for label in table.labels):
        task_metrics = compute_task_metrics(table.targets, prediction.predicted, table.is_subgenre)
    return EvaluationResult(
        learner=name,
        metrics=metrics,
        per_label=per_label,
        task_metrics=task_metrics,
        confusion=compute_confusion(true_genres, clip_predictions),
        clips=table.clips,
        predictions=clip_predictions,
        cpu_s=cpu_s,
        unscored_reasons={
            label: "no clip is without it" if row["clips"] else "no clip has it"
            for label, row in per_label.items()
            if row["average_precision"] is None
        },
    )


def map_to_model_labels(table: FeatureTable, model: Classifier) -> FeatureTable:
    """Rename the labels of `table` to their spellings in `model`, and apply the model's taxonomy to them."""
    dataset_labels = {*table.labels, *(label for clip in table.clips for label in clip.labels | clip.unknown)}
    new_names = {label: find_label(label, model.labels) or label for label in dataset_labels}
    parents = {new_names[child]: new_names[parent] for child, parent in table.taxonomy.items()}
    taxonomy = {
        child: parent
        for child, parent in parents.items()
        if child != parent and (child not in model.labels or parent in model.labels)
    } | model.taxonomy
    labels = tuple(dict.fromkeys(name for label in table.labels for name in get_lineage(new_names[label], taxonomy)))
    clips = [clip.with_renamed_labels(new_names) for clip in table.clips]
    targets = build_target_matrix(clips, labels, taxonomy)
    return replace(table, clips=clips, targets=targets, labels=labels, taxonomy=restrict_taxonomy(taxonomy, labels))


def score_model(model: Classifier, table: FeatureTable) -> EvaluationResult:
    """Score the labels that the model and the data set share. If there are none, only predict."""
    start_cpu_s = time.process_time()
    prediction = model.predict(table.features)
    table = map_to_model_labels(table, model)
    clip_predictions = [
        clip_prediction._replace(top1_genre=get_top_level_genre(clip_prediction.top1_genre, table.taxonomy))
        for clip_prediction in build_clip_predictions(model, prediction)
    ]
    common_labels = tuple(label for label in model.labels if label in table.labels)
    columns = [model.labels.index(label) for label in common_labels]
    targets = table.targets[:, [table.labels.index(label) for label in common_labels]]
    result = build_result(
        model.name,
        replace(table, targets=targets, labels=common_labels, taxonomy=model.taxonomy),
        Prediction(prediction.scores[:, columns], prediction.predicted[:, columns]),
        np.zeros(len(targets), int),
        [genre if genre in model.labels else None for genre in table.get_single_genres()],
        clip_predictions,
        time.process_time() - start_cpu_s,
    )
    dataset_only_labels = {label: "the model lacks it" for label in table.labels if label not in common_labels}
    model_only_labels = {label: "no clip has it" for label in model.labels if label not in common_labels}
    return replace(result, unscored_reasons=dataset_only_labels | result.unscored_reasons | model_only_labels)
