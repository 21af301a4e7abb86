"""HTTP Live Streaming, against loopback servers."""

import io
import time
from itertools import pairwise

import av
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from mutagen.id3 import ID3, PRIV, TIT2, TPE1

import streamgenre
from streamgenre.errors import SourceError
from streamgenre.sources.base import Recording
from streamgenre.sources.hls import reader
from streamgenre.sources.hls.parser import MediaPlaylist, parse_variants
from streamgenre.sources.reconnection import ReconnectState
from tests.support import run_ffmpeg
from tests.support.decoded_source import DecodedSource
from tests.support.stations import make_response, make_response_head, respond_in_sequence

END_TAG = "#EXT-X-ENDLIST\n"


def make_playlist(*entries, target_s=2, first_number=0):
    """Return a media playlist. Each of `entries` is a tag, or the URI of a segment that lasts `target_s`."""
    lines = [entry if entry.startswith("#") else f"#EXTINF:{target_s},\n{entry}" for entry in entries]
    return "\n".join(
        ["#EXTM3U", f"#EXT-X-TARGETDURATION:{target_s}", f"#EXT-X-MEDIA-SEQUENCE:{first_number}", *lines, ""]
    )


def make_id3_tag(*frames):
    tag = ID3()
    for frame in frames:
        tag.add(frame)
    tag.save(file := io.BytesIO(), padding=lambda _: 0)
    return file.getvalue()


def make_song_tag(number):
    return make_id3_tag(TPE1(text="Zoé"), TIT2(text=f"Song {number}"))


@pytest.fixture
def serve_hls(station, music_file, tmp_path):
    """Return a function that encodes 8 s of music as HLS with FFmpeg, serves it, and returns the playlist's URL."""

    def encode_and_serve(directory, *options):
        (tmp_path / directory).mkdir()
        muxer_options = ["-f", "hls", "-hls_time", 2, "-hls_list_size", 0, *options, tmp_path / directory / "list.m3u8"]
        run_ffmpeg("-ss", 5, "-i", music_file, "-t", 8, "-c:a", "aac", "-aac_coder", "fast", *muxer_options)
        for path in (tmp_path / directory).iterdir():
            station.add_route(f"/{directory}/{path.name}", make_response(path.read_bytes(), Connection="keep-alive"))
        return station.get_url(f"/{directory}/list.m3u8")

    return encode_and_serve


@pytest.fixture
def mp3_segments(station, mp3):
    """Serve /0.mp3 to /9.mp3, of 1 s each."""
    for number in range(10):
        station.add_route(f"/{number}.mp3", make_response(mp3[16000 * number :][:16000]))


def make_live_playlist(stop, segment_count=3):
    """Return a sliding window of the `segment_count` segments before the sequence number `stop`."""
    first_number = max(stop - segment_count, 0)
    return make_playlist(
        *(f"{number}.mp3" for number in range(first_number, stop)), target_s=1, first_number=first_number
    )


def serve_playlists(station, path, *texts):
    """Serve `texts` at `path` in sequence, repeating the last, and return the URL."""
    responses = [make_response(text) for text in texts]
    return station.add_route(path, respond_in_sequence(*responses) if len(responses) > 1 else responses[0])


def list_requested_segments(station):
    return [int(path[1]) for path, _ in station.requests if ".mp3" in path]


@pytest.mark.parametrize("options", [[], ["-hls_segment_type", "fmp4"], ["-hls_flags", "single_file"]], ids=str)
def test_variant_is_selected_from_a_remote_or_saved_master_playlist(station, serve_hls, tmp_path, options):
    url = serve_hls("a", *options)
    master = f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=96000\ngone\n#EXT-X-STREAM-INF:BANDWIDTH=128000\n{url}\n"
    (tmp_path / "saved.m3u8").write_text(master)
    assert DecodedSource(serve_playlists(station, "/master", master)).has_music_duration(8)
    assert DecodedSource(tmp_path / "saved.m3u8").has_music_duration(8)


def test_one_connection_serves_all_segments(station, serve_hls):
    assert DecodedSource(serve_hls("a")).has_music_duration(8) and station.connection_count == 1


