"""The airtime report: shares by source, period, kind and genre, and their coverage."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from streamgenre.history.query import MAX_TIMESTAMP, Query, select_source_names
from streamgenre.history.schema import open_transaction
from streamgenre.intervals import Interval
from streamgenre.kinds import NON_AIRTIME_KINDS, NON_MUSIC_CATEGORIES, SPAN_KINDS
from streamgenre.periods import Period, exceeds_period_limit, find_enclosing_period, split_into_periods
from streamgenre.reports.aggregation import GenreSet, PeriodTotals, SpanAggregator, select_time_extent
from streamgenre.times import to_local_datetime

COUNTING_NOTE = (
    "share_once counts each second once: under its segment's first genre, of which a subgenre has a part. share counts"
    " a segment in full toward each of its genres, so those can pass 100%, and share_as_best only toward its first."
    " Shares are of airtime, which leaves out dead air and outages; theirs are of all the time monitored."
)
ROW_GROUPS = ("genre", "total", "kind", "category", "apart")
"""In display order."""
GROUP_BY_KIND = (
    {kind: "kind" for kind in SPAN_KINDS if kind not in NON_AIRTIME_KINDS}
    | dict.fromkeys(NON_MUSIC_CATEGORIES, "category")
    | dict.fromkeys(NON_AIRTIME_KINDS, "apart")
)


class AirtimeRow(msgspec.Struct, gc=False):
    """The duration and share of one genre or kind. The fields are the JSON keys, which docs/history.md describes."""

    group: str
    name: str
    seconds: float
    share: float
    share_as_best: float | None
    seconds_once: float
    share_once: float
    parent: str | None = None
    songs: int | None = None
    causes: dict[str, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


def _build_genre_rows(totals: PeriodTotals) -> list[AirtimeRow]:
    any_rank_s: dict[str, float] = defaultdict(float)
    top_1_s: dict[str, float] = defaultdict(float)
    once_s: dict[str, float] = defaultdict(float)
    song_counts: dict[str, int] = defaultdict(int)
    parents: dict[str, str] = {}
    for genres, seconds in totals.music_s.items():
        top_1_s[genres.names[0]] += seconds
        for genre in genres.names:
            any_rank_s[genre] += seconds
        parents.update(genres.parents)
        for genre in genres.primary_lineage:
            once_s[genre] += seconds
    for genres, count in totals.song_counts.items():
        for genre in genres.primary_lineage:
            song_counts[genre] += int(count)
    airtime_s = totals.airtime_s
    # Scaling and rounding to an integer costs a third as much as round(seconds, 1) and round(share, 4).
    return [
        AirtimeRow(
            "genre",
            genre,
            round(seconds * 10) / 10,
            round(seconds / airtime_s * 1e4) / 1e4,
            round(top_1_s[genre] / airtime_s * 1e4) / 1e4,
            round(once_s[genre] * 10) / 10,
            round(once_s[genre] / airtime_s * 1e4) / 1e4,
            parents.get(genre),
            song_counts[genre],
        )
        for genre, seconds in sorted(any_rank_s.items(), key=lambda item: (-item[1], item[0]))
    ]


def _build_total_row(totals: PeriodTotals, genres: Sequence[str]) -> AirtimeRow:
    """Return the row for the union of `genres`, in which a segment that has several of them counts once."""
    selected_names = set(genres)

    def is_credited(genre_set: GenreSet) -> bool:
        return not selected_names.isdisjoint(genre_set.primary_lineage)

    music_s = totals.music_s.items()
    any_rank_s = sum(seconds for genre_set, seconds in music_s if selected_names.intersection(genre_set.names))
    top_1_s = sum(seconds for genre_set, seconds in music_s if genre_set.names[0] in selected_names)
    once_s = sum(seconds for genre_set, seconds in music_s if is_credited(genre_set))
    return AirtimeRow(
        group="total",
        name=" + ".join(genres),
        seconds=round(float(any_rank_s), 1),
        share=round(any_rank_s / totals.airtime_s, 4),
        share_as_best=round(top_1_s / totals.airtime_s, 4),
        seconds_once=round(float(once_s), 1),
        share_once=round(once_s / totals.airtime_s, 4),
        songs=int(sum(count for genre_set, count in totals.song_counts.items() if is_credited(genre_set))),
    )


def _build_kind_row(totals: PeriodTotals, kind: str) -> AirtimeRow:
    is_non_airtime = kind in NON_AIRTIME_KINDS
    seconds = round(totals.kind_s[kind], 1)
    share = round(totals.kind_s[kind] / (totals.monitored_s if is_non_airtime else totals.airtime_s), 4)
    song_count = int(sum(totals.song_counts.values())) if kind == "music" else None
    causes = {cause: round(cause_s, 1) for cause, cause_s in totals.dead_air_s.items()} if kind == "dead_air" else None
    return AirtimeRow(GROUP_BY_KIND[kind], kind, seconds, share, None, seconds, share, None, song_count, causes)


def _build_all_rows(totals: PeriodTotals) -> list[AirtimeRow]:
    return _build_genre_rows(totals) + [
        _build_kind_row(totals, kind) for kind in GROUP_BY_KIND if kind in totals.kind_s
    ]


@dataclass(frozen=True)
class AirtimeReport:
    """The result of a report query, independent of the output format."""

    query: Query
    by: str
    start: float
    end: float
    periods: list[Period]
    period_totals: dict[str, list[PeriodTotals]]
    """The totals per period, for each source that was monitored in the range."""
    totals: dict[str, PeriodTotals]
    """The totals over the whole range, for every requested source, monitored or not."""
    genres: list[str]
    """The query's genres, in the history's spelling."""

    @property
    def is_filtered(self) -> bool:
        return bool(self.query.genres or self.query.kinds)

    @property
    def monitored_sources(self) -> list[str]:
        return [source for source, total in self.totals.items() if total.monitored_s]

    def select_rows(self, totals: PeriodTotals) -> list[AirtimeRow]:
        """Return the rows that match the genre and kind filters, and the total of several genres.

        The filters affect neither the shares' denominators nor the rows of dead air and outages.
        """
        rows = _build_all_rows(totals)
        if not self.is_filtered:
            return rows
        selected_rows = [row for row in rows if row.group == "genre" and row.name in self.genres]
        if len(self.genres) > 1 and totals.airtime_s:
            selected_rows.append(_build_total_row(totals, self.genres))
        selected_kinds = {*self.query.kinds, *NON_AIRTIME_KINDS}
        return selected_rows + [row for row in rows if row.group != "genre" and row.name in selected_kinds]

    def get_unclipped_duration_s(self, period: Period) -> float:
        """Return the duration that `period` would have if the report's range did not clip it."""
        if period.is_whole:
            return period.duration_s
        whole_period = find_enclosing_period(period.start, self.by, self.query.zone)
        return self.query.day_part.count_seconds(whole_period.start, whole_period.end, self.query.zone)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation."""
        keyed_totals = [
            ({"source": source, "period": period.name}, totals)
            for source, period_totals in self.period_totals.items()
            for period, totals in zip(self.periods, period_totals, strict=True)
        ]
        zone = self.query.zone
        return {
            "counting": COUNTING_NOTE,
            "since": to_local_datetime(self.start, zone).isoformat(timespec="seconds"),
            "until": to_local_datetime(self.end, zone).isoformat(timespec="seconds"),
            "coverage": {source: round(total.coverage, 4) for source, total in self.totals.items()},
            "corrected": {source: round(get_corrected_share(total), 4) for source, total in self.totals.items()},
            "models": sorted({model for total in self.totals.values() for model in total.model_s}),
            "periods": [key | _totals_to_dict(totals) for key, totals in keyed_totals],
            "rows": [key | row.to_dict() for key, totals in keyed_totals for row in self.select_rows(totals)],
        }


def get_corrected_share(totals: PeriodTotals) -> float:
    """Return the share of the monitored time whose labels a user changed."""
    return totals.reviewed_s["corrected"] / totals.monitored_s if "corrected" in totals.reviewed_s else 0.0


def _totals_to_dict(totals: PeriodTotals) -> dict[str, float]:
    return {
        "seconds": round(totals.requested_s, 1),
        "monitored_seconds": round(totals.monitored_s, 1),
        "airtime_seconds": round(totals.airtime_s, 1),
        "coverage": round(totals.coverage, 4),
        "corrected_seconds": round(totals.reviewed_s.get("corrected", 0), 1),
        "confirmed_seconds": round(totals.reviewed_s.get("confirmed", 0), 1),
    }


def _resolve_time_range(database: sqlite3.Connection, query: Query, now: float) -> Interval:
    """Return the report's range.

    Without `since`, it starts at the first span. Without `until`, it ends at `now`, or at the last span if `since` is
    also unset.
    """
    if query.since and query.until < MAX_TIMESTAMP:
        return query.since, query.until
    first, last = select_time_extent(database, query) or (min(now, query.until), max(now, query.since))
    if query.since:
        return query.since, max(now, last)
    return first, query.until if query.until < MAX_TIMESTAMP else last


def build_report(
    state_dir: Path, query: Query, by: str = "total", quota_periods: Sequence[Period] = ()
) -> AirtimeReport:
    """Aggregate the spans that match `query` into periods of the unit `by`, one of PERIOD_UNITS.

    The range is extended to include `quota_periods`, so that a report and its quotas have the same coverage.
    """
    with open_transaction(state_dir) as database:
        start, end = _resolve_time_range(database, query, time.time())
        start = min([start, *(period.start for period in quota_periods)])
        end = max([end, *(period.end for period in quota_periods)])
        period_range = start, end
        if exceeds_period_limit(start, end, by):
            period_range = select_time_extent(database, query) or (end, end)
        periods = split_into_periods(*period_range, by, query.zone, query.day_part)
        aggregator = SpanAggregator(database, periods)
        period_totals = aggregator.aggregate_sources(query.sources)
        sources = sorted({*period_totals, *(query.sources or select_source_names(database))})
    requested_s = query.day_part.count_seconds(start, end, query.zone)
    totals = {source: PeriodTotals.from_parts(period_totals.get(source, ()), requested_s) for source in sources}
    genres = list(dict.fromkeys(map(aggregator.resolve_genre, query.genres)))
    return AirtimeReport(query, by, start, end, periods, period_totals, totals, genres)
