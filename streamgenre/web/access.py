"""Access control for the HTTP server: Host, Origin and token checks."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from streamgenre.network import is_loopback

COOKIE_MAX_AGE_S = 365 * 86400
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


class AccessDeniedError(Exception):
    """A request was rejected by the access policy. `status` is the HTTP status code of the response."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _get_host(request: web.Request) -> str:
    try:
        return (request.url.host or "").rstrip(".")
    except ValueError:
        return ""


def _is_same_origin(request: web.Request) -> bool:
    """Return whether `Origin` matches `Host`. Ignore the scheme, since a reverse proxy may terminate TLS."""
    try:
        return urlsplit(request.headers.get("Origin", "")).netloc.lower() == request.host.lower()
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessPolicy:
    """One server's access rules. `Host` must be loopback, the connection's local IP address, or in `allowed_hosts`."""

    token: str | None
    allowed_hosts: Collection[str]
    cookie_name: str
    is_bound_to_loopback: bool

    def check_request(self, request: web.Request) -> None:
        """Raise AccessDeniedError unless the request has a valid `Host`, content type and token."""
        host = _get_host(request)
        local_address = request.get_extra_info("sockname", [None])[0]
        # Prevent DNS rebinding, by which another site could read the responses.
        if not (is_loopback(host) or host == local_address or host in self.allowed_hosts):
            raise AccessDeniedError(403, "unknown Host; to serve under another name, add it to http_hosts")
        if request.method not in ("GET", "HEAD") and request.content_type != "application/json":
            # Prevent CSRF: a form on another site cannot send this content type.
            raise AccessDeniedError(405, "Content-Type must be application/json")
        if self.token and not self._has_token(request, self.token):
            raise AccessDeniedError(401, "open this page with ?token=..., or send Authorization: Bearer ...")

    def _has_token(self, request: web.Request, token: str) -> bool:
        candidates = (
            request.headers.get("Authorization", "").removeprefix("Bearer "),
            request.query.get("token", ""),
            request.cookies.get(self.cookie_name, ""),
        )
        return any(hmac.compare_digest(candidate.encode(errors="replace"), token.encode()) for candidate in candidates)

    def set_token_cookie(self, request: web.Request, response: web.StreamResponse) -> None:
        """Set the token as a cookie on the response to an authenticated request for the index page."""
        if self.token and request.path == "/":
            response.set_cookie(
                self.cookie_name, self.token, httponly=True, samesite="Strict", max_age=COOKIE_MAX_AGE_S
            )


ACCESS_POLICY_KEY = web.AppKey("access", AccessPolicy)


def require_write_access(request: web.Request) -> None:
    """Raise AccessDeniedError unless the request is same-origin, and is either local or authenticated."""
    policy = request.app[ACCESS_POLICY_KEY]
    if not _is_same_origin(request):
        raise AccessDeniedError(403, "the Origin header of a write request must match its Host header")
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    is_local = policy.is_bound_to_loopback and is_loopback(_get_host(request)) and not is_proxied
    if not (is_local or policy.token):  # `check_request` has already verified the token, if there is one.
        raise AccessDeniedError(403, "corrections from outside loopback require http_token in the daemon's settings")
