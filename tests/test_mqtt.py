"""The MQTT sink, against a real Mosquitto broker."""

import json
import re
import signal
import socket
import ssl
import subprocess
from contextlib import closing

import jinja2
import pytest
import trustme

from streamgenre.errors import ConfigError
from streamgenre.events import Alert, Change, Segment, Status, Title
from streamgenre.settings import Config, MqttSettings, Source
from streamgenre.sinks import mqtt, mqtt_client
from streamgenre.sinks.base import DaemonHealth
from streamgenre.sinks.mqtt import MqttSink
from streamgenre.sinks.mqtt_cleanup import record_prefixes
from streamgenre.sinks.mqtt_client import BrokerConnection
from streamgenre.sinks.mqtt_topics import build_discovery_messages
from streamgenre.sinks.test_messages import send_test_messages
from tests.support import require_program, wait_until
from tests.support.mosquitto import PASSWORD, Mosquitto, MqttSubscriber
from tests.support.stations import iter_paced_chunks, make_response_head


@pytest.fixture
def broker():
    with closing(Mosquitto()) as server:
        yield server


@pytest.fixture
def open_subscriber(broker, exit_stack):
    return lambda: exit_stack.enter_context(closing(MqttSubscriber(broker)))


@pytest.fixture
def open_sink(broker, exit_stack, tmp_path):
    def create_sink(*names, daemon_id="d", **fields):
        settings = MqttSettings(url=broker.url, **fields)
        sink = exit_stack.enter_context(closing(MqttSink(settings, daemon_id, record_prefixes(tmp_path, settings))))
        sink.apply_config(create_config(*names))
        sink.send_events([Status(source=name, state="live") for name in names])
        return sink

    return create_sink


def create_config(*names):
    return Config(sources=tuple(Source(name=name, location="x.pls") for name in names))


def pump_until(sink, condition, alerts=()):
    """Call `update_health`, as the main loop does, until `condition` holds."""
    return wait_until(lambda: sink.update_health(DaemonHealth(alerts=alerts)) or condition())


def make_segment(seq):
    return Segment(source="fm", seq=seq, start=0, end=1, kind="speech", genres=[], scores={}, model="m")


def test_home_assistant_discovers_any_source_name_and_renders_its_state(open_sink, open_subscriber):
    name, title = "Büro #1 + {{ 7 * 7 }} 100%\uffff", '{{ 7 * 7 }} "x" ' * 40
    sink = open_sink(name)
    change = Change(source=name, start=0, at=3, kind="music", genres=["rock", "metal"], confidence=0.8)
    sink.send_events([change, Title(source=name, start=0, title=title)])
    pump_until(sink, lambda: not sink.get_health().queued_count, (Alert(source=name, rule="lost", state="raised"),))

    late_subscriber = open_subscriber()
    wait_until(lambda: len(late_subscriber.latest_payloads) == 6)
    rendered_states = {}
    for topic, entity in late_subscriber.latest_payloads.items():
        if topic.startswith("homeassistant/"):
            assert re.fullmatch(r"homeassistant/(sensor|binary_sensor)/[a-zA-Z0-9_-]+/config", topic)
            assert entity["unique_id"] in topic and entity["device"]["identifiers"] and entity["device"]["name"] == name
            assert late_subscriber.latest_payloads[entity["availability_topic"]] == "online"
            state = late_subscriber.latest_payloads[entity["state_topic"]]
            rendered_states[entity["name"]] = jinja2.Template(entity["value_template"]).render(value_json=state)
    assert rendered_states == {"Genre": "rock", "Title": title[:255], "State": "live", "Alert": "ON"}


def test_queue_is_bounded_while_the_broker_is_down_and_delivered_in_order(
    broker, open_sink, open_subscriber, monkeypatch
):
    monkeypatch.setattr(mqtt, "MAX_QUEUED_EVENT_COUNT", 700)
    sink = open_sink("fm", discovery=False)
    pump_until(sink, lambda: not sink.get_health().queued_count)
    broker.stop()
    pump_until(sink, lambda: sink.get_health().error)
    sink.send_events([make_segment(seq) for seq in range(1000)])
    assert (sink.get_health().queued_count, sink.get_health().dropped_count) == (700, 300)

    broker.start()
    subscriber = open_subscriber()
    pump_until(sink, lambda: len(subscriber.select_messages("streamgenre/fm/segment")) == 700)
    assert [event["seq"] for event in subscriber.select_messages("streamgenre/fm/segment")] == list(range(300, 1000))
    assert set(subscriber.latest_payloads) == {"streamgenre/status", "streamgenre/fm/state", "streamgenre/fm/segment"}
    assert sink.get_health().retry_count and not sink.get_health().error


