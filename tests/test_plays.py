"""What the history does with plays: boundaries, pooled labels, corrections of tracks, review and deletion."""

import csv
import json
import random
import shutil
from contextlib import closing
from itertools import pairwise

import pytest

from streamgenre.audit.shares import BOUNDARY_ERROR_S
from streamgenre.errors import ConfigError
from streamgenre.excerpts.sampling import SEED_FILE_NAME
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.corrections import correct_segment, list_corrected_segments, undo_correction
from streamgenre.history.deletion import delete_history
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.library import LibraryTrack, add_library_tracks
from streamgenre.history.moves import Move
from streamgenre.history.orphans import delete_orphans
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.plays import get_excerpt_time
from streamgenre.history.query import Query, find_segment, query_spans, span_to_dict
from streamgenre.history.repair import repair_history
from streamgenre.history.replacement import NewSegment, Replacement
from streamgenre.history.schema import format_segment_id, open_transaction
from streamgenre.history.spans import segment_to_span
from streamgenre.history.track_index import prune_index
from streamgenre.history.track_query import list_tracks, query_review_queue
from streamgenre.history.writer import HistoryWriter
from streamgenre.reports.audits import draw_audit, read_audit
from streamgenre.reports.quotas import evaluate_quotas
from streamgenre.settings.schema import Config, Quota
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import Discovery, Play, Reassignment
from tests.support.history import NOON, make_outage, make_segment, run_json_query, run_query, write_history
from tests.support.tracks import air_segments, make_recording


def make_play(track_id, start, end, source="a", offset_s=0.0, **fields):
    return Play(track_id, source, NOON + start, NOON + end, offset_s, **fields)


def make_song(start, end, genre="rock", confidence=0.6, **fields):
    return make_segment(start, end, genre, **{"scores": {genre: confidence}, "confidence": confidence} | fields)


def store(state_dir, segments=(), plays=(), revisions=()):
    if revisions:
        with TrackIndex(state_dir) as index, index.open_transaction():
            for revision in revisions:
                index.log_revision(revision)
    write_history(state_dir, segments)
    with closing(HistoryWriter(state_dir)) as writer:
        writer.add_plays(plays)


def store_rotation(state_dir, track_ids, length_s=200):
    starts = range(0, length_s * len(track_ids), length_s)
    plays = [make_play(track_id, start, start + length_s) for track_id, start in zip(track_ids, starts, strict=True)]
    store(state_dir, [make_song(start, start + length_s) for start in starts], plays)


def read_column(state_dir, name):
    return [span_to_dict(span, None)[name] for span in query_spans(state_dir, Query())]


def read_rows(state_dir):
    return [(span.start_time - NOON, span.end_time - NOON, span.track_id) for span in query_spans(state_dir, Query())]


def get_id(start, source="a"):
    return format_segment_id(source, NOON + start)


def test_a_split_song_becomes_one_play_and_the_ids_of_its_parts_still_work(tmp_path):
    segments = [make_segment(0, 106, kind="speech"), make_song(106, 170, "pop"), make_song(170, 305)]
    store(tmp_path, segments, [make_play(1, 100, 300)])
    assert read_rows(tmp_path) == [(0, 100, None), (100, 305, 1)]
    assert read_column(tmp_path, "genres") == [(), ("rock",)]
    assert {find_segment(tmp_path, get_id(start)).id for start in (100, 106, 170)} == {get_id(100)}
    with pytest.raises(ConfigError, match="no segment"):
        find_segment(tmp_path, get_id(171))


def test_a_first_play_gains_its_row_when_discovered_even_before_its_segment_is_written(tmp_path):
    store(tmp_path, plays=[make_play(1, 10, 40, "b")], revisions=[Discovery(make_play(1, 50, 80))])
    store(tmp_path, [make_segment(0, 200, kind="speech", title="Band - Song"), make_song(9, 41, source="b")])
    assert read_rows(tmp_path) == [(0, 50, None), (9, 41, 1), (50, 80, 1), (80, 200, None)]
    assert read_column(tmp_path, "kind") == ["speech", "music", "music", "speech"]
    assert read_column(tmp_path, "title") == ["Band - Song", None, None, "Band - Song"]


