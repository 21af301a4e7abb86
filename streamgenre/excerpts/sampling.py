"""Permanent random sampling keys. The excerpt reserve and the audits both select the segments with the smallest."""

import hashlib
import math
import os
import secrets
from contextlib import suppress
from pathlib import Path

SEED_FILE_NAME = "sampling.seed"


def load_sampling_seed(state_dir: Path) -> bytes:
    """Return the random seed of `state_dir`, and create it on first use. Concurrent callers get the same seed."""
    path = state_dir / SEED_FILE_NAME
    if not path.exists():
        temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            temporary_path.write_text(secrets.token_hex(16), encoding="ascii")
            with suppress(FileExistsError):
                os.link(temporary_path, path)
        except PermissionError:  # Some file systems have no hard links.
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    return path.read_bytes()


def compute_sampling_key(seed: bytes, source: str, start_time: float, duration_s: float) -> float:
    """Return a segment's key: an exponential variate whose rate is `duration_s`.

    Sorting by key therefore samples segments without replacement, with probability proportional to duration.
    """
    digest = hashlib.blake2s(seed + f"{source}@{round(1000 * start_time)}".encode(), digest_size=6).digest()
    return -math.log((int.from_bytes(digest) + 0.5) / 2**48) / max(duration_s, 0.001)
