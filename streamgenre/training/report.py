"""Evaluation results as text tables, JSON and CSV."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from streamgenre.output.tables import TextTable
from streamgenre.training.fine_tuning import FineTuningGains
from streamgenre.training.folds import Grouping
from streamgenre.training.metrics import LOWER_IS_BETTER, TOP1_METRICS
from streamgenre.training.results import EvaluationResult

RANKING_METRIC = "average_precision"
_METRIC_GROUPS = {
    "Ranking": ("average_precision", "coverage", "one_error", "ranking_loss"),
    "First genre": TOP1_METRICS,
    "Example-based": ("hamming_loss", "example_accuracy", "example_precision", "example_recall", "example_f1"),
    "Label-based": ("micro_precision", "micro_recall", "micro_f1", "macro_precision", "macro_recall", "macro_f1"),
}
SWEEP_PARAMETERS = ("frame_size", "window_s")
_SET_METRICS = ("precision", "recall", "f1")


def format_metric_name(name: str) -> str:
    return name.replace("_", " ")


def format_result_name(result: EvaluationResult) -> str:
    return " ".join([result.learner, *(f"{name}={value}" for name, value in result.settings.items())])


def _format_grouping(grouping: Grouping) -> str:
    detail = f"; {grouping.format_clip_counts()}" if grouping.split == "mixed" else ""
    return f"{grouping.split} ({grouping.group_count} {grouping.unit}{detail})"


def format_method(fold_count: int, results: Sequence[EvaluationResult]) -> str:
    """Describe a cross-validation and the grouping that it applied. Each subset of the thesis has its own grouping."""
    descriptions = dict.fromkeys(
        _format_grouping(result.grouping) + (f" in {result.settings['subset']}" if "subset" in result.settings else "")
        for result in results
        if result.grouping
    )
    return f"{fold_count}-fold cross-validation; split: {', '.join(descriptions)}."


def group_results(
    results: Iterable[EvaluationResult], *ignored_settings: str
) -> dict[str, dict[str, list[EvaluationResult]]]:
    """Group `results` by their settings other than `ignored_settings`, formatted as a title suffix, then by learner."""
    groups: dict[str, dict[str, list[EvaluationResult]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        heading = "".join(
            f", {name} {value}" for name, value in result.settings.items() if name not in ignored_settings
        )
        groups[heading][result.learner].append(result)
    return groups


@dataclass(frozen=True)
class Ranking:
    """The learners that were evaluated with the same settings, best first."""

    conditions: str
    """The settings as a title suffix, such as ", frame_size 512"."""
    metrics: dict[str, dict[str, float]]
    """Values by learner, then by metric."""

    @classmethod
    def from_results(cls, conditions: str, learners: Mapping[str, Sequence[EvaluationResult]]) -> "Ranking":
        """Rank `learners` by the mean of RANKING_METRIC over their runs."""
        means = {
            learner: {name: fmean(run.metrics[name] for run in runs) for name in runs[0].metrics}
            for learner, runs in learners.items()
        }
        return cls(conditions, dict(sorted(means.items(), key=lambda item: -item[1][RANKING_METRIC])))

    def group_metric_names(self) -> dict[str, list[str]]:
        """Return the title of each table, and the names of its metrics."""
        common_names = set.intersection(*map(set, self.metrics.values()))
        return {
            f"{group} measures{self.conditions}": [name for name in names if name in common_names]
            for group, names in _METRIC_GROUPS.items()
        }

    def get_rank(self, learner: str) -> int:
        score = self.metrics[learner][RANKING_METRIC]
        return 1 + sum(other[RANKING_METRIC] > score for other in self.metrics.values())

    def is_best(self, learner: str, metric: str) -> bool:
        """Return whether `learner` has the best `metric` to three decimals, and the learners are not all tied."""
        values = {round(metrics[metric], 3) for metrics in self.metrics.values()}
        best = min(values) if metric in LOWER_IS_BETTER else max(values)
        return len(values) > 1 and round(self.metrics[learner][metric], 3) == best

    def build_tables(self) -> Iterator[TextTable]:
        for title, names in self.group_metric_names().items():
            rows = [[learner, *(values[name] for name in names)] for learner, values in self.metrics.items()]
            yield TextTable(title, ["learner", *map(format_metric_name, names)], rows)


def _build_task_table(result: EvaluationResult, task_metrics: Mapping[str, float]) -> TextTable:
    rows = [
        [f"{unit}, {subset}", *(task_metrics[f"{unit}_{subset}_{name}"] for name in _SET_METRICS)]
        for unit in ("track", "label")
        for subset in ("all", "genre", "subgenre")
    ]
    return TextTable(f"AcousticBrainz task measures of {format_result_name(result)}", ["for each", *_SET_METRICS], rows)


def _build_label_table(result: EvaluationResult) -> TextTable:
    columns = list(next(iter(result.per_label.values())))
    mean = {"average_precision": result.mean_average_precision}
    rows = [[label, *map(values.get, columns)] for label, values in (result.per_label | {"(mean)": mean}).items()]
    return TextTable(
        f"Each label under {format_result_name(result)}", ["label", *map(format_metric_name, columns)], rows
    )


def _build_confusion_table(result: EvaluationResult) -> TextTable:
    predicted_only_genres = {genre for row in result.confusion.values() for genre in row} - set(result.confusion)
    genres = [*result.confusion, *sorted(predicted_only_genres)]
    rows = [[true_genre, *map(row.get, genres)] for true_genre, row in result.confusion.items()]
    return TextTable(
        f"Clips of one genre by the first genre that {format_result_name(result)} gave them", ["true", *genres], rows
    )


def _build_clip_records(result: EvaluationResult) -> list[dict[str, Any]]:
    return [
        {
            "path": str(clip.path),
            "start": clip.start_s,
            "end": clip.end_s,
            "truth": sorted(clip.labels),
            "genres": prediction.genres,
            "first": prediction.top1_genre,
            "confidence": round(prediction.confidence, 3),
        }
        for clip, prediction in zip(result.clips, result.predictions, strict=True)
    ]


def build_prediction_table(results: Sequence[EvaluationResult]) -> TextTable:
    """Return a row for each clip of each result, with its path and its prediction."""
    records = [
        {"learner": format_result_name(result)} | record for result in results for record in _build_clip_records(result)
    ]
    rows = [["|".join(cell) if isinstance(cell, list) else cell for cell in record.values()] for record in records]
    return TextTable("Each clip", list(records[0]), rows)


def build_gains_table(gains: FineTuningGains) -> TextTable:
    """Return each label's top-1 accuracy before and after fine-tuning, and the means."""
    rows: list[tuple[object, ...]] = [*gains.labels, ("(mean)", None, gains.accuracy_before, gains.accuracy_after)]
    title = f"First genre right, cross-validated in {gains.fold_count} folds of {gains.grouping.unit}"
    return TextTable(title, ["genre", "examples", "before", "after"], rows)


