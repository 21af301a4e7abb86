"""Detection of hiss, hum, tones and loops, on synthesized audio."""

import pickle

import numpy as np
import pytest

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.dsp.comodulation import compute_comodulation
from streamgenre.dsp.dead_air import AnomalyDetector
from streamgenre.dsp.spectrum import Framer
from streamgenre.sources.samples import read_samples
from tests.support import run_ffmpeg, synthesis
from tests.support.audience import add_reverberation, make_applause
from tests.support.dead_air import (
    SYNTHESIS_RATE,
    detect_anomalies,
    make_hiss,
    make_hum,
    make_loop,
    make_tone,
    simulate_broadcast,
)

MP3, AAC = ("libmp3lame", 32), ("aac", 32)
ANOMALIES = {
    "white hiss": ("hiss", lambda generator: make_hiss(generator, 8)),
    "pink hiss": ("hiss", lambda generator: make_hiss(generator, 8, slope=1)),
    "telephone hiss": ("hiss", lambda generator: make_hiss(generator, 8, band_hz=(300, 3400))),
    "pure hum": ("hum", lambda generator: make_hum(generator, 8, 50, [1])),
    "low mains frequency": ("hum", lambda generator: make_hum(generator, 8, 49.5, [1, 2, 3, 5])),
    "buzz": ("hum", lambda generator: make_hum(generator, 8, 60, range(1, 30))),
    "hum in hiss": ("hum", lambda generator: make_hum(generator, 8, 50, [2, 4, 6]) + make_hiss(generator, 8)),
    "line-up": ("tone", lambda generator: make_tone(8, 1000)),
    "dial tone in hiss": ("tone", lambda generator: make_tone(8, 350, 440) + 0.1 * make_hiss(generator, 8)),
}


def to_seconds(samples):
    return samples.astype(np.float32).reshape(-1, SAMPLE_RATE)


@pytest.mark.parametrize(("level_db", "codec"), [(-70, None), (-12, MP3), (-45, AAC)])
@pytest.mark.parametrize("name", ANOMALIES)
def test_stationary_anomaly_is_classified_at_any_level_and_codec(name, level_db, codec):
    cause, make_samples = ANOMALIES[name]
    anomaly = detect_anomalies(simulate_broadcast(make_samples(np.random.default_rng(0)), level_db, codec))[-1]
    assert anomaly.cause == cause and anomaly.duration_s >= 7


@pytest.mark.parametrize(
    ("buffer_s", "codec"), [(0.0058, None), (0.0464, MP3), (0.1858, AAC), (0.7431, MP3), (2.9, None), (6.31, MP3)]
)
def test_repeated_buffer_of_any_length_is_a_loop(buffer_s, codec):
    anomaly = detect_anomalies(
        simulate_broadcast(make_loop(synthesis.make_music(12)[3 * SAMPLE_RATE :], 22, buffer_s), codec=codec)
    )[-1]
    assert anomaly.cause == "loop" and 17 <= anomaly.duration_s <= 22


def test_ten_second_period_is_a_loop():
    assert (
        detect_anomalies(simulate_broadcast(make_loop(synthesis.make_piano(12), 32, 10), codec=MP3))[-1].cause == "loop"
    )


def test_hiss_with_varying_gain_is_detected():
    hiss = simulate_broadcast(make_hiss(np.random.default_rng(0), 20))
    gain = 1 + 0.15 * np.sin(0.6 * np.pi * np.arange(20 * SAMPLE_RATE) / SAMPLE_RATE)
    assert detect_anomalies(to_seconds(hiss.ravel() * gain))[-1].duration_s >= 19


@pytest.fixture(scope="module")
def mixed_audio():
    """Music until 10 s, hum until 20 s, music until 25 s, a loop until 45 s, music until 50 s and zeros until 55 s."""
    music = to_seconds(synthesis.make_music(20))
    hum = simulate_broadcast(make_hum(np.random.default_rng(0), 10, 50, [1, 3]))
    loop = simulate_broadcast(make_loop(synthesis.make_piano(5), 20, 1.234))
    return np.vstack([music[:10], hum, music[10:15], loop, music[15:], np.zeros((5, SAMPLE_RATE), np.float32)])


def test_anomaly_duration_is_backdated_and_ends_with_the_anomaly(mixed_audio):
    anomalies = detect_anomalies(mixed_audio)
    assert anomalies[19].cause == "hum" and anomalies[19].duration_s in (9, 10)
    assert anomalies[44].cause == "loop" and 16 <= anomalies[44].duration_s <= 20
    assert not any(anomalies[:11] + anomalies[20:30] + anomalies[45:])


def test_results_are_independent_of_batch_size(mixed_audio):
    assert detect_anomalies(mixed_audio, 1) == detect_anomalies(mixed_audio, 7) == detect_anomalies(mixed_audio, 100)


def test_pulsed_or_lossily_encoded_tone_is_detected(tmp_path):
    run_ffmpeg("-f", "lavfi", "-i", "sine=1000:r=48000:d=21", "-b:a", "32k", tmp_path / "tone.aac")
    encoded = to_seconds(read_samples(tmp_path / "tone.aac")[: 20 * SAMPLE_RATE])
    interrupted = simulate_broadcast(make_tone(20, 1000))
    interrupted[::3, 2000:6000] /= 2
    for samples in (encoded, interrupted):
        cause, duration_s = detect_anomalies(samples)[-1]
        assert cause == "tone" and duration_s >= 19


