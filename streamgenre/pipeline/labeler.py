"""The public entry to the pipeline: blocks of samples in, numbered and timestamped events out."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import BATCH_S
from streamgenre.dsp.fingerprint import Fingerprinter
from streamgenre.dsp.resampling import MonoResampler, to_float
from streamgenre.dsp.spectrum import OneSecondChunker
from streamgenre.errors import SourceError
from streamgenre.events import AnyEvent, Change, Segment, Title
from streamgenre.model.model import Model
from streamgenre.model.serialization import load_model
from streamgenre.pipeline.analyzer import AudioEvent, StreamAnalyzer, push_analyzers
from streamgenre.pipeline.debouncer import CurrentLabels
from streamgenre.pipeline.options import Options
from streamgenre.text import replace_surrogates

ModelLike = Model | str | os.PathLike[str] | None
MAX_CHANNEL_COUNT = 64
MAX_RETAINED_VECTOR_COUNT = 8
"""How many feature vectors are retained besides those of the segments that have just closed."""


class Labeler:
    """Labels one stream of audio that the caller supplies in blocks. Any block size gives the same events.

    The constructor reads the model file unless it is given a loaded model, and each event's `time` is read from the
    system clock. An instance is not thread-safe.

    Args:
        model: A model from `load_model`, the path of a model file, or "bundled". Default: None, the bundled model.
        rate: The sample rate in Hz of the blocks given to `push`, from 1000 to 768000. Default: 16000.
        source: The value of each event's `source` field. Default: "array".
        windows: Whether to emit a window event for every second. False saves running the genre classifier every
            second. Default: True.
        options: The analysis options. Default: None, which means `Options()`.

    Raises:
        ModelError: If the model file cannot be loaded.
    """

    def __init__(
        self,
        model: ModelLike = None,
        *,
        rate: int = SAMPLE_RATE,
        source: str = "array",
        windows: bool = True,
        options: Options | None = None,
    ) -> None:
        self.model = model if isinstance(model, Model) else load_model(model)
        self._rate = rate
        self._source = replace_surrogates(source)
        self._emits_windows = windows
        self._options = options or Options()
        self._resampler = MonoResampler()
        self._sequence_numbers: Counter[str] = Counter()
        self._title: str | None = None
        self._vectors: list[tuple[Segment, Floats]] = []
        self._run_start_sample = 0
        """The stream position at which the current continuous run began."""
        self._fingerprinter: Fingerprinter | None = None
        self._begin_run()

    def _begin_run(self) -> None:
        self._analyzer = StreamAnalyzer(self.model, self._options, self._emits_windows)
        self._chunker = OneSecondChunker()
        self.set_fingerprinter(self._fingerprinter)

    def set_fingerprinter(self, fingerprinter: Fingerprinter | None) -> None:
        """Pass the spectra of all further audio to `fingerprinter`. None, the default, computes no fingerprints."""
        self._fingerprinter = self._analyzer.fingerprinter = fingerprinter
        if fingerprinter:
            fingerprinter.begin_run(self._run_start_sample / SAMPLE_RATE + self._analyzer.elapsed_s)

    @property
    def _position_samples(self) -> int:
        return self._run_start_sample + self._analyzer.elapsed_s * SAMPLE_RATE + len(self._chunker.remainder)

    @property
    def position_s(self) -> float:
        """The stream position in seconds, including skipped time."""
        return round(self._position_samples / SAMPLE_RATE, 3)

    def push(self, block: ArrayLike) -> list[AnyEvent]:
        """Analyse the next block, and return the events that it completes.

        Args:
            block: An array of shape (samples,) or (samples, channels), with up to 64 channels, at `rate` Hz. It holds
                floats from -1 to 1, or 8-, 16- or 32-bit integers.

        Raises:
            SourceError: If the block's dtype or shape, or `rate`, is not supported.
        """
        samples = np.asarray(block)
        if samples.dtype.kind not in "fiu" or (samples.dtype.kind != "f" and samples.dtype.itemsize > 4):
            raise SourceError(f"samples must be floats or 8-, 16- or 32-bit integers, not {samples.dtype}")
        if samples.ndim not in (1, 2) or (samples.ndim == 2 and not 1 <= samples.shape[1] <= MAX_CHANNEL_COUNT):
            raise SourceError(
                f"a block's shape must be (samples,) or (samples, channels) with 1 to {MAX_CHANNEL_COUNT} channels, "
                f"not {samples.shape}"
            )
        channels = to_float(samples)[None] if samples.ndim == 1 else to_float(samples).T
        return self.push_mono(self._resampler.push(channels, self._rate))

    def push_mono(self, blocks: Sequence[Floats]) -> list[AnyEvent]:
        """Like `push`, for blocks as sources yield them: finite, mono, float32 and at SAMPLE_RATE."""
        return push_labelers([(self, blocks)])[0]

    @property
    def current_labels(self) -> CurrentLabels | None:
        """The open segment's labels, or None until it is announced. The top-1 genre is that of the latest change."""
        return self._analyzer.segmenter.debouncer.current_labels

    def get_feature_vector(self, segment: Segment) -> Floats | None:
        """Return the feature vector of a recently returned music segment, or None for any other segment."""
        return next((vector for closed_segment, vector in self._vectors if closed_segment is segment), None)

    def _collect_vectors(self) -> None:
        """Take the segmenter's new vectors, and drop all but MAX_RETAINED_VECTOR_COUNT older ones."""
        if new_vectors := self._analyzer.segmenter.closed_vectors:
            self._vectors = [*self._vectors[-MAX_RETAINED_VECTOR_COUNT:], *new_vectors]
            new_vectors.clear()

    def set_title(self, title: str) -> list[AnyEvent]:
        """Set the stream title from the current position on. Return a title event if it has changed.

        A title that announces a new track ends the open music segment, at the nearest boundary in the audio.

        Args:
            title: The new title, or "" for none.
        """
        if (title or None) == self._title:
            return []
        self._title = title or None
        return [self._set_envelope(Title(start=self.position_s, title=title))]

    def close(self) -> list[AnyEvent]:
        """Close the open segment, and return the remaining events. Audio that is pushed later starts a new segment."""
        events = self.push_mono(self._resampler.flush())
        final_events = [self._offset_times(event) for event in self._analyzer.segmenter.close()]
        self._collect_vectors()
        if final_events and isinstance(final_events[-1], Segment):
            final_events[-1].end = self.position_s
        self._run_start_sample = self._position_samples
        previous_analyzer = self._analyzer
        self._begin_run()
        self._analyzer.dead_air.continue_from(previous_analyzer.dead_air)
        return events + [self._set_envelope(event) for event in final_events]

    def skip(self, seconds: float) -> list[AnyEvent]:
        """Close the open segment, and advance the stream position over lost audio. Return the remaining events.

        Args:
            seconds: The duration of the lost audio, in seconds.
        """
        events = self.close()
        self._run_start_sample += round(seconds * SAMPLE_RATE)
        self.set_fingerprinter(self._fingerprinter)
        if seconds > self._options.dead_air_s:
            self._analyzer.dead_air.clear_interval()
        return events

    def replace_model(self, model: Model, options: Options) -> list[AnyEvent]:
        """Close the open segment and return the remaining events, then continue with `model` and `options`."""
        events = self.close()
        self.model = model
        self._options = options
        self._begin_run()
        return events

    def get_drafts(self) -> list[Segment]:
        """Return the current state of the segments that are not final yet. They have no `seq`."""
        drafts = self._analyzer.segmenter.get_drafts()
        for draft in drafts:
            self._offset_times(draft).source = self._source
        return drafts

    def _offset_times(self, event: AudioEvent) -> AudioEvent:
        run_start_s = self._run_start_sample / SAMPLE_RATE
        event.start = round(event.start + run_start_s, 3)
        if isinstance(event, Change):
            event.at = round(event.at + run_start_s, 3)
        else:
            event.end = round(event.end + run_start_s, 3)
        return event

    def _set_envelope(self, event: AnyEvent) -> AnyEvent:
        self._sequence_numbers[event.type] += 1
        event.source = self._source
        event.seq = self._sequence_numbers[event.type]
        event.time = time.time()
        return event


