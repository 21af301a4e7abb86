"""The `now` command."""

import json
import logging
from typing import Any

import click

from streamgenre.cli.console import configure_logging, print_error
from streamgenre.cli.options import format_option, subscriber_options
from streamgenre.client.status import now as fetch_statuses
from streamgenre.output.lines import format_now_playing
from streamgenre.text import to_printable


@click.command()
@subscriber_options
@format_option("text", "json", "jsonl")
def now(format_name: str, **client_options: Any) -> None:
    """Print what each source of the daemons at ENDPOINTS (default: tcp://127.0.0.1:5556) is playing."""
    configure_logging(logging.WARNING)
    statuses = fetch_statuses(**client_options)
    if format_name == "json":
        print(json.dumps([status.to_dict() for status in statuses], indent=2))
    elif format_name == "jsonl":
        for status in statuses:
            print(status.to_json())
    elif statuses:
        width = max(len(status.source) for status in statuses)
        for status in statuses:
            description = format_now_playing(status) if status.state == "live" else status.detail
            print(to_printable(f"{status.source:<{width}}  {status.state:<10}  {description}".rstrip()))
    else:
        print_error("no source matches the filters")
