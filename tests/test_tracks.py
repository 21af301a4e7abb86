"""Fingerprints, and the recognition and learning of tracks."""

import itertools

import numpy as np
import pytest
import soxr

from streamgenre import Labeler
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.dsp.fingerprint import FingerprintChunk, Fingerprinter
from streamgenre.errors import DataError
from streamgenre.events import Segment
from streamgenre.pipeline.labeler import push_labelers
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.library import add_library_track
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.timeline import MAX_SONG_FRAMES
from tests.support.synthesis import make_hiss, make_music, make_silence
from tests.support.tracks import air_segments, build_log, cut_audio, fingerprint_audio, make_recording

SONG, OTHER_SONG = make_recording(70, 1), make_recording(66, 2)
ADVERT, OTHER_ADVERT, JINGLE = make_recording(20, 3), make_recording(15, 4), make_recording(5, 5)
_talk_seeds = itertools.count(100)


@pytest.fixture
def index(tmp_path):
    with TrackIndex(tmp_path) as index:
        yield index


def make_talk(duration_s=10):
    """Return audio that never repeats."""
    return make_recording(duration_s, next(_talk_seeds))


def air_between_talk(index, *segments, start_time=0, **keywords):
    """Air `segments` from the time `start_time` + 10."""
    return air_segments(
        index, ("speech", make_talk()), *segments, ("speech", make_talk()), start_time=start_time, **keywords
    )


def assert_plays(plays, *expected):
    """Compare with (letter, start time, end time) for each play. Equal letters mean equal track IDs."""
    letters = {}
    for play in plays:
        letters.setdefault(play.track_id, "abcdefgh"[len(letters)])
    assert [letters[play.track_id] for play in plays] == [letter for letter, _, _ in expected], plays
    times = [time for play in plays for time in (play.start_time, play.end_time)]
    assert times == pytest.approx([time for _, *interval in expected for time in interval], abs=1)


def test_fingerprints_do_not_depend_on_block_size_or_batch():
    samples = make_music(6)
    labelers = [Labeler(windows=False)]
    labelers += [Labeler(labelers[0].model, windows=False) for _ in range(2)]
    fingerprinters = [Fingerprinter() for _ in labelers]
    for labeler, fingerprinter in zip(labelers, fingerprinters, strict=True):
        labeler.set_fingerprinter(fingerprinter)
    labelers[0].push(samples)
    for block in np.split(samples, np.sort(np.random.default_rng(0).integers(len(samples), size=9))):
        push_labelers([(labelers[1], [block[::-1]]), (labelers[2], [block])])
    whole, other, batched = (
        np.concatenate([chunk.fingerprints for chunk in fingerprinter.pop_chunks()]) for fingerprinter in fingerprinters
    )
    assert np.array_equal(whole, batched) and not np.array_equal(whole, other)
    assert np.array_equal(whole, fingerprint_audio(samples)[: len(whole)])


def test_a_fingerprinter_s_step_only_delays_its_fingerprints():
    results = []
    for step_s in (1, 3):
        labeler, fingerprinter = Labeler(windows=False), Fingerprinter(step_s)
        labeler.set_fingerprinter(fingerprinter)
        for block in np.split(make_recording(8, 1), [SAMPLE_RATE, 5 * SAMPLE_RATE]):
            labeler.push(block)
        labeler.close()
        results.append(np.concatenate([chunk.fingerprints for chunk in fingerprinter.pop_chunks()]))
    assert np.array_equal(*results)


def test_a_labeler_s_gap_ends_the_run_and_keeps_positions(index):
    track_id = add_library_track(index, fingerprint_audio(ADVERT))
    labeler, fingerprinter = Labeler(windows=False), Fingerprinter()
    labeler.set_fingerprinter(fingerprinter)
    recognizer = TrackRecognizer(index, "fm", lambda position: 1000 + position)
    events = labeler.push(cut_audio(ADVERT, 0, 10)) + labeler.skip(50) + labeler.push(ADVERT) + labeler.close()
    segments = [event for event in events if isinstance(event, Segment)]
    plays = recognizer.push(fingerprinter.pop_chunks(), segments) + recognizer.close()
    assert_plays(plays, ("a", 1000, 1010), ("a", 1060, 1080))
    assert plays[0].track_id == track_id