def test_parts_of_one_airing_are_joined_but_not_two_airings_nor_across_an_outage(tmp_path):
    write_history(tmp_path, [make_song(0, 300), make_song(320, 400)], [make_outage(300, 320)])
    plays = [make_play(1, 0, 30), make_play(1, 30, 60), make_play(2, 60, 100), make_play(2, 115, 400, offset_s=55)]
    store(tmp_path, plays=plays)
    assert read_rows(tmp_path) == [(0, 30, 1), (30, 60, 1), (60, 300, 2), (300, 320, None), (320, 400, 2)]


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_segments_and_plays_counts_each_second_once_without_slivers(tmp_path, seed):
    rng = random.Random(seed)
    plays, time = [], 0.0
    while time < 3000:
        start = round(time + rng.choice([0, 0, 0.7, 2, 5, 40]), 3)
        time = round(start + rng.choice([rng.uniform(5, 60), rng.uniform(100, 300)]), 3)
        plays.append(make_play(len(plays) + 1, start, time))
    edges = [0, *sorted(rng.sample(range(5, 3000, 5), 30)), time + 50]
    items = [*plays, *(make_song(start, end) for start, end in pairwise(edges))]
    rng.shuffle(items)
    with closing(ImportWriter(tmp_path)) as writer:
        for item in items:
            writer.add_plays([item]) if isinstance(item, Play) else writer.add_segments([item])
    spans = list(query_spans(tmp_path, Query()))
    assert (spans[0].start_time, spans[-1].end_time) == (NOON, NOON + edges[-1])
    assert all(first.end_time == second.start_time for first, second in pairwise(spans))
    assert min(span.duration_s for span in spans) >= 2.99
    for play, span in zip(plays, (span for span in spans if span.track_id), strict=True):
        assert span.track_id == play.track_id
        assert abs(span.start_time - play.start_time) < 8 and abs(span.end_time - play.end_time) < 8
    assert all(find_segment(tmp_path, get_id(start)) for start in edges[:-1])


def test_all_plays_take_the_pooled_genres_and_keep_the_models_own(tmp_path):
    segments = [
        make_song(0, 200, "pop", 0.4, scores={"pop": 0.4, "rock": 0.35}),
        make_song(200, 400, "pop", 0.4, scores={"pop": 0.4, "rock": 0.35}),
        make_segment(400, 600, "rock", "metal", scores={"rock": 0.9, "metal": 0.5}, confidence=0.9),
    ]
    store(tmp_path, segments, [make_play(1, start, start + 200) for start in (0, 200, 400)])
    assert read_column(tmp_path, "genres") == [("rock", "pop")] * 3
    assert read_column(tmp_path, "model_genres") == [("pop",), ("pop",), ("rock", "metal")]
    assert read_column(tmp_path, "corrected") == [False] * 3 and read_column(tmp_path, "category") == ["song"] * 3
    assert 0.4 < read_column(tmp_path, "confidence")[0] < 0.6


def test_a_stream_title_names_a_track_unless_many_tracks_have_it(tmp_path):
    titles = ["Band - Song", None, "Radio A - Hits", "Radio A - Hits", None, "Radio A - Hits", "Radio A - Hits"]
    for index, (track_id, title) in enumerate(zip([1, 1, 1, 2, 2, 3, 1], titles, strict=True)):
        start = 200 * index
        store(tmp_path, [make_song(start, start + 200, title=title)], [make_play(track_id, start, start + 200)])
    assert read_column(tmp_path, "title") == ["Band - Song"] * 3 + [titles[3], None, titles[5], "Band - Song"]
    log = csv.DictReader(run_query("history", tmp_path, "--format", "csv").splitlines())
    assert [row["artist"] for row in log] == ["Band"] * 3 + [""] * 3 + ["Band"]


