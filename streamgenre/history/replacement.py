"""Replaces an interval's segments with newly labelled ones, and keeps its corrections.

A correction states what a stretch of audio is, whatever model split the stream. A corrected segment therefore keeps
its boundaries, its id and its undo history, and takes only the new model's labels. The new segments fill the rest.
"""

import math
import sqlite3
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from streamgenre.excerpts.names import SegmentKey
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.deletion import delete_spans_in
from streamgenre.history.moves import Move, Mover
from streamgenre.history.plays import cut_plays, store_plays
from streamgenre.history.recordings import RecordedInterval, insert_recordings
from streamgenre.history.recutting import recut_spans
from streamgenre.history.schema import IS_CORRECTED, Span, format_segment_id, get_state_dir
from streamgenre.history.spans import insert_segment, select_overlapping_intervals
from streamgenre.history.splitting import OVERLAPS_RANGE, Row, bind_range, select_rows
from streamgenre.history.staging import get_staging_source
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.history.track_revisions import RevisionReader
from streamgenre.intervals import Interval, merge_intervals, subtract_intervals
from streamgenre.tracks.records import Play

BOUNDARY_TOLERANCE_S = 6.0
"""Two labelers may detect the same boundary this far apart."""


class NewSegment(NamedTuple):
    """A newly labelled span, and the `start_time` of its staged excerpt unless that may hold other audio."""

    span: Span
    excerpt_start_time: float | None


class ReplacementSummary(NamedTuple):
    """The durations that a replacement covered, and the number of corrected segments among them."""

    labelled_s: float
    moved_s: float
    live_s: float
    """The time whose previous labels were the daemon's."""
    untraced_s: float
    """The time that had been imported without a record of its files, so that it could not be moved."""
    corrected_count: int


def _get_overlap_s(span: Span, start_time: float, end_time: float) -> float:
    return min(span.end_time, end_time) - max(span.start_time, start_time)


def _has_same_boundaries(span: Span, start_time: float, end_time: float) -> bool:
    return max(abs(span.start_time - start_time), abs(span.end_time - end_time)) <= BOUNDARY_TOLERANCE_S


def _iter_parts(segments: Sequence[NewSegment], excluded: Sequence[Interval]) -> Iterator[tuple[NewSegment, bool]]:
    """Yield each part of `segments` outside `excluded`, and whether it is only a fragment of its segment."""
    for span, excerpt_start_time in segments:
        for start, end in subtract_intervals(span.start_time, span.end_time, excluded):
            is_fragment = end - start < min(BOUNDARY_TOLERANCE_S, span.duration_s / 2)
            keeps_excerpt = not is_fragment and _has_same_boundaries(span, start, end)
            part = span._replace(start_time=start, end_time=end)
            yield NewSegment(part, excerpt_start_time if keeps_excerpt else None), is_fragment


def fit_segments(segments: Sequence[NewSegment], excluded: Sequence[Interval]) -> list[NewSegment]:
    """Return the parts of the sorted `segments` outside `excluded`. A fragment joins the part that it touches."""
    fitted: list[NewSegment] = []
    follows_fragment = False
    for part, is_fragment in _iter_parts(segments, excluded):
        if (is_fragment or follows_fragment) and fitted and fitted[-1].span.end_time == part.span.start_time:
            previous = fitted.pop()
            kept = previous if is_fragment else part
            joined_span = kept.span._replace(start_time=previous.span.start_time, end_time=part.span.end_time)
            part, is_fragment = kept._replace(span=joined_span), False
        fitted.append(part)
        follows_fragment = is_fragment
    return fitted


