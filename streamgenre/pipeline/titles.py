"""Separates the title changes that announce a new track from slogans, and selects each segment's title."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from streamgenre.pipeline.boundaries import MAX_PENDING_S
from streamgenre.pipeline.options import MAX_SEGMENT_S

MAX_TITLE_OFFSET_S = 25
"""A title can lead or lag its audio by this much."""
MIN_TITLE_DURATION_S = 15
"""A new title that another new title replaces sooner than this does not announce a track."""
MIN_SONG_DURATION_S = 90
RECURRENCE_WINDOW_S = 1800
"""A title that was displayed within this time is not new."""
MAX_TITLE_COUNT = 64
EXACT_OFFSET_S = 3
MAX_CHANGE_AGE_S = MAX_PENDING_S + MAX_TITLE_OFFSET_S
_ARTIST_SEPARATOR = re.compile(r"\S\s+[-\u2013\u2014]\s+\S")


def _has_artist(title: str | None) -> bool:
    """Return whether `title` has the form `Artist - Title`."""
    return title is not None and _ARTIST_SEPARATOR.search(title) is not None


@dataclass(slots=True)
class _TitleInterval:
    title: str | None
    start_s: int
    end_s: int


class _TrackChange(NamedTuple):
    position_s: int
    title: str
    previous_title: str | None


def _is_superseded(change: _TrackChange, successor: _TrackChange) -> bool:
    """Return whether the title of `change` was displayed too briefly to be a track's."""
    is_slogan = _has_artist(successor.title) and not _has_artist(change.title)
    return successor.position_s - change.position_s < (MAX_TITLE_OFFSET_S + 1 if is_slogan else MIN_TITLE_DURATION_S)


class TitleTracker:
    """Tracks one stream's titles. Times are whole seconds from the start of the run."""

    def __init__(self) -> None:
        self._intervals = deque([_TitleInterval(None, 0, 0)], maxlen=MAX_SEGMENT_S)
        """The titles since the end of the last final segment."""
        self._last_intervals: dict[str, _TitleInterval] = {}
        """The latest interval of each recent title, oldest first."""
        self._earlier_titles: set[str] = set()
        """The recent titles that were displayed during a final music segment."""
        self._track_title: str | None = None
        self._changes: list[_TrackChange] = []
        self.change_positions: list[int] = []
        """The recent positions at which a title announced a new track, in ascending order."""

    def push(self, title: str | None) -> None:
        """Add one second during which `title` was displayed."""
        now_s = self._intervals[-1].end_s
        if self._changes and now_s - self._changes[0].position_s > MAX_CHANGE_AGE_S:
            self._set_changes(self._changes[1:])
        if title != self._intervals[-1].title:
            self._intervals.append(_TitleInterval(title, now_s, now_s))
            if title:
                self._update_changes(title, now_s)
                self._record_interval(title)
        self._intervals[-1].end_s += 1

    def _record_interval(self, title: str) -> None:
        self._last_intervals.pop(title, None)
        self._last_intervals[title] = self._intervals[-1]
        if len(self._last_intervals) > MAX_TITLE_COUNT:
            oldest_title = next(iter(self._last_intervals))
            del self._last_intervals[oldest_title]
            self._earlier_titles.discard(oldest_title)

    def _update_changes(self, title: str, now_s: int) -> None:
        if title == self._track_title or (_has_artist(self._track_title) and not _has_artist(title)):
            return
        previous_titles = [change.previous_title for change in self._changes]
        if title in previous_titles and title not in self._earlier_titles:
            self._set_changes(self._changes[: previous_titles.index(title)])  # The later titles were slogans.
            self._track_title = title
        elif self._is_new(title, now_s):
            self._set_changes([*self._changes, _TrackChange(now_s, title, self._track_title)])
            self._track_title = title

    def _set_changes(self, changes: list[_TrackChange]) -> None:
        self._changes = changes
        self.change_positions = [
            change.position_s
            for change, successor in zip_longest(changes, changes[1:])
            if successor is None or not _is_superseded(change, successor)
        ]

    def _is_new(self, title: str, now_s: int) -> bool:
        interval = self._last_intervals.get(title)
        if interval is None or now_s - interval.end_s > RECURRENCE_WINDOW_S:
            return True
        return _has_artist(title) and interval.end_s - interval.start_s >= MIN_SONG_DURATION_S

    def matches_boundary(self, change_s: int, boundary_s: int) -> bool:
        """Return whether the title change at `change_s` needs no boundary later than `boundary_s`."""
        if boundary_s >= change_s:
            return True
        return change_s - boundary_s <= MAX_TITLE_OFFSET_S and not self._coincides_with_other(boundary_s, change_s)

    def may_be_slogan(self, boundary_s: int) -> bool:
        """Return whether a title with no artist replaced another title near `boundary_s`."""
        return any(
            abs(change.position_s - boundary_s) <= MAX_TITLE_OFFSET_S
            and change.previous_title
            and not _has_artist(change.title)
            for change in self._changes
        )

    def find_confirmed_boundaries(self, boundaries_s: Sequence[int]) -> set[int]:
        """Return those of `boundaries_s` that are within a second of a title change, or its only explanation.

        A boundary explains the changes within MAX_TITLE_OFFSET_S, but only one if it coincides with that one.
        """
        confirmed_s: set[int] = set()
        for change_s in self.change_positions:
            matches_s = [
                boundary_s
                for boundary_s in boundaries_s
                if abs(boundary_s - change_s) <= MAX_TITLE_OFFSET_S
                and not self._coincides_with_other(boundary_s, change_s)
            ]
            confirmed_s.update(match_s for match_s in matches_s if len(matches_s) == 1 or abs(match_s - change_s) <= 1)
        return confirmed_s

    def _coincides_with_other(self, boundary_s: int, change_s: int) -> bool:
        """Return whether a title change other than the one at `change_s` is within EXACT_OFFSET_S of `boundary_s`."""
        return any(
            position_s != change_s and abs(position_s - boundary_s) <= EXACT_OFFSET_S
            for position_s in self.change_positions
        )

    def _count_durations(self, start_s: int, end_s: int) -> Counter[str | None]:
        durations_s: Counter[str | None] = Counter()
        for interval in self._intervals:
            if (overlap_s := min(interval.end_s, end_s) - max(interval.start_s, start_s)) > 0:
                durations_s[interval.title] += overlap_s
        return durations_s

    def select_title(self, start_s: int, end_s: int, is_music: bool) -> str | None:
        """Return the title that was displayed longest. Music prefers a title that no earlier track displayed."""
        durations_s = self._count_durations(start_s, end_s)
        if is_music:
            titles = self._count_durations(start_s, end_s - min(MAX_TITLE_OFFSET_S, (end_s - start_s) // 2))
            if own_titles := [title for title in titles if title and title not in self._earlier_titles]:
                return max(own_titles, key=lambda title: (_has_artist(title), durations_s[title]))
        return durations_s.most_common(1)[0][0]

    def finalize_segment(self, start_s: int, end_s: int, is_music: bool) -> None:
        """Record the titles of the oldest segment that was not final, and drop their intervals."""
        if is_music:
            titles = self._count_durations(start_s, end_s - min(MAX_TITLE_OFFSET_S, (end_s - start_s) // 2))
            self._earlier_titles.update(title for title in titles if title in self._last_intervals)
        while len(self._intervals) > 1 and self._intervals[0].end_s <= end_s:
            self._intervals.popleft()
