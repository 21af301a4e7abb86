"""`streamgenre history`."""

import sys
from collections.abc import Container, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.options import format_option
from streamgenre.cli.queries import NO_MATCHES_MESSAGE, encode_json_line, print_csv, print_span_table, query_options
from streamgenre.files import resolve_state_dir
from streamgenre.history.query import Query, query_spans, span_to_dict, validate_query_names
from streamgenre.history.schema import Span
from streamgenre.history.track_query import list_slogans
from streamgenre.kinds import NON_MUSIC_CATEGORIES
from streamgenre.text import split_title
from streamgenre.times import to_local_datetime

CSV_HEADER = (
    *("source", "started", "seconds", "kind", "genres", "title"),
    *("id", "confidence", "detail", "corrected", "open"),
    *("length", "artist", "song_title", "genre", "category", "track_id"),
)


def _add_log_fields(row: dict[str, Any], slogans: Container[str]) -> dict[str, Any]:
    """Return the JSON row of a span with the cells that make it a line of a music log."""
    minutes, seconds = divmod(round(row["seconds"]), 60)
    artist, song_title = split_title("" if row["title"] in slogans else row["title"] or "")
    is_song = row["kind"] == "music" and row["category"] not in NON_MUSIC_CATEGORIES
    return row | {
        "genres": "|".join(row["genres"]),
        "length": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        "artist": artist if is_song else "",
        "song_title": song_title if is_song and artist else "",
        "genre": row["genres"][0] if is_song and row["genres"] else "",
    }


def _print_spans(spans: Iterator[Span], state_dir: Path, query: Query, format_name: str) -> None:
    first_spans = list(islice(spans, 1))  # Raises any error in opening the history before output starts.
    spans = chain(first_spans, spans)
    rows = (span_to_dict(span, query.zone) for span in spans)
    if format_name == "csv":
        slogans = list_slogans(state_dir, query)
        cells = map(itemgetter(*CSV_HEADER), (_add_log_fields(row, slogans) for row in rows))
        print_csv(CSV_HEADER, cells)
    elif format_name == "jsonl":
        sys.stdout.writelines(encode_json_line(row) + "\n" for row in rows)
    elif format_name == "json":
        sys.stdout.write("[")
        sys.stdout.writelines((",\n " if index else "") + encode_json_line(row) for index, row in enumerate(rows))
        print("]")
    elif first_spans:
        title = f"History, in {to_local_datetime(first_spans[0].start_time, query.zone).tzinfo} time"
        print_span_table(title, spans, query.zone)
    else:
        print(NO_MATCHES_MESSAGE)


def _run_repair(state_dir: Path) -> None:
    from streamgenre.history.repair import repair_if_corrupt

    if not repair_if_corrupt(state_dir, on_rebuilt=lambda summary: print(f"The history was rebuilt: {summary}.")):
        print("The history is not damaged.")


@click.command()
@query_options
@click.option("--limit", type=click.IntRange(1, 2**62), metavar="N", help="Show only the latest N rows.")
@click.option("--open", "include_open", is_flag=True, help="Include open segments. The table always does.")
@click.option("--repair", is_flag=True, help="Check the history, and rebuild it if it is corrupt.")
@format_option("table", "csv", "json", "jsonl")
def history(
    state_dir: Path | None, limit: int | None, include_open: bool, repair: bool, format_name: str, **filters: Any
) -> None:
    """List the stored segments and outages."""
    state_dir = resolve_state_dir(state_dir)
    if repair:
        _run_repair(state_dir)
        return
    query = Query.parse(**filters)
    validate_query_names(state_dir, query)
    _print_spans(
        query_spans(state_dir, query, limit, include_open or format_name == "table"), state_dir, query, format_name
    )
