"""Computes the features with which a SongBoundaryModel compares the audio on both sides of a position."""

import math

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.contours import LEVEL_COUNT, ONSET_COUNT
from streamgenre.dsp.spectrum import FRAME_SAMPLES
from streamgenre.pipeline.boundaries import (
    MAX_EVIDENCE,
    MAX_PENDING_S,
    MUSIC,
    NOISE,
    SPEECH,
    STEP_S,
    BoundaryContext,
    EmbeddingBuffer,
)

MAX_TRACK_HISTORY_S = 240
"""The audio after a boundary is compared with this much of the track before it."""
MAX_DETAIL_HISTORY_S = 40
"""The same limit for pitch, level and rhythm, whose rows are wider."""
RHYTHM_WINDOW_S = 16
RHYTHM_LAGS = slice(10, 2 * ONSET_COUNT)
"""The lags of the onsets' autocorrelation, in frames."""
LEVEL_SCALE_DB = 6
"""Level differences above this are compressed logarithmically."""
PITCH_BINS = slice(4, 84)
"""125 Hz to 2.6 kHz."""
PITCH_SMOOTHING_BIN_COUNT = 5
_PITCH_COUNT = PITCH_BINS.stop - PITCH_BINS.start
_PITCH, _LEVELS, _ONSETS = (
    slice(_PITCH_COUNT),
    slice(_PITCH_COUNT, _PITCH_COUNT + LEVEL_COUNT),
    slice(_PITCH_COUNT + LEVEL_COUNT, None),
)
_LEVEL_WEIGHTS = np.full(LEVEL_COUNT, 1 / LEVEL_COUNT, np.float32)
DETAIL_WIDTH = _PITCH_COUNT + LEVEL_COUNT + ONSET_COUNT


def _build_peak_filter() -> Floats:
    """Return the (bins, bins) matrix that subtracts a moving average, and leaves the peaks of a log spectrum."""
    bins = np.arange(_PITCH_COUNT)
    is_neighbour = abs(bins[:, None] - bins) <= PITCH_SMOOTHING_BIN_COUNT // 2
    return np.asarray(np.eye(_PITCH_COUNT) - is_neighbour / is_neighbour.sum(axis=0), np.float32)


def _build_chroma_filter() -> Floats:
    """Return the (bins, 12) matrix that folds the bins that resolve semitones into pitch classes."""
    frequencies = np.arange(PITCH_BINS.start, PITCH_BINS.stop)[:, None] * SAMPLE_RATE / FRAME_SAMPLES
    distances = (12 * np.log2(frequencies / 440) - np.arange(12) + 6) % 12 - 6
    weights = np.maximum(1 - abs(distances), 0) * (frequencies > 300) * np.minimum(900 / frequencies, 1)
    return np.asarray(weights - weights.mean(axis=1, keepdims=True), np.float32)


_PEAK_FILTER, _CHROMA_FILTER = _build_peak_filter(), _build_chroma_filter()


def append_details(embeddings: Floats, spectra: Floats, contours: Floats) -> Floats:
    """Append DETAIL_WIDTH columns to each second's embedding: the log magnitudes of PITCH_BINS, then its contours."""
    return np.concatenate([embeddings, np.log(spectra[:, PITCH_BINS] + 1e-3), contours], axis=1, dtype=np.float32)


def _compute_mean(rows: Floats) -> Floats:
    """Return the mean along the first axis. For small arrays, this is three times as fast as `mean`."""
    return np.asarray(np.add.reduce(rows) / len(rows))


def _compute_list_mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _compute_squared_distance(first: Floats, second: Floats) -> float:
    difference = first - second
    return float(difference @ difference)


def _compute_cosine(first: Floats, second: Floats) -> float:
    return float(first @ second) / (float(first @ first) * float(second @ second) + 1e-12) ** 0.5


def _sum_windows(rows: Floats) -> Floats:
    """Return the sum of every STEP_S consecutive rows."""
    return rows[2:] + rows[1:-1] + rows[:-2]


