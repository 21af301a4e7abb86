"""Loopback HTTP and RTSP servers with scripted responses."""

import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Serves on a loopback port, by default a free one, from construction until `close`."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), None)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, request, address):
        """Ignore the error, since clients disconnect at any time."""

    def close(self):
        self.shutdown()
        self.server_close()


def _read_request(file):
    request_line, *lines = iter(lambda: file.readline().decode("latin-1").strip(), "")
    return request_line.split(), {
        name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)
    }


def make_response_head(status="HTTP/1.0 200 OK", **headers):
    lines = [status, *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1")


def make_response(body, **headers):
    body = body.encode() if isinstance(body, str) else body
    return make_response_head(Content_Length=len(body), **headers) + body


def iter_paced_chunks(data, bytes_per_s=16000):
    """Yield `data` in chunks of 1,000 bytes at a rate of `bytes_per_s`."""
    start_time = time.monotonic()
    for offset in range(0, len(data), 1000):
        time.sleep(max(start_time + offset / bytes_per_s - time.monotonic(), 0))
        yield data[offset : offset + 1000]


def respond_in_sequence(*responses):
    """Return a route that sends each of `responses` once, and then repeats the last."""
    remaining_responses = iter(responses)

    def send_response(headers):
        response = next(remaining_responses, responses[-1])
        return response(headers) if callable(response) else [response]

    return send_response


def insert_icy_titles(audio, interval_bytes, titles):
    """Insert a metadata block after every `interval_bytes`. `titles` maps a block's index to its title, in bytes."""
    parts = []
    for block_index, offset in enumerate(range(0, len(audio), interval_bytes)):
        text = b"StreamTitle='%s';StreamUrl='';" % titles[block_index] if block_index in titles else b""
        length_byte = -(-len(text) // 16)
        parts += [audio[offset : offset + interval_bytes], bytes([length_byte]) + text.ljust(16 * length_byte, b"\0")]
    return b"".join(parts if len(audio) % interval_bytes == 0 else parts[:-1])


class StationServer(LoopbackServer):
    """`routes` maps a path to the raw response, or to a function of the request's headers that yields it."""

    def __init__(self, tls_context=None, port=0):
        self.routes, self.requests, self._tls_context = {}, [], tls_context
        self.connection_count = 0
        super().__init__(port)

    def get_url(self, path, userinfo=""):
        return f"http{'s' * bool(self._tls_context)}://{userinfo}127.0.0.1:{self.port}{path}"

    def add_route(self, path, response):
        self.routes[path] = response
        return self.get_url(path)

    def finish_request(self, connection, address):
        with (
            self._tls_context.wrap_socket(connection, server_side=True)
            if self._tls_context
            else connection.dup() as client
        ):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connection_count += 1
            with client.makefile("rb") as file:
                while self._handle_request(file, client):
                    pass

    def _handle_request(self, file, client):
        """Respond to one request, and return whether the connection is kept alive."""
        (_, path, _), headers = _read_request(file)
        self.requests.append((path, headers))
        response = (
            self.routes.get(path)
            or self.routes.get(path.partition("?")[0])
            or make_response_head("HTTP/1.0 404 Not Found")
        )
        for chunk in response(headers) if callable(response) else [response]:
            client.sendall(chunk)
        return not callable(response) and b"Connection: keep-alive" in response[:200]


class RtspServer(LoopbackServer):
    """An RTSP server that plays 16 kHz mono samples once, over the control connection."""

    def __init__(self, samples):
        self._pcm = (samples * 32767).astype(">i2").tobytes()
        super().__init__()

    def finish_request(self, connection, address):
        sdp = "v=0\r\ns=-\r\nt=0 0\r\nm=audio 0 RTP/AVP 96\r\na=rtpmap:96 L16/16000/1\r\na=control:a\r\n"
        with connection.makefile("rb") as file:
            method = None
            while method != "PLAY":
                (method, *_), headers = _read_request(file)
                body = sdp.encode() * (method == "DESCRIBE")
                fields = {"CSeq": headers["cseq"], "Session": 1, "Content_Length": len(body)}
                connection.sendall(
                    make_response_head("RTSP/1.0 200 OK", Transport="RTP/AVP/TCP;unicast;interleaved=0-1", **fields)
                    + body
                )
        for sequence_number, offset in enumerate(range(0, len(self._pcm), 1280)):
            packet = (
                struct.pack(">BBHII", 0x80, 96, sequence_number, offset // 2, 1) + self._pcm[offset : offset + 1280]
            )
            connection.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
        connection.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            while connection.recv(4096):
                pass
