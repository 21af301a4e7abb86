"""Assembles decoded frames into mono blocks."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.resampling import Channels, MonoResampler, to_float
from streamgenre.sources.base import StallMonitor


def _extract_channels(frame: av.AudioFrame) -> Channels:
    if frame.format.name == "fltp":  # Most codecs output this format, which needs no copy.
        planes: tuple[Any, ...] = frame.planes
        return [np.frombuffer(plane, np.float32, frame.samples) for plane in planes]
    samples = frame.to_ndarray()
    return to_float(samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T)


class BlockAssembler:
    """Converts FFmpeg frames of any format to mono blocks at SAMPLE_RATE, and reports progress to `monitor`."""

    def __init__(self, monitor: StallMonitor, low_memory: bool) -> None:
        self._monitor = monitor
        self.low_memory = low_memory
        self._resampler = MonoResampler()
        self._fifo = av.AudioFifo()
        """Concatenates frames, since converting each to an array would add a quarter to the decoding time."""

    def add_frames(self, frames: Sequence[av.AudioFrame]) -> list[Floats]:
        if not frames:
            return []
        blocks = []
        previous_sample_count = self._fifo.samples
        for frame in frames:
            frame.pts = None
            try:
                self._fifo.write(frame)
            except ValueError:  # The rate, layout or sample format has changed.
                self._monitor.decoded_s += (self._fifo.samples - previous_sample_count) / self._fifo.sample_rate
                blocks += self._drain_fifo() + self.add_frame_slice(frame, slice(None))
                previous_sample_count = 0
        rate = frames[-1].sample_rate
        self._monitor.decoded_s += (self._fifo.samples - previous_sample_count) / rate
        while self._fifo.samples >= max(self._resampler.missing_sample_count, 1):
            # Reading exactly what completes a block saves a concatenation, but leaves the rest in the FIFO's memory.
            blocks += self._drain_fifo(0 if self.low_memory else self._resampler.missing_sample_count)
        self._monitor.missing_s = (self._resampler.missing_sample_count - self._fifo.samples) / rate
        self._monitor.reset_timeout()
        return blocks

    def add_frame_slice(self, frame: av.AudioFrame, sample_slice: slice) -> list[Floats]:
        channels = [channel[sample_slice] for channel in _extract_channels(frame)]
        self._monitor.decoded_s += len(channels[0]) / frame.sample_rate
        return self._drain_fifo() + self._resampler.push(channels, frame.sample_rate)

    def flush(self) -> list[Floats]:
        return self._drain_fifo() + self._resampler.flush()

    def _drain_fifo(self, sample_count: int = 0) -> list[Floats]:
        """Move `sample_count` samples from the FIFO to the resampler. With 0, move them all and free its memory."""
        frame = self._fifo.read(sample_count)
        if not sample_count:
            self._fifo = av.AudioFifo()
        return self._resampler.push(_extract_channels(frame), frame.sample_rate) if frame else []
