"""Pins a capture to one PulseAudio source.

When a source is removed, PulseAudio moves its captures to another source, which may be a microphone, and changes its
default. When the server stops, ALSA's `default` device becomes a sound card's input. PortAudio reports neither.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streamgenre.errors import SourceError
from streamgenre.sources.base import StallMonitor


@dataclass
class PulsePin:
    """The name of the PulseAudio source that a device was first captured from. It persists across reconnections."""

    source_name: str | None = None


def _run_pactl_list(monitor: StallMonitor, *arguments: str) -> str:
    """Return the output of `pactl list`, which is empty if `pactl` is not installed or no server is running."""
    if not shutil.which("pactl"):
        return ""
    command = ["pactl", "list", *arguments]
    environment = os.environ | {"LC_ALL": "C"}
    try:
        result = subprocess.run(command, capture_output=True, timeout=monitor.require_remaining_s(), env=environment)
    except subprocess.TimeoutExpired:
        raise SourceError("the PulseAudio server does not respond") from None
    return os.fsdecode(result.stdout)


def _list_sources(monitor: StallMonitor) -> dict[str, str]:
    """Return the name of each source by its index."""
    return dict(re.findall(r"^(\d+)\t([^\t]+)", _run_pactl_list(monitor, "short", "sources"), re.MULTILINE))


def _list_routes(monitor: StallMonitor) -> dict[str, str]:
    """Return the source index of each of this process's captures, by the index of its source output."""
    listing = _run_pactl_list(monitor, "source-outputs")
    return {
        match[1]: match[2]
        for entry in listing.split("\n\n")
        if f'process.id = "{os.getpid()}"' in entry
        and (match := re.search(r"Source Output #(\d+).*?^\s*Source: (\d+)", entry, re.MULTILINE | re.DOTALL))
    }


class RouteGuard:
    """Verifies the source of one capture. Create it before the capture is opened."""

    def __init__(self, pin: PulsePin, monitor: StallMonitor) -> None:
        self._pin = pin
        self._monitor = monitor
        self._other_routes = _list_routes(monitor)
        self._routes: dict[str, str] | None = None
        if pin.source_name and pin.source_name not in _list_sources(monitor).values():
            raise self._make_unavailable_error()

    @property
    def is_active(self) -> bool:
        """False once the capture is known not to pass through PulseAudio."""
        return self._routes is None or bool(self._routes)

    @contextmanager
    def select_pinned_source(self) -> Iterator[None]:
        """Make the pinned source libpulse's default for a capture that is opened in this context."""
        previous_value = os.environ.get("PULSE_SOURCE")
        if self._pin.source_name:
            os.environ["PULSE_SOURCE"] = self._pin.source_name
        try:
            yield
        finally:
            if previous_value is None:
                os.environ.pop("PULSE_SOURCE", None)
            else:
                os.environ["PULSE_SOURCE"] = previous_value

    def verify_route(self) -> None:
        """Raise SourceError unless the capture is on the pinned source. The first call pins one if there is none."""
        routes = _list_routes(self._monitor)
        if self._routes is None:
            self._routes = {output: source for output, source in routes.items() if output not in self._other_routes}
            self._pin_or_verify_source(set(self._routes.values()))
        elif not self._routes.items() <= routes.items():
            raise self._make_unavailable_error()

    def _pin_or_verify_source(self, source_indices: set[str]) -> None:
        if not (source_indices or self._pin.source_name):
            return
        sources = _list_sources(self._monitor)
        names = {sources.get(index) for index in source_indices}
        self._pin.source_name = self._pin.source_name or next(iter(names))
        if None in names or names != {self._pin.source_name}:
            raise self._make_unavailable_error()

    def _make_unavailable_error(self) -> SourceError:
        name = self._pin.source_name or "of this device"
        return SourceError(f"the PulseAudio source {name} is unavailable, and no other source is substituted")
