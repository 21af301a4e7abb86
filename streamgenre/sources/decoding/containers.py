"""Opens containers with PyAV, and splits Ogg and MPEG-TS streams into parts that FFmpeg can open.

FFmpeg is given only bytes or one local file, and follows no references to other files or URLs.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import av
from av.container import InputContainer
from av.stream import Disposition

from streamgenre.errors import SourceError
from streamgenre.sources.decoding.bytestream import ByteStream

ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dtshd,dv,eac3,flac,flv,iff,ircam,loas,matroska,mlp,mov,mp3,mpc,mpc8,"
    "mpeg,mpegts,mxf,nistsphere,nsv,nut,ogg,oma,rm,s16le,s24le,shn,sox,tak,truehd,tta,u8,voc,w64,wav,wtv,wv,xwma"
)
_OPTIONS = {"format_whitelist": ALLOWED_FORMATS, "indexmem": "4096"}
"""Nothing seeks by time, so `indexmem` shrinks FFmpeg's seek index from 1 MiB per source."""
_READER_OPTIONS = _OPTIONS | {"protocol_whitelist": "none"}
_STREAM_OPTIONS = _READER_OPTIONS | {"analyzeduration": "100000", "ignore_length": "1"}
_SECONDARY_DISPOSITIONS = Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired

OGG_CAPTURE_PATTERN = b"OggS\0"
OGG_HEADER_BYTES = 27
MAX_OGG_JUNK_BYTES = 1 << 20
_BEGINNING_OF_STREAM = 2
_PAGE_HEADER = re.compile(rb"OggS\0[\0-\7].{21}", re.DOTALL)

TS_PACKET_BYTES = 188
TS_SYNC_PATTERN = rb"G(?:.{187}G){3}"
_PAT_TABLE_ID, _PMT_TABLE_ID = 0, 2
_PES_START = b"\0\0\1"


class UndecodableError(SourceError):
    """Nothing in the source could be decoded."""

    def __init__(self) -> None:
        super().__init__("not audio in a known format, or too corrupt to decode")


class Readable(Protocol):
    """A byte source for FFmpeg, which also uses `seek` and `tell` if they exist."""

    def read(self, byte_count: int, /) -> bytes: ...


class _GuardedInput:
    """The file object for PyAV. An exception cannot propagate through FFmpeg, so it is stored in `error`."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.error: BaseException | None = None
        if hasattr(source, "seek"):
            self.seek: Callable[[int, int], int] = source.seek
            self.tell: Callable[[], int] = source.tell

    def read(self, byte_count: int) -> bytes:
        try:
            return b"" if self.error else bytes(self._source.read(byte_count))
        except BaseException as error:
            self.error = error
            return b""


@contextmanager
def open_byte_container(
    source: Readable, format_name: str | None = None, options: dict[str, str] | None = None
) -> Iterator[InputContainer]:
    """Open a container on `source`. If reading it raises, re-raise that exception instead of FFmpeg's error."""
    guarded_input = _GuardedInput(source)
    options = (_READER_OPTIONS if hasattr(source, "seek") else _STREAM_OPTIONS) | (options or {})
    try:
        try:
            container = av.open(guarded_input, "r", format_name, options)
        except av.FFmpegError:
            raise UndecodableError from None
        with container:
            yield container
    except SourceError:
        if not guarded_input.error:
            raise
    if guarded_input.error:
        raise guarded_input.error


def open_container(path: str) -> InputContainer:
    try:
        return av.open(f"file:{path}", "r", options=_OPTIONS | {"protocol_whitelist": "file"})
    except av.FFmpegError:
        raise UndecodableError from None


def get_container_duration_s(container: InputContainer) -> float | None:
    """Return the duration that the container declares, or else FFmpeg's estimate."""
    return container.duration / av.time_base if container.duration else None


def select_audio_track(container: InputContainer) -> av.AudioStream:
    """Return the default audio track, or else the first. Commentary and accessibility tracks rank last."""
    if not container.streams.audio:
        raise SourceError("has no audio track")
    tracks = [track for track in container.streams.audio if track.codec_context]
    if not tracks:
        raise UndecodableError
    return min(
        tracks,
        key=lambda track: (
            bool(track.disposition & _SECONDARY_DISPOSITIONS),
            not track.disposition & Disposition.default,
            not track.codec_context.sample_rate,
        ),
    )


