"""Detects a looping buffer: audio that repeats exactly.

The autocorrelation of a few band levels gives a candidate period, and the waveform confirms it. Both tests tolerate a
lossy codec, which encodes each repetition differently.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats

FRAMES_PER_SECOND = 64
HOP_SAMPLES = SAMPLE_RATE // FRAMES_PER_SECOND
HISTORY_S = 14
SEARCH_WINDOW_S = 3
"""A search correlates this much of the latest audio with the whole history."""
SEARCH_INTERVAL_S = 4
MIN_LAG_FRAMES = 32
MAX_LAG_FRAMES = 698
"""Nearly 11 s. A period below MIN_LAG_FRAMES is detected at one of its multiples."""
MIN_LEVEL_CORRELATION = 0.88
"""The correlation of band levels that makes a lag a candidate."""
MAX_INITIAL_MISMATCH = 0.15
"""The limit for a second's mean squared distance from one period earlier. Unrelated audio gives 1."""
MISMATCH_TOLERANCE = 0.04
"""A codec's error is constant, so a mismatch above twice the mean plus this means that the audio has changed."""
MIN_LOOP_S = 10
MIN_RHYTHMIC_LOOP_S = 40
"""The duration that confirms a loop. It is far longer if the period is a bar of beats, as in dance music."""

SNIPPET_SAMPLES = 768
MARGIN_SAMPLES = 256
"""A snippet is searched for within this distance of the candidate period."""
MIN_WAVEFORM_COHERENCE = 0.8
MIN_MATCHES_PER_MISS = 2
"""The seconds in which the waveform must match, for each second in which it does not."""
MIN_SIGNIFICANT_BIN_COUNT = 40
"""Pure tones are periodic anyway, so a snippet needs this many bins within 50 dB of its strongest."""