@pytest.mark.parametrize(("default", "expected_uris"), [(',URI="main"', ["main"]), ("", ["low", "high"])])
def test_default_rendition_is_selected_even_if_it_is_muxed(default, expected_uris):
    master = f"""#EXTM3U
#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="Commentary, DEFAULT=YES",AUTOSELECT=YES,URI="commentary"
#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="Main",DEFAULT=YES{default}
#EXT-X-STREAM-INF:BANDWIDTH=900000,AUDIO="a"
high
#EXT-X-STREAM-INF:AVERAGE-BANDWIDTH=9,BANDWIDTH=100000,AUDIO="a"
low"""
    assert parse_variants(master) == expected_uris


def test_discontinuities_uris_without_a_suffix_and_missing_segments(station, serve_hls, mp3):
    serve_hls("a", "-ar", 22050)
    station.add_route("/advert", make_response(mp3))
    text = make_playlist("a/list0.ts", "a/gone.ts", "a/list2.ts", "#EXT-X-DISCONTINUITY", "advert", END_TAG)
    options = streamgenre.Options(fixed_segment_s=60)
    first_segment, second_segment = streamgenre.label(serve_playlists(station, "/list", text), options=options)
    assert (first_segment.end, second_segment.start, second_segment.end) == pytest.approx((2, 4, 16), abs=0.3)
    station.add_route("/page", make_response("<html>Sorry</html>"))
    url = serve_playlists(
        station, "/list", make_playlist("a/list0.ts", "#EXT-X-GAP", "gap", "page", "a/list3.ts", END_TAG)
    )
    decoded = DecodedSource(url)
    assert decoded.has_music_duration(4) and decoded.gaps_s == [2, 2]
    assert "404" in DecodedSource(serve_playlists(station, "/list", make_playlist("gone", END_TAG))).error


def test_codecs_and_containers_change_with_no_tag(station, serve_hls, encode_music):
    serve_hls("a")
    serve_hls("b", "-c:a", "libmp3lame", "-ar", 22050)
    station.add_route("/packed", make_response(make_song_tag(1) + encode_music("adts", seconds=2)))
    text = make_playlist("a/list0.ts", "b/list1.ts", "packed", "a/list3.ts", END_TAG)
    assert DecodedSource(serve_playlists(station, "/list", text)).has_music_duration(8)


def test_aes_with_key_rotation_and_explicit_or_implicit_ivs(station, serve_hls, tmp_path):
    unencrypted = DecodedSource(serve_hls("a", "-hls_segment_type", "fmp4"))

    def serve_encrypted(name, key, iv):
        data = (tmp_path / "a" / name).read_bytes()
        padding = 16 - len(data) % 16
        cipher = Cipher(algorithms.AES(key * 16), modes.CBC(iv.to_bytes(16)))
        station.add_route(f"/{name}", make_response(cipher.encryptor().update(data + bytes([padding]) * padding)))
        station.add_route(f"/{key.decode()}.key", make_response(key * 16))
        return name

    text = make_playlist(
        '#EXT-X-KEY:METHOD=AES-128,URI="x.key",IV=0x2A',
        '#EXT-X-KEY:METHOD=SAMPLE-AES,URI="skd://x",KEYFORMAT="com.example.drm"',
        f'#EXT-X-MAP:URI="{serve_encrypted("init.mp4", b"x", 42)}"',
        serve_encrypted("list0.m4s", b"x", 42),
        '#EXT-X-KEY:METHOD=AES-128,URI="y.key"',
        serve_encrypted("list1.m4s", b"y", 8),
        serve_encrypted("list2.m4s", b"y", 9),
        "#EXT-X-KEY:METHOD=NONE",
        "a/list3.m4s",
        END_TAG,
        first_number=7,
    )
    decoded = DecodedSource(serve_playlists(station, "/list", text))
    assert decoded.has_music_duration(8) and np.array_equal(decoded.samples[:120000], unencrypted.samples[:120000])
    assert sum(path.endswith(".key") for path, _ in station.requests) == 2
    station.add_route("/y.key", make_response(b"z" * 16))
    assert DecodedSource(station.get_url("/list")).gaps_s == [2, 2]
    station.add_route("/x.key", make_response_head("HTTP/1.0 403 Forbidden"))
    first_key_only = text.partition('#EXT-X-KEY:METHOD=AES-128,URI="y')[0] + END_TAG
    error = DecodedSource(serve_playlists(station, "/list", first_key_only)).error
    assert error.startswith("cannot fetch the AES-128 key for HLS segment 7: HTTP 403")


