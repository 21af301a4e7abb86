"""Renders an airtime report as one HTML page with SVG charts."""

import time
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

from streamgenre import __version__
from streamgenre.kinds import NON_AIRTIME_KINDS
from streamgenre.output.colours import HATCHED_KINDS, get_colour
from streamgenre.reports.aggregation import MAX_SONG_S, MIN_SONG_S, PeriodTotals
from streamgenre.reports.airtime import AirtimeReport, AirtimeRow
from streamgenre.reports.quota_tables import VERDICTS_NOTE, NextStep, build_quota_sections, format_verdict_counts
from streamgenre.reports.tables import (
    NOT_MONITORED,
    SHARES_NOTE,
    PeriodLine,
    build_period_lines,
    build_total_line,
    format_coverage,
    format_monitoring_summary,
    format_percent,
    format_report_range,
    format_row_label,
    format_seconds,
    format_unmonitored_sources,
    merge_unmonitored_periods,
    nest_rows,
)
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.text import format_duration
from streamgenre.times import to_local_datetime

CHART_HEIGHT = 1000
"""In SVG user units. Each period is one unit wide."""
OTHER_AIRTIME = "other airtime"
BACKGROUND_COLOURS = {OTHER_AIRTIME: "#e9ecef", NOT_MONITORED: "#aeb5be"}
MAX_ROUNDING_ERROR_S = 2
"""The largest error in a sum of rows, each of which is rounded to 0.1 s."""
MAX_TICK_COUNT = 3
METHOD_PARAGRAPHS = (
    "The audio was cut into segments where its sound changed, and a model gave each its kind and genres. The figures"
    " are therefore model-labelled, except where a user has corrected or confirmed a segment. Segments are cut at the"
    " edges of each period, and one that is still open counts as it stands.",
    SHARES_NOTE,
    f"A song is a music segment of at least {MIN_SONG_S} s, counted where it starts. Segments that share a title"
    f" and last up to {MAX_SONG_S // 60} minutes together are one song.",
    "Bars and charts are drawn to the scale of the clock: a full bar is all the time asked about, and a full column"
    " is one whole period. Airtime fills only the part of it that was monitored and on air.",
    "Weeks begin on Monday. A period marked (part) is cut by the dates above, and only that part of it counts.",
)


class ChartLayer(NamedTuple):
    """The series of one genre or kind in a stacked chart."""

    name: str
    colour: str
    is_hatched: bool
    path: str


def _build_svg_path(bottoms: Sequence[float], tops: Sequence[float]) -> str:
    """Return an SVG path with a rectangle for each run of equal columns."""
    rectangles = []
    left = 0
    for (low, high), run in groupby(
        (round(CHART_HEIGHT * bottom), round(CHART_HEIGHT * top)) for bottom, top in zip(bottoms, tops, strict=True)
    ):
        width = len(list(run))
        if high > low:
            rectangles.append(f"M{left} {CHART_HEIGHT - high}h{width}v{high - low}h-{width}z")
        left += width
    return "".join(rectangles)


def _stack_layers(columns: Sequence[Mapping[str, float]], names: Sequence[str]) -> list[ChartLayer]:
    """Stack the series `names`. An empty series is omitted, unless it is the first."""
    layers = []
    bottoms = [0.0] * len(columns)
    for name in names:
        tops = [bottom + column.get(name, 0) for bottom, column in zip(bottoms, columns, strict=True)]
        fill = BACKGROUND_COLOURS.get(name) or get_colour(name)
        path = _build_svg_path(bottoms, tops)
        if path or name == names[0]:
            layers.append(ChartLayer(name.replace("_", " "), fill, name in (*HATCHED_KINDS, NOT_MONITORED), path))
        bottoms = tops
    return layers


def build_share_layers(chart_rows: Sequence[AirtimeRow], lines: Sequence[PeriodLine]) -> list[ChartLayer]:
    """Stack the time of `chart_rows`, and above it the rest of each period. A full column is one unclipped period."""
    chart_keys = {(row.group, row.name) for row in chart_rows if row.group != "apart"}
    columns = []
    for _, totals, rows, unclipped_s, _ in lines:
        column_s = {row.name: row.seconds_once for row in rows if (row.group, row.name) in chart_keys}
        other_airtime_s = totals.airtime_s - sum(column_s.values())
        column_s[OTHER_AIRTIME] = other_airtime_s if other_airtime_s > MAX_ROUNDING_ERROR_S else 0
        column_s |= {kind: totals.kind_s.get(kind, 0) for kind in NON_AIRTIME_KINDS}
        column_s[NOT_MONITORED] = totals.requested_s - totals.monitored_s
        columns.append({name: seconds / unclipped_s for name, seconds in column_s.items()})
    names = [*(row.name for row in chart_rows), OTHER_AIRTIME, *NON_AIRTIME_KINDS, NOT_MONITORED]
    return _stack_layers(columns, list(dict.fromkeys(names)))


