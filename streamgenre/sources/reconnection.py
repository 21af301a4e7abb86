"""Reconnection: the backoff between attempts at a source, and the state that they share."""

from collections import deque
from dataclasses import dataclass, field

from streamgenre.sources.pulse import PulsePin

MIN_RETRY_DELAY_S = 0.25
MAX_EXPONENTIAL_DELAY_S = 4.0
MAX_RETRY_DELAY_S = 60.0
MIN_STABLE_CONNECTION_S = 10.0
"""An attempt that decoded audio and lasted longer than this resets the backoff."""
OUTAGE_DELAY_RATIO = 0.2
MAX_SUSPECTED_ADVERT_COUNT = 20

Origin = tuple[str, str, int]
"""A scheme, a host and a port."""


@dataclass
class ReconnectState:
    """State that persists across the connection attempts of one source. Resolved URLs expire, so none is cached."""

    retry_after: dict[Origin, tuple[float, str]] = field(default_factory=dict)
    """For each origin that sent Retry-After: the deadline on the monotonic clock, and the error message."""
    pulse_pin: PulsePin = field(default_factory=PulsePin)
    last_segment: tuple[int, str] | None = None
    """The sequence number and file name of the last live HLS segment that was played."""
    suspected_adverts: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_SUSPECTED_ADVERT_COUNT))
    """Playlist entries, without their query, that appeared live but ended early. They are tried last."""
    was_live: bool = False
    """Whether an attempt reached live HLS or an ICY stream. A later recording then means that it is off the air."""
    rejects_ended_broadcasts: bool = False
    """Whether an HLS broadcast that ended before the first attempt is an error instead of a recording."""


class Backoff:
    """Exponential backoff, from MIN_RETRY_DELAY_S to MAX_EXPONENTIAL_DELAY_S.

    With `is_remote`, the delay then grows to OUTAGE_DELAY_RATIO of the outage's duration, up to MAX_RETRY_DELAY_S.
    That reduces the load on the server, and lengthens an outage by at most that ratio.
    """

    def __init__(self, is_remote: bool) -> None:
        self._max_delay_s = MAX_RETRY_DELAY_S if is_remote else MAX_EXPONENTIAL_DELAY_S
        self._interval_s = MIN_RETRY_DELAY_S
        self._outage_start_time: float | None = None

    def compute_retry_delay_s(self, start_time: float, end_time: float, has_decoded_audio: bool) -> float:
        """Return the delay after an attempt, given its monotonic start and end times and whether it decoded audio."""
        attempt_s = end_time - start_time
        if has_decoded_audio or self._outage_start_time is None:
            self._outage_start_time = end_time
        was_stable = has_decoded_audio and attempt_s > MIN_STABLE_CONNECTION_S
        self._interval_s = MIN_RETRY_DELAY_S if was_stable else min(2 * self._interval_s, MAX_EXPONENTIAL_DELAY_S)
        outage_interval_s = min(OUTAGE_DELAY_RATIO * (end_time - self._outage_start_time), self._max_delay_s)
        return max(max(self._interval_s, outage_interval_s) - attempt_s, MIN_RETRY_DELAY_S)