def test_suspended_broker_does_not_block_and_receives_everything_on_resume(broker, open_sink, open_subscriber):
    subscriber = open_subscriber()
    sink = open_sink("fm")
    pump_until(sink, lambda: not sink.get_health().queued_count)
    broker.process.send_signal(signal.SIGSTOP)
    sink.send_events([make_segment(seq) for seq in range(2000)])
    assert sink.get_health().queued_count == 2000
    broker.process.send_signal(signal.SIGCONT)
    pump_until(sink, lambda: len(subscriber.select_messages("streamgenre/fm/segment")) == 2000)


def test_topics_of_removed_sources_are_deleted_and_those_of_other_daemons_remain(open_sink, open_subscriber):
    subscriber = open_subscriber()

    def get_source_names():
        return {
            payload["device"]["name"] if "device" in payload else payload["source"]
            for payload in list_retained_payloads()
        }

    def list_retained_payloads():
        return [payload for payload in subscriber.latest_payloads.values() if isinstance(payload, dict)]

    other_sink = open_sink("foreign", daemon_id="other")
    pump_until(other_sink, lambda: len(list_retained_payloads()) == 5)
    sink = open_sink("unchanged", "reloaded", "restarted")
    pump_until(sink, lambda: len(list_retained_payloads()) == 20)
    sink.apply_config(create_config("unchanged", "restarted"))
    pump_until(sink, lambda: get_source_names() == {"foreign", "unchanged", "restarted"})
    sink.close()
    pump_until(open_sink("unchanged"), lambda: get_source_names() == {"foreign", "unchanged"})


@pytest.mark.parametrize(
    "fields",
    [
        {"discovery": False},
        {"prefix": "site/radio"},
        {"discovery_prefix": "site/ha"},
        {"prefix": "radio", "discovery_prefix": "ha", "discovery": False},
    ],
)
def test_changed_settings_delete_only_this_daemons_stale_topics(broker, open_sink, open_subscriber, fields):
    subscriber = open_subscriber()
    other_sink = open_sink("other", daemon_id="other", prefix="elsewhere")
    pump_until(other_sink, lambda: len(subscriber.latest_payloads) == 6)
    user_config = {"state_topic": "streamgenre/fm/state", "device": {"name": "fm"}}
    subscriber.publish_retained("homeassistant/sensor/by_user/config", json.dumps(user_config))
    wait_until(lambda: len(subscriber.latest_payloads) == 7)
    foreign_topics = set(subscriber.latest_payloads)
    sink = open_sink("fm", "renamed")
    pump_until(sink, lambda: len(subscriber.latest_payloads) == 7 + 11 and not sink.get_health().queued_count)
    sink.close()

    settings = MqttSettings(url=broker.url, **fields)
    expected_topics = foreign_topics | {f"{settings.prefix}/status", f"{settings.prefix}/fm/state"}
    expected_topics |= set(build_discovery_messages(settings, "fm") if settings.discovery else ())
    sink = open_sink("fm", **fields)
    pump_until(sink, lambda: set(subscriber.latest_payloads) == expected_topics and not sink.get_health().queued_count)
    assert not expected_topics & {topic for topic, payload in subscriber.messages if payload == ""}


def test_malformed_packet_does_not_end_reconnection(exit_stack, monkeypatch):
    monkeypatch.setattr(mqtt_client, "MAX_RETRY_DELAY_S", 0.05)
    server = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(20)
    sink = exit_stack.enter_context(
        closing(MqttSink(MqttSettings(url=f"mqtt://127.0.0.1:{server.getsockname()[1]}"), "d"))
    )
    connack, publish_with_undecodable_topic = b"\x20\x02\x00\x00", b"\x31\x03\x00\x01\xff"
    exit_stack.enter_context(server.accept()[0]).sendall(connack + publish_with_undecodable_topic)
    connection = exit_stack.enter_context(server.accept()[0])
    assert "communication with the broker failed" in sink.get_health().error
    connection.sendall(connack)
    wait_until(lambda: sink.get_health().error is None)


