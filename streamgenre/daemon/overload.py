"""Detects overload in a worker, and sheds load by suspending streams in rotation.

Decoding costs about as much as analysis, so dropping audio that is already decoded would waste the capacity.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from streamgenre.daemon.jitter_buffer import OVERLOAD_TOLERANCE_S, JitterBuffer

LAG_THRESHOLD_S = 1.5
MIN_LAGGING_STREAM_COUNT = 4
MIN_LAGGING_SHARE = 0.1
UPDATE_INTERVAL_S = 3.0
MIN_BACKLOG_S, TARGET_BACKLOG_S, MAX_BACKLOG_S = 2.0, 4.0, 6.0
"""The backlog per stream of capacity. Within this range the CPU is never idle, and delays are short."""
CORRECTION_TIME_S = 20.0
"""The number of connected streams is chosen to bring the backlog to its target in this time."""
DEADBAND_SHARE = 0.2
"""While the backlog is in its range, a correction smaller than this share of the capacity is not made."""
CAPACITY_SMOOTHING = 0.3
"""The weight of each new sample in the moving average of the capacity."""
ROTATION_PERIOD_S = 60.0
"""Rotation keeps a stream connected, and then suspended, for at least this long on average."""
LOG_INTERVAL_S = 60.0
log = logging.getLogger(__name__)


class OverloadDetector:
    """Detects streams that lag together. They are waiting for the CPU, so their late audio is not an outage."""

    def __init__(self) -> None:
        self._overloaded_until = -math.inf

    def update_buffers(self, jitter_buffers: Sequence[JitterBuffer], now: float) -> None:
        """Set `is_overloaded` on all `jitter_buffers` until OVERLOAD_TOLERANCE_S after enough of them lagged."""
        lagging_count = sum(jitter_buffer.lag_s > LAG_THRESHOLD_S for jitter_buffer in jitter_buffers)
        if lagging_count >= max(MIN_LAGGING_STREAM_COUNT, MIN_LAGGING_SHARE * len(jitter_buffers)):
            if now > self._overloaded_until:
                log.warning("%d streams are lagging together; the machine or its network is overloaded", lagging_count)
            self._overloaded_until = now + OVERLOAD_TOLERANCE_S
        for jitter_buffer in jitter_buffers:
            jitter_buffer.is_overloaded = now < self._overloaded_until


class Suspendable(Protocol):
    """A live stream that can be disconnected for a time."""

    @property
    def is_suspended(self) -> bool: ...

    def suspend(self) -> None: ...

    def resume(self) -> None: ...


class LoadReport(NamedTuple):
    """A message from a worker to the main process, sent when `is_overloaded` changes."""

    is_overloaded: bool


class LoadShedder:
    """Decides which streams are connected. It reads no clock: `now` is a monotonic time."""

    def __init__(self) -> None:
        self.is_shedding = False
        self._changed_at: dict[Suspendable, float] = {}
        self._last_update_time = -math.inf
        self._last_backlog_s = 0.0
        self._was_growing = False
        self._capacity = 0.0
        """The estimated number of streams that the worker can decode and label in real time."""
        self._rotation_credit = 0.0
        self._next_log_time = -math.inf

    def update_streams(self, streams: Sequence[Suspendable], backlog_s: float, labelled_s: float, now: float) -> None:
        """Suspend or resume some of `streams`.

        `backlog_s` is the total of their audio that waits for the CPU, and `labelled_s` the total that was
        labelled since the last call.
        """
        elapsed_s = now - self._last_update_time
        self._last_update_time = now
        self._changed_at = {stream: self._changed_at.get(stream, now) for stream in streams}
        oldest_first = sorted(streams, key=self._changed_at.__getitem__)
        connected = [stream for stream in oldest_first if not stream.is_suspended]
        suspended = [stream for stream in oldest_first if stream.is_suspended]

        # Decoding and analysis cost about the same, so a busy worker's capacity is the mean of their rates.
        capacity_sample = (len(connected) + labelled_s / elapsed_s) / 2
        if self.is_shedding:
            self._capacity += CAPACITY_SMOOTHING * (capacity_sample - self._capacity)
            if backlog_s < MIN_BACKLOG_S * self._capacity:  # The worker may be idle, so this is only a lower bound.
                self._capacity = max(self._capacity, capacity_sample, len(connected))
        else:
            self._capacity = capacity_sample
        is_growing = backlog_s > MAX_BACKLOG_S * len(connected) and backlog_s > self._last_backlog_s
        # A burst's backlog shrinks by itself, so shedding starts only after two consecutive increases.
        is_overloaded = self.is_shedding or (is_growing and self._was_growing)
        self._was_growing = is_growing
        self._last_backlog_s = backlog_s

        target_count = self._compute_target_count(len(connected), backlog_s) if is_overloaded else len(streams)
        suspend_count = max(len(connected) - target_count, 0)
        resume_count = max(target_count - len(connected), 0)
        if backlog_s <= MAX_BACKLOG_S * max(self._capacity, 1) and not suspend_count:
            max_rotation_count = max(min(len(connected), len(suspended) - resume_count), 0)
            self._rotation_credit += max_rotation_count * min(elapsed_s / ROTATION_PERIOD_S, 1)
            rotation_count = min(int(self._rotation_credit), max_rotation_count)
            self._rotation_credit -= rotation_count
            suspend_count += rotation_count
            resume_count += rotation_count
        for stream in connected[:suspend_count]:
            stream.suspend()
            self._changed_at[stream] = now
        for stream in suspended[:resume_count]:
            stream.resume()
            self._changed_at[stream] = now
        self._log_state(sum(stream.is_suspended for stream in streams), len(streams), now)

    def _compute_target_count(self, connected_count: int, backlog_s: float) -> int:
        """Return the number of streams to keep connected, which is at least 1."""
        capacity = self._capacity
        target = max(capacity + (TARGET_BACKLOG_S * capacity - backlog_s) / CORRECTION_TIME_S, capacity / 2, 1)
        if backlog_s < MIN_BACKLOG_S * capacity:
            return max(math.ceil(target), connected_count)
        if abs(target - connected_count) > max(DEADBAND_SHARE * capacity, 1):
            return round(target)
        if backlog_s > MAX_BACKLOG_S * capacity:
            return max(min(math.floor(target), connected_count), 1)
        return max(connected_count, 1)

    def _log_state(self, suspended_count: int, stream_count: int, now: float) -> None:
        if suspended_count and (now >= self._next_log_time or not self.is_shedding):
            self._next_log_time = now + LOG_INTERVAL_S
            log.warning(
                "overloaded: %d of a worker's %d streams are suspended in rotation, and their audio is dropped",
                suspended_count,
                stream_count,
            )
        elif self.is_shedding and not suspended_count:
            log.warning("recovered from overload: all of a worker's %d streams are resumed", stream_count)
        self.is_shedding = suspended_count > 0
