"""Host and port parsing, listening sockets and CURVE key files, for servers and clients."""

import ipaddress
import re
import socket
from pathlib import Path

from streamgenre.errors import ConfigError

CURVE_KEY_LENGTH = 40
"""The length of a CURVE key in Z85 encoding."""
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5556"
WILDCARD_HOSTS = ("*", "0.0.0.0", "::")
IPC_REPLAY_SUFFIX = ".replay"
"""Appended to an ipc:// `bind` to make the default `replay_bind`."""


def split_host_port(address: str) -> tuple[str, int]:
    """Return the host and the port of HOST:PORT. The port `*` is returned as 0, which selects a free port."""
    match = re.fullmatch(r"\[?([^\[\]/]+?)\]?:([0-9]{1,5}|\*)", address)
    if not match or (port := int(match[2].replace("*", "0"))) > 65535:
        raise ConfigError(f"{address!r} is not HOST:PORT")
    return match[1], port


def join_host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def resolve_host(host: str) -> str:
    """Return the IP address of a host name, preferring IPv4. Return `host` itself if it does not resolve."""
    try:
        results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return host
    address = min(results, key=lambda result: result[0] != socket.AF_INET)[4]
    return socket.getnameinfo(address[:4], socket.NI_NUMERICHOST)[0]


def create_listening_socket(address: str) -> socket.socket:
    host, port = split_host_port(address)
    try:
        return socket.create_server((host.strip("*"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(f"cannot serve the page on {address}: {reason}; choose another --http") from None


def load_public_key(path: str | Path) -> bytes:
    return _load_certificate(path)[0]


def load_key_pair(path: str | Path) -> tuple[bytes, bytes]:
    """Return the public key and the secret key in the .key_secret file at `path`."""
    public_key, secret_key = _load_certificate(path)
    if secret_key is None:
        raise ConfigError(f"{path}: contains no secret key; use the .key_secret file")
    return public_key, secret_key


def _load_certificate(path: str | Path) -> tuple[bytes, bytes | None]:
    from zmq.auth.certs import load_certificate

    try:
        keys = load_certificate(path)
        if any(key is not None and len(key) != CURVE_KEY_LENGTH for key in keys):
            raise ValueError
    except (OSError, ValueError, IndexError):
        raise ConfigError(f"{path}: not a readable CURVE key file; create one with `streamgenre keys`") from None
    return keys
