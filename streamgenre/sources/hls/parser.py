"""Parses HLS playlists. A live one may list six hours, so only the required tail is parsed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from streamgenre.errors import SourceError
from streamgenre.sources.http.urls import get_file_name
from streamgenre.sources.playlists import MAX_ENTRY_COUNT, MAX_HLS_PLAYLIST_BYTES

MAX_SEGMENT_S = 120
TARGET_BANDWIDTH_BPS = 90_000
"""The preferred variant has the lowest bandwidth of at least this."""
MAX_LINE_COUNT = 500_000
_VARIABLE_REFERENCE = re.compile(r"\{\$([\w-]+)\}", re.ASCII)
_ATTRIBUTE = re.compile(r'(?<![A-Z0-9-])([A-Z0-9-]+)=(?:"([^"]*)"|([^,\s]*))')
_SEGMENT_TAG, _KEY_TAG, _MAP_TAG = "\n#EXTINF:", "\n#EXT-X-KEY:", "\n#EXT-X-MAP:"
"""The newline excludes a tag that is quoted in a title or a comment."""


def _parse_query(url: str) -> dict[str, str]:
    """Return the percent-decoded query parameters of `url`. Unlike in a form, `+` is not a space."""
    parameters = (parameter.partition("=") for parameter in url.partition("#")[0].partition("?")[2].split("&"))
    return {name: unquote(value, errors="surrogateescape") for name, _, value in parameters}


class Variables:
    """The variables of one playlist.

    `definitions` holds the attributes of its EXT-X-DEFINE tags, `url` is its URL after redirects, and `imported` holds
    the variables of the master playlist.
    """

    def __init__(self, definitions: Iterable[Mapping[str, str]], url: str, imported: Mapping[str, str]) -> None:
        self.values: dict[str, str] = {}
        self._substituted_length = 0
        query = _parse_query(url)
        for attributes in definitions:
            if "NAME" in attributes:
                self.values[attributes["NAME"]] = self.substitute_references(attributes.get("VALUE", ""))
            elif (name := attributes.get("IMPORT", "")) in imported:
                self.values[name] = imported[name]
            elif (name := attributes.get("QUERYPARAM", "")) in query:
                self.values[name] = query[name]

    def substitute_references(self, text: str) -> str:
        """Replace each `{$name}` in `text`. Raise SourceError if one has no value."""
        return _VARIABLE_REFERENCE.sub(self._get_value, text)

    def _get_value(self, reference: re.Match[str]) -> str:
        if (value := self.values.get(reference[1])) is None:
            raise SourceError(f"the HLS variable {reference[1][:40]} is not defined")
        self._substituted_length += len(value)
        if self._substituted_length > MAX_HLS_PLAYLIST_BYTES:
            raise SourceError(
                f"the HLS playlist's variables expand past the limit of {MAX_HLS_PLAYLIST_BYTES >> 20} MiB"
            )
        return value


class MalformedPlaylistError(SourceError):
    """The text is not a valid HLS playlist."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the HLS playlist is malformed: {reason}")


@dataclass(frozen=True)
class EncryptionKey:
    """The attributes of an EXT-X-KEY tag."""

    method: str
    uri: str
    iv: bytes | None
    is_identity_format: bool
    """Whether KEYFORMAT is `identity`. Any other key is available only from a DRM system."""


@dataclass(frozen=True)
class Resource:
    """The location and encryption of a segment or an initialization section."""

    uri: str
    byte_range: range | None
    key: EncryptionKey | None


@dataclass(frozen=True)
class MediaSegment:
    """One segment of a media playlist, with the tags that apply to it."""

    number: int
    """The media sequence number."""
    media: Resource
    init_section: Resource | None
    duration_s: float
    title: str
    is_discontinuity: bool
    is_gap: bool

    @property
    def file_name(self) -> str:
        """The last path segment of the URI, which excludes the parts that vary between sessions."""
        return get_file_name(self.media.uri)

    @property
    def identity(self) -> tuple[str, range | None]:
        """The file name and byte range, which identify the segment in a renumbered playlist."""
        return self.file_name, self.media.byte_range


