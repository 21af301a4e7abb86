"""Audio augmentations that simulate studios, transmitters and rooms. Audio is mono, at SAMPLE_RATE."""

import io

import av
import numpy as np
import scipy.ndimage
import scipy.signal
import soxr
from numpy.random import Generator

from streamgenre.arrays import SAMPLE_RATE, Floats

CODEC_SETTINGS = (
    ("libmp3lame", 44100, 32000, 0),
    ("libmp3lame", 44100, 32000, 11000),
    ("libmp3lame", 32000, 32000, 0),
    ("libmp3lame", 24000, 24000, 8000),
    ("libmp3lame", 24000, 24000, 7000),
    ("libmp3lame", 16000, 16000, 7600),
    ("libmp3lame", 16000, 24000, 0),
    ("aac", 24000, 24000, 8000),
)
"""Codec, sample rate, bit rate of one channel, and cut-off in Hz (0 for the codec's default)."""


def compute_rms(samples: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(samples)))) + 1e-9


def compute_level_db(samples: Floats) -> float:
    return 20 * np.log10(compute_rms(samples))


def normalise_level(samples: Floats, level_db: float) -> Floats:
    """Scale `samples` to an RMS level of `level_db` dBFS."""
    return (samples * (10 ** (level_db / 20) / compute_rms(samples))).astype(np.float32)


def cut_excerpt(samples: Floats, sample_count: int, position: float) -> Floats:
    """Return an excerpt at `position`, from 0 (the start) to 1 (the end). Audio that is too short is looped."""
    start = int(position * max(len(samples) - sample_count, 0))
    return np.resize(samples[start : start + sample_count], sample_count)


def mix_audio(foreground: Floats, background: Floats, snr_db: float) -> Floats:
    """Add `background`, looped to length, `snr_db` below `foreground`."""
    background = np.resize(background, len(foreground))
    gain = compute_rms(foreground) / compute_rms(background) * 10 ** (-snr_db / 20)
    return (foreground + background * gain).astype(np.float32)


def change_speed(samples: Floats, factor: float) -> Floats:
    """Multiply tempo and pitch by `factor`."""
    return np.asarray(soxr.resample(samples, SAMPLE_RATE * factor, SAMPLE_RATE, "MQ"))


def apply_band_pass(samples: Floats, low_hz: float, high_hz: float, order: int = 4) -> Floats:
    sections = scipy.signal.butter(order, [low_hz, high_hz], "bandpass", fs=SAMPLE_RATE, output="sos")
    return np.asarray(scipy.signal.sosfilt(sections, samples), np.float32)


def apply_crossover(low_source: Floats, high_source: Floats, crossover_hz: float) -> Floats:
    """Combine `low_source` below `crossover_hz` with `high_source` above it."""
    low_band = apply_band_pass(normalise_level(low_source, -20), 20, crossover_hz)
    return low_band + apply_band_pass(normalise_level(high_source, -20), crossover_hz, 7990)


def apply_random_eq(samples: Floats, rng: Generator, gain_std_db: float) -> Floats:
    """Apply a random smooth frequency response."""
    gains = 10 ** (rng.normal(0, gain_std_db, 7) / 20)
    taps = scipy.signal.firwin2(257, [0, 120, 300, 750, 1800, 4000, SAMPLE_RATE / 2], gains, fs=SAMPLE_RATE)
    return np.asarray(scipy.signal.oaconvolve(samples, taps, "same"), np.float32)


def compute_compressor_gain(
    power: Floats, ratio: float, release_steps: float, attack: float, threshold_db: float
) -> Floats:
    """Return the gain for each step of `power`, whose mean is 1. `attack` is the instantaneous fraction of a peak."""
    pole = np.exp(-1 / release_steps)
    envelope = np.maximum(scipy.signal.lfilter([1 - pole], [1, -pole], power), attack * power)
    return np.maximum(envelope * 10 ** (-threshold_db / 10), 1) ** (0.5 / ratio - 0.5)


