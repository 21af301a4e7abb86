"""Cross-validation measures the model that `train` saves."""

from pathlib import Path

import numpy as np
import pytest

from streamgenre.model.serialization import load_classifier, load_model, save_model
from streamgenre.training import folds
from streamgenre.training.cross_validation import CrossValidationPlan, cross_validate
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.fit import fit_model
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.registry import SINGLE_LEARNERS, EnsembleOptions


@pytest.mark.parametrize(
    ("learner", "split"), [("br-svm", "artist"), ("mlknn", "random"), ("ensemble", "interleaved"), ("dbis-3", "artist")]
)
def test_a_fold_predicts_as_the_model_saved_from_its_training_rows(tmp_path, learner, split):
    features = load_model().features
    genres = ["jazz", "rock", "metal", "punk"]
    clips = [Clip(Path(str(row)), frozenset([genres[row % 4]]), artist=f"artist {row // 3}") for row in range(72)]
    values = np.random.default_rng(0).normal(size=(len(clips), features.width))
    values[:, :40] += 0.7 * np.tile(np.eye(4), (18, 10))
    dataset = Dataset("clips", clips, values=values)
    builder = FeatureTableBuilder(tmp_path, TaskRunner())
    table = builder(dataset, None)
    ensemble_options = EnsembleOptions(members=("br-svm", "mlknn"))
    plan = CrossValidationPlan((learner,), ensemble_options, fold_count=3, split=split, seed=7)
    (result,) = cross_validate(table, plan, TaskRunner())

    is_test = folds.assign_folds(folds.assign_groups(clips, split), plan.fold_count, split, plan.seed) == 1
    model = fit_model("m", dataset, table.select_rows(~is_test), features, None, learner, ensemble_options, builder)
    save_model(model, tmp_path / "m.sgm")
    served_predictions = load_classifier(tmp_path / "m.sgm").predict_genres(table.features[is_test])
    fold_predictions = [result.predictions[row] for row in np.flatnonzero(is_test)]
    assert [(prediction.genres, prediction.confidence) for prediction in fold_predictions] == [
        (prediction.genres, prediction.confidence or 0) for prediction in served_predictions
    ]
    assert (model.confidence is not None) == (learner in SINGLE_LEARNERS)
    assert any(prediction.genres for prediction in fold_predictions)


def test_the_metrics_count_the_parent_of_a_predicted_subgenre(tmp_path):
    """The rows of `rock` are not linearly separable, so its own classifier misses rows that a subgenre's finds."""
    clips = [Clip(Path(str(row)), frozenset([("metal", "jazz", "punk", "jazz")[row % 4]])) for row in range(40)]
    values = np.tile([[-1.0], [0], [1], [0]], (10, 20))
    dataset = Dataset("clips", clips, taxonomy={"metal": "rock", "punk": "rock"}, values=values)
    table = FeatureTableBuilder(tmp_path, TaskRunner())(dataset, None)
    (result,) = cross_validate(table, CrossValidationPlan(("br-svm",), fold_count=5, split="interleaved"), TaskRunner())
    assert result.per_label["metal"]["recall"] == result.per_label["punk"]["recall"] == 1
    assert result.per_label["rock"]["recall"] == 1
