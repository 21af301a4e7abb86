"""`subscribe`, `now`, `turns`, their commands, and the ZeroMQ sink that serves them."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading
import time
from contextlib import closing

import msgpack
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

import streamgenre
from streamgenre import Alert, Change, Segment, Status, Window
from streamgenre.client.replay import Cursor, EventReplayer
from streamgenre.client.turns import TurnDetector
from streamgenre.history.writer import HistoryWriter
from streamgenre.output.lines import format_event
from streamgenre.settings import Config, Source
from streamgenre.sinks import zeromq
from streamgenre.sinks.base import DaemonHealth
from streamgenre.sinks.zeromq import ZeroMqSink
from tests.support import COMMAND, find_free_port, run_cli, run_cli_failure, wait_until
from tests.support.stations import iter_paced_chunks, make_response_head

ONE_SECOND_SEGMENTS = ("--fixed-segments", 1)


@pytest.fixture
def stream_url(station, long_mp3):
    return station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))


def receive_events(event_count, *arguments, **keywords):
    with streamgenre.subscribe(*arguments, timeout_s=40, **keywords) as events:
        return list(itertools.islice(events, event_count))


class ScriptedDaemon:
    """A real ZeroMQ sink and history, with no analysis. It publishes the statuses in `genres_by_source`."""

    def __init__(self, state_dir, genres_by_source, stored_segments):
        self.endpoint = f"tcp://127.0.0.1:{find_free_port()}"
        self._is_running = True
        self._thread = threading.Thread(
            target=self._serve_until_closed, args=[state_dir, genres_by_source, stored_segments]
        )
        self._thread.start()

    def _serve_until_closed(self, state_dir, genres_by_source, stored_segments):
        config = Config(bind=self.endpoint, sources=tuple(Source(name=name, location="-") for name in genres_by_source))
        with closing(HistoryWriter(state_dir)) as store:
            for segment in stored_segments:
                segment.daemon = store.daemon_id
                store.add_event(segment)
                store.set_counter(segment.topic, segment.seq)
            store.commit()
            with closing(ZeroMqSink(config, store)) as sink:
                sink.update_health(DaemonHealth(genres=("hip-hop", "jazz", "rock")))
                status_fields = {
                    "state": "live",
                    "kind": "music",
                    "daemon": store.daemon_id,
                    "replay": sink.replay_endpoint,
                }
                while self._is_running:
                    ready = zmq.zmq_poll([(socket, zmq.POLLIN) for socket in sink.sockets], 50)
                    if sink.serve_sockets(dict(ready)):
                        for name, genre in genres_by_source.items():
                            seqs = {"segment": store.get_counters().get(f"segment/{name}/", 0)}
                            sink.send_events(
                                [Status(source=name, genres=[genre], seqs=seqs, time=time.time(), **status_fields)]
                            )

    def close(self):
        self._is_running = False
        self._thread.join()


@pytest.fixture
def start_scripted_daemon(tmp_path, exit_stack):
    def start_daemon(genres_by_source, *stored_segments):
        return exit_stack.enter_context(closing(ScriptedDaemon(tmp_path, genres_by_source, stored_segments)))

    return start_daemon


def make_segments(source, seqs, genre="jazz"):
    now = time.time()
    fields = {"start": 0, "end": 1, "kind": "music", "genres": [genre], "scores": {}, "model": "", "time": now}
    return [Segment(source=source, seq=seq, start_time=now + seq, end_time=now + seq + 1, **fields) for seq in seqs]


@given(st.lists(st.sampled_from(["arrives", "lost", "status", "repeated", "replay fails"]), max_size=40))
def test_every_segment_is_delivered_once_and_in_order(actions):
    stored_segments, delivered, pending_failures = [], [], []

    def make_status():
        return Status(source="s", daemon="d", state="live", seqs={"segment": len(stored_segments)})

    def fetch_events(_status, _type, after):
        return pending_failures.pop() if pending_failures else stored_segments[after : after + 3]

    replayer = EventReplayer(Cursor(None), ["segment"], False, fetch_events)
    delivered += replayer.handle_event(make_status())
    for action in actions:
        fields = {"start": 0, "end": 1, "kind": "music", "genres": [], "scores": {}, "model": ""}
        stored_segments.append(Segment(source="s", daemon="d", seq=len(stored_segments) + 1, **fields))
        pending_failures[:] = [None] * (action == "replay fails" and len(stored_segments) % 3 == 0)
        events_by_action = {"lost": [], "status": [make_status()], "repeated": stored_segments[-2:] * 2}
        for event in events_by_action.get(action, stored_segments[-1:]):
            delivered += replayer.handle_event(event)
        if len(stored_segments) % 3 == 0:
            pending_failures.clear()
            delivered += replayer.handle_event(make_status())
    delivered += replayer.handle_event(make_status())
    assert [event for event in delivered if event.type == "segment"] == stored_segments


def test_late_subscriber_gets_the_status_and_a_cursor_replays_missed_segments(launch_daemon, stream_url, tmp_path):
    daemon, subscriber = launch_daemon(f"radio1={stream_url}", f"radio10={stream_url}", *ONE_SECOND_SEGMENTS)
    subscriber.wait_for_event("segment", source="radio1", seq=4)
    (status,) = receive_events(1, daemon.endpoint, sources="radio1", types="status")
    assert (status.source, status.state, status.kind) == ("radio1", "live", "music")
    subscribe_options = {"sources": "radio1", "types": "segment", "cursor": tmp_path / "cursor"}
    first_events = receive_events(2, daemon.endpoint, **subscribe_options)
    assert first_events[0].seq > 4
    subscriber.wait_for_event("segment", source="radio1", seq=first_events[-1].seq + 3)
    daemon.stop()
    daemon.start()
    later_events = receive_events(8, daemon.endpoint, **subscribe_options)
    assert [event.seq - first_events[0].seq for event in first_events + later_events] == list(range(10))
    assert {event.source for event in first_events + later_events} == {"radio1"}
    assert receive_events(1, daemon.endpoint, types="segment", from_start=True)[0].seq == 1


def test_raw_replay_request_and_malformed_requests(launch_daemon, stream_url):
    _, subscriber = launch_daemon(f"radio={stream_url}", *ONE_SECOND_SEGMENTS)
    third_segment = subscriber.wait_for_event("segment", seq=3)
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.connect(subscriber.wait_for_event("status")["replay"])
        for malformed_request in (b"", b"\xc1", b"\x91" * 3000, msgpack.packb({"source": 1})):
            socket.send(malformed_request)
            assert "error" in msgpack.unpackb(socket.recv())
        socket.send(msgpack.packb({"source": "radio", "type": "segment", "after": 2}))
        assert msgpack.unpackb(socket.recv())["events"][0] == third_segment


def test_listen_merges_two_daemons_directly_and_through_a_proxy(launch_daemon, stream_url, spawn_process):
    daemons = [launch_daemon(f"radio={stream_url}", *ONE_SECOND_SEGMENTS)[0] for _ in range(2)]
    proxy_endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    proxy_code = (
        "import sys, zmq; c = zmq.Context(); back, front = c.socket(zmq.XSUB), c.socket(zmq.XPUB);"
        "front.xpub_verbose = True; front.bind(sys.argv[1]);"
        "list(map(back.connect, sys.argv[2:])); zmq.proxy(back, front)"
    )
    endpoints = [daemon.endpoint for daemon in daemons]
    spawn_process([sys.executable, "-c", proxy_code, proxy_endpoint, *endpoints])
    for listen_endpoints in (endpoints, [proxy_endpoint]):
        options = ["--format", "jsonl", "--type", "segment", "--from-start"]
        listen_process = spawn_process([*COMMAND, "listen", *listen_endpoints, *options], stdout=subprocess.PIPE)
        seqs = {}
        while len(seqs) < 2 or min(map(len, seqs.values())) < 5:
            event = json.loads(listen_process.stdout.readline())
            seqs.setdefault(event["daemon"], []).append(event["seq"])
        assert all(daemon_seqs == list(range(1, len(daemon_seqs) + 1)) for daemon_seqs in seqs.values())
    assert len({status.daemon for status in streamgenre.now(endpoints)}) == 2


def test_curve_accepts_only_authorized_keys(launch_daemon, stream_url, tmp_path):
    (tmp_path / "clients").mkdir()
    for name in ("server", "clients/authorized", "unknown"):
        run_cli("keys", tmp_path / name)
    assert (tmp_path / "server.key_secret").stat().st_mode & 0o077 == 0
    (tmp_path / "c.toml").write_text('[curve]\nsecret_key = "server.key_secret"\nclients = "clients"\n')
    daemon, plain_subscriber = launch_daemon(stream_url, "--config", tmp_path / "c.toml", *ONE_SECOND_SEGMENTS)
    keys = {"server_key": tmp_path / "server.key", "client_key": tmp_path / "clients/authorized.key_secret"}
    receive_events(2, daemon.endpoint, types="segment", **keys)
    assert receive_events(1, daemon.endpoint, types="segment", from_start=True, **keys)[0].seq == 1
    keys["client_key"] = tmp_path / "unknown.key_secret"
    assert not list(streamgenre.subscribe(daemon.endpoint, timeout_s=2, **keys)) and not plain_subscriber.events


def test_slow_subscriber_recovers_every_dropped_segment(launch_daemon, station, long_mp3, monkeypatch):
    daemon, plain_subscriber = launch_daemon(
        "radio=" + station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3, 320000)),
        *ONE_SECOND_SEGMENTS,
    )
    events = streamgenre.subscribe(daemon.endpoint, types="segment", from_start=True, timeout_s=40)
    seqs = [next(events).seq]
    recv_multipart, message_counter = zmq.Socket.recv_multipart, itertools.count()

    def recv_with_drops(socket, *arguments):  # Drop runs of messages, as a full queue does.
        while socket is not plain_subscriber._socket and next(message_counter) % 20 < 15:
            recv_multipart(socket)
        return recv_multipart(socket, *arguments)

    monkeypatch.setattr(zmq.Socket, "recv_multipart", recv_with_drops)
    time.sleep(1)
    assert seqs + [event.seq for event in itertools.islice(events, 59)] == list(range(1, 61))


@pytest.mark.parametrize("failing_seq", [1, 3])
def test_event_is_redelivered_if_its_handler_raised(start_scripted_daemon, tmp_path, failing_seq):
    daemon = start_scripted_daemon({"fm": "jazz"}, *make_segments("fm", range(1, 6)))
    subscribe_options = {"types": "segment", "cursor": tmp_path / "cursor"}
    events = streamgenre.subscribe(daemon.endpoint, from_start=True, timeout_s=40, **subscribe_options)
    with pytest.raises(ZeroDivisionError):
        [1 / (event.seq - failing_seq) for event in events]
    events.close()
    with (
        pytest.raises(ZeroDivisionError),
        streamgenre.subscribe(daemon.endpoint, timeout_s=40, **subscribe_options) as events,
    ):
        [1 / (event.seq - failing_seq) for event in events]
    seqs = [receive_events(1, daemon.endpoint, **subscribe_options)[0].seq for _ in range(2)]
    assert seqs == [failing_seq, failing_seq + 1]


def test_cursor_without_initial_seqs_recovers_a_renamed_source(start_scripted_daemon, tmp_path):
    stored_segments = [*make_segments("old", range(1, 5)), *make_segments("new", [1])]
    daemon = start_scripted_daemon({"new": "jazz"}, *stored_segments)
    assert [event.seq for event in receive_events(4, daemon.endpoint, sources="old", from_start=True)] == [1, 2, 3, 4]
    cursor = tmp_path / "cursor"
    cursor.write_text(
        json.dumps({stored_segments[0].daemon: {"joined": time.time() - 600, "seqs": {"segment/old/": 2}}})
    )
    assert receive_events(3, daemon.endpoint, types="segment", cursor=cursor) == stored_segments[2:]
    assert receive_events(1, daemon.endpoint, cursor=cursor)[0].type == "status"
    assert receive_events(1, daemon.endpoint)[0].type == "status"


def test_status_queued_before_a_removal_does_not_rewind_the_cursor():
    stored_segments = make_segments("s", [1, 2, 3])
    replayer = EventReplayer(Cursor(None), ["segment"], True, lambda _status, _type, after: stored_segments[after:])
    queued_status, last_status = (
        Status(source="s", state="live", time=100 + seq, seqs={"segment": seq}) for seq in (1, 3)
    )
    assert [
        *replayer.handle_removed_source(last_status),
        *replayer.handle_event(queued_status),
        *replayer.handle_event(stored_segments[1]),
    ] == [*stored_segments, queued_status]


def test_listen_terminated_during_replay_neither_repeats_nor_loses_events(
    start_scripted_daemon, spawn_process, tmp_path
):
    daemon = start_scripted_daemon({"fm": "jazz"}, *make_segments("fm", range(1, 3001)))
    options = ["--from-start", "--type", "segment", "--format", "jsonl", "--cursor", tmp_path / "cursor"]
    seqs = []
    for _ in range(3):
        listen_process = spawn_process([*COMMAND, "listen", daemon.endpoint, *options], stdout=subprocess.PIPE)
        first_line = listen_process.stdout.readline()
        listen_process.terminate()
        seqs += [json.loads(text)["seq"] for text in [first_line, *listen_process.stdout]]
        assert listen_process.wait() == 0
    assert seqs == list(range(1, len(seqs) + 1))


def test_async_iteration_does_not_block_and_loses_no_event_on_cancellation(start_scripted_daemon, tmp_path):
    daemon = start_scripted_daemon({"fm": "jazz"}, *make_segments("fm", range(1, 51)))
    subscribe_options = {"types": "segment", "from_start": True, "cursor": tmp_path / "cursor"}

    async def read_with_cancellation():
        seqs, cancellation_count = [], 0
        async with streamgenre.subscribe(daemon.endpoint, **subscribe_options) as events:
            while len(seqs) < 30:
                next_event = asyncio.ensure_future(anext(events))
                await asyncio.sleep(0.0001)
                if next_event.cancel():
                    cancellation_count += 1
                    await asyncio.wait([next_event])
                else:
                    seqs.append(next_event.result().seq)
        return seqs, cancellation_count

    async def read_remaining():
        return [event.seq async for event in streamgenre.subscribe(daemon.endpoint, timeout_s=2, **subscribe_options)]

    seqs, cancellation_count = asyncio.run(read_with_cancellation())
    assert cancellation_count and seqs + asyncio.run(read_remaining()) == list(range(1, 51))


def test_now_and_listen_accept_any_spelling_and_suggest_the_nearest_name(start_scripted_daemon, spawn_process):
    daemon = start_scripted_daemon({"radio1": "hip-hop", "radio2": "jazz"}, *make_segments("radio1", [1], "hip-hop"))
    for spelling in ("Hip Hop", "hiphop", "rap"):
        assert [status.source for status in streamgenre.now(daemon.endpoint, genres=spelling)] == ["radio1"]
        assert receive_events(1, daemon.endpoint, genres=spelling, types="segment", from_start=True)
    assert run_cli("now", daemon.endpoint).stdout.split() == ["radio1", "live", "hip-hop", "radio2", "live", "jazz"]
    assert "did you mean 'jazz'" in run_cli_failure("now", daemon.endpoint, "--genre", "jaz")
    with pytest.raises(streamgenre.StreamgenreError, match="did you mean 'radio1'"):
        streamgenre.now(daemon.endpoint, sources="raido1")
    listen_process = spawn_process(
        [*COMMAND, "listen", daemon.endpoint, "--source", "raido1", "--genre", "jaz"], stderr=subprocess.PIPE
    )
    assert b"did you mean 'radio1'" in listen_process.stderr.readline()
    assert b"did you mean 'jazz'" in listen_process.stderr.readline()
    options = ["--turns", "--genre", "JAZZ"]
    listen_process = spawn_process([*COMMAND, "listen", daemon.endpoint, *options], stdout=subprocess.PIPE)
    assert listen_process.stdout.readline() == b"radio2 began jazz\n"


def test_unresponsive_endpoint_is_reported(spawn_process):
    unused_endpoint = f"127.0.0.1:{find_free_port()}"
    listen_process = spawn_process([*COMMAND, "listen", unused_endpoint], stderr=subprocess.PIPE)
    assert f"no daemon responds at tcp://{unused_endpoint}" in run_cli_failure("now", unused_endpoint)
    assert b"no daemon responds" in listen_process.stderr.readline() and listen_process.poll() is None


def detect_turns(*programme):
    """Run a TurnDetector over (duration_s, kind, *genres) intervals. Each change is 3 s late, like the labeler's."""
    detector, events, start = TurnDetector(10), [], 0
    for duration_s, kind, *genres in programme:
        for second in range(start + 1, start + duration_s + 1):
            events.append(Window(start=0, end=second, kind="music", genres=[], scores={}, level_db=0))
            if second == start + 3:
                events.append(Change(start=start, at=second, kind=kind, genres=genres))
        start += duration_s
    return detector, [format_event(turn) for event in events for turn in detector.handle_event(event)]


