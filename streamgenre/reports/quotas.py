"""Evaluates airtime quotas per source and period."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

from streamgenre.audit.clips import ClippedSpan, read_clipped_spans
from streamgenre.audit.store import select_source_samples
from streamgenre.audit.targets import QuotaTarget
from streamgenre.errors import ConfigError
from streamgenre.genres import find_label, format_suggestion
from streamgenre.history.genres import select_genre_parents, select_model_genres
from streamgenre.history.query import (
    MAX_TIMESTAMP,
    Query,
    read_genre_parents,
    select_source_names,
    validate_query_names,
)
from streamgenre.history.schema import REVIEWED_ORIGINS, open_transaction
from streamgenre.intervals import Interval, subtract_intervals
from streamgenre.kinds import SPAN_KINDS
from streamgenre.periods import Period, find_enclosing_period, split_into_periods
from streamgenre.reports.aggregation import PeriodTotals, select_time_extent
from streamgenre.reports.verdicts import QuotaResult as QuotaResult
from streamgenre.times import parse_zone

if TYPE_CHECKING:  # The settings import NumPy, which would slow the start of `report`.
    from streamgenre.settings.schema import Config, Quota

MIN_ELAPSED_SHARE = 0.05
"""A period's risk is not assessed until this share has elapsed, since its first few songs are a poor sample."""
MIN_GAP_S = 0.01
"""A shorter gap results from rounding."""


def _sum_clips(period: Period, clips: Sequence[ClippedSpan]) -> tuple[PeriodTotals, list[Interval], int]:
    """Return the durations by kind and by review, the intervals that no segment covers, and the segment count."""
    totals = PeriodTotals(period.duration_s)
    covered: list[Interval] = []
    run_start = run_end = -1.0
    segment_count = 0
    for span, start, end in clips:
        totals.kind_s[span.kind] += end - start
        if span.label_origin in REVIEWED_ORIGINS:
            totals.reviewed_s["corrected" if span.is_relabelled else "confirmed"] += end - start
        if span.kind != "outage":
            segment_count += 1
            if start - run_end >= MIN_GAP_S:
                covered.append((run_start, run_end))
                run_start = start
            run_end = end
    covered.append((run_start, run_end))
    gaps = [gap for interval in period.intervals for gap in subtract_intervals(*interval, covered)]
    return totals, [(start, end) for start, end in gaps if end - start >= MIN_GAP_S or not segment_count], segment_count


def _evaluate_quota(
    database: sqlite3.Connection, quota: Quota, periods: list[Period], sources: Iterable[str], zone: tzinfo | None
) -> Iterator[QuotaResult]:
    # These import NumPy, which a report without quotas does not need.
    from streamgenre.audit.model_bounds import select_calibrators
    from streamgenre.audit.shares import estimate_share
    from streamgenre.audit.unaudited import UnauditedEstimator

    target = QuotaTarget(quota, select_genre_parents(database))
    estimator = UnauditedEstimator(target, select_calibrators(database, target))
    for source in sources:
        samples = select_source_samples(database, source)
        for period, clips in zip(
            periods, read_clipped_spans(database, source, periods, include_scores=bool(samples)), strict=True
        ):
            totals, gaps, segment_count = _sum_clips(period, clips)
            estimate = estimate_share(estimator, clips, samples)
            yield QuotaResult(quota, source, period, totals, estimate, gaps, segment_count, zone)


def _resolve_time_range(
    database: sqlite3.Connection, quota: Quota, query: Query, zone: tzinfo | None
) -> tuple[float, float]:
    """Return the query's range. A missing bound extends to the whole first or last period with spans, up to now."""
    now = time.time()
    first, last = select_time_extent(database, query) or (min(now, query.until), now)
    start = query.since or find_enclosing_period(first, quota.per, zone).start
    if query.until < MAX_TIMESTAMP:
        return start, query.until
    end = max(now, last)
    return start, end if query.since else min(end, find_enclosing_period(last - 1, quota.per, zone).end)


def _select_active_sources(database: sqlite3.Connection, start: float, end: float) -> list[str]:
    """Return the sources that have a span between `start` and `end`."""

    def has_span(source: str) -> bool:
        condition, parameters = Query((source,), since=start, until=end).build_where_clause(database)
        return (
            database.execute(f"SELECT 1 FROM closed_spans WHERE {condition} LIMIT 1", parameters).fetchone() is not None
        )

    condition, parameters = Query(since=start, until=end).build_where_clause(database)
    open_sources = [
        source for (source,) in database.execute(f"SELECT source FROM open_spans WHERE {condition}", parameters)
    ]
    return [*open_sources, *filter(has_span, select_source_names(database))]


