"""Fine-tunes a model on a few examples, and cross-validates the gain.

The log score of each genre that has examples gets a small linear shift. The shift is fitted to classify the examples
correctly, while the model's background vectors of the other genres keep their predictions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from threadpoolctl import threadpool_limits

from streamgenre import __version__
from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.errors import ConfigError, DataError
from streamgenre.genres import (
    DEFAULT_TAXONOMY,
    find_label,
    format_suggestion,
    get_lineage,
    get_top_level_genre,
    normalize_label,
    respell_taxonomy,
    restrict_taxonomy,
)
from streamgenre.learners import UNKNOWN
from streamgenre.learners.single_label import invert_spread
from streamgenre.model.meta_predictors import (
    NO_PARENT,
    FineTunedPredictor,
    LabelSelector,
    ThresholdPredictor,
    compute_conditional_log_scores,
)
from streamgenre.model.model import Classifier, Model
from streamgenre.model.predictors import Predictor
from streamgenre.model.scorers import LinearScorer
from streamgenre.training import folds
from streamgenre.training.datasets.base import Dataset
from streamgenre.training.feature_table import FeatureTable, FeatureTableBuilder, build_target_matrix
from streamgenre.training.folds import Grouping
from streamgenre.training.metrics import ClipPrediction, predict_clips
from streamgenre.training.results import map_to_model_labels

MAX_BACKGROUND_ROWS_PER_GENRE = 40
INVERSE_TEMPERATURE = 1.5
"""Multiplies the log scores before the softmax."""
BACKGROUND_INVERSE_TEMPERATURE = 3.0
"""Makes the background's targets sharper than the model's scores, so that narrow margins are preserved."""
L2_PENALTY = 1.5
FROZEN_BACKGROUND_WEIGHT = 1.5
TUNED_BACKGROUND_WEIGHT = 0.5
"""The weight of the background of a genre without and with examples, relative to one genre's examples."""
NEW_LABEL_WEIGHT = 5.0
"""Multiplies the weight of a new label's examples, since the background contains its music under other labels."""
NEW_LABEL_LOG_OFFSET = 2.5
"""A new label's initial log score is this far below the median top-1 log score, or below its parent's."""
MIN_TRAINING_ACCURACY = 0.15
"""A class with a lower accuracy on its examples is refitted at REFIT_WEIGHT_FACTOR times the weight."""
REFIT_WEIGHT_FACTOR = 5.0
MIN_REFIT_EXAMPLE_COUNT = 3
"""One or two examples that remain misclassified are likely to be mislabelled."""
MAX_FIT_COUNT = 4
MIN_SUBGENRE_RATIO = 0.6
"""The fraction of its parent's score at which a subgenre is predicted."""
MASKED_LOG_SCORE = -50.0
"""Excludes a class from the softmax."""
MAX_FOLD_COUNT = 5

AnyClassifier = TypeVar("AnyClassifier", bound=Classifier)


class _SoftmaxInputs(NamedTuple):
    """Rows for one softmax, whose classes are the top-level genres, or a subgenre and its best competitor."""

    features: Floats
    log_scores: Floats
    """(rows, classes), from the base model."""


class LabelGain(NamedTuple):
    """The top-1 accuracy on one label's examples. A subgenre must also be in the predicted set."""

    label: str
    example_count: int
    accuracy_before: float
    accuracy_after: float


@dataclass(frozen=True)
class FineTuningGains:
    """The accuracy on held-out examples, before and after fine-tuning on the other examples."""

    fold_count: int
    grouping: Grouping
    labels: list[LabelGain]
    background_retention: float | None
    """The fraction of the background, in genres without examples, whose top-1 genre does not change."""

    @property
    def accuracy_before(self) -> float:
        return fmean(gain.accuracy_before for gain in self.labels)

    @property
    def accuracy_after(self) -> float:
        return fmean(gain.accuracy_after for gain in self.labels)


