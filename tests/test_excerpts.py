"""Tests of the excerpt recorder, store and writer."""

import base64
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre import Labeler, load_model
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.events import Change, Segment
from streamgenre.excerpts import mulaw
from streamgenre.excerpts.recorder import ExcerptRecorder
from streamgenre.excerpts.store import ExcerptStore, SegmentFeatures
from streamgenre.excerpts.writer import MAX_PENDING_TASK_COUNT, ExcerptWriter
from streamgenre.pipeline.options import Options
from streamgenre.sources.samples import read_samples
from tests.support import ROOT, synthesis

ONE_SECOND_CODES = mulaw.encode_mulaw(np.zeros(SAMPLE_RATE, np.float32))


def get_stored_bytes(state_dir):
    return sum(path.stat().st_size for path in (state_dir / "excerpts").iterdir())


def test_mulaw_wav_round_trips_through_ffmpeg(tmp_path):
    samples = synthesis.make_music(2)[:-1]
    (tmp_path / "a.wav").write_bytes(mulaw.build_mulaw_wav(mulaw.encode_mulaw(samples)))
    error = read_samples(tmp_path / "a.wav") - samples
    assert 10 * np.log10(samples.var() / error.var()) > 35


def test_browsers_play_an_excerpt(tab):
    play_script = """async (wav) => {
        const audio = Object.assign(new Audio(`data:audio/wav;base64,${wav}`), { muted: true });
        await audio.play();
        await new Promise((resolve) => (audio.onended = resolve));
        return audio.currentTime;
    }"""
    wav = mulaw.build_mulaw_wav(mulaw.encode_mulaw(synthesis.make_music(0.5)))
    assert tab.evaluate(play_script, base64.b64encode(wav).decode()) == pytest.approx(0.5, abs=0.05)


class ScriptedLabeler:
    """A stub of the labeler interface that the recorder uses, so that a test controls each event's delay."""

    position_s = 0.0
    model = SimpleNamespace(features=SimpleNamespace(identity=""))

    def get_feature_vector(self, segment):
        return None


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(3, 90), st.integers(3, 7), st.sampled_from([0, 60])), min_size=1, max_size=5),
    st.sampled_from([1, 2, 16]),
    st.booleans(),
)
def test_excerpt_matches_its_segment_for_any_event_delay(tmp_path_factory, script, batch_s, is_live):
    """`script` has each segment's duration and its two event delays. A segment's samples all have one value."""
    timed_events, levels, close_time_s = [], [], 0
    for index, (duration_s, change_delay_s, close_delay_s) in enumerate(script):
        start, end = len(levels), len(levels) + duration_s
        levels += [0.1 * (index + 1)] * duration_s
        close_time_s = max(close_time_s, end + 7 + close_delay_s)
        fields = {"source": "fm", "start": start, "kind": "music", "genres": []}
        timed_events.append((start + change_delay_s, Change(at=start + change_delay_s, **fields)))
        timed_events.append((close_time_s, Segment(end=end, scores={}, model="", start_time=1000.0 + start, **fields)))
    timed_events.sort(key=lambda timed_event: timed_event[0])
    state_dir = tmp_path_factory.mktemp("state")
    labeler, writer = ScriptedLabeler(), ExcerptWriter(state_dir)
    recorder = ExcerptRecorder(labeler, writer, is_live)
    for batch_start in range(0, len(levels), batch_s):
        blocks = [np.full(SAMPLE_RATE, level, np.float32) for level in levels[batch_start : batch_start + batch_s]]
        labeler.position_s += len(blocks)
        recorder.push(
            blocks, [event for emitted_s, event in timed_events if batch_start < emitted_s <= labeler.position_s]
        )
    recorder.push([], [event for emitted_s, event in timed_events if emitted_s > labeler.position_s])
    writer.flush(30)
    for segment in (event for _, event in timed_events if isinstance(event, Segment)):
        samples = read_samples(writer.store.find_audio("fm", segment.start_time))
        assert len(samples) == min(segment.end - segment.start, 8) * SAMPLE_RATE
        assert np.allclose(samples, levels[segment.start], atol=0.02)
    assert not list(state_dir.glob("excerpts/*.clip"))


def test_recorder_follows_a_real_labeler_across_a_gap(tmp_path):
    labeler, writer = Labeler(source="fm"), ExcerptWriter(tmp_path)
    recorder, vectors = ExcerptRecorder(labeler, writer), {}

    def push_to_recorder(blocks, events):
        for segment in (event for event in events if isinstance(event, Segment)):
            segment.start_time = segment.start
            vectors[segment.start] = labeler.get_feature_vector(segment)
        recorder.push(blocks, events)

    audio_by_start = {0: synthesis.make_music(5.5), 105.5: synthesis.make_piano(12)}
    for samples in audio_by_start.values():
        for block in np.split(samples, range(11200, len(samples), 11200)):
            push_to_recorder([block], labeler.push_mono([block]))
        push_to_recorder([], labeler.skip(100))
    writer.flush(30)
    for start, samples in audio_by_start.items():
        assert np.allclose(read_samples(writer.store.find_audio("fm", start)), samples[: 8 * SAMPLE_RATE], atol=0.02)
        identity, vector = writer.store.read_features("fm", start)
        assert identity == labeler.model.features.identity and np.allclose(vector, vectors[start])


