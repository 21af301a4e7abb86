"""Irregular status lines and header fields, as streaming servers send them."""

import http.client
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre.sources.http.response_head import read_response_head
from tests.support.decoded_source import DecodedSource
from tests.support.stations import insert_icy_titles, make_response_head

STATUS_LINES = [
    b"ICY 200",
    b"icy 200 ok",
    b"ICY 200OK",
    b"HTTP/1.1  200\t\xe4",
    b"HTTP/2 200",
    b"HTTP 200 OK",
    b"HTTP/1.0 203 Cached",
    b"\r\nHTTP/1.0 200 OK",
    b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK",
]
IRREGULAR_FIELDS = {
    "no colon": b"icy-description: Rock\r\nall day",
    "bare LF": b"icy-description: Rock\nall day: long",
    "bare CR": b"icy-description: Rock\rall day",
    "space in the name": b"icy name: Rock",
    "empty name": b": Rock",
    "folded first line": b" Rock",
    "non-ASCII": b"icy-n\xe4me: \xff\x85\r\nicy-genre: \xc3\x85",
    "NUL": b"icy-name: a\0b\r\n\0",
    "duplicate": b"icy-metaint: 16000\r\nContent-Length: -1\r\nContent-Length: none",
    "many": b"\r\n".join(b"x-%d: 1\r\nSet-Cookie: c%d=1" % (index, index) for index in range(300)),
    "long": b"icy-description: " + b"x" * 100_000,
}
INTERVAL_FIELDS = [
    b"Icy-MetaInt:8192",
    b"icy-metaint : 8192 ",
    b" icy-metaint:\t+8192",
    b"icy-metaint: 0000008192",
    b"icy-metaint: 8192, 8192",
    b"icy-metaint: 8192;",
    b'icy-metaint: "8192"',
    b"icy-metaint: 8192\0",
    b"icy-metaint:\r\n 8192",
    b"icy-metaint: 8192\r\nicy-metaint:",
]
HEADS = {
    **{repr(line): line + b"\r\nicy-metaint: 8192\r\n\r\n" for line in STATUS_LINES},
    **{name: b"ICY 200 OK\r\n%s\r\nicy-metaint: 8192\r\n\r\n" % field for name, field in IRREGULAR_FIELDS.items()},
    **{repr(field): b"ICY 200 OK\r\nicy-name: a\r\n%s\r\n\r\n" % field for field in INTERVAL_FIELDS},
    "LF only": b"ICY 200 OK\nicy-metaint:8192\n\n",
}


@pytest.mark.parametrize("name", HEADS)
def test_irregular_head_keeps_the_audio_and_the_titles(station, mp3, name):
    body = insert_icy_titles(mp3[:48_000], 8192, {1: b"One", 3: b"Two"})
    decoded = DecodedSource(station.add_route("/live", HEADS[name] + body))
    assert decoded.has_music_duration(3) and decoded.titles == ["One", "Two"] and decoded.monitor.decode_errors == 0


@pytest.mark.parametrize("value", ["", "0", "-1", "none", "9" * 5000], ids=lambda value: value[:4])
def test_invalid_icy_interval_means_no_metadata(station, mp3, value):
    url = station.add_route("/live", make_response_head(icy_metaint=value) + mp3[:48_000])
    assert DecodedSource(url).has_music_duration(3)


def test_redirect_after_a_malformed_line_is_followed(station, mp3):
    station.add_route("/live", make_response_head() + mp3)
    response = b"ICY 302 Found\r\nmoved away\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nLocation : /live\r\n\r\n"
    assert DecodedSource(station.add_route("/start", response)).has_music_duration(10)
    assert station.requests[-1][1]["cookie"] == "a=1; b=2"


@pytest.mark.parametrize("filler", [b"x" * 100, b"a: b\r\n"])
def test_head_size_is_limited(station, filler):
    url = station.add_route("/live", b"ICY 200 OK\r\n" + filler * 180_000)
    assert "limit of 1 MiB" in DecodedSource(url, stall_s=60).error


@given(st.lists(st.binary(min_size=1).filter(lambda line: line.strip(b"\r") and b"\n" not in line)), st.binary())
def test_no_line_hides_a_later_field_or_consumes_the_body(lines, body):
    file = io.BytesIO(b"\r\n".join([b"ICY 200 OK", *lines, b"icy-metaint: 1", b"", body]))
    _, _, fields = read_response_head(file.readline).partition(b"\r\n")
    assert http.client.parse_headers(io.BytesIO(fields))["icy-metaint"] == "1" and file.read() == body
