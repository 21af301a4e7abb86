"""A server that sends undecodable input at line speed is disconnected after a bounded amount of it."""

import math
from itertools import chain, repeat

import numpy as np
import pytest

from streamgenre.errors import SourceError
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.decoder import Decoder
from tests.support.decoded_source import DecodedSource
from tests.support.stations import make_response_head

MIB = 1 << 20
RANDOM_BYTES = np.random.default_rng(0).bytes(65536)
JUNK_PATTERNS = {
    "random": (RANDOM_BYTES, 2 * MIB),
    "zeros": (b"\0", 2 * MIB),
    "ones": (b"\xff", 2 * MIB),
    "false sync words": (b"\xff\xfb\x90\0", MIB // 4),
    "corrupt frames": (b"\xff\xf1\x50\x80\x01\x5f\xfc\x2f\x2f\x2f", MIB // 4),
    "empty LATM frames": (b"\x56\xe0\x03\x80\0\0", MIB // 4),
    "Xing headers": (b"\xff\xfb\x10\0" + bytes(32) + b"Xing" + bytes(64), MIB // 4),
    "empty tags": (b"ID3\4\0\0\0\0\0\0", MIB // 4),
    "large tags": (b"ID3\4\0\0\x7f\x7f\x7f\x7f" + bytes(65526), 33 * MIB),
    "Ogg pages": (b"OggS" + bytes(23), MIB // 4),
    "Ogg links": (b"OggS\0\2" + bytes(21) + b"OggS" + bytes(23), MIB // 4),
    "Ogg junk": (b"OggS" + bytes(65532), 33 * MIB),
    "null packets": (b"G\x1f\xff\x10" + bytes(184), 33 * MIB),
}


@pytest.mark.parametrize("has_audio", [False, True])
@pytest.mark.parametrize("name", JUNK_PATTERNS)
def test_endless_junk_fails_early(mp3, name, has_audio):
    pattern, max_bytes = JUNK_PATTERNS[name]
    chunk = pattern * (65536 // len(pattern))
    junk_chunks = repeat(chunk, math.ceil(max_bytes / len(chunk)) + 1)
    with pytest.raises(SourceError):
        list(Decoder(StallMonitor(), is_stream=True).decode_stream(ByteStream(chain([mp3] * has_audio, junk_chunks))))
    assert next(junk_chunks, None) is not None


def test_junk_limit_restarts_with_audio_and_allows_cover_art(station, mp3):
    tag = b"ID3\4\0\0\2\0\0\0" + bytes(4 * MIB)
    body = (mp3 + RANDOM_BYTES * 8) * 3 + mp3 + tag + mp3
    assert DecodedSource(station.add_route("/live", make_response_head() + body)).has_music_duration(50)
