"""Synthesizes hiss, hum, tones and loops, and passes them through a low-bitrate codec."""

import io

import av
import numpy as np
from scipy import signal

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.dsp.dead_air import AnomalyDetector
from streamgenre.dsp.spectrum import Framer

SYNTHESIS_RATE = 22050
"""The synthesis rate in Hz. It differs from SAMPLE_RATE, so a loop's period is a fractional number of samples."""
CODECS = (None, ("libmp3lame", 64), ("libmp3lame", 32), ("libmp3lame", 24), ("aac", 48), ("aac", 24))
"""Each codec's name and bitrate in kbit/s. None means no encoding."""


def _normalize_level(samples):
    return samples / samples.std()


def make_hiss(generator, duration_s, slope=0.0, band_hz=(20, 11000)):
    """Return noise whose power is proportional to frequency ** -slope: 0 is white, 1 pink and 2 brown."""
    spectrum = np.fft.rfft(generator.standard_normal(duration_s * SYNTHESIS_RATE))
    frequencies_hz = np.arange(len(spectrum)) / duration_s
    is_in_band = (band_hz[0] <= frequencies_hz) & (frequencies_hz <= band_hz[1])
    return _normalize_level(np.fft.irfft(spectrum * is_in_band * np.maximum(frequencies_hz, 1) ** (-slope / 2)))


def make_tone(duration_s, *frequencies_hz):
    time_s = np.arange(duration_s * SYNTHESIS_RATE) / SYNTHESIS_RATE
    return _normalize_level(sum(np.sin(2 * np.pi * frequency_hz * time_s) for frequency_hz in frequencies_hz))


def make_hum(generator, duration_s, mains_hz, harmonics, slope=1.0):
    """Return the given `harmonics` of a mains frequency that drifts as a power grid's does."""
    time_s = np.arange(duration_s * SYNTHESIS_RATE) / SYNTHESIS_RATE
    frequency_hz = mains_hz + generator.uniform(-0.1, 0.1) + 0.02 * np.sin(time_s / 3)
    phase = 2 * np.pi * np.cumsum(frequency_hz) / SYNTHESIS_RATE
    partials = (
        np.sin(harmonic * phase + generator.uniform(0, 7)) * generator.uniform(0.5, 1) / harmonic**slope
        for harmonic in harmonics
    )
    return _normalize_level(sum(partials))


def make_loop(programme, duration_s, buffer_s):
    """Repeat the first `buffer_s` seconds of `programme`, which is at SAMPLE_RATE."""
    buffer = signal.resample_poly(programme, SYNTHESIS_RATE, SAMPLE_RATE)[: round(buffer_s * SYNTHESIS_RATE)]
    return _normalize_level(np.resize(buffer, duration_s * SYNTHESIS_RATE))


def simulate_broadcast(samples, level_db=-20, codec=None):
    """Scale `samples` to `level_db`, encode and decode them, and return (seconds, SAMPLE_RATE)."""
    scaled = np.clip(samples * 10 ** (level_db / 20), -1, 1).astype(np.float32)
    received = signal.resample_poly(
        _encode_and_decode(scaled, *codec) if codec else scaled, SAMPLE_RATE, SYNTHESIS_RATE
    )
    return received[: len(samples) // SYNTHESIS_RATE * SAMPLE_RATE].reshape(-1, SAMPLE_RATE).astype(np.float32)


def _encode_and_decode(samples, codec, bitrate_kbps):
    file = io.BytesIO()
    with av.open(file, "w", format="nut") as container:
        stream = container.add_stream(codec, rate=SYNTHESIS_RATE, layout="mono", bit_rate=bitrate_kbps * 1000)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = SYNTHESIS_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    with av.open(file) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


def detect_anomalies(seconds, batch_s=16):
    """Return the detector's result for each row of (seconds, SAMPLE_RATE)."""
    framer, detector = Framer(512), AnomalyDetector()
    batches = [seconds[start : start + batch_s] for start in range(0, len(seconds), batch_s)]
    return [anomaly for batch in batches for anomaly in detector.push(batch, framer.push(batch).magnitude)]
