"""Cross-validates learners."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Ints
from streamgenre.model.meta_predictors import substitute_labels
from streamgenre.model.predictors import Prediction
from streamgenre.training import folds
from streamgenre.training.auxiliary import AuxiliaryTable
from streamgenre.training.classifier import INNER_SPLIT, fit_classifier
from streamgenre.training.datasets.base import format_examples
from streamgenre.training.feature_table import FeatureTable
from streamgenre.training.metrics import ClipPrediction, build_clip_predictions
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.registry import DEFAULT_LEARNER, THESIS_ENSEMBLES, EnsembleOptions, get_ancestor_columns
from streamgenre.training.results import EvaluationResult, build_result

MAX_LISTED_LABEL_COUNT = 20


@dataclass(frozen=True)
class CrossValidationPlan:
    """The learners to cross-validate, and the assignment of clips to folds."""

    learners: tuple[str, ...] = (DEFAULT_LEARNER,)
    ensemble_options: EnsembleOptions = field(default_factory=EnsembleOptions)
    fold_count: int = 10
    split: str = "artist"
    """A key of `folds.GROUP_NAMES`."""
    seed: int = 0


class HeldOutPredictions(NamedTuple):
    """One learner's output for rows that it was not fitted on."""

    prediction: Prediction
    clip_predictions: list[ClipPrediction]
    cpu_s: float


def warn_of_rare_labels(
    table: FeatureTable, group_ids: Ints, min_group_count: int, unit: str, runner: TaskRunner
) -> None:
    """Report the labels that occur in fewer than `min_group_count` groups. `unit` is the plural noun for the groups."""
    group_counts = {
        label: len(set(group_ids[column == 1])) for label, column in zip(table.labels, table.targets.T, strict=True)
    }
    if rare_labels := [f"{label} ({count})" for label, count in group_counts.items() if count < min_group_count]:
        label_list = format_examples(rare_labels, MAX_LISTED_LABEL_COUNT)
        runner.notify(f"labels with examples from fewer than {min_group_count} {unit} are unreliable: {label_list}")


def _run_fold(
    learner_names: Sequence[str],
    table: FeatureTable,
    test_rows: Ints,
    inner_group_ids: Ints,
    plan: CrossValidationPlan,
    auxiliary_tables: Sequence[AuxiliaryTable],
) -> list[HeldOutPredictions]:
    """Fit each learner as `train` does, on the rows not in `test_rows`, and predict `test_rows` as serving does."""
    training_table = replace(
        table,
        clips=[],
        features=np.delete(table.features, test_rows, axis=0),
        targets=np.delete(table.targets, test_rows, axis=0),
    )
    auxiliary_data = [
        auxiliary.to_guest([table.clips[row] for row in test_rows], plan.split) for auxiliary in auxiliary_tables
    ]
    results = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = temporary_directory if len(learner_names) > 1 else None
        for name in learner_names:
            start_cpu_s = time.process_time()
            classifier = fit_classifier(
                name, training_table, inner_group_ids, plan.ensemble_options, auxiliary_data, cache_directory
            )
            prediction = classifier.predict(table.features[test_rows])
            clip_predictions = build_clip_predictions(classifier, prediction)
            results.append(HeldOutPredictions(prediction, clip_predictions, time.process_time() - start_cpu_s))
    return results


def _batch_learners(learner_names: Sequence[str]) -> list[list[str]]:
    """Return the learners of each task. Ensembles that differ only in their rule share a task and its members."""
    ensembles = [name for name in learner_names if name in THESIS_ENSEMBLES]
    batches = [[name] for name in learner_names if name not in ensembles]
    return [*batches, ensembles] if ensembles else batches


def _substitute_targets(table: FeatureTable, depth: int) -> FeatureTable:
    """Replace each true label with its ancestor at `depth`. As in the thesis, the emptied columns remain."""
    ancestor_columns = np.array(get_ancestor_columns(table.labels, table.taxonomy, depth))
    is_true = substitute_labels(
        Prediction(np.zeros(table.targets.shape), table.targets == 1), ancestor_columns
    ).predicted
    is_within_depth = ancestor_columns == np.arange(len(ancestor_columns))
    return replace(table, targets=np.select([is_true, is_within_depth], [1, table.targets], 0))


def predict_out_of_fold(
    table: FeatureTable,
    fold_ids: Ints,
    plan: CrossValidationPlan,
    runner: TaskRunner,
    auxiliary_tables: Sequence[AuxiliaryTable] = (),
) -> dict[str, HeldOutPredictions]:
    """Return each of `plan.learners`' predictions for every row, from the fit that left out the row's fold."""
    # Only a cross-source vote needs the clips, and they are slow to pickle.
    task_table = table if auxiliary_tables else replace(table, clips=[])
    inner_group_ids = [
        folds.assign_groups(list(compress(table.clips, fold_ids != index)), INNER_SPLIT)
        for index in range(plan.fold_count)
    ]
    tasks = [
        (names, task_table, np.flatnonzero(fold_ids == index), inner_group_ids[index], plan, auxiliary_tables)
        for names in _batch_learners(plan.learners)
        for index in range(plan.fold_count)
    ]
    shape = table.targets.shape
    predictions = {name: Prediction(np.zeros(shape), np.zeros(shape, bool)) for name in plan.learners}
    predictions_by_row: dict[str, dict[int, ClipPrediction]] = {name: {} for name in plan.learners}
    cpu_s = dict.fromkeys(plan.learners, 0.0)
    task_results = runner.run_tasks("Folds", _run_fold, tasks)
    for (names, _, test_rows, *_), fold_results in zip(tasks, task_results, strict=True):
        for name, fold_result in zip(names, fold_results, strict=True):
            predictions[name].scores[test_rows] = fold_result.prediction.scores
            predictions[name].predicted[test_rows] = fold_result.prediction.predicted
            predictions_by_row[name].update(zip(test_rows.tolist(), fold_result.clip_predictions, strict=True))
            cpu_s[name] += fold_result.cpu_s
    return {
        name: HeldOutPredictions(
            prediction, [predictions_by_row[name][row] for row in range(len(fold_ids))], cpu_s[name]
        )
        for name, prediction in predictions.items()
    }


def cross_validate(
    table: FeatureTable, plan: CrossValidationPlan, runner: TaskRunner, auxiliary_tables: Sequence[AuxiliaryTable] = ()
) -> list[EvaluationResult]:
    """Return one result for each of `plan.learners`."""
    grouping = folds.describe_grouping(table.clips, plan.split)
    grouping.require_groups(plan.fold_count)
    group_ids = folds.assign_groups(table.clips, plan.split)
    fold_ids = folds.assign_folds(group_ids, plan.fold_count, plan.split, plan.seed)
    warn_of_rare_labels(table, group_ids, plan.fold_count, grouping.unit, runner)
    true_genres = table.get_single_genres()
    held_out = predict_out_of_fold(table, fold_ids, plan, runner, auxiliary_tables)
    results = []
    for name, (prediction, clip_predictions, cpu_s) in held_out.items():
        scored_table = _substitute_targets(table, plan.ensemble_options.depth) if name.startswith("hls-") else table
        result = build_result(name, scored_table, prediction, fold_ids, true_genres, clip_predictions, cpu_s)
        results.append(replace(result, grouping=grouping))
    return results
