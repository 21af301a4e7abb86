"""Determining a recording's start time from its path or its broadcast WAV header."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from streamgenre.errors import ConfigError, DataError
from streamgenre.importer.filenames import parse_filename_time
from streamgenre.importer.parsed_time import ParsedTime
from streamgenre.importer.patterns import FilenamePattern
from streamgenre.importer.timestamps import timestamp_file
from tests.support import run_ffmpeg

PARIS = ZoneInfo("Europe/Paris")
NOW = datetime.fromisoformat("2027-01-01T00:00Z").timestamp()


def parse_start_time(name, pattern=None, zone=PARIS):
    path = Path("/logs", name)
    parsed_time = FilenamePattern(pattern).parse_time(path) if pattern else parse_filename_time(path, zone)
    return parsed_time and parsed_time.to_timestamp(zone)


def parse_iso_time(text):
    local_time = datetime.fromisoformat(text)
    return local_time.replace(tzinfo=local_time.tzinfo or PARIS).timestamp()


NAMES_AT_0700 = """
fm_2026-12-04_07-00.mp3|20261204-0700.wav|202612040700.mp3|20261204070000.mp3|2026120407.mp3|2026-12-04-07.mp3
2026-12-04T07:00:00.flac|20261204T060000Z.mp3|2026-12-04 06.00 UTC.mp3|2026-12-04T01:00:00-05:00.mp3
2026-12-04_11-30+0530.mp3|2026-12-04_09-00_UTC+3.mp3|2026-12-04_07-00_CET.mp3|2026_12_04_07_00_00.MP3
2026.12.04 07.00.00.mp3|2026-12-4 7.00.mp3|2026-12-04_07h00.mp3|2026-12-04_07h00m00s.mp3|2026-12-04 7h.mp3
2026-12-04 at 7.00.00\u202fAM.m4a|2026-12-04 7am.mp3|2026-12-04_Fri_0700.mp3|2026-12-04 (Friday) 07-00.mp3
04-Dec-2026 07-00.mp3|4 December 2026 0700.mp3|Dec 4, 2026 7.00 AM.mp3|2026-Dec-04_07.mp3
Radio 101.5_2026-12-04_07-00.mp3|radio1-20261204-0700.mp3|20260101_fm_2026-12-04_07-00.mp3
2026-12-04_07-00_64k.mp3|2026-12-04-07-00-64kbps.mp3|2026-12-04_07_16bit.wav|2026-12-04_07-00 (1).mp3
2026-12-04_0700-0800.mp3|2026-12-04_07-00_08-00.mp3|2026-12-04_07-00_2026-12-04_08-00.mp3|2026-12-04_07-00_FM.mp3
2026\u201312\u201304_07\u201300.mp3|2026-12-04_07\uf02200.mp3|2026-12-04-07-00-00-00.mp3|20261204_070000_001.wav
2026-12-04_0700_z100.mp3|2026-12-04_0700_Z-Rock.mp3|2026-12-04_0700_0800.mp3
2026/12/04/07/archive.mp3|2026/12/04/07.mp3|2026-12-04/0700.mp3|2026/12/04/07-00.mp3|2025-01-01_09-00/20261204-0700.mp3
"""


@pytest.mark.parametrize("name", NAMES_AT_0700.strip().replace("\n", "|").split("|"))
def test_common_names_parse_without_a_pattern(name):
    assert parse_start_time(name) == parse_iso_time("2026-12-04 07:00")


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("2026-12-04 7.15.30 PM.mp3", "2026-12-04 19:15:30"),
        ("2026-12-04 12.00 AM.mp3", "2026-12-04 00:00"),
        ("2026-12-04_19-00_AM.mp3", "2026-12-04 19:00"),
        ("20261204_071530.250.wav", "2026-12-04 07:15:30.250"),
        ("25.12.2026 07.00.mp3", "2026-12-25 07:00"),
        ("12-25-2026_0700.mp3", "2026-12-25 07:00"),
        ("2026-10-25_02-00_CEST.mp3", "2026-10-25 00:00Z"),
        ("2026-10-25_02-00_CET.mp3", "2026-10-25 01:00Z"),
        ("2026-10-25T02-00-00+0100.mp3", "2026-10-25 01:00Z"),
    ],
)
def test_meridiems_fractions_date_orders_and_zone_suffixes_parse(name, time):
    assert parse_start_time(name) == parse_iso_time(time)


@pytest.mark.parametrize("name", ["2026-12-03_01_0700.mp3", "2026-12-04_1010_0700.mp3", "2026-12-05_07-00-08-00.mp3"])
def test_a_channel_frequency_or_end_time_is_not_parsed_as_the_start(name):
    with pytest.raises(DataError, match="--pattern"):
        parse_start_time(name)


def test_a_negative_offset_disambiguates_a_repeated_hour():
    new_york = ZoneInfo("America/New_York")
    assert parse_start_time("20261101-0100-0400.mp3", zone=new_york) == parse_iso_time("2026-11-01 05:00Z")
    assert parse_start_time("2026-11-01_01-00-0500.mp3", zone=new_york) == parse_iso_time("2026-11-01 06:00Z")


@pytest.mark.parametrize(
    "name",
    [
        *"show.mp3 2026-12-04.mp3 2026-12-04_128k.mp3 2026-12-04_part01.mp3 2026-12-04_1.mp3 261204_0700.mp3".split(),
        *"1796364000.mp3 2026-02-30_07-00.mp3 2026-12-04_25-00.mp3 2026-12-04_07-61.mp3".split(),
        *"copied-20261204-0700/show.mp3 2026-12-04/ZOOM0001.wav 2026-12-04_07-5.mp3".split(),
    ],
)
def test_names_without_a_time_return_none(name):
    assert parse_start_time(name) is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("04-12-2026_07-00.mp3", "day first or month first; pass a --pattern that has %d-%m-%Y or %m-%d-%Y"),
        ("2026-10-25_02-00.mp3", "occurs twice"),
        ("2026-03-29_02-30.mp3", "does not exist"),
        ("2026-12-04_07-00_EST.mp3", "was not on EST"),
        ("2026-12-04_07-00-0500.mp3", "could be a UTC offset"),
        ("2026-12-04_12-00_AM.mp3", "waveband"),
    ],
)
def test_ambiguous_names_are_rejected(name, cause):
    with pytest.raises(DataError, match=cause):
        parse_start_time(name)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("%d.%m.%Y %H-%M", "fm 04.12.2026 07-00.mp3"),
        ("fm_%y%m%d%H.mp3", "FM_26120407.MP3"),
        ("%-m-%-d-%y %I%p", "12-4-26 7AM.mp3"),
        ("%Y/%m/%d/*_%H%M", "2026/12/04/studio_0700.mp3"),
        ("%Y/%F_%R", "2026/2026-12-04_07:00.mp3"),
        ("%H%M_%a_%d%b%Y", "0700_Fri_04Dec2026.mp3"),
        ("%Y%j-%H%z", "2026338-06Z.mp3"),
        ("%s", "fm-1796364000.mp3"),
    ],
)
def test_patterns_parse_matching_names(pattern, name):
    assert parse_start_time(name, pattern) == parse_iso_time("2026-12-04 07:00")


@pytest.mark.parametrize("name", ["am_2026120407.mp3", "fm_202612407.mp3", "fm_2026130407.mp3"])
def test_a_name_must_match_the_pattern(name):
    with pytest.raises(DataError, match="pattern"):
        parse_start_time(name, "fm_%Y%m%d%H")


@pytest.mark.parametrize("pattern", ["", "%H-%M", "%m%d_%H", "YYYY-MM-DD", "%F %I", "%F %H%p", "%F %Q", "%F %"])
def test_an_invalid_or_incomplete_pattern_is_rejected(pattern):
    with pytest.raises(ConfigError):
        FilenamePattern(pattern)


@given(
    st.sampled_from([("Europe/Paris", "2026-10-25"), ("Australia/Lord_Howe", "2026-04-04"), ("UTC", "2026-06-01")]),
    st.integers(0, 24 * 4),
)
def test_names_near_an_offset_change_parse_correctly_or_are_rejected(zone_and_date, quarter_hour_count):
    zone, midnight = ZoneInfo(zone_and_date[0]), parse_iso_time(f"{zone_and_date[1]} 00:00Z")
    expected = datetime.fromtimestamp(midnight + 900 * quarter_hour_count, zone)
    assert parse_start_time(f"{expected:%Y-%m-%d_%H-%M%z}.mp3", zone=zone) == expected.timestamp()
    if expected.replace(fold=1 - expected.fold).utcoffset() == expected.utcoffset():
        assert parse_start_time(f"{expected:%Y%m%d-%H%M}.mp3", zone=zone) == expected.timestamp()
    else:
        with pytest.raises(DataError, match="occurs twice"):
            ParsedTime(expected.replace(tzinfo=None)).to_timestamp(zone)


@pytest.mark.parametrize(
    "name",
    [
        *"2025-03-04/07/07-30-15.mp3 2025/03/04/07/073015.mp3 2025-03-04/07/07h30m15s.mp3".split(),
        *"2025-03-04_2025-03-04_07-30-15.mp3 2025-03-04_07.30.15 2025/03/05/../04/07-30-15.mp3".split(),
        *"2025-03-04_07-30-15_0001.wav 2025-03-04_07-30-15_ch02.wav 2025-03-04_07-30-15_98.5FM.mp3".split(),
    ],
)
def test_repeated_fields_and_unrelated_numbers_do_not_change_the_time(name):
    assert parse_start_time(name) == parse_iso_time("2025-03-04 07:30:15")


def try_parse_start_time(name, pattern=None):
    try:
        return parse_start_time(name, pattern, UTC)
    except DataError as error:
        assert "pattern" in str(error)
        return None


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        *((name, None) for name in ["2025-03-04/07/07-30.mp3", "2025-03-04/01/07-30.mp3", "2025-03-04/07/07.mp3"]),
        *((name, None) for name in ["2025-03-04_0730_15.mp3", "2025-03-04_07h_30m.mp3", "2025-03-04 07Uhr30.mp3"]),
        *((name, None) for name in ["0730_2025-03-04_01.mp3", "2025-03-04_01_studio_0730.mp3"]),
        *((name, None) for name in ["2025-03-04_1741073400.mp3", "2025-03-04/20250304.mp3", "2023/03/04/230304.mp3"]),
        *((name, None) for name in ["2025/03/04/03-04_07-30.mp3", "2025-03-04 7.00-8.00 PM.mp3"]),
        ("2025-03-20_10-00_2025-03-04_07-30.mp3", None),
        ("2025-03-04_07-30.mp3", "%F_%H"),
        ("2025-03-04_studio_0730.mp3", "%F"),
        ("04.03.2025 07-30-15.mp3", "%d.%m.%Y %H-%M"),
        ("04.03.2025 07-30 PM.mp3", "%d.%m.%Y %H-%M"),
        ("2025-03-04_0700-0800.mp3", "%F_%H%M-%H%M"),
        ("2025-03-04/070015.mp3", "%F/*%H%M"),
        ("2025-03-04/studio_1010_0730.mp3", "%F/*_%H%M"),
    ],
)
def test_names_with_unparsed_digits_are_rejected(name, pattern):
    assert try_parse_start_time(name, pattern) is None


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("2026-12-04_07-00_15.mp3", "%F_%H-%M_*"),
        ("1010_2026-12-04_07.mp3", "*_%F_%H"),
        ("04.12.2026 0700-0800.mp3", "%d.%m.%Y %H%M"),
        ("04.12.2026 0700 - 04.12.2026 0800.mp3", "%d.%m.%Y %H%M"),
        ("2026-12-03/2026-12-04_07.mp3", "%F/%F_%H"),
        ("2026-12-04_07h-09h.mp3", None),
        ("2026-12-04_07_32k_fm.mp3", None),
    ],
)
def test_digits_covered_by_a_wildcard_range_or_unit_are_accepted(name, pattern):
    assert parse_start_time(name, pattern) == parse_iso_time("2026-12-04 07:00")


DIRECTORY_LAYOUTS = ["%Y-%m-%d/", "%Y/%m/%d/", "%Y%m%d/", "%Y/%Y-%m-%d/", "%Y-%m-%d/%H/", "%Y/%m/%d/%H/", "%F/01/"]
NAME_PREFIXES = ["", "fm_", "%Y%m%d_", "%Y-%m-%d_", "%y%m%d_", "%m%d_", "%m-%d_"]
TIME_LAYOUTS = ["%H-%M-%S", "%H%M%S", "%H-%M", "%H%M", "%H.%M.%S", "%Hh%M", "%H%M_%S", "%H_%M-%S", "%Hh_%Mm"]


@given(
    st.datetimes(datetime(2010, 1, 1), datetime(2030, 1, 1)),
    st.sampled_from(DIRECTORY_LAYOUTS),
    st.sampled_from(NAME_PREFIXES),
    st.sampled_from(TIME_LAYOUTS),
    st.sampled_from(["", "_128k", "_ch1"]),
)
@example(datetime(2025, 3, 4, 7, 30), "%Y-%m-%d/%H/", "", "%H-%M-%S", "")
def test_any_layout_is_parsed_correctly_or_rejected(start, directory, prefix, time_layout, suffix):
    start = start.replace(second=start.second if "%S" in time_layout else 0, microsecond=0, tzinfo=UTC)
    layout = directory + prefix + time_layout
    name = f"{start:{layout}}{suffix}.mp3"
    assert try_parse_start_time(name) in (None, start.timestamp())
    assert parse_start_time(name, layout, UTC) == start.timestamp()
    if "%S" in time_layout:  # A pattern that omits the seconds must not drop them.
        assert try_parse_start_time(name, layout.partition("%S")[0].rstrip("-_.")) in (None, start.timestamp())


def write_broadcast_wav(path, time, reference_s, *options):
    tags = {"origination_date": "2026:12:04", "origination_time": time, "time_reference": int(reference_s * 8000)}
    metadata = [part for name, value in tags.items() for part in ("-metadata", f"{name}={value}")]
    run_ffmpeg(
        "-f", "lavfi", "-i", "sine=r=8000:d=1", "-write_bext", 1, "-metadata", "date=1999", *metadata, *options, path
    )
    return path


@pytest.mark.parametrize(
    ("name", "time", "reference_s", "options", "start"),
    [
        ("take.wav", "07:23:10", 0, [], "07:23:10"),
        ("take.wav", "07-23-10", 26590.5, ["-rf64", "always"], "07:23:10.5"),
        ("2026-12-04-07.wav", "07:23:10", 0, [], "07:23:10"),
        ("2026-12-04_09-00.wav", "07:23:10", 0, [], "09:00"),
    ],
)
def test_a_broadcast_wav_header_gives_the_start_time(tmp_path, name, time, reference_s, options, start):
    path = write_broadcast_wav(tmp_path / name, time, reference_s, *options)
    assert timestamp_file(path, PARIS, None, NOW).start_time == parse_iso_time(f"2026-12-04 {start}")


@pytest.mark.parametrize(
    ("time", "reference_s", "start"),
    [
        ("00:00:00", 86399.5, "2026-12-03 23:59:59.5"),
        ("00:00:02", 86398, "2026-12-03 23:59:58"),
        ("23:59:59", 0.5, "2026-12-05 00:00:00.5"),
        ("00:01:00", 86399.5, "2026-12-03 23:59:59.5"),
        ("00:00:00", 3600, "2026-12-04 01:00"),
    ],
)
def test_a_broadcast_wav_near_midnight_gets_the_correct_date(tmp_path, time, reference_s, start):
    path = write_broadcast_wav(tmp_path / "take.wav", time, reference_s)
    assert timestamp_file(path, PARIS, None, NOW).start_time == parse_iso_time(start)


def test_a_midnight_origination_time_that_may_be_the_end_is_rejected(tmp_path):
    path = write_broadcast_wav(tmp_path / "take.wav", "00:00:00", 86400 - 120, "-af", "apad=whole_dur=120")
    with pytest.raises(DataError, match="the date is ambiguous"):
        timestamp_file(path, PARIS, None, NOW)


def test_a_conflicting_header_or_a_future_start_is_rejected(tmp_path):
    with pytest.raises(DataError, match="origination time 7:23:10 conflicts with the time reference 1:00:00"):
        timestamp_file(write_broadcast_wav(tmp_path / "a.wav", "07:23:10", 3600), PARIS, None, NOW)
    with pytest.raises(DataError, match="future"):
        timestamp_file(
            write_broadcast_wav(tmp_path / "a.wav", "07:23:10", 0), PARIS, None, NOW - timedelta(60).total_seconds()
        )
