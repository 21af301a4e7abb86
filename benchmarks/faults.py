"""Fault injection, with the history checked against the audio that each station sent.

About 12,000 faults are simulated. Another 1,000 are injected into 40 streams on real sockets, while a subscriber
repeatedly disconnects and resumes from its cursor.
"""

import itertools
import logging
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import streamgenre
from benchmarks.common import BenchmarkContext, count_worker_exits, print_result
from streamgenre.daemon.source_processor import HEARTBEAT_INTERVAL_S
from streamgenre.history.query import Query, query_spans
from tests.support import run_ffmpeg, synthesis, wait_until
from tests.support.audit import HistoryAudit
from tests.support.broadcast import Broadcast, SteppedClock, count_covered_seconds
from tests.support.daemon import Daemon, Subscriber
from tests.support.simulation import ROUNDING_S, Simulation, SimulationResult
from tests.support.stations import StationServer

STREAM_COUNT = 40
INJECTED_FAULT_COUNT = 1000
SIMULATION_COUNT = 400
FAULTS_PER_SIMULATION = 30
WINDOW_TIMEOUT_S = 90
PROGRAMME_DURATION_S = 150
BURST_DURATIONS_S = (0, 0, 4, 4, 15, 30, 60, 120)
FORMATS = (("mp3", "-ar", 44100), ("mp3", "-ar", 32000, "-ac", 1), ("adts", "-ar", 48000))
STREAM_FAULTS = ("down", "down", "stall", "garbage", "format")
GLOBAL_FAULTS = ("clock step", "worker kill", "restart", "clock step", "server restart", "kill -9")
RESTART_TOLERANCE_S = 3.0
"""The uncertainty of the times at which one run of the daemon starts and stops monitoring."""


def _format_counts(counts: Counter[str]) -> str:
    return f"{counts.total()}: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())


