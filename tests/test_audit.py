"""Audits: drawing, storing, answering, and the interval that the answers give."""

import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from streamgenre.audit.shares import estimate_share
from streamgenre.audit.store import Draw, SourceSample
from streamgenre.audit.targets import QuotaTarget
from streamgenre.audit.unaudited import UnauditedEstimator
from streamgenre.errors import ConfigError
from streamgenre.excerpts.sampling import SEED_FILE_NAME, compute_sampling_key, load_sampling_seed
from streamgenre.history.corrections import correct_segment
from streamgenre.history.query import Query
from streamgenre.history.repair import repair_if_corrupt
from streamgenre.history.schema import Span
from streamgenre.reports.audits import draw_audit, evaluate_audit, extend_audit, list_audits, read_audit, set_skipped
from streamgenre.settings.schema import Config
from tests.support import run_cli
from tests.support.history import NOON, run_json_query
from tests.support.quotas import DAY_S, DAY_START_S, evaluate_quota, make_quota, make_range, predict_labels, write_day

TRUE_LABELS = ["jazz", "rock", "jazz", "blues", "speech"] * 120
TRUE_SHARE = 0.4


class Station:
    """A history of TRUE_LABELS, with a fixed sampling seed."""

    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.true_labels = {}
        (state_dir / SEED_FILE_NAME).write_bytes(b"seed")

    def add_segments(self, true_labels=TRUE_LABELS, **options):
        spans = write_day(self.state_dir, predict_labels(true_labels), **options)
        self.true_labels |= {span.id: label for span, label in zip(spans, true_labels, strict=True)}
        return spans

    def draw(self, count, query=None, **fields):
        return draw_audit(self.state_dir, Config(quotas=(make_quota(**fields),)), query or Query(), count)

    def answer(self, spans):
        for span in spans:
            label = self.true_labels[span.id]
            fields = {"speech": {"kind": "speech"}, "advert": {"category": "advert"}}.get(label, {"genres": [label]})
            correct_segment(self.state_dir, span.id, **fields)

    def execute(self, statement):
        with closing(sqlite3.connect(self.state_dir / "history.sqlite")) as database, database:
            database.execute(statement)


@pytest.fixture
def station(tmp_path):
    return Station(tmp_path)


def get_spans(audit):
    return [item.span for item in audit.items]


def get_width(result):
    return result.upper_bound - result.lower_bound


def simulate_audit(rng, should_answer):
    """Return the estimate from 60 draws, on segments whose length depends on their genre, and the true share."""
    target = QuotaTarget(make_quota(), {})
    spans, true_genres, start = [], {}, 0.0
    for true_genre in rng.choice(["jazz", "rock"], 250, p=[0.3, 0.7]).tolist():
        is_predicted = rng.random() < (0.7 if true_genre == "jazz" else 0.1)
        end = start + rng.uniform(100, 500 if true_genre == "jazz" else 200)
        spans.append(Span("a", start, end, "music", '["jazz"]' if is_predicted else '["rock"]'))
        true_genres[start], start = true_genre, end
    rates = map(target.get_sampling_rate, spans)
    draws = [
        Draw("a", span.start_time, rate, rng.exponential() / rate / span.duration_s)
        for span, rate in zip(spans, rates, strict=True)
    ]
    drawn = sorted(draws, key=lambda draw: draw.sort_key)[:60]
    positions = {draw.time: position for position, draw in enumerate(drawn)}
    clips = []
    for span in spans:
        genre = true_genres[span.start_time]
        if should_answer(positions.get(span.start_time, math.inf), genre):
            span = span._replace(
                genres=json.dumps([genre]), model_kind="music", model_genres=span.genres, label_origin="play"
            )
        clips.append((span, span.start_time, span.end_time))
    true_share = sum(span.duration_s for span in spans if true_genres[span.start_time] == "jazz") / start
    return estimate_share(
        UnauditedEstimator(target, {}), clips, [SourceSample([(0, start)], [], sorted(drawn))]
    ), true_share


