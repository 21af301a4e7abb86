"""Delivers the stored event types exactly once and in order, using a cursor and replay requests."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import msgspec

from streamgenre.errors import ConfigError
from streamgenre.events import REPLAYED_TYPES, AnyEvent, Status
from streamgenre.files import write_atomically

MAX_FAILURE_COUNT = 3
"""After this many consecutive failed replay requests to a daemon, a gap is skipped."""
MAX_BUFFERED_EVENT_COUNT = 10_000
log = logging.getLogger(__name__)

FetchEvents = Callable[[Status, str, int], list[AnyEvent] | None]
"""Takes a source's status, an event type and a seq. Returns the next stored events, or None if the request fails."""


class DaemonPosition(msgspec.Struct):
    """The last `seq` handled in each topic of one daemon."""

    joined: float
    """The daemon's time at first contact. It is informational: recovery never compares times."""
    seqs: dict[str, int] = {}
    initial_seqs: dict[str, int] | None = None
    """Each topic's `seq` at first contact, or None until the daemon has sent them. A missing topic was at 0."""


class Cursor:
    """A subscriber's position in each daemon's topics, persisted in `path` unless that is None."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.positions: dict[str, DaemonPosition] = {}
        """Keyed by daemon ID."""
        self._is_dirty = False
        if path and path.exists() and path.stat().st_size:
            try:
                self.positions = msgspec.json.decode(path.read_bytes(), type=dict[str, DaemonPosition])
            except ValueError:
                raise ConfigError(f"{path}: not a valid cursor file") from None
        for position in self.positions.values():  # Without `initial_seqs`, only starting at 0 cannot skip an event.
            position.initial_seqs = position.initial_seqs or {}

    def set_initial_seqs(self, daemon: str, initial_seqs: dict[str, int]) -> None:
        self.positions[daemon].initial_seqs = initial_seqs
        self._is_dirty = True

    def set_seq(self, daemon: str, topic: str, seq: int) -> None:
        self.positions[daemon].seqs[topic] = seq
        self._is_dirty = True

    def commit_event(self, event: AnyEvent) -> None:
        """Advance the cursor to `event`, which the subscriber has handled, and save it."""
        if event.type in REPLAYED_TYPES:
            self.set_seq(event.daemon or "", event.topic, event.seq)
            self.save_file()

    def save_file(self) -> None:
        if self._path and self._is_dirty:
            with write_atomically(self._path, durable=False) as file:
                file.write(msgspec.json.encode(self.positions))
        self._is_dirty = False


class EventReplayer:
    """Reorders and deduplicates one endpoint's events, and fills their gaps by replay requests.

    The cursor advances past an event only when the consumer requests the next one.
    """

    def __init__(self, cursor: Cursor, types: Collection[str], from_start: bool, fetch_events: FetchEvents) -> None:
        self._cursor = cursor
        self._from_start = from_start
        self._fetch_events = fetch_events
        self._types = [type_name for type_name in REPLAYED_TYPES if type_name in types]
        self._reorder_buffers: dict[tuple[str, str], dict[int, AnyEvent]] = defaultdict(dict)
        """Events whose predecessors have not been delivered, by daemon and topic."""
        self._statuses: dict[tuple[str, str], Status] = {}
        self._removed_seqs: dict[tuple[str, str], dict[str, int]] = {}
        """Each removed source's last seqs. Statuses with lower ones may be queued, and must not reset the cursor."""
        self._failure_counts: dict[str, int] = defaultdict(int)

    def handle_event(self, event: AnyEvent) -> Iterator[AnyEvent]:
        """Yield the events that `event` makes deliverable, in order."""
        daemon = event.daemon or ""
        if isinstance(event, Status):
            removed_seqs = self._removed_seqs.get((daemon, event.source), {})
            if all(event.seqs.get(type_name, 0) >= seq for type_name, seq in removed_seqs.items()):
                self._removed_seqs.pop((daemon, event.source), None)
                yield from self._handle_status_seqs(event)
            yield event
        elif event.type not in REPLAYED_TYPES:
            yield event
        elif event.seq > self._get_or_initialize_seq(event, event.topic, event.seq - 1):
            if len(buffer := self._reorder_buffers[daemon, event.topic]) < MAX_BUFFERED_EVENT_COUNT:
                buffer[event.seq] = event
            yield from self._deliver_until(daemon, event.source, event.type, event.seq)

    def record_initial_seqs(self, status: Status, seqs_by_source: Mapping[str, Mapping[str, int]]) -> None:
        """Record a catalogue's `seqs` if it is the first from this daemon. All later events are to be delivered."""
        if self._get_position(status).initial_seqs is None:
            initial_seqs = {
                f"{type_name}/{source}/": seq
                for source, seqs in seqs_by_source.items()
                for type_name, seq in seqs.items()
            }
            self._cursor.set_initial_seqs(status.daemon or "", initial_seqs)

    def handle_removed_source(self, status: Status) -> Iterator[AnyEvent]:
        """Yield the undelivered events of a removed source. It sends no status, so the caller synthesises `status`."""
        self._removed_seqs[status.daemon or "", status.source] = status.seqs
        yield from self._handle_status_seqs(status)

    def _handle_status_seqs(self, status: Status) -> Iterator[AnyEvent]:
        """Yield the undelivered events up to `status.seqs`."""
        daemon = status.daemon or ""
        self._statuses[daemon, status.source] = status
        for type_name in self._types:
            topic = f"{type_name}/{status.source}/"
            last_seq = status.seqs.get(type_name, 0)
            if self._get_or_initialize_seq(status, topic, last_seq) > last_seq:
                self._cursor.set_seq(daemon, topic, last_seq)  # The daemon lost history, and reuses seqs.
        for type_name in self._types:
            yield from self._deliver_until(daemon, status.source, type_name, status.seqs.get(type_name, 0))

    def _get_position(self, event: AnyEvent) -> DaemonPosition:
        initial_position = DaemonPosition(0.0, initial_seqs={}) if self._from_start else DaemonPosition(event.time)
        return self._cursor.positions.setdefault(event.daemon or "", initial_position)

    def _get_or_initialize_seq(self, event: AnyEvent, topic: str, current_seq: int) -> int:
        """Return the cursor's `seq` for `topic`. A new topic starts at its initial seq, at most `current_seq`."""
        position = self._get_position(event)
        if topic not in position.seqs:
            initial_seq = current_seq if position.initial_seqs is None else position.initial_seqs.get(topic, 0)
            # An event that was queued before the catalogue was fetched has a lower seq, and is delivered too.
            self._cursor.set_seq(event.daemon or "", topic, min(current_seq, initial_seq))
        return position.seqs[topic]

    def _deliver_until(self, daemon: str, source: str, type_name: str, last_seq: int) -> Iterator[AnyEvent]:
        """Yield one topic's events up to `last_seq`, from the buffer or by replay. Log and skip unrecoverable ones."""
        topic = f"{type_name}/{source}/"
        position = self._cursor.positions[daemon]
        buffer = self._reorder_buffers[daemon, topic]
        while (next_seq := position.seqs[topic] + 1) <= last_seq:
            if next_seq in buffer:
                yield buffer.pop(next_seq)
                self._cursor.set_seq(daemon, topic, next_seq)
                continue
            if (status := self._statuses.get((daemon, source))) is None:
                return  # Wait for a status, which has the replay endpoint.
            replayed_events = self._fetch_events(status, type_name, next_seq - 1)
            self._failure_counts[daemon] = self._failure_counts[daemon] + 1 if replayed_events is None else 0
            if 0 < self._failure_counts[daemon] < MAX_FAILURE_COUNT:
                return
            buffer.update((event.seq, event) for event in replayed_events or () if next_seq <= event.seq <= last_seq)
            # Another endpoint of the same daemon may have moved the cursor past some buffered events.
            if (next_available_seq := min([last_seq + 1, *(seq for seq in buffer if seq >= next_seq)])) > next_seq:
                reason = f"no reply from {status.replay}" if replayed_events is None else "not in the history"
                log.warning("cannot recover %s seq %d to %d: %s", topic, next_seq, next_available_seq - 1, reason)
                self._cursor.set_seq(daemon, topic, next_available_seq - 1)
