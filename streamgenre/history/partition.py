"""Divides a segment's time among the plays that overlap it, without leaving slivers."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from streamgenre.history.splitting import Row
from streamgenre.tracks.records import MAX_SHORT_S

MIN_REMAINDER_S = {True: 3.0, False: 8.0}
"""A play absorbs a shorter remainder of a segment. Keyed by whether the play is short."""
MIN_OVERLAP_S = {True: 1.0, False: 3.0}
"""A play that reaches less far into a segment does not cut it. Keyed likewise."""


class Part(NamedTuple):
    """An interval of a segment, and the row of `plays` that it belongs to."""

    start_time: float
    end_time: float
    play: Row | None

    @property
    def duration_s(self) -> float:
        return self.end_time - self.start_time


def get_duration_s(row: Row) -> float:
    return float(row["end_time"] - row["start_time"])


def is_short_play(play: Row) -> bool:
    return get_duration_s(play) <= MAX_SHORT_S


def _split_at_plays(start_time: float, end_time: float, plays: Sequence[Row]) -> list[Part]:
    parts = []
    for play in plays:
        start, end = max(start_time, play["start_time"]), min(end_time, play["end_time"])
        if start < end:
            parts += [Part(start_time, start, None), Part(start, end, play)]
            start_time = end
    return [part for part in (*parts, Part(start_time, end_time, None)) if part.duration_s > 0]


def _get_neighbours(parts: Sequence[Part], index: int) -> list[Part]:
    return [parts[other] for other in (index - 1, index + 1) if 0 <= other < len(parts)]


def _is_sliver(parts: Sequence[Part], index: int) -> bool:
    part = parts[index]
    if part.play:
        return part.duration_s < MIN_OVERLAP_S[is_short_play(part.play)]
    plays = [other.play for other in _get_neighbours(parts, index) if other.play]
    return any(part.duration_s < MIN_REMAINDER_S[is_short_play(play)] for play in plays)


def _merge_equal_parts(parts: Sequence[Part]) -> list[Part]:
    groups = (list(group) for _, group in groupby(parts, key=lambda part: id(part.play)))
    return [group[0]._replace(end_time=group[-1].end_time) for group in groups]


def partition_segment(start_time: float, end_time: float, plays: Sequence[Row]) -> list[Part]:
    """Return contiguous parts that cover the segment exactly. `plays` are sorted and disjoint."""
    parts = _split_at_plays(start_time, end_time, plays)
    while len(parts) > 1 and (slivers := [index for index in range(len(parts)) if _is_sliver(parts, index)]):
        index = min(slivers, key=lambda index: parts[index].duration_s)
        # The longest neighbour gains least, in proportion, from time that is not its own.
        neighbour = max(
            _get_neighbours(parts, index), key=lambda part: get_duration_s(part.play) if part.play else math.inf
        )
        parts[index] = parts[index]._replace(play=neighbour.play)
        parts = _merge_equal_parts(parts)
    return parts
