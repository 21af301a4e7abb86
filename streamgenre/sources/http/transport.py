"""The socket layer below Requests: stall timeouts, ICY status lines and paced reads."""

import http.client
import io
import math
import os
import select
import selectors
import socket
import ssl
import time
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import chain, zip_longest
from typing import Any, cast

from requests.adapters import HTTPAdapter

from streamgenre.sources.base import StallMonitor
from streamgenre.sources.http.response_head import read_response_head
from streamgenre.sources.http.urls import HttpUrl

ATTEMPT_DELAY_S = 0.25
"""The delay before the next address is tried in parallel. Cancellation is checked at the same interval."""
PACING_MARGIN_S = 0.02
"""About one frame is awaited beyond the next block, because only complete frames can be decoded."""
PACING_GRACE_S = 0.15
"""The wait ends this long after the bytes were due, since fewer may suffice at a variable bit rate."""
MAX_LOW_WATER_BYTES = 32768
"""The maximum SO_RCVLOWAT. It is well below the receive buffer's size, so waiting never blocks the sender."""
HEAD_READ_BYTES = 4096

_AddressInfo = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]


def _resolve_host(host: str, port: int) -> deque[_AddressInfo]:
    """Return the addresses of `host` with alternating families, so that an unreachable family costs one delay."""
    addresses_by_family: dict[int, list[_AddressInfo]] = {}
    for address_info in socket.getaddrinfo(host.strip("[]"), port, socket.AF_UNSPEC, socket.SOCK_STREAM):
        addresses_by_family.setdefault(address_info[0], []).append(address_info)
    return deque(filter(None, chain.from_iterable(zip_longest(*addresses_by_family.values()))))


def _start_attempt(address_info: _AddressInfo, cleanup: ExitStack) -> socket.socket:
    family, socket_type, protocol, _, socket_address = address_info
    attempt = cleanup.enter_context(socket.socket(family, socket_type, protocol))
    attempt.setblocking(False)
    with suppress(BlockingIOError):
        attempt.connect(socket_address)
    return attempt


def open_connection(host: str, port: int, timeout_s: float, monitor: StallMonitor) -> socket.socket:
    """Return a connected socket. Raise TimeoutError after `timeout_s`, or the last error if every address fails."""
    deadline = time.monotonic() + timeout_s
    untried_addresses = _resolve_host(host, port)
    last_error = OSError("the host has no IP address")
    with ExitStack() as cleanup, selectors.PollSelector() as selector:
        while untried_addresses or selector.get_map():
            if (remaining_s := min(monitor.require_remaining_s(), deadline - time.monotonic())) <= 0:
                raise TimeoutError
            if untried_addresses:
                try:
                    selector.register(_start_attempt(untried_addresses.popleft(), cleanup), selectors.EVENT_WRITE)
                except OSError as error:
                    last_error = error
                    continue
            for key, _ in selector.select(min(remaining_s, ATTEMPT_DELAY_S)):
                attempt = cast(socket.socket, selector.unregister(key.fileobj).fileobj)
                if error_number := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    last_error = OSError(error_number, os.strerror(error_number))
                    continue
                connection = socket.socket(fileno=attempt.detach())  # Detached, so that `cleanup` leaves it open.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(timeout_s)
                return connection
    raise last_error


class ReadPacer:
    """Delays a socket read until enough bytes have arrived for the next block, to reduce wake-ups."""

    def __init__(self, monitor: StallMonitor) -> None:
        self._monitor = monitor
        self._byte_count = 0

    def record_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count

    def wait_for_block(self, connection: socket.socket) -> None:
        monitor = self._monitor
        if not monitor.decoded_s or (isinstance(connection, ssl.SSLSocket) and connection.pending()):
            return
        required_bytes = round((monitor.missing_s + PACING_MARGIN_S) * self._byte_count / monitor.decoded_s)
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(max(required_bytes, 1), MAX_LOW_WATER_BYTES))
        poll.poll(1000 * min(monitor.missing_s + PACING_GRACE_S, monitor.require_remaining_s() / 2))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


