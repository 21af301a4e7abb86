"""MagnaTagATune, FMA and MTG-Jamendo, in their published layouts."""

import csv
import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from streamgenre.errors import DataError
from streamgenre.genres import normalize_name
from streamgenre.sources.location import scan_directory
from streamgenre.training.datasets.base import Clip, Dataset, format_examples
from streamgenre.training.datasets.csv_reader import normalize_column_name, read_csv_rows, read_text

MAGNATAGATUNE_GENRES = (
    *("ambient", "baroque", "blues", "classical", "country", "dance", "disco", "electronic", "folk", "funk"),
    *("hard rock", "hip hop", "indian", "jazz", "metal", "new age", "opera", "pop", "punk", "rap", "rock", "techno"),
)
"""The thesis uses 22 genre tags and names only some of them."""


class _AudioIndex:
    """Indexes audio by file name, so that it does not matter where the archives were unpacked."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._scan = scan_directory(directory)
        self._paths_by_name = {os.path.basename(path): Path(path) for path in self._scan.audio_paths}

    def find_path(self, name: str) -> Path | None:
        return self._paths_by_name.get(name)

    def list_warnings(self, clips: Collection[Clip], skipped_row_count: int, skip_reason: str) -> tuple[str, ...]:
        """Return messages about unreadable directories, skipped table rows, and audio files that are not in `clips`."""
        warnings = list(self._scan.errors)
        if skipped_row_count:
            warnings.append(f"skipped {skipped_row_count} rows {skip_reason}")
        used_paths = {clip.path for clip in clips}
        if unused_paths := [path for path in self._scan.audio_paths if Path(path) not in used_paths]:
            examples = format_examples([os.path.relpath(path, self._directory) for path in unused_paths])
            warnings.append(f"{self._directory}: skipped {examples} (not named by a selected row)")
        return tuple(warnings)


def read_magnatagatune(annotations_path: Path, data_directory: Path, tags: Collection[str]) -> Dataset:
    """Read the clips that have one of `tags`. Artists, albums and tracks come from clip_info_final.csv."""
    metadata_by_clip_id = {
        row["clip_id"]: row
        for row in read_csv_rows(annotations_path.with_name("clip_info_final.csv"), ["clip_id", "artist"])
    }
    audio_index = _AudioIndex(data_directory)
    tags = tags or MAGNATAGATUNE_GENRES
    clips = []
    skipped_row_count = 0
    for row in read_csv_rows(annotations_path, ["clip_id", "mp3_path", *map(normalize_column_name, tags)]):
        if labels := [tag for tag in tags if row[normalize_column_name(tag)] == "1"]:
            if (metadata := metadata_by_clip_id.get(row["clip_id"])) is None:
                raise DataError(f"{row.location}: clip {row['clip_id']} is not in clip_info_final.csv")
            path = audio_index.find_path(Path(row["mp3_path"]).name) or data_directory / row["mp3_path"]
            album = f"{metadata['artist']}/{metadata['album']}"
            clips.append(
                Clip.from_labels(path, labels, metadata["artist"], album, f"{album}/{metadata['track_number']}")
            )
        else:
            skipped_row_count += 1
    warnings = audio_index.list_warnings(clips, skipped_row_count, "that have none of the genre tags")
    return Dataset("MagnaTagATune", clips, taxonomy={"rap": "hip hop"}, warnings=warnings)


def read_fma(tracks_path: Path, data_directory: Path) -> Dataset:
    """Read the tracks whose audio is present, since one table covers all four sizes of the archive."""
    genres = {
        row["genre_id"]: row
        for row in read_csv_rows(tracks_path.with_name("genres.csv"), ["genre_id", "parent", "title"])
    }
    names = {genre_id: normalize_name(row["title"]) for genre_id, row in genres.items()}
    taxonomy = {names[genre_id]: names[row["parent"]] for genre_id, row in genres.items() if row["parent"] in names}
    audio_index = _AudioIndex(data_directory)
    clips = []
    skipped_row_count = 0
    csv.field_size_limit(1 << 24)  # The artist biographies exceed the default limit.
    reader = csv.reader(io.StringIO(read_text(tracks_path)))
    try:
        header = list(zip(next(reader), next(reader), strict=True))
        artist_column, album_column, genres_column = map(
            header.index, [("artist", "id"), ("album", "id"), ("track", "genres_all")]
        )
        for cells in reader:
            if cells and (path := audio_index.find_path(f"{cells[0]:0>6}.mp3")):
                labels = [names[genre_id] for genre_id in re.findall(r"\d+", cells[genres_column])]
                album = "" if cells[album_column] == "-1" else cells[album_column]
                clips.append(Clip.from_labels(path, labels, cells[artist_column], album))
            elif cells and cells[0].isdigit():
                skipped_row_count += 1
    except (ValueError, StopIteration, LookupError, csv.Error):
        raise DataError(f"{tracks_path}, line {reader.line_num}: not in the format of FMA's tracks.csv") from None
    warnings = audio_index.list_warnings(clips, skipped_row_count, "whose audio is absent")
    return Dataset("FMA", clips, taxonomy=taxonomy, warnings=warnings)


def read_jamendo(table_path: Path, data_directory: Path) -> Dataset:
    """Read the `genre---` tags, which continue past the last header column. `.low.mp3` files are accepted too."""
    audio_index = _AudioIndex(data_directory)
    clips = []
    skipped_row_count = 0
    for row in read_csv_rows(table_path, ["track_id", "artist_id", "path", "tags"], allow_extra_cells=True):
        tags = (row["tags"], *row.extra_cells)
        if labels := [tag.removeprefix("genre---") for tag in tags if tag.startswith("genre---")]:
            name = Path(row["path"]).stem
            path = (
                audio_index.find_path(f"{name}.mp3")
                or audio_index.find_path(f"{name}.low.mp3")
                or data_directory / row["path"]
            )
            clips.append(Clip.from_labels(path, labels, row["artist_id"], row["album_id"]))
        else:
            skipped_row_count += 1
    return Dataset(
        "MTG-Jamendo", clips, warnings=audio_index.list_warnings(clips, skipped_row_count, "that have no genre tag")
    )
