"""The reader thread of one source: queue limits, retries and suspension."""

import itertools
import queue
import threading
import time

import numpy as np
import pytest

from streamgenre.daemon.reader import SourceLost, SourceReader, Suspended
from streamgenre.settings import Source
from streamgenre.sources.base import AudioGap
from streamgenre.sources.reconnection import Backoff
from tests.support import wait_until
from tests.support.broadcast import Broadcast
from tests.support.stations import insert_icy_titles, make_response_head, respond_in_sequence


@pytest.fixture
def start_reader(exit_stack):
    def create_and_start(url, **settings):
        inbox = queue.SimpleQueue()
        reader = SourceReader(Source(location=url, stall_s=60, **settings), inbox, False, threading.Event())
        exit_stack.callback(reader.cancelled.set)
        reader.start()
        return reader, inbox

    return create_and_start


def iter_items_until_lost(inbox):
    while not isinstance(item := inbox.get(timeout=30).item, SourceLost):
        yield item


def test_full_queue_drops_audio_and_counts_it(station, mp3, monkeypatch, start_reader):
    for name, value in {"MAX_QUEUED_BLOCK_COUNT": 3, "MAX_BURST_S": 2, "MAX_ENQUEUE_TIMEOUT_S": 0.001}.items():
        monkeypatch.setattr(f"streamgenre.daemon.reader.{name}", value)
    send_more = threading.Event()

    def respond_in_two_parts(_):
        yield make_response_head() + mp3 * 3
        send_more.wait(30)
        yield mp3

    reader, inbox = start_reader(station.add_route("/live", respond_in_two_parts))
    wait_until(lambda: reader._dropped_s > 23)
    assert inbox.qsize() == 5
    reader.queue_limiter.release(50)
    send_more.set()
    durations_s = [
        item.duration_s if isinstance(item, AudioGap) else len(item) / 16000 for item in iter_items_until_lost(inbox)
    ]
    assert sum(durations_s) == pytest.approx(40, abs=0.3)


def test_two_minute_burst_is_fully_queued_without_a_consumer(station, long_mp3, start_reader):
    body = insert_icy_titles(long_mp3, 16000, {100: b"Late"})
    _, inbox = start_reader(
        station.add_route("/live", make_response_head(icy_metaint=16000) + body),
        user_agent="A/1",
        headers={"X-Key": "k"},
    )
    items = list(iter_items_until_lost(inbox))
    assert sum(len(item) for item in items if isinstance(item, np.ndarray)) / 16000 == pytest.approx(120, abs=0.1)
    assert station.requests[0][1].items() >= {"user-agent": "A/1", "x-key": "k"}.items()


def test_retry_after_delays_the_next_attempt(station, mp3, start_reader):
    _, inbox = start_reader(
        station.add_route(
            "/live",
            respond_in_sequence(make_response_head("HTTP/1.0 429 Busy", Retry_After=2), make_response_head() + mp3),
        )
    )
    refusal = inbox.get(timeout=30)
    while isinstance((queued_item := inbox.get(timeout=30)).item, SourceLost):
        assert "429" in queued_item.item.cause
    assert queued_item.arrival_time - refusal.arrival_time > 1.9


def compute_attempt_times(backoff, start, outage_s):
    times = [start]
    while times[-1] < start + outage_s:
        times.append(times[-1] + backoff.compute_retry_delay_s(times[-1], times[-1], has_decoded_audio=False))
    return np.array(times) - start


def test_backoff_grows_during_a_long_outage():
    backoff = Backoff(is_remote=True)
    times = compute_attempt_times(backoff, 0, 3600)
    assert len(times) < 85 and np.diff(times).max() == pytest.approx(60) and np.diff(times[times < 20]).max() <= 4
    assert (
        backoff.compute_retry_delay_s(4000, 4100, has_decoded_audio=True) == 0.25
        and compute_attempt_times(backoff, 4100, 3)[1] <= 0.5
    )
    assert np.diff(compute_attempt_times(Backoff(is_remote=False), 0, 3600)).max() == 4


def test_a_suspended_reader_disconnects_until_it_is_resumed(station, long_mp3, start_reader, monkeypatch):
    monkeypatch.setattr("streamgenre.daemon.reader.MAX_RESUME_JITTER_S", 0)
    reader, inbox = start_reader(station.add_route("/live", Broadcast([long_mp3], 120, burst_s=3)))
    wait_until(lambda: reader.is_suspendable)
    reader.suspend()
    while not isinstance(item := inbox.get(timeout=30).item, Suspended):
        assert isinstance(item, np.ndarray)
    with pytest.raises(queue.Empty):
        inbox.get(timeout=0.5)
    assert reader.describe_stall(grace_s=-1000) is None and station.connection_count == 1
    reader.resume()
    assert isinstance(inbox.get(timeout=30).item, np.ndarray) and station.connection_count == 2


def create_reader_with_recorded_waits(monkeypatch, max_wait_count):
    """Return a reader that records its waits instead of sleeping, and is cancelled after `max_wait_count` of them."""
    reader = SourceReader(Source(location="http://127.0.0.1/live"), queue.SimpleQueue(), False, threading.Event())
    waits_s = []

    def record_wait(timeout_s):
        if timeout_s:
            waits_s.append(timeout_s)
        if len(waits_s) == max_wait_count:
            reader.cancelled.set()

    monkeypatch.setattr(reader.cancelled, "wait", record_wait)
    return reader, waits_s


def test_cpu_intensive_attempts_are_retried_later(monkeypatch):
    reader, waits_s = create_reader_with_recorded_waits(monkeypatch, 3)
    monkeypatch.setattr(reader, "_read_once", lambda: "not audio")
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.6).__next__)
    reader.run()
    assert waits_s[0] < 1 and waits_s[1:] == pytest.approx([20, 20], abs=2)


def test_a_server_far_ahead_of_real_time_is_throttled(monkeypatch):
    reader, waits_s = create_reader_with_recorded_waits(monkeypatch, None)
    for _ in range(700):
        reader._forward_item(np.zeros(16000, np.float32))
        reader.queue_limiter.release(1)
    assert 80 < len(waits_s) <= 100 and set(waits_s) == {0.5}
