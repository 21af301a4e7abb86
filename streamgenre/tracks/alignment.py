"""Aligns a stream's fingerprints with a reference, and finds the extent over which they agree."""

from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Floats, Ints
from streamgenre.dsp.fingerprint import FRAME_RATE, HASH, Fingerprints, Hashes
from streamgenre.tracks.records import MAX_SHORT_S
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from streamgenre.tracks.spans import Reference

BIT_COUNT = 32
MAX_AGREEING_ERRORS = 11
"""A hash with fewer bit errors than this is evidence for a match. Unrelated hashes have 16 on average."""
MIN_SEED_SCORE = 60
_SHIFTS = np.array([0, -1, 1])[:, None, None]
_SEARCH_STAGES = [
    (radius_s * FRAME_RATE, step * np.array(sorted(range(-count, count + 1), key=abs))[:, None])
    for radius_s, step, count in ((6, 0.006, 6), (24, 0.0015, 4), (96, 0.0004, 3), (3600, 0.0001, 3))
]
"""Each stage's radius around the seed in frames, and its corrections to the slope. The first covers 3.6%."""
MAX_DRAWDOWN = 45
MAX_SONG_DRAWDOWN = 300
"""A match ends where the score has fallen by this much, which takes 2 s of unrelated audio, or 15 s in a song."""
MAX_HOLE_FRAMES = 2 * FRAME_RATE
MAX_MASKED_S = 40
MAX_MASKED_ERRORS = 14.3
"""A match extends to the reference's edge over this much audio with this many mean errors, as under talk or a fade."""
MIN_MASKED_SCORE = 64
"""The evidence that masked audio needs if it ends short of the edge."""


class Line(NamedTuple):
    """Maps the reference frame f to the query frame `intercept + slope * f` of one pitch variant."""

    intercept: float
    slope: float
    variant: int

    def to_query_frames(self, reference_frames: Ints) -> Ints:
        return np.rint(self.intercept + self.slope * reference_frames).astype(np.intp)

    def to_reference_frame(self, query_frame: float) -> int:
        return round((query_frame - self.intercept) / self.slope)


class Match(NamedTuple):
    """The query frames `start` to `end` are the hashes `first` to `last`, inclusive, of `reference`."""

    reference: Reference
    line: Line
    first: int
    last: int
    start: int
    end: int
    score: float
    error_rate: float
    """The fraction of bits that differ, excluding masked edges."""
    context_error_rate: float
    """The same for the few seconds before or after the match, whichever is lower. Unrelated audio gives 0.5."""

    @property
    def track_id(self) -> int:
        return self.reference.track_id

    @property
    def duration_s(self) -> float:
        return (self.end - self.start) / FRAME_RATE

    @property
    def reference_start(self) -> int:
        return int(self.reference.frames[self.first])

    @property
    def reference_end(self) -> int:
        return int(self.reference.frames[self.last]) + STRIDE


def count_errors(hashes: Hashes, other_hashes: Hashes) -> Ints:
    return np.asarray(np.bitwise_count(hashes ^ other_hashes))


def _score_hashes(hashes: Hashes, reference_hashes: Hashes) -> Ints:
    errors = np.minimum(count_errors(hashes, reference_hashes), MAX_AGREEING_ERRORS)
    return np.asarray((MAX_AGREEING_ERRORS - errors).sum(axis=-1))


def fit_line(query: Fingerprints, reference: Reference, query_frame: int, frame: int, variant: int) -> Line | None:
    """Fit a line through a seed, the pair of `query_frame` and `frame`. Return None if its surroundings differ."""
    deltas = reference.frames - frame
    is_usable = (deltas >= -query_frame) & (deltas < len(query) - query_frame) & (reference.hashes != 0)
    deltas, hashes = deltas[is_usable], reference.hashes[is_usable]
    slope = 1.0
    for stage, (radius, corrections) in enumerate(_SEARCH_STAGES):
        first, end = deltas.searchsorted([-radius, radius])
        frames = np.rint((slope + corrections) * deltas[first:end]).astype(np.intp) + (query_frame + _SHIFTS)
        scores = _score_hashes(query[:, variant, HASH].take(frames, mode="clip"), hashes[first:end])
        shift_index, slope_index = divmod(int(scores.argmax()), len(corrections))
        query_frame += int(_SHIFTS[shift_index, 0, 0])
        slope += float(corrections[slope_index, 0])
        if stage == 0:
            if scores[shift_index, slope_index] < MIN_SEED_SCORE:
                return None
            variants = query.take(frames[shift_index, slope_index], axis=0, mode="clip")[:, :, HASH].T
            variant = int(_score_hashes(variants, hashes[first:end]).argmax())
        if end - first == len(deltas):
            break
    return Line(query_frame - slope * frame, slope, variant)


