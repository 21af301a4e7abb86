"""Airtime reports and quotas."""

import csv
import io
import re
import sqlite3
from contextlib import closing
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre.genres import get_primary_lineage
from streamgenre.history.query import Query
from streamgenre.history.writer import HistoryWriter
from streamgenre.output import exports
from streamgenre.reports.airtime import build_report
from streamgenre.reports.html import render_report_html
from streamgenre.reports.tables import build_source_table, iter_csv_rows
from tests.support import run_cli
from tests.support.browsers import browser, tab  # noqa: F401
from tests.support.history import (
    HOUR_S,
    NOON,
    PARIS,
    make_model,
    make_outage,
    make_segment,
    run_json_query,
    run_query,
    write_history,
)

AFTERNOON_OPTIONS = ["--since", "2026-03-29 11:00", "--until", "2026-03-29 17:00"]
GENRES = ["rock", "metal", "punk", "jazz", "blues"]


@pytest.fixture
def state_dir(tmp_path):
    segments = [
        make_segment(-1800, 1800, "rock", "punk"),
        make_segment(1800, 3600, "jazz", "rock"),
        make_segment(3600, 5400, kind="speech"),
        make_segment(5400, 6000, kind="noise", dead_air=True, detail="hum"),
        make_segment(-48 * HOUR_S, -47 * HOUR_S, "pop", source="b"),
    ]
    return write_history(tmp_path, segments, [make_outage(6000, 7200)])


def get_field_by_row_name(state_dir, field, **filters):
    return {row["name"]: row[field] for row in build_report(state_dir, Query(**filters)).to_dict()["rows"]}


def test_report_has_the_documented_seconds_and_shares(state_dir):
    report = run_json_query("report", state_dir, *AFTERNOON_OPTIONS)
    fields = ("name", "seconds", "share", "share_as_best", "share_once", "parent")
    assert [tuple(map(row.get, fields)) for row in report["rows"]] == [
        ("rock", 5400, 0.75, 0.5, 0.5, None),
        ("punk", 3600, 0.5, 0, 0.5, "rock"),
        ("jazz", 1800, 0.25, 0.25, 0.25, None),
        ("music", 5400, 0.75, None, 0.75, None),
        ("speech", 1800, 0.25, None, 0.25, None),
        ("dead_air", 600, 0.0667, None, 0.0667, None),
        ("outage", 1200, 0.1333, None, 0.1333, None),
    ]
    assert report["coverage"] == {"a": 0.4167, "b": 0} and report["rows"][-2]["causes"] == {"hum": 600}
    table = [line.split() for line in run_query("report", state_dir, *AFTERNOON_OPTIONS).splitlines()]
    assert ["rock", "1:00:00", "50.0%", "1", "75.0%"] in table and table[2][:3] == ["a.", "Coverage", "41.7%:"]
    assert ["dead", "air", "(hum", "10:00)", "10:00", "6.7%"] in table


def test_unmonitored_time_is_distinct_from_a_zero_share(state_dir):
    options = ["--source", "a", "--genre", "Jazz", "--by", "hour", *AFTERNOON_OPTIONS]
    output = run_query("report", state_dir, *options, "--format", "csv")
    assert output.startswith("source,period,group,name,seconds,share,share_as_best,")
    assert [(row["name"], row["share"], row["coverage"]) for row in csv.DictReader(io.StringIO(output))] == [
        ("jazz", "0.0", "0.5"),
        ("jazz", "0.5", "1.0"),
        ("jazz", "0.0", "1.0"),
        ("dead_air", "0.1667", "1.0"),
        ("outage", "0.3333", "1.0"),
        *[("monitored", "0.0", "0.0")] * 3,
    ]
    assert [period["coverage"] for period in run_json_query("report", state_dir, *options)["periods"]] == [
        0.5,
        1,
        1,
        0,
        0,
        0,
    ]
    assert "14:00+02:00 and 2 more      0.0%  not monitored" in run_query("report", state_dir, *options)


