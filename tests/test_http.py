"""HTTP requests, and remote files."""

import gzip
import re
from contextlib import closing
from email.utils import formatdate

import numpy as np
import pytest

from streamgenre.errors import ConfigError
from streamgenre.sources.base import SourceSettings
from streamgenre.sources.http.urls import HttpUrl
from streamgenre.sources.reconnection import ReconnectState
from tests.support import run_cli, run_cli_failure, run_ffmpeg
from tests.support.decoded_source import DecodedSource
from tests.support.stations import (
    StationServer,
    insert_icy_titles,
    iter_paced_chunks,
    make_response,
    make_response_head,
)

REDIRECT_STATUS = "HTTP/1.0 302 Found"


def test_cookies_persist_across_a_redirect_and_a_gzip_playlist(station, mp3):
    station.add_route("/live", make_response_head() + mp3)
    station.add_route(
        "/list", make_response(gzip.compress(b"#EXTM3U\nlive\n"), Content_Encoding="gzip", Set_Cookie="b=2")
    )
    url = station.add_route("/start", make_response_head(REDIRECT_STATUS, Location="/list", Set_Cookie="a=1"))
    assert DecodedSource(url).has_music_duration(10)
    assert station.requests[-1][1]["cookie"] == "a=1; b=2"


def test_playlist_size_limit_applies_after_decompression(station):
    url = station.add_route("/list", make_response(gzip.compress(b"#\n" * 9**7), Content_Encoding="gzip"))
    assert "limit" in DecodedSource(url).error


def test_redirect_body_is_not_read(station, mp3):
    def respond_endlessly(_):
        yield make_response_head(REDIRECT_STATUS, Location=station.add_route("/live", make_response_head() + mp3))
        yield from iter(lambda: bytes(1000), None)

    assert DecodedSource(station.add_route("/start", respond_endlessly)).has_music_duration(10)


@pytest.mark.parametrize(
    ("location", "expected_target"),
    [
        ("/köln live".encode(), "/k%C3%B6ln%20live"),
        ("/köln".encode("latin-1"), "/k%F6ln"),
        (b"/a%7eb?acl=%2f*~hmac=%41[1]", "/a%7eb?acl=%2f*~hmac=%41[1]"),
    ],
)
def test_request_target_keeps_the_bytes_that_the_server_sent(station, mp3, location, expected_target):
    station.add_route(expected_target, make_response_head() + mp3)
    url = station.add_route("/moved", make_response_head(REDIRECT_STATUS, Location=location.decode("latin-1")))
    assert DecodedSource(url).has_music_duration(10)
    url = station.add_route("/list", make_response(b"[playlist]\nFile1=" + location))
    assert DecodedSource(url).has_music_duration(10)


def test_international_host_name_is_idna_encoded_for_a_proxy(station, mp3, monkeypatch):
    assert HttpUrl.parse("https://Straße.example:443/ä").url == "https://xn--strae-oqa.example/%C3%A4"
    monkeypatch.setenv("http_proxy", station.get_url(""))
    station.add_route("http://xn--kln-sna.example/live", make_response_head("ICY 200 OK") + mp3)
    redirect = make_response_head(REDIRECT_STATUS, Location="http://köln.example/live".encode().decode("latin-1"))
    assert DecodedSource(station.add_route("/moved", redirect)).has_music_duration(10)


