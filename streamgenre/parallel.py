"""An ordered process pool. Its libraries are imported on first use, since most commands never need them."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, TypeVar

from streamgenre.errors import StreamgenreError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_PENDING_PER_WORKER = 8
"""Limits the results that are buffered behind a slow item."""
POLL_INTERVAL_S = 0.2
Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDiedError(StreamgenreError):
    """A worker process was killed or crashed, so the remaining results are missing."""


def get_cpu_count() -> int:
    """Return how many CPUs this process may use, given its CPU affinity and its cgroup's quota."""
    import joblib

    return int(joblib.cpu_count())


def _initialize_worker(shutdown_reader: "Connection", initializer: Callable[[], None] | None) -> None:
    def exit_on_shutdown() -> None:
        shutdown_reader.poll(None)  # Returns at EOF: the parent has closed the write end, or has died.
        os._exit(0)

    threading.Thread(target=exit_on_shutdown, daemon=True).start()
    if initializer:
        initializer()


def map_in_processes(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    worker_count: int,
    initializer: Callable[[], None] | None = None,
    on_poll: Callable[[], None] = lambda: None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item in order, computed in up to `worker_count` spawned processes.

    Each worker first calls `initializer`. `on_poll` is called every POLL_INTERVAL_S while a result is awaited. The
    workers ignore SIGINT, and exit at once when the generator is closed or this process dies. If one of them dies,
    WorkerDiedError is raised.
    """
    import multiprocessing
    from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("spawn")
    shutdown_reader, shutdown_writer = context.Pipe(duplex=False)
    executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, (shutdown_reader, initializer))
    futures: deque[Future[Result]] = deque()
    with shutdown_reader, executor, shutdown_writer:
        try:
            for index in range(len(items)):
                # A submission may spawn a worker, which inherits the signal mask.
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                try:
                    for item in items[index + len(futures) : index + MAX_PENDING_PER_WORKER * worker_count]:
                        futures.append(executor.submit(function, item))
                except BrokenExecutor:
                    if not futures:  # Otherwise the completed results are yielded first.
                        raise
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
                while wait([futures[0]], POLL_INTERVAL_S).not_done:
                    on_poll()
                yield futures.popleft().result()
        except BrokenExecutor:
            raise WorkerDiedError("a worker process was killed or crashed") from None
