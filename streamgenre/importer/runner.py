"""Runs an import: finds, timestamps and measures the files, labels them in parallel, and stores the segments."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from streamgenre.errors import DataError, SourceError
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.files import hold_exclusive_lock
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.replacement import ReplacementSummary
from streamgenre.history.staging import delete_staged_batches, get_staging_directory, get_staging_source
from streamgenre.importer.batch_writer import BatchWriter
from streamgenre.importer.batches import Batch, CoveredIntervals, may_add_time, plan_batches, select_pending_files
from streamgenre.importer.labelling import BatchResult
from streamgenre.importer.paths import find_audio_paths
from streamgenre.importer.patterns import FilenamePattern
from streamgenre.importer.recognition import ImportRecognizer
from streamgenre.importer.relocation import FileMatcher
from streamgenre.importer.replacer import Replacer
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.staging import BatchCache
from streamgenre.importer.timestamps import TimestampedFile, timestamp_file
from streamgenre.importer.workers import label_batches, measure_files
from streamgenre.model.serialization import load_model
from streamgenre.parallel import WorkerDiedError
from streamgenre.periods import DAY_S
from streamgenre.text import format_duration
from streamgenre.times import to_local_datetime

MAX_UNREPORTED_OVERLAP_S = 300
"""Some loggers overlap consecutive files by a minute or two."""
_RESUME_HINT = "run the same command again to resume"

ProgressCallback = Callable[[str, float, float | None], None]
"""Receives the activity, the amount completed and the total."""
FileCallback = Callable[[TimestampedFile, int, int], None]
"""Receives a file that has been labelled, its number from 1, and the count of files to label."""


class ImportSummary(NamedTuple):
    """The duration that an import added, and the count of files whose time the history already had."""

    stored_s: float
    skipped_file_count: int


def format_file_count(file_count: int) -> str:
    return "1 file" if file_count == 1 else f"{file_count} files"


class ImportRunner:
    """One import. An error in one file is counted and passed to `warn`, and the other files are still imported."""

    def __init__(
        self,
        settings: ImportSettings,
        zone: tzinfo | None,
        job_count: int,
        warn: Callable[[str], None],
        open_progress: Callable[[], AbstractContextManager[ProgressCallback]],
    ) -> None:
        self._settings = settings
        self._zone = zone
        self._job_count = job_count
        self._warn = warn
        self._open_progress = open_progress
        self._recognizer = ImportRecognizer(settings.state_dir, settings.source, warn)
        self._now = time.time()
        self.file_error_count = 0
        self.scan_error_count = 0

    def timestamp_files(self, paths: Sequence[Path], pattern: FilenamePattern | None) -> list[TimestampedFile]:
        """Return the audio files in `paths` whose start time can be determined, sorted by that time."""
        files = []
        audio_paths, self.scan_error_count = find_audio_paths(paths, self._warn)
        with self._open_progress() as report_progress:
            for index, path in enumerate(audio_paths):
                report_progress("Timestamping", index, len(audio_paths))
                try:
                    files.append(timestamp_file(path, self._zone, pattern, self._now))
                except (DataError, SourceError, OSError) as error:
                    self._report_file_error(path, error)
        return self._reject_numbered_siblings(sorted(files, key=lambda file: (file.start_time, file.path)))

    def measure_durations(self, files: Sequence[TimestampedFile], covered: CoveredIntervals) -> list[TimestampedFile]:
        """Measure each file that may extend outside `covered`, and return `files` without those that are rejected."""
        files_by_path = {file.path: file for file in files}
        candidates = [file for file in files if may_add_time(file, covered)]
        with (
            self._open_progress() as report_progress,
            closing(measure_files(candidates, self._zone, self._job_count)) as results,
        ):
            for measured_count, (file, result) in enumerate(zip(candidates, results, strict=True), 1):
                report_progress("Measuring", measured_count, len(candidates))
                if isinstance(result, Exception):
                    self._report_file_error(file.path, result)
                    del files_by_path[file.path]
                else:
                    files_by_path[file.path] = result
        accepted_files = list(files_by_path.values())
        self._warn_of_overlaps([file for file in accepted_files if file.is_measured])
        self._warn_of_retention(accepted_files)
        return accepted_files

    def import_files(self, files: Sequence[TimestampedFile], on_file_stored: FileCallback) -> ImportSummary:
        """Label and store the time of `files` that the history lacks. `files` must be sorted and not empty."""
        settings = self._settings
        with self._open_history() as history:
            stored_intervals = history.get_covered_intervals(settings.source, files[0].start_time, math.inf)
            covered = CoveredIntervals.from_stored(self._now, stored_intervals)
            writer = BatchWriter(history, ExcerptStore(settings.state_dir, settings.excerpts_mb))
            with self._explain_interruption(lambda: f"after adding {format_duration(writer.stored_s)}"):
                files = self.measure_durations(self._reconcile_recordings(history, files), covered)
                pending_files = select_pending_files(files, covered)
                self._label_files(pending_files, settings, covered, writer.add_result, on_file_stored)
        return ImportSummary(writer.stored_s, len(files) - len(pending_files))

    def replace_files(
        self, files: Sequence[TimestampedFile], on_file_labelled: FileCallback
    ) -> ReplacementSummary | None:
        """Label the sorted `files`, and atomically replace their time. Return None if nothing was labelled."""
        settings = self._settings
        directory = get_staging_directory(settings.state_dir, settings.source)
        with self._open_history() as history:
            directory.mkdir(exist_ok=True)
            with hold_exclusive_lock(directory / "lock", f"the source {settings.source}"):
                covered = CoveredIntervals.from_stored(self._now, history.get_open_intervals(settings.source))
                with self._explain_interruption(lambda: "with the history unchanged"):
                    files = select_pending_files(self.measure_durations(files, covered), covered)
                    replacer = Replacer(history, settings, files)
                    self._recognizer.forget_intervals(replacer.get_vacated_intervals())
                    staging_settings = replace(settings, source=get_staging_source(settings.source))
                    cache = BatchCache(directory, settings, covered)
                    self._label_files(files, staging_settings, covered, replacer.add_result, on_file_labelled, cache)
                summary = replacer.commit()
                delete_staged_batches(settings.state_dir, settings.source)
        return summary

    @contextmanager
    def _open_history(self) -> Iterator[ImportWriter]:
        model = load_model(self._settings.model_path)
        with closing(ImportWriter(self._settings.state_dir)) as history:
            history.add_model(model)
            self._recognizer.max_used_id = history.get_max_track_id()
            if not self._settings.save_excerpts:
                history.disable_playback(self._settings.source)
            yield history

    @contextmanager
    def _explain_interruption(self, describe_state: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._warn(f"stopped {describe_state()}; {_RESUME_HINT}")
            raise
        except WorkerDiedError as error:
            raise WorkerDiedError(f"{error} {describe_state()}; {_RESUME_HINT}") from None

    def _reconcile_recordings(self, history: ImportWriter, files: Sequence[TimestampedFile]) -> list[TimestampedFile]:
        """Store the new paths of moved files. Return `files` without those that the history has at another time."""
        recordings = history.list_recordings(self._settings.source)
        matcher = FileMatcher(files)
        history.update_paths(
            [(match.recording, match.file.absolute_path) for match in matcher.find_relocated(recordings)]
        )
        previous_start_times = {
            match.file: match.recording.file_start_time for match in matcher.find_shifted(recordings)
        }
        for file, start_time in previous_start_times.items():
            start = to_local_datetime(start_time, self._zone)
            self._report_file_error(
                file.path, f"was imported with the start time {start:%Y-%m-%d %H:%M:%S %z}; pass --replace to move it"
            )
        return [file for file in files if file not in previous_start_times]

    def _report_file_error(self, path: Path, error: Exception | str) -> None:
        self.file_error_count += 1
        self._warn(f"{path}: {error.strerror if isinstance(error, OSError) and error.strerror else error}")

    def _reject_numbered_siblings(self, files: Sequence[TimestampedFile]) -> list[TimestampedFile]:
        """Reject files with one start time whose names differ only in digits: parts, channels or an unparsed field."""

        def get_key(file: TimestampedFile) -> tuple[float, str]:
            return file.start_time, re.sub(r"\d+", "0", file.path.stem)

        stems_by_key = defaultdict(set)
        for file in files:
            stems_by_key[get_key(file)].add(file.path.stem)
        accepted_files = []
        for file in files:
            if other_stems := stems_by_key[get_key(file)] - {file.path.stem}:
                self._report_file_error(
                    file.path,
                    f"has the same start time as {min(other_stems)}, whose name differs only in digits; "
                    "put each file's start time in its name, or pass a --pattern that parses those digits",
                )
            else:
                accepted_files.append(file)
        return accepted_files

    def _warn_of_overlaps(self, files: Sequence[TimestampedFile]) -> None:
        for earlier, later in pairwise(files):
            overlap_s = min(earlier.end_time, later.end_time) - later.start_time
            if overlap_s > min(MAX_UNREPORTED_OVERLAP_S, later.duration_s / 4):
                self._warn(
                    f"{later.path}: skipping its first {format_duration(overlap_s)}, which overlaps {earlier.path}"
                )

    def _warn_of_retention(self, files: Sequence[TimestampedFile]) -> None:
        if not (retention_days := self._settings.retention_days):
            return
        if expired_count := sum(file.end_time < self._now - retention_days * DAY_S for file in files):
            self._warn(
                f"the daemon will delete the segments of {format_file_count(expired_count)} "
                f"older than retention_days = {retention_days:g}"
            )

    def _label_files(
        self,
        files: Sequence[TimestampedFile],
        settings: ImportSettings,
        covered: CoveredIntervals,
        add_result: Callable[[BatchResult], None],
        on_file_done: FileCallback,
        cache: BatchCache | None = None,
    ) -> None:
        batches = plan_batches(files)
        done_file_count = 0
        with self._open_progress() as report_progress:
            label = partial(self._label_batches, settings, covered, report_progress)
            with closing(cache.iter_results(batches, label) if cache else label(batches)) as results:
                for result, batch in zip(results, batches, strict=True):
                    self._recognizer.recognize_batch(result)
                    if cache:
                        cache.store_result(batch, result)
                    add_result(result)
                    for file in batch.files:
                        done_file_count += 1
                        on_file_done(file, done_file_count, len(files))
                        if gap_s := result.gap_s.get(file.path):
                            self._warn(f"{file.path}: timestamp gaps leave {format_duration(gap_s)} unmonitored")
                        if file.path in result.errors:
                            self._report_file_error(file.path, result.errors[file.path])

    def _label_batches(
        self,
        settings: ImportSettings,
        covered: CoveredIntervals,
        report_progress: ProgressCallback,
        batches: Sequence[Batch],
    ) -> Generator[BatchResult, None, None]:
        total_s = sum(file.duration_s for batch in batches for file in batch.files)
        if batches:
            yield from label_batches(
                batches,
                settings,
                covered,
                self._job_count,
                on_progress=lambda decoded_s: report_progress("Importing", decoded_s, total_s),
            )