def test_precedence_is_this_play_then_the_track_then_the_library_then_the_pool(tmp_path):
    store_rotation(tmp_path, [1, 2, 1])
    with open_transaction(tmp_path, write=True) as database:
        add_library_tracks(database, tmp_path, [LibraryTrack(1, "Band - Song", ["polka"], 200)])
    assert read_column(tmp_path, "genres") == [("polka",), ("rock",), ("polka",)]
    assert correct_segment(tmp_path, get_id(0), genres=["blues"], this_play=True).play_count == 1
    store(tmp_path, [make_song(600, 800, source="b")], [make_play(1, 600, 800, "b")])
    assert correct_segment(tmp_path, get_id(400), genres=["jazz"]).play_count == 2
    assert read_column(tmp_path, "genres") == [("blues",), ("rock",), ("jazz",), ("jazz",)]
    assert correct_segment(tmp_path, get_id(0), genres=["pop"]).play_count == 3
    assert undo_correction(tmp_path, get_id(600, "b")).play_count == 2
    assert read_column(tmp_path, "label_origin") == ["play", "pool", "track", "track"]
    assert [example.track_id for example in list_corrected_segments(tmp_path)] == [1, 1]
    undo_correction(tmp_path, get_id(400))
    assert read_column(tmp_path, "label_origin") == ["play", "pool", "library", "library"]


def test_an_open_segment_has_the_labels_of_its_live_match(tmp_path):
    store_rotation(tmp_path, [1])
    correct_segment(tmp_path, get_id(0), genres=["jazz"], title="Band - Song")
    write_history(tmp_path, [], drafts=[make_song(200, 230, "pop", track_id=1)])
    _, span = query_spans(tmp_path, Query(), include_open=True)
    assert (span.open, span.genres, span.model_genres, span.title) == (True, '["jazz"]', '["pop"]', "Band - Song")


def test_a_title_confirms_no_labels_and_reaches_the_music_log(tmp_path):
    store_rotation(tmp_path, [1, 1])
    assert "Changed 2 plays of track 1." in run_query("correct", tmp_path, get_id(0), "--title", "Band - Song, live")
    header, *rows = run_query("history", tmp_path, "--format", "csv").splitlines()
    assert header.endswith(",corrected,open,length,artist,song_title,genre,category,track_id")
    assert len(rows) == 2 and all(row.endswith(',False,False,0:03:20,Band,"Song, live",rock,song,1') for row in rows)
    with pytest.raises(ConfigError, match="printable"):
        correct_segment(tmp_path, get_id(0), title="\x1b[2J")
    undo_correction(tmp_path, get_id(200))
    assert read_column(tmp_path, "title") == [None, None]


def test_a_correction_from_before_the_first_repeat_becomes_the_tracks_unless_it_was_of_other_audio(tmp_path):
    store(tmp_path, [make_song(0, 30), make_song(30, 300), make_song(300, 330), make_song(330, 340)])
    correct_segment(tmp_path, get_id(0), category="advert")
    correct_segment(tmp_path, get_id(30), kind="speech")
    store(tmp_path, plays=[make_play(1, 0, 30), make_play(2, 100, 110), make_play(1, 300, 330), make_play(2, 330, 340)])
    assert read_column(tmp_path, "category") == ["advert", None, None, None, "advert", None]
    assert read_column(tmp_path, "label_origin") == ["track", "play", "play", "play", "track", "pool"]
    assert correct_segment(tmp_path, get_id(330), category="jingle").play_count == 2
    assert read_column(tmp_path, "category") == ["advert", None, "jingle", None, "advert", "jingle"]
    quota = Quota(name="adverts", category="advert", at_most=0.5)
    (result,) = evaluate_quotas(tmp_path, [quota], Query(since=NOON, until=NOON + 340))
    margin_s = BOUNDARY_ERROR_S * 2**0.5
    assert result.bounds == pytest.approx(((60 - margin_s) / 340, (60 + margin_s) / 340))


def test_reports_count_each_track_under_one_title_as_a_song_and_no_marked_advert(tmp_path):
    segments = [make_song(0, 460, title="Morning show"), make_song(460, 490, title="Morning show")]
    store(tmp_path, segments, [make_play(1, 0, 200), make_play(2, 200, 400), make_play(3, 460, 490)])
    correct_segment(tmp_path, get_id(460), category="advert")
    rows = {row["name"]: row for row in run_json_query("report", tmp_path)["rows"]}
    assert (rows["rock"]["songs"], rows["music"]["seconds"], rows["advert"]["seconds"]) == (2, 460, 30)
    assert [span.track_id for span in query_spans(tmp_path, Query(genres=("rock",)))] == [1, 2, None]


