"""Alert rules, quota checks, notification delivery and the `alerts` command."""

import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamgenre
from streamgenre.alerts.evaluator import AlertCondition, AlertEvaluator, AlertSubject, select_active_alerts
from streamgenre.alerts.quotas import QuotaChecker, validate_quota_names
from streamgenre.events import Alert, Segment, Status
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import AlertSettings, Config, Source
from streamgenre.settings.schema import Quota
from streamgenre.sinks import notifications
from streamgenre.sinks.notifications import NotificationSink
from streamgenre.sinks.recipients import Recipient
from tests.support import run_cli, run_cli_failure, synthesis, wait_until
from tests.support.stations import iter_paced_chunks, make_response_head
from tests.support.webhook import SECRET, Webhook

FM_SOURCE = Source(name="fm", location="fm.pls")
JAZZ_QUOTA = Quota(name="jazz", genre="jazz", at_least=0.3)


def create_config(*tables, sources=(FM_SOURCE,), quotas=()):
    return Config(sources=sources, alerts=tables or (AlertSettings(),), quotas=quotas)


class AlertSimulation:
    """Drives an AlertEvaluator with a simulated clock, in steps of one second."""

    def __init__(self, config):
        self.config, self.now, self.alerts, self.transitions = config, 0, [], []
        self.restart_evaluator()

    def restart_evaluator(self):
        self.evaluator = AlertEvaluator(self.config, select_active_alerts(self.alerts), self.now)

    def advance_time(self, duration_s, state=None, **fields):
        if state:
            self.evaluator.handle_status(Status(source="fm", state=state, **fields))
        for _ in range(duration_s):
            self.now += 1
            for alert in self.evaluator.pop_due_alerts(self.now):
                alert.seq = len(self.alerts) + 1
                self.alerts.append(alert)
                self.transitions.append((self.now, alert.rule, alert.state))
        return self


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server


def test_alert_is_raised_after_its_delay_and_cleared_after_recovery():
    simulation = AlertSimulation(create_config()).advance_time(59, "lost").advance_time(100, "live")
    assert simulation.transitions == []
    simulation.advance_time(500, "lost", detail="refused").advance_time(100, "live")
    assert simulation.transitions == [(219, "lost", "raised"), (719, "lost", "cleared")]
    assert simulation.alerts[0].detail == "refused"


def test_flapping_raises_one_alert_and_brief_outages_raise_none():
    flapping_simulation, glitch_simulation = AlertSimulation(create_config()), AlertSimulation(create_config())
    for _ in range(50):
        flapping_simulation.advance_time(20, "lost").advance_time(5, "live")
        glitch_simulation.advance_time(5, "lost").advance_time(20, "live")
    flapping_simulation.advance_time(60)
    assert [state for _, _, state in flapping_simulation.transitions] == ["raised", "cleared"]
    assert glitch_simulation.transitions == []


def test_dead_air_stays_active_through_a_click_a_disconnection_and_a_restart():
    simulation = AlertSimulation(create_config(AlertSettings(on=("dead_air",), after_s=2))).advance_time(5, "dead_air")
    simulation.advance_time(16, "live").advance_time(5, "dead_air")
    simulation.advance_time(300, "lost").advance_time(5, "dead_air")
    simulation.advance_time(1, "ended", ending="stopped").restart_evaluator()
    simulation.advance_time(300, "connecting").advance_time(15, "live").advance_time(100, "dead_air")
    assert simulation.transitions == [(2, "dead_air", "raised")]
    assert simulation.advance_time(25, "live").transitions[1:] == [(simulation.now, "dead_air", "cleared")]


def test_tables_filter_by_source_and_rule_and_share_an_alert_with_equal_delay():
    tables = [AlertSettings(after_s=5), AlertSettings(after_s=5, sources=("fm",)), AlertSettings(after_s=30)]
    tables += [AlertSettings(after_s=1, sources=("am",)), AlertSettings(after_s=2, on=("dead_air",))]
    simulation = AlertSimulation(create_config(*tables)).advance_time(60, "lost")
    assert [alert.after_s for alert in simulation.alerts] == [5, 30]


