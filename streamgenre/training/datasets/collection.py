"""A user's collection: a table of paths, a directory for each genre, or tagged files."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from streamgenre.errors import DataError
from streamgenre.events import KINDS, Kind
from streamgenre.genres import normalize_name, split_labels
from streamgenre.sources.file_tags import read_file_tags
from streamgenre.sources.location import scan_directory
from streamgenre.training.datasets.base import ALL_LABELS, Clip, Dataset
from streamgenre.training.datasets.csv_reader import CsvRow, MissingHeaderError, normalize_column_name, read_csv_rows

COLUMN_ALIASES = (
    dict.fromkeys(("file", "files", "filename", "file_name", "filepath", "file_path", "paths", "audio"), "path")
    | dict.fromkeys(("genre", "label", "labels", "tags"), "genres")
    | {"artists": "artist", "start_s": "start", "start_time": "start", "end_s": "end", "end_time": "end"}
)


def parse_row_kind(row: CsvRow, default: Kind) -> Kind:
    name = normalize_name(row["kind"]) or default
    if kind := next((kind for kind in KINDS if kind == name), None):
        return kind
    raise DataError(f"{row.location}: the kind {row['kind']!r} is not one of {', '.join(KINDS)}")


def _parse_clip(row: CsvRow, base_directory: Path) -> Clip:
    if not row["path"]:
        raise DataError(f"{row.location}: the path is empty")
    start_s, end_s = row.parse_seconds("start") or 0.0, row.parse_seconds("end")
    if end_s is not None and end_s <= start_s:
        raise DataError(f"{row.location}: the end, {row['end']}, is not after the start")
    path = base_directory / os.path.expanduser(row["path"])
    if not path.exists():
        path = base_directory / row["path"].replace("\\", "/")
    labels = split_labels(row["genres"])
    confirmed_labels = [label for label in labels if "?" not in (label[0], label[-1])]
    unknown_labels = {label.strip("? ") or ALL_LABELS for label in labels if label not in confirmed_labels}
    unknown_labels.update(split_labels(row["unknown"]))
    clip = Clip.from_labels(
        Path(os.path.normpath(path)), confirmed_labels, row["artist"], row["album"], normalize_name(row["track_id"])
    )
    return replace(
        clip, unknown=clip.unknown | unknown_labels, kind=parse_row_kind(row, clip.kind), start_s=start_s, end_s=end_s
    )


def read_path_table(path: Path, where: Mapping[str, str], require_labels: bool = True) -> Dataset:
    """Read the rows that match `where`. Without `require_labels`, the genres column is optional."""
    conditions = {
        COLUMN_ALIASES.get(normalize_column_name(name), normalize_column_name(name)): normalize_name(value)
        for name, value in where.items()
    }
    try:
        rows = list(read_csv_rows(path, list(dict.fromkeys(["path", "genres", *conditions])), COLUMN_ALIASES))
    except MissingHeaderError:
        if require_labels:
            raise
        rows = list(read_csv_rows(path, list(dict.fromkeys(["path", *conditions])), COLUMN_ALIASES))
    rows = [row for row in rows if all(normalize_name(row[name]) == value for name, value in conditions.items())]
    return Dataset(path.name, [_parse_clip(row, path.parent) for row in rows])


def read_directory(directory: Path, labels_from: str | None) -> Dataset:
    """Read the audio below `directory`, labelled by its subdirectory ("folders") or by its genre tags ("tags").

    If `labels_from` is None, tags are used when most files are in no subdirectory, or in one that is named after
    their artist or album.
    """
    scan = scan_directory(directory, keep_duplicates=True)  # A file can be linked into the directories of two genres.
    paths = [Path(path) for path in scan.audio_paths]
    file_tags = [read_file_tags(path) for path in paths]
    subdirectories = [path.relative_to(directory).parts[0] if path.parent != directory else "" for path in paths]
    if labels_from is None:
        non_genre_count = sum(
            normalize_name(subdirectory) in ("", *map(normalize_name, tags["artist"] + tags["album"]))
            for subdirectory, tags in zip(subdirectories, file_tags, strict=True)
        )
        labels_from = "tags" if non_genre_count > len(paths) / 2 else "folders"
    clips = []
    for path, subdirectory, tags in zip(paths, subdirectories, file_tags, strict=True):
        tag_labels = [label for tag in tags["genre"] for label in split_labels(tag.replace("/", ";"))]
        labels = tag_labels if labels_from == "tags" else filter(None, [subdirectory])
        clips.append(Clip.from_labels(path, labels, " ".join(tags["artist"]), " ".join(tags["album"])))
    has_unused_tags = labels_from == "folders" and any(tags["genre"] for tags in file_tags)
    return Dataset(
        f"{directory.resolve().name} (labels from {labels_from})",
        clips,
        warnings=(*scan.errors, *scan.warnings),
        label_hint="; --labels-from tags uses the genre tags instead" if has_unused_tags else "",
    )


def read_mapping(path: Path, key_column: str, value_column: str) -> dict[str, str]:
    """Read two columns of a table, such as a taxonomy, as a mapping between normalised names."""
    mapping: dict[str, str] = {}
    for row in read_csv_rows(path, [key_column, value_column]):
        value = normalize_name(row[value_column])
        if mapping.setdefault(normalize_name(row[key_column]), value) != value:
            raise DataError(f"{row.location}: {row[key_column]!r} is listed twice, with different values")
    return mapping
