"""Polls an HLS media playlist, and fetches and decodes its segments."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from urllib.parse import unquote_to_bytes

from streamgenre.errors import SourceError
from streamgenre.sources import playlists
from streamgenre.sources.base import AudioGap, Items, Recording, StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.decoding.metadata import decode_title_bytes, normalize_title
from streamgenre.sources.decoding.probe import find_audio_start
from streamgenre.sources.hls.parser import EncryptionKey, MalformedPlaylistError, MediaPlaylist, MediaSegment, Resource
from streamgenre.sources.http.client import FetchError, HttpClient
from streamgenre.sources.http.urls import join_url
from streamgenre.sources.reconnection import ReconnectState
from streamgenre.text import replace_surrogates, to_printable

MAX_SEGMENT_BYTES = 64 << 20
AES_BLOCK_BYTES = 16
"""Also the size of an AES-128 key and of an IV."""
RETRY_DELAYS_S = (0.1, 0.5)
LIVE_RETRY_DELAYS_S = (*RETRY_DELAYS_S, 1.5)
"""A new segment may be listed before it has reached every server."""
LIVE_EDGE_SEGMENT_COUNT = 3
"""Playback of a live stream starts this many segments before the end of its playlist."""
MAX_CATCH_UP_S = 120
"""A reconnection resumes after the last played segment only if it is at most this far behind."""
MAX_PERMANENT_ERROR_COUNT = 3
"""A reload is abandoned at this many errors that are not transient."""
MIN_RELOAD_INTERVAL_S = 0.5
TAIL_SEGMENT_COUNT = 8
"""This many segments at the end of a playlist are compared with the next reload, to detect renumbering."""
MAX_MISSING_SEGMENT_COUNT = 3
"""This many consecutive missing segments end a live connection, since its tokens may have expired."""
ENDED_MESSAGE = "the HLS broadcast has ended"
MAX_LIVE_GAP_S = 30
"""A live stream whose EXT-X-GAP segments last longer than this is lost."""
_MP4_BOX = re.compile(rb"....(?:[fs]typ|moo[fv]|mdat|sidx|ssix|emsg|prft|free|skip|uuid)", re.DOTALL)
_LEADING_BOX_TYPES = (b"ftyp", b"moov", b"free", b"styp", b"sidx", b"prft", b"emsg")
"""The MP4 boxes that may precede a segment's media."""
_PLACEHOLDER_TITLE = re.compile(
    r"|no[ _-]?desc\w*|live|(?:segment|chunk)?(?!.* - )[\W\d_TZ]*|\S+\.(?:ts|aac|mp3|m4s)", re.IGNORECASE
)
"""The EXTINF titles that packagers write when they have no real one."""


class SegmentError(FetchError):
    """An `operation` on a segment, such as "fetch" or "decrypt", failed because of `reason`.

    The error that ends a live connection omits the sequence number. The daemon publishes a status whenever that
    message changes, so it would otherwise publish one at every reconnection attempt.
    """

    def __init__(self, operation: str, reason: str, retry_after_s: float = 0) -> None:
        self._operation = operation
        self._reason = reason
        super().__init__(self.format_message("an HLS segment"), retry_after_s)

    def format_message(self, subject: str) -> str:
        return f"cannot {self._operation} {subject}: {self._reason}"


