"""The sink interface, and the health reports that the daemon and its sinks exchange."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamgenre.events import Alert, AnyEvent
from streamgenre.settings import Config

MAX_HEALTH_AGE_S = 10.0
"""A health report this old means that the main loop is stalled."""


@dataclass(frozen=True)
class SinkHealth:
    """The queue counters and current error of one sink. Neither `name` nor `error` contains a secret."""

    name: str
    queued_count: int = 0
    dropped_count: int = 0
    retry_count: int = 0
    error: str | None = None
    is_permanent: bool = False
    """Whether the message that caused `error` was dropped instead of being retried."""


@dataclass(frozen=True)
class DaemonHealth:
    """The daemon-wide state that no single event carries."""

    is_analyzing: bool = False
    is_overloaded: bool = False
    """Whether a worker cannot keep up with its sources."""
    history_error: str | None = None
    unrecorded_event_count: int = 0
    worker_restart_count: int = 0
    dropped_excerpt_count: int = 0
    sinks: tuple[SinkHealth, ...] = ()
    alerts: tuple[Alert, ...] = ()
    """The active alerts: raised in this run or an earlier one, and not yet cleared."""
    genres: tuple[str, ...] = ()
    """The model's labels."""
    check_time: float = field(default_factory=time.monotonic)
    """The monotonic time of this report."""

    @property
    def is_healthy(self) -> bool:
        is_fresh = time.monotonic() - self.check_time < MAX_HEALTH_AGE_S
        return self.is_analyzing and not self.is_overloaded and not self.history_error and is_fresh


class Sink(ABC):
    """A destination for events. The main loop calls every method, so only `drain_queue` may block on I/O."""

    @abstractmethod
    def send_events(self, events: Sequence[AnyEvent]) -> None:
        """Enqueue `events`, which are already in the history. Drop and count any that overflow the queue."""

    def apply_config(self, config: Config) -> None:  # noqa: B027
        """Apply `config` at start-up or after a SIGHUP. Sources may have been added or removed."""

    def update_health(self, health: DaemonHealth) -> None:  # noqa: B027
        """Receive the daemon's health, about once a second and whenever an alert is raised or cleared."""

    @abstractmethod
    def get_health(self) -> SinkHealth: ...

    def drain_queue(self, deadline: float) -> None:  # noqa: B027
        """Block until the queue is empty or the monotonic time is `deadline`. Called only at shutdown."""

    @abstractmethod
    def close(self) -> None: ...