def test_certificates_without_extensions_are_verified(tmp_path, monkeypatch):
    """The CA has no key usage and the server's certificate no authority key identifier, as in mosquitto-tls(7)."""

    def run_openssl(arguments):
        subprocess.run([require_program("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)

    def create_strict_context(create_context=ssl.create_default_context, **arguments):
        context = create_context(**arguments)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
        return context

    def send_test(host, ca_file):
        return send_test_messages(
            Config(mqtt=MqttSettings(url=server.url.replace("127.0.0.1", host), ca_file=ca_file))
        )["mqtt"]

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    run_openssl(f"req -new -x509 -extensions v3_ca {key_options} -subj /CN=authority -keyout ca.key -out ca.crt")
    run_openssl(f"req -new {key_options} -subj /CN=localhost -keyout server.key -out server.csr")
    run_openssl("x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt")
    with closing(Mosquitto((tmp_path / "server.key").read_bytes() + (tmp_path / "server.crt").read_bytes())) as server:
        assert send_test("localhost", str(tmp_path / "ca.crt")) is None
        assert "mismatch" in send_test("127.0.0.1", str(tmp_path / "ca.crt"))
        assert "certificate verify failed" in send_test("localhost", None)


def test_test_message_reports_its_error_and_verifies_the_certificate(broker, tmp_path):
    def send_test(url, **settings):
        return send_test_messages(Config(mqtt=MqttSettings(url=url, **settings)))["mqtt"]

    assert send_test(broker.url) is None
    assert send_test(broker.url.replace(PASSWORD, "s3cret%2Fp%40ss%23word")) is None
    assert send_test(broker.url.replace(PASSWORD, "wrong")) == "the broker refused the connection: Not authorized"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with closing(Mosquitto(authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes())) as tls_broker:
        assert send_test(tls_broker.url, ca_file=str(tmp_path / "ca.pem")) is None
        assert "certificate verify failed" in send_test(tls_broker.url)
    assert "Connection refused" in send_test(tls_broker.url)


@pytest.mark.parametrize("url", ["u:s3cret@h", "http://u:s3cret@h", "mqtt://u:s3cret@", "mqtt://u:s3cret@h:99999"])
def test_invalid_url_is_rejected_without_leaking_the_password(url):
    with pytest.raises(ConfigError, match="must begin with mqtt") as error_info:
        BrokerConnection(MqttSettings(url=url))
    assert "s3cret" not in str(error_info.value)


def test_daemon_publishes_events_and_sets_a_last_will(
    broker, open_subscriber, launch_daemon, station, long_mp3, tmp_path
):
    subscriber = open_subscriber()
    (tmp_path / "c.toml").write_text(f"[[alerts]]\nafter_s = 0\n[mqtt]\nurl = {json.dumps(broker.url)}")
    stream_url = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
    sources = [f"fm={stream_url}", f"off={station.get_url('/off')}"]
    daemon, zmq_subscriber = launch_daemon(*sources, "--config", tmp_path / "c.toml", "--fixed-segments", 2)
    segments = wait_until(lambda: subscriber.select_messages("streamgenre/fm/segment"))
    assert segments[0] == zmq_subscriber.wait_for_event("segment")
    alerts = wait_until(lambda: subscriber.select_messages("streamgenre/off/alert"))
    assert alerts == [zmq_subscriber.wait_for_event("alert")]
    wait_until(lambda: subscriber.latest_payloads["streamgenre/off/state"]["alerts"] == ["lost"])
    assert subscriber.latest_payloads["streamgenre/fm/state"]["state"] == "live"

    daemon.stop(signal.SIGKILL)
    wait_until(lambda: subscriber.select_messages("streamgenre/status") == ["online", "offline"])
    daemon.start()
    wait_until(lambda: subscriber.latest_payloads["streamgenre/status"] == "online")
    assert daemon.stop() == 0
    wait_until(lambda: subscriber.latest_payloads["streamgenre/status"] == "offline")
    assert subscriber.latest_payloads["streamgenre/fm/state"]["state"] == "ended"
    assert "s3cret" not in daemon.log_path.read_text()
