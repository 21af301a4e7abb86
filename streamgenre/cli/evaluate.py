"""`streamgenre evaluate`."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import print_error
from streamgenre.cli.offline import FRAME_SIZE_TYPE, WINDOW_TYPE, OfflineOptions, check_writable, offline_options
from streamgenre.cli.options import PATH_TYPE, format_option
from streamgenre.errors import ConfigError
from streamgenre.files import write_atomically
from streamgenre.model import BUNDLED_MODEL_NAME
from streamgenre.model.model import Model
from streamgenre.model.serialization import load_classifier
from streamgenre.output.tables import TextTable, print_table, write_csv
from streamgenre.text import to_printable
from streamgenre.training.cross_validation import CrossValidationPlan
from streamgenre.training.datasets.acousticbrainz import write_submission
from streamgenre.training.evaluation import evaluate_learners, evaluate_model, evaluate_timeline
from streamgenre.training.folds import GROUP_NAMES
from streamgenre.training.registry import DEFAULT_LEARNER
from streamgenre.training.report import Evaluation, build_prediction_table
from streamgenre.training.thesis import THESIS_FRAME_SIZES, run_thesis_experiments


def _format_csv(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    write_csv(rows, buffer)
    return buffer.getvalue()


def _format_evaluation(evaluation: Evaluation, format_name: str) -> str:
    if format_name == "html":
        from streamgenre.training.report_html import render_evaluation_html

        return render_evaluation_html(evaluation)
    return evaluation.format_json() if format_name == "json" else _format_csv(evaluation.build_csv_rows())


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="replace"))


def _print_evaluation(evaluation: Evaluation, format_name: str) -> None:
    for line in evaluation.format_unscored_lines():
        print_error(line)
    if format_name != "table":
        print(_format_evaluation(evaluation, format_name), end="")
        return
    print(*map(to_printable, evaluation.format_summary_lines()), "", sep="\n")
    for ranking in evaluation.build_rankings():
        for table in ranking.build_tables():
            print_table(table)
    for table in evaluation.build_detail_tables(for_each_learner=False):
        print_table(table)


def _print_timeline_metrics(recording_path: Path, timeline_path: Path, model_location: str, format_name: str) -> None:
    model = load_classifier(model_location)
    if not isinstance(model, Model) or format_name == "html":
        raise ConfigError("--timeline needs a model that was trained on audio, and --format table, json or csv")
    metrics = evaluate_timeline(model, recording_path, timeline_path)
    if format_name == "json":
        print(json.dumps({"results": [{"learner": model.name, "measures": metrics}]}, indent=1))
    elif format_name == "csv":
        write_csv([list(metrics), list(metrics.values())], sys.stdout)
    else:
        print_table(TextTable(f"{recording_path} against {timeline_path}", ["measure", "value"], list(metrics.items())))


@click.command()
@click.argument("dataset_path", metavar="DATASET", type=PATH_TYPE)
@click.option(
    "--learner", "learners", multiple=True, metavar="NAME", type=str.lower, help="Repeatable; see docs/learners.md."
)
@click.option("--folds", "fold_count", type=click.IntRange(2, 1000), default=10, help="The number of folds.")
@click.option(
    "--split", type=click.Choice(list(GROUP_NAMES)), default="artist", help="How clips are grouped into folds."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for the assignment of groups to folds.")
@click.option(
    "--frame-size", "frame_sizes", type=FRAME_SIZE_TYPE, multiple=True, help="Samples in a frame; repeat it to sweep."
)
@click.option(
    "--window",
    "windows_s",
    type=WINDOW_TYPE,
    multiple=True,
    help="Score texture windows of this many seconds; repeat it to sweep.",
)
@click.option("--thesis", "run_thesis", is_flag=True, help="Run the experiments of the thesis's chapters 4 and 5.")
@click.option(
    "--model",
    "model_location",
    metavar="PATH",
    help=f"Score this model file, or `{BUNDLED_MODEL_NAME}`, without fitting.",
)
@click.option(
    "--timeline",
    "timeline_path",
    type=PATH_TYPE,
    help="Treat DATASET as a recording, and score it against this ground-truth timeline.",
)
@click.option("--predictions", "predictions_path", type=PATH_TYPE, help="Write each clip's path and prediction as CSV.")
@click.option(
    "--submission", "submission_path", type=PATH_TYPE, help="Write the predictions as an AcousticBrainz submission."
)
@format_option("table", "json", "csv", "html")
@click.option(
    "-o",
    "--output",
    "output_paths",
    type=PATH_TYPE,
    multiple=True,
    help="Also write a .json, .csv or .html file; repeatable.",
)
@offline_options
def evaluate(
    dataset_path: Path,
    learners: tuple[str, ...],
    fold_count: int,
    split: str,
    seed: int,
    frame_sizes: tuple[int, ...],
    windows_s: tuple[int, ...],
    run_thesis: bool,
    model_location: str | None,
    timeline_path: Path | None,
    predictions_path: Path | None,
    submission_path: Path | None,
    format_name: str,
    output_paths: tuple[Path, ...],
    **option_values: Any,
) -> None:
    """Cross-validate learners on DATASET, or score a fitted model on it."""
    options = OfflineOptions(**option_values)
    if (model_location or timeline_path) and (learners or frame_sizes or windows_s or run_thesis):
        raise ConfigError(
            "--model and --timeline fit nothing, so --learner, --frame-size, --window and --thesis do not apply"
        )
    if submission_path and (run_thesis or timeline_path or windows_s or len(learners) > 1 or len(frame_sizes) > 1):
        raise ConfigError("--submission needs one model, or one learner on whole clips")
    if predictions_path and timeline_path:
        raise ConfigError("--predictions does not apply to --timeline; use `streamgenre label` for a recording")
    if run_thesis and (learners or windows_s or options.feature_preset == "encoder"):
        raise ConfigError(
            "--thesis runs its own learners on the handcrafted features of whole clips,"
            " so --learner, --window and --features encoder do not apply"
        )
    for path in filter(None, [*output_paths, predictions_path, submission_path]):
        check_writable(path)
        if path in output_paths and (timeline_path or path.suffix.lower() not in (".json", ".csv", ".html")):
            raise ConfigError(f"{path}: --output needs a .json, .csv or .html file, and does not apply to --timeline")
    if timeline_path:
        _print_timeline_metrics(dataset_path, timeline_path, model_location or BUNDLED_MODEL_NAME, format_name)
        return

    learners = tuple(dict.fromkeys(learners)) or (DEFAULT_LEARNER,)
    plan = CrossValidationPlan(learners, options.build_ensemble_options(learners), fold_count, split, seed)
    model = load_classifier(model_location) if model_location else None
    require_labels = model is None or not (submission_path or predictions_path)
    dataset = options.load_dataset(dataset_path, require_labels)
    with options.open_table_builder() as builder:
        if model:
            evaluation = evaluate_model(model, dataset, builder, require_labels=require_labels)
        elif run_thesis:
            evaluation = run_thesis_experiments(dataset, builder, plan, frame_sizes or THESIS_FRAME_SIZES)
        else:
            evaluation = evaluate_learners(
                dataset,
                builder,
                plan,
                feature_preset=options.feature_preset,
                frame_sizes=frame_sizes,
                windows_s=windows_s,
                auxiliary_datasets=options.load_auxiliary_datasets(),
                genre_mapping=options.load_genre_mapping(),
            )

    if submission_path:
        (result,) = evaluation.results
        write_submission(submission_path, result.clips, [prediction.genres for prediction in result.predictions])
    if predictions_path:
        table = build_prediction_table(evaluation.results)
        _write_text(predictions_path, _format_csv([table.header, *table.rows]))
    if not evaluation.datasets:
        detail = f"; not written: {', '.join(map(str, output_paths))}" if output_paths else ""
        print_error(f"wrote the predictions but scored nothing, since no clip has a label of the model{detail}")
        return
    for path in output_paths:
        _write_text(path, _format_evaluation(evaluation, path.suffix.lower().removeprefix(".")))
    _print_evaluation(evaluation, format_name)
