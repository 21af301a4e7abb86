"""Parses the start time in a recording's path."""

import os
import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from pathlib import Path

from streamgenre.errors import DataError
from streamgenre.importer.parsed_time import UTC_OFFSET_PATTERN, ParsedTime

MAX_RANGE_DURATION = timedelta(hours=12)
"""The longest recording that a name such as 0700-0800 is assumed to describe."""
_NOT_A_QUANTITY = r"(?!\d|k\b|k_|kb|khz|bit)"
"""Keeps 64k and 16bit from being parsed as part of the time."""
_FIELD_SEPARATOR = r"[-_.:;'\u2236\ua789\uf022 h]"
_TIME_OF_DAY = (
    rf"(?P<hour>[01]\d|2[0-4]|\d(?=[.:h]\d\d)){_FIELD_SEPARATOR}?(?P<minute>[0-5]\d)"
    rf"(?:(?:{_FIELD_SEPARATOR}|m)?(?P<second>[0-5]\d))?{_NOT_A_QUANTITY}"
)
_STANDALONE_TIME = re.compile(rf"(?<![^\W_]){_TIME_OF_DAY}", re.IGNORECASE)
_END_HOUR = re.compile(r"(?:-|[-_ ]to[-_ ])(?P<hour>\d\d?)(?:h|[ap]m)(?![a-z\d])", re.IGNORECASE)
_ADJACENT_FIELD = re.compile(
    rf"[^\W\d_]*[\W_]*(?:(?:h|hrs?|uhr|m|min|s|sec)[\W_]*)?(?P<digits>(?:\d\d){{1,3}}|[1-9][0-5]\d(?![.,]\d))"
    rf"{_NOT_A_QUANTITY}(?![.,]\d(?!\d))",
    re.IGNORECASE,
)
"""Digits separated from the time only by punctuation or a time unit. A frequency such as 98.5 does not match."""
_PM_SUFFIX = re.compile(r"[^a-z]*p\.?m(?![a-z])", re.IGNORECASE)

_MONTHS = "january february march april may june july august september october november december".split()
_MONTH_NAME = "|".join(f"{name}|{name[:3]}" for name in _MONTHS) + "|sept"
_WEEKDAY = r"(?:mon|tue|tues|wed|wednes|thu|thur|thurs|fri|sat|satur|sun)(?:day)?"
_DATE_SEPARATOR = r"[-_. /]"
_YEAR = r"(?P<year>(?:19[7-9]|20\d)\d)"
_DATE_FORMATS = (
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
    rf"{_YEAR}{_DATE_SEPARATOR}(?P<month>\d\d?){_DATE_SEPARATOR}(?P<day>\d\d?)(?!\d)",
    rf"{_YEAR}{_DATE_SEPARATOR}?(?P<month>{_MONTH_NAME}){_DATE_SEPARATOR}?(?P<day>\d\d?)(?!\d)",
    rf"(?P<day>\d\d?)(?:st|nd|rd|th)?{_DATE_SEPARATOR}?(?P<month>{_MONTH_NAME}){_DATE_SEPARATOR}?{_YEAR}(?!\d)",
    rf"(?P<month>{_MONTH_NAME}){_DATE_SEPARATOR}?(?P<day>\d\d?)(?:st|nd|rd|th)?,?{_DATE_SEPARATOR}{_YEAR}(?!\d)",
    rf"(?P<first_number>\d\d?)(?P<separator>{_DATE_SEPARATOR})(?P<second_number>\d\d?)(?P=separator){_YEAR}(?!\d)",
    rf"(?P<first_number>\d\d)(?P<second_number>\d\d){_YEAR}(?!\d)",
)
_DATE_TIME_SEPARATOR = rf"(?P<delimiter>[-_. /,@(\[\]]*(?:(?:{_WEEKDAY}|at|t)[-_. /,)]*)?)"
_MERIDIEM = r"[-_ ]?(?P<meridiem>[ap])\.?m(?![a-z])"
_TIME_FORMATS = (
    rf"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
    rf"(?:\.?(?P<fraction>(?<=\.)\d{{1,6}}|\d{{3}}|\d{{6}}))?{_NOT_A_QUANTITY}",
    rf"(?P<hour>\d\d)(?P<minute>\d\d){_NOT_A_QUANTITY}",
    r"(?P<hour>\d\d?)h(?:(?P<minute>\d\d)(?:m(?:(?P<second>\d\d)s?)?)?)?(?!\d)",
    rf"(?P<hour>\d\d?)(?P<separator>[-_.:;'\u2236\ua789\uf022 /])(?P<minute>\d\d){_NOT_A_QUANTITY}"
    rf"(?:(?P=separator)(?P<second>\d\d){_NOT_A_QUANTITY}(?:\.(?P<fraction>\d{{1,6}}))?)?",
    rf"(?P<hour>\d\d|\d(?=[-_ ]?[ap]\.?m))(?![-_.:]\d\b){_NOT_A_QUANTITY}",
)
_ZONE_SUFFIX = (
    rf"(?:(?:[_ ]?(?i:UTC|GMT))?[_ ]?(?P<plus>\+\d\d(?::?\d\d)?)"
    rf"|(?:[-_ ]?(?i:UTC|GMT))(?P<utc_offset>{UTC_OFFSET_PATTERN})"
    r"|(?P<minus>-\d\d:?\d\d))(?![\da-zA-Z])"
    r"|(?:[-_. (]+(?![zZ].))?(?P<abbreviation>(?i:Z|UTC|GMT)|[CEW]ES?T|BST|(?:[ACEMNP]|A[CEKW]|NZ)[SD]T)(?![a-zA-Z\d])"
)
_HOURLY_DIRECTORIES = rf"(?<!\d){_YEAR}/(\d\d)/(\d\d)/(\d\d)/\D+$"
"""The layout of the Rotter logger: 2026/12/04/07/archive.mp3."""
_REPEATED_HOUR = r"/(\d\d)/(?=\1(?:\d{4}|([-_.:])\d\d\2\d\d|h\d\d)(?!\d)[^/]*$)"
"""An hour directory above a name that starts with the whole time, as in /07/07-30-00."""


