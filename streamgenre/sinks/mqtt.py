"""Publishes each source's state, segments and alerts to an MQTT broker."""

import json
import time
from collections import deque
from collections.abc import Collection, Sequence

from paho.mqtt.client import Client, MQTTMessage

from streamgenre.events import Alert, AnyEvent, Change, Segment, Status, Title
from streamgenre.settings import Config, MqttSettings
from streamgenre.sinks.base import DaemonHealth, Sink, SinkHealth
from streamgenre.sinks.mqtt_cleanup import Prefixes, StaleTopicFinder
from streamgenre.sinks.mqtt_client import BrokerConnection
from streamgenre.sinks.mqtt_topics import (
    OFFLINE,
    ONLINE,
    build_discovery_messages,
    get_availability_topic,
    get_source_topic,
)
from streamgenre.source_state import SourceState

MAX_QUEUED_EVENT_COUNT = 10_000
MAX_UNACKNOWLEDGED_COUNT = 500


class MqttSink(Sink):
    """Publishes through a Paho client, whose thread does all network I/O. The main loop only passes it messages.

    Segments and alerts are queued. Retained topics are not, since only the latest payload of each matters.
    """

    def __init__(self, settings: MqttSettings, daemon_id: str, previous_prefixes: Collection[Prefixes] = ()) -> None:
        self.settings = settings
        self._sources: set[str] = set()
        self._daemon_id = daemon_id
        self._states: dict[str, SourceState] = {}
        self._active_rules_by_source: dict[str, list[str]] = {}
        self._retained_payloads: dict[str, str] = {}
        self._unsent_payloads: dict[str, str] = {}
        """The retained payloads that have not been published yet, by topic."""
        self._queue: deque[Segment | Alert] = deque()
        self._stale_topic_finder = StaleTopicFinder(settings, daemon_id, previous_prefixes)
        self._sent_count = 0
        self._dropped_count = 0
        self._initialized_connection_count = 0
        self._connection = BrokerConnection(settings, f"streamgenre{daemon_id}")
        self._client = self._connection.client
        self._client.will_set(get_availability_topic(settings), OFFLINE, qos=1, retain=True)
        self._client.on_message = self._on_message
        self._client.loop_start()

    def apply_config(self, config: Config) -> None:
        previous_sources = self._sources
        self._sources = {source.name for source in config.sources}
        for source in previous_sources - self._sources:
            self._delete_source_topics(source)

    def send_events(self, events: Sequence[AnyEvent]) -> None:
        for event in events:
            if isinstance(event, Segment | Alert):
                self._enqueue_event(event)
            elif isinstance(event, Status | Change | Title):
                self._update_state(event)
        self._publish_pending()

    def update_health(self, health: DaemonHealth) -> None:
        previous_rules_by_source = self._active_rules_by_source
        self._active_rules_by_source = {}
        for source, rule in sorted({(alert.source, alert.rule) for alert in health.alerts}):
            self._active_rules_by_source.setdefault(source, []).append(rule)
        for source in {*previous_rules_by_source, *self._active_rules_by_source}:
            if source in self._states:
                self._retain_state(source)
        for topic in self._stale_topic_finder.pop_stale_topics(self._sources):
            self._unsent_payloads[topic] = ""
        self._publish_pending()

    def get_health(self) -> SinkHealth:
        queued_count = len(self._queue) + len(self._unsent_payloads) + self._unacknowledged_count
        return SinkHealth(
            "mqtt", queued_count, self._dropped_count, self._connection.retry_count, self._connection.error
        )

    def drain_queue(self, deadline: float) -> None:
        while self.get_health().queued_count and not self._connection.error and time.monotonic() < deadline:
            self._publish_pending()
            self._connection.wait_for_acknowledgement(0.05)

    def close(self) -> None:
        """Publish `offline` and disconnect. If the process exits first, the last will has the same payload."""
        self._client.publish(get_availability_topic(self.settings), OFFLINE, retain=True)
        self._client.disconnect()

    @property
    def _unacknowledged_count(self) -> int:
        return self._sent_count - self._connection.acknowledged_count

    def _enqueue_event(self, event: Segment | Alert) -> None:
        if len(self._queue) == MAX_QUEUED_EVENT_COUNT:
            self._queue.popleft()
            self._dropped_count += 1
        self._queue.append(event)

    def _update_state(self, event: Status | Change | Title) -> None:
        """Apply `event` to its source's state. A source has no state until its first status."""
        source = event.source
        if source in self._states:
            self._states[source].apply_event(event)
        elif source in self._sources and isinstance(event, Status):
            self._states[source] = SourceState(event)
            if self.settings.discovery:
                for topic, payload in build_discovery_messages(self.settings, source).items():
                    self._set_retained(topic, payload)
        else:
            return
        self._retain_state(source)

    def _retain_state(self, source: str) -> None:
        state = self._states[source]
        payload = {
            "source": source,
            "daemon": self._daemon_id,
            "alerts": self._active_rules_by_source.get(source, []),
            "state": state.status.state,
            "detail": state.status.detail,
            "since": state.status.since,
            "title": state.title,
            "kind": state.kind,
            "genre": state.genres[0] if state.genres else None,
            "genres": state.genres,
            "confidence": state.confidence,
            "track_id": state.track_id,
            "category": state.category,
        }
        self._set_retained(get_source_topic(self.settings, source, "state"), json.dumps(payload))

    def _set_retained(self, topic: str, payload: str) -> None:
        if self._retained_payloads.get(topic) != payload:
            self._retained_payloads[topic] = self._unsent_payloads[topic] = payload

    def _delete_source_topics(self, source: str) -> None:
        """Publish empty retained messages, which delete the topics and their Home Assistant entities."""
        self._states.pop(source, None)
        discovery_topics = build_discovery_messages(self.settings, source) if self.settings.discovery else {}
        for topic in [*discovery_topics, get_source_topic(self.settings, source, "state")]:
            self._retained_payloads.pop(topic, None)
            self._unsent_payloads[topic] = ""

    def _publish_pending(self) -> None:
        if not self._client.is_connected():
            return
        if self._initialized_connection_count != self._connection.connection_count:
            self._initialize_session()
        while (self._unsent_payloads or self._queue) and self._unacknowledged_count < MAX_UNACKNOWLEDGED_COUNT:
            self._sent_count += 1
            if self._unsent_payloads:
                topic = next(iter(self._unsent_payloads))
                self._client.publish(topic, self._unsent_payloads.pop(topic), qos=1, retain=True)
            else:
                event = self._queue.popleft()
                self._client.publish(get_source_topic(self.settings, event.source, event.type), event.to_json(), qos=1)

    def _initialize_session(self) -> None:
        """Resend every retained topic, which a restarted broker may have lost, and look for stale ones."""
        self._initialized_connection_count = self._connection.connection_count
        self._unsent_payloads = {
            get_availability_topic(self.settings): ONLINE,
            **self._retained_payloads,
            **self._unsent_payloads,
        }
        topic_filters = self._stale_topic_finder.topic_filters
        for topic_filter in topic_filters:  # The broker sends the retained messages immediately on subscription.
            self._client.subscribe(topic_filter)
        self._client.unsubscribe(topic_filters)

    def _on_message(self, _client: Client, _userdata: object, message: MQTTMessage) -> None:
        if message.retain:
            self._stale_topic_finder.add_message(message.topic, bytes(message.payload))
