"""Error messages, logging and progress bars on stderr."""

import errno
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from streamgenre.sources.location import DirectoryScan
from streamgenre.text import redact_urls, to_printable


def print_error(message: str) -> None:
    """Print `message` on stderr, with URLs redacted and unprintable characters replaced."""
    with suppress(OSError):  # The daemon must survive a closed terminal or a full log disk.
        print(f"streamgenre: {to_printable(redact_urls(message))}", file=sys.stderr, flush=True)


def print_scan_messages(scan: DirectoryScan) -> None:
    """Print the warnings and errors of a directory scan."""
    for message in scan.warnings + scan.errors:
        print_error(message)


def configure_logging(level: int) -> None:
    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print_error(self.format(record))

    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[StderrHandler()])
    logging.getLogger("streamgenre").setLevel(level)


def format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EBADF and not error.filename:
        return "standard input or output is closed"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, float, float | None], None]]:
    """Yield a callback that takes a description, the completed amount and the total. Draw only if stderr is a TTY."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task("", visible=False)

        def update_progress(description: str, completed: float, total: float | None) -> None:
            progress.update(
                task, description=to_printable(description)[-40:], completed=completed, total=total, visible=bool(total)
            )

        yield update_progress
