"""`streamgenre correct`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from streamgenre.cli.options import format_option, state_dir_option
from streamgenre.cli.queries import (
    NO_MATCHES_MESSAGE,
    encode_json_line,
    print_span_table,
    print_summary_table,
    zone_option,
)
from streamgenre.files import resolve_state_dir
from streamgenre.history.corrections import CorrectionResult, correct_segment, undo_correction
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import (
    Query,
    find_segment,
    find_segment_id_at,
    span_to_dict,
    validate_query_names,
)
from streamgenre.history.schema import Span
from streamgenre.history.track_query import query_review_queue, summary_to_dict
from streamgenre.kinds import CATEGORIES, SEGMENT_KINDS
from streamgenre.text import to_printable


def _print_excerpts(spans: Sequence[Span], excerpt_paths: Sequence[Path | None]) -> None:
    for span, excerpt_path in zip(spans, excerpt_paths, strict=True):
        if excerpt_path:
            print(to_printable(f"Hear {span.id} in {excerpt_path}"))


def _print_json_rows(rows: Iterable[dict[str, object]], excerpt_paths: Sequence[Path | None]) -> None:
    for row, excerpt_path in zip(rows, excerpt_paths, strict=True):
        print(encode_json_line(row | {"excerpt": excerpt_path and str(excerpt_path)}))


def _print_review_queue(state_dir: Path, query: Query, limit: int, format_name: str) -> None:
    summaries = query_review_queue(state_dir, query, limit)
    spans = [summary.span for summary in summaries]
    excerpt_paths = SegmentAudio(state_dir).export_wavs(spans)
    if format_name == "jsonl":
        _print_json_rows((summary_to_dict(summary, query.zone) for summary in summaries), excerpt_paths)
    elif summaries:
        print_summary_table("Most uncertain airtime first", summaries)
        _print_excerpts(spans, excerpt_paths)
    else:
        print(NO_MATCHES_MESSAGE)


def _print_result(title: str, result: CorrectionResult, state_dir: Path, query: Query, format_name: str) -> None:
    span, play_count = result
    excerpt_paths = SegmentAudio(state_dir).find_excerpts([span])
    if format_name == "jsonl":
        _print_json_rows([span_to_dict(span, query.zone) | {"changed_play_count": play_count}], excerpt_paths)
        return
    print_span_table(title, [span], query.zone)
    if play_count and span.track_id:
        print(f"Changed {play_count:,} {'play' if play_count == 1 else 'plays'} of track {span.track_id}.")
    _print_excerpts([span], excerpt_paths)


@click.command()
@click.argument("segment", required=False)
@click.option("--source", "sources", multiple=True, metavar="NAME", help="The source for --at or --review.")
@click.option("--at", metavar="TIME", help="Select the segment by time instead of by id.")
@click.option("--kind", metavar="NAME", help=f"The correct kind: {', '.join(SEGMENT_KINDS)}.")
@click.option("--genre", "genres", multiple=True, metavar="NAME", help="A correct genre. Repeatable, top-1 first.")
@click.option("--category", metavar="NAME", help=f"What the segment is: {', '.join(CATEGORIES)}.")
@click.option("--title", metavar="TEXT", help="The title, such as 'Artist - Song'. '' removes one that you gave.")
@click.option("--this-play", is_flag=True, help="Change only this segment, not the other plays of its track.")
@click.option("--new-genre", is_flag=True, help="Accept a --genre that the model does not have.")
@click.option("--confirm", is_flag=True, help="Mark the segment's labels as correct.")
@click.option("--undo", is_flag=True, help="Revert the latest correction of the segment or its track.")
@click.option("--review", is_flag=True, help="List unreviewed tracks, by airtime times uncertainty.")
@click.option("--since", metavar="TIME", help="Start of the range for --review, such as 7d.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=20, help="Maximum row count for --review.")
@zone_option
@state_dir_option
@format_option("table", "jsonl")
def correct(
    segment: str | None,
    sources: tuple[str, ...],
    at: str | None,
    kind: str | None,
    genres: tuple[str, ...],
    category: str | None,
    title: str | None,
    this_play: bool,
    new_genre: bool,
    confirm: bool,
    undo: bool,
    review: bool,
    since: str | None,
    limit: int,
    tz: str | None,
    state_dir: Path | None,
    format_name: str,
) -> None:
    """Set the kind, genres, category or title of a segment, and of every play of its track.

    SEGMENT is an id, as `history` and --review show it.

    \b
      streamgenre correct --review
      streamgenre correct fm@1798790400000 --genre jazz
      streamgenre correct fm@1798790580000 --category advert
      streamgenre correct --source fm --at '2027-01-01 08:00' --kind speech
    """
    has_new_labels = bool(kind or genres or category)
    if [bool(segment), bool(at), review].count(True) != 1:
        raise click.UsageError("pass exactly one of SEGMENT, --source with --at, and --review")
    if [has_new_labels, confirm, undo, review].count(True) > 1:
        raise click.UsageError("pass only one of --kind, --genre or --category; --confirm; --undo; and --review")
    if (title is not None and (undo or review)) or (this_play and review):
        raise click.UsageError("--title does not go with --undo or --review, nor --this-play with --review")
    state_dir = resolve_state_dir(state_dir)
    query = Query.parse(sources, (), (), since, None, tz)
    validate_query_names(state_dir, query)
    if review:
        _print_review_queue(state_dir, query, limit, format_name)
        return
    if at and len(query.sources) != 1:
        raise click.UsageError("--at requires exactly one --source")
    segment_id = segment or find_segment_id_at(state_dir, query.sources[0], at or "", query.zone)
    if undo:
        heading, result = "Undone", undo_correction(state_dir, segment_id, this_play)
    elif has_new_labels or confirm or title is not None:
        names = [name for genre_list in genres for name in genre_list.split(",")]
        if confirm and title is not None:  # A title alone confirms nothing, so repeat the labels.
            span = find_segment(state_dir, segment_id)
            kind, category = span.kind, span.category
        heading = "Stored"
        result = correct_segment(state_dir, segment_id, kind, names or None, new_genre, category, title, this_play)
    else:
        heading = "Unchanged; give --kind, --genre, --category, --title or --confirm"
        result = CorrectionResult(find_segment(state_dir, segment_id), 0)
    _print_result(heading, result, state_dir, query, format_name)
