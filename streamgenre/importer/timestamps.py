"""Determines a recording's start time, from its name or its broadcast WAV `bext` chunk, and its duration."""

import math
import os
import re
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

import av

from streamgenre.errors import DataError, SourceError
from streamgenre.importer.filenames import parse_filename_time
from streamgenre.importer.parsed_time import ParsedTime
from streamgenre.importer.patterns import FilenamePattern
from streamgenre.periods import DAY_S
from streamgenre.sources.decoding.containers import UndecodableError, open_container
from streamgenre.sources.duration import measure_duration_s
from streamgenre.times import to_local_datetime

_BEXT_FIELDS = struct.Struct("<320x10s8sQ")
"""OriginationDate, OriginationTime and TimeReference, which is the first sample's offset from midnight."""
_MAX_CHUNK_COUNT = 100
_MAX_DISAGREEMENT_S = 60
"""Between the origination time and the time reference."""
MAX_CLOCK_SKEW_S = 120
"""How far a logger's clock may run ahead of this machine's."""


def _read_bext_chunk(path: Path) -> bytes:
    """Return the start of the `bext` chunk, or b"". FFmpeg also parses it, but lets a date tag override its date."""
    with path.open("rb") as file:
        header = file.read(12)
        if header[:4] not in (b"RIFF", b"RF64", b"BW64") or header[8:] != b"WAVE":
            return b""
        for _ in range(_MAX_CHUNK_COUNT):
            name, size = file.read(4), int.from_bytes(file.read(4), "little")
            if name == b"bext":
                return file.read(min(size, _BEXT_FIELDS.size))
            file.seek(size + size % 2, os.SEEK_CUR)
    return b""


def _align_reference(reference_s: float, expected_s: float) -> float | None:
    """Shift `reference_s` by whole days to within _MAX_DISAGREEMENT_S of `expected_s`, or return None.

    The origination date belongs to the origination time, and midnight may lie between that and the time reference.
    """
    difference_s = math.remainder(reference_s - expected_s, DAY_S)
    return expected_s + difference_s if abs(difference_s) <= _MAX_DISAGREEMENT_S else None


def read_bext_time(path: Path, sample_rate: int) -> ParsedTime | None:
    """Return the start time in the `bext` chunk, if any.

    Recorders may leave the origination time or the time reference empty. Raise DataError if the two disagree.
    """
    chunk = _read_bext_chunk(path)
    if len(chunk) < _BEXT_FIELDS.size:
        return None
    date_text, time_text, first_sample = _BEXT_FIELDS.unpack(chunk)
    try:
        midnight = datetime.strptime(re.sub(r"\D", "", date_text.decode("latin-1")).ljust(8, "?"), "%Y%m%d")
    except ValueError:
        return None
    reference_s = first_sample / sample_rate
    time_match = re.fullmatch(rb"([01]\d|2[0-3])\D?([0-5]\d)\D?([0-5]\d)\0*", time_text)
    origination_s = int(time_match[1]) * 3600 + int(time_match[2]) * 60 + int(time_match[3]) if time_match else None
    if not 0 < reference_s < DAY_S:
        return None if origination_s is None else ParsedTime(midnight + timedelta(seconds=origination_s))
    if origination_s is None:
        return ParsedTime(midnight + timedelta(seconds=reference_s))
    if (start_s := _align_reference(reference_s, origination_s)) is not None:
        return ParsedTime(midnight + timedelta(seconds=start_s))
    start_s = _align_reference(reference_s, origination_s - measure_duration_s(path))  # Some store the end time.
    if origination_s == 0:  # Also what a recorder leaves in an unused field.
        if start_s is not None:
            raise DataError(
                "the bext origination time 00:00:00 may be unset or be the end time, so the date is ambiguous; "
                "put the start date and time in the file name"
            )
        start_s = reference_s
    if start_s is None:
        raise DataError(
            f"the bext origination time {timedelta(seconds=origination_s)} conflicts with the time reference "
            f"{timedelta(seconds=round(reference_s))}; put the start time in the file name"
        )
    return ParsedTime(midnight + timedelta(seconds=start_s))


@dataclass(frozen=True)
class TimestampedFile:
    """A recording with its start in Unix time."""

    path: Path
    start_time: float
    duration_s: float
    """The container's estimate, which may be very inaccurate, unless `is_measured`."""
    is_measured: bool = False
    size_bytes: int = 0

    @property
    def end_time(self) -> float:
        return self.start_time + self.duration_s

    @property
    def absolute_path(self) -> str:
        """Without symbolic links, since a link such as `latest.mp3` may later point elsewhere."""
        return os.path.realpath(self.path)


def _probe_file(path: Path) -> tuple[int, float]:
    """Return the sample rate and the container's duration in seconds."""
    if not path.stat().st_size:
        raise SourceError("is empty")
    with open_container(str(path)) as container:
        codec = container.streams.audio[0].codec_context if container.streams.audio else None
        if not codec or not codec.sample_rate:
            raise UndecodableError
        return codec.sample_rate, (container.duration or 0) / av.time_base


def _refine_with_header(filename_time: ParsedTime, path: Path, sample_rate: int) -> ParsedTime:
    """Return the `bext` time if it is within the precision of `filename_time`, as 07:23 is for a name with 07h."""
    with suppress(DataError):
        header_time = read_bext_time(path, sample_rate)
        if (
            header_time
            and 0 <= (header_time.local_time - filename_time.local_time).total_seconds() < filename_time.precision_s
        ):
            return filename_time._replace(local_time=header_time.local_time)
    return filename_time


def timestamp_file(path: Path, zone: tzinfo | None, pattern: FilenamePattern | None, now: float) -> TimestampedFile:
    """Timestamp a file from its name, or else its header. Raise DataError or SourceError rather than guess."""
    sample_rate, duration_s = _probe_file(path)
    if filename_time := pattern.parse_time(path) if pattern else parse_filename_time(path, zone):
        parsed_time: ParsedTime | None = _refine_with_header(filename_time, path, sample_rate)
    else:
        parsed_time = read_bext_time(path, sample_rate)
    if not parsed_time:
        raise DataError(
            "cannot determine the start time: the name has no date and time such as 2026-12-04_07-00, and there is no "
            "broadcast WAV header; rename the file, or pass --pattern"
        )
    if parsed_time.local_time.year < 1971 or parsed_time.local_time.year > 9000:
        raise DataError(f"the start year {parsed_time.local_time.year} is outside 1971 to 9000")
    file = TimestampedFile(path, parsed_time.to_timestamp(zone), duration_s, size_bytes=path.stat().st_size)
    if file.start_time > now:
        start = to_local_datetime(file.start_time, zone)
        raise DataError(f"the start time {start:%Y-%m-%d %H:%M %z} is in the future; check --tz")
    return file


def measure_file(file: TimestampedFile, zone: tzinfo | None) -> TimestampedFile | Exception:
    """Return `file` with its measured duration, or the error for which it is rejected."""
    try:
        measured = replace(file, duration_s=measure_duration_s(file.path), is_measured=True)
    except (SourceError, OSError) as error:
        return error
    # The clock is read after the file, which may still be growing.
    if measured.end_time > time.time() + MAX_CLOCK_SKEW_S + 0.1 * measured.duration_s:
        start = to_local_datetime(file.start_time, zone)
        return DataError(f"would start at {start:%Y-%m-%d %H:%M %z} and end in the future; check --tz")
    return measured