def compress_and_limit(samples: Floats, ratio: float, threshold_db: float, release_s: float) -> Floats:
    """Compress above `threshold_db`, which is relative to the mean level, then limit the peaks."""
    samples = normalise_level(samples, 0)
    power = scipy.ndimage.uniform_filter1d(samples**2, SAMPLE_RATE // 200)
    gain = compute_compressor_gain(power, ratio, release_s * SAMPLE_RATE, 0.3, threshold_db)
    return np.tanh(normalise_level(samples * gain, -11))


def compress_moderately(samples: Floats) -> Floats:
    """Compress 4:1 from 12 dB below the mean level, and limit."""
    return compress_and_limit(samples, 4, -12, 0.2)


def compress_heavily(samples: Floats, rng: Generator) -> Floats:
    """Compress 20:1 from 6 to 22 dB below the mean level, with a fast release."""
    samples = normalise_level(samples, 0)
    power = scipy.ndimage.uniform_filter1d(samples**2, int(SAMPLE_RATE * rng.uniform(0.001, 0.006)))
    release_steps = SAMPLE_RATE * 0.01 * 8 ** rng.random()
    gain = compute_compressor_gain(power, 20, release_steps, rng.uniform(0.3, 1), rng.uniform(-22, -6))
    return normalise_level(samples * gain, -20)


def simulate_broadcast_processor(samples: Floats, rng: Generator) -> Floats:
    """Apply a single-band or a three-band compressor with random settings."""
    settings = rng.uniform(3, 20), rng.uniform(-25, -5), rng.uniform(0.02, 0.3)
    if rng.random() < 0.5:
        return compress_and_limit(samples, *settings)
    bands = [apply_band_pass(samples, *edges, order=2) for edges in ((20, 200), (200, 2500), (2500, 7900))]
    return np.sum([compress_and_limit(band, *settings) * compute_rms(band) ** 0.7 for band in bands], axis=0)


def add_reverberation(samples: Floats, rng: Generator, rt60_s: float, wet_db: float, predelay_s: float = 0) -> Floats:
    """Add a diffuse tail that decays by 60 dB in `rt60_s`, with an energy of `wet_db` relative to the direct sound."""
    noise = rng.standard_normal(int(rt60_s * SAMPLE_RATE))
    low_band = apply_band_pass(noise, 20, rng.uniform(1000, 4000), order=1)
    decay = np.logspace(0, -3, len(noise))
    tail = low_band * decay + (noise - low_band) * decay ** rng.uniform(1, 2.5)  # Air absorbs high frequencies.
    tail *= 10 ** (wet_db / 20) / np.linalg.norm(tail)
    impulse_response = np.r_[1, np.zeros(int(predelay_s * SAMPLE_RATE)), tail]
    return np.asarray(scipy.signal.oaconvolve(samples, impulse_response)[: len(samples)], np.float32)


def simulate_room(samples: Floats, rng: Generator) -> Floats:
    """Simulate a small loudspeaker, a reverberant room and a noisy microphone."""
    played = apply_band_pass(apply_random_eq(samples, rng, 3), rng.uniform(60, 250), rng.uniform(4500, 7900), order=2)
    reverberant = add_reverberation(played, rng, rng.uniform(0.15, 0.7), rng.uniform(-12, 2))
    return mix_audio(reverberant, make_coloured_noise(len(samples), rng), rng.uniform(22, 45))


def simulate_hall(samples: Floats, rng: Generator) -> Floats:
    """Simulate a lecture hall, a concert hall or a church."""
    return add_reverberation(samples, rng, rng.uniform(0.7, 3), rng.uniform(-8, 7), rng.uniform(0, 0.05))


def add_echo(samples: Floats, rng: Generator) -> Floats:
    """Add decaying repeats, as from a stadium's loudspeakers or a delay effect."""
    delay_samples, feedback = int(rng.uniform(0.06, 0.5) * SAMPLE_RATE), rng.uniform(0.2, 0.65)
    impulse_response = np.zeros(5 * delay_samples + 1)
    impulse_response[::delay_samples] = feedback ** np.arange(6)
    return np.asarray(scipy.signal.oaconvolve(samples, impulse_response)[: len(samples)], np.float32)


def simulate_telephone(samples: Floats) -> Floats:
    """Band-limit to 300-3,400 Hz, and quantise to 8-bit mu-law."""
    filtered = np.clip(normalise_level(apply_band_pass(samples, 300, 3400, order=6), -20), -1, 1)
    codes = np.round(127 * np.log1p(255 * np.abs(filtered)) / np.log(256))
    return apply_band_pass(np.sign(filtered) * np.expm1(codes / 127 * np.log(256)) / 255, 100, 3800)


def apply_random_codec(samples: Floats, rng: Generator) -> Floats:
    """Encode and decode with one of CODEC_SETTINGS."""
    codec, sample_rate, bit_rate, cutoff_hz = CODEC_SETTINGS[rng.integers(len(CODEC_SETTINGS))]
    speed_options = {"compression_level": "7"} if codec == "libmp3lame" else {"aac_coder": "fast"}
    buffer, options = io.BytesIO(), {"cutoff": str(cutoff_hz), **speed_options}
    with av.open(buffer, "w", format="mp3" if codec == "libmp3lame" else "adts") as output:
        stream = output.add_stream(codec, sample_rate, options, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(normalise_level(samples, -20)[None], format="fltp", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        output.mux(stream.encode(frame) + stream.encode(None))
    buffer.seek(0)
    with av.open(buffer, "r") as container:
        decoded = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return np.resize(soxr.resample(decoded, sample_rate, SAMPLE_RATE), len(samples)).astype(np.float32)


def make_coloured_noise(sample_count: int, rng: Generator) -> Floats:
    """Return noise with a random spectral slope between white and brown."""
    spectrum = np.fft.rfft(rng.standard_normal(sample_count))
    spectrum = spectrum / (np.arange(len(spectrum)) + 100) ** rng.uniform(0, 1)
    return normalise_level(np.fft.irfft(spectrum, sample_count), -20)


def simulate_venue(samples: Floats, rng: Generator, probability: float) -> Floats:
    """With `probability`, add a hall's reverberation, an echo, or both."""
    if rng.random() >= probability:
        return samples
    has_echo = rng.random() < 0.3
    if has_echo:
        samples = add_echo(samples, rng)
    return samples if has_echo and rng.random() < 0.6 else simulate_hall(samples, rng)


def simulate_channel(
    samples: Floats, rng: Generator, telephone_probability: float = 0.0, clean_probability: float = 0.0
) -> Floats:
    """Apply a random chain of the effects to which labels must be invariant."""
    if rng.random() < telephone_probability:
        samples = simulate_telephone(samples)
    if rng.random() < clean_probability:
        return samples
    has_compression, has_room = rng.random() < 0.35, rng.random() < 0.12
    if has_compression:
        samples = simulate_broadcast_processor(samples, rng)
    if has_room:
        samples = simulate_room(samples, rng)
    if rng.random() < 0.3 or not (has_compression or has_room):
        samples = apply_random_codec(samples, rng)
    return samples
