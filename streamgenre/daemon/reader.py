"""The thread that reads one source, and reconnects to a live one indefinitely with exponential backoff."""

import os
import queue
import random
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.daemon import clock
from streamgenre.errors import SourceError
from streamgenre.settings import Source
from streamgenre.sources.base import AudioGap, Item, Items, Recording, StallMonitor
from streamgenre.sources.duration import measure_duration_s, sum_duration_s
from streamgenre.sources.factory import may_be_live, open_source
from streamgenre.sources.location import DEVICE_PREFIX, is_path
from streamgenre.sources.pulse import PulsePin
from streamgenre.sources.reconnection import MAX_RETRY_DELAY_S, Backoff, ReconnectState
from streamgenre.text import redact_urls

MAX_QUEUED_BLOCK_COUNT = 48
"""A block is about one second. Beyond this many queued blocks, live audio is dropped and reported."""
MAX_BURST_S = 120
"""A stream that is ahead of real time, as after a burst, may queue up to this many more seconds."""
MIN_ENQUEUE_TIMEOUT_S, MAX_ENQUEUE_TIMEOUT_S = 0.25, 5.0
"""The timeout for a full queue is the stream's lead over real time, clamped to this range."""
MAX_LEAD_S = 600.0
MAX_SPEED = 2.0
"""A server that is MAX_LEAD_S ahead of real time is read at no more than this multiple of real time."""
MAX_RETRY_CPU_SHARE = 0.03
"""Retries of a failing source are delayed so that they use at most this share of a CPU core."""
MAX_RESUME_JITTER_S = 1.0
CANCEL_POLL_INTERVAL_S = 5.0


@dataclass(frozen=True)
class SourceLost:
    """A live source has failed, and will be retried."""

    cause: str


@dataclass(frozen=True)
class SourceEnded:
    """The source has ended permanently. `error` is empty if it finished normally."""

    error: str = ""


@dataclass(frozen=True)
class Suspended:
    """A live source was disconnected to shed load. Its audio is dropped until it is resumed."""


class QueuedItem(NamedTuple):
    """An item, with the monotonic time at which it was decoded."""

    reader: "SourceReader"
    item: Item | SourceLost | SourceEnded | Suspended
    arrival_time: float


class QueueLimiter:
    """Bounds the number of one reader's items that the worker has not finished processing."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._acquired_at: deque[float] = deque()

    @property
    def backlog_s(self) -> float:
        """The queued seconds of audio, limited to the oldest item's age, so that a recent burst counts for little."""
        with self._condition:
            return min(len(self._acquired_at), time.monotonic() - self._acquired_at[0]) if self._acquired_at else 0.0

    def acquire(self, capacity: float, timeout_s: float) -> bool:
        """Wait up to `timeout_s` until fewer than `capacity` items are queued, and count one more. Return success."""
        queued = self._acquired_at
        with self._condition:
            if len(queued) >= capacity and not self._condition.wait_for(lambda: len(queued) < capacity, timeout_s):
                return False
            queued.append(time.monotonic())
            return True

    def release(self, count: int) -> None:
        with self._condition:
            for _ in range(min(count, len(self._acquired_at))):
                self._acquired_at.popleft()
            self._condition.notify()