@pytest.mark.parametrize("filters", [{"genres": ("jazz",)}, {"kinds": ("speech",)}, {"kinds": ("outage",)}])
def test_outages_and_dead_air_are_stated_under_any_filter(state_dir, filters):
    report = build_report(state_dir, Query(("a",), **filters))
    assert [row["seconds"] for row in report.to_dict()["rows"] if row["group"] == "apart"] == [600, 1200]
    table = build_source_table(report, "a")
    assert [row[0] for row in table.rows[-2:]] == ["dead air (hum 10:00)", "outage"]
    summary = "10:00 of dead air and 20:00 of outage, which leaves 2:00:00 of airtime"
    assert summary in table.title and summary in render_report_html(report, [])


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(st.lists(st.sampled_from(GENRES), unique=True, max_size=3), min_size=1, max_size=12),
    st.lists(st.sampled_from(GENRES), unique=True, min_size=2),
)
def test_the_total_of_several_genres_counts_each_second_once(tmp_path_factory, genre_sets, selected_genres):
    segments = [make_segment(60 * index, 60 * index + 60, *genres) for index, genres in enumerate(genre_sets)]
    report = build_report(write_history(tmp_path_factory.mktemp("history"), segments), Query(genres=selected_genres))
    (total,) = (row for row in report.to_dict()["rows"] if row["group"] == "total")
    lineages = [get_primary_lineage(genres, {}) for genres in genre_sets]
    expected_count = sum(not set(selected_genres).isdisjoint(lineage) for lineage in lineages)
    assert (total["seconds_once"], total["songs"]) == (60 * expected_count, expected_count)
    assert total["seconds"] == 60 * sum(not set(selected_genres).isdisjoint(genres) for genres in genre_sets)


def test_the_total_is_in_every_format(state_dir):
    report = build_report(state_dir, Query(("a",), ("punk", "Rock", "jazz", "folk")), "day")
    name = "punk + rock + jazz + folk"
    assert [f"total of {name}", "1:30:00", "75.0%"] in [row[2:5] for row in build_source_table(report, "a").rows]
    assert ("total", name, 5400, 0.75) in [row[2:6] for row in iter_csv_rows(report, [])]
    assert f"total of {name} 75.0% (1:30:00)" in render_report_html(report, [])


@pytest.mark.parametrize("since", [0, NOON - HOUR_S], ids=["clipped hour", "whole hour"])
def test_a_fraction_of_a_second_does_not_stand_for_an_hour(tmp_path, since):
    write_history(tmp_path, [make_segment(-0.4, 0, "rock"), make_segment(0, 1800, "jazz")])
    report = build_report(tmp_path, Query(since=since, until=NOON + HOUR_S, zone=PARIS), "hour")
    assert build_source_table(report, "a").rows[0][2:] == ["rock", "<0:01", "-", "0", "-"]
    page = render_report_html(report, [])
    assert "rock 100" not in page and "too little airtime for shares" in page
    paths = {name: path for path, name in re.findall(r'd="([^"]*)"><title>([^<]*)', page)}
    assert "rock" not in paths and paths["jazz"] == "M1 500h1v500h-1z"


def test_days_and_hours_restrict_the_counted_time(state_dir):
    report = run_json_query(
        "report", state_dir, *AFTERNOON_OPTIONS, "--days", "sun", "--hours", "12:15-12:45,16:00-16:30"
    )
    assert [(row["name"], row["seconds"]) for row in report["rows"][:3]] == [
        ("rock", 1800),
        ("jazz", 900),
        ("punk", 900),
    ]
    assert report["coverage"]["a"] == 0.5
    assert run_json_query("report", state_dir, *AFTERNOON_OPTIONS, "--days", "mon-fri")["rows"] == []


def test_an_open_segment_is_counted(tmp_path):
    write_history(tmp_path, [make_segment(0, 60, "rock")], drafts=[make_segment(60, 240, "bj\u00f6rk")])
    assert get_field_by_row_name(tmp_path, "share_once") == {"bj\u00f6rk": 0.75, "rock": 0.25, "music": 1}


def test_overlapping_spans_are_counted_once(tmp_path):
    write_history(tmp_path, [make_segment(0, 100, "rock")])
    with closing(sqlite3.connect(tmp_path / "history.sqlite")) as database, database:
        for start, end in [(0, 100), (20, 30), (50, 150)]:
            row = NOON + start, NOON + end, '["rock"]'
            database.execute(
                "INSERT INTO spans (source, kind, start_time, end_time, genres) VALUES ('a', 'music', ?, ?, ?)", row
            )
    report = build_report(tmp_path, Query(since=NOON, until=NOON + 200)).to_dict()
    assert report["coverage"] == {"a": 0.75} and report["rows"][0]["seconds"] == 150


