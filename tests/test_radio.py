"""Transport and decoding errors in live streams, against loopback servers."""

import base64
import io
import itertools
import json
import shutil
import ssl
import threading
import time
from contextlib import closing

import av
import numpy as np
import pytest
import trustme

import streamgenre
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.http.transport import ReadPacer
from tests.support import run_cli, run_cli_failure, synthesis
from tests.support.decoded_source import DecodedSource
from tests.support.icecast import Icecast
from tests.support.stations import (
    RtspServer,
    StationServer,
    insert_icy_titles,
    iter_paced_chunks,
    make_response,
    make_response_head,
)


def test_shoutcast_with_titles_and_a_latin_1_name(station, mp3):
    body = insert_icy_titles(mp3, 8192, {0: b"One", 8: "Björk".encode("latin-1"), 16: "Кино".encode()})
    url = station.add_route("/;", make_response_head("ICY 200 OK", icy_metaint=8192, icy_name="Radio Köln") + body)
    decoded = DecodedSource(url)
    assert (
        decoded.has_music_duration(10)
        and decoded.titles == ["One", "Björk", "Кино"]
        and decoded.monitor.decode_errors == 0
    )
    assert station.requests[0][1]["icy-metadata"] == "1"


@pytest.mark.parametrize(
    "encoder_options", [("mp3", "-b:a", "128k"), ("mp3", "-q:a", 4), ("mp2",), ("adts",), ("ogg",)]
)
def test_paced_stream_decodes_to_the_same_samples_as_a_download(station, encode_music, encoder_options):
    body = encode_music(*encoder_options, *["-write_xing", 0] * (encoder_options[0] == "mp3"))[
        333 * (encoder_options[0] != "ogg") :
    ]
    url = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + body, 2 * len(body)))
    live = DecodedSource(url)
    assert live.has_music_duration(4) and live.monitor.decode_errors == 0
    assert np.array_equal(live.samples, DecodedSource(station.add_route("/whole", make_response(body))).samples)


def test_block_is_yielded_as_soon_as_its_last_mp3_frame_arrives(station, mp3, exit_stack):
    with av.open(io.BytesIO(mp3)) as container:
        frames = [bytes(packet) for packet in container.demux(audio=0)]
    exit_stack.callback((finished := threading.Event()).set)

    def send_three_seconds_then_stall(_):
        yield from iter_paced_chunks(make_response_head() + b"".join(frames[:115]), 64000)
        finished.wait()

    decoded = DecodedSource(station.add_route("/live", send_three_seconds_then_stall), stall_s=5, max_duration_s=3)
    assert decoded.error is None and decoded.duration_s >= 3


def test_resolver_handles_nesting_redirects_wrong_mime_types_and_a_missing_entry(station, mp3, tmp_path):
    station.add_route("/dir/live", make_response_head(Content_Type="text/html") + mp3)
    station.add_route("/moved", make_response_head("HTTP/1.1 302 Found", Location="/dir/live"))
    station.add_route(
        "/dir/b",
        make_response(f"[playlist]\nFile1=gone\nFile2={station.get_url('/moved')}\n", Content_Type="audio/mpeg"),
    )
    url = station.add_route("/a.asx", make_response('<asx><entry><ref href="dir/b?id=1"/></entry></asx>'))
    (tmp_path / "saved.m3u").write_text(f"#EXTM3U\n{url}?sid=2\n")
    assert DecodedSource(tmp_path / "saved.m3u").has_music_duration(10)


def test_error_messages_name_the_cause(station):
    responses = {
        "web page": make_response("<!DOCTYPE html>\n<html><body>" + "Listen live! " * 200_000),
        "nested": make_response("#EXTM3U\n/nested"),
        "redirects": make_response_head("HTTP/1.0 301 Moved", Location="/redirects"),
        "403": make_response_head("HTTP/1.0 403 \x1b[2J"),
        "not valid HTTP": b"SSH-2.0\r\n",
        "body is empty": make_response_head(),
        "encrypted": make_response(
            '#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-KEY:METHOD=SAMPLE-AES,URI="k"\n#EXTINF:2,\na\n'
        ),
        "DASH": make_response('<?xml version="1.0"?>\n<MPD xmlns="urn:mpeg:dash:schema:mpd:2011"></MPD>'),
        "not audio": make_response_head() + np.random.default_rng(0).bytes(200_000),
    }
    for expected_error, response in responses.items():
        assert expected_error in DecodedSource(station.add_route("/" + expected_error.replace(" ", ""), response)).error


