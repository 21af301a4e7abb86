"""The thesis's 15 metrics as Mulan now defines them, the AcousticBrainz task's 18, and the top-1 genre's metrics.

`targets` is (rows, labels) of 1, 0 and UNKNOWN. An unknown label is excluded from every count.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.genres import Taxonomy, get_top_level_genre, select_leaf_genres
from streamgenre.learners import UNKNOWN
from streamgenre.model.model import Classifier
from streamgenre.model.predictors import Prediction

TOP1_METRICS = ("first_genre_right", "share_error", "surer_half_right", "genres_per_set")
LOWER_IS_BETTER = ("hamming_loss", "coverage", "one_error", "ranking_loss", "share_error", "genres_per_set")

Confusion = dict[str, dict[str, int]]
"""Clip counts by true genre, then by top-1 genre."""


class ClipPrediction(NamedTuple):
    """The prediction for one clip."""

    genres: list[str]
    """In descending order of score. It may be empty."""
    top1_genre: str
    """The top-level genre of `genres[0]`, or the one with the highest score if `genres` is empty."""
    confidence: float


def _divide_or_default(numerator: Floats | Ints, denominator: Floats | Ints, default: Bools | float = 0.0) -> Floats:
    return np.where(denominator > 0, numerator / np.maximum(denominator, 1e-300), default)


def _compute_set_metrics(is_true: Bools, predicted: Bools, axis: int | None) -> dict[str, Floats]:
    """Return precision, recall and F1. All are 1 if both sets are empty; any other zero denominator gives 0."""
    true_positive_counts = (is_true & predicted).sum(axis)
    true_counts = is_true.sum(axis)
    predicted_counts = predicted.sum(axis)
    is_empty = true_counts + predicted_counts == 0
    return {
        "precision": _divide_or_default(true_positive_counts, predicted_counts, is_empty),
        "recall": _divide_or_default(true_positive_counts, true_counts, is_empty),
        "f1": _divide_or_default(2 * true_positive_counts, true_counts + predicted_counts, is_empty),
    }


def _compute_ranking_metrics(targets: Ints, scores: Floats) -> dict[str, float]:
    """Return the ranking metrics. Among equal scores the later label ranks first, as in Mulan."""
    order = np.argsort(np.where(targets == UNKNOWN, -np.inf, scores), axis=1, kind="stable")[:, ::-1]
    is_relevant = np.take_along_axis(targets == 1, order, axis=1)
    ranks = np.arange(1, targets.shape[1] + 1)
    cumulative_hits = is_relevant.cumsum(axis=1)
    positive_counts, negative_counts = is_relevant.sum(axis=1), (targets == 0).sum(axis=1)
    precisions = _divide_or_default((is_relevant * cumulative_hits / ranks).sum(axis=1), positive_counts)
    inversion_counts = (is_relevant * (ranks - cumulative_hits)).sum(axis=1)
    return {
        "average_precision": float(_divide_or_default(precisions.sum(), (positive_counts > 0).sum())),
        "coverage": float((is_relevant * (ranks - 1)).max(axis=1).mean()),
        "one_error": float((~is_relevant[:, 0]).mean()),
        "ranking_loss": float(_divide_or_default(inversion_counts, positive_counts * negative_counts).mean()),
    }


def compute_metrics(targets: Ints, prediction: Prediction) -> dict[str, float]:
    """Return Mulan's 15 example-based, label-based and ranking metrics."""
    is_known = targets != UNKNOWN
    is_true, predicted = targets == 1, prediction.predicted & is_known
    jaccard_indexes = _divide_or_default((is_true & predicted).sum(axis=1), (is_true | predicted).sum(axis=1), 1.0)
    metrics = {
        "hamming_loss": float((is_true != predicted).sum() / is_known.sum()),
        "example_accuracy": float(jaccard_indexes.mean()),
    }
    for average, axis in (("example", 1), ("micro", None), ("macro", 0)):
        for name, values in _compute_set_metrics(is_true, predicted, axis).items():
            metrics[f"{average}_{name}"] = float(values.mean())
    return metrics | _compute_ranking_metrics(targets, prediction.scores)


