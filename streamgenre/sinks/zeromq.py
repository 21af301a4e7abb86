"""The ZeroMQ sink: publishes events on an XPUB socket, and serves replay requests on a ROUTER socket."""

import os
import sqlite3
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from socket import if_nameindex
from typing import Annotated

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.events import REPLAYED_TYPES, AnyEvent
from streamgenre.files import hold_exclusive_lock
from streamgenre.history.writer import HistoryWriter
from streamgenre.network import (
    IPC_REPLAY_SUFFIX,
    WILDCARD_HOSTS,
    join_host_port,
    load_key_pair,
    load_public_key,
    resolve_host,
    split_host_port,
)
from streamgenre.settings import Config, CurveSettings
from streamgenre.sinks.base import DaemonHealth, Sink, SinkHealth

MAX_QUEUED_EVENT_COUNT = 20_000
"""The high-water mark of each subscriber. One that falls further behind loses events, and sees a gap in `seq`."""
MAX_REQUEST_BYTES = 4096
MAX_REPLAY_EVENT_COUNT = 500
MAX_SUBSCRIPTIONS_PER_POLL = 1000
MAX_QUEUED_REPLY_COUNT = 8
LINGER_MS = 300


class _Request(msgspec.Struct):
    type: str
    source: str = ""
    after: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


def load_client_keys(curve: CurveSettings) -> set[bytes]:
    """Return the subscribers' public keys. Raise ConfigError if there are none, or if the daemon's key is invalid."""
    load_key_pair(curve.secret_key)
    if not (keys := {load_public_key(path) for path in Path(curve.clients).glob("*.key")}):
        raise ConfigError(f"{curve.clients}: the clients directory contains no .key file")
    return keys


def _get_default_replay_endpoint(endpoint: str) -> str:
    """Return the event `endpoint` with a suffix on its IPC path, or with an ephemeral TCP port."""
    if endpoint.startswith("ipc://"):
        return f"{endpoint}{IPC_REPLAY_SUFFIX}"
    return "tcp://" + join_host_port(split_host_port(endpoint.removeprefix("tcp://"))[0], 0)


def _resolve_bind_endpoint(endpoint: str) -> str:
    """Replace a host name with its IP address. ZeroMQ binds only addresses, wildcards and interface names."""
    if not endpoint.startswith("tcp://"):
        return endpoint
    host, port = split_host_port(endpoint.removeprefix("tcp://"))
    if host not in WILDCARD_HOSTS and host not in dict(if_nameindex()).values():
        host = resolve_host(host)
    return "tcp://" + join_host_port(host, port)


def _make_ipc_path_absolute(endpoint: str) -> str:
    """Make an IPC path absolute for subscribers in other directories, unless it would exceed the length limit."""
    if not endpoint.startswith("ipc://") or endpoint.startswith("ipc://@"):
        return endpoint
    path = Path(endpoint.removeprefix("ipc://")).absolute()
    return f"ipc://{path}" if len(os.fsencode(path)) <= zmq.IPC_PATH_MAX_LEN else endpoint


