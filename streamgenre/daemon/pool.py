"""Starts worker processes, distributes the sources among them, and replaces a worker that crashes or hangs."""

import logging
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import wait

from streamgenre.daemon.messages import (
    Assignment,
    ResumeState,
    SourceJob,
    SourceUpdate,
    StopRequest,
    WorkerPlan,
    WorkerReport,
)
from streamgenre.daemon.overload import LoadReport
from streamgenre.events import Ending
from streamgenre.model.model import Model
from streamgenre.parallel import get_cpu_count
from streamgenre.settings import Source
from streamgenre.sources.location import DEVICE_PREFIX

TARGET_SOURCES_PER_WORKER = 8
"""Another worker is started, up to the maximum, once every worker has this many sources."""
MAX_UNPINNED_SOURCE_COUNT = 32
HEALTH_TIMEOUT_S = 10.0
HANG_TIMEOUT_S = 30.0
MIN_RESTART_INTERVAL_S = 1.0
STOP_TIMEOUT_S = 1.0
MAX_REPORTS_PER_POLL = 50
log = logging.getLogger(__name__)


class _WorkerProcess:
    """The main process's handle on one worker."""

    def __init__(self) -> None:
        self.connection, child_connection = Pipe()
        command = [sys.executable, "-P", "-m", "streamgenre.daemon.worker", str(child_connection.fileno())]
        environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        environment.setdefault("MALLOC_ARENA_MAX", "1")  # Otherwise glibc retains free memory in per-thread arenas.
        self.popen = subprocess.Popen(command, pass_fds=[child_connection.fileno()], env=environment, process_group=0)
        child_connection.close()
        self.jobs: list[SourceJob] = []
        self.start_time = self.last_report_time = time.monotonic()
        self.model_id = ""
        self.is_stopping = False
        self.is_overloaded = False
        self.dropped_excerpt_count = 0
        self._sender = ThreadPoolExecutor(1)  # A model is larger than a socket's buffer, and the worker may be busy.

    @property
    def has_device(self) -> bool:
        return any(job.source.location.startswith(DEVICE_PREFIX) for job in self.jobs)

    def send_message(self, message: Assignment | StopRequest) -> None:
        self._sender.submit(self.connection.send, message)

    def request_stop(self, ending: Ending) -> None:
        self.is_stopping = True
        self.send_message(StopRequest(ending))

    def kill_and_wait(self) -> int:
        self.popen.kill()
        exit_status = self.popen.wait()
        self._sender.shutdown(cancel_futures=True)
        self.connection.close()
        return exit_status


