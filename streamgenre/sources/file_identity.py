"""Identifies the content of a file, so that a moved or replaced one is never mistaken for it."""

import hashlib
import os
from functools import lru_cache
from typing import NamedTuple

MAX_HEADER_BYTES = 4096
"""The digest omits the start of a file, where a recorder updates the length as the file grows."""
_CHUNK_BYTES = 1 << 20


class FileFingerprint(NamedTuple):
    """A file's status and the digest of its content, at one time."""

    size_bytes: int
    modified_ns: int
    changed_ns: int
    digest: str

    def encode_text(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def decode_text(cls, text: str) -> "FileFingerprint":
        size_bytes, modified_ns, changed_ns, digest = text.split(":")
        return cls(int(size_bytes), int(modified_ns), int(changed_ns), digest)

    def matches_file(self, path: str) -> bool:
        """Return whether `path` has the fingerprinted content, possibly followed by more."""
        try:
            status = os.stat(path)
            if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) == self[:3]:
                return True
            if status.st_size < self.size_bytes or not os.path.isfile(path):
                return False
            return _compute_digest(path, self.size_bytes, (status.st_ino, status.st_ctime_ns)) == self.digest
        except OSError:
            return False


@lru_cache(1024)
def _compute_digest(path: str, size_bytes: int, _version: tuple[int, int]) -> str:
    """Return the digest of the first `size_bytes` of `path`. `_version` is only a part of the cache key."""
    digest = hashlib.sha1(usedforsecurity=False)
    with open(path, "rb") as file:
        file.seek(min(MAX_HEADER_BYTES, size_bytes // 4))
        while chunk := file.read(min(_CHUNK_BYTES, size_bytes - file.tell())):
            digest.update(chunk)
    return digest.hexdigest()


def fingerprint_file(path: str) -> FileFingerprint:
    """Read the whole file and return its fingerprint. Raise OSError."""
    status = os.stat(path)
    digest = _compute_digest(path, status.st_size, (status.st_ino, status.st_ctime_ns))
    return FileFingerprint(status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest)
