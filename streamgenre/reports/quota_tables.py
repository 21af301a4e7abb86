"""Formats quota results for the terminal, the HTML report and the page: each verdict with its cause and next step."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import tzinfo
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from streamgenre.reports.airtime import get_corrected_share
from streamgenre.reports.tables import format_coverage, format_non_airtime, format_percent, format_time_range
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.times import parse_zone

if TYPE_CHECKING:
    from streamgenre.settings.schema import Quota

VerdictStyle = Literal["met", "missed", "open"]
VERDICTS_NOTE = (
    "A quota's interval is a 95% interval for the true share. It allows for the model's measured errors, which the"
    " answers of an audit replace, and for unmonitored time and outages, which could have been anything. A verdict is"
    " given only if the whole interval is on one side of the limit. A quota's share includes the audit's estimate,"
    " whereas the airtime tables go by the labels alone."
)


class VerdictRow(NamedTuple):
    cells: list[str]
    style: VerdictStyle
    reason: str


class QuotaSection(NamedTuple):
    """One quota's results."""

    title: str
    time_range: str
    """The time that the quota counts, whose days, hours and zone may differ from the report's."""
    header: list[str]
    rows: list[VerdictRow]


class NextStep(NamedTuple):
    instruction: str
    command: str


def get_verdict_style(result: QuotaResult) -> VerdictStyle:
    return result.verdict if result.verdict in ("met", "missed") else "open"


def format_share(result: QuotaResult) -> str:
    if result.share is None or result.totals.has_too_little_airtime(result.totals.requested_s):
        return "-"
    return format_percent(round(result.share, 4))


def format_interval(result: QuotaResult) -> str:
    return "-" if result.share is None else f"{result.lower_bound:.1%}-{result.upper_bound:.1%}"


def format_quota_terms(quota: Quota) -> str:
    return f"{quota.description} in each {quota.per}"


def format_reason(result: QuotaResult) -> str:
    """Return the verdict's reason, followed by what its coverage and period do not show."""
    sentences = [result.reason]
    if non_airtime := format_non_airtime(result.totals):
        sentences.append(f"The coverage includes {non_airtime}.")
    if not result.period.is_whole:
        sentences.append(f"Only a part of this {result.quota.per} is in the range.")
    return " ".join(sentences)


def _build_row(result: QuotaResult) -> VerdictRow:
    cells = [
        result.source,
        result.period.label,
        result.verdict,
        format_share(result),
        format_interval(result),
        str(result.audited_count),
        format_coverage(result.totals),
        format_percent(get_corrected_share(result.totals)),
    ]
    return VerdictRow(cells, get_verdict_style(result), format_reason(result))


def build_quota_sections(quota_results: Sequence[QuotaResult], default_zone: tzinfo | None) -> list[QuotaSection]:
    sections = []
    for quota, group in groupby(quota_results, key=lambda result: result.quota):
        results = list(group)
        start, end = min(result.period.start for result in results), max(result.period.end for result in results)
        sections.append(
            QuotaSection(
                title=f"Quota for {quota.name}: {format_quota_terms(quota)}",
                time_range=format_time_range(start, end, parse_zone(quota.tz) or default_zone, quota.day_part),
                header=["source", quota.per, "verdict", "share", "interval", "answers", "coverage", "corrected"],
                rows=list(map(_build_row, results)),
            )
        )
    return sections


def format_verdict_counts(quota_results: Sequence[QuotaResult]) -> str:
    """Return text such as "Verdicts: 1 missed, 2 met.", with the missed ones first."""
    counts = Counter(sorted((result.verdict for result in quota_results), key=lambda verdict: verdict != "missed"))
    return f"Verdicts: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}."


def _suggest_item_count(quota_results: Sequence[QuotaResult]) -> int:
    """Return the total size of an audit that would have the answers that the most demanding quota needs."""
    counts: Counter[str] = Counter()
    for result in quota_results:
        counts[result.quota.name] += result.audited_count + (result.needed_answer_count or 0)
    return max(counts.values())


def build_next_steps(
    quota_results: Sequence[QuotaResult], settings_options: Sequence[str], range_options: Sequence[str]
) -> list[NextStep]:
    """Return the commands that would settle the open verdicts.

    `settings_options` select the settings file and the history, and `range_options` the report's sources and range.
    """
    from streamgenre.reports.audits import MAX_ITEM_COUNT  # It imports NumPy.

    def make_step(instruction: str, command: str, *arguments: str) -> NextStep:
        return NextStep(instruction, shlex.join(["streamgenre", command, *settings_options, *arguments]))

    steps = []
    if any(result.cause in ("not_monitored", "unmonitored_time") for result in quota_results):
        instruction = "Import recordings of the missing time, all of which --format json lists under gaps"
        steps.append(make_step(instruction, "import", "--tz", "LOGGER_ZONE", "SOURCE", "DIRECTORY"))
    if any(result.needed_answer_count for result in quota_results):
        item_count = min(_suggest_item_count(quota_results), MAX_ITEM_COUNT)
        steps.append(make_step("Draw the excerpts", "audit", *range_options, "--count", str(item_count)))
        steps.append(make_step("Start the daemon unless it is running, and answer them under Audit on its page", "run"))
    return steps
