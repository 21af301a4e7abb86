"""Importing recordings into the history."""

import json
import signal
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre import Labeler, Options, load_model
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.events import Segment
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.query import Query, query_spans
from streamgenre.history.schema import Span
from streamgenre.history.writer import HistoryWriter
from streamgenre.importer import workers
from streamgenre.importer.batch_writer import BatchWriter, trim_segments_before
from streamgenre.importer.batches import Batch, CoveredIntervals, may_add_time, plan_batches
from streamgenre.importer.labelling import BatchLabeler
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.importer.workers import _BatchWorker, measure_files
from streamgenre.output.wav import write_wav
from tests.support import COMMAND, run_cli, run_cli_failure, run_ffmpeg, synthesis, wait_until

START_TIME = datetime(2026, 12, 4, 7, tzinfo=UTC).timestamp()


@pytest.fixture(scope="module")
def programme_samples():
    """Return 90 s of audio: speech, a song from 20 s to 70 s, and speech."""
    return np.concatenate([synthesis.make_speech(20), synthesis.make_music(50), synthesis.make_speech(20, seed=1)])


def write_logger_files(directory, samples, *bounds_s):
    """Write each (start_s, end_s) slice of `samples` to a file named for START_TIME + start_s."""
    directory.mkdir(exist_ok=True)
    files = []
    for start_s, end_s in bounds_s:
        path = directory / f"fm_{datetime.fromtimestamp(START_TIME + start_s, UTC):%Y-%m-%d_%H-%M-%S}.wav"
        write_wav(path, samples[round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)])
        files.append(TimestampedFile(path, START_TIME + start_s, end_s - start_s))
    return files


def read_spans(state_dir):
    """Return each span's (start, end, kind), in seconds after START_TIME. Assert that none overlap."""
    spans = query_spans(state_dir, Query(sources=("fm",)))
    rows = sorted(
        (round(span.start_time - START_TIME, 3), round(span.end_time - START_TIME, 3), span.kind) for span in spans
    )
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(rows))
    return rows


def sum_durations(rows):
    return sum(end - start for start, end, _ in rows)


def run_import(directory, *options, **keywords):
    return run_cli(
        "import", "fm", directory / "logs", "--state-dir", directory / "state", "--tz", "UTC", *options, **keywords
    )


def test_a_song_that_spans_files_is_one_segment(programme_samples, tmp_path):
    write_logger_files(tmp_path / "logs", programme_samples, (0, 30.04), (30, 59), (60, 90))
    result = run_import(tmp_path)
    assert "[3/3] 2026-12-04 07:01:00 +0000" in result.stdout and "Added 1:30 to fm" in result.stdout
    rows = read_spans(tmp_path / "state")
    assert [kind for *_, kind in rows] == ["speech", "music", "speech"]
    assert rows[1][:2] == pytest.approx((20, 70), abs=2) and (rows[0][0], rows[2][1], sum_durations(rows)) == (
        0,
        90,
        90,
    )
    excerpts = ExcerptStore(tmp_path / "state")
    assert all(excerpts.find_audio("fm", START_TIME + start) for start, _, _ in rows)
    assert excerpts.read_features("fm", START_TIME + rows[1][0])

    assert "already held the time of 3 files" in run_import(tmp_path, tmp_path / "logs").stdout
    assert read_spans(tmp_path / "state") == rows
    options = ["--since", "2026-12-04 07:00", "--until", "2026-12-04 07:03", "--tz", "UTC", "--format", "json"]
    report = json.loads(run_cli("report", "--state-dir", tmp_path / "state", *options).stdout)
    assert report["coverage"] == {"fm": pytest.approx(0.5)}


def test_import_with_a_running_daemon_fills_outages_and_keeps_segments(
    programme_samples, tmp_path, launch_daemon, show_file
):
    daemon, subscriber = launch_daemon(f"fm={show_file}")
    subscriber.wait_for_event("status", source="fm", state="live")
    with closing(HistoryWriter(daemon.state_dir)) as writer:
        labels = {"source": "fm", "start": 0, "end": 10, "kind": "noise", "genres": [], "scores": {}, "model": ""}
        writer.add_event(Segment(seq=900, start_time=START_TIME + 30, end_time=START_TIME + 40, **labels))
        writer.set_outage(Span("fm", START_TIME + 40, START_TIME + 100, "outage"))
    write_logger_files(tmp_path / "logs", programme_samples, (0, 90))
    run_cli("import", "fm", tmp_path / "logs", "--state-dir", daemon.state_dir, "--tz", "UTC")
    rows = [row for row in read_spans(daemon.state_dir) if row[0] < 100]
    assert (30, 40, "noise") in rows and rows[-1] == (90, 100, "outage") and sum_durations(rows) == 100
    assert daemon.process.poll() is None


