"""Moves imported time that had wrong timestamps, with its corrections, its plays and its audit samples."""

import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from streamgenre.excerpts.names import SegmentKey
from streamgenre.history.deletion import delete_audit_rows, delete_spans_in
from streamgenre.history.plays import cut_plays, insert_play
from streamgenre.history.recordings import delete_recordings
from streamgenre.history.schema import IS_CORRECTED, Span, format_segment_id
from streamgenre.history.spans import ROUNDING_TOLERANCE_S, select_overlapping_intervals
from streamgenre.history.splitting import (
    DRAWS_IN_RANGE,
    WITHIN_RANGE,
    Row,
    bind_range,
    cut_audit_frames,
    insert_row,
    select_corrections,
    select_rows,
    shift_row,
    split_span,
)
from streamgenre.intervals import Interval, merge_intervals, subtract_intervals

_IS_IMPORTED = "seq IS NULL AND kind != 'outage'"


class Move(NamedTuple):
    """An interval of the history whose audio was broadcast `shift_s` later."""

    start_time: float
    end_time: float
    shift_s: float

    @property
    def origin(self) -> Interval:
        return self.start_time, self.end_time

    @property
    def destination(self) -> Interval:
        return round(self.start_time + self.shift_s, 3), round(self.end_time + self.shift_s, 3)


class _CorrectedSpan(NamedTuple):
    row: Row
    """With the shifted times."""
    corrections: list[Row]
    previous_start_time: float


class Mover:
    """Applies moves in its caller's transaction. All origins are cleared first, since a destination may be one.

    Only corrected segments are moved. The others are deleted, and the caller must label the destinations again.
    """

    def __init__(self, database: sqlite3.Connection, source: str) -> None:
        self._database = database
        self._source = source
        self.removed_keys: list[SegmentKey] = []
        """The segments that were deleted, clipped or moved."""
        self.moved_start_times: dict[float, float] = {}
        """The new `start_time` of each corrected segment that moved whole, by its previous one."""
        self._split_start_times: set[float] = set()

    def apply_moves(self, moves: Sequence[Move]) -> None:
        self._move_audit_rows(moves)
        self._move_plays(moves)
        corrected_spans = [span for move in moves for span in self._clear_origin(move)]
        self.removed_keys += [(self._source, start_time) for start_time in self._split_start_times]
        for span in corrected_spans:
            self._insert_corrected_span(span)

    def _move_plays(self, moves: Sequence[Move]) -> None:
        plays = [
            shift_row(play, move.shift_s)
            for move in moves
            for play in cut_plays(self._database, self._source, move.origin)
        ]
        for play in plays:
            insert_play(self._database, play)

    def _move_audit_rows(self, moves: Sequence[Move]) -> None:
        frames, draws = [], []
        for move in moves:
            frames += [
                shift_row(row, move.shift_s) for row in cut_audit_frames(self._database, self._source, move.origin)
            ]
            rows = select_rows(self._database, "audit_draws", DRAWS_IN_RANGE, bind_range(self._source, move.origin))
            draws += [shift_row(row, move.shift_s) for row in rows]
            delete_audit_rows(self._database, self._source, move.origin)
        for move in moves:  # Whatever an audit sampled there is about to be replaced.
            delete_audit_rows(self._database, self._source, move.destination)
        for table, rows in (("audit_frames", frames), ("audit_draws", draws)):
            for row in rows:
                insert_row(self._database, table, row)

    def _clear_origin(self, move: Move) -> list[_CorrectedSpan]:
        """Delete the imported segments and the recordings of `move`, and return those segments that are corrected."""
        for time in move.origin:
            self._split_start_times.update(split_span(self._database, self._source, time, _IS_IMPORTED))
        condition = f"{WITHIN_RANGE} AND {_IS_IMPORTED} AND {IS_CORRECTED}"
        corrected_spans = [
            _CorrectedSpan(shift_row(row, move.shift_s), select_corrections(self._database, row), row["start_time"])
            for row in select_rows(self._database, "spans", condition, bind_range(self._source, move.origin))
        ]
        self.removed_keys += delete_spans_in(self._database, self._source, move.origin, _IS_IMPORTED)
        delete_recordings(self._database, self._source, *move.origin)
        return corrected_spans

    def _insert_corrected_span(self, span: _CorrectedSpan) -> None:
        """Insert `span` over uncorrected spans. A correction that is already there prevails."""
        interval = span.row["start_time"], span.row["end_time"]
        self.removed_keys += delete_spans_in(self._database, self._source, interval, f"NOT {IS_CORRECTED}")
        occupied = select_overlapping_intervals(self._database, Span(self._source, *interval, ""), "true")
        for start, end in subtract_intervals(*interval, merge_intervals(occupied)):
            if end - start <= ROUNDING_TOLERANCE_S:
                continue
            insert_row(self._database, "spans", span.row | {"start_time": start, "end_time": end})
            for correction in span.corrections:
                segment_id = format_segment_id(self._source, start)
                insert_row(self._database, "corrections", correction | {"number": None, "segment": segment_id})
        if not occupied and span.previous_start_time not in self._split_start_times:
            self.moved_start_times[span.previous_start_time] = interval[0]