def is_range_end(start: datetime, hour: int, minute: int) -> bool:
    """Return whether a recording that begins at `start` can plausibly end at that time of day."""
    return timedelta(hours=hour - start.hour, minutes=minute - start.minute) % timedelta(days=1) <= MAX_RANGE_DURATION


def _find_unparsed_text(parsed_time: ParsedTime, prefix: str, suffix: str) -> str | None:
    if parsed_time.precision_s >= 3600:
        # A bare hour is weak evidence: it may be a channel or a part, with the time elsewhere.
        if other_time := _STANDALONE_TIME.search(prefix) or _STANDALONE_TIME.search(suffix):
            return other_time[0]
        suffix = "" if _END_HOUR.match(suffix) and parsed_time.precision_s == 3600 else suffix
    elif other_time := _STANDALONE_TIME.search(suffix):
        is_counter = parsed_time.precision_s == 1 and other_time[0].startswith("00")
        if not (is_counter or is_range_end(parsed_time.local_time, int(other_time["hour"]), int(other_time["minute"]))):
            return other_time[0]
        suffix = suffix[: other_time.start()]
    field = _ADJACENT_FIELD.match(suffix)
    return field["digits"] if field and parsed_time.precision_s > 1 and int(field["digits"]) else None


def check_unparsed_digits(parsed_time: ParsedTime, prefix: str, suffix: str, has_meridiem: bool) -> None:
    """Raise DataError if the text before or after the match in a file name may hold the time, or a part of it.

    `has_meridiem` says whether the match included AM or PM.
    """
    unparsed_text = _find_unparsed_text(parsed_time, prefix, suffix)
    if not (unparsed_text or has_meridiem) and parsed_time.local_time.hour < 12 and _PM_SUFFIX.match(suffix):
        unparsed_text = "PM"
    if unparsed_text:
        raise DataError(
            f"the name parses as {parsed_time.local_time:%Y-%m-%d %H:%M:%S}, but the unparsed {unparsed_text} could "
            "change that; pass a --pattern that covers it, with * for text that is not part of the time"
        )


def normalize_path_text(path: Path, directory_count: int) -> str:
    """Return the file name with `directory_count` parent directories, normalizing Unicode dashes and spaces."""
    text = unicodedata.normalize("NFKC", "/".join(Path(os.path.abspath(path)).parts[-directory_count - 1 :]))
    return re.sub("[\u2010-\u2015\u2212]", "-", text)


def strip_extension(text: str) -> str:
    """Remove an extension such as .mp3. An all-digit one is kept, since it may be the minutes."""
    return re.sub(r"\.\d?[A-Za-z][A-Za-z\d]*$", "", text)


