"""Sends a test message to every alert destination. It needs no daemon, and raises no alert."""

import json
import time

from streamgenre.settings import Config, MqttSettings
from streamgenre.sinks.recipients import Message, combine_errors, create_recipients
from streamgenre.sinks.threads import run_in_daemon_thread

TITLE = "streamgenre: test"
BODY = "This is a test. Alerts will come this way."
MQTT_TIMEOUT_S = 8.0


def send_test_messages(config: Config) -> dict[str, str | None]:
    """Return each destination's error message by its name, or None for a destination that accepted the test."""
    message = Message(TITLE, BODY, "info")
    futures_by_name = {
        recipient.name: [run_in_daemon_thread(target.send, message) for target in recipient.targets.values()]
        for recipient in create_recipients(config)
    }
    mqtt_result = {"mqtt": _publish_mqtt_test(config.mqtt)} if config.mqtt else {}
    errors = {
        name: combine_errors([future.result() for future in futures]) for name, futures in futures_by_name.items()
    }
    return {name: error.description if error else None for name, error in errors.items()} | mqtt_result


def _publish_mqtt_test(settings: MqttSettings) -> str | None:
    from streamgenre.sinks.mqtt_client import BrokerConnection

    connection = BrokerConnection(settings)
    connection.client.publish(f"{settings.prefix}/test", json.dumps({"title": TITLE, "body": BODY}), qos=1)
    connection.client.loop_start()
    deadline = time.monotonic() + MQTT_TIMEOUT_S
    while not (connection.acknowledged_count or connection.error) and time.monotonic() < deadline:
        connection.wait_for_acknowledgement(0.05)
    error = (
        None
        if connection.acknowledged_count
        else connection.error or f"no response from the broker in {MQTT_TIMEOUT_S:g} s"
    )
    connection.client.disconnect()
    return error