@pytest.mark.parametrize("removal", ["ended", "source removed", "table removed", "removed while stopped"])
def test_alert_is_cleared_when_its_source_or_table_is_removed(removal):
    simulation = AlertSimulation(create_config()).advance_time(60, "lost")
    if removal == "ended":
        simulation.advance_time(0, "ended", ending="failed")
    elif removal == "removed while stopped":
        simulation.config = create_config(sources=())
        simulation.restart_evaluator()
    else:
        simulation.evaluator.apply_config(
            create_config(sources=()) if removal == "source removed" else Config(sources=(FM_SOURCE,))
        )
    assert [state for _, _, state in simulation.advance_time(200).transitions] == ["raised", "cleared"]
    assert simulation.evaluator.active_alerts == ()


@given(st.lists(st.tuples(st.sampled_from(["live", "lost", "dead_air", "connecting", "restart"]), st.integers(0, 40))))
def test_raised_and_cleared_alternate_and_match_the_source_state(steps):
    simulation = AlertSimulation(create_config(AlertSettings(after_s=20)))
    for state, duration_s in [*steps, ("live", 30)]:
        if state == "restart":
            simulation.restart_evaluator()
            continue
        previous_count = len(simulation.transitions)
        simulation.advance_time(duration_s, state)
        new_transitions = simulation.transitions[previous_count:]
        assert all(rule == state for _, rule, alert_state in new_transitions if alert_state == "raised")
        if state in ("lost", "dead_air") and duration_s >= 20:
            assert state in [alert.rule for alert in simulation.evaluator.active_alerts]
    for rule in ("lost", "dead_air"):
        states = [alert.state for alert in simulation.alerts if alert.rule == rule]
        assert states == ["raised", "cleared"] * (len(states) // 2)


def test_quota_oscillating_at_its_limit_is_raised_once_and_cleared_after_recovery():
    simulation = AlertSimulation(create_config(quotas=(JAZZ_QUOTA,)))
    for is_at_risk in [True, False] * 10 + [True]:
        simulation.evaluator.handle_quota_conditions(
            {AlertSubject(name, "quota", "jazz"): AlertCondition(is_at_risk, "29%") for name in ("fm", "gone")}
        )
        simulation.advance_time(240)
    simulation.evaluator.handle_quota_conditions({})
    assert len(simulation.advance_time(3600).alerts) == 1
    simulation.evaluator.handle_quota_conditions({AlertSubject("fm", "quota", "jazz"): AlertCondition(False, "")})
    simulation.advance_time(600)
    assert [(alert.source, alert.quota, alert.state) for alert in simulation.alerts] == [
        ("fm", "jazz", "raised"),
        ("fm", "jazz", "cleared"),
    ]


def test_quotas_are_evaluated_from_the_history(tmp_path, monkeypatch):
    noon = 1_798_891_200.0
    with closing(HistoryWriter(tmp_path)) as store:
        for source, genre in (("fm", "rock"), ("am", "jazz")):
            labels = {"kind": "music", "genres": [genre], "scores": {}, "model": "m"}
            store.add_event(
                Segment(source=source, seq=1, start=0, end=600, start_time=noon - 600, end_time=noon, **labels)
            )
    monkeypatch.setattr(time, "time", lambda: noon)
    daily_quota = Quota(name="jazz", genre="jazz", at_least=0.3, per="day", tz="UTC")
    config = create_config(sources=(FM_SOURCE, Source(name="am", location="am.pls")), quotas=(daily_quota,))
    with closing(QuotaChecker(config, tmp_path)) as checker:
        conditions = wait_until(checker.pop_conditions)
    is_failing_by_source = {subject.source: condition.is_failing for subject, condition in conditions.items()}
    assert is_failing_by_source == {"fm": True, "am": False}


def test_misspelt_quota_names_get_suggestions(caplog):
    with pytest.raises(streamgenre.StreamgenreError, match="did you mean 'jazz'"):
        validate_quota_names(create_config(quotas=(Quota(name="q", genre="jaz", at_least=0.3),)), ["jazz"])
    validate_quota_names(
        create_config(quotas=(Quota(name="q", sources=("FM",), genre="Jazz", at_least=0.3),)), ["jazz"]
    )
    assert "did you mean 'fm'" in caplog.text


def make_lost_alert(seq, source="fm", **fields):
    state = "raised" if seq % 2 else "cleared"
    return Alert(source=source, seq=seq, rule="lost", state=state, **{"after_s": 60, "time": time.time(), **fields})


@pytest.fixture
def open_sink(webhook, tmp_path, exit_stack, monkeypatch):
    monkeypatch.setattr(notifications, "MIN_RETRY_DELAY_S", 0.05)

    def create_sink(*stored_alerts):
        config = create_config(AlertSettings(sources=("fm",), notify=(webhook.url,)), AlertSettings(after_s=5))
        return exit_stack.enter_context(
            closing(NotificationSink(Recipient(webhook.url, 1), config, tmp_path, "d", stored_alerts))
        )

    return create_sink


def test_notifications_are_filtered_and_retried_in_order(open_sink, webhook, caplog):
    webhook.status = 503
    sink = open_sink()
    sink.send_events([make_lost_alert(1), make_lost_alert(1, "am"), make_lost_alert(2), make_lost_alert(3, after_s=5)])
    wait_until(lambda: sink.get_health().retry_count >= 2)
    assert sink.get_health().error and SECRET not in f"{sink.get_health()} {caplog.text}"
    webhook.status = 200
    wait_until(lambda: not sink.get_health().queued_count)
    assert webhook.titles == ["fm: stream lost", "fm: stream lost cleared"]
    assert [message["type"] for message in webhook.messages] == ["failure", "success"]


def test_restart_sends_only_undelivered_alerts(open_sink, webhook):
    alerts = [make_lost_alert(seq, detail=f"number {seq}") for seq in range(1, 6)]
    first_sink = open_sink(*alerts[:2])
    first_sink.send_events(alerts[2:3])
    first_sink.drain_queue(time.monotonic() + 30)
    first_sink.close()
    open_sink(*alerts).drain_queue(time.monotonic() + 30)
    assert [message["message"][:12] for message in webhook.messages] == [f"fm: number {seq}" for seq in (3, 4, 5)]


def test_hung_recipient_does_not_block_and_its_drops_are_counted(open_sink, webhook, monkeypatch):
    monkeypatch.setattr(notifications, "MAX_QUEUED_ALERT_COUNT", 10)
    webhook.responses_enabled.clear()
    sink = open_sink()
    sink.send_events([make_lost_alert(seq) for seq in range(1, 101)])
    health = sink.get_health()
    assert health.queued_count in (10, 11) and health.queued_count + health.dropped_count == 100


def test_stream_text_cannot_inject_mentions_links_or_markup(open_sink, webhook):
    open_sink().send_events([make_lost_alert(1, detail="HTTP 503 <!channel> @everyone [here](x) <b>\x1b[2J\r\nBcc: x")])
    (message,) = wait_until(lambda: webhook.messages)
    assert "HTTP 503" in message["message"] and not set(message["message"]) & set("<>@[]\x1b\r\n")


def test_notify_urls_are_validated_and_tested_without_leaking_secrets(webhook, tmp_path, exit_stack):
    failing_webhook = exit_stack.enter_context(closing(Webhook()))
    failing_webhook.status = 403
    path = tmp_path / "c.toml"

    def write_config(*urls):
        path.write_text(f"[[alerts]]\nnotify = {json.dumps(urls)}\n")

    write_config(webhook.url, failing_webhook.url)
    result = run_cli("alerts", "--test", "--config", path, status=1)
    assert result.stdout == "notify-1-json: sent\n" and SECRET not in result.stderr
    assert "notify-2-json: the service returned error status 403" in result.stderr
    assert webhook.titles == ["streamgenre: test"]
    write_config(webhook.url, f"slak://{SECRET}/{SECRET}")
    message = run_cli_failure("run", "--check", "--config", path, "show.mp3")
    assert "notify URL 2" in message and SECRET not in message and len(webhook.messages) == 1
    assert "no destination to test" in run_cli_failure("alerts", "--test")


def test_apprise_and_paho_are_imported_lazily():
    code = "import sys, streamgenre.cli.run, streamgenre.cli.alerts; assert not {'apprise', 'paho'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_daemon_raises_once_across_a_crash_and_clears_on_recovery(launch_daemon, station, long_mp3, webhook, tmp_path):
    silence = synthesis.encode_mp3_stream(synthesis.make_silence(120))
    silent_url = station.add_route("/quiet", lambda _: iter_paced_chunks(make_response_head() + silence))
    hung_webhook = Webhook()
    hung_webhook.responses_enabled.clear()
    (tmp_path / "c.toml").write_text(
        f'dead_air_s = 2\n[[alerts]]\nafter_s = 1\nnotify = ["{hung_webhook.url}", "{webhook.url}"]'
    )
    with closing(hung_webhook):
        daemon, subscriber = launch_daemon(
            f"fm={station.get_url('/fm')}", f"quiet={silent_url}", "--config", tmp_path / "c.toml"
        )
        wait_until(lambda: len(webhook.messages) == 2)
        assert sorted(webhook.titles) == ["fm: stream lost", "quiet: dead air"]
        subscriber.wait_for_event("status", start_index=len(subscriber.events))
        daemon.stop(signal.SIGKILL)
        event_count = len(subscriber.events)
        daemon.start()
        subscriber.wait_for_event("status", start_index=event_count, source="fm", state="lost")
        station.add_route("/fm", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
        wait_until(lambda: len(webhook.messages) == 3, 60)
    assert webhook.titles[2] == "fm: stream lost cleared"

    listed_alerts = json.loads(run_cli("alerts", "--state-dir", daemon.state_dir, "--format", "json").stdout)
    assert listed_alerts == subscriber.select_events("alert") and len(listed_alerts) == 3
    table = run_cli("alerts", "--standing", "--state-dir", daemon.state_dir).stdout
    assert "quiet" in table and "fm" not in table
    alert_subscription = streamgenre.subscribe(
        daemon.endpoint, sources="fm", types="alert", from_start=True, timeout_s=30
    )
    assert [next(alert_subscription).state, next(alert_subscription).state] == ["raised", "cleared"]
    default_subscription = streamgenre.subscribe(daemon.endpoint, sources="fm", from_start=True, timeout_s=30)
    replayed_events = takewhile(lambda event: event.type != "status", default_subscription)
    assert "alert" not in {event.type for event in replayed_events}
    assert SECRET not in daemon.log_path.read_text()


def test_reload_raises_and_clears_a_quota_alert(launch_daemon, station, long_mp3, webhook, tmp_path):
    path = tmp_path / "c.toml"
    path.write_text("")
    stream_url = station.add_route("/fm", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
    daemon, subscriber = launch_daemon(f"fm={stream_url}", "--config", path, "--fixed-segments", 2)
    subscriber.wait_for_event("segment")
    zone = f"Etc/GMT{time.gmtime().tm_hour - 12:+}"  # A zone where it is noon, so that over 5% of the day has passed.
    quota = f'[[quotas]]\nname = "talk"\nkind = "speech"\nat_least = 0.9\nper = "day"\ntz = "{zone}"\n'
    alerts = f'[[alerts]]\nafter_s = 1\nnotify = ["{webhook.url}"]\n'
    for text, state in ((quota + alerts, "raised"), (alerts, "cleared")):
        path.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        subscriber.wait_for_event("alert", rule="quota", quota="talk", state=state)
    wait_until(lambda: len(webhook.messages) == 2)
    assert webhook.titles == ['fm: quota "talk" at risk', 'fm: quota "talk" cleared']