def _parse_date(match: re.Match[str]) -> date:
    """Return the date in a match of _DATE_FORMATS. Raise ValueError if it is invalid, DataError if ambiguous."""
    year = int(match["year"])
    if "month" in match.groupdict():
        month = match["month"].lower()
        month_number = int(month) if month.isdigit() else [name[:3] for name in _MONTHS].index(month[:3]) + 1
        return date(year, month_number, int(match["day"]))
    first_number, second_number = int(match["first_number"]), int(match["second_number"])
    if first_number != second_number and max(first_number, second_number) <= 12:
        separator = re.sub(r"\d", "", match[0])[:1]
        day_first, month_first = f"%d{separator}%m{separator}%Y", f"%m{separator}%d{separator}%Y"
        raise DataError(
            f"{match[0]} could be day first or month first; pass a --pattern that has {day_first} or {month_first}"
        )
    return date(year, min(first_number, second_number), max(first_number, second_number))


def _list_possible_dates(match: re.Match[str]) -> set[date]:
    """Return the valid dates that a match of _DATE_FORMATS can denote: two if day and month can be swapped."""
    dates = set()
    with suppress(ValueError):
        try:
            dates.add(_parse_date(match))
        except DataError:
            year, first_number, second_number = map(int, match.group("year", "first_number", "second_number"))
            dates.update([date(year, first_number, second_number), date(year, second_number, first_number)])
    return dates


def _find_dates(text: str) -> list[re.Match[str]]:
    """Return the valid dates by position. A numeric date that ends in its year must not overlap the previous one."""
    matches = [match for regex in _DATE_FORMATS for match in re.finditer(rf"(?<!\d){regex}", text, re.IGNORECASE)]
    dates: list[re.Match[str]] = []
    for match in sorted(filter(_list_possible_dates, matches), key=re.Match.start):
        if not dates or "month" in match.groupdict() or match.start() >= dates[-1].end():
            dates.append(match)
    return dates


def _starts_with_date(text: str, known_dates: set[date]) -> bool:
    """Return whether `text` starts with a date. 07-12_2026 may be a time and a year, so it must be in `known_dates`."""
    return any(
        match.start() == 0 and ("month" in match.groupdict() or _list_possible_dates(match) & known_dates)
        for match in _find_dates(text)
    )


def _parse_time_of_day(time_match: re.Match[str], meridiem_match: re.Match[str] | None) -> time:
    fields = time_match.groupdict()
    hour = int(time_match["hour"])
    if meridiem_match and 1 <= hour <= 12:
        if hour == 12 and re.match("[-_]am", meridiem_match[0], re.IGNORECASE):
            raise DataError("AM in the name could mean the waveband or midnight; pass a --pattern")
        hour = hour % 12 + (12 if meridiem_match["meridiem"].lower() == "p" else 0)
    microsecond = int((fields.get("fraction") or "").ljust(6, "0"))
    return time(hour, int(fields.get("minute") or 0), int(fields.get("second") or 0), microsecond)


def _parse_zone_suffix(remainder: str, time_match: re.Match[str], parsed_time: ParsedTime, zone: tzinfo | None) -> str:
    """Return the UTC offset or zone abbreviation at the start of `remainder`, or "".

    In 0700-0800, the second number is taken for the recording's end, unless it equals the UTC offset of `zone`.
    """
    match = re.match(_ZONE_SUFFIX, remainder)
    if not match:
        return ""
    if not (negative_offset := match["minus"]):
        return match["plus"] or match["utc_offset"] or match["abbreviation"]
    if negative_offset.replace(":", "") in [f"{candidate:%z}" for candidate in parsed_time.list_interpretations(zone)]:
        return negative_offset
    if time_match["delimiter"].lower() == "t":
        return negative_offset
    time_text = time_match[0].removeprefix(time_match["delimiter"])
    has_same_format = re.sub(r"\d", "0", time_text) == re.sub(r"\d", "0", negative_offset[1:])
    if has_same_format and is_range_end(parsed_time.local_time, int(negative_offset[1:3]), int(negative_offset[-2:])):
        return ""
    raise DataError(f"{negative_offset} could be a UTC offset, but not that of the time zone; pass --tz or --pattern")


def _has_competing_time(time_match: re.Match[str], local_time: datetime, remainder: str) -> bool:
    """Return whether `remainder` starts with another possible time, so that `time_match` may be a channel number."""
    fields = time_match.groupdict()
    if fields.get("second"):
        return bool(
            local_time.second
            and fields.get("separator")
            and re.match(re.escape(fields["separator"]) + r"\d\d(?!\d)", remainder)
        )
    next_time = re.match(rf"([-_ ])([01]\d|2[0-3])([0-5]\d){_NOT_A_QUANTITY}(?!{_DATE_SEPARATOR}\d)", remainder)
    if not next_time or not fields.get("minute"):
        return bool(next_time)
    # After a dash, the number may be a UTC offset.
    return next_time[1] != "-" and not is_range_end(local_time, int(next_time[2]), int(next_time[3]))


