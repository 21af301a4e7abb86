"""Parses and decodes elementary streams of MPEG audio, AAC and AC-3.

These have no container, can be joined at any byte, and may change codec between two frames. FFmpeg needs many seconds
of a low-bitrate stream to detect its format, and cannot handle such a change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, cast

import av

from streamgenre.arrays import Floats
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.decoding.blocks import BlockAssembler
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.junk import PACKET_COST, TAG_COST, JunkLimiter

FRAME_SYNC_PATTERN = rb"\xff[\xe2-\xff][^\xff]|\x56[\xe0-\xff]|\x0b\x77"
"""Matches the start of any frame, with many false positives."""
FRAME_HEADER_BYTES = 6
MAX_FRAME_BYTES = 8194
CONFIRMING_FRAME_COUNT = 3
MAX_BATCH_BYTES = 32768
MAX_RUN_FRAME_COUNT = 24
MAX_LOW_MEMORY_RUN_FRAME_COUNT = 8
"""Decoding several frames per call is faster, but a decoder retains the memory for its largest run."""

DECODER_DELAY_SAMPLES = 529
_XING_FIELD_BYTES = {1: 4, 2: 4, 4: 100, 8: 4}
"""The size in bytes of the Xing field for each flag: frame count, byte count, seek table and quality."""

_MPEG_1_KBITS = {
    1: (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG_2_KBITS = {
    1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    2: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    3: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_AC3_KBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640)


class FrameCodec(NamedTuple):
    """The parameters that all frames for one decoder instance share."""

    decoder: str
    variant: int = 0
    """The sample rate in Hz for MPEG audio. For ADTS and AC-3, the header bits that encode the rate and any profile."""


FrameHeader = tuple[FrameCodec, int]
"""A frame's codec, and its size in bytes."""