def test_an_invalid_file_is_reported_and_the_others_are_imported(programme_samples, tmp_path):
    first, _ = write_logger_files(logs := tmp_path / "logs", programme_samples, (0, 10), (20, 30))
    (logs / "show.wav").write_bytes(first.path.read_bytes())
    (logs / "2026-10-25_02-00.wav").write_bytes(first.path.read_bytes())
    (logs / "2026-12-04_09-00.mp3").write_text("disk full")
    (logs / "2026-12-04_10-00.mp3").touch()
    dry_run_result = run_import(tmp_path, "--tz", "Europe/Paris", "--dry-run", status=1)
    assert "2026-12-04 07:00:20 +0100" in dry_run_result.stdout and not (tmp_path / "state").exists()
    result = run_import(tmp_path, "--tz", "Europe/Paris", status=1)
    causes = [
        "02-00.wav: 2026-10-25 02:00 is ambiguous",
        "09-00.mp3: not audio",
        "10-00.mp3: is empty",
        "cannot determine the start time",
    ]
    assert all(cause in line for cause, line in zip(causes, result.stderr.splitlines(), strict=True))
    assert [row[:2] for row in read_spans(tmp_path / "state")] == [(-3600, -3590), (-3580, -3570)]


def test_a_growing_file_is_resumed_with_its_source_settings(tmp_path):
    (settings := tmp_path / "settings.toml").write_text(
        'state_dir = "state"\n[[sources]]\nname = "fm"\nlocation = "x.mp3"\nexcerpts = false\ndead_air_s = 5\n'
    )
    for length_s in (8, 16):
        write_logger_files(tmp_path / "logs", synthesis.make_silence(16), (0, length_s))
        run_cli("import", "fm", tmp_path / "logs", "--config", settings, "--tz", "UTC")
    assert read_spans(tmp_path / "state") == [(0, 8, "dead_air"), (8, 16, "dead_air")]
    assert not (tmp_path / "state" / "excerpts").exists()


def test_invalid_arguments_are_rejected(tmp_path):
    assert "the name comes first" in run_cli_failure("import", tmp_path, tmp_path)
    assert "no such file" in run_cli_failure("import", "fm", tmp_path / "none")
    assert "no audio files" in run_cli_failure("import", "fm", tmp_path)
    assert "not a time zone" in run_cli_failure("import", "fm", tmp_path, "--tz", "Paris/Europe")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_import_leaves_no_process_and_resumes(tmp_path, spawn_process, signal_number):
    (tmp_path / "logs").mkdir()
    silence = synthesis.make_silence(1800)
    for minutes in (0, 30):
        write_wav(tmp_path / "logs" / f"20261204-07{minutes:02}.wav", silence)
    command = [*COMMAND, "import", "fm", tmp_path / "logs", "--state-dir", tmp_path / "state", "--tz", "UTC"]
    process = spawn_process([*command, "--jobs", 1], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline().startswith("[1/2]")
    children = psutil.Process(process.pid).children()
    process.send_signal(signal_number)
    assert "Traceback" not in process.stderr.read() and process.wait()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert 1800 <= sum_durations(read_spans(tmp_path / "state")) < 3600
    assert "already held the time of 1 file" in run_import(tmp_path).stdout
    assert sum_durations(read_spans(tmp_path / "state")) == 3600


@pytest.mark.parametrize("split_s", [20, 22, 45, 68, 89])
def test_separately_labelled_batches_join_into_one_stream(programme_samples, tmp_path, split_s):
    first, second = write_logger_files(tmp_path / "logs", programme_samples, (0, split_s), (split_s, 90))
    model = load_model()
    with closing(ImportWriter(tmp_path)) as history:
        batch_writer = BatchWriter(history, ExcerptStore(tmp_path))
        for batch in (Batch([first], [second]), Batch([second], [])):
            labeler = BatchLabeler(lambda: Labeler(model, source="fm"), None, CoveredIntervals([]), lambda _: None)
            batch_writer.add_segments(labeler.label_batch(batch).segments)
    rows = read_spans(tmp_path)
    assert [kind for *_, kind in rows] == ["speech", "music", "speech"] and sum_durations(rows) == 90


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(0, 100))
def test_trimming_keeps_each_second_after_the_cutoff_once(lengths, cutoff_time):
    bounds = np.cumsum([0, *lengths]).tolist()
    labels = {"kind": "music", "genres": [], "scores": {}, "model": ""}
    segments = [
        Segment(start=start, end=end, start_time=start, end_time=end, **labels) for start, end in pairwise(bounds)
    ]
    trimmed = trim_segments_before(cutoff_time, segments)
    covered_seconds = [second for segment in trimmed for second in range(segment.start_time, segment.end_time)]
    assert covered_seconds == list(range(cutoff_time, bounds[-1]))