def test_server_cannot_refer_to_a_local_file(station, music_file, tmp_path, monkeypatch):
    shutil.copy(music_file, local_path := tmp_path / "secret.mp3")
    monkeypatch.chdir(tmp_path)
    hls_template = "#EXTM3U\n#EXT-X-TARGETDURATION:30\n#EXTINF:30,\n{}\n#EXT-X-ENDLIST\n"
    bodies = ["ffconcat version 1.0\nfile secret.mp3\n", "ffconcat version 1.0\nfile secret.mp3\n#\0"]
    targets = [f"file://{local_path}", str(local_path), "secret.mp3", "device:default", f"concat:{local_path}", "-"]
    for target in targets:
        bodies += [f"[playlist]\nFile1={target}", hls_template.format(target), hls_template.format(target) + "#\0"]
    for response in [
        *map(make_response, bodies),
        make_response_head("HTTP/1.0 302 Found", Location=f"file://{local_path}"),
    ]:
        decoded = DecodedSource(station.add_route("/trick", response))
        assert decoded.duration_s == 0


def test_password_is_sent_only_to_its_origin_and_is_never_printed(station, mp3):
    with closing(StationServer()) as other_server:
        station.add_route("/own", make_response_head("HTTP/1.0 302 Found", Location="/away"))
        other_url = other_server.add_route("/live", make_response_head() + mp3)
        station.add_route("/away", make_response_head("HTTP/1.0 302 Found", Location=other_url))
        urls = station.get_url("/own", "me:s3cr%40t@"), station.get_url("/no", "me:s3cr/t@")
        result = run_cli("label", "--format", "jsonl", *urls, status=1)
    expected_authorization = "Basic " + base64.b64encode(b"me:s3cr@t").decode()
    assert [headers["authorization"] for _, headers in station.requests] == [expected_authorization] * 2
    assert "authorization" not in other_server.requests[0][1]
    assert "music" in result.stdout and "s3cr" not in result.stdout + result.stderr


def test_tls_is_verified_for_playlists_and_segments(mp3, tmp_path):
    def start_tls_server(authority):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return closing(StationServer(context))

    (trusted_ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    env = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    with start_tls_server(trusted_ca) as trusted_server, start_tls_server(trustme.CA()) as untrusted_server:
        file_url = trusted_server.add_route("/a", make_response(mp3))
        assert "music" in run_cli("label", "--format", "csv", file_url, env=env).stdout
        live_url = trusted_server.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + mp3, 160_000))
        segment = json.loads(run_cli("label", "--format", "jsonl", live_url, env=env).stdout)
        assert segment["end"] == pytest.approx(10, abs=0.1)
        untrusted_url = untrusted_server.add_route("/a", make_response(mp3))
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\n{untrusted_url}\n#EXT-X-ENDLIST"
        playlist_url = trusted_server.add_route("/list", make_response(playlist))
        assert "cannot be trusted" in run_cli_failure("label", playlist_url, env=env)


@pytest.mark.parametrize("filler", [b"", bytes(400), b"\x55\xaa" * 200], ids=["nothing", "zeros", "junk"])
def test_only_decoded_audio_resets_the_stall_timeout(station, mp3, filler):
    def send_response(_):
        yield make_response_head() + mp3
        for _ in range(2000):
            time.sleep(0.01)
            yield filler

    decoded = DecodedSource(station.add_route("/live", send_response), stall_s=1.5)
    assert decoded.error == "no audio for 1.5 s" and decoded.duration_s == pytest.approx(10, abs=0.3)


