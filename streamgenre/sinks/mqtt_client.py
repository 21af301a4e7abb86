"""The connection to an MQTT broker. No error message quotes its URL, which may contain a password."""

import re
import ssl
import sys
import threading
from typing import Any
from urllib.parse import unquote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from streamgenre.errors import ConfigError
from streamgenre.settings import MqttSettings

KEEP_ALIVE_S = 20
MAX_RETRY_DELAY_S = 10
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_URL_PATTERN = re.compile(
    r"""(?P<scheme>mqtts?)://
        (?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?
        (?:(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)|\[(?P<ipv6>[0-9a-f:.]+)\])
        (?::(?P<port>[0-9]{1,5}))?/?""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
"""Unlike `urlsplit`, this accepts a password that contains an unescaped /, ? or #."""


class _RestartingClient(Client):
    """Reconnects after an exception in the network loop, as from a malformed packet. Paho's thread would end."""

    def __init__(self, client_id: str) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, client_id)
        self._is_disconnect_requested = threading.Event()

    def disconnect(self, *args: Any, **kwargs: Any) -> MQTTErrorCode:
        self._is_disconnect_requested.set()
        return super().disconnect(*args, **kwargs)

    def loop_forever(self, timeout: float = 1.0, retry_first_connection: bool = False) -> MQTTErrorCode:
        while True:
            try:
                return super().loop_forever(timeout, retry_first_connection)
            except Exception:
                if self.on_connect_fail:
                    self.on_connect_fail(self, None)
            if self._is_disconnect_requested.wait(MAX_RETRY_DELAY_S):
                return MQTTErrorCode.MQTT_ERR_NO_CONN
            self.connect_async(self.host, self.port, self.keepalive)


class BrokerConnection:
    """A Paho client with its counters and latest error. After `client.loop_start()` it connects and reconnects."""

    def __init__(self, settings: MqttSettings, client_id: str = "") -> None:
        self.connection_count = 0
        self.acknowledged_count = 0
        self.retry_count = 0
        self.error: str | None = None
        self._acknowledgement_received = threading.Event()
        self.client = _create_client(settings, client_id)
        self.client.on_connect = self._on_connect
        self.client.on_connect_fail = self._on_connect_fail
        self.client.on_disconnect = self._on_disconnect
        self.client.on_publish = self._on_publish

    def wait_for_acknowledgement(self, timeout_s: float) -> None:
        """Block until the broker acknowledges a message, or for `timeout_s`."""
        self._acknowledgement_received.wait(timeout_s)
        self._acknowledgement_received.clear()

    def _on_connect(self, _client: Client, _userdata: object, _flags: object, reason: ReasonCode, *_: object) -> None:
        if reason.is_failure:
            self.error = f"the broker refused the connection: {reason}"
        else:
            self.error = None
            self.connection_count += 1

    def _on_connect_fail(self, *_: object) -> None:
        error = sys.exception()  # Paho calls this from its `except` block, without passing the exception.
        if isinstance(error, OSError):
            self.error = f"cannot connect to the broker: {error.strerror or error}"
        else:
            self.error = f"communication with the broker failed with {type(error).__name__}"
        self.retry_count += 1

    def _on_disconnect(self, *_: object) -> None:
        self.error = self.error or "the connection to the broker was lost"
        self.retry_count += 1

    def _on_publish(self, *_: object) -> None:
        self.acknowledged_count += 1
        self._acknowledgement_received.set()


def _create_client(settings: MqttSettings, client_id: str) -> Client:
    match = _URL_PATTERN.fullmatch(settings.url.strip())
    if not match or not 0 < int(match["port"] or 1) < 65536:
        raise ConfigError("[mqtt] url must begin with mqtt:// or mqtts://, and end with HOST or HOST:PORT")
    scheme = match["scheme"].lower()
    client = _RestartingClient(client_id)
    if match["user"]:
        client.username_pw_set(unquote(match["user"]), match["password"] and unquote(match["password"]))
    if scheme == "mqtts":
        try:
            context = ssl.create_default_context(cafile=settings.ca_file)
        except OSError:
            raise ConfigError(f"[mqtt] ca_file {settings.ca_file} is not a readable PEM certificate") from None
        # Python 3.13 sets this flag, which requires X.509 extensions that the commands in mosquitto-tls(7) omit.
        # The chain, the validity period and the host name are verified without it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        client.tls_set_context(context)
    elif settings.ca_file:
        raise ConfigError("[mqtt] ca_file is set, so url must begin with mqtts://")
    client.reconnect_delay_set(1, MAX_RETRY_DELAY_S)
    client.connect_async(match["host"] or match["ipv6"], int(match["port"] or _DEFAULT_PORTS[scheme]), KEEP_ALIVE_S)
    return client
