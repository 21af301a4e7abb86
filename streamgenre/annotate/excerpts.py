"""Selects a track's excerpts, and the order in which each listener plays them."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from streamgenre.arrays import Floats

EXCERPT_S = 30
MAX_EXCERPT_COUNT = 4
MAX_CANDIDATE_COUNT = 600
MIN_DISTANCE_RATIO = 0.5
"""A third or fourth excerpt's distance from the others must exceed this fraction of that between the first two."""


@dataclass(frozen=True)
class Excerpt:
    """The interval of a track that listeners vote on. `start` and `end` are in seconds."""

    id: int
    track: str
    """The path relative to the track directory, as of the last scan."""
    start: int
    end: int
    content_digest: str | None = None
    """The hash of the track's audio. None in a file migrated from schema 1, until the track is scanned."""


def select_contrasting_intervals(embeddings: Floats, weights: Floats) -> list[tuple[int, int]]:
    """Return the start and end, in seconds, of two to four non-overlapping excerpts that differ most in timbre.

    `embeddings` has shape (seconds, dimensions). `weights` has shape (seconds,) and is 0 for a silent second.
    A track too short for two excerpts gives one, from its middle.
    """
    duration_s = len(embeddings)
    if duration_s < 2 * EXCERPT_S:
        start = max(duration_s - EXCERPT_S, 0) // 2
        return [(start, min(start + EXCERPT_S, duration_s))]
    starts = np.unique(np.linspace(0, duration_s - EXCERPT_S, MAX_CANDIDATE_COUNT).astype(int))
    weighted_rows = np.c_[embeddings, np.ones(duration_s)] * weights[:, None]
    cumulative_sums = np.cumsum(np.pad(weighted_rows, ((1, 0), (0, 0))), axis=0)
    window_sums = cumulative_sums[starts + EXCERPT_S] - cumulative_sums[starts]
    audible_s = window_sums[:, -1]
    means = window_sums[:, :-1] / np.maximum(audible_s, 1)[:, None]
    audible_ratios = audible_s / EXCERPT_S
    # Penalize silence, which contrasts strongly but has no genre.
    distances = cdist(means, means) * np.outer(audible_ratios, audible_ratios) ** 4
    distances[np.abs(starts[:, None] - starts) < EXCERPT_S] = -1
    selected_indices = [int(index) for index in np.unravel_index(distances.argmax(), distances.shape)]
    while len(selected_indices) < MAX_EXCERPT_COUNT:
        nearest_distances = distances[selected_indices].min(axis=0)
        if nearest_distances.max() <= MIN_DISTANCE_RATIO * distances.max():
            break
        selected_indices.append(int(nearest_distances.argmax()))
    return [(start, start + EXCERPT_S) for start in sorted(starts[selected_indices].tolist())]


def shuffle_for_listener(excerpts: Sequence[Excerpt], listener: str) -> list[Excerpt]:
    """Shuffle `excerpts` with `listener` as the seed, spreading each track's excerpts evenly over the list."""
    excerpts_by_track = defaultdict(list)
    for excerpt in random.Random(listener).sample(sorted(excerpts, key=lambda excerpt: excerpt.id), len(excerpts)):
        excerpts_by_track[excerpt.track].append(excerpt)
    tracks_by_excerpt_count = defaultdict(list)
    for track_excerpts in excerpts_by_track.values():
        tracks_by_excerpt_count[len(track_excerpts)].append(track_excerpts)
    positions = {
        excerpt: (excerpt_index + (track_index + 0.5) / len(tracks)) / excerpt_count
        for excerpt_count, tracks in tracks_by_excerpt_count.items()
        for track_index, track_excerpts in enumerate(tracks)
        for excerpt_index, excerpt in enumerate(track_excerpts)
    }
    return sorted(positions, key=positions.__getitem__)
