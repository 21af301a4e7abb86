"""A small labelled collection of synthesised music, and helpers that run `train` and `evaluate`."""

import json
import wave

from click.testing import CliRunner

from streamgenre.arrays import SAMPLE_RATE
from tests.support import run_cli, synthesis


def make_bells(duration_s, seed=0):
    """Return the piano at three times its speed and pitch."""
    return synthesis.make_piano(3 * duration_s, seed)[::3]


GENRE_GENERATORS = {"gentle": (synthesis.make_piano, 8), "loud": (synthesis.make_music, 8), "bells": (make_bells, 4)}


def write_wav(path, samples):
    """Write mono samples at the analysis rate, creating the parent directories. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def write_collection(directory):
    """Write a subdirectory of 6 s clips for each genre, and one file that is not audio."""
    for genre, (generate, clip_count) in GENRE_GENERATORS.items():
        for seed in range(clip_count):
            write_wav(directory / genre / f"{genre}-{seed}.wav", generate(6, seed))
    (directory / "loud/broken.mp3").write_text("no audio")
    return directory


def invoke_command(command, *arguments):
    """Run a click command in this process, which saves the import time. Return click's result; errors propagate."""
    return CliRunner().invoke(command, [*map(str, arguments), "--jobs", "1"], catch_exceptions=False)


def run_evaluate(*arguments):
    return json.loads(run_cli("evaluate", "--jobs", 1, "--format", "json", *arguments).stdout)
