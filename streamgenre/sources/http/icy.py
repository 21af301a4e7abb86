"""Separates Shoutcast and Icecast (ICY) metadata blocks from the audio."""

import re
from collections.abc import Callable, Iterator

from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.metadata import decode_title_bytes, normalize_title

_TITLE = re.compile(rb"StreamTitle='(.*?)'(?:;\s*(?:\w+=|\0|\Z)|\0|\Z)", re.DOTALL)


def parse_icy_interval(header: str) -> int:
    """Return the number at the start of an `icy-metaint` value. With none, return 0 (no metadata), as FFmpeg does."""
    match = re.match(r"""[\s"'+]*0*([0-9]{1,18})""", header)
    return int(match[1]) if match else 0


def parse_icy_title(block: bytes, encoding: str | None) -> str | None:
    match = _TITLE.search(block)
    return normalize_title(decode_title_bytes(match[1], encoding)) if match else None


def strip_icy_metadata(
    stream: ByteStream, interval_bytes: int, on_title: Callable[[str], None], encoding: str | None = None
) -> Iterator[bytes]:
    """Yield the audio in `stream`, and pass the title of each changed metadata block to `on_title`.

    A block follows every `interval_bytes` of audio. It is one length byte and up to 4,080 bytes of text.
    """
    last_block = b""
    while True:
        remaining_bytes = interval_bytes
        while remaining_bytes:
            if not (data := stream.read(remaining_bytes)):
                return
            remaining_bytes -= len(data)
            yield data
        block = stream.read_exactly(16 * int.from_bytes(stream.read_exactly(1)))
        if block and block != last_block and (title := parse_icy_title(block, encoding)) is not None:
            last_block = block
            on_title(title)
