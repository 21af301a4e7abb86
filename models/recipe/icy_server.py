"""Serves a file on loopback as an HTTP stream with ICY titles."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from streamgenre.arrays import SAMPLE_RATE

BYTES_PER_S = 2 * SAMPLE_RATE
METADATA_BLOCK_BYTES = 16


def _encode_title(title: str) -> bytes:
    metadata = f"StreamTitle='{title}';".encode()
    block_count = len(metadata) // METADATA_BLOCK_BYTES + 1
    return bytes([block_count]) + metadata.ljust(block_count * METADATA_BLOCK_BYTES, b"\0")


@contextmanager
def serve_with_titles(path: Path, titles: Sequence[tuple[float, str]]) -> Iterator[str]:
    """Yield the URL of the 16-bit mono WAV file `path`. `titles` are sorted (seconds, title), and begin at 0."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", "audio/wav")
            self.send_header("icy-metaint", str(BYTES_PER_S))
            self.end_headers()
            with path.open("rb") as file:
                for time_s, chunk in enumerate(iter(lambda: file.read(BYTES_PER_S), b""), 1):
                    _, title = titles[bisect_right(titles, time_s, key=lambda entry: entry[0]) - 1]
                    self.wfile.write(chunk + _encode_title(title) if len(chunk) == BYTES_PER_S else chunk)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{path.name}"
        finally:
            server.shutdown()
