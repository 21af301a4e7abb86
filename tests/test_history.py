"""Writing and querying spans, schema migration, and recovery from write errors and corruption."""

import csv
import io
import json
import multiprocessing
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre.database import get_schema_version
from streamgenre.errors import ConfigError
from streamgenre.events import Alert
from streamgenre.history import corrections
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.query import (
    Query,
    query_alerts,
    query_spans,
    span_to_dict,
    validate_query_names,
)
from streamgenre.history.repair import is_history_intact, repair_history
from streamgenre.history.schema import MIGRATIONS, HistoryError, open_transaction
from streamgenre.history.track_query import query_review_queue
from streamgenre.history.writer import HistoryWriter
from streamgenre.periods import DayPart
from streamgenre.reports.airtime import build_report
from tests.support import ROOT, run_cli, run_cli_failure, wait_until
from tests.support.history import (
    HOUR_S,
    NOON,
    PARIS,
    add_event,
    make_outage,
    make_segment,
    read_timeline,
    run_json_query,
    run_query,
    write_history,
)
from tests.support.stations import iter_paced_chunks, make_response_head

HOSTILE_TITLE = "=cmd|' /C calc'!A0 <img src=x onerror=alert(1)> \x1b]0;x\x07 '; DROP TABLE spans; --"
PAGE_BYTES = 4096


@pytest.fixture
def state_dir(tmp_path):
    segments = [
        make_segment(-1800, 1800, "rock", "punk", title=HOSTILE_TITLE, confidence=0.9),
        make_segment(1800, 3600, "hip-hop", "rock"),
        make_segment(3600, 5400, kind="speech"),
        make_segment(5400, 6000, kind="noise", dead_air=True, detail="hum"),
        make_segment(0, 60, "hard rock", source="b"),
    ]
    return write_history(
        tmp_path, segments, [make_outage(6000, 7200)], drafts=[make_segment(60, 90, "jazz", source="b")]
    )


def restore_history(version, state_dir):
    with closing(sqlite3.connect(state_dir / "history.sqlite")) as database:
        database.executescript((ROOT / f"tests/stored/history-{version}.sql").read_text(encoding="utf-8"))
        database.execute("PRAGMA journal_mode = WAL")
    return state_dir


def test_query_filters_select_matching_spans(state_dir):
    def query_seqs(**filters):
        return [(span.source, span.seq) for span in query_spans(state_dir, Query(**filters))]

    assert query_seqs(genres=("rock",)) == [("a", 1), ("a", 2)]
    assert query_seqs(since=NOON + 1800, until=NOON + 3601) == [("a", 2), ("a", 3)]
    assert query_seqs(kinds=("outage", "dead_air")) == [("a", 4), ("a", None)]
    assert query_seqs(sources=("' OR 1 --",)) == []
    assert query_seqs(zone=PARIS, day_part=DayPart.parse("sun", "12:30-13:00")) == [("a", 2)]
    for spelling in ("hiphop", "Hip Hop", "rap"):
        assert query_seqs(genres=(spelling,)) == [("a", 2)]
    many_names = tuple(map(str, range(1010)))
    assert query_seqs(genres=(*many_names, "punk"), sources=("a", *many_names * 40)) == [("a", 1)]


@pytest.mark.parametrize("command", ["history", "report"])
def test_an_unknown_source_or_genre_is_an_error_with_a_suggestion(tmp_path, command):
    write_history(tmp_path, [make_segment(0, 60, "zouk", source="radio1")])
    assert "did you mean 'jazz'" in run_cli_failure(command, "--state-dir", tmp_path, "--genre", "jaz")
    assert "did you mean 'radio1'" in run_cli_failure(command, "--state-dir", tmp_path, "--source", "raido1")
    validate_query_names(tmp_path, Query(("radio1",), ("funk", "Zouk", "unsure"), since=NOON + HOUR_S))
    with pytest.raises(ConfigError, match="is a kind"):
        validate_query_names(tmp_path, Query(genres=("speech",)))


