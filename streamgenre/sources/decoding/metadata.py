"""Parses ID3 and APE tags, and normalizes stream titles."""

import codecs
import io
import re
import string
from contextlib import suppress
from urllib.parse import parse_qsl, unquote

import msgspec

from streamgenre.sources.decoding.bytestream import ByteStream

ID3_PATTERN = rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}"
APE_PATTERN = rb"APETAGEX"
MAX_TAG_BYTES = 1 << 20
"""A larger tag is skipped without being parsed."""
_APE_HEADER_BYTES = 32

MAX_TITLE_LENGTH = 500
MAX_RECORD_LENGTH = 8192

_QUOTED_FIELD = re.compile(r"""\b(\w{1,40})=(?:"(.*?)"|'(.*?)')(?=[,;]?\s*\w+=|\s*[,;/>"]|\s*$)""")
_XML_FIELD = re.compile(r"""<([\w:-]{1,40})(?:\s+name="(\w+)")?[^<>]{0,200}>\s*(?:<!\[CDATA\[(.*?)]]>|([^<>]*))""")
_JSON_FIELD = re.compile(r'"(\w{1,40})"\s*:\s*("(?:[^"\\]|\\.)*")')
_LISTED_FIELD = re.compile(r"(?:^|[|;,])\s*(\w{1,40})=((?:(?!,\s*\w+=)[^|;])*)")
_ARTIST_NAME = re.compile(r"(?:artist|performer|interpret)s?_?(?:name)?$", re.IGNORECASE)
_TITLE_NAME = re.compile(r"(?<!album)(?<!album_)(?:title|song|track|^text)_?(?:name)?$", re.IGNORECASE)
_MIN_RECORD_TILDE_COUNT = 4


def get_tag_length(head: bytes) -> int:
    """Return the size in bytes of the ID3 or APE tag at the start of `head`, or 0 if there is none."""
    if re.match(ID3_PATTERN, head, re.DOTALL):
        footer_bytes = 10 if head[5] & 0x10 else 0
        return 10 + footer_bytes + sum(byte << 7 * index for index, byte in enumerate(reversed(head[6:10])))
    if head.startswith(APE_PATTERN) and len(head) >= _APE_HEADER_BYTES:
        is_header = head[23] & 0x20
        return _APE_HEADER_BYTES + (int.from_bytes(head[12:16], "little") if is_header else 0)
    return 128 if head.startswith(b"TAG") else 0


def read_tag(stream: ByteStream) -> bytes:
    """Consume the next tag. Return it, or b"" if it exceeds MAX_TAG_BYTES."""
    head = stream.peek(_APE_HEADER_BYTES)
    tag_bytes = get_tag_length(head) or len(head)  # The header may be truncated.
    if tag_bytes <= MAX_TAG_BYTES:
        return stream.read_exactly(tag_bytes)
    stream.skip_bytes(tag_bytes)
    return b""


def parse_artist_and_title(tag: bytes) -> tuple[str, str] | None:
    if not tag.startswith(b"ID3") or not re.search(rb"TIT2|TT2|TPE1|TP1", tag):  # Most HLS tags hold only a timestamp.
        return None

    from mutagen.id3 import ID3

    try:
        fields = ID3(io.BytesIO(tag), load_v1=False)
    except Exception:  # mutagen raises arbitrary exceptions for a malformed tag.
        return None
    artist, title = (", ".join(map(str, fields[name].text)) if name in fields else "" for name in ("TPE1", "TIT2"))
    return artist, title


def decode_title_bytes(raw: bytes, encoding: str | None = None) -> str:
    """Decode a title with `encoding`, or else with a detected encoding, since the protocol declares none."""
    if encoding or raw.isascii():
        return raw.decode(encoding or "ascii", "replace")

    import ftfy

    with suppress(UnicodeDecodeError):  # A server may truncate UTF-8 in the middle of a character.
        if not (utf8_text := codecs.getincrementaldecoder("utf-8-sig")().decode(raw)).isascii():
            return utf8_text
    try:
        return ftfy.guess_bytes(raw.replace(b"\r", b" "))[0]  # A carriage return would make ftfy guess MacRoman.
    except UnicodeDecodeError:  # Truncated UTF-16 with a byte order mark.
        return raw.decode("utf-16", "replace")


