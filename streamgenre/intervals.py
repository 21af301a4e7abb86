"""Arithmetic on (start, end) time intervals."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

Interval = tuple[float, float]


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return `intervals` sorted, with those that overlap or touch merged."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def iter_intervals_after(intervals: Sequence[Interval], time: float) -> Iterator[Interval]:
    """Yield those of the sorted, disjoint `intervals` that end after `time`, located by binary search."""
    first_index = bisect_right(intervals, time, key=itemgetter(1))
    return map(intervals.__getitem__, range(first_index, len(intervals)))


def subtract_intervals(start: float, end: float, excluded: Sequence[Interval]) -> Iterator[Interval]:
    """Yield the parts of `start` to `end` outside `excluded`, which must be sorted and disjoint."""
    for excluded_start, excluded_end in iter_intervals_after(excluded, start):
        if excluded_start >= end:
            break
        if excluded_start > start:
            yield start, excluded_start
        start = excluded_end
    if start < end:
        yield start, end
