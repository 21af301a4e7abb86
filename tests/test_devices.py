"""Capture from ALSA and PulseAudio input devices."""

import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from streamgenre.errors import SourceError
from streamgenre.sources.base import AudioGap, StallMonitor
from streamgenre.sources.device import CaptureQueue, Device, list_input_devices, select_device
from tests.support import require_dependency, run_cli, run_cli_failure, run_ffmpeg, wait_until
from tests.support.pulse import PulseServer


@pytest.fixture
def home_directory(exit_stack):
    """A home directory whose path is short enough for a Unix socket."""
    try:
        list_input_devices()
    except SourceError:
        require_dependency(False, "the PortAudio library")
    return Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))


def test_daemon_labels_a_virtual_alsa_device(launch_daemon, home_directory, speech_then_music_file):
    output_options = ["-ar", 48000, "-ac", 1, "-af", "apad=pad_dur=10", "-f", "s16le"]
    run_ffmpeg("-i", speech_then_music_file, *output_options, home_directory / "in.raw")
    (home_directory / ".asoundrc").write_text(
        f'pcm.sgfile {{ type file; slave.pcm null; file "/dev/null"; infile "{home_directory}/in.raw"; format raw;'
        ' hint.description "f" }'
    )
    assert "device:sgfile" in run_cli("devices", env={"HOME": str(home_directory)}).stdout
    daemon, subscriber = launch_daemon("desk=device:sgfile", env={"HOME": str(home_directory)})
    wait_until(lambda: any(window["end"] > 20 for window in subscriber.select_events("window")))
    daemon.stop()
    # This card runs far faster than real time, which the history's spans cannot represent, so the events are checked.
    wait_until(lambda: len(subscriber.select_events("segment")) >= 2)
    segments = [(event["kind"], event["start"], event["end"]) for event in subscriber.select_events("segment")]
    assert segments[:2] == [("speech", 0, 8), ("music", 8, 18)]


def test_daemon_reconnects_after_device_removal_and_server_restart(
    launch_daemon, spawn_process, home_directory, music_file
):
    (home_directory / ".asoundrc").write_text('pcm.sgpulse { type pulse; device "sg.monitor"; hint.description "p" }')
    run_ffmpeg("-i", music_file, "-ar", 48000, home_directory / "rock.wav")

    def start_server():
        server = PulseServer(home_directory, spawn_process)
        server.add_source("other")
        return server

    def connect_device():
        module_index = server.add_source("sg")
        spawn_process(
            ["paplay", "-d", "sg", home_directory / "rock.wav"], env=server.environment, stderr=subprocess.DEVNULL
        )
        return module_index

    server = start_server()
    module_index = connect_device()
    _, subscriber = launch_daemon("desk=device:sgpulse", env=server.environment)
    subscriber.wait_for_event("change", kind="music")
    server.run_pactl("unload-module", module_index)
    subscriber.wait_for_event("status", state="lost")
    assert subscriber.select_events("segment", kind="music")
    connect_device()
    subscriber.wait_for_event("status", state="live", reconnects=1)
    kill_index = len(subscriber.events)
    server.process.kill()
    server.process.wait()
    subscriber.wait_for_event("status", kill_index, state="lost")
    server = start_server()
    connect_device()
    subscriber.wait_for_event("status", state="live", reconnects=2)


CAPTURE_SCRIPT = """
import sys
from streamgenre.errors import SourceError
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.device import read_device
from streamgenre.sources.pulse import PulsePin

pin = PulsePin()
for _ in sys.stdin:
    peak = None
    try:
        for block in read_device(sys.argv[1], StallMonitor(30), pin):
            if peak is None:
                print("live", flush=True)
            peak = max(peak or 0, abs(block).max(initial=0) if hasattr(block, "shape") else 0)
    except SourceError as error:
        print(f"peak {peak}: {error}", flush=True)
"""


