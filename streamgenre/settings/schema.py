"""The keys of the settings file, with their types, ranges and defaults."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from streamgenre.errors import ConfigError
from streamgenre.events import AlertRule
from streamgenre.kinds import parse_category, parse_kind
from streamgenre.network import DEFAULT_ENDPOINT
from streamgenre.periods import DayPart
from streamgenre.pipeline.options import Options
from streamgenre.sources.base import DEFAULT_STALL_S, SourceSettings
from streamgenre.text import to_printable
from streamgenre.times import parse_zone

QUOTA_KINDS = ("music", "speech", "noise", "silence")
RELOADABLE_KEYS = (
    "sources",
    "model",
    "analysis",
    "dead_air_s",
    "retention_days",
    "excerpts_mb",
    "alerts",
    "quotas",
    "mqtt",
)
"""The keys that SIGHUP applies. The others need a restart."""

_TopicPrefix = Annotated[str, Meta(pattern=r"^[\w.-]+(/[\w.-]+)*\Z", max_length=200)]


class _Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A TOML table, in which an unknown key is an error."""


class Quota(_Table, frozen=True, kw_only=True):
    """A limit on the share of some genres, a kind or a category, which applies to each source in each period."""

    name: str
    sources: tuple[str, ...] = ()
    """Empty means all sources."""
    genre: str | tuple[str, ...] | None = None
    kind: str | None = None
    category: str | None = None
    of: str = "airtime"
    at_least: float | None = None
    at_most: float | None = None
    days: str | None = None
    hours: str | None = None
    per: Literal["hour", "day", "week", "month"] = "week"
    tz: str | None = None

    def __post_init__(self) -> None:
        try:
            self._validate_fields()
        except ConfigError as error:
            raise ConfigError(f"the quota {self.name!r}: {error}") from None

    def _validate_fields(self) -> None:
        if not self.name.strip() or to_printable(self.name) != self.name:
            raise ConfigError("name must be one line of text")
        self._validate_subject()
        if self.at_least is None and self.at_most is None:
            raise ConfigError("set at_least or at_most")
        min_share, max_share = self.share_range
        if not (0 <= min_share <= 1 and 0 <= max_share <= 1):
            raise ConfigError("at_least and at_most must be shares from 0 to 1, such as 0.3 for 30%")
        if min_share > max_share:
            raise ConfigError("at_least is above at_most")
        DayPart.parse(self.days, self.hours)
        parse_zone(self.tz)

    def _validate_subject(self) -> None:
        if [bool(self.genre), bool(self.kind), bool(self.category)].count(True) != 1:
            raise ConfigError("set exactly one of genre, kind and category")
        if not all(genre and to_printable(genre) == genre for genre in self.genres):
            raise ConfigError("each genre must be one line of text")
        if self.kind:
            parse_kind(self.kind, QUOTA_KINDS)
        if self.category:
            parse_category(self.category)
        if self.of not in ("airtime", "music"):
            raise ConfigError(f'of must be "airtime" or "music", not {self.of!r}')
        if self.of == "music" and not self.genre:
            raise ConfigError('of = "music" applies only to a genre')

    @property
    def genres(self) -> tuple[str, ...]:
        names = (self.genre,) if isinstance(self.genre, str) and self.genre else self.genre or ()
        return tuple(dict.fromkeys(name.strip() for name in names))

    @property
    def subject(self) -> str:
        """What the quota limits, such as "jazz and blues"."""
        *first_names, last_name = self.genres or (self.kind or self.category or "",)
        return f"{', '.join(first_names)} and {last_name}" if first_names else last_name

    @property
    def share_range(self) -> tuple[float, float]:
        """The minimum and maximum share, from 0 to 1."""
        return self.at_least or 0.0, 1.0 if self.at_most is None else self.at_most

    @property
    def day_part(self) -> DayPart:
        return DayPart.parse(self.days, self.hours)

    @property
    def description(self) -> str:
        """The quota as text, such as "jazz at least 30%"."""
        limits = {"at least": self.at_least, "at most": self.at_most}
        clauses = [f"{bound} {100 * limit:g}%" for bound, limit in limits.items() if limit is not None]
        return f"{self.subject} {' and '.join(clauses)}{' of music' if self.of == 'music' else ''}"


class Source(_Table, frozen=True, kw_only=True):
    """One `[[sources]]` table: a stream, device or file to label."""

    location: Annotated[str, Meta(min_length=1)]
    name: str = ""
    title_encoding: str | None = None
    stall_s: Annotated[float, Meta(ge=1, le=600)] = DEFAULT_STALL_S
    user_agent: str | None = None
    headers: dict[str, str] = {}
    silence_db: Annotated[float, Meta(ge=-110, le=0)] | None = None
    dead_air_s: Annotated[int, Meta(ge=1, le=3600)] | None = None
    excerpts: bool | None = None
    tracks: bool | None = None

    def __hash__(self) -> int:
        return hash((self.name, self.location))

    def create_source_settings(self) -> SourceSettings:
        """Return the settings that `open_source` takes. Raise ConfigError if one is invalid."""
        return SourceSettings(self.stall_s, self.title_encoding, self.user_agent, self.headers)


class CurveSettings(_Table, frozen=True, kw_only=True):
    """The `[curve]` table: the daemon's secret key file, and the directory of the subscribers' public keys."""

    secret_key: str
    clients: str


class AlertSettings(_Table, frozen=True, kw_only=True):
    """One `[[alerts]]` table: the rules and sources that it covers, its delay, and its notification URLs."""

    on: Annotated[tuple[AlertRule, ...], Meta(min_length=1)] = ("dead_air", "lost", "quota")
    after_s: Annotated[float, Meta(ge=0, le=31 * 86400)] = 60.0
    sources: tuple[str, ...] = ()
    notify: Annotated[tuple[str, ...], Meta(max_length=50)] = ()

    def applies_to(self, source: str, rule: str) -> bool:
        return rule in self.on and (not self.sources or source in self.sources)


class MqttSettings(_Table, frozen=True, kw_only=True):
    """The `[mqtt]` table: the broker's URL and the topic prefixes."""

    url: str
    prefix: _TopicPrefix = "streamgenre"
    discovery: bool = True
    discovery_prefix: _TopicPrefix = "homeassistant"
    ca_file: str | None = None


class Config(_Table, frozen=True, kw_only=True):
    """All the settings."""

    sources: tuple[Source, ...] = ()
    model: str | None = None
    analysis: Options = msgspec.field(default_factory=Options)
    dead_air_s: Annotated[int, Meta(ge=1, le=3600)] = 15
    """An alias of `analysis.dead_air_s`, to which `read_settings` copies it."""
    state_dir: str | None = None
    retention_days: Annotated[float, Meta(gt=0)] | None = None
    excerpts_mb: Annotated[float, Meta(ge=0)] = 1000
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    bind: str = DEFAULT_ENDPOINT
    replay_bind: str | None = None
    curve: CurveSettings | None = None
    public_events: bool = False
    http: str = "127.0.0.1:8556"
    http_token: str | None = None
    http_hosts: tuple[str, ...] = ()
    public_http: bool = False
    alerts: Annotated[tuple[AlertSettings, ...], Meta(max_length=200)] = ()
    quotas: Annotated[tuple[Quota, ...], Meta(max_length=200)] = ()
    mqtt: MqttSettings | None = None

    def get_source_options(self, source: Source) -> Options:
        """Return the analysis options, with the overrides of `source` applied."""
        overrides = {"silence_db": source.silence_db, "dead_air_s": source.dead_air_s}
        return replace(self.analysis, **{name: value for name, value in overrides.items() if value is not None})
