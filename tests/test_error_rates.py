"""The error rates in a model file: how they are measured, stored and dropped."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from streamgenre import load_model
from streamgenre.errors import ModelError
from streamgenre.model.error_rates import ErrorRates
from streamgenre.model.serialization import save_model
from streamgenre.training.cross_validation import CrossValidationPlan
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.error_rates import cross_validate_genre_errors, pair_genres
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.fine_tuning import build_training_examples, fine_tune
from streamgenre.training.parallel import TaskRunner
from tests.support import ROOT
from tests.support.quotas import evaluate_quota, write_day


def make_noise_table(clip_count, width):
    """Return clips whose features say nothing about their genres."""
    clips = [Clip(Path(str(row)), frozenset(["jazz" if row % 2 else "rock"])) for row in range(clip_count)]
    values = np.random.default_rng(0).normal(size=(clip_count, width))
    return FeatureTableBuilder(Path(), TaskRunner())(Dataset("noise", clips, values=values), None)


def test_the_bundled_rates_decide_a_distant_limit(tmp_path):
    write_day(tmp_path, ["jazz", "jazz", "jazz", "rock", "speech"] * 20, error_rates=load_model().error_rates)
    assert evaluate_quota(tmp_path, at_least=0.2).verdict == "met"
    assert evaluate_quota(tmp_path, genre="reggae", at_least=0.4).verdict == "missed"
    assert evaluate_quota(tmp_path, genre=None, kind="speech", at_least=0.6).verdict == "missed"


def test_rates_are_saved_and_older_files_have_none(tmp_path):
    save_model(load_model(), tmp_path / "copy.sgm")
    assert load_model(tmp_path / "copy.sgm").error_rates == load_model().error_rates
    assert load_model(ROOT / "tests/stored/model-2.sgm").error_rates is None


@pytest.mark.parametrize("row", [{"music": -1}, {"music": "many"}, {"talk": 1}, {}])
def test_invalid_rates_are_rejected_on_load(tmp_path, row):
    save_model(replace(load_model(), error_rates=ErrorRates({"set": {"music": row}}, {})), tmp_path / "m.sgm")
    with pytest.raises(ModelError, match="corrupt"):
        load_model(tmp_path / "m.sgm")


def test_training_measures_errors_on_held_out_clips_if_there_are_enough():
    plan = CrossValidationPlan(("br-svm",), fold_count=3)
    matrix = cross_validate_genre_errors(make_noise_table(60, 100), plan, TaskRunner())["noise"]
    assert matrix["jazz"]["rock"] + matrix["rock"]["jazz"] > 15
    assert cross_validate_genre_errors(make_noise_table(20, 100), plan, TaskRunner()) == {}


def test_fine_tuning_keeps_only_the_rates_of_kinds():
    model = load_model()
    examples = build_training_examples(model, make_noise_table(4, model.features.width))
    assert model.error_rates.genres and fine_tune(model, examples).error_rates == ErrorRates(
        model.error_rates.kinds, {}
    )


def test_the_predicted_one_of_several_true_subgenres_is_counted():
    parents = {"rock": None, "metal": "rock", "punk": "rock"}
    assert pair_genres({"rock", "metal", "punk"}, ["rock", "punk"], parents) == ("punk", "punk")
    assert pair_genres({"rock", "metal"}, ["rock"], parents) == ("metal", "rock")
