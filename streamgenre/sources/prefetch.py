"""Decodes a file in a child process while the parent analyses it, which takes about as long.

A thread would not help, because PyAV reacquires the GIL after every frame. The samples are passed in a ring of shared
memory pages. A message lists the contents of one page, and an acknowledgement frees that page.
"""

import mmap
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from typing import TYPE_CHECKING, Literal

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.errors import SourceError
from streamgenre.sources.base import Item, Items, StallMonitor
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.file import read_file, to_source_error

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MIN_PREFETCH_BYTES = 4 << 20
"""For a smaller file, starting the process would take about as long as it saves."""
PAGE_COUNT = 12
PAGE_SAMPLES = 16 * SAMPLE_RATE

_Entry = slice | Item | Exception | Literal["end"]
"""A slice locates a block within the page."""


def should_prefetch(path: str) -> bool:
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1 and os.path.getsize(path) >= MIN_PREFETCH_BYTES


class _PageWriter:
    """Fills the ring of pages. It runs in the child process."""

    def __init__(self, pages: Floats, connection: "Connection") -> None:
        self._pages = pages
        self._connection = connection
        self._sent_page_count = 0
        self._filled_samples = 0
        self._entries: list[_Entry] = []

    def add_entry(self, entry: _Entry) -> None:
        if isinstance(entry, np.ndarray):
            if self._filled_samples + len(entry) > PAGE_SAMPLES:
                self.send_page()
            block_slice = slice(self._filled_samples, self._filled_samples + len(entry))
            self._pages[self._sent_page_count % PAGE_COUNT, block_slice] = entry
            self._filled_samples = block_slice.stop
            entry = block_slice
        self._entries.append(entry)

    def send_page(self) -> None:
        self._connection.send(self._entries)
        self._entries = []
        self._filled_samples = 0
        self._sent_page_count += 1
        if self._sent_page_count >= PAGE_COUNT:
            self._connection.recv_bytes()


def _decode_to_pages(path: str, writer: _PageWriter) -> None:
    try:
        with open(path, "rb") as file:
            for item in read_file(file, Decoder(StallMonitor())):
                writer.add_entry(item)
        writer.add_entry("end")
    except OSError as error:
        writer.add_entry(to_source_error(error))
    except Exception as error:
        writer.add_entry(SourceError(str(error)) if isinstance(error, SourceError) else RuntimeError(repr(error)))
    writer.send_page()


def _receive_items(pages: Floats, connection: "Connection") -> Items:
    for page in cycle(pages):
        try:
            entries: list[_Entry] = connection.recv()
        except (EOFError, OSError):
            raise SourceError("the decoder process was killed or crashed") from None
        for entry in entries:
            match entry:
                case slice():
                    yield page[entry].copy()
                case str():
                    return
                case Exception():
                    raise entry
                case _:
                    yield entry
        with suppress(OSError):  # If the child has died, the next `recv` reports it.
            connection.send_bytes(b"page free")


@contextmanager
def open_prefetched(path: str) -> Iterator[Items]:
    """Start decoding `path` immediately. The context's value yields the same items as `open_source`."""
    from multiprocessing import Pipe

    pages = np.frombuffer(mmap.mmap(-1, 4 * PAGE_COUNT * PAGE_SAMPLES), np.float32).reshape(PAGE_COUNT, PAGE_SAMPLES)
    parent_connection, child_connection = Pipe()
    if (child_pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            parent_connection.close()
            _decode_to_pages(path, _PageWriter(pages, child_connection))
            while child_connection.recv_bytes():  # Exiting with unread data would reset the connection.
                pass
        finally:
            os._exit(0)
    child_connection.close()
    try:
        yield _receive_items(pages, parent_connection)
    finally:
        parent_connection.close()
        os.kill(child_pid, signal.SIGKILL)
        with suppress(ChildProcessError):  # SIGCHLD may be inherited as ignored, which reaps the child.
            os.waitpid(child_pid, 0)
