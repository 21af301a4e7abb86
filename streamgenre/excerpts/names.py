"""The names of the files in the excerpt directory."""

import hashlib
import re
from typing import NamedTuple

AUDIO_SUFFIX = ".wav"
FEATURES_SUFFIX = ".stats"
CLIP_SUFFIX = ".clip"
SEGMENT_SUFFIXES = (AUDIO_SUFFIX, FEATURES_SUFFIX)
TEMPORARY_FILE_PATTERN = re.compile(r"[0-9a-f]{16}\.clip|\.(?:[0-9a-f]{16}|reserve).*\.[0-9a-f]{8}")
"""A clip, or a file whose write was interrupted."""
_SEGMENT_FILE_PATTERN = re.compile(r"([0-9a-f]{16})-([0-9]+)\.(?:wav|stats)")

SegmentKey = tuple[str, float]
"""A segment's `source` and `start_time`."""


class SegmentFile(NamedTuple):
    """A segment's audio or feature file, with the fields parsed from its name."""

    name: str
    source_hash: str
    start_time: float


def hash_source(source: str) -> str:
    """Return the file name prefix for `source`."""
    return hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]


def format_stem(source: str, start_time: float) -> str:
    """Return the name of a segment's files, without a suffix."""
    return f"{hash_source(source)}-{round(start_time * 1000)}"


def parse_segment_file(name: str) -> SegmentFile | None:
    match = _SEGMENT_FILE_PATTERN.fullmatch(name)
    return SegmentFile(name, match[1], int(match[2]) / 1000) if match else None
