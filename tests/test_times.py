"""Parsing times and day parts, and splitting ranges into periods across UTC offset changes."""

from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre.errors import ConfigError
from streamgenre.periods import DayPart, split_into_periods
from streamgenre.times import parse_time
from tests.support.history import HOUR_S, NOON, PARIS

ZONES = ["Europe/Paris", "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu", "America/Havana"]


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ("2026-03-29 10:00", ["2h", "120 min", "2 Hours ago", "10:00", "2026-03-29T08:00Z", "29 March 2026 10am"]),
        ("2026-03-29", ["today", "2026-03-29", "2026/03/29", "29.03.2026", "3/29/2026", "March 29, 2026", "20260329"]),
        ("2026-03-28", ["Yesterday", "28/03/2026", "28 March", "Sat 28 March 2026"]),
        ("2025-12-01", ["2025-12", "2025/12", "2025.12", "202512", "12/2025", "Dec 2025", "2025 December", "2025-W49"]),
        ("2026-02-01", ["2026-02", "2026-2", "February 2026", "february", "Feb"]),
        ("2025-12-01", ["December", "1 Dec"]),
        ("2026-01-01", ["2026", " 2026 "]),
    ],
)
def test_parse_time_accepts_common_formats(expected, texts):
    timestamp = datetime.fromisoformat(expected).replace(tzinfo=PARIS).timestamp()
    assert {text: parse_time(text, PARIS, NOON) for text in texts} == dict.fromkeys(texts, timestamp)


@pytest.mark.parametrize(
    "text", ["01/02/2027", "soon", "7", "1h30m", "2027-02-30", "10:00 XYZ", "monday", "2026-13", "4th", "9999-12-31"]
)
def test_invalid_or_ambiguous_times_are_rejected(text):
    with pytest.raises(ConfigError, match=text):
        parse_time(text, PARIS, NOON)


@pytest.mark.parametrize(
    ("days", "hours", "expected"),
    [
        ("Monday \u2013 Wed", "6-18", "Mon-Wed, 06:00-18:00"),
        ("sat-mon", "6am to 6:30pm", "Mon, Sat, Sun, 06:00-18:30"),
        ("weekends,tues", None, "Tue, Sat, Sun"),
        (None, "2200-0200, 06.00-09.00", "every day, 06:00-09:00 and 22:00-02:00"),
        ("fri", "18:00-24:00", "Fri, 18:00-24:00"),
    ],
)
def test_day_part_accepts_common_formats(days, hours, expected):
    assert str(DayPart.parse(days, hours)) == expected


@pytest.mark.parametrize(
    ("days", "hours"), [("", None), ("t", None), ("mon-tue-wed", None), (None, "6"), (None, "6-6"), (None, "6-25")]
)
def test_invalid_day_parts_are_rejected(days, hours):
    with pytest.raises(ConfigError, match="such as"):
        DayPart.parse(days, hours)


def get_period_hours(zone_name, since, until, unit, day_part=None):
    zone = ZoneInfo(zone_name)
    periods = split_into_periods(
        parse_time(since, zone, NOON), parse_time(until, zone, NOON), unit, zone, day_part or DayPart()
    )
    return {period.name: period.duration_s / HOUR_S for period in periods}


def test_periods_follow_local_time_across_offset_changes():
    assert get_period_hours("Australia/Lord_Howe", "2026-10-04 01:00", "2026-10-04 04:00", "hour") == {
        "2026-10-04T01:00+10:30": 1,
        "2026-10-04T02:00+11:00": 0.5,
        "2026-10-04T03:00+11:00": 1,
    }
    assert get_period_hours("Europe/Paris", "2026-10-25 01:00", "2026-10-25 03:00", "hour") == {
        "2026-10-25T01:00+02:00": 1,
        "2026-10-25T02:00+02:00": 1,
        "2026-10-25T02:00+01:00": 1,
    }
    assert get_period_hours("Europe/Paris", "2026-03-28", "2026-03-30", "day") == {"2026-03-28": 24, "2026-03-29": 23}
    assert get_period_hours("Europe/Paris", "2026-03-22", "2026-03-30", "week") == {"2026-W12": 24, "2026-W13": 167}
    assert get_period_hours("Europe/Paris", "2026-09", "2026-11", "month") == {"2026-09": 720, "2026-10": 745}
    night = DayPart.parse("sat", "22:00-06:00")
    assert get_period_hours("Europe/Paris", "2026-03-23", "2026-04", "day", night) == {"2026-03-28": 2, "2026-03-29": 5}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from(ZONES), st.sampled_from([-22, -1, 4, 159, 187, 208]), st.integers(0, 23), st.integers(1, 23))
def test_each_quarter_hour_is_counted_in_its_local_day(zone_name, first_day, first_hour, hours):
    zone = ZoneInfo(zone_name)
    start = NOON + first_day * 24 * HOUR_S
    end = start + 4 * 24 * HOUR_S
    day_part = DayPart.parse(None, f"{first_hour}-{(first_hour + hours) % 24}")
    periods = split_into_periods(start, end, "day", zone, day_part)
    expected = {}
    for timestamp in range(int(start), int(end), 900):
        local_time = datetime.fromtimestamp(timestamp, zone)
        if (local_time.hour - first_hour) % 24 < hours:
            expected[f"{local_time:%F}"] = expected.get(f"{local_time:%F}", 0) + 900
    assert {period.name: period.duration_s for period in periods} == expected
    assert all(before.end <= after.start for before, after in pairwise(periods))
