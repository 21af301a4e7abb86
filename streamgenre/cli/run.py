"""`streamgenre run`, `demo` and `keys`."""

import logging
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

from streamgenre.cli.console import configure_logging
from streamgenre.cli.options import (
    PATH_TYPE,
    analysis_options,
    combine_decorators,
    drop_unset_values,
    model_option,
    state_dir_option,
)
from streamgenre.daemon.demo import write_programme
from streamgenre.daemon.service import LoadedConfig, Service
from streamgenre.errors import ConfigError
from streamgenre.events import AnyEvent, Change, Segment
from streamgenre.output.lines import format_event
from streamgenre.settings import load_config
from streamgenre.sources.location import is_path
from streamgenre.text import to_printable

_serving_options = combine_decorators(
    click.option(
        "--bind", metavar="ENDPOINT", help="The ZeroMQ endpoint to publish on.  [default: tcp://127.0.0.1:5556]"
    ),
    click.option("--http", metavar="HOST:PORT", help="The HTTP server's address, or `off`.  [default: 127.0.0.1:8556]"),
    click.option("--fast", is_flag=True, help="Read files as fast as possible, not in real time."),
    click.option(
        "--wait-subscribers",
        type=click.IntRange(0),
        default=0,
        help="Start files only when this many clients have subscribed.",
    ),
)


@click.command()
@click.argument("sources", nargs=-1)
@click.option("--config", "config_path", type=PATH_TYPE, help="A TOML file of sources and settings.")
@click.option("--check", is_flag=True, help="Validate the settings, and exit.")
@_serving_options
@state_dir_option
@model_option
@click.option(
    "--workers", type=click.IntRange(1, 256), help="The maximum number of worker processes.  [default: one per core]"
)
@click.option("--public", is_flag=True, help="Allow non-loopback addresses without CURVE keys or an HTTP token.")
@analysis_options
def run(
    sources: tuple[str, ...],
    config_path: Path | None,
    check: bool,
    bind: str | None,
    http: str | None,
    fast: bool,
    wait_subscribers: int,
    state_dir: Path | None,
    model: Path | None,
    workers: int | None,
    public: bool,
    **analysis: Any,
) -> None:
    """Label SOURCES and publish events. A source is NAME=LOCATION, or a file, directory, URL or device:NAME.

    With no sources, serve the page for an existing history, such as that of imported recordings.
    """
    overrides = drop_unset_values(
        bind=bind, http=http, workers=workers, public_events=public or None, public_http=public or None
    )
    overrides |= {name: str(path) for name, path in drop_unset_values(state_dir=state_dir, model=model).items()}
    read_config = partial(load_config, config_path, sources, overrides, drop_unset_values(**analysis))
    if check:
        configured_sources = LoadedConfig.from_config(read_config()).config.sources
        for source in configured_sources:
            if is_path(source.location):
                os.stat(source.location)
        print(f"The settings are valid. Sources: {', '.join(source.name for source in configured_sources) or 'none'}")
        return
    configure_logging(logging.INFO)
    sys.exit(0 if Service(read_config, fast, wait_subscribers).run() else 1)


@click.command()
@_serving_options
def demo(bind: str | None, http: str | None, fast: bool, wait_subscribers: int) -> None:
    """Run the daemon on a minute of synthesised audio, and print its change and segment events."""

    def print_event(event: AnyEvent) -> None:
        if isinstance(event, Change | Segment):
            print(format_event(event), flush=True)

    configure_logging(logging.INFO)
    with tempfile.TemporaryDirectory(prefix="streamgenre-demo-") as directory:
        write_programme(programme_path := Path(directory, "demo.wav"))
        read_config = partial(
            load_config, None, [str(programme_path)], drop_unset_values(bind=bind, http=http, state_dir=directory), {}
        )
        sys.exit(0 if Service(read_config, fast, wait_subscribers, print_event).run() else 1)


@click.command()
@click.argument("name", type=PATH_TYPE)
def keys(name: Path) -> None:
    """Generate a CURVE key pair: the public key NAME.key and the secret key NAME.key_secret."""
    from zmq.auth.certs import create_certificates

    public_path, secret_path = (Path(f"{name}.{suffix}") for suffix in ("key", "key_secret"))
    if public_path.exists() or secret_path.exists():
        raise ConfigError(
            f"{public_path} or {secret_path} already exists and would be overwritten; choose another NAME"
        )
    secret_path.touch(0o600)
    create_certificates(name.parent, name.name)
    print(to_printable(f"Wrote {public_path} and {secret_path}."))
