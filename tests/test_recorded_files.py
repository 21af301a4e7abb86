"""Files with the irregularities that recorders, taggers and editors produce, and downmixing and resampling."""

import os
import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutagen.apev2 import BINARY, APEv2, APEValue

from streamgenre.dsp.resampling import MonoResampler
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.decoding.blocks import BlockAssembler
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.pcm import peek_pcm_header
from tests.support import run_ffmpeg, synthesis
from tests.support.decoded_source import DecodedSource
from tests.support.stations import make_response, make_response_head

PCM_ENCODINGS = {
    "a.wav": [],
    "24.wav": ["-c:a", "pcm_s24le", "-ac", 3],
    "8.wav": ["-c:a", "pcm_u8", "-ac", 1],
    "rf64.wav": ["-rf64", "always"],
    "a.aiff": [],
    "a.w64": [],
    "a.caf": [],
    "float.caf": ["-c:a", "pcm_f32le"],
}


@pytest.mark.parametrize("declared_s", [0.001, 2])
@pytest.mark.parametrize("name", PCM_ENCODINGS)
def test_audio_beyond_the_declared_size_is_decoded(music_file, station, tmp_path, name, declared_s):
    run_ffmpeg("-i", music_file, "-t", declared_s, *PCM_ENCODINGS[name], path := tmp_path / name)
    stale_header = peek_pcm_header(ByteStream([path.read_bytes()])).data
    run_ffmpeg("-i", music_file, "-t", 8, *PCM_ENCODINGS[name], path)
    expected = DecodedSource(path).samples
    path.write_bytes(stale_header + path.read_bytes()[len(stale_header) :])
    decoded = DecodedSource(path)
    assert decoded.has_music_duration(8) and np.array_equal(decoded.samples, expected)
    assert decoded.other_items[0].duration_s == pytest.approx(8, abs=0.1)
    assert np.array_equal(
        DecodedSource(station.add_route("/live", make_response_head() + path.read_bytes())).samples, expected
    )
    assert np.array_equal(DecodedSource(station.add_route("/file", make_response(path.read_bytes()))).samples, expected)


def make_wav_header(data_bytes, rate=16000, channel_count=1, sample_bytes=2):
    fields = [
        1,
        channel_count,
        rate,
        rate * channel_count * sample_bytes,
        channel_count * sample_bytes,
        8 * sample_bytes,
    ]
    return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", data_bytes + 36, b"WAVEfmt ", 16, *fields, b"data", data_bytes)


def make_pcm16(seconds):
    return (synthesis.make_music(seconds) * 32767).astype("<i2").tobytes()


