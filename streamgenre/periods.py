"""Splits time ranges into hours, days, weeks, months and day parts in local time, across UTC offset changes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, timezone, tzinfo

from streamgenre.errors import ConfigError
from streamgenre.intervals import Interval, merge_intervals
from streamgenre.times import to_local_datetime

PERIOD_UNITS = ("total", "hour", "day", "week", "month")
MAX_PERIOD_COUNT = 20_000
HOUR_S = 3600
DAY_S = 86400
NOMINAL_DURATION_S = {"hour": HOUR_S, "day": DAY_S, "week": 7 * DAY_S, "month": 30 * DAY_S}
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_DAY_SET_ALIASES = {
    "weekdays": "mon-fri",
    "weekends": "sat-sun",
    "weekend": "sat-sun",
    "daily": "mon-sun",
    "all": "mon-sun",
}
_RANGE_SEPARATOR = re.compile(r"\s*[-\u2013\u2014]\s*|\s+to\s+")
_TIME_OF_DAY = re.compile(r"(?P<hour>\d\d?)(?:[:.h]?(?P<minute>[0-5]\d)(?::00)?)?\s*(?P<half>am|pm)?")
_EPOCH = date(1970, 1, 1)
_NAME_FORMATTERS: dict[str, Callable[[datetime], str]] = {
    "hour": lambda local_time: local_time.replace(minute=0).isoformat(timespec="minutes"),
    "day": lambda local_time: local_time.date().isoformat(),
    "week": lambda local_time: f"{local_time:%G-W%V}",
    "month": lambda local_time: f"{local_time:%Y-%m}",
}


def _parse_weekday(text: str) -> int:
    (index,) = (index for index, name in enumerate(WEEKDAYS) if name.startswith(text.strip()))
    return index


def _parse_days(text: str) -> frozenset[int]:
    days: set[int] = set()
    try:
        for part in map(str.strip, text.lower().split(",")):
            bounds = _RANGE_SEPARATOR.split(_DAY_SET_ALIASES.get(part, part))
            first, last = map(_parse_weekday, bounds * 2 if len(bounds) == 1 else bounds)
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    except ValueError:
        raise ConfigError(f"{text!r} is not a set of days such as mon-fri or sat,sun") from None
    return frozenset(days)


def _parse_time_of_day(text: str) -> int:
    match = _TIME_OF_DAY.fullmatch(text.strip())
    if not match or (match["half"] and not 1 <= int(match["hour"]) <= 12):
        raise ValueError(text)
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    second = HOUR_S * hour + 60 * int(match["minute"] or 0)
    if second > DAY_S:
        raise ValueError(text)
    return second


def _parse_hours(text: str) -> tuple[Interval, ...]:
    hours = []
    try:
        for part in text.lower().split(","):
            start, end = map(_parse_time_of_day, _RANGE_SEPARATOR.split(part))
            if start in (end, DAY_S):
                raise ValueError(part)
            hours.append((start, end if end > start else end + DAY_S))
    except ValueError:
        raise ConfigError(f"{text!r} is not a range of hours such as 06:00-18:00 or 22:00-02:00") from None
    return tuple(merge_intervals(hours))


@dataclass(frozen=True)
class DayPart:
    """A weekly schedule of days and hours. Hours that run past midnight belong to the day on which they start."""

    days: frozenset[int] = frozenset(range(7))
    """Monday is 0."""
    hours: tuple[Interval, ...] = ((0, DAY_S),)
    """In seconds of local wall-clock time since midnight. An end may exceed DAY_S."""

    @classmethod
    def parse(cls, days: str | None, hours: str | None) -> "DayPart":
        return cls(cls.days if days is None else _parse_days(days), cls.hours if hours is None else _parse_hours(hours))

    @property
    def is_unrestricted(self) -> bool:
        return self == DayPart()

    def __str__(self) -> str:
        def format_time_of_day(second: float) -> str:
            hour, minute = divmod(int(second if second == DAY_S else second % DAY_S) // 60, 60)
            return f"{hour:02}:{minute:02}"

        names = [WEEKDAYS[day][:3].title() for day in sorted(self.days)]
        if len(names) == 7:
            days = "every day"
        elif len(names) > 2 and max(self.days) - min(self.days) == len(names) - 1:
            days = f"{names[0]}-{names[-1]}"
        else:
            days = ", ".join(names)
        hours = " and ".join(f"{format_time_of_day(start)}-{format_time_of_day(end)}" for start, end in self.hours)
        return days if self.hours == DayPart.hours else f"{days}, {hours}"

    def count_seconds(self, start: float, end: float, zone: tzinfo | None) -> float:
        return sum(part_end - part_start for part_start, part_end in self.get_intervals(start, end, zone))

    def get_intervals(self, start: float, end: float, zone: tzinfo | None) -> list[Interval]:
        """Return the intervals from `start` to `end`, in Unix time, that are within the day part."""
        if self.is_unrestricted:
            return [(start, end)]
        if end - start > MAX_PERIOD_COUNT * DAY_S:
            raise ConfigError(f"more than {MAX_PERIOD_COUNT} days; narrow the range with since and until")
        intervals = []
        for part_start, part_end, offset_s in _split_at_offset_changes(start, end, zone):
            for day in range(int((part_start + offset_s) // DAY_S) - 1, int((part_end + offset_s) // DAY_S) + 1):
                if (_EPOCH + timedelta(days=day)).weekday() in self.days:
                    midnight = day * DAY_S - offset_s
                    intervals += [
                        (max(part_start, midnight + first), min(part_end, midnight + last))
                        for first, last in self.hours
                    ]
        return merge_intervals((part_start, part_end) for part_start, part_end in intervals if part_end > part_start)


@dataclass
class Period:
    """An hour, day, week or month, clipped to the query's range."""

    name: str
    start: float
    end: float
    intervals: list[Interval] = field(default_factory=list)
    """The parts of the period that are within the day part."""
    is_whole: bool = True
    """False if the query's range excludes some of the period's day part."""

    @property
    def label(self) -> str:
        """The name as tables display it."""
        label = self.name.replace("T", " ")
        if "W" in self.name:
            monday = date.fromisoformat(self.name)
            label += f", {monday:%d %b}-{monday + timedelta(days=6):%d %b}"
        return label if self.is_whole else f"{label} (part)"

    @property
    def duration_s(self) -> float:
        return sum(end - start for start, end in self.intervals)