class FineTuningResult(NamedTuple):
    """A fine-tuned model, and the gains that were measured for it."""

    model: Model
    gains: FineTuningGains | None
    """None if the examples are all of one track."""


def sample_background(model: Classifier, features: Floats) -> Floats:
    """Return up to MAX_BACKGROUND_ROWS_PER_GENRE random rows of `features` for each top-1 genre, as float16."""
    shuffled_rows = features[np.random.default_rng(0).permutation(len(features))]
    top1_genres = np.array([prediction.top1_genre for prediction in predict_clips(model, shuffled_rows)])
    samples = [shuffled_rows[top1_genres == genre][:MAX_BACKGROUND_ROWS_PER_GENRE] for genre in np.unique(top1_genres)]
    return np.concatenate(samples, dtype=np.float16)


def build_training_examples(model: Classifier, table: FeatureTable) -> FeatureTable:
    """Return `table` with the labels of the fine-tuned model: those of `model`, then the new ones.

    A new subgenre becomes a direct child of its top-level genre, since a genre set has one level of subgenres.
    """
    table = map_to_model_labels(table, model)
    labels = (*model.labels, *(label for label in table.labels if label not in model.labels))
    parents = restrict_taxonomy(respell_taxonomy(DEFAULT_TAXONOMY, labels), labels) | table.taxonomy
    parents = {child: parent for child, parent in parents.items() if child not in model.labels} | model.taxonomy
    taxonomy = {child: get_top_level_genre(child, parents) for child in parents} | model.taxonomy
    selected_labels = {name for label in table.labels for name in get_lineage(label, taxonomy)}
    is_excluded = np.array([label not in selected_labels for label in labels])
    targets = build_target_matrix(table.clips, labels, taxonomy)
    targets[(targets == 1) & is_excluded] = 0
    table = replace(table, targets=targets, labels=labels, taxonomy=taxonomy)
    return table.select_rows((targets == 1).any(axis=1))


def _compute_logits(features: Floats, base_logits: Floats, coefficients: Floats, is_tuned: Bools) -> Floats:
    logits = base_logits.copy()
    logits[:, is_tuned] += features @ coefficients.reshape(features.shape[1], -1)
    return logits


def _minimize_cross_entropy(
    features: Floats, base_logits: Floats, targets: Floats, row_weights: Floats, is_tuned: Bools
) -> Floats:
    """Return the (features, tuned classes) coefficients that shift the softmax of `base_logits` towards `targets`."""

    def compute_loss_and_gradient(coefficients: Floats) -> tuple[float, Floats]:
        log_probabilities = log_softmax(_compute_logits(features, base_logits, coefficients, is_tuned), axis=1)
        errors = row_weights[:, None] * (np.exp(log_probabilities) - targets)
        loss = L2_PENALTY / 2 * coefficients @ coefficients - row_weights @ (targets * log_probabilities).sum(axis=1)
        return float(loss), L2_PENALTY * coefficients + (features.T @ errors[:, is_tuned]).ravel()

    initial_coefficients = np.zeros(features.shape[1] * is_tuned.sum())
    result = minimize(compute_loss_and_gradient, initial_coefficients, jac=True, method="L-BFGS-B", tol=1e-6)
    return np.asarray(result.x.reshape(features.shape[1], -1))


