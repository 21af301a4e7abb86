"""Quota settings, and verdicts from the model's error rates."""

from dataclasses import replace

import msgspec
import pytest

from streamgenre.history.corrections import correct_segment, list_corrected_segments, undo_correction
from streamgenre.history.query import Query
from streamgenre.reports.airtime import build_report
from streamgenre.reports.quotas import assess_quota_risks, evaluate_quotas
from streamgenre.settings.schema import Quota
from tests.support import run_cli, run_cli_failure
from tests.support.history import HOUR_S, NOON, make_outage, make_segment, run_json_query, run_query, write_history
from tests.support.quotas import (
    DAY_S,
    DAY_START_S,
    ERROR_RATES,
    evaluate_quota,
    make_quota,
    make_range,
    predict_labels,
    write_day,
)

OPEN = "too close to call"


def write_mix(state_dir, **counts):
    return write_day(state_dir, [label for label, count in counts.items() for _ in range(count)])


@pytest.mark.parametrize(
    "counts",
    [
        {"jazz": 100, "rock": 60, "speech": 40},
        {"jazz": 90, "blues": 30, "rock": 80},
        {"rock": 150, "speech": 50},
        {"jazz": 140, "speech": 60},
        {"blues": 200},
    ],
)
def test_the_interval_holds_the_true_share_and_decides_a_distant_limit(tmp_path, counts):
    write_day(tmp_path, predict_labels([label for label, count in counts.items() for _ in range(count)]))
    true_share = counts.get("jazz", 0) / 200
    lower_bound, upper_bound = evaluate_quota(tmp_path).bounds
    assert lower_bound <= true_share <= upper_bound
    assert true_share - 0.4 < lower_bound < upper_bound < true_share + 0.4


def test_the_interval_depends_on_neither_the_limit_nor_repeated_hours(tmp_path):
    labels = ["jazz", "jazz", "rock", "rock", "speech"]
    for name, repeat_count in (("few", 1), ("some", 20), ("many", 200)):
        write_day(tmp_path / name, labels * repeat_count)
    results = [
        evaluate_quota(tmp_path / "some", **limit)
        for limit in ({"at_least": 0.01}, {"at_most": 0.01}, {"at_most": 0.4})
    ]
    assert [result.verdict for result in results] == ["met", "missed", OPEN]
    assert [result.cause for result in results] == ["decided", "decided", "model_errors"]
    assert len({result.bounds for result in results}) == 1
    assert evaluate_quota(tmp_path / "many").bounds == pytest.approx(results[0].bounds)
    assert evaluate_quota(tmp_path / "few").upper_bound > results[0].upper_bound


@pytest.mark.parametrize(
    ("error_rates", "fields"),
    [
        (None, {}),
        (None, {"genre": None, "kind": "speech"}),
        (replace(ERROR_RATES, genres={}), {}),
        (ERROR_RATES, {"genre": "advert"}),
        (ERROR_RATES, {"genre": ("jazz", "polka")}),
        (ERROR_RATES, {"genre": None, "category": "advert"}),
    ],
)
def test_a_label_without_error_rates_has_no_verdict(tmp_path, error_rates, fields):
    write_day(tmp_path, ["rock"] * 100, error_rates=error_rates)
    result = evaluate_quota(tmp_path, at_most=0.9, **fields)
    assert (result.verdict, result.bounds, result.cause) == (OPEN, (0, 1), "no_error_rates")
    assert "Audit about 100" in result.reason


def test_each_segment_keeps_the_rates_of_the_model_that_labelled_it(tmp_path):
    write_day(tmp_path, ["rock"] * 80, duration_s=0.8 * DAY_S)
    rated_bound = evaluate_quota(tmp_path, make_range(0, 0.8 * DAY_S)).upper_bound
    write_day(tmp_path, ["rock"] * 20, 0.8 * DAY_S, 0.2 * DAY_S, error_rates=None)
    assert rated_bound < 0.2 and evaluate_quota(tmp_path).bounds == pytest.approx((0, 0.8 * rated_bound + 0.2))


