"""Estimates the true share of a period's monitored time, from the audits that cover it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamgenre.audit.clips import ClippedSpan
from streamgenre.audit.store import Draw, SourceSample
from streamgenre.audit.stratified import Stratum, build_strata, compute_interval, find_draws, select_prefix
from streamgenre.audit.tallies import (
    ShareEstimate,
    Tally,
    add_tallies,
    compute_bounds,
    compute_denominator,
    create_tally,
    intersect_bounds,
    split_seconds,
)
from streamgenre.audit.targets import Outcome, QuotaTarget
from streamgenre.audit.unaudited import UnauditedEstimator
from streamgenre.history.schema import Span
from streamgenre.intervals import Interval
from streamgenre.kinds import NON_AIRTIME_KINDS

MIN_STANDALONE_ANSWER_COUNT = 20
"""From this many answers on, an audit's interval is not narrowed by the model's, whose assumptions may be wrong."""
BOUNDARY_ERROR_S = 4.0
"""The 95% bound on the error in one play's length, which comes from recognition and from absorbed slivers."""


class _AuditedPart(NamedTuple):
    """The part of a period for which one audit is used."""

    sample: SourceSample
    durations_s: dict[Span, float]
    drawn: list[tuple[Draw, Span]]
    effective_count: float
    missing_count: int


def _find_audited_part(target: QuotaTarget, sample: SourceSample, durations_s: Mapping[Span, float]) -> _AuditedPart:
    frame_durations_s = {span: seconds for span, seconds in durations_s.items() if sample.is_in_frame(span)}
    drawn = find_draws(sample, frame_durations_s)
    is_answered = [target.classify_answer(span) != Outcome.UNKNOWN for _, span in drawn]
    length, effective_count = select_prefix(is_answered)
    # The answer for a track also covers later draws, which the user has not reached, let alone passed over.
    own_indexes = (index for index, (_, span) in enumerate(drawn) if is_answered[index] and span.label_origin == "play")
    last_index = max(length, max(own_indexes, default=0))
    return _AuditedPart(
        sample, frame_durations_s, drawn[:length], effective_count, is_answered[:last_index].count(False)
    )


def _assign_audits(
    target: QuotaTarget, clips: Iterable[ClippedSpan], samples: Sequence[SourceSample]
) -> list[_AuditedPart]:
    """Give each closed segment to the audit that has the most answers for each second of its frame."""
    durations_s: dict[Span, float] = defaultdict(float)
    for span, start, end in clips:
        if span.id and (span.model_kind or span.kind) not in NON_AIRTIME_KINDS:
            durations_s[span] += end - start
    parts = []
    while candidates := [part for sample in samples if (part := _find_audited_part(target, sample, durations_s)).drawn]:
        best = max(candidates, key=lambda part: part.effective_count / sum(part.durations_s.values()))
        parts.append(best)
        samples = [part.sample for part in candidates if part is not best]
        durations_s = {span: seconds for span, seconds in durations_s.items() if span not in best.durations_s}
    return parts


def _bound_unaudited_time(
    estimator: UnauditedEstimator, clips: Iterable[ClippedSpan], parts: Sequence[_AuditedPart]
) -> tuple[Tally, Tally]:
    """Return the bounded and the labelled seconds of the clips outside `parts`."""
    reviewed_s = create_tally()
    other_clips = []
    for span, start, end in clips:
        if any(span in part.durations_s for part in parts):
            continue
        if any(part.sample.was_reviewed(span) for part in parts):
            reviewed_s[estimator.target.classify_answer(span)] += end - start
        else:
            other_clips.append((span, start, end))
    other = estimator.estimate_share(other_clips)
    other_s = split_seconds(other.denominator_s, other.lower_bound, other.upper_bound)
    return add_tallies(reviewed_s, other_s), add_tallies(reviewed_s, other.labelled_s)


def _estimate_from_answers(
    estimator: UnauditedEstimator, clips: Sequence[ClippedSpan], parts: Sequence[_AuditedPart]
) -> tuple[Interval, Tally]:
    """Return the interval, and the expected seconds of each Outcome."""
    known_s, expected_s = map(np.array, _bound_unaudited_time(estimator, clips, parts))
    strata: list[Stratum] = []
    for part in parts:
        part_known_s, part_strata = build_strata(estimator.target, part.durations_s, part.drawn)
        known_s += part_known_s
        expected_s += part_known_s + sum(stratum.remaining_s * stratum.proportions for stratum in part_strata)
        strata += part_strata
    return compute_interval(known_s, strata), expected_s.tolist()


def _estimate_with_exact_boundaries(
    estimator: UnauditedEstimator, clips: Sequence[ClippedSpan], samples: Sequence[SourceSample]
) -> ShareEstimate:
    target, estimate = estimator.target, estimator.estimate_share(clips)
    if clips:
        samples = [sample for sample in samples if sample.select_draws(clips[0][0].start_time, clips[-1][0].end_time)]
    parts = _assign_audits(target, clips, samples) if samples else []
    if not parts:
        return estimate
    bounds, expected_s = _estimate_from_answers(estimator, clips, parts)
    audited_count = sum(target.classify_answer(span) != Outcome.UNKNOWN for part in parts for _, span in part.drawn)
    bounds = intersect_bounds(compute_bounds(estimate.reviewed_s), bounds)
    share = estimate.share
    if audited_count < MIN_STANDALONE_ANSWER_COUNT:
        bounds = intersect_bounds(bounds, (estimate.lower_bound, estimate.upper_bound))
    elif answered_s := expected_s[Outcome.MATCH] + expected_s[Outcome.MISMATCH]:
        share = expected_s[Outcome.MATCH] / answered_s
    return estimate._replace(
        share=None if share is None else min(max(share, bounds[0]), bounds[1]),
        lower_bound=bounds[0],
        upper_bound=bounds[1],
        denominator_s=compute_denominator(expected_s),
        audited_count=audited_count,
        missing_count=sum(part.missing_count for part in parts),
    )


def estimate_share(
    estimator: UnauditedEstimator, clips: Sequence[ClippedSpan], samples: Sequence[SourceSample]
) -> ShareEstimate:
    """Return the share of `estimator.target` in `clips`. `samples` are the audits of their source.

    Corrected tracks can settle all of a genre's time, and the errors in their plays' boundaries then decide a bound.
    """
    estimate = _estimate_with_exact_boundaries(estimator, clips, samples)
    outcomes = [estimator.target.classify_answer(span) for span, _, _ in clips if span.label_origin == "track"]
    match_count = outcomes.count(Outcome.MATCH)
    boundary_count = min(match_count, len(clips) - match_count)
    if not (boundary_count and estimate.denominator_s):
        return estimate
    margin = BOUNDARY_ERROR_S * math.sqrt(boundary_count) / estimate.denominator_s
    return estimate._replace(
        lower_bound=max(estimate.lower_bound - margin, 0.0), upper_bound=min(estimate.upper_bound + margin, 1.0)
    )
