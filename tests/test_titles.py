"""How a station's titles end segments, and which title each segment gets."""

import tracemalloc

import numpy as np
import pytest

import streamgenre
from streamgenre.model.segmentation import NoveltyModel
from streamgenre.pipeline.boundaries import SPEECH
from streamgenre.pipeline.titles import TitleTracker
from tests.support import synthesis
from tests.support.segmenter import CLASSIFIER, Part, list_changes, list_segments, make_model, run_segmenter
from tests.support.stations import insert_icy_titles, make_response_head


def apply_titles(parts, titles):
    """Split `parts` into seconds, and give each the last of `titles`, a map by start time, that has started."""
    seconds = [part._replace(duration_s=1) for part in parts for _ in range(part.duration_s)]
    return [
        second._replace(title=titles.get(max((start_s for start_s in titles if start_s <= index), default=None)))
        for index, second in enumerate(seconds)
    ]


def list_titled_segments(parts, titles, model=None):
    return list_segments(run_segmenter(*apply_titles(parts, titles), model=model), "title")


def rotate_titles(start_s, end_s, interval_s, *titles):
    return {time_s: titles[index % len(titles)] for index, time_s in enumerate(range(start_s, end_s, interval_s))}


@pytest.mark.parametrize("boundary_model", [None, CLASSIFIER, NoveltyModel(np.eye(5), 4.0)])
@pytest.mark.parametrize("duration_s", [20, 30, 150])
def test_title_change_ends_a_segment_without_an_audible_boundary(boundary_model, duration_s):
    titles = rotate_titles(0, 3 * duration_s, duration_s, "a", "b", "c")
    assert list_titled_segments([Part(3 * duration_s)], titles, make_model(boundary_model)) == [
        (start_s, start_s + duration_s, title) for start_s, title in titles.items()
    ]


@pytest.mark.parametrize("offset_s", [-22, -7, 0, 7, 22])
@pytest.mark.parametrize("second_track", [Part(100, track_id=1), Part(100, offset=2.2)], ids=["clear", "faint"])
def test_title_that_leads_or_lags_moves_to_the_boundary_in_the_audio(offset_s, second_track):
    parts = [Part(100), second_track]
    assert list_titled_segments(parts, {0: "a", 100 + offset_s: "b"}) == [(0, 100, "a"), (100, 200, "b")]


def test_faint_boundary_needs_a_title_change():
    assert list_titled_segments([Part(100), Part(100, offset=2.2)], {0: "a"}) == [(0, 200, "a")]


@pytest.mark.parametrize(("interval_s", "slogans"), [(10, ["Radio"]), (20, ["Radio", "More music"]), (25, [None])])
@pytest.mark.parametrize("titles", [("a", "b", "c"), ("A - a", "B - b", "C - c")])
def test_slogans_between_displays_of_a_title_do_not_split_its_track(interval_s, slogans, titles):
    timeline = {}
    for index, title in enumerate(titles):
        timeline |= rotate_titles(180 * index, 180 * (index + 1), interval_s, title, *slogans)
    events = run_segmenter(*apply_titles([Part(540)], timeline))
    assert list_segments(events, "title") == [
        (180 * index, 180 * (index + 1), title) for index, title in enumerate(titles)
    ]
    assert [start_s for start_s, _ in list_changes(events) if start_s > 60] == [180, 360]


@pytest.mark.parametrize("interval_s", [5, 15, 30])
def test_rotating_slogans_do_not_split_tracks(interval_s):
    titles = rotate_titles(0, 400, interval_s, "Radio", "More music", "Call us")
    segments = list_titled_segments([Part(200), Part(200, track_id=1)], titles)
    assert [start for start, _, _ in segments] == [0, 200]


def test_title_is_preferred_to_a_slogan_that_is_displayed_longer():
    titles = {0: "A - a", 15: "Radio", 150: "B - b", 165: "Radio"}
    assert list_titled_segments([Part(300)], titles) == [(0, 150, "A - a"), (150, 300, "B - b")]


def test_title_change_during_talk_splits_neither_the_talk_nor_the_next_track():
    parts = [Part(80), Part(70, SPEECH, level_db=-15), Part(80, track_id=1)]
    assert list_titled_segments(parts, {0: "a", 90: "News", 135: "b"}) == [
        (0, 80, "a"),
        (80, 150, "News"),
        (150, 230, "b"),
    ]


def test_track_without_a_title_does_not_inherit_a_lagging_one():
    assert list_titled_segments([Part(80), Part(80, track_id=1)], {0: "a", 95: None}) == [(0, 80, "a"), (80, 160, None)]


def test_memory_is_bounded_if_the_title_changes_every_second():
    tracker = TitleTracker()

    def push_titles(start_s, end_s):
        for now_s in range(start_s, end_s):
            tracker.push(f"Radio {now_s}")
            if now_s % 100 == 99:
                tracker.finalize_segment(now_s - 99, now_s + 1, is_music=True)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        initial_bytes, final_bytes = push_titles(0, 300), push_titles(300, 900)
    finally:
        tracemalloc.stop()
    assert final_bytes - initial_bytes < 10_000


def test_icy_titles_split_one_continuous_recording(station):
    audio = synthesis.encode_mp3_stream(synthesis.make_music(90))
    titles = {0: b"A - First", 15: b"Radio", 25: b"A - First", 45: b"B - Second"}
    interval_bytes = len(audio) // 90
    response = make_response_head(**{"icy-metaint": interval_bytes}) + insert_icy_titles(audio, interval_bytes, titles)
    first, second = streamgenre.label(station.add_route("/live", response))
    assert (first.title, second.title) == ("A - First", "B - Second")
    assert second.start == pytest.approx(45, abs=3)
