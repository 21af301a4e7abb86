# ruff: noqa: RUF001
"""The parsers of ICY metadata, titles, Ogg pages and playlists, and URL redaction."""

from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from streamgenre.errors import SourceError
from streamgenre.sources import playlists
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.decoding.bytestream import ByteStream
from streamgenre.sources.decoding.containers import iter_ogg_links
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.decoding.metadata import MAX_TITLE_LENGTH, decode_title_bytes, normalize_title
from streamgenre.sources.hls.parser import MAX_SEGMENT_S, MediaPlaylist, parse_variants
from streamgenre.sources.http.icy import parse_icy_interval, parse_icy_title, strip_icy_metadata
from streamgenre.sources.location import derive_source_name, redact_location
from streamgenre.text import escape_spreadsheet_cell, redact_urls, to_printable
from tests.support.stations import insert_icy_titles

URL = "http://radio.example/a.mp3?x=1&copy=2"
FORMAT_SIGNATURES = [
    b"APETAGEX",
    b"ID3\4\0\0\0\0\0\5",
    b"OggS\0",
    b"RIFF\0\0\0\0WAVE",
    b"data\1\0\0\0",
    b"fmt \x10\0\0\0\1\0",
]
FORMAT_SIGNATURES += [
    (b"G\x40" + bytes(186)) * 4,
    (b"\xff\xfb\x10\0" + bytes(100)) * 4,
    (b"\x56\xe0\x09" + bytes(9)) * 4,
]
XML_ESCAPED_URL = URL.replace("&", "&amp;")


def make_chunked_stream(data, chunk_bytes):
    return ByteStream(data[offset : offset + chunk_bytes] for offset in range(0, len(data), chunk_bytes))


@given(
    st.binary(max_size=600),
    st.integers(1, 100),
    st.integers(1, 300),
    st.from_regex(r"[A-Z]([a-z' -]{0,30}[a-z])?", fullmatch=True).filter(lambda title: "  " not in title),
)
def test_icy_metadata_is_stripped_at_any_chunk_size(audio, interval_bytes, chunk_bytes, title):
    titles = []
    stream = make_chunked_stream(insert_icy_titles(audio, interval_bytes, {0: title.encode()}), chunk_bytes)
    assert b"".join(strip_icy_metadata(stream, interval_bytes, titles.append)) == audio
    assert titles == ([title] if len(audio) >= interval_bytes else [])


@pytest.mark.parametrize(
    ("block", "encoding", "title"),
    [
        (b"StreamTitle='Guns N' Roses - Don't; Cry';StreamUrl='x';\0", None, "Guns N' Roses - Don't; Cry"),
        ("StreamTitle='Björk';".encode(), None, "Björk"),
        ("StreamTitle='Björk';".encode("latin-1"), None, "Björk"),
        ("StreamTitle='Кино';".encode("cp1251"), "cp1251", "Кино"),
        (b"StreamUrl='x';", None, None),
    ],
)
def test_icy_title_is_parsed_and_decoded(block, encoding, title):
    assert parse_icy_title(block, encoding) == title