@lru_cache(1024)
def _parse_mpeg_header(second_byte: int, third_byte: int) -> FrameHeader | None:
    version = second_byte >> 3 & 3
    layer = 4 - (second_byte >> 1 & 3)
    bitrate_index = third_byte >> 4
    rate_index = third_byte >> 2 & 3
    padding = third_byte >> 1 & 1
    if version == 1 or layer == 4 or bitrate_index in (0, 15) or rate_index == 3:
        return None
    is_mpeg_1 = version == 3
    bitrate = 1000 * (_MPEG_1_KBITS if is_mpeg_1 else _MPEG_2_KBITS)[layer][bitrate_index - 1]
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    if layer == 1:
        frame_bytes = 4 * (12 * bitrate // rate + padding)
    else:
        frame_bytes = (144 if is_mpeg_1 or layer == 2 else 72) * bitrate // rate + padding
    return FrameCodec(f"mp{layer}float", rate), frame_bytes


_ADTS_CODECS = [FrameCodec("aac", profile_and_rate) for profile_and_rate in range(64)]


def _parse_adts_header(head: bytes) -> FrameHeader | None:
    frame_bytes = int.from_bytes(head[3:]) >> 5 & 0x1FFF
    rate_index = head[2] >> 2 & 15
    return (_ADTS_CODECS[head[2] >> 2], frame_bytes) if frame_bytes > 7 and rate_index < 13 else None


def _parse_ac3_header(head: bytes) -> FrameHeader | None:
    version = head[5] >> 3
    rate_index = head[4] >> 6
    size_index = head[4] & 63
    if 10 < version <= 16:
        word_count = (int.from_bytes(head[2:4]) & 0x7FF) + 1
    elif version <= 10 and rate_index < 3 and size_index < 2 * len(_AC3_KBITS):
        rate = (48000, 44100, 32000)[rate_index]
        padding = size_index & 1 if rate == 44100 else 0
        word_count = _AC3_KBITS[size_index // 2] * 96000 // rate + padding
    else:
        return None
    return (FrameCodec("eac3", rate_index), 2 * word_count) if 2 * word_count > FRAME_HEADER_BYTES else None


def parse_frame_header(data: bytes, offset: int) -> FrameHeader | None:
    if offset + FRAME_HEADER_BYTES > len(data):
        return None
    first_byte, second_byte = data[offset], data[offset + 1]
    if first_byte == 0xFF and second_byte >= 0xE0:
        if second_byte & 0xF6 == 0xF0:
            return _parse_adts_header(data[offset : offset + FRAME_HEADER_BYTES])
        return _parse_mpeg_header(second_byte, data[offset + 2])
    if first_byte == 0x56 and second_byte >= 0xE0:
        return FrameCodec("aac_latm"), 3 + (int.from_bytes(data[offset + 1 : offset + 3]) & 0x1FFF)
    if first_byte == 0x0B and second_byte == 0x77:
        return _parse_ac3_header(data[offset : offset + FRAME_HEADER_BYTES])
    return None


def detect_frame_codec(data: bytes, offset: int) -> FrameCodec | None:
    """Return the codec if CONFIRMING_FRAME_COUNT frames of it start at `offset`. One header may be a false sync."""
    codecs = set()
    for _ in range(CONFIRMING_FRAME_COUNT):
        if not (header := parse_frame_header(data, offset)):
            return None
        codecs.add(header[0])
        offset += header[1]
    return codecs.pop() if len(codecs) == 1 else None


def iter_frame_batches(stream: ByteStream, codec: FrameCodec) -> Iterator[list[bytes]]:
    """Yield the buffered frames of `codec`, in batches as they arrive, until other data or EOF follows."""
    required_bytes = FRAME_HEADER_BYTES
    while len(data := stream.peek_buffered(required_bytes, MAX_BATCH_BYTES)) >= required_bytes:
        frames = []
        offset = 0
        while (header := parse_frame_header(data, offset)) and header[0] == codec and offset + header[1] <= len(data):
            frames.append(data[offset : offset + header[1]])
            offset += header[1]
        stream.skip_bytes(offset)
        yield frames
        if len(data) - offset < FRAME_HEADER_BYTES:
            required_bytes = FRAME_HEADER_BYTES
        elif header and header[0] == codec:
            required_bytes = header[1]
        else:
            return
    stream.skip_bytes(required_bytes)  # The last frame is truncated.


@dataclass(frozen=True)
class XingHeader:
    """An MP3's length and encoder padding, in samples from the frame after the header."""

    sample_count: int
    """0 if the header omits it."""
    start_padding: int
    end_padding: int

    def get_audio_slice(self, position: int, frame_samples: int) -> slice:
        """Return the part of a frame that is not padding. Frames past `sample_count` belong to an appended file."""
        start = max(self.start_padding - position, 0)
        if position >= self.sample_count:
            return slice(start, frame_samples)
        return slice(start, min(max(self.sample_count - self.end_padding - position, 0), frame_samples))


def parse_xing_header(frame: bytes) -> XingHeader | None:
    """Return the Xing or Info header in `frame`, or None if it is an audio frame."""
    is_mpeg_1 = frame[1] & 0x18 == 0x18
    is_mono = frame[3] >> 6 == 3
    offset = (21 if is_mono else 36) if is_mpeg_1 else (13 if is_mono else 21)
    if frame[offset : offset + 4] not in (b"Xing", b"Info"):
        return None
    flags = int.from_bytes(frame[offset + 4 : offset + 8])
    frame_count = int.from_bytes(frame[offset + 8 : offset + 12]) if flags & 1 else 0
    sample_count = frame_count * (1152 if is_mpeg_1 else 576)
    encoder_tag = frame[offset + 8 + sum(size for flag, size in _XING_FIELD_BYTES.items() if flags & flag) :]
    if not encoder_tag.startswith((b"LAME", b"Lavf", b"Lavc")):
        return XingHeader(sample_count, 0, 0)
    delay, padding = divmod(int.from_bytes(encoder_tag[21:24]), 1 << 12)
    return XingHeader(sample_count, delay + DECODER_DELAY_SAMPLES, max(padding - DECODER_DELAY_SAMPLES, 0))


class FrameDecoder:
    """Decodes the frames of one codec, across the tags and junk between them, and trims an MP3's padding."""

    def __init__(
        self, codec: FrameCodec, assembler: BlockAssembler, monitor: StallMonitor, junk_limiter: JunkLimiter
    ) -> None:
        self.codec = codec
        self._assembler = assembler
        self._monitor = monitor
        self._junk_limiter = junk_limiter
        self._is_mpeg_audio = codec.decoder.startswith("mp")
        self._codec_context = cast(av.AudioCodecContext, av.CodecContext.create(codec.decoder, "r"))
        self._xing_header: XingHeader | None = None
        self._position = 0
        """Samples since the last Xing header."""

    def decode_frames(self, frames: list[bytes]) -> list[Floats]:
        """Return the blocks that these frames complete."""
        run_length = MAX_LOW_MEMORY_RUN_FRAME_COUNT if self._assembler.low_memory else MAX_RUN_FRAME_COUNT
        runs = (frames[start : start + run_length] for start in range(0, len(frames), run_length))
        return [block for run in runs for block in self._decode_run(run)]

    def _decode_run(self, run: list[bytes]) -> list[Floats]:
        if self.codec.decoder == "mp3float":
            for index, frame in enumerate(run):
                if xing_header := parse_xing_header(frame):
                    self._junk_limiter.add_cost(TAG_COST)
                    earlier_blocks = self._decode_run(run[:index])
                    self._xing_header = xing_header
                    self._position = 0
                    if not self._monitor.decoded_s:  # A later header describes only its own part.
                        self._monitor.declared_s = xing_header.sample_count / self.codec.variant
                    return earlier_blocks + self._decode_run(run[index + 1 :])
        return self._add_without_padding(self._decode_packets(run)) if run else []

    def _decode_packets(self, run: list[bytes]) -> list[av.AudioFrame]:
        """Decode `run` so that only the corrupt frames are lost.

        FFmpeg's MPEG audio decoder delimits the frames of a packet by their headers, and skips a corrupt one. The other
        decoders discard the rest of a packet after an error or after padding, so they get one frame per packet.
        """
        audio_frames = []
        for data in [b"".join(run)] if self._is_mpeg_audio else run:
            packet = av.Packet(len(data))  # Allocating adds the padding that decoders may read.
            packet.update(data)
            try:
                audio_frames += self._codec_context.decode(packet)
            except av.FFmpegError:
                if not self._is_mpeg_audio:
                    self._monitor.decode_errors += 1
        if (failed_count := len(run) - len(audio_frames)) > 0:
            if self._is_mpeg_audio:
                self._monitor.decode_errors += failed_count
            self._junk_limiter.add_cost(failed_count * PACKET_COST)
        return audio_frames

    def _add_without_padding(self, audio_frames: list[av.AudioFrame]) -> list[Floats]:
        if not (self._xing_header and audio_frames):
            return self._assembler.add_frames(audio_frames)
        frame_samples = audio_frames[0].samples
        start = self._position
        self._position += frame_samples * len(audio_frames)
        header = self._xing_header
        avoids_end_padding = self._position <= header.sample_count - header.end_padding or start >= header.sample_count
        if start >= header.start_padding and avoids_end_padding:
            return self._assembler.add_frames(audio_frames)
        positions = range(start, self._position, frame_samples)
        slices = [header.get_audio_slice(position, frame_samples) for position in positions]
        return [
            block
            for audio_frame, sample_slice in zip(audio_frames, slices, strict=True)
            for block in self._assembler.add_frame_slice(audio_frame, sample_slice)
        ]
