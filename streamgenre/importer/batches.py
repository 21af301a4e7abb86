"""Selects the files that remain to be labelled, and groups them into batches for the worker processes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.intervals import Interval, iter_intervals_after, subtract_intervals

TARGET_BATCH_COUNT = 12
"""Independent of the CPU count, so that the labels are too."""
MIN_BATCH_S = 1800
MAX_BATCH_S = 4 * 3600
COVERAGE_TOLERANCE_S = 1.0
MIN_BYTES_PER_S = 4000
"""The lowest bitrate assumed when a file's size bounds a duration that its container may understate."""
MAX_LIVE_LAG_S = 30
"""A source whose history ends this close to now is live, and the daemon will store what follows."""


@dataclass(frozen=True)
class CoveredIntervals:
    """The time that an import must skip, as sorted, disjoint intervals."""

    intervals: Sequence[Interval]

    @classmethod
    def from_stored(cls, now: float, stored: Sequence[Interval]) -> "CoveredIntervals":
        """Cover the `stored` intervals, and everything after `now` or after the start of a live interval."""
        past = [interval for interval in stored if interval[1] < now - MAX_LIVE_LAG_S]
        recent = stored[len(past) :]
        return cls([*past, (min(recent[0][0], now) if recent else now, math.inf)])

    def find_covered_end(self, time: float) -> float:
        """Return the end of the contiguous coverage that contains `time`, or `time` if it is not covered."""
        for start, end in iter_intervals_after(self.intervals, time):
            if start > time + COVERAGE_TOLERANCE_S:
                break
            time = end
        return time

    def find_gaps(self, start: float, end: float) -> Iterator[Interval]:
        return subtract_intervals(start, end, self.intervals)


@dataclass(frozen=True)
class Batch:
    """Files that one process labels in order. It continues into `next_files` until their last segment closes."""

    files: Sequence[TimestampedFile]
    next_files: Sequence[TimestampedFile]


def may_add_time(file: TimestampedFile, covered: CoveredIntervals) -> bool:
    """Return whether `file` may reach uncovered time. If not, it is skipped without being measured or read."""
    max_duration_s = max(file.duration_s, file.size_bytes / MIN_BYTES_PER_S)
    return covered.find_covered_end(file.start_time) <= file.start_time + max_duration_s


def select_pending_files(files: Sequence[TimestampedFile], covered: CoveredIntervals) -> list[TimestampedFile]:
    """Return the measured files that reach uncovered time."""
    return [
        file
        for file in files
        if file.is_measured
        and covered.find_covered_end(file.start_time) <= max(file.start_time, file.end_time - COVERAGE_TOLERANCE_S)
    ]


def plan_batches(files: Sequence[TimestampedFile]) -> list[Batch]:
    total_s = sum(file.duration_s for file in files)
    target_s = min(max(total_s / TARGET_BATCH_COUNT, MIN_BATCH_S), MAX_BATCH_S)
    groups: list[list[TimestampedFile]] = []
    group_s = 0.0
    for file in files:
        if not groups or (group_s and group_s + file.duration_s / 2 > target_s):
            groups.append([])
            group_s = 0.0
        groups[-1].append(file)
        group_s += file.duration_s
    return [Batch(group, next_files or []) for group, next_files in zip_longest(groups, groups[1:])]
