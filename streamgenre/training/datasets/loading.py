"""Detects the format of a data set, and reads it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamgenre.errors import ConfigError, DataError
from streamgenre.genres import find_label, format_suggestion, normalize_label, normalize_name
from streamgenre.training.datasets import acousticbrainz, public
from streamgenre.training.datasets.arff import read_arff
from streamgenre.training.datasets.base import Dataset
from streamgenre.training.datasets.collection import read_directory, read_path_table

_INDEX_FILE_NAMES = (
    "annotations_final.csv",
    "fma_metadata/tracks.csv",
    "autotagging_genre.tsv",
    "data/autotagging_genre.tsv",
)


@dataclass(frozen=True)
class DatasetFilter:
    """Selects the files, rows and labels of a data set."""

    data_directory: Path | None = None
    """The directory of a public data set's audio or feature files, if they are not beside its tables."""
    labels: tuple[str, ...] = ()
    """If not empty, the only labels to use."""
    where: Mapping[str, str] = field(default_factory=dict)
    """The value that each of these columns must have in a table of paths."""
    labels_from: str | None = None
    """The source of a directory's labels: "folders", "tags", or None to detect it."""
    require_labels: bool = True
    """Whether a table of paths must have a genres column."""


def _read_file(path: Path, root_directory: Path, dataset_filter: DatasetFilter) -> Dataset:
    with path.open("rb") as file:
        head = file.read(4096).lower()
    data_directory = dataset_filter.data_directory or root_directory
    if path.suffix.lower() == ".arff":
        dataset = read_arff(path)
    elif b"recordingmbid" in head:
        dataset = acousticbrainz.read_ground_truth(path, data_directory)
    elif b"clip_id" in head and b"mp3_path" in head:
        dataset = public.read_magnatagatune(path, data_directory, tuple(map(normalize_name, dataset_filter.labels)))
    elif b"track_id\tartist_id\talbum_id" in head:
        dataset = public.read_jamendo(path, data_directory)
    elif head.startswith(b",album,album"):
        dataset = public.read_fma(path, dataset_filter.data_directory or path.resolve().parent.parent)
    else:
        return read_path_table(path, dataset_filter.where, dataset_filter.require_labels)
    if dataset_filter.where:
        raise ConfigError(f"--where applies only to a table of paths, and {path} has another format")
    return dataset


def _unify_label_spellings(dataset: Dataset) -> Dataset:
    """Replace the spellings of each label, such as `hiphop` and `hip-hop`, with the most frequent one."""
    counts = Counter(label for clip in dataset.clips for label in sorted(clip.labels))
    labels_by_key = {normalize_label(label): label for label, _ in reversed(counts.most_common())}
    all_labels = set(counts).union(*(clip.unknown for clip in dataset.clips))
    new_names = {label: labels_by_key.get(normalize_label(label), label) for label in all_labels}
    return replace(dataset, clips=[clip.with_renamed_labels(new_names) for clip in dataset.clips])


def _resolve_labels(dataset: Dataset, names: Sequence[str], path: Path) -> tuple[str, ...]:
    available_labels = sorted({label for clip in dataset.clips for label in clip.labels})
    labels = []
    for name in map(str.strip, names):
        if (label := find_label(name, available_labels)) is None:
            raise DataError(f"{path}: no clip has the label {name!r}{format_suggestion(name, available_labels)}")
        labels.append(label)
    return tuple(dict.fromkeys(labels))


def read_dataset(path: Path, dataset_filter: DatasetFilter) -> Dataset:
    if not path.is_dir():
        dataset = _read_file(path, path.parent, dataset_filter)
    elif index_path := next((path / name for name in _INDEX_FILE_NAMES if (path / name).exists()), None):
        dataset = _read_file(index_path, path, dataset_filter)
    elif dataset_filter.where:
        raise ConfigError(f"--where applies only to a table of paths, and {path} is a directory")
    else:
        dataset = read_directory(path, dataset_filter.labels_from)
    if not dataset.clips:
        message = f"{path}: contains no clips" + (" that match --where" if dataset_filter.where else "")
        raise DataError("; ".join([message, *dataset.warnings]))
    if not dataset.columns:
        dataset = _unify_label_spellings(dataset)
    if dataset_filter.labels:
        dataset = replace(dataset, labels=_resolve_labels(dataset, dataset_filter.labels, path))
    return dataset
