"""Live streams from a loopback Icecast, with history and excerpts enabled and one server-sent events client."""

import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import av
import numpy as np

from benchmarks.common import BenchmarkContext, ResourceUsage, print_result
from tests.support import COMMAND, wait_until
from tests.support.daemon import Daemon, Subscriber
from tests.support.icecast import Icecast
from tests.support.stations import StationServer, make_response_head

MOUNT_COUNT = 4
PROBE_COUNT = 4
STARTUP_TIMEOUT_S = 90
WARM_UP_S = 20
PROGRAMME_DURATION_S = 1200
MAX_LATENCY_MS = 500
MP3_FRAME_S = 1152 / 44100
SSE_CLIENT_COMMAND = [
    sys.executable,
    "-c",
    "import sys, urllib.request\nfor _ in urllib.request.urlopen(sys.argv[1]): pass",
]


class LatencyProbe:
    """A route that records the send time of each MP3 frame. Icecast's buffering would mask the daemon's latency."""

    def __init__(self, frames: list[bytes]) -> None:
        self._frames = frames
        self._send_times: list[float] = []

    def __call__(self, _headers: object) -> Iterator[bytes]:
        yield make_response_head()
        start_time = time.monotonic()
        for index, frame in enumerate(self._frames):
            time.sleep(max(start_time + index * MP3_FRAME_S - time.monotonic(), 0))
            self._send_times.append(time.time())
            yield frame

    def compute_latencies_ms(self, subscriber: Subscriber, start_time: float) -> list[float]:
        """Return the time from last frame to arrival for each window that `subscriber` received after `start_time`."""
        return [
            1000 * (arrival_time - self._send_times[math.ceil(window["end"] / MP3_FRAME_S) - 1])
            for window, arrival_time in zip(subscriber.events, subscriber.arrival_times, strict=False)
            if arrival_time > start_time
        ]


class LoadResult(NamedTuple):
    """The daemon's resource usage under one load, and whether it lost no audio and met `MAX_LATENCY_MS`."""

    cpu_cores: float
    peak_memory_mb: float
    is_within_capacity: bool


def _measure_usage(pid: int, duration_s: int) -> tuple[float, float]:
    """Return the daemon's mean CPU usage in cores and its peak memory in MB, over `duration_s`."""
    start_time = time.monotonic()
    usages = [ResourceUsage.from_pid(pid)]
    while time.monotonic() < start_time + duration_s:
        time.sleep(2)
        usages.append(ResourceUsage.from_pid(pid))
    cpu_cores = (usages[-1].cpu_s - usages[0].cpu_s) / (time.monotonic() - start_time)
    return cpu_cores, max(usage.memory_mb for usage in usages)


def _count_live_sources(subscriber: Subscriber) -> int:
    return len({status["source"] for status in subscriber.select_events("status", state="live")})


def run_streams(context: BenchmarkContext, stream_count: int, probe_count: int, duration_s: int) -> LoadResult:
    """Measure a daemon with `stream_count` Icecast streams and `probe_count` probes, and print the results."""
    audio_path = context.make_audio_file("mp3", PROGRAMME_DURATION_S)
    with av.open(str(audio_path)) as container:
        frames = [bytes(packet) for packet in container.demux(audio=0)]
    directory = context.scratch_directory / f"{stream_count}-{probe_count}"
    directory.mkdir()
    with ExitStack() as stack:
        icecast = stack.enter_context(closing(Icecast()))
        server = stack.enter_context(closing(StationServer()))
        urls = [
            icecast.start_source(f"{index}.mp3", audio_path, start_s=53 * index)
            for index in range(min(stream_count, MOUNT_COUNT))
        ]
        probes = [LatencyProbe(frames) for _ in range(probe_count)]
        sources = [f"s{index}={urls[index % MOUNT_COUNT]}" for index in range(stream_count)]
        sources += [f"probe{index}={server.add_route(f'/{index}', probe)}" for index, probe in enumerate(probes)]
        daemon = Daemon(directory, *sources, page=True)
        topics = [b"status/", *(b"window/probe%d/" % index for index in range(probe_count))]
        status_subscriber, *window_subscribers = (
            stack.enter_context(closing(Subscriber(daemon.endpoint, topic))) for topic in topics
        )
        stack.callback(daemon.start().stop)
        wait_until(lambda: _count_live_sources(status_subscriber) == len(sources), STARTUP_TIMEOUT_S)
        sse_client = stack.enter_context(subprocess.Popen([*SSE_CLIENT_COMMAND, f"http://{daemon.http}/api/events"]))
        stack.callback(sse_client.kill)
        time.sleep(WARM_UP_S)
        start_time = time.time()
        cpu_cores, peak_memory_mb = _measure_usage(daemon.process.pid, duration_s)
        latencies_ms = [
            latency_ms
            for probe, subscriber in zip(probes, window_subscribers, strict=True)
            for latency_ms in probe.compute_latencies_ms(subscriber, start_time)
        ]
        last_statuses = {status["source"]: status for status in status_subscriber.select_events("status")}
        shutdown_start_time = time.monotonic()
        daemon.stop()
        shutdown_s = time.monotonic() - shutdown_start_time
    lost_s = sum(status["dropped_s"] + status["outage_s"] for status in last_statuses.values())
    loss_counts = Counter(status["detail"] for status in status_subscriber.select_events("status", state="lost"))
    print_result(
        f"{stream_count} streams and {probe_count} probes for {duration_s} s",
        f"{cpu_cores:.2%} of a core, {peak_memory_mb:.0f} MB, shutdown in {shutdown_s:.2f} s",
    )
    print_result("  audio lost, `lost` statuses by cause", f"{lost_s:.1f} s, {dict(loss_counts) or 0}")
    is_within_capacity = not (lost_s or loss_counts)
    if latencies_ms:
        median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
        print_result("  window latency: median, 99th percentile", f"{median_ms:.0f} ms, {p99_ms:.0f} ms")
        is_within_capacity = is_within_capacity and p99_ms < MAX_LATENCY_MS
    return LoadResult(cpu_cores, peak_memory_mb, is_within_capacity)


def main(context: BenchmarkContext) -> None:
    run_streams(context, 1, 0, 40)
    run_streams(context, 0, 1, 60)
    result_at_100 = run_streams(context, 100, 0, 90)
    result_at_300 = run_streams(context, 300, 0, 90)
    label_cost = context.measure_command([*COMMAND, "label", context.make_audio_file("mp3", 3600)], run_count=3)
    live_ms = 1000 * result_at_300.cpu_cores / 300
    label_ms = 1000 * label_cost.cpu_s / 3600
    stream_memory_mb = (result_at_300.peak_memory_mb - result_at_100.peak_memory_mb) / 200
    print_result("CPU per second of audio: at 300 streams, in `label`", f"{live_ms:.2f} ms, {label_ms:.2f} ms")
    print_result("  ratio", f"{live_ms / label_ms:.2f}")
    print_result("memory per additional stream", f"{stream_memory_mb:.2f} MB")
    run_streams(context, 600, PROBE_COUNT, 600)
