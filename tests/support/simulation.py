"""A seeded fault-injection simulation of one broadcast, through the daemon's components and a real history.

Only the network, the clocks and the labeler are fakes. Each sample's value is its true air time, so every segment's
timestamps can be checked.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.daemon.jitter_buffer import MAX_LATENESS_S
from streamgenre.daemon.reader import SourceLost, Suspended
from streamgenre.daemon.sequencer import EventSequencer
from streamgenre.daemon.source_processor import HEARTBEAT_INTERVAL_S, SUSPENDED_DETAIL, SourceProcessor
from streamgenre.daemon.tracker import SourceTracker
from streamgenre.events import Segment, Window
from streamgenre.history.writer import HistoryWriter
from streamgenre.sources.base import AudioGap, TitleChange
from tests.support.audit import HistoryAudit

SOURCE = "fm"
JITTER_S = 0.2
ROUNDING_S = 0.01
MAX_BURST_S = 120
_SAMPLE_TIMES_S = np.arange(SAMPLE_RATE) / SAMPLE_RATE


class FakeLabeler:
    """Closes segments at random, and stores the true air time of each one's end in `scores`."""

    current_labels = None

    def __init__(self, rng):
        self._rng = rng
        self._sample_count = 0
        self._start_sample = 0
        self._window_count = 0
        self._last_air_time = 0.0

    @property
    def position_s(self):
        return round(self._sample_count / SAMPLE_RATE, 3)

    def _build_segment(self, end):
        scores = {"air_time": self._last_air_time - (self._sample_count - end) / SAMPLE_RATE}
        times = {"start": round(self._start_sample / SAMPLE_RATE, 3), "end": round(end / SAMPLE_RATE, 3)}
        return Segment(source=SOURCE, kind="music", genres=[], scores=scores, model="", **times)

    def _close_segment(self, end):
        segment = self._build_segment(end)
        self._start_sample = end
        self._window_count = 0
        return segment

    def push_mono(self, blocks):
        events = []
        for block in filter(len, blocks):
            self._sample_count += len(block)
            self._last_air_time = float(block[-1])
            if (self._sample_count - self._start_sample) // SAMPLE_RATE > self._window_count:
                self._window_count = (self._sample_count - self._start_sample) // SAMPLE_RATE
                fields = {"kind": "music", "genres": [], "scores": {}, "level_db": 0}
                events.append(Window(source=SOURCE, start=0, end=self.position_s, **fields))
            if self._window_count > 6 and self._rng.random() < 0.04:
                events.append(self._close_segment(self._sample_count - 3 * SAMPLE_RATE))
        return events

    def get_drafts(self):
        has_full_second = self._sample_count - self._start_sample >= SAMPLE_RATE
        return [self._build_segment(self._sample_count)] if has_full_second else []

    def close(self):
        segments = self.get_drafts()
        self._close_segment(self._sample_count)
        return segments

    def skip(self, duration_s):
        segments = self.close()
        self._sample_count = self._start_sample = self._sample_count + round(duration_s * SAMPLE_RATE)
        return segments

    def set_title(self, _title):
        return []


@dataclass
class SimulationResult:
    """The expected and actual totals of the history, and the largest timestamp errors."""

    fault_counts: Counter = field(default_factory=Counter)
    elapsed_s: float = 0.0
    """Measured from the earliest air time that the first burst could have."""
    expected_total_s: float = 0.0
    """The time that was monitored or that a burst supplied."""
    expected_audio_s: float = 0.0
    burst_drift_s: float = 0.0
    """A burst does not reveal the station's clock rate, so its timestamps are off by the drift within it."""
    has_irregular_bursts: bool = False
    ahead_s: float = 0.0
    max_timestamp_error_s: float = 0.0
    audit: HistoryAudit | None = None

    def list_violations(self):
        """Return a description of each violated time invariant."""
        audit = self.audit
        tolerance_s = JITTER_S * self.fault_counts.total() + self.burst_drift_s
        unsaved_s = (HEARTBEAT_INTERVAL_S + 1) * self.fault_counts["daemon kill"]
        checks = {
            "spans overlap": audit.overlap_s > ROUNDING_S,
            "a span ends in the future": max(audit.ahead_s, self.ahead_s) > ROUNDING_S,
            "the total exceeds the elapsed time": audit.total_s > self.elapsed_s + tolerance_s,
        }
        if not self.has_irregular_bursts:
            min_error_s = -tolerance_s - unsaved_s
            checks |= {
                "the total is wrong": not min_error_s < audit.total_s - self.expected_total_s < tolerance_s,
                "the audio total is wrong": not min_error_s < audit.audio_s - self.expected_audio_s < tolerance_s,
                "a segment's timestamp is wrong": self.max_timestamp_error_s > MAX_LATENESS_S,
            }
        return [violation for violation, is_violated in checks.items() if is_violated]


