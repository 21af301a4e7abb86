"""The command line. This module has minimal imports, so that signal handlers are installed as early as possible."""

import sys

from streamgenre.cli import startup


def main() -> None:
    startup.handle_early_signals(sys.argv[1:])
    startup.reserve_closed_streams()
    startup.configure_native_libraries()

    from streamgenre.cli.commands import run_cli

    run_cli()