def test_segment_closed_by_a_model_change_has_the_old_feature_identity(tmp_path):
    labeler, writer = Labeler(source="fm"), ExcerptWriter(tmp_path)
    recorder, old_identity = ExcerptRecorder(labeler, writer), labeler.model.features.identity
    blocks = [synthesis.make_music(5)]
    recorder.push(blocks, labeler.push_mono(blocks))
    events = labeler.replace_model(load_model(ROOT / "tests/stored/model-1.sgm"), Options())
    events[-1].start_time = 0
    recorder.push([], events)
    writer.flush(30)
    assert writer.store.read_features("fm", 0).feature_identity == old_identity != labeler.model.features.identity


def test_recorder_uses_under_150_kb(tmp_path):
    labeler, writer = ScriptedLabeler(), ExcerptWriter(tmp_path)
    tracemalloc.start()
    recorder = ExcerptRecorder(labeler, writer)
    for _ in range(100):
        labeler.position_s += 1
        recorder.push([np.zeros(SAMPLE_RATE, np.float32)], [])
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/excerpts/*")])
    tracemalloc.stop()
    assert 128_000 < sum(trace.size for trace in snapshot.traces) < 150_000


def test_writers_share_one_size_limit_and_evict_the_oldest_files(tmp_path):
    ExcerptStore(tmp_path, limit_mb=0.2).add_audio("fm", 0, ONE_SECOND_CODES)
    os.utime(ExcerptStore(tmp_path).find_audio("fm", 0), (1, 1))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda start: ExcerptStore(tmp_path).add_audio("am", start, ONE_SECOND_CODES), range(12)))
    store = ExcerptStore(tmp_path)
    assert 150_000 < get_stored_bytes(tmp_path) <= 200_000
    assert not store.find_audio("fm", 0) and store.find_audio("am", 11)
    ExcerptStore(tmp_path, limit_mb=0).enforce_size_limit()
    store.add_audio("am", 12, ONE_SECOND_CODES)
    assert [path.name for path in (tmp_path / "excerpts").iterdir()] == ["usage.json"]


def test_store_survives_corrupt_files_and_a_deleted_directory(tmp_path):
    store = ExcerptStore(tmp_path)
    assert store.find_audio("fm", 1) is None and store.read_features("fm", 1) is None and not list(tmp_path.iterdir())
    store.add_features("fm", 1, SegmentFeatures("identity", np.ones(3)))
    for path in (tmp_path / "excerpts").iterdir():
        path.write_bytes(b"\x82\xff")
    assert store.read_features("fm", 1) is None
    store.add_audio("../fm", 2, ONE_SECOND_CODES)
    shutil.rmtree(tmp_path / "excerpts")
    store.add_audio("../fm", 3, ONE_SECOND_CODES)
    assert store.find_audio("../fm", 3).parent == tmp_path / "excerpts"


def test_full_disk_drops_excerpts_and_logs_once(tmp_path, monkeypatch, caplog):
    writer = ExcerptWriter(tmp_path)
    writer.store.add_audio("fm", 0, ONE_SECOND_CODES)
    full_usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full_usage)
    for _ in range(3):
        writer.submit_task(lambda: writer.store.add_audio("fm", 1, ONE_SECOND_CODES))
    writer.flush(30)
    assert writer.dropped_count >= 3 and get_stored_bytes(tmp_path) < 1000
    assert caplog.text.count("the disk is nearly full") == 1
    monkeypatch.undo()
    writer.store.add_audio("fm", 2, ONE_SECOND_CODES)
    assert writer.store.find_audio("fm", 2)


def test_hung_disk_does_not_block_the_caller(tmp_path):
    writer, started, released = ExcerptWriter(tmp_path), threading.Event(), threading.Event()
    writer.submit_task(lambda: (started.set(), released.wait()))
    started.wait()
    for _ in range(MAX_PENDING_TASK_COUNT + 5):
        writer.submit_task(lambda: None)
    writer.flush(0.01)
    assert writer.dropped_count == 5
    released.set()


def test_dropped_writes_are_logged_at_a_limited_rate_and_at_flush(tmp_path, caplog):
    writer, started, released = ExcerptWriter(tmp_path), threading.Event(), threading.Event()
    writer.submit_task(lambda: (started.set(), released.wait()))
    started.wait()
    for _ in range(MAX_PENDING_TASK_COUNT + 5):
        writer.submit_task(lambda: None)
    released.set()
    writer.flush(30)
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "dropped 1 excerpt writes",
        "dropped 4 excerpt writes",
    ]


def test_a_blocking_writer_drops_nothing_on_a_slow_disk(tmp_path):
    writer, completed = ExcerptWriter(tmp_path, blocking=True), []
    writer.submit_task(lambda: threading.Event().wait(0.2))
    for index in range(2 * MAX_PENDING_TASK_COUNT):
        writer.submit_task(lambda index=index: completed.append(index))
    writer.submit_task(lambda: 1 / 0)
    writer.submit_task(lambda: (threading.Event().wait(0.1), completed.append("last")))
    writer.flush(0.001)
    assert completed == [*range(2 * MAX_PENDING_TASK_COUNT), "last"]
