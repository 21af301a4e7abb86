"""`now`: fetches the current status of each source."""

import logging
import math
import time
from collections.abc import Sequence

from streamgenre.client.connection import (
    Connection,
    Names,
    PathLike,
    open_connections,
    poll_connections,
)
from streamgenre.client.filter import EventFilter
from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.events import Status
from streamgenre.network import DEFAULT_ENDPOINT

STATUS_TIMEOUT_S = 1.5
"""The maximum time from a daemon's first status until it has republished that of every source."""
GRACE_PERIOD_S = 0.1
"""The wait for further daemons, since a proxy may have several behind one endpoint."""
log = logging.getLogger(__name__)


def now(
    endpoint: Names = DEFAULT_ENDPOINT,
    *,
    sources: Names = (),
    genres: Names = (),
    timeout_s: float = 3.0,
    server_key: PathLike = None,
    client_key: PathLike = None,
) -> list[Status]:
    """Return the current status of each source, sorted by source name.

    Args:
        endpoint: A daemon's ZeroMQ endpoint, or a list of them. `HOST:PORT` means TCP. Default: tcp://127.0.0.1:5556.
        sources: A source name or a list of names. Default: all sources.
        genres: A genre or a list of genres, in any spelling. Only sources that are playing one of them are returned.
            Default: no filter.
        timeout_s: Seconds to wait for an endpoint that does not respond. Default: 3.
        server_key: The path of the daemon's public CURVE key. Default: None, for no encryption.
        client_key: The path of this client's secret CURVE key, required with `server_key`. Default: None.

    Raises:
        StreamgenreError: No daemon responded, a source or genre is unknown, or an endpoint or key is invalid.
    """
    event_filter = EventFilter(sources, genres)
    with open_connections(endpoint, ["status/"], server_key, client_key) as connections:
        statuses = _collect_statuses(connections, event_filter, timeout_s)
    if errors := event_filter.describe_unknown_names():
        raise ConfigError(errors[0])
    matches = [
        status
        for status in statuses
        if event_filter.has_source(status.source) and event_filter.has_any_genre(status.genres)
    ]
    return sorted(matches, key=lambda status: status.source)


def _collect_statuses(connections: Sequence[Connection], event_filter: EventFilter, timeout_s: float) -> list[Status]:
    """Poll until every daemon has sent the status of each running source, or a timeout expires."""
    statuses_by_daemon: dict[str | None, dict[str, Status]] = {}
    expected_counts: dict[str | None, float] = {}
    silent_connections = list(connections)
    start_time = last_contact_time = time.monotonic()
    while True:
        events_by_connection = poll_connections(connections)
        for connection, status in events_by_connection.items():
            if not isinstance(status, Status):
                continue
            if status.daemon not in statuses_by_daemon:
                catalogue = connection.fetch_catalogue(status)
                expected_counts[status.daemon] = len(catalogue.running) if catalogue else math.inf
                if catalogue:
                    event_filter.add_known_names(catalogue.running, catalogue.genres)
                last_contact_time = time.monotonic()
            statuses_by_daemon.setdefault(status.daemon, {})[status.source] = status
        silent_connections = [connection for connection in silent_connections if connection not in events_by_connection]
        is_complete = all(len(statuses_by_daemon[daemon]) >= count for daemon, count in expected_counts.items())
        deadline = last_contact_time + (GRACE_PERIOD_S if is_complete else STATUS_TIMEOUT_S)
        if time.monotonic() >= max(deadline, start_time + timeout_s if silent_connections else 0):
            break
    if not statuses_by_daemon:
        raise StreamgenreError("; ".join(connection.no_response_message for connection in connections))
    for connection in silent_connections:
        log.warning("%s", connection.no_response_message)
    statuses = [status for statuses_by_source in statuses_by_daemon.values() for status in statuses_by_source.values()]
    event_filter.add_known_names([status.source for status in statuses], [])
    return statuses