def test_json_includes_open_segments_only_with_the_open_option(state_dir):
    assert [row["open"] for row in run_json_query("history", state_dir, "--source", "b")] == [False]
    (row,) = run_json_query("history", state_dir, "--source", "b", "--open", "--limit", 1)
    assert (row["genres"], row["seconds"], row["open"], row["id"]) == (["jazz"], 30, True, None)
    table = run_query("history", state_dir)
    assert "open" in table and "dead_air (hum)" in table and "90% sure" in table


def test_a_title_is_escaped_in_every_format(state_dir):
    outputs = {name: run_query("history", state_dir, "--format", name) for name in ("json", "jsonl", "csv", "table")}
    assert json.loads(outputs["json"])[0]["title"] == HOSTILE_TITLE
    assert next(csv.DictReader(io.StringIO(outputs["csv"])))["title"].startswith("'=cmd")
    assert outputs["csv"].startswith("source,started,seconds,kind,genres,title,")
    assert not {"\x1b", "\x07"} & set("".join(outputs.values()))


def test_an_import_overwrites_outages_but_not_segments(tmp_path):
    with closing(HistoryWriter(tmp_path)) as writer, closing(ImportWriter(tmp_path)) as import_writer:
        add_event(writer, make_segment(0, 100, "rock"))
        writer.set_outage(make_outage(100, 400))
        writer.set_drafts("a", [make_segment(900, 950, "pop")])
        writer.commit()
        assert import_writer.get_covered_intervals("a", NOON + 50, NOON + 999) == [
            (NOON + 50, NOON + 100),
            (NOON + 900, NOON + 950),
        ]
        imported_segments = [
            make_segment(50, 150, kind="speech"),
            make_segment(200, 300, "jazz"),
            make_segment(910, 940, "pop"),
        ]
        assert [(part.start, part.end) for part in import_writer.add_segments(imported_segments)] == [
            (50, 100),
            (0, 100),
        ]
        assert import_writer.add_segments(imported_segments) == []
        writer.set_outage(make_outage(100, 500))
        add_event(writer, make_segment(500, 600, "rock"))
        writer.commit()
        assert [event.seq for event in writer.read_events("a", "segment", 0, 9)] == [1, 2]
    assert read_timeline(tmp_path) == [
        (0, 100, "music"),
        (100, 150, "speech"),
        (150, 200, "outage"),
        (200, 300, "music"),
        (300, 500, "outage"),
        (500, 600, "music"),
    ]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["daemon", "import", "outage"]), st.integers(0, 60), st.integers(1, 30)),
        min_size=1,
        max_size=20,
    )
)
def test_spans_never_overlap_for_any_order_of_writes(tmp_path_factory, writes):
    state_dir = tmp_path_factory.mktemp("history")
    with closing(HistoryWriter(state_dir)) as writer, closing(ImportWriter(state_dir)) as import_writer:
        for operation, start, length in writes:
            if operation == "daemon":
                add_event(writer, make_segment(start, start + length))
            elif operation == "import":
                import_writer.add_segments([make_segment(start, start + length)])
            else:
                writer.set_outage(make_outage(start, start + length))
            writer.commit()
    timeline = read_timeline(state_dir)
    covered_seconds = {
        second
        for operation, start, length in writes
        if operation != "outage"
        for second in range(start, start + length)
    }
    assert all(before[1] <= after[0] for before, after in pairwise(timeline))
    assert sum(end - start for start, end, kind in timeline if kind == "music") == len(covered_seconds)


def test_spans_and_corrections_shift_after_a_backward_clock_step(tmp_path):
    write_history(tmp_path, [make_segment(0, 100), make_segment(200, 300, "rock")], [make_outage(300, 350)])
    corrections.correct_segment(tmp_path, f"a@{round(1000 * (NOON + 200))}", genres=["jazz"])
    with closing(HistoryWriter(tmp_path)) as writer:
        assert (writer.get_last_end_time("a", NOON + 250), writer.get_last_end_time("b", NOON)) == (NOON + 300, None)
        writer.shift_spans_back("a", NOON - 48 * HOUR_S)
        writer.shift_spans_back("a", NOON + 280)
    assert read_timeline(tmp_path) == [(0, 100, "music"), (130, 230, "music"), (230, 280, "outage")]
    assert [corrected_segment.start_time for corrected_segment in corrections.list_corrected_segments(tmp_path)] == [
        NOON + 130
    ]