def _count_agreeing(gains: Floats, max_drawdown: float) -> int:
    """Return the length of the prefix with the highest sum, looking no further than a fall of `max_drawdown`."""
    totals = np.concatenate([[0], gains.cumsum()])
    falls = np.flatnonzero(np.maximum.accumulate(totals) - totals > max_drawdown)
    return int(totals[: falls[0] if len(falls) else None].argmax())


def _count_masked(errors: Floats) -> int:
    """Return how many of the hashes between a match and the reference's edge belong to the match. NaN is blank."""
    if len(errors) > MAX_MASKED_S * HASH_RATE:
        return 0
    compared = errors[~np.isnan(errors)]
    if len(compared) <= HASH_RATE // 2:
        return len(errors) if len(errors) <= 5 * HASH_RATE else 0
    excess = np.nan_to_num(MAX_MASKED_ERRORS - errors)
    count = int(excess.cumsum().argmax()) + 1
    if len(errors) - count <= 2 * HASH_RATE and excess.sum() > 0:
        return len(errors)
    return count if excess[:count].sum() > MIN_MASKED_SCORE else 0


def _get_error_rate(errors: Floats, min_count: int = 1) -> float:
    compared = errors[~np.isnan(errors)]
    return float(compared.sum()) / len(compared) / BIT_COUNT if len(compared) >= min_count else 0.5


def find_extent(query: Fingerprints, reference: Reference, line: Line, seed_frame: int) -> Match | None:
    """Return the match along `line` around the reference frame `seed_frame`."""
    query_frames = line.to_query_frames(reference.frames)
    low, high = map(int, query_frames.searchsorted([0, len(query)]))
    hashes, frames = reference.hashes[low:high], reference.frames[low:high]
    query_hashes = query[query_frames[low:high], line.variant, HASH]
    errors = np.where((hashes == 0) | (query_hashes == 0), np.nan, count_errors(hashes, query_hashes))
    gains = np.where(np.isnan(errors), -1.0, MAX_AGREEING_ERRORS - errors)
    is_track = reference.track_id > 0
    is_song = is_track and len(reference.frames) > MAX_SHORT_S * HASH_RATE
    max_drawdown = MAX_SONG_DRAWDOWN if is_song else MAX_DRAWDOWN
    if not is_track:
        holes = np.flatnonzero(np.diff(frames) > MAX_HOLE_FRAMES)
        gains[holes] = gains[holes + 1] = -2 * max_drawdown
    seed = int(frames.searchsorted(seed_frame))
    first = seed - _count_agreeing(gains[:seed][::-1], max_drawdown)
    end = seed + _count_agreeing(gains[seed:], max_drawdown)
    if end == first:
        return None
    score, error_rate = float(gains[first:end].sum()), _get_error_rate(errors[first:end])
    context_length = 6 * HASH_RATE
    contexts = errors[:first][::-1][2:context_length], errors[end:][2:context_length]
    context_error_rate = min(_get_error_rate(context, 3 * HASH_RATE) for context in contexts)
    if is_track:
        first, end = first - _count_masked(errors[:first][::-1]), end + _count_masked(errors[end:])
    first, last = low + first, low + end - 1
    start, end = int(query_frames[first]), min(int(query_frames[last]) + STRIDE, len(query))
    return Match(reference, line, first, last, start, end, score, error_rate, context_error_rate)
