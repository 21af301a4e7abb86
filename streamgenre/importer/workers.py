"""Measures files and labels batches in worker processes."""

import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Sequence
from datetime import tzinfo
from functools import partial
from multiprocessing.sharedctypes import Synchronized

from streamgenre.excerpts.writer import ExcerptWriter
from streamgenre.importer.batches import Batch, CoveredIntervals
from streamgenre.importer.labelling import BatchLabeler, BatchResult
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.timestamps import TimestampedFile, measure_file
from streamgenre.model.serialization import load_model
from streamgenre.parallel import map_in_processes
from streamgenre.pipeline.labeler import Labeler

NICENESS = 5
"""Gives priority to a daemon on the same machine, whose input is real-time."""
MAX_SERIAL_MEASURING_S = 1.0
"""Most files are measured in a few reads, so that starting processes would cost more than it saves."""

LabelBatches = Callable[[Sequence[Batch]], Generator[BatchResult, None, None]]


class _BatchWorker:
    """The state that a worker process reuses across batches."""

    def __init__(
        self, settings: ImportSettings, covered: CoveredIntervals, add_progress: Callable[[float], None]
    ) -> None:
        model = load_model(settings.model_path)
        self._make_labeler = partial(Labeler, model, source=settings.source, windows=False, options=settings.options)
        self._excerpt_writer = (
            ExcerptWriter(settings.state_dir, settings.excerpts_mb, blocking=True) if settings.save_excerpts else None
        )
        self._recognizes_tracks = settings.recognize_tracks
        self._covered = covered
        self._add_progress = add_progress

    def label_batch(self, batch: Batch, prefetch: bool) -> BatchResult:
        labeler = BatchLabeler(
            self._make_labeler, self._excerpt_writer, self._covered, self._add_progress, self._recognizes_tracks
        )
        result = labeler.label_batch(batch, prefetch)
        if self._excerpt_writer:
            self._excerpt_writer.flush()
        return result


_worker: _BatchWorker
"""Set in each worker process. A pool initializer can pass state to `_label_in_worker` only through a global."""


def lower_priority() -> None:
    os.nice(NICENESS)


def _initialize_worker(settings: ImportSettings, covered: CoveredIntervals, decoded_s: "Synchronized[float]") -> None:
    def add_progress(seconds: float) -> None:
        with decoded_s.get_lock():
            decoded_s.value += seconds

    global _worker
    lower_priority()
    _worker = _BatchWorker(settings, covered, add_progress)


def _label_in_worker(batch: Batch, prefetch: bool) -> BatchResult:
    return _worker.label_batch(batch, prefetch)


def measure_files(
    files: Sequence[TimestampedFile], zone: tzinfo | None, job_count: int
) -> Generator[TimestampedFile | Exception, None, None]:
    """Yield the result of `measure_file` for each file."""
    measure = partial(measure_file, zone=zone)
    deadline = time.monotonic() + MAX_SERIAL_MEASURING_S
    for index, file in enumerate(files):
        worker_count = min(job_count, len(files) - index)
        if worker_count > 1 and time.monotonic() > deadline:
            yield from map_in_processes(measure, files[index:], worker_count, lower_priority)
            return
        yield measure(file)


def label_batches(
    batches: Sequence[Batch],
    settings: ImportSettings,
    covered: CoveredIntervals,
    job_count: int,
    on_progress: Callable[[float], None],
) -> Generator[BatchResult, None, None]:
    """Yield each batch's result in order. `on_progress` receives the seconds of audio decoded so far."""
    decoded_s = multiprocessing.get_context("spawn").Value("d", 0.0)
    return map_in_processes(
        partial(_label_in_worker, prefetch=job_count >= 2 * len(batches)),
        batches,
        worker_count=min(job_count, len(batches)),
        initializer=partial(_initialize_worker, settings, covered, decoded_s),
        on_poll=lambda: on_progress(decoded_s.get_obj().value),
    )
