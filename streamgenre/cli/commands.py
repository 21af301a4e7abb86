"""The command table. A command's module and its dependencies are imported only when it runs."""

import keyword
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from streamgenre import __version__
from streamgenre.cli.console import format_error, print_error
from streamgenre.cli.startup import EXIT_INTERRUPTED
from streamgenre.errors import StreamgenreError
from streamgenre.text import redact_urls

_COMMANDS = {
    "label": ("label", "Print the timeline of files, directories, stdin, URLs or a device."),
    "run": ("run", "Run the daemon."),
    "listen": ("listen", "Print the events of one or more daemons."),
    "now": ("now", "Print what each source is playing."),
    "import": ("importing", "Label timestamped recordings into the history."),
    "delete": ("delete", "Delete a source's history and excerpts."),
    "history": ("history", "List the stored segments."),
    "tracks": ("tracks", "List the most played tracks, or add a music library."),
    "report": ("report", "Report the share of airtime by genre and kind."),
    "audit": ("audit", "Draw a random sample to settle the quotas' verdicts."),
    "correct": ("correct", "Set the labels or the title of a segment and its track."),
    "alerts": ("alerts", "List the alerts, or send a test message."),
    "train": ("train", "Fit a model to labelled audio."),
    "evaluate": ("evaluate", "Cross-validate learners, or score a model."),
    "annotate": ("annotate", "Collect listeners' votes as training data."),
    "devices": ("describe", "List the audio input devices."),
    "model": ("describe", "Describe a model."),
    "demo": ("run", "Run the daemon on a synthesised programme."),
    "keys": ("run", "Generate a CURVE key pair."),
}
"""The module and the help summary of each command. The module's function has the name of the command."""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"streamgenre.cli.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # From here on, an interrupt must run cleanup code.
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Redact a URL that was given as the command name, since the usage error quotes it."""
        return super().resolve_command(ctx, [redact_urls(args[0]), *args[1:]])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="streamgenre")
def command_group() -> None:
    """Label audio streams and files by genre, segment by segment."""


def run_cli() -> None:
    """Run the command. Print an expected error as one line, and exit with status 1."""
    try:
        try:
            command_group(prog_name="streamgenre")
        finally:
            sys.stdout.flush()
    except (StreamgenreError, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            print_error(format_error(error))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise the flush of stdout at exit fails again.
        sys.exit(1)