def _build_ticks(report: AirtimeReport) -> list[dict[str, Any]]:
    """Return up to MAX_TICK_COUNT axis labels, each at the left edge of its period."""
    period_count = len(report.periods)
    step = -(-period_count // MAX_TICK_COUNT)
    indexes = [index for index in range(0, period_count, step) if period_count - index >= 0.75 * step]
    return [
        {"left": 100 * index / period_count, "text": report.periods[index].name.replace("T", " ")[:16]}
        for index in indexes
    ]


def _build_charts(
    report: AirtimeReport, total_rows: Sequence[AirtimeRow], lines: Sequence[PeriodLine]
) -> list[tuple[str, list[ChartLayer]]]:
    """Return (title, layers) for one stacked chart, or for one chart per requested row if the query has a filter."""
    if report.is_filtered:
        requested_rows = [row for row in total_rows if row.group != "apart" or row.name in report.query.kinds]
        groups = {f"share of {row.name.replace('_', ' ')}": [row] for row in requested_rows}
    else:
        top_level_rows = [row for row in total_rows if row.group != "apart" and not row.parent]
        groups = {"share of airtime": [row for row in top_level_rows if (row.group, row.name) != ("kind", "music")]}
    return [(title, build_share_layers(chart_rows, lines)) for title, chart_rows in groups.items()]


def _format_shares(report: AirtimeReport, line: PeriodLine) -> str:
    """Return a period's shares as text, such as "rock 60.0% [metal 20.0%], speech 40.0%"."""
    parts: list[str] = []
    rows = line.rows
    if line.totals.kind_s and line.has_too_little_airtime:
        parts.append("too little airtime for shares" if line.totals.airtime_s else "no airtime")
        rows = [row for row in rows if row.group == "apart"]
    for depth, row in nest_rows(rows):
        text = f"{format_row_label(row)} {format_percent(row.share_once)}"
        if report.is_filtered:
            parts.append(f"{text} ({format_seconds(row.seconds_once)})")
        elif row.seconds_once and depth:
            parts[-1] += f" [{text}]"
        elif row.seconds_once and (row.group, row.name) != ("kind", "music"):
            parts.append(text)
    return ", ".join(parts).replace("] [", ", ") or NOT_MONITORED


def _format_song_count(report: AirtimeReport, totals: PeriodTotals) -> str:
    selected_names = set(report.genres)
    counts = [
        count
        for genres, count in totals.song_counts.items()
        if not selected_names or selected_names.intersection(genres.primary_lineage)
    ]
    return f"{sum(counts):.0f}" if totals.kind_s else ""


def _build_section(report: AirtimeReport, source: str) -> dict[str, Any]:
    total_line = build_total_line(report, source)
    total = total_line.totals
    nested_rows = nest_rows(total_line.rows)
    section: dict[str, Any] = {
        "source": source,
        "monitoring": format_monitoring_summary(total),
        "models": _format_models(total),
        "totals": nested_rows,
        "total_line": total_line,
    }
    if report.by != "total":
        lines = build_period_lines(report, source)
        section["charts"] = _build_charts(report, [row for _, row in nested_rows], lines)
        section["periods"] = [
            (
                line.name,
                format_coverage(line.totals),
                format_seconds(line.totals.airtime_s) if line.totals.kind_s else "",
                _format_song_count(report, line.totals),
                _format_shares(report, line),
            )
            for line in merge_unmonitored_periods(lines)
        ]
    return section


def _format_models(total: PeriodTotals) -> str:
    if len(total.model_s) > 1:
        return ", ".join(f"{model} ({format_duration(seconds)})" for model, seconds in total.model_s.items())
    return next(iter(total.model_s), "not recorded")


def render_report_html(
    report: AirtimeReport, quota_results: Sequence[QuotaResult], next_steps: Sequence[NextStep] = ()
) -> str:
    selected_names = [*report.genres, *report.query.kinds]
    now = to_local_datetime(time.time(), report.query.zone)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("streamgenre.reports", "."), autoescape=True)
    return environment.get_template("report.html").render(
        time_range=format_report_range(report),
        selected_names=selected_names,
        unmonitored=format_unmonitored_sources(report),
        quota_sections=build_quota_sections(quota_results, report.query.zone),
        verdict_counts=format_verdict_counts(quota_results),
        next_steps=next_steps,
        sections=[_build_section(report, source) for source in report.monitored_sources],
        by=report.by,
        size=(len(report.periods), CHART_HEIGHT),
        ticks=_build_ticks(report) if report.monitored_sources else [],
        method=[*METHOD_PARAGRAPHS, VERDICTS_NOTE] if quota_results else METHOD_PARAGRAPHS,
        footer=f"Made by streamgenre {__version__} on {now:%Y-%m-%d at %H:%M %Z}.",
        format_row_label=format_row_label,
        format_seconds=format_seconds,
        get_colour=get_colour,
    )