def _fit_shift(
    examples: _SoftmaxInputs, targets: Ints, background: _SoftmaxInputs, is_tuned: Bools, is_new: Bools
) -> LinearScorer:
    """Fit the shift of the log scores of the classes in `is_tuned`. `targets` is (examples, classes)."""
    is_true = targets == 1
    example_targets = is_true / is_true.sum(axis=1, keepdims=True)
    mean_class_size = len(is_true) / is_true.any(axis=0).sum()
    class_weights = mean_class_size / np.maximum(example_targets.sum(axis=0), mean_class_size / 3)
    class_weights[is_new] *= NEW_LABEL_WEIGHT
    is_masked = (targets == UNKNOWN) & (targets == 0).any(axis=1, keepdims=True)
    example_log_scores = np.where(is_masked, MASKED_LOG_SCORE, examples.log_scores)
    base_logits = INVERSE_TEMPERATURE * np.vstack([example_log_scores, background.log_scores])

    background_classes = background.log_scores.argmax(axis=1)
    background_counts = np.maximum(np.bincount(background_classes, minlength=len(is_tuned)), 5)
    relative_weights = np.where(is_tuned, TUNED_BACKGROUND_WEIGHT, FROZEN_BACKGROUND_WEIGHT)
    background_weights = (mean_class_size * relative_weights / background_counts)[background_classes]
    background_targets = softmax(BACKGROUND_INVERSE_TEMPERATURE * background.log_scores, axis=1)
    soft_targets = np.vstack([example_targets, background_targets])

    features = np.vstack([examples.features, background.features])
    mean = features.mean(axis=0)
    scale = invert_spread(features.std(axis=0)) / np.sqrt(features.shape[1])
    design_matrix = np.c_[(features - mean) * scale, np.ones(len(features))]
    class_sizes = is_true.sum(axis=0)
    for _ in range(MAX_FIT_COUNT):
        row_weights = np.r_[example_targets @ class_weights, background_weights]
        coefficients = _minimize_cross_entropy(design_matrix, base_logits, soft_targets, row_weights, is_tuned)
        logits = _compute_logits(design_matrix, base_logits, coefficients, is_tuned)[: len(is_true)]
        is_correct = is_true[np.arange(len(is_true)), logits.argmax(axis=1)]
        is_underfitted = is_true[is_correct].sum(axis=0) < class_sizes * MIN_TRAINING_ACCURACY
        needs_refit = is_underfitted & (class_sizes >= MIN_REFIT_EXAMPLE_COUNT)
        if not needs_refit.any():
            break
        class_weights[needs_refit] *= REFIT_WEIGHT_FACTOR
    slopes = scale[:, None] * coefficients[:-1] / INVERSE_TEMPERATURE
    return LinearScorer(slopes, coefficients[-1] / INVERSE_TEMPERATURE - mean @ slopes)


def _build_subgenre_inputs(features: Floats, log_scores: Floats, child: int, parents: Ints) -> _SoftmaxInputs:
    """Pair the subgenre `child` with the score that it must exceed: MIN_SUBGENRE_RATIO, or its best sibling's."""
    is_sibling = (parents == parents[child]) & (np.arange(len(parents)) != child)
    competitor_log_scores = log_scores[:, is_sibling].max(axis=1, initial=np.log(MIN_SUBGENRE_RATIO))
    return _SoftmaxInputs(features, np.c_[log_scores[:, child], competitor_log_scores])


def _apply_shift(predictor: Predictor, shift: LinearScorer, parents: Ints) -> Predictor:
    """Insert `shift` before the label selection of `predictor`. A learner's built-in rule becomes a LabelSelector."""
    if not isinstance(predictor, LabelSelector | ThresholdPredictor):
        predictor = LabelSelector(
            predictor,
            parents,
            np.zeros(len(parents)),
            min_score_ratio=0.6,
            min_subgenre_ratio=MIN_SUBGENRE_RATIO,
            max_genre_count=3,
        )
    fine_tuned_predictor = FineTunedPredictor(predictor.inner, shift, parents)
    new_label_count = len(parents) - len(predictor.thresholds)
    thresholds = np.pad(predictor.thresholds, (0, new_label_count), "minimum")
    if isinstance(predictor, LabelSelector):
        return replace(predictor, inner=fine_tuned_predictor, parents=parents, thresholds=thresholds)
    return ThresholdPredictor(fine_tuned_predictor, thresholds, predictor.max_label_count + new_label_count)


def _get_background(model: Classifier, table: FeatureTable) -> Floats:
    return table.features[:0] if model.background is None else model.background.astype(float)