def test_turns_are_debounced_across_tracks_speech_and_brief_genre_changes():
    jazz = [(200, "music", "jazz"), (9, "speech"), (200, "music", "jazz"), (60, "music"), (5, "music", "rock")]
    _, turn_lines = detect_turns(
        *jazz, (100, "music", "jazz"), (100, "music", "rock"), (4, "music", "jazz"), (60, "speech")
    )
    assert turn_lines == ["began jazz", "ended jazz", "began rock", "ended rock"]


def test_long_outage_ends_a_turn_and_a_daemon_restart_does_not():
    detector, _ = detect_turns((60, "music", "jazz"))
    events = [Status(state="ended", ending="stopped"), Status(state="connecting"), Status(state="lost", time=5)]
    events += [Change(start=0, at=3, kind="music", genres=["jazz"])]
    assert not [turn for event in events for turn in detector.handle_event(event)]
    assert [turn.state for turn in detector.handle_event(Status(state="lost", since=100, time=115))] == ["ended"]


def test_stalled_subscriber_is_counted_and_does_not_affect_others(tmp_path, exit_stack, monkeypatch):
    monkeypatch.setattr(zeromq, "MAX_QUEUED_EVENT_COUNT", 100)
    store = exit_stack.enter_context(closing(HistoryWriter(tmp_path)))
    sink = exit_stack.enter_context(closing(ZeroMqSink(Config(bind="tcp://127.0.0.1:0"), store)))
    stalled_socket, healthy_socket = (
        exit_stack.enter_context(zmq.Context.instance().socket(zmq.SUB)) for _ in range(2)
    )
    stalled_socket.rcvhwm = 1
    for socket in (stalled_socket, healthy_socket):
        socket.subscribe("")
        socket.connect(sink.endpoint)
    wait_until(lambda: sink.serve_sockets(sink.sockets[:2]) and sink.subscriber_count == 2)
    for seq in range(400):
        sink.send_events([streamgenre.Title(seq=seq, start=0, title="x" * 100_000)])
        assert healthy_socket.poll(30_000) and msgpack.unpackb(healthy_socket.recv_multipart()[1])["seq"] == seq
    assert sink.get_health().dropped_count >= 1


def test_event_lines_show_confidence_dead_air_and_alerts_without_escape_sequences():
    labels = {"start": 0, "end": 65, "scores": {"jazz": 0.9}, "model": ""}
    music_segment = Segment(kind="music", genres=["jazz"], confidence=0.82, **labels)
    assert format_event(music_segment).endswith("jazz 0.90  (82% sure)")
    hum_segment = Segment(kind="noise", genres=[], dead_air=True, detail="hum", **labels)
    assert format_event(hum_segment).endswith("(dead air: hum)")
    assert format_event(Alert(rule="lost", state="raised", detail="\x1b[2J")).endswith("alert   stream lost: \ufffd[2J")
