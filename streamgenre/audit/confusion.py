"""Simulates stations, and the shares that a model would report for them, from the model's confusion matrices."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.model.error_rates import ConfusionCounts

STATION_COUNT = 16_000
ROW_SAMPLE_COUNT = 4000
"""The stations share this many random versions of each row of the confusion matrix, which are slow to draw."""
POOLED_CLIP_COUNT = 6.0
"""How many clips of all the collections together are added to one collection's row."""
MAX_CONCENTRATION = 20.0
"""A row of a confusion matrix varies between stations at least as much as a sample of this many clips."""
UNSEEN_ERROR_RATE = 0.02
UNSEEN_CLIP_COUNT = 2.0
"""Errors that no collection has shown are assumed at this rate, or in this many clips if that is more."""
SINGLE_COLLECTION_CONCENTRATION = 8.0
SINGLE_COLLECTION_ERROR_RATE = 0.3
"""One collection shows no variation between collections, so more is assumed. Both fade with further collections."""
FORMAT_CONCENTRATIONS = (0.03, 10.0)
"""The range of the Dirichlet concentration of a station's mix. At the low end, most play one class alone."""
MIN_NEIGHBOUR_WEIGHT = 0.02
ERROR_SCALES = (0.3, 1.15)
"""The range of a station's errors relative to the measured ones, some of which are errors of the true labels."""


def collect_rows(counts: ConfusionCounts, get_class: Callable[[str], int], class_count: int) -> dict[int, Floats]:
    """Return each true class's clip counts, as (collections, predicted classes)."""
    rows: dict[int, dict[str, Floats]] = defaultdict(lambda: defaultdict(lambda: np.zeros(class_count)))
    for collection, matrix in counts.items():
        for true_label, row in matrix.items():
            for predicted_label, clip_count in row.items():
                rows[get_class(true_label)][collection][get_class(predicted_label)] += clip_count
    return {true_class: np.array(list(class_rows.values())) for true_class, class_rows in rows.items()}


def _draw_dirichlet(concentrations: Floats, rng: np.random.Generator) -> Floats:
    """Draw one distribution for each row of `concentrations`, which may have zeros."""
    weights = rng.gamma(concentrations) + 1e-100 * concentrations
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _draw_confusion_rows(rows: Floats, true_class: int, collection_count: int, rng: np.random.Generator) -> Floats:
    """Return how each station's `true_class` is predicted, as (stations, classes).

    A station resembles one of the collections in `rows`, chosen at random.
    """
    clip_counts = rows.sum(axis=1, keepdims=True)
    pooled_count = min(POOLED_CLIP_COUNT, rows.sum())
    means = (rows + pooled_count * rows.sum(axis=0) / rows.sum()) / (clip_counts + pooled_count)
    unseen_rate = max(
        UNSEEN_ERROR_RATE,
        SINGLE_COLLECTION_ERROR_RATE / collection_count**2,
        UNSEEN_CLIP_COUNT / (rows.sum() + UNSEEN_CLIP_COUNT),
    )
    means = (1 - unseen_rate) * means + unseen_rate / rows.shape[1]
    max_concentration = min(rows.sum(), MAX_CONCENTRATION, SINGLE_COLLECTION_CONCENTRATION * collection_count)
    concentrations = means * np.minimum(clip_counts + pooled_count, max_concentration)
    weights = np.sqrt(clip_counts[:, 0])
    rates = _draw_dirichlet(concentrations[rng.choice(len(rows), ROW_SAMPLE_COUNT, p=weights / weights.sum())], rng)
    error_rates = (1 - rates[:, true_class]).clip(1e-9)
    scales = np.minimum(rng.uniform(*ERROR_SCALES, ROW_SAMPLE_COUNT), 1 / error_rates)
    rates *= scales[:, None]
    rates[:, true_class] = (1 - scales * error_rates).clip(0)
    return np.asarray(rates[rng.integers(ROW_SAMPLE_COUNT, size=STATION_COUNT)])


def draw_predictions(
    shares: Floats, rows: dict[int, Floats], collection_count: int, rng: np.random.Generator
) -> Floats:
    """Return the shares that the model predicts for stations with the true `shares`. Both are (stations, classes)."""
    return np.asarray(
        sum(shares[:, [index]] * _draw_confusion_rows(rows[index], index, collection_count, rng) for index in rows)
    )


def draw_formats(weights: Floats, rng: np.random.Generator) -> Floats:
    """Return each station's shares, as (stations, classes): from one class alone to a mix. `weights` is their mean."""
    low, high = np.log(FORMAT_CONCENTRATIONS)
    concentrations = np.exp(rng.uniform(low, high, (STATION_COUNT, 1)))
    return _draw_dirichlet(concentrations * weights / weights.sum(), rng)


def weigh_neighbours(rows: dict[int, Floats], class_count: int) -> Floats:
    """Return a weight for each class but 0, which is higher the more often the class is predicted as class 0."""
    weights = np.zeros(class_count)
    for index in rows.keys() - {0}:
        weights[index] = MIN_NEIGHBOUR_WEIGHT + rows[index][:, 0].sum() / rows[index].sum()
    return weights


def draw_shares(zero_probability: float, one_probability: float, rng: np.random.Generator) -> Floats:
    """Return a share for each station, as (stations, 1). It is uniform unless it is exactly 0 or 1."""
    uniform_probability = 1 - zero_probability - one_probability
    return ((rng.random((STATION_COUNT, 1)) - zero_probability) / uniform_probability).clip(0, 1)
