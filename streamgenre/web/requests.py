"""Helpers for request handlers: query parsing, JSON responses, and disk I/O off the event loop."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from streamgenre.errors import ConfigError
from streamgenre.history.query import Query
from streamgenre.sinks.threads import run_in_daemon_thread
from streamgenre.web.access import require_write_access

MAX_TRACK_ID = 999_999_999
_LIST_PARAMETERS = ("source", "genre", "kind")
_SCALAR_PARAMETERS = ("since", "until", "tz", "days", "hours")
_T = TypeVar("_T")


def parse_query(request: web.Request, *extra_names: str) -> Query:
    """Parse the history filters. Raise ConfigError for any other parameter that is not in `extra_names`."""
    if unknown := set(request.query) - {*_LIST_PARAMETERS, *_SCALAR_PARAMETERS, *extra_names, "token"}:
        raise ConfigError(f"unknown parameter {min(unknown)!r}")
    sources, genres, kinds = (request.query.getall(name, []) for name in _LIST_PARAMETERS)
    query = Query.parse(sources, genres, kinds, *map(request.query.get, _SCALAR_PARAMETERS))
    track_ids = request.query.getall("track_id", [])
    return replace(query, track_ids=tuple(_parse_integer("track_id", text, MAX_TRACK_ID) for text in track_ids))


def parse_integer_parameter(request: web.Request, name: str, default: int, maximum: int) -> int:
    return _parse_integer(name, request.query.get(name, str(default)), maximum)


def _parse_integer(name: str, text: str, maximum: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= maximum:
        raise ConfigError(f"{name} must be an integer from 1 to {maximum}")
    return int(text)


async def authorize_and_decode(request: web.Request, body_type: type[_T]) -> _T:
    """Check write access, and decode the JSON body as `body_type`."""
    require_write_access(request)
    try:
        return msgspec.json.decode(await request.read(), type=body_type)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"invalid request body: {error}") from None


def make_ranged_response(request: web.Request, content: bytes, content_type: str) -> web.Response:
    """Respond with `content`, or with the part that the `Range` header selects. Safari plays no audio without it."""
    headers = {"Accept-Ranges": "bytes", "Content-Type": content_type}
    try:
        requested_range = request.http_range
    except ValueError:  # RFC 9110 lets a server ignore the header.
        requested_range = slice(None)
    if requested_range.start is None:
        return web.Response(body=content, headers=headers)
    start, stop, _ = requested_range.indices(len(content))
    if start >= stop:
        return web.Response(status=416, headers={"Content-Range": f"bytes */{len(content)}"})
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
    return web.Response(status=206, body=content[start:stop], headers=headers)


def make_json_response(body: object) -> web.Response:
    return web.json_response(body=msgspec.json.encode(body))


class DiskThreadPool:
    """Runs up to `max_thread_count` blocking calls at once, on daemon threads: an executor's would delay shutdown."""

    def __init__(self, max_thread_count: int = 2) -> None:
        self._semaphore = asyncio.Semaphore(max_thread_count)

    async def run_as_json(self, function: Callable[[], object]) -> web.Response:
        """Call `function` on a thread, and return its result as a JSON response."""
        return await self.run_in_thread(lambda: make_json_response(function()))

    async def run_in_thread(self, function: Callable[[], _T]) -> _T:
        await self._semaphore.acquire()
        future = asyncio.wrap_future(run_in_daemon_thread(function))
        future.add_done_callback(self._release_thread)
        return await asyncio.shield(future)  # A cancelled request holds the semaphore until its thread ends.

    def _release_thread(self, future: "asyncio.Future[Any]") -> None:
        self._semaphore.release()
        future.exception()  # Retrieve it, or asyncio logs the exception of a cancelled request.
