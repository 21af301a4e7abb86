"""Reads a few seconds from deep inside a file, on the same timeline as decoding the file from its start.

Seeking relies on frame counts or timestamps, which disagree with the decoder if a file is corrupt or concatenated.
It is therefore used only if they give the duration that decoding gave. Otherwise the file is decoded from its start.
"""

import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.errors import SourceError, TruncatedError
from streamgenre.sources.base import Item, StallMonitor
from streamgenre.sources.decoding.blocks import BlockAssembler
from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream
from streamgenre.sources.decoding.containers import get_container_duration_s, open_container, select_audio_track
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.duration import iter_frame_durations, iter_link_durations
from streamgenre.sources.file import open_byte_stream, read_file
from streamgenre.sources.samples import OffsetBlocks

DURATION_TOLERANCE_S = 0.25
PREROLL_S = 2.0
"""Decoding starts this long before the requested audio, since a frame may depend on earlier ones."""

_IterDurations = Callable[[ByteStream], Iterator[float | None]]
"""Consumes a stream in parts at whose ends decoding can start, and yields the duration of each."""


class DecodedFile(NamedTuple):
    """A file that has been decoded to its end. It may have grown since."""

    path: str
    size_bytes: int
    duration_s: float
    """Including the gaps in its timestamps."""


def _slice_items(items: Iterable[Item], start_s: float, duration_s: float) -> Floats:
    """Return `duration_s` of `items` from `start_s`, less any gaps."""
    start, end = round(start_s * SAMPLE_RATE), round((start_s + duration_s) * SAMPLE_RATE)
    chunks: list[Floats] = [np.zeros(0, np.float32)]
    with suppress(TruncatedError):
        for offset, block in OffsetBlocks(items):
            if offset + len(block) > start:
                chunks.append(block[max(start - offset, 0) : max(end - offset, 0)])
            if offset + len(block) >= end:
                break
    return np.concatenate(chunks)


@lru_cache(8)
def _build_seek_table(file: DecodedFile, iter_durations: _IterDurations, _changed_ns: int) -> list[tuple[float, int]]:
    """Return (seconds, byte offset) pairs at which decoding can start, or none if they contradict `duration_s`."""
    table = []
    position_s = 0.0
    with open(file.path, "rb") as reader:
        stream = ByteStream(iter(lambda: reader.read(min(CHUNK_BYTES, file.size_bytes - reader.tell())), b""))
        for part_s in iter_durations(stream):
            if part_s is None:
                return []
            position_s += part_s
            table.append((position_s, reader.tell() - stream.buffered_bytes))
    return table if abs(position_s - file.duration_s) <= DURATION_TOLERANCE_S else []


def _seek_by_table(
    file: DecodedFile, iter_durations: _IterDurations, start_s: float, duration_s: float
) -> Floats | None:
    table = _build_seek_table(file, iter_durations, os.stat(file.path).st_ctime_ns)
    if (index := bisect_right(table, (start_s - PREROLL_S, math.inf)) - 1) < 0:
        return None
    position_s, byte_offset = table[index]
    decoder = Decoder(StallMonitor())
    with open(file.path, "rb") as reader:
        items = decoder.decode_stream(open_byte_stream(reader, byte_offset), allow_unknown_format=False)
        return _slice_items(decoder.flush_after(items), start_s - position_s, duration_s)


def _assemble_blocks(frames: Iterable[av.AudioFrame]) -> Iterator[Floats]:
    assembler = BlockAssembler(StallMonitor(), low_memory=False)
    for frame in frames:
        yield from assembler.add_frames([frame])
    yield from assembler.flush()


def _seek_timestamp(container: InputContainer, file: DecodedFile, start_s: float, duration_s: float) -> Floats | None:
    track = select_audio_track(container)
    if not track.time_base:
        return None
    declared_s = float(track.duration * track.time_base) if track.duration else get_container_duration_s(container)
    first_frame = next(container.decode(track), None)
    if not (declared_s and first_frame) or first_frame.pts is None:
        return None
    if abs(declared_s - file.duration_s) > DURATION_TOLERANCE_S:
        return None
    container.seek(first_frame.pts + int((start_s - PREROLL_S) / track.time_base), stream=track)
    frames = container.decode(track)
    if (frame := next(frames, None)) is None or frame.pts is None:
        return None
    skip_s = start_s - float((frame.pts - first_frame.pts) * track.time_base)
    return _slice_items(_assemble_blocks(chain([frame], frames)), skip_s, duration_s) if skip_s >= 0 else None


def _try_seek(file: DecodedFile, start_s: float, duration_s: float) -> Floats | None:
    """Return the requested samples, or None if seeking in `file` is unreliable or fails."""
    with suppress(SourceError, av.FFmpegError, IndexError), open_container(file.path) as container:
        if container.format.name in ("mp3", "aac"):
            return _seek_by_table(file, iter_frame_durations, start_s, duration_s)
        samples = _seek_timestamp(container, file, start_s, duration_s)
        if samples is None and container.format.name == "ogg":  # Each link of a chain has its own timestamps.
            return _seek_by_table(file, iter_link_durations, start_s, duration_s)
        return samples
    return None


def read_interval(file: DecodedFile, start_s: float, duration_s: float) -> Floats:
    """Return up to `duration_s` of mono samples from the offset `start_s`. Raise SourceError or OSError."""
    if start_s > 2 * PREROLL_S and (samples := _try_seek(file, start_s, duration_s)) is not None and len(samples):
        return samples
    with open(file.path, "rb") as reader:
        return _slice_items(read_file(reader, Decoder(StallMonitor())), start_s, duration_s)
