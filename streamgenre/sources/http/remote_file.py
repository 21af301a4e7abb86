"""Reads a finite file at a URL."""

import io
import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from streamgenre.errors import SourceError
from streamgenre.sources.base import Items, StallMonitor
from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream
from streamgenre.sources.decoding.containers import UndecodableError, get_container_duration_s, open_byte_container
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.decoding.metadata import MAX_TAG_BYTES, get_tag_length
from streamgenre.sources.http.client import CLOSED_EARLY_MESSAGE, FetchError, HttpClient, HttpResponse

MIN_FAKE_LENGTH_BYTES = 1 << 29
"""Some live streams declare a Content-Length of at least this, for players that require one."""
PROBE_DURATION_S = 1.0
MAX_PROBE_BYTES = 2 << 20
MAX_SKIP_BYTES = 1 << 20
"""Up to this distance, reading and discarding is faster than a new range request."""
HEAD_BYTES = 10240
_TRAILING_INDEX_FORMATS = re.compile(
    rb"....(?:ftyp|moov|mdat|wide|free)|caff(?!.{24}(?:lpcm|ulaw|alaw|ima4))|MAC |TTA1|MPCK|DSD ", re.DOTALL
)
"""Containers whose index may be at the end of the file, so that the demuxer must seek."""


def has_icy_headers(headers: Mapping[str, str]) -> bool:
    return any(name.lower().startswith("icy-") for name in headers)


def is_short_download(body: ByteStream) -> bool:
    """Return whether `body` ends within PROBE_DURATION_S and MAX_PROBE_BYTES. None of it is consumed."""
    deadline = time.monotonic() + PROBE_DURATION_S
    byte_count = 0
    while byte_count < MAX_PROBE_BYTES and time.monotonic() < deadline:
        previous_count, byte_count = byte_count, len(body.peek_buffered(byte_count + 1, MAX_PROBE_BYTES))
        if byte_count == previous_count:
            return True
    return False


def get_remote_file_size(headers: Mapping[str, str]) -> int | None:
    """Return the size in bytes of the file that `headers` describe, or None for a live stream."""
    length = headers.get("Content-Length", "")
    if not length.isdecimal() or len(length) > 18:
        return None
    size_bytes = int(length)
    is_plausible = size_bytes < MIN_FAKE_LENGTH_BYTES
    has_ranges = headers.get("Accept-Ranges") == "bytes"
    if has_icy_headers(headers):
        return size_bytes if has_ranges and "icy-metaint" not in headers and is_plausible else None
    is_static_file = has_ranges or "ETag" in headers or "Last-Modified" in headers
    return size_bytes if is_static_file or is_plausible else None


class _SeekableFile:
    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + {io.SEEK_CUR: self._position, io.SEEK_END: self._size_bytes}.get(whence, 0), 0)
        return self._position


class _FileHead(_SeekableFile):
    """The first bytes of a file, with the size of the whole file, from which FFmpeg estimates the duration."""

    def __init__(self, head: bytes, size_bytes: int) -> None:
        super().__init__(size_bytes)
        self._head = head

    def read(self, max_bytes: int) -> bytes:
        data = self._head[self._position : self._position + max_bytes]
        self._position += len(data)
        return data


class RemoteFile(_SeekableFile):
    """A seekable file that uses range requests. If the server ignores them, it discards bytes up to the position."""

    def __init__(
        self, response: HttpResponse, size_bytes: int, client: HttpClient, on_progress: Callable[[], None]
    ) -> None:
        super().__init__(size_bytes)
        self._response = response
        self._url = response.url
        self._client = client
        self._on_progress = on_progress
        self._response_offset = 0
        """The file offset of the next byte of the open response."""
        self._max_offset = 0
        self._supports_ranges = True

    def read(self, max_bytes: int) -> bytes:
        if self._position >= self._size_bytes:
            return b""
        skip_bytes = self._position - self._response_offset
        if skip_bytes < 0 or (skip_bytes > MAX_SKIP_BYTES and self._supports_ranges):
            self._request_range()
        try:
            return self._read_forward(max_bytes)
        except FetchError:  # Servers close the connection of a slow reader.
            if self._response.headers.get("Accept-Ranges") != "bytes" and "Content-Range" not in self._response.headers:
                raise
            self._request_range()
            return self._read_forward(max_bytes)

    def _request_range(self) -> None:
        """Replace the open response with one that starts at or before the current position."""
        self._response.close()
        headers = {"Range": f"bytes={self._position}-", "Accept-Encoding": "identity"}
        self._response = self._client.fetch_url(self._url, headers)
        content_range = re.match(r"bytes (\d{1,18})-", self._response.headers.get("Content-Range", ""))
        self._supports_ranges = content_range is not None
        self._response_offset = int(content_range[1]) if content_range else 0
        if self._response_offset > self._position:
            raise SourceError(
                f"the Content-Range starts at byte {self._response_offset}, after the requested {self._position}"
            )

    def _read_forward(self, max_bytes: int) -> bytes:
        """Discard the response up to the current position, and return up to `max_bytes` from there."""
        while data := self._response.body.read(min(self._position - self._response_offset, CHUNK_BYTES) or max_bytes):
            is_at_position = self._response_offset == self._position
            self._response_offset += len(data)
            if self._response_offset > self._max_offset:
                self._max_offset = self._response_offset
                self._on_progress()
            if is_at_position:
                self._position = self._response_offset
                return data
        raise FetchError(CLOSED_EARLY_MESSAGE)

    def close(self) -> None:
        self._response.close()


def _estimate_duration_s(body: ByteStream, size_bytes: int) -> float | None:
    tag_bytes = get_tag_length(body.peek(HEAD_BYTES))
    if tag_bytes <= MAX_TAG_BYTES:
        with suppress(UndecodableError):
            head = body.peek_buffered(tag_bytes + HEAD_BYTES, tag_bytes + CHUNK_BYTES)
            with open_byte_container(_FileHead(head, size_bytes)) as container:
                return None if container.format.name in ("ogg", "mpegts") else get_container_duration_s(container)
    return None


def read_remote_file(response: HttpResponse, size_bytes: int, client: HttpClient, monitor: StallMonitor) -> Items:
    """Yield a Recording, and then the audio of the file that `response` begins."""
    decoder = Decoder(monitor, is_stream=True)
    if response.headers.get("Content-Encoding", "identity") != "identity":  # `size_bytes` is the compressed size.
        yield decoder.begin_recording()
        yield from decoder.flush_after(decoder.decode_stream(response.body))
        return
    needs_seeking = _TRAILING_INDEX_FORMATS.match(response.body.peek(32))
    # Skipping to a trailing index may take long and decodes no audio, so received bytes count as progress.
    on_progress = monitor.reset_timeout if needs_seeking else lambda: None
    with closing(RemoteFile(response, size_bytes, client, on_progress)) as file:
        if needs_seeking:
            with open_byte_container(file) as container:
                yield decoder.begin_recording(get_container_duration_s(container))
                yield from decoder.flush_after(decoder.decode_container(container))
        else:
            yield decoder.begin_recording(_estimate_duration_s(response.body, size_bytes))
            yield from decoder.flush_after(decoder.decode_stream(ByteStream(iter(lambda: file.read(CHUNK_BYTES), b""))))
