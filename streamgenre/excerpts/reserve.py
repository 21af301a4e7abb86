"""The files that record which excerpts outlive ordinary eviction, so that audits can play them.

The *reserve* is the live sources' excerpts with the smallest sampling keys. Audits draw by the same keys, which are
random and do not depend on the labels. A *pin* protects one excerpt that an audit has drawn.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from streamgenre.files import write_atomically

KEYS_FILE_NAME = "reserve.keys"
"""Holds the sampling key of each excerpt that is eligible for the reserve."""
PINS_FILE_NAME = "reserve.pins"
"""Holds the Unix time at which each pin expires."""
WEIGHTS_FILE_NAME = "reserve.weights"
"""Holds the divisor of a source's keys, by the hash of its name. The default is 1."""
METADATA_FILE_NAMES = (KEYS_FILE_NAME, PINS_FILE_NAME, WEIGHTS_FILE_NAME)
MAX_AGE_S = 60 * 86400
"""A month, and about as long again to audit it. A pin expires after the same time."""


def _format_line(stem: str, value: float) -> bytes:
    return f"{stem} {float(value)!r}\n".encode()


def append_entry(path: Path, stem: str, value: float) -> int:
    """Append a line to the file, and return its length in bytes."""
    with path.open("ab") as file:
        return file.write(_format_line(stem, value))


def read_entries(path: Path) -> dict[str, float]:
    """Return the file's values by stem. Malformed lines are skipped."""
    entries = {}
    with suppress(FileNotFoundError):
        for line in path.read_text("ascii", "replace").splitlines():
            stem, _, value_text = line.partition(" ")
            with suppress(ValueError):
                entries[stem] = float(value_text)
    return entries


def write_entries(path: Path, entries: Mapping[str, float]) -> None:
    """Replace the file, or delete it if `entries` is empty."""
    if not entries:
        path.unlink(missing_ok=True)
        return
    with write_atomically(path) as file:
        file.writelines(_format_line(*entry) for entry in entries.items())
