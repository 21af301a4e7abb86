"""Startup and shutdown with a seccomp sandbox, early signals, closed streams and an unwritable history."""

import ctypes
import ctypes.util
import errno
import json
import os
import resource
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import psutil
import pytest

from streamgenre.history.query import Query, query_spans
from tests.support import COMMAND, ROOT, require_dependency, require_program, run_cli, wait_until
from tests.support.broadcast import Broadcast

SYSTEM_UNIT = ROOT / "systemd/streamgenre.service"
FREE_PORT_OPTIONS = ["--bind", "tcp://127.0.0.1:*", "--http", "127.0.0.1:0"]
_SECCOMP_ALLOW = 0x7FFF0000
_SECCOMP_ERRNO = 0x00050000


def expand_syscall_groups(names):
    """Return the system calls in `names`, with systemd's @groups expanded."""
    calls = {name for name in names if not name.startswith("@")}
    if groups := set(names) - calls:
        listing = subprocess.check_output([require_program("systemd-analyze"), "syscall-filter", *groups], text=True)
        members = [line.strip() for line in listing.splitlines() if line.startswith(" ") and "#" not in line]
        calls |= expand_syscall_groups(members)
    return calls


def parse_allowed_syscalls(unit):
    allowed_calls = expand_syscall_groups(["@default"])
    for line in unit.read_text().splitlines():
        key, _, value = line.partition("=")
        if key == "SystemCallFilter":
            calls = expand_syscall_groups(value.removeprefix("~").split())
            allowed_calls = allowed_calls - calls if value.startswith("~") else allowed_calls | calls
    return allowed_calls


def create_sandbox_preexec(allowed_calls):
    """Return a `preexec_fn` that drops root's privileges and permits only `allowed_calls`."""
    seccomp = ctypes.CDLL(require_dependency(ctypes.util.find_library("seccomp"), "libseccomp"))
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_SECCOMP_ERRNO | errno.EPERM))
    for name in allowed_calls:
        seccomp.seccomp_rule_add(rules, _SECCOMP_ALLOW, seccomp.seccomp_syscall_resolve_name(name.encode()), 0)
    libc = ctypes.CDLL(None)

    def enter_sandbox():
        if os.geteuid() == 0:  # In a new user namespace root has no privileges, but can still read its Python.
            assert libc.unshare(0x10000000) == 0
        assert seccomp.seccomp_load(rules) == 0

    return enter_sandbox


@pytest.mark.parametrize("extra_denied_calls", [set(), {"sched_setaffinity"}])
def test_daemon_runs_under_the_unit_syscall_filter_with_read_only_home(
    speech_then_music_file, tmp_path, extra_denied_calls
):
    home, state_dir = tmp_path / "home", tmp_path / "state"
    home.mkdir(0o555)
    core_count = len(os.sched_getaffinity(0))  # With one worker per core, the workers are pinned.
    sources = [f"s{index}={speech_then_music_file}" for index in range(core_count)]
    result = subprocess.run(
        [*COMMAND, "run", "--fast", "--workers", str(core_count), *FREE_PORT_OPTIONS, *sources],
        env={"HOME": str(home), "STATE_DIRECTORY": str(state_dir)},
        preexec_fn=create_sandbox_preexec(parse_allowed_syscalls(SYSTEM_UNIT) - extra_denied_calls),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert sum(span.duration_s for span in query_spans(state_dir, Query())) == pytest.approx(18 * core_count, rel=0.02)


def test_units_are_valid_and_system_unit_is_hardened():
    analyze_path = require_program("systemd-analyze")
    for unit in (SYSTEM_UNIT, ROOT / "systemd/user/streamgenre.service"):
        result = subprocess.run([analyze_path, "verify", unit], capture_output=True, text=True)
        assert result.returncode == 0 and "streamgenre" not in result.stderr
    security_command = [analyze_path, "security", "--offline=true", "--threshold=25", SYSTEM_UNIT]
    subprocess.run(security_command, check=True, capture_output=True)
    assert "valid" in run_cli("run", "--check", "--config", ROOT / "systemd/streamgenre.toml").stdout


def wait_for_library(process, name):
    """Wait until `process` has mapped the library `name`, which happens during its imports."""
    maps_path = f"/proc/{process.pid}/maps"
    while name not in open(maps_path).read():  # noqa: SIM115
        assert process.poll() is None
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("command", "signal_number", "expected_status"),
    [("run", signal.SIGINT, 0), ("run", signal.SIGTERM, 0), ("label", signal.SIGINT, 130)],
)
def test_stop_signal_during_imports_prints_no_traceback(
    spawn_process, station, long_mp3, command, signal_number, expected_status
):
    url = station.add_route("/fm", Broadcast([long_mp3], 120))
    process = spawn_process(
        [*COMMAND, command, url, *(FREE_PORT_OPTIONS if command == "run" else [])], stderr=subprocess.PIPE
    )
    wait_for_library(process, "numpy")
    process.send_signal(signal_number)
    assert b"Traceback" not in process.communicate(timeout=30)[1] and process.returncode == expected_status


