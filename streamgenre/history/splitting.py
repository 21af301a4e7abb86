"""Splits and shifts spans together with what refers to them. Each function runs in its caller's transaction."""

import sqlite3
from typing import Any

from streamgenre.history.schema import MAX_SPAN_S, format_segment_id
from streamgenre.history.spans import ROUNDING_TOLERANCE_S
from streamgenre.intervals import Interval, subtract_intervals

Row = dict[str, Any]

OVERLAPS_RANGE = (
    f"source = :source AND end_time > :start + {ROUNDING_TOLERANCE_S} AND end_time < :end + {MAX_SPAN_S}"
    f" AND start_time < :end - {ROUNDING_TOLERANCE_S}"
)
WITHIN_RANGE = (
    f"source = :source AND end_time BETWEEN :start AND :end + {ROUNDING_TOLERANCE_S}"
    f" AND start_time >= :start - {ROUNDING_TOLERANCE_S} AND start_time < :end"
    " AND (end_time > :start OR start_time >= :start)"
)
"""Matches the spans of `:source` that lie between `:start` and `:end`."""
DRAWS_IN_RANGE = "source = :source AND time >= :start AND time < :end"


def bind_range(source: str, interval: Interval) -> Row:
    """Return the SQL parameters `:source`, `:start` and `:end`."""
    return {"source": source, "start": interval[0], "end": interval[1]}


def select_rows(database: sqlite3.Connection, table: str, condition: str, parameters: Row) -> list[Row]:
    """Return every column, and the `rowid`, of the rows that satisfy the SQL `condition`."""
    cursor = database.execute(f"SELECT rowid AS rowid, * FROM {table} WHERE {condition}", parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, values, strict=True)) for values in cursor]


def insert_row(database: sqlite3.Connection, table: str, row: Row) -> None:
    """Insert a copy of a row from `select_rows`, with a new `rowid`."""
    names = [name for name in row if name != "rowid"]
    database.execute(f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})", row)


def select_corrections(database: sqlite3.Connection, span_row: Row) -> list[Row]:
    """Return the span's own corrections, oldest first."""
    parameters = {"segment": format_segment_id(span_row["source"], span_row["start_time"])}
    return select_rows(database, "corrections", "segment = :segment AND track_id IS NULL ORDER BY number", parameters)


def split_span(database: sqlite3.Connection, source: str, time: float, condition: str = "true") -> list[float]:
    """Split the span that straddles `time` and satisfies the SQL `condition`. Return its `start_time`, if any.

    Both parts get its labels and its corrections.
    """
    rows = select_rows(database, "spans", f"{OVERLAPS_RANGE} AND {condition}", bind_range(source, (time, time)))
    for row in rows:
        database.execute("UPDATE spans SET end_time = ? WHERE rowid = ?", (time, row["rowid"]))
        insert_row(database, "spans", row | {"start_time": time})
        for correction in select_corrections(database, row):
            insert_row(
                database, "corrections", correction | {"number": None, "segment": format_segment_id(source, time)}
            )
    return [row["start_time"] for row in rows]


def clip_row(row: Row, start_time: float, end_time: float) -> Row:
    """Return the part of `row` between two times. A play's `offset_s` follows its start."""
    start_time, end_time = max(row["start_time"], start_time), min(row["end_time"], end_time)
    offset = {"offset_s": row["offset_s"] + start_time - row["start_time"]} if "offset_s" in row else {}
    return row | offset | {"start_time": start_time, "end_time": end_time}


def cut_rows(database: sqlite3.Connection, table: str, rows: list[Row], interval: Interval) -> list[Row]:
    """Remove `interval` from `rows` of `table`, which all overlap it, and return the removed parts."""
    for row in rows:
        database.execute(f"DELETE FROM {table} WHERE rowid = ?", (row["rowid"],))
        for part in subtract_intervals(row["start_time"], row["end_time"], [interval]):
            insert_row(database, table, clip_row(row, *part))
    return [clip_row(row, *interval) for row in rows]


def cut_audit_frames(database: sqlite3.Connection, source: str, interval: Interval) -> list[Row]:
    """Remove `interval` from the time that audits cover, and return the removed parts."""
    overlaps = "source = :source AND end_time > :start AND start_time < :end"
    rows = select_rows(database, "audit_frames", overlaps, bind_range(source, interval))
    return cut_rows(database, "audit_frames", rows, interval)


def shift_row(row: Row, shift_s: float) -> Row:
    """Return `row` with its `start_time` and `end_time`, or its `time`, later by `shift_s`."""
    return row | {name: round(row[name] + shift_s, 3) for name in ("start_time", "end_time", "time") if name in row}
