"""Input generation, resource measurement and result printing for all benchmarks."""

import csv
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from tests.support import SHARED, run_ffmpeg

DECODE_COMMAND = [sys.executable, "-c", "import av, sys\nfor _ in av.open(sys.argv[1]).decode(audio=0): pass"]
PROGRAMME_PATH = SHARED / "audio/programme.mp3"
_TIME_COMMAND = ["/usr/bin/time", "--format", "%U %S %M", "--output"]
_ENCODER_OPTIONS = {
    "mp3": ["-b:a", "128k"],
    "aac": ["-b:a", "128k"],
    "opus": ["-b:a", "96k", "-ar", 48000],
    "wav": [],
    "flac": [],
}
_STEREO_FILTER = "pan=stereo|c0=c0|c1=c0,adelay=0|11"
"""Delays the right channel by 11 ms, because identical channels would halve the codec's work."""

# Subprocesses inherit these, so that YAMNet and musicnn are not charged for idle threads either.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class CommandCost(NamedTuple):
    """The resource usage and output of one run of a command."""

    wall_s: float
    cpu_s: float
    peak_memory_mb: float
    stdout: bytes


class ResourceUsage(NamedTuple):
    """The cumulative CPU time, resident memory and open file descriptors of a running daemon."""

    cpu_s: float
    memory_mb: float
    descriptor_count: int

    @classmethod
    def from_pid(cls, pid: int) -> "ResourceUsage":
        """Sum the usage of process `pid` and its direct children."""
        parent = psutil.Process(pid)
        processes = [parent, *parent.children()]
        return cls(
            cpu_s=sum(map(read_cpu_time, processes)),
            memory_mb=sum(process.memory_info().rss for process in processes) / 1e6,
            descriptor_count=sum(process.num_fds() for process in processes),
        )


@dataclass(frozen=True)
class BenchmarkContext:
    """The directories and options of one benchmark.

    All benchmarks share `work_directory`, a cache that may outlive the run. `scratch_directory` starts empty.
    """

    corpus_directory: Path
    work_directory: Path
    scratch_directory: Path
    cpu_share: float | None = None

    def read_clip_rows(self) -> list[dict[str, str]]:
        """Return the rows of the corpus's `clips.tsv`."""
        with (self.corpus_directory / "clips.tsv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t"))

    def make_audio_file(self, suffix: str, duration_s: int) -> Path:
        """Return the path of the test programme, looped to `duration_s`, as 44.1 kHz stereo (48 kHz for Opus)."""
        encoded_path = self.work_directory / f"once.{suffix}"
        looped_path = self.work_directory / f"{duration_s}.{suffix}"
        if not encoded_path.exists():
            options = ["-af", _STEREO_FILTER, "-ar", 44100, *_ENCODER_OPTIONS[suffix]]
            run_ffmpeg("-i", PROGRAMME_PATH, *options, encoded_path)
        if not looped_path.exists():
            codec_options = [] if suffix == "flac" else ["-c", "copy"]
            run_ffmpeg("-stream_loop", -1, "-i", encoded_path, "-t", duration_s, *codec_options, looped_path)
        return looped_path

    def measure_command(
        self, command: Sequence[object], stdin: IO[bytes] | None = None, run_count: int = 1
    ) -> CommandCost:
        """Run `command` `run_count` times, and return the cost of the run with the median wall time.

        GNU time starts the command, so that the peak memory excludes what a fork of this process would inherit.
        """
        usage_path = self.scratch_directory / "time"
        timed_command = [*_TIME_COMMAND, str(usage_path), *map(str, command)]
        costs = []
        for _ in range(run_count):
            start_time = time.perf_counter()
            result = subprocess.run(timed_command, stdin=stdin, capture_output=True, check=True)
            wall_s = time.perf_counter() - start_time
            user_s, system_s, peak_memory_kib = map(float, usage_path.read_text().split())
            costs.append(CommandCost(wall_s, user_s + system_s, peak_memory_kib * 1024 / 1e6, result.stdout))
        return sorted(costs)[run_count // 2]


def read_cpu_time(process: psutil.Process) -> float:
    """Return the user and system CPU seconds of `process`, excluding its children."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def count_worker_exits(log_text: str) -> int:
    """Count the lines of a daemon's log that report the exit of a worker process."""
    return len(re.findall(r"a worker with \d+ sources", log_text))


def print_result(description: str, value: str) -> None:
    print(f"{description:<57} {value}", flush=True)
