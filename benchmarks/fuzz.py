"""Coverage-guided fuzzing of the source parsers, which may reject input only by raising `SourceError`."""

import re
import subprocess
import sys
from contextlib import suppress

from benchmarks.common import BenchmarkContext, print_result
from tests.support import run_ffmpeg

TARGET_DURATION_S = 30
SEED_INPUTS = {
    "playlists": [
        b"[playlist]\nFile1=http://a/b\n",
        b'<asx><entry><ref href="http://a/?b&amp;c&#65;"/></entry></asx>',
        b"<playlist><location><![CDATA[http://a/]]></location></playlist>",
        b'#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXT-X-MAP:URI="i",BYTERANGE="9@0"\n#EXTINF:6,\n#EXT-X-BYTERANGE:9\na\n',
        b'#EXTM3U\n#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="g",URI="u"\n#EXT-X-STREAM-INF:BANDWIDTH=1,AUDIO="g"\nv\n',
        b'#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXT-X-KEY:METHOD=AES-128,URI="k",IV=0x1\n#EXTINF:6,A\na\n#EXTINF:1\nb',
    ],
    "urls": [b"http://me:pw@k\xc3\xb6ln.example:80/a b;c=d?e=f&g#h", b"me:pw@[::1]/?a=b"],
    "titles": [
        b'A - text="B" spot="M"',
        b'<?xml?><a><ARTIST>A&amp;</ARTIST><p name="title"><![CDATA[B]]></p></a>',
        b'{"artist": "\\u00e9", "title": "Zo\xc3\x83\xc2\xa9"}',
        b"artist=A%20&title=B~C~~1~~",
    ],
    "tags": [
        b"\xffID3\4\0\0\0\0\0\x0dTIT2\0\0\0\3\0\0\3AB",
        b"\xffAPETAGEX" + bytes(24),
        b"\xff\0\0\0\x14emsgID3\4\0\0\0\0\0\0ab",
    ],
    "icy": [b"\3abcd\2StreamTitle='A - B';StreamUrl='';efgh\0"],
    "ogg": [b"\7" + (b"OggS\0\2" + bytes(20) + b"\1\3abc" + b"OggS\0\0" + bytes(20) + b"\1\1d") * 2],
}
MUXERS = ("mp3", "adts", "latm", "ac3", "eac3", "mpegts", "wav", "aiff", "w64", "flac", "ogg")
"""A short tone in each of these formats seeds the `audio` target, which runs the whole decoder."""


def _fuzz_target(target: str) -> None:
    """Run libFuzzer on `target` in this process, with the remaining command-line arguments."""
    import atheris

    with atheris.instrument_imports(include=["streamgenre"]):
        from streamgenre.errors import SourceError
        from streamgenre.sources import location, playlists
        from streamgenre.sources.base import StallMonitor
        from streamgenre.sources.decoding.bytestream import ByteStream
        from streamgenre.sources.decoding.containers import iter_ogg_links
        from streamgenre.sources.decoding.decoder import Decoder
        from streamgenre.sources.decoding.metadata import (
            decode_title_bytes,
            normalize_title,
            parse_artist_and_title,
            read_tag,
        )
        from streamgenre.sources.hls.parser import MediaPlaylist, parse_variants
        from streamgenre.sources.hls.reader import iter_emsg_tags
        from streamgenre.sources.http.icy import strip_icy_metadata
        from streamgenre.sources.http.urls import HttpUrl

    def parse_playlist(data: bytes) -> None:
        text = playlists.read_playlist_text(ByteStream([data]))
        if playlists.detect_playlist_format(text) != "hls":
            playlists.parse_playlist_entries(text)
        elif not parse_variants(text):
            playlist = MediaPlaylist(text)
            playlist.parse_segments_from(playlist.numbers.start)
            playlist.parse_segments_from(playlist.numbers.stop - 1)

    def test_input(data: bytes) -> None:
        """Parse `data`. For targets that read a stream, its first byte sets the chunk size and ICY interval."""
        chunk_size = data[0] + 1 if data else 1
        stream = ByteStream(data[offset : offset + chunk_size] for offset in range(1, len(data), chunk_size))
        with suppress(SourceError):
            if target == "icy":
                assert sum(map(len, strip_icy_metadata(stream, chunk_size, str))) <= len(data)
            elif target == "ogg":
                assert sum(len(page) for link in iter_ogg_links(stream) for page in link) <= len(data)
            elif target == "titles":
                normalize_title(decode_title_bytes(data)).encode()
                normalize_title(data.decode(errors="surrogateescape")).encode()
            elif target == "tags":
                for tag in [read_tag(stream), *iter_emsg_tags(data[1:])]:
                    parse_artist_and_title(tag)
            elif target == "urls":
                url = data.decode(errors="surrogateescape")
                location.derive_source_name(url).encode()
                assert HttpUrl.parse(url).target.isascii()
            elif target == "audio":
                decoder = Decoder(StallMonitor(), is_stream=True)
                list(decoder.flush_after(decoder.decode_stream(stream)))
            else:
                parse_playlist(data)

    atheris.Setup([sys.argv[0], *sys.argv[2:]], test_input)
    atheris.Fuzz()


def main(context: BenchmarkContext) -> None:
    tone_options = ["-f", "lavfi", "-i", "sine=d=0.13:r=32000", "-b:a", "32k"]
    audio_seeds = [b"\xff" + run_ffmpeg(*tone_options, "-f", muxer, "-") for muxer in MUXERS]
    fuzzer_options = [
        f"-max_total_time={TARGET_DURATION_S}",
        "-timeout=2",
        "-seed=1",
        f"-artifact_prefix={context.work_directory}/",
    ]
    for target, seeds in (SEED_INPUTS | {"audio": audio_seeds}).items():
        seed_directory = context.scratch_directory / target
        seed_directory.mkdir()
        for index, seed in enumerate(seeds):
            (seed_directory / str(index)).write_bytes(seed)
        command = [sys.executable, "-m", __name__, target, str(seed_directory), *fuzzer_options]
        result = subprocess.run(command, capture_output=True, text=True)
        if match := re.search(r"Done (\d+) runs", result.stderr):
            print_result(target, f"{int(match[1]):,} inputs, no failure")
        else:
            print_result(target, f"FAILED\n{result.stdout[-1500:]}{result.stderr[-400:]}")


if __name__ == "__main__":
    _fuzz_target(sys.argv[1])
