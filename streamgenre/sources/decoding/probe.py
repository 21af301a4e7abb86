"""Finds the start and format of the audio in a stream that was joined at any byte, reading as little as possible."""

import re
from collections import Counter
from collections.abc import Callable
from enum import Enum

from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream
from streamgenre.sources.decoding.containers import TS_PACKET_BYTES, TS_SYNC_PATTERN
from streamgenre.sources.decoding.frames import (
    CONFIRMING_FRAME_COUNT,
    FRAME_SYNC_PATTERN,
    MAX_FRAME_BYTES,
    FrameCodec,
    detect_frame_codec,
)
from streamgenre.sources.decoding.junk import FALSE_SYNC_COST
from streamgenre.sources.decoding.metadata import APE_PATTERN, ID3_PATTERN, get_tag_length
from streamgenre.sources.decoding.pcm import PCM_MAGIC

_INITIAL_WINDOW_BYTES = 1024
_MIN_WINDOW_GROWTH_BYTES = 256
_WINDOW_OVERLAP_BYTES = CONFIRMING_FRAME_COUNT * MAX_FRAME_BYTES


class StreamFormat(Enum):
    """The format of the next data in a stream, unless it is an elementary stream."""

    TAG = "tag"
    OGG = "ogg"
    PCM = "pcm"
    TRANSPORT_STREAM = "mpegts"
    FLAC = "flac"
    OTHER = "other"
    """Left to FFmpeg's format detection."""


_OTHER_CONTAINERS = re.compile(
    rb"....(?:ftyp|styp|moov|moof|mdat|wide)|\x1a\x45\xdf\xa3|FLV\x01|\x30\x26\xb2\x75|\0\0\x01\xba|RIFF....AVI"
    rb"|\.snd|#!AMR|wvpk|\.RMF|nut/|NSV[fs]|\x06\x0e\x2b\x34",
    re.DOTALL,
)
_SIGNATURES = {
    StreamFormat.TAG: ID3_PATTERN + b"|" + APE_PATTERN,
    StreamFormat.OGG: rb"OggS\0",
    StreamFormat.PCM: PCM_MAGIC,
    StreamFormat.FLAC: rb"fLaC[\x00\x80]\0\0\x22",
    StreamFormat.TRANSPORT_STREAM: TS_SYNC_PATTERN,
}
_PATTERNS = {stream_format: re.compile(signature, re.DOTALL) for stream_format, signature in _SIGNATURES.items()}
_ANY_SIGNATURE = re.compile(b"|".join([*_SIGNATURES.values(), FRAME_SYNC_PATTERN]), re.DOTALL)
"""Every alternative starts with a literal byte, which lets the regex engine skip all other bytes quickly."""
_FLAC_FRAME = re.compile(rb"\xff[\xf8\xf9][\x10-\xff][\x00-\xaf]")


def _find_first_signature(
    window: bytes, on_junk: Callable[[int], None]
) -> tuple[int, FrameCodec | StreamFormat] | None:
    offset = -1
    while signature := _ANY_SIGNATURE.search(window, offset + 1):
        offset = signature.start()
        if codec := detect_frame_codec(window, offset):
            # Several small frames fit inside one MPEG-TS packet, so check for that container.
            packet = _PATTERNS[StreamFormat.TRANSPORT_STREAM].search(window, offset, offset + _INITIAL_WINDOW_BYTES)
            if packet and packet.start() < offset + TS_PACKET_BYTES:
                return packet.start(), StreamFormat.TRANSPORT_STREAM
            return offset, codec
        for stream_format, pattern in _PATTERNS.items():
            if pattern.match(window, offset):
                return offset, stream_format
        on_junk(FALSE_SYNC_COST)
    return None


def _is_headerless_flac(window: bytes) -> bool:
    header_counts = Counter(header[:3] for header in _FLAC_FRAME.findall(window))
    return max(header_counts.values(), default=0) > CONFIRMING_FRAME_COUNT


def find_audio_start(
    stream: ByteStream, allow_unknown_format: bool, max_junk_bytes: int, on_junk: Callable[[int], None] = lambda _: None
) -> tuple[int, FrameCodec | StreamFormat | None]:
    """Skip up to about `max_junk_bytes` of junk. Return the bytes skipped, and the format that follows or None.

    With `allow_unknown_format`, a start with no known signature is not skipped, but left for FFmpeg to probe. `on_junk`
    receives the cost of the search, in bytes of junk, and may raise to abort it.
    """
    head = stream.peek(_INITIAL_WINDOW_BYTES)
    if get_tag_length(head):
        return 0, StreamFormat.TAG
    if _OTHER_CONTAINERS.match(head):
        return 0, StreamFormat.OTHER
    skipped_bytes = 0
    min_window_bytes = _INITIAL_WINDOW_BYTES
    while skipped_bytes < max_junk_bytes:
        window = stream.peek_buffered(min_window_bytes)
        if match := _find_first_signature(window, on_junk):
            offset, stream_format = match
            on_junk(offset)
            stream.skip_bytes(offset)
            return skipped_bytes + offset, stream_format
        if allow_unknown_format and _is_headerless_flac(window):
            return 0, StreamFormat.FLAC
        is_at_eof = len(window) < min_window_bytes
        if not is_at_eof and len(window) < CHUNK_BYTES:
            min_window_bytes = min(len(window) + max(_MIN_WINDOW_GROWTH_BYTES, len(window) // 8), CHUNK_BYTES)
        elif allow_unknown_format and window:
            return 0, StreamFormat.OTHER
        elif is_at_eof:
            break
        else:
            on_junk(CHUNK_BYTES - _WINDOW_OVERLAP_BYTES)
            stream.skip_bytes(CHUNK_BYTES - _WINDOW_OVERLAP_BYTES)
            skipped_bytes += CHUNK_BYTES - _WINDOW_OVERLAP_BYTES
            min_window_bytes = _WINDOW_OVERLAP_BYTES + _MIN_WINDOW_GROWTH_BYTES
    return skipped_bytes, None
