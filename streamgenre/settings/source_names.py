"""Assigns each source a unique name that contains no credentials from its URL."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import count

from msgspec.structs import replace

from streamgenre.errors import ConfigError
from streamgenre.settings.schema import Source
from streamgenre.sources.location import derive_source_name, expand_location
from streamgenre.text import to_printable

MAX_SOURCE_COUNT = 5000
MAX_NAME_LENGTH = 120


def parse_source_argument(argument: str) -> Source:
    """Parse a command-line `argument` of the form LOCATION or NAME=LOCATION."""
    match = re.fullmatch(r"([^=/:]+)=(.+)", argument)
    if not match or os.path.lexists(argument) or re.search(r"\S[?;]\S", match[1]):  # The regex detects host?token=X.
        return Source(location=argument)
    return Source(name=match[1], location=match[2])


def assign_source_names(sources: Sequence[Source]) -> tuple[Source, ...]:
    """Expand each directory into its files, and derive a name for each unnamed source."""
    used_names = _collect_explicit_names(sources)
    named_sources = []
    for source in sources:
        for location in expand_location(source.location):
            name = source.name
            if not name or location != source.location:
                name = _make_unique_name(
                    "-".join(filter(None, [source.name, derive_source_name(location)])), used_names
                )
                used_names.add(name)
            named_sources.append(replace(source, name=name, location=location))
            if len(named_sources) > MAX_SOURCE_COUNT:
                raise ConfigError(f"too many sources: the limit is {MAX_SOURCE_COUNT}")
    return tuple(named_sources)


def _collect_explicit_names(sources: Sequence[Source]) -> set[str]:
    names: set[str] = set()
    for name in filter(None, (source.name for source in sources)):
        if name in names:
            raise ConfigError(f"two sources are named {name!r}")
        if "/" in name or to_printable(name) != name or len(name) > MAX_NAME_LENGTH:
            raise ConfigError(f"source name {name!r} must be at most {MAX_NAME_LENGTH} printable characters, with no /")
        names.add(name)
    return names


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    if name not in used_names:
        return name
    return next(candidate for suffix in count(2) if (candidate := f"{name}-{suffix}") not in used_names)
