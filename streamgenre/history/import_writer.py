"""Writes imported segments to the history, whether or not a daemon is running."""

import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from streamgenre.events import Segment
from streamgenre.history.orphans import lock_for_import
from streamgenre.history.plays import select_max_track_id, store_plays
from streamgenre.history.recordings import (
    RecordedInterval,
    insert_recordings,
    select_recordings,
    update_path,
    update_playable,
)
from streamgenre.history.recutting import recut_spans
from streamgenre.history.schema import (
    HistoryError,
    Span,
    connect_history,
    require_history_file,
    translate_database_errors,
)
from streamgenre.history.spans import insert_model, insert_segment, segment_to_span, select_overlapping_intervals
from streamgenre.history.track_labels import refresh_tracks
from streamgenre.history.track_revisions import RevisionReader
from streamgenre.intervals import Interval, merge_intervals
from streamgenre.model.model import Classifier
from streamgenre.tracks.records import Play


def _clip_segment(segment: Segment, span: Span, part: Span) -> Segment:
    """Return a copy of `segment`, whose span is `span`, clipped to `part`."""
    return replace(
        segment,
        start=segment.start + (part.start_time - span.start_time),
        end=segment.end - (span.end_time - part.end_time),
        start_time=part.start_time,
        end_time=part.end_time,
    )


class ImportWriter:
    """Stores segments without events. They have no `seq`, so they cannot collide with the daemon's."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        state_dir.mkdir(parents=True, exist_ok=True)
        with translate_database_errors(state_dir), ExitStack() as stack:
            stack.enter_context(lock_for_import(state_dir))
            self._database = stack.enter_context(closing(connect_history(state_dir, write=True)))
            self._file_status = require_history_file(state_dir).stat()
            self._revisions = stack.enter_context(closing(RevisionReader(state_dir)))
            self.add_plays([])  # Catch up with the index, before this import adds to it.
            self._resources = stack.pop_all()

    def add_model(self, model: Classifier) -> None:
        """Store the genres and the error rates of `model`, for reports and corrections."""
        with self.open_transaction() as database:
            insert_model(database, model)

    def _select_open_intervals(self, span: Span) -> list[Interval]:
        return select_overlapping_intervals(self._database, span, "true", table="open_spans")

    def get_open_intervals(self, source: str) -> list[Interval]:
        with translate_database_errors(self._state_dir):
            return merge_intervals(self._select_open_intervals(Span(source, 0, math.inf, kind="")))

    def list_recordings(self, source: str) -> list[RecordedInterval]:
        with translate_database_errors(self._state_dir):
            return select_recordings(self._database, source, 0, math.inf)

    def update_paths(self, paths: Iterable[tuple[RecordedInterval, str]]) -> None:
        with self.open_transaction() as database:
            for recording, path in paths:
                update_path(database, recording, path)

    def disable_playback(self, source: str) -> None:
        with self.open_transaction() as database:
            update_playable(database, {source: False})

    def get_covered_intervals(self, source: str, start_time: float, end_time: float) -> list[Interval]:
        """Return the parts of the range in which `source` has an open or closed segment. Outages are excluded."""
        query_span = Span(source, start_time, end_time, kind="")
        with translate_database_errors(self._state_dir):
            intervals = self._select_open_intervals(query_span) + select_overlapping_intervals(
                self._database, query_span, "kind != 'outage'"
            )
        return merge_intervals((max(start, start_time), min(end, end_time)) for start, end in intervals)

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection for one atomic change."""
        with translate_database_errors(self._state_dir), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            if not os.path.samestat(self._file_status, require_history_file(self._state_dir).stat()):
                raise HistoryError("the history was rebuilt during the import; run the import again")
            yield self._database

    def add_recordings(self, recordings: Iterable[RecordedInterval]) -> None:
        with self.open_transaction() as database:
            insert_recordings(database, recordings)

    def get_max_track_id(self) -> int:
        with translate_database_errors(self._state_dir):
            return select_max_track_id(self._database)

    def add_plays(self, plays: Iterable[Play]) -> None:
        """Atomically apply the track index's new revisions, and store `plays`."""
        with self.open_transaction() as database:
            store_plays(database, self._revisions, plays)

    def add_segments(self, segments: Sequence[Segment]) -> list[Segment]:
        """Atomically store the parts of timestamped `segments` that are not yet covered, and return those parts."""
        stored_segments = []
        with self.open_transaction():
            for segment in segments:
                span = segment_to_span(segment)._replace(seq=None)
                parts = insert_segment(self._database, span, reserved=self._select_open_intervals(span))
                stored_segments += [_clip_segment(segment, span, part) for part in parts]
            refresh_tracks(self._database, recut_spans(self._database, map(segment_to_span, stored_segments)))
        return stored_segments

    def close(self) -> None:
        self._resources.close()
