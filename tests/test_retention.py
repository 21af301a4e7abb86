"""An excerpt is deleted with its segment, and never before."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from streamgenre.daemon.retention import RetentionEnforcer
from streamgenre.excerpts.store import ExcerptStore, SegmentFeatures
from streamgenre.history import corrections
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.orphans import delete_orphans
from streamgenre.history.schema import format_segment_id
from streamgenre.history.writer import HistoryWriter
from tests.support import find_free_port, wait_until
from tests.support.daemon import Daemon
from tests.support.history import NOON, add_event, make_outage, make_segment, write_history
from tests.support.page import wait_until_serving


def add_excerpt(state_dir, start_s, source="a"):
    excerpts = ExcerptStore(state_dir)
    excerpts.add_audio(source, NOON + start_s, b"abcd")
    excerpts.add_features(source, NOON + start_s, SegmentFeatures("space", np.ones(2)))


def backdate_files(state_dir):
    for path in (state_dir / "excerpts").iterdir():
        os.utime(path, (1, 1))


def list_start_offsets(state_dir):
    """Return the start of each audio file and each feature file, in seconds from NOON."""
    return sorted(round(file.start_time - NOON, 3) for file in ExcerptStore(state_dir).list_segment_files())


@pytest.fixture
def history(tmp_path, exit_stack):
    return exit_stack.enter_context(closing(HistoryWriter(tmp_path)))


@pytest.fixture
def enforcer(tmp_path, history, exit_stack):
    return exit_stack.enter_context(closing(RetentionEnforcer(history, tmp_path)))


def run_step(enforcer, retention_days=None):
    enforcer.enforce_retention(retention_days)
    completed = []
    enforcer._tasks.put(lambda: completed.append(True))
    wait_until(lambda: completed)


def test_pruned_and_moved_segments_lose_their_excerpts(tmp_path, history, enforcer):
    for start_s in (0, 100, 5000, 6000):
        add_event(history, make_segment(start_s, start_s + 50))
        add_excerpt(tmp_path, start_s)
    history.commit()
    corrections.correct_segment(tmp_path, format_segment_id("a", NOON + 100), kind="speech")
    run_step(enforcer, (time.time() - NOON - 1000) / 86400)
    assert list_start_offsets(tmp_path) == [100, 100, 5000, 5000, 6000, 6000]
    history.shift_spans_back("a", NOON + 5500)
    run_step(enforcer)
    assert list_start_offsets(tmp_path) == [100, 100, 5000, 5000]


def test_scan_deletes_only_unreferenced_files(tmp_path, history, enforcer):
    add_event(history, make_segment(0.1235, 50))
    history.set_outage(make_outage(100, 200))
    for start_s, source in ((0.1235, "a"), (0.126, "a"), (100, "a"), (7, "unknown")):
        add_excerpt(tmp_path, start_s, source)
    excerpts = ExcerptStore(tmp_path)
    excerpts.add_clip("0" * 16, b"stale")
    partial_path, foreign_path = tmp_path / f"excerpts/.{'0' * 16}-1.wav.01234567", tmp_path / "excerpts/notes.txt"
    partial_path.touch()
    foreign_path.touch()
    backdate_files(tmp_path)
    run_step(enforcer)
    assert len(list_start_offsets(tmp_path)) == 8, "the history has an uncommitted segment"
    history.commit()
    excerpts.add_clip("1" * 16, b"in use")
    add_excerpt(tmp_path, 300)
    run_step(enforcer)
    assert list_start_offsets(tmp_path)[2:] == [300, 300] and excerpts.find_audio("a", NOON + 0.1235)
    assert (excerpts.read_clip("0" * 16), excerpts.read_clip("1" * 16)) == (b"", b"in use")
    assert foreign_path.exists() and not partial_path.exists()


def test_the_scan_waits_for_an_import(tmp_path):
    with closing(ImportWriter(tmp_path)) as writer:
        add_excerpt(tmp_path, 0)
        add_excerpt(tmp_path, 100)
        assert not delete_orphans(tmp_path, time.time() + 1)
        writer.add_segments([make_segment(0, 50)])
    assert delete_orphans(tmp_path, time.time() + 1)
    assert list_start_offsets(tmp_path) == [0, 0]


def test_the_daemon_deletes_orphans_at_start_and_at_reload_and_never_serves_one(tmp_path):
    daemon = Daemon(tmp_path, f"http://127.0.0.1:{find_free_port()}/live", page=True)
    write_history(daemon.state_dir, [make_segment(0, 50)])
    add_excerpt(daemon.state_dir, 0)
    add_excerpt(daemon.state_dir, 100)
    path = f"/api/excerpt?id={format_segment_id('a', NOON)}"
    try:
        wait_until_serving(daemon.start())
        wait_until(lambda: list_start_offsets(daemon.state_dir) == [0, 0])
        assert daemon.http_get(path, Range="bytes=0-3") == (206, "RIFF")
        with closing(sqlite3.connect(daemon.state_dir / "history.sqlite")) as database, database:
            database.execute("DELETE FROM spans WHERE source = 'a'")
        assert daemon.http_get(path, Range="bytes=0-3")[0] == 404
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: not list_start_offsets(daemon.state_dir))
    finally:
        daemon.stop()
