"""Delivers alerts to one `notify` URL, in order, with retries, and across restarts."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from streamgenre.events import Alert, AnyEvent
from streamgenre.files import write_atomically
from streamgenre.guard import describe_exception
from streamgenre.output.lines import format_alert_headline
from streamgenre.settings import Config
from streamgenre.sinks.apprise_errors import DeliveryError
from streamgenre.sinks.base import Sink, SinkHealth
from streamgenre.sinks.recipients import Message, Recipient, Target, combine_errors

MAX_QUEUED_ALERT_COUNT = 2000
MIN_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 60.0
MAX_ALERT_AGE_S = 86400.0


class _DeliveryCursor:
    """The last `seq` of each source that was delivered to a target or dropped, persisted so that a restart can resume.

    A target that has no cursor file starts from the file of its whole URL, if that exists.
    """

    def __init__(self, state_dir: Path, url_key: str, target_id: str, stored_alerts: Sequence[Alert]) -> None:
        url_path = _get_cursor_path(state_dir, url_key)
        self._path = _get_cursor_path(state_dir, f"{url_key} {target_id}") if target_id else url_path
        self._seqs = {alert.source: alert.seq for alert in stored_alerts}  # A new recipient skips past alerts.
        for path in (self._path, url_path):
            with suppress(OSError, ValueError):
                self._seqs = msgspec.json.decode(path.read_bytes(), type=dict[str, int])
                break
        self._save_file()

    def is_pending(self, alert: Alert) -> bool:
        return alert.seq > self._seqs.get(alert.source, 0)

    def commit_alert(self, alert: Alert) -> None:
        self._seqs[alert.source] = alert.seq
        self._save_file()

    def _save_file(self) -> None:
        with suppress(OSError):  # A full disk must not stop delivery. At worst, a restart repeats some alerts.
            self._path.parent.mkdir(exist_ok=True)
            with write_atomically(self._path, durable=False) as file:
                file.write(msgspec.json.encode(self._seqs))


def _get_cursor_path(state_dir: Path, key: str) -> Path:
    return state_dir / "notified" / hashlib.sha256(key.encode()).hexdigest()[:16]


class _TargetQueue:
    """Sends alerts to one target in order, on a dedicated thread."""

    def __init__(self, target: Target, cursor: _DeliveryCursor) -> None:
        self.cursor = cursor
        self.dropped_count = 0
        self.retry_count = 0
        self.error: DeliveryError | None = None
        """The result of the latest attempt."""
        self._target = target
        self._queue: deque[Alert] = deque()
        self._in_flight_alert: Alert | None = None
        self._condition = threading.Condition()
        self._closed = threading.Event()
        threading.Thread(target=self._run_delivery_loop, name="notifications", daemon=True).start()

    @property
    def queued_count(self) -> int:
        with self._condition:
            return len(self._queue) + (1 if self._in_flight_alert else 0)

    def enqueue_alert(self, alert: Alert) -> None:
        with self._condition:
            if len(self._queue) == MAX_QUEUED_ALERT_COUNT:
                self._queue.popleft()
                self.dropped_count += 1
            self._queue.append(alert)
            self._condition.notify_all()

    def wait_until_drained(self, deadline: float) -> None:
        """Wait until the queue is empty, an attempt has to be retried, or the monotonic time is `deadline`."""
        with self._condition:
            self._condition.wait_for(
                lambda: not self.queued_count or (self.error and not self.error.is_permanent),
                deadline - time.monotonic(),
            )

    def close(self) -> None:
        with self._condition:
            self._closed.set()
            self._condition.notify_all()

    def _run_delivery_loop(self) -> None:
        while alert := self._wait_for_alert():
            try:
                self._deliver_alert(alert)
            except Exception as error:
                self._set_result(DeliveryError(describe_exception(error), is_permanent=True), is_dropped=True)

    def _wait_for_alert(self) -> Alert | None:
        """Block until an alert is queued, and mark it as in flight. Return None once the queue is closed."""
        with self._condition:
            self._in_flight_alert = None
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._queue or self._closed.is_set())
            if not self._closed.is_set():
                self._in_flight_alert = self._queue.popleft()
            return self._in_flight_alert

    def _deliver_alert(self, alert: Alert) -> None:
        """Send `alert` with exponential backoff until success, a permanent error, expiry or `close`."""
        message = _format_message(alert)
        retry_delay_s = MIN_RETRY_DELAY_S
        while (error := self._target.send(message)) and not error.is_permanent and not _is_expired(alert):
            self._set_result(error, is_dropped=False)
            if self._closed.wait(retry_delay_s):
                return
            retry_delay_s = min(2 * retry_delay_s, MAX_RETRY_DELAY_S)
            self.retry_count += 1
        self._set_result(error, is_dropped=error is not None)
        self.cursor.commit_alert(alert)

    def _set_result(self, error: DeliveryError | None, is_dropped: bool) -> None:
        with self._condition:
            self.error = error
            self.dropped_count += is_dropped
            self._condition.notify_all()


class NotificationSink(Sink):
    """Sends alerts to one recipient, with a queue for each target. `stored_alerts` are the alerts in the history."""

    def __init__(
        self, recipient: Recipient, config: Config, state_dir: Path, daemon_id: str, stored_alerts: Sequence[Alert]
    ) -> None:
        stored_alerts = sorted(stored_alerts, key=lambda alert: alert.seq)
        self.recipient = recipient
        self.apply_config(config)
        self._queues = [
            _TargetQueue(target, _DeliveryCursor(state_dir, f"{daemon_id} {recipient.url}", target_id, stored_alerts))
            for target_id, target in recipient.targets.items()
        ]
        recent_alerts = [alert for alert in stored_alerts if not _is_expired(alert) and self._should_notify(alert)]
        for queue in self._queues:
            for alert in filter(queue.cursor.is_pending, recent_alerts):
                queue.enqueue_alert(alert)

    def apply_config(self, config: Config) -> None:
        self._alert_settings = [setting for setting in config.alerts if self.recipient.url in setting.notify]

    def send_events(self, events: Sequence[AnyEvent]) -> None:
        for event in events:
            if isinstance(event, Alert) and self._should_notify(event):
                for queue in self._queues:
                    queue.enqueue_alert(event)

    def _should_notify(self, alert: Alert) -> bool:
        return any(
            setting.after_s == alert.after_s and setting.applies_to(alert.source, alert.rule)
            for setting in self._alert_settings
        )

    def get_health(self) -> SinkHealth:
        queued_count = sum(queue.queued_count for queue in self._queues)
        dropped_count = sum(queue.dropped_count for queue in self._queues)
        retry_count = sum(queue.retry_count for queue in self._queues)
        error = combine_errors([queue.error for queue in self._queues])
        description, is_permanent = error or (None, False)
        return SinkHealth(self.recipient.name, queued_count, dropped_count, retry_count, description, is_permanent)

    def drain_queue(self, deadline: float) -> None:
        for queue in self._queues:
            queue.wait_until_drained(deadline)

    def close(self) -> None:
        for queue in self._queues:
            queue.close()


def _format_message(alert: Alert) -> Message:
    timestamp = datetime.fromtimestamp(alert.time).astimezone()
    body = f"{alert.source}: {alert.detail} ({alert.rule} alert, {alert.state} {timestamp:%Y-%m-%d %H:%M:%S %Z})"
    return Message(format_alert_headline(alert), body, "failure" if alert.state == "raised" else "success")


def _is_expired(alert: Alert) -> bool:
    return time.time() - alert.time > MAX_ALERT_AGE_S