def _compare_embeddings(head: Floats, tail: Floats) -> list[float]:
    """A new section resembles some earlier window of its track, whereas a new track resembles none."""
    head_mean, tail_mean = _compute_mean(head), _compute_mean(tail)
    head_windows, tail_windows = _sum_windows(head - head_mean) / STEP_S, _sum_windows(tail - head_mean) / STEP_S
    head_norms, tail_norms = np.vecdot(head_windows, head_windows), np.vecdot(tail_windows, tail_windows)
    distances = head_norms[:, None] + tail_norms - 2 * head_windows @ tail_windows.T
    to_head, to_tail = distances.min(axis=0), distances.min(axis=1)
    head_steps, tail_steps = head[1:] - head[:-1], tail[1:] - tail[:-1]
    shift = _compute_squared_distance(head_mean, tail_mean)
    direction = (tail_mean - head_mean) / (shift + 1e-6) ** 0.5
    head_projections, tail_projections = head_windows @ direction, tail_windows @ direction
    squared_distances = [
        shift,
        _compute_squared_distance(_compute_mean(head[-12:]), _compute_mean(tail[:12])),
        _compute_squared_distance(head[-1], tail[0]),
        _compute_squared_distance(head[-2], tail[1]),
        to_head.min(),
        to_head.max(),
        _compute_mean(to_head),
        to_head[0],
        to_head[-1],
        _compute_mean(to_tail),
        to_tail[-1],
        distances[-1, 0],
        _compute_mean(head_norms),
        head_norms[-1],
        _compute_mean(tail_norms) - shift,
        np.vdot(head_steps, head_steps) / len(head_steps),
        np.vdot(tail_steps, tail_steps) / len(tail_steps),
        head_mean @ head_mean,
        tail_mean @ tail_mean,
        head_projections @ head_projections / len(head_projections),
        tail_projections @ tail_projections / len(tail_projections) - shift,
        _compute_squared_distance(tail_windows[0] + head_mean, tail_mean),
        distances[:-STEP_S].min() if len(distances) > STEP_S else to_head.min(),
    ]
    return [*np.log(np.array(squared_distances).clip(0) + 0.02).tolist(), _compute_cosine(head_mean, tail_mean)]


def _normalise_rows(rows: Floats) -> Floats:
    return np.asarray(rows / np.sqrt(np.vecdot(rows, rows) + 1e-6)[:, None])


def _compare_pitches(head: Floats, tail: Floats) -> list[float]:
    """A track keeps its key and tuning, and repeats its chords."""
    head, tail = _sum_windows(head) @ _PEAK_FILTER, _sum_windows(tail) @ _PEAK_FILTER
    head_mean, tail_mean = _compute_mean(head), _compute_mean(tail)
    similarities = _normalise_rows(head) @ _normalise_rows(tail).T
    best_similarities = similarities.max(axis=0)
    return [
        _compute_cosine(head_mean, tail_mean),
        _compute_cosine(head_mean @ _CHROMA_FILTER, tail_mean @ _CHROMA_FILTER),
        similarities[-1, 0],
        best_similarities.max(),
        _compute_mean(best_similarities).item(),
        math.log(head_mean @ head_mean + 0.1),
        math.log(tail_mean @ tail_mean + 0.1),
    ]


def _compare_rhythms(head: Floats, tail: Floats) -> list[float]:
    """A track keeps its tempo, which the autocorrelation of its onsets describes, and repeats its patterns."""
    onsets = np.zeros((2, (RHYTHM_WINDOW_S + 2) * ONSET_COUNT), np.float32)
    for row, seconds in zip(onsets, (head[-RHYTHM_WINDOW_S:], tail[:RHYTHM_WINDOW_S]), strict=True):
        row[: seconds.size] = (seconds - _compute_mean(seconds.T)[:, None]).ravel()
    spectra = np.fft.rfft(_normalise_rows(onsets))
    correlations = np.fft.irfft(spectra[[0, 1, 0]] * spectra[[0, 1, 1]].conj())
    head_rhythm, tail_rhythm = correlations[:2, RHYTHM_LAGS]
    return [_compute_cosine(head_rhythm, tail_rhythm), head_rhythm.max(), tail_rhythm.max(), correlations[2].max()]


