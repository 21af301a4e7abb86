"""Dispatches events to the sinks and the alert evaluator. A sink's libraries are imported only if it is enabled."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from streamgenre.alerts.evaluator import AlertEvaluator, select_active_alerts
from streamgenre.alerts.quotas import QuotaChecker, validate_quota_names
from streamgenre.events import Alert, AnyEvent, Status
from streamgenre.guard import ExceptionGuard
from streamgenre.history.writer import HistoryWriter
from streamgenre.output.lines import format_alert_headline
from streamgenre.settings import Config
from streamgenre.sinks.base import DaemonHealth, Sink, SinkHealth
from streamgenre.sinks.zeromq import ZeroMqSink, load_client_keys
from streamgenre.text import replace_surrogates

if TYPE_CHECKING:
    from streamgenre.sinks.mqtt import MqttSink
    from streamgenre.sinks.notifications import NotificationSink

DRAIN_TIMEOUT_S = 0.5
EXTENDED_DRAIN_TIMEOUT_S = 10.0
"""The drain timeout when all files have ended and no stop was requested."""
DRAIN_POLL_INTERVAL_S = 0.1
log = logging.getLogger(__name__)


def validate_sink_config(config: Config, genres: Sequence[str]) -> None:
    """Raise ConfigError if `EventDispatcher` could not use `config`. No connection is made."""
    if config.curve:
        load_client_keys(config.curve)
    validate_quota_names(config, genres)
    if config.mqtt:
        from streamgenre.sinks.mqtt_client import BrokerConnection

        BrokerConnection(config.mqtt)
    if any(table.notify for table in config.alerts):
        from streamgenre.sinks.recipients import create_recipients

        create_recipients(config)


class EventDispatcher:
    """Opens the configured sinks, sends every event to each of them, and evaluates the alert rules.

    After construction, an exception in a sink or the alert evaluator is not raised: it is logged and reported in
    `DaemonHealth`.
    """

    def __init__(self, config: Config, genres: Sequence[str], state_dir: Path, history: HistoryWriter) -> None:
        self._state_dir = state_dir
        self._history = history
        self._health = DaemonHealth()
        self._sink_reports: list[SinkHealth] = []
        self._drain_timeout_s = DRAIN_TIMEOUT_S
        self._is_stop_requested: Callable[[], bool] = lambda: False
        self._guards: dict[Sink, ExceptionGuard] = {}
        self._alerts_guard = ExceptionGuard("alerts")
        self._reload_guard = ExceptionGuard("reload")
        self._alert_evaluator = AlertEvaluator(config, select_active_alerts(history.get_alerts()), time.monotonic())
        self._quota_checker: QuotaChecker | None = None
        self._web_sink: Sink | None = None
        self._mqtt_sink: MqttSink | None = None
        self._notification_sinks: dict[str, NotificationSink] = {}
        with ExitStack() as stack:
            self._zeromq_sink = ZeroMqSink(config, history)
            stack.callback(self._close_sink, self._zeromq_sink)
            if config.http != "off":
                from streamgenre.web.sink import WebSink

                self._web_sink = WebSink(config, state_dir)
                stack.callback(self._close_sink, self._web_sink)
            self.apply_config(config, genres)
            self._stack = stack.pop_all()
        self.sockets = self._zeromq_sink.sockets
        """The sockets that the main loop polls for `serve_sockets`."""
        self.replay_endpoint = self._zeromq_sink.replay_endpoint
        log.info("publishing on %s; history in %s", self._zeromq_sink.endpoint, state_dir)

    def __enter__(self) -> "EventDispatcher":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + self._drain_timeout_s
        # MQTT is first because it sends only during `drain_queue`; notification sinks have their own threads.
        remote_sinks = [sink for sink in (self._mqtt_sink, *self._notification_sinks.values()) if sink]
        while time.monotonic() < deadline:
            poll_deadline = min(time.monotonic() + DRAIN_POLL_INTERVAL_S, deadline)
            self._drain_sinks(remote_sinks, poll_deadline)
            is_drained = time.monotonic() < poll_deadline
            if self._is_stop_requested():
                deadline = min(deadline, time.monotonic() + DRAIN_TIMEOUT_S)
            if is_drained:
                break
        self._drain_sinks([sink for sink in (self._web_sink, self._zeromq_sink) if sink], deadline)
        for sink in remote_sinks:
            self._close_sink(sink)
        if self._quota_checker:
            self._quota_checker.close()
        self._stack.close()

    def _drain_sinks(self, sinks: Sequence[Sink], deadline: float) -> None:
        for sink in sinks:
            with self._get_guard(sink):
                sink.drain_queue(deadline)

    def _close_sink(self, sink: Sink) -> None:
        health = self._get_health(sink)
        if health.queued_count and sink is not self._web_sink:
            log.warning("%s: closed with unsent messages: %d", health.name, health.queued_count)
        with self._guards.pop(sink):
            sink.close()

    def _get_guard(self, sink: Sink) -> ExceptionGuard:
        """Return the guard of `sink`, which is named after its class until `_get_health` has read the name."""
        if sink not in self._guards:
            self._guards[sink] = ExceptionGuard(type(sink).__name__)
        return self._guards[sink]

    def _get_health(self, sink: Sink) -> SinkHealth:
        guard = self._get_guard(sink)
        health = SinkHealth(guard.name)
        with guard:
            health = sink.get_health()
            guard.name = health.name
        return health

    @property
    def _sinks(self) -> list[Sink]:
        return [
            sink
            for sink in (self._zeromq_sink, self._web_sink, self._mqtt_sink, *self._notification_sinks.values())
            if sink
        ]

    @property
    def subscriber_count(self) -> int:
        return self._zeromq_sink.subscriber_count

    def serve_sockets(self, readable: Collection[object]) -> bool:
        """Process subscriptions and serve a replay request. Return whether a client has subscribed."""
        has_subscribed = False
        with self._get_guard(self._zeromq_sink):
            has_subscribed = self._zeromq_sink.serve_sockets(readable)
        return has_subscribed

    def extend_drain_timeout(self, is_stop_requested: Callable[[], bool]) -> None:
        """Use EXTENDED_DRAIN_TIMEOUT_S at exit, unless `is_stop_requested` returns True."""
        self._drain_timeout_s = EXTENDED_DRAIN_TIMEOUT_S
        self._is_stop_requested = is_stop_requested

    def pop_due_alerts(self) -> list[Alert]:
        """Return new alerts, for the caller to number, store and publish."""
        alerts = []
        with self._alerts_guard:
            if self._quota_checker and (conditions := self._quota_checker.pop_conditions()) is not None:
                self._alert_evaluator.handle_quota_conditions(conditions)
            alerts = self._alert_evaluator.pop_due_alerts(time.monotonic())
        return alerts

    def publish_events(self, events: Sequence[AnyEvent]) -> None:
        if not events:
            return
        for sink in self._sinks:
            with self._get_guard(sink):
                sink.send_events(events)
        for event in events:
            if isinstance(event, Status):
                with self._alerts_guard:
                    self._alert_evaluator.handle_status(event)
            elif isinstance(event, Alert):
                log.warning("alert: %s: %s", format_alert_headline(event), event.detail)
        if any(isinstance(event, Alert) for event in events):
            self.update_health(self._health)

    def update_health(self, health: DaemonHealth) -> None:
        """Add the sink reports, active alerts and genres to `health`, and pass it to the sinks."""
        sink_reports = [self._get_health(sink) for sink in self._sinks]
        _log_health_changes(self._sink_reports, sink_reports)
        self._sink_reports = sink_reports
        self._health = replace(
            health,
            history_error=health.history_error and replace_surrogates(health.history_error),
            sinks=self._add_guard_errors(sink_reports),
            alerts=self._alert_evaluator.active_alerts,
            genres=self._genres,
        )
        for sink in self._sinks:
            with self._get_guard(sink):
                sink.update_health(self._health)

    def _add_guard_errors(self, sinks: Sequence[SinkHealth]) -> tuple[SinkHealth, ...]:
        """Set the error of each sink that raised recently, and add an entry for any other component that did."""
        sinks_by_name = {sink.name: sink for sink in sinks}
        quotas_guard = self._quota_checker.guard if self._quota_checker else None
        for guard in (*self._guards.values(), self._alerts_guard, self._reload_guard, quotas_guard):
            if guard and (error := guard.recent_error):
                sink = sinks_by_name.get(guard.name, SinkHealth(guard.name))
                sinks_by_name[guard.name] = replace(sink, error=error)
        return tuple(sinks_by_name.values())

    def apply_config(self, config: Config, genres: Sequence[str]) -> None:
        """Apply a `config` that has passed `validate_sink_config`. Unchanged sinks keep their queues."""
        self._genres = tuple(genres)
        with self._alerts_guard:
            self._alert_evaluator.apply_config(config)
        for apply_config in (self._restart_quota_checker, self._update_mqtt_sink, self._update_notification_sinks):
            with self._reload_guard:
                apply_config(config)
        for sink in self._sinks:
            with self._get_guard(sink):
                sink.apply_config(config)
        self.update_health(self._health)

    def _restart_quota_checker(self, config: Config) -> None:
        if self._quota_checker:
            self._quota_checker.close()
        self._quota_checker = QuotaChecker(config, self._state_dir)

    def _update_mqtt_sink(self, config: Config) -> None:
        if self._mqtt_sink and self._mqtt_sink.settings != config.mqtt:
            self._close_sink(self._mqtt_sink)
            self._mqtt_sink = None
        if config.mqtt and not self._mqtt_sink:
            from streamgenre.sinks.mqtt import MqttSink
            from streamgenre.sinks.mqtt_cleanup import record_prefixes

            self._mqtt_sink = MqttSink(
                config.mqtt, self._history.daemon_id, record_prefixes(self._state_dir, config.mqtt)
            )

    def _update_notification_sinks(self, config: Config) -> None:
        urls = {url for table in config.alerts for url in table.notify}
        for url in self._notification_sinks.keys() - urls:
            self._close_sink(self._notification_sinks.pop(url))
        if not urls:
            return

        from streamgenre.sinks.notifications import NotificationSink
        from streamgenre.sinks.recipients import create_recipients

        stored_alerts = self._history.get_alerts() if urls - self._notification_sinks.keys() else []
        for recipient in create_recipients(config):
            if sink := self._notification_sinks.get(recipient.url):
                sink.recipient = recipient  # Its index may have changed.
            else:
                sink = NotificationSink(recipient, config, self._state_dir, self._history.daemon_id, stored_alerts)
                self._notification_sinks[recipient.url] = sink


def _log_health_changes(previous_reports: Sequence[SinkHealth], current_reports: Sequence[SinkHealth]) -> None:
    previous_by_name = {sink.name: sink for sink in previous_reports}
    for sink in current_reports:
        previous = previous_by_name.get(sink.name, SinkHealth(sink.name))
        if sink.error and sink.error != previous.error:
            action = "the message is dropped" if sink.is_permanent else "retrying"
            log.warning("%s: %s; %s", sink.name, sink.error, action)
        elif previous.error and not sink.error:
            log.info("%s: recovered; %d messages dropped in total", sink.name, sink.dropped_count)
        elif sink.dropped_count and not previous.dropped_count and not sink.is_permanent:
            log.warning("%s: a queue is full, so messages are being dropped", sink.name)
