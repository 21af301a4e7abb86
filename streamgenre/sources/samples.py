"""Reads a source's items as blocks of samples: with their offsets, sliced to an interval, or in whole seconds."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import BATCH_S
from streamgenre.dsp.spectrum import OneSecondChunker
from streamgenre.errors import TruncatedError
from streamgenre.sources.base import AudioGap, Item, Items, SourceSettings
from streamgenre.sources.factory import may_be_live, open_source
from streamgenre.sources.location import is_path
from streamgenre.sources.prefetch import open_prefetched, should_prefetch

_PROCESS_LOCAL_PREFIXES = ("/dev/std", "/dev/fd/", "/proc/self/")


def is_regular_audio_file(location: str) -> bool:
    """Return whether `location` is a regular file, not a playlist, that another process can open by the same path."""
    return (
        is_path(location)
        and os.path.isfile(location)
        and not location.startswith(_PROCESS_LOCAL_PREFIXES)
        and not may_be_live(location)
    )


def open_items(
    location: str, settings: SourceSettings | None = None, *, prefetch: bool = False
) -> AbstractContextManager[Items]:
    """Open `location` for a `with` statement. With `prefetch`, a large file is decoded in a forked process."""
    if prefetch and is_regular_audio_file(location) and should_prefetch(location):
        return open_prefetched(location)
    return closing(open_source(location, settings))


class OffsetBlocks:
    """Iterates over (offset in samples, block) for the audio in `items`. An AudioGap advances the offset."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = items
        self.sample_count = 0
        """The samples iterated over so far, including gaps."""

    def __iter__(self) -> Iterator[tuple[int, Floats]]:
        for item in self._items:
            if isinstance(item, np.ndarray):
                yield self.sample_count, item
                self.sample_count += len(item)
            elif isinstance(item, AudioGap):
                self.sample_count += round(item.duration_s * SAMPLE_RATE)


class ClipReader:
    """Reads a file's audio from `start_s` to `end_s`, ignoring gaps. Truncation is recorded and not raised."""

    def __init__(self, path: str | os.PathLike[str], start_s: float = 0.0, end_s: float | None = None) -> None:
        self._path = os.fspath(path)
        self._start_sample = round(start_s * SAMPLE_RATE)
        self._end_sample = None if end_s is None else round(end_s * SAMPLE_RATE)
        self.truncation = ""
        """The message of the TruncatedError, if reading reached one."""

    def read_blocks(self) -> Iterator[Floats]:
        """Yield mono blocks at SAMPLE_RATE. Those before `start_s` are empty."""
        offset = 0
        try:
            with open_items(self._path) as items:
                for block in (item for item in items if isinstance(item, np.ndarray)):
                    stop = None if self._end_sample is None else self._end_sample - offset
                    yield block[max(self._start_sample - offset, 0) : stop]
                    if stop is not None and stop <= len(block):
                        break
                    offset += len(block)
        except TruncatedError as error:
            self.truncation = str(error)

    def read_batches(self) -> Iterator[Floats]:
        """Yield (seconds, SAMPLE_RATE) arrays, which may have no rows. A final partial second is dropped."""
        chunker = OneSecondChunker()
        blocks = self.read_blocks()
        while pending_blocks := list(islice(blocks, BATCH_S + 1)):
            yield chunker.push(pending_blocks)


def read_samples(path: str | os.PathLike[str]) -> Floats:
    """Return all of a file's audio as mono samples at SAMPLE_RATE, even if the file is truncated."""
    return np.concatenate(list(ClipReader(path).read_blocks()))
