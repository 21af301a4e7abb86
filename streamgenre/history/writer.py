"""Writes the daemon's history. While writes fail, rows are buffered in memory so that labelling continues."""

from __future__ import annotations

import json
import logging
import math
import sqlite3
import time
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from streamgenre.errors import StreamgenreError
from streamgenre.events import Alert, AnyEvent, Segment
from streamgenre.history.deletion import delete_expired_spans
from streamgenre.history.plays import select_max_track_id, shift_plays, store_plays
from streamgenre.history.recutting import recut_spans
from streamgenre.history.repair import repair_history
from streamgenre.history.schema import (
    DATABASE_ERRORS,
    HISTORY_FILE_NAME,
    Span,
    connect_history,
    describe_database_error,
    is_corruption,
    translate_database_errors,
)
from streamgenre.history.spans import insert_model, insert_segment, replace_outage, segment_to_span, shift_spans_back
from streamgenre.history.track_labels import TrackInfo, refresh_tracks, select_track_info
from streamgenre.history.track_revisions import RevisionReader

if TYPE_CHECKING:
    from streamgenre.model.model import Classifier
    from streamgenre.tracks.records import Play

MAX_PENDING_EVENT_COUNT = 50_000
RETRY_DELAY_S = 2.0
BUSY_TIMEOUT_S = 0.25
MAX_LOCKED_S = 10.0
"""An import or a correction may lock the database this long before it counts as a write error."""
MAX_REPAIR_BYTES = 200 << 20
"""Rebuilding a larger history would block a running daemon for too long."""
REPAIR_INTERVAL_S = 3600.0
OVERLAP_LOG_INTERVAL_S = 60.0
log = logging.getLogger(__name__)


def _select_validated(
    database: sqlite3.Connection, statement: str, result_type: Any, parameters: Sequence[object] = ()
) -> Any:
    """Return the rows of `statement`, validated against `result_type`."""
    return msgspec.convert(database.execute(statement, parameters).fetchall(), result_type)


