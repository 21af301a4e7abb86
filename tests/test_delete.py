"""`delete`, and the retention of recordings and audits."""

import time
from contextlib import closing

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre.cli.delete import delete
from streamgenre.daemon.retention import RetentionEnforcer
from streamgenre.errors import ConfigError
from streamgenre.events import Change
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history import corrections
from streamgenre.history.deletion import delete_history
from streamgenre.history.query import Query, query_spans
from streamgenre.history.recordings import RecordedInterval, insert_recordings
from streamgenre.history.repair import repair_history
from streamgenre.history.schema import format_segment_id, open_transaction
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import Config, Source
from tests.support import wait_until
from tests.support.history import NOON, add_event, make_outage, make_segment, read_timeline, write_history


def select_all(state_dir, statement):
    with open_transaction(state_dir) as database:
        return database.execute(statement, {"noon": NOON}).fetchall()


def run_delete(state_dir, *options):
    arguments = ["--state-dir", str(state_dir), "--tz", "Europe/Paris", *options]
    return CliRunner().invoke(delete, arguments, catch_exceptions=False).output


@pytest.fixture
def state_dir(tmp_path):
    """Return a history with three corrected minutes of `a`, their recording and an audit, and a minute of `b`."""
    starts = (0, 60, 120)
    changes = [
        Change(source="a", start=0, at=0, kind="music", genres=[], start_time=NOON + start, time=NOON + start + 9)
        for start in starts
    ]
    segments = [make_segment(start, start + 60, "pop") for start in starts]
    write_history(tmp_path, [*changes, *segments, make_segment(60, 120, source="b")])
    for source, start in [("a", 0), ("a", 60), ("a", 120), ("b", 60)]:
        ExcerptStore(tmp_path).add_audio(source, NOON + start, b"abcd")
        corrections.correct_segment(tmp_path, format_segment_id(source, NOON + start), genres=["jazz"])
    with open_transaction(tmp_path, write=True) as database:
        insert_recordings(database, [RecordedInterval("a", NOON, NOON + 180, "/a.wav", 0, 180, "", True)])
        database.execute("INSERT INTO audits VALUES (1, 0, '', '{}')")
        database.execute("INSERT INTO audit_frames VALUES (1, 'a', ?, ?, 1)", (NOON, NOON + 180))
        database.executemany(
            "INSERT INTO audit_draws VALUES (1, ?, 'a', ?, 1, 1, 0)", [(start, NOON + start + 5) for start in starts]
        )
    return tmp_path


def test_a_range_is_clipped_from_every_table_and_only_with_yes(state_dir):
    options = ["--source", "a", "--since", "2026-03-29 12:00:30", "--until", "2026-03-29 12:02:30"]
    timeline = read_timeline(state_dir)
    output = run_delete(state_dir, *options)
    assert "Would delete" in output and "3 (2:00)" in output and read_timeline(state_dir) == timeline
    assert "must not be empty" in run_delete(state_dir, "--source", "a", "--since", "", "--yes")
    with closing(HistoryWriter(state_dir)) as daemon_writer:
        assert "Deleted" in run_delete(state_dir, *options, "--yes")
        add_event(daemon_writer, make_segment(180, 200))
        assert [event.seq for event in daemon_writer.read_events("a", "segment", 0, 10)] == [1, 3, 4]
        assert [event.seq for event in daemon_writer.read_events("a", "change", 0, 10)] == [1]
    repair_history(state_dir)
    assert [row[:2] for row in read_timeline(state_dir)] == [(0, 30), (60, 120), (150, 180), (180, 200)]
    assert [segment.start_time - NOON for segment in corrections.list_corrected_segments(state_dir)] == [0, 60, 150]
    bounds = "start_time - :noon, end_time - :noon"
    assert select_all(state_dir, f"SELECT {bounds}, offset_s FROM recordings") == [(0, 30, 0), (150, 180, 150)]
    assert select_all(state_dir, f"SELECT {bounds} FROM audit_frames") == [(0, 30), (150, 180)]
    assert select_all(state_dir, "SELECT time - :noon FROM audit_draws") == [(5,)]
    assert len(ExcerptStore(state_dir).list_segment_files()) == 1


def test_a_whole_source_leaves_only_its_counters(state_dir):
    with pytest.raises(ConfigError, match=r"no source 'aa'.*a"):
        run_delete(state_dir, "--source", "aa", "--yes")
    write_history(state_dir, [], [make_outage(180, 300)], drafts=[make_segment(300, 310)])
    run_delete(state_dir, "--source", "a", "--yes")
    assert [span.source for span in query_spans(state_dir, Query(), include_open=True)] == ["b"]
    tables = ("events", "corrections", "recordings", "audits", "audit_frames", "audit_draws")
    assert [len(select_all(state_dir, f"SELECT * FROM {table}")) for table in tables] == [1, 1, 0, 0, 0, 0]
    with closing(HistoryWriter(state_dir)) as writer:
        assert writer.get_counters()["segment/a/"] == 3


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(-2, 32), min_size=2, max_size=2, unique=True).map(sorted), max_size=3))
def test_deletions_remove_exactly_their_seconds(tmp_path_factory, ranges):
    state_dir = tmp_path_factory.mktemp("state")
    write_history(state_dir, [make_segment(0, 10), make_segment(20, 30)], [make_outage(10, 20)])
    for start, end in ranges:
        delete_history(state_dir, ["a"], (NOON + start, NOON + end))
    seconds = [second for start, end, _ in read_timeline(state_dir) for second in range(int(start), int(end))]
    assert seconds == [second for second in range(30) if not any(start <= second < end for start, end in ranges)]


def test_retention_expires_recordings_and_audits_and_settings_disable_playback(state_dir):
    with closing(HistoryWriter(state_dir)) as writer, closing(RetentionEnforcer(writer, state_dir)) as enforcer:
        enforcer.apply_config(Config(sources=(Source(name="a", location="-", excerpts=False),)))
        enforcer.enforce_retention((time.time() - NOON - 100) / 86400)
        wait_until(lambda: len(select_all(state_dir, "SELECT * FROM audit_draws")) == 1)
        assert select_all(state_dir, "SELECT playable FROM recordings") == [(0,)]
        enforcer.request_scan()
        enforcer.enforce_retention(1)
        wait_until(lambda: not select_all(state_dir, "SELECT 1 FROM recordings UNION SELECT 1 FROM audits"))
