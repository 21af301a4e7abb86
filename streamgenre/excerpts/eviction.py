"""Evicts files from the excerpt directory: the oldest first, but the reserve and pinned excerpts last."""

import os
import time
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from streamgenre.excerpts.names import CLIP_SUFFIX, parse_segment_file
from streamgenre.excerpts.reserve import (
    KEYS_FILE_NAME,
    MAX_AGE_S,
    METADATA_FILE_NAMES,
    PINS_FILE_NAME,
    WEIGHTS_FILE_NAME,
    read_entries,
    write_entries,
)

BLOCK_BYTES = 4096
MAX_RESERVE_RATIO = 0.75
"""The fraction of the capacity that the reserve may take. The rest holds the latest excerpts."""
USAGE_FILE_NAME = "usage.json"


class _StoredFile(NamedTuple):
    modified_ns: int
    name: str
    stem: str
    size_bytes: int
    """On disk."""


def round_up_to_block(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def _list_files_oldest_first(directory: Path) -> list[_StoredFile]:
    with os.scandir(directory) as entries:
        statuses = [(entry.name, entry.stat()) for entry in entries if entry.is_file()]
    return sorted(
        _StoredFile(status.st_mtime_ns, name, name.partition(".")[0], round_up_to_block(status.st_size))
        for name, status in statuses
        if name != USAGE_FILE_NAME
    )


class Evictor:
    """One scan of the excerpt directory. The caller must hold the directory's lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        files = _list_files_oldest_first(directory)
        self.used_bytes = sum(file.size_bytes for file in files)
        self._files = [file for file in files if file.name not in METADATA_FILE_NAMES]
        self._keys = read_entries(directory / KEYS_FILE_NAME)
        self._now = time.time()

    def evict_files(self, target_bytes: float, capacity_bytes: float) -> None:
        """Delete files until `used_bytes` is at most `target_bytes`."""
        self._sort_for_eviction(MAX_RESERVE_RATIO * capacity_bytes)
        self._files.reverse()
        while self._files and self.used_bytes > target_bytes:
            file = self._files.pop()
            (self._directory / file.name).unlink(missing_ok=True)
            self.used_bytes -= file.size_bytes

    def compact_keys(self) -> None:
        """Remove the keys of excerpts that have been deleted."""
        stems = {file.stem for file in self._files} & self._keys.keys()
        if len(stems) < len(self._keys):
            with suppress(OSError):  # On a full disk the stale keys stay, which is harmless.
                write_entries(self._directory / KEYS_FILE_NAME, {stem: self._keys[stem] for stem in stems})

    def _select_reserve(self, max_bytes: float) -> dict[str, float]:
        """Return the smallest weighted keys, by stem, whose excerpts fit in `max_bytes` and are within MAX_AGE_S."""
        weights = read_entries(self._directory / WEIGHTS_FILE_NAME)
        sizes: Counter[str] = Counter()
        keys = {}
        for file in self._files:
            segment_file = parse_segment_file(file.name) if file.stem in self._keys else None
            if segment_file and segment_file.start_time > self._now - MAX_AGE_S:
                sizes[file.stem] += file.size_bytes
                keys[file.stem] = self._keys[file.stem] / (weights.get(segment_file.source_hash) or 1)
        stems = sorted(keys, key=keys.__getitem__)
        reserved_count = bisect_right(list(accumulate(sizes[stem] for stem in stems)), max_bytes)
        return {stem: keys[stem] for stem in stems[:reserved_count]}

    def _sort_for_eviction(self, max_reserve_bytes: float) -> None:
        """Order the files: ordinary ones by age, the reserve by descending key, clips, and then pinned excerpts."""
        reserve = self._select_reserve(max_reserve_bytes)
        pins = read_entries(self._directory / PINS_FILE_NAME)

        def get_priority(file: _StoredFile) -> tuple[int, float]:
            if pins.get(file.stem, 0) > self._now:
                return 3, 0
            if file.name.endswith(CLIP_SUFFIX):  # Otherwise long segments would be the ones that lose their audio.
                return 2, 0
            return (1, -reserve[file.stem]) if file.stem in reserve else (0, 0)

        self._files.sort(key=get_priority)