@pytest.mark.parametrize("speed", [1.0, 1.03, 0.97])
def test_a_late_start_at_another_speed_is_matched_live_and_followed(index, speed):
    air_between_talk(index, ("music", SONG))
    late = soxr.resample(cut_audio(SONG, 20), SAMPLE_RATE * speed, SAMPLE_RATE)
    live_matches = []
    (play,) = air_between_talk(index, ("music", 0.3 * late), start_time=500, live_matches=live_matches)
    assert_plays([play], ("a", 510, 510 + 50 / speed))
    assert play.offset_s == pytest.approx(20, abs=1)
    (match,) = set(live_matches[19:55])
    assert (match.track_id, match.start, match.offset_s) == pytest.approx((play.track_id, 10, 20), abs=0.9)
    assert not any(live_matches[:10]) and live_matches[-1] is None


def test_a_play_starts_under_the_talk_over_its_intro(index):
    plays = air_between_talk(index, ("music", SONG))
    segments = ("speech", cut_audio(SONG, 0, 12) + make_recording(12, 8)), ("music", cut_audio(SONG, 12))
    live_matches = []
    plays += air_between_talk(index, *segments, start_time=500, live_matches=live_matches)
    assert_plays(plays, ("a", 10, 80), ("a", 510, 580))
    assert live_matches[19].track_id == plays[0].track_id


def test_short_items_are_discovered_inside_talk_with_their_first_plays(index):
    plays = air_segments(
        index, ("speech", make_talk(17.3), ADVERT, make_talk(), JINGLE, make_talk(40), JINGLE, make_talk())
    )
    plays += air_between_talk(index, ("speech", ADVERT), source="am", start_time=500)
    log = build_log(index, plays)
    assert_plays(log, ("a", 17.3, 37.3), ("b", 47.3, 52.3), ("b", 92.3, 97.3), ("a", 510, 530))
    assert [play.source for play in log] == ["fm", "fm", "fm", "am"]
    assert index.get_track(log[0].track_id).is_short


def test_adverts_that_aired_together_are_separated_when_they_air_apart(index):
    plays = []
    for number, parts in enumerate([(ADVERT, OTHER_ADVERT), (ADVERT, OTHER_ADVERT), (OTHER_ADVERT,), (ADVERT,)]):
        plays += air_between_talk(index, ("speech", *parts), start_time=100 * number)
    assert_plays(
        build_log(index, plays),
        *[("a", 10, 30), ("b", 30, 45), ("a", 110, 130), ("b", 130, 145), ("b", 210, 225), ("a", 310, 330)],
    )


def test_two_songs_in_one_segment_are_separated_when_they_air_apart(index):
    plays = air_between_talk(index, ("music", SONG, OTHER_SONG))
    plays += air_between_talk(index, ("music", OTHER_SONG), ("music", SONG), start_time=500)
    assert_plays(build_log(index, plays), ("a", 10, 80), ("b", 80, 146), ("b", 510, 576), ("a", 576, 646))


def test_a_song_that_was_learned_split_is_merged(index):
    plays = air_between_talk(index, ("music", SONG), ("music", OTHER_SONG))
    for start_time in (500, 1000):
        plays += air_between_talk(index, ("music", SONG, OTHER_SONG), start_time=start_time)
    log = build_log(index, plays)
    assert {play.track_id for play in log} == {plays[0].track_id} and index.count_tracks() == 1
    assert log[1].offset_s == pytest.approx(70, abs=1)
    assert_plays(log[-1:], ("a", 1010, 1146))


