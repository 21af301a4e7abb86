"""`train` and `evaluate`, end to end."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamgenre
from streamgenre import Options
from streamgenre.training import extraction
from streamgenre.training.datasets.base import Clip
from streamgenre.training.parallel import TaskRunner
from tests.support import run_cli, run_cli_failure, synthesis
from tests.support.collection import run_evaluate, write_collection
from tests.test_datasets import write_magnatagatune


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    return write_collection(tmp_path_factory.mktemp("collection"))


@pytest.mark.parametrize(
    "options", [[], ["--features", "handmade", "--learner", "rakel-extra-trees"]], ids=["default", "handmade"]
)
def test_a_model_trained_on_a_directory_is_served_by_the_daemon(collection, launch_daemon, tmp_path, options):
    result = run_cli("train", collection, "-o", tmp_path / "mine.sgm", "--jobs", 1, *options)
    assert "skipped" in result.stderr and "broken.mp3" in result.stderr and "bells (4)" in result.stderr
    music_path = synthesis.write_audio(tmp_path / "unseen.wav", synthesis.make_music(6, seed=99))
    speech_path = synthesis.write_audio(tmp_path / "talk.wav", synthesis.make_speech(8))
    _, subscriber = launch_daemon(
        "--fast", "--wait-subscribers", 1, "--model", tmp_path / "mine.sgm", music_path, speech_path
    )
    assert subscriber.wait_for_event("segment", source="unseen", model="mine")["genres"] == ["loud"]
    assert subscriber.wait_for_event("segment", source="talk")["kind"] == "speech"

    model = streamgenre.load_model(tmp_path / "mine.sgm")
    (segment,) = streamgenre.label(music_path, model, options=Options(fixed_segment_s=60))
    _, (row,) = extraction.extract_features(
        [Clip(music_path, frozenset())], model.features, extraction.compute_clip_vector, tmp_path, TaskRunner()
    )
    assert model.predict_genres(row) == [(segment.genres, segment.scores, segment.confidence)]
    assert run_evaluate(collection, "--model", tmp_path / "mine.sgm")["results"][0]["mean_average_precision"] > 0.95


def test_handcrafted_features_with_speech_fit_a_segmentation_model(audio_directory, tmp_path):
    table = (
        (audio_directory / "clips.tsv")
        .read_text()
        .replace("\n", f"\n{audio_directory}/")
        .removesuffix(f"{audio_directory}/")
    )
    (tmp_path / "clips.tsv").write_text(table)
    run_cli(
        "train",
        tmp_path / "clips.tsv",
        "-o",
        tmp_path / "m.sgm",
        "--frame-size",
        340,
        "--learner",
        "br-svm",
        "--jobs",
        1,
    )
    model = streamgenre.load_model(tmp_path / "m.sgm")
    assert model.features.encoder is None and model.labels == ("folk", "hip-hop", "rock")
    names = ("speech-0.flac", "fma-000459.mp3", "noise-rain.ogg")
    assert [next(streamgenre.label(audio_directory / name, model)).kind for name in names] == [
        "speech",
        "music",
        "noise",
    ]


def test_features_are_cached_by_content_and_settings(music_file, tmp_path, monkeypatch):
    def extract_vectors(path, frame_size=512, start_s=2.5):
        clips = [Clip(path, frozenset(), start_s=start_s, end_s=6)]
        features = extraction.create_feature_preset("handmade", frame_size)
        _, (vectors,) = extraction.extract_features(
            clips, features, extraction.compute_clip_vector, tmp_path, TaskRunner()
        )
        return vectors

    expected = extract_vectors(music_file)
    assert not np.allclose(expected, extract_vectors(music_file, start_s=3))
    assert not np.allclose(expected, extract_vectors(music_file, frame_size=256))
    for path in tmp_path.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    np.testing.assert_array_equal(extract_vectors(music_file), expected)
    monkeypatch.delattr(extraction, "compute_clip_statistics")
    renamed_path = Path(shutil.copy(music_file, tmp_path / "renamed.mp3"))
    np.testing.assert_array_equal(extract_vectors(renamed_path), expected)


def test_a_sweep_is_written_in_every_format(collection, tmp_path):
    sweep_options = [
        "--frame-size",
        256,
        "--frame-size",
        1024,
        "--window",
        2,
        "--window",
        5,
        "--learner",
        "br-svm",
        "--folds",
        3,
    ]
    outputs = [argument for suffix in ("html", "csv", "json") for argument in ("-o", tmp_path / f"r.{suffix}")]
    assert "cardinality 1.000" in run_cli("evaluate", collection, "--jobs", 2, *sweep_options, *outputs).stdout
    rows = list(csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text())))
    assert [(row["frame_size"], row["window_s"]) for row in rows] == [
        ("256", "2"),
        ("256", "5"),
        ("1024", "2"),
        ("1024", "5"),
    ]
    assert (
        json.loads((tmp_path / "r.json").read_text())["results"][3]["measures"]["micro_f1"]
        == float(rows[3]["micro_f1"])
        > 0.7
    )
    html = (tmp_path / "r.html").read_text()
    assert html.count("data:image/svg+xml") == 4 and "http" not in html.replace("http-equiv", "")


def test_the_thesis_option_runs_every_learner_on_every_subset(collection, tmp_path):
    tags = {"gentle": {"folk", "country"}, "loud": {"rock", "punk"}, "bells": {"rap", "funk"}}
    paths = sorted(collection.rglob("*.wav"))
    write_magnatagatune(
        tmp_path,
        [
            (path.name, tags[path.parent.name], f"a{index // 2}", f"b{index % 4 > 2}")
            for index, path in enumerate(paths)
        ],
    )
    report = run_evaluate(tmp_path, "--data-dir", collection, "--thesis", "--folds", 3, "--frame-size", 340)
    assert [(dataset["name"], dataset["rows"]) for dataset in report["datasets"]] == [
        ("Random", 20),
        ("UniqueArtist", 10),
        ("UniqueAlbum", 15),
    ]
    assert len(report["results"]) == 3 * (12 + 11)


def test_a_cross_source_vote_is_evaluated_trained_and_submitted(shared_directory, tmp_path):
    documents = [
        json.loads(path.read_text()) for path in sorted((shared_directory / "acousticbrainz").rglob("*.json"))[:2]
    ]
    vocabularies = {"target": ["hiphop", "rock\trock---punk"], "auxiliary": ["hip hop", "pop/rock"]}
    for source, labels in vocabularies.items():
        rows = [f"{source}{index}\t{source}-album{index}\t{labels[index % 2]}" for index in range(12)]
        (tmp_path / f"{source}.tsv").write_text("\n".join(["recordingmbid\treleasegroupmbid\tgenre1\tgenre2", *rows]))
        for index in range(12):
            (tmp_path / f"{source}{index}.json").write_text(json.dumps(documents[index % 2]))
    (tmp_path / "map.csv").write_text("from,to\npop/rock,rock\n")
    vote_arguments = [
        tmp_path / "target.tsv",
        "--learner",
        "dbis-5",
        "--guest",
        tmp_path / "auxiliary.tsv",
        "--mapping",
        tmp_path / "map.csv",
    ]
    report = run_evaluate(*vote_arguments, "--folds", 3)
    assert report["mappings"] == {"auxiliary.tsv": {"hip hop": "hiphop", "pop/rock": "rock"}}
    assert report["results"][0]["task_measures"]["track_all_f1"] == 1
    assert "hip hop -> hiphop" in run_cli("train", *vote_arguments, "-o", tmp_path / "m.sgm", "--jobs", 1).stderr
    (tmp_path / "test.tsv").write_text("recordingmbid\nauxiliary0\nauxiliary1\n")
    run_cli(
        "evaluate",
        tmp_path / "test.tsv",
        "--model",
        tmp_path / "m.sgm",
        "--submission",
        tmp_path / "out.tsv",
        "--jobs",
        1,
    )
    assert (tmp_path / "out.tsv").read_text() == "auxiliary0\thiphop\nauxiliary1\trock\trock---punk\n"
    assert "cannot label audio" in run_cli_failure("label", "--model", tmp_path / "m.sgm", "x.mp3")


def test_a_dask_cluster_gives_the_same_results(collection, tmp_path):
    from distributed import LocalCluster

    options = [collection, "--learner", "clr-svm", "--folds", 3]
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        cluster_report = run_evaluate(*options, "--scheduler", cluster.scheduler_address, "--cache-dir", tmp_path)
        with cluster.get_client() as client:
            assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2
    assert cluster_report["results"][0]["measures"] == run_evaluate(*options)["results"][0]["measures"]


def test_invalid_input_gives_a_one_line_error(collection, tmp_path):
    assert "unknown learner 'svm'" in run_cli_failure("evaluate", collection, "--learner", "svm")
    assert "No such file" in run_cli_failure("evaluate", tmp_path / "none.csv")
    assert "cannot be written" in run_cli_failure("train", collection, "-o", tmp_path / "no/m.sgm")
    assert "no music clip has a genre" in run_cli_failure("train", collection / "bells", "-o", tmp_path / "m.sgm")
    assert "50 folds need 50 tracks" in run_cli("evaluate", collection, "--folds", 50, "--jobs", 1, status=1).stderr


@pytest.mark.parametrize("learner", ["hls-union", "dbis-1", "dbis-3"])
def test_labels_can_select_a_subgenre_without_its_parent(collection, tmp_path, learner):
    names = {"gentle": "folk", "loud": "rock---punk", "bells": "rock---punk---chimes"}
    rows = [f"{path},{names[path.parent.name]}" for path in collection.rglob("*.wav")]
    (tmp_path / "clips.csv").write_text("\n".join(["path,genres", *rows]))
    options = ["--labels", "folk,rock---punk", "--learner", learner, "--member", "br-svm", "--folds", 2]
    (result,) = run_evaluate(tmp_path / "clips.csv", *options)["results"]
    assert list(result["per_label"]) == ["folk", "rock---punk"] and result["measures"]["first_genre_right"] > 0.9