@pytest.mark.parametrize(
    ("fields", "expected_share", "description"),
    [
        ({"genre": ("jazz", "Blues")}, 0.4, "jazz and Blues at least 30%"),
        ({"genre": ("jazz", "blues"), "of": "music"}, 0.8, "jazz and blues at least 30% of music"),
        ({"genre": None, "kind": "speech"}, 0.5, "speech at least 30%"),
    ],
)
def test_a_quota_can_name_several_genres_or_a_kind_and_be_of_music(tmp_path, fields, expected_share, description):
    write_mix(tmp_path, jazz=30, blues=10, rock=10, speech=50)
    result = evaluate_quota(tmp_path, **fields)
    assert (result.share, result.quota.description) == (pytest.approx(expected_share), description)
    assert expected_share - 0.35 < result.lower_bound < expected_share < result.upper_bound


def test_an_advert_is_airtime_but_not_music(tmp_path):
    spans = write_mix(tmp_path, jazz=6, rock=3, speech=3)
    assert {correct_segment(tmp_path, span.id, category="Advert").span.category for span in spans[:3]} == {"advert"}
    assert correct_segment(tmp_path, spans[0].id).span.category == "advert" and not list_corrected_segments(tmp_path)
    subjects = [{}, {"of": "music"}, {"genre": None, "kind": "music"}, {"genre": None, "category": "advert"}]
    assert [evaluate_quota(tmp_path, **fields).share for fields in subjects] == [0.25, 0.5, 0.5, 0.25]
    assert correct_segment(tmp_path, spans[0].id, genres=["jazz"]).span.category is None
    assert undo_correction(tmp_path, spans[0].id).span.category == "advert"


def test_unmonitored_time_is_named_as_the_cause(tmp_path):
    write_day(tmp_path, ["rock"] * 60, duration_s=6 * HOUR_S)
    write_history(tmp_path, [], [make_outage(DAY_START_S + 6 * HOUR_S, DAY_START_S + 7 * HOUR_S)])
    result = evaluate_quota(tmp_path)
    assert (result.verdict, result.cause, result.needed_answer_count) == (OPEN, "unmonitored_time", None)
    assert result.reason == "4:00:00 was not monitored, and could decide it. Import 2026-03-30 14:00 to 18:00."
    assert evaluate_quota(tmp_path, at_least=0.6).verdict == "missed"


def test_quotas_skip_inactive_sources_and_include_expected_ones(tmp_path):
    write_mix(tmp_path, jazz=90, rock=10)
    write_history(tmp_path, [make_segment(0, 60, source="gone")])
    results = evaluate_quotas(tmp_path, [make_quota()], make_range(0, DAY_S), expected_sources=["new"])
    assert {result.source: result.verdict for result in results} == {"a": "met", "new": "not monitored"}


def test_a_period_of_dead_air_misses_a_minimum(tmp_path):
    write_history(tmp_path, [make_segment(DAY_START_S, DAY_START_S + HOUR_S, kind="silence", dead_air=True)])
    result = evaluate_quota(tmp_path, make_range(0, HOUR_S))
    assert (result.verdict, result.share) == ("missed", None) and "no airtime" in result.reason


def test_confirming_music_without_a_genre_gives_no_verdict(tmp_path):
    for span in write_day(tmp_path, [""] * 10):
        correct_segment(tmp_path, span.id)
    result = evaluate_quota(tmp_path, at_most=0.05)
    assert (result.verdict, result.bounds) == (OPEN, (0, 1))


def test_voluntary_corrections_change_the_share_but_not_the_interval(tmp_path):
    spans = write_mix(tmp_path, jazz=45, blues=15, rock=40)
    bounds = evaluate_quota(tmp_path).bounds
    correct_segment(tmp_path, spans[0].id)
    correct_segment(tmp_path, spans[50].id, genres=["jazz"])
    result = evaluate_quota(tmp_path)
    assert (result.share, result.bounds) == (pytest.approx(0.46), pytest.approx(bounds))
    assert (result.audited_count, result.to_dict()["corrected_seconds"]) == (0, 360)
    assert build_report(tmp_path, Query()).to_dict()["corrected"] == {"a": 0.01}
    assert "corrected 6:00 (1.0%). A user has confirmed 6:00" in run_query("report", tmp_path)


