"""An aiohttp server on its own thread, with access control, security headers and JSON error responses."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.network import WILDCARD_HOSTS, create_listening_socket, is_loopback, join_host_port
from streamgenre.web.access import ACCESS_POLICY_KEY, AccessDeniedError, AccessPolicy

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_BODY_BYTES = 8192
MAX_URL_BYTES = 65536
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for aiohttp's log record of a malformed request, whose traceback could contain a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log = logging.getLogger(__name__)
log.addFilter(_should_log)


@web.middleware
async def _handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Enforce the access policy, and convert expected exceptions to JSON error responses."""
    policy = request.app[ACCESS_POLICY_KEY]
    try:
        policy.check_request(request)
        response = await handler(request)
    except AccessDeniedError as error:
        return web.json_response({"error": str(error)}, status=error.status)
    except StreamgenreError as error:
        return web.json_response({"error": str(error)}, status=400 if isinstance(error, ConfigError) else 503)
    policy.set_token_cookie(request, response)
    return response


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_RESPONSE_HEADERS)


def make_index_route(file_name: str) -> web.RouteDef:
    async def get_index(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(STATIC_DIRECTORY / file_name)

    return web.get("/", get_index)


@contextmanager
def serve_routes(
    get_routes: Callable[[], list[web.RouteDef]],
    host_port: str,
    token: str | None = None,
    extra_hosts: Collection[str] = (),
) -> Iterator[str]:
    """Serve on `host_port` and yield the base URL. `get_routes` is called on the server's event loop.

    If `token` is set, every request must carry it. `extra_hosts` are additional accepted values of `Host`.
    """
    listening_socket = create_listening_socket(host_port)
    host, port = listening_socket.getsockname()[:2]
    allowed_hosts = {name.lower() for name in extra_hosts}
    if not is_loopback(host):
        allowed_hosts |= {host_port.rpartition(":")[0].lower(), socket.gethostname().lower()}

    async def start_runner() -> web.AppRunner:
        application = web.Application(middlewares=[_handle_request], client_max_size=MAX_BODY_BYTES)
        application[ACCESS_POLICY_KEY] = AccessPolicy(token, allowed_hosts, f"streamgenre-{port}", is_loopback(host))
        application.add_routes([*get_routes(), web.static("/static", STATIC_DIRECTORY)])
        application.on_response_prepare.append(_add_headers)
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=log,
            max_line_size=MAX_URL_BYTES,
            shutdown_timeout=0.05,
            handler_cancellation=True,
        )
        await runner.setup()
        await web.SockSite(runner, listening_socket).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start_runner(), loop).result()
    try:
        yield f"http://{join_host_port(socket.gethostname() if host in WILDCARD_HOSTS else host, port)}/"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
