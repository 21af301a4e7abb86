"""Measures the daemon's capacity for streams of mixed codecs with ICY titles, then runs it at twice that load."""

import itertools
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import psutil
import zmq

from benchmarks.common import BenchmarkContext, ResourceUsage, count_worker_exits, print_result, read_cpu_time
from streamgenre.daemon.source_processor import SUSPENDED_DETAIL
from streamgenre.parallel import get_cpu_count
from tests.support.audit import HistoryAudit
from tests.support.daemon import Daemon, Subscriber
from tests.support.icecast import Icecast

CODECS = {"mp3": ("mp3", "audio/mpeg"), "aac": ("adts", "audio/aac"), "opus": ("ogg", "application/ogg")}
"""Maps a file suffix to its FFmpeg muxer and content type."""
PROGRAMME_DURATION_S = 600
TITLE_INTERVAL_S = 20.0
INITIAL_STREAMS_PER_CORE = 150
RAMP_FACTOR = 1.25
RAMP_STEP_S = 12.0
MIN_LABELLED_SHARE = 0.9
WARM_UP_S = 30.0
MEASUREMENT_DURATION_S = 90.0
RECOVERY_TIMEOUT_S = 45.0
THROTTLE_INTERVAL_S = 0.02


@contextmanager
def _run_periodically(function: Callable[[], None], interval_s: float) -> Iterator[None]:
    stopped = threading.Event()

    def run_loop() -> None:
        while not stopped.wait(interval_s):
            function()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


class CpuThrottle:
    """Limits a daemon's first worker to `cpu_share` of a core with SIGSTOP and SIGCONT, once it has started up."""

    def __init__(self, daemon: Daemon, cpu_share: float) -> None:
        self._worker = daemon.list_workers()[0]
        self._cpu_share = cpu_share
        self._throttled_until = time.monotonic()
        self._cpu_s = read_cpu_time(self._worker)

    def enforce_limit(self) -> None:
        with suppress(psutil.NoSuchProcess):
            cpu_s = read_cpu_time(self._worker)
            now = time.monotonic()
            self._throttled_until = max(self._throttled_until, now - 1) + (cpu_s - self._cpu_s) / self._cpu_share
            self._cpu_s = cpu_s
            self._worker.send_signal(signal.SIGSTOP if self._throttled_until > now else signal.SIGCONT)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._worker.resume()


class LoadTest:
    """A running daemon whose number of streams can be changed. `stack` stops it."""

    def __init__(self, stack: ExitStack, context: BenchmarkContext, urls: Sequence[str], stream_count: int) -> None:
        directory = context.scratch_directory / str(stream_count)
        directory.mkdir()
        self._urls = urls
        self._config_path = directory / "config.toml"
        self._write_config(stream_count)
        self.peak_memory_mb = 0.0
        worker_options = ["--workers", 1] if context.cpu_share else []
        self.daemon = Daemon(directory, "--config", self._config_path, *worker_options, page=True)
        self.status_subscriber = stack.enter_context(closing(Subscriber(self.daemon.endpoint, b"status/")))
        self._window_socket = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._window_socket.rcvhwm = self._window_socket.linger = 0
        self._window_socket.subscribe(b"window/")
        self._window_socket.connect(self.daemon.endpoint)
        stack.callback(self.daemon.start().stop)
        self.status_subscriber.wait_for_event("status", state="live")
        if context.cpu_share:
            throttle = stack.enter_context(closing(CpuThrottle(self.daemon, context.cpu_share)))
            stack.enter_context(_run_periodically(throttle.enforce_limit, THROTTLE_INTERVAL_S))

    def _write_config(self, stream_count: int) -> None:
        sources = zip(range(stream_count), itertools.cycle(self._urls))
        tables = [f'[[sources]]\nname = "s{index}"\nlocation = "{url}"\n' for index, url in sources]
        self._config_path.write_text("".join(tables))

    def set_stream_count(self, stream_count: int) -> None:
        self._write_config(stream_count)
        self.daemon.process.send_signal(signal.SIGHUP)

    def measure_throughput(self, duration_s: float) -> float:
        """Return the seconds of audio labelled per second, which is the rate of window events."""
        start_time = time.monotonic()
        window_count = 0
        while time.monotonic() < start_time + duration_s:
            time.sleep(0.5)
            self.peak_memory_mb = max(self.peak_memory_mb, ResourceUsage.from_pid(self.daemon.process.pid).memory_mb)
            with suppress(zmq.Again):
                while self._window_socket.recv_multipart(zmq.NOBLOCK):
                    window_count += 1
        return window_count / (time.monotonic() - start_time)

    def get_health(self) -> str:
        return "{} {}".format(*self.daemon.http_get("/healthz"))

    def is_recovered(self, stream_count: int) -> bool:
        statuses = {status["source"]: status for status in self.status_subscriber.select_events("status")}
        return all(statuses[f"s{index}"]["detail"] != SUSPENDED_DETAIL for index in range(stream_count))


