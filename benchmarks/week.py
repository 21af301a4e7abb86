"""A check for memory and file descriptor leaks: a week of audio through `run --fast`."""

import struct
import subprocess
import time

from benchmarks.common import PROGRAMME_PATH, BenchmarkContext, ResourceUsage, print_result
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.sources.samples import read_samples
from tests.support import COMMAND
from tests.support.daemon import Daemon

DAY_S = 86400
BYTES_PER_SECOND = 2 * SAMPLE_RATE
AU_HEADER = struct.pack(">4s5I", b".snd", 24, 0xFFFFFFFF, 3, SAMPLE_RATE, 1)
"""The header of a Sun AU stream of unknown length, in 16-bit big-endian mono PCM."""


def main(context: BenchmarkContext) -> None:
    pcm = (read_samples(PROGRAMME_PATH).clip(-1, 1) * 32767).astype(">i2").tobytes()
    arguments = Daemon(context.scratch_directory, "--fast", "-", page=True).arguments
    written_s = 0.0
    usages = []
    with subprocess.Popen([*COMMAND, *arguments], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdin.write(AU_HEADER)
        for day in range(1, 8):
            while written_s < day * DAY_S:
                written_s += process.stdin.write(pcm) / BYTES_PER_SECOND
            time.sleep(1)
            usage = ResourceUsage.from_pid(process.pid)
            usages.append(usage)
            print_result(f"after day {day}", f"{usage.memory_mb:.1f} MB, {usage.descriptor_count} descriptors")
    memory_growth = usages[-1].memory_mb / usages[0].memory_mb - 1
    print_result("memory growth from day 1 to day 7; exit status", f"{memory_growth:+.1%}; {process.returncode}")
