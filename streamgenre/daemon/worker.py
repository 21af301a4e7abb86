"""A worker process: one reader thread per source, and one analysis thread that schedules their audio in batches."""

import logging
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from streamgenre.daemon import clock
from streamgenre.daemon.load_monitor import LoadMonitor
from streamgenre.daemon.messages import Assignment, ResumeState
from streamgenre.daemon.reader import SourceReader
from streamgenre.daemon.source_processor import SourceProcessor
from streamgenre.daemon.source_supervisor import SourceSupervisor
from streamgenre.daemon.system import raise_open_file_limit, set_cpu_affinity, trim_heap
from streamgenre.events import Ending
from streamgenre.sources.base import TitleChange

TICK_INTERVAL_S = 0.25
IDLE_TIMEOUT_S = 1.2
"""The timeout for an item while no jitter buffer holds audio. A wake-up costs more than a tick does."""
BATCH_DELAY_PER_SOURCE_S = 0.002
MAX_BATCH_DELAY_S = 0.03
FAST_BATCH_DELAY_S = 0.015
"""After the first item, the thread waits briefly for more, since a batch costs far less than its blocks do singly."""
BATCH_BLOCK_COUNT = 32
MAX_ITEMS_PER_SOURCE = 16
"""Sources are served in round-robin order, this many items at a time, so that a fast one cannot starve the others."""
MAX_ITEMS_PER_ITERATION = 256
STOP_LABELLING_TIMEOUT_S = 0.2
HEAP_TRIM_INTERVAL_S = 15.0