@pytest.mark.parametrize(
    ("should_answer", "max_width"),
    [
        pytest.param(lambda position, genre: position < 60, 0.22, id="all"),
        pytest.param(lambda position, genre: position < 15, 0.5, id="early stop"),
        pytest.param(lambda position, genre: position < 60 and (genre == "jazz" or position % 2), 0.5, id="skips"),
        pytest.param(lambda position, genre: position < 60 and genre == "jazz", 0.7, id="favourable only"),
        pytest.param(lambda position, genre: position < 30 or genre == "jazz", 0.35, id="voluntary corrections"),
    ],
)
def test_the_interval_holds_the_true_share(should_answer, max_width):
    rng = np.random.default_rng(0)
    trials = [simulate_audit(rng, should_answer) for _ in range(40)]
    assert sum(estimate.lower_bound <= share + 1e-9 <= estimate.upper_bound + 2e-9 for estimate, share in trials) >= 36
    assert np.mean([estimate.upper_bound - estimate.lower_bound for estimate, _ in trials]) < max_width


def test_answers_settle_a_verdict_and_survive_a_repair(station):
    station.add_segments()
    before = evaluate_quota(station.state_dir)
    audit = station.draw(100)
    assert before.cause == "model_errors" and evaluate_audit(station.state_dir, audit)[0].bounds == before.bounds
    station.answer(get_spans(audit))
    station.execute("INSERT INTO audit_draws VALUES (1, 100, 'a', 'malformed', 1, 1, 0)")
    assert repair_if_corrupt(station.state_dir, on_rebuilt=print)
    (result,) = evaluate_audit(station.state_dir, audit)
    assert (result.verdict, result.audited_count) == ("met", 100)
    assert result.lower_bound < TRUE_SHARE < result.upper_bound and get_width(result) < 0.14
    near_result = evaluate_quota(station.state_dir, at_least=result.share - 0.03)
    assert near_result.cause == "small_sample" and 30 < near_result.needed_answer_count <= 200
    half = evaluate_quota(station.state_dir, make_range(0, DAY_S / 2))
    assert 35 < half.audited_count < 65 and half.lower_bound < TRUE_SHARE < half.upper_bound


def test_drawing_again_returns_the_same_audit_and_a_larger_count_extends_it(station):
    spans = station.add_segments()
    first = station.draw(10)
    station.answer([*get_spans(first)[:3], *spans[:20]])
    set_skipped(station.state_dir, first.id, 3)
    extended = extend_audit(station.state_dir, station.draw(5), 20)
    assert [span.id for span in get_spans(extended)[:10]] == [span.id for span in get_spans(first)]
    assert [item.state for item in extended.items[:5]] == [*["answered"] * 3, "skipped", "unanswered"]
    assert [(audit.id, len(audit.items)) for audit in list_audits(station.state_dir)] == [(first.id, 20)]
    with pytest.raises(ConfigError, match="no audit"):
        read_audit(station.state_dir, 2**70)


def test_answers_override_a_model_that_they_contradict(station):
    spans = write_day(station.state_dir, ["rock"] * 400)
    station.true_labels = {span.id: "rock" if index % 10 else "jazz" for index, span in enumerate(spans)}
    assert evaluate_quota(station.state_dir).upper_bound < 0.1
    station.answer(get_spans(station.draw(40)))
    result = evaluate_quota(station.state_dir)
    assert result.lower_bound < 0.1 < result.upper_bound


def test_passed_over_items_are_named_as_the_cause(station):
    station.add_segments()
    station.answer(get_spans(station.draw(41))[::2])
    result = evaluate_quota(station.state_dir)
    assert (result.cause, result.needed_answer_count) == ("unanswered_items", 20)


def test_segments_reviewed_before_the_draw_are_exact_and_not_drawn(station):
    spans = station.add_segments(TRUE_LABELS[:50])
    station.answer(spans[:40])
    audit = station.draw(100)
    assert {span.id for span in get_spans(audit)} == {span.id for span in spans[40:]}
    station.answer(get_spans(audit))
    assert evaluate_quota(station.state_dir).bounds == pytest.approx((TRUE_SHARE, TRUE_SHARE))


