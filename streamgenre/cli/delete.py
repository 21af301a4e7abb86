"""`streamgenre delete`."""

from datetime import tzinfo
from pathlib import Path

import click

from streamgenre.cli.options import PATH_TYPE, state_dir_option
from streamgenre.cli.queries import zone_option
from streamgenre.errors import ConfigError
from streamgenre.files import resolve_state_dir
from streamgenre.history.deletion import DeletionSummary, delete_history, summarize_deletion
from streamgenre.history.query import Query, list_sources, validate_query_names
from streamgenre.text import format_duration, to_printable
from streamgenre.times import to_local_datetime

MAX_LISTED_SOURCE_COUNT = 10


def _read_state_dir(state_dir: Path | None, config_path: Path | None) -> Path:
    if state_dir or not config_path:
        return resolve_state_dir(state_dir)
    from streamgenre.settings import read_settings

    return resolve_state_dir(read_settings(config_path).state_dir)


def _validate_sources(state_dir: Path, query: Query) -> None:
    """Raise ConfigError for an unknown source. A short list of the known ones helps where no name is similar."""
    try:
        validate_query_names(state_dir, query)
    except ConfigError as error:
        if 0 < len(names := list_sources(state_dir)) <= MAX_LISTED_SOURCE_COUNT:
            raise ConfigError(f"{error} (sources: {', '.join(names)})") from None
        raise


def _print_summary(verb: str, source: str, summary: DeletionSummary, zone: tzinfo | None) -> None:
    if summary.extent is None:
        print(to_printable(f"{source} has no segments or outages in that range."))
        return
    start, end = (f"{to_local_datetime(time, zone):%Y-%m-%d %H:%M:%S %z}" for time in summary.extent)
    print(to_printable(f"{verb} the history of {source} from {start} to {end}:"))
    print(f"  Segments     {summary.segment_count:,} ({format_duration(summary.segment_s)})")
    print(f"  Corrected    {summary.corrected_count:,}")
    print(f"  Outages      {format_duration(summary.outage_s)}")
    print(f"  Excerpts     {summary.excerpt_count:,}")
    print(f"  Audit draws  {summary.draw_count:,}")


@click.command()
@click.option("--source", "sources", required=True, multiple=True, metavar="NAME", help="The source. Repeatable.")
@click.option("--since", metavar="TIME", help="Start of the range, as for `history`.  [default: the earliest]")
@click.option("--until", metavar="TIME", help="End of the range.  [default: the latest]")
@zone_option
@click.option("--yes", "is_confirmed", is_flag=True, help="Delete. Without it, only print what would be deleted.")
@click.option("--config", "config_path", type=PATH_TYPE, help="Settings file for the state directory.")
@state_dir_option
def delete(
    sources: tuple[str, ...],
    since: str | None,
    until: str | None,
    tz: str | None,
    is_confirmed: bool,
    config_path: Path | None,
    state_dir: Path | None,
) -> None:
    """Delete a source's history and excerpts, or a range of them. Imported files are not touched.

    A segment that crosses an end of the range is clipped. This cannot be undone.
    """
    for name, value in (("--since", since), ("--until", until)):
        if value is not None and not value.strip():  # An unset shell variable must not widen the range.
            raise click.BadParameter("must not be empty", param_hint=name)
    state_dir = _read_state_dir(state_dir, config_path)
    query = Query.parse(sources, (), (), since, until, tz)
    _validate_sources(state_dir, query)
    interval = round(query.since, 3), round(query.until, 3)
    summaries = {source: summarize_deletion(state_dir, source, interval) for source in query.sources}
    if is_confirmed:
        delete_history(state_dir, query.sources, interval)
    for source, summary in summaries.items():
        _print_summary("Deleted" if is_confirmed else "Would delete", source, summary, query.zone)
    if not is_confirmed:
        print("Nothing was deleted. Pass --yes to delete.")
