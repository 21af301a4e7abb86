"""Labels consecutive files as one stream, and timestamps its segments."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import BATCH_S
from streamgenre.dsp.fingerprint import FingerprintChunk, Fingerprinter
from streamgenre.errors import SourceError
from streamgenre.events import AnyEvent, Segment
from streamgenre.excerpts.recorder import ExcerptRecorder
from streamgenre.excerpts.writer import ExcerptWriter
from streamgenre.history.recordings import RecordedInterval
from streamgenre.importer.batches import Batch, CoveredIntervals
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.intervals import Interval
from streamgenre.labelling import make_too_short_error
from streamgenre.pipeline.labeler import Labeler
from streamgenre.sources.file import to_source_error
from streamgenre.sources.file_identity import fingerprint_file
from streamgenre.sources.samples import OffsetBlocks, open_items
from streamgenre.tracks.records import Play

MAX_STREAM_GAP_S = 3.0
"""Two files separated by a gap of up to this long are one stream."""
_ROUNDING_TOLERANCE_S = 0.001


class StreamTimeline:
    """Maps stream positions to Unix times. Each block has a timestamp, so clock drift does not accumulate."""

    def __init__(self, start_time: float) -> None:
        self._anchors = [(0.0, start_time)]
        """(stream position in seconds, Unix time) pairs, in order."""

    def add_anchor(self, position_s: float, timestamp: float) -> None:
        if timestamp > self.to_timestamp(position_s) + _ROUNDING_TOLERANCE_S:
            self._anchors.append((position_s, timestamp))

    def to_timestamp(self, position_s: float) -> float:
        anchor_s, timestamp = self._anchors[bisect_right(self._anchors, position_s, key=lambda anchor: anchor[0]) - 1]
        return round(timestamp + position_s - anchor_s, 3)


class FingerprintedStream(NamedTuple):
    """What track recognition needs of one contiguous stream."""

    timeline: StreamTimeline
    chunks: list[FingerprintChunk]
    segments: list[Segment]


class TimestampedStream:
    """Labels one contiguous stream, and collects its fingerprints and segments in `fingerprinted`."""

    def __init__(self, labeler: Labeler, excerpt_writer: ExcerptWriter | None, start_time: float) -> None:
        self._labeler = labeler
        self._recorder = ExcerptRecorder(labeler, excerpt_writer, is_live=False) if excerpt_writer else None
        self._timeline = StreamTimeline(start_time)
        self._fingerprinter = Fingerprinter()
        self.fingerprinted = FingerprintedStream(self._timeline, [], [])
        self._sample_count = 0
        self._pending_blocks: list[Floats] = []

    def enable_fingerprints(self) -> None:
        self._labeler.set_fingerprinter(self._fingerprinter)

    def push(self, timestamp: float, block: Floats) -> list[Segment]:
        self._timeline.add_anchor(self._sample_count / SAMPLE_RATE, timestamp)
        self._sample_count += len(block)
        self._pending_blocks.append(block)
        return self._label_pending_blocks() if len(self._pending_blocks) >= BATCH_S else []

    def close(self) -> list[Segment]:
        return self._label_pending_blocks() + self._process_events([], self._labeler.close())

    def _label_pending_blocks(self) -> list[Segment]:
        blocks, self._pending_blocks = self._pending_blocks, []
        return self._process_events(blocks, self._labeler.push_mono(blocks))

    def _process_events(self, blocks: list[Floats], events: list[AnyEvent]) -> list[Segment]:
        """Timestamp and return the segments among `events`, and record their excerpts from `blocks`."""
        segments = [event for event in events if isinstance(event, Segment)]
        for segment in segments:
            segment.start_time = self._timeline.to_timestamp(segment.start)
            segment.end_time = self._timeline.to_timestamp(segment.end)
        self.fingerprinted.chunks.extend(self._fingerprinter.pop_chunks())
        self.fingerprinted.segments.extend(segments)
        if self._recorder:
            self._recorder.push(blocks, events)
        return segments


@dataclass
class BatchResult:
    """A batch's segments, of which the last may extend into the next batch, and the read errors by file."""

    segments: list[Segment] = field(default_factory=list)
    recordings: list[RecordedInterval] = field(default_factory=list)
    plays: list[Play] = field(default_factory=list)
    first_plays: list[Play] = field(default_factory=list)
    """The source's earlier airings of the items that have repeated in this batch."""
    streams: list[FingerprintedStream] = field(default_factory=list)
    is_recognition_incomplete: bool = False
    errors: dict[Path, str] = field(default_factory=dict)
    gap_s: dict[Path, float] = field(default_factory=dict)
    """The total of each file's timestamp gaps that are longer than MAX_STREAM_GAP_S, and so stay unmonitored."""


@dataclass
class _FileUsage:
    """The time that a batch has labelled from one file."""

    fingerprint: str
    intervals: list[Interval] = field(default_factory=list)
    decoded_s: float = 0.0
    """The file's duration, or 0 if the batch has not decoded it to its end."""

    def add_interval(self, start: float, end: float) -> None:
        if self.intervals and start - self.intervals[-1][1] <= MAX_STREAM_GAP_S:
            start = self.intervals.pop()[0]
        self.intervals.append((start, end))


