"""`streamgenre label` and `streamgenre.label`: input formats, errors, exports and parallel runs."""

import csv
import io
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import jams
import numpy as np
import psutil
import pytest

import streamgenre
from streamgenre.output import exports
from streamgenre.output.wav import write_wav
from streamgenre.sources.prefetch import MIN_PREFETCH_BYTES
from streamgenre.sources.samples import read_samples
from tests.support import COMMAND, run_cli, run_cli_failure, run_ffmpeg, synthesis, wait_until
from tests.support.stations import iter_paced_chunks, make_response_head

ENCODINGS = {
    "aac.m4a": [],
    "adts.aac": ["-ar", 22050],
    "high.flac": ["-ar", 96000],
    "vorbis.ogg": ["-ac", 1],
    "voice.opus": [],
    "narrow.wav": ["-c:a", "pcm_u8", "-ar", 16000],
    "surround.wav": ["-c:a", "pcm_s24le", "-ac", 6],
    "eight.m4a": ["-ac", 8],
    "double.wav": ["-c:a", "pcm_f64le"],
    "old.wma": [],
    "long.wav": ["-rf64", "always"],
    "adpcm.wav": ["-c:a", "adpcm_ms"],
    "apple.aiff": [],
    "apple.caf": [],
    "sony.w64": [],
    "layer.mp2": [],
    "dolby.ac3": [],
    "cinema.dts": ["-strict", -2],
    "true.tta": [],
    "pack.wv": [],
    "real.rm": [],
    "broadcast.ts": [],
    "disc.m2ts": ["-c:a", "ac3"],
    "disc.mpg": [],
    "video.mkv": ["-f", "lavfi", "-i", "color=s=32x32:r=2", "-map", "1:v", "-map", "0:a"],
}


def label_as_jsonl(*arguments, **keywords):
    return [
        json.loads(line) for line in run_cli("label", "--format", "jsonl", *arguments, **keywords).stdout.splitlines()
    ]


@pytest.mark.parametrize("name", ENCODINGS)
def test_common_formats_are_labelled(music_file, tmp_path, name):
    options = ENCODINGS[name] if "video" in name else ["-vn", *ENCODINGS[name]]
    run_ffmpeg("-i", music_file, *options, "-t", 8, tmp_path / name)
    (segment,) = streamgenre.label(tmp_path / name)
    assert segment.kind == "music" and segment.end == pytest.approx(8, abs=0.15)


@pytest.mark.parametrize("muxer", ["mp3", "wav", "ogg", "flac", "adts", "aiff", "w64", "au", "mpeg", "matroska"])
def test_stdin_is_labelled(music_file, muxer):
    (segment,) = label_as_jsonl("-", input=run_ffmpeg("-i", music_file, "-vn", "-t", 8, "-f", muxer, "-"))
    assert segment["source"] == "-" and segment["kind"] == "music" and segment["end"] == pytest.approx(8, abs=0.15)


@pytest.mark.parametrize(("rate", "sample_count"), [(44100, 88200), (44100, 88900), (16000, 47999), (22050, 30001)])
def test_mp3_encoder_delay_and_padding_are_trimmed_exactly(music_file, tmp_path, rate, sample_count):
    trim_filter = f"atrim=5,aresample={rate},atrim=end_sample={sample_count}"
    run_ffmpeg("-i", music_file, "-vn", "-af", trim_filter, "-write_id3v1", 1, path := tmp_path / "a.mp3")
    run_ffmpeg("-i", path, "-c:a", "pcm_f32le", reference := tmp_path / "a.wav")
    np.testing.assert_allclose(read_samples(path), read_samples(reference), atol=1e-5)
    assert len(read_samples(path)) == pytest.approx(sample_count * 16000 / rate, abs=1)


def test_directory_with_bad_files_gives_the_same_output_in_parallel(tmp_path):
    synthesis.write_audio(tmp_path / "a:TALK.FLAC", synthesis.make_speech(5))
    synthesis.write_audio(tmp_path / "a:BAND.MP3", synthesis.make_music(5))
    shutil.copy(
        synthesis.write_audio(tmp_path / "a:PIANO.OGG", synthesis.make_piano(5)),
        os.fsdecode(bytes(tmp_path) + b"/z\xff\x1b[2J.ogg"),
    )
    (tmp_path / "a:broken.mp3").write_bytes(b"\0" * 9000)
    (tmp_path / "cover.jpg").write_bytes(b"\xff\xd8")
    serial, parallel = (run_cli("label", "--jobs", jobs, ".", cwd=tmp_path, status=1) for jobs in (1, 2))
    assert serial.stdout == parallel.stdout and serial.stdout.count(" - ") == 4 and "\x1b" not in serial.stdout
    assert (
        serial.stderr == parallel.stderr == "streamgenre: .: skipped cover.jpg (not an audio suffix)\n"
        "streamgenre: ./a:broken.mp3: not audio in a known format, or too corrupt to decode\n"
    )


