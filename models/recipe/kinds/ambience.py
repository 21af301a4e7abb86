"""Synthesises the sounds of the kind `noise` that the corpus lacks or has little of."""

from collections.abc import Sequence

import numpy as np
import scipy.signal
from numpy.random import Generator

from recipe import effects
from streamgenre.arrays import SAMPLE_RATE, Floats

CLAP_TIMBRE_COUNT = 6


def make_anomaly_signal(sample_count: int, rng: Generator) -> Floats:
    """Return hiss, mains hum or a line-up tone."""
    hiss = effects.make_coloured_noise(sample_count, rng)
    phase = 2 * np.pi * np.arange(sample_count) / SAMPLE_RATE
    hum = np.sum([rng.random() / harmonic * np.sin(phase * harmonic * 50) for harmonic in range(1, 12)], axis=0)
    signals = [hiss, effects.change_speed(hum, rng.choice([1, 1.2])), np.sin(phase * rng.uniform(300, 2000))]
    return effects.mix_audio(np.resize(signals[rng.integers(3)], sample_count), hiss, rng.uniform(0, 90))


def make_applause(sample_count: int, rng: Generator) -> Floats:
    """Return 15 to 1,500 claps a second, at random times and distances."""
    clap_count = int(15 * 100 ** rng.random() * sample_count / SAMPLE_RATE)
    applause = np.zeros(sample_count)
    for _ in range(CLAP_TIMBRE_COUNT):
        impulses = np.zeros(sample_count)
        positions = rng.integers(sample_count, size=clap_count // CLAP_TIMBRE_COUNT)
        impulses[positions] = rng.lognormal(0, 0.7, len(positions))
        burst = rng.standard_normal(int(rng.uniform(0.01, 0.05) * SAMPLE_RATE))
        centre_hz = rng.uniform(600, 3000)
        clap = effects.apply_band_pass(burst * np.logspace(0, -3, len(burst)), centre_hz / 2, centre_hz * 2.5, order=1)
        applause += scipy.signal.oaconvolve(impulses, clap)[:sample_count]
    return effects.simulate_venue(applause.astype(np.float32), rng, 0.7)


def make_crowd(utterances: Sequence[Floats], sample_count: int, rng: Generator) -> Floats:
    """Return 10 to 40 simultaneous voices, too many for any to be intelligible."""
    voices = [
        np.roll(np.resize(effects.normalise_level(utterances[index], rng.normal(-20, 3)), sample_count), shift)
        for index, shift in rng.integers([len(utterances), sample_count], size=(rng.integers(10, 41), 2))
    ]
    return effects.simulate_venue(np.sum(voices, axis=0), rng, 0.8)


def make_audience(utterances: Sequence[Floats], sample_count: int, rng: Generator) -> Floats:
    """Return a crowd, applause, or both."""
    choice = rng.random()
    if choice < 0.35:
        return make_crowd(utterances, sample_count, rng)
    applause = make_applause(sample_count, rng)
    if choice < 0.7:
        return applause
    return effects.mix_audio(applause, make_crowd(utterances, sample_count, rng), rng.uniform(-3, 12))
