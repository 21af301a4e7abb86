"""Every documented format, intact, corrupt and joined midway, compared with the duration that FFmpeg decodes."""

import os
import threading
from contextlib import suppress
from functools import cache

import av
import numpy as np
import pytest

from streamgenre.sources.decoding.frames import parse_frame_header
from tests.support import run_ffmpeg, synthesis
from tests.support.decoded_source import DecodedSource

DURATION_S = 6
AAC = ("-c:a", "aac", "-aac_coder", "fast")
VIDEO = ("-f", "lavfi", "-i", "color=s=32x32:r=5", "-c:v", "mpeg4", "-shortest")
JOINABLE_FORMATS = {
    "cbr.mp3": (),
    "vbr.mp3": ("-q:a", 5),
    "mpeg2.mp3": ("-ar", 22050, "-ac", 1),
    "plain.mp2": (),
    "crc.mp2": ("-c:a", "libtwolame", "-error_protection", 1),
    "adts.aac": AAC,
    "loas.latm": AAC,
    "plain.ac3": (),
    "plain.eac3": (),
    "plain.flac": (),
    "aac.ts": AAC,
    "latm.ts": (*AAC, "-mpegts_flags", "latm"),
    "mp2.ts": (),
    "ac3.ts": ("-c:a", "ac3"),
}
FORMATS = JOINABLE_FORMATS | {
    "aac.m4a": (*AAC, "-movflags", "faststart"),
    "alac.m4a": ("-c:a", "alac", "-movflags", "faststart"),
    "vorbis.ogg": (),
    "flac.oga": (),
    "plain.opus": ("-compression_level", 0),
    "riff.wav": (),
    "rf64.wav": ("-rf64", "always"),
    "plain.w64": (),
    "plain.aiff": (),
    "pcm.caf": (),
    "plain.wma": (),
    "plain.dts": ("-strict", -2, "-ac", 1, "-b:a", "384k"),
    "plain.wv": (),
    "plain.ra": ("-c:a", "real_144", "-ar", 8000, "-ac", 1, "-f", "rm"),
    "aac.flv": AAC,
    "video.mkv": (*VIDEO, *AAC),
    "video.avi": VIDEO,
}


@pytest.fixture(scope="module")
def encode_format(tmp_path_factory):
    """A function that returns the bytes of `DURATION_S` of music in one of `FORMATS`."""
    directory = tmp_path_factory.mktemp("formats")
    source_path = synthesis.write_audio(directory / "source.wav", synthesis.make_music(DURATION_S))

    @cache
    def encode_once(name):
        run_ffmpeg("-i", source_path, *FORMATS[name], directory / name)
        return (directory / name).read_bytes()

    return encode_once


def measure_ffmpeg_duration(path):
    """Return the seconds that FFmpeg's libraries decode from `path`, skipping the packets that fail."""
    duration_s = 0.0
    with av.open(str(path)) as container, suppress(av.FFmpegError):
        for packet in container.demux(audio=0):
            with suppress(av.FFmpegError):
                duration_s += sum(frame.samples / frame.sample_rate for frame in packet.decode())
    return duration_s


def decode_pipe(path):
    """Decode the bytes of `path` from a named pipe."""
    os.mkfifo(pipe_path := path.with_name("pipe"))

    def write_pipe():
        with suppress(BrokenPipeError):
            pipe_path.write_bytes(path.read_bytes())

    writer = threading.Thread(target=write_pipe)
    writer.start()
    decoded = DecodedSource(pipe_path)
    writer.join()
    return decoded


