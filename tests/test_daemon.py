"""End-to-end tests of the daemon as a subprocess."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import groupby, pairwise

import pytest

import streamgenre
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.model.serialization import save_model
from tests.support import ROOT, find_free_port, run_cli, run_cli_failure, synthesis, wait_until
from tests.support.broadcast import Broadcast
from tests.support.daemon import Subscriber
from tests.support.stations import iter_paced_chunks, make_response, make_response_head

COMPARED_FIELDS = ("source", "seq", "start", "end", "kind", "genres", "scores", "title", "model")


@pytest.fixture
def live_url(station, long_mp3):
    """The URL of a stream that plays in real time."""
    return station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))


def test_plain_subscriber_receives_the_same_segments_as_label(launch_daemon, show_file):
    daemon, subscriber = launch_daemon("--fast", "--wait-subscribers", 2, f"show={show_file}")
    subscriber.wait_for_event("status", state="connecting")
    time.sleep(1)
    assert not subscriber.select_events("window")
    code = re.search(r"```python\n(import msgpack.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    command = [sys.executable, "-u", "-c", code.replace("tcp://127.0.0.1:5556", daemon.endpoint)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as readme_process:
        assert daemon.process.wait(60) == 0
        first_line = readme_process.stdout.readline()
        readme_process.kill()
    subscriber.wait_for_event("status", state="ended")
    expected_segments = [segment.to_dict() | {"source": "show"} for segment in streamgenre.label(show_file)]
    assert [[event[name] for name in COMPARED_FIELDS] for event in subscriber.select_events("segment")] == [
        [event[name] for name in COMPARED_FIELDS] for event in expected_segments
    ]
    assert set(subscriber.topics) == {f"{name}/show/" for name in ("window", "change", "segment", "status")}
    assert [event["seq"] for event in subscriber.select_events("window")] == list(range(1, 81))
    assert b"speech" in first_line
    assert all(event["confidence"] is None for event in subscriber.select_events("status", genres=[]))


def test_failed_source_sets_exit_status_and_does_not_stop_others(launch_daemon, speech_then_music_file):
    daemon, subscriber = launch_daemon("--fast", "--wait-subscribers", 1, "bad=/no/such.mp3", speech_then_music_file)
    assert daemon.process.wait(60) == 1
    assert "no such file" in subscriber.wait_for_event("status", source="bad", state="ended")["detail"]
    subscriber.wait_for_event("status", source="show", state="ended")
    assert [event["kind"] for event in subscriber.select_events("segment")] == ["speech", "music"]


def test_sigterm_closes_segments_even_during_a_blocked_read(launch_daemon, music_file, station, mp3):
    def respond_then_stall(_):
        yield make_response_head() + mp3
        time.sleep(30)

    daemon, subscriber = launch_daemon(
        "--wait-subscribers", 1, f"file={music_file}", "web=" + station.add_route("/live", respond_then_stall)
    )
    first_window = subscriber.wait_for_event("window", source="file", end=1)
    fourth_window = subscriber.wait_for_event("window", source="file", end=4)
    assert fourth_window["time"] - first_window["time"] > 1.5  # Files play in real time.
    workers = daemon.list_workers()
    assert daemon.stop() == 0 and not any(worker.is_running() for worker in workers)
    for source in ("file", "web"):
        subscriber.wait_for_event("status", source=source, state="ended")
        assert subscriber.select_events("segment", source=source)[-1]["kind"] == "music"


def test_icecast_titles_are_published_and_server_restart_is_an_outage(launch_daemon, icecast, speech_then_music_file):
    url = icecast.start_source("show.mp3", speech_then_music_file)
    daemon, subscriber = launch_daemon(f"radio={url}")
    subscriber.wait_for_event("status", state="live")
    icecast.set_title("show.mp3", "Björk - Jóga")
    subscriber.wait_for_event("title", title="Björk - Jóga")
    assert abs(subscriber.wait_for_event("change", kind="music")["start"] - 8) <= 3
    assert subscriber.wait_for_event("segment", kind="speech")["start"] == 0
    start_index = len(subscriber.events)
    icecast.stop()
    subscriber.wait_for_event("status", start_index, state="lost")
    closed_segment = subscriber.select_events("segment")[-1]
    assert closed_segment["kind"] == "music" and closed_segment["title"] == "Björk - Jóga"
    time.sleep(6)
    icecast.start()
    icecast.start_source("show.mp3", speech_then_music_file)
    subscriber.wait_for_event("status", start_index, state="live")
    resumed_change = subscriber.wait_for_event("change", len(subscriber.events) - 1)
    assert resumed_change["start"] - closed_segment["end"] == pytest.approx(
        resumed_change["start_time"] - closed_segment["end_time"], abs=1.5
    )
    assert resumed_change["start"] - closed_segment["end"] > 5
    daemon.stop()
    spans = json.loads(run_cli("history", "--state-dir", daemon.state_dir, "--format", "json").stdout)
    # The part of the speech that airs again after the restart is a track, and so gets its own row.
    assert [kind for kind, _ in groupby(span["kind"] for span in spans)][:3] == ["speech", "music", "outage"]
    assert all(abs(after["start_time"] - before["end_time"]) < 1.5 for before, after in pairwise(spans))


def test_playlist_is_refetched_on_reconnect_and_credentials_are_redacted(launch_daemon, station, mp3):
    def respond_with_playlist(_):
        path = f"/live?token={len(station.requests)}"
        station.routes = {"/list": respond_with_playlist, path: make_response_head() + mp3}
        yield make_response(f"[playlist]\nFile1={path}\n")

    station.add_route("/list", respond_with_playlist)
    daemon, subscriber = launch_daemon(station.get_url("/list?key=s3cret", "me:s3cret@"), page=True)
    wait_until(lambda: any(status["reconnects"] >= 2 for status in subscriber.select_events("status")))
    http_text = daemon.http_get("/api/sources")[1] + daemon.http_get("/metrics")[1]
    daemon.stop()
    stored_bytes = b"".join(path.read_bytes() for path in daemon.state_dir.rglob("*") if path.is_file())
    assert subscriber.events[0]["source"] == f"127.0.0.1:{station.port}-list"
    assert (
        "s3cret" not in http_text + str(subscriber.events) + daemon.log_path.read_text()
        and b"s3cret" not in stored_bytes
    )
    assert daemon.log_path.read_text().count("lost") == 1


def test_sigkill_preserves_open_segment_and_sequence_numbers(launch_daemon, live_url):
    daemon, subscriber = launch_daemon(f"radio={live_url}")
    wait_until(lambda: any(status["audio_s"] >= 3 for status in subscriber.select_events("status")))
    workers = daemon.list_workers()
    daemon.stop(signal.SIGKILL)
    wait_until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    start_index = len(subscriber.events)
    last_seq = subscriber.select_events("window")[-1]["seq"]
    daemon.start()
    assert subscriber.wait_for_event("window", start_index)["seq"] > last_seq
    daemon.stop()
    spans = json.loads(run_cli("history", "--state-dir", daemon.state_dir, "--format", "json").stdout)
    assert [span["seq"] for span in spans] == [1, 2] and spans[0]["kind"] == "music" and spans[0]["seconds"] >= 2
    start_index = len(subscriber.events)
    last_seq = subscriber.select_events("window")[-1]["seq"]
    daemon.start()
    assert subscriber.wait_for_event("window", start_index)["seq"] == last_seq + 1  # A clean stop skips no `seq`.


def test_killed_worker_is_replaced(launch_daemon, live_url):
    daemon, subscriber = launch_daemon(f"radio={live_url}")
    wait_until(lambda: any(status["audio_s"] >= 3 for status in subscriber.select_events("status")))
    start_index = len(subscriber.events)
    daemon.list_workers()[0].kill()
    assert "worker" in subscriber.wait_for_event("status", start_index, state="lost")["detail"]
    assert subscriber.wait_for_event("segment", start_index)["end"] >= subscriber.select_events("window")[-1]["end"]
    assert (
        subscriber.wait_for_event("change", start_index)["start"]
        > subscriber.wait_for_event("segment", start_index)["end"]
    )


def test_abandoned_file_can_be_removed_and_added_again(launch_daemon, live_url, music_file, tmp_path):
    def write_config(**sources):
        tables = (f'[[sources]]\nname = "{name}"\nlocation = "{location}"\n' for name, location in sources.items())
        config_path.write_text("".join(tables))

    config_path = tmp_path / "config.toml"
    write_config(radio=live_url, file=music_file)
    daemon, subscriber = launch_daemon("--config", config_path)
    subscriber.wait_for_event("window", source="file")
    daemon.list_workers()[0].kill()
    assert "worker" in subscriber.wait_for_event("status", source="file", ending="failed")["detail"]
    write_config(radio=live_url)
    daemon.process.send_signal(signal.SIGHUP)
    subscriber.wait_for_event("status", source="file", ending="removed")
    start_index = len(subscriber.events)
    write_config(radio=live_url, file=music_file)
    daemon.process.send_signal(signal.SIGHUP)
    subscriber.wait_for_event("window", start_index, source="file", end=1)


def test_dead_air_and_excerpt_settings_apply_per_source(launch_daemon, tmp_path):
    audio_path = synthesis.write_audio(
        tmp_path / "quiet.wav",
        synthesis.make_music(10),
        synthesis.make_music(10, seed=1) / 100,
        synthesis.make_music(10, seed=2),
    )
    keys_by_source = {
        "plain": "",
        "brief": "silence_db = -45\nexcerpts = false",
        "strict": "silence_db = -45\ndead_air_s = 5",
    }
    tables = (
        f'[[sources]]\nname = "{name}"\nlocation = "{audio_path}"\n{keys}\n' for name, keys in keys_by_source.items()
    )
    (tmp_path / "config.toml").write_text("".join(tables))
    daemon, subscriber = launch_daemon("--fast", "--wait-subscribers", 1, "--config", tmp_path / "config.toml")
    assert daemon.process.wait(60) == 0
    wait_until(lambda: len(subscriber.select_events("status", ending="finished")) >= len(keys_by_source))
    assert {(event["source"], event["detail"]) for event in subscriber.select_events("status", state="dead_air")} == {
        ("strict", "silence")
    }
    assert {event["source"] for event in subscriber.select_events("segment", kind="silence")} == {"brief", "strict"}
    excerpts = ExcerptStore(daemon.state_dir)
    sources_with_excerpts = {
        event["source"]
        for event in subscriber.select_events("segment")
        if excerpts.find_audio(event["source"], event["start_time"])
    }
    assert sources_with_excerpts == {"plain", "strict"}


def test_sighup_keeps_unchanged_sources_connected(launch_daemon, station, live_url, tmp_path):
    def write_config(text):
        config_path.write_text(
            text + "".join(f'[[sources]]\nname = "{name}"\nlocation = "{live_url}?{name}"\n' for name in names)
        )

    config_path = tmp_path / "config.toml"
    names = ["unchanged", "removed"]
    write_config("")
    daemon, subscriber = launch_daemon("--config", config_path)
    subscriber.wait_for_event("change", source="removed")
    write_config("dead_air = 3\n")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "unknown key `dead_air`" in daemon.log_path.read_text())
    names[1] = "added"
    write_config("")
    daemon.process.send_signal(signal.SIGHUP)
    subscriber.wait_for_event("status", source="removed", state="ended", detail="removed")
    subscriber.wait_for_event("window", source="added")
    assert subscriber.select_events("segment", source="removed")
    assert not subscriber.select_events("segment", source="unchanged")

    save_model(replace(streamgenre.load_model(), name="next"), tmp_path / "next.sgm")
    write_config('model = "next.sgm"\n')
    daemon.process.send_signal(signal.SIGHUP)
    closed_segment = subscriber.wait_for_event("segment", source="unchanged")
    subscriber.wait_for_event("change", source="unchanged", start=closed_segment["end"])
    daemon.stop()
    subscriber.wait_for_event("segment", source="unchanged", model="next")
    assert [path for path, _ in station.requests].count("/live?unchanged") == 1


def test_daemon_runs_with_corrupt_history_pages(launch_daemon, station, long_mp3):
    url = station.add_route("/fm", Broadcast([long_mp3], 120, burst_s=100))
    daemon, subscriber = launch_daemon(f"fm={url}", "--fixed-segments", 1)
    subscriber.wait_for_event("segment", seq=100)
    assert daemon.stop() == 0
    subscriber.wait_for_event("status", state="ended")
    with (daemon.state_dir / "history.sqlite").open("r+b") as file:
        for page in range(2, file.seek(0, os.SEEK_END) // 4096, 2):
            file.seek(page * 4096)
            file.write(b"damage" * 100)
    start_index = len(subscriber.events)
    daemon.start()
    subscriber.wait_for_event("segment", start_index)
    assert daemon.stop() == 0
    event_ids = [(event["daemon"], event["seq"]) for event in subscriber.select_events("segment")]
    assert len(set(event_ids)) == len(event_ids)
    run_cli("report", "--state-dir", daemon.state_dir)


def test_watchdog_is_notified_only_while_analysis_runs(launch_daemon, live_url, tmp_path, exit_stack):
    notify_socket = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify_socket.bind(f"\0streamgenre-{os.getpid()}")
    notify_socket.settimeout(30)
    daemon, subscriber = launch_daemon(live_url, env={"NOTIFY_SOCKET": f"@streamgenre-{os.getpid()}"}, page=True)
    assert notify_socket.recv(99).startswith(b"READY=1") and notify_socket.recv(99) == b"WATCHDOG=1"
    subscriber.wait_for_event("window")
    (worker,) = daemon.list_workers()
    worker.suspend()
    notify_socket.settimeout(3)
    with pytest.raises(TimeoutError):
        for _ in range(20):
            notify_socket.recv(99)
    assert daemon.http_get("/healthz")[0] == 503
    worker.resume()
    notify_socket.settimeout(30)
    assert notify_socket.recv(99) == b"WATCHDOG=1"


def test_port_ipc_path_or_state_directory_in_use_is_rejected(launch_daemon, live_url, tmp_path):
    path = f"ipc://{tmp_path.parent}/{find_free_port()}"
    daemon, _ = launch_daemon(live_url, "--bind", path, page=True)
    with closing(Subscriber(path)) as subscriber, socket.create_server(("127.0.0.1", 0)) as busy_socket:
        subscriber.wait_for_event("status")
        base_arguments = ["run", live_url, "--bind", "tcp://127.0.0.1:*", "--http", "off", "--state-dir", tmp_path]
        assert "already in use" in run_cli_failure(
            *base_arguments, "--bind", f"tcp://127.0.0.1:{busy_socket.getsockname()[1]}"
        )
        assert "already in use" in run_cli_failure(*base_arguments, "--http", daemon.http)
        assert "in use by another" in run_cli_failure(*base_arguments, "--bind", path)
        assert "state directory" in run_cli_failure(*base_arguments, "--state-dir", daemon.state_dir)


def test_demo_prints_the_expected_segments():
    result = run_cli("demo", "--fast", "--bind", "tcp://127.0.0.1:*", "--http", "127.0.0.1:0")
    assert "dead" not in result.stdout + result.stderr
    assert re.findall(r" - \S+ +(\w+)", result.stdout) == ["music", "silence", "music", "noise"]
    assert "electronic" in result.stdout