def test_titles_from_several_tags_on_packed_audio(station, encode_music):
    timestamp_tag = make_id3_tag(PRIV(owner="com.apple.streaming.transportStreamTimestamp", data=bytes(8)))
    audio = encode_music("adts", seconds=2)
    for number in range(4):
        station.add_route(f"/{number}", make_response(timestamp_tag + make_song_tag(number // 2) + audio))
    decoded = DecodedSource(serve_playlists(station, "/list", make_playlist(*"0123", END_TAG)))
    assert (
        decoded.has_music_duration(8)
        and decoded.titles == ["Zoé - Song 0", "Zoé - Song 1"]
        and not decoded.monitor.decode_errors
    )


def test_artist_and_title_in_separate_id3_tags(station, encode_music):
    tags = make_id3_tag(TPE1(text="Zoé")) + make_id3_tag(TIT2(text="Song"))
    station.add_route("/0", make_response(tags + encode_music("adts", seconds=2)))
    assert DecodedSource(serve_playlists(station, "/list", make_playlist("0", END_TAG))).titles == ["Zoé - Song"]


def test_extinf_titles_that_are_numeric_or_follow_attributes(station, mp3_segments):
    entries = ["#EXTINF:1,311 - 1979\n0.mp3"] * 2 + ['#EXTINF:1 tvg-name="a, b",A - C\n1.mp3'] * 2
    url = serve_playlists(station, "/list", make_playlist(*entries, END_TAG))
    assert DecodedSource(url).titles == ["311 - 1979", "A - C"]


def test_mp4_fragments_whose_timestamps_reset_without_a_discontinuity_tag(station, serve_hls):
    serve_hls("a", "-hls_segment_type", "fmp4")
    fragments = [f"list{number}.m4s" for number in range(4)] * 2
    url = serve_playlists(station, "/a/twice", make_playlist('#EXT-X-MAP:URI="init.mp4"', *fragments, END_TAG))
    assert DecodedSource(url).has_music_duration(16)


def test_titles_from_a_timed_id3_track(station, encode_music):
    with av.open(io.BytesIO(encode_music("adts"))) as source, av.open(file := io.BytesIO(), "w", "mpegts") as output:
        audio = output.add_stream_from_template(source.streams.audio[0])
        tags = output.add_data_stream("timed_id3")
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            if index % 80 == 0:
                tag = av.Packet(make_song_tag(index // 80))
                tag.stream, tag.time_base, tag.pts, tag.dts = tags, packet.time_base, packet.pts, packet.pts
                output.mux(tag)
            packet.stream = audio
            output.mux(packet)
    station.add_route("/a.ts", make_response(file.getvalue()))
    decoded = DecodedSource(serve_playlists(station, "/list", make_playlist("a.ts", END_TAG)))
    assert decoded.has_music_duration(4) and decoded.titles == [f"Zoé - Song {number}" for number in range(3)]


def test_titles_from_emsg_boxes(station, serve_hls, tmp_path):
    url = serve_hls("a", "-hls_segment_type", "fmp4")
    event = b"emsg\1" + bytes(23) + b"https://aomedia.org/emsg/ID3\0\0" + make_song_tag(1)
    station.add_route(
        "/a/list1.m4s", make_response((len(event) + 4).to_bytes(4) + event + (tmp_path / "a/list1.m4s").read_bytes())
    )
    decoded = DecodedSource(url)
    assert decoded.has_music_duration(8) and decoded.titles == ["Zoé - Song 1"]


def test_titles_from_extinf_tags(station, mp3_segments):
    titles = [
        "no desc",
        "A - B, C",
        "A - B, C",
        "",
        'title="E",artist="D",offset="1"',
        'title="E",artist="D",offset="2"',
    ]
    entries = [f"#EXTINF:1,{title}\n{number}.mp3" for number, title in enumerate([*titles, "7"])]
    url = serve_playlists(station, "/list", make_playlist(*entries, END_TAG))
    assert DecodedSource(url).titles == ["A - B, C", "D - E"]


def test_reload_intervals_follow_the_rfc_until_the_stall_timeout(station, mp3_segments):
    request_times = []

    def respond_with_playlist(_):
        request_times.append(time.monotonic())
        yield make_response(make_live_playlist([3, 4, 4, 5][min(len(request_times), 4) - 1]))

    decoded = DecodedSource(station.add_route("/live", respond_with_playlist), stall_s=1)
    assert decoded.duration_s == pytest.approx(5, abs=0.1) and decoded.error == "no audio for 3 s"
    intervals_s = [later - earlier for earlier, later in pairwise(request_times)]
    assert all(interval_s > min_s - 0.1 for interval_s, min_s in zip(intervals_s[:5], [1, 1, 0.5, 1, 0.5], strict=True))


@pytest.mark.parametrize("failure", ["503", "disconnect", "timeout", "html", "stale copy"])
def test_one_failed_reload_or_fetch_loses_nothing(station, mp3_segments, failure):
    failure_responses = {
        "503": make_response_head("HTTP/1.0 503 Busy"),
        "html": make_response("<html>Busy</html>"),
        "stale copy": make_response(make_live_playlist(1)),
    }

    def respond_with_failure(_):
        time.sleep(2.5 if failure == "timeout" else 0)
        yield failure_responses.get(failure, b"")

    station.add_route(
        "/live",
        respond_in_sequence(
            make_response(make_live_playlist(6)), respond_with_failure, make_response(make_live_playlist(8) + END_TAG)
        ),
    )
    station.add_route("/6.mp3", respond_in_sequence(respond_with_failure, station.routes["/6.mp3"]))
    decoded = DecodedSource(station.get_url("/live"))
    assert decoded.has_music_duration(5) and not decoded.gaps_s


def test_gap_cause_has_the_sequence_number_and_a_live_error_does_not(station, monkeypatch):
    monkeypatch.setattr(reader, "LIVE_RETRY_DELAYS_S", ())
    for first_number in (40, 50):
        text = make_playlist("a", "b", "c", first_number=first_number)
        decoded = DecodedSource(serve_playlists(station, "/live", text))
        assert decoded.other_items[0].cause == f"cannot fetch HLS segment {first_number}: HTTP 404 Not Found"
        assert decoded.error == "cannot fetch an HLS segment: HTTP 404 Not Found"


def test_reload_retries_transient_errors_but_not_an_expired_token(station, mp3_segments):
    busy_responses = [make_response_head("HTTP/1.0 502 Busy")] * 4
    url = station.add_route(
        "/live",
        respond_in_sequence(
            make_response(make_live_playlist(3)), *busy_responses, make_response(make_live_playlist(5) + END_TAG)
        ),
    )
    assert DecodedSource(url).has_music_duration(5)
    url = station.add_route(
        "/live", respond_in_sequence(make_response(make_live_playlist(3)), make_response_head("HTTP/1.0 403 No"))
    )
    assert "403" in DecodedSource(url, stall_s=600).error


def test_reconnection_resumes_after_the_last_segment(station, mp3_segments):
    reconnect_state = ReconnectState()
    for stop in (4, 5, 9):
        url = serve_playlists(
            station, "/live", make_live_playlist(stop, segment_count=9), make_live_playlist(stop + 50)
        )
        assert "left the playlist" in DecodedSource(url, reconnect_state=reconnect_state).error
    assert list_requested_segments(station) == list(range(1, 9))


def test_six_hour_playlist_with_tokens_starts_at_the_live_edge(station, mp3_segments):
    entries = [f"{number % 10}.mp3?token={'x' * 400}" for number in range(21600)]
    url = serve_playlists(station, "/live", make_playlist(*entries, target_s=1))
    assert DecodedSource(url, max_duration_s=2).has_music_duration(2)
    assert list_requested_segments(station)[:2] == [7, 8]


def test_ended_broadcast_is_not_replayed_and_a_restarted_one_is_played(station, mp3_segments):
    reconnect_state = ReconnectState()
    url = serve_playlists(station, "/live", make_live_playlist(6), make_live_playlist(7) + END_TAG)
    assert DecodedSource(url, reconnect_state=reconnect_state).has_music_duration(4)
    for text in (
        make_live_playlist(7) + END_TAG,
        make_live_playlist(7, segment_count=7) + "#EXT-X-PLAYLIST-TYPE:VOD\n" + END_TAG,
    ):
        decoded = DecodedSource(serve_playlists(station, "/live", text), reconnect_state=reconnect_state)
        assert decoded.error == "the HLS broadcast has ended" and not decoded.other_items
    url = serve_playlists(station, "/live", make_live_playlist(1), make_live_playlist(2) + END_TAG)
    assert DecodedSource(url, reconnect_state=reconnect_state).has_music_duration(2)
    assert list_requested_segments(station) == [3, 4, 5, 6, 0, 1]


@pytest.mark.parametrize(
    ("playlist_type", "first_number", "is_broadcast"),
    [("", 0, False), ("", 1, False), ("VOD", 40, False), ("", 40, True), ("EVENT", 0, True)],
)
def test_playlist_that_ended_before_the_first_connection(
    station, mp3_segments, playlist_type, first_number, is_broadcast
):
    tags = [f"#EXT-X-PLAYLIST-TYPE:{playlist_type}"] if playlist_type else []
    url = serve_playlists(
        station, "/list", make_playlist(*tags, "0.mp3", "1.mp3", END_TAG, target_s=1, first_number=first_number)
    )
    assert DecodedSource(url).has_music_duration(2)
    reconnect_state = ReconnectState(rejects_ended_broadcasts=True)
    for _ in range(2):
        decoded = DecodedSource(url, reconnect_state=reconnect_state)
        expected = ([], "the HLS broadcast has ended") if is_broadcast else ([Recording(2)], None)
        assert (decoded.other_items, decoded.error) == expected


def test_stalled_variants_are_not_replayed_and_a_redundant_one_takes_over(station, mp3_segments):
    serve_playlists(station, "/a", make_live_playlist(3), make_live_playlist(3) + END_TAG)
    serve_playlists(station, "/b", make_playlist("5.mp3", "6.mp3", "7.mp3", target_s=1))
    url = serve_playlists(
        station, "/master", "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\na\n#EXT-X-STREAM-INF:BANDWIDTH=1\nb"
    )
    reconnect_state = ReconnectState()
    assert DecodedSource(url, reconnect_state=reconnect_state).has_music_duration(3)
    assert DecodedSource(url, reconnect_state=reconnect_state, stall_s=0.1).duration_s == 0
    advanced_playlist = make_playlist("6.mp3", "7.mp3", "8.mp3", END_TAG, target_s=1, first_number=1)
    station.add_route("/b", respond_in_sequence(station.routes["/b"], make_response(advanced_playlist)))
    assert DecodedSource(url, reconnect_state=reconnect_state).has_music_duration(3)


@pytest.mark.parametrize(
    ("first_number", "names"), [(8, "123"), (10, "123"), (12, "123"), (0, "123"), (8, "345"), (9, "345")], ids=str
)
def test_renumbering_neither_drops_nor_repeats_segments(station, mp3_segments, first_number, names):
    old_playlist = make_playlist("0.mp3", "1.mp3", "2.mp3", target_s=1, first_number=10)
    new_playlist = make_playlist(*(f"{name}.mp3" for name in names), END_TAG, target_s=1, first_number=first_number)
    url = serve_playlists(station, "/live", old_playlist, new_playlist)
    assert DecodedSource(url).error is None
    assert list_requested_segments(station) == list(range(int(names[-1]) + 1))


def test_reload_interval_is_the_last_segment_duration(station, mp3_segments):
    texts = [make_live_playlist(3), make_live_playlist(3), make_live_playlist(4) + END_TAG]
    responses = [make_response(text.replace("TARGETDURATION:1", "TARGETDURATION:600")) for text in texts]
    assert DecodedSource(station.add_route("/live", respond_in_sequence(*responses))).has_music_duration(4)


def test_variant_is_reloaded_through_its_redirect_with_a_new_base_url(station, mp3_segments):
    for number, text in enumerate([make_playlist("a", target_s=1), make_playlist("a", "b", END_TAG, target_s=1)]):
        station.add_route(f"/edge{number}/list", make_response(text))
        station.add_route(f"/edge{number}/{'ab'[number]}", station.routes[f"/{number}.mp3"])
    station.add_route(
        "/variant",
        respond_in_sequence(
            *(make_response_head("HTTP/1.0 302 Found", Location=f"/edge{number}/list") for number in "01")
        ),
    )
    url = serve_playlists(station, "/master", "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nvariant")
    assert DecodedSource(url).has_music_duration(2)


def test_variables_are_defined_imported_and_read_from_the_query(station, serve_hls):
    serve_hls("a", "-hls_segment_type", "fmp4")
    definitions = ['#EXT-X-DEFINE:IMPORT="directory"', '#EXT-X-DEFINE:QUERYPARAM="key"']
    text = make_playlist(
        *definitions, '#EXT-X-MAP:URI="{$directory}/init.mp4"', "{$directory}/list0.m4s?key={$key}", END_TAG
    )
    serve_playlists(station, "/media", text)
    master = """#EXTM3U
#EXT-X-DEFINE:NAME="directory",VALUE="/a"
#EXT-X-DEFINE:QUERYPARAM="token"
#EXT-X-STREAM-INF:BANDWIDTH=128k
media?key={$token}"""
    url = serve_playlists(station, "/master", master)
    assert DecodedSource(url + "?token=x+%3Dy").has_music_duration(2)
    assert station.requests[-2][0] == "/a/list0.m4s?key=x+=y"
    assert DecodedSource(url).error == "the HLS variable token is not defined"


def test_variable_expansion_is_limited():
    definitions = [f'#EXT-X-DEFINE:NAME="v{level + 1}",VALUE="{f"{{$v{level}}}" * 10}"' for level in range(12)]
    with pytest.raises(SourceError, match="limit of 32 MiB"):
        MediaPlaylist(make_playlist('#EXT-X-DEFINE:NAME="v0",VALUE="x"', *definitions))


def test_consecutive_gaps_are_not_fetch_failures(station, mp3_segments, monkeypatch):
    gaps = ["#EXT-X-GAP", "gap"] * 4
    decoded = DecodedSource(
        serve_playlists(station, "/list", make_playlist(*gaps, "0.mp3", "1.mp3", END_TAG, target_s=1))
    )
    assert decoded.has_music_duration(2) and decoded.gaps_s == [1] * 4
    responses = (
        make_response(make_live_playlist(1)),
        make_response(make_playlist("0.mp3", *gaps, "1.mp3", END_TAG, target_s=1)),
    )
    decoded = DecodedSource(station.add_route("/live", respond_in_sequence(*responses)))
    assert decoded.has_music_duration(2) and decoded.gaps_s == [1] * 4
    monkeypatch.setattr(reader, "MAX_LIVE_GAP_S", 3)
    assert "only gaps" in DecodedSource(station.add_route("/live", respond_in_sequence(*responses))).error


@pytest.mark.parametrize("tag", ["#EXT-X-DISCONTINUITY", "# no tag"])
def test_transport_stream_between_mp4_fragments(station, serve_hls, tag):
    serve_hls("a", "-hls_segment_type", "fmp4")
    serve_hls("b")
    text = make_playlist('#EXT-X-MAP:URI="a/init.mp4"', "a/list0.m4s", tag, "b/list1.ts", tag, "a/list2.m4s", END_TAG)
    assert DecodedSource(serve_playlists(station, "/list", text)).has_music_duration(6)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + make_playlist("#EXTINF: 1.0,\n\n0.mp3", "1.mp3", END_TAG, target_s=1.5).replace("\n", " \r\n\t"),
        "#EXTM3U\n#EXTINF:1.0,\n0.mp3\n#EXTINF:1.0,\n1.mp3\n#EXT-X-ENDLIST\n",
        make_playlist("#EXTINF:-1,\n0.mp3", "#EXTINF:,\n1.mp3", END_TAG),
        make_playlist('# #EXT-X-KEY:METHOD=AES-128,URI="k"', "0.mp3", "##EXTINF:1,\n#9.mp3", "1.mp3", END_TAG) + "\0",
    ],
    ids=["whitespace", "no target duration", "no segment duration", "comments"],
)
def test_irregular_syntax_is_tolerated(station, mp3_segments, text):
    assert DecodedSource(serve_playlists(station, "/list", text)).has_music_duration(2)


def test_low_latency_delta_update_lists_only_complete_segments():
    playlist = MediaPlaylist(
        make_playlist(
            "#EXT-X-SERVER-CONTROL:CAN-SKIP-UNTIL=12.0,PART-HOLD-BACK=1.0",
            "#EXT-X-PART-INF:PART-TARGET=1.0",
            "#EXT-X-DISCONTINUITY-SEQUENCE:4",
            "#EXT-X-SKIP:SKIPPED-SEGMENTS=5",
            '#EXT-X-PART:DURATION=1.0,URI="a",BYTERANGE="9@0",GAP=YES',
            "#EXTINF:2,Not an #EXT-X-ENDLIST\na",
            '#EXT-X-PART:DURATION=1.0,URI="b.0"',
            '#EXT-X-PRELOAD-HINT:TYPE=PART,URI="b.1"',
            first_number=10,
        )
    )
    (segment,) = playlist.parse_segments_from(0)
    assert (segment.number, segment.identity) == (15, ("a", None))
    assert not (playlist.has_ended or segment.is_gap or segment.is_discontinuity)


def test_key_applies_until_the_next_of_its_format_and_range_offsets_continue():
    drm_key_tag = '#EXT-X-KEY:METHOD=AES-128,URI="drm",KEYFORMAT="com.example.drm"'
    entries = [
        '#EXT-X-KEY:METHOD=AES-128,URI="open"',
        "#EXT-X-BYTERANGE:5@2",
        "a",
        drm_key_tag,
        "#EXT-X-BYTERANGE:3",
        "a",
    ]
    entries += ["#EXT-X-KEY:METHOD=NONE", "b", "#EXT-X-KEY:METHOD=NONE", drm_key_tag, "#EXT-X-BYTERANGE:4", "c"]
    resources = [segment.media for segment in MediaPlaylist(make_playlist(*entries)).parse_segments_from(0)]
    assert [resource.key and resource.key.uri for resource in resources] == ["open", "open", None, "drm"]
    assert [resource.byte_range for resource in resources] == [range(2, 7), range(7, 10), None, range(4)]


@pytest.mark.parametrize("uri", ["data:;base64,eHh4eHh4eHh4eHh4eHh4eA%3D%3D", "data:," + "%78" * 16])
def test_key_in_a_data_url(station, mp3, uri):
    cipher = Cipher(algorithms.AES(b"x" * 16), modes.CBC(bytes(16)))
    station.add_route("/a", make_response(cipher.encryptor().update(mp3[:32000] + b"\x10" * 16)))
    text = make_playlist(f'#EXT-X-KEY:METHOD=AES-128,URI="{uri}"', "a", END_TAG)
    assert DecodedSource(serve_playlists(station, "/list", text)).has_music_duration(2)


@pytest.mark.parametrize(("encoding", "title"), [(None, "Zoé - Déjà vu"), ("cp1251", "Кино - Кукушка")])
def test_playlist_that_is_not_utf8(station, mp3_segments, encoding, title):
    text = make_playlist(f"#EXTINF:1,{title}\n0.mp3", "1.mp3", END_TAG)
    for body in (text.encode(encoding or "latin-1"), text.encode()):
        assert DecodedSource(serve_playlists(station, "/list", body), title_encoding=encoding).titles == [title]
    body = make_playlist('#EXT-X-KEY:METHOD=AES\xe9128,URI="k"', "0.mp3", END_TAG).encode("latin-1")
    assert "encrypted with AES\ufffd128;" in DecodedSource(serve_playlists(station, "/list", body)).error


TAGS = [
    "#EXT-X-DISCONTINUITY",
    '#EXT-X-KEY:METHOD=AES-128,URI="a"',
    '#EXT-X-KEY:METHOD=AES-128,URI="b",IV=0x1',
    "#EXT-X-KEY:METHOD=NONE",
    '#EXT-X-KEY:METHOD=AES-128,URI="c",KEYFORMAT="com.example.drm"',
    '#EXT-X-MAP:URI="i"',
    '#EXT-X-MAP:URI="j",BYTERANGE="5@2"',
    "#EXT-X-BYTERANGE:10",
    "#EXT-X-BYTERANGE:10@70",
]


@given(st.lists(st.sampled_from(TAGS) | st.just("segment"), max_size=25), st.integers(0, 12))
def test_parsing_the_tail_matches_parsing_the_whole_playlist(entries, number):
    playlist = MediaPlaylist(make_playlist(*entries, first_number=3))
    all_segments = playlist.parse_segments_from(0)
    assert [segment.number for segment in all_segments] == list(playlist.numbers)
    assert playlist.parse_segments_from(number) == [segment for segment in all_segments if segment.number >= number]
