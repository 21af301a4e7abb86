"""Track recognition in the daemon: the events of a live match, and an index that cannot be used."""

import random
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from streamgenre import Change, Segment, Status, Window
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.client.turns import TurnDetector
from streamgenre.daemon.announcer import HOLD_S, TrackAnnouncer
from streamgenre.daemon.messages import MatchChange
from streamgenre.daemon.reader import SourceLost
from streamgenre.daemon.sequencer import EventSequencer
from streamgenre.daemon.service import LoadedConfig
from streamgenre.daemon.tracker import SourceTracker
from streamgenre.events import Title
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.library import LibraryTrack, add_library_tracks
from streamgenre.history.plays import get_excerpt_time
from streamgenre.history.query import Query, query_spans
from streamgenre.history.track_labels import TrackInfo
from streamgenre.history.writer import HistoryWriter
from streamgenre.output.lines import format_event
from streamgenre.settings import Config, Source
from streamgenre.source_state import SourceState
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.library import add_library_track
from tests.support import synthesis
from tests.support.tracks import fingerprint_audio, make_recording
from tests.support.worker import WorkerDriver

SONG = TrackInfo(1, "music", ("jazz",), 0.9, "song", "A - B", "pool", False)
TRACKS = {1: SONG, 2: TrackInfo(2, "music", (), None, "jingle", None, "track", True)}


def announce(duration_s, model_changes, match_changes, get_track_info=TRACKS.get):
    """Return the published events. `model_changes` maps each `at` to (start, kind, *genres)."""
    announcer, events = TrackAnnouncer(get_track_info), []
    for second in range(1, duration_s + 1):
        update = [Window(start=0, end=second, kind="music", genres=[], scores={}, level_db=0)]
        if second in model_changes:
            start, kind, *genres = model_changes[second]
            update.append(Change(start=start, at=second, kind=kind, genres=genres, start_time=1000 + start))
        if second % 5 == 0:
            update.append(Status(state="live", audio_s=second))
        events += announcer.merge_events(update, [change for change in match_changes if change.at == second])
    return events


def list_changes(events):
    return [(event.at, event.start, event.track_id, *event.genres) for event in events if isinstance(event, Change)]


def test_a_matched_song_has_one_change_despite_the_model_and_a_lapse():
    model_changes = {4: (0, "music", "rock"), 30: (0, "music", "pop"), 50: (45, "music", "soul"), 104: (100, "speech")}
    matches = [MatchChange(1, 0.5, 6), MatchChange(None, 70, 76), MatchChange(1, 73, 79), MatchChange(None, 100, 102)]
    events = announce(130, model_changes, matches)
    assert list_changes(events) == [(4, 0, None, "rock"), (6, 0, 1, "jazz"), (104, 100, None)]
    statuses = [event for event in events if isinstance(event, Status) and 10 <= event.audio_s <= 100]
    assert {(status.track_id, status.category, status.title, *status.genres) for status in statuses} == {
        (1, "song", "A - B", "jazz")
    }


def test_a_match_inside_talk_begins_and_ends_with_changes():
    events = announce(60, {4: (0, "speech")}, [MatchChange(2, 20, 26), MatchChange(None, 30, 32)])
    assert list_changes(events) == [(4, 0, None), (26, 20, 2), (32, 30, None)]
    changes = [event for event in events if isinstance(event, Change)]
    assert [(change.kind, change.start_time) for change in changes[1:]] == [("music", 1020), ("speech", 1030)]
    assert format_event(changes[1]).split() == ["0:20", "begins", "music", "(jingle", "2)"]


def test_a_track_ends_after_the_hold_if_the_model_finds_no_boundary():
    events = announce(80, {4: (0, "music", "rock")}, [MatchChange(1, 0, 6), MatchChange(None, 50, 52)])
    assert list_changes(events)[-1] == (50 + HOLD_S, 50, None, "rock")


