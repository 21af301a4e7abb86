"""Repeats of one recording stay in one fold, and the reported grouping is the applied one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre import load_model
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.cli.train import train
from streamgenre.excerpts.store import ExcerptStore, SegmentFeatures
from streamgenre.history import corrections
from streamgenre.history.schema import format_segment_id
from streamgenre.training import extraction, folds
from streamgenre.training.datasets.base import Clip
from streamgenre.training.datasets.corrections import read_corrections
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.repeats import MAX_BIT_ERROR_RATE, cluster_plays, compute_bit_error_rate, compute_fingerprint
from tests.support import run_ffmpeg, synthesis
from tests.support.collection import invoke_command, write_wav
from tests.support.history import NOON, make_segment, write_history


@pytest.mark.parametrize("preset", ["encoder", "handmade"])
def test_identical_and_reencoded_files_share_a_group_but_similar_tracks_do_not(tmp_path, preset):
    paths = [write_wav(tmp_path / f"{seed}.wav", synthesis.make_music(8, seed)) for seed in range(8)]
    shutil.copy(paths[0], tmp_path / "identical.wav")
    run_ffmpeg("-i", paths[1], "-af", "volume=0.5", "-b:a", "48k", tmp_path / "quieter.mp3")
    run_ffmpeg("-ss", 1.53, "-i", paths[2], "-b:a", "48k", tmp_path / "trimmed.aac")
    paths += [tmp_path / name for name in ("identical.wav", "quieter.mp3", "trimmed.aac")]
    clips = [Clip(path, frozenset(), artist=path.name, track=path.name) for path in paths]
    features = extraction.create_feature_preset(preset, 512)
    for _cache_state in ("cold", "warm"):
        extracted_clips, _ = extraction.extract_features(
            clips, features, extraction.compute_clip_vector, tmp_path, TaskRunner()
        )
        for split in folds.GROUP_NAMES:
            assert folds.assign_groups(extracted_clips, split).tolist() == [*range(8), 0, 1, 2]


@settings(max_examples=15)
@given(st.integers(0, 3 * SAMPLE_RATE), st.floats(0.05, 1))
def test_a_fingerprint_matches_at_any_offset_and_gain(offset_samples, gain):
    samples = synthesis.make_hiss(8)
    fingerprints = compute_fingerprint(samples), compute_fingerprint(gain * samples[offset_samples:])
    assert compute_bit_error_rate(*fingerprints) < MAX_BIT_ERROR_RATE


def test_silence_and_short_audio_do_not_match():
    padded_fingerprints = [
        compute_fingerprint(np.r_[synthesis.make_hiss(1, seed), synthesis.make_silence(9)]) for seed in range(2)
    ]
    assert compute_bit_error_rate(*padded_fingerprints) > 0.4
    assert compute_bit_error_rate(compute_fingerprint(synthesis.make_hiss(1)), padded_fingerprints[0]) == 0.5


@pytest.mark.parametrize(
    ("metadata", "split", "expected"),
    [
        ([("", ""), ("", "")], "artist", ("random", 2, {"track": 2})),
        ([("", ""), ("", "")], "interleaved", ("interleaved", 2, {"track": 2})),
        ([("a", "x"), ("a", "y")], "artist", ("artist", 1, {"artist": 2})),
        ([("a", "x"), ("a", "y")], "album", ("album", 2, {"album": 2})),
        ([("a", ""), ("a", "")], "album", ("random", 2, {"track": 2})),
        ([("", "x"), ("", "x")], "artist", ("album", 1, {"album": 2})),
        ([("a", ""), ("", "x"), ("", "")], "artist", ("mixed", 3, {"artist": 1, "album": 1, "track": 1})),
    ],
)
def test_the_grouping_depends_on_the_metadata(metadata, split, expected):
    clips = [Clip.from_labels(Path(str(index)), [], artist, album) for index, (artist, album) in enumerate(metadata)]
    assert folds.describe_grouping(clips * 2, split) == folds.Grouping(*expected)


def store_corrections(state_directory, plays):
    """Store one corrected segment for each (title, genre, feature vector) in `plays`."""
    segments = [make_segment(60 * index, 60 * index + 60, "pop", title=play[0]) for index, play in enumerate(plays)]
    write_history(state_directory, segments)
    for index, (_, genre, vector) in enumerate(plays):
        start_time = NOON + 60 * index
        segment_features = SegmentFeatures(load_model().features.identity, vector)
        ExcerptStore(state_directory).add_features("a", start_time, segment_features)
        corrections.correct_segment(state_directory, format_segment_id("a", start_time), genres=[genre], allow_new=True)


def read_track_groups(state_directory):
    return folds.assign_groups(read_corrections(state_directory, load_model(), print).clips, "random").tolist()


@pytest.fixture(scope="module")
def song_vectors():
    """The feature vectors of eight unrelated songs."""
    return load_model().background[::60][:8].astype(float)


def test_untitled_plays_of_one_song_are_held_out_together(tmp_path):
    plays = []
    for genre, samples in (("salon", synthesis.make_piano(24)), ("garage", synthesis.make_music(24))):
        path = write_wav(tmp_path / f"{genre}.wav", samples)
        clips = [Clip(path, frozenset(), start_s=start_s, end_s=start_s + 8) for start_s in (0, 3.3, 8, 12.7, 16)]
        _, rows = extraction.extract_features(
            clips, load_model().features, extraction.compute_clip_vector, tmp_path, TaskRunner()
        )
        plays += [(None, genre, row[0]) for row in rows]
    store_corrections(tmp_path, plays)
    assert read_track_groups(tmp_path) == [0] * 5 + [1] * 5
    stdout = invoke_command(train, "--corrections", "--state-dir", tmp_path, "-o", tmp_path / "m.sgm").stdout
    assert "2 folds of tracks" in " ".join(stdout.split())
    assert "artist" not in stdout
    assert "The result is no better" in stdout

    clusters = cluster_plays(np.array([vector for _, _, vector in plays]), [""] * 10, background=None)
    assert (clusters == clusters[0]).tolist() == [True] * 5 + [False] * 5
    assert len(set(clusters)) == 2


def test_plays_are_linked_by_title_or_by_features(tmp_path, song_vectors):
    titles = ["Ann - One", "ANN \u2013 One!", "Two", "two", "Ann - Three", None, None, None]
    plays = [(title, "jazz", vector) for title, vector in zip(titles, song_vectors, strict=True)]
    store_corrections(tmp_path, [*plays, (None, "jazz", song_vectors[4]), ("Late show", "jazz", song_vectors[0])])
    assert read_track_groups(tmp_path) == [0, 0, 1, 1, 2, 3, 4, 5, 2, 0]


def test_a_static_title_does_not_link_plays(tmp_path, song_vectors):
    store_corrections(
        tmp_path, [("FM - All hits", ("jazz", "rock")[index % 2], vector) for index, vector in enumerate(song_vectors)]
    )
    assert read_track_groups(tmp_path) == list(range(8))
