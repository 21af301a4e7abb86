"""Audio for audits: playback from imported files, and the reserve of live excerpts."""

import os
import shutil
import time

import numpy as np
import pytest

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.daemon.retention import _compute_reserve_weights
from streamgenre.excerpts.sampling import compute_sampling_key, load_sampling_seed
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import Query, query_spans
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.output.wav import write_wav
from streamgenre.settings import read_settings
from streamgenre.sources import seeking
from streamgenre.sources.samples import read_samples
from tests.support import run_ffmpeg
from tests.support.history import NOON
from tests.support.importing import import_files

DAY_S = 86400


def make_noise(seconds, seed=0):
    """Return noise whose level changes every second, so that an encoder's bitrate varies."""
    rng = np.random.default_rng(seed)
    noise = np.convolve(rng.standard_normal(seconds * SAMPLE_RATE), np.ones(8) / 8, "same")
    return noise * np.repeat(0.02 + 0.4 * rng.random(seconds) ** 3, SAMPLE_RATE)


def locate_excerpt(excerpt, samples):
    """Return the offset of `excerpt` in `samples`, in seconds."""
    size = 1 << (len(samples) + len(excerpt)).bit_length()
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(excerpt, size).conj()).argmax() / SAMPLE_RATE


@pytest.mark.parametrize(
    ("name", "options", "copy_count", "is_seekable"),
    [
        ("vbr.mp3", ["-q:a", 2], 1, True),
        ("a.flac", [], 1, True),
        ("a.ts", ["-c:a", "mp2", "-output_ts_offset", 500], 1, True),
        ("chained.ogg", ["-c:a", "libvorbis"], 2, True),
        ("concatenated.ts", ["-c:a", "mp2"], 2, False),
    ],
)
def test_an_interval_matches_a_full_decode(tmp_path, name, options, copy_count, is_seekable):
    write_wav(tmp_path / "noise.wav", make_noise(20))
    run_ffmpeg("-i", tmp_path / "noise.wav", *options, path := tmp_path / name)
    path.write_bytes(path.read_bytes() * copy_count)
    samples = read_samples(path)
    file = seeking.DecodedFile(str(path), path.stat().st_size, len(samples) / SAMPLE_RATE)
    start_s = file.duration_s - 4.3
    excerpt = seeking.read_interval(file, start_s, 2)
    assert len(excerpt) == 2 * SAMPLE_RATE
    assert locate_excerpt(excerpt, samples[-10 * SAMPLE_RATE :]) == pytest.approx(5.7, abs=0.15)
    assert (seeking._try_seek(file, start_s, 2) is not None) == is_seekable
    assert seeking._try_seek(file._replace(duration_s=file.duration_s - 1), start_s, 2) is None


def test_imported_audio_is_played_only_while_its_file_has_the_same_content(tmp_path):
    samples = make_noise(30)
    write_wav(path := tmp_path / os.fsdecode(b"caf\xe9.wav"), samples[: 20 * SAMPLE_RATE])
    import_files(state_dir := tmp_path / "state", [TimestampedFile(path, NOON, 20)], segment_s=20)
    shutil.rmtree(state_dir / "excerpts")
    (span,) = query_spans(state_dir, Query())
    audio = SegmentAudio(state_dir)

    def locate_playback(time):
        (tmp_path / "played.wav").write_bytes(audio.read_wav(span, time))
        return locate_excerpt(read_samples(tmp_path / "played.wav"), samples)

    assert [locate_playback(time) for time in (None, NOON + 1, NOON + 14, NOON + 19)] == [6, 0, 10, 12]
    assert SegmentAudio(state_dir, disabled_sources=["a"]).read_wav(span) is None
    write_wav(path, samples)
    assert locate_playback(NOON + 19) == 12
    status = path.stat()
    samples[7 * SAMPLE_RATE] += 0.1
    write_wav(path, samples)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert audio.read_wav(span) is None and audio.export_wavs([span]) == [None]
    path.unlink()
    assert audio.list_playable([span]) == [False] and audio.read_wav(span) is None


def test_exported_audio_needs_no_excerpt_space_but_needs_excerpts_enabled(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    write_wav(path := tmp_path / "noise.wav", make_noise(10))
    for name, save_excerpts in (("on", True), ("off", False)):
        import_files(state_dir := tmp_path / name, [TimestampedFile(path, NOON, 10)], 5, save_excerpts)
        ExcerptStore(state_dir, limit_mb=0.1).enforce_size_limit()
        paths = SegmentAudio(state_dir).export_wavs(list(query_spans(state_dir, Query())))
        assert [path and len(read_samples(path)) for path in paths] == [5 * SAMPLE_RATE if save_excerpts else None] * 2


@pytest.mark.parametrize("source_count", [1, 20])
def test_the_smallest_keys_and_the_pins_outlive_eviction_and_an_import(tmp_path, source_count):
    store = ExcerptStore(tmp_path, limit_mb=0.4096)
    sources = "".join(f'[[sources]]\nname = "s{index}"\nlocation = "x.mp3"\n' for index in range(source_count))
    (tmp_path / "settings.toml").write_text(
        f'{sources}[[quotas]]\nname = "q"\ngenre = "jazz"\nat_least = 0.3\nsources = ["s0"]'
    )
    store.set_reserve_weights(_compute_reserve_weights(read_settings(tmp_path / "settings.toml")))
    weights = {"s0": max(3 * (source_count - 1), 1)}
    rng = np.random.default_rng(0)
    now = round(time.time())
    segments = [
        (f"s{index % source_count}", now - 70 * DAY_S + index * 70 * DAY_S / 300, rng.uniform(10, 300))
        for index in range(300)
    ]
    for index, (source, start_time, duration_s) in enumerate(segments):
        store.add_audio(source, start_time, b"abcd")
        store.add_to_reserve(source, start_time, duration_s)
        if index == 0:
            store.pin_excerpts([(source, start_time)])
    for index in range(150):
        store.add_audio("imported", index, b"abcd")
    seed = load_sampling_seed(tmp_path)
    pinned, *others = segments
    recent = [segment for segment in others if segment[1] > now - 60 * DAY_S]
    by_key = sorted(recent, key=lambda segment: compute_sampling_key(seed, *segment) / weights.get(segment[0], 1))
    assert {segment for segment in segments if store.find_audio(*segment[:2])} == {pinned, *by_key[:75]}
    assert store.find_audio("imported", 149) and len(os.listdir(tmp_path / "excerpts")) <= 101