class SocketReader(io.RawIOBase):
    """Reads a response within `timeout_s` per read and the stall timeout, and normalizes its head."""

    def __init__(self, connection: socket.socket, monitor: StallMonitor, timeout_s: float) -> None:
        self._connection = connection
        self._file = connection.makefile("rb", buffering=0)
        self._monitor = monitor
        self._timeout_s = timeout_s
        self._is_head_read = False
        self._pending = b""
        """The normalized head, and the body bytes that were received with it."""
        self._pacer: ReadPacer | None = None

    def create_response(self, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(self._connection, *args, **kwargs)
        response.fp.close()
        response.fp = io.BufferedReader(self)
        return response

    def enable_pacing(self) -> None:
        """Pace the remaining reads. Call this if the body is live audio."""
        if isinstance(self._connection, socket.socket):  # TLS inside an HTTPS proxy's tunnel is not a socket.
            self._pacer = ReadPacer(self._monitor)

    def readable(self) -> bool:
        return True

    def _receive_bytes(self, max_bytes: int) -> bytes:
        if self._pacer:
            self._pacer.wait_for_block(self._connection)
        self._connection.settimeout(min(self._monitor.require_remaining_s(), self._timeout_s))
        data = self._file.read(max_bytes) or b""
        if self._pacer:
            if isinstance(self._connection, ssl.SSLSocket):
                data += self._read_buffered_records(max_bytes - len(data))
            self._pacer.record_bytes(len(data))
        return data

    def _read_buffered_records(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` without blocking. TLS returns one small record per read, which is slow to decode."""
        data = b""
        self._connection.setblocking(False)
        with suppress(OSError):  # A real error recurs at the next read.
            while len(data) < max_bytes and (record := self._file.read(max_bytes - len(data))):
                data += record
        return data

    def _read_line(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` through the next line feed, and leave the bytes after it in `_pending`."""
        line = bytearray()
        while not line.endswith(b"\n") and len(line) < max_bytes:
            if not (data := self._pending or self._receive_bytes(HEAD_READ_BYTES)):
                break
            line_end = data.find(b"\n") + 1 or len(data)
            line += data[:line_end]
            self._pending = data[line_end:]
        return bytes(line)

    def readinto(self, buffer: Any) -> int:
        if not self._is_head_read:
            self._is_head_read = True
            head = read_response_head(self._read_line)
            self._pending = head + self._pending
        if self._pending:
            data, self._pending = self._pending[: len(buffer)], self._pending[len(buffer) :]
        else:
            data = self._receive_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


@cache
def _get_tls_context() -> ssl.SSLContext:
    """Return a verifying context whose flags do not depend on the Python version.

    Python 3.13 adds VERIFY_X509_STRICT, which rejects a private CA that has no key usage extension.
    """
    context = ssl.create_default_context()
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


class StreamingAdapter(HTTPAdapter):
    """Reads each response through a SocketReader, and trusts the system's CAs. It serves one request at a time."""

    def __init__(self, monitor: StallMonitor) -> None:
        super().__init__(pool_connections=4, pool_maxsize=1)
        self._monitor = monitor
        self.read_timeout_s = math.inf
        """The timeout for connecting and for each read in the next request."""
        self.next_url: HttpUrl | None = None
        """The next request's URL. The libraries normalize percent-encoding, which would invalidate a signed URL."""
        self.last_reader: SocketReader | None = None
        """The reader of the most recent response."""

    def require_timeout_s(self) -> float:
        """Return the timeout for the next socket operation. Raise SourceError if the source is stalled or cancelled."""
        return min(self._monitor.require_remaining_s(), self.read_timeout_s)

    def proxy_headers(self, proxy: str) -> dict[str, str]:
        authorization = HttpUrl.parse(proxy).authorization
        return {"Proxy-Authorization": authorization} if authorization else {}

    def proxy_manager_for(self, proxy: str, **kwargs: Any) -> Any:
        if proxy.startswith("https:"):
            kwargs |= {"ssl_context": _get_tls_context(), "proxy_ssl_context": _get_tls_context()}
        return super().proxy_manager_for(proxy, **kwargs)

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """Leave verification to the TLS context, instead of Requests' CA bundle."""

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host_params, _ = super().build_connection_pool_key_attributes(request, True)
        if host_params["scheme"] != "https":
            return host_params, {}
        return host_params, {"ssl_context": _get_tls_context(), "cert_reqs": "CERT_REQUIRED"}

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = partial(self._create_connection, type(pool).ConnectionCls)
        return pool

    def _create_connection(self, connection_class: Any, **kwargs: Any) -> Any:
        connection = connection_class(**kwargs)
        connection._new_conn = partial(self._open_socket, kwargs["host"], kwargs["port"])
        connection.response_class = self._create_response
        connection.putrequest = partial(self._put_request, connection.putrequest)
        return connection

    def _open_socket(self, host: str, port: int) -> socket.socket:
        return open_connection(host, port, self.require_timeout_s(), self._monitor)

    def _put_request(self, put_request: Any, method: str, target: str, **kwargs: Any) -> None:
        """Replace `target`, which is an absolute URL in a request that a proxy forwards."""
        assert self.next_url
        put_request(method, self.next_url.target if target.startswith("/") else self.next_url.url, **kwargs)

    def _create_response(self, connection: socket.socket, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
        self.last_reader = SocketReader(connection, self._monitor, self.read_timeout_s)
        return self.last_reader.create_response(*args, **kwargs)