@pytest.mark.parametrize(
    "raw_title",
    [
        "Zoé - Don’t Go".encode("cp1252"),
        "Zoé - Don’t Go".encode().decode("latin-1").encode(),
        "Zoé - Don’t Go".encode().decode("cp1252").encode(),
        *(
            text.encode()
            for text in [
                "Zo&eacute; - Don&#8217;t Go",
                "Zo&amp;eacute; - Don&amp;#x2019;t Go",
                "Zo%C3%A9%20-%20Don%E2%80%99t%20Go",
                r"Zo\u00e9 - Don\u2019t Go",
                "  Zoé  -  Don’t Go\r\n",
                'Zoé - text="Don’t Go" song_spot="M" MediaBaseId="11" amgArtistId="0" length="00:03:10"',
                'title="Don’t Go",artist="Zoé",url="song_spot="F" MediaBaseId="0" amgTrackId="-1""',
                "<?xml version='1.0'?><a><ALBUM_TITLE>B</ALBUM_TITLE><ARTIST_ID>7</ARTIST_ID>"
                "<ARTIST_NAME>Zo&#233;</ARTIST_NAME><TITLE_NAME><![CDATA[Don’t Go]]></TITLE_NAME><CUT",
                '<song title="Don’t Go" artist="Zoé" elapsed="17"/>',
                '<now><property name="cue_title">Don’t Go</property><property name="track_artist_name">Zoé</property>',
                '{"id": 17, "artist": "Zo\\u00e9", "title": "Don’t Go", "left": 3}',
                "Don’t Go~Zoé~Album~2020~~185~2026-01-01T10:00:00~Radio",
                "artist=Zo%C3%A9&title=Don%E2%80%99t+Go&duration=17",
                "TYPE=SONG|TITLE=Don’t Go|ARTIST=Zoé|LEFT=17",
                "<a><track>07</track><artist>Zoé</artist><title>Don’t Go</title></a>",
                '{"StationTitle": "FM", "AlbumArtist": "Various", "Artist": "Zoé", "Title": "Don’t Go"}',
                "Zoé - text=&quot;Don’t Go&quot; song_spot=&quot;M&quot; MediaBaseId=&quot;11&quot;",
                "artist=Zoé, title=Don’t Go, duration=200",
                "Zo%C3%A9 - Don’t Go",
            ]
        ),
    ],
)
def test_escaped_and_structured_titles_are_normalized(raw_title):
    assert parse_icy_title(b"StreamTitle='%s';" % raw_title, None) == "Zoé - Don’t Go"


@pytest.mark.parametrize(
    "title",
    [
        "AC/DC - T.N.T.",
        "R&B; Soul&notes",
        "E=MC2 - 100%",
        "<3 - A > B",
        'Bowie - "Heroes"',
        "~*~ Radio ~*~",
        "{x} - ½ ＡＢ",
    ],
)
def test_ordinary_titles_are_unchanged(title):
    assert normalize_title(title) == title


def test_multibyte_character_at_the_end_of_a_title():
    double_encoded = "Zoé - Déjà".encode().decode("latin-1").encode()
    assert parse_icy_title(b"StreamTitle='%s';" % double_encoded, None) == "Zoé - Déjà"
    assert parse_icy_title(b"StreamTitle='%s';" % "Кино - кровь".encode()[:-1], None) == "Кино - кров"


def test_record_without_a_song_yields_an_empty_title():
    assert normalize_title(' - text="" song_spot="T" adContext="aHR0"') == normalize_title(" - ") == ""


@given(st.binary(max_size=60) | st.text("<>\"'=\\u0d8&#;%2 ~{title", max_size=60).map(str.encode))
@example(b"\xff\xfe\xff")
def test_any_title_normalizes_to_bounded_utf8(raw):
    assert len(normalize_title(decode_title_bytes(raw)).encode()) <= 4 * MAX_TITLE_LENGTH


def make_ogg_page(is_first_page, body):
    return b"OggS\0" + bytes([2 * is_first_page]) + bytes(20) + bytes([1, len(body)]) + body


@given(
    st.lists(st.lists(st.binary(max_size=60) | st.just(b"OggS\0\2"), min_size=2, max_size=4), max_size=4),
    st.integers(1, 99),
)
def test_ogg_is_split_at_each_new_link_and_skips_junk(bodies, chunk_bytes):
    chain = [[make_ogg_page(index == 0, body) for index, body in enumerate(link)] for link in bodies]
    data = b"junk".join(page for link in chain for page in link)
    assert [list(link) for link in iter_ogg_links(make_chunked_stream(data, chunk_bytes))] == chain


@given(
    st.lists(st.sampled_from(FORMAT_SIGNATURES) | st.binary(max_size=40), max_size=12).map(b"".join),
    st.integers(1, 500),
)
def test_any_bytes_decode_or_raise_source_error(data, chunk_bytes):
    with suppress(SourceError):
        assert all(
            len(item) <= 16000 for item in Decoder(StallMonitor()).decode_stream(make_chunked_stream(data, chunk_bytes))
        )


