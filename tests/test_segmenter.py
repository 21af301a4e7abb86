"""The segmenter and its detectors, on synthetic per-second evidence."""

from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre import Change
from streamgenre.dsp.dead_air import Anomaly
from streamgenre.model.scorers import LinearScorer, logit
from streamgenre.model.segmentation import SONG_FEATURE_COUNT, NoveltyModel
from streamgenre.pipeline.boundaries import (
    MUSIC,
    NOISE,
    SILENCE,
    SPEECH,
    EmbeddingBuffer,
    KindChangeDetector,
    compute_novelty,
)
from streamgenre.pipeline.dead_air import DeadAirTracker
from tests.support.segmenter import (
    CLASSIFIER,
    HEAD_DURATION_INDEX,
    JAZZ,
    NEAREST_DISTANCE_INDEX,
    ROCK,
    Part,
    list_changes,
    list_segments,
    make_evidence,
    make_model,
    make_song_model,
    run_segmenter,
)

with_each_learned_detector = pytest.mark.parametrize(
    "model", [make_model(CLASSIFIER), make_model(make_song_model())], ids=["classifier", "song-model"]
)


@pytest.mark.parametrize(
    ("old_kind", "new_kind", "delay_s"), [(MUSIC, SPEECH, 3), (SPEECH, MUSIC, 3), (MUSIC, NOISE, 7)]
)
def test_kind_change_is_backdated_to_its_first_second(old_kind, new_kind, delay_s):
    detector = KindChangeDetector()
    results = [detector.push(make_evidence(new_kind), old_kind) for _ in range(delay_s)]
    assert results == [None] * (delay_s - 1) + [(new_kind, delay_s)]


def test_ambiguous_evidence_never_accumulates_to_a_kind_change():
    detector = KindChangeDetector()
    assert not any(detector.push([-0.4, 0.0, -3.0, -3.0], MUSIC) for _ in range(1000))


def test_novelty_peaks_at_the_age_of_a_step():
    assert compute_novelty(np.repeat([[0.0], [1.0]], [20, 7], axis=0)).argmax() + 1 == 7
    assert not len(compute_novelty(np.ones((6, 1))))


@given(st.integers(1, 400))
def test_embedding_buffer_retains_recent_rows_and_repeats_in_silence(length_s):
    buffer = EmbeddingBuffer(1, 40)
    for second in range(length_s):
        buffer.push(None if second % 7 == 3 else np.array([second]))
    start_s = max(length_s - 40, 0)
    assert buffer.get_range(start_s, length_s).ravel().tolist() == [
        second - (second % 7 == 3) for second in range(start_s, length_s)
    ]


def test_kind_changes_are_boundaries_and_a_short_pause_is_not():
    events = run_segmenter(Part(20, SPEECH), Part(30), Part(2, SILENCE), Part(20), Part(8, SILENCE), Part(9, SPEECH))
    assert list_segments(events, "kind") == [
        (0, 20, "speech"),
        (20, 72, "music"),
        (72, 80, "silence"),
        (80, 89, "speech"),
    ]


@with_each_learned_detector
def test_tracks_of_one_genre_are_split_and_announced_promptly(model):
    events = run_segmenter(*(Part(90, track_id=track_id) for track_id in range(20)), model=model)
    assert list_segments(events, "genres") == [(start, start + 90, ["jazz"]) for start in range(0, 1800, 90)]
    assert all(event.at - event.start <= 4 for event in events if isinstance(event, Change))


@with_each_learned_detector
def test_pending_boundary_is_withdrawn_when_the_track_resumes(model):
    events = run_segmenter(Part(50), Part(8, track_id=1), Part(100), model=model)
    assert list_segments(events) == [(0, 158)]
    assert list_changes(events)[1][0] == 50 and list_changes(events)[-1][0] == 0


def test_return_to_material_of_minutes_earlier_is_not_a_boundary():
    parts = [Part(20, offset=-2), Part(150, offset=0), Part(20, offset=2), Part(70, offset=-2)]
    assert list_changes(run_segmenter(*parts)) == [(0, ["jazz"])]
    assert list_segments(run_segmenter(*parts[1:3], Part(70, offset=-4))) == [(0, 170), (170, 240)]


def test_boundary_at_a_last_chord_moves_to_the_start_of_the_next_track():
    model = make_song_model()
    weights = np.zeros((SONG_FEATURE_COUNT, 2))
    weights[[NEAREST_DISTANCE_INDEX, HEAD_DURATION_INDEX], [0, 1]] = 1, -1
    penalizes_short_heads = replace(
        model,
        hidden_layer=LinearScorer(weights, np.array([0, 2.0])),
        output_layer=LinearScorer(np.array([[4.0], [-100.0]]), model.output_layer.bias),
    )
    parts = Part(70), Part(4, offset=3.2), Part(70, track_id=1)
    events = run_segmenter(*parts, model=make_model(penalizes_short_heads))
    assert list_segments(events) == [(0, 74), (74, 144)]
    assert [start for start, _ in list_changes(events)] == [0, 70, 0, 74]