def _compare_levels(head: Floats, tail: Floats) -> list[float]:
    """A track fades out or decays, and the next one starts at once. Levels are relative to the head's loud seconds."""
    head_db, tail_db = (head @ _LEVEL_WEIGHTS).tolist(), (tail @ _LEVEL_WEIGHTS).tolist()
    sorted_head_db = sorted(head_db)
    reference_db = sorted_head_db[len(head) * 3 // 4]
    transition_db = np.concatenate([head[-2:], tail[:2]]).ravel()
    steps_db = (transition_db[2:] - transition_db[:-2]).tolist()
    levels_db = [
        *head_db[-3:],
        _compute_list_mean(head_db[-6:]),
        _compute_list_mean(head_db[-12:]),
        sorted_head_db[len(head) // 4],
        head[-3:].max(),
        transition_db.min(),
        *tail_db[:3],
        tail[:3].max(),
        tail[1:3].min(),
        max(tail_db),
        _compute_list_mean(tail_db),
        tail_db[-1],
        _compute_list_mean(tail_db[-3:]),
    ]
    differences_db = [
        *(level_db - reference_db for level_db in levels_db),
        max(steps_db),
        min(steps_db),
        _compute_list_mean(head_db) - _compute_list_mean(head.min(axis=1).tolist()),
        _compute_list_mean(tail_db) - _compute_list_mean(tail.min(axis=1).tolist()),
    ]
    return [math.asinh(difference_db / LEVEL_SCALE_DB) for difference_db in differences_db]


class SongHistory:
    """One stream's recent embeddings, details and kind evidence, indexed by stream position."""

    def __init__(self, dimension_count: int) -> None:
        self.embeddings = EmbeddingBuffer(dimension_count, MAX_TRACK_HISTORY_S + MAX_PENDING_S)
        self._details = EmbeddingBuffer(DETAIL_WIDTH, MAX_DETAIL_HISTORY_S + MAX_PENDING_S)
        self._evidence = EmbeddingBuffer(2, MAX_DETAIL_HISTORY_S + MAX_PENDING_S)

    def push(self, row: Floats, audible: bool, evidence: list[float]) -> None:
        """Add one second. `row` is its embedding, followed by its details."""
        self.embeddings.push(row[:-DETAIL_WIDTH] if audible else None)
        self._details.push(row[-DETAIL_WIDTH:])
        self._evidence.push((evidence[SPEECH] - evidence[MUSIC], evidence[NOISE] - evidence[MUSIC]))

    def get_levels(self, start_s: int, end_s: int) -> Floats:
        """Return (seconds, LEVEL_COUNT) in dB."""
        return self._details.get_range(start_s, end_s)[:, _LEVELS]

    def compute_certain_fraction(self, start_s: int, end_s: int) -> float:
        """Return the fraction of the seconds that are certainly speech or noise, and not music."""
        return float(np.mean(self._evidence.get_range(start_s, end_s).max(axis=1) >= MAX_EVIDENCE))

    def compute_nearest_distance(self, start_s: int, position_s: int) -> float:
        """Return the squared distance from the window at `position_s` to the nearest one since `start_s`."""
        head = self.embeddings.get_range(max(start_s, position_s - MAX_TRACK_HISTORY_S), position_s)
        differences = _sum_windows(head) - _sum_windows(self.embeddings.get_range(position_s, position_s + STEP_S))
        return float(np.vecdot(differences, differences).min()) / STEP_S**2

    def extract_features(self, context: BoundaryContext) -> Floats:
        """Return SONG_FEATURE_COUNT features. The head and the tail must each last at least STEP_S."""
        head_start_s, head_end_s, tail_start_s, tail_end_s, is_tail_closed = context
        track_start_s = max(head_start_s, head_end_s - MAX_TRACK_HISTORY_S)
        recent_start_s = max(head_start_s, head_end_s - MAX_DETAIL_HISTORY_S)
        head = self._details.get_range(recent_start_s, head_end_s)
        tail = self._details.get_range(tail_start_s, tail_end_s)
        features = [
            *_compare_embeddings(
                self.embeddings.get_range(track_start_s, head_end_s),
                self.embeddings.get_range(tail_start_s, tail_end_s),
            ),
            *_compare_pitches(head[:, _PITCH], tail[:, _PITCH]),
            *_compare_rhythms(head[:, _ONSETS], tail[:, _ONSETS]),
            *_compare_levels(head[:, _LEVELS], tail[:, _LEVELS]),
            *_compute_mean(self._evidence.get_range(recent_start_s, head_end_s)).tolist(),
            *_compute_mean(self._evidence.get_range(tail_start_s, tail_end_s)).tolist(),
            *np.log([head_end_s - track_start_s, len(tail), 1 + tail_start_s - head_end_s]).tolist(),
            is_tail_closed,
        ]
        return np.array(features, np.float32)