class ZeroMqSink(Sink):
    """Publishes every event, and replays stored ones. ZeroMQ's I/O thread holds the queues and does the sending."""

    def __init__(self, config: Config, store: HistoryWriter) -> None:
        self._config = config
        self._store = store
        self._connection_count = 0
        self._subscription_count = 0
        self._overflow_count = 0
        self._replay_count = 0
        self._genres: Sequence[str] = ()
        self.apply_config(config)
        self._seqs_by_source = _load_latest_seqs(store)
        with ExitStack() as self._exit_stack:
            self._open_sockets()
            self._exit_stack = self._exit_stack.pop_all()

    def _open_sockets(self) -> None:
        config = self._config
        self._context = self._exit_stack.enter_context(zmq.Context())
        if config.curve:
            authenticator = ThreadAuthenticator(self._context)
            authenticator.start()
            self._exit_stack.callback(authenticator.stop)
            authenticator.configure_curve(location=config.curve.clients)
        self._event_socket = self._create_socket(zmq.XPUB, MAX_QUEUED_EVENT_COUNT)
        self._event_socket.xpub_verbose = True
        self._event_socket.xpub_nodrop = True
        self._monitor_socket = self._exit_stack.enter_context(
            self._event_socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        )
        self._exit_stack.callback(self._event_socket.disable_monitor)
        self._replay_socket = self._create_socket(zmq.ROUTER, MAX_QUEUED_REPLY_COUNT)
        self.sockets = [self._event_socket, self._monitor_socket, self._replay_socket]
        self.endpoint = self._bind_socket(self._event_socket, config.bind)
        self.replay_endpoint = self._bind_socket(
            self._replay_socket, config.replay_bind or _get_default_replay_endpoint(config.bind)
        )

    def _create_socket(self, socket_type: int, high_water_mark: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._exit_stack.enter_context(self._context.socket(socket_type))
        socket.sndhwm = high_water_mark
        socket.linger = LINGER_MS
        socket.maxmsgsize = MAX_REQUEST_BYTES
        socket.tcp_keepalive = 1
        if self._config.curve:
            socket.curve_publickey, socket.curve_secretkey = load_key_pair(self._config.curve.secret_key)
            socket.curve_server = True
        return socket

    def _bind_socket(self, socket: zmq.Socket[bytes], endpoint: str) -> str:
        if endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@"):
            # Without the lock, ZeroMQ would replace the socket file of a running daemon.
            self._exit_stack.enter_context(
                hold_exclusive_lock(Path(endpoint.removeprefix("ipc://") + ".lock"), endpoint)
            )
        resolved_endpoint = _resolve_bind_endpoint(endpoint)
        socket.ipv6 = "[" in resolved_endpoint
        try:
            socket.bind(resolved_endpoint)
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot publish on {endpoint}: {zmq.strerror(error.errno or 0)}; choose another --bind"
            ) from None
        return _make_ipc_path_absolute(socket.getsockopt_string(zmq.LAST_ENDPOINT))

    @property
    def subscriber_count(self) -> int:
        """The number of peers that have connected and subscribed so far. A peer may subscribe to several topics."""
        return min(self._connection_count, self._subscription_count)

    def send_events(self, events: Sequence[AnyEvent]) -> None:
        for event in events:
            if event.type in REPLAYED_TYPES:
                self._seqs_by_source.setdefault(event.source, {})[event.type] = event.seq
            self._send_frames([event.topic.encode(), event.to_msgpack()])

    def _send_frames(self, frames: list[bytes]) -> None:
        """Send `frames`, and count an overflow of any subscriber's queue.

        ZeroMQ reports an overflow only with `xpub_nodrop`, by sending to no subscriber, so the send is then repeated.
        """
        try:
            self._event_socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            self._overflow_count += 1
            self._event_socket.xpub_nodrop = False
            self._event_socket.send_multipart(frames)
            self._event_socket.xpub_nodrop = True

    def apply_config(self, config: Config) -> None:
        self._running_sources = [source.name for source in config.sources]

    def update_health(self, health: DaemonHealth) -> None:
        self._genres = health.genres

    def serve_sockets(self, ready: Collection[object]) -> bool:
        """Read from the members of `sockets` that are in `ready`. Return whether there is a new subscription."""
        if self._replay_socket in ready:
            self._serve_request()
        return (self._event_socket in ready or self._monitor_socket in ready) and self._receive_subscriptions()

    def _receive_subscriptions(self) -> bool:
        previous_count = self._subscription_count
        while self._monitor_socket.poll(0):
            recv_monitor_message(self._monitor_socket)
            self._connection_count += 1
        for _ in range(MAX_SUBSCRIPTIONS_PER_POLL):
            if not self._event_socket.poll(0):
                break
            if self._event_socket.recv().startswith(b"\1"):
                self._subscription_count += 1
        return self._subscription_count > previous_count

    def _serve_request(self) -> None:
        """Serve a single request, so that a busy client cannot delay live events."""
        *envelope, body = self._replay_socket.recv_multipart()
        try:
            reply = self._build_reply(msgspec.msgpack.decode(body, type=_Request))
        except (ValueError, RecursionError, sqlite3.Error, StreamgenreError) as error:
            reply = {"error": str(error)}
        self._replay_socket.send_multipart(
            [*envelope, msgspec.msgpack.encode({"daemon": self._store.daemon_id, **reply})]
        )

    def _build_reply(self, request: _Request) -> dict[str, object]:
        if request.type == "catalogue":
            return {
                "time": time.time(),
                "running": self._running_sources,
                "genres": self._genres,
                "seqs": self._seqs_by_source,
            }
        events = self._store.read_events(request.source, request.type, request.after, MAX_REPLAY_EVENT_COUNT)
        self._replay_count += 1
        return {"events": events}

    def drain_queue(self, deadline: float) -> None:
        """Set the linger period to end at `deadline`. ZeroMQ blocks in `close` instead of here."""
        self._event_socket.linger = max(round(1000 * (deadline - time.monotonic())), LINGER_MS)

    def get_health(self) -> SinkHealth:
        return SinkHealth("zeromq", dropped_count=self._overflow_count, retry_count=self._replay_count)

    def close(self) -> None:
        self._exit_stack.close()


def _load_latest_seqs(store: HistoryWriter) -> dict[str, dict[str, int]]:
    """Return the latest `seq` of each replayed type, for every source in the history."""
    seqs: dict[str, dict[str, int]] = {}
    for topic, seq in store.get_counters().items():
        type_name, _, source = topic.removesuffix("/").partition("/")
        if type_name in REPLAYED_TYPES:
            seqs.setdefault(source, {})[type_name] = seq
    return seqs
