"""The current state of a source, folded from its events."""

from streamgenre.events import AnyEvent, Change, Kind, Status, Title


class SourceState:
    """A source's latest status, its title, and the labels of its open segment.

    The labels come from the latest status or change event, and `title` also from the latest title event, so they can
    be newer than the same fields of `status`.
    """

    def __init__(self, status: Status) -> None:
        self.status = status
        self.stream_title: str | None = None
        self._track_title: str | None = None
        self.apply_event(status)

    @property
    def title(self) -> str | None:
        """The recognized track's title, or else the stream's."""
        return self._track_title or self.stream_title

    def apply_event(self, event: AnyEvent) -> None:
        """Update the state from a status, change or title event. Ignore the other event types."""
        if isinstance(event, Status):
            self.status = event
            self._track_title = event.title if event.track_id and event.title != self.stream_title else None
            if not self._track_title:
                self.stream_title = event.title
        elif isinstance(event, Change):
            self._track_title = event.title
        elif isinstance(event, Title):
            self.stream_title = event.title or None
        if isinstance(event, Status | Change):
            self.kind: Kind | None = event.kind
            self.genres: list[str] = event.genres
            self.confidence: float | None = event.confidence
            self.track_id: int | None = event.track_id
            self.category: str | None = event.category
