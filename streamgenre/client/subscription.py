"""`subscribe`: iterates over the events of one or more daemons."""

import logging
import math
import time
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Generic, Self, TypeVar

from msgspec.structs import replace

from streamgenre.client.connection import (
    Connection,
    Names,
    PathLike,
    open_connections,
    poll_connections,
    to_list,
)
from streamgenre.client.filter import EventFilter
from streamgenre.client.replay import Cursor, EventReplayer
from streamgenre.errors import ConfigError
from streamgenre.events import EVENT_TYPES, AnyEvent, Status
from streamgenre.network import DEFAULT_ENDPOINT

DEFAULT_TYPES = ("window", "change", "segment", "title", "status")
"""Alerts are opt-in, so that a program receives no event type that it may not handle."""
POLL_DURATION_S = 0.2
FIRST_EVENT_TIMEOUT_S = 2.0
"""A daemon republishes its statuses within a second of a new subscription."""
IDLE_TIMEOUT_S = 20.0
CATALOGUE_INTERVAL_S = 10.0
CATALOGUE_RETRY_DELAY_S = 120.0
"""The delay after a failed request. If the replay port is unreachable, each one blocks for `REPLY_TIMEOUT_MS`."""
log = logging.getLogger(__name__)

T = TypeVar("T")
PollingIterator = Generator[T | None, None, None]
"""Also yields None after each poll, so that the consumer can check for a timeout or a stop request."""


class Subscription(Generic[T]):
    """The iterator that `subscribe` and `turns` return. It supports `for`, `with`, `async for` and `async with`.

    An event is committed to the cursor when the next one is requested, or when a `with` block exits without an
    exception. Nothing else shows that its handler succeeded, so `close` does not commit it.

    Args:
        events: The events, with None for each poll that timed out.
        timeout_s: Seconds without an event after which the iteration ends, or None for no timeout.
        commit: Called with each event once it has been handled. Default: None.
    """

    def __init__(
        self, events: PollingIterator[T], timeout_s: float | None, commit: Callable[[T], None] | None = None
    ) -> None:
        self._events = events
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._commit = commit
        self._current_event: T | None = None
        self._is_stopped = False
        self._executor = ThreadPoolExecutor(1, "streamgenre")
        """Its thread starts only under `async for`."""
        self._pending_poll: Future[T | None] | None = None

    def stop(self) -> None:
        """End the iteration after the current event. Safe to call from a signal handler or another thread."""
        self._is_stopped = True

    def close(self) -> None:
        """End the iteration and close the sockets, without committing the current event."""
        self._is_stopped = True
        self._current_event = None
        if self._pending_poll:
            self._executor.submit(self._events.close)
            self._pending_poll = None
        else:
            self._events.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        for _ in self._iter_poll_attempts():
            self._current_event = self._poll_event()
        if self._current_event is None:
            raise StopIteration
        return self._current_event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit_current_event()
        finally:
            self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        """Await the next event. After a cancellation the poll continues, and the next call returns its event."""
        import asyncio

        for _ in self._iter_poll_attempts():
            self._pending_poll = self._pending_poll or self._executor.submit(self._poll_event)
            self._current_event = await asyncio.shield(asyncio.wrap_future(self._pending_poll))
            self._pending_poll = None
        if self._current_event is None:
            raise StopAsyncIteration
        return self._current_event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.__exit__(error_type)

    def _iter_poll_attempts(self) -> Iterator[None]:
        """Commit the current event, then yield until the caller has stored the next. Close on timeout or `stop`."""
        self._commit_current_event()
        deadline = time.monotonic() + self._timeout_s
        while self._current_event is None:
            if self._is_stopped or time.monotonic() >= deadline:
                self.close()
                return
            yield

    def _commit_current_event(self) -> None:
        if self._current_event is not None and self._commit:
            self._commit(self._current_event)
        self._current_event = None

    def _poll_event(self) -> T | None:
        """Return the next event, or None if none arrives within `POLL_DURATION_S`."""
        deadline = time.monotonic() + min(POLL_DURATION_S, self._timeout_s)
        for event in self._events:
            if event is not None or time.monotonic() >= deadline:
                return event
        self._is_stopped = True
        return None


def subscribe(
    endpoint: Names = DEFAULT_ENDPOINT,
    *,
    sources: Names = (),
    types: Names = (),
    genres: Names = (),
    cursor: PathLike = None,
    from_start: bool = False,
    timeout_s: float | None = None,
    server_key: PathLike = None,
    client_key: PathLike = None,
) -> Subscription[AnyEvent]:
    """Iterate over the events of one or more daemons.

    Segments, changes, titles and alerts are delivered exactly once and in order within their topic, across
    disconnections and daemon restarts. An unresponsive endpoint or an unknown source or genre is logged as a warning.

    Args:
        endpoint: A daemon's ZeroMQ endpoint, or a list of them. `HOST:PORT` means TCP. Default: tcp://127.0.0.1:5556.
        sources: A source name or a list of names. Default: all sources.
        types: An event type, a list of types, or "all". Default: every type except "alert".
        genres: A genre or a list of genres, in any spelling. Only events that have one of them in `genres` are
            delivered. Default: no filter.
        cursor: The path of a file that stores the position, which extends the delivery guarantee across restarts of
            the subscriber. Default: None.
        from_start: Whether to begin with all stored events of a daemon that is not in the cursor. Default: False.
        timeout_s: Seconds without an event after which the iteration ends. Default: None, for no timeout.
        server_key: The path of the daemon's public CURVE key. Default: None, for no encryption.
        client_key: The path of this client's secret CURVE key, required with `server_key`. Default: None.

    Raises:
        StreamgenreError: A type or the cursor file is invalid. An invalid endpoint or key raises on iteration.
    """
    requested_types = to_list(types) or DEFAULT_TYPES
    if unknown_types := set(requested_types) - {*EVENT_TYPES, "all"}:
        raise ConfigError(f"the type {min(unknown_types)!r} is not one of {', '.join(EVENT_TYPES)} or all")
    event_filter = EventFilter(sources, genres)
    subscriber_cursor = Cursor(Path(cursor) if cursor else None)
    event_types = EVENT_TYPES if "all" in requested_types else requested_types
    events = receive_events(endpoint, event_filter, event_types, subscriber_cursor, from_start, server_key, client_key)
    return Subscription(_filter_by_genre(events, event_filter), timeout_s, subscriber_cursor.commit_event)


