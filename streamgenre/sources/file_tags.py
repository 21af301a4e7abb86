"""The genre, artist, album and title tags of audio files."""

from pathlib import Path
from typing import Any

import mutagen
from mutagen.id3 import TCON

_TAG_KEYS = {
    "genre": ("TCON", "genre", "WM/Genre"),
    "artist": ("TPE1", "artist", "Author"),
    "album": ("TALB", "album", "WM/AlbumTitle"),
    "title": ("TIT2", "title", "Title"),
}
"""Each tag's key in ID3, in Vorbis comments, MP4 and APEv2, and in ASF."""
_CONTAINER_SUFFIXES = (".wav", ".w64", ".aif", ".aiff", ".caf", ".mka", ".mkv", ".webm")


def _read_values(tags: Any, frame_id: str, common_key: str, asf_key: str) -> list[str]:
    if hasattr(tags, "getall"):  # WAV and AIFF carry plain ID3 frames.
        return [str(text) for frame in tags.getall(frame_id) for text in frame.text]
    return list(dict.fromkeys(map(str, tags.get(common_key) or tags.get(asf_key) or [])))


def _read_container_tags(path: Path) -> dict[str, list[str]]:
    """Return the tags that only FFmpeg reads, such as a WAV file's INFO chunk and Matroska's."""
    import av

    options = {"format_whitelist": "wav,w64,aiff,caf,matroska"}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=options) as container,
        ):
            tables = [container.metadata, *(stream.metadata for stream in container.streams.audio[:1])]
    except (av.FFmpegError, OSError, UnicodeError):
        return {}
    return {key.lower(): [value] for table in reversed(tables) for key, value in table.items()}


def read_file_tags(path: Path) -> dict[str, list[str]]:
    """Return the values of a file's `genre`, `artist`, `album` and `title` tags. ID3 genre numbers become names.

    An unreadable file has no values. The error is reported when the file is decoded.
    """
    try:
        tags: Any = getattr(mutagen.File(path, easy=True), "tags", None) or {}
    except mutagen.MutagenError:
        tags = {}
    if not tags and path.suffix.lower() in _CONTAINER_SUFFIXES:
        tags = _read_container_tags(path)
    values = {name: _read_values(tags, *keys) for name, keys in _TAG_KEYS.items()}
    genre_frame: Any = TCON(text=values["genre"])
    return values | {"genre": genre_frame.genres}