class FaultInjectionTest:
    """A real daemon and its stations on loopback, with the threads that inject faults into them."""

    def __init__(self, context: BenchmarkContext) -> None:
        directory = context.scratch_directory
        tracks = synthesis.make_music(60), synthesis.make_speech(30), synthesis.make_piano(60)
        input_options = ["-i", synthesis.write_audio(directory / "programme.wav", *tracks), "-ac", 2, "-b:a", "64k"]
        encodings = [run_ffmpeg(*input_options, *options, "-f", muxer, "-") for muxer, *options in FORMATS]
        self._broadcasts = {
            f"s{index}": Broadcast(encodings, PROGRAMME_DURATION_S, burst_s)
            for index, burst_s in zip(range(STREAM_COUNT), itertools.cycle(BURST_DURATIONS_S))
        }
        self._server = StationServer()
        self._clock = SteppedClock(directory)
        sources = [
            f"{name}={self._server.add_route(f'/{name}', broadcast)}" for name, broadcast in self._broadcasts.items()
        ]
        self._daemon = Daemon(directory, *sources, env=self._clock.env)
        self._live_subscriber = Subscriber(self._daemon.endpoint)
        self._cursor_path = directory / "cursor"
        self._fault_counts: Counter[str] = Counter()
        self._recovery_times_s: dict[str, list[float]] = defaultdict(list)
        self._received_segments: list[tuple[str, int]] = []
        """The source and sequence number of each segment that the subscriber with a cursor received."""
        self._monitored_intervals: list[tuple[float, float]] = []
        self._monitoring_start_time = 0.0
        self._global_fault_end_time = 0.0
        self._stopped = threading.Event()

    @property
    def _is_injecting(self) -> bool:
        return self._fault_counts.total() < INJECTED_FAULT_COUNT and not self._stopped.is_set()

    def run(self) -> None:
        self._start_daemon()
        with ThreadPoolExecutor(STREAM_COUNT + 2) as executor:
            try:
                stream_futures = [executor.submit(self._inject_stream_faults, name) for name in self._broadcasts]
                global_future = executor.submit(self._inject_global_faults)
                subscriber_future = executor.submit(self._subscribe_intermittently)
                for future in [global_future, subscriber_future, *stream_futures]:
                    future.result()
                self._drain_and_stop()
            finally:
                self._stopped.set()
                self._daemon.stop()

    def _start_daemon(self) -> None:
        start_index = len(self._live_subscriber.events)
        self._daemon.start()
        self._live_subscriber.wait_for_event("status", start_index, state="live")
        self._monitoring_start_time = time.monotonic()

    def _stop_daemon(self, signal_number: signal.Signals) -> int:
        self._monitored_intervals.append((self._monitoring_start_time, time.monotonic()))
        return self._daemon.stop(signal_number)

    def _inject_stream_faults(self, name: str) -> None:
        broadcast = self._broadcasts[name]
        rng = random.Random(name)
        self._wait_for_window(name, 0)
        while self._is_injecting:
            fault = rng.choice(STREAM_FAULTS)
            self._fault_counts[fault] += 1
            if fault == "format":
                broadcast.format_index = (broadcast.format_index + rng.randint(1, 2)) % len(FORMATS)
            else:
                broadcast.fault = fault
                if fault == "down":
                    broadcast.close_connections()
                time.sleep(rng.choice([0.2, 0.5, 1, 2, 9]))
                broadcast.fault = None
            self._measure_recovery(name, fault)
            time.sleep(rng.uniform(0, 2))

    def _wait_for_window(self, name: str, start_index: int) -> float:
        """Return the arrival time of the first window of source `name` at or after event `start_index`."""
        subscriber = self._live_subscriber
        window = wait_until(lambda: subscriber.select_events("window", start_index, source=name), WINDOW_TIMEOUT_S)[0]
        return subscriber.arrival_times[subscriber.events.index(window, start_index)]

    def _measure_recovery(self, name: str, fault: str) -> None:
        """Record the time to the next window from the end of `fault`, or of a global fault that ended later."""
        fault_end_time = time.time()
        arrival_time = self._wait_for_window(name, len(self._live_subscriber.events))
        if self._global_fault_end_time < arrival_time:
            fault_end_time = max(fault_end_time, self._global_fault_end_time)
        self._recovery_times_s[fault].append(arrival_time - fault_end_time)

    def _inject_global_faults(self) -> None:
        rng = random.Random(0)
        clock_steps_s = itertools.cycle([-3600, 3600, 10, -10])
        for fault in itertools.cycle(GLOBAL_FAULTS):
            time.sleep(rng.uniform(5, 10))
            if not self._is_injecting:
                return
            exit_status = self._daemon.process.poll()
            assert exit_status is None, f"the daemon exited unexpectedly with status {exit_status}"
            self._fault_counts[fault] += 1
            if fault == "clock step":
                self._clock.step_by(next(clock_steps_s))
                continue
            if fault == "worker kill":
                rng.choice(self._daemon.list_workers()).kill()
            elif fault == "server restart":
                self._restart_server(rng.uniform(0.5, 5))
            else:
                self._stop_daemon(signal.SIGKILL if fault == "kill -9" else signal.SIGTERM)
                self._start_daemon()
            self._global_fault_end_time = time.time()

    def _restart_server(self, downtime_s: float) -> None:
        self._server.close()
        for broadcast in self._broadcasts.values():
            broadcast.close_connections()
        time.sleep(downtime_s)
        routes = self._server.routes
        self._server = StationServer(port=self._server.port)
        self._server.routes = routes

    def _subscribe_intermittently(self) -> None:
        rng = random.Random(1)
        while self._is_injecting:
            time.sleep(rng.uniform(0, 8))
            self._receive_segments(rng.randint(1, 80))

    def _receive_segments(self, max_count: int | None) -> None:
        """Resume from the cursor, and receive segments until `max_count` or the subscription's timeout."""
        with streamgenre.subscribe(
            self._daemon.endpoint, types="segment", cursor=self._cursor_path, from_start=True, timeout_s=3
        ) as events:
            self._received_segments += [(event.source, event.seq) for event in itertools.islice(events, max_count)]

    def _drain_and_stop(self) -> None:
        """Disconnect all streams, receive the remaining segments, and stop the daemon."""
        for broadcast in self._broadcasts.values():
            broadcast.fault = "down"
            broadcast.close_connections()
        time.sleep(3)
        self._receive_segments(None)
        assert self._stop_daemon(signal.SIGTERM) == 0

    def print_delivery_results(self) -> None:
        log_text = self._daemon.log_path.read_text()
        stored = {(span.source, span.seq) for span in query_spans(self._daemon.state_dir, Query()) if span.seq}
        published = {(event["source"], event["seq"]) for event in self._live_subscriber.select_events("segment")}
        received = self._received_segments
        missed_count = len((published | stored) - set(received))
        duplicate_count = len(received) - len(set(received))
        crash_count = count_worker_exits(log_text) - self._fault_counts["worker kill"]
        print_result("faults on real sockets", _format_counts(self._fault_counts))
        print_result(
            "  maximum recovery time",
            ", ".join(f"{fault} {max(times_s):.1f} s" for fault, times_s in self._recovery_times_s.items()),
        )
        print_result(
            "  tracebacks, unexpected errors", f"{log_text.count('Traceback')}, {log_text.count('unexpected')}"
        )
        print_result("  worker crashes", str(crash_count))
        print_result("  segments: stored, published, received", f"{len(stored)}, {len(published)}, {len(received)}")
        print_result("  segments: missed, duplicated", f"{missed_count}, {duplicate_count}")

    def print_time_results(self) -> None:
        """Compare each stream's history with the time that the daemon ran, plus earlier time covered by bursts."""
        audits = []
        total_errors_s = []
        overcounted_s = []
        undercounted_s = []
        for name, broadcast in self._broadcasts.items():
            audit = HistoryAudit.from_history(self._daemon.state_dir, name, self._clock.read_time())
            audits.append(audit)
            sent_intervals = broadcast.sent_intervals
            first_sent_time = sent_intervals[0][0]
            expected_s = _count_seconds_since(first_sent_time, [*self._monitored_intervals, *sent_intervals])
            total_errors_s.append(audit.total_s - expected_s)
            overcounted_s.append(audit.audio_s - _count_seconds_since(first_sent_time, sent_intervals))
            undercounted_s.append(count_covered_seconds(sent_intervals) - audit.audio_s)
        overlap_s = sum(audit.overlap_s for audit in audits)
        future_s = max(audit.ahead_s for audit in audits)
        upper_bound_s = RESTART_TOLERANCE_S * len(self._monitored_intervals)
        lower_bound_s = -upper_bound_s - HEARTBEAT_INTERVAL_S * self._fault_counts["kill -9"]
        min_error_s, max_error_s = min(total_errors_s), max(total_errors_s)
        is_valid = max(overlap_s, future_s) < ROUNDING_S and lower_bound_s < min_error_s and max_error_s < upper_bound_s
        print_result("  overlap, time in the future", f"{overlap_s:.3f} s, {future_s:.3f} s")
        print_result(
            f"  error of a stream's total, in {count_covered_seconds(self._monitored_intervals):.0f} s",
            f"{min_error_s:+.1f} s to {max_error_s:+.1f} s",
        )
        print_result("  maximum counted as audio but not sent", f"{max(overcounted_s):.1f} s")
        print_result("  maximum sent but not counted as audio", f"{max(undercounted_s):.1f} s")
        print_result("  the rule for time", "holds" if is_valid else "IS VIOLATED")


