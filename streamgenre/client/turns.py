"""`turns`: one event when a source begins to play a genre, and one when it stops."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from streamgenre.client.connection import Names, PathLike
from streamgenre.client.filter import EventFilter
from streamgenre.client.replay import Cursor
from streamgenre.client.subscription import PollingIterator, Subscription, receive_events
from streamgenre.events import AnyEvent, Change, Status, Turn, Window
from streamgenre.kinds import NON_MUSIC_CATEGORIES
from streamgenre.network import DEFAULT_ENDPOINT

DEFAULT_HOLD_S = 10.0
CHANGE_LATENCY_S = 4.0
"""A change event arrives about this long after its `start`, so the most recent seconds are still undecided."""


class TurnDetector:
    """Debounces the genres of one source. A genre begins after `hold_s` of presence, and ends after as long absent."""

    def __init__(self, hold_s: float) -> None:
        self._hold_s = hold_s
        self._active_genres: set[str] = set()
        """The genres whose latest turn was `began`."""
        self._pending_since: dict[str, float] = {}
        """For each genre that is about to begin or end, the stream position in seconds at which it changed."""
        self._position_s = 0.0
        self._is_initialized = False
        self._seq = 0

    def handle_event(self, event: AnyEvent) -> Iterator[Turn]:
        if isinstance(event, Change):
            yield from self._emit_due_turns(event, event.start)
            self._update_pending(event)
            yield from self._emit_due_turns(event, event.at)
        elif isinstance(event, Window):
            if event.end < self._position_s:  # The source was reopened, and its position restarted at 0.
                self._pending_since = dict.fromkeys(self._pending_since, event.end)
            self._position_s = event.end
            yield from self._emit_due_turns(event, event.end - CHANGE_LATENCY_S)
        elif isinstance(event, Status):
            yield from self._handle_status(event)

    def _handle_status(self, status: Status) -> Iterator[Turn]:
        is_long_outage = status.state == "lost" and status.time - status.since >= self._hold_s
        if is_long_outage or (status.state == "ended" and status.ending != "stopped"):
            self._pending_since.clear()
            for genre in sorted(self._active_genres):
                yield self._toggle_genre(status, genre)
        elif not self._is_initialized:
            for genre in status.genres:
                yield self._toggle_genre(status, genre)
        self._is_initialized = True

    def _update_pending(self, change: Change) -> None:
        self._is_initialized = True
        if change.kind == "music" and not change.genres and change.category not in NON_MUSIC_CATEGORIES:
            # Music with no genre neither begins nor ends one.
            self._pending_since = {
                genre: since for genre, since in self._pending_since.items() if genre in self._active_genres
            }
            return
        changed_genres = self._active_genres.symmetric_difference(change.genres)
        self._pending_since = {genre: self._pending_since.get(genre, change.start) for genre in changed_genres}

    def _emit_due_turns(self, event: AnyEvent, position_s: float) -> Iterator[Turn]:
        """Yield a turn for each pending genre whose hold has expired at `position_s`, ended genres first."""
        for genre in sorted(self._pending_since, key=lambda genre: (genre not in self._active_genres, genre)):
            if position_s > self._pending_since[genre] + self._hold_s:
                del self._pending_since[genre]
                yield self._toggle_genre(event, genre)

    def _toggle_genre(self, cause: AnyEvent, genre: str) -> Turn:
        self._active_genres ^= {genre}
        self._seq += 1
        state: Literal["began", "ended"] = "began" if genre in self._active_genres else "ended"
        return Turn(source=cause.source, daemon=cause.daemon, time=cause.time, seq=self._seq, genre=genre, state=state)


def turns(
    endpoint: Names = DEFAULT_ENDPOINT,
    *,
    sources: Names = (),
    genres: Names = (),
    hold_s: float = DEFAULT_HOLD_S,
    timeout_s: float | None = None,
    server_key: PathLike = None,
    client_key: PathLike = None,
) -> Subscription[Turn]:
    """Iterate over the `Turn` events that mark when a genre begins or ends on a source.

    A genre that is already playing at the time of subscription produces a "began" turn immediately.

    Args:
        endpoint: A daemon's ZeroMQ endpoint, or a list of them. `HOST:PORT` means TCP. Default: tcp://127.0.0.1:5556.
        sources: A source name or a list of names. Default: all sources.
        genres: A genre or a list of genres, in any spelling. Default: all genres.
        hold_s: Seconds for which a genre must be present to begin, or absent to end. Default: 10.
        timeout_s: Seconds without a turn after which the iteration ends. Default: None, for no timeout.
        server_key: The path of the daemon's public CURVE key. Default: None, for no encryption.
        client_key: The path of this client's secret CURVE key, required with `server_key`. Default: None.
    """
    event_filter = EventFilter(sources, genres)
    events = receive_events(
        endpoint, event_filter, ("window", "change", "status"), Cursor(None), False, server_key, client_key
    )
    return Subscription(_detect_turns(events, event_filter, hold_s), timeout_s)


def _detect_turns(events: PollingIterator[AnyEvent], event_filter: EventFilter, hold_s: float) -> PollingIterator[Turn]:
    detectors: dict[tuple[str | None, str], TurnDetector] = defaultdict(lambda: TurnDetector(hold_s))
    with closing(events):
        for event in events:
            for turn in detectors[event.daemon, event.source].handle_event(event) if event else ():
                if event_filter.has_any_genre([turn.genre]):
                    yield turn
            yield None