class SourceReader(threading.Thread):
    """Puts a source's items in a worker's `inbox`.

    Live items are queued on arrival, and a recording's in real time unless `is_fast`. A local file is not opened until
    `files_released` is set.
    """

    def __init__(
        self,
        source: Source,
        inbox: "queue.SimpleQueue[QueuedItem | None]",
        is_fast: bool,
        files_released: threading.Event,
    ) -> None:
        super().__init__(daemon=True)
        self.source = source
        self.cancelled = threading.Event()
        self.start_delay_s = 0.0
        self.queue_limiter = QueueLimiter()
        """The consumer of the inbox releases each item after labelling it."""
        self._inbox = inbox
        self._is_fast = is_fast
        self._files_released = files_released
        self._settings = source.create_source_settings()
        self._reconnect_state = ReconnectState(rejects_ended_broadcasts=not is_fast)
        self._stall_monitor = StallMonitor(source.stall_s)
        self._may_be_live = False
        self._previous_decode_errors = 0
        self._recording: Recording | None = None
        self._dropped_s = 0.0
        self._playback_end_time: float | None = None
        """The time at which the audio read so far would finish playing in real time."""
        self._is_device = source.location.startswith(DEVICE_PREFIX)
        self._is_streaming = False
        """Whether a server is sending live audio, or was until the reader was suspended."""
        self._resumed = threading.Event()
        self._resumed.set()

    @property
    def recording(self) -> Recording | None:
        """The source's `Recording` item, or None if it is live."""
        return self._recording

    @property
    def is_repeatable(self) -> bool:
        """Whether the source is reopened after it ends or fails."""
        return self._may_be_live and not (self._is_fast and self._recording)

    @property
    def is_suspendable(self) -> bool:
        return self._is_streaming

    @property
    def is_suspended(self) -> bool:
        return not self._resumed.is_set()

    def suspend(self) -> None:
        """Disconnect after the next item, and stay disconnected until `resume`."""
        self._resumed.clear()

    def resume(self) -> None:
        self._resumed.set()

    @property
    def decode_errors(self) -> int:
        return self._previous_decode_errors + self._stall_monitor.decode_errors

    @property
    def chunk_s(self) -> float:
        """The length of the source's HLS segments, or 0."""
        return self._stall_monitor.chunk_s

    def set_pulse_pin(self, pin: PulsePin) -> None:
        """Share `pin` with the source's earlier readers. Call this before `start`."""
        self._reconnect_state.pulse_pin = pin

    def describe_stall(self, grace_s: float) -> str | None:
        """Return the error message if a live source is `grace_s` past its stall timeout, as when a library blocks."""
        is_reading = self._may_be_live and not self.is_suspended
        is_stalled = is_reading and self._stall_monitor.get_overdue_s() > grace_s
        return str(self._stall_monitor.make_stall_error()) if is_stalled else None

    def run(self) -> None:
        if is_path(self.source.location):
            self._files_released.wait()
        self._may_be_live = may_be_live(self.source.location)
        self.cancelled.wait(self.start_delay_s)
        backoff = Backoff(is_remote=not self._is_device)
        is_retry = False
        while not self.cancelled.is_set():
            start_time = time.monotonic()
            start_cpu_s = time.thread_time()
            error = self._read_once()
            self._report_dropped_audio()
            if error is None:
                self._wait_until_resumed()
                continue
            self._is_streaming = False
            self.resume()  # The attempt may have failed before it noticed a suspension.
            if not self.is_repeatable:
                self._enqueue_item(SourceEnded(error))
                return
            self._enqueue_item(SourceLost(error or "the stream ended"))
            end_time = time.monotonic()
            delay_s = backoff.compute_retry_delay_s(
                start_time, end_time, has_decoded_audio=self._stall_monitor.decoded_s > 0
            )
            cpu_s = time.thread_time() - start_cpu_s if is_retry else 0.0  # The first attempt includes imports.
            min_delay_s = min(cpu_s / MAX_RETRY_CPU_SHARE - (end_time - start_time), MAX_RETRY_DELAY_S)
            is_retry = True
            self.cancelled.wait(max(delay_s * random.uniform(0.6, 1), min_delay_s))

    def _wait_until_resumed(self) -> None:
        self._enqueue_item(Suspended())
        while not self.cancelled.is_set() and not self._resumed.wait(CANCEL_POLL_INTERVAL_S):
            self._stall_monitor.reset_timeout()
        self._stall_monitor.reset_timeout()
        self.cancelled.wait(random.uniform(0, MAX_RESUME_JITTER_S))  # A server's listen backlog may be short.

    def _read_once(self) -> str | None:
        """Read one connection. Return its error message, "" if it ended normally, or None if it was suspended."""
        self._previous_decode_errors = self.decode_errors
        self._stall_monitor = StallMonitor(self.source.stall_s, self.cancelled)
        self._recording = None
        self._playback_end_time = None
        try:
            with closing(self._open_with_measured_duration() if self._is_fast else self._open_source()) as items:
                for item in items:
                    self._forward_item(item)
                    del item  # Otherwise each stream would hold a block while it waits for the next.
                    if self.cancelled.is_set():
                        break
                    if self.is_suspended:
                        return None
        except SourceError as error:
            return redact_urls(str(error))
        except Exception as error:  # A bug in a decoder must not end the source permanently.
            return redact_urls(f"unexpected {type(error).__name__}: {error}")
        return ""

    def _open_source(self) -> Items:
        return open_source(self.source.location, self._settings, self._stall_monitor, self._reconnect_state)

    def _open_with_measured_duration(self) -> Items:
        """Yield the source's items. `--fast` derives timestamps from the duration, so replace an estimate."""
        with closing(self._open_source()) as items:
            for item in items:
                if isinstance(item, Recording):
                    if self._may_be_live and not self._stall_monitor.chunk_s:  # A download. HLS lists exact durations.
                        break
                    if not self._may_be_live and os.path.isfile(self.source.location):
                        item = replace(item, duration_s=measure_duration_s(self.source.location))
                yield item
            else:
                return
            duration_s = sum_duration_s(items)
        self._stall_monitor = StallMonitor(self.source.stall_s, self.cancelled)
        with closing(self._open_source()) as items:
            for item in items:
                yield replace(item, duration_s=duration_s) if isinstance(item, Recording) else item

    def _forward_item(self, item: Item) -> None:
        if isinstance(item, Recording):
            self._recording = item
        elif isinstance(item, np.ndarray):
            now = time.monotonic()
            self._playback_end_time = (self._playback_end_time or now) + len(item) / SAMPLE_RATE
            if not self._recording:
                self._is_streaming = not self._is_device
                self._enqueue_or_drop(item, lead_s=max(self._playback_end_time - now, 0))
                if self._is_streaming and self._playback_end_time - now > MAX_LEAD_S:
                    self.cancelled.wait(len(item) / SAMPLE_RATE / MAX_SPEED)
                return
            if self._recording.is_prerecorded and not self._is_fast:
                self.cancelled.wait(self._playback_end_time - now)
        elif isinstance(item, AudioGap) and self._recording and self._recording.is_prerecorded and not self._is_fast:
            self._playback_end_time = (self._playback_end_time or time.monotonic()) + item.duration_s
            while (remaining_s := self._playback_end_time - time.monotonic()) > 0 and not self.cancelled.wait(
                min(remaining_s, 1)
            ):
                self._stall_monitor.reset_timeout()  # A gap in a download is not a stall of the server.
        self._enqueue_item(item)

    def _enqueue_or_drop(self, block: Floats, lead_s: float) -> None:
        """Queue a live block, or drop it if analysis is too far behind."""
        arrival_time = clock.read_monotonic()
        timeout_s = min(max(lead_s, MIN_ENQUEUE_TIMEOUT_S), MAX_ENQUEUE_TIMEOUT_S)
        if not self.queue_limiter.acquire(MAX_QUEUED_BLOCK_COUNT + min(lead_s, MAX_BURST_S), timeout_s):
            self._dropped_s += len(block) / SAMPLE_RATE
            return
        self._report_dropped_audio()
        self._inbox.put(QueuedItem(self, block, arrival_time))

    def _report_dropped_audio(self) -> None:
        if self._dropped_s:
            self._enqueue_item(AudioGap(self._dropped_s, "analysis fell behind"))
            self._dropped_s = 0.0

    def _enqueue_item(self, item: Item | SourceLost | SourceEnded | Suspended) -> None:
        """Queue an item that must not be dropped. The capacity exceeds that for live blocks, for a title in a burst."""
        arrival_time = clock.read_monotonic()
        capacity = MAX_QUEUED_BLOCK_COUNT if self._recording else 2 * MAX_QUEUED_BLOCK_COUNT + MAX_BURST_S
        while not self.cancelled.is_set():
            if self.queue_limiter.acquire(capacity, timeout_s=1):
                self._inbox.put(QueuedItem(self, item, arrival_time))
                return
