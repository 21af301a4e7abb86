"""The HTTP client of one source: verified TLS, credentials scoped to their origin, and bounded timeouts."""

import http.client
import math
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import requests
import urllib3
from requests.structures import CaseInsensitiveDict

from streamgenre.errors import SourceError
from streamgenre.sources.base import SourceSettings, StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.http.proxies import select_proxy
from streamgenre.sources.http.transport import SocketReader, StreamingAdapter
from streamgenre.sources.http.urls import PASSWORD_HINT, HttpUrl, join_url
from streamgenre.sources.reconnection import Origin, ReconnectState

MAX_REDIRECT_COUNT = 10
MAX_COOKIE_COUNT = 100
READ_BYTES = 24576
"""Each stream holds a buffer of this size while it waits."""
MAX_RETRY_AFTER_S = 3600
CLOSED_EARLY_MESSAGE = "the server closed the connection early"
_STATUS_HINTS = {
    401: "; put user:password@ in the URL, or check them",
    403: "; the server may require another user agent",
    407: "; check the user name and password in the proxy's URL",
}


class FetchError(SourceError):
    """A request failed, and may be retried."""

    def __init__(self, message: str, retry_after_s: float = 0, is_transient: bool = True) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s
        """The delay that the server requested with Retry-After, or 0."""
        self.is_transient = is_transient
        """False if a retry is unlikely to succeed, as when a token has expired."""


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes. For an HTTPS proxy, urllib3 stores a TLS error only in `args`."""
    while error:
        yield error
        wrapped_error = next((argument for argument in error.args if isinstance(argument, ssl.SSLError)), None)
        error = wrapped_error or error.__cause__ or error.__context__


@contextmanager
def _translate_errors(monitor: StallMonitor, dns_hint: str = "") -> Iterator[None]:
    """Convert a library's exception to a SourceError that names its cause. The original text may quote secrets.

    `dns_hint` is appended to the message of a failed host name lookup.
    """
    try:
        yield
    except (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError) as error:
        for cause in _iter_causes(error):
            if isinstance(cause, TimeoutError):
                if monitor.get_overdue_s() >= 0:
                    raise monitor.make_stall_error() from None
                raise FetchError("the request timed out") from None
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise SourceError(f"the server's certificate cannot be trusted: {cause.verify_message}") from None
            if isinstance(cause, http.client.IncompleteRead | http.client.RemoteDisconnected):
                raise FetchError(CLOSED_EARLY_MESSAGE) from None
            if isinstance(cause, OSError) and not isinstance(cause, requests.RequestException):
                peer = " to the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
                hint = dns_hint if isinstance(cause, socket.gaierror) else ""
                raise FetchError(f"the connection{peer} failed: {cause.strerror or cause}{hint}") from None
        raise FetchError(f"the response is not valid HTTP ({type(cause).__name__})") from None


def _parse_retry_after_s(headers: Mapping[str, str]) -> float:
    try:
        return min(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0")), MAX_RETRY_AFTER_S)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0


class HttpResponse:
    """A 2xx response whose body has not been read. The caller must close it."""

    def __init__(
        self, response: requests.Response, url: str, socket_reader: SocketReader, monitor: StallMonitor
    ) -> None:
        self._response = response
        self.socket_reader = socket_reader
        self.url = url
        """The URL after redirects, without credentials."""
        self.headers = response.headers
        self.body = ByteStream(_iter_body_chunks(response, monitor))

    def close(self) -> None:
        self._response.close()


def _iter_body_chunks(response: requests.Response, monitor: StallMonitor) -> Iterator[bytes]:
    with _translate_errors(monitor):
        yield from iter(partial(response.raw.read1, READ_BYTES, decode_content=True), b"")


class HttpClient(requests.Session):
    """The connections and cookies of one connection attempt to a source.

    A password is sent only to the origin (scheme, host and port) of the URL that contained it. The user's headers are
    sent only to the origin of the first URL, and to its upgrade from port 80 to HTTPS.
    """

    def __init__(self, settings: SourceSettings, monitor: StallMonitor, reconnect_state: ReconnectState) -> None:
        super().__init__()
        self._monitor = monitor
        self._reconnect_state = reconnect_state
        self._user_headers = settings.headers
        self._first_origin: Origin | None = None
        self._authorizations: dict[Origin, str] = {}
        self._proxies: dict[Origin, str | None] = {}
        self._adapter = StreamingAdapter(monitor)
        self.mount("http://", self._adapter)
        self.mount("https://", self._adapter)
        self.trust_env = False  # Requests would send ~/.netrc passwords to any server that a playlist names.
        user_agents = [value for name, value in settings.headers.items() if name.lower() == "user-agent"]
        self.headers["User-Agent"] = (settings.user_agent or next(iter(user_agents), "streamgenre")).strip()

    def fetch_url(
        self, url: str, headers: Mapping[str, str] | None = None, timeout_s: float = math.inf
    ) -> HttpResponse:
        """Send a GET request for `url` and follow redirects. Raise FetchError for an error status.

        `timeout_s` limits connecting and each read, if it is shorter than the remaining stall timeout.
        """
        self._adapter.read_timeout_s = timeout_s
        if len(self.cookies) > MAX_COOKIE_COUNT:
            self.cookies.clear()
        for _ in range(MAX_REDIRECT_COUNT + 1):
            parsed_url = HttpUrl.parse(url)
            response = self._send_request(parsed_url, headers or {})
            if 200 <= response.status_code < 300:
                assert self._adapter.last_reader
                return HttpResponse(response, parsed_url.url, self._adapter.last_reader, self._monitor)
            response.close()
            if not response.is_redirect:
                raise self._handle_error_status(response, parsed_url.origin)
            location = response.headers["Location"].encode("latin-1").decode(errors="surrogateescape")
            url = join_url(parsed_url.url, location)
        raise SourceError(f"the limit of {MAX_REDIRECT_COUNT} redirects is exceeded")

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Disable Requests' redirect handling, which copies headers between servers and reads unbounded bodies."""

    def _send_request(self, parsed_url: HttpUrl, headers: Mapping[str, str]) -> requests.Response:
        """Send one request, with the proxy, credentials and headers that apply to the origin of `parsed_url`."""
        origin = parsed_url.origin
        self._first_origin = self._first_origin or origin
        if parsed_url.authorization:
            self._authorizations[origin] = parsed_url.authorization
        retry_time, message = self._reconnect_state.retry_after.get(origin, (0.0, ""))
        if (retry_after_s := retry_time - time.monotonic()) > 0:
            raise FetchError(message, retry_after_s)
        dns_hint = f"; {PASSWORD_HINT}" if "@" in parsed_url.target else ""
        with _translate_errors(self._monitor, dns_hint):
            if origin not in self._proxies:
                self._proxies[origin] = select_proxy(parsed_url.url)
            proxies = {"all": proxy} if (proxy := self._proxies[origin]) else {}
            request = self.prepare_request(requests.Request("GET", parsed_url.url, headers))
            request.headers.update(self._build_origin_headers(origin, str(request.headers.get("Cookie", ""))))
            self._adapter.next_url = parsed_url
            return self.send(request, stream=True, proxies=proxies, timeout=self._adapter.require_timeout_s())

    def _handle_error_status(self, response: requests.Response, origin: Origin) -> FetchError:
        """Record the response's Retry-After deadline for `origin`, and return the error to raise."""
        status = response.status_code
        message = f"HTTP {status} {http.client.responses.get(status, '')}".rstrip() + _STATUS_HINTS.get(status, "")
        if retry_after_s := _parse_retry_after_s(response.headers):
            message += f" (Retry-After: {retry_after_s:.0f} s)"
            now = time.monotonic()
            unexpired = {key: entry for key, entry in self._reconnect_state.retry_after.items() if entry[0] > now}
            self._reconnect_state.retry_after = unexpired | {origin: (now + retry_after_s, message)}
        return FetchError(message, retry_after_s, is_transient=status >= 500 or status in (408, 429))

    def _build_origin_headers(self, origin: Origin, cookies: str) -> dict[str, str]:
        """Return the credentials and user headers for `origin`. The session's `cookies` follow the user's."""
        headers: CaseInsensitiveDict[str] = CaseInsensitiveDict()
        if origin in self._authorizations:
            headers["Authorization"] = self._authorizations[origin]
        upgraded_origin = (
            ("https", self._first_origin[1], 443) if self._first_origin and self._first_origin[2] == 80 else None
        )
        if origin in (self._first_origin, upgraded_origin):
            headers.update({name: value.strip() for name, value in self._user_headers.items()})
            headers.pop("user-agent", None)
        if cookies and "cookie" in headers:
            headers["cookie"] += f"; {cookies}"
        return dict(headers)