def test_a_fully_reviewed_period_is_exact(tmp_path):
    for index, span in enumerate(write_day(tmp_path, ["rock"] * 10, error_rates=None)):
        correct_segment(tmp_path, span.id, genres=["jazz" if index < 3 else "blues"])
    result = evaluate_quota(tmp_path)
    assert (result.verdict, result.bounds) == ("met", pytest.approx((0.3, 0.3)))


def test_the_exit_status_reflects_the_verdict(tmp_path):
    def write_config(rule):
        text = f'state_dir = "state"\n[[quotas]]\nname = "day"\nhours = "08:00-18:00"\nper = "day"\n{rule}'
        (tmp_path / "c.toml").write_text(text)
        return "--config", tmp_path / "c.toml"

    state_dir = tmp_path / "state"
    write_mix(state_dir, jazz=40, rock=60)
    for limit, status, verdict in [(0.05, 0, "met"), (0.9, 3, "missed"), (0.4, 4, OPEN)]:
        config = write_config(f'genre = ["jazz"]\nat_least = {limit}')
        (result,) = run_json_query("report", state_dir, *config, status=status)["quotas"]
        assert (result["verdict"], result["audited_count"]) == (verdict, 0) and result["reason"]
    for format_name in ("table", "csv", "html"):
        assert OPEN in run_cli("report", *config, "--tz", "Europe/Paris", "--format", format_name, status=4).stdout
    assert "did you mean 'jazz'" in run_cli_failure("report", *write_config('genre = "jaz"\nat_least = 0.3'))
    config = write_config('genre = "jazz"\nat_least = 0.3\nsources = ["b"]')
    assert "no source 'b'" in run_cli_failure("report", *config)


def test_a_quota_is_at_risk_while_its_share_violates_the_limit(tmp_path):
    write_mix(tmp_path, jazz=2, rock=8)

    def assess_risks(elapsed_hours, **fields):
        now = NOON + DAY_START_S + HOUR_S * elapsed_hours
        return assess_quota_risks(tmp_path, make_quota(**fields), ["a", "b"], now, 600)

    assert assess_risks(4) == {"a": None}
    assert assess_risks(8) == {"a": "25.0% so far in 2026-03-30, where the quota is Jazz at least 30%"}
    assert assess_risks(0.1, at_most=0.3) == assess_risks(-1, at_most=0.3) == {}
    assert assess_risks(8, genre="polka") == assess_risks(8, genre=None, category="advert") == {}


def test_risk_is_not_assessed_below_the_minimum_airtime(tmp_path):
    write_day(tmp_path, ["rock"], HOUR_S, 15)
    assert assess_quota_risks(tmp_path, make_quota(), ["a"], NOON + DAY_START_S + HOUR_S + 15, 600) == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"genre": "jazz", "at_least": 30}, "0.3 for 30%"),
        ({"genre": "jazz", "at_least": float("nan")}, "from 0 to 1"),
        ({"genre": "jazz"}, "at_least or at_most"),
        ({"genre": "jazz", "kind": "music", "at_most": 1}, "exactly one of genre, kind and category"),
        ({"genre": [], "at_most": 1}, "exactly one of"),
        ({"genre": ["jazz", " "], "at_most": 1}, "one line of text"),
        ({"category": "news", "at_most": 1}, "not one of song, advert, jingle"),
        ({"genre": "jazz", "of": "songs", "at_most": 1}, '"airtime" or "music"'),
        ({"kind": "speech", "of": "music", "at_most": 1}, "only to a genre"),
        ({"kind": "talk", "at_most": 1}, "not one of"),
        ({"kind": "speech", "at_least": 0.5, "at_most": 0.4}, "above"),
        ({"kind": "speech", "at_most": 1, "days": "someday"}, "such as mon-fri"),
        ({"kind": "speech", "at_most": 1, "tz": "Paris"}, "time zone"),
    ],
)
def test_an_invalid_quota_is_rejected(fields, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert({"name": "q", **fields}, Quota)
