"""An HTTP server on loopback that records Apprise's JSON notifications, or returns an error status."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cret-hook"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.responses_enabled.wait()
        status = self.server.topic_statuses.get(message.get("topic"), self.server.status)
        if status == 200:
            self.server.messages.append(message)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(ThreadingHTTPServer):
    """Set `status` to fail requests, or clear `responses_enabled` to hang them. `topic_statuses` is for ntfy URLs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"json://me:{SECRET}@127.0.0.1:{self.server_port}/{SECRET}?key={SECRET}"
        self.messages, self.status = [], 200
        self.topic_statuses = {}
        self.responses_enabled = threading.Event()
        self.responses_enabled.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def handle_error(self, request, client_address):
        pass

    def close(self):
        self.responses_enabled.set()
        self.shutdown()
        self.server_close()