def _seek_next_page(stream: ByteStream) -> bool | None:
    """Skip to the next Ogg page. Return its beginning-of-stream flag, or None at EOF."""
    has_page = stream.seek_marker(OGG_CAPTURE_PATTERN, MAX_OGG_JUNK_BYTES)
    if not has_page and len(stream.peek(len(OGG_CAPTURE_PATTERN))) == len(OGG_CAPTURE_PATTERN):
        raise SourceError(f"no Ogg page in {MAX_OGG_JUNK_BYTES >> 20} MiB")
    header = stream.peek(OGG_HEADER_BYTES)
    return bool(header[5] & _BEGINNING_OF_STREAM) if len(header) == OGG_HEADER_BYTES else None


def _read_page(stream: ByteStream) -> bytes:
    """Read one page of at most 65,307 bytes. Skip it and return b"" if the next page begins inside it."""
    segment_count = stream.peek(OGG_HEADER_BYTES)[-1]
    page = stream.peek(OGG_HEADER_BYTES + segment_count + sum(stream.peek_at(OGG_HEADER_BYTES, segment_count)))
    next_header = _PAGE_HEADER.search(page, 1)
    stream.skip_bytes(next_header.start() if next_header else len(page))
    return b"" if next_header else page


def _iter_link_pages(stream: ByteStream) -> Iterator[bytes]:
    for is_beginning in (True, False):  # A link starts with one flagged page per logical stream.
        while _seek_next_page(stream) is is_beginning:
            yield _read_page(stream)


def iter_ogg_links(stream: ByteStream) -> Iterator[Iterator[bytes]]:
    """Yield an iterator over the pages of each link of a chained Ogg stream. Unread pages are skipped."""
    while _seek_next_page(stream) is not None:
        pages = _iter_link_pages(stream)
        yield pages
        for _ in pages:
            pass


def _parse_table_section(packet: bytes) -> tuple[tuple[int, bytes], bytes] | None:
    """Return the key and the content of the PAT or PMT section that starts in `packet`, if one does."""
    payload = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
    if len(payload) < 12 or payload[0] != 0 or payload[1] not in (_PAT_TABLE_ID, _PMT_TABLE_ID) or payload[2] < 0x80:
        return None
    end = int.from_bytes(payload[2:4]) & 0xFFF
    programme_number = payload[4:6] if payload[1] == _PMT_TABLE_ID else b""
    return (payload[1], programme_number + payload[7:8]), payload[9:end]


def _restarts_clock(data: bytes, offset: int) -> bool:
    """Return whether the packet at `offset` has a clock reference with the discontinuity indicator set."""
    has_adaptation_field = data[offset + 3] & 0x20 and data[offset + 4]
    is_corrupt = data[offset + 1] & 0x80
    return bool(has_adaptation_field) and not is_corrupt and data[offset + 5] & 0x90 == 0x90


def iter_until_track_change(stream: ByteStream, split_at_clock_restart: bool = False) -> Iterator[bytes]:
    """Yield whole MPEG-TS packets until the tracks change, sync is lost or, if requested, the clock restarts."""
    has_media = False
    tables: dict[tuple[int, bytes], bytes] = {}
    while len(data := stream.peek_buffered(TS_PACKET_BYTES)) >= TS_PACKET_BYTES:
        sync_bytes = data[: len(data) - TS_PACKET_BYTES + 1 : TS_PACKET_BYTES]
        end = TS_PACKET_BYTES * (len(sync_bytes) - len(sync_bytes.lstrip(b"G")))
        for offset in range(0, end, TS_PACKET_BYTES):
            starts_unit = data[offset + 1] & 0x40
            if starts_unit and (table := _parse_table_section(data[offset : offset + TS_PACKET_BYTES])):
                key, content = table
                if tables.setdefault(key, content) != content:
                    end = offset
                    break
            elif split_at_clock_restart:
                if has_media and _restarts_clock(data, offset):
                    end = offset
                    break
                has_media = has_media or _PES_START in data[offset : offset + TS_PACKET_BYTES]
        yield stream.read_exactly(end)
        if len(data) - end >= TS_PACKET_BYTES:
            return
