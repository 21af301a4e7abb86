"""Synthesizes applause and crowd noise at SYNTHESIS_RATE, with unit standard deviation."""

import numpy as np
from scipy import signal

from tests.support.dead_air import SYNTHESIS_RATE

CLAP_SAMPLES = 1024
CLAP_SHAPE_COUNT = 24
CROSSFADE_SAMPLES = 441


def make_applause(generator, duration_s, claps_per_s):
    """Return a Poisson process of claps: resonant noise bursts with time constants of 3 to 10 ms, within 10 dB."""
    sample_count = duration_s * SYNTHESIS_RATE
    time_s = np.arange(CLAP_SAMPLES) / SYNTHESIS_RATE
    applause = np.zeros(sample_count + CLAP_SAMPLES)
    for _ in range(CLAP_SHAPE_COUNT):
        clap_count = generator.poisson(claps_per_s * duration_s / CLAP_SHAPE_COUNT)
        resonator = signal.iirpeak(generator.uniform(800, 2500), 1.5, SYNTHESIS_RATE)
        envelope = np.exp(-time_s / generator.uniform(0.003, 0.01))
        claps = generator.standard_normal((clap_count, CLAP_SAMPLES), np.float32) * envelope
        claps *= generator.uniform(0.3, 1, (clap_count, 1))
        indices = generator.integers(sample_count, size=(clap_count, 1)) + np.arange(CLAP_SAMPLES)
        applause += signal.lfilter(*resonator, np.bincount(indices.ravel(), claps.ravel(), len(applause)))
    return applause[:sample_count] / applause.std()


def make_crowd(generator, duration_s, voices):
    """Sum `voices` within 10 dB of each other. Each is repeated to `duration_s`, from a random offset."""
    crowd = np.zeros(duration_s * SYNTHESIS_RATE)
    for voice in voices:
        gain = generator.uniform(0.3, 1) / voice.std()
        crowd += gain * np.resize(np.roll(voice, generator.integers(len(voice))), len(crowd))
    return crowd / crowd.std()


def add_reverberation(generator, samples, direct_ratio_db=0.0):
    """Add a hall with an RT60 of 1.5 s. `direct_ratio_db` is the direct-to-reverberant energy ratio."""
    sample_count = round(1.5 * SYNTHESIS_RATE)
    response = generator.standard_normal(sample_count) * np.logspace(0, -3, sample_count)
    response[0] = np.linalg.norm(response) * 10 ** (direct_ratio_db / 20)
    reverberant = signal.fftconvolve(samples, response)[: len(samples)]
    return reverberant / reverberant.std()


def extend_recording(generator, duration_s, recording):
    """Join random excerpts of `recording`, of 0.7 to 2 s, with equal-power crossfades, so that it has no period."""
    fade_in = np.sin(np.linspace(0, np.pi / 2, CROSSFADE_SAMPLES))
    extended = np.zeros((duration_s + 2) * SYNTHESIS_RATE)
    offset = 0
    while offset < duration_s * SYNTHESIS_RATE:
        sample_count = round(generator.uniform(0.7, 2) * SYNTHESIS_RATE)
        excerpt = np.roll(recording, -generator.integers(len(recording) - sample_count))[:sample_count]
        excerpt[:CROSSFADE_SAMPLES] *= fade_in
        excerpt[-CROSSFADE_SAMPLES:] *= fade_in[::-1]
        extended[offset : offset + sample_count] += excerpt
        offset += sample_count - CROSSFADE_SAMPLES
    extended = extended[: duration_s * SYNTHESIS_RATE]
    return extended / extended.std()