def _measure_capacity(context: BenchmarkContext, urls: Sequence[str]) -> float:
    """Add streams until throughput is below `MIN_LABELLED_SHARE` of the load, and return its maximum."""
    stream_count = round(INITIAL_STREAMS_PER_CORE * (context.cpu_share or get_cpu_count()))
    throughputs = []
    with ExitStack() as stack:
        test = LoadTest(stack, context, urls, stream_count)
        test.measure_throughput(RAMP_STEP_S / 2)
        while True:
            throughputs.append(test.measure_throughput(RAMP_STEP_S))
            print_result(f"{stream_count} streams: audio labelled per second", f"{throughputs[-1]:.1f} s")
            if throughputs[-1] < MIN_LABELLED_SHARE * stream_count:
                break
            stream_count = round(stream_count * RAMP_FACTOR)
            test.set_stream_count(stream_count)
        print_result("capacity, and peak memory", f"{max(throughputs):.0f} streams, {test.peak_memory_mb:.0f} MB")
    return max(throughputs)


def _measure_overload(context: BenchmarkContext, urls: Sequence[str], capacity: float) -> None:
    stream_count = round(2 * capacity)
    with ExitStack() as stack:
        test = LoadTest(stack, context, urls, stream_count)
        initial_throughput = test.measure_throughput(WARM_UP_S)
        initial_memory_mb, test.peak_memory_mb = test.peak_memory_mb, 0.0
        throughput = test.measure_throughput(MEASUREMENT_DURATION_S)
        print_result(f"{stream_count} streams: labelled, as a share of capacity", f"{throughput / capacity:.0%}")
        print_result(f"  during the first {WARM_UP_S:.0f} s", f"{initial_throughput / capacity:.0%}")
        print_result(
            "  peak memory: during that time, afterwards", f"{initial_memory_mb:.0f} MB, {test.peak_memory_mb:.0f} MB"
        )
        print_result("  /healthz", test.get_health())
        test.set_stream_count(stream_count // 4)
        start_time = time.monotonic()
        while not test.is_recovered(stream_count // 4) and time.monotonic() < start_time + RECOVERY_TIMEOUT_S:
            test.measure_throughput(1)
        recovery_state = "recovered" if test.is_recovered(stream_count // 4) else "not recovered"
        print_result("at half of capacity", f"{recovery_state} after {time.monotonic() - start_time:.0f} s")
        test.measure_throughput(2)
        print_result("  /healthz", test.get_health())
    _print_totals(test)


def _print_totals(test: LoadTest) -> None:
    """Compare the final counters with the history, and the history with the time for which each source ran."""
    first_statuses = {
        status["source"]: status for status in reversed(test.status_subscriber.select_events("status", state="live"))
    }
    last_statuses = {status["source"]: status for status in test.status_subscriber.select_events("status")}
    audits = {name: HistoryAudit.from_history(test.daemon.state_dir, name, time.time()) for name in first_statuses}
    totals = [sum(status[key] for status in last_statuses.values()) for key in ("audio_s", "dropped_s", "outage_s")]
    print_result("totals: audio_s, dropped_s, outage_s", "{:.0f} s, {:.0f} s, {:.0f} s".format(*totals))
    audio_s, outage_s, overlap_s, _ = np.sum(list(audits.values()), axis=0)
    print_result("  in the history: audio, outages, overlap", f"{audio_s:.0f} s, {outage_s:.0f} s, {overlap_s:.1f} s")
    excess_s = [audits[name].total_s - last_statuses[name]["since"] + first_statuses[name]["since"] for name in audits]
    print_result(
        "  a stream's history minus its run time (includes bursts)", f"{min(excess_s):.1f} to {max(excess_s):.1f} s"
    )
    shares = [audit.audio_s / audit.total_s for audit in audits.values()]
    print_result(
        "  a stream's labelled share: 5%, median, 95%",
        "{:.0%}, {:.0%}, {:.0%}".format(*np.percentile(shares, [5, 50, 95])),
    )
    log_text = test.daemon.log_path.read_text()
    print_result(
        "  log lines: overload, worker exit",
        f"{log_text.count('overload')}, {count_worker_exits(log_text)}",
    )
    loss_details = {
        (status["source"], status["since"]): status["detail"]
        for status in test.status_subscriber.select_events("status", state="lost")
    }
    print_result("  lost streams, by cause", str(dict(Counter(loss_details.values())) or 0))


def main(context: BenchmarkContext) -> None:
    with ExitStack() as stack:
        icecast = stack.enter_context(closing(Icecast()))
        urls = [
            icecast.start_source(
                f"live.{suffix}", context.make_audio_file(suffix, PROGRAMME_DURATION_S), *CODECS[suffix]
            )
            for suffix in CODECS
        ]
        title_numbers = itertools.count()

        def change_titles() -> None:
            for mount in ("live.mp3", "live.aac"):
                icecast.set_title(mount, f"Artist - Song {next(title_numbers)}")

        change_titles()
        stack.enter_context(_run_periodically(change_titles, TITLE_INTERVAL_S))
        _measure_overload(context, urls, _measure_capacity(context, urls))
