"""A real Mosquitto broker on loopback, and a client that records its messages."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.support import find_free_port, require_program, wait_until

USER, PASSWORD = "radio", "s3cret/p@ss#word"


class Mosquitto:
    """A broker with password authentication and no persistence. `certificate` is a PEM with its key, for TLS."""

    def __init__(self, certificate=None):
        self.port = find_free_port()
        self.url = f"{'mqtts' if certificate else 'mqtt'}://{USER}:{PASSWORD}@127.0.0.1:{self.port}"
        self._temporary_directory = tempfile.TemporaryDirectory()
        directory = Path(self._temporary_directory.name)
        subprocess.run(
            [require_program("mosquitto_passwd"), "-b", "-c", directory / "passwords", USER, PASSWORD], check=True
        )
        config_lines = [
            f"listener {self.port} 127.0.0.1",
            f"password_file {directory}/passwords",
            "max_queued_messages 0",
        ]
        if os.geteuid() == 0:
            config_lines.append("user root")
        if certificate:
            (directory / "server.pem").write_bytes(certificate)
            config_lines += [f"certfile {directory}/server.pem", f"keyfile {directory}/server.pem"]
        self._config_path = directory / "mosquitto.conf"
        self._config_path.write_text("\n".join(config_lines) + "\n")
        self.start()

    def start(self):
        executable = shutil.which("mosquitto", path="/usr/sbin") or require_program("mosquitto")
        self.process = subprocess.Popen([executable, "-c", self._config_path], stderr=subprocess.DEVNULL)

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(is_listening)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.stop()
        self._temporary_directory.cleanup()


class MqttSubscriber:
    """Subscribes to every topic. `latest_payloads` has the last payload of each topic, unless that was empty."""

    def __init__(self, broker):
        self.messages, self.latest_payloads = [], {}
        subscription_acks = []
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.username_pw_set(USER, PASSWORD)
        self._client.on_message = self._on_message
        self._client.on_subscribe = lambda *_: subscription_acks.append(True)
        self._client.connect("127.0.0.1", broker.port)
        self._client.subscribe("#", qos=1)
        self._client.loop_start()
        wait_until(lambda: subscription_acks)

    def _on_message(self, _client, _userdata, message):
        text = message.payload.decode()
        payload = json.loads(text) if text.startswith("{") else text
        self.messages.append((message.topic, payload))
        payloads = {**self.latest_payloads, message.topic: payload}
        self.latest_payloads = {topic: value for topic, value in payloads.items() if value}

    def publish_retained(self, topic, payload):
        self._client.publish(topic, payload, qos=1, retain=True)

    def select_messages(self, topic):
        return [payload for message_topic, payload in self.messages if message_topic == topic]

    def close(self):
        self._client.disconnect()
