"""Subscribers recover from failed handshakes and clock steps, and reach the replay socket of every kind of `bind`."""

import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from zmq.auth.certs import create_certificates

from streamgenre import Status, Title
from streamgenre.client.connection import open_connections, poll_connections
from streamgenre.client.endpoints import resolve_replay_endpoint
from streamgenre.client.replay import Cursor, EventReplayer
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import Config, CurveSettings
from streamgenre.sinks.zeromq import ZeroMqSink
from tests.support import find_free_port, wait_until


class FakeDaemon:
    """Numbers and stores titles, and serves replay requests."""

    def __init__(self):
        self.titles = {}

    def publish_title(self, source, timestamp):
        titles = self.titles.setdefault(source, [])
        titles.append(Title(source=source, daemon="d", seq=len(titles) + 1, time=timestamp, start=0, title="x"))
        return titles[-1]

    def make_status(self, source, timestamp):
        return Status(source=source, daemon="d", state="live", time=timestamp, seqs=self.get_seqs()[source])

    def get_seqs(self):
        return {source: {"title": len(titles)} for source, titles in self.titles.items()}

    def fetch_events(self, status, _type, after):
        return self.titles[status.source][after : after + 2]

    def run_subscriber(self, cursor_path, timestamp):
        """Load the cursor, receive every source's status, save the cursor, and return the titles delivered."""
        cursor = Cursor(cursor_path)
        replayer = EventReplayer(cursor, ["title"], False, self.fetch_events)
        events = []
        for source in self.titles:
            status = self.make_status(source, timestamp)
            replayer.record_initial_seqs(status, self.get_seqs())
            events += replayer.handle_event(status)
        cursor.save_file()
        return [event for event in events if event.type == "title"]


TIMESTAMPS = st.sampled_from([1.0, 9_000.0, 10_000.0, 10_005.0, 20_000.0])


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["old", "new", "newer", None]), TIMESTAMPS), max_size=12), TIMESTAMPS)
def test_exactly_the_events_after_first_contact_are_delivered_at_any_clock_time(tmp_path_factory, steps, last_time):
    cursor_path, daemon = tmp_path_factory.mktemp("cursor") / "cursor", FakeDaemon()
    daemon.publish_title("old", last_time)
    delivered, expected = daemon.run_subscriber(cursor_path, 10_000.0), []
    for source, timestamp in [*steps, (None, last_time)]:
        if source:
            expected.append(daemon.publish_title(source, timestamp))
        else:
            delivered += daemon.run_subscriber(cursor_path, timestamp)
    assert sorted(delivered, key=lambda title: title.source) == sorted(expected, key=lambda title: title.source)


def test_a_cursor_without_initial_seqs_skips_nothing_after_a_clock_step(tmp_path):
    daemon = FakeDaemon()
    titles = [daemon.publish_title(source, 100.0) for source in ("old", "old", "new")]
    (tmp_path / "cursor").write_text(json.dumps({"d": {"joined": 9000.0, "seqs": {"title/old/": 1}}}))
    assert daemon.run_subscriber(tmp_path / "cursor", 200.0) == titles[1:]


def test_events_queued_before_the_first_catalogue_are_delivered():
    daemon = FakeDaemon()
    daemon.publish_title("fm", 1.0)
    queued_events = [daemon.make_status("fm", 1.0), daemon.publish_title("fm", 2.0)]
    replayer = EventReplayer(Cursor(None), ["title"], False, daemon.fetch_events)
    replayer.record_initial_seqs(queued_events[0], daemon.get_seqs())
    assert [event for message in queued_events for event in replayer.handle_event(message)] == queued_events


def test_a_source_that_is_added_again_after_a_clock_step_is_recovered():
    daemon = FakeDaemon()
    replayer = EventReplayer(Cursor(None), ["title"], True, daemon.fetch_events)
    first_title = daemon.publish_title("fm", 9000.0)
    assert list(replayer.handle_removed_source(daemon.make_status("fm", 9000.0))) == [first_title]
    expected = [daemon.publish_title("fm", 100.0), daemon.make_status("fm", 100.0)]
    assert list(replayer.handle_event(expected[1])) == expected


def test_two_endpoints_of_one_daemon_skip_events_that_the_history_lacks():
    daemon, cursor = FakeDaemon(), Cursor(None)
    titles = [daemon.publish_title("fm", 1.0) for _ in range(4)]
    replies = [[], []]  # A third replay request raises IndexError.
    first_replayer = EventReplayer(cursor, ["title"], True, lambda *_: replies.pop())
    second_replayer = EventReplayer(cursor, ["title"], True, daemon.fetch_events)
    assert list(first_replayer.handle_event(titles[1])) == []
    assert [event for title in titles[:2] for event in second_replayer.handle_event(title)] == titles[:2]
    status = daemon.make_status("fm", 1.0)
    assert list(first_replayer.handle_event(status)) == [status]
    assert cursor.positions["d"].seqs == {"title/fm/": 4}


@pytest.fixture
def open_sink(tmp_path, exit_stack):
    store = exit_stack.enter_context(closing(HistoryWriter(tmp_path)))
    return lambda **fields: exit_stack.enter_context(closing(ZeroMqSink(Config(**fields), store)))