def _count_seconds_since(start_time: float, intervals: list[tuple[float, float]]) -> float:
    """Return the duration of the union of `intervals` after `start_time`."""
    return count_covered_seconds(sorted((max(start, start_time), end) for start, end in intervals))


def _run_simulations(context: BenchmarkContext) -> None:
    logging.disable(logging.WARNING)
    results: list[SimulationResult] = []
    for seed in range(SIMULATION_COUNT):
        state_directory = context.scratch_directory / f"simulation-{seed}"
        state_directory.mkdir()
        has_irregular_bursts = seed % 5 == 4
        results.append(Simulation(seed, state_directory, has_irregular_bursts).run(FAULTS_PER_SIMULATION))
    regular_results = [result for result in results if not result.has_irregular_bursts]
    failed_seeds = [seed for seed, result in enumerate(results) if result.list_violations()]
    counted_audio_s = sum(result.audit.audio_s for result in regular_results)
    expected_audio_s = sum(result.expected_audio_s for result in regular_results)
    max_timestamp_error_s = max(result.max_timestamp_error_s for result in regular_results)
    print_result("simulated faults", _format_counts(sum((result.fault_counts for result in results), Counter())))
    print_result("  audio counted, as a share of that broadcast", f"{counted_audio_s / expected_audio_s:.2%}")
    print_result("  maximum timestamp error of a segment", f"{max_timestamp_error_s:.1f} s")
    print_result("  the rule for time", f"IS VIOLATED with seeds {failed_seeds}" if failed_seeds else "holds")


def main(context: BenchmarkContext) -> None:
    _run_simulations(context)
    test = FaultInjectionTest(context)
    test.run()
    test.print_delivery_results()
    test.print_time_results()
