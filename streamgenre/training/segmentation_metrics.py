"""Scores the segments of a recording against its ground-truth timeline."""

import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from streamgenre.errors import DataError
from streamgenre.events import AnyEvent, Change, Segment
from streamgenre.genres import Taxonomy, find_label, get_top_level_genre, select_leaf_genres, split_labels
from streamgenre.training.datasets.collection import COLUMN_ALIASES, parse_row_kind
from streamgenre.training.datasets.csv_reader import read_csv_rows

BOUNDARY_TOLERANCE_S = 3.0
CLIP_S = 30
"""The unit of music for the metric `false_cuts_per_30_s`."""


@dataclass(frozen=True)
class TimelineItem:
    """One row of a ground-truth timeline: a song, or an interval of speech, noise or silence."""

    start: float
    end: float
    kind: str
    genres: frozenset[str]


def read_timeline(path: Path, labels: Sequence[str] = ()) -> list[TimelineItem]:
    """Read the items sorted by start time, with their genres spelt as in `labels`."""
    items = []
    for row in read_csv_rows(path, ["start", "end", "kind"], COLUMN_ALIASES):
        start, end = row.parse_seconds("start"), row.parse_seconds("end")
        if start is None or end is None or end <= start:
            raise DataError(f"{row.location}: start and end are required, and end must be after start")
        genres = frozenset(find_label(genre, labels) or genre for genre in split_labels(row["genres"]))
        items.append(TimelineItem(start, end, parse_row_kind(row, "music"), genres))
    items.sort(key=lambda item: item.start)
    if not items:
        raise DataError(f"{path}: the timeline has no rows")
    if overlap := next((after for before, after in pairwise(items) if after.start < before.end - 0.01), None):
        raise DataError(f"{path}: the row that starts at {overlap.start:g} s overlaps the previous row")
    return items


def _match_boundaries(true_times: Sequence[float], detected_times: Sequence[float]) -> dict[float, float]:
    """Match sorted boundaries one to one within BOUNDARY_TOLERANCE_S. Taking the earliest gives the most matches."""
    matches = {}
    index = 0
    for true_time in true_times:
        while index < len(detected_times) and detected_times[index] < true_time - BOUNDARY_TOLERANCE_S:
            index += 1
        if index < len(detected_times) and detected_times[index] <= true_time + BOUNDARY_TOLERANCE_S:
            matches[true_time] = detected_times[index]
            index += 1
    return matches


def _have_common_genre(before: TimelineItem, after: TimelineItem, taxonomy: Taxonomy) -> bool:
    top_level_genres = {get_top_level_genre(genre, taxonomy) for genre in before.genres}
    return any(get_top_level_genre(genre, taxonomy) in top_level_genres for genre in after.genres)


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


@dataclass
class TimelineScore:
    """Accumulates the segmentation metrics of any number of recordings."""

    true_boundary_count: int = 0
    detected_boundary_count: int = 0
    delays_s: list[float] = field(default_factory=list)
    """For each matched boundary, the time from the true boundary to its `change` event."""
    same_genre_boundary_count: int = 0
    """True boundaries between two items that share a top-level genre."""
    matched_same_genre_count: int = 0
    false_boundary_count: int = 0
    """Boundaries that were detected within a song, and match no true one."""
    song_count: int = 0
    music_s: float = 0.0
    airtime_s: float = 0.0
    correct_kind_s: float = 0.0
    correct_kind_and_genre_s: float = 0.0
    set_sizes: list[int] = field(default_factory=list)

    def add_recording(self, timeline: Sequence[TimelineItem], events: Iterable[AnyEvent], taxonomy: Taxonomy) -> None:
        events = [event for event in events if isinstance(event, Change | Segment)]
        segments = [event for event in events if isinstance(event, Segment)]
        first_change_times = {event.start: event.at for event in reversed(events) if isinstance(event, Change)}
        true_times = [item.start for item in timeline[1:]]
        detected_times = [segment.start for segment in segments[1:]]
        matches = _match_boundaries(true_times, detected_times)
        self.true_boundary_count += len(true_times)
        self.detected_boundary_count += len(detected_times)
        self.delays_s += [first_change_times[detected_time] - true_time for true_time, detected_time in matches.items()]
        same_genre_times = [
            after.start for before, after in pairwise(timeline) if _have_common_genre(before, after, taxonomy)
        ]
        self.same_genre_boundary_count += len(same_genre_times)
        self.matched_same_genre_count += sum(true_time in matches for true_time in same_genre_times)
        false_times = sorted(set(detected_times) - set(matches.values()))
        for song in (item for item in timeline if item.kind == "music"):
            self.song_count += 1
            self.music_s += song.end - song.start
            self.false_boundary_count += bisect_right(false_times, song.end) - bisect_right(false_times, song.start)
        self.set_sizes += [
            len(select_leaf_genres(segment.genres, taxonomy)) for segment in segments if segment.kind == "music"
        ]
        for item in timeline:
            self._add_airtime(item, segments)

    def _add_airtime(self, item: TimelineItem, segments: Sequence[Segment]) -> None:
        self.airtime_s += item.end - item.start
        start_index = bisect_right(segments, item.start, key=lambda segment: segment.end)
        end_index = bisect_right(segments, item.end, key=lambda segment: segment.start)
        for segment in segments[start_index:end_index]:
            if segment.kind != item.kind:
                continue
            overlap_s = min(item.end, segment.end) - max(item.start, segment.start)
            self.correct_kind_s += overlap_s
            if not item.genres or item.genres.intersection(segment.genres):
                self.correct_kind_and_genre_s += overlap_s

    def _compute_median_delay_s(self) -> float | None:
        """Return the median delay, in which a missed boundary is infinite, or None if half or more were missed."""
        missed_count = self.true_boundary_count - len(self.delays_s)
        if missed_count >= len(self.delays_s):
            return None
        return statistics.median(self.delays_s + [math.inf] * missed_count)

    def compute_metrics(self) -> dict[str, float | None]:
        match_count = len(self.delays_s)
        total_count = self.true_boundary_count + self.detected_boundary_count
        return {
            "boundary_f": 2 * match_count / total_count if total_count else 1.0,
            "boundary_precision": _divide_or_none(match_count, self.detected_boundary_count),
            "boundary_recall": _divide_or_none(match_count, self.true_boundary_count),
            "median_delay_s": self._compute_median_delay_s(),
            "airtime_right_kind": self.correct_kind_s / self.airtime_s,
            "airtime_right": self.correct_kind_and_genre_s / self.airtime_s,
            "genres_per_set": _divide_or_none(sum(self.set_sizes), len(self.set_sizes)),
            "same_genre_joins_found": _divide_or_none(self.matched_same_genre_count, self.same_genre_boundary_count),
            "false_cuts_per_30_s": _divide_or_none(self.false_boundary_count, self.music_s / CLIP_S),
            "false_cuts_per_song": _divide_or_none(self.false_boundary_count, self.song_count),
        }