def test_sighup_during_imports_does_not_stop_the_daemon(launch_daemon, music_file):
    daemon, subscriber = launch_daemon(music_file)
    wait_for_library(daemon.process, "numpy")
    daemon.process.send_signal(signal.SIGHUP)
    subscriber.wait_for_event("status", state="live")


def run_redirected(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True)


def test_the_daemon_needs_no_standard_streams(speech_then_music_file, tmp_path):
    result = run_redirected(
        "<&- >&- 2>&-", "run", "--fast", speech_then_music_file, "--state-dir", tmp_path, *FREE_PORT_OPTIONS
    )
    assert result.returncode == 0 and [span.kind for span in query_spans(tmp_path, Query())] == ["speech", "music"]


@pytest.mark.parametrize(
    ("redirection", "arguments", "expected_message"),
    [
        (">&-", ["--help"], "closed"),
        (">&-", ["model"], "closed"),
        (">&-", ["demo", "--fast", *FREE_PORT_OPTIONS], "closed"),
        (">/dev/full", ["model"], "No space"),
    ],
)
def test_unwritable_stdout_is_a_one_line_error(redirection, arguments, expected_message):
    result = run_redirected(redirection, *arguments)
    assert (
        result.returncode == 1
        and expected_message in result.stderr.splitlines()[-1]
        and "Traceback" not in result.stderr
    )


def lock_history(daemon, exit_stack):
    database = exit_stack.enter_context(closing(sqlite3.connect(daemon.state_dir / "history.sqlite")))
    database.execute("BEGIN IMMEDIATE")
    return database.close


def limit_file_size(daemon, _exit_stack):
    """Simulate a full disk. The write-ahead log is the largest file, so it cannot grow."""
    max_bytes = max(path.stat().st_size for path in daemon.state_dir.glob("history.sqlite*"))
    psutil.Process(daemon.process.pid).rlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    return lambda: None


@pytest.mark.parametrize(
    ("block_writes", "signal_number"),
    [(lock_history, signal.SIGTERM), (limit_file_size, signal.SIGTERM), (limit_file_size, signal.SIGKILL)],
)
def test_unwritable_history_never_reuses_a_seq_and_exits_with_1(
    launch_daemon, station, long_mp3, exit_stack, block_writes, signal_number
):
    url = station.add_route("/fm", Broadcast([long_mp3], 120, burst_s=2))
    daemon, subscriber = launch_daemon(f"fm={url}", "--fixed-segments", 1)
    subscriber.wait_for_event("segment")
    unblock_writes = block_writes(daemon, exit_stack)
    subscriber.wait_for_event("segment", seq=subscriber.select_events("segment")[-1]["seq"] + 2)
    exit_status = daemon.stop(signal_number)
    unblock_writes()
    if signal_number == signal.SIGTERM:
        assert exit_status == 1 and "for the next start, and 0 are lost" in daemon.log_path.read_text().splitlines()[-1]
    start_index = len(subscriber.events)
    daemon.start()
    wait_until(
        lambda: (
            subscriber.select_events("status", start_index, state="connecting")
            or subscriber.select_events("window", start_index)
        )
    )
    subscriber.wait_for_event("segment", len(subscriber.events))
    assert daemon.stop() == 0
    for type_name in ("segment", "change", "window", "status"):
        seqs = [event["seq"] for event in subscriber.select_events(type_name)]
        assert seqs == sorted(set(seqs))
    if signal_number == signal.SIGTERM:
        stored_spans = json.loads(run_cli("history", "--state-dir", daemon.state_dir, "--format", "json").stdout)
        assert {event["seq"] for event in subscriber.select_events("segment")} <= {span["seq"] for span in stored_spans}
