"""Tracks the state of each source in the main process."""

import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from streamgenre.daemon.announcer import LABEL_FIELDS, TrackAnnouncer
from streamgenre.daemon.messages import ResumeState, SourceUpdate, StreamPosition
from streamgenre.daemon.sequencer import EventSequencer, estimate_plays
from streamgenre.daemon.source_processor import SUSPENDED_DETAIL
from streamgenre.events import REPLAYED_TYPES, Ending, Segment, Status, Window
from streamgenre.history.schema import Span
from streamgenre.history.writer import HistoryWriter
from streamgenre.source_state import SourceState

STATE_LOG_INTERVAL_S = 60.0
log = logging.getLogger(__name__)


class Checkpoint:
    """A source's latest drafts of its open segments, and the position of its latest labelled second."""

    def __init__(self, position: StreamPosition) -> None:
        self.drafts: list[Segment] = []
        self.position = position

    def close_drafts(self) -> list[Segment]:
        """Remove and return the drafts, with the last one extended to `position`."""
        segments = self.drafts
        self.drafts = []
        if segments:
            end_time = max(self.position.analyzed_until, segments[-1].end_time or 0)
            segments[-1] = replace(segments[-1], end=self.position.position_s, end_time=end_time)
            self.position = self.position._replace(counted_until=end_time, open_from=end_time)
        return segments


class StateLogger:
    """Logs one source's state changes. Each state is rate-limited, so that a flapping source cannot flood the log."""

    def __init__(self) -> None:
        self._next_log_times: dict[str, float] = {}
        self._last_state = ""

    def log_status(self, status: Status) -> None:
        now = time.monotonic()
        is_same_state = status.state == self._last_state
        self._last_state = status.state
        if is_same_state and status.detail in ("", SUSPENDED_DETAIL):  # Workers log suspensions as a total.
            return
        if status.state == "connecting" or now < self._next_log_times.get(status.state, 0):
            return
        self._next_log_times[status.state] = now + STATE_LOG_INTERVAL_S
        is_warning = status.detail and status.ending not in ("stopped", "removed")
        message = ": ".join(filter(None, [status.source, status.state, status.detail]))
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", message)


class _TrackedSource(SourceState):
    """A source's current state, with what the main process needs to take over from its worker."""

    def __init__(self, source: str, position: StreamPosition, announcer: TrackAnnouncer) -> None:
        super().__init__(Status(source=source, state="connecting"))
        self.checkpoint = Checkpoint(position)
        self.announcer = announcer
        self.confirmed_dropped_s = 0.0
        """`dropped_s` when audio was last labelled. During a suspension, the status adds only part of the gap."""
        self.state_logger = StateLogger()