def _group_into_batches(
    streams: Sequence[tuple[Labeler, Sequence[Floats]]], pending: dict[int, Floats]
) -> Iterator[list[int]]:
    """Yield the indexes of streams with the same model and pending length, in batches of at most BATCH_S seconds."""
    groups = defaultdict(list)
    for index, seconds in pending.items():
        groups[streams[index][0].model, min(len(seconds), BATCH_S)].append(index)
    for (_, length_s), indexes in groups.items():
        batch_size = BATCH_S // length_s
        yield from (indexes[start : start + batch_size] for start in range(0, len(indexes), batch_size))


def push_labelers(streams: Sequence[tuple[Labeler, Sequence[Floats]]]) -> list[list[AnyEvent]]:
    """Run `push_mono` on several distinct labelers in batches, which is faster. Return each labeler's events."""
    events: list[list[AnyEvent]] = [[] for _ in streams]
    pending = {index: labeler._chunker.push(blocks) for index, (labeler, blocks) in enumerate(streams) if blocks}
    while pending := {index: seconds for index, seconds in pending.items() if len(seconds)}:
        for indexes in _group_into_batches(streams, pending):
            labelers = [streams[index][0] for index in indexes]
            batch = [
                (labeler._analyzer, pending[index][:BATCH_S], labeler._title)
                for index, labeler in zip(indexes, labelers, strict=True)
            ]
            for index, labeler, new_events in zip(indexes, labelers, push_analyzers(batch), strict=True):
                events[index] += [labeler._set_envelope(labeler._offset_times(event)) for event in new_events]
        pending = {index: seconds[BATCH_S:] for index, seconds in pending.items()}
    for labeler, _ in streams:
        labeler._collect_vectors()
    return events
