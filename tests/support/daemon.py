"""Runs the daemon as a subprocess, and collects its events with a plain SUB socket."""

import os
import signal
import subprocess
import threading
import time
import urllib.request

import msgpack
import psutil
import zmq

from tests.support import COMMAND, find_free_port, wait_until


class Subscriber:
    def __init__(self, endpoint, topic=b""):
        self.events = []
        self.topics = []
        self.arrival_times = []
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(topic)
        self._socket.connect(endpoint)
        self._is_open = True
        self._thread = threading.Thread(target=self._receive_events, daemon=True)
        self._thread.start()

    def _receive_events(self):
        while (is_readable := self._socket.poll(100)) or self._is_open:
            if is_readable:
                topic, body = self._socket.recv_multipart()
                self.arrival_times.append(time.time())
                self.topics.append(topic.decode())
                self.events.append(msgpack.unpackb(body))
        self._socket.close(0)

    def select_events(self, type_name, start_index=0, **fields):
        expected_items = {"type": type_name, **fields}.items()
        return [event for event in self.events[start_index:] if expected_items <= event.items()]

    def wait_for_event(self, type_name, start_index=0, timeout_s=40, **fields):
        return wait_until(lambda: self.select_events(type_name, start_index, **fields), timeout_s)[0]

    def close(self):
        self._is_open = False
        self._thread.join()


class Daemon:
    def __init__(self, directory, *arguments, env=None, page=False):
        self.endpoint = f"tcp://127.0.0.1:{find_free_port()}"
        self.http = f"127.0.0.1:{find_free_port()}"
        self.state_dir = directory / "state"
        self.log_path = directory / "daemon.log"
        self._env = os.environ | (env or {})
        base_options = ["--bind", self.endpoint, "--http", self.http if page else "off", "--state-dir", self.state_dir]
        self.arguments = ["run", *map(str, [*base_options, *arguments])]
        self.process = None

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen([*COMMAND, *self.arguments], stderr=log, env=self._env)
        return self

    def list_workers(self):
        return psutil.Process(self.process.pid).children()

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(20)

    def http_get(self, path, **headers):
        """Return the HTTP status and the body, or (0, "") if the connection fails."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"http://{self.http}{path}", headers=headers)
        try:
            with opener.open(request, timeout=20) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except urllib.error.URLError:
            return 0, ""
