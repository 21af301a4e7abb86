"""By default, no network connection is made and no identifier is stored.

Each program runs in a network namespace that has only loopback, so a failure here sends nothing either.
"""

import re
import subprocess
import sys

import pytest

from tests.support import COMMAND, require_dependency, require_program

SYSTEM_CALLS = "connect,sendto,sendmsg,sendmmsg"
LINGER_S = 12
"""ONNX Runtime's telemetry first connects about 10 s after the library is loaded."""
API_SCRIPT = """
import sys, time, numpy, streamgenre
list(streamgenre.label(sys.argv[1]))
streamgenre.Labeler().push(numpy.zeros(32000))
time.sleep(float(sys.argv[2]))
"""


@pytest.fixture
def trace_command(spawn_process, tmp_path):
    """Return a function that starts a command under strace in a network namespace.

    That function returns another, which waits for the command and lists its network calls and the files in its home.
    """
    unshare_command = [require_program("unshare"), "--user", "--map-root-user", "--net"]
    require_dependency(subprocess.run([*unshare_command, "true"]).returncode == 0, "user namespaces")

    def start_traced(name, *command):
        home, trace_path = tmp_path / name, tmp_path / f"{name}.trace"
        home.mkdir()
        strace_command = [require_program("strace"), "-f", "--seccomp-bpf", "-e", SYSTEM_CALLS, "-o", trace_path]
        env = {"HOME": str(home), "TMPDIR": str(home)}
        process = spawn_process(
            [*unshare_command, *strace_command, *command], env=env, cwd=home, stdout=subprocess.DEVNULL
        )

        def collect_side_effects():
            assert process.wait(120) == 0
            network_calls = [
                line for line in trace_path.read_text().splitlines() if re.search("AF_INET|nscd|resolve", line)
            ]
            return network_calls + [str(path) for path in home.rglob("*") if path.is_file()]

        return collect_side_effects

    return start_traced


def test_cli_and_python_api_make_no_connection_and_write_no_file(trace_command, speech_then_music_file, tmp_path):
    daemon_options = ["--state-dir", tmp_path / "state", "--bind", f"ipc://{tmp_path}/events", "--http", "off"]
    collectors = [
        trace_command("run", *COMMAND, "run", speech_then_music_file, *daemon_options),
        trace_command("label", *COMMAND, "label", speech_then_music_file),
        trace_command("api", sys.executable, "-c", API_SCRIPT, speech_then_music_file, LINGER_S),
    ]
    assert [collect_side_effects() for collect_side_effects in collectors] == [[], [], []]


def test_trace_detects_a_connection_attempt(trace_command):
    connect_script = "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"
    assert len(trace_command("control", sys.executable, "-c", connect_script)()) == 1
