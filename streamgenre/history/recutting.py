"""Splits and joins spans so that each play has its own row. It is idempotent, and runs in the caller's transaction.

Outages and dead air are measured, so no play changes them.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from streamgenre.history.correction_log import update_corrected_columns
from streamgenre.history.former_spans import insert_former_span
from streamgenre.history.partition import Part, get_duration_s, is_short_play, partition_segment
from streamgenre.history.schema import MAX_SPAN_S, decode_scores, format_segment_id
from streamgenre.history.spans import ROUNDING_TOLERANCE_S, encode_scores
from streamgenre.history.splitting import OVERLAPS_RANGE, Row, bind_range, insert_row, select_corrections, select_rows
from streamgenre.intervals import Interval, merge_intervals
from streamgenre.kinds import NON_AIRTIME_KINDS

_MARGIN_S = 0.01
"""Widens a range to include the rows that touch it."""


class SourceInterval(Protocol):
    """A span or a play."""

    @property
    def source(self) -> str: ...
    @property
    def start_time(self) -> float: ...
    @property
    def end_time(self) -> float: ...


class _Piece(NamedTuple):
    """A part of a row of `spans`."""

    row: Row
    part: Part

    @property
    def fraction(self) -> float:
        return self.part.duration_s / get_duration_s(self.row)

    @property
    def purity(self) -> float:
        """The fraction of the audio that the model scored which lies in this piece."""
        return float(self.row["purity"] or 1) * self.fraction


def select_plays(database: sqlite3.Connection, source: str, interval: Interval) -> list[Row]:
    """Return the rows of `plays` that overlap `interval`, in order."""
    return select_rows(database, "plays", f"{OVERLAPS_RANGE} ORDER BY end_time", bind_range(source, interval))


def _select_segments(database: sqlite3.Connection, source: str, interval: Interval) -> list[Row]:
    condition = f"{OVERLAPS_RANGE} AND end_time > start_time AND kind NOT IN {NON_AIRTIME_KINDS} ORDER BY end_time"
    return select_rows(database, "spans", condition, bind_range(source, interval))


def _get_extent(rows: Sequence[Row], interval: Interval) -> Interval:
    start_times, end_times = ([row[name] for row in rows] for name in ("start_time", "end_time"))
    return min(interval[0], *start_times, interval[1]), max(interval[0], *end_times, interval[1])


def _is_excluded_by_user(row: Row, part: Part) -> bool:
    """Return whether a user said that `row`, which a song would absorb, is not music."""
    if not part.play or row["track_id"] is not None or row["corrected_kind"] in (None, "music"):
        return False
    return get_duration_s(row) < 2 * part.duration_s < get_duration_s(part.play) and not is_short_play(part.play)


def _iter_pieces(rows: Iterable[Row], plays: Sequence[Row]) -> Iterator[_Piece]:
    first_index = 0
    for row in rows:
        while first_index < len(plays) and plays[first_index]["end_time"] <= row["start_time"]:
            first_index += 1
        end_index = first_index
        while end_index < len(plays) and plays[end_index]["start_time"] < row["end_time"]:
            end_index += 1
        for part in partition_segment(row["start_time"], row["end_time"], plays[first_index:end_index]):
            yield _Piece(row, part._replace(play=None) if _is_excluded_by_user(row, part) else part)


def _group_pieces(pieces: Iterable[_Piece]) -> list[list[_Piece]]:
    """Group the contiguous pieces of each play. Any other piece is a group of its own."""
    groups: list[list[_Piece]] = []
    for piece in pieces:
        part = piece.part
        if (
            groups
            and part.play
            and part.play is groups[-1][-1].part.play
            and abs(part.start_time - groups[-1][-1].part.end_time) <= ROUNDING_TOLERANCE_S
            and part.end_time - groups[-1][0].part.start_time < MAX_SPAN_S
        ):
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return groups


def _average_scores(pieces: Iterable[_Piece]) -> str | None:
    scored_pieces = [piece for piece in pieces if piece.row["scores"]]
    total_s = sum(piece.part.duration_s for piece in scored_pieces)
    scores: dict[str, float] = defaultdict(float)
    for piece in scored_pieces:
        for genre, percentage in decode_scores(piece.row["scores"]).items():
            scores[genre] += percentage / 100 * piece.part.duration_s / total_s
    return encode_scores(scores)


def _get_longest_piece(group: Sequence[_Piece]) -> _Piece:
    return max(group, key=lambda piece: piece.part.duration_s)


def _build_row(group: Sequence[_Piece]) -> Row:
    """Return the row of `spans` for `group`. It has the model's labels of the longest piece."""
    longest = _get_longest_piece(group)
    play = longest.part.play
    row = longest.row | {"start_time": group[0].part.start_time, "end_time": group[-1].part.end_time}
    row["track_id"] = play["track_id"] if play else None
    row["purity"] = sum(piece.purity * piece.part.duration_s for piece in group) / get_duration_s(row)
    if len(group) > 1:
        row["scores"] = _average_scores(group)
    if play and is_short_play(play) and longest.fraction < 0.5:  # The stream title described the surrounding audio.
        row["title"] = None
    return row


