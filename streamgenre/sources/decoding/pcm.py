"""Finds the end of the audio data in a WAV, AIFF or CAF file, whose header an interrupted recorder leaves stale."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from streamgenre.sources.decoding.bytestream import CHUNK_BYTES, ByteStream

PCM_MAGIC = rb"RIF[FX]....WAVE|RF64....WAVE|BW64....WAVE|FORM....AIF[FC]|riff\x2e\x91\xcf\x11|caff\0\x01\0\0desc"
MAX_CHUNK_BYTES = 16 << 20
"""The limit for all chunks before the audio data together, and for one unknown chunk after it."""
PLACEHOLDER_SIZES = range(0x7FF00000, 1 << 32)
"""The placeholder sizes that non-seekable writers put in the header."""
_CAF_UNKNOWN_SIZE = (-1).to_bytes(8, signed=True)
_CAF_FILE_HEADER_BYTES = 8
_RAW_FORMATS = {8: "u8", 16: "s16le", 24: "s24le"}
_KNOWN_CHUNK_IDS = re.compile(rb"LIST|id3 |ID3 |bext|iXML|axml|cue |levl|JUNK|PAD |_PMX|cart|MARK|ANNO|APPL")


@dataclass(frozen=True)
class _ChunkLayout:
    demuxer: str
    byte_order: Literal["little", "big"]
    data_chunk_id: bytes = b"data"
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    included_header_bytes: int = 0
    """The bytes of a chunk's header that its size field includes."""

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + self.size_bytes

    def parse_size(self, chunk_header: bytes) -> int:
        return max(int.from_bytes(chunk_header[self.id_bytes :], self.byte_order) - self.included_header_bytes, 0)

    def align_size(self, size: int) -> int:
        return size + -size % self.alignment


_LAYOUTS = {
    b"RIFX": _ChunkLayout("wav", "big"),
    b"FORM": _ChunkLayout("aiff", "big", b"SSND"),
    b"caff": _ChunkLayout("caf", "big", size_bytes=8, alignment=1),
    b"riff": _ChunkLayout("w64", "little", id_bytes=16, size_bytes=8, alignment=8, included_header_bytes=24),
} | dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _ChunkLayout("wav", "little"))


@dataclass(frozen=True)
class PcmHeader:
    """Everything before the audio data, and the size that it declares for that data."""

    layout: _ChunkLayout
    data: bytes
    declared_bytes: int

    @property
    def is_placeholder(self) -> bool:
        if self.layout.demuxer == "caf":
            return self.data.endswith(_CAF_UNKNOWN_SIZE)
        return self.data.startswith((b"RIFF", b"RIFX", b"FORM")) and self.declared_bytes in PLACEHOLDER_SIZES

    def get_raw_format(self) -> tuple[str, dict[str, str]] | None:
        """Return FFmpeg's raw demuxer name and options for an integer PCM WAV, or None for any other file.

        The WAV demuxer first probes several seconds for S/PDIF surround audio, which would delay a live stream.
        """
        fields = re.search(rb"fmt .{4}\x01\0(.{14})", self.data, re.DOTALL)
        if self.layout.demuxer != "wav" or not fields:
            return None
        channel_count, rate, _, frame_bytes, bit_depth = struct.unpack("<HIIHH", fields[1])
        if bit_depth not in _RAW_FORMATS or 8 * frame_bytes != channel_count * bit_depth:
            return None
        return _RAW_FORMATS[bit_depth], {"sample_rate": str(rate), "ch_layout": f"{channel_count}C"}

    def maximize_sizes(self) -> bytes:
        """Return the header with the file size and the data size set to the maximum that FFmpeg accepts."""
        layout = self.layout
        if layout.demuxer == "caf":
            return self.data[: -layout.size_bytes] + _CAF_UNKNOWN_SIZE
        max_size = min((1 << 8 * layout.size_bytes) - 1, 1 << 50).to_bytes(layout.size_bytes, layout.byte_order)
        return self.data[: layout.id_bytes] + max_size + self.data[layout.header_bytes : -len(max_size)] + max_size


def peek_pcm_header(stream: ByteStream) -> PcmHeader | None:
    if not re.match(PCM_MAGIC, magic := stream.peek(12), re.DOTALL):
        return None
    layout = _LAYOUTS[magic[:4]]
    end = _CAF_FILE_HEADER_BYTES if layout.demuxer == "caf" else layout.header_bytes + layout.id_bytes
    while end < MAX_CHUNK_BYTES:
        chunk_header = stream.peek_at(end, layout.header_bytes)
        end += layout.header_bytes
        if len(chunk_header) < layout.header_bytes:
            return None
        if chunk_header.startswith(layout.data_chunk_id):
            data = stream.peek(end)
            rf64_size = data[28:36] if data[12:16] == b"ds64" else None
            return PcmHeader(
                layout, data, int.from_bytes(rf64_size, "little") if rf64_size else layout.parse_size(chunk_header)
            )
        end += layout.align_size(layout.parse_size(chunk_header))
    return None


def _is_chunk_id(chunk_header: bytes) -> bool:
    return re.match(rb"[\w ]{4}", chunk_header) is not None


def _is_chunk(stream: ByteStream, offset: int, layout: _ChunkLayout) -> bool:
    """Return whether a chunk is at `offset`. Audio can mimic an ID, so an unknown one must end at another or EOF."""
    chunk_header = stream.peek_at(offset, layout.header_bytes)
    if _KNOWN_CHUNK_IDS.match(chunk_header):
        return True
    if not _is_chunk_id(chunk_header) or (size := layout.parse_size(chunk_header)) > MAX_CHUNK_BYTES:
        return False
    last_byte_offset = offset + layout.header_bytes + size - 1
    next_id = stream.peek_at(offset + layout.header_bytes + layout.align_size(size), 4)
    return _is_chunk_id(next_id) if next_id else bool(stream.peek_at(last_byte_offset, 1))


def skip_trailer(stream: ByteStream, header: PcmHeader) -> bool:
    """Skip any chunks at the declared end of the audio data. Return whether the data really ends there."""
    layout = header.layout
    for padding in (layout.align_size(header.declared_bytes) - header.declared_bytes, 0):
        head = stream.peek_at(padding, 12)
        if not head or re.match(PCM_MAGIC + rb"|ID3[\2-\4]\0|TAG[ -~]{3}|APETAGEX", head, re.DOTALL):
            stream.skip_bytes(padding)
            return True
        if _is_chunk(stream, padding, layout):
            stream.skip_bytes(padding)
            while _is_chunk(stream, 0, layout) and not re.match(PCM_MAGIC, stream.peek(12), re.DOTALL):
                stream.skip_bytes(layout.align_size(layout.parse_size(stream.read_exactly(layout.header_bytes))))
            return True
    return False


def iter_pcm_data(stream: ByteStream, header: PcmHeader) -> Iterator[bytes]:
    """Yield all the audio data, including any beyond the declared size."""
    stream.skip_bytes(len(header.data))
    remaining_bytes = header.declared_bytes
    while remaining_bytes and (data := stream.read(min(remaining_bytes, CHUNK_BYTES))):
        remaining_bytes -= len(data)
        yield data
    if not skip_trailer(stream, header):
        yield from iter(stream.read, b"")
