"""Assigns sequence numbers to events, and stores the events before they are published."""

import json
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamgenre.errors import StreamgenreError
from streamgenre.events import REPLAYED_TYPES, AnyEvent, Segment, event_from_dict
from streamgenre.history.schema import Span
from streamgenre.history.writer import HistoryWriter
from streamgenre.tracks.records import Play

RESERVED_SEQ_COUNT = 600
"""Windows and heartbeats are not stored, so their numbers are reserved in blocks. A crash skips some, repeats none."""
FALLBACK_BASE_BYTES = 65536
FALLBACK_BYTES_PER_SOURCE = 2048
_TERMINATOR = b"\0"
log = logging.getLogger(__name__)


def estimate_plays(drafts: Sequence[Segment]) -> list[Play]:
    """Return a play for each draft with a live match, for when its worker cannot report the exact ones."""
    return [
        Play(draft.track_id, draft.source, draft.start_time, draft.end_time, offset_s=0.0)
        for draft in drafts
        if draft.track_id and draft.start_time is not None and draft.end_time is not None
    ]


class FallbackFile:
    """A JSON Lines file that is preallocated and overwritten in place, so that it can be written on a full disk."""

    def __init__(self, path: Path, capacity_bytes: int) -> None:
        self.path = path
        with suppress(OSError), path.open("ab") as file:
            file.write(_TERMINATOR * (capacity_bytes - file.tell()))

    def read(self) -> list[Any]:
        values = []
        with suppress(OSError, ValueError):  # The last line may be truncated.
            for line in self.path.read_bytes().partition(_TERMINATOR)[0].splitlines():
                values.append(json.loads(line))
        return values

    def write(self, values: Iterable[object]) -> int:
        """Replace the contents, and return the number of values that were written completely."""
        lines = b"".join(json.dumps(value).encode() + b"\n" for value in values)
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as file:
                written_bytes = file.write(lines + _TERMINATOR)
        except OSError:
            return 0
        return lines[:written_bytes].count(b"\n")


class EventSequencer:
    """Assigns each event's `seq`, and never reuses one.

    While the history is unwritable, the reserved numbers are saved in a fallback file, and at shutdown so are the
    pending events. The next start restores both.
    """

    def __init__(self, history: HistoryWriter, state_dir: Path, source_count: int) -> None:
        capacity_bytes = FALLBACK_BASE_BYTES + source_count * FALLBACK_BYTES_PER_SOURCE
        self._history = history
        self._seq_fallback = FallbackFile(state_dir / "unsaved-seqs", capacity_bytes)
        self._event_fallback = FallbackFile(state_dir / "unsaved-events", capacity_bytes)
        self._has_fallback_data = False
        self._latest_seqs = history.get_counters()
        self._reserved_seqs = dict(self._latest_seqs)
        self._unpublished_events: list[AnyEvent] = []
        self._unsaved_seqs: dict[str, int] = {}
        self._has_new_reservations = False
        self._recover_previous_run()
        history.commit(force=True)

    def _recover_previous_run(self) -> None:
        """Store the contents of the fallback files, and close the segments that the previous run left open."""
        drafts = self._history.get_drafts()
        stored_seqs = dict(self._latest_seqs)
        with suppress(TypeError, ValueError):  # The lines after a malformed one are lost.
            self._restore_fallback_files()
        for source, segments in drafts.items():
            self._history.set_drafts(source, [])
            topic = f"segment/{source}/"
            # A higher `seq` means that the drafts were closed and published after they were stored.
            if self.get_latest_seq(topic) == stored_seqs.get(topic, 0):
                for segment in segments:
                    self.add_event(segment)
                self._history.add_plays(estimate_plays(segments))

    def _restore_fallback_files(self) -> None:
        seqs = self._seq_fallback.read()
        values = self._event_fallback.read()
        self._has_fallback_data = bool(seqs or values)
        for topic, seq in seqs:
            if seq > self.get_latest_seq(topic):
                self._latest_seqs[topic] = seq
                self._reserve_seq(topic, seq)
        if values:
            log.warning("restoring %d unsaved events and outages from %s", len(values), self._event_fallback.path)
        for value in values:
            if isinstance(value, dict):
                self._history.add_event(event_from_dict(value))
            else:
                source, start_time, end_time = value
                self._history.set_outage(Span(source, start_time, end_time, "outage"))

    def get_latest_seq(self, topic: str) -> int:
        return self._latest_seqs.get(topic, 0)

    def add_event(self, event: AnyEvent, is_stored: bool = True) -> None:
        """Number `event` and queue it for publication. If `is_stored`, also add it to the history."""
        topic = event.topic
        event.seq = self._latest_seqs[topic] = self.get_latest_seq(topic) + 1
        event.daemon = self._history.daemon_id
        event.time = event.time or time.time()
        if event.seq > self._reserved_seqs.get(topic, 0):
            self._reserve_seq(topic, event.seq if event.type in REPLAYED_TYPES else event.seq + RESERVED_SEQ_COUNT)
        if is_stored:
            self._history.add_event(event)
        self._unpublished_events.append(event)

    def _reserve_seq(self, topic: str, seq: int) -> None:
        self._reserved_seqs[topic] = self._unsaved_seqs[topic] = seq
        self._has_new_reservations = True
        self._history.set_counter(topic, seq)

    def commit_events(self, force: bool = False) -> list[AnyEvent]:
        """Commit the history, and return the events to publish. `force` skips the retry delay after a failure."""
        self._history.commit(force)
        if not self._history.has_pending_writes:
            self._clear_fallback_files()
        elif self._has_new_reservations:
            self._has_fallback_data = True
            self._seq_fallback.write(self._unsaved_seqs.items())
        self._has_new_reservations = False
        events = self._unpublished_events
        self._unpublished_events = []
        return events

    def _clear_fallback_files(self) -> None:
        self._unsaved_seqs.clear()
        if self._has_fallback_data:
            self._has_fallback_data = False
            self._event_fallback.write([])
            self._seq_fallback.write([])

    def close(self) -> None:
        """Release the unused sequence numbers. Raise StreamgenreError if a published event is not in the history."""
        for topic, seq in self._latest_seqs.items():
            if seq != self._reserved_seqs[topic]:
                self._reserve_seq(topic, seq)
        self.commit_events(force=True)
        events, outages = self._history.get_pending_writes()
        if not (events or outages):
            return
        events.sort(key=lambda event: not isinstance(event, Segment))  # Segments first, in case not all fit.
        values: list[object] = [event.to_dict() for event in events]
        values += [(outage.source, outage.start_time, outage.end_time) for outage in outages]
        saved_count = min(self._event_fallback.write(values), len(events))
        raise StreamgenreError(
            f"cannot write the history ({self._history.write_error or 'locked by another process'}); "
            f"{saved_count} events are saved in {self._event_fallback.path} for the next start, "
            f"and {len(events) - saved_count + self._history.dropped_event_count} are lost"
        )
