"""Both papers' experiments on the corpus, with handcrafted features. docs/learners.md holds the results."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import BenchmarkContext
from streamgenre.output.tables import write_csv
from streamgenre.training.registry import DBIS_RUNS, THESIS_CLASSIFIERS, THESIS_ENSEMBLES
from tests.support import COMMAND

DBIS_DATASETS = ("panda4q", "musifeast17", "emotify")
THESIS_METRICS = ("hamming_loss", "example_accuracy", "micro_f1", "one_error", "ranking_loss", "average_precision")


def _write_dataset(context: BenchmarkContext, name: str, clips: list[dict[str, str]], label_column: str) -> Path:
    """Write a CSV dataset of the first 30 s of `clips`, labelled from `label_column`, and return its path.

    In the `genres` column, AllMusic's label Pop/Rock leaves both pop and rock unknown.
    """
    rows: list[list] = [["path", "end", "artist", "genres", "unknown"]]
    for clip in clips:
        unknown_labels = "pop|rock" if label_column == "genres" and "Pop/Rock" in clip["source_labels"] else ""
        clip_path = context.corpus_directory.absolute() / clip["path"]
        rows.append([clip_path, 30, clip["artist"], clip[label_column], unknown_labels])
    dataset_path = context.scratch_directory / f"{name}.csv"
    with dataset_path.open("w", encoding="utf-8") as file:
        write_csv(rows, file)
    return dataset_path


def _run_evaluate(context: BenchmarkContext, dataset_path: Path, learners: Sequence[str], *options: object) -> dict:
    """Run `evaluate`, and return its JSON report."""
    cache_directory = context.work_directory / "features"
    common_options = ["--frame-size", 340, "--format", "json", "--cache-dir", cache_directory, "--jobs", 1]
    learner_options = [f"--learner={name}" for name in learners]
    command = [*COMMAND, "evaluate", dataset_path, *common_options, *options, *learner_options]
    return json.loads(context.measure_command(command).stdout)


def _run_thesis_experiment(context: BenchmarkContext, clips: list[dict[str, str]]) -> None:
    """Print a Markdown table row for each of the thesis's learners."""
    dataset_path = _write_dataset(context, "corpus", [clip for clip in clips if clip["genres"]], "genres")
    report = _run_evaluate(context, dataset_path, THESIS_CLASSIFIERS + THESIS_ENSEMBLES)
    print(report["datasets"], THESIS_METRICS)
    for result in report["results"]:
        cells = " | ".join(f"{result['measures'][name]:.3f}" for name in THESIS_METRICS)
        print(f"| {result['learner']} | {cells} |", flush=True)


def _run_dbis_experiment(context: BenchmarkContext, clips: list[dict[str, str]]) -> None:
    """Print a Markdown table row for each target dataset, with the other two as its auxiliary datasets."""
    dataset_paths = [
        _write_dataset(context, name, [clip for clip in clips if clip["set"] == name], "source_labels")
        for name in DBIS_DATASETS
    ]
    for target_path in dataset_paths:
        auxiliary_options = [f"--guest={path}" for path in dataset_paths if path != target_path]
        report = _run_evaluate(context, target_path, DBIS_RUNS, "--folds", 5, *auxiliary_options)
        cells = " | ".join(
            "{track_all_f1:.3f} / {label_all_f1:.3f}".format(**result["task_measures"]) for result in report["results"]
        )
        print(f"| {target_path.stem} | {cells} |", report["datasets"], report["mappings"], flush=True)


def main(context: BenchmarkContext) -> None:
    clips = [row for row in context.read_clip_rows() if (row["split"], row["kind"]) == ("train", "music")]
    _run_thesis_experiment(context, clips)
    _run_dbis_experiment(context, clips)