def test_short_items_between_tracks_are_segments():
    durations_s = [70, 5, 12, 30, 70]
    events = run_segmenter(*(Part(duration_s, track_id=index) for index, duration_s in enumerate(durations_s)))
    assert [end - start for start, end in list_segments(events)] == durations_s


@pytest.mark.parametrize(
    ("interlude", "next_track_id", "expected_kinds"),
    [
        (Part(12, SPEECH, track_id=7), 0, ["music"]),
        (Part(12, NOISE, track_id=7), 0, ["music"]),
        (Part(12, SPEECH, track_id=7), 1, ["music", "speech", "music"]),
        (Part(12, SPEECH, track_id=7, level_db=-15), 0, ["music", "speech", "music"]),
        (Part(35, SPEECH, track_id=7), 0, ["music", "speech", "music"]),
        (Part(18, NOISE, track_id=7, anomaly="hum"), 0, ["music", "noise", "music"]),
    ],
    ids=["spoken-passage", "effects", "next-track", "talk", "long-speech", "dead-air"],
)
def test_short_passage_belongs_to_the_track_that_continues_after_it(interlude, next_track_id, expected_kinds):
    events = run_segmenter(Part(60), interlude, Part(70, track_id=next_track_id))
    assert [kind for _, _, kind in list_segments(events, "kind")] == expected_kinds
    last_change = [event for event in events if isinstance(event, Change)][-1]
    assert (last_change.start, last_change.kind) == (list_segments(events)[-1][0], "music")


@pytest.mark.parametrize(("level_db", "expected_starts"), [(-20, [0, 70]), (0, [0, 60, 70])])
def test_noise_after_a_track_is_its_ending_only_if_it_is_quiet(level_db, expected_starts):
    events = run_segmenter(Part(60), Part(10, NOISE, level_db=level_db), Part(30, SPEECH, track_id=1))
    assert [start for start, _ in list_segments(events)] == expected_starts


@pytest.mark.parametrize(
    ("ending_db", "silence_s", "dead_air_s", "expected_starts"),
    [
        (0, 4, 15, [0, 64]),
        (0, 5, 15, [0, 60, 65]),
        (-30, 8, 15, [0, 68]),
        (-30, 9, 15, [0, 60, 69]),
        (-30, 4, 3, [0, 60, 64]),
    ],
)
def test_gap_belongs_to_the_track_before_it(ending_db, silence_s, dead_air_s, expected_starts):
    parts = Part(55), Part(5, level_db=ending_db), Part(silence_s, SILENCE), Part(40, track_id=1)
    events = run_segmenter(*parts, dead_air_s=dead_air_s)
    assert [start for start, _ in list_segments(events)] == expected_starts
    assert [start for start, _ in list_changes(events)] == expected_starts


def test_novelty_detector_splits_only_at_a_genre_or_title_change():
    model = make_model(NoveltyModel(np.eye(5), 4.0))
    assert list_segments(run_segmenter(Part(70), Part(70, track_id=1), model=model)) == [(0, 140)]
    assert list_segments(run_segmenter(Part(70), Part(70, genres=ROCK, track_id=1), model=model)) == [
        (0, 70),
        (70, 140),
    ]
    titled_events = run_segmenter(Part(70, title="a"), Part(70, track_id=1, title="b"), model=model)
    assert list_segments(titled_events, "title") == [(0, 70, "a"), (70, 140, "b")]


@pytest.mark.parametrize(
    ("successor", "max_delay_s"),
    [(Part(90, track_id=1), 60), (Part(90, SPEECH), 31), (Part(90, SPEECH, level_db=-15), 3), (Part(90, SILENCE), 5)],
)
def test_segment_event_has_a_bounded_delay(successor, max_delay_s):
    def is_emitted(elapsed_s):
        return bool(list_segments(run_segmenter(Part(40), successor._replace(duration_s=elapsed_s), closes=False)))

    assert is_emitted(max_delay_s) and not is_emitted(max_delay_s - 1)


def test_change_is_reemitted_after_the_top1_genre_is_debounced():
    events = run_segmenter(Part(9), Part(170, genres=ROCK))
    assert list_changes(events) == [(0, ["jazz"]), (0, ["rock"])]
    assert list_segments(events, "genres") == [(0, 179, ["rock"])]
    assert events[1].at <= 45


def test_near_tie_does_not_toggle_the_genre():
    mostly_jazz, mostly_rock = (0.5, 0.45, 0.1, 0.01, 0.01), (0.45, 0.5, 0.1, 0.01, 0.01)
    parts = [Part(6, genres=mostly_jazz), *[Part(12, genres=mostly_rock), Part(12, genres=mostly_jazz)] * 10]
    assert list_changes(run_segmenter(*parts)) == [(0, ["jazz"])]


