"""A live broadcast that runs whether or not a client is connected, and a wall clock that can be stepped."""

import random
import threading
import time
from pathlib import Path

from tests.support import require_dependency
from tests.support.stations import make_response_head

SEND_INTERVAL_S = 0.25


class Broadcast:
    """A `StationServer` route that loops over `encodings[format_index]`, each `duration_s` long. Times are monotonic.

    `fault` is None, "down", "stall" (the audio is delayed) or "garbage" (random bytes replace the audio).
    """

    def __init__(self, encodings, duration_s, burst_s=0):
        self.burst_s = burst_s
        self.format_index = 0
        self.fault = None
        self.sent_intervals = []
        """The start and end air times of each contiguous run of audio that was sent."""
        self._encodings = encodings
        self._duration_s = duration_s
        self._close_event = threading.Event()

    def close_connections(self):
        self._close_event.set()
        self._close_event = threading.Event()

    def _slice_audio(self, start, end):
        data = self._encodings[self.format_index]
        start_offset, end_offset = (int(air_time / self._duration_s * len(data)) for air_time in (start, end))
        loop_indexes = range(start_offset // len(data), end_offset // len(data) + 1)
        return b"".join(
            data[max(start_offset - loop_index * len(data), 0) : end_offset - loop_index * len(data)]
            for loop_index in loop_indexes
        )

    def __call__(self, _headers):
        close_event = self._close_event
        if self.fault == "down":
            return
        yield make_response_head(icy_name="Test")
        sent_until = time.monotonic() - self.burst_s
        while not close_event.is_set():
            if self.fault != "stall":
                start, sent_until = sent_until, time.monotonic()
                audio = self._slice_audio(start, sent_until)
                if self.fault == "garbage":
                    yield random.randbytes(len(audio))
                else:
                    yield audio[:-1]
                    yield audio[-1:]  # Only a second write fails if the client has disconnected.
                    self._record_sent_interval(start, sent_until)
            close_event.wait(SEND_INTERVAL_S)

    def _record_sent_interval(self, start, end):
        if self.sent_intervals and self.sent_intervals[-1][1] == start:
            start = self.sent_intervals.pop()[0]
        self.sent_intervals.append((start, end))


def count_covered_seconds(intervals):
    """Return the duration that `intervals` cover. As in the history, an interval never fills an earlier gap."""
    total_s = 0.0
    latest_end = float("-inf")
    for start, end in intervals:
        total_s += max(end - max(start, latest_end), 0)
        latest_end = max(latest_end, end)
    return total_s


class SteppedClock:
    """A fake wall clock for any process that is started with `env`. A step takes effect within a second."""

    def __init__(self, directory):
        library = require_dependency(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None), "libfaketime")
        self.offset_s = 0
        self._path = directory / "clock-offset"
        self.step_by(0)
        self.env = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self._path),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }

    def step_by(self, step_s):
        self.offset_s += step_s
        temporary_path = self._path.with_suffix(".new")
        temporary_path.write_text(f"{self.offset_s:+}\n")
        temporary_path.replace(self._path)

    def read_time(self):
        return time.time() + self.offset_s
