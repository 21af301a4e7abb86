"""Deletes from the history. `delete`, `import --replace` and retention all remove spans through `_delete_spans`."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from streamgenre.excerpts.names import SegmentKey
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.former_spans import delete_former_spans
from streamgenre.history.plays import cut_plays
from streamgenre.history.recordings import delete_recordings
from streamgenre.history.recutting import recut_spans
from streamgenre.history.schema import IS_CORRECTED, Span, format_segment_id, open_transaction
from streamgenre.history.splitting import (
    DRAWS_IN_RANGE,
    OVERLAPS_RANGE,
    WITHIN_RANGE,
    Row,
    bind_range,
    cut_audit_frames,
    split_span,
)
from streamgenre.history.staging import delete_staged_batches, get_staging_source
from streamgenre.history.track_index import delete_learned, delete_unplayed_tracks
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.intervals import Interval

MAX_EXPIRED_ROW_COUNT = 500

# A segment's event is sent after the segment ends, so its own times decide. It stays while a part of its span does.
_DELETE_EVENTS = """
    DELETE FROM events WHERE source = :source AND iif(
        type = 'segment' AND json_valid(body) AND json_extract(body, '$.start_time') IS NOT NULL,
        json_extract(body, '$.end_time') >= :start AND json_extract(body, '$.start_time') < :end
            AND (json_extract(body, '$.end_time') > :start OR json_extract(body, '$.start_time') = :start)
            AND seq NOT IN (SELECT seq FROM spans WHERE source = :source AND seq IS NOT NULL),
        coalesce(iif(json_valid(body), json_extract(body, '$.start_time'), NULL), time) BETWEEN :start AND :end - 0.0005
    )
"""
_DELETE_DRAFTS = """
    UPDATE drafts SET segments = (
        SELECT json_group_array(json(value)) FROM json_each(segments)
        WHERE json_extract(value, '$.start_time') < :start OR json_extract(value, '$.end_time') > :end
    ) WHERE source = :source AND json_valid(segments)
"""


class DeletionSummary(NamedTuple):
    """What a deletion removes. The counts include the spans that it only clips."""

    segment_count: int
    segment_s: float
    outage_s: float
    corrected_count: int
    draw_count: int
    excerpt_count: int
    extent: Interval | None
    """From the start of the first span to the end of the last, within the range."""


def _delete_spans(database: sqlite3.Connection, condition: str, parameters: Row) -> list[SegmentKey]:
    """Delete the spans that satisfy the SQL `condition`, with their corrections, and return their keys."""
    statement = f"SELECT rowid, source, start_time, end_time, {IS_CORRECTED} FROM spans WHERE {condition}"
    row_type = tuple[int, str, float, float, int]
    rows = msgspec.convert(database.execute(statement, parameters).fetchall(), list[row_type])
    database.executemany("DELETE FROM spans WHERE rowid = ?", [row[:1] for row in rows])
    database.executemany(
        "DELETE FROM corrections WHERE segment = ? AND track_id IS NULL",
        [(format_segment_id(source, start_time),) for _, source, start_time, _, is_corrected in rows if is_corrected],
    )
    return [
        (source, time)
        for _, source, start_time, end_time, _ in rows
        for time in (start_time, *delete_former_spans(database, source, (start_time, end_time)))
    ]


def delete_spans_in(
    database: sqlite3.Connection, source: str, interval: Interval, condition: str = "true"
) -> list[SegmentKey]:
    """Remove `interval` from the spans that satisfy the SQL `condition`, clipping those that straddle it.

    Return the keys of the deleted and the clipped spans, whose excerpts the caller must delete.
    """
    split_keys = [
        (source, start_time) for time in interval for start_time in split_span(database, source, time, condition)
    ]
    deleted_keys = _delete_spans(database, f"{WITHIN_RANGE} AND {condition}", bind_range(source, interval))
    return list(dict.fromkeys(split_keys + deleted_keys))


def delete_audit_rows(database: sqlite3.Connection, source: str, interval: Interval) -> None:
    """Remove `interval` from every audit's sample and from the time that it covers."""
    cut_audit_frames(database, source, interval)
    database.execute(f"DELETE FROM audit_draws WHERE {DRAWS_IN_RANGE}", bind_range(source, interval))


def _delete_empty_audits(database: sqlite3.Connection) -> None:
    database.execute(
        "DELETE FROM audits WHERE id NOT IN (SELECT audit FROM audit_frames UNION SELECT audit FROM audit_draws)"
    )


