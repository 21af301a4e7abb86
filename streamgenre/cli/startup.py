"""Initialises the process before any slow import: signals, standard streams and native libraries."""

import os
import signal
import sys

DAEMON_COMMANDS = ("run", "demo")
"""The commands that install their own signal handlers once they have started."""
EXIT_INTERRUPTED = 130
MMAP_THRESHOLD_BYTES = 16 << 20


def handle_early_signals(arguments: list[str]) -> None:
    """Exit immediately on a signal. Nothing is open yet, and an exception during an import prints a traceback."""
    if arguments and arguments[0] in DAEMON_COMMANDS and "--check" not in arguments:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The settings have not been read yet.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: os._exit(0))
    else:
        signal.signal(signal.SIGINT, lambda *_: os._exit(EXIT_INTERRUPTED))


def reserve_closed_streams() -> None:
    """Open /dev/null on each closed standard stream, so that no other file gets its descriptor.

    stdin and stdout get the opposite access mode, so using them still fails with EBADF. stderr discards its output.
    """
    if sys.stdin is None:
        sys.stdin = os.fdopen(_open_null_descriptor(os.O_WRONLY))
    if sys.stdout is None:
        sys.stdout = os.fdopen(_open_null_descriptor(os.O_RDONLY), "w")
    if sys.stderr is None:
        sys.stderr = os.fdopen(_open_null_descriptor(os.O_WRONLY), "w")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]


def _open_null_descriptor(access_mode: int) -> int:
    descriptor = os.open(os.devnull, access_mode)  # The kernel assigns the lowest free descriptor.
    os.set_inheritable(descriptor, True)
    return descriptor


def configure_native_libraries() -> None:
    """Configure the BLAS and OpenMP thread counts and glibc's allocator, for this process and its children."""
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")  # The matrices are small, and idle threads spin.
    # Freeing a block this large raises glibc's dynamic mmap threshold, so arrays are reused without page faults.
    bytes(MMAP_THRESHOLD_BYTES)
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(MMAP_THRESHOLD_BYTES))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2 * MMAP_THRESHOLD_BYTES))