def test_alerts_are_stored_and_exempt_from_retention(tmp_path):
    alerts = [Alert(source=name, rule="lost", state="raised", time=NOON + delay_s) for delay_s, name in enumerate("ab")]
    with closing(HistoryWriter(write_history(tmp_path, [*alerts, make_segment(0, 9)]))) as writer:
        writer.delete_expired(NOON + HOUR_S)
        assert writer.get_alerts() == alerts and writer.read_events("a", "segment", 0, 9) == []
    assert (
        query_alerts(tmp_path, Query(("a",))) == alerts[:1] and query_alerts(tmp_path, Query(), limit=1) == alerts[1:]
    )


def test_events_are_buffered_while_the_disk_is_full(tmp_path):
    writer = HistoryWriter(tmp_path)
    writer._database.execute("PRAGMA max_page_count = 30")
    published = []
    for index in range(300):
        published.append(add_event(writer, make_segment(index, index + 1, "rock", title="x" * 400)))
        writer.commit()
    assert "full" in writer.write_error and writer.read_events("a", "segment", 0, 500) == published
    writer._database.execute("PRAGMA max_page_count = 100000")
    writer.close()
    assert [span.seq for span in query_spans(tmp_path, Query())] == list(range(1, 301))


def test_a_short_lock_is_not_a_write_error(tmp_path):
    with closing(HistoryWriter(tmp_path)) as writer:
        with closing(sqlite3.connect(tmp_path / "history.sqlite")) as other_connection:
            other_connection.execute("BEGIN IMMEDIATE")
            add_event(writer, make_segment(0, 9))
            writer.commit()
        assert writer.has_pending_writes and writer.write_error is None
    assert read_timeline(tmp_path) == [(0, 9, "music")]


def test_writers_can_create_the_file_concurrently(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        for trial in range(15):
            list(executor.map(lambda state_dir: ImportWriter(state_dir).close(), [tmp_path / str(trial)] * 4))
            assert read_timeline(tmp_path / str(trial)) == []


def test_old_spans_are_deleted_only_with_retention_days(launch_daemon, station, long_mp3, tmp_path):
    write_history(tmp_path, [make_segment(-NOON + 1000, -NOON + 2000, source="old")])
    source = [
        station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3)),
        "--state-dir",
        tmp_path,
    ]
    daemon, subscriber = launch_daemon(*source)
    subscriber.wait_for_event("change")
    assert len(list(query_spans(tmp_path, Query(sources=("old",))))) == 1
    daemon.stop()
    (tmp_path / "c.toml").write_text("retention_days = 1")
    launch_daemon(*source, "--config", tmp_path / "c.toml")
    wait_until(lambda: [span.seq for span in query_spans(tmp_path, Query()) if span.source == "old"] == [])
    assert list(query_spans(tmp_path, Query()))


def test_schema_1_reads_the_same_before_and_after_its_migration(tmp_path):
    def read_contents():
        with closing(sqlite3.connect(tmp_path / "history.sqlite")) as database:
            tables = [
                database.execute(f"SELECT * FROM {name}").fetchall() for name in ("events", "counters", "identity")
            ]
            version = database.execute("PRAGMA user_version").fetchone()[0]
        return version, tables, list(query_spans(tmp_path, Query())), build_report(tmp_path, Query()).to_dict()

    restore_history(1, tmp_path)
    version, *before = read_contents()
    HistoryWriter(tmp_path).close()
    assert version == 1 and read_contents() == (3, *before)
    assert before[-1]["models"] == ["m"]


def test_concurrent_processes_migrate_schema_1_without_loss(tmp_path):
    state_dirs = [tmp_path / str(trial) for trial in range(10)]
    for state_dir in state_dirs:
        state_dir.mkdir()
        restore_history(1, state_dir)
    expected = list(query_spans(state_dirs[0], Query()))
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    process = context.Process(target=migrate_in_lockstep, args=(state_dirs, barrier), daemon=True)
    process.start()
    migrate_in_lockstep(state_dirs, barrier)
    process.join()
    assert process.exitcode == 0
    for state_dir in state_dirs:
        assert list(query_spans(state_dir, Query())) == expected
        with open_transaction(state_dir) as database:
            assert get_schema_version(database) == len(MIGRATIONS)


