"""Merges a source's connections into one stream, and estimates the air time of its audio: when it was broadcast.

All times are monotonic. This module reads no clock and does no I/O.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.sources.base import AudioGap, TitleChange

Chunk = Floats | AudioGap | TitleChange

LAG_WINDOW_S = 60.0
MAX_LATENESS_S = 3.0
"""Audio that arrives later than this, and does not catch up, is treated as following an outage."""
OVERLOAD_TOLERANCE_S = 60.0
MIN_BURST_GAIN_S = 0.25
BURST_SETTLE_S = 1.5
"""A burst has ended once the audio has not gained MIN_BURST_GAIN_S on real time for this long."""
MAX_HOLD_S = 30.0
MAX_BUFFERED_S = 150.0


def get_duration_s(chunk: Chunk) -> float:
    if isinstance(chunk, np.ndarray):
        return len(chunk) / SAMPLE_RATE
    return chunk.duration_s if isinstance(chunk, AudioGap) else 0.0


class ChunkBatch(NamedTuple):
    """Chunks that are ready to be labelled."""

    chunks: list[Chunk]
    end: float
    """The air time of the end of the last chunk."""
    start: float | None = None
    """The air time of the first chunk if it begins a new run, or None if it continues the previous batch."""


class StreamClock:
    """Maps positions in a contiguous run of audio to air times.

    Audio can arrive late but never early, so the minimum lag is the best estimate. The minimum is taken over a sliding
    window, which tracks drift of the station's clock in either direction.
    """

    def __init__(self, start: float, now: float) -> None:
        self._lags = deque([(now, start)])
        """(arrival time, lag) pairs in increasing order of both, so the first has the window's minimum lag."""

    def record_arrival(self, position_s: float, arrival_time: float, window_s: float = LAG_WINDOW_S) -> None:
        lag_s = arrival_time - position_s
        while self._lags and self._lags[-1][1] >= lag_s:
            self._lags.pop()
        self._lags.append((arrival_time, lag_s))
        while self._lags[0][0] < arrival_time - window_s:
            self._lags.popleft()

    def get_air_time(self, position_s: float) -> float:
        return position_s + self._lags[0][1]


class _PendingChunks:
    """Chunks that are buffered until their air time is known."""

    def __init__(self, arrival_time: float) -> None:
        self.chunks: deque[Chunk] = deque()
        self.duration_s = 0.0
        self.start = math.inf
        """An upper bound on the air time of the first chunk. It decreases while a burst lasts."""
        self._first_arrival_time = arrival_time
        self._last_gain_time = arrival_time
        self._gained_s = 0.0

    def add_chunk(self, chunk: Chunk, arrival_time: float) -> None:
        self.chunks.append(chunk)
        if isinstance(chunk, TitleChange):
            return
        self.duration_s += get_duration_s(chunk)
        start = min(self.start, arrival_time - self.duration_s)
        self._gained_s += self.start - start
        self.start = start
        if self._gained_s >= MIN_BURST_GAIN_S:
            self._gained_s = 0.0
            self._last_gain_time = arrival_time

    def drop_before(self, cutoff_time: float) -> None:
        """Drop the chunks broadcast before `cutoff_time`, except the title that was current at that time."""
        title: TitleChange | None = None
        while self.chunks and self.start < cutoff_time:
            chunk = self.chunks.popleft()
            duration_s = get_duration_s(chunk)
            dropped_s = min(duration_s, cutoff_time - self.start)
            self.duration_s -= dropped_s
            self.start += dropped_s
            if isinstance(chunk, TitleChange):
                title = chunk
            elif dropped_s < duration_s:
                self.chunks.appendleft(_trim_start(dropped_s, chunk))
                break
        if title:
            self.chunks.appendleft(title)

    @property
    def has_only_titles(self) -> bool:
        return self.start == math.inf

    def is_settled(self, now: float) -> bool:
        if self.has_only_titles:
            return False
        is_over_limit = self.duration_s > MAX_BUFFERED_S or now - self._first_arrival_time > MAX_HOLD_S
        return is_over_limit or now - self._last_gain_time > BURST_SETTLE_S


def _trim_start(trim_s: float, chunk: Floats | AudioGap) -> Floats | AudioGap:
    if isinstance(chunk, AudioGap):
        return AudioGap(chunk.duration_s - trim_s, chunk.cause)
    return chunk[round(trim_s * SAMPLE_RATE) :]


