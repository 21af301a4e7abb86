"""A real Icecast server on loopback."""

import base64
import os
import secrets
import socket
import subprocess
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support import find_free_port, require_program, wait_until


class Icecast:
    def __init__(self, burst_bytes=65536):
        self.port, self._password = find_free_port(), secrets.token_hex(8)
        self._directory = tempfile.TemporaryDirectory()
        self._source_processes = []
        os.chmod(self._directory.name, 0o777)
        owner_element = "<changeowner><user>nobody</user><group>nogroup</group></changeowner>" * (os.geteuid() == 0)
        self._config_path = Path(self._directory.name, "icecast.xml")
        self._config_path.write_text(f"""<icecast>
            <limits><clients>5000</clients><sources>100</sources><burst-size>{burst_bytes}</burst-size></limits>
            <authentication><source-password>{self._password}</source-password>
              <admin-user>admin</admin-user><admin-password>{self._password}</admin-password></authentication>
            <hostname>localhost</hostname>
            <listen-socket><port>{self.port}</port><bind-address>127.0.0.1</bind-address></listen-socket>
            <paths><logdir>{self._directory.name}</logdir><webroot>{self._directory.name}</webroot>
              <adminroot>{self._directory.name}</adminroot></paths>
            <security><chroot>0</chroot>{owner_element}</security></icecast>""")
        self.start()

    def start(self):
        discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([require_program("icecast2"), "-c", self._config_path], **discard_output)

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(is_listening)

    def _send_get_request(self, path):
        """Request `path` as the administrator, and return whether the status indicates success."""
        credentials = base64.b64encode(f"admin:{self._password}".encode()).decode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", headers={"Authorization": f"Basic {credentials}"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10):
                return True
        except urllib.error.HTTPError:
            return False

    def start_source(self, mount, file, muxer="mp3", content_type="audio/mpeg", start_s=0):
        """Stream `file` to `mount` in a loop, and return the listener URL."""
        input_options = ["-v", "quiet", "-nostdin", "-re", "-stream_loop", "-1", "-ss", str(start_s), "-i", str(file)]
        source_url = f"icecast://source:{self._password}@127.0.0.1:{self.port}/{mount}"
        output_options = ["-vn", "-c", "copy", "-content_type", content_type, "-f", muxer, source_url]
        self._source_processes.append(subprocess.Popen([require_program("ffmpeg"), *input_options, *output_options]))
        wait_until(lambda: self._send_get_request(f"/{mount}"))
        return f"http://127.0.0.1:{self.port}/{mount}"

    def set_title(self, mount, title):
        query = urllib.parse.urlencode({"mount": f"/{mount}", "mode": "updinfo", "song": title, "charset": "UTF-8"})
        self._send_get_request(
            f"/admin/metadata?{query}"
        )  # The title is set, despite an error for the missing XSL file.

    def stop(self):
        for process in [self.process, *self._source_processes]:
            process.kill()
            process.wait()
        self._source_processes.clear()

    def close(self):
        self.stop()
        self._directory.cleanup()
