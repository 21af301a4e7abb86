"""Manages the life cycle of a worker's sources, and confines an exception to the source that raised it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import TypeVarTuple

import numpy as np

from streamgenre.daemon import clock
from streamgenre.daemon.item_queue import ItemQueue
from streamgenre.daemon.jitter_buffer import get_duration_s
from streamgenre.daemon.messages import ResumeState, SourceJob, SourceUpdate, WorkerPlan, WorkerReport
from streamgenre.daemon.overload import LAG_THRESHOLD_S
from streamgenre.daemon.reader import QueuedItem, SourceEnded, SourceLost, SourceReader, Suspended
from streamgenre.daemon.recognition import WorkerRecognition
from streamgenre.daemon.source_processor import SourceProcessor
from streamgenre.events import Ending
from streamgenre.excerpts.recorder import ExcerptRecorder
from streamgenre.excerpts.writer import ExcerptWriter
from streamgenre.model.model import Model
from streamgenre.pipeline.labeler import Labeler, push_labelers
from streamgenre.settings import Source
from streamgenre.sources.base import AudioGap
from streamgenre.text import redact_urls

FAILURE_RETRY_DELAY_S = 10.0
READER_START_INTERVAL_S = 0.01
"""Icecast's listen backlog is five connections, and any more are retried only seconds later."""
MAX_REPORT_INTERVAL_S = 2.0
"""After this long with no update to send, an empty report is sent as a heartbeat."""
STALL_GRACE_S = 3.0
"""A reader that is this far past its stall timeout is blocked in a library call, and is replaced."""
EXCERPT_FLUSH_TIMEOUT_S = 0.4
Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)


