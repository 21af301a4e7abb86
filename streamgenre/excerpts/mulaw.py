"""G.711 mu-law encoding: one byte per sample, far cheaper to encode than any smaller format, and browsers play it."""

import struct
from functools import cache

import numpy as np
from numpy.typing import NDArray

from streamgenre.arrays import SAMPLE_RATE, Floats

_WAVE_FORMAT_MULAW = 7
_BIAS = 132
_MAX_MAGNITUDE = 32635


@cache
def _get_code_table() -> NDArray[np.uint8]:
    """Return the mu-law codes, indexed by the upper 16 bits of a float32. Those bits are more precise than a code."""
    upper_halves = np.arange(1 << 16, dtype=np.uint32) << 16
    samples = np.nan_to_num((upper_halves | 0x8000).view(np.float32)).clip(-1, 1)
    magnitude = np.minimum(np.abs(samples) * 32768, _MAX_MAGNITUDE).astype(np.int32) + _BIAS
    exponent = np.log2(magnitude).astype(np.int32) - 7
    mantissa = (magnitude >> (exponent + 3)) & 0x0F
    sign = np.where(samples < 0, 0x80, 0)
    return (~(sign | exponent << 4 | mantissa)).astype(np.uint8)


def encode_mulaw(samples: Floats) -> bytes:
    upper_halves = np.ascontiguousarray(samples, "<f4").view("<u2")[1::2]
    return _get_code_table().take(upper_halves).tobytes()


def build_mulaw_wav(codes: bytes) -> bytes:
    """Return a WAV file of mono `codes` at `SAMPLE_RATE`. The standard library's `wave` writes only PCM."""
    chunks = [
        b"WAVE",
        struct.pack("<4sIHHIIHHH", b"fmt ", 18, _WAVE_FORMAT_MULAW, 1, SAMPLE_RATE, SAMPLE_RATE, 1, 8, 0),
        struct.pack("<4sII", b"fact", 4, len(codes)),
        struct.pack("<4sI", b"data", len(codes)),
        codes,
        bytes(len(codes) % 2),
    ]
    return b"".join([struct.pack("<4sI", b"RIFF", sum(map(len, chunks))), *chunks])
