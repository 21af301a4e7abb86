"""Combines a source's live matches with the model's labels, for its change and status events. It does no I/O."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from streamgenre.daemon.messages import MatchChange
from streamgenre.events import KINDS, AnyEvent, Change, Segment, Status, Window
from streamgenre.history.track_labels import TrackInfo
from streamgenre.kinds import NON_MUSIC_CATEGORIES

BOUNDARY_TOLERANCE_S = 5.0
"""A match and a segment that start this close together are one item."""
HOLD_S = 12.0
"""After its match ends, a track stays announced for this long unless the model or another match announces an item."""
LABEL_FIELDS = ("kind", "genres", "confidence", "track_id", "category", "title")


def _get_identity(change: Change) -> tuple[object, ...]:
    return change.kind, change.genres[:1], change.track_id, change.category, change.title


class TrackAnnouncer:
    """While a track is matched, replaces the model's labels by the track's, and withholds the model's changes."""

    def __init__(self, get_track_info: Callable[[int], TrackInfo | None]) -> None:
        self._get_track_info = get_track_info
        self.reset_state()

    def reset_state(self) -> None:
        """Forget the current run of audio."""
        self._model_change: Change | None = None
        """The model's latest change, with the labels of its latest status."""
        self._announced: Change | None = None
        self._track_id: int | None = None
        self._track_info: TrackInfo | None = None
        self._match_start = 0.0
        self._match_end: float | None = None
        """Set once the match of `_track_id` has ended, while the track is still announced."""
        self._released_at = 0.0
        """The end of the last announced track. A change with an earlier start would replace that track's."""
        self._position_s = 0.0

    def merge_events(self, events: Sequence[AnyEvent], match_changes: Sequence[MatchChange]) -> Iterator[AnyEvent]:
        """Yield the events to publish for one update of a worker."""
        pending = deque(match_changes)
        for event in events:
            if isinstance(event, Window | Change):
                position_s = event.end if isinstance(event, Window) else event.at
                while pending and pending[0].at <= position_s:
                    yield from self._apply_match_change(pending.popleft())
                self._position_s = position_s
            elif isinstance(event, Status) and event.state not in ("live", "dead_air"):
                while pending and (pending[0].track_id is None or pending[0].at <= self._position_s + 1):
                    if (match_change := pending.popleft()).track_id:
                        yield from self._apply_match_change(match_change)
                self.reset_state()
            yield from self._handle_event(event)
        for match_change in pending:
            yield from self._apply_match_change(match_change)

    def set_category(self, segment: Segment) -> None:
        if segment.track_id and (track_info := self._get_track_info(segment.track_id)):
            segment.category = track_info.category

    def _handle_event(self, event: AnyEvent) -> Iterator[AnyEvent]:
        if isinstance(event, Change):
            yield from self._handle_model_change(event)
            return
        if isinstance(event, Status):
            yield from self._complete_status(event)
        elif isinstance(event, Segment):
            self.set_category(event)
        yield event
        if isinstance(event, Window) and self._match_end is not None and event.end >= self._match_end + HOLD_S:
            yield from self._release_track()

    def _handle_model_change(self, change: Change) -> Iterator[Change]:
        is_revision = bool(self._model_change and change.start <= self._model_change.start)
        self._model_change = replace(change)
        if self._track_id is None:
            yield self._build_change(max(change.start, self._released_at))
        elif self._match_end is None:
            yield from self._revise_change()
        elif not is_revision:
            yield from self._release_track()

    def _complete_status(self, status: Status) -> Iterator[Change]:
        """Give `status` the track's labels. Yield a change if a correction has altered them."""
        if self._model_change and status.kind == self._model_change.kind:
            self._model_change.genres, self._model_change.confidence = status.genres, status.confidence
        if self._track_id is None or not self._announced:
            return
        if self._match_end is None:
            track_info = self._get_track_info(self._track_id)
            # Another source's play can shift the pooled genres, which is no reason for a change in mid-song.
            if track_info and (not self._track_info or track_info.is_corrected or self._track_info.is_corrected):
                self._track_info = track_info
                yield from self._revise_change()
        for name in LABEL_FIELDS:
            setattr(status, name, getattr(self._announced, name))

    def _apply_match_change(self, match_change: MatchChange) -> Iterator[Change]:
        self._position_s = max(self._position_s, match_change.at)
        if match_change.track_id:
            yield from self._begin_match(match_change.track_id, match_change.start)
        elif self._track_id and self._model_change and self._announced:
            self._match_end = match_change.start
            has_next_item = self._model_change.start > max(
                self._match_end - HOLD_S, self._match_start + BOUNDARY_TOLERANCE_S
            )
            if has_next_item or self._model_change.kind != self._announced.kind:
                yield from self._release_track()
        else:
            self._track_id = self._track_info = None

    def _begin_match(self, track_id: int, start: float) -> Iterator[Change]:
        is_resumed = track_id == self._track_id and not (self._track_info and self._track_info.category == "jingle")
        self._match_end = None
        if is_resumed:
            return
        self._track_id, self._match_start = track_id, start
        self._track_info = self._get_track_info(track_id)
        if previous := self._announced:
            is_same_item = previous.track_id is None and start < previous.start + BOUNDARY_TOLERANCE_S
            start = previous.start if is_same_item else max(start, round(previous.start + 1, 3))
        if self._model_change:
            yield self._build_change(min(start, self._position_s))

    def _release_track(self) -> Iterator[Change]:
        """Announce the model's labels from the end of the match."""
        assert self._model_change and self._announced and self._match_end is not None
        start, end = self._model_change.start, self._match_end
        if start < end - BOUNDARY_TOLERANCE_S or start <= self._announced.start:
            start = max(end, round(self._announced.start + 1, 3))
        self._track_id = self._track_info = self._match_end = None
        self._released_at = min(start, self._position_s)
        yield self._build_change(self._released_at)

    def _revise_change(self) -> Iterator[Change]:
        previous = self._announced
        change = self._build_change(previous.start if previous else self._match_start)
        if not previous or _get_identity(change) != _get_identity(previous):
            yield change

    def _build_change(self, start: float) -> Change:
        """Return a change from the stream position `start` with the current labels, and record it as announced."""
        model_change = self._model_change
        assert model_change
        change = replace(model_change, start=start, at=self._position_s, track_id=self._track_id, time=0.0)
        if model_change.start_time is not None:
            change.start_time = round(model_change.start_time + start - model_change.start, 3)
        if track_info := self._track_info:
            change.category, change.title = track_info.category, track_info.title
            if kind := next((kind for kind in KINDS if kind == track_info.kind), None):
                change.kind, change.genres, change.confidence = kind, list(track_info.genres), track_info.confidence
            if track_info.category in NON_MUSIC_CATEGORIES:
                change.genres, change.confidence = [], None
        self._announced = change
        return change
