"""`streamgenre import`."""

import logging
import signal
import sys
from datetime import tzinfo
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import configure_logging, open_progress_bar, print_error
from streamgenre.cli.options import (
    PATH_TYPE,
    analysis_options,
    drop_unset_values,
    jobs_option,
    model_option,
    state_dir_option,
)
from streamgenre.history.replacement import ReplacementSummary
from streamgenre.importer.batches import CoveredIntervals
from streamgenre.importer.patterns import FilenamePattern
from streamgenre.importer.runner import ImportRunner, ImportSummary, format_file_count
from streamgenre.importer.settings import ImportSettings, load_import_settings
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.parallel import get_cpu_count
from streamgenre.text import format_duration, to_printable
from streamgenre.times import parse_zone, to_local_datetime


def _format_file(file: TimestampedFile, zone: tzinfo | None) -> str:
    start = to_local_datetime(file.start_time, zone)
    return to_printable(f"{start:%Y-%m-%d %H:%M:%S %z}  {format_duration(file.duration_s):>8}  {file.path}")


def _describe_import(summary: ImportSummary, settings: ImportSettings) -> list[str]:
    sentences = [f"Added {format_duration(summary.stored_s)} to {settings.source} in {settings.state_dir}."]
    if summary.skipped_file_count:
        sentences.append(f"The history already held the time of {format_file_count(summary.skipped_file_count)}.")
    return sentences


def _describe_replacement(summary: ReplacementSummary | None, settings: ImportSettings) -> list[str]:
    if summary is None:
        return [f"Replaced nothing in {settings.state_dir}."]
    sentences = [f"Replaced {format_duration(summary.labelled_s)} of {settings.source} in {settings.state_dir}."]
    if summary.live_s:
        sentences.append(f"The daemon had monitored {format_duration(summary.live_s)} of it.")
    if summary.moved_s:
        sentences.append(f"Moved {format_duration(summary.moved_s)} from the files' previous start times.")
    if summary.corrected_count:
        sentences.append(f"Corrected segments kept: {summary.corrected_count}.")
    if summary.untraced_s:
        sentences.append(
            f"{format_duration(summary.untraced_s)} had been imported with no record of its files; "
            "if that import's --tz was wrong, remove its other time with `streamgenre delete`."
        )
    return sentences


def _print_summary(sentences: list[str], runner: ImportRunner) -> None:
    if runner.file_error_count:
        sentences.append(f"{format_file_count(runner.file_error_count)} could not be imported, or not in full.")
    if runner.scan_error_count:
        sentences.append(f"Unreadable directories or links: {runner.scan_error_count}.")
    print(to_printable(" ".join(sentences)))


@click.command("import")
@click.argument("name")
@click.argument("paths", nargs=-1, required=True, type=PATH_TYPE, metavar="PATH...")
@click.option("--tz", metavar="ZONE", help="The logger's time zone, such as Europe/Paris.  [default: local]")
@click.option("--pattern", metavar="STRFTIME", help="The time format in file names, such as '%d.%m.%Y %H-%M'.")
@click.option("--replace", is_flag=True, help="Label again the time that the files cover, and keep its corrections.")
@click.option("--dry-run", is_flag=True, help="Print each file's start time and duration, and store nothing.")
@jobs_option
@click.option(
    "--config", "config_path", type=PATH_TYPE, help="Settings file for the state directory, model and analysis."
)
@state_dir_option
@model_option
@analysis_options
def import_(
    name: str,
    paths: tuple[Path, ...],
    tz: str | None,
    pattern: str | None,
    replace: bool,
    dry_run: bool,
    jobs: int | None,
    config_path: Path | None,
    state_dir: Path | None,
    model: Path | None,
    **analysis: Any,
) -> None:
    """Label timestamped recordings, or directories of them, and store them in the history as the source NAME.

    A file's start time comes from a name such as fm_2026-12-04_07-00.mp3 or 20261204-0700.wav, from --pattern, or from
    a broadcast WAV header. Time that is already in the history is skipped, so the command is idempotent. To
    correct a wrong --tz or to use another model, pass --replace.
    """
    configure_logging(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = load_import_settings(name, config_path, state_dir, model, drop_unset_values(**analysis))
    zone = parse_zone(tz)
    runner = ImportRunner(settings, zone, jobs or get_cpu_count(), print_error, open_progress_bar)

    def print_file(file: TimestampedFile, file_number: int, file_count: int) -> None:
        print(f"[{file_number}/{file_count}] {_format_file(file, zone)}", flush=True)

    files = runner.timestamp_files(paths, None if pattern is None else FilenamePattern(pattern))
    if dry_run:
        for file in runner.measure_durations(files, CoveredIntervals([])):
            print(_format_file(file, zone))
    elif files and replace:
        _print_summary(_describe_replacement(runner.replace_files(files, print_file), settings), runner)
    elif files:
        _print_summary(_describe_import(runner.import_files(files, print_file), settings), runner)
    sys.exit(1 if runner.file_error_count or runner.scan_error_count else 0)
