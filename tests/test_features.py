"""Feature extraction, running moments and resampling, compared with librosa and NumPy."""

import librosa
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre import load_model
from streamgenre.dsp.features import FeatureExtractor
from streamgenre.dsp.handcrafted import HANDCRAFTED_FEATURE_NAMES, HandcraftedFeatureExtractor
from streamgenre.dsp.moments import Moments, TextureWindow
from streamgenre.dsp.resampling import MonoResampler
from streamgenre.dsp.spectrum import Framer
from streamgenre.pipeline.analyzer import compute_clip_statistics
from streamgenre.training.extraction import build_filter_banks, create_feature_preset
from tests.support import synthesis


@pytest.fixture(scope="module")
def music():
    return synthesis.make_music(40)


@pytest.mark.parametrize("frame_samples", [256, 340, 512, 2048, 3200, 4096])
def test_handcrafted_features_match_librosa(music, frame_samples):
    seconds = music[: 4 * 16000].reshape(4, -1)
    framer = Framer(frame_samples)
    frames = framer.push(seconds)
    frame_features = HandcraftedFeatureExtractor(build_filter_banks(frame_samples)).push(frames)
    actual = dict(zip(HANDCRAFTED_FEATURE_NAMES, frame_features.reshape(-1, 31).T, strict=True))
    framing = {"y": frames.signal, "hop_length": framer.hop_samples, "center": False}
    spectra = np.abs(librosa.stft(n_fft=frame_samples, **framing))
    feature = librosa.feature
    mel = librosa.power_to_db(
        feature.melspectrogram(S=spectra**2, sr=16000, n_fft=frame_samples, n_mels=40), top_db=None
    )

    def assert_close(names, expected, tolerance):
        np.testing.assert_allclose([actual[name] for name in names], expected, rtol=1e-3, atol=tolerance)

    assert_close(HANDCRAFTED_FEATURE_NAMES[:13], feature.mfcc(S=mel, n_mfcc=13), 0.02)
    assert_close(
        HANDCRAFTED_FEATURE_NAMES[17:29],
        feature.chroma_stft(S=spectra**2, sr=16000, n_fft=frame_samples, tuning=0),
        1e-4,
    )
    assert_close(["centroid"], feature.spectral_centroid(S=spectra, sr=16000, n_fft=frame_samples), 0.1)
    assert_close(["rolloff"], feature.spectral_rolloff(S=spectra, sr=16000, n_fft=frame_samples), 16000 / frame_samples)
    assert_close(["zcr"], feature.zero_crossing_rate(frame_length=frame_samples, **framing), 1e-6)
    assert_close(["flux"], [np.abs(np.diff(spectra, prepend=0)).sum(axis=0)], 1e-3)
    rms = feature.rms(frame_length=frame_samples, **framing)
    assert_close(["rms"], rms, 1e-6)
    by_second = rms.reshape(4, -1)
    assert_close(["low_energy"], (by_second < by_second.mean(axis=1, keepdims=True)).reshape(1, -1), 0)


@pytest.mark.parametrize("batch_s", [1, 3, 7])
def test_features_are_independent_of_batch_size(music, batch_s):
    features = create_feature_preset("both", 512)
    seconds = music.reshape(40, -1)
    unbatched = FeatureExtractor(features, -64).push(seconds)[0]
    extractor = FeatureExtractor(features, -64)
    batched = Moments.concatenate(
        [extractor.push(seconds[start : start + batch_s])[0] for start in range(0, 40, batch_s)]
    )
    np.testing.assert_array_equal(features.compute_vectors(batched), features.compute_vectors(unbatched))


def test_encoder_is_gain_invariant(music):
    seconds = music[: 10 * 16000].reshape(10, -1)
    loud, quiet = (FeatureExtractor(load_model().features, -90).push(seconds * gain)[0].mean for gain in (1, 1 / 16))
    np.testing.assert_allclose(quiet, loud, atol=0.1)  # One 8-bit quantization step. Genres differ by about 1.


def test_tagger_is_gain_invariant(music):
    features = load_model().features
    loud, quiet = (compute_clip_statistics([music.reshape(40, -1) * gain], features, -90) for gain in (1, 1 / 16))
    vectors = [features.compute_vectors(clip.seconds.merge_rows(), clip.tagger_residual) for clip in (loud, quiet)]
    assert abs(loud.tagger_residual).max() > 0.5
    np.testing.assert_allclose(*vectors, atol=0.05)


def test_silence_gives_finite_features_with_zero_weight():
    moments, level_db, _ = FeatureExtractor(create_feature_preset("both", 512), -64).push(
        np.zeros((3, 16000), np.float32)
    )
    assert np.isfinite(moments.mean).all() and not moments.seconds.any() and (level_db == -120).all()


@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (1e9, 1), (0, 0), (-5e4, 1e-3)])
def test_sliding_window_matches_numpy_after_a_week(offset, spread):
    generator = np.random.default_rng(0)
    window = TextureWindow(10)
    hourly_moments = []
    for hour in range(7 * 24):
        frames = offset + spread * generator.standard_normal((3600, 4, 1)) * (1e6 if hour == 3 else 1)
        windows = window.push(seconds := Moments.from_frames(frames))
        hourly_moments.append(seconds.merge_rows())
    np.testing.assert_allclose(windows.mean[-1], frames[-10:].mean(), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(windows.variance[-1], frames[-10:].var(), rtol=1e-6, atol=1e-20)
    assert Moments.concatenate(hourly_moments).merge_rows().seconds == 7 * 86400


@given(st.integers(1, 10), st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_windows_and_merges_match_the_frames_for_any_batching(window_s, batch_sizes):
    frames = np.random.default_rng(sum(batch_sizes)).normal(3, 2, (sum(batch_sizes), 5, 2))
    parts = list(map(Moments.from_frames, np.split(frames, np.cumsum(batch_sizes)[:-1])))
    window = TextureWindow(window_s)
    windows = Moments.concatenate([window.push(part) for part in parts])
    expected = [frames[max(end - window_s, 0) : end].var(axis=(0, 1)) for end in range(1, len(frames) + 1)]
    np.testing.assert_allclose(windows.variance, expected)
    merged = Moments.concatenate([part.merge_rows() for part in parts]).merge_rows()
    np.testing.assert_allclose(
        [merged.mean[0], merged.variance[0]], [frames.mean(axis=(0, 1)), frames.var(axis=(0, 1))]
    )


@given(st.sampled_from([8000, 11025, 16000, 44100, 96000]), st.integers(100, 70000))
def test_resampling_preserves_frequency_and_length_for_any_block_size(rate, block_samples):
    tone = np.sin(2 * np.pi * 440 * np.arange(3 * rate) / rate, dtype=np.float32)[None]
    resampler = MonoResampler()
    blocks = [
        block
        for start in range(0, 3 * rate, block_samples)
        for block in resampler.push(tone[:, start : start + block_samples], rate)
    ]
    samples = np.concatenate(blocks + resampler.flush())
    assert abs(len(samples) - 48000) <= 2
    np.testing.assert_allclose(samples[100:47000], np.sin(2 * np.pi * 440 * np.arange(100, 47000) / 16000), atol=0.01)