def fine_tune(model: AnyClassifier, table: FeatureTable) -> AnyClassifier:
    """Return `model` fine-tuned on `table`, a result of `build_training_examples`."""
    columns = {label: column for column, label in enumerate(table.labels)}
    parents = np.array([columns.get(table.taxonomy.get(label, ""), NO_PARENT) for label in table.labels])
    is_top_level = parents == NO_PARENT
    is_new = np.arange(len(parents)) >= len(model.labels)
    has_examples = (table.targets == 1).any(axis=0)
    background = _get_background(model, table)

    features = np.vstack([table.features, background])
    log_scores = compute_conditional_log_scores(model.genre_predictor(features).scores, parents)
    median_top1_log_score = np.median(log_scores[:, is_top_level & ~is_new].max(axis=1))
    bias = np.select(
        [is_new & is_top_level, is_new], [median_top1_log_score - NEW_LABEL_LOG_OFFSET, -NEW_LABEL_LOG_OFFSET], 0.0
    )
    example_log_scores, background_log_scores = np.split(log_scores + bias, [len(table.features)])
    slopes = np.zeros((features.shape[1], len(parents)))

    shift = _fit_shift(
        _SoftmaxInputs(table.features, example_log_scores[:, is_top_level]),
        table.targets[:, is_top_level],
        _SoftmaxInputs(background, background_log_scores[:, is_top_level]),
        has_examples[is_top_level],
        is_new[is_top_level],
    )
    slopes[:, is_top_level & has_examples] = shift.weights
    bias[is_top_level & has_examples] += shift.bias

    background_top1_columns = np.where(is_top_level, background_log_scores, -np.inf).argmax(axis=1)
    for child in np.flatnonzero(has_examples & ~is_top_level).tolist():
        example_mask = (table.targets[:, parents[child]] == 1) & (table.targets[:, child] != UNKNOWN)
        background_mask = background_top1_columns == columns[get_top_level_genre(table.labels[child], table.taxonomy)]
        shift = _fit_shift(
            _build_subgenre_inputs(table.features[example_mask], example_log_scores[example_mask], child, parents),
            np.c_[table.targets[example_mask, child], 1 - table.targets[example_mask, child]],
            _build_subgenre_inputs(background[background_mask], background_log_scores[background_mask], child, parents),
            np.array([True, False]),
            np.array([is_new[child], False]),
        )
        slopes[:, [child]] = shift.weights
        bias[[child]] += shift.bias
    predictor = _apply_shift(model.genre_predictor, LinearScorer(slopes, bias), parents)
    error_rates = model.error_rates and replace(model.error_rates, genres={})  # The kinds' rates still hold.
    return replace(
        model, genre_predictor=predictor, labels=table.labels, taxonomy=table.taxonomy, error_rates=error_rates
    )


def _compute_label_accuracy(table: FeatureTable, label: str, predictions: dict[int, ClipPrediction]) -> float:
    def is_correct(row: int) -> bool:
        is_top1_true = table.targets[row, table.labels.index(predictions[row].top1_genre)] == 1
        return bool(is_top1_true) and (label not in table.taxonomy or label in predictions[row].genres)

    return fmean(map(is_correct, np.flatnonzero(table.targets[:, table.labels.index(label)] == 1).tolist()))


def _assign_stratified_folds(table: FeatureTable, group_ids: Ints, fold_count: int) -> Ints:
    """Assign groups to folds round-robin, sorted by genre, so that no fold holds out most of a genre's examples."""
    first_rows = np.unique(group_ids, return_index=True)[1]
    genre_order = np.lexsort(table.targets[first_rows].T == 1)
    return np.asarray(np.argsort(genre_order)[group_ids] % fold_count)