def resolve_quota_scope(
    database: sqlite3.Connection, quota: Quota, query: Query, expected_sources: Sequence[str] = ()
) -> tuple[list[Period], list[str]]:
    """Return the periods of `quota` within the query's range, and those of its sources that the query allows.

    A quota without `sources` applies to every source monitored in the range, and to `expected_sources`.
    """
    zone = parse_zone(quota.tz) or query.zone
    sources = quota.sources or query.sources
    start, end = _resolve_time_range(database, quota, Query(sources, since=query.since, until=query.until), zone)
    periods = split_into_periods(start, end, quota.per, zone, quota.day_part)
    if sources or not periods:
        return periods, [source for source in dict.fromkeys(sources) if not query.sources or source in query.sources]
    active_sources = _select_active_sources(database, periods[0].intervals[0][0], periods[-1].intervals[-1][1])
    return periods, sorted({*active_sources, *expected_sources}) or select_source_names(database)


def evaluate_quotas(
    state_dir: Path, quotas: Iterable[Quota], query: Query, expected_sources: Sequence[str] = ()
) -> list[QuotaResult]:
    """Evaluate each quota for each of the sources and periods that `resolve_quota_scope` returns."""
    results: list[QuotaResult] = []
    with open_transaction(state_dir) as database:
        for quota in quotas:
            periods, sources = resolve_quota_scope(database, quota, query, expected_sources)
            results += _evaluate_quota(database, quota, periods, sources, parse_zone(quota.tz) or query.zone)
    return results


def find_misspelt_genres(quota: Quota, known_genres: Sequence[str]) -> list[str]:
    """Return the unknown genres of `quota` that resemble a known genre or are kinds. Any other can be audited."""
    return [
        genre
        for genre in quota.genres
        if not find_label(genre, known_genres)
        and (format_suggestion(genre, known_genres) or genre.lower() in SPAN_KINDS)
    ]


def validate_quotas(state_dir: Path, config: Config) -> None:
    """Raise ConfigError for a misspelt genre, or for a source that is in neither `config.sources` nor the history."""
    configured_sources = {source.name for source in config.sources}
    known_genres = list(read_genre_parents(state_dir))
    for quota in config.quotas:
        sources = tuple(source for source in quota.sources if source not in configured_sources)
        try:
            validate_query_names(state_dir, Query(sources, tuple(find_misspelt_genres(quota, known_genres))))
        except ConfigError as error:
            raise ConfigError(f"quota {quota.name!r}: {error}") from None


def evaluate_configured_quotas(state_dir: Path, config: Config, query: Query) -> list[QuotaResult]:
    """Validate the names in `config.quotas`, and evaluate the quotas."""
    validate_quotas(state_dir, config)
    return evaluate_quotas(state_dir, config.quotas, query, [source.name for source in config.sources if source.name])


def assess_quota_risks(
    state_dir: Path, quota: Quota, sources: Sequence[str], now: float, min_airtime_s: float
) -> dict[str, str | None]:
    """Map each source to the reason that it risks missing `quota` in the period containing `now`, or to None.

    The result is empty until MIN_ELAPSED_SHARE of the period has elapsed. A source is omitted until its airtime reaches
    that duration or `min_airtime_s`, whichever is less. If no model predicts the quota's labels, only an audit
    measures its share, so a source is also omitted unless its verdict is settled or it has been audited.
    """
    zone = parse_zone(quota.tz)
    current_period = find_enclosing_period(now, quota.per, zone)
    elapsed_periods = split_into_periods(current_period.start, now, quota.per, zone, quota.day_part)
    min_elapsed_s = MIN_ELAPSED_SHARE * quota.day_part.count_seconds(current_period.start, current_period.end, zone)
    if not (sources and elapsed_periods) or elapsed_periods[0].duration_s < min_elapsed_s:
        return {}
    with open_transaction(state_dir) as database:
        results = list(_evaluate_quota(database, quota, elapsed_periods, sources, zone))
        model_genres = select_model_genres(database)
    if quota.category or not all(find_label(genre, model_genres) for genre in quota.genres):
        results = [result for result in results if result.audited_count or result.cause == "decided"]
    at_least, at_most = quota.share_range
    risks: dict[str, str | None] = {}
    for result in results:
        if result.share is not None and result.totals.airtime_s >= min(min_elapsed_s, min_airtime_s):
            reason = f"{result.share:.1%} so far in {current_period.name}, where the quota is {quota.description}"
            risks[result.source] = None if at_least <= result.share <= at_most else reason
    return risks
