"""Clips: the candidates for a segment's excerpt. `start` and `end` are sample offsets in the stream."""

import secrets
from collections.abc import Sequence
from functools import partial

from streamgenre.arrays import Floats
from streamgenre.excerpts import mulaw
from streamgenre.excerpts.writer import ExcerptWriter

Block = Floats | bytes
"""Samples, or their mu-law codes."""


def _encode_block(block: Block) -> bytes:
    return block if isinstance(block, bytes) else mulaw.encode_mulaw(block)


class MemoryClip:
    """An immutable sequence of consecutive blocks, which another thread may therefore read."""

    def __init__(self, start: int, blocks: Sequence[Block] = ()) -> None:
        self.start = start
        self.end = start + sum(map(len, blocks))
        self._blocks = blocks

    def with_appended(self, blocks: Sequence[Floats]) -> "MemoryClip":
        return MemoryClip(self.start, [*self._blocks, *blocks])

    def slice_samples(self, start: int, sample_count: int) -> "MemoryClip":
        """Return up to `sample_count` samples from offset `start`, or from the clip's start if that is later."""
        start = max(start, self.start)
        skip_count = start - self.start
        chunks = []
        for block in self._blocks:
            chunk = block[skip_count : skip_count + sample_count]
            if len(chunk):
                chunks.append(chunk)
            sample_count -= len(chunk)
            skip_count = max(skip_count - len(block), 0)
        return MemoryClip(start, chunks)

    def to_encoded(self) -> "MemoryClip":
        """Return a mu-law encoded copy, which takes a quarter of the memory."""
        return MemoryClip(self.start, list(map(_encode_block, self._blocks)))

    def read_codes(self) -> bytes:
        return b"".join(map(_encode_block, self._blocks))

    def release_storage(self) -> None:
        pass


class DiskClip:
    """A clip held in a temporary file to save memory. Only the writer's thread may call `read_codes`."""

    def __init__(self, clip: MemoryClip, writer: ExcerptWriter) -> None:
        self.start = clip.start
        self.end = clip.end
        self._name = secrets.token_hex(8)
        self._writer = writer
        writer.submit_task(partial(writer.store.add_clip, self._name, clip.read_codes()))

    def read_codes(self) -> bytes:
        return self._writer.store.read_clip(self._name)

    def release_storage(self) -> None:
        self._writer.submit_task(partial(self._writer.store.remove_clip, self._name))


Clip = MemoryClip | DiskClip