def _filter_by_genre(events: PollingIterator[AnyEvent], event_filter: EventFilter) -> PollingIterator[AnyEvent]:
    with closing(events):
        for event in events:
            yield event if event_filter.has_any_genre(getattr(event, "genres", ())) else None


def receive_events(
    endpoints: Names,
    event_filter: EventFilter,
    types: Collection[str],
    cursor: Cursor,
    from_start: bool,
    server_key: PathLike,
    client_key: PathLike,
) -> PollingIterator[AnyEvent]:
    """Yield the events of the selected sources. Subscribe to all statuses, since they carry the replay endpoints."""
    topic_suffixes = [f"{source}/" for source in event_filter.sources] or [""]
    topics = [f"{name}/{suffix}" for name in set(types) - {"status"} for suffix in topic_suffixes]
    with open_connections(endpoints, [*topics, "status/"], server_key, client_key) as connections:
        handlers = {
            connection: _EndpointHandler(
                connection, event_filter, EventReplayer(cursor, types, from_start, connection.fetch_stored_events)
            )
            for connection in connections
        }
        name_check_time: float | None = None
        try:
            while True:
                events_by_connection = poll_connections(connections)
                for connection, handler in handlers.items():
                    for event in handler.handle_poll_result(events_by_connection.get(connection)):
                        if event.type in types:
                            cursor.save_file()
                            yield event
                cursor.save_file()
                yield None
                if name_check_time is None and any(handler.has_catalogue for handler in handlers.values()):
                    name_check_time = time.monotonic() + FIRST_EVENT_TIMEOUT_S
                elif name_check_time and time.monotonic() >= name_check_time:
                    name_check_time = math.inf
                    for message in event_filter.describe_unknown_names():
                        log.warning("%s", message)
        finally:
            cursor.save_file()


class _EndpointHandler:
    """Filters and replays the events of one endpoint, and logs a warning when it stops sending."""

    def __init__(self, connection: Connection, event_filter: EventFilter, replayer: EventReplayer) -> None:
        self._connection = connection
        self._event_filter = event_filter
        self._replayer = replayer
        self._warning_time = time.monotonic() + FIRST_EVENT_TIMEOUT_S
        self._next_catalogue_times: dict[tuple[str | None, str | None], float] = {}
        """Keyed by daemon and replay endpoint, so that a restarted daemon is queried immediately."""
        self.has_catalogue = False

    def handle_poll_result(self, event: AnyEvent | None) -> Iterator[AnyEvent]:
        """Yield the events that are deliverable after a poll. `event` is None if the poll received nothing."""
        self._update_idle_timer(has_event=event is not None)
        if isinstance(event, Status) and self._is_catalogue_due(event):
            yield from self._refresh_catalogue(event)
        if event and self._event_filter.has_source(event.source):
            yield from self._replayer.handle_event(event)

    def _update_idle_timer(self, has_event: bool) -> None:
        if has_event:
            if self._warning_time == math.inf:
                log.info("receiving events from %s", self._connection.endpoint)
            self._warning_time = time.monotonic() + IDLE_TIMEOUT_S
        elif time.monotonic() >= self._warning_time:
            log.warning("%s; retrying", self._connection.no_response_message)
            self._warning_time = math.inf

    def _is_catalogue_due(self, status: Status) -> bool:
        return time.monotonic() >= self._next_catalogue_times.get((status.daemon, status.replay), 0)

    def _refresh_catalogue(self, status: Status) -> Iterator[AnyEvent]:
        """Fetch the catalogue of the daemon that sent `status`, and yield the undelivered events of removed sources."""
        catalogue = self._connection.fetch_catalogue(status)
        delay_s = CATALOGUE_INTERVAL_S if catalogue else CATALOGUE_RETRY_DELAY_S
        self._next_catalogue_times[status.daemon, status.replay] = time.monotonic() + delay_s
        if catalogue is None:
            return
        self.has_catalogue = True
        self._replayer.record_initial_seqs(status, catalogue.seqs)
        self._event_filter.add_known_names([*catalogue.running, *catalogue.seqs], catalogue.genres)
        for source in sorted(catalogue.seqs.keys() - catalogue.running):
            if self._event_filter.has_source(source):
                last_status = replace(status, source=source, seqs=catalogue.seqs[source])
                yield from self._replayer.handle_removed_source(last_status)
