"""Measures the duration of an audio file, including the gaps in its timestamps.

A container's own duration may be extrapolated from the first frames, describe only the first of several concatenated
files, or include the timestamp at which the file starts. The private functions either verify that value or count
frames, and return None for input that only the decoder can measure.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from io import BufferedReader

import av
import numpy as np
from av.container import InputContainer

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.errors import SourceError
from streamgenre.sources.base import AudioGap, Item, Recording, StallMonitor
from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream
from streamgenre.sources.decoding.containers import (
    TS_PACKET_BYTES,
    iter_ogg_links,
    iter_until_track_change,
    open_byte_container,
    open_container,
    select_audio_track,
)
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.decoding.frames import (
    CONFIRMING_FRAME_COUNT,
    FRAME_HEADER_BYTES,
    FRAME_SYNC_PATTERN,
    MAX_FRAME_BYTES,
    FrameCodec,
    detect_frame_codec,
    iter_frame_batches,
    parse_frame_header,
    parse_xing_header,
)
from streamgenre.sources.decoding.gaps import MAX_PREAMBLE_S
from streamgenre.sources.decoding.metadata import APE_PATTERN, ID3_PATTERN, get_tag_length, read_tag
from streamgenre.sources.decoding.pcm import peek_pcm_header
from streamgenre.sources.file import open_byte_stream, read_file

MAX_JUNK_BYTES = 1 << 16
"""More than this between the frames of an elementary stream may be audio in another format."""
MAX_TIMESTAMP_STEP_S = 1.0
"""A larger step between two packets may be a gap or a change of clock, which the decoder distinguishes."""
GRID_PROBE_COUNT = 16
_ID3V1_BYTES = 128
_ADTS_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_FRAME_OR_TAG = re.compile(b"|".join([FRAME_SYNC_PATTERN, ID3_PATTERN, APE_PATTERN]), re.DOTALL)


def _get_frame_duration_s(codec: FrameCodec) -> float | None:
    match codec.decoder:
        case "mp1float":
            return 384 / codec.variant
        case "mp2float":
            return 1152 / codec.variant
        case "mp3float":
            return (1152 if codec.variant >= 32000 else 576) / codec.variant
        case "aac":
            return 1024 / _ADTS_RATES[codec.variant & 15]
    return None


def _verify_mpeg_duration(file: BufferedReader) -> float | None:
    """Return the duration of MPEG audio whose Xing header or constant bitrate accounts for the whole file."""
    descriptor = file.fileno()
    start = get_tag_length(os.pread(descriptor, 32, 0))
    byte_count = os.fstat(descriptor).st_size - start
    head = os.pread(descriptor, CHUNK_BYTES, start)
    header = parse_frame_header(head, 0)
    if not header or not header[0].decoder.startswith("mp") or not (frame_s := _get_frame_duration_s(header[0])):
        return None
    codec, frame_bytes = header
    if xing_match := re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", head[:64], re.DOTALL):
        xing_header = parse_xing_header(head[:frame_bytes])
        if xing_header and xing_header.sample_count and 0 <= byte_count - int.from_bytes(xing_match[1]) <= _ID3V1_BYTES:
            return (xing_header.sample_count - xing_header.start_padding - xing_header.end_padding) / codec.variant
        return None
    # Bitrates are multiples of 8 kbit/s. Padding keeps every frame within a byte or two of the nominal grid.
    grid_bytes = round(frame_bytes / frame_s / 1000) * 1000 * frame_s
    frame_count = int(byte_count / grid_bytes) if grid_bytes else 0
    if frame_count < GRID_PROBE_COUNT:
        return None
    for frame_index in np.linspace(1, frame_count - 1, GRID_PROBE_COUNT, dtype=int):
        window = os.pread(descriptor, 4 + FRAME_HEADER_BYTES, start + round(frame_index * grid_bytes) - 2)
        candidates = filter(None, (parse_frame_header(window, offset) for offset in range(5)))
        if not any(other_codec == codec and abs(size - grid_bytes) < 1 for other_codec, size in candidates):
            return None
    return byte_count / grid_bytes * frame_s


def iter_frame_durations(stream: ByteStream) -> Iterator[float | None]:
    """Consume an elementary stream, across tags and changes of codec, and yield the duration of each batch of frames.

    The last value is None if the rest cannot be measured without decoding.
    """
    junk_bytes = 0
    while window := stream.peek(CONFIRMING_FRAME_COUNT * MAX_FRAME_BYTES):
        if get_tag_length(window):
            read_tag(stream)
        elif codec := detect_frame_codec(window, 0):
            if not (frame_s := _get_frame_duration_s(codec)):
                yield None
                return
            yield from (frame_s * len(frames) for frames in iter_frame_batches(stream, codec))
        else:
            candidate = _FRAME_OR_TAG.search(window, 1)
            skipped_bytes = candidate.start() if candidate else len(window)
            stream.skip_bytes(skipped_bytes)
            junk_bytes += skipped_bytes
            if junk_bytes > MAX_JUNK_BYTES:
                yield None
                return


def _sum_durations(durations: Iterable[float | None]) -> float | None:
    """Return the sum, or None as soon as a duration is None."""
    total_s = 0.0
    for duration_s in durations:
        if duration_s is None:
            return None
        total_s += duration_s
    return total_s


def _measure_packets(container: InputContainer) -> float | None:
    """Return the time that the main track's packets span, if their timestamps are continuous."""
    track = select_audio_track(container)
    if not track.time_base:
        return None
    tick_s = float(track.time_base)
    duration_s = packet_s = 0.0
    previous_pts = None
    for packet in container.demux(track):
        if (pts := packet.pts) is None:
            if packet.size:
                return None
            continue
        if previous_pts is not None:
            step_s = (pts - previous_pts) * tick_s
            if 0 <= step_s <= packet_s + MAX_TIMESTAMP_STEP_S:
                duration_s += step_s
            elif duration_s + packet_s < MAX_PREAMBLE_S:
                duration_s += packet_s
            else:
                return None
        previous_pts = pts
        packet_s = (packet.duration or 0) * tick_s
    return duration_s + packet_s