def _iter_timestamped_blocks(file: TimestampedFile, prefetch: bool = False) -> Iterator[tuple[float, Floats]]:
    with open_items(str(file.path.absolute()), prefetch=prefetch) as items:
        blocks = OffsetBlocks(items)
        for offset, block in blocks:
            yield file.start_time + offset / SAMPLE_RATE, block
    if blocks.sample_count < SAMPLE_RATE:
        raise make_too_short_error(blocks.sample_count / SAMPLE_RATE)


class BatchLabeler:
    """Labels one batch, skipping time that is covered or that an earlier file supplied."""

    def __init__(
        self,
        make_labeler: Callable[[], Labeler],
        excerpt_writer: ExcerptWriter | None,
        covered: CoveredIntervals,
        add_progress: Callable[[float], None],
        computes_fingerprints: bool = False,
    ) -> None:
        self._computes_fingerprints = computes_fingerprints
        self._make_labeler = make_labeler
        self._excerpt_writer = excerpt_writer
        self._covered = covered
        self._add_progress = add_progress
        self._stream: TimestampedStream | None = None
        self._labelled_until = 0.0
        self._result = BatchResult()
        self._usages: dict[TimestampedFile, _FileUsage] = {}

    def label_batch(self, batch: Batch, prefetch: bool = False) -> BatchResult:
        """Label `batch.files`. With `prefetch`, large files are decoded in a second process."""
        for file in batch.files:
            try:
                self._label_file(file, prefetch)
            except SourceError as error:
                self._result.errors[file.path] = str(error)
        self._finish_last_segment(batch)
        self._result.recordings = list(self._iter_recordings())
        return self._result

    def _start_file(self, file: TimestampedFile) -> _FileUsage:
        try:
            self._usages[file] = _FileUsage(fingerprint_file(str(file.path)).encode_text())
        except OSError as error:
            raise to_source_error(error) from None
        return self._usages[file]

    def _label_file(self, file: TimestampedFile, prefetch: bool) -> None:
        usage = self._start_file(file)
        expected_time = file.start_time
        for timestamp, block in _iter_timestamped_blocks(file, prefetch):
            gap_s = timestamp - expected_time
            if gap_s > MAX_STREAM_GAP_S:
                self._result.gap_s[file.path] = self._result.gap_s.get(file.path, 0) + gap_s
            expected_time = timestamp + len(block) / SAMPLE_RATE
            usage.decoded_s = expected_time - file.start_time
            self._add_progress(gap_s + len(block) / SAMPLE_RATE)
            self._label_block(usage, timestamp, block)

    def _iter_recordings(self) -> Iterator[RecordedInterval]:
        """Yield the intervals of each file that the batch's segments were labelled from."""
        if not self._result.segments:
            return
        last_segment = self._result.segments[-1]
        for file, usage in self._usages.items():
            for start, end in usage.intervals:
                start_time, end_time = round(start, 3), min(round(end, 3), last_segment.end_time or 0)
                if start_time < end_time:
                    yield RecordedInterval(
                        source=last_segment.source,
                        start_time=start_time,
                        end_time=end_time,
                        path=file.absolute_path,
                        offset_s=start_time - file.start_time,
                        file_duration_s=usage.decoded_s,
                        fingerprint=usage.fingerprint,
                        playable=self._excerpt_writer is not None,
                    )

    def _label_block(self, usage: _FileUsage, timestamp: float, block: Floats) -> None:
        for start, end in self._covered.find_gaps(
            max(timestamp, self._labelled_until), timestamp + len(block) / SAMPLE_RATE
        ):
            chunk = block[round((start - timestamp) * SAMPLE_RATE) : round((end - timestamp) * SAMPLE_RATE)]
            if not len(chunk):
                continue
            if start - self._labelled_until > MAX_STREAM_GAP_S:
                self._close_stream()
            self._stream = self._stream or self._open_stream(start)
            self._result.segments += self._stream.push(start, chunk)
            self._labelled_until = end
            usage.add_interval(start, end)

    def _open_stream(self, start_time: float) -> TimestampedStream:
        stream = TimestampedStream(self._make_labeler(), self._excerpt_writer, start_time)
        if self._computes_fingerprints:
            stream.enable_fingerprints()
            self._result.streams.append(stream.fingerprinted)
        return stream

    def _close_stream(self) -> None:
        if self._stream:
            self._result.segments += self._stream.close()
        self._stream = None

    def _finish_last_segment(self, batch: Batch) -> None:
        """Label `batch.next_files` until the open segment closes, and discard segments that start after the batch."""
        batch_end_time, segments = self._labelled_until, self._result.segments
        for usage, timestamp, block in self._iter_next_blocks(batch):
            if timestamp - self._labelled_until > MAX_STREAM_GAP_S:
                self._close_stream()
            if not self._stream or (segments and (segments[-1].end_time or 0) >= batch_end_time):
                break
            self._label_block(usage, timestamp, block)
        else:
            self._close_stream()
        self._result.segments = [segment for segment in segments if (segment.start_time or 0) < batch_end_time]

    def _iter_next_blocks(self, batch: Batch) -> Iterator[tuple[_FileUsage, float, Floats]]:
        for file in batch.next_files:
            with suppress(SourceError):  # The file's own batch reports the error.
                usage = self._start_file(file)
                for timestamp, block in _iter_timestamped_blocks(file):
                    yield usage, timestamp, block
