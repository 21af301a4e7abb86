"""The Labeler from samples to events, with the bundled model."""

from itertools import pairwise

import hypothesis
import numpy as np
import pytest
import soxr
from hypothesis import strategies as st

import streamgenre
from streamgenre import Change, Labeler, Options, Segment, StreamgenreError, Window
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.events import unpack_event
from streamgenre.pipeline.analyzer import compute_clip_statistics
from streamgenre.pipeline.labeler import push_labelers
from streamgenre.sources.samples import read_samples
from tests.support import audience, run_ffmpeg, synthesis
from tests.support.dead_air import SYNTHESIS_RATE


def label_samples(samples, block_samples=10**9, **keywords):
    labeler = Labeler(**keywords)
    events = [
        event
        for start in range(0, len(samples), block_samples)
        for event in labeler.push(samples[start : start + block_samples])
    ]
    return events + labeler.close()


def select_segments(events):
    return [event for event in events if isinstance(event, Segment)]


def strip_time_and_source(events):
    return [event.to_dict() | {"time": 0, "source": ""} for event in events]


@pytest.fixture(scope="module")
def synthetic_programme():
    """Two minutes: speech, a band, silence, a piano and the band again."""
    return np.concatenate(
        [
            synthesis.make_speech(15),
            synthesis.make_music(40),
            synthesis.make_silence(5),
            synthesis.make_piano(30),
            synthesis.make_music(30, seed=1),
        ]
    )


@pytest.fixture(scope="module")
def song(synthetic_programme):
    return synthetic_programme[15 * SAMPLE_RATE : 55 * SAMPLE_RATE]


@pytest.fixture(scope="module")
def events(synthetic_programme):
    return label_samples(synthetic_programme)


def test_programme_has_the_expected_kinds_genres_and_boundaries(programme):
    events = label_samples(programme)

    def find_segment(second):
        return next(segment for segment in select_segments(events) if segment.start <= second < segment.end)

    kinds = {10: "speech", 40: "music", 80: "music", 101: "silence", 120: "music", 147: "speech", 180: "music"}
    assert {second: find_segment(second).kind for second in kinds} == kinds
    assert [find_segment(second).genres[0] for second in (80, 120, 180, 220)] == ["folk", "rock", "reggae", "hip-hop"]
    assert [segment.start for segment in select_segments(events)] == pytest.approx(
        [0, 20, 65, 95, 107, 137, 157, 202], abs=1
    )


def test_events_satisfy_their_invariants(events):
    model = streamgenre.load_model()
    for name in ("window", "change", "segment"):
        sequence_numbers = [event.seq for event in events if event.type == name]
        assert sequence_numbers == list(range(1, len(sequence_numbers) + 1))
    assert [event.end for event in events if isinstance(event, Window)] == list(range(1, 121))
    assert {segment.start for segment in select_segments(events)} <= {
        event.start for event in events if isinstance(event, Change)
    }
    for event in (event for event in events if not isinstance(event, Change)):
        assert tuple(event.scores) == model.labels and all(0 <= score <= 1 for score in event.scores.values())
        assert event.kind == "music" or not event.genres
        assert event.genres == sorted(event.genres, key=event.scores.get, reverse=True)
        assert {model.taxonomy.get(genre, genre) for genre in event.genres} <= set(event.genres)
    for event in (event for event in events if not isinstance(event, Window)):
        assert 0 < event.confidence < 1 if event.genres else event.confidence is None


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.integers(150, 400_000))
def test_any_block_size_gives_the_same_events(synthetic_programme, events, block_samples):
    assert strip_time_and_source(label_samples(synthetic_programme, block_samples)) == strip_time_and_source(events)


