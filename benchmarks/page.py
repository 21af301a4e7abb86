"""The web sink's CPU usage in the daemon's main process at 1,000 stations, with and without a browser connected."""

import random
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.common import BenchmarkContext, print_result, read_cpu_time
from streamgenre import Change, Segment, Status, Window, load_model
from streamgenre.events import AnyEvent
from streamgenre.history.import_writer import ImportWriter
from streamgenre.settings import Config, Source
from streamgenre.sinks.base import DaemonHealth
from streamgenre.web.sink import WebSink
from tests.support import find_free_port, require_program

SOURCE_NAMES = [f"station-{index}" for index in range(1000)]
WARM_UP_S = 3
MEASUREMENT_DURATION_S = 20
BATCHES_PER_SECOND = 50
TRACK_DURATION_S = 180
HISTORY_DURATION_S = 6 * 3600


def _make_past_segments(source_name: str, labels: list[str], now: float) -> list[Segment]:
    """Return one segment per track for the `HISTORY_DURATION_S` before `now`."""
    return [
        Segment(
            source=source_name,
            start=0,
            end=TRACK_DURATION_S,
            start_time=now - age_s - TRACK_DURATION_S,
            end_time=now - age_s,
            kind="music",
            genres=[random.choice(labels)],
            scores={},
            model="none",
        )
        for age_s in range(0, HISTORY_DURATION_S, TRACK_DURATION_S)
    ]


def _make_events(elapsed_s: int, labels: list[str]) -> list[AnyEvent]:
    """Return one second's events. Each source has a window every second, a status every 5 s and a change per track."""
    now = time.time()
    events: list[AnyEvent] = []
    for index, name in enumerate(SOURCE_NAMES):
        staggered_s = elapsed_s + index
        genre = labels[(index + staggered_s // TRACK_DURATION_S) % len(labels)]
        fields = {"source": name, "time": now, "kind": "music", "genres": [genre]}
        scores = {label: random.random() for label in labels}
        level_db = random.uniform(-30, -10)
        events.append(Window(start=elapsed_s, end=elapsed_s + 1, scores=scores, level_db=level_db, **fields))
        if staggered_s % 5 == 0:
            events.append(Status(state="live", confidence=0.8, title="Example artist - Track title", **fields))
        if staggered_s % TRACK_DURATION_S == 0:
            events.append(Change(start=elapsed_s, at=elapsed_s, start_time=now, confidence=0.8, **fields))
    return events


def _measure_sink(sink: WebSink, labels: list[str], duration_s: int) -> float:
    """Send events in real time for `duration_s`, and return the fraction of a core that this process used."""
    events_by_second = [_make_events(elapsed_s, labels) for elapsed_s in range(duration_s)]
    start_cpu_s = time.process_time()
    for events in events_by_second:
        sink.update_health(DaemonHealth(is_analyzing=True, genres=tuple(labels)))
        for batch_index in range(BATCHES_PER_SECOND):
            sink.send_events(events[batch_index::BATCHES_PER_SECOND])
            time.sleep(1 / BATCHES_PER_SECOND)
    return (time.process_time() - start_cpu_s) / duration_s


@contextmanager
def _open_in_browser(url: str) -> Iterator[None]:
    """Keep `url` open in Chromium, and print its load time."""
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=require_program("chromium"))) as browser,
    ):
        page = browser.new_page()
        start_time = time.perf_counter()
        page.goto(url)
        page.wait_for_selector(".block")
        print_result("page load, until the timelines are rendered", f"{time.perf_counter() - start_time:.2f} s")
        yield


def _read_descendant_cpu_time() -> float:
    return sum(map(read_cpu_time, psutil.Process().children(recursive=True)))


def main(context: BenchmarkContext) -> None:
    random.seed(0)
    labels = list(load_model().labels)
    now = time.time()
    with closing(ImportWriter(context.scratch_directory)) as writer:
        for name in SOURCE_NAMES:
            writer.add_segments(_make_past_segments(name, labels, now))
    sources = tuple(Source(name=name, location=name) for name in SOURCE_NAMES)
    config = Config(sources=sources, http=f"127.0.0.1:{find_free_port()}")
    with closing(WebSink(config, context.scratch_directory)) as sink:
        sink_share = _measure_sink(sink, labels, MEASUREMENT_DURATION_S)
        print_result(f"the sink at {len(sources):,} stations, with no browser", f"{sink_share:.1%} of a core")
        with _open_in_browser(f"http://{config.http}/?span={HISTORY_DURATION_S}"):
            _measure_sink(sink, labels, WARM_UP_S)
            start_cpu_s = _read_descendant_cpu_time()
            sink_share = _measure_sink(sink, labels, MEASUREMENT_DURATION_S)
            browser_share = (_read_descendant_cpu_time() - start_cpu_s) / MEASUREMENT_DURATION_S
            print_result("with the front page open, on 6 h timelines", f"{sink_share:.1%} of a core")
            print_result("Chromium during that time", f"{browser_share:.1%} of a core")
        for path in ("/api/sources", "/metrics"):
            start_cpu_s = time.process_time()
            with urllib.request.urlopen(f"http://{config.http}{path}") as response:
                byte_count = len(response.read())
            cpu_ms = 1000 * (time.process_time() - start_cpu_s)
            print_result(f"one request for {path}", f"{cpu_ms:.0f} ms, {byte_count / 1000:.0f} kB")
        assert sink.get_health().dropped_count == 0