def test_a_partial_first_play_grows_at_both_ends(index):
    song = make_recording(120, 6)
    plays = air_segments(index, ("music", cut_audio(song, 25, 95)))
    plays += air_between_talk(index, ("music", song), start_time=500)
    plays += air_between_talk(index, ("music", song), start_time=1000)
    assert_plays(plays, ("a", 0, 70), ("a", 510, 630), ("a", 1010, 1130))


@pytest.mark.parametrize("delay_s", [5, 86400])
def test_a_simulcast_or_rebroadcast_has_only_its_songs_as_tracks(index, delay_s):
    programme = [("speech", make_talk(70)), ("music", SONG), ("speech", make_talk(20)), ("music", OTHER_SONG)]
    first, second = (
        air_segments(index, *programme, source=source, start_time=start_time)
        for source, start_time in (("fm", 0), ("am", delay_s))
    )
    assert_plays(
        first + second,
        *[
            (letter, start + shift, end + shift)
            for shift in (0, delay_s)
            for letter, start, end in (("a", 70, 140), ("b", 160, 226))
        ],
    )
    assert index.count_tracks() == 2


@pytest.mark.parametrize("duration_s", [15, 63])
def test_silence_tones_hum_hiss_and_loops_are_not_tracks(index, duration_s):
    time = np.arange(duration_s * SAMPLE_RATE) / SAMPLE_RATE
    anomalies = [
        make_silence(duration_s),
        0.3 * np.sin(2 * np.pi * 997 * time),
        sum(0.1 * np.sin(2 * np.pi * hertz * time) for hertz in (50, 100, 150)) + 0.1 * make_hiss(duration_s, 1),
        make_hiss(duration_s),
        np.resize(cut_audio(SONG, 0, 2.37), len(time)),
    ]
    for start_time in (0, 1000)[: 2 if duration_s == 15 else 1]:  # A short item needs a repetition.
        segments = [
            pair for samples in anomalies for pair in (("music", samples.astype("f4")), ("speech", make_talk(4)))
        ]
        assert air_segments(index, *segments, start_time=start_time) == []
    assert index.count_tracks() == 0


def test_a_song_that_is_labelled_noise_becomes_a_track_when_it_repeats(index):
    song = make_recording(70, 1)
    plays = air_segments(index, ("noise", song))
    assert not plays
    plays = build_log(index, air_segments(index, ("noise", song), start_time=5000))
    assert [(play.track_id, round(play.end_time - play.start_time, -1)) for play in plays] == [(1, 70)] * 2


def test_a_song_s_repeated_passage_is_not_a_short_item(index):
    refrain = make_recording(8, 9)
    segments = ("music", make_talk(), refrain, make_talk()), ("music", make_talk(), refrain, make_talk())
    assert air_between_talk(index, *segments) == []


def test_plays_are_reported_while_a_segment_stays_open(index):
    track_id = add_library_track(index, advert := fingerprint_audio(ADVERT))
    talk = np.random.default_rng(0).integers(1 << 32, size=(MAX_SONG_FRAMES, 3, 2), dtype=np.uint32)
    recognizer = TrackRecognizer(index, "fm", float, is_live=False)
    plays = recognizer.push([FingerprintChunk(0, np.concatenate([advert, talk]))])
    assert [play.track_id for play in plays] == [track_id]


def test_a_bed_under_different_talk_is_not_a_track(index):
    for start_time in (0, 100, 200):
        assert air_between_talk(index, ("speech", 0.5 * ADVERT + make_talk(20)), start_time=start_time) == []


def test_a_library_file_replaces_its_learned_part_and_is_added_once(index):
    song = make_recording(90, 7)
    plays = air_segments(index, ("music", cut_audio(song, 20)))
    track_id = add_library_track(index, fingerprint_audio(song))
    assert add_library_track(index, fingerprint_audio(0.5 * song)) == track_id
    (play,) = build_log(index, plays)
    assert (play.track_id, round(play.offset_s), index.count_tracks()) == (track_id, 20, 1)
    with pytest.raises(DataError, match="too little audio"):
        add_library_track(index, fingerprint_audio(make_silence(20)))