@hypothesis.settings(max_examples=4)
@hypothesis.given(st.lists(st.sampled_from([9000, 16000, 40000]), min_size=2, max_size=4))
def test_batched_streams_give_the_same_events_as_separate_streams(synthetic_programme, block_sizes):
    streams = [synthetic_programme[index * 9 * SAMPLE_RATE :][: 50 * SAMPLE_RATE] for index in range(len(block_sizes))]
    labelers = [Labeler() for _ in block_sizes]
    events_by_stream = [[] for _ in block_sizes]
    for step in range(50 * SAMPLE_RATE // min(block_sizes) + 1):
        chunks = [
            [stream[step * block_samples :][:block_samples]]
            for stream, block_samples in zip(streams, block_sizes, strict=True)
        ]
        for stream_events, new_events in zip(
            events_by_stream, push_labelers(list(zip(labelers, chunks, strict=True))), strict=True
        ):
            stream_events += new_events
    for stream_events, labeler, stream in zip(events_by_stream, labelers, streams, strict=True):
        assert strip_time_and_source(stream_events + labeler.close()) == strip_time_and_source(label_samples(stream))


def test_label_matches_labeler(show_file):
    expected = label_samples(read_samples(show_file))
    assert strip_time_and_source(streamgenre.label(show_file, windows=True)) == strip_time_and_source(expected)
    assert strip_time_and_source(streamgenre.label(show_file)) == strip_time_and_source(select_segments(expected))


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 95), st.floats(0.3, 25)), min_size=4, max_size=9), st.sampled_from([10, 25, 600])
)
def test_segments_partition_any_concatenation(synthetic_programme, excerpts, max_segment_s):
    samples = np.concatenate(
        [synthetic_programme[start * SAMPLE_RATE :][: int(length_s * SAMPLE_RATE)] for start, length_s in excerpts]
    )
    segments = select_segments(label_samples(samples, windows=False, options=Options(max_segment_s=max_segment_s)))
    assert segments[0].start == 0 and segments[-1].end == round(len(samples) / SAMPLE_RATE, 3)
    assert all(before.end == after.start for before, after in pairwise(segments))
    assert all(0 < segment.end - segment.start < max_segment_s + 1 for segment in segments)
    assert all(segment.end - segment.start >= 3 for segment in segments[:-1])


def test_whole_track_is_one_segment(audio_directory):
    (music,) = (
        segment for segment in streamgenre.label(audio_directory / "jamendo-fantasma.mp3") if segment.kind == "music"
    )
    assert music.end - music.start > 155 and music.genres[0] == "folk"


def test_two_tracks_by_one_artist_are_two_segments(audio_directory):
    samples = np.concatenate([read_samples(audio_directory / f"{name}.mp3") for name in ("fma-000190", "fma-000620")])
    assert [segment.start for segment in select_segments(label_samples(samples))] == pytest.approx([0, 30], abs=1)


def test_fixed_length_segments(synthetic_programme):
    segments = select_segments(
        label_samples(synthetic_programme[: 45 * SAMPLE_RATE], options=Options(fixed_segment_s=15))
    )
    assert [(segment.start, segment.end, segment.kind) for segment in segments] == [
        (0, 15, "speech"),
        (15, 30, "music"),
        (30, 45, "music"),
    ]


@pytest.mark.parametrize("cause", ["hiss", "hum", "tone", "loop"])
def test_anomaly_between_tracks_is_dead_air_and_not_music(song, cause):
    generator = np.random.default_rng(0)
    synthesizers = {
        "hiss": lambda: synthesis.make_hiss(45),
        "hum": lambda: (
            0.02
            * sum(
                np.sin(2 * np.pi * 50 * harmonic * np.arange(45 * SAMPLE_RATE) / SAMPLE_RATE) / harmonic
                for harmonic in range(1, 9)
            )
        ),
        "tone": lambda: 0.1 * np.sin(2 * np.pi * 1000 * np.arange(45 * SAMPLE_RATE) / SAMPLE_RATE),
        "loop": lambda: np.resize(song[-3001:], 45 * SAMPLE_RATE),
    }
    anomaly = synthesizers[cause]() + generator.normal(0, 1e-5, 45 * SAMPLE_RATE)
    events = label_samples(np.concatenate([song, anomaly, synthesis.make_piano(20)]))
    assert [(segment.kind, segment.detail) for segment in select_segments(events)] == [
        ("music", None),
        ("noise", cause),
        ("music", None),
    ]
    assert [segment.start for segment in select_segments(events)] == pytest.approx([0, 40, 85], abs=2)
    dead_air_window_ends = [event.end for event in events if isinstance(event, Window) and event.dead_air == cause]
    assert (dead_air_window_ends[0], dead_air_window_ends[-1]) == pytest.approx((55, 87), abs=2)


def test_silent_seconds_do_not_change_the_cause_of_hiss(song):
    dead_air = [synthesis.make_hiss(10), synthesis.make_silence(1), synthesis.make_hiss(20), synthesis.make_silence(1)]
    events = label_samples(np.concatenate([song[: 10 * SAMPLE_RATE], *dead_air]))
    assert [segment.detail for segment in select_segments(events)] == [None, "hiss"]
    assert select_segments(events)[1].start == pytest.approx(10, abs=1)
    assert {event.dead_air for event in events if isinstance(event, Window) and event.end > 27} == {"hiss"}


def test_text_with_lone_surrogates_is_serializable(song):
    labeler = Labeler(source="caf\udce9")
    events = (
        labeler.set_title("Bj\udcf6rk é")
        + labeler.push(song[: 4 * SAMPLE_RATE])
        + labeler.get_drafts()
        + labeler.close()
    )
    assert {event.type for event in events} == {"title", "window", "change", "segment"}
    assert {unpack_event(event.to_msgpack()).source for event in events} == {"caf?"}
    assert select_segments(events)[-1].title == "Bj?rk é"