_BAND_EDGES = (1, 5, 10, 18, 30, 48, 76, 120, 200)
_BANDS = np.equal.outer(np.digitize(np.arange(257), _BAND_EDGES), range(1, len(_BAND_EDGES))).astype(np.float32)
_WINDOW = np.hanning(SNIPPET_SAMPLES)
_BINS = np.arange(2, SNIPPET_SAMPLES // 4)
_FRACTIONAL_DELAYS = np.exp(2j * np.pi * np.outer(np.linspace(-0.75, 0.75, 7), _BINS) / SNIPPET_SAMPLES)


def compute_band_levels(magnitude: Floats) -> Floats:
    """Reduce (seconds, 64, 257) spectra to (seconds, 64, bands) compressed levels."""
    return np.asarray(np.sqrt(magnitude @ _BANDS))


def _compute_moving_sums(values: Floats, length: int) -> Floats:
    totals = np.zeros(len(values) + 1)
    np.cumsum(values, dtype=float, out=totals[1:])
    return totals[length:] - totals[:-length]


def _apply_band_pass(samples: Floats) -> Floats:
    """Attenuate the bass, which matches too easily, and the top octave, which a half-sample delay decorrelates."""
    return np.asarray(samples[2:] - samples[:-2], float)


def _match_waveform(snippet: Floats, signal: Floats) -> bool | None:
    """Return whether the waveform of `snippet` occurs in `signal`, at all frequencies up to 4 kHz.

    Return None if the snippet has fewer than MIN_SIGNIFICANT_BIN_COUNT significant bins.
    """
    spectrum = np.fft.rfft(snippet * _WINDOW)[_BINS]
    if np.count_nonzero(np.abs(spectrum) > 0.003 * np.abs(spectrum).max()) < MIN_SIGNIFICANT_BIN_COUNT:
        return None
    filtered = _apply_band_pass(signal)
    energies = _compute_moving_sums(filtered**2, SNIPPET_SAMPLES - 2)
    start = np.argmax(np.correlate(filtered, _apply_band_pass(snippet)) / np.sqrt(energies + 1e-30))
    cross_spectrum = spectrum * np.fft.rfft(signal[start : start + SNIPPET_SAMPLES] * _WINDOW)[_BINS].conj()
    compressed = cross_spectrum / np.sqrt(np.abs(cross_spectrum) + 1e-60)
    return bool((_FRACTIONAL_DELAYS @ compressed).real.max() > MIN_WAVEFORM_COHERENCE * np.abs(compressed).sum())


def _compute_correlations(levels: Floats, window_frames: int) -> Floats:
    """Correlate the last `compared` frames of (bands, frames) with those 0, 1, 2, ... frames earlier."""
    frame_count = levels.shape[1]
    history_spectrum = np.fft.rfft(levels, norm="ortho")
    latest_spectrum = np.fft.rfft(levels[:, -window_frames:], frame_count, norm="ortho")
    products = np.fft.irfft((history_spectrum * latest_spectrum.conj()).sum(axis=0), norm="forward")[
        : frame_count - window_frames + 1
    ]
    energies = _compute_moving_sums(np.einsum("bf,bf->f", levels, levels), window_frames)
    return np.asarray(products / np.sqrt(energies * energies[-1] + 1e-12))[::-1]


def _is_rhythmic(correlations: Floats, lag: int) -> bool:
    """Return whether `lag` is a bar of beats: onsets align at its half and quarter, yet the audio there differs."""

    def measure_peak(near_lag: int) -> tuple[float, float]:
        """Return the height of the peak at `near_lag`, and its prominence over three frames to either side."""
        peak_lag = near_lag + int(correlations[near_lag : near_lag + 2].argmax())
        return correlations[peak_lag], correlations[peak_lag] - (
            correlations[peak_lag - 3] + correlations[peak_lag + 3]
        ) / 2

    height, prominence = measure_peak(lag)
    subdivisions = [measure_peak(lag // 2), measure_peak(lag // 4)]
    is_aligned = all(subdivision_prominence > 0.3 * prominence for _, subdivision_prominence in subdivisions)
    return is_aligned and any(subdivision_height < height - 0.15 for subdivision_height, _ in subdivisions)


@dataclass
class _LoopCandidate:
    """A candidate period that is being tracked."""

    lag_frames: int
    weights: Floats
    """(bands, 1): scales each band's level to a variance of about 1."""
    min_duration_s: int
    tracked_s: int = 0
    total_mismatch: float = 0.0
    match_counts: Counter[bool | None] = field(default_factory=Counter)
    """How often `_match_waveform` returned each result."""
    is_confirmed: bool = False

    @property
    def duration_s(self) -> int:
        return SEARCH_WINDOW_S + self.tracked_s

    @property
    def max_mismatch(self) -> float:
        if not self.tracked_s:
            return MAX_INITIAL_MISMATCH
        return 2 * self.total_mismatch / self.tracked_s + MISMATCH_TOLERANCE


class LoopDetector:
    """Stores the band levels and waveform snippets of a stream's last seconds, and detects when they repeat."""

    def __init__(self) -> None:
        self._elapsed_s = 0
        self._levels = np.zeros((HISTORY_S, FRAMES_PER_SECOND, _BANDS.shape[1]), np.float32)
        self._tails = np.zeros((HISTORY_S - SEARCH_WINDOW_S + 1, SNIPPET_SAMPLES + 2 * MARGIN_SAMPLES), np.float32)
        """The last samples of each second. This and `_levels` are ring buffers."""
        self._candidate: _LoopCandidate | None = None

    def push(self, samples: Floats, levels: Floats) -> int:
        """Add one second and its `compute_band_levels`. Return the duration of a confirmed loop in seconds, or 0."""
        self._levels[self._elapsed_s % HISTORY_S] = levels
        if self._candidate:
            self._track_candidate(self._candidate, samples)
        elif self._elapsed_s % SEARCH_INTERVAL_S == SEARCH_INTERVAL_S - 1:
            self._search_for_candidate()
        self._tails[self._elapsed_s % len(self._tails)] = samples[-self._tails.shape[1] :]
        self._elapsed_s += 1
        if self._candidate and self._candidate.is_confirmed:
            return min(self._candidate.duration_s + self._candidate.lag_frames // FRAMES_PER_SECOND, self._elapsed_s)
        return 0

    def has_short_period(self, samples: Floats) -> bool:
        """Return whether the next second, not yet pushed, repeats with a period too short for the band levels."""
        return bool(_match_waveform(self._get_tail(1)[-SNIPPET_SAMPLES:], samples[-SAMPLE_RATE // 4 :]))

    def _get_tail(self, age_s: int) -> Floats:
        return np.asarray(self._tails[(self._elapsed_s - age_s) % len(self._tails)])

    def _get_level_history(self) -> Floats:
        """Return (bands, frames), oldest first, smoothed so that a period need not be a whole number of frames."""
        oldest_index = (self._elapsed_s + 1) % HISTORY_S
        levels = (
            np.concatenate([self._levels[oldest_index:], self._levels[:oldest_index]])
            .reshape(-1, _BANDS.shape[1])
            .T.copy()
        )
        levels[:, 1:] += levels[:, :-1]
        return levels

    def _search_for_candidate(self) -> None:
        window_frames = SEARCH_WINDOW_S * FRAMES_PER_SECOND
        levels = self._get_level_history()
        levels -= levels[:, -window_frames:].sum(axis=1, keepdims=True) / window_frames
        latest = levels[:, -window_frames:]
        deviations = np.sqrt(np.einsum("bf,bf->b", latest, latest) / window_frames)[:, None]
        weights = 1 / (deviations + 0.1 * deviations.max() + 1e-9)
        correlations = _compute_correlations(levels * weights, window_frames)
        lag = MIN_LAG_FRAMES + int(correlations[MIN_LAG_FRAMES:MAX_LAG_FRAMES].argmax())
        if correlations[lag] > MIN_LEVEL_CORRELATION:
            self._candidate = _LoopCandidate(
                lag, weights, MIN_RHYTHMIC_LOOP_S if _is_rhythmic(correlations, lag) else MIN_LOOP_S
            )

    def _track_candidate(self, candidate: _LoopCandidate, samples: Floats) -> None:
        levels = self._get_level_history() * candidate.weights
        previous_period = levels[:, -FRAMES_PER_SECOND - candidate.lag_frames : -candidate.lag_frames]
        mismatch = float(np.mean((levels[:, -FRAMES_PER_SECOND:] - previous_period) ** 2)) / 2
        if mismatch > candidate.max_mismatch:
            self._candidate = None
            return
        candidate.tracked_s += 1
        candidate.total_mismatch += mismatch
        if not candidate.is_confirmed:
            candidate.match_counts[self._match_previous_period(candidate.lag_frames, samples)] += 1
            is_exact = candidate.match_counts[True] > MIN_MATCHES_PER_MISS * candidate.match_counts[False] + 1
            candidate.is_confirmed = is_exact and candidate.duration_s >= candidate.min_duration_s

    def _match_previous_period(self, lag: int, samples: Floats) -> bool | None:
        """Match this second against the stored tail that lies one period earlier."""
        whole_seconds, end = divmod(lag * HOP_SAMPLES + MARGIN_SAMPLES, SAMPLE_RATE)
        signal = np.concatenate([self._get_tail(1), samples[:end]])[-self._tails.shape[1] :]
        return _match_waveform(self._get_tail(whole_seconds + 1)[-SNIPPET_SAMPLES:], signal)
