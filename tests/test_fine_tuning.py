"""Fine-tuning: `train --extend` and `train --corrections`."""

import shutil
import signal
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import streamgenre
from streamgenre.history import corrections
from streamgenre.history.query import Query, query_spans
from streamgenre.model.model import TableModel
from streamgenre.model.predictors import BinaryRelevancePredictor
from streamgenre.model.scorers import LinearScorer
from streamgenre.model.serialization import load_classifier, save_model
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.fine_tuning import build_training_examples, fine_tune, measure_gains, sample_background
from streamgenre.training.metrics import predict_clips
from streamgenre.training.parallel import TaskRunner
from tests.support import ROOT, run_cli, run_cli_failure, synthesis
from tests.support.collection import write_collection

GENRE_AXES = {"rock": 0, "jazz": 1, "folk": 2, "hip-hop": 3, "metal": 4, "polka": 5, "punk": 6}
"""The axis of each genre in a synthetic feature space."""


def make_vectors(row_count, seed, **strengths):
    vectors = np.random.default_rng(seed).normal(0, 0.5, (row_count, 8))
    for genre, strength in strengths.items():
        vectors[:, GENRE_AXES[genre.replace("_", "-")]] += strength
    return vectors


@pytest.fixture(scope="module")
def base_model():
    labels = ("rock", "jazz", "folk", "hip-hop", "metal")
    predictor = BinaryRelevancePredictor(LinearScorer(np.eye(8, 5), np.array([-2, -2, -2, -2, -4.0])))
    model = TableModel(
        name="toy", genre_predictor=predictor, labels=labels, taxonomy={"metal": "rock"}, columns=tuple("abcdefgh")
    )
    typical_vectors = np.vstack([make_vectors(40, seed, **{genre: 3}) for seed, genre in enumerate(labels[:4])])
    return replace(model, background=sample_background(model, typical_vectors))


def make_examples(model, **examples):
    names = [name for name, vectors in examples.items() for _ in vectors]
    clips = [Clip(Path(str(index)), frozenset([name])) for index, name in enumerate(names)]
    dataset = Dataset("examples", clips, values=np.vstack(list(examples.values())))
    return build_training_examples(model, FeatureTableBuilder(Path(), TaskRunner())(dataset, None))


def compute_top1_rate(model, vectors, genre):
    return np.mean([prediction.top1_genre == genre for prediction in predict_clips(model, vectors)])


def test_five_examples_shift_a_genre_and_preserve_the_others(base_model):
    atypical_jazz = {"jazz": 1.5, "rock": 2}
    table = make_examples(
        base_model,
        jazz=make_vectors(5, 10, **atypical_jazz),
        rock=make_vectors(5, 11, rock=3),
        rap=make_vectors(5, 12, hip_hop=3),
    )
    fine_tuned_model = fine_tune(base_model, table)
    test_vectors = make_vectors(200, 13, **atypical_jazz)
    assert fine_tuned_model.labels == base_model.labels
    assert (
        compute_top1_rate(base_model, test_vectors, "jazz") < 0.3
        and compute_top1_rate(fine_tuned_model, test_vectors, "jazz") > 0.7
    )
    assert compute_top1_rate(fine_tuned_model, make_vectors(200, 14, rock=3), "rock") > 0.95
    assert compute_top1_rate(fine_tuned_model, make_vectors(200, 15, folk=3), "folk") > 0.98
    gains = measure_gains(base_model, table)
    assert gains.accuracy_after > gains.accuracy_before and gains.background_retention > 0.95


def test_a_new_genre_needs_no_examples_of_other_genres(base_model, tmp_path):
    save_model(
        fine_tune(base_model, make_examples(base_model, polka=make_vectors(5, 10, polka=3, folk=2))), tmp_path / "m.sgm"
    )
    fine_tuned_model = load_classifier(tmp_path / "m.sgm")
    assert fine_tuned_model.labels == (*base_model.labels, "polka")
    before, after = (model.predict(make_vectors(50, 13)).scores for model in (base_model, fine_tuned_model))
    np.testing.assert_allclose(after[:, 1] / after[:, 2], before[:, 1] / before[:, 2])
    np.testing.assert_allclose(after @ fine_tuned_model.is_top_level, before @ base_model.is_top_level)
    assert compute_top1_rate(fine_tuned_model, make_vectors(200, 11, polka=3, folk=2), "polka") > 0.9
    assert all(
        compute_top1_rate(fine_tuned_model, make_vectors(200, 12, **{genre: 3}), genre) > 0.95
        for genre in base_model.labels[:4]
    )


