"""Neither the text of an event nor an exception in a sink stops the daemon or another sink."""

import json
import logging
import pickle
import signal
import socket
import threading
import time
from contextlib import closing

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre.alerts.evaluator import AlertEvaluator
from streamgenre.alerts.quotas import QuotaChecker
from streamgenre.daemon.dispatcher import EventDispatcher
from streamgenre.events import Alert, AnyEvent, Status, unpack_event
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import AlertSettings, Config, Source
from streamgenre.settings.schema import Quota
from streamgenre.sinks.base import DaemonHealth
from streamgenre.sinks.zeromq import ZeroMqSink
from streamgenre.web.sink import WebSink
from streamgenre.web.state import LiveState
from tests.support import find_free_port, wait_until
from tests.support.webhook import SECRET, Webhook


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server


@pytest.fixture
def open_dispatcher(tmp_path, exit_stack, webhook):
    config = Config(
        sources=(Source(name="fm", location="fm.pls"),),
        bind=f"tcp://127.0.0.1:{find_free_port()}",
        http=f"127.0.0.1:{find_free_port()}",
        alerts=(AlertSettings(notify=(webhook.url,)),),
        quotas=(Quota(name="jazz", genre="jazz", at_least=0.3),),
    )
    history = exit_stack.enter_context(closing(HistoryWriter(tmp_path)))
    return lambda: EventDispatcher(config, ["jazz"], tmp_path, history)


def create_alert(seq):
    return Alert(source="fm", seq=seq, time=time.time(), rule="lost", state="raised", after_s=60)


@given(st.text(st.characters() | st.characters(categories=["Cs"])))
def test_any_text_from_a_worker_is_serializable(text):
    status = Status(state="lost", title=text)
    status.detail = text
    received = pickle.loads(pickle.dumps(status))
    assert unpack_event(received.to_msgpack()) == msgspec.json.decode(received.to_json(), type=AnyEvent) == received
    assert received.detail == received.title == "".join("?" if "\ud800" <= char <= "\udfff" else char for char in text)


@pytest.mark.parametrize(
    ("component", "method", "expected_name"),
    [
        (ZeroMqSink, "send_events", "zeromq"),
        (ZeroMqSink, "serve_sockets", "zeromq"),
        (ZeroMqSink, "update_health", "zeromq"),
        (ZeroMqSink, "get_health", "ZeroMqSink"),
        (WebSink, "apply_config", "page"),
        (LiveState, "apply_events", "page"),
        (AlertEvaluator, "handle_status", "alerts"),
        (AlertEvaluator, "pop_due_alerts", "alerts"),
        (QuotaChecker, "_evaluate_quotas", "quotas"),
    ],
)
def test_exception_is_isolated_and_reported(
    open_dispatcher, webhook, monkeypatch, caplog, component, method, expected_name
):
    def raise_error(*_):
        raise RuntimeError(SECRET)

    def get_errors():
        dispatcher.update_health(DaemonHealth())
        return {sink.name: sink.error for sink in health_reports[-1].sinks if sink.error}

    health_reports = []
    monkeypatch.setattr(WebSink, "update_health", lambda _, health: health_reports.append(health))
    monkeypatch.setattr(component, method, raise_error)
    with open_dispatcher() as dispatcher:
        for seq in (1, 2):
            dispatcher.serve_sockets([])
            dispatcher.pop_due_alerts()
            dispatcher.publish_events([Status(source="fm", state="live"), create_alert(seq)])
        wait_until(lambda: len(webhook.messages) == 2)
        errors = wait_until(get_errors)
    assert list(errors) == [expected_name] and "RuntimeError" in errors[expected_name]
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 1
    assert SECRET not in caplog.text + json.dumps(errors)


def test_stop_request_ends_the_final_drain(open_dispatcher, webhook, monkeypatch, caplog, exit_stack):
    monkeypatch.setattr("streamgenre.daemon.dispatcher.EXTENDED_DRAIN_TIMEOUT_S", 3600)
    webhook.responses_enabled.clear()
    release_timer = threading.Timer(
        20, webhook.responses_enabled.set
    )  # A drain that continues would deliver the alert.
    release_timer.start()
    exit_stack.callback(release_timer.cancel)
    with open_dispatcher() as dispatcher:
        dispatcher.publish_events([create_alert(1)])
        dispatcher.extend_drain_timeout(lambda: True)
    assert "unsent messages: 1" in caplog.text


def test_daemon_survives_an_undecodable_playlist_and_exits_during_a_hung_request(
    launch_daemon, station, exit_stack, tmp_path
):
    playlist = b'#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-KEY:METHOD=A\xe9S,URI="k"\n#EXTINF:2,\na.ts\n'
    url = station.add_route("/live.m3u8", lambda _: [b"HTTP/1.0 200 OK\r\n\r\n" + playlist])
    hung_server = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    hung_server.settimeout(40)
    notify_url = f"json://127.0.0.1:{hung_server.getsockname()[1]}/?rto=3600"
    (tmp_path / "c.toml").write_text(f'[[alerts]]\nafter_s = 0\nnotify = ["{notify_url}"]')
    daemon, subscriber = launch_daemon(f"fm={url}", "--config", tmp_path / "c.toml")
    subscriber.wait_for_event("alert", rule="lost")
    exit_stack.enter_context(hung_server.accept()[0])
    assert daemon.stop(signal.SIGTERM) == 0