@dataclass(frozen=True)
class Evaluation:
    """The results of one run of `evaluate`."""

    method: str
    """A sentence that states how the results were obtained."""
    datasets: Sequence[dict[str, Any]]
    """The statistics of each scored feature table. Empty if no clip had a label to score."""
    results: Sequence[EvaluationResult]
    mappings: dict[str, dict[str, str]] = field(default_factory=dict)
    """The genre mapping of each auxiliary data set."""

    def format_summary_lines(self) -> list[str]:
        lines = [
            "{name}: {rows} rows, {features} features, {labels} labels, cardinality {cardinality:.3f},"
            " density {density:.3f}".format(**dataset)
            for dataset in self.datasets
        ]
        return [*lines, self.method]

    def format_unscored_lines(self) -> list[str]:
        """Return a sentence for each reason why labels were not scored."""
        labels: dict[str, set[str]] = defaultdict(set)
        for result in self.results:
            for label, reason in result.unscored_reasons.items():
                labels[reason].add(label)
        return [f"Not scored ({reason}): {', '.join(sorted(names))}" for reason, names in labels.items()]

    @property
    def swept_parameters(self) -> list[str]:
        return [name for name in SWEEP_PARAMETERS if len({result.settings.get(name) for result in self.results}) > 1]

    def build_rankings(self) -> list[Ranking]:
        if len({result.learner for result in self.results}) == 1:
            return [Ranking.from_results("", {format_result_name(result): [result] for result in self.results})]
        rankings = []
        if self.swept_parameters:
            for conditions, learners in group_results(self.results, *self.swept_parameters).items():
                swept_learners = {learner: runs for learner, runs in learners.items() if len(runs) > 1}
                rankings.append(Ranking.from_results(f"{conditions}, averaged over the sweep", swept_learners))
        return rankings + [Ranking.from_results(*group) for group in group_results(self.results).items()]

    def build_detail_tables(self, for_each_learner: bool) -> Iterator[TextTable]:
        """Yield the tables of individual results.

        The label and confusion tables are included if there is one result, or with `for_each_learner` and no sweep.
        """
        show_labels = len(self.results) == 1 or (for_each_learner and not self.swept_parameters)
        for result in self.results:
            if result.task_metrics:
                yield _build_task_table(result, result.task_metrics)
            if show_labels:
                yield _build_label_table(result)
            if show_labels and result.confusion:
                yield _build_confusion_table(result)

    def format_json(self) -> str:
        results = []
        for result in self.results:
            record = {
                "learner": result.learner,
                **result.settings,
                "measures": result.metrics,
                "mean_average_precision": result.mean_average_precision,
                "per_label": result.per_label,
                "unscored": result.unscored_reasons,
                "confusion": result.confusion,
                "cpu_s": result.cpu_s,
            }
            if result.grouping:
                record["grouping"] = asdict(result.grouping)
            if result.task_metrics:
                record["task_measures"] = result.task_metrics
            if not self.swept_parameters:
                record["clips"] = _build_clip_records(result)
            results.append(record)
        document = {"method": self.method, "datasets": self.datasets, "mappings": self.mappings, "results": results}
        return json.dumps(document, indent=1) + "\n"

    def build_csv_rows(self) -> list[Sequence[object]]:
        rows = []
        for result in self.results:
            mulan_metrics = {name: value for name, value in result.metrics.items() if name not in TOP1_METRICS}
            row = {"learner": result.learner, **result.settings, **mulan_metrics, **(result.task_metrics or {})}
            row |= {"mean_average_precision": result.mean_average_precision, "cpu_s": round(result.cpu_s, 3)}
            row |= result.metrics
            if result.grouping:
                row |= {"split": result.grouping.split, "group_count": result.grouping.group_count}
            rows.append(row)
        header = list({name: None for row in rows for name in row})
        return [header, *([row.get(name) for name in header] for row in rows)]
