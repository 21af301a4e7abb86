"""A recording's local start time, and its conversion to Unix time."""

import re
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from streamgenre.errors import DataError
from streamgenre.times import to_local_datetime

UTC_OFFSET_PATTERN = r"[+-](?:\d\d(?::?\d\d)?|\d(?::\d\d)?)"
_MAX_UTC_OFFSET = timedelta(hours=14)


def _parse_utc_offset(text: str) -> timedelta:
    digits = text[1:].replace(":", "")
    hours, minutes = (digits[:-2], digits[-2:]) if len(digits) > 2 else (digits, "0")
    magnitude = timedelta(hours=int(hours), minutes=int(minutes))
    if magnitude > _MAX_UTC_OFFSET or magnitude % timedelta(minutes=15):
        raise DataError(f"{text} is not a valid UTC offset; pass a --pattern that excludes it")
    return -magnitude if text.startswith("-") else magnitude


class ParsedTime(NamedTuple):
    """A local date and time parsed from a path or a header."""

    local_time: datetime
    """A naive datetime."""
    zone_suffix: str = ""
    """The UTC offset or zone abbreviation that followed the time, if any."""
    precision_s: int = 1
    """The unit of the smallest field present: 1, 60, 3600 or, for a date alone, 86400."""

    def list_interpretations(self, zone: tzinfo | None) -> list[datetime]:
        """Return each aware datetime in `zone` with this local time: none or two at an offset change, else one."""
        timestamps = {self.local_time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)}
        candidates = [to_local_datetime(timestamp, zone) for timestamp in sorted(timestamps)]
        return [candidate for candidate in candidates if candidate.replace(tzinfo=None) == self.local_time]

    def to_timestamp(self, zone: tzinfo | None) -> float:
        """Return the Unix time. Raise DataError if the local time is ambiguous or does not exist in `zone`."""
        suffix = self.zone_suffix.upper()
        if suffix in ("Z", "UTC", "GMT"):
            suffix = "+00"
        if re.fullmatch(UTC_OFFSET_PATTERN, suffix):
            return (self.local_time - _parse_utc_offset(suffix) - datetime(1970, 1, 1)).total_seconds()
        zone_name = zone or "the local time zone"
        time_text = f"{self.local_time:%Y-%m-%d %H:%M}"
        candidates = self.list_interpretations(zone)
        if not candidates:
            raise DataError(f"{time_text} does not exist in {zone_name}, where the clocks went forward; check --tz")
        candidates = [candidate for candidate in candidates if suffix in ("", candidate.tzname())]
        if not candidates:
            raise DataError(f"{zone_name} was not on {suffix} at {time_text}; pass the logger's time zone as --tz")
        if len(candidates) > 1:
            first, second = (f"{candidate:%Y-%m-%dT%H-%M-%S%z}" for candidate in candidates)
            raise DataError(
                f"{time_text} is ambiguous: it occurs twice in {zone_name}, where the clocks went back; "
                f"rename the file to {first} for the first occurrence or {second} for the second"
            )
        return candidates[0].timestamp()
