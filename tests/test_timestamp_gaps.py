"""Gaps in a recording's timestamps keep their length, and other timestamp irregularities are not gaps."""

import json
from datetime import UTC, datetime
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamgenre
from streamgenre.sources.base import AudioGap
from streamgenre.sources.decoding.gaps import MPEG_CLOCK_PERIOD_S, GapDetector
from tests.support import run_cli, run_ffmpeg
from tests.support.decoded_source import DecodedSource
from tests.support.stations import make_response, make_response_head

GAP_FILTER = ("-af", "asetpts='PTS+gte(T,3)*40/TB'")
AAC = ("-c:a", "aac", "-aac_coder", "fast")
CONTAINERS = {
    "a.ts": ("-pes_payload_size", 0),
    "wrap.ts": ("-output_ts_offset", MPEG_CLOCK_PERIOD_S - 20),
    "a.mka": AAC,
    "a.m4a": AAC,
    "fragmented.mp4": (*AAC, "-frag_duration", 10**6, "-movflags", "empty_moov"),
    "a.flv": AAC,
    "flac.oga": (),
    "vorbis.ogg": (),
    "a.opus": ("-compression_level", 0),
    "a.wma": (),
}
PACKET_S = 0.25


def detect_gaps(offsets_s, has_mpeg_clock=False):
    """Feed one packet for each timestamp offset. Return (position_s, gap_s) for each gap."""
    packets = [[SimpleNamespace(samples=1, sample_rate=1 / PACKET_S, index=index)] for index in range(len(offsets_s))]
    detector = GapDetector(has_mpeg_clock)
    outputs = []
    for index, offset_s in enumerate(offsets_s):
        timestamp_s = index * PACKET_S + offset_s
        outputs += detector.push(packets[index], timestamp_s % MPEG_CLOCK_PERIOD_S if has_mpeg_clock else timestamp_s)
    outputs += detector.flush()
    assert [output for output in outputs if not isinstance(output, AudioGap)] == packets
    positions_s = accumulate(0 if isinstance(output, AudioGap) else PACKET_S for output in outputs)
    return [
        (position_s, round(output.duration_s, 3))
        for position_s, output in zip(positions_s, outputs, strict=True)
        if isinstance(output, AudioGap)
    ]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        pytest.param([(20, 5000)], [], id="late start"),
        pytest.param([(0.5, 0), (20, 500)], [], id="late start after one packet"),
        pytest.param([(5, 0), (0.25, 900), (5, 0)], [], id="corrupt timestamp"),
        pytest.param([(5, 0), (5, 900), (5, 0)], [], id="corrupt cluster"),
        pytest.param([(5, 900), (0.25, 0), (20, 900)], [], id="corrupt early timestamp"),
        pytest.param([(5, 0), (0.5, 900)], [], id="corrupt last timestamp"),
        pytest.param([(20, 0), (20, -20), (20, -40)], [], id="concatenation"),
        pytest.param([(20, 0), (20, 30_000)], [], id="clock restart"),
        pytest.param([(20, 900), (30, -20), (20, 900)], [], id="advert replaces programme"),
        pytest.param([(20, 900), (30, -20), (20, 870)], [], id="advert pauses programme"),
        pytest.param([(20, -10)], [], id="wrap"),
        pytest.param([(5, -10), (5, 30)], [(5, 40)], id="gap across wrap"),
        pytest.param([(5, 0), (3, 40), (3, 47)], [(5, 40), (8, 7)], id="two gaps"),
        pytest.param([(5, 0), (5, 40), (5, -10), (5, 30)], [(5, 40), (15, 40)], id="gaps in concatenated files"),
        pytest.param([(5, 0), (0.25, -900), (3, 40)], [(5.25, 40)], id="corrupt timestamp before gap"),
        pytest.param([(5, 0), (5, 0.6), (5, 1.2)], [(10, 1.2)], id="short gaps accumulate"),
        pytest.param([(0.25, index / 100) for index in range(400)], [], id="drift"),
    ],
)
def test_timestamp_patterns(runs, expected):
    offsets_s = [offset_s for duration_s, offset_s in runs for _ in range(round(duration_s / PACKET_S))]
    assert detect_gaps(offsets_s, has_mpeg_clock=True) == expected