def test_user_headers_go_to_the_first_origin_and_the_user_agent_to_all(station, mp3, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password s3cret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    headers = {"X-Token": "s3cret", "authorization": "Bearer s3cret", "Cookie": "user=s3cret"}
    with closing(StationServer()) as other_server:
        other_server.add_route(
            "/list",
            make_response(
                f"#EXTM3U\n{other_server.get_url('/gone')}\n{station.add_route('/live', make_response_head() + mp3)}"
            ),
        )
        url = station.add_route(
            "/start", make_response_head(REDIRECT_STATUS, Location=other_server.get_url("/list"), Set_Cookie="server=1")
        )
        assert DecodedSource(url, headers=headers, user_agent="Player/1").has_music_duration(10)
    assert [request_headers["x-token"] for _, request_headers in station.requests] == [
        "s3cret"
    ] * 2 and "s3cret" not in str(other_server.requests)
    assert station.requests[-1][1]["cookie"] == "user=s3cret; server=1"
    assert {request_headers["user-agent"] for _, request_headers in station.requests + other_server.requests} == {
        "Player/1"
    }


def test_user_agent_option_is_sent_and_validated(station, mp3):
    run_cli("label", "--user-agent", "Winamp/5", station.add_route("/live", make_response_head() + mp3))
    assert station.requests[0][1]["user-agent"] == "Winamp/5"
    assert "one line" in run_cli_failure("label", "--user-agent", "a\r\nX: b", station.get_url("/live"))


@pytest.mark.parametrize("headers", [{"A": "s3cret\nB: c"}, {"A: s3cret": "b"}, {"Range": "s3cret"}, {"A": "s3creté"}])
def test_invalid_headers_are_rejected_without_quoting_their_values(headers):
    with pytest.raises(ConfigError) as error_info:
        SourceSettings(headers=headers)
    assert "s3cret" not in str(error_info.value)


@pytest.mark.parametrize(("status", "retry_after"), [(429, "300"), (503, formatdate(2**33, usegmt=True))])
def test_retry_after_blocks_its_origin_but_not_a_mirror(station, mp3, tmp_path, status, retry_after):
    reconnect_state = ReconnectState()
    url = station.add_route("/busy", make_response_head(f"HTTP/1.0 {status} Busy", Retry_After=retry_after))
    assert all(f"HTTP {status}" in DecodedSource(url, reconnect_state=reconnect_state).error for _ in range(3))
    with closing(StationServer()) as mirror:
        (tmp_path / "both.m3u").write_text(f"{url}\n{mirror.add_route('/live', make_response_head() + mp3)}")
        assert DecodedSource(tmp_path / "both.m3u", reconnect_state=reconnect_state).has_music_duration(10)
    assert len(station.requests) == 1


def make_range_route(body, max_bytes=None):
    """Return a route that supports range requests, and closes each connection after `max_bytes` of the body."""

    def send_response(headers):
        start_offset = int(re.match(r"bytes=(\d+)-", headers.get("range", "bytes=0-"))[1])
        fields = {"Content_Length": len(body) - start_offset, "Accept_Ranges": "bytes"}
        if "range" in headers:
            yield make_response_head(
                "HTTP/1.0 206 Part", Content_Range=f"bytes {start_offset}-{len(body) - 1}/{len(body)}", **fields
            )
        else:
            yield make_response_head(**fields)
        yield body[start_offset:][:max_bytes]

    return send_response


@pytest.mark.parametrize("make_route", [make_range_route, make_response])
@pytest.mark.parametrize("name", ["aac.m4a", "alac.m4a", "alac.caf", "a.mp3", "a.wav", "a.flac"])
def test_remote_file_decodes_to_the_same_samples_as_a_local_file(station, music_file, tmp_path, make_route, name):
    run_ffmpeg("-i", music_file, "-t", 20, *(["-c:a", "alac"] if "alac" in name else []), path := tmp_path / name)
    decoded = DecodedSource(station.add_route("/file", make_route(path.read_bytes())))
    assert decoded.has_music_duration(20) and decoded.other_items[0].duration_s == pytest.approx(20, abs=0.2)
    assert np.array_equal(decoded.samples, DecodedSource(path).samples)


def test_chunked_transfer_encoding_keeps_icy_titles(station, mp3):
    body = insert_icy_titles(mp3, 8192, {3: b"One"})
    chunks = [body[offset : offset + 1400] for offset in range(0, len(body), 1400)]
    chunked = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    response_head = make_response_head("HTTP/1.1 200 OK", Transfer_Encoding="chunked", icy_metaint=8192)
    decoded = DecodedSource(station.add_route("/live", lambda _: iter_paced_chunks(response_head + chunked, 160_000)))
    assert decoded.has_music_duration(10) and decoded.titles == ["One"] and decoded.monitor.decode_errors == 0


def test_interrupted_download_resumes_if_the_server_supports_ranges(station, mp3):
    assert DecodedSource(station.add_route("/file", make_range_route(mp3, max_bytes=50_000))).has_music_duration(10)
    decoded = DecodedSource(station.add_route("/cut", make_response(mp3)[:-80_000]))
    assert "closed the connection early" in decoded.error and decoded.duration_s == pytest.approx(5, abs=0.1)
