"""Detects gaps in a recording by comparing packet timestamps with the duration of the decoded audio."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import av

from streamgenre.sources.base import AudioGap

MIN_GAP_S = 1.0
"""Smaller timestamp jumps accumulate until their sum reaches this value, so jitter cancels out."""
MIN_RUN_S = 1.0
"""A gap needs this much audio on each side. Timestamps that cover less audio may be corrupt."""
MAX_PREAMBLE_S = 1.5
"""In Ogg, a jump within this much audio is a late start: FFmpeg times a first Vorbis page, over 1 s long, from zero."""
LOOKAHEAD_S = 10.0
"""A jump is discarded if it is reversed within this much audio. One corrupt timestamp can shift a whole cluster."""
MAX_GAP_S = 24 * 3600.0
MAX_MPEG_GAP_S = 3600.0
"""An MPEG clock restarts at an arbitrary value, so a larger jump is treated as a restart."""
MPEG_CLOCK_PERIOD_S = 2**33 / 90_000

Frames = Sequence[av.AudioFrame]


class _DecodedPacket(NamedTuple):
    frames: Frames
    position_s: float
    """The duration of the audio decoded before this packet."""
    duration_s: float
    offset_s: float
    """The timestamp minus `position_s`. It is constant while the audio is continuous."""
    is_jump: bool
    """Whether `offset_s` changed abruptly at this packet, as opposed to drifting."""


class GapDetector:
    """Passes decoded frames through in order, and inserts an AudioGap at each confirmed forward timestamp jump.

    Frames are buffered only after a jump, for at most `LOOKAHEAD_S` of audio.
    """

    def __init__(self, has_mpeg_clock: bool, is_ogg: bool = False) -> None:
        self._preamble_s = MAX_PREAMBLE_S if is_ogg else MIN_RUN_S
        self._has_mpeg_clock = has_mpeg_clock
        self._position_s = 0.0
        self._last_offset_s: float | None = None
        self._baseline_s = 0.0
        """The offset of a packet that has no gap before it."""
        self._interruption: tuple[float, float] | None = None
        """The baseline and the position at the last clock restart."""
        self._pending: list[_DecodedPacket] = []

    def push(self, frames: Frames, timestamp_s: float | None) -> list[Frames | AudioGap]:
        """Add the non-empty `frames` of one packet. Return the frames and gaps that are ready."""
        duration_s = 0.0
        for frame in frames:
            duration_s += frame.samples / frame.sample_rate
        position_s = self._position_s
        self._position_s += duration_s
        step_s = 0.0
        if timestamp_s is not None:
            if self._last_offset_s is None:
                self._last_offset_s = self._baseline_s = timestamp_s - position_s
            step_s = self._unwrap_difference(timestamp_s - position_s - self._last_offset_s)
            self._last_offset_s += step_s
        is_jump = abs(step_s) > duration_s / 2
        if not (is_jump or self._pending):
            return [frames]
        return self._route_packet(_DecodedPacket(frames, position_s, duration_s, self._last_offset_s or 0.0, is_jump))

    def flush(self) -> list[Frames | AudioGap]:
        """Return everything that is buffered."""
        output = []
        while self._pending:
            output += self._resolve_jump()
        return output

    def _unwrap_difference(self, difference_s: float) -> float:
        return math.remainder(difference_s, MPEG_CLOCK_PERIOD_S) if self._has_mpeg_clock else difference_s

    def _route_packet(self, packet: _DecodedPacket) -> list[Frames | AudioGap]:
        self._pending.append(packet)
        is_at_baseline = abs(self._unwrap_difference(packet.offset_s - self._baseline_s)) < MIN_GAP_S
        if is_at_baseline or not self._pending[0].is_jump:
            released, self._pending = self._pending, []
            return [released_packet.frames for released_packet in released]
        return self._resolve_jump() if packet.position_s - self._pending[0].position_s >= LOOKAHEAD_S else []

    def _resolve_jump(self) -> list[Frames | AudioGap]:
        """Release the leading pending packets that share one offset, and route the others again."""
        pending, self._pending = self._pending, []
        first = pending[0]
        run = list(takewhile(lambda packet: abs(packet.offset_s - first.offset_s) < MIN_GAP_S, pending))
        output: list[Frames | AudioGap] = []
        if sum(packet.duration_s for packet in run) >= MIN_RUN_S:
            output += self._move_baseline(first)
        output += [packet.frames for packet in run]
        for packet in pending[len(run) :]:
            output += self._route_packet(packet)
        return output

    def _move_baseline(self, packet: _DecodedPacket) -> list[AudioGap]:
        """Accept the jump at `packet`. Return an AudioGap unless it is a late start or a change of clock."""
        previous_baseline_s, self._baseline_s = self._baseline_s, packet.offset_s
        gap_s = self._unwrap_difference(packet.offset_s - previous_baseline_s)
        if self._resumes_interrupted_clock(packet):
            self._interruption = None
        elif not 0 < gap_s <= (MAX_MPEG_GAP_S if self._has_mpeg_clock else MAX_GAP_S):
            self._interruption = (previous_baseline_s, packet.position_s)
        elif packet.position_s >= self._preamble_s:
            return [AudioGap(gap_s, "a gap in the recording's timestamps")]
        return []

    def _resumes_interrupted_clock(self, packet: _DecodedPacket) -> bool:
        """Return whether `packet` ends an insert with its own clock, during which the main clock ran or paused."""
        if self._interruption is None:
            return False
        baseline_s, position_s = self._interruption
        shift_s = self._unwrap_difference(packet.offset_s - baseline_s)
        return min(abs(shift_s), abs(shift_s + packet.position_s - position_s)) < MIN_GAP_S
