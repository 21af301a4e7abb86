"""Saves the labelled batches of `import --replace`, so that an interrupted run resumes."""

import hashlib
import json
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from streamgenre import __version__
from streamgenre.errors import DataError
from streamgenre.events import Segment
from streamgenre.files import write_atomically
from streamgenre.history.recordings import RecordedInterval
from streamgenre.importer.batches import Batch, CoveredIntervals
from streamgenre.importer.labelling import BatchResult
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.workers import LabelBatches
from streamgenre.tracks.records import Play


def _get_file_version(path: Path | None) -> tuple[int, int] | None:
    with suppress(OSError):
        if path:
            status = os.stat(path)
            return status.st_size, status.st_ctime_ns
    return None


def _read_result(path: Path) -> BatchResult | None:
    try:
        content = msgspec.convert(
            json.loads(path.read_bytes()), tuple[list[Segment], list[RecordedInterval], list[Play], list[Play]]
        )
    except (OSError, ValueError):
        return None
    return BatchResult(*content)


def _write_result(path: Path, result: BatchResult) -> None:
    with write_atomically(path) as file:  # msgspec cannot encode a path that is not valid UTF-8.
        segments, plays, first_plays = msgspec.to_builtins([result.segments, result.plays, result.first_plays])
        file.write(json.dumps([segments, result.recordings, plays, first_plays]).encode())


class BatchCache:
    """Stores each batch's result under a digest of its inputs: the files, their times, the model and the options."""

    def __init__(self, directory: Path, settings: ImportSettings, covered: CoveredIntervals) -> None:
        self._directory = directory
        self._covered = covered
        model_version = settings.model_path, _get_file_version(settings.model_path)
        self._labelling_inputs = (
            __version__,
            model_version,
            settings.options,
            settings.save_excerpts,
            settings.recognize_tracks,
        )
        self._pending_paths: dict[Path, Path] = {}
        """For each batch that is not stored yet, its path by the path of its first file."""

    def _get_path(self, batch: Batch) -> Path:
        files = [
            (
                file.absolute_path,
                _get_file_version(file.path),
                file.start_time,
                list(self._covered.find_gaps(file.start_time, file.end_time)),
            )
            for file in (*batch.files, *batch.next_files)
        ]
        inputs = ascii((self._labelling_inputs, len(batch.files), files))
        return self._directory / f"{hashlib.sha256(inputs.encode()).hexdigest()}.json"

    def iter_results(self, batches: Sequence[Batch], label: LabelBatches) -> Generator[BatchResult, None, None]:
        """Yield each batch's result in order. `label` is called for those that no earlier run has stored."""
        paths = [self._get_path(batch) for batch in batches]
        is_cached = [_read_result(path) is not None for path in paths]
        pending_batches = [batch for batch, has_result in zip(batches, is_cached, strict=True) if not has_result]
        with closing(label(pending_batches)) as results:
            for batch, path, has_result in zip(batches, paths, is_cached, strict=True):
                result = _read_result(path) if has_result else next(results)
                if result is None:
                    raise DataError(f"{path} was deleted during the import; run the import again")
                if not has_result:
                    self._pending_paths[batch.files[0].path] = path
                yield result

    def store_result(self, batch: Batch, result: BatchResult) -> None:
        """Store a result of `iter_results` once it has its plays, unless it is stored already or incomplete."""
        path = self._pending_paths.pop(batch.files[0].path, None)
        if path and not (result.errors or result.is_recognition_incomplete):
            _write_result(path, result)
