"""Runs tasks through joblib, on this machine or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from joblib import Parallel, delayed, parallel_config
from threadpoolctl import threadpool_limits

from streamgenre.errors import ConfigError

Result = TypeVar("Result")


def _ignore_call(*_: object) -> None:
    pass


@dataclass(frozen=True)
class TaskRunner:
    """Runs tasks in `job_count` processes, or on the Dask cluster at `scheduler_address`."""

    job_count: int = 1
    scheduler_address: str | None = None
    on_progress: Callable[[str, int, int], None] = _ignore_call
    """Called with the activity, the number of finished tasks and the total number."""
    notify: Callable[[str], None] = _ignore_call
    """Called with each warning or notice for the user, such as a skipped clip."""

    @contextmanager
    def _open_backend(self) -> Iterator[None]:
        if not self.scheduler_address:
            with parallel_config(n_jobs=self.job_count), threadpool_limits(1):
                yield
            return
        try:
            from distributed import Client
        except ImportError:
            raise ConfigError('--scheduler needs Dask: install streamgenre with the extra "[dask]"') from None
        try:
            client = Client(self.scheduler_address, timeout=10)
        except (OSError, ValueError):
            raise ConfigError(f"cannot connect to the Dask scheduler at {self.scheduler_address}") from None
        with client, parallel_config(backend="dask", n_jobs=-1):
            yield

    def run_tasks(
        self, activity: str, function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        """Return `function(*task)` for each of `tasks`, in order."""
        results: list[Result] = []
        self.on_progress(activity, 0, len(tasks))
        with self._open_backend():
            for result in Parallel(return_as="generator")(delayed(function)(*task) for task in tasks):
                results.append(result)
                self.on_progress(activity, len(results), len(tasks))
        return results