def test_each_bad_input_gives_a_one_line_error(music_file, tmp_path):
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "notes.mp3").write_text("Dear diary")
    (tmp_path / "random.mp3").write_bytes(np.random.default_rng(0).bytes(50000))
    (tmp_path / "nothing").mkdir()
    run_ffmpeg("-i", music_file, "-t", 0.4, tmp_path / "short.wav")
    run_ffmpeg("-f", "lavfi", "-i", "color=s=32x32", "-t", 1, tmp_path / "mute.mkv")
    expected_errors = {
        "missing.mp3": "no such file",
        "empty.mp3": "is empty",
        "notes.mp3": "not audio",
        "random.mp3": "not audio",
    }
    expected_errors |= {"nothing": "no audio files", "short.wav": "too short", "mute.mkv": "no audio track"}
    result = run_cli("label", *expected_errors, cwd=tmp_path, status=1)
    assert not result.stdout
    for line, (name, expected_error) in zip(result.stderr.splitlines(), expected_errors.items(), strict=True):
        assert line.startswith(f"streamgenre: {name}: ") and expected_error in line


@pytest.mark.parametrize("name", ["cut.mp3", "cut.wav", "cut.flac", "cut.m4a", "cut.aiff", "cut.w64"])
def test_truncated_file_is_labelled_and_then_reported(music_file, tmp_path, name):
    run_ffmpeg("-i", music_file, "-vn", "-t", 12, "-movflags", "faststart", path := tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    events = streamgenre.label(path)
    assert next(events).end == pytest.approx(6, abs=1)
    with pytest.raises(streamgenre.StreamgenreError, match="truncated"):
        next(events)


def test_local_file_cannot_reference_another_file(music_file, tmp_path):
    shutil.copy(music_file, tmp_path / "secret.mp3")
    (tmp_path / "trick.mp3").write_bytes(b"ffconcat version 1.0\nfile secret.mp3\n#\0binary\n")
    with pytest.raises(streamgenre.StreamgenreError, match="not audio"):
        read_samples(tmp_path / "trick.mp3")


def test_inference_imports_no_training_library(music_file):
    code = (
        "import sys, streamgenre, streamgenre.cli.label, streamgenre.cli.run, streamgenre.daemon.worker,"
        f" streamgenre.web.sink; list(streamgenre.label({str(music_file)!r}));"
        "print({'sklearn', 'librosa', 'numba', 'torch', 'sounddevice',"
        " 'requests', 'ftfy', 'cryptography'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


def test_progress_bar_goes_to_the_terminal_and_output_to_the_pipe(show_file):
    master_fd, slave_fd = pty.openpty()
    command = [*COMMAND, "label", show_file]
    environment = os.environ | {"TERM": "xterm"}
    output = subprocess.check_output(command, stderr=slave_fd, env=environment)
    assert b"Labelling" in os.read(master_fd, 65536) and b"speech" in output and b"\x1b" not in output


@pytest.fixture
def titled_segments():
    title = '=1+1 <b>"x"</b> --> \x1b[2J\n'
    common_fields = {"source": "dir/show.mp3", "model": "m"}
    scores = {"rock": 0.9, "punk": 0.5}
    return [
        streamgenre.Segment(start=0, end=61.5, kind="speech", genres=[], scores={}, **common_fields),
        streamgenre.Segment(
            start=61.5, end=3700, kind="music", genres=list(scores), scores=scores, title=title, **common_fields
        ),
    ]


def test_text_exports(titled_segments):
    caption = 'rock, punk (=1+1 <b>"x"</b> --> \ufffd[2J )'
    assert (
        exports.format_audacity_labels(titled_segments)
        == f"0.000000\t61.500000\tspeech\n61.500000\t3700.000000\t{caption}\n"
    )
    assert exports.format_webvtt(titled_segments).endswith(
        '\n00:01:01.500 --> 01:01:40.000\nrock, punk (=1+1 &lt;b&gt;"x"&lt;/b&gt; --&gt; \ufffd[2J )\n'
    )
    cue_lines = exports.format_cue_sheet(titled_segments).splitlines()
    assert (cue_lines[0], cue_lines[-1], cue_lines[-2].count('"')) == (
        'FILE "show.mp3" MP3',
        "    INDEX 01 01:01:37",
        2,
    )
    assert (
        exports.format_summary(titled_segments)
        == "dir/show.mp3: 1:01:40; music 98%, speech 2%; of the music: rock 100% (punk 100%)\n"
    )


def test_cli_exports_jams_csv_and_plot(speech_then_music_file, tmp_path):
    document = jams.load(
        io.StringIO(run_cli("label", speech_then_music_file, "--format", "jams").stdout), validate=True
    )
    assert [observation.value for observation in document.annotations[0].data] == ["speech", "music"]
    assert [observation.value for observation in document.annotations[1].data] == label_as_jsonl(
        speech_then_music_file
    )[1]["genres"]
    csv_text = run_cli("label", speech_then_music_file, "--format", "csv", "--plot", tmp_path / "t.png").stdout
    assert [row["kind"] for row in csv.DictReader(io.StringIO(csv_text))] == ["speech", "music"]
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    assert "only one source" in run_cli_failure(
        "label", speech_then_music_file, speech_then_music_file, "--format", "vtt"
    )


def test_playlist_file_is_streamed_in_a_parallel_run(station, long_mp3, music_file, tmp_path, spawn_process):
    url = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
    (tmp_path / "station").write_text(f"[playlist]\nFile1={url}\n")
    arguments = ["label", "--jobs", 2, "--format", "jsonl", "--windows", tmp_path / "station", music_file]
    process = spawn_process([*COMMAND, *arguments], stdout=subprocess.PIPE)
    assert json.loads(process.stdout.readline())["source"].endswith("station")
    time.sleep(0.4)  # By then it is blocked on the next second of audio.
    process.send_signal(signal.SIGINT)
    assert b'"segment"' in process.stdout.read() and process.wait() == 130


def test_prefetched_file_gives_the_same_events(long_mp3, music_file, tmp_path):
    run_ffmpeg("-i", music_file, "-t", 20, short_path := tmp_path / "cut.mp3")
    (path := tmp_path / "long.mp3").write_bytes(long_mp3 * 3 + short_path.read_bytes()[:100_000])
    assert path.stat().st_size > MIN_PREFETCH_BYTES
    expected = [event.to_dict() | {"time": 0} for event in streamgenre.label(path, windows=True)]
    assert [event | {"time": 0} for event in label_as_jsonl("--windows", path)] == expected


def test_prefetch_error_is_reported_after_the_decoded_audio(music_file, tmp_path):
    run_ffmpeg("-i", music_file, path := tmp_path / "cut.wav")
    os.truncate(path, path.stat().st_size * 5 // 6)
    result = run_cli("label", "--format", "jsonl", path, status=1)
    assert "truncated" in result.stderr and json.loads(result.stdout.splitlines()[-1])["end"] == pytest.approx(
        25, abs=0.1
    )


def test_url_without_scheme_gives_a_hint_and_is_redacted():
    assert run_cli_failure("label", "me:s3cret@radio.example/live?id=s3cret") == (
        "streamgenre: radio.example/live?id=***: no such file or directory;"
        " a stream URL must begin with http:// or https://"
    )


def test_broken_symlink_is_reported_and_other_files_are_labelled(tmp_path):
    (tmp_path / "music").mkdir()
    (tmp_path / "volume").mkdir()
    write_wav(tmp_path / "volume/a.wav", synthesis.make_music(3))
    (tmp_path / "music/linked").symlink_to("../volume")
    (tmp_path / "music/unmounted").symlink_to("../none")
    result = run_cli("label", "--format", "jsonl", "music", cwd=tmp_path, status=1)
    assert json.loads(result.stdout)["source"] == "music/linked/a.wav"
    assert result.stderr.startswith("streamgenre: music/unmounted: cannot follow the link to ../none")


@pytest.mark.parametrize("killed_role", ["worker", "parent"])
def test_killing_one_process_of_a_parallel_run_ends_them_all(tmp_path, spawn_process, killed_role):
    write_wav(tmp_path / "a.wav", synthesis.make_silence(30))
    command = [*COMMAND, "label", "--jobs", 2, "--format", "jsonl", *["a.wav"] * 2000]
    process = spawn_process(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    children = psutil.Process(process.pid).children()
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    (workers[0] if killed_role == "worker" else process).kill()
    _, error_text = process.communicate(timeout=40)
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert "Traceback" not in error_text
    if killed_role == "worker":
        assert process.returncode == 1 and error_text.count("\n") == 1
        assert "killed or crashed" in error_text and "of 2000 sources were not labelled" in error_text


def test_analysis_options_reach_the_labeler(tmp_path):
    def list_bounds(*options):
        return [(event["start"], event["end"]) for event in label_as_jsonl(*options, path)]

    write_wav(path := tmp_path / "music.wav", synthesis.make_music(40))
    assert list_bounds("--model", "bundled") == [(0, 40)]
    assert list_bounds("--fixed-segments", 15) == [(0, 15), (15, 30), (30, 40)]
    assert list_bounds("--max-segment", 30) == [(0, 30), (30, 40)]
    assert {event["kind"] for event in label_as_jsonl("--silence-db", -5, path)} == {"silence"}
    windows = [event for event in label_as_jsonl("--windows", "--window", 2, path) if event["type"] == "window"]
    assert max(window["end"] - window["start"] for window in windows) == 2
