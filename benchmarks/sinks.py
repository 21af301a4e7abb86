"""The main loop's CPU time in healthy and in unreachable sinks, and the replay throughput of subscribers."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import zmq

import streamgenre
from benchmarks.common import BenchmarkContext, print_result
from streamgenre.daemon.dispatcher import EventDispatcher
from streamgenre.events import AnyEvent, Segment, Status, Window
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import AlertSettings, Config, MqttSettings, Source
from streamgenre.sinks.base import DaemonHealth
from tests.support import COMMAND, find_free_port
from tests.support.mosquitto import Mosquitto
from tests.support.webhook import Webhook

SOURCES = tuple(Source(name=f"radio{index}", location="-") for index in range(1000))
SIMULATED_DURATION_S = 60
REPLAYED_EVENT_COUNT = 20_000
_LABEL_FIELDS: dict[str, Any] = {
    "kind": "music",
    "genres": ["jazz"],
    "scores": {f"genre{index}": 0.5 for index in range(24)},
}


def _make_events(elapsed_s: int) -> list[AnyEvent]:
    """Return one second's events.

    Each source has a window every second, a status every 5 s and a segment every minute. One source in ten is `lost`.
    """
    events: list[AnyEvent] = []
    for index, source in enumerate(SOURCES):
        events.append(Window(source=source.name, start=0, end=elapsed_s, level_db=-20, **_LABEL_FIELDS))
        if (elapsed_s + index) % 5 == 0:
            confidence = elapsed_s / SIMULATED_DURATION_S
            events.append(Status(source=source.name, state="live" if index % 10 else "lost", confidence=confidence))
        if (elapsed_s + index) % 60 == 0:
            events.append(Segment(source=source.name, start=0, end=elapsed_s, model="m", **_LABEL_FIELDS))
    return events


def _measure_dispatcher(context: BenchmarkContext, name: str, **settings: Any) -> None:
    """Print the main thread's CPU time per second of events, with the sinks that `settings` enable."""
    config = Config(sources=SOURCES, bind="tcp://127.0.0.1:0", http="off", **settings)
    state_directory = context.scratch_directory / name
    state_directory.mkdir()
    cpu_times_ms = []
    with (
        closing(HistoryWriter(state_directory)) as writer,
        EventDispatcher(config, ["jazz"], state_directory, writer) as dispatcher,
    ):
        for elapsed_s in range(SIMULATED_DURATION_S):
            events = _make_events(elapsed_s)
            time.sleep(0.05)
            start_cpu_s = time.thread_time()
            dispatcher.publish_events([*events, *dispatcher.pop_due_alerts()])
            dispatcher.update_health(DaemonHealth())
            cpu_times_ms.append(1000 * (time.thread_time() - start_cpu_s))
    mean_ms = sum(cpu_times_ms) / SIMULATED_DURATION_S
    print_result(name, f"{mean_ms:.0f} ms per second; maximum {max(cpu_times_ms):.0f} ms")


def _populate_history(writer: HistoryWriter) -> None:
    for seq in range(1, REPLAYED_EVENT_COUNT + 1):
        fields = {"start": 0, "end": 1, "start_time": seq, "end_time": seq + 1, **_LABEL_FIELDS}
        writer.add_event(Segment(source="old", seq=seq, daemon=writer.daemon_id, model="m", **fields))
    writer.set_counter("segment/old/", REPLAYED_EVENT_COUNT)
    writer.commit()


@contextmanager
def _serve_history(state_directory: Path) -> Iterator[str]:
    """Serve statuses and replay requests from a thread, with no audio analysis, and yield the ZeroMQ endpoint."""
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    stopped = threading.Event()

    def run_server() -> None:
        config = Config(sources=SOURCES, bind=endpoint, http="off")
        with closing(HistoryWriter(state_directory)) as writer:
            _populate_history(writer)
            with EventDispatcher(config, ["jazz"], state_directory, writer) as dispatcher:
                fields = {"state": "live", "daemon": writer.daemon_id, "replay": dispatcher.replay_endpoint}
                while not stopped.is_set():
                    ready_sockets = dict(zmq.zmq_poll([(socket, zmq.POLLIN) for socket in dispatcher.sockets], 50))
                    if dispatcher.serve_sockets(ready_sockets):
                        dispatcher.publish_events(
                            [Status(source=source.name, time=time.time(), **fields) for source in SOURCES]
                        )

    thread = threading.Thread(target=run_server)
    thread.start()
    try:
        streamgenre.now(endpoint, timeout_s=60)
        yield endpoint
    finally:
        stopped.set()
        thread.join()


def _replay_segments(endpoint: str, cursor_path: Path | None = None) -> None:
    with streamgenre.subscribe(endpoint, types="segment", from_start=True, cursor=cursor_path) as events:
        list(islice(events, REPLAYED_EVENT_COUNT))


async def _replay_segments_async(endpoint: str) -> None:
    async with streamgenre.subscribe(endpoint, types="segment", from_start=True) as events:
        for _ in range(REPLAYED_EVENT_COUNT):
            await anext(events)


def main(context: BenchmarkContext) -> None:
    print(f"The main loop's CPU time in the sinks, with {len(SOURCES)} sources")
    _measure_dispatcher(context, "ZeroMQ alone")
    with closing(Mosquitto()) as broker, closing(Webhook()) as webhook:
        settings = {"mqtt": MqttSettings(url=broker.url), "alerts": (AlertSettings(after_s=0, notify=(webhook.url,)),)}
        _measure_dispatcher(context, "with MQTT and a webhook", **settings)
        broker.stop()
        webhook.responses_enabled.clear()
        _measure_dispatcher(context, "with the broker stopped and the webhook unresponsive", **settings)
    with _serve_history(context.scratch_directory) as endpoint:
        cost = context.measure_command([*COMMAND, "now", endpoint])
        print_result(f"streamgenre now, {len(SOURCES)} sources", f"{cost.wall_s:.2f} s")
        for name, replay_segments in {
            "for": lambda: _replay_segments(endpoint),
            "for, with a cursor": lambda: _replay_segments(endpoint, context.scratch_directory / "cursor"),
            "async for": lambda: asyncio.run(_replay_segments_async(endpoint)),
        }.items():
            start_cpu_s = time.process_time()
            replay_segments()
            throughput = REPLAYED_EVENT_COUNT / (time.process_time() - start_cpu_s)
            print_result(f"replay by {name}", f"{throughput:,.0f} events per CPU second")