def _repair_text(text: str) -> str:
    """Repair mojibake, and decode backslash, percent and HTML escapes."""
    text = re.sub(r"\\(['\"])", r"\1", text)
    text = re.sub(r"(?:\\u[0-9a-fA-F]{4})+", lambda escapes: escapes[0].encode().decode("unicode-escape"), text)
    if (" " not in text and "%20" in text) or re.search("%[C-E][0-9A-F]%[89AB][0-9A-F]", text):
        text = unquote(text, errors="surrogateescape")
    if re.search("[\udc80-\udcff]", text):  # Bytes that were not UTF-8, from PyAV or a playlist.
        with suppress(UnicodeEncodeError):
            text = decode_title_bytes(text.encode(errors="surrogateescape"))
    if text.isascii() and not re.search(r"&#?\w+;", text):
        return text

    import ftfy

    return ftfy.fix_text(
        text, unescape_html=True, uncurl_quotes=False, fix_character_width=False, fix_latin_ligatures=False
    )


def _parse_json_fields(text: str) -> list[tuple[str, str]]:
    try:
        return [(name, msgspec.json.decode(value)) for name, value in _JSON_FIELD.findall(text)]
    except ValueError:
        return []


def _parse_record(text: str) -> tuple[str, list[tuple[str, str]]] | None:
    """Parse a playout system's metadata record. Return its prefix and its fields, or None for plain text."""
    quoted_fields = [
        (name, double_quoted or single_quoted) for name, double_quoted, single_quoted in _QUOTED_FIELD.findall(text)
    ]
    if re.match(r"<(?:\?xml|[\w:-]+[\s>].*(?:</|/>))", text, re.DOTALL):
        elements = [(name or tag, cdata or value) for tag, name, cdata, value in _XML_FIELD.findall(text)]
        return "", elements + quoted_fields
    if text.startswith(("{", "[{")) and (fields := _parse_json_fields(text)):
        return "", fields
    if (first_match := _QUOTED_FIELD.search(text)) and (len(quoted_fields) > 1 or _TITLE_NAME.search(first_match[1])):
        return text[: first_match.start()].strip(" -"), quoted_fields
    if text.count("~") >= _MIN_RECORD_TILDE_COUNT and re.search(r"~[\d:T .-]+~", text):
        return "", list(zip(("title", "artist"), text.split("~"), strict=False))
    listed_fields = (
        parse_qsl(text.lstrip("&?")) if re.match(r"[&?]?\w+=[^&|;]*&\w+=", text) else _LISTED_FIELD.findall(text)
    )
    if len(listed_fields) > 1 and any(_TITLE_NAME.search(name) for name, _ in listed_fields):
        return "", listed_fields
    return None


def _select_field(fields: list[tuple[str, str]], name_pattern: re.Pattern[str]) -> str:
    """Return the best match's value or "". `title` outranks `StationTitle`; `track` may be a number, so is last."""
    matches = [(name, value) for name, value in fields if name_pattern.search(name) and value.strip()]
    matches.sort(key=lambda field: (field[0].lower() == "track", not name_pattern.match(field[0])))
    return matches[0][1] if matches else ""


def _join_artist_and_title(artist: str, title: str) -> str:
    parts = [" ".join(_repair_text(part).split()) for part in (artist, title)]
    if parts[1].startswith(f"{parts[0]} - "):
        del parts[0]
    return " - ".join(part for part in parts if part.strip("- "))[:MAX_TITLE_LENGTH]


def format_title(artist: str, title: str) -> str:
    """Return "Artist - Title". If `title` is a metadata record, only those two fields are extracted from it."""
    # Other whitespace characters may be bytes of a wrongly decoded character, which is repaired below.
    title = title[:MAX_RECORD_LENGTH].strip(string.whitespace + "\ufeff")
    if record := _parse_record(title) or _parse_record(_repair_text(title)):
        prefix, fields = record
        artist = _select_field(fields, _ARTIST_NAME) or prefix or artist
        title = _select_field(fields, _TITLE_NAME)
    return _join_artist_and_title(artist[:MAX_RECORD_LENGTH], title)


def normalize_title(text: str) -> str:
    return format_title("", text)