class Worker:
    """Applies the assignments that the main process sends over `connection`, and schedules their analysis."""

    def __init__(self, connection: Connection, first_assignment: Assignment) -> None:
        assert first_assignment.model
        self._connection = connection
        self._assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
        self._assignments.put(first_assignment)
        self._stopping = threading.Event()
        self._ending: Ending = "stopped"
        self._supervisor = SourceSupervisor(connection, first_assignment.plan, first_assignment.model, self._stopping)
        self._item_queue = self._supervisor.item_queue
        self._load_monitor = LoadMonitor(connection, self._supervisor)
        self._next_tick_time = 0.0
        self._next_trim_time = 0.0
        self._is_any_buffer_holding = False
        self._unpinned_cores: set[int] | None = None

    def run(self) -> None:
        """Run the analysis thread until the main process requests a stop or closes the connection."""
        threading.Thread(target=self._receive_messages, daemon=True).start()
        threading.Thread(target=self._load_monitor.run_shedder, args=[self._stopping], daemon=True).start()
        while not self._stopping.is_set():
            while not self._assignments.empty():
                self._apply_assignment(self._assignments.get())
            self._run_iteration()
        self._supervisor.check_wall_clock()
        self._end_sources(list(self._supervisor.processors), self._ending)
        self._supervisor.flush_excerpts()

    def _receive_messages(self) -> None:
        with suppress(EOFError, OSError):
            while isinstance(message := self._connection.recv(), Assignment):
                self._assignments.put(message)
                self._item_queue.wake_consumer()
            self._ending = message.ending
        self._stopping.set()
        self._item_queue.wake_consumer()

    def _apply_assignment(self, assignment: Assignment) -> None:
        self._pin_to_core(assignment.core)
        sources = {job.source for job in assignment.plan.jobs}
        removed_readers = [reader for reader in self._supervisor.processors if reader.source not in sources]
        resume_states = assignment.resume_states | self._end_sources(removed_readers, "removed")
        self._supervisor.apply_plan(assignment.plan, assignment.model, resume_states)
        self._run_tick(clock.read_monotonic())

    def _pin_to_core(self, core: int | None) -> None:
        if core is not None:
            self._unpinned_cores = self._unpinned_cores or os.sched_getaffinity(0)
            set_cpu_affinity([core])
        elif self._unpinned_cores:
            set_cpu_affinity(self._unpinned_cores)
            self._unpinned_cores = None

    def _end_sources(self, readers: list[SourceReader], ending: Ending) -> dict[str, ResumeState]:
        """End the sources of `readers`, and return their resume states by name.

        At shutdown, first label queued audio for up to STOP_LABELLING_TIMEOUT_S.
        """
        for reader in readers:
            reader.cancelled.set()
        self._item_queue.receive_items()
        deadline = time.monotonic() + STOP_LABELLING_TIMEOUT_S
        while self._stopping.is_set() and self._item_queue.pending and time.monotonic() < deadline:
            self._process_pending_items(BATCH_BLOCK_COUNT)
        return {reader.source.name: self._supervisor.end_source(reader, ending) for reader in readers}

    def _run_iteration(self) -> None:
        """Wait for items, process a bounded number of them, and run a tick if one is due."""
        if not self._item_queue.pending:
            self._wait_for_items()
        now = clock.read_monotonic()
        self._item_queue.receive_items()
        self._supervisor.check_wall_clock()
        self._process_pending_items(MAX_ITEMS_PER_ITERATION)
        if now >= self._next_tick_time and not self._stopping.is_set():
            self._run_tick(now)

    def _wait_for_items(self) -> None:
        start_time = time.monotonic()
        if self._item_queue.wait_for_item(TICK_INTERVAL_S if self._is_any_buffer_holding else IDLE_TIMEOUT_S):
            delay_s = min(BATCH_DELAY_PER_SOURCE_S * (len(self._supervisor.processors) - 1), MAX_BATCH_DELAY_S)
            self._stopping.wait(FAST_BATCH_DELAY_S if self._supervisor.plan.is_fast else delay_s)
        self._load_monitor.idle_s += time.monotonic() - start_time

    def _process_pending_items(self, max_item_count: int) -> None:
        """Process items until there are none or `max_item_count` is reached. The last source may exceed it."""
        was_stopping = self._stopping.is_set()
        item_counts: dict[SourceReader, int] = {}
        total_item_count = block_count = 0
        for reader in list(self._item_queue.pending):
            processor = self._supervisor.processors[reader]
            item_counts[reader] = self._feed_processor(reader, processor)
            total_item_count += item_counts[reader]
            block_count += len(processor.pending_blocks)
            if total_item_count >= max_item_count or self._stopping.is_set() != was_stopping:
                break
            if block_count >= BATCH_BLOCK_COUNT:
                self._label_and_release(item_counts)
                item_counts = {}
                block_count = 0
        self._label_and_release(item_counts)

    def _feed_processor(self, reader: SourceReader, processor: SourceProcessor) -> int:
        """Pass `processor` its next items, move `reader` to the end of the round robin, and return the item count."""
        items = self._item_queue.pending.pop(reader)
        processor.status.decode_errors = reader.decode_errors
        processor.jitter_buffer.chunk_s = reader.chunk_s
        item_count = 0
        while items and item_count < MAX_ITEMS_PER_SOURCE:
            if item_count and processor.pending_blocks and isinstance(items[0].item, TitleChange):
                break  # A title would make the processor label its pending blocks immediately, outside any batch.
            _, item, arrival_time = items.popleft()
            item_count += 1
            if not self._supervisor.call_isolated(reader, processor.handle_item, item, arrival_time):
                return item_count
        if items:
            self._item_queue.pending[reader] = items
        self._is_any_buffer_holding |= processor.jitter_buffer.is_holding
        if reader.is_suspendable:
            self._load_monitor.live_item_count += item_count
        return item_count

    def _label_and_release(self, item_counts: dict[SourceReader, int]) -> None:
        """Label one batch, and only then release its items' queue capacity."""
        self._supervisor.label_batch(item_counts)
        for reader, item_count in item_counts.items():
            reader.queue_limiter.release(item_count)

    def _run_tick(self, now: float) -> None:
        self._next_tick_time = now + TICK_INTERVAL_S
        self._supervisor.tick_sources(now)
        self._load_monitor.check_overload(now)
        self._label_all_sources()
        if now >= self._next_trim_time:
            self._next_trim_time = now + HEAP_TRIM_INTERVAL_S
            trim_heap()
        processors = self._supervisor.processors.values()
        self._is_any_buffer_holding = any(processor.jitter_buffer.is_holding for processor in processors)

    def _label_all_sources(self) -> None:
        """Label every source's pending blocks in batches, and send the updates after each batch."""
        batch: list[SourceReader] = []
        block_count = 0
        for reader, processor in list(self._supervisor.processors.items()):
            batch.append(reader)
            block_count += len(processor.pending_blocks)
            if block_count >= BATCH_BLOCK_COUNT and not self._stopping.is_set():
                self._supervisor.label_batch(batch)
                batch = []
                block_count = 0
        if not self._stopping.is_set():
            self._supervisor.label_batch(batch)


def main() -> None:
    """Run a worker on the connection whose file descriptor is the first command-line argument."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)  # A worker stops on a StopRequest, or when the main process exits.
    logging.basicConfig(format="streamgenre: %(message)s")
    raise_open_file_limit()
    connection = Connection(int(sys.argv[1]))
    with suppress(ConnectionError, EOFError):
        if isinstance(first_message := connection.recv(), Assignment):
            Worker(connection, first_message).run()
    os._exit(0)  # Readers may be inside FFmpeg or PortAudio, which do not survive the interpreter's shutdown.


if __name__ == "__main__":
    main()
