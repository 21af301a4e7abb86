"""Options and output shared by `history`, `report` and `correct`."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import tzinfo
from itertools import chain

import click
import msgspec

from streamgenre.cli.options import combine_decorators, state_dir_option
from streamgenre.history.schema import Span, decode_genres
from streamgenre.history.track_query import TrackSummary
from streamgenre.kinds import SPAN_KINDS
from streamgenre.output.tables import print_spooled_table, write_csv
from streamgenre.text import format_duration
from streamgenre.times import to_local_datetime

NO_MATCHES_MESSAGE = "Nothing in the history matches."

zone_option = click.option("--tz", metavar="ZONE", help="Time zone, such as Europe/Paris.  [default: local]")
query_options = combine_decorators(
    click.option("--source", "sources", multiple=True, metavar="NAME", help="Filter by source. Repeatable."),
    click.option("--genre", "genres", multiple=True, metavar="NAME", help="Filter by genre. Repeatable."),
    click.option(
        "--kind", "kinds", multiple=True, metavar="NAME", help=f"Filter by kind: {', '.join(SPAN_KINDS)}. Repeatable."
    ),
    click.option(
        "--since", metavar="TIME", help="Start of the range, such as 2h, 7d, yesterday, 2027-01 or '2027-01-31 18:00'."
    ),
    click.option("--until", metavar="TIME", help="End of the range, in the formats of --since."),
    click.option("--days", metavar="DAYS", help="Only these days of the week, such as mon-fri or sat,sun."),
    click.option("--hours", metavar="HOURS", help="Only these hours of the day, such as 06:00-18:00."),
    zone_option,
    state_dir_option,
)


def encode_json_line(value: object) -> str:
    """Return the same text as json.dumps. msgspec is faster, but does not escape non-ASCII terminal controls."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return text if text.isascii() else json.dumps(value)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV to stdout as UTF-8 regardless of the locale, so that titles keep their characters."""
    with open(sys.stdout.fileno(), "w", encoding="utf-8", errors="replace", closefd=False) as file:
        write_csv(chain([header], rows), file)


def _format_review_status(span: Span) -> str:
    if span.open:
        return "open"
    if span.label_origin == "library":
        return "library"
    if not span.is_reviewed:
        return "" if span.confidence is None else f"{span.confidence:.0%} sure"
    if not span.is_relabelled:
        return "confirmed"
    return f"corrected from {', '.join(decode_genres(span.model_genres or '[]')) or span.model_kind}"


def _format_kind(span: Span) -> str:
    qualifier = span.category if span.category != "song" else None
    qualifier = qualifier or (span.detail if span.kind == "dead_air" else None)
    return f"{span.kind} ({qualifier})" if qualifier else span.kind


def print_summary_table(title: str, summaries: Iterable[TrackSummary]) -> None:
    rows = (
        (
            str(summary.span.track_id or ""),
            f"{summary.play_count:,}",
            format_duration(summary.airtime_s),
            _format_kind(summary.span),
            ", ".join(decode_genres(summary.span.genres)),
            f"likely {summary.suggested_category}"
            if summary.suggested_category
            else _format_review_status(summary.span),
            summary.span.id or "",
            summary.span.title or "",
        )
        for summary in summaries
    )
    header = ["track", "plays", "airtime", "kind", "genres", "label", "id", "title"]
    print_spooled_table(title, header, rows, right_aligned={"track", "plays", "airtime"})


def print_span_table(title: str, spans: Iterable[Span], zone: tzinfo | None) -> None:
    rows = (
        (
            to_local_datetime(span.start_time, zone).isoformat(" ", "seconds")[:19],
            format_duration(span.duration_s),
            span.source,
            _format_kind(span),
            ", ".join(decode_genres(span.genres)),
            _format_review_status(span),
            span.id or "",
            span.title or "",
        )
        for span in spans
    )
    header = ["started", "length", "source", "kind", "genres", "label", "id", "title"]
    print_spooled_table(title, header, rows, right_aligned={"length"})
