"""The track index's storage: capacity, deletion, sharing between processes and crashes."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from streamgenre.dsp.fingerprint import FingerprintChunk
from streamgenre.errors import StreamgenreError
from streamgenre.tracks.index import TrackIndex, TrackIndexError
from streamgenre.tracks.library import add_library_track
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.search import align_seeds, find_seeds
from tests.support.tracks import air_segments, fingerprint_audio, make_recording

WRITER_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.library import add_library_track
index = TrackIndex(Path(sys.argv[1]))
for seed in range(int(sys.argv[2])):
    fingerprints = np.random.default_rng(seed).integers(1 << 32, size=(2400, 3, 2), dtype=np.uint32)
    print(add_library_track(index, fingerprints), flush=True)
"""


def make_fingerprints(seed):
    """Return the random fingerprints that WRITER_SCRIPT adds for `seed`. They last 75 s."""
    return np.random.default_rng(seed).integers(1 << 32, size=(2400, 3, 2), dtype=np.uint32)


def start_writer(state_dir, track_count):
    command = [sys.executable, "-c", WRITER_SCRIPT, str(state_dir), str(track_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def find_track(index, fingerprints):
    matches = align_seeds(index, fingerprints, find_seeds(index.store, fingerprints, 0, 320))
    return matches[0].track_id if matches else None


def air_song(index, seed, **keywords):
    (play,) = air_segments(index, ("music", make_recording(64, seed)), **keywords)
    return play.track_id


def test_two_processes_that_meet_the_same_tracks_agree_on_their_ids(tmp_path):
    track_count = 140  # Enough to double the hash table, which this process has mapped.
    with TrackIndex(tmp_path) as index, start_writer(tmp_path, track_count) as writer:
        assert writer.stdout.readline() == "1\n"
        track_ids = [add_library_track(index, make_fingerprints(seed)) for seed in range(track_count)]
        assert [1, *map(int, writer.stdout)] == track_ids == list(range(1, track_count + 1))
        assert [find_track(index, make_fingerprints(seed)) for seed in range(track_count)] == track_ids


def test_committed_tracks_survive_sigkill(tmp_path):
    with start_writer(tmp_path, 10**6) as writer:
        track_ids = [int(writer.stdout.readline()) for _ in range(20)]
        writer.kill()
        track_ids += map(int, writer.stdout)
    with TrackIndex(tmp_path) as index:
        assert [find_track(index, make_fingerprints(seed)) for seed in range(len(track_ids))] == track_ids
        new_id = add_library_track(index, make_fingerprints(10**6))
        assert find_track(index, make_fingerprints(10**6)) == new_id > track_ids[-1]


def test_hashes_of_an_uncommitted_track_match_nothing(tmp_path):
    with TrackIndex(tmp_path) as index:
        with pytest.raises(KeyboardInterrupt), index.open_transaction():
            index.spans.add_hashes(index.insert_track(1), 0, make_fingerprints(0)[::8, 0, 0], None)
            raise KeyboardInterrupt
        assert find_track(index, make_fingerprints(0)) is None
        track_id = add_library_track(index, make_fingerprints(1))
        assert [find_track(index, make_fingerprints(seed)) for seed in (0, 1)] == [None, track_id]


def test_a_busy_index_delays_plays_and_loses_none(tmp_path):
    with TrackIndex(tmp_path, busy_timeout_s=0) as index, TrackIndex(tmp_path) as other:
        track_id = add_library_track(index, make_fingerprints(0))
        recognizer = TrackRecognizer(index, "fm", float)
        with other.open_transaction():
            recognizer.push([FingerprintChunk(0, make_fingerprints(0)[:1000])])
            assert recognizer.live_match.track_id == track_id
            assert recognizer.close() == []
        assert [play.track_id for play in recognizer.close()] == [track_id]


def test_the_least_recently_played_track_that_is_not_pinned_is_evicted(tmp_path):
    with TrackIndex(tmp_path, max_track_hours=200 / 3600) as index:
        pinned_id, replayed_id, evicted_id = (air_song(index, seed) for seed in range(3))
        index.pin_track(pinned_id)
        assert air_song(index, 1, start_time=500) == replayed_id
        air_song(index, 3)
        assert [bool(index.get_track(id_)) for id_ in (pinned_id, replayed_id, evicted_id)] == [True, True, False]
        add_library_track(index, make_fingerprints(0))
        with pytest.raises(TrackIndexError, match="full"):
            add_library_track(index, make_fingerprints(1))


def test_deletion_by_source_and_time_leaves_no_hashes(tmp_path):
    with TrackIndex(tmp_path) as index:
        early_id, retained_id, late_id = (air_song(index, seed, start_time=100 * seed) for seed in range(3))
        other_id = air_song(index, 3, source="am")
        air_segments(index, ("speech", make_recording(30, 4)))
        library_id = add_library_track(index, make_fingerprints(0))
        index.delete_learned("fm", until=190, retained_ids={retained_id})
        found_ids = [find_track(index, fingerprint_audio(make_recording(15, seed))) for seed in range(5)]
        assert found_ids == [None, retained_id, late_id, other_id, None] and not index.get_track(early_id)
        index.delete_learned(None)
        assert index.count_tracks() == 1
        index.delete_tracks([library_id])
        assert index.database.execute("SELECT count(*) FROM free_ranges").fetchone() == (1,)
        assert not any(any((index.directory / name).read_bytes()) for name in ("hashes", "buckets"))
        index.reserve_track_ids(500)
        assert air_song(index, 0) == 501


def test_an_index_of_a_newer_format_is_refused(tmp_path):
    TrackIndex(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "tracks/index.sqlite3")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(StreamgenreError, match="newer release"):
        TrackIndex(tmp_path)
