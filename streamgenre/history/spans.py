"""Writes spans so that those of one source never overlap. Each function runs in its caller's transaction."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import msgspec

from streamgenre.events import Segment
from streamgenre.history.schema import MAX_SPAN_S, Span, format_segment_id
from streamgenre.intervals import Interval, merge_intervals, subtract_intervals

if TYPE_CHECKING:
    from streamgenre.model.model import Classifier

ROUNDING_TOLERANCE_S = 0.002
"""Overlaps and gaps up to this long result from rounding times to the millisecond."""
MAX_SHIFT_S = 86400
"""Limits both the distance that a span is shifted, and how much older than the latest span it may be."""
MAX_STORED_SCORE_COUNT = 8
MIN_STORED_SCORE = 0.025

_OVERLAPS = f"source = :source AND end_time > :start AND end_time < :end + {MAX_SPAN_S} AND start_time < :end"


def encode_scores(scores: Mapping[str, float]) -> str | None:
    genres = sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_STORED_SCORE_COUNT]
    percentages = {genre: round(100 * scores[genre]) for genre in genres if scores[genre] >= MIN_STORED_SCORE}
    return msgspec.json.encode(percentages).decode() if percentages else None


def segment_to_span(segment: Segment) -> Span:
    assert segment.start_time is not None and segment.end_time is not None
    return Span(
        source=segment.source,
        start_time=segment.start_time,
        end_time=segment.end_time,
        kind="dead_air" if segment.dead_air else segment.kind,
        genres=json.dumps(segment.genres, ensure_ascii=False),
        title=segment.title,
        seq=segment.seq,
        confidence=segment.confidence,
        model=segment.model,
        detail=segment.detail,
        scores=encode_scores(segment.scores),
    )


def _get_overlap_parameters(span: Span) -> dict[str, object]:
    return {
        "source": span.source,
        "start": span.start_time + ROUNDING_TOLERANCE_S,
        "end": span.end_time - ROUNDING_TOLERANCE_S,
    }


def select_overlapping_intervals(
    database: sqlite3.Connection, span: Span, condition: str, table: str = "spans"
) -> list[Interval]:
    """Return the intervals of the rows of `span.source` that overlap `span` and satisfy the SQL `condition`."""
    statement = f"SELECT start_time, end_time FROM {table} WHERE {_OVERLAPS} AND {condition}"
    return database.execute(statement, _get_overlap_parameters(span)).fetchall()


def _insert_span_excluding(database: sqlite3.Connection, span: Span, excluded: Iterable[Interval]) -> list[Span]:
    """Insert the parts of `span` outside `excluded`, and return them."""
    parts = [
        span._replace(start_time=start, end_time=end)
        for start, end in subtract_intervals(span.start_time, span.end_time, merge_intervals(excluded))
        if end - start > ROUNDING_TOLERANCE_S
    ]
    database.executemany(
        "INSERT OR REPLACE INTO spans"
        " (source, start_time, end_time, kind, genres, title, seq, confidence, model, detail, scores, error_rates_id)"
        " VALUES (:source, :start_time, :end_time, :kind, :genres, :title, :seq, :confidence, :model, :detail,"
        " :scores, (SELECT max(id) FROM error_rates WHERE model = :model))",
        [part._asdict() for part in parts],
    )
    return parts


def insert_segment(database: sqlite3.Connection, span: Span, reserved: Iterable[Interval] = ()) -> list[Span]:
    """Insert and return the parts of `span` outside `reserved` and other segments. They overwrite any outage."""
    parts = _insert_span_excluding(
        database, span, [*reserved, *select_overlapping_intervals(database, span, "kind != 'outage'")]
    )
    for part in parts:
        if outages := select_overlapping_intervals(database, part, "kind = 'outage'"):
            database.execute(f"DELETE FROM spans WHERE {_OVERLAPS} AND kind = 'outage'", _get_overlap_parameters(part))
            for start, end in outages:
                _insert_span_excluding(
                    database, Span(span.source, start, end, "outage"), [(part.start_time, part.end_time)]
                )
    return parts


def replace_outage(database: sqlite3.Connection, outage: Span) -> None:
    """Insert `outage`, replacing its earlier versions, which an import may have split into several spans."""
    database.execute(
        "DELETE FROM spans WHERE source = ? AND kind = 'outage' AND start_time BETWEEN ? AND ?",
        (outage.source, outage.start_time, max(outage.start_time, outage.end_time - ROUNDING_TOLERANCE_S)),
    )
    _insert_span_excluding(database, outage, select_overlapping_intervals(database, outage, "true"))


def shift_spans_back(database: sqlite3.Connection, source: str, until: float) -> list[tuple[Interval, float]]:
    """Shift the latest spans of `source` back, keeping their durations, so that they end by `until`.

    Return each shifted span's previous interval and its shift. If MAX_SHIFT_S would be exceeded, shift nothing.
    """
    shifts: list[tuple[int, float, float, float]] = []
    statement = "SELECT rowid, start_time, end_time FROM spans WHERE source = ? ORDER BY end_time DESC"
    for rowid, start, end in database.execute(statement, (source,)):
        if end <= until:
            break
        latest_end = shifts[0][2] if shifts else end
        if max(end - until, latest_end - end) > MAX_SHIFT_S:
            return []
        new_start = round(until - (end - start), 3)
        shifts.append((rowid, start, end, new_start))
        until = new_start
    for rowid, start, end, new_start in reversed(shifts):
        new_end = round(new_start + (end - start), 3)
        database.execute("UPDATE spans SET start_time = ?, end_time = ? WHERE rowid = ?", (new_start, new_end, rowid))
        segment_ids = format_segment_id(source, new_start), format_segment_id(source, start)
        database.execute("UPDATE corrections SET segment = ? WHERE segment = ?", segment_ids)
    return [((start, end), new_start - start) for _, start, end, new_start in reversed(shifts)]


def insert_model(database: sqlite3.Connection, model: Classifier) -> None:
    """Store the genres and the error rates of `model`. The rates apply to the spans with its name that follow."""
    parents = [(label, model.taxonomy.get(label)) for label in model.labels]
    database.executemany("INSERT OR REPLACE INTO genres VALUES (?, ?)", parents)
    rates = model.error_rates and msgspec.json.encode(model.error_rates).decode()
    statement = "SELECT rates FROM error_rates WHERE model = ? ORDER BY id DESC LIMIT 1"
    if database.execute(statement, (model.name,)).fetchone() != (rates,):
        database.execute("INSERT INTO error_rates (model, rates) VALUES (?, ?)", (model.name, rates))
