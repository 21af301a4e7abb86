"""Delivery to the individual targets of `notify` URLs: retries, permanent errors and timeouts."""

import hashlib
import time
from contextlib import closing

import pytest

from streamgenre.events import Alert
from streamgenre.settings import AlertSettings, Config
from streamgenre.sinks import notifications, recipients
from streamgenre.sinks.apprise_services import create_service, split_service
from streamgenre.sinks.notifications import NotificationSink
from streamgenre.sinks.recipients import Message, Recipient
from streamgenre.sinks.test_messages import send_test_messages
from tests.support import wait_until
from tests.support.smtp import SmtpServer
from tests.support.webhook import SECRET, Webhook

MESSAGE = Message("title", "body", "info")
TITLES = ["fm: stream lost", "fm: stream lost cleared"]


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server


@pytest.fixture
def smtp_server():
    with closing(SmtpServer()) as server:
        yield server


@pytest.fixture
def alerts():
    return [
        Alert(source="fm", seq=seq, time=time.time(), rule="lost", state=state, after_s=60)
        for seq, state in enumerate(["raised", "cleared"], 1)
    ]


@pytest.fixture
def open_sink(tmp_path, exit_stack, monkeypatch):
    monkeypatch.setattr(notifications, "MIN_RETRY_DELAY_S", 0.02)

    def create_sink(url, stored_alerts=()):
        sink = NotificationSink(Recipient(url, 1), create_config(url), tmp_path, "d", stored_alerts)
        return exit_stack.enter_context(closing(sink))

    return create_sink


def create_config(*urls):
    return Config(alerts=(AlertSettings(notify=urls),))


def wait_until_empty(sink):
    wait_until(lambda: not sink.get_health().queued_count)
    return sink.get_health()


def get_titles(webhook, topic):
    return [message["title"] for message in webhook.messages if message["topic"] == topic]


@pytest.mark.parametrize(
    "query",
    ["to=bad@a.example,good@a.example", "to=good@a.example&cc=bad@a.example", "to=bad@a.example&bcc=good@a.example"],
)
def test_rejected_mailbox_is_not_retried_and_does_not_affect_others(open_sink, smtp_server, alerts, query):
    smtp_server.reply_codes["bad"] = 550
    sink = open_sink(f"{smtp_server.url}&{query}&retry=2")
    sink.send_events(alerts)
    health = wait_until_empty(sink)
    assert smtp_server.subjects == {"good": TITLES}
    assert smtp_server.attempt_counts == {"good": 2, "bad": 2}
    assert (health.dropped_count, health.retry_count) == (2, 0)
    assert health.error == "1 of 2 targets: the service returned error status 550"


def test_deferred_mailbox_is_retried_alone_across_a_restart(open_sink, smtp_server, alerts, monkeypatch):
    monkeypatch.setattr(notifications, "MIN_RETRY_DELAY_S", 3600)
    smtp_server.reply_codes["full"] = 452
    url = f"{smtp_server.url}&to=full@a.example,good@a.example"
    sink = open_sink(url)
    sink.send_events(alerts)
    wait_until(lambda: sink.get_health().error and sink.get_health().queued_count == 2)
    sink.close()
    assert smtp_server.subjects == {"good": TITLES}
    smtp_server.reply_codes.clear()
    wait_until_empty(open_sink(url, alerts))
    assert smtp_server.subjects == {"good": TITLES, "full": TITLES}


@pytest.mark.parametrize(("reply_code", "is_permanent"), [(451, False), (554, True)])
def test_smtp_data_reply_determines_permanence(smtp_server, reply_code, is_permanent):
    smtp_server.data_reply_code = reply_code
    (target,) = Recipient(f"{smtp_server.url}&to=a@a.example", 1).targets.values()
    assert target.send(MESSAGE) == (f"the service returned error status {reply_code}", is_permanent)


@pytest.mark.parametrize("status", [400, 401, 404, 408, 410, 429, 500, 503])
def test_http_status_determines_permanence(webhook, status):
    webhook.status = status
    (target,) = Recipient(webhook.url, 1).targets.values()
    assert target.send(MESSAGE).is_permanent == (status in (400, 401, 404, 410))


