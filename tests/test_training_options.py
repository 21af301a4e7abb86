"""The effect of each data and learner option of `train` and `evaluate`, and what they report about their input."""

import csv
import json
import shutil

import numpy as np
import pytest

from streamgenre import load_model
from streamgenre.cli.evaluate import evaluate
from streamgenre.cli.train import train
from streamgenre.errors import ConfigError, DataError
from streamgenre.model.serialization import load_classifier
from tests.support import run_ffmpeg, synthesis
from tests.support.collection import invoke_command, write_wav

FAST_OPTIONS = ("--features", "handmade", "--learner", "br-svm")
ENSEMBLE_MEMBERS = ("--member", "br-svm", "--member", "mlknn")


@pytest.fixture(scope="module")
def clip_paths(tmp_path_factory):
    """Twelve files of 2 s: piano at even indexes, and a band at odd ones."""
    directory = tmp_path_factory.mktemp("clips")
    return [
        write_wav(directory / f"{seed}.wav", (synthesis.make_piano, synthesis.make_music)[seed % 2](2, seed))
        for seed in range(12)
    ]


@pytest.fixture
def write_table(clip_paths, tmp_path):
    """A function that writes a CSV of `clip_paths`, with a column for each keyword. Its values repeat cyclically."""

    def write_columns(**columns):
        rows = [
            [path, *(values[index % len(values)] for values in columns.values())]
            for index, path in enumerate(clip_paths)
        ]
        with (tmp_path / "clips.csv").open("w") as file:
            csv.writer(file).writerows([["path", *columns], *rows])
        return tmp_path / "clips.csv"

    return write_columns


@pytest.fixture(scope="module")
def arff_path(tmp_path_factory):
    """Sixty noisy rows with the labels jazz and rock, rock's subgenre metal, and metal's subgenre doom."""
    path = tmp_path_factory.mktemp("arff") / "data.arff"
    rock_element = '<label name="rock"><label name="metal"><label name="doom"/></label></label>'
    path.with_suffix(".xml").write_text(f'<labels><label name="jazz"/>{rock_element}</labels>')
    targets = np.tile([[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]], (15, 1))
    features = targets + np.random.default_rng(0).normal(0, 0.4, targets.shape)
    header = ["@relation data", *(f"@attribute x{index} numeric" for index in range(4))]
    header += [*(f"@attribute {label} {{0,1}}" for label in ("jazz", "rock", "metal", "doom")), "@data"]
    rows = [",".join(map(str, [*values, *labels])) for values, labels in zip(features, targets, strict=True)]
    path.write_text("\n".join(header + rows))
    return path


def evaluate_json(*arguments):
    return json.loads(invoke_command(evaluate, *arguments, "--folds", 2, "--format", "json").stdout)


def evaluate_clips(*arguments):
    return evaluate_json(*arguments)["results"][0]["clips"]


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_labels_from_overrides_the_detected_source(clip_paths, tmp_path):
    (tmp_path / "data/polka").mkdir(parents=True)
    for index, genre in enumerate(["Folk", "Pop"]):
        run_ffmpeg("-i", clip_paths[index], "-metadata", f"genre={genre}", tmp_path / f"data/polka/{index}.flac")
    arguments = [tmp_path / "data", "-o", tmp_path / "m.sgm"]
    invoke_command(train, *arguments, "--extend", "bundled")
    assert load_model(tmp_path / "m.sgm").labels == (*load_model().labels, "polka")
    with pytest.raises(DataError, match=r"nothing to learn.*--labels-from tags"):
        invoke_command(train, *arguments, *FAST_OPTIONS)
    invoke_command(train, *arguments, *FAST_OPTIONS, "--labels-from", "tags")
    assert load_model(tmp_path / "m.sgm").labels == ("folk", "pop")

    for name in ("ann", "bob"):
        (tmp_path / "artists" / name).mkdir(parents=True)
        tags = ["-metadata", f"artist={name}", "-metadata", "genre=jazz"]
        run_ffmpeg("-i", clip_paths[name == "bob"], *tags, tmp_path / "artists" / name / "0.flac")
    arguments = [tmp_path / "artists", "--model", "bundled", "--predictions", tmp_path / "p.csv"]
    for options, expected_labels in (([], ["jazz", "jazz"]), (["--labels-from", "folders"], ["ann", "bob"])):
        invoke_command(evaluate, *arguments, *options)
        assert [row["truth"] for row in read_csv(tmp_path / "p.csv")] == expected_labels


