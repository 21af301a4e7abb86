"""A worker's analysis thread, driven one iteration at a time, with readers that the test feeds."""

import os
import signal
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from streamgenre import Labeler, Segment, Status, Window
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.daemon import pool, source_supervisor, worker
from streamgenre.daemon.messages import (
    SourceUpdate,
    StreamPosition,
    WorkerReport,
)
from streamgenre.daemon.overload import LoadReport
from streamgenre.daemon.sequencer import EventSequencer
from streamgenre.daemon.tracker import SourceTracker
from streamgenre.history.writer import HistoryWriter
from streamgenre.pipeline.analyzer import StreamAnalyzer
from streamgenre.settings import Source
from streamgenre.sources.base import Recording, TitleChange
from tests.support import synthesis, wait_until
from tests.support.audit import HistoryAudit
from tests.support.broadcast import Broadcast
from tests.support.worker import WorkerDriver


@pytest.fixture(scope="module")
def blocks():
    return synthesis.make_music(40).reshape(-1, SAMPLE_RATE)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    return WorkerDriver(monkeypatch, tmp_path, ["a", "b"])


def inject_analysis_error(monkeypatch):
    """Make the analysis raise for the returned block, after it has advanced the state of the batch's labelers."""
    measure_seconds = StreamAnalyzer.measure_seconds

    def measure_or_raise(analyzer, seconds, extracted):
        if (seconds == 0.25).all(axis=1).any():
            raise ValueError("injected")
        return measure_seconds(analyzer, seconds, extracted)

    monkeypatch.setattr(StreamAnalyzer, "measure_seconds", measure_or_raise)
    return np.full(SAMPLE_RATE, 0.25, np.float32)


def test_queue_capacity_is_released_only_after_labelling(driver, blocks, monkeypatch):
    push_labelers = source_supervisor.push_labelers
    was_full = []

    def check_and_push(streams):
        if streams:
            was_full.append(not driver.readers["a"].queue_limiter.acquire(5, timeout_s=0))
        return push_labelers(streams)

    monkeypatch.setattr(source_supervisor, "push_labelers", check_and_push)
    driver.enqueue_audio(blocks[:5])
    driver.drain_queue()
    assert was_full == [True] and driver.readers["a"].queue_limiter.acquire(1, timeout_s=0)


def test_a_source_with_a_long_queue_does_not_delay_another(driver, blocks):
    driver.enqueue_audio(blocks, ["a"])
    driver.enqueue_audio(blocks[:3], ["b"])
    driver.worker._run_iteration()
    assert len(driver.get_events("b", Window)) == 3
    assert len(driver.get_events("a", Window)) == worker.MAX_ITEMS_PER_SOURCE


def test_titles_do_not_take_audio_out_of_the_batches(driver, blocks, monkeypatch):
    driver.enqueue_audio(blocks[:3])
    driver.drain_queue()
    monkeypatch.setattr(Labeler, "push_mono", lambda _, blocks: pytest.fail("labelled outside a batch"))
    for index in range(3):
        driver.enqueue_audio(blocks[:2])
        driver.readers["a"]._enqueue_item(TitleChange(f"Song {index}"))
    driver.drain_queue()
    assert [event.start for event in driver.events["a"] if event.type == "title"] == [5, 7, 9]


def test_heartbeats_are_sent_between_the_items_of_an_iteration(driver, blocks, monkeypatch):
    monkeypatch.setattr(source_supervisor, "MAX_REPORT_INTERVAL_S", 0)
    driver.supervisor._next_heartbeat_time = 0
    driver.enqueue_audio(blocks[:10])
    driver.drain_queue()
    assert sum(isinstance(message, WorkerReport) for message in driver.messages) > 20


def test_a_long_queue_delay_is_reported_as_overload_until_it_ends(driver, blocks):
    driver.enqueue_audio(blocks)
    driver.drain_queue()
    driver.enqueue_audio(blocks[:1])
    driver.drain_queue()
    assert [message.is_overloaded for message in driver.messages if isinstance(message, LoadReport)] == [True, False]


@pytest.mark.parametrize("timeout_s", [0, 60])
def test_a_backlog_at_shutdown_is_labelled_or_counted_as_dropped(driver, blocks, monkeypatch, timeout_s):
    monkeypatch.setattr(worker, "STOP_LABELLING_TIMEOUT_S", timeout_s)
    driver.enqueue_audio(blocks[:5])
    driver.drain_queue()
    driver.enqueue_audio(blocks[5:25])
    driver.stop_worker()
    status = driver.get_events("a", Status)[-1]
    assert (status.state, status.audio_s, status.dropped_s) == (("ended", 25, 0) if timeout_s else ("ended", 5, 20))
    updates = [update for message in driver.messages for update in getattr(message, "updates", ())]
    assert sum(span.duration_s for update in updates for span in update.outages) == 2 * status.dropped_s


