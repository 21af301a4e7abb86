"""Reads audio from local files and pipes."""

import os
from functools import partial
from io import BufferedReader

from av.container import InputContainer

from streamgenre.errors import SourceError, TruncatedError
from streamgenre.sources.base import Items
from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream
from streamgenre.sources.decoding.containers import (
    TS_PACKET_BYTES,
    UndecodableError,
    get_container_duration_s,
    open_byte_container,
    open_container,
    select_audio_track,
)
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.decoding.metadata import get_tag_length
from streamgenre.sources.decoding.pcm import PcmHeader, peek_pcm_header, skip_trailer
from streamgenre.text import format_duration

MIN_DECODED_FRACTION = 0.97
DURATION_TOLERANCE_S = 0.5
"""A file is truncated if less than MIN_DECODED_FRACTION of its declared duration, minus this, can be decoded."""
_BROADCAST_FORMATS = ("mp3", "aac", "loas", "ac3", "eac3", "ogg")
"""A file in one of these formats may be a captured stream with codec changes, so it is decoded as a stream."""


def to_source_error(error: OSError) -> SourceError:
    return SourceError((error.strerror or str(error)).lower())


def open_byte_stream(file: BufferedReader, offset: int | None = None) -> ByteStream:
    if offset is not None:
        file.seek(offset)
    return ByteStream(iter(partial(file.read1, CHUNK_BYTES), b""))


def read_pipe(file: BufferedReader, decoder: Decoder) -> Items:
    stream = open_byte_stream(file)
    head = stream.peek(8)
    if not head:
        raise SourceError("is empty")
    yield decoder.begin_recording(is_prerecorded=file.seekable())
    try:
        yield from decoder.flush_after(decoder.decode_stream(stream))
    except UndecodableError:
        if head[4:] == b"ftyp":
            raise SourceError(
                "an MP4 whose index (moov box) is at the end cannot be read from a pipe; pass its path"
            ) from None
        raise


def _is_broadcast_format(container: InputContainer, file: BufferedReader) -> bool:
    if container.format.name == "mpegts":  # Cameras and discs use longer packets, which only FFmpeg parses.
        return b"G" * 4 in {
            os.pread(file.fileno(), 4 * TS_PACKET_BYTES, offset)[::TS_PACKET_BYTES] for offset in range(TS_PACKET_BYTES)
        }
    return container.format.name in _BROADCAST_FORMATS


def _read_as_stream(file: BufferedReader, decoder: Decoder, duration_s: float | None) -> Items:
    yield decoder.begin_recording(duration_s)
    yield from decoder.flush_after(decoder.decode_stream(open_byte_stream(file, 0), allow_unknown_format=False))


def _read_as_container(container: InputContainer, decoder: Decoder) -> Items:
    track = select_audio_track(container)
    if container.format.name.startswith(("flac", "mov")) and track.duration and track.time_base:
        decoder.monitor.declared_s = float(track.duration * track.time_base)
    yield decoder.begin_recording(get_container_duration_s(container))
    yield from decoder.flush_after(decoder.decode_container(container))
    if container.format.name.startswith("mov"):  # The duration of an MP4 track includes its gaps.
        decoder.monitor.declared_s -= decoder.total_gap_s


def _exceeds_declared_size(file: BufferedReader, header: PcmHeader) -> bool:
    trailer = open_byte_stream(file, len(header.data) + header.declared_bytes)
    return not skip_trailer(trailer, header) or peek_pcm_header(trailer) is not None


def _read_pcm(file: BufferedReader, header: PcmHeader, decoder: Decoder) -> Items:
    actual_bytes = os.fstat(file.fileno()).st_size - len(header.data)
    if actual_bytes > header.declared_bytes and _exceeds_declared_size(file, header):
        with open_byte_container(ByteStream([header.maximize_sizes(), bytes(CHUNK_BYTES)])) as container:
            bit_rate = select_audio_track(container).codec_context.bit_rate
        yield from _read_as_stream(file, decoder, 8 * actual_bytes / bit_rate if bit_rate else None)
        return
    with open_container(file.name) as container:
        yield from _read_as_container(container, decoder)
    if actual_bytes and not header.is_placeholder:
        decoder.monitor.declared_s = decoder.monitor.decoded_s * header.declared_bytes / actual_bytes


def _read_encoded(file: BufferedReader, decoder: Decoder) -> Items:
    tag_bytes = get_tag_length(os.pread(file.fileno(), 32, 0))
    if tag_bytes and peek_pcm_header(open_byte_stream(file, tag_bytes)):
        yield from _read_as_stream(file, decoder, None)
        return
    try:
        container = open_container(file.name)
    except UndecodableError:  # FFmpeg rejects a file that starts with a lot of junk.
        yield from _read_as_stream(file, decoder, None)
        return
    with container:
        if _is_broadcast_format(container, file):
            yield from _read_as_stream(file, decoder, get_container_duration_s(container))
        else:
            yield from _read_as_container(container, decoder)


def read_file(file: BufferedReader, decoder: Decoder) -> Items:
    header = peek_pcm_header(open_byte_stream(file, 0))
    yield from _read_pcm(file, header, decoder) if header else _read_encoded(file, decoder)
    decoded_s, declared_s = decoder.monitor.decoded_s, decoder.monitor.declared_s
    if not decoded_s:
        raise UndecodableError
    if decoded_s < MIN_DECODED_FRACTION * declared_s - DURATION_TOLERANCE_S:
        raise TruncatedError(
            f"truncated: holds {format_duration(decoded_s)} of the {format_duration(declared_s)} in its header"
        )
