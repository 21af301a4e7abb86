"""The excerpt directory: an audio file and a feature file per segment, under one size limit."""

import fcntl
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from streamgenre.arrays import Floats
from streamgenre.excerpts import mulaw
from streamgenre.excerpts.eviction import USAGE_FILE_NAME, Evictor, round_up_to_block
from streamgenre.excerpts.names import (
    AUDIO_SUFFIX,
    CLIP_SUFFIX,
    FEATURES_SUFFIX,
    SEGMENT_SUFFIXES,
    TEMPORARY_FILE_PATTERN,
    SegmentFile,
    SegmentKey,
    format_stem,
    hash_source,
    parse_segment_file,
)
from streamgenre.excerpts.reserve import (
    KEYS_FILE_NAME,
    MAX_AGE_S,
    PINS_FILE_NAME,
    WEIGHTS_FILE_NAME,
    append_entry,
    write_entries,
)
from streamgenre.excerpts.sampling import compute_sampling_key, load_sampling_seed
from streamgenre.files import write_atomically

EXCERPT_DIRECTORY_NAME = "excerpts"
EXCERPT_S = 8
DEFAULT_LIMIT_MB = 1000
MIN_FREE_BYTES = 200_000_000
"""The disk space left free for the history, capped at a tenth of the disk."""
LOW_WATERMARK_RATIO = 0.95
"""Eviction reduces usage to this fraction of the capacity, so that the directory is rarely scanned."""


class SegmentFeatures(NamedTuple):
    """A segment's feature vector, and the identity of the features that produced it."""

    feature_identity: str
    vector: Floats

    def encode_vector(self) -> bytes:
        return self.vector.astype("<f4").tobytes()


class _StoredFeatures(msgspec.Struct):
    """The content of a `.stats` file. `space` is the feature identity. The field names are the file format."""

    space: str
    float32: bytes


class _Usage(msgspec.Struct):
    """The content of the usage file, which all writers share."""

    limit_bytes: int = DEFAULT_LIMIT_MB * 1_000_000
    used_bytes: int | None = None
    """None until the directory has been scanned."""