def wait_for_status(sink, connection):
    def exchange_status():
        sink.serve_sockets(dict(zmq.zmq_poll([(sink_socket, zmq.POLLIN) for sink_socket in sink.sockets], 0)))
        sink.send_events([Status(state="live", daemon=sink._store.daemon_id, replay=sink.replay_endpoint)])
        return poll_connections([connection]).get(connection)

    return wait_until(exchange_status, 20)


def fetch_catalogue(sink, connection, status):
    """Serve the request on this thread, which owns the sink's SQLite connection."""
    with ThreadPoolExecutor(1) as executor:
        reply = executor.submit(connection.fetch_catalogue, status)
        while not reply.done():
            sink.serve_sockets(dict(zmq.zmq_poll([(sink_socket, zmq.POLLIN) for sink_socket in sink.sockets], 10)))
    return reply.result()


@pytest.mark.parametrize("failure", ["unknown key", "no CURVE", "other server key"])
def test_a_subscriber_reconnects_after_a_failed_handshake(open_sink, tmp_path, monkeypatch, failure):
    monkeypatch.setattr("streamgenre.client.connection.RECONNECT_DELAY_S", 0.2)
    for name in ("server", "subscriber", "other"):
        (tmp_path / name).mkdir()
        create_certificates(tmp_path / name, name)

    def make_curve(server_name, client_name):
        return CurveSettings(
            secret_key=f"{tmp_path}/{server_name}/{server_name}.key_secret", clients=f"{tmp_path}/{client_name}"
        )

    curves = {"unknown key": make_curve("server", "other"), "other server key": make_curve("other", "subscriber")}
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    sink = open_sink(bind=endpoint, curve=curves.get(failure))
    keys = tmp_path / "server/server.key", tmp_path / "subscriber/subscriber.key_secret"
    with open_connections(endpoint, ["status/"], *keys) as (connection,):
        assert connection._monitor.poll(20_000)
        with monkeypatch.context() as patch:
            patch.setattr("streamgenre.client.connection.REPLY_TIMEOUT_MS", 100)
            assert connection.fetch_catalogue(Status(state="live", replay=sink.replay_endpoint)) is None
        sink.close()
        sink = open_sink(bind=endpoint, curve=make_curve("server", "subscriber"))
        assert fetch_catalogue(sink, connection, wait_for_status(sink, connection))


@pytest.mark.parametrize(
    ("bind", "replay_bind", "endpoint"),
    [
        ("ipc://events", None, "ipc://../daemon/events"),
        ("ipc://events", "ipc://requests", "ipc://../daemon/events"),
        ("ipc://" + "e" * 90, None, "ipc://../daemon/" + "e" * 90),
        ("ipc://@{name}", None, "ipc://@{name}"),
        ("ipc://events", "tcp://127.0.0.1:*", "ipc://../daemon/events"),
        ("tcp://127.0.0.1:{port}", "ipc://requests", "127.0.0.1:{port}"),
        ("tcp://localhost:{port}", None, "localhost:{port}"),
        ("tcp://lo:{port}", None, "127.0.0.1:{port}"),
        ("tcp://[::1]:{port}", None, "[::1]:{port}"),
        ("tcp://ipv4.test:{port}", None, "127.0.0.1:{port}"),
        ("tcp://ipv6.test:{port}", None, "[::1]:{port}"),
    ],
)
def test_replay_is_reachable_from_another_directory(open_sink, tmp_path, monkeypatch, bind, replay_bind, endpoint):
    if "::1" in endpoint:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6 loopback")
    hosts, getaddrinfo = {"ipv4.test": "127.0.0.1", "ipv6.test": "::1"}, socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *args, **kwargs: getaddrinfo(hosts.get(host, host), *args, **kwargs)
    )
    values = {"port": find_free_port(), "name": uuid.uuid4()}
    for name in ("daemon", "subscriber"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "daemon")
    sink = open_sink(bind=bind.format(**values), replay_bind=replay_bind)
    monkeypatch.chdir(tmp_path / "subscriber")
    with open_connections(endpoint.format(**values), ["status/"], None, None) as (connection,):
        assert fetch_catalogue(sink, connection, wait_for_status(sink, connection))


@pytest.mark.parametrize(
    ("advertised_endpoint", "event_endpoint", "expected"),
    [
        ("tcp://0.0.0.0:2", "tcp://radio.example:1", "tcp://radio.example:2"),
        ("tcp://[::]:2", "tcp://[2001:db8::1]:1", "tcp://[2001:db8::1]:2"),
        ("tcp://0.0.0.0:2", "tcp://[::1]:1", "tcp://127.0.0.1:2"),
        ("tcp://0.0.0.0:2", "ipc:///run/events", "tcp://127.0.0.1:2"),
        ("tcp://[fe80::1%eth0]:2", "tcp://[fe80::1%wlan0]:1", "tcp://[fe80::1%wlan0]:2"),
        ("tcp://192.0.2.7:2", "tcp://proxy.example:1", "tcp://192.0.2.7:2"),
        ("ipc:///daemon/events.replay", "ipc:///proxy/events", "ipc:///daemon/events.replay"),
    ],
)
def test_the_replay_endpoint_is_translated_for_the_subscriber(advertised_endpoint, event_endpoint, expected):
    assert resolve_replay_endpoint(advertised_endpoint, event_endpoint) == expected


def test_an_invalid_replay_endpoint_counts_as_a_failed_request():
    with open_connections(f"127.0.0.1:{find_free_port()}", [], None, None) as (connection,):
        assert connection.fetch_catalogue(Status(state="live", replay="ipc:///" + "x" * 200)) is None