def test_rain_is_classified_as_noise(audio_directory):
    assert [segment.kind for segment in streamgenre.label(audio_directory / "noise-rain.ogg")] == ["noise"]


def test_speech_in_a_hall_is_speech(audio_directory):
    speech = np.concatenate([read_samples(path) for path in sorted(audio_directory.glob("speech-*.flac"))])
    reverberant = audience.add_reverberation(
        np.random.default_rng(0), soxr.resample(speech, SAMPLE_RATE, SYNTHESIS_RATE)
    )
    segments = select_segments(label_samples(0.05 * reverberant, rate=SYNTHESIS_RATE))
    assert [segment.kind for segment in segments] == ["speech"]


def test_applause_in_a_hall_is_noise():
    generator = np.random.default_rng(0)
    applause = audience.add_reverberation(generator, audience.make_applause(generator, 20, claps_per_s=100))
    segments = select_segments(label_samples(0.05 * applause, rate=SYNTHESIS_RATE))
    assert [(segment.kind, segment.dead_air) for segment in segments] == [("noise", False)]


def test_scores_are_robust_to_dynamic_range_compression(audio_directory, tmp_path):
    def compute_scores(path):
        return np.array([*next(iter(streamgenre.label(path, options=Options(fixed_segment_s=29)))).scores.values()])

    score_differences = []
    for path in audio_directory.glob("fma-*.mp3"):
        compressor_filter = "acompressor=threshold=-30dB:ratio=20:attack=5:release=80:makeup=8,alimiter"
        run_ffmpeg("-i", path, "-vn", "-af", compressor_filter, compressed_path := tmp_path / f"{path.stem}.wav")
        score_differences.append(abs(compute_scores(path) - compute_scores(compressed_path)).max())
    assert score_differences and np.mean(score_differences) < 0.1


def test_short_pause_between_tracks_is_not_a_segment(song):
    assert {
        segment.kind
        for segment in select_segments(label_samples(np.concatenate([song, np.zeros(2 * SAMPLE_RATE), song])))
    } == {"music"}


def test_each_segment_has_its_title():
    labeler = Labeler()
    events = []
    for seed, title in enumerate("ab"):
        events += labeler.set_title(title) + labeler.push(
            synthesis.make_piano(30, seed=seed) if seed else synthesis.make_music(30)
        )
    first, second = select_segments(events + labeler.close())
    assert (first.title, second.title) == ("a", "b") and abs(second.start - 30) <= 3


def test_segment_vector_matches_training_vector(song):
    labeler = Labeler()
    (segment,) = select_segments(labeler.push(song) + labeler.close())
    features = labeler.model.features
    clip = compute_clip_statistics([song.reshape(-1, SAMPLE_RATE)], features, Options().silence_db)
    np.testing.assert_allclose(
        labeler.get_feature_vector(segment),
        features.compute_vectors(clip.seconds.merge_rows(), clip.tagger_residual)[0],
        atol=1e-6,
    )


def test_skip_closes_the_segment_and_advances_the_position(song):
    labeler = Labeler()
    song = song[: 8 * SAMPLE_RATE + 4000]
    segments = select_segments(labeler.push(song) + labeler.skip(100) + labeler.push(song) + labeler.close())
    assert [(segment.start, segment.end) for segment in segments] == [(0, 8.25), (108.25, 116.5)]


@pytest.mark.parametrize("cause", ["silence", "hiss"])
def test_dead_air_accumulates_across_short_gaps_only(cause):
    chunk = synthesis.make_silence(12) if cause == "silence" else synthesis.make_hiss(12)
    labeler = Labeler()
    events = []
    for lost_s in (0.6, 0.6, 600, 0):
        events += labeler.push(chunk) + labeler.skip(lost_s)
    assert [segment.detail for segment in select_segments(events)] == [None, cause, cause, None]


def test_scores_are_robust_to_integers_inverted_polarity_and_nan(song):
    song = song[: 15 * SAMPLE_RATE]
    corrupted = song.copy()
    corrupted[[5, 50000, 90000]] = np.nan, np.inf, 1e30
    expected = select_segments(label_samples(song))[0].scores
    for samples in (np.c_[song, -song], (np.c_[song, song] * 20000).astype(np.int16), corrupted):
        (segment,) = select_segments(label_samples(samples))
        assert segment.scores == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("block", [np.zeros((2, 16000)), np.zeros((4, 4, 4)), ["a"], np.zeros(9, np.int64)])
def test_invalid_block_is_rejected(block):
    with pytest.raises(StreamgenreError, match="must be"):
        Labeler().push(block)
