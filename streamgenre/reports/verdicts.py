"""A quota's result for one source and period: its verdict, the cause, and what would settle it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from streamgenre.audit.tallies import ShareEstimate, compute_share
from streamgenre.audit.targets import Outcome
from streamgenre.intervals import Interval
from streamgenre.periods import Period
from streamgenre.reports.aggregation import PeriodTotals
from streamgenre.text import format_duration
from streamgenre.times import to_local_datetime

if TYPE_CHECKING:  # The settings import NumPy, which would slow the start of `report`.
    from streamgenre.settings.schema import Quota

Verdict = Literal["met", "missed", "too close to call", "not monitored"]
Cause = Literal[
    "decided", "not_monitored", "unmonitored_time", "no_error_rates", "model_errors", "unanswered_items", "small_sample"
]
MAX_LISTED_GAP_COUNT = 3
MIN_ANSWER_COUNT = 30
FIRST_ANSWER_COUNT = 100
TYPICAL_HALF_WIDTH = 0.7
"""An audit's half-width, times the square root of its number of answers."""
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class QuotaResult:
    """The outcome of one quota for one source and period."""

    quota: Quota
    source: str
    period: Period
    totals: PeriodTotals
    """Only its durations by kind and by review are set."""
    estimate: ShareEstimate
    """For the monitored time alone."""
    gaps: list[Interval]
    """The parts of the period that were not monitored, outages included."""
    segment_count: int
    zone: tzinfo | None

    @property
    def seconds(self) -> float:
        return self.estimate.labelled_s[Outcome.MATCH]

    @property
    def labelled_share(self) -> float | None:
        """The share according to the labels, with corrections."""
        return compute_share(self.estimate.labelled_s)

    @property
    def share(self) -> float | None:
        """The best estimate for the monitored time, or None if it has no airtime."""
        return self.estimate.share

    @property
    def audited_count(self) -> int:
        return self.estimate.audited_count

    @cached_property
    def unmonitored_s(self) -> float:
        return sum(end - start for start, end in self.gaps)

    def _allow_for_gaps(self, lower_bound: float, upper_bound: float) -> Interval:
        """Widen bounds for the monitored time to the whole period, whose gaps could have had any label."""
        if not self.gaps:
            return lower_bound, upper_bound
        weight = self.estimate.denominator_s / (self.estimate.denominator_s + self.unmonitored_s)
        return weight * lower_bound, 1 - weight * (1 - upper_bound)

    @cached_property
    def bounds(self) -> Interval:
        """The 95% interval for the true share of the whole period."""
        return self._allow_for_gaps(self.estimate.lower_bound, self.estimate.upper_bound)

    @property
    def lower_bound(self) -> float:
        return self.bounds[0]

    @property
    def upper_bound(self) -> float:
        return self.bounds[1]

    def _compare_with_limits(self, lower_bound: float, upper_bound: float) -> Verdict:
        at_least, at_most = self.quota.share_range
        if upper_bound < at_least - _TOLERANCE or lower_bound > at_most + _TOLERANCE:
            return "missed"
        if lower_bound >= at_least - _TOLERANCE and upper_bound <= at_most + _TOLERANCE:
            return "met"
        return "too close to call"

    @cached_property
    def verdict(self) -> Verdict:
        return self._compare_with_limits(*self.bounds) if self.segment_count else "not monitored"

    @cached_property
    def _margin(self) -> float:
        """The half-width at which the present estimate would give a verdict. 0 if the gaps prevent one."""
        share = self.share or 0.0
        bounds = self._allow_for_gaps(share, share)
        if self._compare_with_limits(*bounds) == "too close to call":
            return 0.0
        limits = [limit for limit in (self.quota.at_least, self.quota.at_most) if limit is not None]
        return min(abs(limit - bound) for limit in limits for bound in bounds)

    @cached_property
    def cause(self) -> Cause:
        if self.verdict != "too close to call":
            return "decided" if self.segment_count else "not_monitored"
        estimate = self.estimate
        monitored_width = estimate.upper_bound - estimate.lower_bound
        gap_width = self._allow_for_gaps(0.0, 0.0)[1]
        is_decided_if_complete = self._compare_with_limits(estimate.lower_bound, estimate.upper_bound) != self.verdict
        if gap_width > 0.1 * monitored_width and (is_decided_if_complete or not self._margin):
            return "unmonitored_time"
        if estimate.missing_count > 0.1 * monitored_width * self.audited_count:
            return "unanswered_items"
        if self.audited_count:
            return "small_sample"
        return "model_errors" if estimate.has_error_rates else "no_error_rates"

    def _compute_sample_size(self) -> float:
        """Return the size at which the half-width is `_margin`. Its square falls as 1 / size - 1 / segment_count."""
        variance = TYPICAL_HALF_WIDTH**2
        if MIN_ANSWER_COUNT <= self.audited_count < self.segment_count:
            half_width = (self.estimate.upper_bound - self.estimate.lower_bound) / 2
            variance = half_width**2 / (1 / self.audited_count - 1 / self.segment_count)
        return 1 / (self._margin**2 / max(variance, _TOLERANCE) + 1 / self.segment_count)

    @cached_property
    def needed_answer_count(self) -> int | None:
        """About how many more audit answers would give a verdict, or None if they are not the next step."""
        if self.cause in ("decided", "not_monitored", "unmonitored_time"):
            return None
        if self.cause == "unanswered_items":
            return self.estimate.missing_count
        total_count = FIRST_ANSWER_COUNT if self.cause == "no_error_rates" else self._compute_sample_size()
        count = max(total_count, MIN_ANSWER_COUNT, 1.2 * self.audited_count) - self.audited_count
        # The margin is itself an estimate, so it justifies no more than tripling the sample.
        count = min(count, 2 * max(self.audited_count, FIRST_ANSWER_COUNT))
        return max(1, min(10 * math.ceil(count / 10), self.segment_count - self.audited_count))

    def _format_gaps(self) -> str:
        longest_gaps = sorted(self.gaps, key=lambda gap: gap[0] - gap[1])[:MAX_LISTED_GAP_COUNT]
        texts = []
        for gap in sorted(longest_gaps):
            start, end = (to_local_datetime(timestamp, self.zone) for timestamp in gap)
            time_format = "%H:%M:%S" if gap[1] - gap[0] < 120 else "%H:%M"
            end_format = time_format if end.date() == start.date() else f"%Y-%m-%d {time_format}"
            texts.append(f"{start:%Y-%m-%d {time_format}} to {end:{end_format}}")
        other_count = len(self.gaps) - len(longest_gaps)
        return ", ".join(texts) + (f", and {other_count} more" if other_count else "")

    def _describe_decision(self) -> str:
        side = "within" if self.verdict == "met" else "beyond"
        if not self.estimate.denominator_s:
            return f"The period has no {self.quota.of}, so the share counts as 0."
        if self.audited_count:
            return f"The whole interval is {side} the limit, by an audit of {_format_answers(self.audited_count)}."
        if self.estimate.has_error_rates and self.upper_bound > self.lower_bound:
            return f"The whole interval is {side} the limit, allowing for the model's measured errors."
        return f"The share is {side} the limit, whatever is in the time that nobody reviewed."

    @property
    def reason(self) -> str:
        """The cause of the verdict and, if it is open, the next step."""
        count = self.needed_answer_count
        match self.cause:
            case "decided":
                return self._describe_decision()
            case "not_monitored":
                return f"Nothing was monitored. Import {self._format_gaps()}."
            case "unmonitored_time":
                duration = format_duration(self.unmonitored_s)
                return f"{duration} was not monitored, and could decide it. Import {self._format_gaps()}."
            case "no_error_rates":
                return f"The model has no error rates for {self.quota.subject}. Audit about {count} excerpts."
            case "model_errors":
                return f"The model's errors could put the share on either side. Audit about {count} excerpts."
            case "unanswered_items":
                return f"Audit excerpts with no answer count against both bounds. Answer the {count} passed over."
        answers = _format_answers(self.audited_count)
        return f"After {answers}, the interval still includes the limit. Answer about {count} more."

    def to_dict(self) -> dict[str, object]:
        return {
            "name": self.quota.name,
            "source": self.source,
            "period": self.period.name,
            "whole": self.period.is_whole,
            "verdict": self.verdict,
            "at_least": self.quota.at_least,
            "at_most": self.quota.at_most,
            "seconds": round(self.seconds, 1),
            "share": None if self.share is None else round(self.share, 4),
            "labelled_share": None if self.labelled_share is None else round(self.labelled_share, 4),
            "lowest": round(self.lower_bound, 4),
            "highest": round(self.upper_bound, 4),
            "coverage": round(self.totals.coverage, 4),
            "corrected_seconds": round(self.totals.reviewed_s.get("corrected", 0), 1),
            "cause": self.cause,
            "reason": self.reason,
            "audited_count": self.audited_count,
            "answers_needed": self.needed_answer_count,
            "gaps": self.gaps,
        }


def _format_answers(count: int) -> str:
    return f"{count} answer{'' if count == 1 else 's'}"
