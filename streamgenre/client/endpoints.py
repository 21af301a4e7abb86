"""Derives the endpoints that a subscriber connects to."""

import os
from pathlib import PurePath

from streamgenre.errors import ConfigError
from streamgenre.network import IPC_REPLAY_SUFFIX, WILDCARD_HOSTS, join_host_port, resolve_host, split_host_port


def _parse_tcp_host(endpoint: str) -> str | None:
    """Return the host of a tcp://HOST:PORT `endpoint`, or None for any other form."""
    try:
        return split_host_port(endpoint.removeprefix("tcp://"))[0] if endpoint.startswith("tcp://") else None
    except ConfigError:
        return None


def needs_ipv6(endpoint: str) -> bool:
    """Return whether the host has only IPv6 addresses. With its `ipv6` option, ZeroMQ would not try an IPv4 one."""
    host = _parse_tcp_host(endpoint)
    return "[" in endpoint or (host is not None and ":" in resolve_host(host))


def resolve_replay_endpoint(advertised_endpoint: str, event_endpoint: str) -> str:
    """Translate a status's `replay` into an endpoint that a subscriber of `event_endpoint` can connect to."""
    if advertised_endpoint.startswith("ipc://") and event_endpoint.startswith("ipc://"):
        # The subscriber may reach the daemon's directory by another path, such as a container's mount point.
        sibling_path = event_endpoint.removeprefix("ipc://") + IPC_REPLAY_SUFFIX
        advertised_path = advertised_endpoint.removeprefix("ipc://")
        if PurePath(sibling_path).name == PurePath(advertised_path).name and os.access(sibling_path, os.W_OK):
            return f"ipc://{sibling_path}"
    if (advertised_host := _parse_tcp_host(advertised_endpoint)) is None:
        return advertised_endpoint
    port = advertised_endpoint.rpartition(":")[2]
    event_host = _parse_tcp_host(event_endpoint)
    if advertised_host in WILDCARD_HOSTS:
        if event_host is None or (event_host == "::1" and advertised_host != "::"):
            # The daemon is local, and either wildcard accepts IPv4.
            return "tcp://" + join_host_port("127.0.0.1", port)
        return "tcp://" + join_host_port(event_host, port)
    if event_host and event_host.partition("%")[0] == advertised_host.partition("%")[0]:
        return "tcp://" + join_host_port(event_host, port)  # The zone of a link-local address differs between machines.
    return advertised_endpoint
