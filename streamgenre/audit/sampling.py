"""Draws an audit's sample: segments in a random order, with probability proportional to duration and sampling rate.

The random keys are permanent, so a larger sample extends a smaller one, audits that overlap share most of their
segments, and drawing again cannot replace an unfavourable sample.
"""

import hashlib
import heapq
import math
import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from streamgenre.audit.clips import read_clipped_spans
from streamgenre.audit.store import Draw, SourceSample, select_source_samples
from streamgenre.audit.targets import Outcome, QuotaTarget
from streamgenre.excerpts.sampling import compute_sampling_key
from streamgenre.history.former_spans import select_former_spans
from streamgenre.history.schema import Span
from streamgenre.history.spans import ROUNDING_TOLERANCE_S
from streamgenre.intervals import Interval, merge_intervals
from streamgenre.kinds import NON_AIRTIME_KINDS
from streamgenre.periods import Period

Scope = tuple[QuotaTarget, Sequence[Period]]
"""A quota's target, and the periods in which it is evaluated."""


class Sample(NamedTuple):
    """The result of `draw_sample`."""

    frames: dict[str, SourceSample]
    draws: list[Draw]
    """In order of key."""
    digest: str
    """Identifies the order of all the segments in the frames, however many were drawn."""


def is_answered(span: Span, targets: Iterable[QuotaTarget]) -> bool:
    """Return whether a user has reviewed `span`, and its labels decide every one of `targets`."""
    return all(target.classify_answer(span) != Outcome.UNKNOWN for target in targets)


def _compute_rates(database: sqlite3.Connection, source: str, scopes: Sequence[Scope]) -> dict[Span, float]:
    """Return the sampling rate of each closed segment of airtime. It minimises the sum of the quotas' variances."""
    variances: dict[Span, float] = defaultdict(float)
    for target, periods in scopes:
        durations_s = {
            span: span.duration_s
            for clips in read_clipped_spans(database, source, periods, include_scores=True)
            for span, _, _ in clips
            if not span.open and (span.model_kind or span.kind) not in NON_AIRTIME_KINDS
        }
        airtime_s = sum(durations_s.values())
        for span in durations_s:
            variances[span] += (target.get_sampling_rate(span) / airtime_s) ** 2
    return {span: math.sqrt(variance) for span, variance in variances.items()}


def _merge_spans(spans: Iterable[Span]) -> list[Interval]:
    return merge_intervals((span.start_time, span.end_time + ROUNDING_TOLERANCE_S) for span in spans)


def _list_key_times(database: sqlite3.Connection, source: str, spans: Sequence[Span]) -> list[float]:
    """Return a distinct time to derive each span's key from: if possible, the one that its excerpt is stored under.

    A re-cut segment thus keeps its position in the order, and the excerpt reserve still favours the drawn ones.
    """
    former_spans = select_former_spans(database, source, (0, math.inf))
    former_start_times = {former.start_time for former in former_spans}
    excerpts = sorted((former.excerpt_time, former.start_time) for former in former_spans)
    key_times = []
    for span in spans:
        index = bisect_left(excerpts, (span.start_time,))
        if index < len(excerpts) and excerpts[index][0] < span.end_time:
            key_times.append(excerpts[index][1])
        else:
            key_times.append(span.start_time + (0.001 if span.start_time in former_start_times else 0))
    return key_times


def _create_draw(span: Span, rate: float, key_time: float, seed: bytes) -> Draw:
    """Return the draw of `span`. Its time is uniform, so after a split each part's probability is proportional."""
    fraction = math.exp(-compute_sampling_key(seed + b"time", span.source, key_time, 1))
    sort_key = compute_sampling_key(seed, span.source, key_time, span.duration_s) / rate
    return Draw(span.source, span.start_time + (0.001 + 0.998 * fraction) * span.duration_s, rate, sort_key)


def _draw_from_source(
    database: sqlite3.Connection, source: str, scopes: Sequence[Scope], seed: bytes
) -> tuple[SourceSample, list[Draw]]:
    """Return the frame of `source`, and a draw for each of its segments."""
    rates = _compute_rates(database, source, scopes)
    targets = [target for target, _ in scopes]
    earlier_samples = select_source_samples(database, source)
    # A review that followed a draw depends on the keys, so leaving it out of the frame would bias the sample.
    reviewed_spans = {
        span
        for span in rates
        if span.is_reviewed
        and is_answered(span, targets)
        and not any(sample.is_in_frame(span) for sample in earlier_samples)
    }
    frame_spans = [span for span in rates if span not in reviewed_spans]
    draws = [
        _create_draw(span, rates[span], key_time, seed)
        for span, key_time in zip(frame_spans, _list_key_times(database, source, frame_spans), strict=True)
    ]
    return SourceSample(_merge_spans(frame_spans), _merge_spans(reviewed_spans)), draws


def draw_sample(database: sqlite3.Connection, scopes: Mapping[str, Sequence[Scope]], seed: bytes, count: int) -> Sample:
    """Draw up to `count` segments from all of `scopes`, which maps each source to the quotas that apply to it."""
    frames = {}
    draws: list[Draw] = []
    digest = hashlib.sha256()
    for source in sorted(scopes):
        frames[source], source_draws = _draw_from_source(database, source, scopes[source], seed)
        digest.update(repr((source, [(draw.time, draw.sort_key) for draw in source_draws])).encode())
        draws = heapq.nsmallest(count, [*draws, *source_draws], key=attrgetter("sort_key"))
    return Sample(frames, draws, digest.hexdigest())