def test_topics_of_one_url_are_delivered_independently(open_sink, webhook, alerts):
    webhook.topic_statuses = {"forbidden": 403, "busy": 503}
    sink = open_sink(f"ntfy://127.0.0.1:{webhook.server_port}/forbidden/busy/good?mode=private")
    sink.send_events(alerts)
    wait_until(lambda: sink.get_health().retry_count >= 2 and sink.get_health().queued_count == 2)
    assert get_titles(webhook, "good") == TITLES and sink.get_health().dropped_count == 2
    webhook.topic_statuses.clear()
    wait_until_empty(sink)
    assert [get_titles(webhook, topic) for topic in ("good", "busy", "forbidden")] == [TITLES, TITLES, []]


def test_retry_skips_delivered_requests_of_an_unsplit_service(webhook):
    webhook.topic_statuses = {"busy": 503}
    target = recipients.Target(create_service(f"ntfy://127.0.0.1:{webhook.server_port}/busy/good?mode=private"))
    assert target.send(MESSAGE)
    webhook.topic_statuses.clear()
    assert target.send(MESSAGE) is None
    assert target.send(Message("next", "body", "info")) is None
    assert get_titles(webhook, "good") == get_titles(webhook, "busy") == ["title", "next"]


def test_targets_resume_from_the_cursor_of_the_whole_url(open_sink, smtp_server, alerts, tmp_path):
    url = f"{smtp_server.url}&to=one@a.example,two@a.example"
    (tmp_path / "notified").mkdir()
    (tmp_path / "notified" / hashlib.sha256(f"d {url}".encode()).hexdigest()[:16]).write_text('{"fm": 1}')
    wait_until_empty(open_sink(url, alerts))
    assert smtp_server.subjects == {"one": TITLES[1:], "two": TITLES[1:]}


@pytest.mark.parametrize(
    ("url", "expected_count"),
    [
        ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ/#one/#two", 2),
        ("tgram://123456789:abcdefg_hijklmnop/100/200/300", 3),
        (f"twilio://AC{'a' * 32}:{'b' * 32}@15550000001/15550000002/15550000003", 2),
        ("matrix://user:password@127.0.0.1/#one/#two", 2),
        ("ifttt://key@one/two", 2),
        ("rocket://user:password@127.0.0.1/#channel/@user", 2),
        ("dingtalk://12345678/15550000001/15550000002", 1),
        ("json://127.0.0.1/one/two", 1),
    ],
)
def test_url_is_split_into_its_targets(url, expected_count):
    services = split_service(create_service(url), url).values()
    assert len({service.url() for service in services}) == expected_count


@pytest.mark.parametrize(
    ("query", "expected"), [("verify=yes", (30, 30)), ("porto=1", (30, 30)), ("rto=5", (5, 5)), ("cto=2", (2, 30))]
)
def test_http_timeouts(query, expected):
    assert create_service(f"json://127.0.0.1/?{query}").request_timeout == expected


def test_read_timeout_applies_to_smtp(smtp_server):
    smtp_server.greeting_delay_s = 0.5
    url = f"{smtp_server.url}&to=a@a.example"
    results = send_test_messages(create_config(f"{url}&rto=0.2", f"{url}&cto=0.2"))
    assert results == {
        "notify-1-mailto": "the service is unreachable or rejected the message",
        "notify-2-mailto": None,
    }


def test_attempt_is_abandoned_after_its_total_timeout(webhook, monkeypatch):
    monkeypatch.setattr(recipients, "ATTEMPT_TIMEOUT_FACTOR", 0.001)
    webhook.responses_enabled.clear()
    (target,) = Recipient(webhook.url, 1).targets.values()
    assert target.send(MESSAGE) == ("the service did not finish its response within 0.03 s", False)


def test_exception_drops_one_alert_and_later_alerts_are_sent(open_sink, webhook, alerts):
    sink = open_sink(webhook.url)
    alerts[0].time = 1e30
    sink.send_events(alerts[:1])
    health = wait_until_empty(sink)
    assert health.dropped_count == 1 and "internal error" in health.error and SECRET not in health.error
    sink.send_events(alerts[1:])
    assert wait_until_empty(sink).error is None and webhook.titles == TITLES[1:]
