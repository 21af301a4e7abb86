"""Identifies tracks by a hash of their audio, so that votes follow a renamed file but not a replaced one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av

from streamgenre.annotate.excerpts import Excerpt
from streamgenre.errors import SourceError
from streamgenre.sources.decoding.containers import open_container

_APE_TAG_PREAMBLE = b"APETAGEX"
"""The start of an APE tag, the only kind of tag that FFmpeg demuxes as audio."""


class FileDigest(NamedTuple):
    """The cached hash of a file's audio. It is valid while the file's `stat` signature is unchanged."""

    stat_signature: str
    content_digest: str


def _read_stat_signature(path: Path) -> str:
    file_stat = path.stat()
    return f"{file_stat.st_ino}:{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}"


def hash_audio_packets(path: Path) -> str:
    """Return the SHA-256 of the encoded audio packets, which depends on neither the tags nor the decoder."""
    digest = hashlib.sha256()
    with open_container(str(path)) as container:
        if not container.streams.audio:
            raise SourceError("has no audio track")
        try:
            for packet in container.demux(audio=0):
                audio, tag, _ = bytes(packet).partition(_APE_TAG_PREAMBLE)
                digest.update(audio)
                if tag:
                    break
        except av.FFmpegError:  # The packets before the corruption still identify the track.
            digest.update(b"damaged")
    return digest.hexdigest()


def compute_file_digest(path: Path, cached: FileDigest | None) -> FileDigest:
    """Return `cached` if the file is unchanged, and otherwise hash the file."""
    signature = _read_stat_signature(path)
    if cached and cached.stat_signature == signature:
        return cached
    return FileDigest(signature, hash_audio_packets(path))


def locate_excerpts(excerpts: Iterable[Excerpt], digest_by_track: Mapping[str, str]) -> list[Excerpt]:
    """Return the excerpts whose audio is in `digest_by_track`, each with its track's current path.

    An excerpt stored without a digest is matched by its path.
    """
    tracks_by_digest = defaultdict(list)
    for track, digest in digest_by_track.items():
        tracks_by_digest[digest].append(track)
    located_excerpts = []
    for excerpt in excerpts:
        digest = excerpt.content_digest or digest_by_track.get(excerpt.track, "")
        if tracks := tracks_by_digest.get(digest):
            track = excerpt.track if excerpt.track in tracks else tracks[0]
            located_excerpts.append(replace(excerpt, track=track, content_digest=digest))
    return located_excerpts
