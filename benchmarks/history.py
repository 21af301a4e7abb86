"""Query latency for one week of a history that holds a year of 20 stations."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.common import BenchmarkContext, print_result
from streamgenre.history.schema import connect_history
from tests.support import COMMAND, wait_until
from tests.support.daemon import Daemon

STATION_COUNT = 20
SEGMENT_DURATION_S = 150
HISTORY_DURATION_S = 365 * 86400
GENRES = "rock pop jazz soul folk blues electronic hip-hop country latin classical reggae world ambient".split()
QUOTA_CONFIG = '[[quotas]]\nname = "jazz"\ngenre = "jazz"\nat_most = 0.9\ndays = "mon-fri"\nhours = "06:00-18:00"\n'
REPORT_FORMATS = ("table", "csv", "json", "html")
QUERIES = (
    *(f"report --by {period} --format {name}" for period in ("total", "day", "hour") for name in REPORT_FORMATS),
    "history --source station3",
    "history",
    "history --format csv",
    "history --format json",
)
API_PATHS = ("/api/report?since=7d", "/api/report?since=7d&source=station3", "/api/history?since=6h&limit=100000")


def _generate_span_rows() -> Iterator[tuple[object, ...]]:
    """Yield rows of `spans` in which every station plays every genre, which maximizes the aggregated rows per hour."""
    rng = random.Random(0)
    genre_sets = [json.dumps(rng.sample(GENRES, rng.choice([1, 1, 2]))) for _ in range(180)]
    genre_sets += [json.dumps(["rock", "metal"]), json.dumps(["soul", "funk"])] * 10
    now = int(time.time())
    for seq, start_time in enumerate(range(now - HISTORY_DURATION_S, now - SEGMENT_DURATION_S, SEGMENT_DURATION_S)):
        for index in range(STATION_COUNT):
            labels = "music", rng.choice(genre_sets), f"Some Artist - Title {seq}"
            yield f"station{index}", start_time, start_time + SEGMENT_DURATION_S, *labels, seq, rng.random(), "a model"


def main(context: BenchmarkContext) -> None:
    daemon = Daemon(context.scratch_directory, "--wait-subscribers", 1, context.make_audio_file("mp3", 60), page=True)
    daemon.state_dir.mkdir()
    with closing(connect_history(daemon.state_dir, write=True)) as connection, connection:
        cursor = connection.executemany(
            f"INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?{', NULL' * 6})", _generate_span_rows()
        )
        print_result("segments", f"{cursor.rowcount:,}")

    week_options = ["--state-dir", daemon.state_dir, "--since", "100d", "--until", "93d"]
    for query in QUERIES:
        cost = context.measure_command([*COMMAND, *query.split(), *week_options], run_count=3)
        print_result(query, f"{cost.wall_s:.2f} s")
    config_path = context.scratch_directory / "quota.toml"
    config_path.write_text(QUOTA_CONFIG)
    cost = context.measure_command([*COMMAND, "report", "--config", config_path, *week_options], run_count=3)
    print_result("report --config", f"{cost.wall_s:.2f} s")

    daemon.start()
    try:
        wait_until(lambda: daemon.http_get("/api/sources")[0] == 200)
        for path in API_PATHS:
            start_time = time.perf_counter()
            assert daemon.http_get(path)[0] == 200
            print_result(path, f"{time.perf_counter() - start_time:.2f} s")
    finally:
        daemon.stop()
