"""Adds streams until the daemon loses audio or the 99th percentile of window latency reaches `MAX_LATENCY_MS`."""

from benchmarks.common import BenchmarkContext, print_result
from benchmarks.streams import PROBE_COUNT, run_streams

INITIAL_STREAM_COUNT = 700
STREAM_COUNT_STEP = 100
STEP_DURATION_S = 60


def main(context: BenchmarkContext) -> None:
    stream_count = INITIAL_STREAM_COUNT
    while run_streams(context, stream_count, PROBE_COUNT, STEP_DURATION_S).is_within_capacity:
        stream_count += STREAM_COUNT_STEP
    print_result("the first load above capacity", f"{stream_count} streams")