def test_parsers_enforce_their_limits():
    with pytest.raises(SourceError, match="no Ogg page"):
        list(iter_ogg_links(ByteStream(iter(lambda: bytes(65536), None))))
    with pytest.raises(SourceError, match="limit"):
        playlists.read_playlist_text(ByteStream(iter(lambda: b"#\n" * 9999, None)))
    assert parse_icy_interval("-1") == 0
    text = "".join(f"{URL}{index}\n" for index in range(999))
    assert len(playlists.parse_playlist_entries(text)) == playlists.MAX_ENTRY_COUNT


@pytest.mark.parametrize(
    "text",
    [
        f"[playlist]\r\nNumberOfEntries=1\r\nFILE1 = {URL} \r\nTitle1=A\r\n",
        f"\ufeff#EXTM3U\r#EXTINF:-1,A\r\r{URL}\r",
        f"My stations\n\n{URL}",
        f'<ASX version="3.0"><Entry><Title>R & B</Title><REF HREF = "{URL}" /></Entry></ASX>',
        f"<asx><entryref href='{XML_ESCAPED_URL}'/></asx>",
        f'<?xml version="1.0"?><playlist xmlns="http://xspf.org/ns/0/"><track><location>\n{XML_ESCAPED_URL}</location></track>',
        f"<playlist><location><![CDATA[{URL}]]></location></playlist>",
    ],
)
def test_playlist_syntax_variants_are_parsed(text):
    assert playlists.parse_playlist_entries(playlists.read_playlist_text(ByteStream([text.encode()]))) == [URL]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-8-sig"])
def test_playlists_in_other_encodings_are_parsed(encoding):
    body = f"[playlist]\r\nFile1={URL}\r\nTitle1=Моя семья\r\n".encode(encoding)
    assert playlists.is_playlist(body)
    assert playlists.parse_playlist_entries(playlists.read_playlist_text(ByteStream([body]))) == [URL]


def test_encoder_padding_is_not_text():
    assert not playlists.is_text(b"LAME3.100" + b"U" * 503)


PLAYLIST_TOKENS = [
    "#EXTM3U\n",
    "#EXTINF:",
    "#EXT-X-TARGETDURATION:",
    "#EXT-X-BYTERANGE:",
    "#EXT-X-STREAM-INF:",
    "#EXT-X-MAP:",
    "\n",
    "[playlist]",
    "File1=",
    "<asx>",
    "<ref href='",
    "<playlist>",
    "<location>",
    "http://[",
    "nan",
    "1e999",
    "-1",
    ",",
]


@given(st.lists(st.sampled_from(PLAYLIST_TOKENS) | st.text(max_size=4), max_size=14).map("".join))
def test_any_playlist_parses_or_raises_source_error(text):
    with suppress(SourceError):  # Any other exception fails the test.
        if playlists.detect_playlist_format(text) != "hls":
            playlists.parse_playlist_entries(text)
        elif not parse_variants(text):
            playlist = MediaPlaylist(text)
            assert 1 <= playlist.target_s <= MAX_SEGMENT_S
            assert len(playlist.parse_segments_from(0)) <= len(playlist.numbers)


PLAYLIST_TEMPLATES = [
    ("#EXTM3U\n", "#EXTINF:-1,Station {index}\n{url}\n"),
    ("[playlist]\n", "File{index}={url}\nLength{index}=-1\n"),
    ("<asx>", '<entry><ref href="{url}"/></entry>'),
    ("<playlist>", "<track><location>{url}</location></track>"),
]