def _decrypt_segment(ciphertext: bytes, key_bytes: bytes, iv: bytes) -> bytes:
    """Decrypt AES-128-CBC and remove the PKCS#7 padding. Some packagers omit it, so unpadded audio is accepted."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    plaintext = Cipher(algorithms.AES(key_bytes), modes.CBC(iv)).decryptor().update(ciphertext)
    padding_bytes = plaintext[-1] if plaintext else 0
    if 0 < padding_bytes <= AES_BLOCK_BYTES and plaintext.endswith(bytes([padding_bytes]) * padding_bytes):
        return plaintext[:-padding_bytes]
    _, audio_format = find_audio_start(ByteStream([plaintext]), allow_unknown_format=False, max_junk_bytes=1)
    if audio_format is None:
        raise SegmentError("decrypt", "the AES-128 key yields neither valid padding nor audio")
    return plaintext


def _decode_data_url(url: str) -> bytes:
    media_type, _, payload = url.partition(",")
    data = unquote_to_bytes(payload.encode(errors="surrogateescape"))
    return base64.b64decode(data) if media_type.endswith("base64") else data


class SegmentFetcher:
    """Fetches and decrypts the segments of one playlist, with retries."""

    def __init__(self, client: HttpClient, monitor: StallMonitor, is_live: bool) -> None:
        self._client = client
        self._monitor = monitor
        self._retry_delays_s = LIVE_RETRY_DELAYS_S if is_live else RETRY_DELAYS_S
        self._cached_key = ("", b"")
        """The URL and the bytes of the most recent key."""

    def fetch_resource(self, base_url: str, resource: Resource, sequence_number: int) -> bytes:
        """Return the plaintext of `resource`. Raise SegmentError if every attempt fails."""
        for delay_s in self._retry_delays_s:
            try:
                return self._fetch_plaintext(base_url, resource, sequence_number)
            except SegmentError as error:
                if error.retry_after_s > self._monitor.require_remaining_s():
                    raise SourceError(str(error)) from None
                self._cached_key = ("", b"")
                self._monitor.sleep(max(delay_s, error.retry_after_s))
        return self._fetch_plaintext(base_url, resource, sequence_number)

    def _fetch_plaintext(self, base_url: str, resource: Resource, sequence_number: int) -> bytes:
        key_bytes = self._fetch_key(base_url, resource.key) if resource.key else None
        try:
            data = self._fetch_bytes(join_url(base_url, resource.uri), resource.byte_range, MAX_SEGMENT_BYTES)
        except FetchError as error:
            raise SegmentError("fetch", str(error), error.retry_after_s) from None
        if len(data) > MAX_SEGMENT_BYTES:
            raise SourceError(f"an HLS segment exceeds the size limit of {MAX_SEGMENT_BYTES >> 20} MiB")
        if not data or playlists.is_text(data[: playlists.SNIFF_BYTES]):
            raise SegmentError("fetch", "the response is not audio")
        if resource.key and key_bytes:
            return _decrypt_segment(data, key_bytes, resource.key.iv or sequence_number.to_bytes(AES_BLOCK_BYTES))
        return data

    def _fetch_key(self, base_url: str, key: EncryptionKey) -> bytes:
        if not key.is_identity_format or key.method != "AES-128":
            method = to_printable(key.method[:20]) if key.is_identity_format else "DRM"
            raise SourceError(f"the HLS stream is encrypted with {method}; only AES-128 without DRM is supported")
        url = join_url(base_url, key.uri)
        if self._cached_key[0] != url:
            try:
                is_inline = url.startswith("data:")
                key_bytes = _decode_data_url(url) if is_inline else self._fetch_bytes(url, None, AES_BLOCK_BYTES)
            except (FetchError, ValueError) as error:
                raise SegmentError("fetch the AES-128 key for", str(error)) from None
            if len(key_bytes) != AES_BLOCK_BYTES:
                raise SegmentError("decrypt", f"the AES-128 key is not {AES_BLOCK_BYTES} bytes long")
            self._cached_key = (url, key_bytes)
        return self._cached_key[1]

    def _fetch_bytes(self, url: str, byte_range: range | None, max_bytes: int) -> bytes:
        """Return up to `max_bytes` + 1 bytes, so that the caller can detect an oversized response."""
        headers = {"Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range.start}-{byte_range.stop - 1}"
        with closing(self._client.fetch_url(url, headers, timeout_s=self._monitor.chunk_s + 1)) as response:
            if byte_range and "Content-Range" not in response.headers:
                response.body.skip_bytes(byte_range.start)
                return response.body.read_exactly(min(len(byte_range), max_bytes + 1))
            return response.body.read_exactly(max_bytes + 1)


@dataclass(frozen=True)
class PlaylistOrigin:
    """The URLs of a media playlist, and the variables of its master playlist."""

    url: str
    """The URL after redirects."""
    reload_url: str
    imported_variables: Mapping[str, str] = field(default_factory=dict)


def _get_live_edge_number(playlist: MediaPlaylist) -> int:
    return max(playlist.numbers.start, playlist.numbers.stop - LIVE_EDGE_SEGMENT_COUNT)


def _get_tail(playlist: MediaPlaylist) -> list[MediaSegment]:
    return playlist.parse_segments_from(playlist.numbers.stop - TAIL_SEGMENT_COUNT)


class PlaylistPoller:
    """Yields each segment once, in order, and reloads the playlist at the intervals of RFC 8216bis."""

    def __init__(
        self,
        origin: PlaylistOrigin,
        text: str,
        client: HttpClient,
        monitor: StallMonitor,
        reconnect_state: ReconnectState,
    ) -> None:
        self.url = origin.url
        """The base URL of the segments' URIs."""
        self._origin = origin
        self._client = client
        self._monitor = monitor
        self._reconnect_state = reconnect_state
        self._may_be_stale = False
        """Whether the listed segments may have been played before, so that none is used until the playlist grows."""
        playlist = MediaPlaylist(text, origin.url, origin.imported_variables)
        if not playlist.has_ended:
            self._next_number = self._find_start_number(playlist)
            reconnect_state.was_live = True
        elif reconnect_state.was_live or (reconnect_state.rejects_ended_broadcasts and playlist.is_broadcast):
            raise SourceError(ENDED_MESSAGE)
        else:
            self._next_number = playlist.numbers.start
        self._apply_playlist(playlist, _get_tail(playlist))
        self._next_reload_time = time.monotonic() + self._reload_interval_s
        self.duration_s = sum(segment.duration_s for segment in self._new_segments) if playlist.has_ended else None
        """The duration of a recording, or None if the stream is live."""

    def _find_start_number(self, playlist: MediaPlaylist) -> int:
        """Return the sequence number at which to start or resume a live `playlist`."""
        numbers = playlist.numbers
        if not self._reconnect_state.last_segment:
            return _get_live_edge_number(playlist)
        last_number, file_name = self._reconnect_state.last_segment
        behind_s = (numbers.stop - 1 - last_number) * playlist.target_s
        if last_number + 1 >= numbers.start and 0 <= behind_s <= MAX_CATCH_UP_S:
            segments = playlist.parse_segments_from(last_number)
            listed_names = [segment.file_name for segment in segments if segment.number == last_number]
            if listed_names in ([], [file_name]):
                return last_number + 1
        self._may_be_stale = True  # For example another variant of an encoder that was killed.
        return numbers.stop

    def _apply_playlist(self, playlist: MediaPlaylist, tail: list[MediaSegment]) -> None:
        """Store the new segments and the reload intervals, but not `playlist`, whose text may be megabytes long."""
        self._new_segments = playlist.parse_segments_from(self._next_number)
        if playlist.numbers.stop >= self._next_number:
            self._next_number = playlist.numbers.stop
            self._identities = {segment.number: segment.identity for segment in tail}
        self._has_ended = playlist.has_ended
        self._target_s = playlist.target_s
        durations_s = [segment.duration_s for segment in tail] or [playlist.target_s]
        self._reload_interval_s = max(min(durations_s[-1], playlist.target_s), MIN_RELOAD_INTERVAL_S)
        # With an overstated target duration, half of it could be longer than the whole playlist.
        self._retry_interval_s = max(min(playlist.target_s / 2, max(durations_s)), MIN_RELOAD_INTERVAL_S)
        max_duration_s = max([playlist.target_s, *(segment.duration_s for segment in self._new_segments)])
        self._monitor.chunk_s = max(self._monitor.chunk_s, max_duration_s)

    def iter_segments(self) -> Iterator[MediaSegment]:
        while True:
            for segment in self._new_segments:
                yield segment
                if not self._has_ended:
                    self._reconnect_state.last_segment = (segment.number, segment.file_name)
            if self._has_ended:
                return
            self._reload_with_retries()

    def _reload_with_retries(self) -> None:
        """Reload the playlist when it is due. Retry until the stall timeout or MAX_PERMANENT_ERROR_COUNT."""
        permanent_error_count = 0
        while True:
            self._monitor.sleep(self._next_reload_time - time.monotonic())
            start_time = time.monotonic()
            try:
                self._reload_playlist()
            except FetchError as error:
                if not error.is_transient:
                    permanent_error_count += 1
                now = time.monotonic()
                self._next_reload_time = max(start_time + self._retry_interval_s, now + error.retry_after_s)
                if (
                    permanent_error_count == MAX_PERMANENT_ERROR_COUNT
                    or self._next_reload_time > now + self._monitor.require_remaining_s()
                ):
                    raise
            else:
                interval_s = self._reload_interval_s if self._new_segments else self._retry_interval_s
                self._next_reload_time = start_time + interval_s
                return

    def _reload_playlist(self) -> None:
        timeout_s = max(self._target_s / 2, 2)
        with closing(self._client.fetch_url(self._origin.reload_url, timeout_s=timeout_s)) as response:
            text = playlists.read_playlist_text(response.body)
        try:
            playlist = MediaPlaylist(text, response.url, self._origin.imported_variables)
        except MalformedPlaylistError as error:  # For example an HTML error page.
            raise FetchError(str(error)) from None
        tail = _get_tail(playlist)
        self._next_number = self._find_next_number(playlist, tail)
        if playlist.numbers.stop + LIVE_EDGE_SEGMENT_COUNT < self._next_number:  # Or a cached copy is stale.
            raise FetchError("the HLS media sequence number was reset", is_transient=False)
        if playlist.numbers.start > self._next_number:
            raise SourceError(f"HLS segment {self._next_number} left the playlist before it was fetched")
        if self._may_be_stale and playlist.numbers.stop > self._next_number:
            self._may_be_stale = False
            self._next_number = min(self._next_number, _get_live_edge_number(playlist))
        self.url = response.url
        self._apply_playlist(playlist, tail)

    def _find_next_number(self, playlist: MediaPlaylist, tail: list[MediaSegment]) -> int:
        """Return the number in `playlist` of the first new segment, even if the server has shifted its numbering."""
        is_consistent = any(self._identities.get(segment.number) == segment.identity for segment in tail)
        if is_consistent or playlist.numbers.start > self._next_number:
            return self._next_number
        last_identity = self._identities.get(self._next_number - 1)
        matches = [segment.number for segment in tail if segment.identity == last_identity]
        if len(matches) == 1 and playlist.numbers.stop <= self._next_number + LIVE_EDGE_SEGMENT_COUNT:
            return matches[0] + 1
        has_stepped_back = self._next_number - LIVE_EDGE_SEGMENT_COUNT <= playlist.numbers.stop < self._next_number
        has_reused_numbers = any(segment.number in self._identities for segment in tail)
        if has_stepped_back and has_reused_numbers and not self._may_be_stale:
            known_identities = set(self._identities.values())
            new_numbers = (segment.number for segment in tail if segment.identity not in known_identities)
            return next(new_numbers, self._next_number)
        return self._next_number


