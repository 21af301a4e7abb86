"""Detects audio anomalies: hiss, hum, a line-up tone or a looping buffer."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.comodulation import compute_comodulation
from streamgenre.dsp.loops import LoopDetector, compute_band_levels
from streamgenre.dsp.spectrum import FRAME_SAMPLES, compute_mean_spectra

MAX_STATIONARY_VARIANCE = 1.3
"""The limit for the normalized variance of spectrogram patches. Noise gives 0.55, and the densest music about 2."""
MIN_LINE_HZ = 30
FLOOR_BLOCK_HZ = 40
"""The width of the blocks in which the noise floor is estimated."""
MIN_LINE_TO_FLOOR_RATIO = 30.0
"""A spectral line has this many times the power of the noise floor, which noise almost never reaches."""
MIN_LINE_TO_PEAK_RATIO = 1e-4
"""Lines are ignored below this fraction of the strongest bin's power."""
MAX_HISS_LINE_FRACTION = 0.03
"""Audio whose lines hold less than this fraction of the power is hiss."""
MAX_HISS_COMODULATION = 3.5
"""Hiss gives about 0, or 1 after heavy compression. Recorded applause gives about 10."""
BASS_CUTOFF_HZ = 500
MAX_APPLAUSE_BASS_FRACTION = 0.35
"""The limit for the fraction of the power below BASS_CUTOFF_HZ. Above it, a compressor comodulates hiss too."""
MAINS_HZ = np.concatenate([np.arange(49.2, 50.8, 0.02), np.arange(59.2, 60.8, 0.02)])
MAX_SINGLE_HUM_HZ = 190
"""A single line above this is a tone, even if it is a mains harmonic, as 1 kHz is."""
MIN_EXPLAINED_FRACTION = 0.95
"""The fraction of the lines' power that must be in one or two lines for a tone, or in mains harmonics for hum."""

MAX_STEADY_DIFFERENCE = 0.085
"""The limit for a steady spectrum's relative difference from that of the previous second."""
MAX_DRIFT = 0.15
"""The limit for its drift from the start of the run, and for a one-second outlier such as a click."""
MIN_SINE_FRACTION = 0.995
"""The fraction of the power that a pure sine has around one bin, even after lossy encoding."""
MAX_GAIN_RATIO = 1.15
"""The level of steady audio may change by the square of this ratio, as under automatic gain control."""
MIN_ANOMALY_S = 3
MIN_ESTABLISHED_S = 6
"""Only an anomaly of this duration survives seconds that are not classified as one."""
MAX_UNCERTAINTY = 2.0
UNCERTAINTY_DECAY = 0.5
"""An unclassified second adds 1 to the uncertainty, and a classified second subtracts this."""

_WINDOW = np.hanning(SAMPLE_RATE).astype(np.float32)
_BIN_HZ = SAMPLE_RATE / FRAME_SAMPLES

AnomalyCause = Literal["hiss", "hum", "tone", "loop"]


class Anomaly(NamedTuple):
    """Non-programme audio that is detected in one second."""

    cause: AnomalyCause
    duration_s: int
    """Includes this second. The first value can be well above 1, since detection takes time."""


def is_stationary(magnitude: Floats) -> bool:
    """Return whether one second's (64, 257) spectra vary no more than those of noise.

    Patches of 125 ms by 500 Hz are compared with their mean, up to 4 kHz: above that, low-bitrate codecs modulate hiss.
    """
    low_band = magnitude[:, 1:129]
    mean = low_band.mean(axis=0)
    scale = mean + 0.03 * mean.max() + 1e-20
    patches = ((low_band - mean) / scale).reshape(8, 8, 8, 16).sum(axis=(1, 3))
    return bool((patches**2).sum() < MAX_STATIONARY_VARIANCE * len(low_band) * ((mean / scale) ** 2).sum())