def corrupt_bytes(data, seed=0):
    """Overwrite 24 bytes at each of 12 random offsets after the headers."""
    generator = np.random.default_rng(seed)
    corrupted = bytearray(data)
    for offset in generator.integers(len(data) // 5, len(data) * 9 // 10, 12):
        corrupted[offset : offset + 24] = generator.bytes(24)
    return bytes(corrupted)


def split_frames(data):
    offset = 0
    while header := parse_frame_header(data, offset):
        yield data[offset : offset + header[1]]
        offset += header[1]


@pytest.mark.parametrize("name", FORMATS)
def test_intact_file_is_decoded_completely(encode_format, tmp_path, name):
    (path := tmp_path / name).write_bytes(encode_format(name))
    expected_s = measure_ffmpeg_duration(path)
    assert expected_s == pytest.approx(DURATION_S, abs=0.15)
    for decoded in (DecodedSource(path), decode_pipe(path)):
        assert decoded.has_music_duration(expected_s, tolerance_s=0.06) and not decoded.gaps_s


@pytest.mark.parametrize("name", FORMATS)
def test_corrupt_file_loses_no_more_than_with_ffmpeg(encode_format, tmp_path, name):
    (path := tmp_path / name).write_bytes(corrupt_bytes(encode_format(name)))
    expected_s = measure_ffmpeg_duration(path)
    for decoded in (DecodedSource(path), decode_pipe(path)):
        assert expected_s - 0.2 < decoded.duration_s
        assert decoded.duration_s + sum(decoded.gaps_s) < DURATION_S + 0.2


@pytest.mark.parametrize("name", JOINABLE_FORMATS)
def test_stream_joined_midway_is_decoded_from_there(encode_format, tmp_path, name):
    data = encode_format(name)
    (path := tmp_path / name).write_bytes(data[len(data) // 3 + 1 :])
    expected_s = measure_ffmpeg_duration(path)
    assert expected_s > DURATION_S / 2
    # LATM cannot be decoded before its configuration, which recurs every 20 frames. FFmpeg probes ahead for it.
    tolerance_s = 0.5 if "latm" in name else 0.2
    for decoded in (DecodedSource(path), decode_pipe(path)):
        assert decoded.has_music_duration(expected_s, tolerance_s=tolerance_s) and not decoded.gaps_s


@pytest.mark.parametrize("name", ["mpeg2.mp3", "plain.mp2", "adts.aac", "loas.latm", "plain.ac3", "plain.eac3"])
def test_corrupt_payload_loses_only_its_frame(encode_format, tmp_path, name):
    data = encode_format(name)
    frame_list = list(split_frames(data[data.index(b"\xff\xf3") :] if name.endswith("mp3") else data))
    generator = np.random.default_rng(0)
    corrupt_indices = range(13, len(frame_list), 20)
    for index in corrupt_indices:
        frame_list[index] = frame_list[index][:7] + generator.bytes(len(frame_list[index]) - 7)
    (path := tmp_path / name).write_bytes(b"".join(frame_list))
    assert DecodedSource(path).duration_s > DURATION_S * (1 - len(corrupt_indices) / len(frame_list)) - 0.1


def build_adts_frame(header, payload, block_count=1, has_crc=False):
    body = bytes(2 * has_crc) + payload
    fields = int.from_bytes(header[:7]) & ~(0x1FFF << 13 | 1 << 40 | 3)
    return (fields | (not has_crc) << 40 | 7 + len(body) << 13 | block_count - 1).to_bytes(7) + body


@pytest.mark.parametrize(
    ("block_count", "has_crc", "padding"), [(1, True, b""), (1, False, bytes(5)), (1, False, b"\x55"), (3, False, b"")]
)
def test_adts_with_crc_padding_or_several_blocks(encode_format, tmp_path, block_count, has_crc, padding):
    frame_list = list(split_frames(encode_format("adts.aac")))
    groups = [frame_list[index : index + block_count] for index in range(0, len(frame_list), block_count)]
    payloads = [b"".join(frame[7:] for frame in group) + padding for group in groups]
    data = b"".join(build_adts_frame(frame_list[0], payload, block_count, has_crc) for payload in payloads)
    (path := tmp_path / "variant.aac").write_bytes(data)
    assert DecodedSource(path).has_music_duration(DURATION_S, tolerance_s=0.06)


@pytest.mark.parametrize("name", ["aac.m4a", "aac.flv", "video.mkv"])
def test_decoding_continues_after_many_corrupt_packets(encode_format, tmp_path, name):
    (path := tmp_path / name).write_bytes(data := encode_format(name))
    with av.open(str(path)) as container:
        payloads = [bytes(packet) for packet in container.demux(audio=0)]
    for payload in payloads[60:125]:
        data = data.replace(payload, b"\x2f" * len(payload))
    path.write_bytes(data)
    for decoded in (DecodedSource(path), decode_pipe(path)):
        assert decoded.duration_s == pytest.approx(DURATION_S - 1.5, abs=0.1)
        assert decoded.gaps_s == pytest.approx([1.5], abs=0.1)


@pytest.mark.parametrize("name", ["aac.m4a", "plain.wv"])
def test_container_that_cannot_be_resynchronized_is_reported(encode_format, tmp_path, name):
    data = encode_format(name)
    (path := tmp_path / name).write_bytes(data[: len(data) // 2] + data[len(data) // 2 + 1001 :])
    for decoded in (DecodedSource(path), decode_pipe(path)):
        assert decoded.duration_s > 2 and "corrupt or truncated" in decoded.error


def test_ogg_link_after_a_truncated_page_is_decoded(encode_format, tmp_path):
    data = encode_format("vorbis.ogg")
    (path := tmp_path / "a.ogg").write_bytes(data[: data.rindex(b"OggS") - 1000] + encode_format("plain.opus"))
    assert DecodedSource(path).duration_s > 2 * DURATION_S - 2.1
