"""The time invariants: a source's spans never overlap, never end in the future, and sum to the elapsed time."""

import time

import numpy as np
import pytest

from streamgenre.daemon.jitter_buffer import StreamClock
from tests.support import run_cli, run_ffmpeg, wait_until
from tests.support.audit import HistoryAudit
from tests.support.broadcast import Broadcast, SteppedClock, count_covered_seconds
from tests.support.simulation import Simulation
from tests.support.stations import make_response

ROUNDING_S = 0.01


@pytest.mark.parametrize("seed", range(30))
def test_time_invariants_hold_in_simulation(seed, tmp_path):
    assert Simulation(seed, tmp_path).run(fault_count=30).list_violations() == []


@pytest.mark.parametrize("seed", range(15))
def test_irregular_bursts_cause_no_overlap_or_future_timestamps(seed, tmp_path, caplog):
    assert Simulation(seed, tmp_path, has_irregular_bursts=True).run(fault_count=30).list_violations() == []
    assert "already has" not in caplog.text  # The history's overlap check was not triggered.


@pytest.mark.parametrize("drift", [-0.01, -2e-4, 2e-4, 0.01])
def test_stream_clock_tracks_drift_for_a_day_despite_jitter(drift):
    clock = StreamClock(0, 0)
    for second, delay_s in enumerate(np.random.default_rng(0).exponential(0.5, 86400).tolist()):
        clock.record_arrival(second, second * (1 + drift) + delay_s)
    assert clock.get_air_time(second) == pytest.approx(second * (1 + drift), abs=0.1 + 60 * abs(drift))


def assert_time_invariants(state_dir, source, now, expected_s, tolerance_s=3):
    audit = HistoryAudit.from_history(state_dir, source, now)
    assert audit.overlap_s < ROUNDING_S and audit.ahead_s < ROUNDING_S
    assert audit.total_s == pytest.approx(expected_s, abs=tolerance_s)
    return audit


def wait_for_windows(subscriber, sources, window_count=2):
    """Wait until each of `sources` has published `window_count` more windows."""
    start_index = len(subscriber.events)
    wait_until(
        lambda: all(
            len(subscriber.select_events("window", start_index, source=name)) >= window_count for name in sources
        )
    )


def test_long_bursts_count_once_across_disconnect_crash_and_restart(launch_daemon, station, long_mp3):
    broadcasts = {f"s{index}": Broadcast([long_mp3], 120, burst_s=60) for index in range(4)}
    daemon, subscriber = launch_daemon(
        *(f"{name}={station.add_route('/' + name, broadcast)}" for name, broadcast in broadcasts.items())
    )
    wait_for_windows(subscriber, broadcasts, 60)
    for broadcast in broadcasts.values():
        broadcast.close_connections()
    wait_until(lambda: all(subscriber.select_events("status", source=name, reconnects=1) for name in broadcasts))
    wait_for_windows(subscriber, broadcasts)
    daemon.list_workers()[0].kill()
    wait_until(lambda: all(subscriber.select_events("status", source=name, reconnects=2) for name in broadcasts))
    wait_for_windows(subscriber, broadcasts)
    assert daemon.stop() == 0
    wait_until(lambda: len(subscriber.select_events("status", state="ended")) == len(broadcasts))
    daemon.start()
    wait_for_windows(subscriber, broadcasts)
    assert daemon.stop() == 0
    for name, broadcast in broadcasts.items():
        assert (
            assert_time_invariants(
                daemon.state_dir, name, time.time(), count_covered_seconds(broadcast.sent_intervals)
            ).outage_s
            == 0
        )
    assert "already has" not in daemon.log_path.read_text()


def test_wall_clock_steps_preserve_total_time(launch_daemon, station, long_mp3, tmp_path):
    clock = SteppedClock(tmp_path)
    broadcast = Broadcast([long_mp3], 120, burst_s=25)
    start_time = time.monotonic()
    sources = [f"fm={station.add_route('/fm', broadcast)}", f"down={station.get_url('/down')}"]
    daemon, subscriber = launch_daemon(*sources, "--fixed-segments", 2, env=clock.env)
    subscriber.wait_for_event("segment")
    for step_s in (-3600, 7200):
        clock.step_by(step_s)
        wait_until(lambda: abs(subscriber.select_events("segment")[-1]["end_time"] - clock.read_time()) < 30)
    assert daemon.stop() == 0
    assert_time_invariants(daemon.state_dir, "fm", clock.read_time(), count_covered_seconds(broadcast.sent_intervals))
    audit = HistoryAudit.from_history(daemon.state_dir, "down", clock.read_time())
    assert 0 < audit.outage_s < time.monotonic() - start_time


def test_fast_backdates_a_file_and_counts_its_time_once(show_file, tmp_path):
    command = ["run", "--fast", show_file, "--state-dir", tmp_path, "--bind", "tcp://127.0.0.1:*", "--http", "off"]
    run_cli(*command)
    end_time = time.time()
    assert_time_invariants(tmp_path, show_file.stem, end_time, 80, tolerance_s=0.2)
    assert "already has" in run_cli(*command).stderr
    assert_time_invariants(tmp_path, show_file.stem, time.time(), 80, tolerance_s=time.time() - end_time + 5)


def test_fast_stores_all_of_a_recording_whose_container_understates_its_duration(station, tmp_path):
    parts = []
    for duration_s, bitrate in ((5, "64k"), (395, "8k")):
        run_ffmpeg(
            "-f", "lavfi", "-i", "anullsrc=r=8000:cl=mono", "-t", duration_s, "-b:a", bitrate, tmp_path / "part.mp3"
        )
        parts.append((tmp_path / "part.mp3").read_bytes())
    (path := tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    url = station.add_route("/joined.mp3", make_response(path.read_bytes(), ETag="1"))
    options = ["--fixed-segments", 20, "--state-dir", tmp_path, "--bind", "tcp://127.0.0.1:*", "--http", "off"]
    run_cli("run", "--fast", f"file={path}", f"download={url}", *options)
    for source in ("file", "download"):
        assert_time_invariants(tmp_path, source, time.time(), 400, tolerance_s=0.5)
