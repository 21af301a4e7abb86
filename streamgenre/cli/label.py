"""`streamgenre label`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import open_progress_bar, print_error, print_scan_messages
from streamgenre.cli.options import PATH_TYPE, analysis_options, drop_unset_values, format_option, model_option
from streamgenre.errors import ConfigError, SourceError
from streamgenre.events import AnyEvent, Segment
from streamgenre.labelling import LabelTask, Outcome, label_locations
from streamgenre.output import exports
from streamgenre.output.lines import format_event
from streamgenre.output.tables import write_csv
from streamgenre.pipeline.options import Options
from streamgenre.sources.base import SourceSettings
from streamgenre.sources.location import is_path, scan_directory
from streamgenre.text import to_printable

MAX_PLOTTED_SOURCE_COUNT = 30


def _expand_sources(sources: Sequence[str]) -> tuple[list[str], int]:
    """Replace each directory by its audio files and report what is skipped. Return the locations and error count."""
    locations = []
    error_count = 0
    for source in sources:
        if is_path(source) and os.path.isdir(source):
            scan = scan_directory(source)
            print_scan_messages(scan)
            error_count += len(scan.errors)
            # A directory with no audio is kept, so that its error is reported in order.
            locations += scan.audio_paths if scan.audio_paths or scan.errors else [source]
        else:
            locations.append(source)
    return locations, error_count


class _OutcomePrinter:
    """Prints each source's outcomes in one format, and collects the segments for a plot."""

    def __init__(self, format_name: str, has_headings: bool, is_plotting: bool) -> None:
        self._format_name = format_name
        self._format_document = exports.DOCUMENT_FORMATTERS.get(format_name)
        self._has_headings = has_headings and format_name == "text"
        self._is_plotting = is_plotting
        self.segments_by_source: dict[str, list[Segment]] = {}
        self.has_failed = False
        if format_name == "csv":
            write_csv([exports.SEGMENT_CSV_HEADER], sys.stdout)

    def print_source(self, outcomes: Iterator[Outcome]) -> None:
        segments: list[Segment] = []
        needs_heading = self._has_headings
        try:
            for outcome in outcomes:
                if isinstance(outcome, SourceError):
                    print_error(str(outcome))
                    self.has_failed = True
                    continue
                if needs_heading:
                    print(to_printable(outcome.source))
                    needs_heading = False
                self._print_event(outcome)
                if isinstance(outcome, Segment) and (self._is_plotting or self._format_document):
                    segments.append(outcome)
        finally:  # A live source ends with KeyboardInterrupt.
            if segments and self._format_document:
                print(self._format_document(segments), end="")
            if segments and self._is_plotting:
                name = segments[0].source  # URLs that differ only in their redacted parts share it.
                self.segments_by_source[
                    f"{name} ({len(self.segments_by_source) + 1})" if name in self.segments_by_source else name
                ] = segments

    def _print_event(self, event: AnyEvent) -> None:
        if self._format_name == "jsonl":
            print(event.to_json())
        elif self._format_name == "csv" and isinstance(event, Segment):
            write_csv([exports.segment_to_csv_row(event)], sys.stdout)
        elif self._format_name == "text":
            print(format_event(event))
        sys.stdout.flush()


@click.command()
@click.argument("sources", nargs=-1, required=True)
@format_option("text", "jsonl", "csv", *exports.DOCUMENT_FORMATTERS)
@click.option("--windows", is_flag=True, help="Also print window, change and title events.")
@click.option("--plot", type=PATH_TYPE, help="Plot the timeline to a .png, .svg or .pdf file.")
@click.option("--jobs", type=click.IntRange(1, 256), default=1, help="Number of files to label in parallel.")
@click.option("--user-agent", help="User-Agent header for HTTP requests.")
@model_option
@analysis_options
def label(
    sources: tuple[str, ...],
    format_name: str,
    windows: bool,
    plot: Path | None,
    jobs: int,
    user_agent: str | None,
    model: Path | None,
    **options: Any,
) -> None:
    """Print the timeline of each source: a file, a directory, - (stdin), a URL or device:NAME."""
    locations, scan_error_count = _expand_sources(sources)
    if len(locations) > 1 and format_name in exports.DOCUMENT_FORMATTERS and format_name != "summary":
        raise ConfigError(f"--format {format_name} accepts only one source, not {len(locations)}")
    if plot and len(locations) > MAX_PLOTTED_SOURCE_COUNT:
        raise ConfigError(f"--plot accepts at most {MAX_PLOTTED_SOURCE_COUNT} sources, not {len(locations)}")
    task = LabelTask(model, windows, Options(**drop_unset_values(**options)), SourceSettings(user_agent=user_agent))
    printer = _OutcomePrinter(format_name, has_headings=len(locations) > 1, is_plotting=plot is not None)
    with open_progress_bar() as progress:
        source_progress = partial(progress, "Labelling") if len(locations) == 1 else None
        with closing(label_locations(task, locations, jobs, source_progress)) as source_outcomes:
            for done_count, outcomes in enumerate(source_outcomes, 1):
                printer.print_source(outcomes)
                if not source_progress:
                    progress("Labelling", done_count, len(locations))
    if plot and printer.segments_by_source:
        from streamgenre.output.plots import plot_timelines

        plot_timelines(printer.segments_by_source, plot)
    sys.exit(printer.has_failed or scan_error_count > 0)
