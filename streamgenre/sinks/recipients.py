"""Sends a message to the targets of an Apprise URL. The URL contains secrets, and is never logged."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from apprise import Apprise, NotifyBase

from streamgenre.errors import ConfigError
from streamgenre.settings import Config
from streamgenre.sinks.apprise_errors import UNKNOWN_ERROR, DeliveryError, capture_errors, redirect_library_logs
from streamgenre.sinks.apprise_services import ASSET, READ_TIMEOUT_S, create_service, get_scheme, split_service
from streamgenre.sinks.threads import run_in_daemon_thread
from streamgenre.text import to_printable

ATTEMPT_TIMEOUT_FACTOR = 4
"""An attempt is abandoned after this many socket timeouts, since a server can restart them by sending slowly."""
MAX_TEXT_LENGTH = 1000
_MARKUP_HOMOGLYPHS = str.maketrans("<>@[]`", "\u2039\u203a\uff20\uff3b\uff3d\u02cb")
"""Chat services parse the original characters as mentions and links, even in plain text."""

NotifyType = Literal["info", "success", "warning", "failure"]


class Message(NamedTuple):
    """One notification. Every attempt to deliver it must use the same instance."""

    title: str
    body: str
    notify_type: NotifyType


class Target:
    """One mailbox, channel, topic or webhook of a `notify` URL."""

    def __init__(self, service: NotifyBase) -> None:
        self._apprise = Apprise(service, asset=ASSET)
        self._timeout_s = ATTEMPT_TIMEOUT_FACTOR * max(READ_TIMEOUT_S, *service.request_timeout)
        self._message: Message | None = None
        self._delivered_keys: set[str] = set()
        """The requests for `_message` that have succeeded, if the service makes several. A retry skips them."""
        if service.overflow_mode != "split":  # The parts of a split message would share their keys.
            vars(service).update(is_delivered=self._is_delivered, mark_delivered=self._mark_delivered)

    def _is_delivered(self, key: object, per_message: bool = False) -> bool:
        return repr(key) in self._delivered_keys

    def _mark_delivered(self, key: object, per_message: bool = False) -> None:
        self._delivered_keys.add(repr(key))

    def send(self, message: Message) -> DeliveryError | None:
        """Make one attempt. Return None if the service accepted `message`."""
        if message is not self._message:
            self._message = message
            self._delivered_keys.clear()
        try:
            return run_in_daemon_thread(self._call_apprise, message).result(self._timeout_s)
        except TimeoutError:
            return DeliveryError(f"the service did not finish its response within {self._timeout_s:g} s")

    def _call_apprise(self, message: Message) -> DeliveryError | None:
        with capture_errors() as errors:
            body, title = _sanitize_text(message.body), _sanitize_text(message.title)
            if self._apprise.notify(body, title, notify_type=message.notify_type, body_format="text"):
                return None
        return errors[-1] if errors else UNKNOWN_ERROR


class Recipient:
    """One `notify` URL and its targets. `name` consists of its number in the settings and its scheme."""

    def __init__(self, url: str, number: int) -> None:
        redirect_library_logs()
        self.url = url
        service = create_service(url)
        if service is None:
            raise ConfigError(
                f"notify URL {number} is not a valid Apprise URL; for a webhook, use json://host/path, "
                "or jsons:// for HTTPS"
            )
        self.name = f"notify-{number}-{get_scheme(service)}"
        self.targets = {
            target_id: Target(target_service) for target_id, target_service in split_service(service, url).items()
        }


def combine_errors(results: Sequence[DeliveryError | None]) -> DeliveryError | None:
    """Summarise the results of all targets of one URL. The summary is permanent if every error is."""
    errors = [error for error in results if error]
    if not errors:
        return None
    prefix = f"{len(errors)} of {len(results)} targets: " if len(results) > 1 else ""
    descriptions = "; ".join(sorted({error.description for error in errors}))
    return DeliveryError(prefix + descriptions, all(error.is_permanent for error in errors))


def _sanitize_text(text: str) -> str:
    return to_printable(text[:MAX_TEXT_LENGTH]).translate(_MARKUP_HOMOGLYPHS)


def create_recipients(config: Config) -> list[Recipient]:
    """Return one recipient for each distinct `notify` URL, numbered from 1 in the order of the settings."""
    urls = dict.fromkeys(url for setting in config.alerts for url in setting.notify)
    return [Recipient(url, number) for number, url in enumerate(urls, 1)]
