"""Processes one source in a worker: passes its chunks through the jitter buffer and labeler, and timestamps events."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from streamgenre.arrays import Floats
from streamgenre.daemon.jitter_buffer import MAX_BUFFERED_S, ChunkBatch, JitterBuffer, get_duration_s
from streamgenre.daemon.messages import ResumeState, SourceUpdate, StreamPosition
from streamgenre.daemon.reader import SourceEnded, SourceLost, Suspended
from streamgenre.daemon.recognition import SourceRecognizer
from streamgenre.daemon.timestamps import TimestampMapper
from streamgenre.events import AnyEvent, Change, Ending, Segment, State, Status, Window
from streamgenre.excerpts.recorder import ExcerptRecorder
from streamgenre.labelling import make_too_short_error
from streamgenre.model.model import Model
from streamgenre.pipeline.labeler import Labeler
from streamgenre.pipeline.options import Options
from streamgenre.sources.base import AudioGap, Item, Recording, TitleChange
from streamgenre.sources.pulse import PulsePin

HEARTBEAT_INTERVAL_S = 5.0
DROP_DETAIL_DURATION_S = 30.0
"""How long `status.detail` describes audio that was dropped."""
SUSPENDED_DETAIL = "suspended: the daemon is overloaded"


class SourceProcessor:
    """One source's state machine. It does no I/O and reads no clock: `now` and `arrival_time` are monotonic times.

    Audio accumulates in `pending_blocks`, so that the caller can label many sources in one batch and pass each result
    to `handle_labeler_events`.
    """

    def __init__(
        self, name: str, labeler: Labeler, resume_state: ResumeState, now: float, is_fast: bool = False
    ) -> None:
        self.labeler = labeler
        self.recorder: ExcerptRecorder | None = None
        self._recognizer: SourceRecognizer | None = None
        self.pending_blocks: list[Floats] = []
        self.last_audio_time = now
        self._now = now
        self._is_fast = is_fast
        self._mapper = TimestampMapper(name, resume_state.position)
        self.pulse_pin = PulsePin(resume_state.position.pulse_source)
        self.status = Status(source=name, state="connecting", since=self._unix_time)
        if resume_state.status:
            self.status = resume_state.status
            self._mapper.begin_outage()
            labeler.skip(resume_state.position.position_s)
        self.jitter_buffer = self._create_jitter_buffer()
        self._is_in_run = False
        """Whether a run of audio has begun and not been interrupted."""
        self._events: list[AnyEvent] = []
        self._are_drafts_due = False
        self._has_drafts = False
        self._next_heartbeat_time = now
        self._detail_expiry_time = math.inf
        self._dropped_until: float | None = None
        """While the source is suspended, the time up to which `status.dropped_s` has been counted."""
        self._outage_dropped_s = 0.0
        """The part of the current outage that is counted in `dropped_s`, and therefore not in `outage_s`."""
        self._max_burst_s = 0.0
        self._title = ""
        self._labelled_position_s = labeler.position_s
        self._drafts: list[Segment] = []
        self._closed_position_s = 0.0
        """This and the previous three attributes mirror the labeler's state, for `replace_labeler` after a failure."""

    @property
    def _unix_time(self) -> float:
        return round(self._now + self._mapper.wall_offset, 3)

    @property
    def is_on_air(self) -> bool:
        return self.status.state in ("live", "dead_air")

    def _create_jitter_buffer(self) -> JitterBuffer:
        return JitterBuffer(counted_until=self._mapper.counted_until - self._mapper.wall_offset)

    def create_recognizer(self) -> SourceRecognizer:
        """Fingerprint all further audio, and queue it in the returned recognizer."""
        self._recognizer = SourceRecognizer(self.status.source, self._mapper.to_timestamp, lambda: self.recorder)
        self.labeler.set_fingerprinter(self._recognizer.fingerprinter)
        return self._recognizer

    def handle_item(self, item: Item | SourceLost | SourceEnded | Suspended, arrival_time: float) -> None:
        self._now = max(self._now, arrival_time)
        if isinstance(item, SourceLost):
            self._handle_loss(item.cause)
        elif isinstance(item, SourceEnded):
            self._handle_end(item.error)
        elif isinstance(item, Suspended):
            self._handle_suspension()
        elif isinstance(item, Recording):
            self._begin_recording(item, arrival_time)
        else:
            if isinstance(item, np.ndarray):
                self._handle_audio_arrival(arrival_time)
            self._process_batch(self.jitter_buffer.add_chunk(item, arrival_time))

    def handle_tick(self, now: float) -> None:
        """Run the timers: release a settled burst, expire `status.detail`, and emit a heartbeat status."""
        self._now = max(self._now, now)
        self._process_batch(self.jitter_buffer.release_settled_burst(now))
        if now >= self._detail_expiry_time:
            self._set_state(self.status.state)
        if now >= self._next_heartbeat_time:
            self._next_heartbeat_time = (
                max(self._next_heartbeat_time, now - HEARTBEAT_INTERVAL_S / 2) + HEARTBEAT_INTERVAL_S
            )
            self._are_drafts_due = True
            if not self.jitter_buffer.is_holding:
                self._mapper.extend_outage(now)
                self._count_dropped_audio(now - self._max_burst_s)  # The next burst will supply the rest.
            if not any(isinstance(event, Status) for event in self._events):
                self._emit_status()

    def handle_labeler_events(self, events: Sequence[AnyEvent]) -> None:
        """Process the `events` that the labeler returned for `pending_blocks`, and clear those blocks."""
        blocks = self.pending_blocks
        self.pending_blocks = []
        self._emit_events(events, blocks)

    def label_pending_blocks(self) -> None:
        """Label `pending_blocks` immediately, outside any batch."""
        if self.pending_blocks:
            self.handle_labeler_events(self.labeler.push_mono(self.pending_blocks))

    def replace_model(self, model: Model, options: Options) -> None:
        self.label_pending_blocks()
        self._emit_events(self.labeler.replace_model(model, options))

    def replace_labeler(self, labeler: Labeler) -> None:
        """Continue with a new `labeler` after an exception has left the current one in an unknown state.

        The open segments are closed from their latest drafts. `pending_blocks` is kept, and `recorder` is removed.
        """
        segments = [replace(draft) for draft in self._drafts if draft.end > self._closed_position_s]
        if segments:
            segments[0].start = max(segments[0].start, self._closed_position_s)
            segments[-1].end = self._labelled_position_s
        labeler.skip(self._labelled_position_s)
        labeler.set_title(self._title)
        self.labeler = labeler
        self.recorder = None
        self._drafts = []
        if self._recognizer:
            labeler.set_fingerprinter(self._recognizer.fingerprinter)
            self._recognizer.fingerprinter.pop_chunks()  # `pending_blocks` will be fingerprinted again.
        self._emit_events(segments)

    def discard_audio(self) -> None:
        """Discard the unlabelled audio, including the contents of the jitter buffer."""
        self.status.audio_s -= sum(map(get_duration_s, self.pending_blocks))
        self.pending_blocks = []
        self.jitter_buffer = self._create_jitter_buffer()

    def end_source(self, ending: Ending, detail: str, now: float) -> None:
        self._now = max(self._now, now)
        self._close_run()
        if self.jitter_buffer.is_stalled(now):
            self._mapper.begin_outage()
        self._mapper.extend_outage(now)
        self._stop_dropping(now)
        self._mapper.is_interrupted = False
        self.status.ending = ending
        self._set_state("ended", detail)

    def get_resume_state(self) -> ResumeState:
        """Return the state from which a source of the same name resumes, after this one has ended."""
        return ResumeState(StreamPosition(self._unix_time, self._unix_time, self._mapper.wall_offset))

    def apply_clock_step(self, wall_offset: float) -> list[SourceUpdate]:
        """Apply a step of the wall clock. Return the updates that must be recorded before any other, in order."""
        previous_update = self.collect_update()
        step_s = wall_offset - self._mapper.wall_offset
        self._mapper.apply_clock_step(wall_offset)
        if self._recognizer:
            self._recognizer.apply_clock_step(step_s)
        self.status.since = round(self.status.since + step_s, 3)
        shift_update = SourceUpdate(self.status.source, outages=self._mapper.pop_outages())
        if step_s < 0:  # Stored spans must end before the open spans, and before any burst that may still arrive.
            shift_update.shift_back_to = max(self._mapper.counted_until, self._mapper.open_from - MAX_BUFFERED_S)
        self._mapper.reissue_outage()
        self._mapper.extend_outage(self._now)
        self._are_drafts_due = True
        self._emit_status()
        return [update for update in (previous_update, shift_update, self.collect_update()) if update]

    def collect_update(self) -> SourceUpdate | None:
        """Return the changes since the previous call, or None if there are none."""
        outages = self._mapper.pop_outages()
        if not (self._events or outages):
            return None
        position = self._mapper.get_position(self.labeler.position_s, self.status.audio_s)
        position = position._replace(pulse_source=self.pulse_pin.source_name)
        update = SourceUpdate(self.status.source, self._events, outages=outages, position=position)
        if self._are_drafts_due or outages or not self._has_drafts:
            update.drafts = self._drafts = self.labeler.get_drafts()
            self._mapper.timestamp_drafts(update.drafts)
            self._are_drafts_due = False
            self._has_drafts = bool(update.drafts)
        self._events = []
        return update

    def _handle_audio_arrival(self, arrival_time: float) -> None:
        self.last_audio_time = arrival_time
        if self.status.state == "lost":
            self.status.reconnects += 1
        if not self.is_on_air:
            self._set_state("live")

    def _begin_recording(self, recording: Recording, now: float) -> None:
        if self._is_fast and recording.duration_s:
            # Timestamp it as if it had just finished playing. The history skips any time that it already covers.
            self._mapper.counted_until = -math.inf
            self._process_batch(self.jitter_buffer.begin_recording(now - recording.duration_s, now, is_paced=False))
        elif recording.is_prerecorded and not self._is_fast:
            self._process_batch(self.jitter_buffer.begin_recording(now, now, is_paced=True))
        else:
            self.jitter_buffer.disable_deduplication()

    def _process_batch(self, batch: ChunkBatch | None) -> None:
        if batch is None:
            return
        remaining_s = sum(map(get_duration_s, batch.chunks))
        if batch.start is not None:
            self._max_burst_s = max(self._max_burst_s, remaining_s)
            self._stop_dropping(batch.start)
            self.status.outage_s += max(self._begin_run(batch.start) - self._outage_dropped_s, 0.0)
            self._outage_dropped_s = 0.0
            if self.status.detail == SUSPENDED_DETAIL:
                self._set_state(self.status.state)
        self._mapper.align_position(self._position_s + remaining_s, batch.end)
        for chunk in batch.chunks:
            remaining_s -= get_duration_s(chunk)
            if isinstance(chunk, TitleChange):
                self._set_title(chunk.title)
            elif isinstance(chunk, AudioGap):
                self._begin_run(batch.end - remaining_s)
                self.status.dropped_s += chunk.duration_s
                self._set_state(self.status.state, f"{chunk.duration_s:.1f} s dropped: {chunk.cause}")
                self._detail_expiry_time = self._now + DROP_DETAIL_DURATION_S
            else:
                self.pending_blocks.append(chunk)
                self.status.audio_s += get_duration_s(chunk)

    @property
    def _position_s(self) -> float:
        return self.labeler.position_s + sum(map(get_duration_s, self.pending_blocks))

    def _begin_run(self, start: float) -> float:
        """Begin a run of audio at the air time `start`. Return the preceding outage in seconds."""
        if self._is_in_run:
            self.label_pending_blocks()
            self._emit_events(self.labeler.close())
            self._mapper.begin_outage()
        self._is_in_run = True
        outage_s = self._mapper.begin_run(self.labeler.position_s, start)
        self._emit_events(self.labeler.skip(outage_s))
        return outage_s

    def _close_run(self) -> None:
        self._process_batch(self.jitter_buffer.flush(self._now))
        self.label_pending_blocks()
        self._emit_events(self.labeler.close())
        self._is_in_run = False
        if self._recognizer:
            self._recognizer.queue_run_end()

    def _handle_disconnect(self) -> None:
        self._close_run()
        self._mapper.begin_outage()
        self.jitter_buffer = self._create_jitter_buffer()

    def _handle_suspension(self) -> None:
        """Begin an outage that counts as dropped audio. The state stays, since the source itself has not failed."""
        self._handle_disconnect()
        if self._dropped_until is None:
            last_air_time = self._mapper.to_timestamp(self.labeler.position_s) - self._mapper.wall_offset
            self._dropped_until = last_air_time if self.is_on_air else self._now
        if self.status.state == "live":
            self._set_state("live", SUSPENDED_DETAIL)

    def _count_dropped_audio(self, until: float) -> None:
        if self._dropped_until is not None and until > self._dropped_until:
            self.status.dropped_s += until - self._dropped_until
            self._outage_dropped_s += until - self._dropped_until
            self._dropped_until = until

    def _stop_dropping(self, until: float) -> None:
        self._count_dropped_audio(until)
        self._dropped_until = None

    def _handle_loss(self, cause: str) -> None:
        self._handle_disconnect()
        self._stop_dropping(self._now)
        if (self.status.state, self.status.detail) != ("lost", cause):
            self._set_state("lost", cause)

    def _handle_end(self, error: str) -> None:
        self._close_run()
        self.jitter_buffer = self._create_jitter_buffer()  # A delay before a pipe is closed is not an outage.
        if not error and self.labeler.position_s < 1:
            error = str(make_too_short_error(self.labeler.position_s))
        self.end_source("failed" if error else "finished", error, self._now)

    def _set_title(self, title: str) -> None:
        self.label_pending_blocks()
        self._title = title
        self._emit_events(self.labeler.set_title(title))

    def _emit_events(self, events: Sequence[AnyEvent], blocks: Sequence[Floats] = ()) -> None:
        self._labelled_position_s = self.labeler.position_s
        if self._recognizer:
            self._recognizer.queue_events(events)
        for event in events:
            self._events.append(event)
            if isinstance(event, Window):
                self._update_dead_air_state(event)
            elif isinstance(event, Segment):
                self._mapper.timestamp_segment(event)
                self._closed_position_s = event.end
                self._are_drafts_due = True
            elif isinstance(event, Change):
                event.start_time = self._mapper.to_timestamp(event.start)
                self._are_drafts_due = True
        if self.recorder:
            self.recorder.push(blocks, events)

    def _update_dead_air_state(self, window: Window) -> None:
        if window.dead_air and (self.status.state, self.status.detail) != ("dead_air", window.dead_air):
            self._set_state("dead_air", window.dead_air)
        elif not window.dead_air and self.status.state == "dead_air":
            self._set_state("live")

    def _set_state(self, state: State, detail: str = "") -> None:
        if state != self.status.state:
            self.status.since = self._unix_time
        self.status.state = state
        self.status.detail = detail
        self._detail_expiry_time = math.inf
        self._emit_status()

    def _emit_status(self) -> None:
        counters = {name: round(getattr(self.status, name), 3) for name in ("audio_s", "outage_s", "dropped_s")}
        playing = self.labeler.current_labels
        labels = playing._asdict() if playing and self.is_on_air else {}
        self._events.append(replace(self.status, **counters, **labels))