def compute_label_metrics(targets: Ints, prediction: Prediction) -> list[dict[str, float | None]]:
    """Return each label's metrics. ROC-AUC and average precision are None for a label that is never or always true."""
    label_metrics = []
    for label_targets, scores, predicted in zip(targets.T, prediction.scores.T, prediction.predicted.T, strict=True):
        is_known = label_targets != UNKNOWN
        is_true, scores = label_targets[is_known] == 1, scores[is_known]
        has_both_classes = is_true.any() and not is_true.all()
        label_metrics.append(
            {
                "clips": int(is_true.sum()),
                "roc_auc": float(roc_auc_score(is_true, scores)) if has_both_classes else None,
                "average_precision": float(average_precision_score(is_true, scores)) if has_both_classes else None,
            }
            | {name: float(value) for name, value in _compute_set_metrics(is_true, predicted[is_known], None).items()}
        )
    return label_metrics


def compute_task_metrics(targets: Ints, predicted: Bools, is_subgenre: Bools) -> dict[str, float]:
    """Return the AcousticBrainz task's precision, recall and F1, per track and per label, for three label subsets."""
    metrics = {}
    for subset, columns in (("all", np.ones_like(is_subgenre)), ("genre", ~is_subgenre), ("subgenre", is_subgenre)):
        is_true, is_predicted = (targets == 1)[:, columns], (predicted & (targets != UNKNOWN))[:, columns]
        for unit, axis in (("track", 1), ("label", 0)):
            for name, values in _compute_set_metrics(is_true, is_predicted, axis).items():
                is_counted = is_true.any(axis=axis)
                if (unit, subset, name) == ("track", "all", "precision"):
                    is_counted &= is_predicted.any(axis=axis)
                mean = _divide_or_default(values[is_counted].round(4).sum(), is_counted.sum())
                metrics[f"{unit}_{subset}_{name}"] = float(mean)
    return metrics


def build_clip_predictions(model: Classifier, prediction: Prediction) -> list[ClipPrediction]:
    """Return the genres and the confidence that events would carry for `prediction`, a result of `model.predict`."""
    best_columns = np.where(model.is_top_level, prediction.scores, -np.inf).argmax(axis=1).tolist()
    return [
        ClipPrediction(
            genres,
            get_top_level_genre(genres[0], model.taxonomy) if genres else model.labels[column],
            confidence or 0.0,
        )
        for (genres, _, confidence), column in zip(model.decode_prediction(prediction), best_columns, strict=True)
    ]


def predict_clips(model: Classifier, features: Floats) -> list[ClipPrediction]:
    """Return the genres and the confidence that events would carry for each row of `features`."""
    return build_clip_predictions(model, model.predict(features))


def _pair_labelled_clips(
    true_genres: Sequence[str | None], predictions: Sequence[ClipPrediction]
) -> list[tuple[str, ClipPrediction]]:
    return [(genre, prediction) for genre, prediction in zip(true_genres, predictions, strict=True) if genre]


def compute_confusion(true_genres: Sequence[str | None], predictions: Sequence[ClipPrediction]) -> Confusion:
    pairs = _pair_labelled_clips(true_genres, predictions)
    counts = Counter((true_genre, prediction.top1_genre) for true_genre, prediction in pairs)
    confusion: Confusion = {}
    for (true_genre, top1_genre), count in sorted(counts.items()):
        confusion.setdefault(true_genre, {})[top1_genre] = count
    return confusion


def compute_top1_metrics(
    true_genres: Sequence[str | None], predictions: Sequence[ClipPrediction], taxonomy: Taxonomy
) -> dict[str, float]:
    """Return TOP1_METRICS, with equal weight for every genre. `true_genres` has each clip's only genre, or None."""
    set_sizes = (len(select_leaf_genres(prediction.genres, taxonomy)) for prediction in predictions)
    metrics = {"genres_per_set": fmean(set_sizes)}
    pairs = sorted(_pair_labelled_clips(true_genres, predictions), key=lambda pair: -pair[1].confidence)
    if not pairs:
        return metrics
    clip_counts = Counter(true_genre for true_genre, _ in pairs)
    weights = np.array([1 / clip_counts[true_genre] / len(clip_counts) for true_genre, _ in pairs])
    is_correct = np.array([true_genre == prediction.top1_genre for true_genre, prediction in pairs])
    is_confident_half = np.cumsum(weights) - weights < 0.5 - 1e-9
    share_errors = dict.fromkeys(clip_counts, -1 / len(clip_counts))
    for (_, prediction), weight in zip(pairs, weights.tolist(), strict=True):
        share_errors[prediction.top1_genre] = share_errors.get(prediction.top1_genre, 0) + weight
    return {
        "first_genre_right": float(np.average(is_correct, weights=weights)),
        "share_error": sum(map(abs, share_errors.values())) / 2,
        "surer_half_right": float(np.average(is_correct[is_confident_half], weights=weights[is_confident_half])),
    } | metrics