@pytest.mark.parametrize(
    ("probabilities", "genres"),
    [
        ((0.6, 0.3, 0.1, 0.01, 0.01), ["jazz"]),
        ((0.6, 0.4, 0.1, 0.01, 0.01), ["jazz", "rock"]),
        ((0.1, 0.6, 0.1, 0.3, 0.01), ["rock"]),
        ((0.1, 0.6, 0.1, 0.5, 0.4), ["rock", "metal"]),
        ((0.1, 0.2, 0.1, 0.01, 0.7), ["rock", "punk"]),
        ((0.9, 0.3, 0.1, 0.3, 0.01), ["jazz"]),
        ((0.01, 0.01, 0.01, 0.01, 0.01), []),
    ],
)
def test_only_probable_genres_are_selected(probabilities, genres):
    (prediction,) = make_model().predict_genres(logit(np.array([probabilities])))
    assert prediction.genres == genres and (prediction.confidence is None) == (not genres)


@pytest.mark.parametrize(("kind", "anomaly"), [(SILENCE, None), (NOISE, "hiss"), (MUSIC, "tone")])
def test_dead_air_is_a_separate_segment_with_its_cause(kind, anomaly):
    events = run_segmenter(
        Part(40), Part(15, kind, anomaly=anomaly), Part(45, NOISE if anomaly else kind, anomaly=anomaly), Part(30)
    )
    expected_dead_air = (40, 100, True, anomaly or "silence")
    assert list_segments(events, "dead_air", "detail") == [
        (0, 40, False, None),
        expected_dead_air,
        (100, 130, False, None),
    ]


def test_dead_air_is_split_from_noise_and_continues_past_max_segment_s():
    events = run_segmenter(Part(20, NOISE), Part(65, NOISE, anomaly="hum"), Part(20, NOISE), max_segment_s=60)
    assert list_segments(events, "detail") == [(0, 20, None), (20, 80, "hum"), (80, 85, "hum"), (85, 105, None)]


def test_anomaly_shorter_than_dead_air_s_is_not_dead_air():
    events = run_segmenter(Part(30), Part(25, NOISE, anomaly="hiss"), Part(30), Part(25, SILENCE), dead_air_s=30)
    assert not any(is_dead_air for _, _, is_dead_air in list_segments(events, "dead_air"))


def test_programme_ends_dead_air_and_a_click_does_not():
    tracker = DeadAirTracker(5)
    causes = []
    for audible in [0] * 6 + [1] + [0] * 2 + [1] * 4:
        tracker.push(audible, None)
        causes.append(tracker.cause)
    assert causes == [None] * 4 + ["silence"] * 7 + [None] * 2


@pytest.mark.parametrize(
    ("anomalies", "expected"),
    [
        ([(31, "hiss"), (1, None)], [(32, "hiss")]),
        ([(14, "tone"), (1, None), (20, "tone")], [(35, "tone")]),
        ([(10, "hiss"), (1, None), (10, "hiss")], [(21, "hiss")]),
        ([(40, "hum"), (4, "tone")], [(44, "hum")]),
        ([(31, "hiss"), (30, None)], [(31, "hiss"), (30, "silence")]),
        ([(30, None), (31, "hiss")], [(30, "silence"), (31, "hiss")]),
    ],
)
def test_segment_detail_is_the_cause_of_most_of_its_seconds(anomalies, expected):
    dead_parts = [Part(duration_s, NOISE if cause else SILENCE, anomaly=cause) for duration_s, cause in anomalies]
    segments = list_segments(run_segmenter(Part(40), *dead_parts), "detail")
    assert [(end - start, detail) for start, end, detail in segments] == [(40, None), *expected]


@pytest.mark.parametrize(
    ("audible_flags", "expected"),
    [
        ([1] * 31 + [0] + [1] * 5, ["hiss"]),
        ([1] * 14 + [0] * 2 + [1] * 5, ["hiss"]),
        ([1, 0] * 40, ["hiss"]),
        ([1] * 3000 + [0] * 11, ["hiss", "silence"]),
    ],
)
def test_reported_cause_changes_only_for_a_sustained_new_cause(audible_flags, expected):
    tracker = DeadAirTracker(15)
    causes = []
    for audible in audible_flags:
        tracker.push(audible, Anomaly("hiss", 1))
        causes.append(tracker.cause)
    assert [cause for cause, _ in groupby(causes)] == [None, *expected]


PART_STRATEGY = st.builds(
    Part,
    st.integers(1, 80),
    st.integers(0, 3),
    st.sampled_from([JAZZ, ROCK]),
    st.integers(0, 3),
    st.sampled_from([None, None, "hiss", "loop"]),
    st.sampled_from([None, "a", "b", "c - d", "e - f"]),
    st.sampled_from([0, -30]),
    st.sampled_from([0, 2]),
)


@with_each_learned_detector
@given(st.lists(PART_STRATEGY, min_size=1, max_size=10), st.sampled_from([10, 45, 600]), st.sampled_from([1, 15, 60]))
def test_segments_partition_any_input_and_each_has_a_change_event(model, parts, max_segment_s, dead_air_s):
    events = run_segmenter(*parts, model=model, max_segment_s=max_segment_s, dead_air_s=dead_air_s)
    segments = list_segments(events)
    assert segments[0][0] == 0 and segments[-1][1] == sum(part.duration_s for part in parts)
    assert all(before[1] == after[0] for before, after in pairwise(segments))
    assert all(0 < end - start <= max_segment_s for start, end in segments)
    assert {start for start, _ in segments} <= {start for start, _ in list_changes(events)}