def test_an_audit_draws_each_part_of_a_later_re_cut_segment_in_proportion_to_its_length(tmp_path):
    starts = range(0, 60_000, 200)
    store(tmp_path, [make_song(start, start + 200) for start in starts])
    (tmp_path / SEED_FILE_NAME).write_bytes(b"seed")
    config = Config(quotas=(Quota(name="adverts", category="advert", at_most=0.5),))
    audit = draw_audit(tmp_path, config, Query(), 300)
    store(tmp_path, plays=[make_play(1, start + 150, start + 200) for start in starts])
    play_count = sum(item.span.track_id == 1 for item in read_audit(tmp_path, audit.id).items)
    assert abs(play_count - 75) < 3 * 7.5  # Binomial, with 300 draws and a probability of 1/4.


def test_merges_and_splits_keep_the_users_work_and_can_be_applied_twice(tmp_path):
    store_rotation(tmp_path, [1, 2, 3, 3])
    correct_segment(tmp_path, get_id(0), genres=["jazz"], title="Band - Song")
    correct_segment(tmp_path, get_id(400), genres=["blues"])
    store(tmp_path, revisions=[Reassignment(1, 2, 0, 200, 0, True), Reassignment(3, 4, 0, 100, 0, False)])
    for _ in range(2):
        assert read_column(tmp_path, "track_id") == [2, 2, 4, 3, 4, 3]
        assert [genres[0] for genres in read_column(tmp_path, "genres")] == ["jazz"] * 2 + ["blues", "rock"] * 2
        assert read_column(tmp_path, "title")[:2] == ["Band - Song"] * 2
        with open_transaction(tmp_path, write=True) as database:
            database.execute("DELETE FROM track_revision")
        store(tmp_path)


def test_the_revisions_of_a_recreated_index_are_applied_from_its_first(tmp_path):
    store(tmp_path, [make_segment(0, 200, kind="speech")], revisions=[Discovery(make_play(1, 20, 40))])
    shutil.rmtree(tmp_path / "tracks")
    with closing(ImportWriter(tmp_path)):
        store(tmp_path, revisions=[Discovery(make_play(2, 60, 80)), Discovery(make_play(3, 100, 120))])
    assert list(filter(None, read_column(tmp_path, "track_id"))) == [1, 2, 3]


def test_review_lists_each_track_once_and_interleaves_short_items(tmp_path):
    store_rotation(tmp_path, [1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5])
    starts = range(3000, 6000, 30)
    plays = [make_play(10 + index % 5, start, start + (30 if index % 5 else 8)) for index, start in enumerate(starts)]
    store(tmp_path, [make_segment(3000, 6000, kind="speech"), make_song(6000, 6200, confidence=0.1)], plays)
    correct_segment(tmp_path, get_id(2000))
    queue = query_review_queue(tmp_path, Query(), 20)
    assert [item.span.track_id for item in queue if not item.is_short] == [4, 3, None, 2, 1]
    assert [item.suggested_category for item in queue] == [None] * 3 + ["advert", None, None, *["advert"] * 3, "jingle"]
    assert [summary.play_count for summary in list_tracks(tmp_path, Query(until=NOON + 2000))] == [4, 3, 2, 1]
    rows = run_query("correct", tmp_path, "--review", "--format", "jsonl", "--limit", "1").splitlines()
    assert [(row["track_id"], row["airtime_seconds"]) for row in map(json.loads, rows)] == [(4, 800)]