def iter_emsg_tags(segment: bytes) -> Iterator[bytes]:
    """Yield the ID3 tags in the `emsg` boxes at the start of an MP4 segment."""
    offset = 0
    while (box_type := segment[offset + 4 : offset + 8]) in _LEADING_BOX_TYPES:
        end = offset + max(int.from_bytes(segment[offset : offset + 4]), 8)
        if box_type == b"emsg" and (tag := re.search(rb"ID3[\x02-\x04]\0.*", segment[offset:end], re.DOTALL)):
            yield tag[0]
        offset = end


class HlsReader:
    """Decodes a playlist's segments as one stream, with their titles. A missing segment becomes an AudioGap."""

    def __init__(
        self, poller: PlaylistPoller, client: HttpClient, monitor: StallMonitor, title_encoding: str | None
    ) -> None:
        self._poller = poller
        self._title_encoding = title_encoding
        self._is_live = poller.duration_s is None
        self._fetcher = SegmentFetcher(client, monitor, self._is_live)
        self._decoder = Decoder(monitor, is_stream=True)
        self._monitor = monitor
        self._extinf_title = ""

    def read_items(self) -> Items:
        if not self._is_live:
            yield Recording(self._poller.duration_s)
        yield from self._decoder.flush_after(self._decode_runs())

    def _decode_runs(self) -> Items:
        for _, run in groupby(self._iter_run_parts(), key=lambda indexed_part: indexed_part[0]):
            parts = (part for _, part in run)
            if isinstance(first_part := next(parts), AudioGap):
                yield from self._decoder.flush()
                yield first_part
            else:
                chunks = (part for part in parts if isinstance(part, bytes))
                yield from self._decoder.decode_stream(ByteStream(chunks))

    def _iter_run_parts(self) -> Iterator[tuple[int, bytes | AudioGap]]:
        """Yield (run index, segment data or gap).

        A run is either one gap, or consecutive segments that one demuxer can read, preceded by an empty part.
        """
        run_index = 0
        previous_segment: MediaSegment | None = None
        previous_is_mp4 = False
        gap_s = 0.0
        failures: list[str] = []
        for segment in self._poller.iter_segments():
            if segment.is_gap:
                gap_s += segment.duration_s
                if self._is_live and gap_s > MAX_LIVE_GAP_S:
                    raise SourceError(f"the HLS playlist has listed only gaps for more than {MAX_LIVE_GAP_S} s")
                if run_index or not self._is_live:  # A live stream starts at its first audio.
                    previous_segment = None
                    run_index += 1
                    yield run_index, AudioGap(segment.duration_s, f"HLS segment {segment.number} is tagged EXT-X-GAP")
                continue
            gap_s = 0.0
            starts_run = (
                not previous_segment
                or segment.is_discontinuity
                or segment.init_section != previous_segment.init_section
            )
            try:
                data = self._fetcher.fetch_resource(self._poller.url, segment.media, segment.number)
                is_mp4 = bool(_MP4_BOX.match(data))
                starts_run = starts_run or is_mp4 != previous_is_mp4
                if starts_run:
                    data = self._fetch_init_section(segment, is_mp4) + data
            except SegmentError as error:
                cause = error.format_message(f"HLS segment {segment.number}")
                failures.append(str(error) if self._is_live else cause)
                if len(failures) >= MAX_MISSING_SEGMENT_COUNT and (self._is_live or not self._monitor.decoded_s):
                    raise SourceError(failures[0]) from None
                self._monitor.reset_timeout()
                previous_segment = None
                run_index += 1
                yield run_index, AudioGap(segment.duration_s, cause)
                continue
            failures.clear()
            previous_segment = segment
            previous_is_mp4 = is_mp4
            if starts_run:
                run_index += 1
                yield run_index, b""  # Finish decoding the previous run before setting this one's title.
            self._extract_titles(segment, data)
            yield run_index, data
        if failures and not self._monitor.decoded_s:
            raise SourceError(failures[0])
        if not self._monitor.decoded_s and self._is_live and not run_index:
            raise SourceError(ENDED_MESSAGE)

    def _fetch_init_section(self, segment: MediaSegment, is_mp4: bool) -> bytes:
        """Return the initialization section. No tag cancels EXT-X-MAP, so an MP4 one may precede other formats."""
        if not segment.init_section:
            return b""
        init_section = self._fetcher.fetch_resource(self._poller.url, segment.init_section, segment.number)
        return b"" if _MP4_BOX.match(init_section) and not is_mp4 else init_section

    def _extract_titles(self, segment: MediaSegment, data: bytes) -> None:
        for tag in iter_emsg_tags(data):
            self._decoder.handle_tag(tag)
        if segment.title != self._extinf_title and not self._decoder.has_tagged_titles:
            self._extinf_title = segment.title
            if not _PLACEHOLDER_TITLE.fullmatch(segment.title):
                title = segment.title
                if replace_surrogates(title) != title:  # The playlist is not in UTF-8.
                    title = decode_title_bytes(title.encode(errors="surrogateescape"), self._title_encoding)
                self._decoder.set_title(normalize_title(title))