class Simulation:
    """One station and one daemon. `_now` is both the true time and the monotonic clock.

    With `has_irregular_bursts`, bursts can be slow, paused or truncated. A client cannot determine the air time of such
    audio, so only the invariants that do not depend on it are checked.
    """

    def __init__(self, seed, state_dir, has_irregular_bursts=False):
        self._rng = rng = random.Random(seed)
        self._state_dir = state_dir
        self._has_irregular_bursts = has_irregular_bursts
        self._clock_rate = 1 + rng.choice([0, 1e-4, -1e-4, 0.01, -0.01])
        self._now = 1000.0
        self._wall_offset = 1.8e9
        self._audio_counted_until = self._counted_until = 0.0
        self._next_tick_time = 0.0
        self._processor = None
        self._result = SimulationResult(has_irregular_bursts=has_irregular_bursts)

    def run(self, fault_count):
        start_time = self._now
        self._start_daemon()
        disconnect_faults = [
            self._inject_disconnect,
            self._inject_disconnect,
            self._inject_stall,
            self._inject_restart,
            self._inject_daemon_kill,
            self._inject_worker_kill,
            self._inject_system_suspend,
            self._inject_load_shedding,
        ]
        while self._result.fault_counts.total() < fault_count:
            self._play_connection()
            self._apply_fault(self._rng.choice(disconnect_faults))
        self._stop_daemon()
        self._result.elapsed_s = self._now - start_time + MAX_BURST_S
        self._result.audit = HistoryAudit.from_history(self._state_dir, SOURCE, self._now + self._wall_offset)
        return self._result

    def _apply_fault(self, fault):
        self._result.fault_counts[fault.__name__.removeprefix("_inject_").replace("_", " ")] += 1
        fault()

    def _start_daemon(self):
        self._history = HistoryWriter(self._state_dir)
        self._sequencer = EventSequencer(self._history, self._state_dir, 1)
        self._tracker = SourceTracker(self._history, self._sequencer, "")
        self._daemon_start_time = self._now
        self._start_worker(
            self._tracker.register_sources([SOURCE], self._now + self._wall_offset, self._wall_offset)[SOURCE]
        )

    def _start_worker(self, resume_state):
        self._processor = SourceProcessor(SOURCE, FakeLabeler(self._rng), resume_state, self._now)
        if resume_state.position.wall_offset != self._wall_offset:
            self._record_updates(self._processor.apply_clock_step(self._wall_offset))
        self._advance_time(0)

    def _stop_daemon(self):
        if not self._processor.is_on_air or self._processor.status.detail == SUSPENDED_DETAIL:
            self._count_expected_time(self._daemon_start_time, self._now)
        self._processor.end_source("stopped", "stopped", self._now)
        self._label_and_record()
        self._sequencer.close()
        self._history.close()

    def _label_and_record(self):
        self._processor.label_pending_blocks()
        self._record_updates([self._processor.collect_update()])

    def _record_updates(self, updates):
        result = self._result
        wall_time = self._now + self._wall_offset
        for update in filter(None, updates):
            self._tracker.record_update(update)
            segments = [event for event in update.events if isinstance(event, Segment)]
            if update.position and update.position.wall_offset == self._wall_offset:
                for span in [*segments, *update.outages]:
                    result.ahead_s = max(result.ahead_s, span.end_time - wall_time)
                for segment in segments:
                    error_s = abs(segment.end_time - self._wall_offset - segment.scores["air_time"])
                    result.max_timestamp_error_s = max(result.max_timestamp_error_s, error_s)
        self._sequencer.commit_events()

    def _advance_time(self, duration_s):
        """Advance the clock by `duration_s`, running the worker's ticks."""
        until = self._now + duration_s
        while self._next_tick_time <= until:
            self._now = max(self._now, self._next_tick_time)
            self._next_tick_time = self._now + (
                0.25 if self._processor.jitter_buffer.is_holding else max(1.2, duration_s / 50)
            )
            self._processor.handle_tick(self._now)
            self._label_and_record()
        self._now = until

    def _deliver_item(self, item):
        self._processor.handle_item(item, self._now)
        if self._processor.jitter_buffer.is_holding:
            self._next_tick_time = min(self._next_tick_time, self._now + 0.25)
        self._label_and_record()

    def _count_expected_time(self, start, end, is_audio=False):
        """Add the part of the interval that is not yet counted to the expected totals."""
        self._result.expected_total_s += max(end - max(start, self._counted_until), 0)
        self._counted_until = max(self._counted_until, end)
        if is_audio:
            self._result.expected_audio_s += max(end - max(start, self._audio_counted_until), 0)
            self._audio_counted_until = max(self._audio_counted_until, end)

    def _play_connection(self):
        """Play a burst and then live audio, for 0.1 to 200 s."""
        rng = self._rng
        burst_s = rng.choice([0, 0, 4, 4, 12, 30, 60, MAX_BURST_S, rng.uniform(0, MAX_BURST_S)])
        speed = rng.choice([1.5, 3, 1000]) if self._has_irregular_bursts else rng.choice([8, 40, 1000])
        disconnect_time = self._now + rng.choice([0.1, 1.2, 3, 8, 20, 40, 200])
        self._air_time = self._now - burst_s
        self._result.burst_drift_s += abs(self._clock_rate - 1) * burst_s
        self._count_expected_time(self._daemon_start_time, self._air_time)
        has_caught_up = False
        while self._now < disconnect_time or not (has_caught_up or self._has_irregular_bursts):
            end = self._air_time + 1 / self._clock_rate
            has_caught_up = end + 1 > self._now
            self._advance_time(max(end + rng.uniform(0, JITTER_S) - self._now, 1 / speed))
            if has_caught_up and rng.random() < 0.003:
                self._result.fault_counts["missing audio"] += 1
                self._deliver_item(AudioGap(1.0, "missing"))
                self._count_expected_time(self._air_time, end)
            else:
                self._deliver_item(self._air_time + _SAMPLE_TIMES_S / self._clock_rate)
                self._count_expected_time(self._air_time, end, is_audio=True)
            self._air_time = end
            if rng.random() < 0.01:
                self._deliver_item(TitleChange(str(end)))
            if rng.random() < 0.008 and (self._has_irregular_bursts or not self._processor.jitter_buffer.is_holding):
                self._apply_fault(
                    rng.choice([self._inject_clock_step, self._inject_delay, self._inject_device_suspend])
                )
                disconnect_time = max(disconnect_time, self._now + 8)

    def _wait_for_reconnect(self):
        """Advance the clock while the source is disconnected, sometimes injecting another fault."""
        self._advance_time(self._rng.choice([0.25, 0.25, 1, 4, 20, 150, self._rng.choice([9, 9, 9, 3550, 7300])]))
        if self._rng.random() < 0.2:
            self._apply_fault(self._rng.choice([self._inject_clock_step, self._inject_worker_replacement]))
            self._advance_time(self._rng.choice([0.25, 7]))

    def _inject_disconnect(self):
        self._deliver_item(SourceLost("dropped"))
        self._wait_for_reconnect()

    def _inject_load_shedding(self):
        self._deliver_item(Suspended())
        self._wait_for_reconnect()

    def _inject_stall(self):
        self._advance_time(6)
        self._inject_disconnect()

    def _inject_delay(self):
        self._advance_time(self._rng.uniform(1, 5.8))

    def _inject_system_suspend(self):
        self._now += self._rng.choice([20, 600, 5000])
        self._inject_stall()

    def _inject_device_suspend(self):
        """Suspend the system. An audio device continues afterwards with no error."""
        self._now += self._rng.choice([20, 600, 5000])
        self._count_expected_time(self._air_time, self._now)
        self._air_time = self._now

    def _inject_clock_step(self):
        self._wall_offset += self._rng.choice([-1, 1]) * self._rng.choice([0.5, 10, 3600])
        if self._processor:
            self._record_updates(self._processor.apply_clock_step(self._wall_offset))

    def _inject_worker_replacement(self):
        resume_state = self._tracker.mark_lost(SOURCE, "died", self._now + self._wall_offset)
        self._processor = None
        self._now += 1
        if self._rng.random() < 0.1:
            self._apply_fault(self._inject_clock_step)
        self._start_worker(resume_state)

    def _wait_for_burst_release(self):
        """Wait until no burst is buffered. A crash would lose it, and the expected totals would be wrong."""
        while self._processor.jitter_buffer.is_holding:
            self._advance_time(0.25)

    def _inject_worker_kill(self):
        self._wait_for_burst_release()
        self._inject_worker_replacement()

    def _inject_restart(self):
        self._stop_daemon()
        self._restart_after_downtime()

    def _inject_daemon_kill(self):
        self._wait_for_burst_release()
        self._history.close()
        self._restart_after_downtime()

    def _restart_after_downtime(self):
        self._now += self._rng.choice([0.5, 3, 30, 500])
        self._start_daemon()
        if self._rng.random() < 0.3:
            self._inject_disconnect()