def migrate_in_lockstep(state_dirs, barrier):
    for state_dir in state_dirs:
        barrier.wait(timeout=120)
        ImportWriter(state_dir).close()


def test_history_schema_2_opens(tmp_path):
    with closing(HistoryWriter(restore_history(2, tmp_path))) as writer:
        assert [alert.rule for alert in writer.get_alerts()] == ["dead_air"]
    assert [
        (span.kind, span.genres, span.model_genres, span.confidence, span.detail, span.seq, span.open)
        for span in query_spans(tmp_path, Query(), include_open=True)
    ] == [
        ("music", '["jazz"]', '["rock", "punk"]', 0.6, None, 1, False),
        ("dead_air", "[]", None, None, "hum", 2, False),
        ("outage", "[]", None, None, None, None, False),
        ("speech", "[]", None, None, None, None, False),
        ("music", '["pop"]', None, 0.8, None, None, True),
    ]
    (corrected_segment,) = corrections.list_corrected_segments(tmp_path)
    assert (corrected_segment.feature_identity, corrected_segment.features.tolist()) == ("features", [1, 2.5])


READ_AS_ANOTHER_USER = """
import os, sys
from streamgenre.cli.report import report
if os.getuid() == 0:
    os.setuid(65534)
report(["--state-dir", sys.argv[1], "--format", "json"])
"""
WRITE_AND_EXIT_WITHOUT_CLOSING = """
import os, pathlib, sys
from tests.support.history import HistoryWriter, add_event, make_segment
writer = HistoryWriter(pathlib.Path(sys.argv[1]))
add_event(writer, make_segment(0, 60, "rock"))
writer.commit()
os._exit(0)
"""


@pytest.mark.parametrize("writer_state", ["stopped", "killed", "running", "schema 1"])
def test_report_works_with_a_read_only_state_directory(exit_stack, writer_state):
    state_dir = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))  # tmp_path is private to its owner.
    if writer_state == "schema 1":
        restore_history(1, state_dir)
    elif writer_state == "killed":
        subprocess.run([sys.executable, "-c", WRITE_AND_EXIT_WITHOUT_CLOSING, state_dir], check=True, cwd=ROOT)
    else:
        write_history(state_dir, [make_segment(0, 60, "rock")])
    if writer_state == "running":
        exit_stack.enter_context(closing(HistoryWriter(state_dir)))
    for path in state_dir.iterdir():
        path.chmod(0o444)
    state_dir.chmod(0o555)
    exit_stack.callback(state_dir.chmod, 0o700)
    output = subprocess.check_output([sys.executable, "-c", READ_AS_ANOTHER_USER, state_dir])
    assert {row["name"]: row["seconds"] for row in json.loads(output)["rows"]}["rock"] == 60


