"""Measures comodulation: level changes that occur at all frequencies at once.

The frequency bins of Gaussian noise vary independently. Each clap of applause raises all of them together, which is
measurable long after the claps are too dense to show in a second's spectrogram.
"""

import numpy as np

from streamgenre.arrays import Floats

FRAME_SAMPLES = 128
"""8 ms, about the duration of a clap."""
HOP_SAMPLES = 64
LAG_FRAMES = 3
"""Levels are differenced over this lag, which cancels slow gain changes."""
BINS = slice(4, 56)
"""500 Hz to 7 kHz."""
MIN_BIN_TO_PEAK_RATIO = 0.1
"""Weaker bins are ignored: they may hold only spectral leakage or a codec's noise, which are comodulated."""
MIN_BIN_DISTANCE = 3
"""The window correlates bins that are closer than this."""
MAX_DEVIATION_TO_MEDIAN_RATIO = 4.0
"""Frames whose level change exceeds this many times the median are ignored, so that clicks in hiss do not count."""
MIN_SINUSOID_TO_MEAN_RATIO = 13.0
"""A periodic modulation has this many times the mean power of the modulation spectrum. Random claps almost never do."""
MAX_SINUSOID_COUNT = 6
MODULATION_FFT_SIZE = 4096

_WINDOW = np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)


def _remove_periodic_modulation(changes: Floats) -> Floats:
    """Subtract the strongest common sinusoids, such as mains ripple on hiss, from (frames, bins) level changes."""
    for _ in range(MAX_SINUSOID_COUNT):
        power = np.abs(np.fft.rfft(changes.sum(axis=1), MODULATION_FFT_SIZE)) ** 2
        if power.max() <= MIN_SINUSOID_TO_MEAN_RATIO * power.mean():
            break
        phases = 2 * np.pi * power.argmax() / MODULATION_FFT_SIZE * np.arange(len(changes))
        basis = np.column_stack([np.cos(phases), np.sin(phases)])
        changes = changes - basis @ np.linalg.lstsq(basis, changes, rcond=None)[0]
    return changes


def compute_comodulation(samples: Floats) -> float:
    """Return the correlation between bins' level changes, scaled so that Gaussian noise gives about 0 ± 1."""
    frames = np.lib.stride_tricks.sliding_window_view(np.diff(samples), FRAME_SAMPLES)[::HOP_SAMPLES]
    magnitude = np.abs(np.fft.rfft(frames * _WINDOW, norm="forward"))[:, BINS]
    mean = magnitude.mean(axis=0)
    is_significant = mean > MIN_BIN_TO_PEAK_RATIO * mean.max()
    levels = magnitude[:, is_significant] / mean[is_significant]
    changes = _remove_periodic_modulation(levels[LAG_FRAMES:] - levels[:-LAG_FRAMES])
    deviations = np.abs(changes.sum(axis=1))
    changes = changes[deviations <= MAX_DEVIATION_TO_MEDIAN_RATIO * np.median(deviations)]
    if changes.shape[1] <= MIN_BIN_DISTANCE or not changes.any():
        return 0.0
    covariance = changes.T @ changes
    pair_covariances = covariance[np.triu_indices(len(covariance), MIN_BIN_DISTANCE)]
    correlation = pair_covariances.mean() / covariance.diagonal().mean()
    return float(correlation * np.sqrt(len(pair_covariances) * len(changes)) / 2)
