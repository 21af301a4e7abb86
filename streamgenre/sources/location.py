"""Source locations: their types, redacted forms and default names, and the audio files below a directory."""

import logging
import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from streamgenre.text import redact_urls, replace_surrogates, to_printable

DEVICE_PREFIX = "device:"
STDIN_LOCATION = "-"
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .ac3 .adts .aif .aifc .aiff .amr .ape .asf .au .avi .bwf .caf .dff .dsf .dss .dts .eac3 .flac .flv .m2ts"
    " .m4a .m4b .m4v .mka .mkv .mov .mp1 .mp2 .mp3 .mp4 .mpa .mpc .mpeg .mpg .mts .mxf .oga .ogg .ogv .oma .opus .ra"
    " .rf64 .rm .shn .spx .tak .ts .tta .voc .w64 .wav .weba .webm .wma .wmv .wtv .wv".split()
)
MAX_EXAMPLE_COUNT = 3
"""The number of skipped paths that one warning lists."""
log = logging.getLogger(__name__)


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def is_path(location: str) -> bool:
    return not (location == STDIN_LOCATION or location.startswith(DEVICE_PREFIX) or is_url(location))


def redact_location(location: str) -> str:
    """Return `location` without secrets. A nonexistent path is treated as a URL that lacks its scheme."""
    if location.startswith(DEVICE_PREFIX) or os.path.lexists(location):
        return replace_surrogates(location)
    escaped = location.replace(" ", "\0")  # `redact_urls` would take a space for the end of the URL.
    return replace_surrogates(redact_urls(escaped).replace("\0", " "))


def derive_source_name(location: str) -> str:
    """Return a default source name for `location`: at most 100 characters, with no secrets or slashes."""
    if location == STDIN_LOCATION:
        return "stdin"
    name = redact_location(location)
    if is_url(location):
        name = re.split(r"[?#;]|&\w+=", name.partition("://")[2])[0].strip("/")
    elif location.startswith(DEVICE_PREFIX):
        name = name.removeprefix(DEVICE_PREFIX)
    elif name == replace_surrogates(location) and (
        os.path.lexists(location) or Path(name).suffix.lower() in AUDIO_SUFFIXES
    ):
        name = Path(name).stem
    else:
        name = Path(name.partition("?")[0]).stem.rpartition("@")[2]
    return to_printable(name).replace("/", "-")[:100] or "input"


@dataclass
class DirectoryScan:
    """The audio files below a directory, and one-line messages that account for every other entry."""

    audio_paths: list[str] = field(default_factory=list)
    """Sorted by name, with a directory's files before its subdirectories."""
    errors: list[str] = field(default_factory=list)
    """One for each unreadable directory or broken link. Audio may be missing, so a command must exit non-zero."""
    warnings: list[str] = field(default_factory=list)
    """One for each category of entries that were skipped by rule, such as hidden files."""


class _DirectoryWalker:
    """Follows symbolic links last, so that an entry is listed under its path with the fewest links."""

    def __init__(self, root: str, keep_duplicates: bool, suffix: str | None, ignored_paths: Iterable[Path]) -> None:
        self._root = root
        self._keep_duplicates = keep_duplicates
        self._suffixes = {suffix} if suffix else AUDIO_SUFFIXES
        self._suffix_category = f"not a {suffix} file" if suffix else "not an audio suffix"
        self._ignored_real_paths = set(map(os.path.realpath, ignored_paths))
        self._scan = DirectoryScan()
        self._skipped_paths: dict[str, list[str]] = defaultdict(list)
        self._visited_real_paths: set[str] = set()
        self._pending: deque[tuple[str, str, tuple[str, ...]]] = deque([(root, os.path.realpath(root), ())])
        """Each entry's path, its real path, and the real paths of the directories that led to it."""

    def walk_tree(self) -> DirectoryScan:
        while self._pending:
            path, real_path, ancestors = self._pending.popleft()
            try:
                self._visit_entry(path, real_path, ancestors)
            except OSError as error:
                self._record_error(path, error)
        self._scan.audio_paths.sort(key=lambda path: (Path(path).parent.parts, path))
        self._scan.errors.sort()
        for category, paths in sorted(self._skipped_paths.items()):
            examples = [os.path.relpath(path, self._root) for path in sorted(paths)[:MAX_EXAMPLE_COUNT]]
            remainder = f" and {len(paths) - len(examples)} more" if len(paths) > len(examples) else ""
            self._scan.warnings.append(f"{self._root}: skipped {', '.join(examples)}{remainder} ({category})")
        return self._scan

    def _visit_entry(self, path: str, real_path: str, ancestors: tuple[str, ...]) -> None:
        if real_path in self._ignored_real_paths:
            return
        mode = os.stat(path).st_mode
        if real_path in self._visited_real_paths and not self._keep_duplicates:
            self._skipped_paths["already listed under another path"].append(path)
        elif stat.S_ISDIR(mode):
            if any(Path(ancestor).is_relative_to(real_path) for ancestor in ancestors):
                self._skipped_paths["link to a parent directory"].append(path)
            else:
                self._enqueue_children(path, real_path, (*ancestors, real_path))
        elif not stat.S_ISREG(mode):
            self._skipped_paths["not a regular file"].append(path)
        elif os.path.splitext(path)[1].lower() not in self._suffixes:
            self._skipped_paths[self._suffix_category].append(path)
        else:
            self._visited_real_paths.add(real_path)
            self._scan.audio_paths.append(path)

    def _enqueue_children(self, path: str, real_path: str, ancestors: tuple[str, ...]) -> None:
        self._visited_real_paths.add(real_path)
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith("."):
                    self._skipped_paths["hidden"].append(entry.path)
                elif entry.is_symlink():
                    self._pending.append((entry.path, os.path.realpath(entry.path), ancestors))
                else:
                    self._pending.appendleft((entry.path, os.path.join(real_path, entry.name), ancestors))

    def _record_error(self, path: str, error: OSError) -> None:
        if isinstance(error, PermissionError) and os.path.basename(path) == "lost+found":
            self._skipped_paths["reserved by the file system"].append(path)
        elif os.path.islink(path):
            self._scan.errors.append(f"{path}: cannot follow the link to {os.readlink(path)}: {error.strerror}")
        else:
            self._scan.errors.append(f"{path}: cannot be read: {error.strerror}")


def scan_directory(
    directory: str | Path, keep_duplicates: bool = False, suffix: str | None = None, ignored_paths: Iterable[Path] = ()
) -> DirectoryScan:
    """List the audio files below `directory`, following symbolic links.

    A file that links make reachable by several paths is listed once, or with `keep_duplicates` under each path.
    With `suffix`, files with that suffix are listed instead of audio. `ignored_paths` are neither listed nor reported.
    """
    return _DirectoryWalker(os.fspath(directory), keep_duplicates, suffix, ignored_paths).walk_tree()


def expand_location(location: str) -> list[str]:
    """Return the audio files below `location` if it is a directory, and log the skipped entries.

    Any other location is returned unchanged, as is a directory with no audio files, which fails when it is opened.
    """
    if not (is_path(location) and os.path.isdir(location)):
        return [location]
    scan = scan_directory(location)
    for warning in scan.warnings:
        log.info("%s", to_printable(warning))
    for error in scan.errors:
        log.warning("%s", to_printable(error))
    return scan.audio_paths or [location]
