"""`streamgenre annotate`."""

import signal
from contextlib import suppress
from pathlib import Path

import click

from streamgenre.annotate.results import VoteCounts, build_result_tables, write_dataset
from streamgenre.annotate.session import DEFAULT_VOTES_FILE_NAME, AnnotationSession
from streamgenre.cli.console import open_progress_bar, print_error
from streamgenre.cli.options import PATH_TYPE
from streamgenre.genres import split_labels
from streamgenre.output.tables import print_table
from streamgenre.text import to_printable


def _print_results(counts: VoteCounts, dataset_path: Path) -> None:
    if not counts:
        print(to_printable(f"None of the votes counts, so {dataset_path} has no rows."))
        return
    for table in build_result_tables(counts):
        print_table(table)
    print(to_printable(f"Wrote {dataset_path}, which `streamgenre train` reads."))


@click.command()
@click.argument("directory", type=PATH_TYPE)
@click.option(
    "--genres", default="", metavar="A,B", help="The genres to offer.  [default: the last list, or the bundled genres]"
)
@click.option(
    "--votes", "votes_path", type=PATH_TYPE, help=f"The votes file.  [default: DIRECTORY/{DEFAULT_VOTES_FILE_NAME}]"
)
@click.option("-o", "--output", type=PATH_TYPE, help="The data set to write.  [default: the votes file, as .csv]")
@click.option("--report", is_flag=True, help="Print the results and write the data set, without serving the test.")
@click.option(
    "--http",
    default="127.0.0.1:8557",
    metavar="HOST:PORT",
    help="The address to bind. Unless it is loopback, the URL includes a random token.",
)
@click.option("--rest-every", type=click.IntRange(1), default=5, help="The number of excerpts between rests.")
@click.option("--rest", "rest_s", type=click.IntRange(0), default=30, help="The duration of a rest, in seconds.")
def annotate(
    directory: Path,
    genres: str,
    votes_path: Path | None,
    output: Path | None,
    report: bool,
    http: str,
    rest_every: int,
    rest_s: int,
) -> None:
    """Have listeners vote on contrasting excerpts of the tracks in DIRECTORY. Ctrl-C stops and prints the results."""
    session = AnnotationSession(directory, votes_path, output, print_error)
    session.set_genres(split_labels(genres))
    if not report:
        with open_progress_bar() as progress:
            excerpts = session.prepare_excerpts(progress)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), session.serve_test(excerpts, http, rest_every, rest_s) as url:
            print(f"{len(excerpts)} excerpts are ready at {url}", flush=True)
            while True:
                signal.pause()
    with open_progress_bar() as progress:
        counts = session.count_valid_votes(progress)
    if session.has_votes():
        write_dataset(counts, directory, session.dataset_path)
        _print_results(counts, session.dataset_path)
    else:
        print("There are no votes yet.")