@given(st.lists(st.integers(0, 60), unique=True, max_size=8), st.integers(0, 60), st.integers(0, 60))
def test_gaps_are_exactly_what_is_not_covered(edges, start, end):
    edges.sort()
    intervals = list(zip(edges[::2], edges[1::2], strict=False))
    gaps = [second for low, high in CoveredIntervals(intervals).find_gaps(start, end) for second in range(low, high)]
    assert gaps == [second for second in range(start, end) if not any(low <= second < high for low, high in intervals)]


def test_the_future_and_live_intervals_are_covered():
    assert list(CoveredIntervals.from_stored(1000, [(0, 100)]).find_gaps(0, 2000)) == [(100, 1000)]
    assert list(CoveredIntervals.from_stored(1000, [(0, 100), (900, 996)]).find_gaps(0, 2000)) == [(100, 900)]


def test_a_day_splits_into_twelve_equal_batches(tmp_path):
    day = [TimestampedFile(tmp_path, 3600 * hour, 3600.04) for hour in range(24)]
    assert [len(batch.files) for batch in plan_batches(day)] == [2] * 12


def test_linked_directories_are_imported_and_broken_links_fail_the_run(programme_samples, tmp_path):
    (first,) = write_logger_files(tmp_path / "logs", programme_samples, (0, 5))
    write_logger_files(tmp_path / "volume", programme_samples, (10, 15))
    (tmp_path / "logs/tuesday").symlink_to("../volume")
    (tmp_path / "logs/wednesday").symlink_to("../unmounted")
    (tmp_path / "logs/notes.txt").touch()
    (tmp_path / "latest.wav").symlink_to(first.path)
    warning, error = run_import(tmp_path, tmp_path / "latest.wav", status=1).stderr.splitlines()
    assert "skipped notes.txt" in warning and "wednesday: cannot follow the link" in error
    assert [row[:2] for row in read_spans(tmp_path / "state")] == [(0, 5), (10, 15)]


def test_numbered_parts_with_one_start_time_are_rejected(programme_samples, tmp_path):
    (tmp_path / "logs").mkdir()
    for name in ("2026-12-04_0700_part1", "2026-12-04_0700_part2", "2026-12-04_0800_part1"):
        write_wav(tmp_path / "logs" / f"{name}.wav", programme_samples[: 2 * SAMPLE_RATE])
    result = run_import(tmp_path, "--dry-run", status=1)
    assert result.stderr.count("differs only in digits") == 2 and result.stdout.startswith("2026-12-04 08:00:00")


def test_recent_files_are_accepted_or_rejected_by_measured_duration(tmp_path):
    def get_path(age_s, suffix):
        return tmp_path / "logs" / f"{datetime.fromtimestamp(now - age_s, UTC):%Y-%m-%d_%H-%M-%S}{suffix}"

    (tmp_path / "logs").mkdir()
    now = datetime.now(UTC).timestamp()
    tone = ["-f", "lavfi", "-i", "sine=r=8000:d=10"]
    run_ffmpeg(*tone, "-output_ts_offset", 3 * 86400, get_path(3600, ".opus"))
    run_ffmpeg(*tone, tmp_path / "part.mp3")
    get_path(60, ".mp3").write_bytes((tmp_path / "part.mp3").read_bytes() * 100)
    result = run_import(tmp_path, "--dry-run", status=1)
    assert " 0:10  " in result.stdout and result.stdout.strip().endswith(".opus")
    assert ".mp3: would start at" in result.stderr and "end in the future" in result.stderr


