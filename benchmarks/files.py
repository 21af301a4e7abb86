"""The speed and memory of `label` on files, compared with YAMNet and musicnn."""

import sys

from benchmarks.common import DECODE_COMMAND, BenchmarkContext, print_result
from tests.support import COMMAND, SHARED

CLIP_COUNT = 1000
LABEL_COMMAND = [*COMMAND, "label"]
BASELINE_COMMAND = [sys.executable, SHARED / "peers/peers.py"]


def main(context: BenchmarkContext) -> None:
    hour_path = context.make_audio_file("mp3", 3600)
    hour_cost = context.measure_command([*LABEL_COMMAND, hour_path], run_count=3)
    print_result(
        "label, an hour of MP3",
        f"{hour_cost.cpu_s:.2f} CPU s, {hour_cost.wall_s:.2f} s, {hour_cost.peak_memory_mb:.0f} MB",
    )
    cost = context.measure_command([*DECODE_COMMAND, hour_path], run_count=3)
    print_result("PyAV's decoding alone, with no resampling", f"{cost.cpu_s:.2f} CPU s")
    for name, model, run_count in (("YAMNet", context.corpus_directory / "yamnet", 3), ("musicnn", "musicnn-msd", 1)):
        cost = context.measure_command([*BASELINE_COMMAND, model, hour_path], run_count=run_count)
        print_result(
            f"{name}, the same hour", f"{cost.cpu_s:.2f} CPU s: {cost.cpu_s / hour_cost.cpu_s:.2f} times label's"
        )
    cost = context.measure_command([*LABEL_COMMAND, context.make_audio_file("mp3", 36000)])
    print_result(
        "label, ten hours",
        f"{cost.cpu_s:.1f} CPU s: {cost.cpu_s / hour_cost.cpu_s:.1f} times one hour, {cost.peak_memory_mb:.0f} MB",
    )
    cost = context.measure_command([*LABEL_COMMAND, SHARED / "audio/fma-000459.mp3"], run_count=7)
    print_result("label, one 30 s clip", f"{cost.wall_s:.2f} s")
    cost = context.measure_command([*COMMAND, "--help"], run_count=7)
    print_result("--help", f"{cost.wall_s:.2f} s")

    clip_paths = [context.corpus_directory / row["path"] for row in context.read_clip_rows() if row["split"] == "test"]
    serial_s, parallel_s = (
        context.measure_command([*LABEL_COMMAND, "--jobs", job_count, *clip_paths[:CLIP_COUNT]]).wall_s
        for job_count in (1, 2)
    )
    print_result(
        f"label, {CLIP_COUNT:,} clips, one job and two",
        f"{serial_s:.1f} s and {parallel_s:.1f} s: {serial_s / parallel_s:.2f} times as fast",
    )
