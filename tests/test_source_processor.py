"""A source's state and timestamps, with the real labeler and a fake clock."""

import numpy as np
import pytest

from streamgenre import Labeler, Options, Segment, Status, Title
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.daemon.messages import ResumeState, StreamPosition
from streamgenre.daemon.overload import OverloadDetector
from streamgenre.daemon.reader import SourceEnded, SourceLost, Suspended
from streamgenre.daemon.source_processor import SUSPENDED_DETAIL, SourceProcessor
from streamgenre.daemon.tracker import Checkpoint
from streamgenre.sources.base import AudioGap, Recording, TitleChange
from tests.support import synthesis

EPOCH = 1_800_000_000.0


class ProcessorDriver:
    def __init__(self, music):
        self.blocks = iter(music.reshape(-1, SAMPLE_RATE))
        labeler = Labeler(source="s", options=Options(dead_air_s=10))
        self.processor = SourceProcessor("s", labeler, ResumeState(StreamPosition(0, EPOCH, EPOCH)), now=0)
        self.checkpoint = Checkpoint(StreamPosition(0, EPOCH, EPOCH))
        self.events = []
        self.outages = {}
        self.now = 0.0

    def deliver_item(self, item, delay_s=0):
        self.now += delay_s
        processor = self.processor
        processor.handle_item(item, self.now)
        processor.handle_tick(self.now)
        processor.handle_labeler_events(processor.labeler.push_mono(processor.pending_blocks))
        if update := processor.collect_update():
            self.events += update.events
            self.outages |= {span.start_time - EPOCH: round(span.duration_s, 2) for span in update.outages}
            self.checkpoint.position = update.position
            if update.drafts is not None:
                self.checkpoint.drafts = update.drafts

    def play_music(self, duration_s, burst_s=0):
        for second in range(duration_s):
            self.deliver_item(next(self.blocks), 0 if second < burst_s else 1)

    def finish_source(self):
        """End the source. Return its segments, and its successive (state, detail) pairs."""
        self.deliver_item(SourceEnded())
        states = [(event.state, event.detail) for event in self.events if isinstance(event, Status)]
        changes = [
            state for state, previous_state in zip(states, [None, *states], strict=False) if state != previous_state
        ]
        return [event for event in self.events if isinstance(event, Segment)], changes


@pytest.fixture(scope="module")
def music():
    return synthesis.make_music(60)


@pytest.fixture
def driver(music):
    return ProcessorDriver(music)


def get_time_ranges(segments):
    """Return the start and end of each contiguous run of `segments`, in seconds from the first connection."""
    ranges = []
    for segment in segments:
        start, end = (round(timestamp - EPOCH, 2) for timestamp in (segment.start_time, segment.end_time))
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))
    return ranges


@pytest.mark.parametrize(
    ("downtime_s", "outage_s", "expected_ranges"), [(30, 26, [(-4, 10), (36, 50)]), (1, 0, [(-4, 21)])]
)
def test_burst_is_backdated_and_duplicate_audio_is_dropped(driver, downtime_s, outage_s, expected_ranges):
    driver.play_music(14, burst_s=4)
    driver.deliver_item(SourceLost("dropped"))
    driver.now += downtime_s
    driver.play_music(14, burst_s=4)
    segments, states = driver.finish_source()
    assert get_time_ranges(segments) == expected_ranges and driver.outages == {10: outage_s}
    assert segments[-1].end == expected_ranges[-1][1] + 4 and driver.events[-1].outage_s == outage_s
    assert [state for state, _ in states] == ["live", "lost", "live", "ended"]


def test_paused_burst_is_backdated(driver):
    driver.play_music(10, burst_s=10)
    driver.deliver_item(TitleChange("A title, and then nothing for a while"), 2)
    driver.play_music(12, burst_s=12)
    driver.play_music(3)
    assert get_time_ranges(driver.finish_source()[0]) == [(-20, 5)]


def test_titles_in_duplicate_burst_are_not_emitted_again(driver):
    for _ in range(2):
        driver.deliver_item(TitleChange("old"))
        driver.play_music(5, burst_s=5)
        driver.deliver_item(TitleChange("new"))
        driver.play_music(9, burst_s=5)
        driver.deliver_item(SourceLost("dropped"))
    assert [event.title for event in driver.events if isinstance(event, Title)] == ["old", "new"]


def test_late_audio_is_an_outage_only_if_it_does_not_catch_up(driver):
    driver.play_music(10)
    driver.now += 5
    driver.play_music(10, burst_s=5)
    driver.now += 600
    driver.play_music(10)
    assert get_time_ranges(driver.finish_source()[0]) == [(0, 20), (620, 630)] and driver.outages == {20: 600}


