"""An HTTP proxy that connects only to loopback ports."""

import select
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.stations import LoopbackServer


class Proxy(LoopbackServer):
    """Forwards requests and opens CONNECT tunnels. `requests` lists each method, target and Proxy-Authorization."""

    def __init__(self, tls_context=None):
        self.requests = []
        self._tls_context = tls_context
        super().__init__()

    def get_url(self, userinfo=""):
        return f"{'https' if self._tls_context else 'http'}://{userinfo}127.0.0.1:{self.port}"

    def finish_request(self, connection, _address):
        with suppress(OSError):
            client = self._tls_context.wrap_socket(connection, server_side=True) if self._tls_context else connection
            with client, client.makefile("rb", buffering=0) as file:
                request_line, *header_lines = iter(lambda: file.readline().decode().strip(), "")
                self._forward_request(client, request_line, dict(line.split(": ", 1) for line in header_lines))

    def _forward_request(self, client, request_line, headers):
        method, target, version = request_line.split()
        self.requests.append((method, target, headers.pop("Proxy-Authorization", None)))
        port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with socket.create_connection(("127.0.0.1", port)) as server:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
            else:
                lines = [f"{method} /{target.split('/', 3)[3]} {version}", *map(": ".join, headers.items()), "", ""]
                server.sendall("\r\n".join(lines).encode())
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(65536)):
                    return
                (server if sender is client else client).sendall(data)