def test_slow_response_head_reaches_the_stall_timeout(station):
    def send_response(_):
        for byte in b"HTTP/1.0 200 OK\r\nX: " + b"x" * 400:
            time.sleep(0.05)
            yield bytes([byte])

    assert DecodedSource(station.add_route("/live", send_response), stall_s=1).error == "no audio for 1 s"


def test_chained_ogg_of_changing_quality_rate_and_codec(station, encode_music, tmp_path):
    encoder_options = [
        ("libvorbis", "-q:a", 1),
        ("libvorbis", "-q:a", 8),
        ("libvorbis", "-ar", 22050, "-ac", 1),
        ("libopus",),
        ("flac",),
    ]
    tags = [("-metadata", f"title=Song {number}", "-metadata", "artist=Band") for number in range(5)]
    chain = b"".join(
        encode_music("ogg", "-c:a", *options, *tag) for options, tag in zip(encoder_options, tags, strict=True)
    )
    (tmp_path / "rip.ogg").write_bytes(chain)
    decoded = DecodedSource(station.add_route("/live", make_response_head() + chain))
    assert decoded.has_music_duration(20) and decoded.titles == [f"Band - Song {number}" for number in range(5)]
    assert DecodedSource(tmp_path / "rip.ogg").has_music_duration(20)


def test_ogg_title_in_latin_1_is_decoded(station, encode_music):
    body = encode_music("ogg", "-metadata", "title=Bj\udcf6rk")
    assert DecodedSource(station.add_route("/live", make_response_head() + body)).titles == ["Björk"]


def test_sample_rate_change_and_cover_art_in_mid_stream(station, encode_music, mp3):
    picture = np.random.default_rng(0).bytes(30000)
    tag = b"ID3\3\0\0" + bytes([0, 1, 0x6A, 0x30]) + picture
    advert = encode_music("mp3", "-ar", 22050, "-ac", 1)
    url = station.add_route("/live", make_response_head() + mp3 + advert + tag + mp3)
    assert DecodedSource(url).has_music_duration(24, tolerance_s=0.8)


@pytest.mark.parametrize("order", [1, -1])
def test_codec_change_in_mid_stream(station, encode_music, mp3, tmp_path, order):
    (path := tmp_path / "rip").write_bytes(b"".join([mp3 * 3, encode_music("adts", seconds=20)][::order]))
    assert DecodedSource(station.add_route("/live", make_response_head() + path.read_bytes())).has_music_duration(50)
    assert DecodedSource(path).has_music_duration(50)


