"""`streamgenre train`."""

from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import print_error
from streamgenre.cli.offline import FRAME_SIZE_TYPE, WINDOW_TYPE, OfflineOptions, check_writable, offline_options
from streamgenre.cli.options import PATH_TYPE, state_dir_option
from streamgenre.errors import ConfigError
from streamgenre.files import resolve_state_dir
from streamgenre.model.model import Model, TableModel
from streamgenre.model.serialization import load_model, save_model
from streamgenre.output.tables import print_table
from streamgenre.text import replace_surrogates, to_printable
from streamgenre.training.datasets.corrections import read_corrections
from streamgenre.training.extraction import DEFAULT_FRAME_SIZE
from streamgenre.training.fine_tuning import FineTuningGains, fine_tune_model
from streamgenre.training.fit import train_model
from streamgenre.training.registry import DEFAULT_LEARNER
from streamgenre.training.report import build_gains_table


def _print_gains(gains: FineTuningGains | None) -> None:
    if gains is None:
        print("One track cannot be cross-validated, so there is no telling whether the result is better.")
        return
    print_table(build_gains_table(gains))
    print(f"The examples form {gains.grouping.group_count} groups ({gains.grouping.format_clip_counts()}).")
    if gains.background_retention is not None:
        print(f"Of other music, in genres with no examples, {gains.background_retention:.0%} keeps its first genre.")
    comparison = f"{gains.accuracy_before:.0%} right before, and {gains.accuracy_after:.0%} after"
    if round(gains.accuracy_after, 2) > round(gains.accuracy_before, 2):
        print(f"The result is better: {comparison}.")
    else:
        print(f"The result is no better: {comparison}. Keep the model that you have, or add examples.")


@click.command()
@click.argument("dataset_path", metavar="[DATASET]", type=PATH_TYPE, required=False)
@click.option("-o", "--output", "output_path", type=PATH_TYPE, required=True, help="The model file to write.")
@click.option("--extend", metavar="MODEL", help="Fine-tune this model file, or `bundled`, and keep its labels.")
@click.option(
    "--corrections",
    "use_corrections",
    is_flag=True,
    help="Fine-tune on the history's corrections.  [default MODEL: bundled]",
)
@state_dir_option
@click.option("--learner", metavar="NAME", type=str.lower, help=f"See docs/learners.md.  [default: {DEFAULT_LEARNER}]")
@click.option(
    "--frame-size",
    type=FRAME_SIZE_TYPE,
    help=f"Samples in a frame of the handcrafted features.  [default: {DEFAULT_FRAME_SIZE}]",
)
@click.option(
    "--window", "window_s", type=WINDOW_TYPE, help="Train on texture windows of this many seconds, not whole clips."
)
@offline_options
def train(
    dataset_path: Path | None,
    output_path: Path,
    extend: str | None,
    use_corrections: bool,
    state_dir: Path | None,
    learner: str | None,
    frame_size: int | None,
    window_s: int | None,
    **option_values: Any,
) -> None:
    """Fit a model to DATASET: a directory for each genre, tagged files, a table of paths, or a public data set.

    With --extend, a few clips of each genre are enough.
    """
    options = OfflineOptions(**option_values)
    if use_corrections == bool(dataset_path):
        raise ConfigError("give either a DATASET or --corrections; to use both, extend the result of one by the other")
    if state_dir and not use_corrections:
        raise ConfigError("--state-dir requires --corrections")
    if use_corrections and (options.labels or options.where):
        raise ConfigError("--labels and --where filter a DATASET, and do not apply to --corrections")
    check_writable(output_path)
    name = replace_surrogates(output_path.stem)
    model: Model | TableModel
    if dataset_path and not extend:
        learner = learner or DEFAULT_LEARNER
        ensemble_options = options.build_ensemble_options((learner,))
        dataset = options.load_dataset(dataset_path)
        with options.open_table_builder() as builder:
            model, clip_count = train_model(
                name,
                dataset,
                builder,
                learner=learner,
                ensemble_options=ensemble_options,
                feature_preset=options.feature_preset,
                frame_size=frame_size,
                window_s=window_s,
                auxiliary_datasets=options.load_auxiliary_datasets(),
                genre_mapping=options.load_genre_mapping(),
            )
        print(to_printable(f"Fitted {learner} on {clip_count} clips of {dataset.name}."))
    else:
        if any([learner, frame_size, window_s, options.feature_preset, options.members, options.auxiliary_paths]):
            raise ConfigError(
                "a fine-tuned model keeps its learner and features, so --learner, --member, --guest, --features,"
                " --frame-size and --window do not apply"
            )
        base_model = load_model(extend)
        if dataset_path:
            dataset = options.load_dataset(dataset_path)
        else:
            dataset = read_corrections(resolve_state_dir(state_dir), base_model, print_error)
        with options.open_table_builder() as builder:
            model, gains = fine_tune_model(name, base_model, dataset, builder)
        _print_gains(gains)
        print(to_printable(f"Extended {model.metadata['extends']}."))
    save_model(model, output_path)
    print(to_printable(f"Wrote {output_path}."))
    print(to_printable(f"Labels: {', '.join(model.labels)}"))
    if isinstance(model, Model) and not (model.error_rates and model.error_rates.genres):
        print("Its genres' error rates are not measured, so a genre quota has no verdict until it is audited.")
