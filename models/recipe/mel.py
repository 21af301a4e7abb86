"""The mel spectrogram that is the input of the encoder, the tagger and musicnn."""

import librosa
import numpy as np
import torch

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer

BAND_COUNT = 96
FRAMES_PER_S = 64
MEL_BANK = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=FRAME_SAMPLES, n_mels=BAND_COUNT).T
TRAINING_DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
"""Matrix products in bfloat16 are three times as fast, where the CPU supports them."""


def compute_mel_power(samples: Floats) -> Floats:
    """Return (frames, BAND_COUNT) for a whole number of seconds of audio."""
    magnitude = Framer(FRAME_SAMPLES).push(samples.astype(np.float32).reshape(-1, SAMPLE_RATE)).magnitude
    return np.asarray(magnitude.reshape(-1, len(MEL_BANK)) ** 2 @ MEL_BANK)


def compute_mel_amplitudes(samples: Floats) -> Floats:
    """Return the square root of the mel power, scaled to a mean of 1 so that it fits in float16."""
    amplitudes = np.sqrt(compute_mel_power(samples))
    return np.asarray(amplitudes / (amplitudes.mean() + 1e-9), np.float16)