def test_taxonomy_replaces_the_built_in_one(write_table, tmp_path):
    arguments = [write_table(genres=["waltz", "punk", "waltz", "rock"]), "-o", tmp_path / "m.sgm", *FAST_OPTIONS]
    invoke_command(train, *arguments)
    assert load_model(tmp_path / "m.sgm").taxonomy == {"punk": "rock"}
    (tmp_path / "taxonomy.csv").write_text("Genre,Parent\nWaltz,Ballroom\nrock,\n")
    invoke_command(train, *arguments, "--taxonomy", tmp_path / "taxonomy.csv")
    model = load_model(tmp_path / "m.sgm")
    assert (model.labels, model.taxonomy) == (("ballroom", "punk", "rock", "waltz"), {"waltz": "ballroom"})
    (tmp_path / "taxonomy.csv").write_text("genre,parent\npunk,rock\nrock,punk\n")
    with pytest.raises(DataError, match="its own subgenre"):
        invoke_command(train, *arguments, "--taxonomy", tmp_path / "taxonomy.csv")


def test_where_keeps_the_rows_that_match_every_condition(write_table, clip_paths):
    table = write_table(genres=["jazz", "rock"], split=["train"] * 6 + ["Test"] * 6, year=[1990, 1990, 2000])
    clips = evaluate_clips(table, "--model", "bundled", "--where", "Split=test", "--where", "year=1990")
    assert [clip["path"] for clip in clips] == [str(clip_paths[index]) for index in (6, 7, 9, 10)]
    with pytest.raises(DataError, match="no clips that match --where"):
        evaluate_clips(table, "--where", "split=validation")
    with pytest.raises(ConfigError, match="names a column twice"):
        evaluate_clips(table, "--where", "split=train", "--where", "split=test")


def test_split_selects_what_is_held_out_together(write_table):
    """Each genre has one artist, so a split by artist leaves the classifier no example of the tested genre."""
    table = write_table(genres=["jazz", "rock"], artist=["ann", "bob"], album=list("abcd"))
    reports = {split: evaluate_json(table, *FAST_OPTIONS, "--split", split) for split in ("artist", "album", "random")}
    assert [report["method"].partition("split: ")[2] for report in reports.values()] == [
        "artist (2 artists).",
        "album (4 albums).",
        "random (12 tracks).",
    ]
    assert reports["artist"]["results"][0]["measures"]["first_genre_right"] == 0
    assert reports["random"]["results"][0]["measures"]["first_genre_right"] == 1


@pytest.mark.parametrize(
    ("artists", "expected_text", "expected_grouping"),
    [
        ([""], "split: random (12 tracks).", {"split": "random", "group_count": 12, "clip_counts": {"track": 12}}),
        (
            ["ann", "", ""],
            "split: mixed (9 groups; clips: 4 by artist, 8 by track).",
            {"split": "mixed", "group_count": 9, "clip_counts": {"artist": 4, "track": 8}},
        ),
    ],
)
def test_every_format_reports_the_applied_grouping(write_table, tmp_path, artists, expected_text, expected_grouping):
    table = write_table(genres=["jazz", "rock"], artist=artists)
    outputs = [f"--output={tmp_path}/report.{suffix}" for suffix in ("json", "csv", "html")]
    assert expected_text in invoke_command(evaluate, table, *FAST_OPTIONS, "--folds", 2, *outputs).stdout
    assert expected_text in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["results"][0]["grouping"] == expected_grouping
    assert read_csv(tmp_path / "report.csv")[0]["split"] == expected_grouping["split"]


def test_seed_changes_the_folds_reproducibly(arff_path):
    def predict_with_seed(seed, split):
        return evaluate_clips(arff_path, "--learner", "br-svm", "--seed", seed, "--split", split)

    assert predict_with_seed(1, "random") == predict_with_seed(1, "random") != predict_with_seed(2, "random")
    assert predict_with_seed(1, "interleaved") == predict_with_seed(2, "interleaved")


