import csv
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import coverage_error, label_ranking_average_precision_score, label_ranking_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from streamgenre import learners
from streamgenre.learners.hierarchy import match_genres
from streamgenre.model.meta_predictors import CrossSourceVotePredictor, combine_predictions, substitute_labels
from streamgenre.model.model import TableModel
from streamgenre.model.predictors import HierarchyPredictor, Prediction
from streamgenre.model.serialization import load_classifier, save_model
from streamgenre.training.cross_validation import CrossValidationPlan, cross_validate
from streamgenre.training.datasets.arff import read_arff
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.metrics import compute_metrics, compute_task_metrics
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.registry import (
    SINGLE_LEARNERS,
    THESIS_CLASSIFIERS,
    EnsembleOptions,
    build_learner,
    get_ancestor_columns,
)

LABELS, TAXONOMY = ("a", "b", "c", "a1", "a2"), {"a1": "a", "a2": "a"}


def read_tsv(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


@pytest.fixture(scope="module")
def emotions(shared_directory):
    return FeatureTableBuilder(shared_directory, TaskRunner())(
        read_arff(shared_directory / "mulan/emotions.arff"), None
    )


@pytest.fixture(scope="module")
def synthetic_data():
    features = np.random.default_rng(0).standard_normal((240, 5))
    targets = (features > 0.2).astype(int)
    targets[:, 3:] *= targets[:, :1]
    return features * (1, 100, 0.01, 1, 1), targets


def test_metrics_match_mulan(shared_directory, emotions):
    folds = defaultdict(list)
    for row in read_tsv(shared_directory / "mulan/emotions-predictions.tsv"):
        folds[row["classifier"], row["fold"]].append(row)
    references = [
        row for row in read_tsv(shared_directory / "mulan/reference-per-fold.tsv") if row["dataset"] == "emotions"
    ]
    assert len(references) == 120
    for reference in references:
        rows = folds[reference["classifier"], reference["fold"]]
        targets, predicted = (np.array([list(row[name]) for row in rows], int) for name in ("truth", "predicted"))
        scores = np.array([[row[label] for label in emotions.labels] for row in rows], float)
        metrics = compute_metrics(targets, Prediction(scores, predicted == 1))
        assert len(metrics) == 15
        assert metrics == pytest.approx({name: float(reference[name]) for name in metrics}, abs=1e-9)


def test_mlknn_scores_match_mulan(shared_directory, emotions):
    is_test_row = np.arange(len(emotions.features)) % 10 == 0
    scores = (
        learners.MLkNN()
        .fit(emotions.features[~is_test_row], emotions.targets[~is_test_row])
        .predict_proba(emotions.features[is_test_row])
    )
    np.testing.assert_allclose(
        scores, np.loadtxt(shared_directory / "mulan/emotions-mlknn-fold0.tsv", skiprows=1)[:, 1:], atol=1e-12
    )


@pytest.mark.parametrize("name", THESIS_CLASSIFIERS)
def test_classifier_metrics_are_within_tolerance_of_mulan(shared_directory, emotions, name):
    mulan_name = name.replace("tree", "j48").replace("svm", "smo").replace("iblr", "iblr_ml")
    reference = next(
        row for row in read_tsv(shared_directory / "mulan/reference.tsv") if row["classifier"].lower() == mulan_name
    )
    (result,) = cross_validate(emotions, CrossValidationPlan((name,), split="interleaved"), TaskRunner())
    tolerance = 0.01 if name in ("mlknn", "iblr", "br-svm", "clr-svm") else 0.03
    assert result.metrics["hamming_loss"] <= float(reference["hamming_loss"]) + tolerance
    assert result.metrics["average_precision"] >= max(float(reference["average_precision"]) - tolerance, 0.7)


@given(arrays(bool, (6, 5)), st.integers(0, 99))
def test_ranking_metrics_match_scikit_learn_and_ignore_unknown_labels(targets, seed):
    targets[:, 0], scores = True, np.random.default_rng(seed).random((6, 6))
    metrics = compute_metrics(targets.astype(int), Prediction(scores[:, :5], scores[:, :5] > 0.5))
    assert metrics["average_precision"] == pytest.approx(label_ranking_average_precision_score(targets, scores[:, :5]))
    assert metrics["ranking_loss"] == pytest.approx(label_ranking_loss(targets, scores[:, :5]))
    assert metrics["coverage"] == pytest.approx(coverage_error(targets, scores[:, :5]) - 1)
    padded = compute_metrics(np.c_[targets, [-1] * 6], Prediction(scores, scores > 0.5))
    assert all(padded[name] == pytest.approx(value) for name, value in metrics.items() if "macro" not in name)


@pytest.mark.parametrize(
    "name", [*SINGLE_LEARNERS, "ensemble", "eml-select", "hls-union", "dbis-1", "dbis-3", "dbis-5"]
)
def test_learner_clones_fits_round_trips_and_accepts_degenerate_targets(synthetic_data, tmp_path, name):
    features, targets = synthetic_data
    auxiliary_dataset = learners.Guest(features, targets[:, :2], np.eye(2, 3, dtype=bool))
    options = EnsembleOptions(members=("br-svm", "mlknn"))
    learner = clone(build_learner(name, LABELS, TAXONOMY, options, [auxiliary_dataset]))
    partial_targets = np.where(np.random.default_rng(1).random(targets.shape) < 0.05, -1, targets)
    learner.fit(features[:200], partial_targets[:200])
    scores, predicted = learner.predict_proba(features[200:]), learner.predict(features[200:])
    assert 0 <= scores.min() <= scores.max() <= 1 and (predicted == targets[200:])[:, :3].mean() > 0.7
    model = TableModel(name="m", genre_predictor=learner.predictor_, labels=LABELS, taxonomy={}, columns=LABELS)
    save_model(model, tmp_path / "m")
    np.testing.assert_array_equal(load_classifier(tmp_path / "m").predict(features[200:]), (scores, predicted))

    degenerate = np.c_[np.ones(8), np.zeros(8), np.arange(8) == 0, -np.ones(8), np.zeros(8)]
    scores = learner.fit(np.c_[features[:8, :4], np.ones(8)], degenerate).predict_proba(features[:8])
    assert np.isfinite(scores).all() and (scores[:, 0] > scores[:, 1]).all()


def test_learners_work_in_pipelines_and_grid_search(synthetic_data):
    pipeline = make_pipeline(StandardScaler(), learners.CalibratedLabelRanking(LinearSVC()))
    grid = {"calibratedlabelranking__estimator__C": [1e-6, 10]}
    search = GridSearchCV(pipeline, grid, scoring="f1_micro", cv=3, error_score="raise").fit(*synthetic_data)
    assert list(search.best_params_.values()) == [10] and search.best_score_ > 0.85
    search = GridSearchCV(learners.MLkNN(), {"k": [5]}, scoring="roc_auc", error_score="raise").fit(*synthetic_data)
    assert search.best_score_ > 0.85


def test_flattened_trees_match_scikit_learn(synthetic_data):
    features, targets = synthetic_data
    forest = ExtraTreesClassifier(9, random_state=0)
    expected = np.transpose(
        [clone(forest).fit(features[:150], column[:150]).predict_proba(features)[:, 1] for column in targets.T]
    )
    np.testing.assert_allclose(
        learners.BinaryRelevance(forest).fit(features[:150], targets[:150]).predict_proba(features), expected
    )


def test_ensemble_rules_combine_sets_and_scores():
    scores = np.array([[[0.9, 0.6, 0.1]], [[0.8, 0.2, 0.7]], [[0.7, 0.55, 0.4]]])
    members = [Prediction(member_scores, member_scores >= 0.5) for member_scores in scores]
    expected_sets = {"intersection": [1, 0, 0], "union": [1, 1, 1], "majority": [1, 1, 0], "select": [1, 1, 0]}
    for rule, expected in expected_sets.items():
        assert combine_predictions(members, rule, 2, 2).predicted[0].tolist() == expected
    expected_scores = {
        "min": [0.7, 0.2, 0.1],
        "max": [0.9, 0.6, 0.7],
        "mean": [0.8, 0.45, 0.4],
        "topk": [0.85, 0.575, 0.55],
    }
    for rule, expected in expected_scores.items():
        assert combine_predictions(members, rule, 2, 2).scores[0] == pytest.approx(expected)


def test_substitution_predicts_the_ancestor_at_each_depth():
    labels, taxonomy = ["rock", "metal", "doom", "jazz"], {"metal": "rock", "doom": "metal"}
    doom = Prediction(np.array([[0.1, 0.2, 0.9, 0.3]]), np.array([[False, False, True, False]]))
    substituted = [
        substitute_labels(doom, np.array(get_ancestor_columns(labels, taxonomy, depth))) for depth in (1, 2, 3)
    ]
    assert [labels[prediction.predicted.argmax()] for prediction in substituted] == ["rock", "metal", "doom"]
    assert substituted[0].scores[0].tolist() == [0.9, 0, 0, 0.3]


def test_cross_source_vote_applies_weights_abstention_and_fallback():
    def make_constant_predictor(*predicted):
        return lambda _: Prediction(np.array([predicted], float), np.array([predicted], bool))

    def run_vote(target_votes, auxiliary_votes, *weighting):
        hierarchy = HierarchyPredictor(make_constant_predictor(*target_votes), np.arange(3), (), fallback_label=2)
        predictor = CrossSourceVotePredictor(
            hierarchy,
            tuple(make_constant_predictor(*votes) for votes in auxiliary_votes),
            (np.eye(3, dtype=bool),) * 3,
            *weighting,
        )
        return predictor(np.zeros((1, 1))).predicted[0].tolist()

    split_votes = [(1, 0, 0), (0, 1, 0), (0, 1, 0)]
    assert run_vote((1, 0, 0), split_votes, 1, 0.5) == [1, 1, 0]
    assert run_vote((1, 0, 0), split_votes, 2, 0.6) == [1, 0, 0]  # The paper's example: three votes of five.
    assert run_vote((0, 0, 0), [(0, 1, 0), (0, 0, 0), (0, 0, 0)], 2, 0.6) == [0, 1, 0]
    assert run_vote((0, 0, 0), [(0, 0, 0)] * 3, 1, 0.5) == [0, 0, 1]


def test_genres_are_matched_within_one_edit(shared_directory):
    def read_genres(source):
        names = [
            line.split("\t")[0]
            for line in (shared_directory / f"acousticbrainz/labels/{source}.tsv").read_text().splitlines()
        ]
        return [name for name in names[1:] if "---" not in name]

    assert len(match_genres(read_genres("lastfm"), read_genres("tagtraum"), {})) == 15
    overrides = {"pop/rock": "rock", "jazz": ""}
    assert match_genres(["hip hop", "pop/rock", "jazz"], ["hiphop", "rock", "jazz"], overrides) == {
        "hip hop": "hiphop",
        "pop/rock": "rock",
    }


def test_mediaeval_task_metrics_match_a_worked_example():
    targets, predicted = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 0]]), np.array([[1, 0, 0], [1, 0, 1], [0, 0, 0]], bool)
    result = compute_task_metrics(targets, predicted, np.array([False, False, True]))
    expected = {"track_all_precision": 0.75, "track_all_recall": 1 / 3, "track_all_f1": 1.1667 / 3}
    expected |= {
        "track_genre_precision": 2 / 3,
        "track_subgenre_f1": 0,
        "label_all_f1": 1 / 3,
        "label_genre_recall": 0.5,
    }
    assert len(result) == 18 and {name: result[name] for name in expected} == pytest.approx(expected)