def _normalize_lines(text: str) -> str:
    """Check the line count, and return `text` with a newline directly before every tag."""
    if text.count("\n") > MAX_LINE_COUNT:
        raise SourceError(f"the HLS playlist exceeds the limit of {MAX_LINE_COUNT:,} lines")
    if not text.startswith("#EXTM3U"):
        text = "\n" + text
    return re.sub(r"\n[ \t]+", "\n", text)


def _parse_attributes(line: str, variables: Variables | None = None) -> dict[str, str]:
    attributes = {name: quoted or bare for name, quoted, bare in _ATTRIBUTE.findall(line.partition(":")[2])}
    if not variables:
        return attributes
    return {name: variables.substitute_references(value) for name, value in attributes.items()}


def parse_variables(text: str, url: str, imported: Mapping[str, str] | None = None) -> Variables:
    """Return the variables that the playlist at `url` defines. `imported` holds those of its master playlist."""
    lines = re.findall(r"\n#EXT-X-DEFINE:.*", _normalize_lines(text)) if "#EXT-X-DEFINE:" in text else []
    return Variables(map(_parse_attributes, lines), url, imported or {})


def _parse_number(text: str, default: float) -> float:
    """Return the non-negative number at the start of `text`, or `default` if there is none."""
    match = re.match(r"\s*(\d+(?:\.\d*)?|\.\d+)", text, re.ASCII)
    return float(match[1]) if match else default


def _parse_integer(text: str, field_name: str) -> int:
    if not (match := re.match(r"[0-9]{1,20}(?![0-9])", text)):
        raise MalformedPlaylistError(f"{field_name} is not an integer")
    return int(match[0])


def _split_extinf(value: str) -> tuple[str, str]:
    """Return the duration and the title in an EXTINF `value`. Commas in quoted IPTV attributes do not split it."""
    head = re.match(r'(?:[^",]|"[^"]*")*', value)
    assert head
    return head[0], value[head.end() + 1 :]


def _parse_duration_s(text: str, default_s: float) -> float:
    if (duration_s := _parse_number(text, default_s)) > MAX_SEGMENT_S:
        raise SourceError(f"an HLS segment exceeds the duration limit of {MAX_SEGMENT_S} s")
    return duration_s


def _parse_byte_range(text: str, previous_end: int) -> range:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:@([0-9]{1,18}))?", text.strip())):
        raise MalformedPlaylistError("a BYTERANGE is not LENGTH[@OFFSET]")
    start = int(match[2] or previous_end)
    return range(start, start + int(match[1]))


def _parse_key(attributes: Mapping[str, str]) -> EncryptionKey | None:
    if attributes.get("METHOD", "NONE") == "NONE":
        return None
    if "IV" in attributes and not re.fullmatch(r"0[xX][0-9a-fA-F]{1,32}", attributes["IV"]):
        raise MalformedPlaylistError("the IV of EXT-X-KEY is not a 128-bit hexadecimal number")
    iv = int(attributes["IV"], 16).to_bytes(16) if "IV" in attributes else None
    is_identity_format = attributes.get("KEYFORMAT", "identity") == "identity"
    return EncryptionKey(attributes["METHOD"], attributes.get("URI", ""), iv, is_identity_format)


def _select_key(current: EncryptionKey | None, new: EncryptionKey | None) -> EncryptionKey | None:
    """Return the key in effect after an EXT-X-KEY tag. A DRM key does not replace one of KEYFORMAT identity."""
    return current if current and current.is_identity_format and new and not new.is_identity_format else new


def _parse_init_section(attributes: Mapping[str, str], key: EncryptionKey | None) -> Resource:
    if "URI" not in attributes:
        raise MalformedPlaylistError("EXT-X-MAP has no URI")
    byte_range = _parse_byte_range(attributes["BYTERANGE"], 0) if "BYTERANGE" in attributes else None
    return Resource(attributes["URI"], byte_range, key)


