"""The kinds and categories of span that the history stores."""

from streamgenre.errors import ConfigError
from streamgenre.genres import normalize_label

SEGMENT_KINDS = ("music", "speech", "noise", "silence", "dead_air")
SPAN_KINDS = (*SEGMENT_KINDS, "outage")

NON_AIRTIME_KINDS = ("dead_air", "outage")

CATEGORIES = ("song", "advert", "jingle")
NON_MUSIC_CATEGORIES = ("advert", "jingle")
"""These count neither as songs nor as music, whatever their kind."""


def parse_kind(text: str, kinds: tuple[str, ...] = SPAN_KINDS, field_name: str = "kind") -> str:
    """Return the member of `kinds` that `text` spells, or raise ConfigError."""
    for kind in kinds:
        if normalize_label(kind) == normalize_label(text):
            return kind
    raise ConfigError(f"the {field_name} {text!r} is not one of {', '.join(kinds)}")


def parse_category(text: str) -> str:
    return parse_kind(text, CATEGORIES, "category")
