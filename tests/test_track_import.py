"""Track recognition in `import`, and `tracks add`. The worker processes are replaced by calls in this process."""

import json
import shutil
import sqlite3
import wave
from contextlib import closing, nullcontext
from datetime import UTC, timedelta, timezone

import mutagen
import numpy as np
import pytest
from click.testing import CliRunner

from streamgenre import Options, load_model
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.cli.tracks import tracks as tracks_command
from streamgenre.history.query import Query, query_spans
from streamgenre.importer import batches, library, recognition, runner, workers
from streamgenre.importer.settings import ImportSettings
from streamgenre.tracks.index import TrackIndex
from tests.support import run_ffmpeg, synthesis
from tests.support.tracks import make_recording

ITEM_STARTS_S = (12, 44, 80)
ITEM_S = 14
FILE_S = 52
"""The second item crosses from the first file, which is one batch, into the second."""


@pytest.fixture(autouse=True)
def run_workers_in_process(monkeypatch):
    def label_batches(batch_list, settings, covered, *_, **__):
        worker = workers._BatchWorker(settings, covered, lambda _: None)
        return (worker.label_batch(batch, prefetch=False) for batch in batch_list)

    monkeypatch.setattr(runner, "label_batches", label_batches)
    monkeypatch.setattr(batches, "MIN_BATCH_S", FILE_S)
    monkeypatch.setattr(library, "map_in_processes", lambda function, items, *_: (function(item) for item in items))
    monkeypatch.setattr("streamgenre.cli.tracks.signal.signal", lambda *_: None)
    monkeypatch.setattr("streamgenre.cli.tracks.configure_logging", lambda _: None)


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    samples = synthesis.make_speech(2 * FILE_S)
    for start_s in ITEM_STARTS_S:
        samples[start_s * SAMPLE_RATE : (start_s + ITEM_S) * SAMPLE_RATE] = make_recording(ITEM_S, 1)
    for index, part in enumerate(np.split(samples, 2)):
        minutes, seconds = divmod(index * FILE_S, 60)
        write_wav(directory / f"2026-01-05_12-{minutes:02}-{seconds:02}.wav", part)
    return directory


def run_import(state_dir, path, replace=False, zone=UTC, recognize_tracks=True):
    """Import `path` as the source `fm`, and return the warnings."""
    settings = ImportSettings("fm", state_dir, None, Options(), False, recognize_tracks)
    warnings = []
    importer = runner.ImportRunner(settings, zone, 1, warnings.append, lambda: nullcontext(lambda *_: None))
    (importer.replace_files if replace else importer.import_files)(importer.timestamp_files([path], None), print)
    return warnings


def check_plays(state_dir):
    """Assert that the history has the three airings as one track and all the time once. Return the track's ID."""
    spans = list(query_spans(state_dir, Query()))
    plays = [span for span in spans if span.track_id]
    assert [span.start_time - spans[0].start_time for span in plays] == pytest.approx(ITEM_STARTS_S, abs=2)
    assert sum(span.duration_s for span in spans) == pytest.approx(2 * FILE_S, abs=0.1)
    (track_id,) = {span.track_id for span in plays}
    return track_id


def invoke_tracks(*arguments):
    return CliRunner().invoke(tracks_command, list(map(str, arguments)), catch_exceptions=False)


def list_tracks(state_dir):
    return json.loads(invoke_tracks("--state-dir", state_dir, "--format", "json").stdout)


def test_plays_keep_one_id_across_batches_and_replacements(recordings, tmp_path):
    assert not run_import(tmp_path, recordings)
    track_id = check_plays(tmp_path)
    run_import(tmp_path, recordings, replace=True, zone=timezone(timedelta(hours=1)))
    assert check_plays(tmp_path) == track_id
    assert [(row["track_id"], row["play_count"]) for row in list_tracks(tmp_path)] == [(track_id, 3)]


def test_a_locked_index_only_warns_and_a_replacement_recognizes_later(recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(recognition, "BUSY_TIMEOUT_S", 0.01)
    TrackIndex(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "tracks" / "index.sqlite3")) as database:
        database.execute("BEGIN IMMEDIATE")
        (warning,) = run_import(tmp_path, recordings)
    assert "locked" in warning and not list_tracks(tmp_path)
    run_import(tmp_path, recordings, replace=True)
    check_plays(tmp_path)


def test_no_index_is_created_with_tracks_off(recordings, tmp_path):
    run_import(tmp_path, min(recordings.iterdir()), recognize_tracks=False)
    assert not (tmp_path / "tracks").exists()


@pytest.mark.parametrize(
    ("tags", "expected_genres", "expected_unknown"),
    [
        (["Hip-Hop/Rap"], ["hip-hop"], []),
        (["Heavy Metal; Blues", "ROCK"], ["rock", "metal", "blues"], []),
        (["Trance", "Acid Jazz"], ["electronic", "jazz"], []),
        (["Pop/Polka, R&B"], ["pop", "soul"], ["polka"]),
        ([" "], [], []),
    ],
)
def test_genre_tags_map_to_the_models_genres(tags, expected_genres, expected_unknown):
    assert library.map_genre_tags(tags, load_model()) == (expected_genres, expected_unknown)


def test_a_library_labels_plays_and_a_rerun_applies_changed_tags(recordings, tmp_path):
    state_dir, directory = tmp_path / "state", tmp_path / "library"
    directory.mkdir()
    untagged_path = write_wav(directory / "z.wav", make_recording(ITEM_S, 1))
    tags = ["-metadata", "artist=Zoë", "-metadata", "title=One", "-metadata", "genre=(8)"]
    run_ffmpeg("-i", untagged_path, *tags, directory / "a.flac")
    run_ffmpeg(
        "-i", write_wav(tmp_path / "b.wav", make_recording(6, 2)), "-metadata", "genre=Polka", directory / "b.wav"
    )
    (directory / "junk.mp3").write_bytes(b"junk")
    write_wav(directory / "silence.wav", synthesis.make_silence(6))
    run_import(state_dir, recordings)

    result = invoke_tracks("add", directory, "--state-dir", state_dir)
    assert result.exit_code == 1 and "Added 2 tracks" in result.stdout and "polka (1)" in result.stdout
    assert "junk.mp3" in result.stderr and "silence.wav: too little audio" in result.stderr
    (row,) = list_tracks(state_dir)
    assert (row["title"], row["genres"], row["play_count"]) == ("Zoë - One", ["jazz"], 3)

    file = mutagen.File(directory / "a.flac")
    file["genre"] = ["Reggae"]
    file.save()
    shutil.move(directory / "junk.mp3", tmp_path)
    shutil.move(directory / "silence.wav", tmp_path)
    result = invoke_tracks("--state-dir", state_dir, "add", directory)
    assert result.exit_code == 0 and "a.flac" in result.stdout and "b.wav" not in result.stdout
    assert [(new_row["track_id"], new_row["genres"]) for new_row in list_tracks(state_dir)] == [
        (row["track_id"], ["reggae"])
    ]
