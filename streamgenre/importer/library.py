"""Adds a music library to the track index, and its tags to the history."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamgenre.dsp.fingerprint import Fingerprints
from streamgenre.errors import DataError, SourceError
from streamgenre.genres import DEFAULT_TAXONOMY, find_label, get_ancestors, split_labels
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.library import LibraryTrack, add_library_tracks
from streamgenre.importer.paths import find_audio_paths
from streamgenre.importer.workers import lower_priority
from streamgenre.model.model import Model
from streamgenre.parallel import map_in_processes
from streamgenre.sources.file_tags import read_file_tags
from streamgenre.sources.samples import ClipReader, is_regular_audio_file
from streamgenre.text import replace_surrogates
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.library import LibraryFile, LibraryFiles, add_library_track, compute_fingerprints

COMMIT_INTERVAL_S = 1.0

ProgressCallback = Callable[[int, int, str | None], None]
"""Receives the count of finished files, the total, and the latest file's path if it was fingerprinted."""


class _Task(NamedTuple):
    file: LibraryFile
    track_id: int | None
    """Set if an earlier run has fingerprinted this version of the file."""


class _FileContent(NamedTuple):
    tags: dict[str, list[str]]
    fingerprints: Fingerprints | None = None
    error: str = ""


@dataclass
class LibrarySummary:
    """The counts of files by outcome."""

    added_count: int = 0
    known_count: int = 0
    """The files whose audio the library already had."""
    error_count: int = 0
    no_genre_count: int = 0
    unknown_genres: Counter[str] = field(default_factory=Counter)


def _read_file(task: _Task) -> _FileContent:
    tags = read_file_tags(Path(task.file.path))
    if task.track_id:
        return _FileContent(tags)
    try:
        return _FileContent(tags, compute_fingerprints(ClipReader(task.file.path).read_blocks()))
    except (SourceError, OSError) as error:
        return _FileContent(tags, error=str(error))


def _find_genre(name: str, labels: Sequence[str]) -> str | None:
    """Return the label for `name` or for its nearest ancestor, or else for its last words: `acid jazz` is jazz."""
    words = re.split(r"[\s-]+", name)
    for suffix in (name, *(" ".join(words[index:]) for index in range(1, len(words)))):
        genre = find_label(suffix, DEFAULT_TAXONOMY) or suffix
        for candidate in (suffix, *reversed(get_ancestors(genre, {}))):
            if label := find_label(candidate, labels):
                return label
    return None


def map_genre_tags(tags: Sequence[str], model: Model) -> tuple[list[str], list[str]]:
    """Return the model's genres for the genre `tags`, each after its parents, and the names that match none."""
    genres, unknown_names = [], []
    for tag in tags:
        for name in [tag] if find_label(tag, model.labels) else split_labels(re.sub("[/,]", ";", tag)):
            if genre := _find_genre(name, model.labels):
                genres += [
                    *(parent for parent in get_ancestors(genre, model.taxonomy) if parent in model.labels),
                    genre,
                ]
            else:
                unknown_names.append(name)
    return list(dict.fromkeys(genres)), unknown_names


def _join_values(values: Sequence[str]) -> str:
    return ", ".join(filter(None, (" ".join(value.split()) for value in values)))


def _format_title(path: Path, tags: dict[str, list[str]]) -> str:
    """Return "Artist - Title", as streams send it. The file's name stands in for a missing title."""
    artist, title = _join_values(tags["artist"]), _join_values(tags["title"])
    is_artist_in_name = not title and artist.casefold() in path.stem.casefold()
    return replace_surrogates(" - ".join(filter(None, ["" if is_artist_in_name else artist, title or path.stem])))


