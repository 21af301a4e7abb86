"""The ZeroMQ sockets of a subscriber."""

import logging
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from streamgenre.client.endpoints import needs_ipv6, resolve_replay_endpoint
from streamgenre.errors import ConfigError
from streamgenre.events import AnyEvent, Status, unpack_event
from streamgenre.network import DEFAULT_ENDPOINT, load_key_pair, load_public_key

POLL_TIMEOUT_MS = 100
REPLY_TIMEOUT_MS = 3000
RECONNECT_DELAY_S = 2.0
MAX_MESSAGE_BYTES = 64 << 20
log = logging.getLogger(__name__)

Names = str | Iterable[str]
PathLike = str | os.PathLike[str] | None
_CurveKeys = tuple[bytes, bytes, bytes]
"""The server's public key, and the client's public and secret keys."""


def to_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class _Reply(msgspec.Struct):
    daemon: str


class _ReplayReply(_Reply):
    events: list[AnyEvent]


class Catalogue(_Reply):
    """A daemon's running sources and genre labels. `seqs` covers every source in its history, running or not."""

    time: float
    running: list[str]
    genres: list[str]
    seqs: dict[str, dict[str, int]]


_ReplyT = TypeVar("_ReplyT", bound=_Reply)


class Connection:
    """A SUB socket for one endpoint, and replay requests to the daemons that publish there."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], endpoint: str, topics: Iterable[str], keys: _CurveKeys | None
    ) -> None:
        self.endpoint = endpoint
        self._context = context
        self._keys = keys
        self._topics = list(topics)
        self._open_subscription()

    def _open_subscription(self) -> None:
        self._reconnect_time = math.inf
        self.socket = self._create_socket(zmq.SUB)
        for topic in self._topics:
            self.socket.subscribe(topic)
        self._monitor = self._context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # A full monitor queue would block ZeroMQ's I/O thread.
        monitor_endpoint = f"inproc://monitor-{uuid.uuid4()}"
        self.socket.monitor(monitor_endpoint, zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._monitor.connect(monitor_endpoint)
        try:
            _connect_socket(self.socket, self.endpoint)
        except ConfigError:
            self.close()
            raise

    def reconnect_if_due(self) -> None:
        """Replace a socket that has been disconnected for `RECONNECT_DELAY_S`. Call only when no event is queued.

        ZeroMQ reconnects after a network error, but never after a refused or malformed handshake.
        """
        while self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._reconnect_time = math.inf
            else:
                self._reconnect_time = min(self._reconnect_time, time.monotonic() + RECONNECT_DELAY_S)
        if time.monotonic() >= self._reconnect_time:
            self.close()
            self._open_subscription()

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close()

    @property
    def no_response_message(self) -> str:
        """The error message for an endpoint that sends no events."""
        key_hint = "are these its CURVE keys" if self._keys else "does it need CURVE keys"
        return f"no daemon responds at {self.endpoint} (is `streamgenre run` running there, and {key_hint}?)"

    def receive_event(self) -> AnyEvent | None:
        try:
            return unpack_event(self.socket.recv_multipart()[-1])
        except (ValueError, RecursionError) as error:
            log.warning("ignored a message that is not a streamgenre event (%s)", error)
            return None

    def fetch_stored_events(self, status: Status, type_name: str, after: int) -> list[AnyEvent] | None:
        """Return stored events of `status.source` with a `seq` above `after`, or None if the request fails."""
        reply = self._send_request(status, {"source": status.source, "type": type_name, "after": after}, _ReplayReply)
        return reply.events if reply else None

    def fetch_catalogue(self, status: Status) -> Catalogue | None:
        return self._send_request(status, {"type": "catalogue"}, Catalogue)

    def _send_request(self, status: Status, request: dict[str, object], reply_type: type[_ReplyT]) -> _ReplyT | None:
        try:
            with self._create_socket(zmq.REQ) as socket:
                socket.sndtimeo = REPLY_TIMEOUT_MS  # After a failed handshake there is no peer, and `send` would block.
                _connect_socket(socket, resolve_replay_endpoint(status.replay or "", self.endpoint))
                socket.send(msgspec.msgpack.encode(request))
                if not socket.poll(REPLY_TIMEOUT_MS):
                    return None
                reply = msgspec.msgpack.decode(socket.recv(), type=reply_type)
        except (ValueError, ConfigError, zmq.Again):
            return None
        return reply if reply.daemon == status.daemon else None

    def _create_socket(self, socket_type: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(socket_type)
        socket.linger = 0
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 15
        socket.tcp_keepalive_intvl = 5
        if self._keys:
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self._keys
        return socket


def _connect_socket(socket: zmq.Socket[bytes], endpoint: str) -> None:
    socket.ipv6 = needs_ipv6(endpoint)
    try:
        socket.connect(endpoint)
    except zmq.ZMQError:
        raise ConfigError(f"{endpoint!r} is not a ZeroMQ endpoint such as {DEFAULT_ENDPOINT}") from None


@contextmanager
def open_connections(
    endpoints: Names, topics: Sequence[str], server_key: PathLike, client_key: PathLike
) -> Iterator[list[Connection]]:
    if bool(server_key) != bool(client_key):
        raise ConfigError("CURVE requires both the server key (public) and the client key (secret)")
    keys = (load_public_key(Path(server_key)), *load_key_pair(Path(client_key))) if server_key and client_key else None
    full_endpoints = dict.fromkeys(name if "://" in name else f"tcp://{name}" for name in to_list(endpoints))
    with ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy)
        yield [stack.enter_context(closing(Connection(context, endpoint, topics, keys))) for endpoint in full_endpoints]


def poll_connections(connections: Sequence[Connection]) -> dict[Connection, AnyEvent]:
    """Wait up to `POLL_TIMEOUT_MS`, and return the next event of each connection that has one."""
    ready = dict(zmq.zmq_poll([(connection.socket, zmq.POLLIN) for connection in connections], POLL_TIMEOUT_MS))
    for connection in connections:
        if connection.socket not in ready:
            connection.reconnect_if_due()
    return {
        connection: event
        for connection in connections
        if connection.socket in ready and (event := connection.receive_event())
    }
