"""`streamgenre tracks` and `streamgenre tracks add`."""

import json
import logging
import signal
import sys
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgenre.cli.console import configure_logging, open_progress_bar, print_error
from streamgenre.cli.options import PATH_TYPE, format_option, jobs_option, model_option, state_dir_option
from streamgenre.cli.queries import encode_json_line, print_csv, print_summary_table, query_options
from streamgenre.files import resolve_state_dir
from streamgenre.history.query import Query, validate_query_names
from streamgenre.history.track_query import list_tracks, summary_to_dict
from streamgenre.text import to_printable

if TYPE_CHECKING:
    from streamgenre.importer.library import LibrarySummary

CSV_HEADER = (
    *("track_id", "play_count", "airtime_seconds", "title", "kind", "genres", "category", "suggested_category"),
    *("confidence", "corrected", "source", "started", "id"),
)
MAX_LISTED_GENRE_COUNT = 10


@click.group(invoke_without_command=True)
@query_options
@click.option("--limit", type=click.IntRange(1, 2**62), metavar="N", help="Show only the N most played.")
@format_option("table", "csv", "json", "jsonl")
@click.pass_context
def tracks(context: click.Context, state_dir: Path | None, limit: int | None, format_name: str, **filters: Any) -> None:
    """List the recognized tracks, most played first. Only the plays that match the filters count."""
    if context.invoked_subcommand:
        return
    state_dir = resolve_state_dir(state_dir)
    query = Query.parse(**filters)
    validate_query_names(state_dir, query)
    summaries = list_tracks(state_dir, query, limit)
    rows = (summary_to_dict(summary, query.zone) for summary in summaries)
    if format_name == "csv":
        print_csv(CSV_HEADER, (itemgetter(*CSV_HEADER)(row | {"genres": "|".join(row["genres"])}) for row in rows))
    elif format_name == "jsonl":
        sys.stdout.writelines(encode_json_line(row) + "\n" for row in rows)
    elif format_name == "json":
        print(json.dumps(list(rows), indent=1))
    elif summaries:
        print_summary_table("Tracks, most played first", summaries)
    else:
        print("No play of a track matches.")


def _describe_summary(summary: "LibrarySummary", state_dir: Path) -> str:
    sentences = [f"Added {summary.added_count:,} {'track' if summary.added_count == 1 else 'tracks'} to {state_dir}."]
    if summary.known_count:
        sentences.append(f"Files already in the library, whose tags were read again: {summary.known_count:,}.")
    if summary.no_genre_count:
        sentences.append(f"Files with no known genre tag, which the model will label: {summary.no_genre_count:,}.")
    if names := summary.unknown_genres.most_common(MAX_LISTED_GENRE_COUNT):
        sentences.append(f"Unknown genres: {', '.join(f'{name} ({count:,})' for name, count in names)}.")
    if summary.error_count:
        sentences.append(f"Files or directories that could not be added: {summary.error_count:,}.")
    return to_printable(" ".join(sentences))


@tracks.command("add")
@click.argument("paths", nargs=-1, required=True, type=PATH_TYPE, metavar="PATH...")
@jobs_option
@click.option("--config", "config_path", type=PATH_TYPE, help="Settings file for the state directory and the model.")
@state_dir_option
@model_option
@click.pass_context
def add_tracks(
    context: click.Context,
    paths: tuple[Path, ...],
    jobs: int | None,
    config_path: Path | None,
    state_dir: Path | None,
    model: Path | None,
) -> None:
    """Fingerprint a music library, and take each track's artist, title and genre from its tags.

    PATH is a file or a directory. Run the command again to resume, to add new files or to apply changed tags.
    """
    from streamgenre.importer.library import add_library
    from streamgenre.model.serialization import load_model
    from streamgenre.parallel import get_cpu_count
    from streamgenre.settings import Config, read_settings

    configure_logging(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config = read_settings(config_path) if config_path else Config()
    group_state_dir = context.parent.params["state_dir"] if context.parent else None
    state_dir = resolve_state_dir(state_dir, group_state_dir, config.state_dir)
    loaded_model = load_model(model or config.model)
    with open_progress_bar() as draw_progress:

        def report_progress(done_count: int, file_count: int, new_path: str | None) -> None:
            draw_progress("Fingerprinting", done_count, file_count)
            if new_path:
                print(to_printable(f"[{done_count}/{file_count}] {new_path}"), flush=True)

        try:
            summary = add_library(paths, state_dir, loaded_model, jobs or get_cpu_count(), print_error, report_progress)
        except KeyboardInterrupt:
            print_error("stopped; run the same command again to resume")
            raise
    print(_describe_summary(summary, state_dir))
    sys.exit(1 if summary.error_count else 0)