def _iter_part_durations(parts: Iterable[Iterable[bytes]], format_name: str) -> Iterator[float | None]:
    for chunks in parts:
        with open_byte_container(ByteStream(chunks), format_name) as container:
            part_s = _measure_packets(container)
        yield part_s


def iter_link_durations(stream: ByteStream) -> Iterator[float | None]:
    """Consume an Ogg stream, and yield the duration of each link, or None if its timestamps are irregular."""
    return _iter_part_durations(iter_ogg_links(stream), "ogg")


def _measure_without_decoding(file: BufferedReader) -> float | None:
    size_bytes = os.fstat(file.fileno()).st_size
    header = peek_pcm_header(open_byte_stream(file, 0))
    if header and header.declared_bytes <= size_bytes:  # The reader corrects a header that declares too few bytes.
        with closing(read_file(file, Decoder(StallMonitor()))) as items:
            recording = next(items)
        return recording.duration_s if isinstance(recording, Recording) else None
    with open_container(file.name) as container:
        format_name = container.format.name
        stream = open_byte_stream(file, 0)
        if format_name in ("mp3", "aac"):
            return _verify_mpeg_duration(file) or _sum_durations(iter_frame_durations(stream))
        if format_name == "ogg":
            return _sum_durations(iter_link_durations(stream))
        if format_name == "mpegts":
            duration_s = next(_iter_part_durations([iter_until_track_change(stream)], "mpegts"))
            has_more_parts = stream.peek_at(TS_PACKET_BYTES, 1)
            return None if has_more_parts else duration_s
        track = select_audio_track(container)
        if format_name.startswith("mov") and track.duration and track.time_base:
            duration_s = float(track.duration * track.time_base)  # The sum of its sample table.
            is_truncated = duration_s * (track.bit_rate or 0) / 8 > size_bytes
            if not is_truncated:
                return duration_s
        return _measure_packets(container)


def sum_duration_s(items: Iterable[Item]) -> float:
    """Consume `items` and return the seconds of audio and gaps. A SourceError is raised only if there were none."""
    duration_s = 0.0
    try:
        for item in items:
            if isinstance(item, np.ndarray):
                duration_s += len(item) / SAMPLE_RATE
            elif isinstance(item, AudioGap):
                duration_s += item.duration_s
    except SourceError:
        if not duration_s:
            raise
    return duration_s


def measure_duration_s(path: str | os.PathLike[str]) -> float:
    """Return the seconds from a file's first sample to its last. Raise SourceError if it holds no audio, or OSError.

    This takes a few reads for PCM, MP4 and most MP3 files, and one pass without decoding for the others. A file
    with irregular timestamps or framing is decoded.
    """
    with open(os.fspath(path), "rb") as file:
        with suppress(SourceError, av.FFmpegError, IndexError):  # PyAV raises IndexError when a track appears midway.
            if duration_s := _measure_without_decoding(file):
                return duration_s
        return sum_duration_s(read_file(file, Decoder(StallMonitor())))
