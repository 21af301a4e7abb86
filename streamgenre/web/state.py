"""The live state behind the page, the API and the metrics. Events are applied on the server's thread only."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence

import msgspec

from streamgenre.events import AnyEvent, Change, Kind, Segment, Status, Window
from streamgenre.sinks.base import DaemonHealth
from streamgenre.source_state import SourceState

MAX_SCORE_WINDOW_COUNT = 300
MAX_OPEN_SEGMENT_COUNT = 32
"""One open segment can hold a whole advert break, with a change for each recognized track."""
MATCH_TOLERANCE_S = 5.0
"""The start or end of a recognized track can precede the model's boundary by this much."""


class PlayingState(msgspec.Struct):
    """The labels of the open segment, from the latest change or status event."""

    kind: Kind
    genres: list[str]
    confidence: float | None
    track_id: int | None
    category: str | None


class LiveSourceState(SourceState):
    """A source's state, extended with its recent windows and open segments."""

    def __init__(self, name: str) -> None:
        super().__init__(Status(source=name, state="connecting", since=time.time()))
        self.open_changes: list[Change] = []
        """The change event that started each segment that is not final yet."""
        self.latest_window: Window | None = None
        """None while no audio is arriving."""
        self.score_labels: list[str] = []
        self.score_history: deque[tuple[float, bytes]] = deque(maxlen=MAX_SCORE_WINDOW_COUNT)
        """Each recent window's timestamp and scores: one byte per item of `score_labels`, in percent."""
        self.segment_counts: Counter[str] = Counter()
        """The number of closed segments of each kind."""
        self.timeline_revision = time.time()
        """The timestamp of the last change to the timeline. A browser refetches the timeline when it changes."""

    @property
    def playing(self) -> PlayingState | None:
        if not self.kind:
            return None
        return PlayingState(self.kind, self.genres, self.confidence, self.track_id, self.category)

    def apply_event(self, event: AnyEvent) -> None:
        if isinstance(event, Window):
            self._apply_window(event)
            return
        previous_status = self.status
        super().apply_event(event)
        if isinstance(event, Status):
            self._apply_status_transition(previous_status, event)
        elif isinstance(event, Change):
            earlier_changes = [change for change in self.open_changes if change.start < event.start]
            self.open_changes = [*earlier_changes, event][-MAX_OPEN_SEGMENT_COUNT:]
            self.timeline_revision = event.time
        elif isinstance(event, Segment):
            self._drop_closed_changes(event)
            self.segment_counts[event.kind] += 1
            self.timeline_revision = event.time

    def _drop_closed_changes(self, segment: Segment) -> None:
        """Drop the changes before the end of `segment`, except one whose item continues without a further change."""
        earlier_changes = [change for change in self.open_changes if change.start < segment.end]
        self.open_changes = self.open_changes[len(earlier_changes) :]
        next_start = self.open_changes[0].start if self.open_changes else math.inf
        if earlier_changes and next_start > segment.end + MATCH_TOLERANCE_S:
            change = earlier_changes[-1]
            if change.track_id or change.start > max(segment.start, segment.end - MATCH_TOLERANCE_S):
                self.open_changes.insert(0, change)

    def _apply_window(self, window: Window) -> None:
        labels = list(window.scores)
        if labels != self.score_labels:
            self.score_labels = labels
            self.score_history.clear()
        self.score_history.append((window.time, bytes([int(100 * score + 0.5) for score in window.scores.values()])))
        self.latest_window = window

    def _apply_status_transition(self, old: Status, new: Status) -> None:
        if (new.state, new.outage_s, new.dropped_s) != (old.state, old.outage_s, old.dropped_s):
            self.timeline_revision = new.time
        is_dropping_audio = new.dropped_s > old.dropped_s and not new.kind
        if new.state not in ("live", "dead_air") or is_dropping_audio:
            self.kind = None
            self.latest_window = None
            self.open_changes = []


class LiveState:
    """The state of every configured source, and the daemon's health."""

    def __init__(self, source_names: Iterable[str]) -> None:
        self.health = DaemonHealth()
        self.sources: dict[str, LiveSourceState] = {}
        self.set_sources(source_names)

    def set_sources(self, source_names: Iterable[str]) -> None:
        """Track exactly `source_names`. A new source is listed immediately, before its first event."""
        self.sources = {name: self.sources.get(name) or LiveSourceState(name) for name in source_names}

    def apply_events(self, events: Sequence[AnyEvent]) -> None:
        for event in events:
            if source := self.sources.get(event.source):
                source.apply_event(event)
