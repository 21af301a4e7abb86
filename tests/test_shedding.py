"""The load shedder, against a model of a worker in which decoding has priority over analysis for the CPU."""

from itertools import pairwise

import numpy as np
import pytest

from streamgenre.daemon.overload import UPDATE_INTERVAL_S, LoadShedder


class FakeStream:
    def __init__(self, worker):
        self.is_suspended = False
        self.connected_s = 0
        self.change_times = []
        self._worker = worker

    def suspend(self):
        self.is_suspended = True
        self.change_times.append(self._worker.now)

    def resume(self):
        self.is_suspended = False
        self.change_times.append(self._worker.now)
        self._worker.backlog_s += self._worker.burst_s


class WorkerModel:
    """`capacity` is the stream count that saturates the CPU, of which decoding takes `decode_share`."""

    def __init__(self, stream_count, capacity, burst_s=4, decode_share=0.4):
        self.capacity = capacity
        self.burst_s = burst_s
        self.decode_share = decode_share
        self.streams = [FakeStream(self) for _ in range(stream_count)]
        self.shedder = LoadShedder()
        self.backlog_s = self.max_backlog_s = stream_count * burst_s
        self.now = 0
        self._labelled_s = 0

    def simulate_seconds(self, duration_s):
        """Return the seconds of audio labelled per second."""
        total_s = 0
        for _ in range(duration_s):
            self.now += 1
            connected = [stream for stream in self.streams if not stream.is_suspended]
            for stream in connected:
                stream.connected_s += 1
            analysis_rate = max(self.capacity - self.decode_share * len(connected), 0) / (1 - self.decode_share)
            labelled_s = min(analysis_rate, self.backlog_s + len(connected))
            self.backlog_s += len(connected) - labelled_s
            self.max_backlog_s = max(self.max_backlog_s, self.backlog_s)
            total_s += labelled_s
            self._labelled_s += labelled_s
            if self.now % UPDATE_INTERVAL_S == 0:
                self.shedder.update_streams(self.streams, self.backlog_s, self._labelled_s, self.now)
                self._labelled_s = 0
        return total_s / duration_s


@pytest.mark.parametrize("decode_share", [0.1, 0.5])
@pytest.mark.parametrize(("stream_count", "capacity"), [(8, 4), (400, 200), (240, 200), (500, 100)])
def test_overload_is_shed_fairly_in_long_runs_with_a_bounded_backlog(stream_count, capacity, decode_share):
    worker = WorkerModel(stream_count, capacity, decode_share=decode_share)
    worker.simulate_seconds(30)
    assert worker.simulate_seconds(1200) > 0.9 * capacity and worker.shedder.is_shedding
    assert worker.max_backlog_s < 20 * stream_count
    connected_s = [stream.connected_s for stream in worker.streams]
    assert min(connected_s) > 0.7 * np.mean(connected_s)
    run_lengths_s = [end - start for stream in worker.streams for start, end in pairwise(stream.change_times)]
    assert np.median(run_lengths_s) > 30


def test_all_streams_are_resumed_when_the_load_falls(caplog):
    worker = WorkerModel(400, 200)
    worker.simulate_seconds(200)
    worker.capacity = 500
    worker.simulate_seconds(30)
    assert not worker.shedder.is_shedding and not any(stream.is_suspended for stream in worker.streams)
    assert [message.split(":")[0] for message in caplog.messages] == ["overloaded"] * 4 + ["recovered from overload"]


def test_a_backlog_that_shrinks_by_itself_suspends_nothing():
    worker = WorkerModel(180, 200, burst_s=12)
    worker.simulate_seconds(90)
    worker.backlog_s += 20 * 180  # The process was paused.
    worker.simulate_seconds(200)
    assert not any(stream.change_times for stream in worker.streams)


def test_the_last_connected_stream_is_never_suspended():
    worker = WorkerModel(3, 0.1)
    worker.simulate_seconds(60)
    assert sum(not stream.is_suspended for stream in worker.streams) == 1