@pytest.mark.parametrize(("label_origin", "expected_count"), [("pool", 2), ("track", 3)])
def test_only_a_correction_revises_a_playing_track(label_origin, expected_count):
    answers = iter([SONG, SONG])
    revised = SONG._replace(genres=("blues",), label_origin=label_origin)
    events = announce(40, {4: (0, "music", "rock")}, [MatchChange(1, 0, 6)], lambda _: next(answers, revised))
    assert list_changes(events) == [(4, 0, None, "rock"), (6, 0, 1, "jazz"), (15, 0, 1, "blues")][:expected_count]


@pytest.mark.parametrize("seed", range(30))
def test_changes_stay_ordered_and_equal_the_models_without_a_match(seed):
    rng = random.Random(seed)
    seconds = range(10, 300, 10)
    model_changes = {at: (at - rng.randint(2, 9), rng.choice(["music", "speech"])) for at in rng.sample(seconds, 9)}
    model_changes[4] = (0, "speech")
    match_times = sorted(rng.sample(range(9, 280, 9), 12))
    matches = [
        MatchChange(None if index % 2 else rng.randint(1, 3), at - rng.uniform(1, 8), at)
        for index, at in enumerate(match_times)
    ]
    changes = list_changes(announce(320, model_changes, matches))
    assert all(start <= at for at, start, *_ in changes) and changes[-1][2] is None
    assert [start for _, start, *_ in changes] == sorted(start for _, start, *_ in changes)
    expected = [(at, start, None) for at, (start, _) in sorted(model_changes.items())]
    assert list_changes(announce(320, model_changes, [])) == expected


def test_a_tracks_title_outranks_the_streams_only_while_it_plays():
    state = SourceState(Status(state="live", title="Slogan"))
    titles = []
    for event in (
        Change(start=0, at=6, kind="music", genres=[], track_id=1, title="A - B"),
        Title(start=7, title="Other slogan"),
        Status(state="live", track_id=1, title="A - B"),
        Change(start=90, at=94, kind="speech", genres=[]),
    ):
        state.apply_event(event)
        titles.append(state.title)
    assert titles == ["A - B"] * 3 + ["Other slogan"]


def test_an_advert_ends_a_turn():
    detector = TurnDetector(10)
    events = (
        Status(state="live", kind="music", genres=["jazz"]),
        Change(start=50, at=56, kind="music", genres=[], track_id=2, category="advert"),
        Window(start=0, end=70, kind="music", genres=[], scores={}, level_db=0),
    )
    assert [turn.state for event in events for turn in detector.handle_event(event)] == ["began", "ended"]


def test_recognition_is_off_by_default_only_for_possible_microphones():
    settings = [("http://127.0.0.1/", None), ("a.mp3", False), ("device:", None), ("-", None), ("device:", True)]
    config = Config(sources=tuple(Source(location=location, tracks=tracks) for location, tracks in settings))
    jobs = LoadedConfig(config, None, "").build_jobs()
    assert [job.recognizes_tracks for job in jobs] == [True, False, False, False, True]


@pytest.fixture(scope="module")
def programme():
    """Talk, a recording from 14 to 34 s, and talk, in blocks of one second."""
    talk = synthesis.make_speech(28)
    return np.insert(talk, 14 * SAMPLE_RATE, make_recording(20, 1)).reshape(-1, SAMPLE_RATE)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    with TrackIndex(tmp_path) as index:
        track_id = add_library_track(index, fingerprint_audio(make_recording(20, 1)))
    with closing(ImportWriter(tmp_path)) as history, history.open_transaction() as database:
        add_library_tracks(database, tmp_path, [LibraryTrack(track_id, "A - B", ["reggae"], 200)])
    return WorkerDriver(monkeypatch, tmp_path, ["fm"], recognizes_tracks=True)


def air_blocks(driver, blocks):
    for block in blocks:
        driver.enqueue_audio([block])
        driver.drain_queue()


