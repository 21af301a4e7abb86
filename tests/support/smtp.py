"""An SMTP server on loopback that records messages, and rejects the recipients that a test specifies."""

import email
import re
import threading
import time
from collections import Counter, defaultdict
from socketserver import StreamRequestHandler, ThreadingTCPServer


class _Handler(StreamRequestHandler):
    def handle(self):
        time.sleep(self.server.greeting_delay_s)
        self.send_reply(220)
        mailboxes = []
        for line in self.rfile:
            command, reply_code = line[:4].upper(), 250
            if command == b"MAIL":
                mailboxes = []
            elif command == b"RCPT":
                mailbox = re.search(r"<(\w+)@", line.decode())[1]
                self.server.attempt_counts[mailbox] += 1
                reply_code = self.server.reply_codes.get(mailbox, 250)
                mailboxes += [mailbox] if reply_code == 250 else []
            elif command == b"DATA":
                reply_code = self.receive_message(mailboxes)
            self.send_reply(reply_code)

    def receive_message(self, mailboxes):
        self.send_reply(354)
        message = email.message_from_bytes(b"".join(iter(lambda: self.rfile.readline() or b".\r\n", b".\r\n")))
        if self.server.data_reply_code == 250:
            for mailbox in mailboxes:
                self.server.subjects[mailbox].append(message["Subject"])
        return self.server.data_reply_code

    def send_reply(self, reply_code):
        self.wfile.write(b"%d text\r\n" % reply_code)


class SmtpServer(ThreadingTCPServer):
    """`reply_codes` (to RCPT), `attempt_counts` and `subjects` are keyed by the local part of an address."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"mailto://127.0.0.1:{self.server_address[1]}?from=daemon@radio.example"
        self.reply_codes, self.attempt_counts, self.subjects = {}, Counter(), defaultdict(list)
        self.data_reply_code, self.greeting_delay_s = 250, 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
