"""Decodes the bytes of one source to blocks and titles, across any number of containers and codec changes."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import av
from av.container import InputContainer

from streamgenre.arrays import Floats
from streamgenre.errors import SourceError, TruncatedError
from streamgenre.sources.base import AudioGap, Items, Recording, StallMonitor, TitleChange
from streamgenre.sources.decoding.blocks import BlockAssembler
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.containers import (
    UndecodableError,
    get_container_duration_s,
    iter_ogg_links,
    iter_until_track_change,
    open_byte_container,
    select_audio_track,
)
from streamgenre.sources.decoding.frames import FrameCodec, FrameDecoder, iter_frame_batches
from streamgenre.sources.decoding.gaps import Frames, GapDetector
from streamgenre.sources.decoding.junk import (
    CONTAINER_COST,
    FAILED_PROBE_COST,
    MAX_DOWNLOAD_JUNK_BYTES,
    MAX_STREAM_JUNK_BYTES,
    PACKET_COST,
    TAG_COST,
    JunkLimiter,
)
from streamgenre.sources.decoding.metadata import format_title, parse_artist_and_title, read_tag
from streamgenre.sources.decoding.pcm import iter_pcm_data, peek_pcm_header
from streamgenre.sources.decoding.probe import StreamFormat, find_audio_start

MAX_CONSECUTIVE_ERROR_COUNT = 12
MAX_FAILED_OPEN_COUNT = 8
MAX_RESYNC_BYTES = 16 << 20
_STREAM_DECODE_LOCK = threading.Lock()
"""Serializes the decoding of live elementary streams. Hundreds that woke together would each buffer a second."""
_LOW_MEMORY_OPTIONS = {"probesize": "65536"}
"""FFmpeg retains a buffer of `probesize` bytes for the lifetime of the stream."""


class CorruptStreamError(TruncatedError):
    """Decoding failed before the end of a container."""

    def __init__(self) -> None:
        super().__init__("corrupt or truncated: decoding failed before the end")


class Decoder:
    """Decodes one source. With `is_stream`, tags in the audio set the title, and memory use is minimized."""

    def __init__(self, monitor: StallMonitor, is_stream: bool = False) -> None:
        self.monitor = monitor
        self._is_stream = is_stream
        self._decode_lock = _STREAM_DECODE_LOCK if is_stream else nullcontext()
        self._assembler = BlockAssembler(monitor, low_memory=is_stream)
        self._frame_decoder: FrameDecoder | None = None
        self._junk_limiter = JunkLimiter(monitor, MAX_STREAM_JUNK_BYTES if is_stream else math.inf)
        self._is_recording = False
        self._gap_detector: GapDetector | None = None
        self.total_gap_s = 0.0
        self._aborted_at_s: float | None = None
        """The value of `monitor.decoded_s` when a recording's container last failed before its end."""
        self._packet_count = 0
        """Packets of containers that have yielded audio, including those that `_gap_detector` still buffers."""
        self._title: str | None = None
        self._emitted_title: str | None = None
        self._pending_artist = ""
        """The artist from a tag with no title, which the next tag may supply."""
        self.has_tagged_titles = False

    def begin_recording(self, duration_s: float | None = None, is_prerecorded: bool = True) -> Recording:
        """Return the first item of a source that is not live, and report the gaps in its timestamps from here on."""
        self._is_recording = True
        self._junk_limiter.max_bytes = max(self._junk_limiter.max_bytes, MAX_DOWNLOAD_JUNK_BYTES)
        return Recording(duration_s, is_prerecorded)

    def set_title(self, title: str) -> None:
        """Emit `title` after the block that is being assembled."""
        self._title = title

    def handle_tag(self, tag: bytes) -> None:
        self._junk_limiter.add_cost(TAG_COST)
        if not self._is_stream or not (fields := parse_artist_and_title(tag)):
            return
        artist, title = fields
        if title:
            self.has_tagged_titles = True
            self.set_title(format_title(artist or self._pending_artist, title))
        self._pending_artist = "" if title else artist

    def flush(self) -> Items:
        yield from self._end_timeline()
        yield from self._emit_blocks(self._assembler.flush())

    def _end_timeline(self) -> Items:
        """Yield the buffered audio. Later timestamps are not compared with earlier ones."""
        detector, self._gap_detector = self._gap_detector, None
        if detector:
            yield from self._emit_audio(detector.flush())

    def _emit_audio(self, outputs: Iterable[Frames | AudioGap]) -> Items:
        for output in outputs:
            if isinstance(output, AudioGap):
                yield from self._assembler.flush()
                self.total_gap_s += output.duration_s
                yield output
                self.monitor.reset_timeout()
            elif blocks := self._assembler.add_frames(output):
                yield from self._emit_blocks(blocks)

    def flush_after(self, items: Items) -> Items:
        """Yield `items` from this decoder and then its buffered audio, even if `items` raises SourceError."""
        try:
            yield from items
        except SourceError:
            yield from self.flush()
            raise
        yield from self.flush()

    def _emit_blocks(self, blocks: list[Floats]) -> Items:
        while blocks:  # Popping frees each block before the stream waits for input.
            yield blocks.pop(0)
        if self._title is not None and self._title != self._emitted_title:
            self._emitted_title = self._title
            yield TitleChange(self._title)
        self.monitor.reset_timeout()  # The consumer's time does not count towards a stall.

    def decode_stream(self, stream: ByteStream, allow_unknown_format: bool = True) -> Items:
        """Decode `stream` to EOF, resynchronizing wherever the audio breaks off.

        With `allow_unknown_format`, FFmpeg probes a start that has no known signature.
        """
        read_chunk = stream.read
        stream = ByteStream(iter(lambda: self._junk_limiter.count_input(read_chunk()), b""))
        initial_decoded_s = self.monitor.decoded_s
        failed_open_count = 0
        while failed_open_count < MAX_FAILED_OPEN_COUNT:
            previous_decoded_s = self.monitor.decoded_s
            packet_count = self._packet_count
            if previous_decoded_s != initial_decoded_s or failed_open_count:
                allow_unknown_format = False
            skipped_bytes, stream_format = find_audio_start(
                stream, allow_unknown_format, MAX_RESYNC_BYTES, self._junk_limiter.add_cost
            )
            if stream_format is None:
                break
            if skipped_bytes and previous_decoded_s > initial_decoded_s:
                self.monitor.decode_errors += 1
            if stream_format is StreamFormat.TAG:
                self.handle_tag(read_tag(stream))
                continue
            is_resynchronization = stream_format is StreamFormat.TRANSPORT_STREAM and skipped_bytes
            if not is_resynchronization:
                yield from self._end_timeline()
            yield from self._decode_part(stream, stream_format)
            has_audio = self.monitor.decoded_s > previous_decoded_s or self._packet_count > packet_count
            failed_open_count = 0 if has_audio else failed_open_count + 1
        yield from self._end_timeline()
        if self.monitor.decoded_s == initial_decoded_s:
            raise UndecodableError
        is_aborted = self._aborted_at_s == self.monitor.decoded_s
        if is_aborted or failed_open_count == MAX_FAILED_OPEN_COUNT or skipped_bytes >= MAX_RESYNC_BYTES:
            raise CorruptStreamError

    def _decode_part(self, stream: ByteStream, stream_format: FrameCodec | StreamFormat) -> Items:
        if isinstance(stream_format, FrameCodec):
            yield from self._decode_elementary_stream(stream, stream_format)
        elif stream_format is StreamFormat.OGG:
            for pages in iter_ogg_links(stream):
                counted_pages = map(self._junk_limiter.count_page, pages)
                yield from self._try_decode_container(counted_pages, "ogg")
                yield from self._end_timeline()
                for _ in counted_pages:  # The rest of an undecodable link.
                    pass
        elif stream_format is StreamFormat.TRANSPORT_STREAM:
            yield from self._try_decode_container(iter_until_track_change(stream, self._is_recording), "mpegts")
        elif stream_format is StreamFormat.PCM and (header := peek_pcm_header(stream)):
            pcm_chunks = iter_pcm_data(stream, header)
            if raw_format := header.get_raw_format():
                yield from self._try_decode_container(pcm_chunks, *raw_format)
            else:
                header_and_data = chain([header.maximize_sizes()], pcm_chunks)
                yield from self._try_decode_container(header_and_data, header.layout.demuxer)
        else:
            format_name = "flac" if stream_format is StreamFormat.FLAC else None
            yield from self._try_decode_container(iter(stream.read, b""), format_name)

    def _decode_elementary_stream(self, stream: ByteStream, codec: FrameCodec) -> Items:
        if not self._frame_decoder or self._frame_decoder.codec != codec:
            self._frame_decoder = FrameDecoder(codec, self._assembler, self.monitor, self._junk_limiter)
        for batch in iter_frame_batches(stream, codec):
            with self._decode_lock:
                blocks = self._frame_decoder.decode_frames(batch)
            if blocks:
                yield from self._emit_blocks(blocks)

    def _try_decode_container(
        self, chunks: Iterable[bytes], format_name: str | None, options: dict[str, str] | None = None
    ) -> Items:
        self._junk_limiter.add_cost(CONTAINER_COST)
        options = (options or {}) | (_LOW_MEMORY_OPTIONS if self._is_stream else {})
        end_s = math.inf
        try:
            with open_byte_container(ByteStream(chunks), format_name, options) as container:
                end_s = self.monitor.decoded_s + (get_container_duration_s(container) or math.inf)
                if format_name == "ogg" and self._is_stream:
                    self._read_vorbis_comments(container)
                yield from self.decode_container(container)
        except UndecodableError:
            self.monitor.decode_errors += 1
            if format_name is None:
                self._junk_limiter.add_cost(FAILED_PROBE_COST)
        except CorruptStreamError:
            self.monitor.decode_errors += 1
            if self._is_recording and format_name is None:  # Such a container cannot be joined midway.
                yield from self._end_timeline()
                if self.monitor.decoded_s < end_s - 1:
                    self._aborted_at_s = self.monitor.decoded_s

    def _read_vorbis_comments(self, container: InputContainer) -> None:
        fields = {key.lower(): value for track in container.streams.audio for key, value in track.metadata.items()}
        if fields.get("title"):
            self.set_title(format_title(fields.get("artist", ""), fields["title"]))

    def decode_container(self, container: InputContainer) -> Items:
        """Decode the main audio track packet by packet, so that only the corrupt packets are lost."""
        track = select_audio_track(container)
        codec_context = track.codec_context
        is_transport_stream = container.format.name == "mpegts"
        if self._is_recording and not self._gap_detector:
            self._gap_detector = GapDetector(
                has_mpeg_clock=container.format.name in ("mpegts", "mpeg"), is_ogg=container.format.name == "ogg"
            )
        # Reopening follows a change of codec, but only a transport stream or a new connection can be reopened.
        max_error_count = MAX_CONSECUTIVE_ERROR_COUNT if is_transport_stream or not self._is_recording else math.inf
        tick_s = float(track.time_base or 0)
        # FFmpeg times an Ogg link's first page from 0, even if the link was joined midway.
        is_first_ogg_page = container.format.name == "ogg"
        first_page_offset = None
        error_count = 0
        try:
            for packet in self._demux_packets(container, track):
                try:
                    frames = codec_context.decode(packet)
                except av.FFmpegError:
                    self.monitor.decode_errors += 1
                    self._junk_limiter.add_cost(PACKET_COST)
                    error_count += 1
                    if error_count >= max_error_count:
                        raise
                    continue
                if not frames:
                    self._junk_limiter.add_cost(PACKET_COST)
                    continue
                error_count = 0
                self._packet_count += 1
                if self._gap_detector:
                    if is_first_ogg_page:
                        first_page_offset = first_page_offset or packet.pos
                        is_first_ogg_page = packet.pos == first_page_offset
                    pts = None if is_first_ogg_page else frames[0].pts
                    outputs = self._gap_detector.push(frames, None if pts is None else pts * tick_s)
                    if len(outputs) != 1 or outputs[0] is not frames:  # Else take the faster path below.
                        self.monitor.reset_timeout()
                        yield from self._emit_audio(outputs)
                        continue
                if blocks := self._assembler.add_frames(frames):
                    yield from self._emit_blocks(blocks)
            if error_count >= MAX_CONSECUTIVE_ERROR_COUNT:
                raise CorruptStreamError
        except av.ExitError:
            raise self.monitor.make_stall_error() from None
        except av.FFmpegError:
            raise CorruptStreamError from None

    def _demux_packets(self, container: InputContainer, track: av.AudioStream) -> Iterator[Any]:
        """Yield the packets of `track`, and handle the ID3 tags in the container's data streams."""
        with suppress(IndexError):  # PyAV raises it at EOF if a track has appeared midway.
            for packet in container.demux(track, *container.streams.data):
                if packet.stream_index == track.index:
                    # FFmpeg would drop an MP4 fragment whose timestamps jump backwards, as an advert's do.
                    has_jumped_back = self._is_stream and packet.is_discard and self.monitor.decoded_s
                    yield av.Packet(bytes(packet)) if has_jumped_back else packet
                else:
                    self.handle_tag(bytes(packet))