class HistoryWriter:
    """The daemon's connection to the history. The `add_*` and `set_*` methods buffer their rows until `commit`."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        with translate_database_errors(state_dir):
            try:
                self._open_database()
            except DATABASE_ERRORS as error:
                if not is_corruption(error):
                    raise
                log.error("the history was corrupt (%s) and has been rebuilt: %s", error, repair_history(state_dir))
                self._open_database()
        self.write_error: str | None = None
        self.dropped_event_count = 0
        """The events evicted from the full buffer while writes were failing."""
        self._events: deque[AnyEvent] = deque(maxlen=MAX_PENDING_EVENT_COUNT)
        self._outages: dict[tuple[str, float], Span] = {}
        self._drafts: dict[str, Sequence[Segment]] = {}
        self._counters: dict[str, int] = {}
        self._models: dict[str, Classifier] = {}
        self._plays: deque[Play] = deque(maxlen=MAX_PENDING_EVENT_COUNT)
        self._revisions = RevisionReader(state_dir)
        self._are_revisions_due = False
        self._removed_segments: list[tuple[str, float]] = []
        self._next_retry_time = 0.0
        self._next_repair_time = 0.0
        self._failing_since: float | None = None
        self._overlap_log_times: dict[str, float] = {}

    def _open_database(self) -> None:
        """Connect, and read all the state that the daemon needs to start, so that corruption in it is raised here."""
        database = connect_history(self._state_dir, write=True, busy_timeout_s=BUSY_TIMEOUT_S)
        try:
            ((self.daemon_id,),) = _select_validated(database, "SELECT daemon FROM identity", tuple[tuple[str]])
            self._stored_counters = dict(
                _select_validated(database, "SELECT topic, seq FROM counters", list[tuple[str, int]])
            )
            self._stored_drafts = {
                source: msgspec.json.decode(segments, type=list[Segment])
                for source, segments in _select_validated(
                    database, "SELECT source, segments FROM drafts", list[tuple[str, str]]
                )
            }
        except DATABASE_ERRORS:
            database.close()
            raise
        self._database = database

    @property
    def has_pending_writes(self) -> bool:
        """Whether any buffered row is uncommitted. Such rows are lost after `close`."""
        return any(self._get_buffers())

    def get_pending_writes(self) -> tuple[list[AnyEvent], list[Span]]:
        """Return the uncommitted events and outages."""
        return list(self._events), list(self._outages.values())

    def _get_buffers(self) -> tuple[deque[Any] | dict[Any, Any], ...]:
        return self._events, self._outages, self._drafts, self._counters, self._models, self._plays

    def get_counters(self) -> dict[str, int]:
        """Return the last `seq` of every topic, including those of earlier runs."""
        return self._stored_counters | self._counters

    def get_drafts(self) -> dict[str, list[Segment]]:
        """Return the segments that were open when the previous daemon was killed, by source."""
        return self._stored_drafts

    def get_last_end_time(self, source: str, now: float) -> float | None:
        """Return the latest `end_time` among the spans of `source` that start before `now`, committed or not."""
        segments = [event for event in self._events if event.source == source and isinstance(event, Segment)]
        pending_spans = [*map(segment_to_span, segments), *self._outages.values()]
        end_times = [span.end_time for span in pending_spans if span.source == source and span.start_time < now]
        statement = "SELECT end_time FROM spans WHERE source = ? AND start_time < ? ORDER BY end_time DESC LIMIT 1"
        try:
            end_times += [
                end for (end,) in _select_validated(self._database, statement, list[tuple[float]], (source, now))
            ]
        except DATABASE_ERRORS as error:
            self._handle_error(error)
        return max(end_times, default=None)

    def get_alerts(self) -> list[Alert]:
        """Return every stored alert in insertion order, which differs from `time` order after a clock step."""
        statement = "SELECT body FROM events WHERE type = 'alert' ORDER BY +rowid"
        try:
            bodies = _select_validated(self._database, statement, list[tuple[str]])
            return [msgspec.json.decode(body, type=Alert) for (body,) in bodies]
        except DATABASE_ERRORS as error:
            self._handle_error(error)
            return []

    def add_event(self, event: AnyEvent) -> None:
        if len(self._events) == MAX_PENDING_EVENT_COUNT:
            self.dropped_event_count += 1
        self._events.append(event)

    def add_plays(self, plays: Iterable[Play]) -> None:
        """Buffer `plays`. Even if there are none, the next commit applies the track index's new revisions."""
        self._plays += plays
        self._are_revisions_due = True

    def get_track_info(self, track_id: int) -> TrackInfo | None:
        """Return the committed labels of a track, or None if it has none or they cannot be read."""
        try:
            return select_track_info(self._database, track_id)
        except DATABASE_ERRORS:
            return None

    def get_max_track_id(self) -> int:
        with translate_database_errors(self._state_dir):
            return select_max_track_id(self._database)

    def add_model(self, model: Classifier) -> None:
        """Buffer the genres and the error rates of `model`, for reports and corrections."""
        self._models[model.name] = model

    def set_outage(self, outage: Span) -> None:
        """Buffer `outage`, replacing any with the same source and start. It is dropped if the buffer is full."""
        if len(self._outages) < MAX_PENDING_EVENT_COUNT:
            self._outages[outage.source, outage.start_time] = outage

    def set_drafts(self, source: str, drafts: Sequence[Segment]) -> None:
        self._drafts[source] = drafts

    def set_counter(self, topic: str, seq: int) -> None:
        self._counters[topic] = seq

    def commit(self, force: bool = False) -> None:
        """Write all buffered rows in one transaction. During the retry delay, do nothing unless `force` is set."""
        if time.monotonic() < self._next_retry_time and not force:
            return
        if not (self.has_pending_writes or self._are_revisions_due):
            return
        try:
            with self._database:
                self._write_pending()
        except DATABASE_ERRORS as error:
            self._handle_error(error)
            return
        if self.write_error:
            log.warning("history writes have resumed; %d events overflowed the buffer", self.dropped_event_count)
        self.write_error = None
        self._failing_since = None
        self._are_revisions_due = False
        self._stored_counters |= self._counters
        for buffer in self._get_buffers():
            buffer.clear()

    def _handle_error(self, error: Exception) -> None:
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        is_locked = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        if is_locked and now - self._failing_since < MAX_LOCKED_S:
            self._next_retry_time = now + BUSY_TIMEOUT_S
            return
        reason = describe_database_error(self._state_dir, error) if is_corruption(error) else str(error)
        if not self.write_error:
            log.error("the history cannot be written (%s); labelling continues, and events are buffered", reason)
        self.write_error = reason
        self._next_retry_time = now + RETRY_DELAY_S
        if is_corruption(error) and now >= self._next_repair_time:
            self._next_repair_time = now + REPAIR_INTERVAL_S
            self._try_repair()

    def _try_repair(self) -> None:
        try:
            if (self._state_dir / HISTORY_FILE_NAME).stat().st_size <= MAX_REPAIR_BYTES:
                log.error("the history has been rebuilt: %s", repair_history(self._state_dir))
                self._database.close()
                self._database = connect_history(self._state_dir, write=True, busy_timeout_s=BUSY_TIMEOUT_S)
                self._counters = self.get_counters()
                self._next_retry_time = 0.0
        except (OSError, StreamgenreError, *DATABASE_ERRORS) as error:
            log.error("cannot rebuild the history: %s", error)

    def _write_pending(self) -> None:
        execute_many = self._database.executemany
        events = ((event.source, event.type, event.seq, event.time, event.to_json()) for event in self._events)
        drafts = (
            (source, json.dumps([segment.to_dict() for segment in segments]))
            for source, segments in self._drafts.items()
        )
        self._database.execute("BEGIN IMMEDIATE")
        execute_many("INSERT OR REPLACE INTO counters VALUES (?, ?)", self._counters.items())
        execute_many("INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?)", events)
        execute_many("INSERT OR REPLACE INTO drafts VALUES (?, ?)", drafts)
        for model in self._models.values():
            insert_model(self._database, model)
        for outage in self._outages.values():
            replace_outage(self._database, outage)
        spans = [segment_to_span(event) for event in self._events if isinstance(event, Segment)]
        for span in spans:
            self._write_segment(span)
        if self._are_revisions_due:
            store_plays(self._database, self._revisions, self._plays)
        refresh_tracks(self._database, recut_spans(self._database, spans))

    def _write_segment(self, span: Span) -> None:
        parts = insert_segment(self._database, span)
        overlap_s = span.duration_s - sum(part.duration_s for part in parts)
        if (
            overlap_s > 1
            and time.monotonic() >= self._overlap_log_times.get(span.source, -math.inf) + OVERLAP_LOG_INTERVAL_S
        ):
            self._overlap_log_times[span.source] = time.monotonic()
            log.warning(
                "%s: the history already has %.0f s of a new segment; the overlap is skipped",
                span.source,
                overlap_s,
            )

    def shift_spans_back(self, source: str, until: float) -> None:
        """After a backward clock step, shift the latest spans of `source` so that they end by `until`."""
        self.commit(force=True)
        try:
            with self._database:
                shifts = shift_spans_back(self._database, source, until)
                shift_plays(self._database, source, shifts)
            self._removed_segments += [(source, start_time) for (start_time, _), _ in shifts]
        except DATABASE_ERRORS as error:
            log.warning("%s: cannot shift the history after a backward clock step: %s", source, error)

    def read_events(self, source: str, type_name: str, after: int, limit: int) -> list[AnyEvent]:
        """Return up to `limit` events whose `seq` exceeds `after`, including uncommitted ones."""
        statement = "SELECT body FROM events WHERE source = ? AND type = ? AND seq > ? ORDER BY seq LIMIT ?"
        with translate_database_errors(self._state_dir):
            bodies = _select_validated(self._database, statement, list[tuple[str]], (source, type_name, after, limit))
            stored_events = [msgspec.json.decode(body, type=AnyEvent) for (body,) in bodies]
        pending_events = [
            event for event in self._events if (event.source, event.type) == (source, type_name) and event.seq > after
        ]
        return (stored_events + pending_events)[:limit]

    def delete_expired(self, before: float) -> None:
        """Run one bounded step of deleting the events and the spans older than the Unix time `before`."""
        try:
            with self._database:
                expired_keys = delete_expired_spans(self._database, before)
            self._removed_segments += expired_keys
        except DATABASE_ERRORS as error:
            log.debug("cannot delete expired rows: %s", error)  # The next commit reports the same error.

    def pop_removed_segments(self) -> list[tuple[str, float]]:
        """Return the `source` and previous `start_time` of each span deleted or shifted since the last call."""
        removed_segments, self._removed_segments = self._removed_segments, []
        return removed_segments

    def close(self) -> None:
        self.commit(force=True)
        self._revisions.close()
        self._database.close()