def _list_corrections(database: sqlite3.Connection, group: Sequence[_Piece]) -> list[Row]:
    """Return the corrections that the row for `group` takes over, and the copies that it inherits.

    The correction of an untracked segment that turns out to be a play becomes the correction of its track.
    """
    corrections = []
    for piece in group:
        row, play = piece.row, piece.part.play
        if row["corrected_kind"] is None and row["corrected_title"] is None:
            continue
        for correction in select_corrections(database, row):
            if piece.fraction > 0.5:
                applies_to_track = play and row["track_id"] is None and not correction["this_play"]
                corrections.append(correction | {"track_id": play["track_id"] if play and applies_to_track else None})
            elif piece is _get_longest_piece(group):
                corrections.append(correction | {"number": None, "features": None, "statistics": None})
    return corrections


def _is_unchanged(group: Sequence[_Piece]) -> bool:
    (row, part), *others = group
    return not others and group[0].fraction == 1 and row["track_id"] == (part.play and part.play["track_id"])


def _replace_rows(database: sqlite3.Connection, source: str, groups: Sequence[Sequence[_Piece]]) -> None:
    """Replace the rows that the pieces of `groups` come from by one row for each group."""
    corrections = [_list_corrections(database, group) for group in groups]
    for group in groups:
        for piece in group:
            row = piece.row
            database.execute("DELETE FROM spans WHERE rowid = ?", (row["rowid"],))
            segment_id = format_segment_id(source, row["start_time"])
            database.execute("DELETE FROM corrections WHERE segment = ? AND track_id IS NULL", (segment_id,))
            if len(group) > 1 or piece.fraction < 1:
                insert_former_span(database, source, (row["start_time"], row["end_time"]))
    new_rows = list(map(_build_row, groups))
    moved_corrections = [
        correction | {"segment": format_segment_id(source, row["start_time"])}
        for row, row_corrections in zip(new_rows, corrections, strict=True)
        for correction in row_corrections
    ]
    # Copies take new numbers, so they must follow the corrections that keep theirs.
    for correction in sorted(moved_corrections, key=lambda correction: correction["number"] is None):
        insert_row(database, "corrections", correction)
    for row, group in zip(new_rows, groups, strict=True):
        insert_row(database, "spans", row)
        if any(piece.row["corrected_kind"] or piece.row["corrected_title"] for piece in group):
            update_corrected_columns(database, source, row["start_time"])


def _recut_interval(database: sqlite3.Connection, source: str, interval: Interval) -> set[int]:
    extent = _get_extent(select_plays(database, source, interval), interval)
    rows = _select_segments(database, source, extent)
    plays = select_plays(database, source, _get_extent(rows, extent))
    groups = [group for group in _group_pieces(_iter_pieces(rows, plays)) if not _is_unchanged(group)]
    _replace_rows(database, source, groups)
    pieces = [piece for group in groups for piece in group]
    return {row["track_id"] for piece in pieces for row in (piece.row, piece.part.play) if row and row["track_id"]}


def recut_spans(database: sqlite3.Connection, intervals: Iterable[SourceInterval]) -> set[int]:
    """Make the spans in and beside `intervals` agree with `plays`, and return the tracks whose rows changed."""
    if not database.execute("SELECT 1 FROM plays UNION ALL SELECT 1 FROM tracks LIMIT 1").fetchone():
        return set()
    intervals_by_source = defaultdict(list)
    for interval in intervals:
        intervals_by_source[interval.source].append((interval.start_time - _MARGIN_S, interval.end_time + _MARGIN_S))
    return {
        track_id
        for source, source_intervals in intervals_by_source.items()
        for interval in merge_intervals(source_intervals)
        for track_id in _recut_interval(database, source, interval)
    }