def publish_updates(driver, state_dir, is_worker_lost=False):
    """Pass the worker's updates through the main process's components, and return the published events."""
    with closing(HistoryWriter(state_dir)) as history:
        sequencer = EventSequencer(history, state_dir, 1)
        tracker = SourceTracker(history, sequencer, "")
        tracker.register_sources(["fm"], 1000, 0)
        for message in driver.messages:
            for update in getattr(message, "updates", ()):
                tracker.record_update(update)
        if is_worker_lost:
            tracker.mark_lost("fm", "died", driver.now)
        return sequencer.commit_events()


def list_plays(state_dir):
    return [(span.start_time - 1000, span.end_time - 1000) for span in query_spans(state_dir, Query()) if span.track_id]


def test_a_library_track_is_announced_and_stored(driver, programme, tmp_path):
    air_blocks(driver, programme)
    driver.stop_worker()
    events = publish_updates(driver, tmp_path)
    changes = [event for event in events if isinstance(event, Change)]
    (change,) = [change for change in changes if change.track_id]
    assert (change.genres, change.category, change.title) == (["reggae"], "song", "A - B")
    assert change.at <= 24 and change.start == pytest.approx(14, abs=2) and changes[-1].kind == "speech"
    assert {event.title for event in events if isinstance(event, Status) and event.track_id} == {"A - B"}
    assert [event.category for event in events if isinstance(event, Segment) and event.track_id] == ["song"]
    assert list_plays(tmp_path) == [pytest.approx((14, 34), abs=2)]


@pytest.mark.parametrize("is_worker_lost", [True, False], ids=["worker crash", "daemon kill"])
def test_a_live_match_becomes_a_play_after_a_crash(driver, programme, tmp_path, is_worker_lost):
    air_blocks(driver, programme[14:30])
    publish_updates(driver, tmp_path, is_worker_lost)
    with closing(HistoryWriter(tmp_path)) as history:
        EventSequencer(history, tmp_path, 1)
    assert list_plays(tmp_path) == [pytest.approx((0, 16), abs=3)]


def test_a_short_track_inside_talk_gets_its_own_excerpt(driver, programme, tmp_path):
    plan = driver.supervisor.plan
    jobs = tuple(replace(job, keeps_excerpts=True) for job in plan.jobs)
    driver.supervisor.apply_plan(replace(plan, jobs=jobs, excerpts_mb=10), None, {})
    air_blocks(driver, programme)
    driver.stop_worker()
    driver.supervisor._excerpt_writer.flush(30)
    (play,) = [play for report in driver.messages for update in getattr(report, "updates", ()) for play in update.plays]
    times = [file.start_time for file in ExcerptStore(tmp_path).list_segment_files()]
    assert pytest.approx(get_excerpt_time(play.start_time), abs=0.001) in times


def test_a_locked_index_defers_plays_across_a_disconnection(driver, programme, tmp_path):
    with closing(sqlite3.connect(tmp_path / "tracks" / "index.sqlite3")) as database:
        database.execute("BEGIN IMMEDIATE")
        air_blocks(driver, [*programme, SourceLost("dropped")])
        assert sum(segment.end - segment.start for segment in driver.get_events("fm", Segment)) == len(programme)
    driver.stop_worker()
    assert any(isinstance(event, Change) and event.track_id for event in publish_updates(driver, tmp_path))
    assert list_plays(tmp_path) == [pytest.approx((14, 34), abs=2)]


def test_a_corrupt_index_is_logged_once_and_labelling_continues(driver, programme, tmp_path, caplog):
    (tmp_path / "tracks" / "index.sqlite3").write_bytes(b"junk" * 2000)
    air_blocks(driver, programme[:12])
    driver.stop_worker()
    assert len(driver.get_events("fm", Window)) == 12 and driver.get_events("fm", Status)[-1].ending == "stopped"
    assert caplog.text.count("labelling continues") == 1