def _select_rendition(group: list[dict[str, str]]) -> dict[str, str]:
    """Return the rendition of `group` that a player selects if the user has no preference."""
    return min(
        group,
        key=lambda attributes: (
            attributes.get("DEFAULT") != "YES",
            "describes" in attributes.get("CHARACTERISTICS", ""),
            attributes.get("AUTOSELECT") != "YES",
        ),
    )


def parse_variants(text: str, url: str = "") -> list[str]:
    """Return a master playlist's audio URIs, in order of preference. A media playlist has none.

    The order is by rising bandwidth from TARGET_BANDWIDTH_BPS, and then by falling bandwidth below it.
    """
    text = _normalize_lines(text)
    if _SEGMENT_TAG in text:
        return []
    variables = parse_variables(text, url)
    groups: dict[str, list[dict[str, str]]] = {}
    variants: list[tuple[dict[str, str], str]] = []
    variant_attributes = None
    for line in map(str.strip, text.split("\n")):
        if line.startswith("#EXT-X-MEDIA:"):
            rendition = _parse_attributes(line, variables)
            if rendition.get("TYPE") == "AUDIO":
                groups.setdefault(rendition.get("GROUP-ID", ""), []).append(rendition)
        elif line.startswith("#EXT-X-STREAM-INF:"):
            variant_attributes = _parse_attributes(line, variables)
        elif variant_attributes is not None and line and not line.startswith("#"):
            variants.append((variant_attributes, variables.substitute_references(line)))
            variant_attributes = None

    def rank_variant(variant: tuple[dict[str, str], str]) -> tuple[bool, float]:
        bandwidth = _parse_number(variant[0].get("BANDWIDTH") or variant[0].get("AVERAGE-BANDWIDTH", ""), 0)
        return bandwidth < TARGET_BANDWIDTH_BPS, abs(bandwidth - TARGET_BANDWIDTH_BPS)

    # A rendition with no URI is muxed into its variant.
    default_uris = {name: _select_rendition(group).get("URI") for name, group in groups.items()}
    variants.sort(key=rank_variant)
    uris = [default_uris.get(attributes.get("AUDIO", "")) or uri for attributes, uri in variants]
    return list(dict.fromkeys(filter(None, [*uris, *default_uris.values()])))[:MAX_ENTRY_COUNT]