class LibraryImporter:
    """One run of `tracks add`. An error in one file is counted and passed to `warn`."""

    def __init__(self, index: TrackIndex, history: ImportWriter, model: Model, warn: Callable[[str], None]) -> None:
        self.summary = LibrarySummary()
        self._index = index
        self._files = LibraryFiles(index)
        self._history = history
        self._model = model
        self._warn = warn
        self._pending_tags: list[LibraryTrack] = []

    def add_files(self, paths: Sequence[Path], job_count: int, on_progress: ProgressCallback) -> None:
        """Fingerprint the new and changed files, and store the tags of all."""
        tasks = list(self._iter_tasks(paths))
        if not tasks:
            return
        commit_time = time.monotonic() + COMMIT_INTERVAL_S
        on_progress(0, len(tasks), None)
        with closing(map_in_processes(_read_file, tasks, min(job_count, len(tasks)), lower_priority)) as contents:
            try:
                for done_count, (task, content) in enumerate(zip(tasks, contents, strict=True), 1):
                    self._add_file(task, content)
                    on_progress(done_count, len(tasks), None if task.track_id else task.file.path)
                    if time.monotonic() >= commit_time:
                        self._commit_tags()
                        commit_time = time.monotonic() + COMMIT_INTERVAL_S
            finally:
                self._commit_tags()

    def _iter_tasks(self, paths: Sequence[Path]) -> Iterator[_Task]:
        for path in paths:
            try:
                status = path.stat()
            except OSError as error:
                self._report_error(str(path), error.strerror or str(error))
                continue
            if not is_regular_audio_file(os.path.abspath(path)):
                self._report_error(str(path), "not an audio file")
                continue
            file = LibraryFile(os.path.abspath(path), status.st_size, status.st_mtime_ns)
            yield _Task(file, self._files.get_track_id(file))

    def _report_error(self, path: str, message: str) -> None:
        self.summary.error_count += 1
        self._warn(f"{path}: {message}")

    def _add_file(self, task: _Task, content: _FileContent) -> None:
        track_id = task.track_id
        if content.fingerprints is not None:
            try:
                track_id = add_library_track(self._index, content.fingerprints)
            except DataError as error:
                content = content._replace(error=str(error))
        if not track_id:
            self._report_error(task.file.path, content.error)
            return
        other_paths = self._files.list_paths(track_id)
        if other_paths:
            self.summary.known_count += 1
        else:
            self.summary.added_count += 1
        if not task.track_id:
            self._files.add_file(task.file, track_id)
        is_copy = any(path != task.file.path and Path(path).exists() for path in other_paths)
        if not is_copy or content.tags["title"] or content.tags["genre"]:  # An untagged copy must not erase tags.
            self._queue_tags(track_id, Path(task.file.path), content.tags)

    def _queue_tags(self, track_id: int, path: Path, tags: dict[str, list[str]]) -> None:
        genres, unknown_names = map_genre_tags(tags["genre"], self._model)
        if not genres:
            self.summary.no_genre_count += 1
            self.summary.unknown_genres.update(unknown_names)
        with self._index.convert_errors():
            track = self._index.get_track(track_id)
        self._pending_tags.append(
            LibraryTrack(track_id, _format_title(path, tags), genres, track.duration_s if track else 0)
        )

    def _commit_tags(self) -> None:
        tags, self._pending_tags = self._pending_tags, []
        if tags:
            with self._history.open_transaction() as database:
                add_library_tracks(database, self._index.directory.parent, tags)


def add_library(
    paths: Sequence[Path],
    state_dir: Path,
    model: Model,
    job_count: int,
    warn: Callable[[str], None],
    on_progress: ProgressCallback,
) -> LibrarySummary:
    """Add the audio files in `paths`, which may be directories. Genre tags are mapped to the genres of `model`."""
    audio_paths, scan_error_count = find_audio_paths(paths, warn)
    with (
        closing(ImportWriter(state_dir)) as history,
        TrackIndex(state_dir, max_used_id=history.get_max_track_id()) as index,
    ):
        history.add_model(model)
        importer = LibraryImporter(index, history, model, warn)
        importer.add_files(audio_paths, job_count, on_progress)
    importer.summary.error_count += scan_error_count
    return importer.summary
