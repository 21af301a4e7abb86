"""Determines why an Apprise request failed. Apprise returns only a boolean, so the cause is read from log records."""

import logging
import re
import smtplib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

RETRYABLE_CLIENT_STATUSES = (408, 429)
_HTTP_ERROR_STATUS = re.compile(r'" ([45][0-9]{2}) \S+$')
"""Matches the line that urllib3 logs for each response."""


class DeliveryError(NamedTuple):
    """Why a message was not delivered. `description` contains no secret. A permanent error must not be retried."""

    description: str
    is_permanent: bool = False


UNKNOWN_ERROR = DeliveryError("the service is unreachable or rejected the message")
_captured_errors: ContextVar[list[DeliveryError]] = ContextVar("captured_errors")


def _consume_record(record: logging.LogRecord) -> bool:
    """Capture the error in `record`. As a logger filter, reject `record` because it can contain secrets."""
    if error := _parse_record(record):
        _captured_errors.get([]).append(error)
    return False


def _parse_record(record: logging.LogRecord) -> DeliveryError | None:
    if record.name.startswith("urllib3"):
        match = _HTTP_ERROR_STATUS.search(record.getMessage())
        if not match:
            return None
        status = int(match[1])
        return _create_status_error(status, status < 500 and status not in RETRYABLE_CLIENT_STATUSES)
    exception = sys.exception()  # Apprise logs inside its `except` blocks.
    if isinstance(exception, smtplib.SMTPRecipientsRefused):
        reply_code = min(code for code, _ in exception.recipients.values())
        return _create_status_error(reply_code, reply_code >= 500)
    if isinstance(exception, smtplib.SMTPResponseException) and exception.smtp_code > 0:
        return _create_status_error(exception.smtp_code, exception.smtp_code >= 500)
    return UNKNOWN_ERROR if isinstance(exception, OSError) else None


def _create_status_error(status: int, is_permanent: bool) -> DeliveryError:
    return DeliveryError(f"the service returned error status {status}", is_permanent)


def redirect_library_logs() -> None:
    """Send the records of Apprise and urllib3 to `capture_errors` only, since they quote URLs."""
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).propagate = False
    for name in ("apprise", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_consume_record)
        logging.getLogger(name).setLevel(logging.DEBUG)


@contextmanager
def capture_errors() -> Iterator[list[DeliveryError]]:
    """Yield a list that receives the errors logged on the current thread, oldest first."""
    errors: list[DeliveryError] = []
    token = _captured_errors.set(errors)
    try:
        yield errors
    finally:
        _captured_errors.reset(token)