def test_wav_with_zero_declared_size_is_decoded(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(make_wav_header(0) + make_pcm16(3))
    assert DecodedSource(path).has_music_duration(3, tolerance_s=0.001)


@pytest.mark.parametrize("chunk_id", [b"LIST", b"id3 ", b"Xyz1"])
def test_trailing_chunks_are_skipped_and_concatenated_wavs_are_decoded(station, tmp_path, chunk_id):
    wav_bytes = (
        make_wav_header(96000) + make_pcm16(3) + chunk_id + (50001).to_bytes(4, "little") + b"\x55" * 50001 + b"\0"
    )
    for copy_count in (1, 2):
        (path := tmp_path / "a.wav").write_bytes(wav_bytes * copy_count)
        assert DecodedSource(path).has_music_duration(3 * copy_count, tolerance_s=0.001)
        assert DecodedSource(
            station.add_route("/live", make_response_head() + wav_bytes * copy_count)
        ).has_music_duration(3 * copy_count, tolerance_s=0.001)


def test_wav_size_that_overflowed_4_gib_is_corrected(tmp_path):
    bytes_per_s = 768000 * 8 * 4
    (path := tmp_path / "a.wav").write_bytes(make_wav_header(180 * bytes_per_s % 2**32, 768000, 8, 4))
    os.truncate(path, 44 + 180 * bytes_per_s)
    decoded = DecodedSource(path, max_duration_s=7)
    assert decoded.duration_s == 7 and decoded.other_items[0].duration_s == pytest.approx(180)


def test_stale_wav_header_after_an_id3_tag_is_corrected(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"ID3\4\0\0\0\0\0\x10" + bytes(16) + make_wav_header(6400) + make_pcm16(3))
    assert DecodedSource(path).has_music_duration(3, tolerance_s=0.001)


def test_concatenated_mp3_with_truncated_first_part_is_decoded(music_file, tmp_path):
    run_ffmpeg("-i", music_file, "-t", 6, path := tmp_path / "a.mp3")
    part = path.read_bytes()
    path.write_bytes(part[: len(part) // 2] + part)
    assert DecodedSource(path).has_music_duration(9)


@pytest.mark.parametrize("junk", [bytes(900_000), np.random.default_rng(0).bytes(100_000)], ids=["zeros", "random"])
def test_junk_before_the_frames_is_skipped(mp3, tmp_path, junk):
    (path := tmp_path / "a.mp3").write_bytes(junk + mp3)
    assert DecodedSource(path).has_music_duration(10)


def test_only_padding_is_trimmed_from_concatenated_mp3s(music_file, tmp_path):
    parts = []
    for seconds, options in [(3, ["-q:a", 9]), (5, ["-q:a", 0, "-write_id3v1", 1]), (4, ["-ar", 22050, "-ac", 1])]:
        run_ffmpeg("-i", music_file, "-t", seconds, "-metadata", "title=A", *options, path := tmp_path / "part.mp3")
        parts.append(path.read_bytes())
    for ordered in (parts, parts[::-1]):
        path.write_bytes(b"".join(ordered))
        decoded = DecodedSource(path)
        assert decoded.has_music_duration(12, tolerance_s=0.001)
        assert decoded.monitor.decode_errors == 0 and not decoded.titles


def test_large_ape_tag_is_skipped_without_errors(music_file, mp3, tmp_path):
    run_ffmpeg("-i", music_file, "-t", 5, path := tmp_path / "a.mp3")
    tag = APEv2()
    tag["Cover Art (Front)"] = APEValue(np.random.default_rng(0).bytes(3 << 20) + mp3, BINARY)
    tag.save(path)
    decoded = DecodedSource(path)
    assert decoded.has_music_duration(5, tolerance_s=0.001) and decoded.monitor.decode_errors == 0


def test_long_junk_before_and_between_frames_is_skipped(mp3, tmp_path):
    (path := tmp_path / "rip").write_bytes(bytes(2 << 20) + mp3 + np.random.default_rng(0).bytes(2 << 20) + mp3)
    assert DecodedSource(path).has_music_duration(20)


def test_default_track_is_preferred_to_commentary(music_file, tmp_path):
    tracks = ["-f", "lavfi", "-i", "anullsrc=cl=5.1", "-i", music_file, "-map", 0, "-map", 1, "-t", 3]
    run_ffmpeg(*tracks, "-disposition:0", "comment", "-disposition:1", "default", path := tmp_path / "a.mka")
    assert DecodedSource(path).has_music_duration(3)


@given(st.lists(st.sampled_from([1, -1, 0.7, -0.7, 0]), min_size=2, max_size=8).filter(any))
def test_inverted_channels_do_not_cancel(gains):
    music = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    (mixed,) = MonoResampler().push(np.outer(np.float32(gains), music), 16000)
    np.testing.assert_allclose(np.abs(mixed), np.abs(music) * np.abs(gains).mean(), atol=1e-6)


def test_inverted_pair_is_mixed_with_an_unrelated_channel():
    music, voice = np.random.default_rng(0).normal(0, 0.1, (2, 16000)).astype(np.float32)
    (mixed,) = MonoResampler().push(np.array([3 * voice, music, -music, 0 * music]), 16000)
    np.testing.assert_allclose(mixed, (3 * voice + 2 * music) / 4, atol=1e-6)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 22254, 44100, 48000, 192000])
def test_resampling_matches_ffmpeg(tmp_path, rate):
    noise = ["-f", "lavfi", "-i", f"anoisesrc=d=2.4:r={rate}:a=0.5:seed=1", "-c:a", "pcm_f32le"]
    run_ffmpeg(*noise, path := tmp_path / "a.wav")
    expected = np.frombuffer(run_ffmpeg("-i", path, "-ar", 16000, "-f", "f32le", "-"), "<f4")
    actual = DecodedSource(path).samples
    assert len(actual) == 38400
    np.testing.assert_allclose(actual[100:38300], expected[100:38300], atol=1e-3)


def test_decoded_duration_includes_the_frames_before_a_format_change():
    frames = []
    for sample_rate in (8000, 8000, 16000, 16000, 8000):
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
        frame.sample_rate = sample_rate
        frames.append(frame)
    monitor = StallMonitor()
    BlockAssembler(monitor, low_memory=False).add_frames(frames)
    assert monitor.decoded_s == pytest.approx(0.4)