class JitterBuffer:
    """Releases each second of a broadcast exactly once, with its air time.

    A server starts each connection with a burst of past audio, so the first chunks are buffered until they arrive no
    faster than real time. That gives their air time, and audio before `counted_until` is dropped as a duplicate. Very
    late audio is buffered too, until it either catches up or proves to follow an outage.
    """

    def __init__(self, counted_until: float) -> None:
        self.chunk_s = 0.0
        """The duration that the source normally delivers at once, such as an HLS segment. It limits the precision."""
        self.is_overloaded = False
        """Whether audio may be late because the worker is overloaded."""
        self.lag_s = 0.0
        """The lateness of the latest chunk, less the `2 * chunk_s` that segmented delivery explains."""
        self._counted_until = counted_until
        self._clock: StreamClock | None = None
        self._position_s = 0.0
        self._pending: _PendingChunks | None = None
        self._is_paced = True

    @property
    def is_holding(self) -> bool:
        return self._pending is not None

    @property
    def _tolerance_s(self) -> float:
        """The lateness that is allowed, in addition to MAX_LATENESS_S, without an outage."""
        if not self._is_paced:
            return math.inf
        return 2 * self.chunk_s + (OVERLOAD_TOLERANCE_S if self.is_overloaded else 0)

    def begin_recording(self, start: float, now: float, is_paced: bool) -> ChunkBatch:
        """Begin a run at the known air time `start`. Unless `is_paced`, late arrivals never imply an outage."""
        self._is_paced = is_paced
        self._begin_run(start, now)
        return ChunkBatch([], start, start)

    def disable_deduplication(self) -> None:
        self._counted_until = -math.inf

    def add_chunk(self, chunk: Chunk, arrival_time: float) -> ChunkBatch | None:
        pending = self._pending = self._pending or _PendingChunks(arrival_time)
        pending.add_chunk(chunk, arrival_time)
        if self._clock is None:
            pending.drop_before(self._counted_until)
        else:
            lateness_s = arrival_time - self._clock.get_air_time(self._position_s + pending.duration_s)
            self.lag_s = lateness_s - 2 * self.chunk_s if self._is_paced else 0.0
            if lateness_s <= MAX_LATENESS_S + self._tolerance_s:
                return self._continue_run(self._clock, pending, arrival_time)
        return self._release_as_new_run(pending, arrival_time) if pending.is_settled(arrival_time) else None

    def release_settled_burst(self, now: float) -> ChunkBatch | None:
        """Release a buffered burst that has settled with no further chunk."""
        if self._pending and self._clock is None and self._pending.is_settled(now):
            return self._release_as_new_run(self._pending, now)
        return None

    def flush(self, now: float) -> ChunkBatch | None:
        """Release all buffered chunks, at the end of a connection."""
        pending = self._pending
        self._pending = None
        if pending is None:
            return None
        if self._clock is None:
            return None if pending.has_only_titles else self._release_as_new_run(pending, now)
        return ChunkBatch(list(pending.chunks), self._clock.get_air_time(self._position_s + pending.duration_s))

    def is_stalled(self, now: float) -> bool:
        """Return whether the next second of audio is overdue."""
        if self._clock is None:
            return False
        return now - self._clock.get_air_time(self._position_s + 1) > MAX_LATENESS_S + self._tolerance_s

    def _continue_run(self, clock: StreamClock, pending: _PendingChunks, arrival_time: float) -> ChunkBatch:
        self._pending = None
        self._position_s += pending.duration_s
        clock.record_arrival(self._position_s, arrival_time, LAG_WINDOW_S + self._tolerance_s)
        return ChunkBatch(list(pending.chunks), clock.get_air_time(self._position_s))

    def _release_as_new_run(self, pending: _PendingChunks, now: float) -> ChunkBatch:
        self._pending = None
        self._begin_run(pending.start, now)
        self._position_s = pending.duration_s
        is_contiguous = 0 < pending.start - self._counted_until < self.chunk_s
        start = self._counted_until if is_contiguous else pending.start
        return ChunkBatch(list(pending.chunks), pending.start + pending.duration_s, start)

    def _begin_run(self, start: float, now: float) -> None:
        self._clock = StreamClock(start, now)
        self._position_s = 0.0
