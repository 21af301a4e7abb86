"""A file's measured duration equals the duration that the decoder yields."""

import os

import pytest

from streamgenre.errors import SourceError
from streamgenre.sources import duration
from streamgenre.sources.factory import open_source
from tests.support import run_ffmpeg

HEADERLESS = ["-write_xing", 0]
LATE_START = ["-output_ts_offset", 3 * 86400]
WITH_GAP = ["-af", "asetpts='PTS+gte(T,3)*40/TB'"]


def encode_parts(directory, suffix, *option_lists):
    """Return a file that concatenates one encoding of 2 s of silence and 4 s of noise for each list of options."""
    parts = []
    for options in option_lists:
        path = directory / f"part.{suffix}"
        run_ffmpeg("-f", "lavfi", "-i", "anoisesrc=r=16000:d=4:seed=1,adelay=2000", *options, path)
        parts.append(path.read_bytes())
    (path := directory / f"joined.{suffix}").write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize(
    ("suffix", "option_lists"),
    [
        *((suffix, [[]]) for suffix in ["mp3", "mp2", "aac", "wav", "flac", "m4a", "ts", "mka"]),
        *((suffix, [LATE_START]) for suffix in ["opus", "ogg", "mka", "flac"]),
        ("mp3", [[*HEADERLESS, "-ar", 44100]]),
        ("mp3", [[*HEADERLESS, "-q:a", 5]]),
        ("mp3", [[], ["-ar", 44100], []]),
        ("mp3", [[*HEADERLESS, "-b:a", "16k"], [*HEADERLESS, "-b:a", "64k"]]),
        ("aac", [[], ["-ar", 8000]]),
        ("ogg", [[], ["-c:a", "libopus"]]),
    ],
)
def test_regular_files_are_measured_without_decoding(tmp_path, monkeypatch, suffix, option_lists):
    path = encode_parts(tmp_path, suffix, *option_lists)
    monkeypatch.delattr(duration, "sum_duration_s")
    assert duration.measure_duration_s(path) == pytest.approx(6 * len(option_lists), abs=0.25 * len(option_lists))


@pytest.mark.parametrize(
    ("suffix", "option_lists"),
    [("ts", [[], []]), ("ts", [[], ["-c:a", "aac"]]), ("ts", [WITH_GAP]), ("mka", [WITH_GAP]), ("wav", [[], []])],
)
def test_irregular_files_get_the_duration_that_the_decoder_yields(tmp_path, suffix, option_lists):
    path = encode_parts(tmp_path, suffix, *option_lists)
    decoded_s = duration.sum_duration_s(open_source(str(path)))
    assert decoded_s > 11
    assert duration.measure_duration_s(path) == pytest.approx(decoded_s, abs=0.1)


@pytest.mark.parametrize("options", [[], HEADERLESS])
def test_preallocated_space_is_not_counted(tmp_path, options):
    path = encode_parts(tmp_path, "mp3", options)
    path.write_bytes(path.read_bytes() + bytes(200_000))
    assert duration.measure_duration_s(path) == pytest.approx(6, abs=0.25)


def test_stale_header_of_remuxed_flac_is_ignored(tmp_path):
    run_ffmpeg("-stream_loop", 2, "-i", encode_parts(tmp_path, "flac", []), "-c", "copy", tmp_path / "long.flac")
    assert duration.measure_duration_s(tmp_path / "long.flac") == pytest.approx(18, abs=0.25)


@pytest.mark.parametrize(("suffix", "options"), [("aiff", []), ("wav", ["-rf64", "always"])])
def test_truncated_file_has_the_duration_of_its_remaining_audio(tmp_path, suffix, options):
    path = encode_parts(tmp_path, suffix, options)
    os.truncate(path, path.stat().st_size // 2)
    assert duration.measure_duration_s(path) == pytest.approx(3, abs=0.1)


def test_file_without_audio_raises(tmp_path):
    (tmp_path / "a.mp3").write_bytes(bytes(5000))
    with pytest.raises(SourceError, match="not audio"):
        duration.measure_duration_s(tmp_path / "a.mp3")


@pytest.mark.parametrize("rate", [16000, 22050, 44100, 48000])
def test_vorbis_start_offset_is_not_a_gap(tmp_path, rate):
    run_ffmpeg("-f", "lavfi", "-i", f"sine=r={rate}:d=6", "-output_ts_offset", 3600, path := tmp_path / "late.ogg")
    assert duration.sum_duration_s(open_source(str(path))) == pytest.approx(6, abs=0.25)