def _find_spectral_lines(power: Floats) -> tuple[Floats, Floats]:
    """Return the frequency in Hz and the power of each spectral line, given a power spectrum with 1 Hz bins."""
    medians = np.sort(power[:-1].reshape(-1, FLOOR_BLOCK_HZ), axis=1)[:, FLOOR_BLOCK_HZ // 2]
    padded = np.pad(medians, 1, mode="edge")
    floor = np.repeat(np.maximum.reduce([padded[:-2], medians, padded[2:]]), FLOOR_BLOCK_HZ)
    thresholds = np.maximum(MIN_LINE_TO_FLOOR_RATIO * floor, MIN_LINE_TO_PEAK_RATIO * power.max())
    bins = np.flatnonzero(power[:-1] > thresholds)
    peaks = bins[(bins >= MIN_LINE_HZ) & (power[bins] > power[bins - 1]) & (power[bins] >= power[bins + 1])]
    line_powers = power[peaks - 1] + power[peaks] + power[peaks + 1]
    return peaks + (power[peaks + 1] - power[peaks - 1]) / line_powers, line_powers


def _sum_mains_power(frequencies_hz: Floats, line_powers: Floats) -> float:
    """Return the total power of the lines that are harmonics of the best-fitting mains frequency."""
    harmonics = np.round(frequencies_hz / MAINS_HZ[:, None]) * MAINS_HZ[:, None]
    return float(((np.abs(frequencies_hz - harmonics) < 0.6) @ line_powers).max())


def classify_stationary_audio(samples: Floats) -> Literal["hiss", "hum", "tone"] | None:
    """Classify one second of stationary audio. Return None for anything else, such as a sustained chord."""
    power = np.abs(np.fft.rfft((samples - samples.mean()) * _WINDOW, norm="forward")).astype(float) ** 2
    if not power.any():
        return None
    frequencies_hz, line_powers = _find_spectral_lines(power)
    if line_powers.sum() < MAX_HISS_LINE_FRACTION * power.sum():
        return "hiss"
    min_power = MIN_EXPLAINED_FRACTION * line_powers.sum()
    if np.sort(line_powers[frequencies_hz > MAX_SINGLE_HUM_HZ])[-2:].sum() > min_power:
        return "tone"
    if _sum_mains_power(frequencies_hz, line_powers) > min_power:
        return "hum"
    return "tone" if line_powers.max() > min_power else None


def _is_applause(samples: Floats, magnitude: Floats) -> bool:
    """Return whether one second of stationary noise, given with its (64, 257) spectra, consists of dense claps."""
    power = magnitude.mean(axis=0, dtype=float) ** 2
    bass_power = power[: round(BASS_CUTOFF_HZ / _BIN_HZ)].sum()
    if bass_power > MAX_APPLAUSE_BASS_FRACTION * power.sum():
        return False
    return compute_comodulation(samples) > MAX_HISS_COMODULATION


def _compute_relative_difference(shapes: Floats, references: Floats) -> Floats:
    totals = shapes.sum(axis=-1, keepdims=True)
    gain = totals / (references.sum(axis=-1, keepdims=True) + 1e-20)
    gain = np.minimum(np.maximum(gain, 1 / MAX_GAIN_RATIO), MAX_GAIN_RATIO)
    return np.asarray((np.abs(shapes - gain * references) / (totals + 1e-20)).sum(axis=-1))


def _is_pure_sine(spectrum: Floats, peak_bin: int) -> bool:
    peak_bins = spectrum[max(peak_bin - 3, 0) : peak_bin + 4]
    return bool(peak_bins @ peak_bins > MIN_SINE_FRACTION * (spectrum @ spectrum))


class AnomalyDetector:
    """Detects one stream's anomalies. Results are independent of batch size, and of any level above digital silence.

    A second of ordinary programme costs one comparison of spectra. It is analysed further only if it matches the
    previous second or appears to repeat an earlier one.
    """

    def __init__(self) -> None:
        self._loop_detector = LoopDetector()
        self._last_peak_bin = 0
        self._last_shape: Floats = np.zeros(FRAME_SAMPLES // 2 + 1, np.float32)
        self._first_shape = self._last_shape
        """The compressed spectrum at the start of the steady run."""
        self._cause_counts: Counter[AnomalyCause] = Counter()
        self._steady_s = 0
        self._uncertainty = 0.0

    def push(self, seconds: Floats, magnitude: Floats, mean_spectra: Floats | None = None) -> list[Anomaly | None]:
        """Return each second's anomaly or None, given (seconds, SAMPLE_RATE) samples and (seconds, 64, 257) spectra.

        `mean_spectra` is `compute_mean_spectra(magnitude)`, if the caller already has it.
        """
        if mean_spectra is None:
            mean_spectra = compute_mean_spectra(magnitude)
        shapes = np.sqrt(mean_spectra)
        differences = _compute_relative_difference(shapes, np.vstack([self._last_shape, shapes[:-1]])).tolist()
        self._last_shape = shapes[-1].copy()
        levels = compute_band_levels(magnitude)
        anomalies = []
        for index, peak_bin in enumerate(mean_spectra.argmax(axis=1).tolist()):
            is_sine = peak_bin == self._last_peak_bin and _is_pure_sine(mean_spectra[index], peak_bin)
            self._last_peak_bin = peak_bin
            has_drifted = (
                self._steady_s > 0 and float(_compute_relative_difference(shapes[index], self._first_shape)) > MAX_DRIFT
            )
            cause: AnomalyCause | None = None
            if is_sine and peak_bin * _BIN_HZ > MAX_SINGLE_HUM_HZ:  # Some line-up tones are pulsed, so not steady.
                cause = "tone"
            elif differences[index] < MAX_STEADY_DIFFERENCE and not has_drifted:
                cause = self._classify_second(seconds[index], magnitude[index])
            elif is_sine and self._classify_second(seconds[index], magnitude[index]) == "hum":
                cause = "hum"
            self._update_steady_run(cause, shapes[index], has_drifted)
            anomalies.append(self._get_anomaly(self._loop_detector.push(seconds[index], levels[index])))
        return anomalies

    def _classify_second(self, samples: Floats, magnitude: Floats) -> AnomalyCause | None:
        if not is_stationary(magnitude):
            return None
        cause = classify_stationary_audio(samples)
        if cause in (None, "hiss") and self._loop_detector.has_short_period(samples):
            return "loop"
        if cause == "hiss" and _is_applause(samples, magnitude):
            return None
        return cause

    def _update_steady_run(self, cause: AnomalyCause | None, shape: Floats, has_drifted: bool) -> None:
        if cause:
            if not self._steady_s:
                self._first_shape = shape.copy()
                self._steady_s = 1
            self._cause_counts[cause] += 1
            self._steady_s += 1
            self._uncertainty = max(0.0, self._uncertainty - UNCERTAINTY_DECAY)
        elif self._steady_s >= MIN_ESTABLISHED_S and not has_drifted and self._uncertainty < MAX_UNCERTAINTY:
            self._steady_s += 1
            self._uncertainty += 1
        elif self._steady_s:
            self._cause_counts.clear()
            self._steady_s = 0
            self._uncertainty = 0.0

    def _get_anomaly(self, loop_s: int) -> Anomaly | None:
        if self._steady_s >= MIN_ANOMALY_S:
            return Anomaly(self._cause_counts.most_common(1)[0][0], self._steady_s)
        return Anomaly("loop", loop_s) if loop_s else None