def test_an_exception_in_a_batch_fails_only_its_source(driver, blocks, monkeypatch):
    bad_block = inject_analysis_error(monkeypatch)
    for block in blocks[:12]:
        driver.enqueue_audio([block])
        driver.drain_queue()
    driver.enqueue_audio(blocks[12:13], ["a"])
    driver.readers["b"]._enqueue_item(bad_block)
    driver.enqueue_audio(blocks[13:20], ["a"])
    driver.drain_queue()
    status = driver.get_events("b", Status)[-1]
    assert (status.state, status.detail, status.audio_s) == ("lost", "analysis failed with ValueError: injected", 12)
    assert driver.readers["b"].cancelled.is_set() and len(driver.supervisor.processors) == 2
    driver.stop_worker()
    assert [window.end for window in driver.get_events("a", Window)] == list(range(1, 21))
    for name, expected_s in {"a": 20, "b": 12}.items():
        segments = driver.get_events(name, Segment)
        assert sum(segment.end_time - segment.start_time for segment in segments) == expected_s
    assert "lost" not in {status.state for status in driver.get_events("a", Status)}


def test_an_exception_outside_a_batch_fails_only_its_file(driver, blocks, monkeypatch):
    bad_block = inject_analysis_error(monkeypatch)
    driver.readers["b"]._may_be_live = False
    for item in (Recording(), blocks[0], bad_block):
        driver.readers["b"]._enqueue_item(item)
    driver.enqueue_audio(blocks[:5], ["a"])
    driver.supervisor.item_queue.receive_items()
    driver.worker._feed_processor(driver.readers["b"], driver.supervisor.processors[driver.readers["b"]])
    driver.worker._apply_assignment(
        driver.assignment
    )  # A new model makes each processor label its audio outside a batch.
    driver.drain_queue()
    assert driver.get_events("b", Status)[-1].ending == "failed" and len(driver.get_events("a", Window)) == 5


def test_a_pinned_worker_is_unpinned_to_its_original_affinity(driver, monkeypatch):
    affinities = []
    monkeypatch.setattr(worker, "set_cpu_affinity", lambda cores: affinities.append(set(cores)))
    for core in (None, 3, 4, None):
        driver.worker._pin_to_core(core)
    assert affinities == [{3}, {4}, os.sched_getaffinity(0)]


def test_workers_are_counted_and_pinned_within_the_allowed_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 9})
    monkeypatch.setattr(pool, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(pool, "_WorkerProcess", type("FakeProcess", (SimpleNamespace,), {"__hash__": object.__hash__}))
    worker_pool = pool.WorkerPool(None, lambda _: None)
    for index in range(100):
        process = worker_pool._select_worker(Source(location=f"http://127.0.0.1/{index}"), is_fast=False)
        vars(process).update(jobs=[*getattr(process, "jobs", ()), index], has_device=False, is_stopping=False)
    assert sorted(pool._assign_cores(worker_pool._processes, core_offset=7).values()) == [5, 9]


def test_whole_gap_of_suspended_source_is_counted_if_worker_is_killed_at_shutdown(tmp_path):
    with closing(HistoryWriter(tmp_path)) as history:
        tracker = SourceTracker(history, EventSequencer(history, tmp_path, 1), "")
        tracker.register_sources(["fm"], 1000, 0)
        window = Window(source="fm", start=0, end=1, kind="music", genres=[], scores={}, level_db=0)
        for events, dropped_s in (([window], 7), ([], 7 + 45)):  # The last status omits the length of a burst.
            status = Status(source="fm", state="live", since=1000, dropped_s=dropped_s)
            tracker.record_update(
                SourceUpdate("fm", [*events, status], position=StreamPosition(1020, 1020, 0, analyzed_until=1020))
            )
        tracker.stop_live_source("fm", 1080)
        assert tracker.get_dropped_seconds() == 7 + 60


def test_sigterm_counts_the_audio_of_a_worker_that_does_not_stop_in_time(launch_daemon, station, long_mp3):
    daemon, subscriber = launch_daemon("fm=" + station.add_route("/fm", Broadcast([long_mp3], 120)))
    subscriber.wait_for_event("window", end=2)
    daemon.list_workers()[0].send_signal(signal.SIGSTOP)
    assert daemon.stop() == 0
    status = wait_until(lambda: subscriber.select_events("status", state="ended"))[0]
    assert status["dropped_s"] >= pool.STOP_TIMEOUT_S and "it is counted in dropped_s" in daemon.log_path.read_text()
    audit = HistoryAudit.from_history(daemon.state_dir, "fm", time.time())
    assert audit.outage_s == pytest.approx(status["dropped_s"], abs=0.01) and audit.overlap_s == 0
