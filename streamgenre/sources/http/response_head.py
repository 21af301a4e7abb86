"""Rewrites a response's status line and header fields as valid HTTP/1.x.

Streaming servers copy text such as a station's description into the head unchecked, and media players tolerate the
result. `http.client` rejects such a head, or ignores every field after the first malformed line.
"""

import http.client
import re
from collections.abc import Callable, Iterator
from itertools import takewhile

from streamgenre.errors import SourceError

MAX_HEAD_BYTES = 1 << 20
MAX_FIELD_BYTES = 65000
MAX_FIELD_COUNT = 99
"""This and MAX_FIELD_BYTES are within the limits of `http.client`."""

_STATUS_LINE = re.compile(rb"\s*(\S+)\s+([1-9]\d\d)(?!\d)")
_FIELD = re.compile(rb"([\w!#$%&'*+.^`|~-]+)\s*:(.*)")
_ESSENTIAL_NAME = re.compile(
    rb"icy-(?:metaint|name)|content-(?:length|range|encoding|type)|transfer-encoding|connection|location"
    rb"|accept-ranges|retry-after|etag|last-modified"
)


def _read_lines(read_line: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield lines without their terminators, with spaces for NUL bytes."""
    remaining_bytes = MAX_HEAD_BYTES
    while line := read_line(remaining_bytes + 1):
        remaining_bytes -= len(line)
        if remaining_bytes < 0:
            raise SourceError(f"the response headers exceed the limit of {MAX_HEAD_BYTES >> 20} MiB")
        yield line.rstrip(b"\r\n").replace(b"\0", b" ")


def _read_status(lines: Iterator[bytes]) -> tuple[bytes, int]:
    """Return the HTTP version and the status code. Any other protocol name, such as ICY, is read as HTTP/1.0."""
    line = next(filter(None, lines), None)
    if line is None:
        raise http.client.RemoteDisconnected("no status line")
    if not (match := _STATUS_LINE.match(line)):
        raise http.client.BadStatusLine("no status code")
    return b"HTTP/1.1" if match[1].upper() == b"HTTP/1.1" else b"HTTP/1.0", int(match[2])


def _read_fields(lines: Iterator[bytes]) -> list[tuple[bytes, bytes]]:
    """Return lower-case names and their values, up to the empty line. Skip lines that are not fields."""
    fields: list[tuple[bytes, list[bytes]]] = []
    value_parts: list[bytes] = []
    for line in takewhile(bool, lines):
        for part in line.split(b"\r"):
            match = _FIELD.match(part.lstrip())
            if part[:1].isspace() and not (match and match[1].lower().startswith(b"icy-")):
                value_parts.append(part.strip())  # A folded line continues the previous field.
            elif match:
                value_parts = [match[2].strip()]
                fields.append((match[1].lower(), value_parts))
            else:
                value_parts = []
    return [(name, b" ".join(parts).strip()) for name, parts in fields]


def _select_fields(fields: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Keep the last non-empty value of each field, and every cookie. Past MAX_FIELD_COUNT, keep the essential ones."""
    values: dict[bytes, bytes] = {}
    cookies = []
    for name, value in fields:
        if name == b"set-cookie":
            cookies.append((name, value))
        elif value or name not in values:
            values[name] = value
    selected = sorted([*cookies, *values.items()], key=lambda field: not _ESSENTIAL_NAME.fullmatch(field[0]))
    return selected[:MAX_FIELD_COUNT]


def read_response_head(read_line: Callable[[int], bytes]) -> bytes:
    """Consume the head of a response with `read_line`, skipping interim (1xx) responses, and return it normalized."""
    lines = _read_lines(read_line)
    status_code = 0
    while status_code < 200:
        version, status_code = _read_status(lines)
        fields = _read_fields(lines)
    status_line = b"%s %d %s" % (version, status_code, http.client.responses.get(status_code, "").encode())
    field_lines = [(name + b": " + value)[:MAX_FIELD_BYTES] for name, value in _select_fields(fields)]
    return b"\r\n".join([status_line, *field_lines, b"", b""])