def test_a_missing_newer_or_invalid_history_is_an_error(state_dir):
    assert "has no history" in run_cli_failure("history", "--state-dir", state_dir / "none")
    with closing(sqlite3.connect(state_dir / "history.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer release" in run_cli_failure("report", "--state-dir", state_dir)
    (state_dir / "history.sqlite").write_text("x" * 999)
    assert "not a database" in run_cli_failure("history", "--state-dir", state_dir)


@pytest.fixture(scope="module")
def intact_history(tmp_path_factory):
    segments = [make_segment(60 * index, 60 * index + 60, "rock", title=f"Song {index}") for index in range(300)]
    return (
        write_history(tmp_path_factory.mktemp("intact"), segments, drafts=[make_segment(18000, 18010)])
        / "history.sqlite"
    )


def make_corrupt_copy(intact_history, state_dir, position, content):
    state_dir.mkdir(exist_ok=True)
    with open(shutil.copy(intact_history, state_dir), "r+b") as file:
        file.seek(position)
        file.write(content)
    return state_dir


def get_root_page_index(path, table):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()[0] - 1


def test_random_corruption_raises_history_error_and_writes_continue(intact_history, tmp_path):
    rng = random.Random(0)
    error_count = 0
    for trial in range(30):
        page = trial % (intact_history.stat().st_size // PAGE_BYTES)
        offset, length = rng.choice([(0, PAGE_BYTES), (rng.randrange(100, 4000), 60)])
        state_dir = make_corrupt_copy(
            intact_history, tmp_path / str(trial), page * PAGE_BYTES + offset, rng.randbytes(length)
        )
        try:
            json.dumps(
                [
                    span_to_dict(span, PARIS)
                    for span in query_spans(state_dir, Query(genres=("rock",)), include_open=True)
                ]
            )
            json.dumps(build_report(state_dir, Query(), "hour").to_dict())
            query_review_queue(state_dir, Query(), 10)
        except HistoryError:
            error_count += 1
        with closing(HistoryWriter(state_dir)) as writer:
            writer.get_last_end_time("a", NOON + 99 * HOUR_S)
            writer.get_alerts()
            with suppress(HistoryError):
                writer.read_events("a", "segment", 0, 999)
            add_event(writer, make_segment(20000, 20060, "jazz"))
            writer.commit()
            writer.delete_expired(NOON)
        assert not writer.has_pending_writes
        if not is_history_intact(state_dir):
            repair_history(state_dir)
        assert is_history_intact(state_dir) and read_timeline(state_dir)[-1] == (20000, 20060, "music")
    assert error_count


@pytest.mark.parametrize("table", ["spans", "events", "counters", "spans_by_end"])
def test_repair_recovers_every_segment_if_one_table_is_lost(intact_history, tmp_path, table):
    assert "not damaged" in run_query("history", intact_history.parent, "--repair")
    make_corrupt_copy(
        intact_history, tmp_path, get_root_page_index(intact_history, table) * PAGE_BYTES, bytes(PAGE_BYTES)
    )
    corrupt_bytes = (tmp_path / "history.sqlite").read_bytes()
    assert "300 segments and outages were saved" in run_query("history", tmp_path, "--repair")
    assert read_timeline(tmp_path) == read_timeline(intact_history.parent)
    assert [path.read_bytes() for path in tmp_path.glob("history-damaged-*.sqlite")] == [corrupt_bytes]
    with closing(HistoryWriter(tmp_path)) as writer:
        assert writer.get_counters() == {"segment/a/": 300}


def test_repair_skips_a_corrupt_page_of_imported_spans(tmp_path):
    with closing(ImportWriter(tmp_path)) as writer:
        writer.add_segments([make_segment(index, index + 1, title=f"Song {index:04}") for index in range(1000)])
    content = (tmp_path / "history.sqlite").read_bytes()
    page = content.index(b"Song 0500") // PAGE_BYTES * PAGE_BYTES
    lost_row_count = content[page : page + PAGE_BYTES].count(b"Song ")
    (tmp_path / "history.sqlite").write_bytes(content[:page] + bytes(PAGE_BYTES) + content[page + PAGE_BYTES :])
    assert "history --repair" in run_cli_failure("report", "--state-dir", tmp_path)
    run_cli("history", "--state-dir", tmp_path, "--repair")
    assert len(read_timeline(tmp_path)) == 1000 - lost_row_count


def test_an_import_fails_if_the_history_is_rebuilt_during_it(tmp_path):
    with closing(ImportWriter(tmp_path)) as writer:
        writer.add_segments([make_segment(0, 9)])
        repair_history(tmp_path)
        with pytest.raises(HistoryError, match="import again"):
            writer.add_segments([make_segment(9, 20)])
    assert read_timeline(tmp_path) == [(0, 9, "music")]


def test_the_daemon_starts_on_a_corrupt_history(launch_daemon, station, long_mp3, intact_history, tmp_path):
    make_corrupt_copy(
        intact_history, tmp_path, get_root_page_index(intact_history, "counters") * PAGE_BYTES, bytes(PAGE_BYTES)
    )
    source = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
    daemon, subscriber = launch_daemon(source, "--state-dir", tmp_path, page=True)
    subscriber.wait_for_event("change")
    assert len(json.loads(daemon.http_get("/api/history?source=a&until=2026-04")[1])["rows"]) >= 300
    assert "rebuilt" in daemon.log_path.read_text()