def add_sbr_extension(adts):
    """Convert AAC-LC to HE-AAC, which FFmpeg cannot encode, by appending an empty SBR extension to each frame."""
    while adts:
        length = int.from_bytes(adts[3:6]) >> 5 & 0x1FFF
        bits, adts = f"{int.from_bytes(adts[:length]):b}".rstrip("0")[:-3], adts[length:]
        bits += "110" + "0010" + "1101".ljust(16, "0") + "111"
        size = -(-len(bits) // 8)
        yield int(f"{bits[:30]}{size:013b}{bits[43:]}".ljust(8 * size, "0"), 2).to_bytes(size)


def test_he_aac_whose_header_declares_half_the_sample_rate(station, encode_music, tmp_path):
    (path := tmp_path / "he.aac").write_bytes(
        b"".join(add_sbr_extension(encode_music("adts", "-ar", 22050, seconds=8)))
    )
    with av.open(str(path)) as container:
        assert next(container.decode(audio=0)).sample_rate == 44100
    url = station.add_route("/live", make_response_head(Content_Type="audio/aacp") + path.read_bytes())
    assert DecodedSource(url).has_music_duration(8)


def test_rtsp_stream_is_labelled_and_its_password_is_redacted():
    with closing(RtspServer(synthesis.make_music(10))) as rtsp_server:
        url = f"rtsp://me:s3cret@127.0.0.1:{rtsp_server.port}/a"
        (segment,) = itertools.islice(streamgenre.label(url), 1)
    assert segment.kind == "music" and segment.end == pytest.approx(10, abs=0.2)
    assert "RTSP failed" in (line := run_cli_failure("label", url)) and "s3cret" not in line


LOW_BIT_RATE = ("-b:a", "24k", "-ar", 22050, "-ac", 1)
SELF_SYNCHRONIZING_FORMATS = {
    "mp3": ("mp3", *LOW_BIT_RATE),
    "mp2": ("mp2", *LOW_BIT_RATE),
    "aac": ("adts", *LOW_BIT_RATE),
    "latm": ("latm", *LOW_BIT_RATE),
    "ac3": ("ac3", "-b:a", "32k", "-ac", 1),
    "eac3": ("eac3", "-b:a", "32k", "-ac", 1, "-ar", 48000),
    "aac in ts": ("mpegts", "-c:a", "aac", *LOW_BIT_RATE),
    "mp3 in ts": ("mpegts", "-c:a", "libmp3lame", *LOW_BIT_RATE),
    "flac": ("flac", "-ar", 8000, "-ac", 1, "-sample_fmt", "s16"),
}
HEADER_DEPENDENT_FORMATS = {
    "vorbis": ("ogg", *LOW_BIT_RATE),
    "opus": ("opus", "-b:a", "24k"),
    "webm": ("webm", "-b:a", "24k", "-cluster_time_limit", 500),
    "flv": ("flv", *LOW_BIT_RATE),
    "wma": ("asf", *LOW_BIT_RATE),
    "wav": ("wav", "-ar", 8000, "-ac", 1),
}


@pytest.mark.parametrize("name", [*SELF_SYNCHRONIZING_FORMATS, *HEADER_DEPENDENT_FORMATS])
def test_low_bit_rate_stream_decodes_within_three_seconds_from_any_offset(encode_music, name):
    body = encode_music(*(SELF_SYNCHRONIZING_FORMATS | HEADER_DEPENDENT_FORMATS)[name], seconds=12)
    is_joinable = name in SELF_SYNCHRONIZING_FORMATS
    for start_offset in np.random.default_rng(0).integers(0, len(body) // 3, 12) if is_joinable else [0]:
        chunks = [body[offset : offset + 100] for offset in range(start_offset, len(body), 100)]
        unread_chunks = iter(chunks)
        next(Decoder(StallMonitor()).decode_stream(ByteStream(unread_chunks)))
        header_bytes = 0 if is_joinable else 3500
        assert 100 * (len(chunks) - len(list(unread_chunks))) < header_bytes + 2.7 * len(body) / 12


def test_real_icecast_without_a_burst(music_file, exit_stack):
    url = exit_stack.enter_context(closing(Icecast(burst_bytes=0))).start_source("live.mp3", music_file, start_s=1)
    decoded = DecodedSource(url, stall_s=3, max_duration_s=3)
    assert decoded.has_music_duration(3) and decoded.monitor.decode_errors == 0


def test_paced_reader_wakes_about_once_per_second(station, mp3, monkeypatch):
    calls = []
    original_wait = ReadPacer.wait_for_block
    monkeypatch.setattr(ReadPacer, "wait_for_block", lambda *args: (calls.append(1), original_wait(*args)))
    url = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + mp3, 64000))
    assert DecodedSource(url).has_music_duration(10)
    assert len(calls) < 30  # The server wrote 160 times.


def test_transport_stream_whose_audio_track_changes(station, encode_music, tmp_path):
    advert = encode_music(
        "mpegts", "-c:a", "libmp3lame", "-ar", 22050, "-mpegts_start_pid", 300, "-mpegts_service_id", 7
    )
    programme = encode_music("mpegts", "-c:a", "aac")
    (path := tmp_path / "rip.ts").write_bytes(programme + advert + encode_music("mpegts", "-c:a", "ac3") + programme)
    assert DecodedSource(path).has_music_duration(16)
    assert DecodedSource(station.add_route("/live", make_response_head() + path.read_bytes())).has_music_duration(16)


def test_stream_with_a_huge_content_length_is_live(station, mp3):
    assert not DecodedSource(station.add_route("/live", make_response_head(Content_Length=2**31 - 1) + mp3)).other_items