def _select_summary(database: sqlite3.Connection, state_dir: Path, source: str, interval: Interval) -> DeletionSummary:
    parameters = bind_range(source, interval)
    rows = database.execute(
        "SELECT start_time, max(start_time, :start), min(end_time, :end), kind = 'outage',"
        f" {IS_CORRECTED} OR EXISTS (SELECT 1 FROM corrections WHERE corrections.track_id = spans.track_id)"
        f" FROM spans WHERE {OVERLAPS_RANGE}",
        parameters,
    ).fetchall()
    (draw_count,) = database.execute(f"SELECT count(*) FROM audit_draws WHERE {DRAWS_IN_RANGE}", parameters).fetchone()
    excerpts = ExcerptStore(state_dir)
    return DeletionSummary(
        segment_count=sum(not is_outage for *_, is_outage, _ in rows),
        segment_s=sum(end - start for _, start, end, is_outage, _ in rows if not is_outage),
        outage_s=sum(end - start for _, start, end, is_outage, _ in rows if is_outage),
        corrected_count=sum(is_corrected for *_, is_corrected in rows),
        draw_count=draw_count,
        excerpt_count=excerpts.count_audio((source, start_time) for start_time, *_ in rows),
        extent=(min(row[1] for row in rows), max(row[2] for row in rows)) if rows else None,
    )


def summarize_deletion(state_dir: Path, source: str, interval: Interval) -> DeletionSummary:
    """Return what `delete_history` would remove."""
    with open_transaction(state_dir) as database:
        return _select_summary(database, state_dir, source, interval)


def _delete_rows(database: sqlite3.Connection, source: str, interval: Interval) -> list[SegmentKey]:
    removed_keys = delete_spans_in(database, source, interval)
    database.execute(_DELETE_EVENTS, bind_range(source, interval))
    database.execute(_DELETE_DRAFTS, bind_range(source, interval))
    delete_recordings(database, source, *interval)
    track_ids = {play["track_id"] for play in cut_plays(database, source, interval)}
    track_ids |= recut_spans(database, [Span(source, *interval, "")])
    refresh_tracks(database, track_ids.difference(delete_unplayed_tracks(database, track_ids)))
    delete_audit_rows(database, source, interval)
    return removed_keys


def delete_history(state_dir: Path, sources: Sequence[str], interval: Interval) -> None:
    """Atomically delete `interval` from the history of `sources`, and then its excerpts and its fingerprints.

    The sequence counters stay, so that no `seq` is used twice.
    """
    with open_transaction(state_dir, write=True) as database:
        removed_keys = [key for source in sources for key in _delete_rows(database, source, interval)]
        _delete_empty_audits(database)
    excerpts = ExcerptStore(state_dir)
    excerpts.delete_excerpts(key for key in removed_keys if key[1] < interval[0])
    for source in sources:
        excerpts.delete_range(source, *interval)
        excerpts.delete_range(get_staging_source(source), *interval)
        delete_staged_batches(state_dir, source)
    for source in sources:
        delete_learned(state_dir, source, interval)


def delete_expired_spans(database: sqlite3.Connection, before: float) -> list[SegmentKey]:
    """Delete up to MAX_EXPIRED_ROW_COUNT events, and as many spans, older than `before`. Return the spans' keys.

    The limit keeps each call short. Alerts, and segments with a correction of their own, never expire.
    """
    limit = f"LIMIT {MAX_EXPIRED_ROW_COUNT}"
    expired_events = f"SELECT rowid FROM events WHERE time < ? AND type != 'alert' {limit}"
    database.execute(f"DELETE FROM events WHERE rowid IN ({expired_events})", (before,))
    return _delete_spans(database, f"end_time < :before AND NOT {IS_CORRECTED} {limit}", {"before": before})


def delete_expired_references(database: sqlite3.Connection, before: float) -> None:
    """Delete the recordings and the audit rows that are older than the Unix time `before`."""
    database.execute("DELETE FROM recordings WHERE end_time < ?", (before,))
    database.execute("DELETE FROM audit_draws WHERE time < ?", (before,))
    database.execute("DELETE FROM audit_frames WHERE end_time <= ?", (before,))
    database.execute("UPDATE audit_frames SET start_time = :before WHERE start_time < :before", {"before": before})
    _delete_empty_audits(database)
