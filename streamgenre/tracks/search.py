"""Finds the stored audio that a stream's fingerprints match."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from streamgenre.dsp.fingerprint import FLAGS, FRAME_RATE, HASH, KEY_MASK, PITCH_RATIOS, Fingerprints
from streamgenre.tracks.alignment import Match, count_errors, find_extent, fit_line
from streamgenre.tracks.hash_store import HashStore
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.schema import STRIDE
from streamgenre.tracks.spans import Reference, Span

MAX_HIT_ERRORS = 5
_NEIGHBOURS = np.array([[-8, -6, -4, -2], [2, 4, 6, 8]])[:, :, None]
MAX_NEIGHBOUR_ERRORS = 40
"""A hit is a seed if four hashes on either side of it have at most this many errors in their 128 bits."""
DIAGONAL_WIDTH_FRAMES = 16
MAX_DIAGONAL_COUNT = 32
ADDRESSES_PER_SEED = 12
MAX_ALIGNMENTS_PER_TRACK = 4
MAX_ALIGNMENTS_PER_RUN = 16
MIN_SCORE = 85
MAX_TRACK_ERROR_RATE = 0.27
MAX_UNRECOGNIZED_ERROR_RATE = 0.21
MIN_MATCH_S = 3.75
TRACK_SCORE_WEIGHT = 1.5
"""Prefers a track to unrecognized audio that holds another airing of it."""


class Seed(NamedTuple):
    """A query frame whose hash, and the hashes around it, resemble those at `address`."""

    query_frame: int
    variant: int
    address: int

    @property
    def diagonal(self) -> int:
        """The seeds of one alignment share this value."""
        return (STRIDE * self.address - self.query_frame) // DIAGONAL_WIDTH_FRAMES


def find_seeds(store: HashStore, query: Fingerprints, start: int, end: int) -> list[Seed]:
    """Look up the frames `start` to `end`. The seeds of the alignments with the most hits come first."""
    hashes, flags = query[start:end, :, HASH].ravel(), query[start:end, :, FLAGS].ravel()
    weak_bits = flags & KEY_MASK
    lower_bit = weak_bits & -weak_bits
    probes = np.concatenate([hashes, hashes ^ lower_bit, hashes ^ weak_bits ^ lower_bit, hashes ^ weak_bits])
    indexes, addresses = store.find_keys(probes)
    indexes %= max(len(hashes), 1)
    hit_hashes = hashes[indexes]
    is_hit = (count_errors(store.read_hashes(addresses), hit_hashes) <= MAX_HIT_ERRORS) & (hit_hashes != 0)
    addresses = addresses[is_hit]
    if not len(addresses):
        return []
    frames, variants = np.divmod(indexes[is_hit] + start * len(PITCH_RATIOS), len(PITCH_RATIOS))
    neighbours = query[(frames + STRIDE * _NEIGHBOURS).clip(0, len(query) - 1), variants, HASH]
    errors = np.where(neighbours, count_errors(store.read_hashes(addresses + _NEIGHBOURS), neighbours), 16)
    errors = errors.sum(axis=1).min(axis=0)
    order = np.flatnonzero(errors <= MAX_NEIGHBOUR_ERRORS)
    if not len(order):
        return []
    order = order[errors[order].argsort(kind="stable")]
    return _select_seeds(list(map(Seed, frames[order].tolist(), variants[order].tolist(), addresses[order].tolist())))


def _select_seeds(seeds: list[Seed]) -> list[Seed]:
    """Keep the first seed of every few seconds of the most frequent diagonals, which can cross several tracks."""
    diagonals: defaultdict[int, list[Seed]] = defaultdict(list)
    for seed in seeds:
        diagonals[seed.diagonal].append(seed)
    selected: dict[tuple[int, int], Seed] = {}
    for diagonal in sorted(diagonals, key=lambda key: -len(diagonals[key]))[:MAX_DIAGONAL_COUNT]:
        for seed in diagonals[diagonal]:
            selected.setdefault((diagonal, seed.address // ADDRESSES_PER_SEED), seed)
    return list(selected.values())


def _read_reference(index: TrackIndex, span: Span, frame: int, query_length: int) -> Reference:
    """Read a whole track, or the unrecognized audio within `query_length` frames of `frame`."""
    bounds = () if span.track_id > 0 else (frame - query_length, frame + query_length)
    return index.spans.read_reference(span.track_id, index.spans.get_track_spans(span.track_id, *bounds) or [span])


def _is_explained(seed: Seed, track_id: int, frame: int, match: Match) -> bool:
    """Return whether aligning `seed` would only find `match` again, or a repetition inside the same track."""
    if match.track_id != track_id or not match.start <= seed.query_frame < match.end:
        return False
    is_whole = track_id > 0 and match.last - match.first > 0.9 * len(match.reference.frames)
    return is_whole or abs(match.line.to_reference_frame(seed.query_frame) - frame) <= STRIDE


def _is_acceptable(match: Match) -> bool:
    max_error_rate = MAX_TRACK_ERROR_RATE if match.track_id > 0 else MAX_UNRECOGNIZED_ERROR_RATE
    return match.score >= MIN_SCORE and match.error_rate <= max_error_rate and match.duration_s >= MIN_MATCH_S


def align_seeds(index: TrackIndex, query: Fingerprints, seeds: list[Seed], tracks_only: bool = False) -> list[Match]:
    """Return the acceptable matches through `seeds`, best first. They may overlap."""
    matches: list[Match] = []
    tried_diagonals: defaultdict[int, list[int]] = defaultdict(list)
    span = None
    for seed in seeds:
        if not span or not span.address <= seed.address < span.address + span.length:
            span = index.spans.find_span(seed.address)
        if not span or (tracks_only and span.track_id < 0):
            continue
        frame, tried = span.get_frame(seed.address), tried_diagonals[span.track_id]
        if span.track_id > 0:
            is_exhausted = len(tried) >= MAX_ALIGNMENTS_PER_TRACK or tried.count(seed.diagonal) >= 2
        else:
            is_exhausted = len(tried) >= MAX_ALIGNMENTS_PER_RUN
        if is_exhausted or any(_is_explained(seed, span.track_id, frame, match) for match in matches):
            continue
        tried.append(seed.diagonal)
        reference = _read_reference(index, span, frame, len(query))
        line = fit_line(query, reference, seed.query_frame, frame, seed.variant)
        if line and (match := find_extent(query, reference, line, frame)):
            matches.append(match)
    return sorted(
        filter(_is_acceptable, matches),
        key=lambda match: -match.score * (TRACK_SCORE_WEIGHT if match.track_id > 0 else 1),
    )


def select_disjoint(matches: list[Match]) -> list[Match]:
    """Drop each match that substantially overlaps an earlier one in `matches`. Return the rest in stream order."""
    selected: list[Match] = []
    for match in matches:
        max_overlap = max(1.5 * FRAME_RATE, (match.end - match.start) / 4)
        if all(min(match.end, other.end) - max(match.start, other.start) <= max_overlap for other in selected):
            selected.append(match)
    return sorted(selected, key=lambda match: match.start)