def test_top_k_ranges_from_the_maximum_to_the_mean(arff_path):
    def predict_with_learner(learner, *options):
        return evaluate_clips(arff_path, "--learner", learner, *ENSEMBLE_MEMBERS, *options)

    maximum, mean = predict_with_learner("eml-max"), predict_with_learner("eml-mean")
    assert maximum != mean
    assert predict_with_learner("eml-topk", "--top-k", 1) == maximum
    assert predict_with_learner("eml-topk", "--top-k", 2) == mean


def test_select_k_sets_the_label_count_and_select_n_the_candidates(arff_path, tmp_path):
    def select_labels(select_n, select_k):
        options = ["--learner", "eml-select", *ENSEMBLE_MEMBERS, "--select-n", select_n, "--select-k", select_k]
        invoke_command(train, arff_path, *options, "-o", tmp_path / "m.sgm")
        return load_classifier(tmp_path / "m.sgm").genre_predictor(np.random.default_rng(0).random((200, 4)))

    narrow_prediction, wide_prediction = select_labels(2, 2), select_labels(4, 2)
    assert set(wide_prediction.predicted.sum(axis=1)) == {2}
    assert set(select_labels(4, 1).predicted.sum(axis=1)) == {1}
    second_best_scores = np.sort(wide_prediction.scores, axis=1)[:, [-2]]
    np.testing.assert_array_equal(wide_prediction.predicted, wide_prediction.scores >= second_best_scores)
    assert (narrow_prediction.predicted != wide_prediction.predicted).any()
    with pytest.raises(ConfigError, match="at most n for the rule 'select'; got k=2, n=1"):
        select_labels(1, 2)


@pytest.mark.parametrize(("depth", "expected_labels"), [(1, {"jazz", "rock"}), (2, {"jazz", "rock", "metal"})])
def test_depth_limits_the_predicted_and_the_true_labels(arff_path, depth, expected_labels):
    (result,) = evaluate_json(arff_path, "--learner", "hls-union", "--member", "br-svm", "--depth", depth)["results"]
    assert {genre for clip in result["clips"] for genre in clip["genres"]} == expected_labels
    assert {label for label, metrics in result["per_label"].items() if metrics["clips"]} == expected_labels


@pytest.mark.parametrize("layout", ["subdirectory", "path column", "path and artist columns"])
def test_predictions_need_no_labels(layout, clip_paths, write_table, tmp_path):
    if layout == "subdirectory":
        dataset = shutil.copytree(clip_paths[0].parent, tmp_path / "data/incoming").parent
    else:
        dataset = write_table() if layout == "path column" else write_table(artist=["ann"])
    outputs = ["--predictions", tmp_path / "p.csv", "-o", tmp_path / "report.json"]
    stderr = invoke_command(evaluate, dataset, "--model", "bundled", *outputs).stderr
    assert [row["first"] in load_model().labels for row in read_csv(tmp_path / "p.csv")] == [True] * 12
    assert "scored nothing" in stderr and "report.json" in stderr
    with pytest.raises(DataError, match=r"none of the model's labels|columns path and genres"):
        invoke_command(evaluate, dataset, "--model", "bundled")


def test_linked_directories_are_read_and_unread_input_is_reported(clip_paths, tmp_path):
    directory = tmp_path / "data"
    for name in ("rock/0.wav", "rock/1.wav3", "rock/.2.wav", "loose.wav", "speech/3.wav", "../disk/4.wav"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip_paths[0], directory / name)
    (directory / "jazz").symlink_to(tmp_path / "disk")
    (directory / "unmounted").symlink_to(tmp_path / "missing")
    truncated_path = synthesis.write_audio(directory / "rock/truncated.flac", synthesis.make_music(8))
    truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size // 2])
    for _cache_state in ("cold", "warm"):
        result = invoke_command(train, directory, *FAST_OPTIONS[2:], "-o", tmp_path / "m.sgm")
        assert "on 3 clips" in result.stdout and "Labels: jazz, rock" in result.stdout
        for name in ("1.wav3", ".2.wav", "loose.wav", "1 clips are not music", "unmounted", "truncated.flac"):
            assert name in result.stderr