@given(st.lists(st.floats(-0.49, 0.49), min_size=1, max_size=200))
def test_jitter_is_not_a_gap(offsets_s):
    assert detect_gaps(offsets_s) == []


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(-(10**5), 10**5)), max_size=12), st.booleans())
def test_all_audio_is_kept_in_order(runs, has_mpeg_clock):
    offsets_s = [offset_s for packet_count, offset_s in runs for _ in range(packet_count)]
    assert all(gap_s >= 1 for _, gap_s in detect_gaps(offsets_s, has_mpeg_clock))


@pytest.mark.parametrize("name", CONTAINERS)
def test_gap_is_reported_and_late_start_is_not(music_file, tmp_path, name):
    run_ffmpeg("-t", 7, "-i", music_file, *GAP_FILTER, *CONTAINERS[name], path := tmp_path / name)
    decoded = DecodedSource(path)
    assert decoded.has_music_duration(7) and decoded.gaps_s == pytest.approx([40], abs=0.1)
    run_ffmpeg("-t", 4, "-i", music_file, *CONTAINERS[name], "-output_ts_offset", 500, path)
    decoded = DecodedSource(path)
    assert decoded.has_music_duration(4) and not decoded.gaps_s


@pytest.mark.parametrize("muxer", ["mpegts", "ogg", "opus"])
def test_missing_bytes_are_a_gap(encode_music, tmp_path, muxer):
    data = encode_music(muxer, seconds=15)
    (path := tmp_path / "recording").write_bytes(data[: len(data) // 3] + data[len(data) * 2 // 3 + 7 :])
    decoded = DecodedSource(path)
    assert decoded.gaps_s == pytest.approx([5], abs=2)
    assert decoded.duration_s + sum(decoded.gaps_s) == pytest.approx(15, abs=0.3)


@pytest.mark.parametrize("codec", ["libvorbis", "libopus", "flac"])
def test_ogg_joined_midway_has_no_gap(encode_music, tmp_path, codec):
    data = encode_music("ogg", "-c:a", codec, "-page_duration", 2 * 10**6, seconds=12)
    pages = [b"OggS" + page for page in data.split(b"OggS")[1:]]
    (path := tmp_path / "recording").write_bytes(b"".join(pages[:2] + pages[len(pages) // 2 + 1 :]))
    decoded = DecodedSource(path)
    assert decoded.duration_s > 5 and not decoded.gaps_s


def test_concatenated_transport_streams_have_no_gap(encode_music, tmp_path):
    first = encode_music("mpegts", "-output_ts_offset", 1000)
    signalled = encode_music("mpegts", "-output_ts_offset", 500, "-mpegts_flags", "initial_discontinuity")
    (path := tmp_path / "a.ts").write_bytes(first + first + encode_music("mpegts") + signalled)
    decoded = DecodedSource(path)
    assert decoded.has_music_duration(16) and not decoded.gaps_s


def test_live_stream_ignores_timestamps(music_file, station):
    body = run_ffmpeg("-t", 7, "-i", music_file, *GAP_FILTER, "-f", "mpegts", "-")
    decoded = DecodedSource(station.add_route("/live", make_response_head() + body))
    assert decoded.has_music_duration(7) and not decoded.gaps_s


def test_label_and_import_keep_the_gap(music_file, tmp_path):
    path = tmp_path / "2025-03-04_07-00-00.ts"
    run_ffmpeg("-t", 9, "-i", music_file, *GAP_FILTER, "-pes_payload_size", 0, path)
    expected = [(0, 3), (43, 49)]
    np.testing.assert_allclose(
        [(segment.start, segment.end) for segment in streamgenre.label(path)], expected, atol=0.1
    )
    run_cli("import", "fm", path, "--tz", "UTC", "--jobs", 1, "--state-dir", tmp_path / "state")
    rows = map(
        json.loads, run_cli("history", "--state-dir", tmp_path / "state", "--format", "jsonl").stdout.splitlines()
    )
    times = np.array(sorted((row["start_time"], row["end_time"]) for row in rows))
    np.testing.assert_allclose(times - datetime(2025, 3, 4, 7, tzinfo=UTC).timestamp(), expected, atol=0.1)


def test_download_keeps_the_gap(music_file, station):
    body = run_ffmpeg("-t", 7, "-i", music_file, *GAP_FILTER, "-f", "mpegts", "-")
    decoded = DecodedSource(station.add_route("/a", make_response(body)))
    assert decoded.has_music_duration(7) and decoded.gaps_s == pytest.approx([40], abs=0.1)
