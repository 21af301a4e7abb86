"""Reads the system clocks. Audio is timed on the monotonic clock; the wall clock can step, so it only timestamps."""

import time

MIN_CLOCK_STEP_S = 0.05
"""A smaller change in the offset between the two clocks is measurement noise."""
_MONOTONIC_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def read_monotonic() -> float:
    """Return the monotonic time, which includes system suspends and is the same in every process."""
    return time.clock_gettime(_MONOTONIC_CLOCK_ID)


def measure_wall_offset() -> float:
    """Return the offset in seconds that converts a monotonic time to a Unix time."""
    while True:
        before = read_monotonic()
        wall_time = time.time()
        after = read_monotonic()
        if after - before < MIN_CLOCK_STEP_S / 10:  # Otherwise the thread was preempted between the readings.
            return wall_time - after
