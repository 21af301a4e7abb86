"""The source interface: a source's settings, the items that it yields and its stall timeout."""

import re
import threading
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field

from streamgenre.arrays import Floats
from streamgenre.errors import ConfigError, SourceError

DEFAULT_STALL_S = 6.0
MAX_HEADER_COUNT = 32
MAX_HEADER_LENGTH = 8000
_RESERVED_HEADERS = ("accept-encoding", "connection", "content-length", "range", "transfer-encoding", "upgrade")


@dataclass(frozen=True)
class TitleChange:
    """The stream title for the audio that follows. An empty `title` clears it."""

    title: str


@dataclass(frozen=True)
class AudioGap:
    """An interval of audio that is known to be missing."""

    duration_s: float
    cause: str


@dataclass(frozen=True)
class Recording:
    """The first item of a finite source, which can be read at any speed."""

    duration_s: float | None = None
    is_prerecorded: bool = True
    """False for a pipe, whose writer may produce the audio in real time."""


Item = Floats | TitleChange | AudioGap | Recording
Items = Generator[Item, None, None]


@dataclass(frozen=True)
class SourceSettings:
    """The settings of one source. An invalid value raises ConfigError, which never quotes a header's value."""

    stall_s: float = DEFAULT_STALL_S
    """The stall timeout: a live source is lost after this many seconds without decoded audio."""
    title_encoding: str | None = None
    user_agent: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Extra request headers, sent only to the origin of the source's URL."""

    def __post_init__(self) -> None:
        try:
            b"x".decode(self.title_encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise ConfigError(f"title_encoding {self.title_encoding!r} is not a known text encoding") from None
        if self.user_agent is not None:
            _validate_header_value("user_agent", self.user_agent)
        if len(self.headers) > MAX_HEADER_COUNT:
            raise ConfigError(f"{len(self.headers)} headers exceed the limit of {MAX_HEADER_COUNT}")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]{1,100}", name, re.ASCII):
                raise ConfigError('a header name must be ASCII with no space or colon; write { Referer = "..." }')
            if name.lower() in _RESERVED_HEADERS:
                raise ConfigError(f"the header {name} is reserved by streamgenre and cannot be set")
            _validate_header_value(f"the header {name}", value)


def _validate_header_value(description: str, value: str) -> None:
    if not (value.strip() and value.isascii() and value.isprintable() and len(value) <= MAX_HEADER_LENGTH):
        raise ConfigError(f"{description} must be one line of 1 to {MAX_HEADER_LENGTH:,} ASCII characters")


class StallMonitor:
    """Tracks a source's decoding progress, and bounds every wait. Only decoded audio resets the timeout."""

    def __init__(self, stall_s: float = DEFAULT_STALL_S, cancelled: threading.Event | None = None) -> None:
        self.stall_s = stall_s
        self.chunk_s = 0.0
        """The longest HLS segment duration, or 0 for another source. Twice this is added to the timeout."""
        self.cancelled = cancelled or threading.Event()
        self.decode_errors = 0
        self.decoded_s = 0.0
        self.declared_s = 0.0
        """The total duration that the headers read so far declare."""
        self.missing_s = 0.0
        """The audio that must still be decoded to complete the next block."""
        self.reset_timeout()

    @property
    def _timeout_s(self) -> float:
        return self.stall_s + 2 * self.chunk_s

    def reset_timeout(self) -> None:
        self._last_progress_time = time.monotonic()

    def get_overdue_s(self) -> float:
        """Return the seconds since the timeout expired, which are negative if it has not."""
        return time.monotonic() - self._last_progress_time - self._timeout_s

    def require_remaining_s(self) -> float:
        """Return the seconds until the timeout. Raise SourceError if it has expired or the source is cancelled."""
        if self.cancelled.is_set():
            raise SourceError("stopped")
        if (overdue_s := self.get_overdue_s()) >= 0:
            raise self.make_stall_error()
        return -overdue_s

    def sleep(self, duration_s: float) -> None:
        """Sleep for `duration_s`. Raise SourceError if the timeout expires or the source is cancelled first."""
        self.cancelled.wait(min(duration_s, self.require_remaining_s()))
        self.require_remaining_s()

    def make_stall_error(self) -> SourceError:
        return SourceError(f"no audio for {self._timeout_s:g} s")