class MediaPlaylist:
    """One version of a media playlist. Its segments are parsed on demand."""

    def __init__(self, text: str, url: str = "", imported: Mapping[str, str] | None = None) -> None:
        """Parse the playlist at `url`. `imported` holds the variables of its master playlist."""
        self._text = text = _normalize_lines(text)
        if "\n#EXT-X-TARGETDURATION" not in text and _SEGMENT_TAG not in text:
            raise MalformedPlaylistError("it has no EXT-X-TARGETDURATION or EXTINF tag")
        self._variables = parse_variables(text, url, imported)
        last_offset = text.rfind(_SEGMENT_TAG)
        last_duration_s = _parse_number(self._get_line_at(last_offset + len(_SEGMENT_TAG)), 1)
        target_s = _parse_number(self._find_tag_value("#EXT-X-TARGETDURATION:"), 0) or last_duration_s
        self.target_s = min(max(target_s, 1), MAX_SEGMENT_S)
        first_number = _parse_integer(self._find_tag_value("#EXT-X-MEDIA-SEQUENCE:") or "0", "EXT-X-MEDIA-SEQUENCE")
        header_end = text.find(_SEGMENT_TAG) if last_offset >= 0 else None
        skip_attributes = _parse_attributes(":" + self._find_tag_value("#EXT-X-SKIP:", header_end))
        first_number += _parse_integer(skip_attributes.get("SKIPPED-SEGMENTS", "0"), "SKIPPED-SEGMENTS")
        lacks_last_uri = last_offset >= 0 and not re.search(r"\n\s*[^#\s]", text[last_offset:])
        self._end_offset = last_offset if lacks_last_uri else len(text)
        self.numbers = range(first_number, first_number + text.count(_SEGMENT_TAG, 0, self._end_offset))
        playlist_type = self._find_tag_value("#EXT-X-PLAYLIST-TYPE:", header_end).upper()
        self.has_ended = "\n#EXT-X-ENDLIST" in text or playlist_type == "VOD"
        self.is_broadcast = playlist_type == "EVENT" or (playlist_type != "VOD" and first_number > 1)
        """Whether it was written live: as an event, or as a sliding window. Recordings are numbered from 0 or 1."""

    def _get_line_at(self, offset: int) -> str:
        end = self._text.find("\n", offset)
        return self._text[offset : end if end >= 0 else None]

    def _find_tag_value(self, tag: str, end: int | None = None) -> str:
        offset = self._text.find("\n" + tag, 0, end)
        return self._get_line_at(offset + 1 + len(tag)).strip() if offset >= 0 else ""

    def _parse_attributes_at(self, offset: int) -> dict[str, str]:
        """Return the attributes of the tag that follows the newline at `offset`."""
        return _parse_attributes(self._get_line_at(offset + 1), self._variables)

    def _find_key_before(self, offset: int) -> EncryptionKey | None:
        drm_key = None
        while (offset := self._text.rfind(_KEY_TAG, 0, offset)) >= 0:
            key = _parse_key(self._parse_attributes_at(offset))
            if key is None or key.is_identity_format:
                return key or drm_key
            drm_key = drm_key or key
        return drm_key

    def parse_segments_from(self, number: int) -> list[MediaSegment]:
        """Return the segments whose sequence number is at least `number`."""
        if number >= self.numbers.stop:
            return []
        # Parsing starts one segment early, since a segment's tags may come before its EXTINF line.
        first_number = max(number - 1, self.numbers.start)
        offset = self._end_offset
        for _ in range(self.numbers.stop - first_number):
            offset = self._text.rfind(_SEGMENT_TAG, 0, offset)
        if first_number == self.numbers.start or re.search(r"BYTERANGE:[ \t]*\d+\s", self._text[offset:]):
            first_number, offset = self.numbers.start, 0  # A range with no offset depends on all before it.
        return [segment for segment in self._parse_segments(first_number, offset) if segment.number >= number]

    def _parse_segments(self, number: int, offset: int) -> list[MediaSegment]:
        """Parse the text from `offset`, where the next segment has the sequence number `number`."""
        init_section = None
        if (map_offset := self._text.rfind(_MAP_TAG, 0, offset)) >= 0:
            init_section = _parse_init_section(self._parse_attributes_at(map_offset), self._find_key_before(map_offset))
        key = self._find_key_before(offset)
        segments: list[MediaSegment] = []
        segment_tags: dict[str, str] = {}
        range_end = 0
        for line in map(str.strip, self._text[offset : self._end_offset].split("\n")):
            if line.startswith("#EXT-X-KEY:"):
                key = _select_key(key, _parse_key(_parse_attributes(line, self._variables)))
            elif line.startswith("#EXT-X-MAP:"):
                init_section = _parse_init_section(_parse_attributes(line, self._variables), key)
            elif line.startswith("#"):
                tag, _, value = line.partition(":")
                segment_tags[tag] = value
            elif line and "#EXTINF" in segment_tags:
                byte_range = None
                if "#EXT-X-BYTERANGE" in segment_tags:
                    byte_range = _parse_byte_range(segment_tags["#EXT-X-BYTERANGE"], range_end)
                range_end = byte_range.stop if byte_range else 0
                duration, title = _split_extinf(segment_tags["#EXTINF"])
                segments.append(
                    MediaSegment(
                        number=number + len(segments),
                        media=Resource(self._variables.substitute_references(line), byte_range, key),
                        init_section=init_section,
                        duration_s=_parse_duration_s(duration, self.target_s),
                        title=title.strip(),
                        is_discontinuity="#EXT-X-DISCONTINUITY" in segment_tags,
                        is_gap="#EXT-X-GAP" in segment_tags,
                    )
                )
                segment_tags = {}
        return segments
