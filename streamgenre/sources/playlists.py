"""Detects and parses .pls, .m3u, .asx and .xspf playlists by content, since suffixes and MIME types are unreliable."""

import html
import re
from typing import Literal

from streamgenre.errors import SourceError
from streamgenre.sources.decoding.bytestream import ByteStream

MAX_PLAYLIST_BYTES = 1 << 20
MAX_HLS_PLAYLIST_BYTES = 32 << 20
"""Enough for six hours of short segments, each with a long token."""
MAX_ENTRY_COUNT = 20
SNIFF_BYTES = 512
"""The prefix that `is_text` needs."""
DETECTION_BYTES = 1 << 16
"""The prefix that `detect_playlist_format` searches."""

PlaylistFormat = Literal["hls", "dash", "pls", "m3u", "asx", "xspf", "html"]

_FORMAT_PATTERNS: dict[PlaylistFormat, str] = {
    "hls": r"#EXT-X-(?:TARGETDURATION|STREAM-INF|MEDIA)",
    "dash": r"<(?:\w+:)?MPD[\s>]",
    "asx": r"<asx[\s>]",
    "xspf": r"<(?:\w+:)?playlist[\s>]",
    "html": r"<(?:!doctype html|html|head|body|script|meta)[\s>]",
    "pls": r"^[ \t]*(?:\[(?:playlist|reference)\]|file1[ \t]*=)",
    "m3u": r"^[ \t]*(?:#EXT(?:M3U|INF)|[a-z]{3,8}://|[^\n<]{1,500}\.(?:mp3|aac|ogg|opus|flac|pls|m3u8?)[ \t\r]*$)",
}
_SEGMENT_LIST_PATTERNS = (
    r"^#EXT-X-(?:ENDLIST|PLAYLIST-TYPE|KEY|MAP|BYTERANGE)",
    r"^#EXTINF:(?:[1-9]\d?\b|0\.\d*[1-9])",
)
"""Together these identify an HLS playlist that lacks EXT-X-TARGETDURATION."""
# Real .asx files are seldom well-formed XML, and regular expressions are immune to entity expansion.
_ENTRY_PATTERNS = {
    "pls": r"^[ \t]*(?:file|ref)\d+[ \t]*=(.*)",
    "m3u": r"^[ \t]*([^#\s].*)",
    "asx": r"<(?:entry)?ref\s[^<>]{0,200}?href\s{0,9}=\s{0,9}[\"']([^\"'<>]*)",
    "xspf": r"<(?:\w+:)?location>\s{0,99}(?:<!\[CDATA\[)?([^<\]]*(?:\](?!\])[^<\]]*)*)",
}
_RELATIVE_URL = re.compile(r"\.{0,2}/\S+|[\w/.-]+\.(?:mp3|aac|ogg|opus|flac|pls|m3u8?|asx|xspf)(?:\?\S*)?")


def _decode_text(body: bytes) -> str:
    """Decode `body` and normalize its newlines. Invalid UTF-8 is escaped, so that a URL keeps its original bytes."""
    if re.match(rb"\xff\xfe(?:[\t-~]\0){4}|\xfe\xff(?:\0[\t-~]){4}", body):
        text = body.decode("utf-16", "replace")
    else:
        text = body.decode("utf-8-sig", "surrogateescape")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.endswith(("\0", "\x1a")) and detect_playlist_format(unterminated := text.rstrip("\0\x1a")):
        return unterminated  # A C string's terminator, or the end-of-file mark of DOS.
    return text


def is_text(head: bytes) -> bool:
    """Return whether `head` is text in any code page rather than audio or an encoder's padding bytes."""
    padding = re.search(rb"U{64}|\xaa{64}|\xff{64}", head)
    return bool(head) and not padding and not re.search("[\x00-\x08\x0e-\x19]", _decode_text(head))


def is_playlist(head: bytes) -> bool:
    return is_text(head[:SNIFF_BYTES]) and detect_playlist_format(_decode_text(head)) is not None


def read_playlist_text(stream: ByteStream) -> str:
    """Read and decode a playlist. Raise SourceError if it exceeds the size limit of its format."""
    playlist_format = detect_playlist_format(_decode_text(stream.peek(DETECTION_BYTES)))
    max_bytes = MAX_HLS_PLAYLIST_BYTES if playlist_format == "hls" else MAX_PLAYLIST_BYTES
    body = stream.read_exactly(max_bytes + 1)
    if len(body) > max_bytes and playlist_format not in ("html", "dash"):
        raise SourceError(f"is text, not audio, and exceeds the playlist size limit of {max_bytes >> 20} MiB")
    return _decode_text(body)


def detect_playlist_format(text: str) -> PlaylistFormat | None:
    head = text[:DETECTION_BYTES]
    if all(re.search(pattern, head, re.MULTILINE) for pattern in _SEGMENT_LIST_PATTERNS):
        return "hls"
    return next(
        (
            playlist_format
            for playlist_format, pattern in _FORMAT_PATTERNS.items()
            if re.search(pattern, head, re.IGNORECASE | re.MULTILINE)
        ),
        None,
    )


def parse_playlist_entries(text: str) -> list[str]:
    """Return the first MAX_ENTRY_COUNT distinct locations, unresolved. Raise SourceError if there are none."""
    playlist_format = detect_playlist_format(text)
    if playlist_format == "html":
        raise SourceError("is a web page, not a stream; use the direct stream URL or a .pls or .m3u playlist")
    if playlist_format == "dash":
        raise SourceError("is a DASH manifest, which is not supported; use the station's HLS or Icecast URL")
    if playlist_format not in _ENTRY_PATTERNS:
        raise SourceError("is text, not audio or a playlist")
    entries = [
        entry.strip() for entry in re.findall(_ENTRY_PATTERNS[playlist_format], text, re.IGNORECASE | re.MULTILINE)
    ]
    if playlist_format in ("asx", "xspf"):
        entries = [re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), entry) for entry in entries]
    if playlist_format == "m3u" and any("://" in entry for entry in entries):
        # Beside absolute URLs, a line is a heading unless it has an EXTINF tag or the form of a path.
        tagged_entries = {entry.strip() for entry in re.findall(r"^#EXTINF.*\n([^#\s]\S*)[ \t]*$", text, re.MULTILINE)}
        entries = [
            entry for entry in entries if "://" in entry or entry in tagged_entries or _RELATIVE_URL.fullmatch(entry)
        ]
    if not any(entries):
        raise SourceError("is a playlist with no entries")
    return list(dict.fromkeys(filter(None, entries)))[:MAX_ENTRY_COUNT]
