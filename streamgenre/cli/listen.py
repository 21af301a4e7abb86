"""The `listen` command."""

import logging
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import configure_logging
from streamgenre.cli.options import PATH_TYPE, format_option, subscriber_options
from streamgenre.client import subscribe
from streamgenre.client.subscription import Subscription
from streamgenre.client.turns import DEFAULT_HOLD_S, turns
from streamgenre.events import EVENT_TYPES, AnyEvent, Status, Turn
from streamgenre.output.lines import format_event
from streamgenre.text import to_printable

DEFAULT_TEXT_TYPES = tuple(name for name in EVENT_TYPES if name != "window")


@click.command()
@subscriber_options
@click.option(
    "--type",
    "types",
    multiple=True,
    type=click.Choice([*EVENT_TYPES, "all"]),
    help="Repeatable.  [default: as text, all but windows; as jsonl, all but alerts]",
)
@format_option("text", "jsonl")
@click.option("--cursor", type=PATH_TYPE, help="Save the position in this file, and resume from it.")
@click.option("--from-start", is_flag=True, help="Replay all stored events first.")
@click.option("--turns", "as_turns", is_flag=True, help="Print only when a genre begins or ends on a source.")
@click.option(
    "--hold",
    "hold_s",
    type=click.FloatRange(0),
    default=DEFAULT_HOLD_S,
    metavar="SECONDS",
    help="With --turns, ignore genre changes shorter than this.",
)
def listen(
    types: tuple[str, ...],
    format_name: str,
    cursor: Path | None,
    from_start: bool,
    as_turns: bool,
    hold_s: float,
    **client_options: Any,
) -> None:
    """Print the events of the daemons at ENDPOINTS (default: tcp://127.0.0.1:5556), replaying any that were missed."""
    configure_logging(logging.INFO)
    events: Subscription[AnyEvent] | Subscription[Turn]
    if as_turns:
        if types or cursor or from_start:
            raise click.UsageError("--turns cannot be combined with --type, --cursor or --from-start")
        events = turns(hold_s=hold_s, **client_options)
    else:
        default_types = DEFAULT_TEXT_TYPES if format_name == "text" else ()
        events = subscribe(types=types or default_types, cursor=cursor, from_start=from_start, **client_options)
    _install_stop_handlers(events.stop)
    with suppress(KeyboardInterrupt), events:
        if format_name == "text":
            _print_events_as_text(events)
        else:
            for event in events:
                print(event.to_json(), flush=True)


def _install_stop_handlers(stop: Callable[[], None]) -> None:
    """Call `stop` on SIGINT or SIGTERM, so that the cursor is exact. If a full pipe blocks, interrupt after 1 s."""

    def handle_signal(*_: object) -> None:
        stop()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)


def _print_events_as_text(events: Iterable[AnyEvent | Turn]) -> None:
    """Print one line for each event, omitting statuses that repeat their source's state and detail."""
    last_states: dict[tuple[str | None, str], tuple[str, str]] = {}
    source_width = 0
    for event in events:
        if isinstance(event, Status):
            if last_states.get((event.daemon, event.source)) == (event.state, event.detail):
                continue
            last_states[event.daemon, event.source] = event.state, event.detail
        source_width = max(source_width, len(event.source))
        print(f"{to_printable(event.source):<{source_width}} {format_event(event)}", flush=True)
