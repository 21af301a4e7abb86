"""Parses the times and time zones that users enter."""

import re
import warnings
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from streamgenre.errors import ConfigError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_RELATIVE_TIME = re.compile(
    r"-?(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)(?: ago)?", re.IGNORECASE
)
_VALID_YEARS = range(1970, 3000)


def parse_zone(name: str | None) -> tzinfo | None:
    """Parse an IANA name such as Europe/Paris, or a UTC offset. Return None, the local zone, for an empty `name`."""
    if not name:
        return None
    try:
        if re.fullmatch(r"[+-]\d\d(:?\d\d)?", name):
            return datetime.fromisoformat(f"2000-01-01T00:00{name}").tzinfo
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(f"{name!r} is not a time zone such as Europe/Paris, UTC or +02:00") from None


def to_local_datetime(timestamp: float, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC).astimezone(zone)


def get_day_start(day: date, zone: tzinfo | None) -> float:
    return datetime.combine(day, time(), zone).timestamp()


def _parse_partial_date(text: str, today: date, day_first: bool) -> datetime:
    """Parse `text`, and fill in its missing fields.

    A month means its first day, a date without a year its latest occurrence, and a time without a date `today`.
    """
    from dateutil import parser

    # A field that `text` specifies is equal under both defaults. Both are in leap years and 31-day months.
    parsed = parser.parse(text, default=datetime(2000, 1, 1), dayfirst=day_first)
    probe = parser.parse(text, default=datetime(2004, 3, 2), dayfirst=day_first)
    has_year, has_month, has_day = parsed.year == probe.year, parsed.month == probe.month, parsed.day == probe.day
    if (has_day and not has_month) or (re.search(r"(?i)\b(mon|tue|wed|thu|fri|sat|sun)", text) and not has_day):
        raise ValueError("the day has no month")
    if has_year:
        return parsed
    if has_month:
        is_in_future = (parsed.month, parsed.day) > (today.month, today.day)
        return parsed.replace(year=today.year - 1 if is_in_future else today.year)
    return parsed.replace(year=today.year, month=today.month, day=today.day)


def _list_interpretations(text: str, today: date) -> list[datetime]:
    """Return the datetimes that `text` may denote: month first and day first, unless its format fixes the order."""
    if re.fullmatch(r"\d{4}-?W\d\d(-?\d)?", text.upper()):
        return [datetime.fromisoformat(text.upper())]
    if match := re.fullmatch(r"(?P<year>(19|2\d)\d\d)([-/. ]?(?P<month>\d\d?))?", text):
        return [datetime(int(match["year"]), int(match["month"] or 1), 1)]
    if match := re.fullmatch(r"(?P<month>\d\d?)[-/. ](?P<year>\d{4})", text):
        return [datetime(int(match["year"]), int(match["month"]), 1)]
    if re.fullmatch(r"[\d.]{0,6}|[\ddhms ]+[dhms]", text):
        raise ValueError("dateutil would read this as a day of the current month, or as a time of day")
    day_first_options = [False] if re.match(r"\d{4}", text) else [False, True]
    with warnings.catch_warnings(action="error"):  # dateutil only warns about an unknown zone.
        return [_parse_partial_date(text, today, day_first) for day_first in day_first_options]


def parse_time(text: str, zone: tzinfo | None, now: float) -> float:
    """Return the Unix time for a duration before `now` (2h), today, yesterday, now, Unix seconds or a date.

    A date is in `zone` unless it has a UTC offset. Raise ConfigError if `text` is invalid or ambiguous.
    """
    text = text.strip()
    today = to_local_datetime(now, zone).date()
    keyword_times = {
        "now": now,
        "today": get_day_start(today, zone),
        "yesterday": get_day_start(today - timedelta(days=1), zone),
    }
    if text.lower() in keyword_times:
        return keyword_times[text.lower()]
    if relative_match := _RELATIVE_TIME.fullmatch(text):
        return max(0, now - float(relative_match[1]) * _SECONDS_PER_UNIT[relative_match[2][0].lower()])
    if re.fullmatch(r"0|\d{9,10}(\.\d+)?", text):
        return float(text)
    try:
        candidates = _list_interpretations(text, today)
        if any(candidate.year not in _VALID_YEARS for candidate in candidates):
            raise ValueError("the year is out of range")
        timestamps = {candidate.replace(tzinfo=candidate.tzinfo or zone).timestamp() for candidate in candidates}
    except (ValueError, OverflowError, Warning):
        examples = "2h, yesterday, 2027-01, 2027-01-31 or '2027-01-31 18:00'"
        raise ConfigError(f"{text!r} is not a time such as {examples}") from None
    if len(timestamps) > 1:
        raise ConfigError(f"{text!r} could be day first or month first; write it as YYYY-MM-DD")
    return timestamps.pop()
