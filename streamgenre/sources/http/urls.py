"""Parses and resolves HTTP URLs without normalizing them."""

import base64
import re
import string
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes, urlsplit

from urllib3.util import parse_url

from streamgenre.errors import SourceError
from streamgenre.sources.reconnection import Origin

PASSWORD_HINT = "in a password, write / ? # as %2F %3F %23"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_REFERENCE = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*:)?(//[^/?#]*)?([^?#]*)(\?[^#]*)?")
"""The scheme, authority, path and query of a URL or a relative reference, each with its delimiter."""


def strip_query(url: str) -> str:
    return url.partition("?")[0]


def get_file_name(url: str) -> str:
    """Return the last path segment of `url`. Unlike the host and the query, it seldom changes between sessions."""
    return strip_query(url).rpartition("/")[2]


def _remove_dot_segments(path: str) -> str:
    segments = path.split("/")[1:]
    resolved: list[str] = []
    for segment in segments:
        if segment == "..":
            del resolved[-1:]
        elif segment != ".":
            resolved.append(segment)
    if segments[-1] in (".", ".."):
        resolved.append("")
    return "/" + "/".join(resolved)


def _split_reference(reference: str) -> tuple[str, ...]:
    match = _REFERENCE.match(reference)
    assert match  # Every group is optional.
    return match.groups("")


def join_url(base: str, reference: str) -> str:
    """Resolve `reference` against the URL `base`, as in RFC 3986, section 5.2.

    `urljoin` drops empty path segments and an empty query, which invalidates a signed URL.
    """
    reference = reference.strip(string.whitespace)
    base_scheme, base_authority, base_path, base_query = _split_reference(base)
    scheme, authority, path, query = _split_reference(reference)
    if scheme and (authority or scheme.lower() != base_scheme.lower()):
        return reference
    if authority:
        return base_scheme + reference
    if not path:
        return base_scheme + base_authority + base_path + (query or base_query)
    if not path.startswith("/"):
        path = f"{base_path.rpartition('/')[0]}/{path}"
    return base_scheme + base_authority + _remove_dot_segments(path) + query


@dataclass(frozen=True)
class HttpUrl:
    """A parsed HTTP or HTTPS URL, whose origin and target are ASCII."""

    origin: Origin
    target: str
    """The path and the query. Only spaces, control characters and non-ASCII bytes are percent-encoded."""
    credentials: bytes | None
    """The percent-decoded `user:password`."""

    @classmethod
    def parse(cls, url: str) -> "HttpUrl":
        try:
            parts = urlsplit(url.strip())
            if parts.scheme not in _DEFAULT_PORTS:
                raise SourceError(f"unsupported URL scheme {parts.scheme[:20]!r}")
            userinfo, _, host_and_port = parts.netloc.rpartition("@")
            server = parse_url(f"{parts.scheme}://{host_and_port}")  # Applies IDNA encoding.
            if not server.host or server.path:
                raise ValueError
            has_query = "?" in url.partition("#")[0]
            target = (parts.path or "/") + (f"?{parts.query}" if has_query else "")
            target = quote(target, string.punctuation, errors="surrogateescape")
            credentials = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:") if userinfo else None
        except ValueError:
            raise SourceError(f"not a valid URL; {PASSWORD_HINT}") from None
        return cls((parts.scheme, server.host, server.port or _DEFAULT_PORTS[parts.scheme]), target, credentials)

    @property
    def authorization(self) -> str | None:
        """The credentials as the value of an Authorization or Proxy-Authorization header."""
        return "Basic " + base64.b64encode(self.credentials).decode() if self.credentials else None

    @property
    def url(self) -> str:
        """The URL without its credentials."""
        scheme, host, port = self.origin
        return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS[scheme] else f':{port}'}{self.target}"