def measure_gains(model: Classifier, table: FeatureTable) -> FineTuningGains | None:
    """Cross-validate `fine_tune` over both `table` and the background. Return None if `table` has only one track."""
    split = "artist"
    if folds.assign_groups(table.clips, split).max() + 1 < MAX_FOLD_COUNT:
        split = "random"
    group_ids = folds.assign_groups(table.clips, split)
    fold_count = min(MAX_FOLD_COUNT, int(group_ids.max()) + 1)
    if fold_count < 2:
        return None
    fold_ids = _assign_stratified_folds(table, group_ids, fold_count)
    column_sums = (table.targets == 1).sum(axis=0).tolist()
    example_counts = {label: count for label, count in zip(table.labels, column_sums, strict=True) if count}
    tuned_genres = {get_top_level_genre(label, table.taxonomy) for label in example_counts}
    background = _get_background(model, table)
    predictions_after: dict[int, ClipPrediction] = {}
    is_retained: list[bool] = []
    for index in range(fold_count):
        is_held_out = np.arange(len(background)) % fold_count == index
        fold_model = fine_tune(
            replace(model, background=background[~is_held_out]), table.select_rows(fold_ids != index)
        )
        test_rows = np.flatnonzero(fold_ids == index)
        test_predictions = predict_clips(fold_model, table.features[test_rows])
        predictions_after.update(zip(test_rows.tolist(), test_predictions, strict=True))
        test_background = background[is_held_out]
        pairs = zip(predict_clips(model, test_background), predict_clips(fold_model, test_background), strict=True)
        is_retained += [old.top1_genre == new.top1_genre for old, new in pairs if old.top1_genre not in tuned_genres]
    predictions_before = dict(enumerate(predict_clips(model, table.features)))
    label_gains = [
        LabelGain(
            label,
            example_count,
            _compute_label_accuracy(table, label, predictions_before),
            _compute_label_accuracy(table, label, predictions_after),
        )
        for label, example_count in example_counts.items()
    ]
    grouping = folds.describe_grouping(table.clips, split)
    return FineTuningGains(fold_count, grouping, label_gains, fmean(is_retained) if is_retained else None)


def _report_label_changes(
    model: Classifier, dataset_labels: Sequence[str], examples: FeatureTable, notify: Callable[[str], None]
) -> None:
    """Report the `dataset_labels` that were resolved as aliases, and the labels that are new to `model`."""
    for label in dataset_labels:
        model_label = find_label(label, model.labels)
        if model_label and normalize_label(model_label) != normalize_label(label):
            notify(f"{label!r} is treated as an alias of the model's {model_label!r}")
    for label in examples.labels[len(model.labels) :]:
        level = f"subgenre of {examples.taxonomy[label]}" if label in examples.taxonomy else "genre"
        notify(f"{label!r} is a new {level}{format_suggestion(label, model.labels)}")


def fine_tune_model(name: str, base_model: Model, dataset: Dataset, builder: FeatureTableBuilder) -> FineTuningResult:
    """Fine-tune `base_model` on `dataset`, and cross-validate the gain. The result is a model called `name`.

    Its background is resampled from the old one and the examples, so that it can be fine-tuned again.
    """
    if dataset.columns:
        raise ConfigError(f"{dataset.name} has precomputed features, and --extend needs audio")
    table = builder(dataset, base_model.features)
    examples = build_training_examples(base_model, table)
    _report_label_changes(base_model, table.labels, examples, builder.runner.notify)
    if base_model.background is None:
        if len(np.unique(examples.targets == 1, axis=0)) < 2:
            raise DataError(f"{base_model.name} has no background vectors, so it needs examples of at least 2 genres")
        builder.runner.notify(
            f"{base_model.name} has no background vectors, so genres without examples may lose accuracy"
        )
    with threadpool_limits(1):
        gains = measure_gains(base_model, examples)
        model = fine_tune(base_model, examples)
    if base_model.background is not None:
        background = sample_background(model, np.vstack([base_model.background, examples.features]))
        model = replace(model, background=background)
    provenance = f"{base_model.name} with {examples.name} (examples: {len(examples.features)})"
    metadata = base_model.metadata | {"extends": provenance, "streamgenre": __version__}
    return FineTuningResult(replace(model, name=name, metadata=metadata), gains)
