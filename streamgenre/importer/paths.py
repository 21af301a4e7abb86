"""Expands the paths of a command line to audio files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from streamgenre.errors import ConfigError
from streamgenre.sources.location import scan_directory


def find_audio_paths(paths: Sequence[Path], warn: Callable[[str], None]) -> tuple[list[Path], int]:
    """Return each audio file in `paths` once, and the count of unreadable directories and links.

    A file's real path is preferred, since a link's name may have no timestamp.
    """
    paths_by_real_path: dict[str, Path] = {}
    error_count = 0
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path}: no such file or directory")
        audio_paths = [path]
        if path.is_dir():
            scan = scan_directory(path)
            for message in scan.warnings + scan.errors:
                warn(message)
            if not (scan.audio_paths or scan.errors):
                raise ConfigError(f"{path}: the directory contains no audio files")
            error_count += len(scan.errors)
            audio_paths = list(map(Path, scan.audio_paths))
        for audio_path in audio_paths:
            real_path = os.path.realpath(audio_path)
            if real_path not in paths_by_real_path or real_path == os.path.abspath(audio_path):
                paths_by_real_path[real_path] = audio_path
    return list(paths_by_real_path.values()), error_count
