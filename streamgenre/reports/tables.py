"""Formats an airtime report as sentences, text tables and CSV rows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import msgspec

from streamgenre.kinds import NON_AIRTIME_KINDS
from streamgenre.output.tables import TextTable
from streamgenre.periods import DayPart
from streamgenre.reports.aggregation import PeriodTotals
from streamgenre.reports.airtime import GROUP_BY_KIND, ROW_GROUPS, AirtimeReport, AirtimeRow, get_corrected_share
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.text import format_duration
from streamgenre.times import to_local_datetime

NOT_MONITORED = "not monitored"
SHARES_NOTE = (
    "Shares are of airtime, and count each second once, under its segment's first genre. A subgenre's time is part of"
    " its parent's. 'In any place' also counts the segments that name a genre after another. Dead air and outages are"
    " not airtime, and their shares are of all the time monitored. Coverage is the share of the time asked about that"
    " was monitored. A share is shown as - if there were only a few seconds of airtime."
)
_QUOTA_CSV_COLUMNS = (
    *("verdict", "at_least", "at_most", "lowest", "highest"),
    *("audited_count", "answers_needed", "cause", "reason"),
)
REPORT_CSV_HEADER = (
    *("source", "period", "group", "name", "seconds", "share", "share_as_best"),
    *("seconds_once", "share_once", "parent", "songs", "causes", "coverage", "corrected"),
    *_QUOTA_CSV_COLUMNS,
)

_format_duration_cached = lru_cache(1 << 14)(format_duration)


def format_seconds(seconds: float) -> str:
    """Format `seconds` as a duration, without rounding a positive one to 0:00."""
    return "<0:01" if 0 < seconds <= 0.5 else _format_duration_cached(round(seconds))


@lru_cache(1 << 14)
def format_percent(share: float) -> str:
    """Format `share` to one decimal, without rounding a positive share to 0% or a partial one to 100%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1:
        return "99.9%"
    return f"{share:.1%}"


def format_coverage(totals: PeriodTotals) -> str:
    """Format the coverage, treating a shortfall from millisecond rounding as 100%."""
    return format_percent(
        1 if totals.monitored_s and math.isclose(totals.coverage, 1, abs_tol=1e-5) else totals.coverage
    )


def format_zone(zone: tzinfo | None, *timestamps: float) -> str:
    """Return the zone's name with its UTC offsets at `timestamps`, such as "Europe/Paris (UTC+01:00)"."""
    local_times = [to_local_datetime(timestamp, zone) for timestamp in timestamps]
    offsets = " and ".join(
        dict.fromkeys(f"UTC{local_time.isoformat(timespec='seconds')[19:]}" for local_time in local_times)
    )
    name = str(zone) if zone else "/".join(dict.fromkeys(local_time.tzname() or "" for local_time in local_times))
    return name if name.startswith("UTC") else f"{name} ({offsets})"


def format_time_range(start: float, end: float, zone: tzinfo | None, day_part: DayPart) -> str:
    start_text, end_text = (f"{to_local_datetime(timestamp, zone):%Y-%m-%d %H:%M}" for timestamp in (start, end))
    text = f"From {start_text} to {end_text}, {format_zone(zone, start, end)}"
    return f"{text}." if day_part.is_unrestricted else f"{text}; only {day_part}."


def format_report_range(report: AirtimeReport) -> str:
    return format_time_range(report.start, report.end, report.query.zone, report.query.day_part)


def format_non_airtime(totals: PeriodTotals) -> str:
    """Return text such as "10:00 of dead air and 20:00 of outage", or "" if there is neither."""
    kinds = (kind for kind in NON_AIRTIME_KINDS if totals.kind_s.get(kind))
    return " and ".join(f"{format_seconds(totals.kind_s[kind])} of {kind.replace('_', ' ')}" for kind in kinds)


def format_monitoring_summary(totals: PeriodTotals) -> str:
    """Describe the coverage, the monitored time that is not airtime, and how much a user corrected or confirmed."""
    monitored, requested = format_seconds(totals.monitored_s), format_seconds(totals.requested_s)
    text = f"Coverage {format_coverage(totals)}: {monitored} monitored of {requested}."
    if non_airtime := format_non_airtime(totals):
        text += f" That includes {non_airtime}, which leaves {format_seconds(totals.airtime_s)} of airtime."
    for action, seconds in sorted(totals.reviewed_s.items(), reverse=True):
        text += f" A user has {action} {format_duration(seconds)} ({format_percent(seconds / totals.monitored_s)})."
    return text if totals.reviewed_s else f"{text} Nothing was corrected."


def format_unmonitored_sources(report: AirtimeReport) -> str:
    """List the sources that have no span in the range, or return "" if there are none."""
    names = [source for source, total in report.totals.items() if not total.monitored_s]
    return f"Not monitored in this time (coverage 0%): {', '.join(names)}." if names else ""


def select_rows_with_zeros(report: AirtimeReport, totals: PeriodTotals) -> list[AirtimeRow]:
    """Return the selected rows, plus a zero row for each requested genre or kind absent from the monitored time."""
    rows = report.select_rows(totals)
    if totals.airtime_s:
        played_genres = {row.name for row in rows if row.group == "genre"}
        rows += [
            AirtimeRow("genre", name, 0.0, 0.0, 0.0, 0.0, 0.0, songs=0)
            for name in report.genres
            if name not in played_genres
        ]
    for kind in report.query.kinds:
        if kind not in totals.kind_s and (totals.monitored_s if kind in NON_AIRTIME_KINDS else totals.airtime_s):
            rows.append(AirtimeRow(GROUP_BY_KIND[kind], kind, 0.0, 0.0, None, 0.0, 0.0))
    return sorted(rows, key=lambda row: ROW_GROUPS.index(row.group)) if report.is_filtered else rows