@pytest.mark.parametrize("device_name", ["pulse", "default"])
def test_no_audio_comes_from_a_substitute_pulse_source(spawn_process, home_directory, device_name):
    """The first source is silent, and the substitute carries a tone."""
    server = PulseServer(home_directory, spawn_process)
    server.add_source("microphone")
    server.run_pactl("load-module", "module-sine", "sink=microphone")
    module_index = server.add_source("studio")
    server.run_pactl("set-default-source", "studio.monitor")
    command = [sys.executable, "-c", CAPTURE_SCRIPT, device_name]
    process = spawn_process(command, env=server.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def start_attempt():
        print(file=process.stdin, flush=True)
        return process.stdout.readline()

    for _ in range(2):
        assert start_attempt() == "live\n"
        server.run_pactl("unload-module", module_index)
        assert process.stdout.readline().startswith("peak 0: the PulseAudio source studio.monitor is unavailable")
        assert start_attempt().startswith("peak None: the PulseAudio source studio.monitor is unavailable")
        module_index = server.add_source("studio")
        server.run_pactl("set-default-source", "microphone.monitor")

    server.process.kill()
    server.process.wait()
    (home_directory / ".asoundrc").write_text(f'pcm.!{device_name} {{ type null; hint.description "a sound card" }}')
    assert start_attempt().startswith("peak None: the PulseAudio source studio.monitor is unavailable")


def test_daemon_keeps_its_pulse_source_across_a_worker_restart(launch_daemon, spawn_process, home_directory):
    server = PulseServer(home_directory, spawn_process)
    server.add_source("microphone")
    module_index = server.add_source("studio")
    server.run_pactl("set-default-source", "studio.monitor")
    daemon, subscriber = launch_daemon("desk=device:pulse", env=server.environment)
    subscriber.wait_for_event("status", state="live")
    server.run_pactl("unload-module", module_index)
    detail = subscriber.wait_for_event("status", state="lost")["detail"]
    assert "studio.monitor is unavailable" in detail
    lost_index = len(subscriber.events)
    for worker in daemon.list_workers():
        worker.kill()
    restart_status = wait_until(
        lambda: [event for event in subscriber.select_events("status", lost_index) if event["detail"] != detail]
    )[0]
    subscriber.wait_for_event("status", subscriber.events.index(restart_status), detail=detail)
    assert not subscriber.select_events("status", lost_index, state="live")
    server.add_source("studio")
    server.run_pactl("set-default-source", "microphone.monitor")
    subscriber.wait_for_event("status", lost_index, state="live")


def test_input_overflow_yields_an_audio_gap():
    capture, block = CaptureQueue(16000), np.zeros((8000, 1), np.int16)
    for has_overflow in (False, True):
        capture.enqueue_block(block, 8000, None, SimpleNamespace(input_overflow=has_overflow))
    items = capture.iter_items(StallMonitor(), SimpleNamespace(active=False))
    assert len(next(items)) == 8000 and isinstance(gap := next(items), AudioGap) and gap.duration_s >= 0.5
    with pytest.raises(SourceError, match="stopped"):
        list(items)


def test_devices_are_selected_by_name():
    devices = [Device(index, name, 2, 48000, index == 2) for index, name in enumerate(["USB", "USB Two", "Built-in"])]
    assert [select_device(name, devices).index for name in ("USB", "two", "default")] == [0, 1, 2]
    for name, expected_error in (("us", "several"), ("0", "no such")):
        with pytest.raises(SourceError, match=expected_error):
            select_device(name, devices)


def test_without_portaudio_only_devices_fail(tmp_path, music_file):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    env = {"PYTHONPATH": str(tmp_path)}
    assert "libportaudio2" in run_cli_failure("devices", env=env)
    assert "libportaudio2" in run_cli_failure("label", "device:x", env=env)
    assert '"kind": "music"' in run_cli("label", "--format", "jsonl", music_file, env=env).stdout