def test_audio_appended_after_the_duration_in_an_mp3_header_is_imported(tmp_path):
    (tmp_path / "logs").mkdir()
    part = synthesis.write_audio(tmp_path / "part.mp3", synthesis.make_music(8)).read_bytes()
    for part_count in (1, 3):
        (tmp_path / "logs/20261204-0700.mp3").write_bytes(part * part_count)
        run_import(tmp_path)
    assert sum_durations(read_spans(tmp_path / "state")) == pytest.approx(24, abs=0.2)
    assert "already held the time of 1 file" in run_import(tmp_path).stdout


def test_a_timestamp_gap_stays_unmonitored_and_later_audio_keeps_its_time(programme_samples, tmp_path):
    (tmp_path / "logs").mkdir()
    write_wav(tmp_path / "continuous.wav", programme_samples[: 20 * SAMPLE_RATE])
    options = ["-c:a", "mp2", "-pes_payload_size", 0, "-af", "asetpts='PTS+gte(T,8)*40/TB'"]
    run_ffmpeg("-i", tmp_path / "continuous.wav", *options, tmp_path / "logs/20261204-0700.ts")
    assert "leave 0:40 unmonitored" in run_import(tmp_path).stderr
    rows = read_spans(tmp_path / "state")
    assert [bound for row in rows for bound in row[:2]] == pytest.approx([0, 8, 48, 60], abs=0.3)
    run_import(tmp_path)
    assert read_spans(tmp_path / "state") == rows


def test_the_pattern_model_and_analysis_options_take_effect(programme_samples, tmp_path):
    (tmp_path / "logs").mkdir()
    write_wav(tmp_path / "logs/04.12.2026 07-00.wav", programme_samples[20 * SAMPLE_RATE : 60 * SAMPLE_RATE])
    pattern = ["--pattern", "%d.%m.%Y %H-%M"]
    assert "none.sgm" in run_import(tmp_path, *pattern, "--model", tmp_path / "none.sgm", status=1).stderr
    run_import(tmp_path, *pattern, "--fixed-segments", 25, "--window", 2)
    assert read_spans(tmp_path / "state") == [(0, 25, "music"), (25, 40, "music")]
    run_import(tmp_path, *pattern, "--state-dir", tmp_path / "other", "--silence-db", -5, "--max-segment", 30)
    assert read_spans(tmp_path / "other") == [(0, 30, "dead_air"), (30, 40, "dead_air")]


def test_a_slow_disk_loses_no_excerpt(programme_samples, tmp_path, monkeypatch):
    def add_audio_slowly(*arguments):
        time.sleep(0.05)
        add_audio(*arguments)

    add_audio = ExcerptStore.add_audio
    monkeypatch.setattr(ExcerptStore, "add_audio", add_audio_slowly)
    monkeypatch.setattr("streamgenre.excerpts.writer.MAX_PENDING_TASK_COUNT", 2)
    settings = ImportSettings("fm", tmp_path, None, Options(fixed_segment_s=1))
    batch = Batch(write_logger_files(tmp_path / "logs", programme_samples, (20, 40)), [])
    segments = _BatchWorker(settings, CoveredIntervals([]), lambda _: None).label_batch(batch, prefetch=False).segments
    excerpts = ExcerptStore(tmp_path)
    assert len(segments) == 20 and all(excerpts.find_audio("fm", segment.start_time) for segment in segments)


def test_only_files_that_may_reach_uncovered_time_are_measured(tmp_path):
    day = [TimestampedFile(tmp_path, 3600 * hour, 300, size_bytes=16000 * 3600) for hour in range(24)]
    covered = CoveredIntervals([(0, 23.5 * 3600)])
    assert [file.start_time / 3600 for file in day if may_add_time(file, covered)] == [20, 21, 22, 23]


def test_measuring_in_worker_processes_gives_the_same_results(programme_samples, tmp_path, monkeypatch):
    files = [
        *write_logger_files(tmp_path, programme_samples, (0, 2), (2, 5)),
        TimestampedFile(tmp_path / "deleted.wav", START_TIME, 1),
    ]
    monkeypatch.setattr(workers, "MAX_SERIAL_MEASURING_S", -1)
    first, second, error = measure_files(files, UTC, job_count=2)
    assert (first.duration_s, second.duration_s, type(error)) == (2, 3, FileNotFoundError)
