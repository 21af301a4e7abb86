"""Measures how channel effects perturb the encoder's hidden state, so that its genre scores can be made invariant."""

import numpy as np
from numpy.random import Generator

from recipe.effects import compute_compressor_gain
from recipe.encoder.batches import CROP_FRAMES
from recipe.encoder.excerpts import CROP_S
from recipe.encoder.export import compute_hidden_states
from recipe.encoder.network import Student
from recipe.mel import FRAMES_PER_S, MEL_BANK
from streamgenre.arrays import Floats

COMPRESSION_STRIDE = 3
"""One excerpt in this many is also compressed."""
COMPRESSION_WEIGHT = 3.0
"""Chosen on the train split: more barely stabilises the top-1 genre, and costs average precision."""
_BANDWIDTHS = 1 / MEL_BANK.max(axis=0)


def _compress_mel(mel: Floats, rng: Generator) -> Floats:
    """Compress 20:1 from 10 to 25 dB below the mean level, with a fast release."""
    power = np.square(mel, dtype=np.float32) @ _BANDWIDTHS
    power /= power.mean() + 1e-9
    release_s, attack, threshold_db = rng.uniform(0.01, 0.1), rng.uniform(0.3, 1), -10 * rng.uniform(1, 2.5)
    gain = compute_compressor_gain(power, 20, FRAMES_PER_S * release_s, attack, threshold_db)
    return np.asarray(mel * gain[:, None], np.float32)


def compute_hidden_perturbations(student: Student, music: dict[str, Floats], hidden_states: Floats) -> Floats:
    """Return (perturbations, HIDDEN_WIDTH): the change of each first crop's mean state when degraded or compressed."""
    rng = np.random.default_rng(0)
    clean = hidden_states[:, :CROP_S].mean(axis=1)
    compressed_mels = np.array([_compress_mel(mel, rng) for mel in music["mel"][::COMPRESSION_STRIDE, :CROP_FRAMES]])
    degraded = compute_hidden_states(student, music["aired"]).mean(axis=1)
    compressed = compute_hidden_states(student, compressed_mels).mean(axis=1)
    scale = np.sqrt(COMPRESSION_STRIDE * COMPRESSION_WEIGHT)
    return np.r_[degraded - clean, scale * (compressed - clean[::COMPRESSION_STRIDE])]
