"""Measures a worker's load, drives load shedding, and reports overload to the main process."""

import threading
import time
from multiprocessing.connection import Connection

from streamgenre.daemon.overload import UPDATE_INTERVAL_S, LoadReport, LoadShedder, OverloadDetector
from streamgenre.daemon.source_supervisor import SourceSupervisor

MIN_BUSY_SHARE = 0.4
"""If the analysis thread is busy for less than this share of the time, late audio is not waiting for the CPU."""
MAX_QUEUE_DELAY_S = 20.0
"""A worker whose audio is queued for longer is overloaded, even if it has no stream that it could suspend."""


class LoadMonitor:
    """Monitors the sources of `supervisor`. The analysis thread increments `idle_s` and `live_item_count`."""

    def __init__(self, connection: Connection, supervisor: SourceSupervisor) -> None:
        self.idle_s = 0.0
        """The total time that the analysis thread has waited for audio."""
        self.live_item_count = 0
        """The total number of items processed for suspendable readers. Nearly all are blocks of one second."""
        self._connection = connection
        self._supervisor = supervisor
        self._detector = OverloadDetector()
        self._shedder = LoadShedder()
        self._is_overloaded = False

    def run_shedder(self, stopping: threading.Event) -> None:
        """Shed load until `stopping` is set. Use a separate thread, since readers can starve the analysis thread."""
        last_update_time, last_idle_s, last_item_count = time.monotonic(), 0.0, 0
        while not stopping.wait(UPDATE_INTERVAL_S):
            now, idle_s, item_count = time.monotonic(), self.idle_s, self.live_item_count
            is_busy = 1 - (idle_s - last_idle_s) / (now - last_update_time) >= MIN_BUSY_SHARE
            all_processors = self._supervisor.processors.copy()
            processors = {reader: processor for reader, processor in all_processors.items() if reader.is_suspendable}
            backlog_s = sum(reader.queue_limiter.backlog_s for reader in processors)
            if is_busy:  # Audio also waits in the socket buffers of readers that get too little CPU time.
                connected = (processor for reader, processor in processors.items() if not reader.is_suspended)
                backlog_s += sum(max(processor.jitter_buffer.lag_s, 0) for processor in connected)
            self._shedder.update_streams(list(processors), backlog_s, item_count - last_item_count, now)
            last_update_time, last_idle_s, last_item_count = now, idle_s, item_count

    def check_overload(self, now: float) -> None:
        """Update the jitter buffers' overload flag, and send a `LoadReport` if the worker's state has changed."""
        supervisor = self._supervisor
        self._detector.update_buffers([processor.jitter_buffer for processor in supervisor.processors.values()], now)
        queue_delay_s = max(
            (now - items[0].arrival_time for items in supervisor.item_queue.pending.values()), default=0
        )
        is_delayed = queue_delay_s > MAX_QUEUE_DELAY_S and not supervisor.plan.is_fast
        is_overloaded = self._shedder.is_shedding or is_delayed
        if is_overloaded != self._is_overloaded:
            self._is_overloaded = is_overloaded
            self._connection.send(LoadReport(is_overloaded))
