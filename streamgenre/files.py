"""File system helpers: the default state directory, atomic file replacement and advisory locks."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from streamgenre.errors import ConfigError


def get_default_state_dir() -> Path:
    """Return the systemd unit's StateDirectory if there is one, or else the user's XDG state directory."""
    import platformdirs

    return Path(os.environ.get("STATE_DIRECTORY", "").split(":")[0] or platformdirs.user_state_path("streamgenre"))


def resolve_state_dir(*candidates: Path | str | None) -> Path:
    """Return the first of `candidates` that is set, such as an option and then a setting, or else the default."""
    return Path(next(filter(None, candidates), None) or get_default_state_dir())


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block raises no error. With `durable`, fsync it first."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary_path.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def hold_exclusive_lock(path: Path, resource_name: str) -> Iterator[None]:
    """Hold an flock on `path`, which the kernel releases on exit. Raise ConfigError if another process holds it."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"{resource_name} is in use by another streamgenre process") from None
        yield


def lock_state_dir(state_dir: Path) -> AbstractContextManager[None]:
    """Return the lock that excludes a second daemon, or a repair, from `state_dir`."""
    return hold_exclusive_lock(state_dir / "lock", f"the state directory {state_dir}")