def _assign_cores(processes: list[_WorkerProcess], core_offset: int) -> dict[_WorkerProcess, int]:
    """Return the core of each worker to pin: all if there is one per core, and otherwise those with many sources."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {
        process: cores[(core_offset + index) % len(cores)]
        for index, process in enumerate(processes)
        if cores and (len(processes) == len(cores) or len(process.jobs) > MAX_UNPINNED_SOURCE_COUNT)
    }


class WorkerPool:
    """The worker processes, by default at most one per CPU core, plus one per device.

    `on_worker_exit` is called for each source of a crashed worker. It returns the resume state, or None to abandon it.
    """

    def __init__(self, max_worker_count: int | None, on_worker_exit: Callable[[Source], ResumeState | None]) -> None:
        self._requested_worker_count = max_worker_count
        self._core_offset = random.getrandbits(16)
        """Keeps daemons on one machine from pinning to the same cores. In containers, their process IDs are equal."""
        self._on_worker_exit = on_worker_exit
        self._processes: list[_WorkerProcess] = []
        self._abandoned_sources: set[Source] = set()
        self._pending_resume_states: dict[str, ResumeState] = {}
        """By name, the sources of crashed workers that are not yet reassigned."""
        self._restart_at = 0.0
        self._current_plan: tuple[WorkerPlan, Model] | None = None
        self.restart_count = 0
        self.dropped_excerpt_count = 0

    @cached_property
    def _max_worker_count(self) -> int:
        return self._requested_worker_count or get_cpu_count()

    @property
    def is_overloaded(self) -> bool:
        return any(process.is_overloaded for process in self._processes)

    def get_descriptors(self) -> list[int]:
        return [process.connection.fileno() for process in self._processes]

    def get_assigned_sources(self) -> set[str]:
        """Return the names of the sources that have a worker."""
        return {job.source.name for process in self._processes for job in process.jobs}

    @property
    def is_healthy(self) -> bool:
        """Whether no source awaits a restart, and every worker has reported within HEALTH_TIMEOUT_S."""
        now = time.monotonic()
        return not self._pending_resume_states and all(
            now - process.last_report_time < HEALTH_TIMEOUT_S for process in self._processes
        )

    def _select_worker(self, source: Source, is_fast: bool) -> _WorkerProcess:
        """Return a worker for `source`. A device gets its own, since rediscovering it restarts PortAudio."""
        shared_processes = [process for process in self._processes if not (process.has_device or process.is_stopping)]
        if shared_processes and not source.location.startswith(DEVICE_PREFIX):
            least_loaded = min(shared_processes, key=lambda process: len(process.jobs))
            has_capacity = len(least_loaded.jobs) < (1 if is_fast else TARGET_SOURCES_PER_WORKER)
            if has_capacity or len(shared_processes) >= self._max_worker_count:
                return least_loaded
        self._processes.append(_WorkerProcess())
        return self._processes[-1]

    def assign_plan(self, plan: WorkerPlan, model: Model, resume_states: dict[str, ResumeState]) -> None:
        """Distribute `plan` to the workers. A changed source stays in its worker, to keep its events in order."""
        self._current_plan = plan, model
        self._abandoned_sources &= {job.source for job in plan.jobs}
        unassigned_jobs = {job.source.name: job for job in plan.jobs if job.source not in self._abandoned_sources}
        for process in self._processes:
            process.jobs = [
                unassigned_jobs.pop(job.source.name) for job in process.jobs if job.source.name in unassigned_jobs
            ]
            if not process.jobs and not process.is_stopping:
                process.request_stop("removed")
        for job in unassigned_jobs.values():
            self._select_worker(job.source, plan.is_fast).jobs.append(job)
        resume_states = resume_states | self._pending_resume_states
        self._pending_resume_states = {}
        active_processes = [process for process in self._processes if not process.is_stopping]
        cores = _assign_cores([process for process in active_processes if not process.has_device], self._core_offset)
        for process in active_processes:
            names = [job.source.name for job in process.jobs]
            process.send_message(
                Assignment(
                    replace(plan, jobs=tuple(process.jobs)),
                    model if process.model_id != plan.model_id else None,
                    {name: resume_states[name] for name in names if name in resume_states},
                    cores.get(process),
                )
            )
            process.model_id = plan.model_id

    def receive_updates(self, readable: Collection[object]) -> Iterator[SourceUpdate]:
        """Yield the updates from the workers whose descriptors are in `readable`."""
        for process in [process for process in self._processes if process.connection.fileno() in readable]:
            try:
                for _ in range(MAX_REPORTS_PER_POLL):
                    report: WorkerReport | LoadReport = process.connection.recv()
                    process.last_report_time = time.monotonic()
                    if isinstance(report, LoadReport):
                        process.is_overloaded = report.is_overloaded
                    else:
                        self.dropped_excerpt_count += report.dropped_excerpt_count - process.dropped_excerpt_count
                        process.dropped_excerpt_count = report.dropped_excerpt_count
                        yield from report.updates
                    if not process.connection.poll():
                        break
            except (EOFError, OSError):
                self._reap_worker(process)

    def _reap_worker(self, process: _WorkerProcess) -> None:
        exit_status = process.kill_and_wait()
        self._processes.remove(process)
        if process.is_stopping:
            return
        self.restart_count += 1
        self._restart_at = process.start_time + MIN_RESTART_INTERVAL_S
        log.error("a worker with %d sources terminated (exit status %d); restarting it", len(process.jobs), exit_status)
        for job in process.jobs:
            if resume_state := self._on_worker_exit(job.source):
                self._pending_resume_states[job.source.name] = resume_state
            else:
                self._abandoned_sources.add(job.source)

    def supervise_workers(self) -> None:
        """Kill hung workers, and reassign the sources of crashed ones."""
        now = time.monotonic()
        for process in list(self._processes):
            if now - process.last_report_time > HANG_TIMEOUT_S and not process.connection.poll():
                self._reap_worker(process)
        if self._pending_resume_states and self._current_plan and now >= self._restart_at:
            self.assign_plan(*self._current_plan, resume_states={})

    def stop_workers(self) -> Iterator[SourceUpdate]:
        """Stop the workers and yield their final updates. Kill those that take longer than STOP_TIMEOUT_S."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        try:
            for process in self._processes:
                process.request_stop("stopped")
            while self._processes and (remaining_s := deadline - time.monotonic()) > 0:
                yield from self.receive_updates(wait(self.get_descriptors(), remaining_s))
        finally:
            for process in list(self._processes):
                self._reap_worker(process)