class SourceTracker:
    """Passes worker updates to the sequencer, completes each status, and reports for workers that have terminated."""

    def __init__(self, history: HistoryWriter, sequencer: EventSequencer, replay_endpoint: str) -> None:
        self.has_failed_source = False
        """Whether a file could not be read to its end."""
        self._history = history
        self._sequencer = sequencer
        self._replay_endpoint = replay_endpoint
        self._sources: dict[str, _TrackedSource] = {}

    def _has_ended(self, source: str) -> bool:
        return source in self._sources and self._sources[source].status.state == "ended"

    def has_finished(self, source: str) -> bool:
        """Return whether `source` has finished or failed, as opposed to being stopped, removed or replaced."""
        return self._sources[source].status.ending in ("finished", "failed")

    def get_dropped_seconds(self) -> float:
        """Return the sum of `dropped_s` over all sources."""
        return sum(tracked.status.dropped_s for tracked in self._sources.values())

    def list_running_sources(self) -> list[str]:
        return [source for source in self._sources if not self._has_ended(source)]

    def register_sources(self, sources: Sequence[str], now: float, wall_offset: float) -> dict[str, ResumeState]:
        """Register `sources` before they start, and return their resume states by name. `now` is a Unix time."""
        resume_states = {}
        for source in sources:
            last_end_time = self._history.get_last_end_time(source, now) or 0.0
            position = StreamPosition(counted_until=min(last_end_time, now), open_from=now, wall_offset=wall_offset)
            if source not in self._sources or self._has_ended(source):
                self._sources[source] = _TrackedSource(source, position, TrackAnnouncer(self._history.get_track_info))
            resume_states[source] = ResumeState(position)
        return resume_states

    def record_update(self, update: SourceUpdate) -> None:
        tracked = self._sources[update.source]
        for outage in update.outages:
            self._history.set_outage(outage)
        if update.plays:
            self._history.add_plays(update.plays)
        has_window = False
        for event in tracked.announcer.merge_events(update.events, update.match_changes):
            if isinstance(event, Window):
                has_window = True
                self._sequencer.add_event(event, is_stored=False)
            elif isinstance(event, Status):
                self._publish_status(tracked, event)
            else:
                tracked.apply_event(event)
                self._sequencer.add_event(event)
        if has_window:
            tracked.confirmed_dropped_s = tracked.status.dropped_s
        checkpoint = tracked.checkpoint
        checkpoint.position = update.position or checkpoint.position
        if update.drafts is not None and (update.drafts or checkpoint.drafts):
            for draft in update.drafts:
                tracked.announcer.set_category(draft)
            checkpoint.drafts = update.drafts
            self._history.set_drafts(update.source, update.drafts)
        if update.shift_back_to is not None:
            self._history.shift_spans_back(update.source, update.shift_back_to)

    def _publish_status(self, tracked: _TrackedSource, status: Status) -> None:
        """Add the fields that a new subscriber needs, and queue `status`. Store it unless it is only a heartbeat."""
        previous = tracked.status
        has_changed = (status.state, status.detail, status.since) != (previous.state, previous.detail, previous.since)
        status.title = status.title or tracked.stream_title
        status.seqs = {name: self._sequencer.get_latest_seq(f"{name}/{status.source}/") for name in REPLAYED_TYPES}
        status.replay = self._replay_endpoint
        tracked.apply_event(status)
        self._sequencer.add_event(status, is_stored=has_changed)
        if has_changed:
            tracked.state_logger.log_status(status)
        if status.ending == "failed":
            self.has_failed_source = True
        elif status.ending == "removed":
            tracked.stream_title = None

    def republish_statuses(self) -> None:
        """Publish every source's status again, for a new subscriber."""
        for tracked in self._sources.values():
            if tracked.status.seq and tracked.status.ending != "removed":
                labels = {name: getattr(tracked, name) for name in LABEL_FIELDS}
                self._publish_status(tracked, replace(tracked.status, time=0.0, **labels))

    def mark_lost(self, source: str, cause: str, now: float) -> ResumeState:
        """Report `source` as lost because its worker terminated, and return the resume state for the next worker."""
        self._force_state(source, state="lost", ending=None, detail=cause, since=now)
        tracked = self._sources[source]
        return ResumeState(tracked.checkpoint.position, replace(tracked.status, time=0.0, title=None))

    def mark_ended(self, source: str, ending: Ending, detail: str, now: float) -> None:
        """End a source that has no worker to end it."""
        self._force_state(source, state="ended", ending=ending, detail=detail, since=now)

    def stop_live_source(self, source: str, now: float) -> None:
        """End a live source that its worker did not end in time. Its audio since the last update counts as dropped."""
        tracked = self._sources[source]
        status, checkpoint = tracked.status, tracked.checkpoint
        is_on_air = status.state in ("live", "dead_air")
        gap_s = now - max(checkpoint.position.analyzed_until, status.since) if is_on_air else 0.0
        dropped_s = round(max(status.dropped_s, tracked.confirmed_dropped_s + gap_s), 3)
        self._force_state(source, state="ended", ending="stopped", detail="stopped", since=now, dropped_s=dropped_s)
        if is_on_air and now > checkpoint.position.open_from:
            self._history.set_outage(Span(source, checkpoint.position.open_from, round(now, 3), "outage"))

    def _force_state(self, source: str, **changes: object) -> None:
        """Close the open segments of `source` at its checkpoint, and publish its status with `changes` applied."""
        tracked = self._sources[source]
        if tracked.status.state == changes["state"]:
            del changes["since"]
        audio_s = round(tracked.checkpoint.position.audio_s, 3)
        labels: dict[str, object] = dict.fromkeys(LABEL_FIELDS) | {"genres": []}
        status = replace(tracked.status, time=0.0, audio_s=audio_s, **labels, **changes)
        segments = tracked.checkpoint.close_drafts()
        if segments:
            self._history.set_drafts(source, [])
        self.record_update(SourceUpdate(source, [*segments, status], plays=estimate_plays(segments)))
