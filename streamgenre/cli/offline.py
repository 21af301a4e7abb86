"""The options that `train` and `evaluate` share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from streamgenre.cli.console import open_progress_bar, print_error
from streamgenre.cli.options import PATH_TYPE, combine_decorators
from streamgenre.errors import ConfigError
from streamgenre.parallel import get_cpu_count
from streamgenre.training.datasets.base import Dataset
from streamgenre.training.datasets.collection import read_mapping
from streamgenre.training.datasets.csv_reader import normalize_column_name
from streamgenre.training.datasets.loading import DatasetFilter, read_dataset
from streamgenre.training.extraction import get_default_cache_directory
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.registry import EnsembleOptions, validate_learner_names

FRAME_SIZE_TYPE = click.IntRange(256, 4096)
WINDOW_TYPE = click.IntRange(1, 10)
_COUNT_TYPE = click.IntRange(1)

offline_options = combine_decorators(
    click.option(
        "--features",
        "feature_preset",
        type=click.Choice(["encoder", "handmade", "both"]),
        help="The features to extract.  [default: encoder; handmade with --frame-size]",
    ),
    click.option("--member", "members", multiple=True, metavar="NAME", help="A member of the ensemble; repeatable."),
    click.option("--top-k", type=_COUNT_TYPE, default=3, help="The number of scores that eml-topk averages."),
    click.option("--select-n", type=_COUNT_TYPE, default=3, help="The number of labels per member for eml-select."),
    click.option("--select-k", type=_COUNT_TYPE, default=2, help="The number of labels that eml-select predicts."),
    click.option("--depth", type=_COUNT_TYPE, default=1, help="The taxonomy depth of the hls- learners' labels."),
    click.option(
        "--taxonomy",
        "taxonomy_path",
        type=PATH_TYPE,
        help="A table with the columns genre and parent; replaces the built-in taxonomy.",
    ),
    click.option(
        "--guest",
        "auxiliary_paths",
        type=PATH_TYPE,
        multiple=True,
        help="An auxiliary data set for dbis-4 and dbis-5; repeatable.",
    ),
    click.option(
        "--mapping",
        "mapping_path",
        type=PATH_TYPE,
        help="A table with the columns from and to; overrides the mapping of auxiliary genres.",
    ),
    click.option("--labels", default="", metavar="A,B", help="Use only these labels."),
    click.option(
        "--labels-from",
        type=click.Choice(["folders", "tags"]),
        help="Label a directory's files by their subdirectories or by their genre tags.",
    ),
    click.option("--where", multiple=True, metavar="COLUMN=VALUE", help="Use only the matching rows; repeatable."),
    click.option(
        "--data-dir",
        "data_directory",
        type=PATH_TYPE,
        help="The directory of a public data set's audio or feature files, if not beside its tables.",
    ),
    click.option(
        "--cache-dir",
        "cache_directory",
        type=PATH_TYPE,
        help="The feature cache's directory.  [default: in the user's cache directory]",
    ),
    click.option("--jobs", "job_count", type=_COUNT_TYPE, help="The number of processes.  [default: one per CPU]"),
    click.option("--scheduler", "scheduler_address", metavar="ADDRESS", help="Run on this Dask scheduler's cluster."),
)


def _read_dataset_and_warn(path: Path, dataset_filter: DatasetFilter) -> Dataset:
    dataset = read_dataset(path, dataset_filter)
    for warning in dataset.warnings:
        print_error(warning)
    return dataset


@dataclass(frozen=True)
class OfflineOptions:
    """The values of `offline_options`, with their conversions to the arguments of `streamgenre.training`."""

    feature_preset: str | None
    members: tuple[str, ...]
    top_k: int
    select_n: int
    select_k: int
    depth: int
    taxonomy_path: Path | None
    auxiliary_paths: tuple[Path, ...]
    mapping_path: Path | None
    labels: str
    labels_from: str | None
    where: tuple[str, ...]
    data_directory: Path | None
    cache_directory: Path | None
    job_count: int | None
    scheduler_address: str | None

    def build_ensemble_options(self, learners: tuple[str, ...]) -> EnsembleOptions:
        """Return the ensemble options, after validating the names of `learners` and of the members."""
        members = tuple(member.lower() for member in self.members)
        ensemble_options = EnsembleOptions(members, self.top_k, self.select_n, self.select_k, self.depth)
        validate_learner_names(learners, ensemble_options)
        return ensemble_options

    def load_dataset(self, path: Path, require_labels: bool = True) -> Dataset:
        if malformed_conditions := [condition for condition in self.where if "=" not in condition]:
            raise ConfigError(f"--where takes COLUMN=VALUE, not {malformed_conditions[0]!r}")
        labels = tuple(label for label in self.labels.split(",") if label.strip())
        where = dict(condition.split("=", 1) for condition in self.where)
        if len(set(map(normalize_column_name, where))) < len(self.where):
            raise ConfigError(
                "--where names a column twice; a row must match every condition, so give each column once"
            )
        dataset_filter = DatasetFilter(self.data_directory, labels, where, self.labels_from, require_labels)
        return _read_dataset_and_warn(path, dataset_filter)

    def load_auxiliary_datasets(self) -> list[Dataset]:
        dataset_filter = DatasetFilter(self.data_directory, labels_from=self.labels_from)
        return [_read_dataset_and_warn(path, dataset_filter) for path in self.auxiliary_paths]

    def load_genre_mapping(self) -> dict[str, str]:
        return read_mapping(self.mapping_path, "from", "to") if self.mapping_path else {}

    @contextmanager
    def open_table_builder(self) -> Iterator[FeatureTableBuilder]:
        """Yield a builder that shows a progress bar, and prints each distinct message once."""
        printed_messages: set[str] = set()

        def print_once(message: str) -> None:
            if message not in printed_messages:
                printed_messages.add(message)
                print_error(message)

        cache_directory = (self.cache_directory or get_default_cache_directory()).absolute()
        taxonomy = read_mapping(self.taxonomy_path, "genre", "parent") if self.taxonomy_path else None
        with open_progress_bar() as on_progress:
            runner = TaskRunner(self.job_count or get_cpu_count(), self.scheduler_address, on_progress, print_once)
            yield FeatureTableBuilder(cache_directory, runner, taxonomy)


def check_writable(path: Path) -> None:
    """Raise ConfigError if `path` cannot be written, so that a command fails before its computation."""
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise ConfigError(f"{path}: cannot be written; it is a directory, or its directory is missing or read-only")