def _split_at_offset_changes(start: float, end: float, zone: tzinfo | None) -> Iterator[tuple[float, float, int]]:
    """Yield (start, end, UTC offset in seconds) for each part of the range that has a constant offset in `zone`."""

    def get_offset_s(timestamp: int) -> int:
        return int((to_local_datetime(timestamp, zone).utcoffset() or timedelta()).total_seconds())

    low = int(start)
    offset_s = get_offset_s(low)
    while low < end:
        high = low + DAY_S
        if get_offset_s(high) != offset_s:
            while high - low > 1:
                middle = (low + high) // 2
                if get_offset_s(middle) == offset_s:
                    low = middle
                else:
                    high = middle
            if high >= end:
                break
            yield start, high, offset_s
            start = high
            offset_s = get_offset_s(high)
        low = high
    yield start, end, offset_s


def _build_periods(start: float, end: float, unit: str, zone: tzinfo | None) -> list[Period]:
    step_s = HOUR_S if unit == "hour" else DAY_S
    periods: list[Period] = []
    for part_start, part_end, offset_s in _split_at_offset_changes(start, end, zone):
        while part_start < part_end:
            boundary = min(part_end, ((part_start + offset_s) // step_s + 1) * step_s - offset_s)
            name = _NAME_FORMATTERS[unit](to_local_datetime(part_start, timezone(timedelta(seconds=offset_s))))
            if periods and periods[-1].name == name:
                periods[-1].end = boundary
            else:
                periods.append(Period(name, part_start, boundary))
            part_start = boundary
    return periods


def exceeds_period_limit(start: float, end: float, unit: str) -> bool:
    return unit in NOMINAL_DURATION_S and (end - start) / NOMINAL_DURATION_S[unit] > MAX_PERIOD_COUNT


def split_into_periods(start: float, end: float, unit: str, zone: tzinfo | None, day_part: DayPart) -> list[Period]:
    """Return the periods from `start` to `end` that overlap `day_part`. Weeks start on Monday."""
    if unit not in PERIOD_UNITS:
        raise ConfigError(f"by must be one of {', '.join(PERIOD_UNITS)}")
    if unit == "total":
        periods = [Period("total", start, end)]
    elif exceeds_period_limit(start, end, unit):
        raise ConfigError(f"more than {MAX_PERIOD_COUNT} {unit}s; narrow the range with since and until")
    else:
        periods = _build_periods(start, end, unit, zone)
    for period in periods:
        period.intervals = day_part.get_intervals(period.start, period.end, zone)
    periods = [period for period in periods if period.duration_s > 0]
    if unit != "total":
        for period in periods[:1] + periods[-1:]:
            whole_period = find_enclosing_period(period.start, unit, zone)
            period.is_whole = period.duration_s > day_part.count_seconds(whole_period.start, whole_period.end, zone) - 1
    return periods


def find_enclosing_period(timestamp: float, unit: str, zone: tzinfo | None) -> Period:
    """Return the whole hour, day, week or month that contains `timestamp`."""
    margin_s = 2 * NOMINAL_DURATION_S[unit]
    nearby_periods = _build_periods(timestamp - margin_s, timestamp + margin_s, unit, zone)
    return next(period for period in nearby_periods if period.end > timestamp)
