"""Bounds the CPU time that a server can consume with input that does not decode to audio."""

from streamgenre.errors import SourceError
from streamgenre.sources.base import StallMonitor

MAX_STREAM_JUNK_BYTES = 1 << 20
MAX_DOWNLOAD_JUNK_BYTES = 16 << 20

# Each cost is the number of junk bytes that take roughly as long to scan.
FALSE_SYNC_COST = 64
PACKET_COST = 512
"""For an Ogg page, and for a frame or packet that yields no audio."""
TAG_COST = 4096
CONTAINER_COST = 32768
FAILED_PROBE_COST = 1 << 19
"""FFmpeg tests up to 1 MiB against every format before it rejects the input."""
READ_BYTES_PER_JUNK_BYTE = 32
"""Input that is only passed over, such as video or cover art, is this much cheaper than input that is scanned."""


class JunkLimiter:
    """Sums the cost of the input since the last full second of decoded audio, and fails above `max_bytes`."""

    def __init__(self, monitor: StallMonitor, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self._monitor = monitor
        self._junk_bytes = 0.0
        self._reset_at_s = 0.0

    def add_cost(self, byte_count: float) -> None:
        """Count `byte_count` bytes of junk. Raise SourceError if the total exceeds `max_bytes`."""
        if self._monitor.decoded_s >= self._reset_at_s:
            self._reset_at_s = self._monitor.decoded_s + 1
            self._junk_bytes = 0.0
        self._junk_bytes += byte_count
        if self._junk_bytes > self.max_bytes:
            raise SourceError(
                f"not audio in a known format: the junk limit of {self.max_bytes / 2**20:g} MiB is exceeded"
            )

    def count_input(self, data: bytes) -> bytes:
        """Count the cost of reading `data`, and return it."""
        self.add_cost(len(data) / READ_BYTES_PER_JUNK_BYTE)
        return data

    def count_page(self, page: bytes) -> bytes:
        """Count the cost of parsing an Ogg page, and return it."""
        self.add_cost(PACKET_COST)
        return page
