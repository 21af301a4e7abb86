"""Estimates a share from an audit's answers, by post-stratification on the model's scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.audit.store import Draw, SourceSample
from streamgenre.audit.targets import Outcome, QuotaTarget
from streamgenre.history.schema import Span
from streamgenre.intervals import Interval

TAIL_PROBABILITY = 0.025
SIMULATION_COUNT = 4000
PSEUDO_COUNT = 0.55
"""The adverse answers that each bound assumes, over all strata. 1 gives Clopper and Pearson's interval in one."""
SMALL_SAMPLE_COUNT = 15
"""A sample of up to this size has one more such answer, since its strata are coarse. It fades in larger samples."""
MIN_STRATUM_DRAW_COUNT = 5
PREFIX_PENALTY = 3.0
"""Twice the factor that would minimise the interval's width, so that a lucky run of answers is rarely selected."""


@dataclass
class Stratum:
    """The segments that were not drawn, and the draws that represent them."""

    remaining_s: float = 0.0
    remaining_squares: float = 0.0
    """The sum of the squared durations of the remaining segments."""
    draws: list[tuple[Outcome, float]] = field(default_factory=list)
    """The outcome and the sampling weight of each draw."""

    def merge(self, other: "Stratum") -> None:
        self.remaining_s += other.remaining_s
        self.remaining_squares += other.remaining_squares
        self.draws += other.draws

    @property
    def proportions(self) -> Floats:
        """The weighted share of each Outcome among the draws."""
        outcomes, weights = zip(*self.draws, strict=True)
        return np.bincount(outcomes, weights, len(Outcome)) / sum(weights)

    @property
    def effective_draw_count(self) -> float:
        """Kish's effective sample size."""
        return sum(weight for _, weight in self.draws) ** 2 / sum(weight**2 for _, weight in self.draws)


def find_draws(sample: SourceSample, spans: Iterable[Span]) -> list[tuple[Draw, Span]]:
    """Return those of `spans` that contain a draw of `sample`, in order of key."""
    drawn = []
    for span in spans:
        if draws := sample.select_draws(span.start_time, span.end_time):
            drawn.append((min(draws, key=attrgetter("sort_key")), span))
    return sorted(drawn, key=lambda pair: pair[0].sort_key)


def select_prefix(is_answered: Sequence[bool]) -> tuple[int, float]:
    """Return how many of the draws to use, and the size of a fully answered sample that would be as precise.

    Any prefix of the random order is a random sample. Unanswered draws within it count against both bounds.
    """
    best_length, best_cost = 0, math.inf
    missing_count = 0
    for length, has_answer in enumerate(is_answered, 1):
        missing_count += not has_answer
        cost = missing_count / length + PREFIX_PENALTY / math.sqrt(length)
        if has_answer and cost < best_cost:
            best_length, best_cost = length, cost
    return best_length, (PREFIX_PENALTY / best_cost) ** 2


def _merge_small_strata(strata: Mapping[int, Stratum]) -> list[Stratum]:
    """Merge adjacent strata until each has MIN_STRATUM_DRAW_COUNT draws. One draw is enough for stratum 0."""
    merged: list[Stratum] = []
    current = Stratum()
    for index in sorted(strata):
        current.merge(strata[index])
        if len(current.draws) >= (MIN_STRATUM_DRAW_COUNT if index else 1):
            merged.append(current)
            current = Stratum()
    if merged and len(current.draws) < 2:
        merged[-1].merge(current)
        return merged
    return [*merged, current]


def build_strata(
    target: QuotaTarget, durations_s: Mapping[Span, float], drawn: Sequence[tuple[Draw, Span]]
) -> tuple[Floats, list[Stratum]]:
    """Return the seconds of each Outcome that need no estimate, and the strata of the rest of `durations_s`.

    `drawn` is a prefix of the result of `find_draws`. Answers outside it are ignored, since they are not random.
    """
    known_s = np.zeros(len(Outcome))
    draws = {span: draw for draw, span in drawn}
    max_key = drawn[-1][0].sort_key
    strata: dict[str | None, dict[int, Stratum]] = defaultdict(lambda: defaultdict(Stratum))
    for span, seconds in durations_s.items():
        stratum = strata[span.model][target.get_stratum(span)]
        if draw := draws.get(span):
            outcome = target.classify_answer(span)
            known_s[outcome] += seconds
            # The odds against drawing the segment are the number of remaining ones that it represents.
            stratum.draws.append((outcome, seconds / math.expm1(min(max_key * draw.rate * span.duration_s, 50))))
        else:
            stratum.remaining_s += seconds
            stratum.remaining_squares += seconds**2
    merged = [stratum for model_strata in strata.values() for stratum in _merge_small_strata(model_strata)]
    known_s[Outcome.UNKNOWN] += sum(stratum.remaining_s for stratum in merged if not stratum.draws)
    return known_s, [stratum for stratum in merged if stratum.draws and stratum.remaining_s]


def _simulate_shares(known_s: Floats, strata: Sequence[Stratum], assumed_outcome: Outcome) -> Floats:
    """Return shares drawn from the Dirichlet posteriors of `strata`, with all that is unknown as `assumed_outcome`."""
    rng = np.random.default_rng(0)
    totals_s = np.tile(known_s, (SIMULATION_COUNT, 1))
    total_s_per_draw = sum(stratum.remaining_s / stratum.effective_draw_count for stratum in strata)
    pseudo_count = PSEUDO_COUNT + SMALL_SAMPLE_COUNT / max(SMALL_SAMPLE_COUNT, sum(len(item.draws) for item in strata))
    for stratum in strata:
        draw_count = stratum.effective_draw_count
        counts = draw_count * stratum.proportions
        counts[Outcome.UNKNOWN] += pseudo_count * stratum.remaining_s / draw_count / total_s_per_draw
        # A few remaining segments vary more than the posterior of their mean does.
        remaining_count = stratum.remaining_s**2 / stratum.remaining_squares
        weights = rng.gamma(counts * remaining_count / (remaining_count + draw_count), size=totals_s.shape)
        totals_s += stratum.remaining_s * weights / weights.sum(axis=1, keepdims=True)
    totals_s[:, assumed_outcome] += totals_s[:, Outcome.UNKNOWN]
    denominators_s = totals_s[:, Outcome.MATCH] + totals_s[:, Outcome.MISMATCH]
    return np.asarray(totals_s[:, Outcome.MATCH] / denominators_s.clip(1e-9))


def compute_interval(known_s: Floats, strata: Sequence[Stratum]) -> Interval:
    """Return the 95% interval for the share of MATCH in `known_s` and `strata` together."""
    lower_bound = np.quantile(_simulate_shares(known_s, strata, Outcome.MISMATCH), TAIL_PROBABILITY)
    upper_bound = np.quantile(_simulate_shares(known_s, strata, Outcome.MATCH), 1 - TAIL_PROBABILITY)
    return float(lower_bound), float(upper_bound)