class SourceSupervisor:
    """Owns a reader and a processor for each source, and sends their updates to the main process over `connection`.

    All methods are for the analysis thread. `stopping` is set when the worker must exit.
    """

    def __init__(self, connection: Connection, plan: WorkerPlan, model: Model, stopping: threading.Event) -> None:
        self.plan = plan
        self.processors: dict[SourceReader, SourceProcessor] = {}
        self.item_queue = ItemQueue(self.processors)
        self._connection = connection
        self._model = model
        self._stopping = stopping
        self._excerpt_writer = ExcerptWriter(plan.state_dir, plan.excerpts_mb)
        self._recognition = WorkerRecognition(plan.state_dir, plan.max_track_id)
        self._files_released = threading.Event()
        self._wall_offset = clock.measure_wall_offset()
        self._next_heartbeat_time = 0.0

    def apply_plan(self, plan: WorkerPlan, new_model: Model | None, resume_states: dict[str, ResumeState]) -> None:
        """Update the running sources and start the new ones. Sources that `plan` omits must have been ended."""
        previous_options = {job.source: job.options for job in self.plan.jobs}
        self.plan = plan
        self._model = new_model or self._model
        self._excerpt_writer.set_limit(plan.excerpts_mb)
        jobs = {job.source: job for job in plan.jobs}
        for reader, processor in list(self.processors.items()):
            job = jobs.pop(reader.source)
            if new_model or job.options != previous_options[job.source]:
                self.call_isolated(reader, processor.replace_model, self._model, job.options)
            self._update_recorder(processor, job)
        readers = [self._add_source(job, resume_states[job.source.name]) for job in jobs.values()]
        threading.Thread(target=self._start_readers, args=[readers], daemon=True).start()
        if not plan.holds_files:
            self._files_released.set()

    def _add_source(self, job: SourceJob, resume_state: ResumeState) -> SourceReader:
        self._send_updates([])  # Adding many sources can outlast the heartbeat interval.
        labeler = self._create_labeler(job)
        processor = SourceProcessor(job.source.name, labeler, resume_state, clock.read_monotonic(), self.plan.is_fast)
        if abs(resume_state.position.wall_offset - self._wall_offset) > clock.MIN_CLOCK_STEP_S:
            self._send_updates(processor.apply_clock_step(self._wall_offset))
        self._update_recorder(processor, job)
        if job.recognizes_tracks:
            self._recognition.recognizers[job.source.name] = processor.create_recognizer()
        return self._create_reader(job.source, processor)

    def _create_labeler(self, job: SourceJob) -> Labeler:
        return Labeler(self._model, source=job.source.name, options=job.options)

    def _create_reader(self, source: Source, processor: SourceProcessor) -> SourceReader:
        reader = SourceReader(source, self.item_queue.inbox, self.plan.is_fast, self._files_released)
        reader.set_pulse_pin(processor.pulse_pin)
        self.processors[reader] = processor
        return reader

    def _update_recorder(self, processor: SourceProcessor, job: SourceJob) -> None:
        if not job.keeps_excerpts:
            processor.recorder = None
        elif not processor.recorder:
            processor.recorder = ExcerptRecorder(processor.labeler, self._excerpt_writer)

    def _start_readers(self, readers: list[SourceReader]) -> None:
        for reader in readers:
            try:
                reader.start()
            except RuntimeError:
                item = SourceEnded("the system allows no more threads")
                self.item_queue.inbox.put(QueuedItem(reader, item, clock.read_monotonic()))
            self._stopping.wait(READER_START_INTERVAL_S)

    def end_source(self, reader: SourceReader, ending: Ending) -> ResumeState:
        """End and remove the source of a cancelled `reader`. Return the state for a successor of the same name."""
        processor = self.processors[reader]
        if processor.status.state != "ended" or ending == "removed":
            self.call_isolated(reader, self._drop_backlog, reader, processor)
            if not self.call_isolated(reader, processor.end_source, ending, ending, clock.read_monotonic()):
                processor.end_source(ending, detail=ending, now=clock.read_monotonic())
            self._send_updates([processor.collect_update()])
        self._send_updates([self._recognition.remove_source(reader.source.name, self._stopping.is_set())])
        self.item_queue.pending.pop(reader, None)
        del self.processors[reader]
        return processor.get_resume_state()

    def _drop_backlog(self, reader: SourceReader, processor: SourceProcessor) -> None:
        """Count an ending source's unlabelled audio as dropped, unless it is a file, which can be read again."""
        items = (queued_item.item for queued_item in self.item_queue.pending.get(reader, ()))
        blocks = [item for item in items if isinstance(item, np.ndarray)]
        if reader.recording is None:
            jitter_buffer = processor.jitter_buffer
            if blocks or (jitter_buffer.is_overloaded and jitter_buffer.lag_s > LAG_THRESHOLD_S):
                processor.handle_item(Suspended(), processor.last_audio_time)
        elif blocks and not reader.recording.is_prerecorded:
            gap = AudioGap(sum(map(get_duration_s, blocks)), "the source was stopped")
            processor.handle_item(gap, clock.read_monotonic())

    def tick_sources(self, now: float) -> None:
        """Run every processor's timers, and replace the readers that are blocked past their stall timeout."""
        for reader, processor in list(self.processors.items()):
            if items := self.item_queue.pending.get(reader):  # A processor's time must not pass its next item.
                self.call_isolated(reader, processor.handle_tick, min(now, items[0].arrival_time))
            elif (
                processor.is_on_air
                and now - processor.last_audio_time > STALL_GRACE_S
                and (cause := reader.describe_stall(STALL_GRACE_S))
            ):
                self.call_isolated(reader, self._replace_reader, reader, cause, now)
            else:
                self.call_isolated(reader, processor.handle_tick, now)

    def check_wall_clock(self) -> None:
        """Apply any step of the wall clock to all sources."""
        wall_offset = clock.measure_wall_offset()
        if abs(wall_offset - self._wall_offset) > clock.MIN_CLOCK_STEP_S:
            self._wall_offset = wall_offset
            self._send_updates(
                update for processor in self.processors.values() for update in processor.apply_clock_step(wall_offset)
            )

    def label_batch(self, readers: Iterable[SourceReader]) -> None:
        """Label the pending blocks of the sources of `readers` in one batch, and send their updates."""
        processors = {reader: self.processors[reader] for reader in readers if reader in self.processors}
        batch = {reader: processor for reader, processor in processors.items() if processor.pending_blocks}
        try:
            results = push_labelers([(processor.labeler, processor.pending_blocks) for processor in batch.values()])
        except Exception:  # Any source of the batch may be the cause, and every labeler is in an unknown state.
            for reader, processor in batch.items():
                self._replace_labeler(reader)
                self.call_isolated(reader, processor.label_pending_blocks)
        else:
            for (reader, processor), events in zip(batch.items(), results, strict=True):
                self.call_isolated(reader, processor.handle_labeler_events, events)
        updates = []
        for reader, processor in processors.items():
            try:
                updates.append(processor.collect_update())
            except Exception as error:
                self._fail_source(reader, error)
        self._send_updates(updates)

    def call_isolated(
        self, reader: SourceReader, function: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> bool:
        """Call `function`, and return whether it succeeded. An exception fails only the source of `reader`."""
        try:
            function(*arguments)
        except Exception as error:
            self._fail_source(reader, error)
            return False
        if time.monotonic() >= self._next_heartbeat_time:
            self._send_updates([])
        return True

    def _fail_source(self, reader: SourceReader, error: Exception) -> None:
        """End a recording as failed, or report a live source as lost and retry it after FAILURE_RETRY_DELAY_S."""
        if (processor := self.processors.get(reader)) is None:
            return
        cause = redact_urls(f"analysis failed with {type(error).__name__}: {error}")
        is_ending = reader.cancelled.is_set()
        reader.cancelled.set()
        self.item_queue.pending.pop(reader, None)
        self._replace_labeler(reader)
        processor.discard_audio()
        if is_ending:
            log.error("%s: %s", reader.source.name, cause)
        elif reader.is_repeatable:
            self._replace_reader(reader, cause, clock.read_monotonic(), FAILURE_RETRY_DELAY_S)
        else:
            processor.handle_item(SourceEnded(cause), clock.read_monotonic())
            self._create_reader(reader.source, self.processors.pop(reader))  # It is never started: it yields no items.
        self._send_updates([processor.collect_update()])

    def _replace_labeler(self, reader: SourceReader) -> None:
        job = next(job for job in self.plan.jobs if job.source == reader.source)
        processor = self.processors[reader]
        processor.replace_labeler(self._create_labeler(job))
        self._update_recorder(processor, job)

    def _replace_reader(self, reader: SourceReader, cause: str, now: float, delay_s: float = 0.0) -> None:
        self.processors[reader].handle_item(SourceLost(cause), now)
        reader.cancelled.set()
        new_reader = self._create_reader(reader.source, self.processors.pop(reader))
        new_reader.start_delay_s = delay_s
        self._start_readers([new_reader])

    def _send_updates(self, updates: Iterable[SourceUpdate | None]) -> None:
        """Send a report if there are any `updates` or a heartbeat is due."""
        report = WorkerReport(list(filter(None, updates)), self._excerpt_writer.dropped_count)
        for update in report.updates:
            self._recognition.complete_update(update)
        if report.updates or time.monotonic() >= self._next_heartbeat_time:
            self._next_heartbeat_time = time.monotonic() + MAX_REPORT_INTERVAL_S
            self._connection.send(report)

    def flush_excerpts(self) -> None:
        self._excerpt_writer.flush(EXCERPT_FLUSH_TIMEOUT_S)
