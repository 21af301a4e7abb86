"""Confines an unexpected exception to the component that raised it."""

import logging
import math
import time
import traceback
from pathlib import Path
from types import TracebackType

REPORT_INTERVAL_S = 60.0
log = logging.getLogger(__name__)


def describe_exception(error: BaseException) -> str:
    """Return the type, file and line of `error`. Its message is omitted, since it can contain credentials."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error: {type(error).__name__} at {Path(origin.filename).name}:{origin.lineno}"


class ExceptionGuard:
    """A reusable context manager that suppresses exceptions, and logs at most one per REPORT_INTERVAL_S."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._exception_count = 0
        self._description = ""
        self._raised_at = -math.inf
        self._logged_at = -math.inf

    @property
    def recent_error(self) -> str | None:
        """The description of the latest exception, for REPORT_INTERVAL_S after it was raised."""
        return self._description if time.monotonic() - self._raised_at < REPORT_INTERVAL_S else None

    def __enter__(self) -> None:
        return None

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._exception_count += 1
        self._description = describe_exception(error)
        self._raised_at = time.monotonic()
        if self._raised_at - self._logged_at >= REPORT_INTERVAL_S:
            self._logged_at = self._raised_at
            log.error("%s: %s (%d in total); the daemon continues", self.name, self._description, self._exception_count)
        return True
