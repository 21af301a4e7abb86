"""Runs the `streamgenre` command, through which the model card's metrics are measured."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from streamgenre.events import AnyEvent, event_from_dict


def run_cli(*arguments: object) -> str:
    command = [sys.executable, "-m", "streamgenre", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout


def label_sources(model_path: Path, sources: Sequence[Path | str], *options: object) -> dict[str, list[AnyEvent]]:
    """Return the events of each path or URL in `sources`, keyed by its string."""
    output = run_cli("label", "--model", model_path, "--jobs", 2, "--format", "jsonl", *options, *sources)
    events = defaultdict(list)
    for line in output.splitlines():
        event = event_from_dict(json.loads(line))
        events[event.source].append(event)
    return events