def test_a_second_fine_tuning_adds_a_subgenre_under_its_parent(base_model):
    first_model = fine_tune(base_model, make_examples(base_model, polka=make_vectors(5, 10, polka=3)))
    second_model = fine_tune(first_model, make_examples(first_model, punk=make_vectors(5, 11, rock=3, punk=3)))
    assert second_model.taxonomy == {"metal": "rock", "punk": "rock"}
    for strengths, expected in (({"rock": 3, "punk": 3}, ["rock", "punk"]), ({"rock": 3}, ["rock"])):
        assert (
            np.mean(
                [
                    prediction.genres == expected
                    for prediction in second_model.predict_genres(make_vectors(100, 12, **strengths))
                ]
            )
            > 0.9
        )
    assert compute_top1_rate(second_model, make_vectors(100, 13, polka=3), "polka") > 0.9


def test_gains_are_measured_on_held_out_examples(base_model):
    gains = measure_gains(base_model, make_examples(base_model, polka=make_vectors(15, 10), waltz=make_vectors(15, 11)))
    assert gains.accuracy_before == 0 and gains.accuracy_after < 0.65
    assert measure_gains(base_model, make_examples(base_model, polka=make_vectors(1, 10))) is None


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("collection"))


def test_fine_tuning_on_a_directory_gains_only_the_first_time(collection, tmp_path):
    for genre, name in (("gentle", "Hip Hop"), ("bells", "jaz")):
        shutil.copytree(collection / genre, tmp_path / "examples" / name)
    result = run_cli("train", tmp_path / "examples", "--extend", "bundled", "-o", tmp_path / "m.sgm", "--jobs", 1)
    assert "'jaz' is a new genre; did you mean 'jazz'?" in result.stderr
    assert "The result is better: 0% right before, and 100% after" in result.stdout
    model = streamgenre.load_model(tmp_path / "m.sgm")
    assert model.labels == (*streamgenre.load_model().labels, "jaz")
    test_path = synthesis.write_audio(tmp_path / "unseen.wav", synthesis.make_piano(10, seed=99))
    assert next(streamgenre.label(test_path, model)).genres[0] == "hip-hop"
    second_result = run_cli(
        "train", tmp_path / "examples", "--extend", tmp_path / "m.sgm", "-o", tmp_path / "m.sgm", "--jobs", 1
    )
    assert "The result is no better" in second_result.stdout


def test_a_version_1_model_can_be_fine_tuned(collection, tmp_path):
    model_path = ROOT / "tests/stored/model-1.sgm"
    result = run_cli("train", collection, "--extend", model_path, "-o", tmp_path / "m.sgm", "--jobs", 1)
    assert "has no background vectors" in result.stderr and "The result is better" in result.stdout
    assert streamgenre.load_model(tmp_path / "m.sgm").labels[-3:] == ("bells", "gentle", "loud")


def test_a_model_fine_tuned_on_corrections_is_served_after_sighup(launch_daemon, tmp_path):
    (tmp_path / "logger").mkdir()
    for hour in range(8):
        song = (synthesis.make_music if hour % 2 else synthesis.make_piano)(8, seed=hour)
        synthesis.write_audio(tmp_path / f"logger/{date.today() - timedelta(2)}_{12 + hour}-00.wav", song)
    run_cli("import", "fm", tmp_path / "logger", "--state-dir", tmp_path, "--jobs", 1)
    model_path = tmp_path / "served.sgm"
    save_model(streamgenre.load_model(), model_path)
    arguments = ["train", "--corrections", "--state-dir", tmp_path, "-o", model_path]
    assert "no usable corrections" in run_cli_failure(*arguments)
    for span, genre in zip(query_spans(tmp_path, Query()), ["salon", "rock"] * 4, strict=True):
        corrections.correct_segment(tmp_path, span.id, genres=[genre], allow_new=True)

    audio_path = synthesis.write_audio(tmp_path / "fm.wav", synthesis.make_piano(120, seed=9))
    daemon, subscriber = launch_daemon("--model", model_path, "--fixed-segments", 4, audio_path)
    assert "salon" not in subscriber.wait_for_event("segment")["scores"]
    assert "cross-validated" in run_cli(*arguments).stdout
    daemon.process.send_signal(signal.SIGHUP)
    assert subscriber.wait_for_event("segment", model="served")["genres"][0] == "salon"
    assert "analysed by a model with different features" in run_cli_failure(
        *arguments, "--extend", ROOT / "tests/stored/model-1.sgm"
    )


def test_conflicting_options_give_a_one_line_error(collection, tmp_path):
    output = ["-o", tmp_path / "m.sgm"]
    assert "either a DATASET or --corrections" in run_cli_failure("train", *output)
    assert "do not apply" in run_cli_failure("train", collection, "--extend", "bundled", "--learner", "mlknn", *output)
