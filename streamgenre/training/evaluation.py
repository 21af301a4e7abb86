"""Evaluates learners or a fitted model on a data set, or a model on a recording with a ground-truth timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from streamgenre.errors import ConfigError, DataError
from streamgenre.labelling import label
from streamgenre.model.model import Model, TableModel
from streamgenre.training.auxiliary import build_auxiliary_tables
from streamgenre.training.cross_validation import CrossValidationPlan, cross_validate
from streamgenre.training.datasets.base import Dataset
from streamgenre.training.extraction import select_features
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.report import Evaluation, format_method
from streamgenre.training.results import score_model
from streamgenre.training.segmentation_metrics import TimelineScore, read_timeline


def _list_sweep_values(values: Sequence[int]) -> list[int | None]:
    """Return the distinct `values` in order, or [None], which selects the default, if there are none."""
    return list(dict.fromkeys(values)) or [None]


def evaluate_learners(
    dataset: Dataset,
    builder: FeatureTableBuilder,
    plan: CrossValidationPlan,
    *,
    feature_preset: str | None = None,
    frame_sizes: Sequence[int] = (),
    windows_s: Sequence[int] = (),
    auxiliary_datasets: Sequence[Dataset] = (),
    genre_mapping: Mapping[str, str] | None = None,
) -> Evaluation:
    """Cross-validate `plan.learners` at each combination of `frame_sizes` (samples) and `windows_s`.

    An empty sequence selects the default: see `select_features`. Without `windows_s`, each clip is one row.
    `auxiliary_datasets` and `genre_mapping` are as in `build_auxiliary_tables`.
    """
    results = []
    for frame_size, window_s in product(_list_sweep_values(frame_sizes), _list_sweep_values(windows_s)):
        features = select_features(dataset, feature_preset, frame_size, window_s)
        table = builder(dataset, features, window_s)
        auxiliary_tables = build_auxiliary_tables(
            table, auxiliary_datasets, genre_mapping or {}, builder, features, window_s
        )
        settings = {name: value for name, value in (("frame_size", frame_size), ("window_s", window_s)) if value}
        for result in cross_validate(table, plan, builder.runner, auxiliary_tables):
            results.append(replace(result, settings=settings))
    mappings = {auxiliary.table.name: auxiliary.mapping for auxiliary in auxiliary_tables}
    return Evaluation(format_method(plan.fold_count, results), [table.compute_statistics()], results, mappings)


def evaluate_model(
    model: Model | TableModel, dataset: Dataset, builder: FeatureTableBuilder, *, require_labels: bool = True
) -> Evaluation:
    """Score `model` on the labels that it shares with `dataset`.

    Without `require_labels`, unlabelled clips get predictions too, and it is no error if no label is shared.
    """
    if dataset.columns != (model.columns if isinstance(model, TableModel) else ()):
        raise ConfigError(f"{dataset.name} does not have the features that {model.name} was trained on")
    features = model.features if isinstance(model, Model) else None
    table = replace(builder, require_labels=require_labels)(dataset, features)
    result = score_model(model, table)
    if require_labels and not result.per_label:
        raise DataError(f"{table.name} has none of the model's labels{dataset.label_hint}")
    datasets = [table.compute_statistics()] if result.metrics else []
    return Evaluation(f"Scores of the model {model.name}.", datasets, [result])


def evaluate_timeline(model: Model, recording_path: Path, timeline_path: Path) -> dict[str, float | None]:
    """Label a recording, and return its segmentation metrics against the ground-truth table at `timeline_path`."""
    score = TimelineScore()
    timeline = read_timeline(timeline_path, model.labels)
    score.add_recording(timeline, label(recording_path, model, windows=True), model.taxonomy)
    return score.compute_metrics()
