"""The event classes and their serialisation. docs/events.md describes the wire format.

A stream position is in seconds since the source was opened, counted from samples. A Unix time is in seconds.
"""

import json
from typing import Any, Literal, get_args

import msgspec

from streamgenre.text import replace_surrogates

Kind = Literal["music", "speech", "noise", "silence"]
State = Literal["connecting", "live", "dead_air", "lost", "ended"]
DeadAir = Literal["silence", "hiss", "hum", "tone", "loop"]
Ending = Literal["finished", "failed", "stopped", "removed"]
AlertRule = Literal["dead_air", "lost", "quota"]
KINDS: tuple[Kind, ...] = get_args(Kind)
EVENT_TYPES = ("window", "change", "segment", "title", "status", "alert")
REPLAYED_TYPES = ("title", "segment", "change", "alert")
"""The types for which the history stores every event, so that a subscriber can replay any `seq`."""


class Event(msgspec.Struct, kw_only=True, tag_field="type", tag=str.lower):
    """The base class of all events.

    Attributes:
        v: The version of the event format. Default: 1.
        source: The source's name. Default: "".
        seq: The sequence number within `topic`, from 1. Default: 0, for not yet numbered.
        time: The Unix time at which the event was created. Default: 0.
        daemon: The ID of the daemon's state directory, which scopes `seq`. Default: None, as outside the daemon.
    """

    v: int = 1
    source: str = ""
    seq: int = 0
    time: float = 0.0
    daemon: str | None = None

    def __post_init__(self) -> None:
        """Replace lone surrogates in every text field, since UTF-8 cannot encode them.

        Unpickling calls this too, so it also covers the fields that a worker process assigns after construction.
        """
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if type(value) is str and not value.isascii():
                setattr(self, name, replace_surrogates(value))

    @property
    def type(self) -> str:
        """The class name in lower case, such as `segment`."""
        return str(self.__struct_config__.tag)

    @property
    def topic(self) -> str:
        """The ZeroMQ topic, `TYPE/SOURCE/`."""
        return f"{self.type}/{self.source}/"

    def to_dict(self) -> dict[str, Any]:
        """Return `type` and the fields as built-in types."""
        return dict(msgspec.to_builtins(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def to_msgpack(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Window(Event, kw_only=True):
    """The provisional labels of the last few seconds. One is emitted every second.

    Attributes:
        start: The stream position at which the window begins, in seconds.
        end: The stream position at which it ends, in seconds.
        kind: "music", "speech", "noise" or "silence".
        genres: The predicted genres, best first. Empty unless `kind` is "music".
        scores: A score from 0 to 1 for each label of the model.
        level_db: The level of the last second, in dBFS.
        dead_air: The cause of the current dead air. Default: None, for no dead air.
    """

    start: float
    end: float
    kind: Kind
    genres: list[str]
    scores: dict[str, float]
    level_db: float
    dead_air: DeadAir | None = None


class Change(Event, kw_only=True):
    """The start of the open segment or of a recognized track, or a revision of its top-1 genre.

    Attributes:
        start: The stream position at which the segment began, in seconds.
        at: The stream position at which this was decided, in seconds.
        kind: "music", "speech", "noise" or "silence".
        genres: The predicted genres, best first. Empty unless `kind` is "music".
        confidence: The probability, from 0 to 1, that the top-1 genre is correct. Default: None, for no genre.
        start_time: The Unix time at which `start` was broadcast. Default: None, as outside the daemon.
        track_id: The ID of the recognized track. Default: None, for no match, as outside the daemon.
        category: The track's category: "song", "advert" or "jingle". Default: None.
        title: The track's title. Default: None.
    """

    start: float
    at: float
    kind: Kind
    genres: list[str]
    confidence: float | None = None
    start_time: float | None = None
    track_id: int | None = None
    category: str | None = None
    title: str | None = None


class Segment(Event, kw_only=True):
    """A closed interval of audio and its final labels.

    Attributes:
        start: The stream position at which the segment begins, in seconds.
        end: The stream position at which it ends, in seconds.
        kind: "music", "speech", "noise" or "silence".
        genres: The predicted genres, best first. Empty unless `kind` is "music".
        scores: A score from 0 to 1 for each label of the model.
        confidence: The probability, from 0 to 1, that the top-1 genre is correct. Default: None, for no genre.
        title: The stream title that was current for longest in the segment. Default: None.
        model: The name of the model that labelled it.
        start_time: The Unix time at which `start` was broadcast. Default: None, as outside the daemon.
        end_time: The Unix time at which `end` was broadcast. Default: None, as outside the daemon.
        dead_air: Whether the segment is dead air. Default: False.
        detail: The cause of the dead air. Default: None, for no dead air.
        track_id: The ID of the recognized track. Default: None, for no match, as outside the daemon.
        category: The track's category: "song", "advert" or "jingle". Default: None.
    """

    start: float
    end: float
    kind: Kind
    genres: list[str]
    scores: dict[str, float]
    confidence: float | None = None
    title: str | None = None
    model: str
    start_time: float | None = None
    end_time: float | None = None
    dead_air: bool = False
    detail: DeadAir | None = None
    track_id: int | None = None
    category: str | None = None


class Title(Event, kw_only=True):
    """A change of the title in the stream's metadata.

    Attributes:
        start: The stream position at which the title changed, in seconds.
        title: The new title. Empty if the stream cleared it.
    """

    start: float
    title: str


class Status(Event, kw_only=True):
    """A source's state and counters, with its current labels for a new subscriber.

    Attributes:
        state: "connecting", "live", "dead_air", "lost" or "ended".
        detail: The reason for `state`, such as an error message or the cause of dead air. Default: "".
        ending: "finished", "failed", "stopped" or "removed" if `state` is "ended". Default: None.
        since: The Unix time at which `state` began. Default: 0.
        audio_s: Seconds of audio received in this run. Default: 0.
        outage_s: Seconds of outage in this run. Default: 0.
        dropped_s: Seconds of audio lost while connected, in this run. Default: 0.
        reconnects: The number of reconnections in this run. Default: 0.
        decode_errors: The number of decoding errors in this run. Default: 0.
        kind: The kind of the open segment. Default: None, for no open segment.
        genres: The genres of the open segment, best first. Default: empty.
        confidence: The probability, from 0 to 1, that the top-1 genre is correct. Default: None, for no genre.
        title: The recognized track's title, or else the current stream title. Default: None.
        seqs: The source's latest `seq` for each type in `REPLAYED_TYPES`. Default: empty.
        replay: The ZeroMQ endpoint that serves replay requests. Default: None.
        track_id: The ID of the recognized track. Default: None, for no match, as outside the daemon.
        category: The track's category: "song", "advert" or "jingle". Default: None.
    """

    state: State
    detail: str = ""
    ending: Ending | None = None
    since: float = 0.0
    audio_s: float = 0.0
    outage_s: float = 0.0
    dropped_s: float = 0.0
    reconnects: int = 0
    decode_errors: int = 0
    kind: Kind | None = None
    genres: list[str] = []
    confidence: float | None = None
    title: str | None = None
    seqs: dict[str, int] = {}
    replay: str | None = None
    track_id: int | None = None
    category: str | None = None


class Alert(Event, kw_only=True):
    """An alert rule was raised or cleared for a source.

    Attributes:
        rule: "dead_air", "lost" or "quota".
        state: "raised" or "cleared".
        detail: The reason, as text. Default: "".
        quota: The quota's name if `rule` is "quota". Default: None.
        after_s: The delay of the `[[alerts]]` table, in seconds. With `source`, `rule` and `quota`, it pairs a
            cleared alert with the raised one. Default: 0.
    """

    rule: AlertRule
    state: Literal["raised", "cleared"]
    detail: str = ""
    quota: str | None = None
    after_s: float = 0.0


class Turn(Event, kw_only=True):
    """A genre began or ended on a source. The subscriber derives turns; the daemon does not publish them.

    Attributes:
        genre: The genre's label.
        state: "began" or "ended".
    """

    genre: str
    state: Literal["began", "ended"]


AnyEvent = Window | Change | Segment | Title | Status | Alert
_MSGPACK_DECODER = msgspec.msgpack.Decoder(AnyEvent)


def event_from_dict(fields: object) -> AnyEvent:
    """Convert the result of `to_dict` to an event. Raise ValueError if `fields` is not a valid event."""
    event: AnyEvent = msgspec.convert(fields, AnyEvent)
    return event


def unpack_event(body: bytes) -> AnyEvent:
    """Decode a MessagePack event. Raise ValueError if `body` is invalid, or RecursionError if it nests too deeply."""
    event: AnyEvent = _MSGPACK_DECODER.decode(body)
    return event
