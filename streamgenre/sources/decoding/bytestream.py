"""A buffered byte stream with lookahead."""

from collections.abc import Iterable

CHUNK_BYTES = 1 << 16


class ByteStream:
    """Wraps chunks of any size. It fetches a chunk only when it must, since that blocks on a live stream."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = b""
        self._position = 0

    @property
    def buffered_bytes(self) -> int:
        """The number of bytes that have been fetched but not consumed."""
        return len(self._buffer) - self._position

    def _fill_buffer(self, byte_count: int) -> None:
        buffered_bytes = len(self._buffer) - self._position
        if buffered_bytes >= byte_count:
            return
        parts = [self._buffer[self._position :]] if buffered_bytes else []
        self._buffer, self._position = b"", 0
        try:
            while buffered_bytes < byte_count and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                buffered_bytes += len(chunk)
        finally:
            self._buffer = b"".join(parts)

    def peek(self, byte_count: int) -> bytes:
        """Return the next `byte_count` bytes, or fewer at EOF, without consuming them."""
        return self.peek_buffered(byte_count, byte_count)

    def peek_at(self, offset: int, byte_count: int) -> bytes:
        """Like `peek`, starting `offset` bytes ahead."""
        self._fill_buffer(offset + byte_count)
        return self._buffer[self._position + offset : self._position + offset + byte_count]

    def peek_buffered(self, min_bytes: int, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Like `peek(min_bytes)`, but also return what is already buffered, up to `max_bytes`."""
        self._fill_buffer(min_bytes)
        return self._buffer[self._position : self._position + max_bytes]

    def read(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Read up to `max_bytes`, blocking only if the buffer is empty. Return b"" only at EOF."""
        data = self.peek_buffered(1, max_bytes)
        self._position += len(data)
        return data

    def read_exactly(self, byte_count: int) -> bytes:
        """Read `byte_count` bytes, or fewer at EOF."""
        data = self.peek(byte_count)
        self._position += len(data)
        return data

    def skip_bytes(self, byte_count: int) -> None:
        while byte_count > 0 and self.peek(1):
            skipped_bytes = min(byte_count, len(self._buffer) - self._position)
            self._position += skipped_bytes
            byte_count -= skipped_bytes

    def seek_marker(self, marker: bytes, max_bytes: int) -> bool:
        """Skip to the next `marker`. Return False if there is none within about `max_bytes`."""
        while max_bytes >= 0 and len(self.peek(len(marker))) == len(marker):
            marker_index = self._buffer.find(marker, self._position)
            if marker_index >= 0:
                self._position = marker_index
                return True
            resume_index = len(self._buffer) - len(marker) + 1
            max_bytes -= resume_index - self._position
            self._position = resume_index
        return False
