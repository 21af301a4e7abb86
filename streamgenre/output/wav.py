"""Writes WAV files."""

import wave
from pathlib import Path

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats


def write_wav(path: Path, samples: Floats) -> None:
    """Write mono `samples` at `SAMPLE_RATE` as 16-bit PCM, clipped to [-1, 1]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
