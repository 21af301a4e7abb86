"""Real servers, programs and clients for the tests and the benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "streamgenre"]


def require_dependency(dependency, description):
    """Return `dependency` if it is truthy. Otherwise skip the test, or fail it in CI."""
    if not dependency:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")
    return dependency


def require_program(name):
    return require_dependency(shutil.which(name), f"the program {name}")


def find_free_port():
    """Return an unused port below the ephemeral range, so that no outgoing connection takes it."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.05)
    return result


def run_ffmpeg(*arguments):
    """Run FFmpeg, and return its stdout."""
    command = [require_program("ffmpeg"), "-v", "error", "-y", "-nostdin", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def run_cli(*arguments, status=0, env=None, **keywords):
    """Run the command line, and check its exit status and that it gave no traceback."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, env=os.environ | (env or {}), **keywords
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


def run_cli_failure(*arguments, **keywords):
    """Run the command line, assert exit status 1, and return its single line of stderr."""
    (line,) = run_cli(*arguments, status=1, **keywords).stderr.splitlines()
    return line