def test_an_excerpt_follows_its_audio_serves_all_plays_and_is_deleted_with_its_row(tmp_path):
    excerpts = ExcerptStore(tmp_path)
    keys = [("a", NOON), ("a", get_excerpt_time(NOON))]
    for key in keys:
        excerpts.add_audio(*key, b"\xff" * 100)
    plays = [make_play(1, 0, 10), make_play(2, 10, 200), make_play(2, 200, 400), make_play(1, 400, 410)]
    store(tmp_path, [make_song(0, 200), make_song(200, 410)], plays)
    delete_orphans(tmp_path, 1e11)
    song_path, jingle_path = (excerpts.find_audio(*key) for key in keys)
    spans = list(query_spans(tmp_path, Query()))
    assert song_path and jingle_path
    assert SegmentAudio(tmp_path).find_excerpts(spans) == [jingle_path, song_path, song_path, jingle_path]
    delete_history(tmp_path, ["a"], (NOON + 10, NOON + 200))
    assert not song_path.exists() and jingle_path.exists()


def test_retention_and_deletion_prune_the_index_but_a_corrected_track_outlives_its_plays(tmp_path):
    songs = [("music", make_recording(70, seed)) for seed in range(3)]
    with TrackIndex(tmp_path) as index:
        plays = air_segments(index, *songs, source="a", start_time=NOON)
        store(tmp_path, [make_song(start, start + 70) for start in (0, 70, 140)], plays)
        track_id = correct_segment(tmp_path, get_id(0), genres=["jazz"]).span.track_id
        assert index.database.execute("SELECT id FROM tracks WHERE is_pinned").fetchall() == [(track_id,)]
        delete_history(tmp_path, ["a"], (NOON + 140, NOON + 300))
        assert index.count_tracks() == 2
        with closing(HistoryWriter(tmp_path)) as writer:
            writer.delete_expired(NOON + 500)
        prune_index(tmp_path, NOON + 500)
        assert index.count_tracks() == 1 and not read_rows(tmp_path)
        store(tmp_path, [make_song(1000, 1070)], air_segments(index, songs[0], source="a", start_time=NOON + 1000))
        assert read_column(tmp_path, "genres") == [("jazz",)] and len(list_corrected_segments(tmp_path)) == 1
        delete_history(tmp_path, ["a"], (0, 1e11))
        assert index.count_tracks() == 0 and not list_corrected_segments(tmp_path)


@pytest.mark.parametrize("has_new_plays", [False, True])
def test_a_replacement_at_a_corrected_time_keeps_tracks_and_their_corrections(tmp_path, has_new_plays):
    with closing(ImportWriter(tmp_path)) as writer:
        writer.add_segments([make_song(0, 400)])
        writer.add_plays([make_play(1, 0, 200), make_play(2, 200, 400)])
        correct_segment(tmp_path, get_id(0), genres=["jazz"])
        segments = [NewSegment(segment_to_span(make_song(100, 500, "pop"))._replace(seq=None), None)]
        with writer.open_transaction() as database:
            Replacement(database, ExcerptStore(tmp_path), "a", segments).apply_changes(
                [Move(NOON, NOON + 400, 100)], [], [make_play(1, 100, 300)] if has_new_plays else None
            )
    assert read_rows(tmp_path) == [(100, 300, 1), (300, 500, None if has_new_plays else 2)]
    assert read_column(tmp_path, "genres") == [("jazz",), ("pop",)]


def test_plays_follow_a_backward_clock_step(tmp_path):
    store_rotation(tmp_path, [1, 2])
    with closing(HistoryWriter(tmp_path)) as writer:
        writer.shift_spans_back("a", NOON + 300)
    store(tmp_path, [make_song(300, 500)])
    assert read_rows(tmp_path) == [(-100, 100, 1), (100, 300, 2), (300, 500, None)]


@pytest.mark.parametrize("lost_table", ["plays", "tracks", "spans"])
def test_repair_derives_a_lost_table_from_the_others(tmp_path, lost_table):
    store(tmp_path, [make_song(0, 300), make_song(300, 400)], [make_play(1, 0, 200), make_play(1, 200, 400)])
    correct_segment(tmp_path, get_id(0), genres=["jazz"])
    with open_transaction(tmp_path, write=True) as database:
        database.execute(f"DELETE FROM {lost_table}")
    repair_history(tmp_path)
    store(tmp_path, [make_song(400, 500)])
    assert read_rows(tmp_path) == [(0, 200, 1), (200, 400, 1), (400, 500, None)]
    assert read_column(tmp_path, "genres") == [("jazz",), ("jazz",), ("rock",)]