def test_click_does_not_end_hiss():
    samples = simulate_broadcast(make_hiss(np.random.default_rng(0), 14), -40)
    samples[9, 5000:5010] = 0.5
    assert detect_anomalies(samples)[-1] == ("hiss", 14)


@pytest.mark.parametrize(
    ("claps_per_s", "is_in_hall", "codec"),
    [(1000, False, AAC), (3000, False, None), (2000, False, MP3), (600, True, None)],
)
def test_dense_applause_is_not_an_anomaly_but_following_hiss_is(claps_per_s, is_in_hall, codec):
    generator = np.random.default_rng(0)
    applause = make_applause(generator, 8, claps_per_s)
    if is_in_hall:
        applause = add_reverberation(generator, applause)
    anomalies = detect_anomalies(simulate_broadcast(np.concatenate([applause, make_hiss(generator, 5)]), codec=codec))
    assert not any(anomalies[:8])
    assert anomalies[-1].cause == "hiss" and anomalies[-1].duration_s in (4, 5)


@pytest.mark.parametrize("modulation_hz", [8.3, 50.05, 119.9])
def test_periodically_modulated_hiss_is_not_applause(modulation_hz):
    gain = 1 + 0.4 * np.sin(2 * np.pi * modulation_hz * np.arange(8 * SYNTHESIS_RATE) / SYNTHESIS_RATE)
    assert detect_anomalies(simulate_broadcast(gain * make_hiss(np.random.default_rng(0), 8)))[-1] == ("hiss", 8)


def test_crackling_hiss_is_not_applause():
    generator = np.random.default_rng(0)
    hiss = make_hiss(generator, 8)
    hiss[generator.integers(len(hiss), size=80)] += 15
    assert detect_anomalies(simulate_broadcast(hiss, -30))[-1] == ("hiss", 8)


def test_bass_heavy_hiss_through_a_fast_compressor_is_not_applause():
    hiss = make_hiss(np.random.default_rng(0), 8, slope=1, band_hz=(20, 5000))
    compressed = hiss / np.sqrt(np.convolve(hiss**2, np.full(220, 1 / 220), "same"))
    assert detect_anomalies(simulate_broadcast(compressed))[-1] == ("hiss", 8)


@pytest.mark.parametrize("seed", range(6))
def test_comodulation_of_gaussian_noise_is_near_zero_for_any_spectrum_and_level(seed):
    generator = np.random.default_rng(seed)
    band_hz = (generator.uniform(20, 1500), generator.uniform(2000, 11000))
    seconds = simulate_broadcast(make_hiss(generator, 8, generator.uniform(0, 2), band_hz), generator.uniform(-90, -15))
    assert abs(np.mean([compute_comodulation(second) for second in seconds])) < 1.5


def test_comodulation_of_digital_silence_is_zero():
    assert compute_comodulation(np.zeros(SAMPLE_RATE, np.float32)) == 0


def test_quiet_music_and_drone_are_not_anomalies():
    time_s = np.arange(30 * SAMPLE_RATE) / SAMPLE_RATE
    envelope = 1 + 0.3 * np.sin(2 * np.pi * 0.2 * time_s)
    drone = sum(np.sin(2 * np.pi * frequency_hz * time_s) for frequency_hz in (110, 165, 220, 277)) * envelope / 20
    piano_with_hiss = to_seconds(synthesis.make_piano(30) / 100) + simulate_broadcast(
        make_hiss(np.random.default_rng(0), 30), -75
    )
    assert not any(
        detect_anomalies(to_seconds(drone))
        + detect_anomalies(to_seconds(synthesis.make_music(30) / 300))
        + detect_anomalies(piano_with_hiss)
    )


def test_rhythmic_loop_needs_a_longer_confirmation():
    beat_s = np.arange(7500) / SAMPLE_RATE
    kick = np.sin(2 * np.pi * 55 * beat_s) * np.exp(-12 * beat_s)
    noise = np.random.default_rng(0).standard_normal(len(beat_s))
    hi_hat = np.roll(0.1 * noise * np.exp(-50 * beat_s), len(beat_s) // 2)
    notes = [
        np.sign(np.sin(2 * np.pi * frequency_hz * beat_s)) * np.exp(-6 * beat_s) / 8
        for frequency_hz in (220, 262, 880, 587)
    ]
    bar = np.concatenate([kick + hi_hat + note for note in notes]) / 2
    anomalies = detect_anomalies(to_seconds(np.resize(bar, 55 * SAMPLE_RATE)))
    assert not any(anomalies[:40]) and anomalies[-1].cause == "loop"


def test_detector_state_stays_under_100_kilobytes(mixed_audio):
    framer, detector = Framer(512), AnomalyDetector()
    sizes_bytes, causes = [], set()
    for batch in np.split(np.vstack([mixed_audio] * 3), 33):
        causes |= {anomaly.cause for anomaly in detector.push(batch, framer.push(batch).magnitude) if anomaly}
        sizes_bytes.append(len(pickle.dumps(detector)))
    assert causes == {"hum", "loop"}
    assert max(sizes_bytes) < 100_000