def _check_directory_fields(
    date_match: re.Match[str], time_match: re.Match[str], local_time: datetime, remainder: str
) -> None:
    """Raise DataError if the time's digits may instead repeat or number a directory."""
    time_text = time_match[0].removeprefix(time_match["delimiter"])
    digits = re.sub(r"\D", "", time_text)
    if "/" in time_text:
        is_ambiguous = local_time.hour == local_time.minute != 0
    else:
        repeats_date = digits in (f"{local_time:%y%m%d}", f"{local_time:%d%m%y}", f"{local_time:%m%d%y}")
        date_parts = f"{local_time:%m%d}", f"{local_time:%d%m}", f"{local_time:%Y}"
        repeats_part = digits in date_parts and re.match(r"[\W_]+\d\d", remainder)
        is_ambiguous = "/" in date_match[0] + time_match["delimiter"] and bool(repeats_date or repeats_part)
    if is_ambiguous or ("/" in time_text and re.search(r"\d\d", remainder)):
        raise DataError(f"{time_text} could be the time, or repeat or number a directory; pass a --pattern")


def remove_range_end(remainder: str, local_time: datetime) -> str:
    """Return `remainder` up to a second date, the recording's end. Raise DataError if that date is earlier."""
    if not (dates := _find_dates(remainder)):
        return remainder
    if max(_list_possible_dates(dates[0])) < local_time.date():
        raise DataError(f"the name has a second, earlier date, {dates[0][0]}; pass a --pattern")
    return remainder[: dates[0].start()]


def _parse_time_after_date(date_match: re.Match[str], zone: tzinfo | None) -> ParsedTime | None:
    """Return the date with the time of day that follows it, or None unless that time ends in the file name."""
    remainder = re.sub(f"^{_REPEATED_HOUR}", "/", date_match.string[date_match.end() :])
    matches = (re.match(_DATE_TIME_SEPARATOR + regex, remainder, re.IGNORECASE) for regex in _TIME_FORMATS)
    time_match = next(filter(None, matches), None)
    if not time_match or "/" in remainder[time_match.end() :]:
        return None
    if _starts_with_date(remainder[time_match.end("delimiter") :], _list_possible_dates(date_match)):
        return None
    remainder = remainder[time_match.end() :]
    meridiem_match = re.match(_MERIDIEM, remainder, re.IGNORECASE)
    try:
        local_time = datetime.combine(_parse_date(date_match), _parse_time_of_day(time_match, meridiem_match))
    except DataError:
        raise
    except ValueError:
        return None
    fields = time_match.groupdict()
    if _has_competing_time(time_match, local_time, remainder):
        raise DataError("two numbers after the date could each be the time; pass a --pattern")
    _check_directory_fields(date_match, time_match, local_time, remainder)
    remainder = remainder[meridiem_match.end() :] if meridiem_match else remainder
    precision_s = 1 if fields.get("second") else 60 if fields.get("minute") else 3600
    parsed_time = ParsedTime(local_time, precision_s=precision_s)
    zone_suffix = _parse_zone_suffix(remainder, time_match, parsed_time, zone)
    suffix = remove_range_end(remainder.partition(zone_suffix)[2] if zone_suffix else remainder, local_time)
    prefix = date_match.string[: date_match.start()].rpartition("/")[2]
    check_unparsed_digits(parsed_time, prefix, suffix, has_meridiem=bool(meridiem_match))
    return parsed_time._replace(zone_suffix=zone_suffix)


def parse_filename_time(path: Path, zone: tzinfo | None) -> ParsedTime | None:
    """Return the first time in the file name, or else one that starts in up to four parent directories.

    Return None if there is none. Raise DataError if it is ambiguous.
    """
    for directory_count in (0, 4):
        text = strip_extension(normalize_path_text(path, directory_count))
        for date_match in _find_dates(text):
            if parsed_time := _parse_time_after_date(date_match, zone):
                return parsed_time
    if directory_match := re.search(_HOURLY_DIRECTORIES, text):
        with suppress(ValueError):
            year, month, day, hour = map(int, directory_match.groups())
            return ParsedTime(datetime(year, month, day, hour), precision_s=3600)
    return None
