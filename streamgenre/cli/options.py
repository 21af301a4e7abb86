"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from streamgenre.network import DEFAULT_ENDPOINT

PATH_TYPE = click.Path(path_type=Path)
Decorator = Callable[[Any], Any]


def combine_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def format_option(*format_names: str) -> Decorator:
    """Return a `--format` option whose default is the first of `format_names`."""
    return click.option(
        "--format", "format_name", type=click.Choice(format_names, case_sensitive=False), default=format_names[0]
    )


def drop_unset_values(**values: Any) -> dict[str, Any]:
    """Return `values` without the entries that are None."""
    return {name: value for name, value in values.items() if value is not None}


model_option = click.option("--model", type=PATH_TYPE, help="A model file, or `bundled`.  [default: bundled]")
state_dir_option = click.option(
    "--state-dir", type=PATH_TYPE, help="The directory of the history.  [default: the user's state directory]"
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(1, 256), help="Number of worker processes.  [default: the CPU count]"
)
analysis_options = combine_decorators(
    click.option(
        "--max-segment", "max_segment_s", type=int, metavar="SECONDS", help="Maximum segment length.  [default: 600]"
    ),
    click.option(
        "--fixed-segments", "fixed_segment_s", type=int, metavar="SECONDS", help="Use a fixed segment length."
    ),
    click.option(
        "--window", "window_s", type=int, metavar="SECONDS", help="Texture window length.  [default: the model's]"
    ),
    click.option("--silence-db", type=float, help="Silence threshold, in dBFS.  [default: -64]"),
)

subscriber_options = combine_decorators(
    click.argument(
        "endpoint", nargs=-1, metavar="[ENDPOINTS]...", callback=lambda _, __, endpoints: endpoints or DEFAULT_ENDPOINT
    ),
    click.option("--source", "sources", multiple=True, metavar="NAME", help="Only this source. Repeatable."),
    click.option("--genre", "genres", multiple=True, metavar="NAME", help="Only this genre. Repeatable."),
    click.option("--server-key", type=PATH_TYPE, help="The daemon's public CURVE key."),
    click.option("--client-key", type=PATH_TYPE, help="This client's secret CURVE key."),
)
"""The parameter names match those of `subscribe`, `turns` and `now`."""
