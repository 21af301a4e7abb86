"""History readers hold no transaction while their output is blocked, and reject an unsupported SQLite."""

import io
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing, redirect_stdout

import pytest

from streamgenre import Alert, database
from streamgenre.errors import StreamgenreError
from streamgenre.history.query import Query, query_spans
from streamgenre.history.writer import HistoryWriter
from streamgenre.output import tables
from streamgenre.output.tables import TextTable, print_spooled_table, print_table
from tests.support import COMMAND
from tests.support.history import NOON, make_segment, write_history

ROW_COUNT = 3000


@pytest.mark.parametrize("format_name", ["csv", "json", "jsonl", "table"])
def test_a_stalled_consumer_blocks_no_checkpoint_and_gets_a_snapshot(tmp_path, spawn_process, format_name):
    write_history(tmp_path, [make_segment(index, index + 1, title=f"<{index}>") for index in range(ROW_COUNT)])
    with closing(sqlite3.connect(tmp_path / "history.sqlite", timeout=0, isolation_level=None)) as writer:
        reader = spawn_process(
            [*COMMAND, "history", "--state-dir", tmp_path, "--format", format_name], stdout=subprocess.PIPE
        )
        first_byte = reader.stdout.read(1)
        writer.execute("DELETE FROM spans")
        assert writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
        assert reader.poll() is None
        output = (first_byte + reader.stdout.read()).decode()
    assert [int(part.partition(">")[0]) for part in output.split("<")[1:]] == list(range(ROW_COUNT))


def test_a_spooled_table_has_the_layout_of_a_text_table(monkeypatch):
    monkeypatch.setattr(tables, "ROWS_PER_BATCH", 2)
    header, rows = ["name", "length", "title"], [["a", "1:00", ""], ["b", "2", "x\n"], ["東京ラジオ", "10:00:00", "y"]]
    with redirect_stdout(io.StringIO()) as expected:
        print_table(TextTable("Title", header, rows))
    with redirect_stdout(io.StringIO()) as actual:
        print_spooled_table("Title", header, rows, right_aligned={"length"})
    assert actual.getvalue() == expected.getvalue()


def test_a_spooled_table_does_not_keep_its_rows_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_MEMORY_BYTES", 1000)
    monkeypatch.setattr(tables, "ROWS_PER_BATCH", 20)
    with (tmp_path / "table").open("w") as output, redirect_stdout(output):
        tracemalloc.start()
        print_spooled_table("Title", ["name"], ([f"{index:01000}"] for index in range(5000)), right_aligned=())
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < (tmp_path / "table").stat().st_size / 5


def test_alerts_are_restored_in_order_after_a_clock_step(tmp_path):
    alerts = [Alert(rule="lost", state="raised", time=NOON), Alert(rule="lost", state="cleared", time=NOON - 3600)]
    with closing(HistoryWriter(write_history(tmp_path, alerts))) as writer:
        assert writer.get_alerts() == alerts


def test_an_old_sqlite_is_rejected_with_both_versions(tmp_path, monkeypatch):
    write_history(tmp_path, [make_segment(0, 1)])
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    database.check_sqlite_library.cache_clear()
    for open_history in (lambda: HistoryWriter(tmp_path), lambda: list(query_spans(tmp_path, Query()))):
        with pytest.raises(StreamgenreError, match=r"needs SQLite 3\.32\.0 or later.* uses SQLite 3\.31\.1"):
            open_history()
