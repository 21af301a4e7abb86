"""`streamgenre report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgenre.cli.console import print_error
from streamgenre.cli.options import PATH_TYPE, format_option
from streamgenre.cli.queries import NO_MATCHES_MESSAGE, encode_json_line, print_csv, query_options
from streamgenre.errors import ConfigError
from streamgenre.files import resolve_state_dir
from streamgenre.history.query import Query, validate_query_names
from streamgenre.output.tables import TextTable, format_table, print_table
from streamgenre.periods import PERIOD_UNITS
from streamgenre.reports.airtime import AirtimeReport, build_report
from streamgenre.reports.quota_tables import (
    VERDICTS_NOTE,
    NextStep,
    QuotaSection,
    build_next_steps,
    build_quota_sections,
    format_verdict_counts,
)
from streamgenre.reports.quotas import evaluate_configured_quotas
from streamgenre.reports.tables import (
    REPORT_CSV_HEADER,
    SHARES_NOTE,
    build_source_table,
    format_report_range,
    format_unmonitored_sources,
    iter_csv_rows,
)
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.text import to_printable

if TYPE_CHECKING:
    from streamgenre.settings import Config

EXIT_QUOTA_MISSED = 3
EXIT_QUOTA_UNDECIDED = 4
"""Exit statuses 1 and 2 mean an error and a usage error, as for every command."""
MISSED_MARKER = "  <-- MISSED"
VERDICT_COLOURS = {"met": "green", "missed": "red", "open": None}


def _read_settings(path: Path) -> "Config":
    from streamgenre.settings import read_settings

    return read_settings(path)


def _print_quota_section(section: QuotaSection) -> None:
    """Print each result with its reason below it. A missed one is marked, for terminals and files without colour."""
    table = TextTable(section.title, section.header, [row.cells for row in section.rows])
    header, rule, *lines = format_table(table).split("\n")
    click.secho(to_printable(section.title), bold=True)
    print(section.time_range, header, rule, sep="\n")
    for line, row in zip(lines, section.rows, strict=True):
        is_missed = row.style == "missed"
        click.secho(line + MISSED_MARKER * is_missed, fg=VERDICT_COLOURS[row.style], bold=is_missed)
        print(f"    {to_printable(row.reason)}")
    print()


def _print_tables(report: AirtimeReport, quota_results: Sequence[QuotaResult], next_steps: Sequence[NextStep]) -> None:
    print(format_report_range(report), end="\n\n")
    for source in report.monitored_sources:
        print_table(build_source_table(report, source))
    if unmonitored := format_unmonitored_sources(report):
        print(to_printable(unmonitored))
    print(SHARES_NOTE if report.monitored_sources else NO_MATCHES_MESSAGE)
    if not quota_results:
        return
    print()
    for section in build_quota_sections(quota_results, report.query.zone):
        _print_quota_section(section)
    print(VERDICTS_NOTE, end="\n\n")
    click.secho(format_verdict_counts(quota_results), bold=True)
    for step in next_steps:
        print(f"{step.instruction}:\n    {to_printable(step.command)}")


def _format_options(**values: object) -> list[str]:
    """Return the command-line arguments for those of `values` that are set."""
    return [text for name, value in values.items() if value for text in (f"--{name.replace('_', '-')}", str(value))]


def _print_report(
    report: AirtimeReport, quota_results: Sequence[QuotaResult], next_steps: Sequence[NextStep], format_name: str
) -> None:
    if format_name == "csv":
        print_csv(REPORT_CSV_HEADER, iter_csv_rows(report, quota_results))
    elif format_name == "json":
        quotas = {"quotas": [result.to_dict() for result in quota_results]} if quota_results else {}
        print(encode_json_line(report.to_dict() | quotas))
    elif format_name == "html":
        from streamgenre.reports.html import render_report_html

        sys.stdout.buffer.write(render_report_html(report, quota_results, next_steps).encode(errors="replace"))
    else:
        _print_tables(report, quota_results, next_steps)


@click.command()
@query_options
@click.option(
    "--by", type=click.Choice(PERIOD_UNITS, case_sensitive=False), default="total", help="The period to group by."
)
@click.option("--config", "config_path", type=PATH_TYPE, help="Also evaluate this settings file's [[quotas]].")
@format_option("table", "csv", "json", "html")
def report(state_dir: Path | None, by: str, config_path: Path | None, format_name: str, **filters: Any) -> None:
    """Report the share of airtime by genre and kind.

    With --config, the exit status is 0 if every quota was met, 3 if any was missed, and otherwise 4.
    """
    query = Query.parse(**filters)
    config = _read_settings(config_path) if config_path else None
    if config and not config.quotas:
        raise ConfigError(f"{config_path} has no [[quotas]]")
    settings_options = _format_options(config=config_path, state_dir=state_dir)
    range_options = [text for source in query.sources for text in _format_options(source=source)]
    range_options += _format_options(since=filters["since"], until=filters["until"], tz=filters["tz"])
    state_dir = resolve_state_dir(state_dir, config.state_dir if config else None)
    validate_query_names(state_dir, query)
    quota_results = evaluate_configured_quotas(state_dir, config, query) if config else []
    if config and not quota_results:
        print_error("no quota applies to these sources in this time range, so there is no verdict")
    next_steps = build_next_steps(quota_results, settings_options, range_options) if quota_results else []
    quota_periods = [result.period for result in quota_results]
    _print_report(build_report(state_dir, query, by, quota_periods), quota_results, next_steps, format_name)
    verdicts = {result.verdict for result in quota_results}
    if config and verdicts != {"met"}:
        click.get_current_context().exit(EXIT_QUOTA_MISSED if "missed" in verdicts else EXIT_QUOTA_UNDECIDED)