@pytest.mark.parametrize(("stream_count", "expected_outage_count"), [(1, 1), (4, 0)])
def test_streams_lagging_together_are_overload_and_not_outage(music, stream_count, expected_outage_count):
    drivers = [ProcessorDriver(music) for _ in range(stream_count)]
    detector = OverloadDetector()
    for gap_s in [1] * 8 + [1.5] * 12 + [0] * 6 + [1] * 3:
        for driver in drivers:
            driver.deliver_item(next(driver.blocks), gap_s)
        detector.update_buffers([driver.processor.jitter_buffer for driver in drivers], drivers[0].now)
    assert (
        len(drivers[0].outages) == expected_outage_count and get_time_ranges(drivers[0].finish_source()[0])[-1][1] == 29
    )


def test_stop_during_stall_records_an_outage(driver):
    driver.play_music(10)
    driver.processor.end_source("stopped", "stopped", now=15)
    assert [span.duration_s for span in driver.processor.collect_update().outages] == [5]


def test_hls_that_resumes_within_a_segment_has_no_outage(driver):
    for delay_s in (0, 4):
        driver.now += delay_s
        driver.processor.jitter_buffer.chunk_s = 6
        for _ in range(3):
            driver.now += 6
            driver.play_music(6, burst_s=6)
            driver.processor.handle_tick(driver.now + 2)
        driver.deliver_item(SourceLost("dropped"))
    assert get_time_ranges(driver.finish_source()[0]) == [(0, 40)] and driver.outages[18] == 0


def test_pipe_is_fully_labelled_with_no_future_timestamps(driver):
    driver.deliver_item(Recording(is_prerecorded=False))
    driver.play_music(5)
    driver.play_music(50, burst_s=50)
    segments, _ = driver.finish_source()
    assert segments[-1].end == 55 and get_time_ranges(segments)[-1][1] == 5


def test_checkpoint_covers_every_labelled_second(driver):
    driver.play_music(14)
    assert driver.checkpoint.drafts[-1].end < 14
    assert (
        get_time_ranges(driver.checkpoint.close_drafts()) == [(0, 14)]
        and driver.checkpoint.position.counted_until == EPOCH + 14
    )


def test_silence_becomes_dead_air_only_after_dead_air_s(driver):
    for silence_s in (5, 20):
        driver.play_music(10)
        for _ in range(silence_s):
            driver.deliver_item(np.zeros(SAMPLE_RATE, np.float32), 1)
    driver.play_music(10)
    segments, states = driver.finish_source()
    assert states == [("live", ""), ("dead_air", "silence"), ("live", ""), ("ended", "")]
    assert [(segment.start, segment.dead_air) for segment in segments if segment.kind == "silence"] == [
        (10, False),
        (25, True),
    ]


def test_audio_gap_is_reported_as_dropped_audio(driver):
    driver.play_music(5)
    driver.deliver_item(AudioGap(7, "analysis fell behind"), 7)
    driver.play_music(5)
    segments, states = driver.finish_source()
    assert [(segment.start, segment.end) for segment in segments] == [(0, 5), (12, 17)] and driver.outages == {5: 7}
    assert ("live", "7.0 s dropped: analysis fell behind") in states and driver.events[-1].dropped_s == 7


def test_the_detail_of_dropped_audio_expires(driver):
    driver.play_music(5)
    driver.deliver_item(AudioGap(7, "analysis fell behind"), 7)
    driver.play_music(40)
    assert [detail for _, detail in driver.finish_source()[1]] == ["", "7.0 s dropped: analysis fell behind", "", ""]


def advance_with_ticks(driver, duration_s):
    for _ in range(duration_s):
        driver.now += 1
        driver.processor.handle_tick(driver.now)


def test_suspension_minus_next_burst_counts_as_outage_and_dropped_audio(driver):
    driver.play_music(14, burst_s=4)
    driver.deliver_item(Suspended())
    advance_with_ticks(driver, 60)
    assert 45 < driver.processor.status.dropped_s <= 56
    driver.play_music(14, burst_s=4)
    segments, states = driver.finish_source()
    assert get_time_ranges(segments) == [(-4, 10), (66, 80)] and driver.outages == {10: 56}
    assert (driver.events[-1].dropped_s, driver.events[-1].outage_s, driver.events[-1].reconnects) == (56, 0, 0)
    assert states == [("live", ""), ("live", SUSPENDED_DETAIL), ("live", ""), ("ended", "")]


def test_a_failure_after_a_suspension_counts_each_second_once(driver):
    driver.play_music(10)
    driver.deliver_item(Suspended())
    advance_with_ticks(driver, 20)
    driver.deliver_item(SourceLost("refused"))
    advance_with_ticks(driver, 30)
    driver.play_music(10)
    driver.finish_source()
    assert (driver.events[-1].dropped_s, driver.events[-1].outage_s, driver.outages) == (20, 30, {10: 50})
