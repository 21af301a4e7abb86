"""Resolves a station's URL, through redirects and playlists, to its audio."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import av

from streamgenre.errors import SourceError
from streamgenre.sources import playlists
from streamgenre.sources.base import Item, Items, Recording, SourceSettings, StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.hls.parser import parse_variables, parse_variants
from streamgenre.sources.hls.reader import HlsReader, PlaylistOrigin, PlaylistPoller
from streamgenre.sources.http.client import HttpClient, HttpResponse
from streamgenre.sources.http.icy import parse_icy_interval, strip_icy_metadata
from streamgenre.sources.http.proxies import require_no_proxy
from streamgenre.sources.http.remote_file import (
    get_remote_file_size,
    has_icy_headers,
    is_short_download,
    read_remote_file,
)
from streamgenre.sources.http.urls import get_file_name, join_url, strip_query
from streamgenre.sources.location import is_url
from streamgenre.sources.reconnection import ReconnectState

MAX_NESTING_DEPTH = 5
MAX_URL_COUNT = 40
MAX_SKIPPED_RECORDING_S = 600
"""A longer recording is played even if a live entry follows it."""
MAX_ADVERT_S = 120
"""A longer recording is played if the entries after it fail. A shorter one is the advert of a station that is down."""

ItemsOrEntries = Generator[Item, None, list[str]]
"""Yields the audio at a URL and returns no URLs, or yields nothing and returns the entries of the playlist there."""


class SkippedRecordingError(SourceError):
    """A playlist entry is a short recording, and was not played."""

    def __init__(self, duration_s: float | None) -> None:
        super().__init__("the server sent a recording instead of the live stream")
        self.duration_s = duration_s


@dataclass(frozen=True)
class SkippedRecording:
    """A playlist entry that is played only if the playlist has no live entry."""

    url: str
    duration_s: float | None

    def is_advert_for(self, failed_url: str) -> bool:
        """Return whether `failed_url`, a later entry, is presumably a station rather than a mirror of this file."""
        return (self.duration_s or 0) <= MAX_ADVERT_S and get_file_name(failed_url) != get_file_name(self.url)


def _select_error(failures: Sequence[SourceError]) -> SourceError:
    """Return the error to report if no URL gave audio: the first failure, or else that the URL limit was reached."""
    return failures[0] if failures else SourceError(f"the playlists exceed the limit of {MAX_URL_COUNT} URLs")


class Resolver:
    """One connection attempt to a station."""

    def __init__(self, settings: SourceSettings, monitor: StallMonitor, reconnect_state: ReconnectState) -> None:
        self._settings = settings
        self._monitor = monitor
        self._reconnect_state = reconnect_state
        self._client = HttpClient(settings, monitor, reconnect_state)
        self._tried_url_count = 0
        self._has_later_entries = False
        self._skips_recordings = False

    def read_urls(self, urls: Sequence[str]) -> Items:
        """Yield the items of the first live entry of `urls` that produces audio, or else of the first recording."""
        with self._client:
            yield from self._read_first_playable(urls)

    def read_saved_playlist(self, text: str) -> Items:
        """Yield the items of the station that `text`, the content of a local playlist file, refers to."""
        is_hls = playlists.detect_playlist_format(text) == "hls"
        if is_hls:
            entries = parse_variants(text)
            no_urls_message = "is a saved HLS playlist, with no base URL for its relative entries; use its URL instead"
        else:
            entries = playlists.parse_playlist_entries(text)
            no_urls_message = "is a playlist of local files, not of URLs; pass the files or their directory"
        if not (urls := list(filter(is_url, entries))):
            raise SourceError(no_urls_message)
        if not is_hls:
            yield from self.read_urls(urls)
            return
        with self._client:
            if nested_urls := (yield from self._read_variants(urls, 0, parse_variables(text, "").values)):
                yield from self._read_first_playable(nested_urls)

    def _read_first_playable(self, urls: Sequence[str]) -> Items:
        """Search the entries depth first. A short recording among others may be an advert, so it is deferred."""
        pending = deque((url, 0) for url in urls)
        recordings: list[SkippedRecording] = []
        failures: list[SourceError] = []
        station_failures: list[SourceError] = []
        suspected_adverts = set(self._reconnect_state.suspected_adverts)
        while pending and self._tried_url_count < MAX_URL_COUNT:
            url, depth = pending.popleft()
            if pending and strip_query(url) in suspected_adverts:
                suspected_adverts.remove(strip_query(url))
                pending.append((url, depth))
                continue
            self._has_later_entries = bool(pending)
            self._skips_recordings = bool(pending or recordings) or self._reconnect_state.was_live
            try:
                if not (nested_urls := (yield from self._read_url(url, depth))):
                    has_alternative = any(
                        strip_query(pending_url) not in self._reconnect_state.suspected_adverts
                        for pending_url, _ in pending
                    )
                    if has_alternative and self._monitor.decoded_s <= MAX_ADVERT_S:
                        self._reconnect_state.suspected_adverts.append(strip_query(url))
                    return
                pending.extendleft((nested_url, depth + 1) for nested_url in reversed(nested_urls))
            except SkippedRecordingError as skipped:
                recordings.append(SkippedRecording(url, skipped.duration_s))
            except SourceError as error:
                if self._monitor.decoded_s:
                    raise
                failures.append(error)
                if recordings and all(recording.is_advert_for(url) for recording in recordings):
                    station_failures.append(error)
        if station_failures:
            raise station_failures[0]
        if recordings and self._reconnect_state.was_live:
            raise failures[0] if failures else SkippedRecordingError(recordings[0].duration_s)
        if recordings:
            self._tried_url_count = 0
            self._has_later_entries = self._skips_recordings = False
            yield from self._read_variants([recording.url for recording in recordings], 0, None)
            return
        raise _select_error(failures)

    def _read_variants(self, urls: Sequence[str], depth: int, variables: Mapping[str, str] | None) -> ItemsOrEntries:
        """Read the first of `urls` that produces audio. They are equivalent, so none is an advert for another."""
        failures = []
        for url in urls[: MAX_URL_COUNT - self._tried_url_count]:
            try:
                return (yield from self._read_url(url, depth, variables))
            except SourceError as error:
                if self._monitor.decoded_s or isinstance(error, SkippedRecordingError):
                    raise
                failures.append(error)
        raise _select_error(failures)

    def _read_url(self, url: str, depth: int, variables: Mapping[str, str] | None = None) -> ItemsOrEntries:
        """Read the audio or the playlist at `url`, which is nested `depth` playlists deep.

        `variables` holds those of the master playlist if `url` is one of its variants, and is otherwise None.
        """
        if depth > MAX_NESTING_DEPTH:
            raise SourceError(f"nested playlists exceed the depth limit of {MAX_NESTING_DEPTH}")
        self._tried_url_count += 1
        self._monitor.chunk_s = 0.0
        self._monitor.reset_timeout()
        scheme, _, remainder = url.partition(":")
        if scheme.lower() == "rtsp":
            yield from self._read_rtsp(f"rtsp:{remainder}")
            return []
        http_url = f"http:{remainder}" if scheme.lower() == "icy" else url
        with closing(self._client.fetch_url(http_url, {"Icy-MetaData": "1"})) as response:
            if not response.body.peek(1):
                raise SourceError("the response body is empty")
            if not playlists.is_text(response.body.peek(playlists.SNIFF_BYTES)):
                yield from self._read_audio(response)
                return []
            text = playlists.read_playlist_text(response.body)
        if playlists.detect_playlist_format(text) != "hls":
            return [join_url(response.url, entry) for entry in playlists.parse_playlist_entries(text)]
        if variants := parse_variants(text, response.url):
            urls = [join_url(response.url, variant) for variant in variants]
            variables = parse_variables(text, response.url).values
            return (yield from self._read_variants(urls, depth + 1, variables))
        # As in FFmpeg and hls.js, a variant's redirect is followed at each reload, and any other only once.
        origin = PlaylistOrigin(response.url, response.url if variables is None else http_url, variables or {})
        poller = PlaylistPoller(origin, text, self._client, self._monitor, self._reconnect_state)
        del text  # It may be megabytes long.
        if poller.duration_s is not None:
            self._skip_short_recording(poller.duration_s)
        yield from HlsReader(poller, self._client, self._monitor, self._settings.title_encoding).read_items()
        return []

    def _skip_short_recording(self, duration_s: float | None) -> None:
        """Raise SkippedRecordingError if a recording of `duration_s` may be an advert or an off-air announcement."""
        if self._skips_recordings and (duration_s or 0) <= MAX_SKIPPED_RECORDING_S:
            raise SkippedRecordingError(duration_s)

    def _read_download(self, response: HttpResponse, size_bytes: int) -> Items:
        with closing(read_remote_file(response, size_bytes, self._client, self._monitor)) as items:
            recording = next(items)
            assert isinstance(recording, Recording)
            self._skip_short_recording(recording.duration_s)
            yield recording
            yield from items

    def _read_audio(self, response: HttpResponse) -> Items:
        """Return the items of a response whose body is a remote file or a live stream."""
        if size_bytes := get_remote_file_size(response.headers):
            return self._read_download(response, size_bytes)
        if has_icy_headers(response.headers):
            self._reconnect_state.was_live = True
        elif self._has_later_entries and is_short_download(response.body):
            raise SkippedRecordingError(None)
        response.socket_reader.enable_pacing()
        decoder = Decoder(self._monitor, is_stream=True)
        body = response.body
        if interval_bytes := parse_icy_interval(response.headers.get("icy-metaint", "0")):
            body = ByteStream(
                strip_icy_metadata(body, interval_bytes, decoder.set_title, self._settings.title_encoding)
            )
        return decoder.flush_after(decoder.decode_stream(body))

    def _read_rtsp(self, url: str) -> Items:
        require_no_proxy(url)
        options = {
            "protocol_whitelist": "tcp,rtp",
            "rtsp_transport": "tcp",
            "allowed_media_types": "audio",
            "analyzeduration": "100000",
            "user_agent": str(self._client.headers["User-Agent"]),
        }
        decoder = Decoder(self._monitor)
        try:
            with av.open(url, "r", "rtsp", options, timeout=self._monitor.stall_s) as container:
                yield from decoder.flush_after(decoder.decode_container(container))
        except av.ExitError:
            raise self._monitor.make_stall_error() from None
        except av.FFmpegError as error:
            raise SourceError(f"RTSP failed: {error.strerror}") from None  # str(error) would include the password.
