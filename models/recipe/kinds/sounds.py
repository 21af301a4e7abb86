"""Makes excerpts of speech, noise and singing from the corpus's short recordings."""

from collections.abc import Iterator, Sequence

import librosa
import numpy as np
from numpy.random import Generator

from recipe import effects
from recipe.corpus import CorpusClip
from recipe.kinds import ambience, vocoder
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.sources.samples import read_samples

EXCERPT_S = 12
EXCERPT_SAMPLES = EXCERPT_S * SAMPLE_RATE
VENUE_PROBABILITIES = {"speech": 0.33, "singing": 0.4, "noise": 0.12}
"""The probability of a hall's reverberation or an echo."""


def read_trimmed_recordings(clips: Sequence[CorpusClip]) -> list[Floats]:
    """Return the audio of `clips` without its silent ends, at one level."""
    return [effects.normalise_level(librosa.effects.trim(read_samples(clip.path), top_db=30)[0], -20) for clip in clips]


def _concatenate_recordings(recordings: list[Floats], index: int, rng: Generator) -> Floats:
    """Concatenate recordings from `index` on, and change the speed."""
    chunks: list[Floats] = []
    while sum(map(len, chunks)) < 1.3 * EXCERPT_SAMPLES:
        chunks += [recordings[index % len(recordings)], np.zeros(int(rng.uniform(0, 0.4) * SAMPLE_RATE), np.float32)]
        index += rng.random() < 0.7
    return effects.change_speed(np.concatenate(chunks), rng.uniform(0.85, 1.2))[:EXCERPT_SAMPLES]


def iter_sounds(category: str, recordings: list[Floats], rng: Generator) -> Iterator[Floats]:
    """Yield an excerpt of `category` for each recording, and for noise also some of hiss, hum and tones.

    The recordings are of noise for that category, and of speech for `speech` and `singing`.
    """
    for index in range(len(recordings)):
        excerpt = _concatenate_recordings(recordings, index, rng)
        if category == "singing":
            excerpt = vocoder.synthesise_singing(excerpt[: 6 * SAMPLE_RATE], rng)
        elif category == "speech" and rng.random() < 0.08:
            excerpt = vocoder.resynthesise_speech(excerpt[: 7 * SAMPLE_RATE], rng)
        elif category == "noise" and rng.random() < 0.15:
            yield ambience.make_anomaly_signal(EXCERPT_SAMPLES, rng)
        yield effects.simulate_venue(np.resize(excerpt, EXCERPT_SAMPLES), rng, VENUE_PROBABILITIES[category])


def simulate_transmission(category: str, samples: Floats, rng: Generator) -> Floats:
    telephone_probability = 0.15 if category == "speech" else 0.03
    return effects.simulate_channel(samples, rng, telephone_probability, clean_probability=0.45)
