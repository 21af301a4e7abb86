"""The top-1 and timeline metrics, and the reports of `evaluate`."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre import Change, Segment
from streamgenre.model.model import Classifier
from streamgenre.model.predictors import Prediction
from streamgenre.training.metrics import ClipPrediction, compute_confusion, compute_top1_metrics, predict_clips
from streamgenre.training.segmentation_metrics import TimelineItem, TimelineScore
from tests.support import run_cli
from tests.support.collection import run_evaluate, write_collection


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("collection"))


def test_top1_metrics_weight_genres_equally():
    true_genres = ["rock", "rock", "rock", "rock", "jazz", "jazz", None]
    predictions = [
        ClipPrediction(["rock", "metal"], "rock", 0.9),
        ClipPrediction(["rock"], "rock", 0.8),
        ClipPrediction(["rock"], "rock", 0.3),
        ClipPrediction(["pop", "rock"], "pop", 0.2),
        ClipPrediction(["jazz"], "jazz", 0.1),
        ClipPrediction(["rock"], "rock", 0.7),
        ClipPrediction([], "pop", 1.0),
    ]
    assert compute_top1_metrics(true_genres, predictions, {"metal": "rock"}) == pytest.approx(
        {"first_genre_right": 5 / 8, "share_error": 1 / 4, "surer_half_right": 1 / 2, "genres_per_set": 1}
    )
    assert compute_confusion(true_genres, predictions) == {
        "jazz": {"jazz": 1, "rock": 1},
        "rock": {"pop": 1, "rock": 3},
    }


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1), st.sampled_from("abc"))
def test_top1_metrics_ignore_class_size_and_share_error_is_at_most_the_error_rate(pairs, genre):
    def compute_accuracy_and_share_error(pairs):
        metrics = compute_top1_metrics(
            [true_genre for true_genre, _ in pairs], [ClipPrediction([], top1_genre, 0) for _, top1_genre in pairs], {}
        )
        return metrics["first_genre_right"], metrics["share_error"]

    accuracy, share_error = compute_accuracy_and_share_error(pairs)
    assert compute_accuracy_and_share_error(pairs + [pair for pair in pairs if pair[0] == genre]) == pytest.approx(
        (accuracy, share_error)
    )
    assert share_error <= 1 - accuracy + 1e-9


def test_the_top1_genre_is_the_top_level_genre_of_the_predicted_set():
    prediction = Prediction(np.array([[0.6, 0.1, 0.4], [0.3, 0.1, 0.0]]), np.array([[0, 0, 1], [0, 0, 0]], bool))
    model = Classifier(
        name="m", genre_predictor=lambda _: prediction, labels=("jazz", "rock", "metal"), taxonomy={"metal": "rock"}
    )
    predictions = predict_clips(model, np.zeros((2, 1)))
    assert predictions == [ClipPrediction(["rock", "metal"], "rock", 0.4), ClipPrediction([], "jazz", 0)]


def test_scoring_resolves_aliases_and_lists_predictions_by_path(collection, tmp_path):
    for genre, name in (("gentle", "hip-hop"), ("loud", "metal"), ("bells", "rock")):
        shutil.copytree(collection / genre, tmp_path / "training" / name)
    run_cli("train", tmp_path / "training", "-o", tmp_path / "m.sgm", "--learner", "br-svm", "--jobs", 1)
    tags = {"gentle": ["Rap", "Hip Hop", "hiphop"], "loud": ["Heavy Metal"], "bells": ["polka"]}
    paths = sorted(collection.rglob("*.wav"))
    rows = [f"{path},{(names := tags[path.parent.name])[index % len(names)]}" for index, path in enumerate(paths)]
    (tmp_path / "tags.csv").write_text("\n".join(["path,genres", *rows]))
    outputs = ["--predictions", tmp_path / "clips.csv", "-o", tmp_path / "r.html"]
    (result,) = run_evaluate(tmp_path / "tags.csv", "--model", tmp_path / "m.sgm", *outputs)["results"]
    assert {label: row["clips"] for label, row in result["per_label"].items()} == {"hip-hop": 8, "metal": 8, "rock": 8}
    assert result["confusion"] == {"hip-hop": {"hip-hop": 8}, "rock": {"rock": 8}}
    assert result["unscored"] == {"polka": "the model lacks it"}
    assert (result["measures"]["first_genre_right"], result["measures"]["share_error"]) == (1, 0)
    prediction_rows = list(csv.DictReader((tmp_path / "clips.csv").read_text().splitlines()))
    assert (
        [row["path"] for row in prediction_rows] == [clip["path"] for clip in result["clips"]] == list(map(str, paths))
    )
    assert (prediction_rows[-1]["truth"], prediction_rows[-1]["genres"]) == ("metal", "rock|metal")
    html = (tmp_path / "r.html").read_text()
    assert "Not scored (the model lacks it): polka" in html and str(paths[0]) in html


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_the_html_report_ranks_learners_and_marks_the_best(collection, tmp_path, tab):
    rows = [f"{path},{path.parent.name}|<b>all</b>" for path in sorted(collection.rglob("*.wav"))]
    (tmp_path / "clips.csv").write_text("\n".join(["path,genres", *rows]))
    learners = ["--learner", "br-tree", "--learner", "br-svm", "--folds", 3]
    tree, svm = run_evaluate(tmp_path / "clips.csv", *learners, "-o", tmp_path / "r.html")["results"]
    assert tree["measures"]["average_precision"] < svm["measures"]["average_precision"]
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto((tmp_path / "r.html").as_uri())
    assert tab.locator("h2").first.inner_text() == "Best: br-svm"
    header, first_row, second_row = tab.locator("table").first.locator("tr").all_inner_texts()
    assert "average precision higher is better coverage lower is better" in " ".join(header.split())
    assert (
        first_row.split()[:3] == ["1", "br-svm", "★"]
        and second_row.split()[:2] == ["2", "br-tree"]
        and "★" not in second_row
    )
    assert "Not scored (no clip is without it): <b>all</b>" in tab.inner_text("body")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def make_segment_events(start, end, kind, genres, at):
    fields = {"start": start, "kind": kind, "genres": genres}
    return [Change(at=at, **fields), Segment(end=end, scores={}, model="", **fields)]


def test_timeline_metrics_match_a_worked_example():
    timeline = [
        TimelineItem(0, 20, "speech", frozenset()),
        TimelineItem(20, 50, "music", {"rock"}),
        TimelineItem(50, 80, "music", {"jazz"}),
        TimelineItem(80, 100, "speech", frozenset()),
    ]
    score = TimelineScore()
    song_events = make_segment_events(22, 79, "music", ["rock", "punk"], 24)
    score.add_recording(
        timeline,
        [*make_segment_events(0, 22, "speech", [], 3), *song_events, *make_segment_events(79, 100, "speech", [], 86)],
        {"punk": "rock"},
    )
    boundary_metrics = {"boundary_f": 0.8, "boundary_precision": 1, "boundary_recall": 2 / 3, "median_delay_s": 6}
    song_metrics = {"same_genre_joins_found": None, "false_cuts_per_30_s": 0, "false_cuts_per_song": 0}
    airtime_metrics = {"airtime_right_kind": 0.97, "airtime_right": 0.68, "genres_per_set": 1}
    assert score.compute_metrics() == pytest.approx(boundary_metrics | song_metrics | airtime_metrics)


def test_same_genre_and_false_boundaries_are_counted():
    genres = ["rock", "punk", "rock", "jazz"]
    timeline = [TimelineItem(60 * index, 60 * index + 60, "music", {genre}) for index, genre in enumerate(genres)]
    boundary_times = [0, 25, 61, 130, 180, 240]
    events = [
        event
        for index in range(5)
        for event in make_segment_events(
            boundary_times[index], boundary_times[index + 1], "music", ["rock"], boundary_times[index] + 4
        )
    ]
    score = TimelineScore()
    score.add_recording(timeline, events, {"punk": "rock"})
    metrics = score.compute_metrics()
    assert metrics["same_genre_joins_found"] == 0.5
    assert (metrics["false_cuts_per_song"], metrics["false_cuts_per_30_s"]) == (0.5, 0.25)


def test_the_bundled_model_matches_the_programme_timeline(audio_directory):
    report = run_evaluate(audio_directory / "programme.mp3", "--timeline", audio_directory / "programme.tsv")
    metrics = report["results"][0]["measures"]
    assert metrics["airtime_right_kind"] > 0.97
    assert metrics["boundary_recall"] > 0.8
    assert metrics["median_delay_s"] <= 5