def nest_rows(rows: Sequence[AirtimeRow]) -> list[tuple[int, AirtimeRow]]:
    """Return (depth, row) pairs: the genres by descending time, each followed by its subgenres, then the kinds."""
    genres = sorted((row for row in rows if row.group == "genre"), key=lambda row: -row.seconds_once)
    names = {row.name for row in genres}
    children = defaultdict(list)
    for row in genres:
        children[row.parent if row.parent in names else None].append(row)

    def iter_descendants(parent: str | None, depth: int) -> Iterator[tuple[int, AirtimeRow]]:
        for row in children[parent]:
            yield depth, row
            if row.name in children:
                yield from iter_descendants(row.name, depth + 1)

    return [*iter_descendants(None, 0), *((0, row) for row in rows if row.group != "genre")]


def format_row_label(row: AirtimeRow) -> str:
    if row.group == "genre":
        return row.name
    if row.group == "total":
        return f"total of {row.name}"
    name = "all music" if row.name == "music" else row.name.replace("_", " ")
    if row.causes:
        name += f" ({', '.join(f'{cause} {format_duration(seconds)}' for cause, seconds in row.causes.items())})"
    return name


class PeriodLine(NamedTuple):
    """A table entry: one monitored period, or a run of unmonitored periods."""

    name: str
    totals: PeriodTotals
    rows: list[AirtimeRow]
    unclipped_s: float
    """The period's duration before it was clipped to the report's range."""
    has_too_little_airtime: bool

    def format_share(self, row: AirtimeRow, share: float) -> str:
        """Format `share`, which belongs to `row`. A share of too little airtime is withheld."""
        return "-" if self.has_too_little_airtime and row.group != "apart" else format_percent(share)


def _build_line(report: AirtimeReport, name: str, totals: PeriodTotals, unclipped_s: float) -> PeriodLine:
    rows = select_rows_with_zeros(report, totals)
    return PeriodLine(name, totals, rows, unclipped_s, totals.has_too_little_airtime(unclipped_s))


def build_total_line(report: AirtimeReport, source: str) -> PeriodLine:
    return _build_line(report, "total", report.totals[source], report.totals[source].requested_s)


def build_period_lines(report: AirtimeReport, source: str) -> list[PeriodLine]:
    return [
        _build_line(report, period.label, totals, report.get_unclipped_duration_s(period))
        for period, totals in zip(report.periods, report.period_totals[source], strict=True)
    ]


def merge_unmonitored_periods(lines: Sequence[PeriodLine]) -> Iterator[PeriodLine]:
    for is_monitored, group in groupby(lines, key=lambda line: bool(line.totals.kind_s)):
        run = list(group)
        if is_monitored or len(run) == 1:
            yield from run
        else:
            requested_s = sum(line.totals.requested_s for line in run)
            yield PeriodLine(f"{run[0].name} and {len(run) - 1} more", PeriodTotals(requested_s), [], requested_s, True)


def _format_cells(line: PeriodLine) -> list[list[str]]:
    cells = [
        [
            "  " * depth + format_row_label(row),
            format_seconds(row.seconds_once),
            line.format_share(row, row.share_once),
            "" if row.songs is None else str(row.songs),
            line.format_share(row, row.share) if row.group in ("genre", "total") else "",
        ]
        for depth, row in nest_rows(line.rows)
    ]
    return cells or [[NOT_MONITORED, "", "", "", ""]]


def build_source_table(report: AirtimeReport, source: str) -> TextTable:
    total = build_total_line(report, source)
    title = f"{source}. {format_monitoring_summary(total.totals)}"
    header = ["name", "time", "share", "songs", "in any place"]
    if report.by == "total":
        return TextTable(title, header, _format_cells(total))
    rows = []
    for line in [*merge_unmonitored_periods(build_period_lines(report, source)), total]:
        coverage = format_coverage(line.totals)
        rows += [[line.name, coverage, *cells] for cells in _format_cells(line)]
    return TextTable(title, [report.by, "coverage", *header], rows)


def iter_csv_rows(report: AirtimeReport, quota_results: Sequence[QuotaResult]) -> Iterator[tuple[object, ...]]:
    """Yield rows for REPORT_CSV_HEADER. A period without other rows gets one in the group `coverage`."""
    empty_quota_cells = [None] * len(_QUOTA_CSV_COLUMNS)
    for source, total in report.totals.items():
        period_totals = [("total", total)]
        if report.by != "total" and source in report.period_totals:
            period_totals = list(
                zip((period.name for period in report.periods), report.period_totals[source], strict=True)
            )
        for period, totals in period_totals:
            coverage = round(totals.coverage, 4)
            corrected_share = round(get_corrected_share(totals), 4)
            seconds = round(totals.monitored_s, 1)
            rows = select_rows_with_zeros(report, totals) or [
                AirtimeRow("coverage", "monitored", seconds, coverage, None, seconds, coverage)
            ]
            for *values, causes in map(msgspec.structs.astuple, rows):
                causes_text = causes and "|".join(f"{cause}={seconds}" for cause, seconds in causes.items())
                yield source, period, *values, causes_text, coverage, corrected_share, *empty_quota_cells
    for result in quota_results:
        fields = result.to_dict() | {"group": "quota", "corrected": round(get_corrected_share(result.totals), 4)}
        fields |= {"seconds_once": fields["seconds"], "share_once": fields["share"]}
        yield tuple(map(fields.get, REPORT_CSV_HEADER))
