"""Operating system interfaces: signals, systemd notifications and resource limits."""

import ctypes
import os
import resource
import signal
import socket
import threading
from collections.abc import Collection
from contextlib import suppress

MAX_OPEN_FILE_COUNT = 16384


class SignalFlags:
    """Installs handlers for SIGTERM, SIGINT and SIGHUP. Each signal sets a flag and makes `descriptor` readable."""

    def __init__(self) -> None:
        self.is_stop_requested = False
        self.is_reload_requested = False
        self.descriptor, write_descriptor = os.pipe()
        for descriptor in (self.descriptor, write_descriptor):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGHUP:
            self.is_reload_requested = True
        else:
            self.is_stop_requested = True

    def drain_wakeup_pipe(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 4096)


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(
                message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024, to MAX_OPEN_FILE_COUNT or the hard limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, MAX_OPEN_FILE_COUNT)), hard_limit))


def set_cpu_affinity(cores: Collection[int]) -> None:
    """Restrict every thread to `cores`. Passing the GIL between cores costs about 50% more CPU time."""
    for thread in threading.enumerate():
        with suppress(OSError):
            os.sched_setaffinity(thread.native_id or 0, cores)


def trim_heap() -> None:
    """Return free heap pages to the kernel. glibc would otherwise keep those that bursts leave in mid-heap."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
