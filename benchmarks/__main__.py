"""Runs the named benchmarks, or all of them, and prints one line per result."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.common import BenchmarkContext

BENCHMARK_NAMES = (
    "files",
    "interfaces",
    "importing",
    "history",
    "sinks",
    "page",
    "dead_air",
    "extend",
    "audit",
    "tracks",
    "mulan",
    "cal500",
    "growth",
    "papers",
    "streams",
    "capacity",
    "overload",
    "faults",
    "week",
    "fuzz",
)
CORPUS_BENCHMARK_NAMES = {"files", "papers", "dead_air", "extend", "audit", "tracks"}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARK_NAMES))
parser.add_argument(
    "--corpus", type=Path, metavar="DIRECTORY", help="the corpus directory, with clips.tsv and the YAMNet model"
)
parser.add_argument(
    "--work", type=Path, metavar="DIRECTORY", help="a directory that caches generated audio and features between runs"
)
parser.add_argument(
    "--cpu-share",
    type=float,
    metavar="FRACTION",
    help="for overload: run one worker, limited to this fraction of a core",
)
arguments = parser.parse_args()
names = arguments.names or BENCHMARK_NAMES
if unknown_names := set(names) - set(BENCHMARK_NAMES):
    parser.error(f"unknown benchmark {min(unknown_names)!r}")
if not arguments.corpus and CORPUS_BENCHMARK_NAMES.intersection(names):
    parser.error(f"these benchmarks require --corpus: {', '.join(sorted(CORPUS_BENCHMARK_NAMES))}")
with tempfile.TemporaryDirectory() as temporary_directory:
    work_directory = arguments.work or Path(temporary_directory)
    work_directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(f"== {name}", flush=True)
        scratch_directory = Path(temporary_directory, name)
        scratch_directory.mkdir()
        context = BenchmarkContext(arguments.corpus, work_directory, scratch_directory, arguments.cpu_share)
        import_module(f"benchmarks.{name}").main(context)