@given(
    st.sampled_from(PLAYLIST_TEMPLATES),
    st.lists(st.just("") | st.text("ab1/?=%é", max_size=3).map("http://radio.example/".__add__), max_size=30),
)
def test_entries_are_the_distinct_nonempty_urls_in_order(template, urls):
    header, entry = template
    text = header + "".join(entry.format(index=index, url=url) for index, url in enumerate(urls, 1))
    expected = [url for index, url in enumerate(urls) if url and url not in urls[:index]]
    if expected:
        assert playlists.parse_playlist_entries(text) == expected[:20]
    else:
        with pytest.raises(SourceError, match="is a playlist with no entries"):
            playlists.parse_playlist_entries(text)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("Service unavailable", "is text, not audio or a playlist"),
        ("<html><a href='http://radio.example/'>", "is a web page"),
        ("<MPD >", "is a DASH manifest"),
    ],
)
def test_text_that_is_not_a_playlist_is_rejected_with_its_type(text, expected_error):
    with pytest.raises(SourceError, match=expected_error):
        playlists.parse_playlist_entries(text)


@pytest.mark.parametrize("terminator", [b"\0", b"\r\n\0", bytes(600), b"\x1a"])
def test_playlist_terminator_is_ignored(terminator):
    body = f"[playlist]\r\nFile1={URL}".encode() + terminator
    assert playlists.is_playlist(body)
    assert playlists.parse_playlist_entries(playlists.read_playlist_text(ByteStream([body]))) == [URL]
    assert not playlists.is_text(bytes(512)) and not playlists.is_text(b"RIFF" + bytes(508))


def test_relative_entries_are_kept_beside_absolute_urls():
    text = f"#EXTM3U\nRock/Pop\n{URL}\n#EXTINF:-1,A\nlive\n/stream\nlow.aac\n"
    assert playlists.parse_playlist_entries(text) == [URL, "live", "/stream", "low.aac"]


@given(st.text("ab1@:/#?%", max_size=8), st.text("xy@:/#?%! ", max_size=8))
def test_no_password_survives_redaction(prefix, suffix):
    assert "SECRET" not in redact_urls(
        f"cannot open http://me:z{prefix}SECRET{suffix}@radio.example:8000/live?token=SECRET"
    )


@pytest.mark.parametrize(
    ("location", "expected_location", "expected_name"),
    [
        ("http://me:pw@h:80/live?token=a@b&id=1&bare", "http://h:80/live?token=***&id=***&***", "h:80-live"),
        ("http://h/a@b?hdnea=st=1~hmac=2;x=3", "http://h/a@b?hdnea=***", "h-a@b"),
        ("http://h:80/a@b?hdnea=st=1~hmac=2;x=3", "http://b?hdnea=***", "b"),  # 80/a may be the password of user h.
        ("http://h/live?c2VjcmV0==", "http://h/live?***", "h-live"),
        ("http://h/live;jsessionid=X", "http://h/live;jsessionid=***", "h-live"),
        ("http://h/;stream.mp3?X", "http://h/;stream.mp3?***", "h"),
        ("http://[::1]:80/a?b=c@d", "http://[::1]:80/a?b=***", "[::1]:80-a"),
        ("host:80/m?token=X.mp3", "host:80/m?token=***", "m"),
        ("host:80/m?SECRET", "host:80/m?***", "m"),
        (":SECRET@host/m", "host/m", "m"),
        ("http://h/m&token=SECRET&id=1", "http://h/m&token=***&id=***", "h-m"),
        ("user:pw@host/", "host/", "host"),
        ("token@host/m", "host/m", "m"),
        ("/etc/user:p w@host/m?a=b c", "/etc/host/m?a=***", "m"),
        ("Why?.mp3", "Why?.mp3", "Why?"),
        ("dj@club.mp3", "dj@club.mp3", "dj@club"),
    ],
)
def test_redaction_removes_only_secrets(location, expected_location, expected_name):
    assert (redact_location(location), derive_source_name(location)) == (expected_location, expected_name)
    assert redact_urls(f"cannot open {expected_location}: no") == f"cannot open {expected_location}: no"


@given(st.text())
def test_control_characters_and_formulas_are_escaped(text):
    assert not any(ord(character) < 32 or 127 <= ord(character) < 160 for character in to_printable(text))
    assert not escape_spreadsheet_cell(text).lstrip().startswith(("=", "+", "-", "@"))
