"""Finds the retained topics that this daemon published under earlier settings, and that the current ones exclude."""

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamgenre.files import write_atomically
from streamgenre.settings import MqttSettings
from streamgenre.sinks.mqtt_topics import OFFLINE, build_discovery_messages, get_source_topic

PREFIXES_FILE_NAME = "mqtt-prefixes"


class Prefixes(NamedTuple):
    prefix: str
    discovery_prefix: str


class _State(msgspec.Struct):
    """The fields of a retained state that identify its publisher."""

    source: str
    daemon: str


class _Device(msgspec.Struct):
    name: str


class _DiscoveryConfig(msgspec.Struct):
    """The fields of a retained discovery config that identify its source."""

    state_topic: str
    device: _Device


def record_prefixes(state_dir: Path, settings: MqttSettings) -> set[Prefixes]:
    """Add the prefixes of `settings` to those stored in `state_dir`, and return all of them."""
    path = state_dir / PREFIXES_FILE_NAME
    prefixes = {Prefixes(settings.prefix, settings.discovery_prefix)}
    with suppress(OSError, ValueError):
        prefixes |= msgspec.json.decode(path.read_bytes(), type=set[Prefixes])
    with suppress(OSError), write_atomically(path, durable=False) as file:  # A full disk must not stop publishing.
        file.write(msgspec.json.encode(sorted(prefixes)))
    return prefixes


class StaleTopicFinder:
    """Receives the broker's retained messages on the client's thread, and evaluates them on the main thread.

    A state belongs to this daemon if its `daemon` is `daemon_id`, or it is that of a configured source. A discovery
    config belongs to the owner of its `state_topic`.
    """

    def __init__(self, settings: MqttSettings, daemon_id: str, previous_prefixes: Collection[Prefixes]) -> None:
        self._settings = settings
        self._daemon_id = daemon_id
        prefixes = {Prefixes(settings.prefix, settings.discovery_prefix), *previous_prefixes}
        self._settings_variants = [replace(settings, **pair._asdict()) for pair in sorted(prefixes)]
        self._previous_status_topics = {f"{prefix}/status" for prefix, _ in prefixes if prefix != settings.prefix}
        self._messages: deque[tuple[str, bytes]] = deque()
        self._owned_state_topics: set[str] = set()

    @property
    def topic_filters(self) -> list[str]:
        """The filters in subscription order. States come first, since they determine the owner of the other topics."""
        state_filters = {f"{variant.prefix}/+/state" for variant in self._settings_variants}
        config_filters = {f"{variant.discovery_prefix}/+/+/config" for variant in self._settings_variants}
        return [*state_filters, *config_filters, *self._previous_status_topics]

    def add_message(self, topic: str, payload: bytes) -> None:
        self._messages.append((topic, payload))

    def pop_stale_topics(self, sources: Collection[str]) -> list[str]:
        """Return the stale topics among the messages added since the last call. `sources` are the configured names."""
        stale_topics = []
        while self._messages:
            topic, payload = self._messages.popleft()
            with suppress(ValueError, RecursionError):  # Other programs publish under the same filters.
                if self._is_stale(topic, payload, sources):
                    stale_topics.append(topic)
        return stale_topics

    def _is_stale(self, topic: str, payload: bytes, sources: Collection[str]) -> bool:
        if topic in self._previous_status_topics:
            was_owned = any(
                owned_topic.rsplit("/", 2)[0] + "/status" == topic for owned_topic in self._owned_state_topics
            )
            return was_owned and payload == OFFLINE.encode()
        if topic.endswith("/state"):
            state = msgspec.json.decode(payload, type=_State)
            valid_topics = {get_source_topic(variant, state.source, "state") for variant in self._settings_variants}
            if state.daemon != self._daemon_id or topic not in valid_topics:
                self._owned_state_topics.discard(topic)
                return False
            self._owned_state_topics.add(topic)
            return not self._is_current_state(topic, state.source, sources)
        config = msgspec.json.decode(payload, type=_DiscoveryConfig)
        source = config.device.name
        is_current = self._is_current_state(config.state_topic, source, sources)
        if not is_current and config.state_topic not in self._owned_state_topics:
            return False
        if is_current and self._settings.discovery and topic in build_discovery_messages(self._settings, source):
            return False
        # A config that a user wrote for the same state has another topic, and is not deleted.
        return any(topic in build_discovery_messages(variant, source) for variant in self._settings_variants)

    def _is_current_state(self, topic: str, source: str, sources: Collection[str]) -> bool:
        return source in sources and topic == get_source_topic(self._settings, source, "state")