def test_time_added_after_the_draw_is_not_represented_by_it(station):
    station.add_segments(["jazz"] * 100, duration_s=DAY_S / 2, error_rates=None)
    station.answer(get_spans(station.draw(40)))
    station.add_segments(["rock"] * 100, start_s=DAY_S / 2, duration_s=DAY_S / 2, error_rates=None)
    result = evaluate_quota(station.state_dir)
    assert 0.4 < result.lower_bound <= 0.5 and result.upper_bound == 1
    audit = station.draw(60)
    assert audit.answered_count > 20 and [listed.id for listed in list_audits(station.state_dir)] == [audit.id]
    station.answer(item.span for item in audit.items if item.state == "unanswered")
    result = evaluate_quota(station.state_dir)
    assert 0.4 < result.lower_bound <= 0.5 <= result.upper_bound < 0.6


def test_replaced_time_is_audited_again(station):
    station.add_segments(["jazz"] * 100, error_rates=None)
    audit = station.draw(20)
    station.answer(get_spans(audit))
    station.execute("DELETE FROM spans")
    assert list_audits(station.state_dir) == []
    station.add_segments(["rock"] * 77, error_rates=None)
    result = evaluate_quota(station.state_dir)
    assert (result.bounds, result.audited_count, read_audit(station.state_dir, audit.id).answered_count) == (
        (0, 1),
        0,
        0,
    )


def test_an_audit_that_lost_draws_is_not_extended(station):
    station.add_segments(TRUE_LABELS[:50])
    audit = station.draw(20)
    station.execute("DELETE FROM audit_draws WHERE position = 15")
    assert station.draw(10).id != audit.id


def test_expiry_of_unreviewed_segments_keeps_the_truth_in_the_interval(station):
    station.add_segments(["jazz"] * 100 + ["rock"] * 100)
    station.answer(get_spans(station.draw(40)))
    station.execute(f"DELETE FROM spans WHERE corrected_kind IS NULL AND end_time < {NOON + DAY_START_S + DAY_S / 4}")
    result = evaluate_quota(station.state_dir)
    assert result.lower_bound < 0.5 < result.upper_bound


def test_one_sample_serves_every_quota_and_source(station):
    station.add_segments(TRUE_LABELS[:200])
    station.true_labels |= {span.id: "advert" for span in write_day(station.state_dir, ["rock"] * 200, source="b")}
    quotas = (make_quota(of="music", at_least=0.2), make_quota(name="ads", genre=None, category="advert", at_most=0.2))
    audit = draw_audit(station.state_dir, Config(quotas=quotas), Query(), 80)
    station.answer(get_spans(audit))
    results = evaluate_audit(station.state_dir, audit)
    assert [result.verdict for result in results] == ["met", "too close to call", "met", "missed"]
    assert results[0].lower_bound < 0.5 < results[0].upper_bound and results[2].lower_bound == 0


def test_music_without_a_genre_is_no_answer_to_a_genre_quota(station):
    write_day(station.state_dir, [""] * 20)
    for span in get_spans(station.draw(10)):
        correct_segment(station.state_dir, span.id)
    assert station.draw(10).answered_count == 0 and evaluate_quota(station.state_dir).bounds == (0, 1)


def test_keys_sample_in_proportion_to_duration(tmp_path):
    assert load_sampling_seed(tmp_path) == load_sampling_seed(tmp_path) != b""
    keys = sorted((compute_sampling_key(b"seed", "a", start, 1 + start % 2 * 3), start) for start in range(20_000))
    assert np.mean([start % 2 for _, start in keys[:1000]]) == pytest.approx(0.8, abs=0.04)


def test_the_command_lists_history_rows_that_correct_answers(station, tmp_path):
    station.add_segments(TRUE_LABELS[:50])
    (tmp_path / "c.toml").write_text('[[quotas]]\nname = "ads"\ncategory = "advert"\nat_most = 0.2\n')
    options = ("--config", tmp_path / "c.toml", "--count", 3)
    rows = run_json_query("audit", tmp_path, *options)
    assert len(rows) == 3 and rows[0].keys() > {"id", "kind", "genres", "start_time", "category", "excerpt"}
    run_cli("correct", rows[0]["id"], "--category", "advert", "--state-dir", tmp_path)
    table = run_cli("audit", *options, "--state-dir", tmp_path).stdout
    assert "1 of 3 answered" in table and [row["id"] in table for row in rows] == [False, True, True]