def test_subgenre_time_is_included_in_parent_time(tmp_path):
    genre_sets = [["rock", "metal", "punk"], ["punk", "rock"], ["rock"], ["Hip Hop", "rock", "metal"], ["hip-hop"], []]
    segments = [make_segment(60 * index, 60 * index + 60, *genres) for index, genres in enumerate(genre_sets)]
    expected = {"rock": 180, "metal": 60, "punk": 60, "hip-hop": 120, "unsure": 60, "music": 360}
    assert get_field_by_row_name(write_history(tmp_path, segments), "seconds_once") == expected
    segments = [*segments[:3], make_segment(0, 60, "jazz"), make_segment(0, 60, "rock", dead_air=True, detail="loop")]
    summary = "a: 5:00; music 80%, dead air 20%; of the music: rock 75% (metal 25%, punk 25%), jazz 25%\n"
    assert exports.format_summary(segments) == summary


def test_the_stored_taxonomy_is_used(tmp_path):
    with closing(HistoryWriter(write_history(tmp_path, [make_segment(0, 60, "jazz", "bebop")]))) as writer:
        writer.add_model(make_model(["jazz", "bebop"], {"bebop": "jazz"}))
    assert get_field_by_row_name(tmp_path, "share_once")["bebop"] == 1


def test_songs_are_counted(tmp_path):
    split_song = [make_segment(0, 40, "pop", title="One"), make_segment(40, 200, "rock", title="One")]
    jingle = make_segment(200, 205, "pop")
    untitled = [make_segment(205, 400, "jazz"), make_segment(400, 600, "jazz")]
    show = [make_segment(start, start + 300, "folk", title="Folk hour") for start in (600, 900, 1200)]
    write_history(tmp_path, [*split_song, jingle, *untitled, *show])
    assert get_field_by_row_name(tmp_path, "songs") == {"rock": 1, "pop": 0, "jazz": 2, "folk": 3, "music": 6}


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(15, 3600), min_size=1, max_size=60), st.sampled_from(["hour", "day", "week", "month"]))
def test_periods_add_up_to_the_total(tmp_path_factory, lengths, by):
    edges = list(accumulate(lengths, initial=-15 * HOUR_S))
    state_dir = write_history(tmp_path_factory.mktemp("history"), map(make_segment, edges, edges[1:]))
    report = build_report(state_dir, Query(kinds=("music",), zone=PARIS), by).to_dict()
    assert sum(row["seconds"] for row in report["rows"]) == sum(lengths)
    assert sum(row["songs"] for row in report["rows"]) == len(lengths)
    assert {period["coverage"] for period in report["periods"]} == {1}


@pytest.mark.parametrize("filter_options", [["--genre", "funk"], ["--kind", "music"], ["--kind", "dead_air"]])
def test_html_has_a_chart_for_each_filter(state_dir, filter_options):
    process = run_cli(
        "report", "--state-dir", state_dir, "--format", "html", "--by", "hour", *AFTERNOON_OPTIONS, *filter_options
    )
    assert process.stderr == "" and f"a: share of {filter_options[1].replace('_', ' ')}, by hour" in process.stdout


def test_html_fits_a_narrow_viewport(state_dir, tab):  # noqa: F811
    write_history(state_dir, [make_segment(0, 9, "<script>alert(1)</script>", source="<img src=x onerror=alert(1)>")])
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.set_content(run_query("report", state_dir, "--format", "html", "--by", "hour", *AFTERNOON_OPTIONS))
    text = tab.inner_text("body")
    for expected_text in (
        "2026-03-29 11:00",
        "Europe/Paris",
        "Model: m",
        "Method",
        "Coverage 41.7%",
        "<script>alert(1)",
    ):
        assert expected_text in text
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    sizes = "[...document.querySelectorAll('body *')].map(node => parseFloat(getComputedStyle(node).fontSize))"
    assert min(tab.evaluate(sizes)) >= 12
    chart = tab.get_by_label("a: share of airtime, by hour")
    boxes = chart.evaluate("""chart => Object.fromEntries([...chart.querySelectorAll('path')].map(path => {
        const {x, width, height} = path.getBBox();
        return [path.textContent, [x, width, height]];
    }))""")
    assert boxes["jazz"] == [1, 1, 500] and boxes["rock"] == [0, 2, 500] and boxes["not monitored"] == [0, 6, 1000]
