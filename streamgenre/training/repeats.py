"""Detects clips of one recording, so that cross-validation keeps them in one fold."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from streamgenre.arrays import SAMPLE_RATE, Floats, Ints

MAX_FINGERPRINT_S = 120
HASHES_PER_S = 32
MIN_OVERLAP_S = 3
"""Unrelated audio matches by chance in a shorter overlap."""
_HASH_BITS = 16
_FRAME_SAMPLES = 2048
_SMOOTHING_FRAME_COUNT = 8
_BAND_EDGES = np.round(np.geomspace(250, 4000, _HASH_BITS + 2) * _FRAME_SAMPLES / SAMPLE_RATE).astype(int)
_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_ENERGY_FLOOR = 1e-5

CANDIDATE_COUNT = 5
"""The number of nearest neighbours whose fingerprints are compared with each clip's."""
MAX_BIT_ERROR_RATE = 0.2
"""On real music, copies at 32 kbit/s measure up to 0.13, and different tracks at least 0.37."""
MAX_WHITENED_DISTANCE = 0.45
MAX_STANDARDIZED_DISTANCE = 0.3
"""Cosine distances. Either links most pairs of disjoint excerpts of one song, and under 1% of other pairs."""
DIFFERENT_TITLE_FACTOR = 2
"""Multiplies the distance between two plays whose titles differ."""
WHITENING_RIDGE = 0.3


def compute_fingerprint(samples: Floats) -> Ints:
    """Return HASHES_PER_S 16-bit hashes for each second of `samples`, which has at least 1 s. Silence hashes to 0.

    A bit is set if the log energy ratio of two adjacent bands has risen since the previous smoothing interval.
    """
    frames = sliding_window_view(samples, _FRAME_SAMPLES)[:: SAMPLE_RATE // HASHES_PER_S]
    power = np.abs(fft.rfft(frames * _WINDOW)[:, : _BAND_EDGES[-1]]) ** 2
    energies = np.add.reduceat(power, _BAND_EDGES[:-1], axis=1)
    smoothed = sliding_window_view(energies, _SMOOTHING_FRAME_COUNT, axis=0).sum(axis=2)
    ratios = np.diff(np.log(np.maximum(smoothed, _ENERGY_FLOOR)), axis=1)
    bits = ratios[_SMOOTHING_FRAME_COUNT:] > ratios[:-_SMOOTHING_FRAME_COUNT]
    return np.asarray(bits @ (1 << np.arange(_HASH_BITS)), np.uint16)


def _transform_bits(fingerprint: Ints, fft_size: int) -> np.ndarray:
    """Return the spectrum over time of each bit, coded as 1 or -1, and as 0 in silence."""
    bits = fingerprint >> np.arange(_HASH_BITS, dtype=np.uint16)[:, None] & 1
    return np.asarray(fft.rfft((2 * bits.astype(np.float32) - 1) * (fingerprint != 0), fft_size))


def compute_bit_error_rate(first: Ints, second: Ints) -> float:
    """Return the lowest bit error rate of any alignment that covers MIN_OVERLAP_S and half the shorter fingerprint.

    It is 0.5, the rate of independent bits, if there is no such alignment.
    """
    fft_size = fft.next_fast_len(len(first) + len(second), real=True)
    cross_spectrum = (_transform_bits(first, fft_size) * _transform_bits(second, fft_size).conj()).sum(axis=0)
    lags = np.arange(1 - len(second), len(first))
    overlaps = np.minimum(len(first), lags + len(second)) - np.maximum(lags, 0)
    correlations = fft.irfft(cross_spectrum, fft_size)[lags] / (_HASH_BITS * overlaps)
    min_overlap = max(MIN_OVERLAP_S * HASHES_PER_S, min(len(first), len(second)) / 2)
    return float(1 - correlations[overlaps >= min_overlap].max(initial=0)) / 2


def find_copies(fingerprints: Sequence[Ints], vectors: Floats) -> list[tuple[int, int]]:
    """Return the index pairs of clips whose fingerprints match. Only nearest neighbours in `vectors` are compared."""
    if len(vectors) < 2:
        return []
    search = NearestNeighbors(n_neighbors=min(CANDIDATE_COUNT, len(vectors) - 1))
    neighbours = search.fit(StandardScaler().fit_transform(vectors)).kneighbors(return_distance=False)
    candidates = {
        (min(index, other), max(index, other)) for index, row in enumerate(neighbours.tolist()) for other in row
    }
    return [
        (first, second)
        for first, second in sorted(candidates)
        if compute_bit_error_rate(fingerprints[first], fingerprints[second]) <= MAX_BIT_ERROR_RATE
    ]


def _whiten_vectors(vectors: Floats, background: Floats) -> Floats:
    """Decorrelate `vectors` by the covariance of `background`, so that what a genre has in common weighs little."""
    scaler = StandardScaler().fit(background)
    variances, axes = np.linalg.eigh(np.cov(scaler.transform(background), rowvar=False, bias=True))
    return np.asarray(scaler.transform(vectors) @ axes / np.sqrt(variances + WHITENING_RIDGE))


def cluster_plays(vectors: Floats, titles: Sequence[str], background: Floats | None) -> Ints:
    """Return a cluster number for each segment's feature vector, shared by the probable plays of one song.

    `titles` has "" for a segment with no title. `background` holds the vectors of varied music, if the model has them.
    Average linkage keeps a chain of similar songs from becoming one cluster.
    """
    if len(vectors) < 2:
        return np.zeros(len(vectors), int)
    if background is None:
        points, max_distance = StandardScaler().fit_transform(vectors), MAX_STANDARDIZED_DISTANCE
    else:
        points, max_distance = _whiten_vectors(vectors, background.astype(float)), MAX_WHITENED_DISTANCE
    distances = pdist(normalize(points), "sqeuclidean") / 2  # The cosine distance, but defined for a zero vector.
    title_codes = np.where(np.array(titles) == "", np.nan, np.unique(titles, return_inverse=True)[1])
    distances[pdist(title_codes[:, None], "cityblock") > 0] *= DIFFERENT_TITLE_FACTOR
    return np.asarray(fcluster(linkage(distances, "average"), max_distance, "distance"))
