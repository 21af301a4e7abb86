"""`streamgenre audit`."""

from collections.abc import Sequence
from pathlib import Path

import click

from streamgenre.cli.console import print_error
from streamgenre.cli.options import PATH_TYPE, format_option, state_dir_option
from streamgenre.cli.queries import encode_json_line, print_csv, zone_option
from streamgenre.errors import ConfigError
from streamgenre.files import resolve_state_dir
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import Query, span_to_dict, validate_query_names
from streamgenre.output.tables import TextTable, print_table
from streamgenre.reports.audits import DEFAULT_ITEM_COUNT, MAX_ITEM_COUNT, Audit, AuditItem, draw_audit
from streamgenre.settings import read_settings
from streamgenre.text import format_duration

LISTED_FIELDS = ("id", "started", "seconds", "excerpt")
"""The table and the CSV leave out the model's labels, which would sway the listener."""
INSTRUCTIONS = """\
Answer in this order, and stop when you like. An item that you pass over widens the interval.
  streamgenre correct ID --genre NAME    (or --kind speech, or --category advert)
To listen and answer in a browser, start `streamgenre run` with these settings, and open the page's Audit view."""


def _describe_items(items: Sequence[AuditItem], audio: SegmentAudio, query: Query) -> list[dict[str, object]]:
    paths = audio.export_wavs([item.span for item in items], [item.time for item in items])
    if missing_count := paths.count(None):
        print_error(f"{missing_count} of the {len(items)} items have no audio here; answer them from other recordings")
    return [
        span_to_dict(item.span, query.zone) | {"excerpt": path and str(path), "skipped": item.state == "skipped"}
        for item, path in zip(items, paths, strict=True)
    ]


def _print_table(audit: Audit, items: Sequence[AuditItem], rows: Sequence[dict[str, object]]) -> None:
    progress = f"Audit {audit.id}: {audit.answered_count} of {len(audit.items)} answered"
    if not items:
        print(f"{progress}. `streamgenre report` gives the verdicts, and a larger --count adds items.")
        return
    cells = [
        [
            row["id"],
            str(row["started"])[:19].replace("T", " "),
            format_duration(item.span.duration_s),
            row["excerpt"] or "-",
        ]
        for item, row in zip(items, rows, strict=True)
    ]
    print_table(TextTable(progress, ["id", "started", "length", "excerpt"], cells))
    print(INSTRUCTIONS)


@click.command()
@click.option("--config", "config_path", type=PATH_TYPE, required=True, help="The settings file with the [[quotas]].")
@click.option(
    "--count",
    type=click.IntRange(1, MAX_ITEM_COUNT),
    default=DEFAULT_ITEM_COUNT,
    help="The sample's total size, answered items included.",
)
@click.option("--source", "sources", multiple=True, metavar="NAME", help="Audit only this source. Repeatable.")
@click.option("--since", metavar="TIME", help="Start of the range, as for `report`.")
@click.option("--until", metavar="TIME", help="End of the range, as for `report`.")
@zone_option
@state_dir_option
@format_option("table", "csv", "json", "jsonl")
def audit(
    config_path: Path,
    count: int,
    sources: tuple[str, ...],
    since: str | None,
    until: str | None,
    tz: str | None,
    state_dir: Path | None,
    format_name: str,
) -> None:
    """Draw and store a random sample of the quotas' airtime, and list its unanswered segments.

    Answer each with `correct`, or on the page. Run it again to see what is left, or with a larger --count to add items.
    """
    query = Query.parse(sources, (), (), since, until, tz)
    config = read_settings(config_path)
    if not config.quotas:
        raise ConfigError(f"{config_path} has no [[quotas]]")
    state_dir = resolve_state_dir(state_dir, config.state_dir)
    validate_query_names(state_dir, query)
    drawn_audit = draw_audit(state_dir, config, query, count)
    items = [item for item in drawn_audit.items if item.state != "answered"]
    audio = SegmentAudio(state_dir, [source.name for source in config.sources if source.excerpts is False])
    rows = _describe_items(items, audio, query)
    if format_name == "json":
        print("[" + ",\n ".join(map(encode_json_line, rows)) + "]")
    elif format_name == "jsonl":
        for row in rows:
            print(encode_json_line(row))
    elif format_name == "csv":
        print_csv(LISTED_FIELDS, ([row[name] for name in LISTED_FIELDS] for row in rows))
    else:
        _print_table(drawn_audit, items, rows)
