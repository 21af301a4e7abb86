"""A private PulseAudio server with no sound card."""

import os
import subprocess

from tests.support import require_program, wait_until


class PulseServer:
    """Listens on a Unix socket in `directory`. Clients reach it through `environment`."""

    def __init__(self, directory, spawn):
        variables = {"HOME": str(directory), "XDG_RUNTIME_DIR": str(directory), "PULSE_SERVER": f"unix:{directory}/s"}
        self.environment = os.environ | variables
        options = ["-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm"]
        module = f"--load=module-native-protocol-unix socket={directory}/s auth-anonymous=1"
        self.process = spawn(
            [require_program("pulseaudio"), *options, module], env=self.environment, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: self.run_pactl("info"))

    def run_pactl(self, *arguments):
        command = [require_program("pactl"), *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout.strip()

    def add_source(self, name):
        """Create the source `name`.monitor, and return the index of its module."""
        return self.run_pactl("load-module", "module-null-sink", f"sink_name={name}", "rate=48000", "norewinds=1")
