"""The MQTT topics and the Home Assistant discovery messages. docs/mqtt.md lists them."""

import hashlib
import json
import re
from urllib.parse import quote

from streamgenre import __version__
from streamgenre.settings import MqttSettings

ONLINE, OFFLINE = "online", "offline"

_ENTITIES = {
    "genre": ("sensor", {"name": "Genre", "value_template": "{{ value_json.genre or value_json.kind }}"}),
    "title": ("sensor", {"name": "Title", "value_template": "{{ (value_json.title or '')[:255] }}"}),
    "state": ("sensor", {"name": "State", "value_template": "{{ value_json.state }}"}),
    "alert": (
        "binary_sensor",
        {"name": "Alert", "device_class": "problem", "value_template": "{{ 'ON' if value_json.alerts else 'OFF' }}"},
    ),
}
"""The templates are constant, so stream metadata cannot inject code. An entity's state is limited to 255 characters."""


def get_availability_topic(settings: MqttSettings) -> str:
    return f"{settings.prefix}/status"


def get_source_topic(settings: MqttSettings, source: str, suffix: str) -> str:
    """Return PREFIX/SOURCE/SUFFIX. Wildcards and unprintable characters are escaped, or the broker would disconnect."""
    topic_level = "".join(
        quote(character) if character in "+#%" or not character.isprintable() else character for character in source
    )
    return f"{settings.prefix}/{topic_level}/{suffix}"


def build_discovery_messages(settings: MqttSettings, source: str) -> dict[str, str]:
    """Return the payloads, by topic, that register `source` as one Home Assistant device."""
    state_topic = get_source_topic(settings, source, "state")
    digest = hashlib.sha256(state_topic.encode()).hexdigest()[:8]
    device_id = f"streamgenre_{re.sub('[^A-Za-z0-9]+', '_', source)}_{digest}"
    common_fields = {
        "state_topic": state_topic,
        "availability_topic": get_availability_topic(settings),
        "device": {"identifiers": [device_id], "name": source, "model": "streamgenre", "sw_version": __version__},
        "origin": {"name": "streamgenre", "sw_version": __version__},
    }
    messages = {}
    for entity, (component, entity_fields) in _ENTITIES.items():
        unique_id = f"{device_id}_{entity}"
        topic = f"{settings.discovery_prefix}/{component}/{unique_id}/config"
        messages[topic] = json.dumps({"unique_id": unique_id, **entity_fields, **common_fields})
    return messages