class ExcerptStore:
    """Stores excerpts by `source` and `start_time`. Any number of processes may share a state directory.

    If `limit_mb` is None, the limit last set for the directory applies. Writes raise OSError; lookups do not.
    A *clip* is a temporary file that holds a candidate excerpt until its segment closes.
    """

    def __init__(self, state_dir: Path, limit_mb: float | None = None) -> None:
        self._directory = state_dir / EXCERPT_DIRECTORY_NAME
        self.limit_mb = limit_mb

    def _get_path(self, source: str, start_time: float, suffix: str) -> Path:
        return self._directory / f"{format_stem(source, start_time)}{suffix}"

    def find_audio(self, source: str, start_time: float) -> Path | None:
        """Return the path of the segment's WAV file, or None if there is none."""
        path = self._get_path(source, start_time, AUDIO_SUFFIX)
        return path if os.path.isfile(path) else None

    def has_audio(self) -> bool:
        """Return whether any segment has a WAV file."""
        with suppress(OSError), os.scandir(self._directory) as entries:
            return any(entry.name.endswith(AUDIO_SUFFIX) for entry in entries)
        return False

    def read_features(self, source: str, start_time: float) -> SegmentFeatures | None:
        try:
            packed = self._get_path(source, start_time, FEATURES_SUFFIX).read_bytes()
            stored = msgspec.msgpack.decode(packed, type=_StoredFeatures)
            return SegmentFeatures(stored.space, np.frombuffer(stored.float32, "<f4"))
        except (OSError, ValueError):
            return None

    def add_audio(self, source: str, start_time: float, codes: bytes) -> None:
        self._write_file(self._get_path(source, start_time, AUDIO_SUFFIX), mulaw.build_mulaw_wav(codes))

    def add_features(self, source: str, start_time: float, features: SegmentFeatures) -> None:
        stored = _StoredFeatures(features.feature_identity, features.encode_vector())
        self._write_file(self._get_path(source, start_time, FEATURES_SUFFIX), msgspec.msgpack.encode(stored))

    def copy_excerpt(self, source: str, start_time: float, new_start_time: float) -> None:
        """Copy the files of the segment at `start_time` to the part of it that starts at `new_start_time`."""
        for suffix in SEGMENT_SUFFIXES:
            content = self._get_path(source, start_time, suffix).read_bytes()
            self._write_file(self._get_path(source, new_start_time, suffix), content)

    def move_excerpt(self, segment: SegmentKey, new_segment: SegmentKey) -> None:
        """Rename those files of `segment` that exist."""
        for suffix in SEGMENT_SUFFIXES:
            if (path := self._get_path(*segment, suffix)).exists():
                new_path = self._get_path(*new_segment, suffix)
                self.delete_files([new_path.name])
                with suppress(FileNotFoundError), self._lock_usage():
                    path.rename(new_path)

    def add_to_reserve(self, source: str, start_time: float, duration_s: float) -> None:
        """Make the stored excerpt of a live source's segment eligible for the reserve."""
        if self.find_audio(source, start_time):
            key = compute_sampling_key(load_sampling_seed(self._directory.parent), source, start_time, duration_s)
            with self._lock_usage() as usage:
                line_bytes = append_entry(self._directory / KEYS_FILE_NAME, format_stem(source, start_time), key)
                if usage.used_bytes is not None:
                    usage.used_bytes += line_bytes

    def set_reserve_weights(self, weights: Mapping[str, float]) -> None:
        """Give each source in `weights` that many times the usual share of the reserve."""
        path = self._directory / WEIGHTS_FILE_NAME
        if weights or path.exists():
            with self._lock_usage():
                write_entries(path, {hash_source(source): weight for source, weight in weights.items()})

    def pin_excerpts(self, segments: Iterable[SegmentKey]) -> None:
        """Evict the excerpts of `segments` last, for MAX_AGE_S. This replaces the previous pins."""
        if self._directory.is_dir():
            pins = {format_stem(*segment): time.time() + MAX_AGE_S for segment in segments}
            with self._lock_usage():
                write_entries(self._directory / PINS_FILE_NAME, pins)

    def add_clip(self, name: str, codes: bytes) -> None:
        self._write_file(self._directory / f"{name}{CLIP_SUFFIX}", codes)

    def read_clip(self, name: str) -> bytes:
        """Return the clip's mu-law codes, or no bytes if it was never written or has been evicted."""
        try:
            return (self._directory / f"{name}{CLIP_SUFFIX}").read_bytes()
        except FileNotFoundError:
            return b""

    def remove_clip(self, name: str) -> None:
        self.delete_files([f"{name}{CLIP_SUFFIX}"])

    def delete_excerpts(self, segments: Iterable[SegmentKey]) -> None:
        """Delete the audio and features of each segment, given as its `source` and `start_time`."""
        self.delete_files(self._get_path(*segment, suffix).name for segment in segments for suffix in SEGMENT_SUFFIXES)

    def delete_range(self, source: str, start_time: float, end_time: float) -> None:
        """Delete the files of the segments of `source` that start in the range."""
        source_hash = hash_source(source)
        self.delete_files(
            file.name
            for file in self.list_segment_files()
            if file.source_hash == source_hash and start_time <= file.start_time < end_time
        )

    def count_audio(self, segments: Iterable[SegmentKey]) -> int:
        """Return how many of `segments` have a WAV file."""
        names = set(self._list_file_names())
        return sum(f"{format_stem(*segment)}{AUDIO_SUFFIX}" in names for segment in segments)

    def delete_temporary_files(self, modified_before: float) -> None:
        """Delete the clips and partial files last modified before the Unix time `modified_before`."""
        self.delete_files(filter(TEMPORARY_FILE_PATTERN.fullmatch, self._list_file_names()), modified_before)

    def delete_files(self, names: Iterable[str], modified_before: float = math.inf) -> None:
        """Delete the named files that exist and were last modified before the Unix time `modified_before`."""
        for path in filter(Path.exists, map(self._directory.joinpath, names)):
            with suppress(FileNotFoundError), self._lock_usage() as usage:
                file_stat = path.stat()
                if file_stat.st_mtime < modified_before:
                    path.unlink()
                    if usage.used_bytes is not None:
                        usage.used_bytes -= round_up_to_block(file_stat.st_size)

    def list_segment_files(self) -> list[SegmentFile]:
        return list(filter(None, map(parse_segment_file, self._list_file_names())))

    def _list_file_names(self) -> list[str]:
        return os.listdir(self._directory) if self._directory.is_dir() else []

    def enforce_size_limit(self) -> None:
        """Rescan the directory, and evict the files that exceed the size limit."""
        with self._lock_usage() as usage:
            usage.used_bytes = None
            self._allocate_space(usage, 0)

    def _write_file(self, path: Path, content: bytes) -> None:
        size_bytes = round_up_to_block(len(content))
        with self._lock_usage() as usage:
            if not self._allocate_space(usage, size_bytes):
                return
            with write_atomically(path, durable=False) as file:
                file.write(content)
            usage.used_bytes = (usage.used_bytes or 0) + size_bytes

    @contextmanager
    def _lock_usage(self) -> Iterator[_Usage]:
        """Lock out other writers, yield the shared usage record, and write it back on exit."""
        self._directory.mkdir(exist_ok=True)
        descriptor = os.open(self._directory / USAGE_FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                usage = msgspec.json.decode(file.read(), type=_Usage)
            except ValueError:
                usage = _Usage()
            if self.limit_mb is not None:
                usage.limit_bytes = int(min(self.limit_mb * 1e6, 2**62))
            try:
                yield usage
            finally:  # Padded to a fixed length, so that the write succeeds on a full disk.
                os.pwrite(file.fileno(), msgspec.json.encode(usage).ljust(100), 0)
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not unlock if another thread has forked.

    def _allocate_space(self, usage: _Usage, size_bytes: int) -> bool:
        """Evict files until `size_bytes` more fit. Return False if that exceeds the size limit.

        Raise OSError if it is within the limit but exceeds the free disk space.
        """
        disk = shutil.disk_usage(self._directory)
        free_bytes = disk.free - min(MIN_FREE_BYTES, disk.total // 10)
        if usage.used_bytes is not None and size_bytes <= min(usage.limit_bytes - usage.used_bytes, free_bytes):
            return True
        evictor = Evictor(self._directory)
        capacity_bytes = min(usage.limit_bytes, evictor.used_bytes + free_bytes)
        try:
            if evictor.used_bytes + size_bytes > capacity_bytes:
                evictor.evict_files(LOW_WATERMARK_RATIO * capacity_bytes - size_bytes, capacity_bytes)
            evictor.compact_keys()
        finally:
            usage.used_bytes = evictor.used_bytes
        if capacity_bytes < size_bytes <= usage.limit_bytes:
            raise OSError("the disk is nearly full")  # No sizes: the writer logs each distinct message once.
        return size_bytes <= capacity_bytes
