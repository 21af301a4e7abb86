"""Writes excerpts on a background thread, so that disk I/O does not block the analysis."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from streamgenre.excerpts.store import ExcerptStore

MAX_PENDING_TASK_COUNT = 400
"""A task holds at most one clip, so the queue takes at most about 50 MB while the disk hangs."""
MAX_BLOCKING_TASK_COUNT = 32
"""The queue size of a blocking writer, whose clips are not compressed."""
DROP_LOG_INTERVAL_S = 60.0
Task = Callable[[], None]
log = logging.getLogger(__name__)


class ExcerptWriter:
    """Runs the disk tasks of all recorders in a process, in order, on one thread behind a bounded queue.

    When the queue is full, a `blocking` writer blocks the caller. Otherwise the task is dropped, counted and logged.
    """

    def __init__(self, state_dir: Path, limit_mb: float | None = None, *, blocking: bool = False) -> None:
        self.store = ExcerptStore(state_dir, limit_mb)
        self._blocking = blocking
        self._next_drop_log_time = 0.0
        self._logged_drop_count = 0
        self._rejected_count = 0
        self._failed_count = 0
        self._tasks: queue.Queue[Task] = queue.Queue(MAX_BLOCKING_TASK_COUNT if blocking else MAX_PENDING_TASK_COUNT)
        threading.Thread(target=self._run_tasks, name="excerpts", daemon=True).start()
        self.submit_task(self.store.enforce_size_limit)

    @property
    def dropped_count(self) -> int:
        """The number of writes lost because the disk was slow, full or failing."""
        return self._rejected_count + self._failed_count

    def set_limit(self, limit_mb: float) -> None:
        if limit_mb != self.store.limit_mb:
            self.store.limit_mb = limit_mb
            self.submit_task(self.store.enforce_size_limit)

    def submit_task(self, task: Task) -> None:
        try:
            self._tasks.put(task, block=self._blocking)
        except queue.Full:
            self._rejected_count += 1
        if time.monotonic() >= self._next_drop_log_time:
            self._log_drops()

    def _log_drops(self) -> None:
        if drop_count := self._rejected_count - self._logged_drop_count:
            self._logged_drop_count += drop_count
            self._next_drop_log_time = time.monotonic() + DROP_LOG_INTERVAL_S
            log.warning(
                "dropped %d excerpt writes, because the write queue is full (slow disk); labelling continues",
                drop_count,
            )

    def flush(self, timeout_s: float = 2.0) -> None:
        """Wait up to `timeout_s` for the submitted tasks to finish. A blocking writer waits with no timeout."""
        effective_timeout_s = None if self._blocking else timeout_s
        flushed = threading.Event()
        with suppress(queue.Full):
            self._tasks.put(flushed.set, timeout=effective_timeout_s)
            flushed.wait(effective_timeout_s)
        self._log_drops()
        if not flushed.is_set():
            log.warning("excerpt writes are still queued after the flush timeout of %g s (slow disk)", timeout_s)

    def _run_tasks(self) -> None:
        logged_causes: set[str] = set()
        while True:
            try:
                self._tasks.get()()
            except OSError as error:
                self._failed_count += 1
                cause = error.strerror or str(error)
                if cause not in logged_causes:
                    logged_causes.add(cause)
                    log.warning("cannot write excerpts: %s; labelling continues", cause)
            except Exception:  # If this thread exited, the callers of a blocking writer would deadlock.
                self._failed_count += 1
                log.exception("an excerpt write failed")