class Replacement:
    """One source's replacement. Call `apply_changes` in a transaction, and `publish_excerpts` after its commit."""

    def __init__(
        self, database: sqlite3.Connection, excerpts: ExcerptStore, source: str, segments: Sequence[NewSegment]
    ) -> None:
        self._database = database
        self._excerpts = excerpts
        self._source = source
        self._staging_source = get_staging_source(source)
        self._segments = segments
        self._end_times = [segment.span.end_time for segment in segments]
        self._staged_start_times: dict[float, float] = {}
        """The `start_time` of the staged excerpt of each stored segment."""

    def apply_changes(
        self, moves: Sequence[Move], recordings: Sequence[RecordedInterval], plays: Sequence[Play] | None = None
    ) -> ReplacementSummary:
        """Replace the segments, and with `plays` also the plays, of the time that the new segments cover."""
        intervals = merge_intervals((span.start_time, span.end_time) for span, _ in self._segments)
        untraced_s = self._measure_untraced_s(intervals)
        mover = Mover(self._database, self._source)
        mover.apply_moves(moves)
        corrected_rows = self._select_rows(intervals, IS_CORRECTED)
        live_rows = self._select_rows(intervals, "seq IS NOT NULL OR title IS NOT NULL")
        removed_keys = [
            key
            for interval in intervals
            for key in delete_spans_in(self._database, self._source, interval, f"NOT {IS_CORRECTED}")
        ]
        for row in corrected_rows:
            self._relabel_corrected_span(row)
        self._insert_segments(corrected_rows, live_rows)
        insert_recordings(self._database, recordings)
        self._replace_plays(intervals, plays)
        self._withdraw_excerpts(mover.removed_keys + removed_keys, mover.moved_start_times)
        return ReplacementSummary(
            labelled_s=sum(end - start for start, end in intervals),
            moved_s=sum(move.end_time - move.start_time for move in moves),
            live_s=sum(
                _get_overlap_s(span, row["start_time"], row["end_time"])
                for row in live_rows
                if row["seq"] is not None
                for span, _ in self._find_segments(row)
            ),
            untraced_s=untraced_s,
            corrected_count=len(corrected_rows),
        )

    def _replace_plays(self, intervals: Sequence[Interval], plays: Sequence[Play] | None) -> None:
        track_ids: set[int] = set()
        if plays is not None:
            for interval in intervals:
                track_ids.update(play["track_id"] for play in cut_plays(self._database, self._source, interval))
            with closing(RevisionReader(get_state_dir(self._database))) as revisions:
                store_plays(self._database, revisions, plays)
        track_ids |= recut_spans(self._database, [Span(self._source, *interval, "") for interval in intervals])
        refresh_tracks(self._database, track_ids)

    def _measure_untraced_s(self, intervals: Sequence[Interval]) -> float:
        condition = (
            "seq IS NULL AND kind != 'outage' AND NOT coalesce(end_time > ("
            "SELECT start_time FROM recordings WHERE source = :source AND end_time > spans.start_time"
            " ORDER BY end_time LIMIT 1), false)"
        )
        return float(sum(row["end_time"] - row["start_time"] for row in self._select_rows(intervals, condition)))

    def _select_rows(self, intervals: Sequence[Interval], condition: str) -> list[Row]:
        """Return the spans that overlap `intervals` and satisfy the SQL `condition`, in order."""
        rows = {
            row["rowid"]: row
            for interval in intervals
            for row in select_rows(
                self._database,
                "spans",
                f"{OVERLAPS_RANGE} AND ({condition}) ORDER BY end_time",
                bind_range(self._source, interval),
            )
        }
        return list(rows.values())

    def _find_segments(self, row: Row) -> Sequence[NewSegment]:
        """Return the new segments that overlap the span in `row`."""
        candidates = self._segments[
            bisect_right(self._end_times, row["start_time"]) : bisect_right(self._end_times, row["end_time"]) + 1
        ]
        return [segment for segment in candidates if segment.span.start_time < row["end_time"]]

    def _relabel_corrected_span(self, row: Row) -> None:
        """Give the span the model's labels of the new segment that overlaps it most, if those cover half of it."""
        bounds = row["start_time"], row["end_time"]
        overlaps = {segment: _get_overlap_s(segment.span, *bounds) for segment in self._find_segments(row)}
        if sum(overlaps.values()) <= (bounds[1] - bounds[0]) / 2:
            return
        span, excerpt_start_time = max(overlaps, key=overlaps.__getitem__)
        self._database.execute(
            "UPDATE spans SET kind = :kind, genres = :genres, confidence = :confidence, model = :model,"
            " detail = :detail, scores = :scores,"
            " error_rates_id = (SELECT max(id) FROM error_rates WHERE model = :model) WHERE rowid = :rowid",
            span._asdict() | {"rowid": row["rowid"]},
        )
        if excerpt_start_time is not None and _has_same_boundaries(span, *bounds):
            self._refresh_features(row["start_time"], excerpt_start_time)

    def _refresh_features(self, start_time: float, excerpt_start_time: float) -> None:
        """Give a corrected segment the new model's feature vector, so that its corrections can fine-tune that model."""
        if features := self._excerpts.read_features(self._staging_source, excerpt_start_time):
            self._staged_start_times[start_time] = excerpt_start_time
            self._database.execute(
                "UPDATE corrections SET features = ?, statistics = ? WHERE segment = ?",
                (features.feature_identity, features.encode_vector(), format_segment_id(self._source, start_time)),
            )

    def _insert_segments(self, corrected_rows: Sequence[Row], live_rows: Sequence[Row]) -> None:
        """Insert the new segments around the corrected and the open ones. Each keeps the title at its middle."""
        whole_range = Span(self._source, self._segments[0].span.start_time, self._end_times[-1], "")
        excluded = [(row["start_time"], row["end_time"]) for row in corrected_rows]
        excluded += select_overlapping_intervals(self._database, whole_range, "true", table="open_spans")
        for span, excerpt_start_time in fit_segments(self._segments, merge_intervals(excluded)):
            middle = (span.start_time + span.end_time) / 2
            index = bisect_right(live_rows, middle, key=lambda row: row["end_time"])
            title = (
                live_rows[index]["title"]
                if index < len(live_rows) and live_rows[index]["start_time"] <= middle
                else None
            )
            if insert_segment(self._database, span._replace(title=title)) and excerpt_start_time is not None:
                self._staged_start_times[span.start_time] = excerpt_start_time

    def _withdraw_excerpts(self, removed_keys: Sequence[SegmentKey], moved_start_times: dict[float, float]) -> None:
        """Remove the old excerpts before the commit, since a new segment with other audio may have the same id."""
        used_start_times = set(self._staged_start_times.values())
        for previous_start_time, start_time in moved_start_times.items():
            if start_time not in self._staged_start_times and start_time not in used_start_times:
                self._excerpts.move_excerpt((self._source, previous_start_time), (self._staging_source, start_time))
                self._staged_start_times[start_time] = start_time
        self._excerpts.delete_excerpts(removed_keys)

    def publish_excerpts(self) -> None:
        """Give the staged excerpts to their segments, and delete those that are left."""
        for start_time, staged_start_time in self._staged_start_times.items():
            self._excerpts.move_excerpt((self._staging_source, staged_start_time), (self._source, start_time))
        self._excerpts.delete_range(self._staging_source, 0, math.inf)
