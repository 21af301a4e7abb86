"""The effect of command-line options of `run`, `listen`, `now` and `correct`."""

import json
import select
import subprocess

import numpy as np

from streamgenre.history.schema import format_segment_id
from tests.support import COMMAND, find_free_port, run_cli, run_cli_failure, synthesis
from tests.support.collection import write_wav
from tests.support.history import NOON, make_segment, run_query, write_history


def test_public_allows_non_loopback_addresses(tmp_path):
    """`--check` validates the settings and binds nothing."""
    source = write_wav(tmp_path / "a.wav", synthesis.make_silence(1))
    bind_option = ["--bind", f"tcp://0.0.0.0:{find_free_port()}"]
    http_option = ["--http", f"0.0.0.0:{find_free_port()}"]
    assert "public_events" in run_cli_failure("run", "--check", source, *bind_option)
    assert "public_http" in run_cli_failure("run", "--check", source, *http_option)
    assert "valid" in run_cli("run", "--check", source, *bind_option, *http_option, "--public").stdout


def test_run_applies_max_segment_and_silence_db(launch_daemon, tmp_path):
    music = synthesis.make_music(25)
    sources = write_wav(tmp_path / "loud.wav", music), write_wav(tmp_path / "quiet.wav", music[:160000] / 30)
    _, subscriber = launch_daemon("--fast", "--wait-subscribers", 1, "--max-segment", 10, "--silence-db", -35, *sources)
    for name in ("loud", "quiet"):
        subscriber.wait_for_event("status", source=name, state="ended")
    durations_s = [
        event["end"] - event["start"] for event in subscriber.select_events("segment", source="loud", kind="music")
    ]
    assert (max(durations_s), round(sum(durations_s))) == (10, 25)
    assert {event["kind"] for event in subscriber.select_events("segment", source="quiet")} == {"silence"}


def test_listen_and_now_use_their_curve_keys(launch_daemon, spawn_process, music_file, tmp_path):
    (tmp_path / "clients").mkdir()
    for name in ("server", "clients/client"):
        run_cli("keys", tmp_path / name)
    (tmp_path / "c.toml").write_text('[curve]\nsecret_key = "server.key_secret"\nclients = "clients"\n')
    daemon, unauthenticated_subscriber = launch_daemon(f"fm={music_file}", "--config", tmp_path / "c.toml")
    key_options = ["--server-key", tmp_path / "server.key", "--client-key", tmp_path / "clients/client.key_secret"]
    listener = spawn_process(
        [*COMMAND, "listen", daemon.endpoint, "--format", "jsonl", *key_options], stdout=subprocess.PIPE
    )
    assert json.loads(listener.stdout.readline())["source"] == "fm"
    assert run_cli("now", daemon.endpoint, *key_options).stdout.startswith("fm")
    assert not unauthenticated_subscriber.events


def test_hold_shortens_the_time_before_a_turn(launch_daemon, spawn_process, tmp_path):
    """The music is shorter than the default hold time, with which there would be no turn."""
    source = write_wav(
        tmp_path / "fm.wav", np.r_[synthesis.make_speech(8), synthesis.make_piano(8), synthesis.make_speech(8, seed=1)]
    )
    daemon, _ = launch_daemon("--fast", "--wait-subscribers", 2, source)
    listener = spawn_process([*COMMAND, "listen", daemon.endpoint, "--turns", "--hold", 1], stdout=subprocess.PIPE)
    assert select.select([listener.stdout], [], [], 40)[0]
    assert listener.stdout.readline().startswith(b"fm began ")


def test_new_genre_accepts_a_label_that_no_model_has(tmp_path):
    write_history(tmp_path, [make_segment(0, 60, "jazz")])
    arguments = [format_segment_id("a", NOON), "--genre", "Zydeco"]
    assert "no genre 'Zydeco'" in run_cli_failure("correct", "--state-dir", tmp_path, *arguments)
    correction = json.loads(run_query("correct", tmp_path, *arguments, "--new-genre", "--format", "jsonl"))
    assert correction["genres"] == ["zydeco"]
