"""Two memory-mapped files: an array of hashes, and a hash table from each key to its addresses in that array.

Readers take no lock, and a writer must hold the index's write lock. Every table entry is only a hint that is checked
against the array, so an interrupted write can lose a hint but cannot cause a match.
"""

import mmap
import os
from pathlib import Path

import numpy as np

from streamgenre.arrays import Ints
from streamgenre.dsp.fingerprint import KEY_MASK, Hashes

BUCKET_SIZE = 8
MAX_MEAN_BUCKET_LOAD = 5
MIN_BUCKET_COUNT = 1 << 13
MAX_BUCKET_COUNT = 1 << 24
_ADDRESS_BITS = 27
"""An entry is an address in its low bits and a 5-bit checksum of the key in its high bits. 0 is an empty slot."""
_ADDRESS_MASK = np.uint32((1 << _ADDRESS_BITS) - 1)
_CHECKSUM_MASK = ~_ADDRESS_MASK
_GROWTH_STEP = 1 << 16
"""The number of hashes by which the array grows, and the number of buckets that are rehashed at a time."""


def _mix_keys(hashes: Hashes) -> Hashes:
    """Return well distributed bits: the low ones select a bucket, and the high ones are the checksum."""
    mixed = (hashes & KEY_MASK) * np.uint32(0x9E3779B1)
    mixed ^= mixed >> np.uint32(15)
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> np.uint32(13)
    return mixed


class _MappedArray:
    """A file of uint32 that only grows. It grows by writes, so that a full disk raises OSError and not SIGBUS."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._values: Hashes = np.zeros(0, np.uint32)

    def map_values(self) -> Hashes:
        """Return the whole file, including what another process has appended."""
        count = os.fstat(self._descriptor).st_size // 4
        if count != len(self._values):
            self._values = np.frombuffer(mmap.mmap(self._descriptor, 4 * count), np.uint32)
        return self._values

    def write_values(self, index: int, values: Hashes) -> None:
        data, position = values.tobytes(), 4 * index
        while data:
            byte_count = os.pwrite(self._descriptor, data, position)
            data, position = data[byte_count:], position + byte_count

    def extend_to(self, count: int) -> None:
        for index in range(len(self.map_values()), count, _GROWTH_STEP):
            self.write_values(index, np.zeros(_GROWTH_STEP, np.uint32))

    def close(self) -> None:
        self._values = np.zeros(0, np.uint32)
        os.close(self._descriptor)


class HashStore:
    """Stores hashes at addresses above 0 that the caller allocates. The operating system shares its pages."""

    def __init__(self, directory: Path) -> None:
        self._hashes = _MappedArray(directory / "hashes")
        self._table = _MappedArray(directory / "buckets")

    def close(self) -> None:
        self._hashes.close()
        self._table.close()

    def has_files(self) -> bool:
        return len(self._hashes.map_values()) > 0 and len(self._table.map_values()) >= MIN_BUCKET_COUNT * BUCKET_SIZE

    def create_files(self) -> None:
        self._hashes.extend_to(1)
        self._table.extend_to(MIN_BUCKET_COUNT * BUCKET_SIZE)

    def _map_buckets(self) -> Hashes:
        """Return (buckets, BUCKET_SIZE). The count is a power of 2, which excludes an unfinished doubling."""
        entries = self._table.map_values()
        return entries[: 1 << (len(entries).bit_length() - 1)].reshape(-1, BUCKET_SIZE)

    def read_hashes(self, addresses: Ints) -> Hashes:
        return self._hashes.map_values().take(addresses, mode="clip")

    def find_keys(self, hashes: Hashes) -> tuple[Ints, Ints]:
        """Return indexes into `hashes`, and for each an address that probably holds the same key."""
        buckets = self._map_buckets()
        mixed = _mix_keys(hashes)
        entries = buckets.take(mixed & np.uint32(len(buckets) - 1), axis=0).ravel()
        entries ^= (mixed & _CHECKSUM_MASK).repeat(BUCKET_SIZE)
        entries -= np.uint32(1)  # An empty slot wraps around.
        slots = np.flatnonzero(entries < _ADDRESS_MASK)
        return slots // BUCKET_SIZE, entries[slots].astype(np.intp) + 1

    def write_hashes(self, address: int, hashes: Hashes) -> None:
        """Store and index `hashes`. A key whose bucket is full is not indexed, since it is too common to be useful."""
        self._hashes.extend_to(address + len(hashes))
        self.erase_hashes(address, len(hashes))  # An interrupted transaction may have left some.
        self._hashes.map_values()[address : address + len(hashes)] = hashes
        buckets = self._map_buckets()
        indexes = np.flatnonzero(hashes)
        mixed = _mix_keys(hashes[indexes])
        entries = (mixed & _CHECKSUM_MASK) | (address + indexes).astype(np.uint32)
        rows = mixed & np.uint32(len(buckets) - 1)
        while len(rows):  # Entries that were overwritten by another of the same bucket try again.
            slots = buckets.take(rows, axis=0).argmin(axis=1)
            is_free = buckets[rows, slots] == 0
            rows, slots, entries = rows[is_free], slots[is_free], entries[is_free]
            buckets[rows, slots] = entries
            is_lost = buckets[rows, slots] != entries
            rows, entries = rows[is_lost], entries[is_lost]

    def erase_hashes(self, address: int, count: int) -> None:
        hashes = self._hashes.map_values()[address : address + count]
        if not hashes.any():
            return
        buckets = self._map_buckets()
        rows = _mix_keys(hashes) & np.uint32(len(buckets) - 1)
        addresses = buckets.take(rows, axis=0) & _ADDRESS_MASK
        indexes, slots = np.nonzero((addresses >= address) & (addresses < address + count))
        buckets[rows[indexes], slots] = 0
        hashes[:] = 0

    def reserve_buckets(self, hash_count: int) -> None:
        """Double the table until it has the capacity for `hash_count` hashes."""
        while len(buckets := self._map_buckets()) < min(hash_count / MAX_MEAN_BUCKET_LOAD, MAX_BUCKET_COUNT):
            blocks = [buckets[row : row + _GROWTH_STEP] for row in range(0, len(buckets), _GROWTH_STEP)]
            masks = []
            for index, block in enumerate(blocks):
                is_moved = _mix_keys(self.read_hashes(block & _ADDRESS_MASK)) & np.uint32(len(buckets)) != 0
                self._table.write_values(buckets.size + index * block.size, block * is_moved)
                masks.append(np.packbits(is_moved, axis=1))
            for block, mask in zip(blocks, masks, strict=True):
                block *= 1 - np.unpackbits(mask, axis=1)
