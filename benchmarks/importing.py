"""`import` of a day of hourly files on two cores, compared with `label` on one core."""

import os
import shutil

from benchmarks.common import BenchmarkContext, print_result
from tests.support import COMMAND

FILE_COUNT = 24


def main(context: BenchmarkContext) -> None:
    input_directory = context.scratch_directory / "day"
    input_directory.mkdir()
    hour_path = context.make_audio_file("mp3", 3600)
    for hour in range(FILE_COUNT):
        shutil.copyfile(hour_path, input_directory / f"fm_2026-12-04_{hour:02}-00.mp3")
    first_core, second_core = sorted(os.sched_getaffinity(0))[:2]

    label_cost = context.measure_command(["taskset", "-c", first_core, *COMMAND, "label", input_directory])
    print_result(
        f"label, {FILE_COUNT} hourly files on one core", f"{label_cost.wall_s:.1f} s, {label_cost.cpu_s:.1f} CPU s"
    )
    import_arguments = ["fm", input_directory, "--tz", "UTC", "--state-dir", context.scratch_directory / "state"]
    import_command = ["taskset", "-c", f"{first_core},{second_core}", *COMMAND, "import", *import_arguments]
    import_cost = context.measure_command(import_command)
    speedup = label_cost.wall_s / import_cost.wall_s
    print_result(
        "import, the same on two cores, with excerpts",
        f"{import_cost.wall_s:.1f} s, {import_cost.cpu_s:.1f} CPU s: {speedup:.2f} times as fast",
    )
    repeat_cost = context.measure_command(import_command)
    print_result("import, repeated with no new files", f"{repeat_cost.wall_s:.2f} s")
