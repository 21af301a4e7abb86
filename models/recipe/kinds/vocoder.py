"""Converts read speech to unaccompanied singing, which the corpus lacks, with the WORLD vocoder."""

import numpy as np
import pyworld
from numpy.random import Generator

from streamgenre.arrays import SAMPLE_RATE, Floats

FRAME_MS = 10.0
SCALE_SEMITONES = np.array([-5, -3, -1, 0, 2, 4, 5, 7, 9, 11, 12])


def _analyse_speech(speech: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each frame's pitch in Hz (0 if unvoiced), spectral envelope and aperiodicity."""
    signal = speech.astype(np.float64)
    pitch, times = pyworld.dio(signal, SAMPLE_RATE, frame_period=FRAME_MS)
    return pitch, pyworld.cheaptrick(signal, pitch, times, SAMPLE_RATE), pyworld.d4c(signal, pitch, times, SAMPLE_RATE)


def resynthesise_speech(speech: Floats, rng: Generator) -> Floats:
    """Vary the pitch range and the tempo, so that the vocoder's artefacts do not become a cue for singing."""
    pitch, envelope, aperiodicity = _analyse_speech(speech)
    median_pitch = np.median(pitch[pitch > 0]) if pitch.any() else 1.0
    pitch = np.minimum(median_pitch * rng.uniform(0.8, 1.4) * (pitch / median_pitch) ** rng.uniform(0.8, 1.8), 600)
    frame_ms = FRAME_MS * rng.uniform(0.7, 1.1)
    return np.asarray(pyworld.synthesize(pitch, envelope, aperiodicity, SAMPLE_RATE, frame_ms), np.float32)


def synthesise_singing(speech: Floats, rng: Generator) -> Floats:
    """Lengthen the vowels, and set them to a random melody with portamento and vibrato."""
    pitch, envelope, aperiodicity = _analyse_speech(speech)
    energy = envelope.sum(axis=1)
    is_vowel = (pitch > 0) & (energy > 0.3 * np.median(energy))
    output_positions = np.cumsum(np.where(is_vowel, rng.uniform(2, 6), 0.8))
    frames = np.searchsorted(output_positions, np.arange(int(output_positions[-1])))
    random_walk = np.cumsum(rng.integers(-2, 3, len(frames))) + 3
    notes = SCALE_SEMITONES[np.abs((random_walk + 10) % 20 - 10)]
    note_frame_counts = rng.integers(18, 40) * rng.choice([1, 1, 2, 2, 3], len(notes))
    window = np.hanning(rng.integers(5, 16))
    melody = np.convolve(np.repeat(notes, note_frame_counts)[: len(frames)], window / window.sum(), "same")
    melody += rng.uniform(0, 0.7) * np.sin(np.arange(len(frames)) * rng.uniform(0.3, 0.42))
    melody += np.convolve(rng.normal(0, 0.06, len(frames)), np.hanning(15), "same")
    median_pitch = np.median(pitch[pitch > 0]) if pitch.any() else 200.0
    sung_pitch = np.where(pitch[frames] > 0, median_pitch * rng.uniform(1, 1.7) * 2 ** (melody / 12), 0)
    singing = pyworld.synthesize(sung_pitch, envelope[frames], aperiodicity[frames], SAMPLE_RATE, FRAME_MS)
    return np.asarray(singing, np.float32)
