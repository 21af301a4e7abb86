"""How reports present quota verdicts, adverts and jingles."""

import csv
import html
import io
import json
import re
import shlex

import pytest
from click.testing import CliRunner

from streamgenre.cli.report import report as report_command
from streamgenre.history import corrections
from streamgenre.history.query import Query, query_spans
from streamgenre.reports.airtime import build_report
from streamgenre.reports.quota_tables import build_quota_sections
from streamgenre.reports.quotas import evaluate_quotas
from streamgenre.settings.schema import Quota
from tests.support import run_cli
from tests.support.history import HOUR_S, make_outage, make_segment, run_query, write_history

QUOTA_TOML = '[[quotas]]\nname = "{}"\ngenre = "jazz"\nat_least = {}\nper = "hour"\n'


@pytest.fixture
def report_options(tmp_path):
    """Options for a history with one hour confirmed as half jazz, one unmonitored hour and one unreviewed hour."""
    segments = [make_segment(0, 1800, "jazz"), make_segment(1800, HOUR_S, "rock")]
    state_dir = write_history(tmp_path / "my state", [*segments, make_segment(2 * HOUR_S, 2.99 * HOUR_S, "jazz")])
    for span in list(query_spans(state_dir, Query()))[:2]:
        corrections.correct_segment(state_dir, span.id)
    (tmp_path / "c.toml").write_text(QUOTA_TOML.format("low", 0.3) + QUOTA_TOML.format("high", 0.6))
    return ["--config", str(tmp_path / "c.toml"), "--state-dir", str(state_dir), "--tz", "Europe/Paris"]


def render_report(*options):
    result = CliRunner().invoke(report_command, options, catch_exceptions=False)
    assert result.exit_code == 3
    return result.stdout


def test_the_terminal_marks_missed_quotas_and_gives_a_command_that_works(report_options):
    lines = render_report(*report_options).splitlines()
    row_indexes = [index for index, line in enumerate(lines) if line.startswith("a       2026")]
    verdicts = ["met", "not monitored", "too close to call", "missed", "not monitored", "too close to call"]
    for index, verdict in zip(row_indexes, verdicts, strict=True):
        assert f"  {verdict}  " in lines[index] and lines[index].endswith("MISSED") == (verdict == "missed")
    assert "Import 2026-03-29 13:00 to 14:00" in lines[row_indexes[1] + 1]
    assert "Verdicts: 1 missed, 1 met, 2 not monitored, 2 too close to call." in lines
    (command,) = (line for line in lines if line.startswith("    streamgenre audit"))
    assert "a@" in run_cli(*shlex.split(command)[1:]).stdout


def test_html_and_csv_have_each_verdicts_reason(report_options, tmp_path):
    page = render_report(*report_options, "--format", "html")
    output = run_query("report", tmp_path / "my state", *report_options, "--format", "csv", status=3)
    rows = [row for row in csv.DictReader(io.StringIO(output)) if row["group"] == "quota"]
    assert len(rows) == 6 and all(row["reason"] and row["reason"] in html.unescape(page) for row in rows)
    assert [rows[0][name] for name in ("lowest", "highest", "cause")] == ["0.5", "0.5", "decided"]
    assert re.findall('<tbody class="(.*)">', page) == ["met", "open", "open", "missed", "open", "open"]


def test_a_quotas_row_states_an_outage_that_its_coverage_includes(tmp_path):
    write_history(tmp_path, [make_segment(0, 0.4, "jazz")], [make_outage(0.4, HOUR_S)])
    results = evaluate_quotas(tmp_path, [Quota(name="q", genre="jazz", at_least=0.3, per="hour", tz="UTC")], Query())
    ((row,),) = (section.rows for section in build_quota_sections(results, None))
    assert row.cells[3] == "-" and row.reason.endswith("The coverage includes 1:00:00 of outage.")


def test_a_report_without_since_has_the_range_and_coverage_of_its_quota(tmp_path):
    write_history(tmp_path, [make_segment(900, 1800, "jazz")])
    (tmp_path / "c.toml").write_text(QUOTA_TOML.format("low", 0.3))
    options = ["--config", tmp_path / "c.toml", "--state-dir", tmp_path, "--tz", "Europe/Paris", "--format", "json"]
    report = json.loads(CliRunner().invoke(report_command, list(map(str, options))).stdout)
    assert (report["since"], report["until"]) == ("2026-03-29T12:00:00+02:00", "2026-03-29T13:00:00+02:00")
    assert report["coverage"]["a"] == report["quotas"][0]["coverage"] == 0.25


def test_adverts_and_jingles_are_airtime_but_neither_music_nor_songs(tmp_path):
    segments = [make_segment(start, start + 60, "rock") for start in (0, 60, 120)]
    write_history(tmp_path, [*segments, make_segment(180, 240, kind="speech")])
    for span, category in zip(
        list(query_spans(tmp_path, Query())), ["song", "advert", "jingle", "advert"], strict=True
    ):
        corrections.correct_segment(tmp_path, span.id, category=category)
    rows = build_report(tmp_path, Query()).to_dict()["rows"]
    assert [(row["group"], row["name"], row["share_once"], row["songs"]) for row in rows] == [
        ("genre", "rock", 0.25, 1),
        ("kind", "music", 0.25, 1),
        ("category", "advert", 0.5, None),
        ("category", "jingle", 0.25, None),
    ]
