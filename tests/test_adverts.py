"""Playlists that list adverts before the station."""

import pytest

from streamgenre.sources import resolver
from streamgenre.sources.base import Recording
from streamgenre.sources.reconnection import ReconnectState
from tests.support.decoded_source import DecodedSource
from tests.support.stations import iter_paced_chunks, make_response, make_response_head

TEMPLATES = {
    "m3u": ("#EXTM3U\n", "{url}\n"),
    "pls": ("[playlist]\n", "File{index}={url}\n"),
    "asx": ("<asx>", '<entry><ref href="{url}"/></entry>'),
    "xspf": ("<playlist>", "<track><location>{url}</location></track>"),
}
BYTES_PER_S = 16000


@pytest.fixture
def serve_playlist(station, mp3):
    """Return a function that serves a playlist of paths. Each type of entry has its own duration."""
    station.add_route("/advert.mp3", make_response(mp3[: 2 * BYTES_PER_S]))
    station.add_route("/copy/advert.mp3", make_response(mp3[: 2 * BYTES_PER_S]))
    station.add_route("/unsized.mp3", make_response_head() + mp3[: 3 * BYTES_PER_S])
    station.add_route(
        "/advert.m3u8", make_response("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nadvert.mp3\n#EXT-X-ENDLIST\n")
    )
    station.add_route("/show.mp3", make_response(mp3[: 6 * BYTES_PER_S]))
    station.add_route("/live", make_response_head(icy_name="Radio") + mp3)
    station.add_route("/mirror", make_response_head(icy_name="Radio") + mp3)

    def add_playlist_route(*paths, playlist_format="m3u", path="/list"):
        header, entry = TEMPLATES[playlist_format]
        entries = (
            entry.format(index=index, url=station.get_url(entry_path)) for index, entry_path in enumerate(paths, 1)
        )
        return station.add_route(path, make_response(header + "".join(entries)))

    return add_playlist_route


def is_live_station(decoded):
    return decoded.has_music_duration(10) and not any(isinstance(item, Recording) for item in decoded.other_items)


@pytest.mark.parametrize("playlist_format", TEMPLATES)
def test_adverts_are_skipped_at_every_connection(station, serve_playlist, playlist_format, mp3):
    # The stream outlasts each connection, as a live one does.
    station.add_route("/live", make_response_head(icy_name="Radio") + mp3 + mp3)
    paths = "/advert.mp3", "/gone.mp3", "/unsized.mp3", "/advert.m3u8", "/live", "/mirror"
    url = serve_playlist(*paths, playlist_format=playlist_format)
    reconnect_state = ReconnectState()
    for _ in range(2):
        assert is_live_station(DecodedSource(url, reconnect_state=reconnect_state, max_duration_s=10))
    assert "/mirror" not in dict(station.requests)


def test_adverts_are_skipped_in_nested_and_saved_playlists(serve_playlist, tmp_path):
    urls = (
        serve_playlist("/advert.mp3", path="/adverts"),
        serve_playlist("/unsized.mp3", "/gone", "/live", playlist_format="pls"),
    )
    (tmp_path / "saved.m3u").write_text("\n".join(urls))
    assert is_live_station(DecodedSource(tmp_path / "saved.m3u"))


def test_station_without_icy_headers_is_not_an_advert(station, serve_playlist, mp3):
    station.add_route(
        "/plain", lambda _: iter_paced_chunks(make_response_head() + mp3[: 4 * BYTES_PER_S], 2 * BYTES_PER_S)
    )
    assert DecodedSource(serve_playlist("/advert.mp3", "/plain", "/live")).has_music_duration(4)


@pytest.mark.parametrize("advert", ["/advert.mp3", "/unsized.mp3", "/advert.m3u8"])
def test_advert_is_not_played_while_the_station_is_down(serve_playlist, advert):
    decoded = DecodedSource(serve_playlist(advert, "/gone"))
    assert decoded.duration_s == 0 and "404" in decoded.error


def test_recording_does_not_replace_a_station_that_was_live(station, serve_playlist):
    url = serve_playlist("/live", "/advert.mp3")
    reconnect_state = ReconnectState()
    assert is_live_station(DecodedSource(url, reconnect_state=reconnect_state))
    for response, expected_error in [
        (make_response_head("HTTP/1.0 503 Busy"), "503"),
        (station.routes["/show.mp3"], "a recording"),
    ]:
        station.add_route("/live", response)
        decoded = DecodedSource(url, reconnect_state=reconnect_state)
        assert decoded.duration_s == 0 and expected_error in decoded.error


@pytest.mark.parametrize(
    "paths",
    [
        ["/advert.mp3"],
        ["/gone", "/advert.mp3"],
        ["/advert.mp3", "/copy/advert.mp3"],
        ["/advert.mp3", "/gone/advert.mp3"],
        ["/advert.m3u8", "/show.mp3"],
    ],
    ids=" ".join,
)
def test_playlist_of_recordings_plays_the_first_at_every_connection(serve_playlist, paths):
    reconnect_state = ReconnectState()
    for _ in range(2):
        decoded = DecodedSource(serve_playlist(*paths), reconnect_state=reconnect_state)
        assert decoded.has_music_duration(2) and isinstance(decoded.other_items[0], Recording)


def test_long_recording_is_not_an_advert(serve_playlist, monkeypatch):
    monkeypatch.setattr(resolver, "MAX_ADVERT_S", 4)
    assert DecodedSource(serve_playlist("/show.mp3", "/gone")).has_music_duration(6)
    monkeypatch.setattr(resolver, "MAX_SKIPPED_RECORDING_S", 4)
    assert DecodedSource(serve_playlist("/advert.mp3", "/show.mp3", "/live")).has_music_duration(6)


def test_advert_that_looks_like_a_live_stream_is_played_only_once(station, serve_playlist, mp3):
    station.add_route("/streamed-advert", make_response_head(icy_name="Adverts") + mp3[: 2 * BYTES_PER_S])
    url, reconnect_state = serve_playlist("/streamed-advert?listener=1", "/live"), ReconnectState()
    assert DecodedSource(url, reconnect_state=reconnect_state).has_music_duration(2)
    serve_playlist("/streamed-advert?listener=2", "/live")
    assert is_live_station(DecodedSource(url, reconnect_state=reconnect_state))
    assert is_live_station(DecodedSource(url, reconnect_state=reconnect_state))
