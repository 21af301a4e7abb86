"""`import --replace`."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre.errors import ConfigError
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history import corrections
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import Query, query_spans
from streamgenre.history.recordings import select_recordings
from streamgenre.history.replacement import NewSegment, fit_segments
from streamgenre.history.schema import Span, format_segment_id, open_transaction
from streamgenre.importer.relocation import FileMatcher
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.output.wav import write_wav
from tests.support import run_cli, synthesis
from tests.support.history import NOON, make_outage, make_segment, read_timeline, write_history
from tests.support.importing import import_files, replace_files


@pytest.fixture(scope="module")
def samples():
    return np.concatenate([synthesis.make_speech(20), synthesis.make_music(20)])


@pytest.fixture
def paths(tmp_path, samples):
    """Return a file of speech and a file of music, of 20 s each."""
    paths = [tmp_path / "20260329-120000.wav", tmp_path / "20260329-120020.wav"]
    for path, chunk in zip(paths, np.split(samples, 2), strict=True):
        write_wav(path, chunk)
    return paths


def timestamp_paths(paths, start_s=0):
    return [TimestampedFile(path, NOON + start_s + 20 * index, 20) for index, path in enumerate(paths)]


def list_bounds(state_dir):
    return [row[:2] for row in read_timeline(state_dir)]


def correct_at(state_dir, start_s, **labels):
    return corrections.correct_segment(state_dir, format_segment_id("a", NOON + start_s), **labels).span


def test_live_time_is_labelled_again_and_a_correction_keeps_its_bounds_and_undo_history(tmp_path, paths):
    segments = [make_segment(-5, 22, "pop", title="News"), make_segment(22, 31, kind="noise")]
    state_dir = write_history(tmp_path / "state", segments, [make_outage(31, 50)])
    correct_at(state_dir, 22, genres=["jazz"])
    corrected = correct_at(state_dir, 22, genres=["blues"])
    summary = replace_files(state_dir, timestamp_paths(paths))
    assert (summary.labelled_s, summary.live_s, summary.corrected_count, summary.untraced_s) == (40, 31, 1, 0)
    assert list_bounds(state_dir) == [(-5, 0), (0, 10), (10, 22), (22, 31), (31, 40), (40, 50)]
    spans = list(query_spans(state_dir, Query()))
    assert (spans[1].kind, spans[1].title, spans[4].title) == ("speech", "News", None)
    assert (spans[3].id, spans[3].genres, spans[3].model_kind) == (corrected.id, '["blues"]', "music")
    assert corrections.list_corrected_segments(state_dir)[0].features is not None
    assert corrections.undo_correction(state_dir, corrected.id).span.genres == '["jazz"]'
    assert corrections.undo_correction(state_dir, corrected.id).span.model == spans[1].model
    assert ExcerptStore(state_dir).count_audio(span[:2] for span in spans) == len(list(state_dir.glob("*/*.wav"))) == 4


@pytest.mark.parametrize("shift_s", [20, -3600])
def test_a_wrong_zone_is_cured_and_corrections_and_draws_follow_the_audio(tmp_path, paths, shift_s):
    import_files(state_dir := tmp_path / "state", timestamp_paths(paths))
    old_audio = SegmentAudio(state_dir).read_wav(correct_at(state_dir, 20, genres=["jazz"]))
    with open_transaction(state_dir, write=True) as database:
        database.execute("INSERT INTO audit_frames VALUES (1, 'a', ?, ?, 1)", (NOON, NOON + 40))
        database.execute("INSERT INTO audit_draws VALUES (1, 0, 'a', ?, 1, 1, 0)", (NOON + 25,))
    paths[1] = paths[1].rename(tmp_path / "renamed.wav")
    assert replace_files(state_dir, timestamp_paths(paths, shift_s), segment_s=40).moved_s == 40
    assert list_bounds(state_dir) == list(pairwise(shift_s + time for time in (0, 20, 30, 40)))
    (moved,) = [span for span in query_spans(state_dir, Query()) if span.model_kind]
    assert (moved.start_time, moved.genres) == (NOON + shift_s + 20, '["jazz"]')
    assert SegmentAudio(state_dir).read_wav(moved) == old_audio
    assert [segment.id for segment in corrections.list_corrected_segments(state_dir)] == [moved.id]
    with open_transaction(state_dir) as database:
        rows = database.execute("SELECT time, start_time, end_time FROM audit_draws, audit_frames").fetchall()
        assert rows == [tuple(NOON + shift_s + time for time in (25, 0, 40))]
        assert [row.path for row in select_recordings(database, "a", 0, 2 * NOON)] == list(map(str, paths))


def test_a_file_does_not_move_onto_another_file_or_take_the_time_of_its_copy(tmp_path, paths):
    import_files(state_dir := tmp_path / "state", timestamp_paths(paths))
    with pytest.raises(ConfigError, match=r"120020\.wav; pass that file too"):
        replace_files(state_dir, timestamp_paths(paths[:1], 20))
    (copy := tmp_path / "20260329-130000.wav").write_bytes(paths[0].read_bytes())
    with open_transaction(state_dir) as database:
        recordings = select_recordings(database, "a", 0, 2 * NOON)
    assert not FileMatcher(timestamp_paths([copy], 3600)).find_shifted(recordings)
    (tmp_path / "archive").mkdir()
    moved_path = paths[0].rename(tmp_path / "archive" / paths[0].name)
    assert [match.file.path for match in FileMatcher(timestamp_paths([moved_path])).find_relocated(recordings)] == [
        moved_path
    ]


KILL_BEFORE_COMMIT = """
import os, signal
from streamgenre.cli.commands import run_cli
from streamgenre.history.replacement import Replacement
Replacement._withdraw_excerpts = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
run_cli()
"""


def test_a_replacement_killed_in_its_transaction_changes_no_row_and_resumes(tmp_path, paths):
    def dump_history():
        with closing(sqlite3.connect(state_dir / "history.sqlite")) as database:
            return list(database.iterdump())

    import_files(state_dir := tmp_path / "state", timestamp_paths(paths))
    correct_at(state_dir, 10, kind="noise")
    expected_dump = dump_history()
    arguments = ["import", "a", *paths, "--state-dir", state_dir, "--tz", "+01:00"]
    killed = subprocess.run([sys.executable, "-c", KILL_BEFORE_COMMIT, *arguments, "--replace"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and dump_history() == expected_dump
    assert run_cli(*arguments, status=1).stderr.count("pass --replace to move it") == 2
    (staged_batch,) = state_dir.glob("replace-*/*.json")
    staged_batch.write_text(staged_batch.read_text().replace('"kind": "music"', '"kind": "silence"'))
    assert "Moved 0:40" in run_cli(*arguments, "--replace").stdout
    timeline = read_timeline(state_dir)
    assert (timeline[0][0], timeline[-1][1], sum(end - start for start, end, _ in timeline)) == (3600, 3640, 40)
    assert [kind for *_, kind in timeline] == ["speech", "noise", "silence"]
    assert not list(state_dir.glob("replace-*"))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.lists(st.integers(0, 100), unique=True, max_size=6))
def test_fitted_segments_cover_each_second_outside_the_corrections_once(lengths, edges):
    bounds = np.cumsum([0, *lengths]).tolist()
    excluded = list(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False))
    fitted = fit_segments([NewSegment(Span("a", *pair, "music"), pair[0]) for pair in pairwise(bounds)], excluded)
    seconds = [second for span, _ in fitted for second in range(span.start_time, span.end_time)]
    assert seconds == [second for second in range(bounds[-1]) if not any(a <= second < b for a, b in excluded)]
