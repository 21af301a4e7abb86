"""Durations by outcome, and the shares and bounds that they imply."""

from operator import add
from typing import NamedTuple

from streamgenre.intervals import Interval

Tally = list[float]
"""Seconds, indexed by Outcome."""


class ShareEstimate(NamedTuple):
    """A share of the monitored time, with its 95% interval."""

    share: float | None
    """None if the denominator is empty."""
    lower_bound: float
    upper_bound: float
    denominator_s: float
    labelled_s: Tally
    """According to the labels, with corrections."""
    reviewed_s: Tally
    """According to reviews alone. All other time is UNKNOWN."""
    has_error_rates: bool
    """Whether error rates cover most of the airtime."""
    audited_count: int = 0
    missing_count: int = 0
    """The draws that were skipped or passed over, before the last answer."""


def create_tally() -> Tally:
    return [0.0, 0.0, 0.0, 0.0]


def add_tallies(first: Tally, second: Tally) -> Tally:
    return list(map(add, first, second))


def compute_denominator(tally: Tally) -> float:
    match_s, mismatch_s, unknown_s, _ = tally
    return match_s + mismatch_s + unknown_s


def compute_share(tally: Tally) -> float | None:
    total_s = compute_denominator(tally)
    return tally[0] / total_s if total_s else None


def compute_bounds(tally: Tally) -> Interval:
    """Return the share if none, and if all, of the UNKNOWN time matches."""
    match_s, _, unknown_s, _ = tally
    total_s = compute_denominator(tally)
    return (match_s / total_s, (match_s + unknown_s) / total_s) if total_s else (0.0, 0.0)


def split_seconds(seconds: float, lower_bound: float, upper_bound: float) -> Tally:
    """Return the tally of `seconds` for which `compute_bounds` gives these bounds."""
    return [lower_bound * seconds, (1 - upper_bound) * seconds, (upper_bound - lower_bound) * seconds, 0.0]


def intersect_bounds(preferred: Interval, other: Interval) -> Interval:
    """Return the intersection, or `preferred` if there is none."""
    lower_bound, upper_bound = max(preferred[0], other[0]), min(preferred[1], other[1])
    return (lower_bound, upper_bound) if lower_bound <= upper_bound else preferred
