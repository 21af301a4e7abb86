"""The `alerts` command."""

import json
import sys
from pathlib import Path

import click

from streamgenre.alerts.history import query_active_alerts
from streamgenre.cli.console import print_error
from streamgenre.cli.options import PATH_TYPE, format_option, state_dir_option
from streamgenre.errors import ConfigError
from streamgenre.events import Alert
from streamgenre.files import resolve_state_dir
from streamgenre.history.query import Query, query_alerts, validate_query_names
from streamgenre.output.tables import TextTable, print_table
from streamgenre.settings import Config, read_settings
from streamgenre.times import to_local_datetime


@click.command()
@click.option("--config", "config_path", type=PATH_TYPE, help="The settings file, for --test and for its state_dir.")
@click.option("--test", is_flag=True, help="Send a test message to every notify URL and to the MQTT broker.")
@click.option("--standing", "active_only", is_flag=True, help="Only active alerts: raised, not cleared.")
@click.option("--source", "sources", multiple=True, metavar="NAME", help="Only this source. Repeatable.")
@click.option("--since", metavar="TIME", help="Start time, such as 2h, 7d, yesterday or 2027-01-31.")
@click.option("--until", metavar="TIME", help="End time.")
@click.option("--tz", metavar="ZONE", help="Time zone, such as Europe/Paris.  [default: the local zone]")
@state_dir_option
@format_option("text", "json", "jsonl")
def alerts(
    config_path: Path | None,
    test: bool,
    active_only: bool,
    sources: tuple[str, ...],
    since: str | None,
    until: str | None,
    tz: str | None,
    state_dir: Path | None,
    format_name: str,
) -> None:
    """List the alerts in the history, or send a test message."""
    config = read_settings(config_path) if config_path else Config()
    if test:
        _test_destinations(config)
        return
    state_dir = resolve_state_dir(state_dir, config.state_dir)
    query = Query.parse(sources, (), (), since, until, tz)
    validate_query_names(state_dir, query)
    matches = query_active_alerts(state_dir, query) if active_only else query_alerts(state_dir, query)
    if format_name == "json":
        print(json.dumps([alert.to_dict() for alert in matches], indent=2))
    elif format_name == "jsonl":
        for alert in matches:
            print(alert.to_json())
    elif matches:
        header = ("time", "source", "rule", "state", "detail")
        print_table(TextTable("Alerts", header, [_format_row(alert, query) for alert in matches]))
    else:
        print("No alerts.")


def _format_row(alert: Alert, query: Query) -> list[str]:
    rule = f"quota {alert.quota}" if alert.quota else alert.rule
    local_time = to_local_datetime(alert.time, query.zone)
    return [f"{local_time:%Y-%m-%d %H:%M:%S}", alert.source, rule, alert.state, alert.detail]


def _test_destinations(config: Config) -> None:
    from streamgenre.sinks.test_messages import send_test_messages

    errors = send_test_messages(config)
    if not errors:
        raise ConfigError("no destination to test: --config must have notify URLs in [[alerts]], or an [mqtt] table")
    for name, error in errors.items():
        if error:
            print_error(f"{name}: {error}")
        else:
            print(f"{name}: sent")
    if any(errors.values()):
        sys.exit(1)
