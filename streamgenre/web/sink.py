"""The sink that serves the live page and the HTTP API."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from aiohttp import web

from streamgenre.events import AnyEvent
from streamgenre.guard import ExceptionGuard
from streamgenre.history.playback import SegmentAudio
from streamgenre.settings import Config
from streamgenre.sinks.base import DaemonHealth, Sink, SinkHealth
from streamgenre.web.api import ApiRoutes, CorrectionRoutes
from streamgenre.web.audits import AuditRoutes
from streamgenre.web.server import serve_routes
from streamgenre.web.sse import SseClients
from streamgenre.web.state import LiveState
from streamgenre.web.views import PageRoutes

MAX_QUEUED_EVENT_COUNT = 50_000
BATCH_DELAY_S = 0.05
"""Events are batched for this long, so that 1,000 sources wake the server no more often than 20 do."""
DRAIN_TIMEOUT_S = 1.0
log = logging.getLogger(__name__)


class WebSink(Sink):
    """Queues events for the server's thread. If the queue overflows, later status events restore the state."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._state = LiveState(source.name for source in config.sources)
        self._sources_without_excerpts: set[str] = set()
        self._disable_excerpts(config)
        self._sse_clients = SseClients(self._state)
        self._lock = threading.Lock()
        self._queue: list[AnyEvent] = []
        self._dropped_count = 0
        self._guard = ExceptionGuard("page")
        self._exit_stack = ExitStack()
        url = self._exit_stack.enter_context(
            serve_routes(self._build_routes, config.http, config.http_token, config.http_hosts)
        )
        log.info("live page at %s", url)

    def _disable_excerpts(self, config: Config) -> None:
        """Update in place the set of sources whose imported files are never played."""
        names = {source.name for source in config.sources if source.excerpts is False}
        self._sources_without_excerpts |= names
        self._sources_without_excerpts &= names

    def _build_routes(self) -> list[web.RouteDef]:
        self._loop = asyncio.get_running_loop()
        audio = SegmentAudio(self._state_dir, self._sources_without_excerpts)
        return [
            *PageRoutes(self._state, self._state_dir, audio).get_routes(),
            *ApiRoutes(self._state, self._state_dir).get_routes(),
            *CorrectionRoutes(self._state_dir, audio).get_routes(),
            *AuditRoutes(self._state_dir).get_routes(),
            web.get("/api/events", self._sse_clients.stream_events, allow_head=False),
        ]

    def send_events(self, events: Sequence[AnyEvent]) -> None:
        with self._lock:
            was_empty = not self._queue
            accepted_events = events[: MAX_QUEUED_EVENT_COUNT - len(self._queue)]
            self._queue += accepted_events
            self._dropped_count += len(events) - len(accepted_events)
        if was_empty:
            self._loop.call_soon_threadsafe(self._loop.call_later, BATCH_DELAY_S, self._dispatch_batch)

    def _dispatch_batch(self) -> None:
        with self._lock:
            events = self._queue
            self._queue = []
        for event in events:
            with self._guard:
                self._state.apply_events([event])
                self._sse_clients.send_events([event])

    def apply_config(self, config: Config) -> None:
        self._disable_excerpts(config)
        self._loop.call_soon_threadsafe(self._state.set_sources, [source.name for source in config.sources])

    def update_health(self, health: DaemonHealth) -> None:
        self._state.health = health

    def get_health(self) -> SinkHealth:
        dropped_count = self._dropped_count + self._sse_clients.dropped_count
        error = self._guard.recent_error
        return SinkHealth("page", len(self._queue), dropped_count, error=error, is_permanent=error is not None)

    def drain_queue(self, deadline: float) -> None:
        if self._sse_clients.clients:
            wait_for_last_batch = asyncio.sleep(2 * BATCH_DELAY_S)
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(wait_for_last_batch, self._loop).result(DRAIN_TIMEOUT_S)

    def close(self) -> None:
        self._exit_stack.close()
