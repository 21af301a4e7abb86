"""Runs the two ONNX networks: the streaming encoder and the tagger.

The tagger is expensive, so it runs only on some 3 s patches of a segment. The encoder runs on every second, and a
linear map of its features estimates the tagger's embedding. A patch is stored as the residual of that estimate. The
embedding of an interval is the estimate over all its seconds plus the mean residual of its patches, if it has any.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.spectrum import FrontEnd

PATCH_S = 3
DEFAULT_LATE_INTERVAL_S = 12
MEL_BLOCK_COUNT = 4


def create_onnx_session(graph: bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # For a program that imported it before the variable was set.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@dataclass(frozen=True, eq=False)
class Encoder:
    """An ONNX graph whose first input is a magnitude spectrogram and whose first output is the features.

    The other inputs are its recurrent state, initially zeros, and the other outputs are the next state.
    """

    onnx: bytes
    width: int
    front_end: FrontEnd

    @cached_property
    def session(self) -> Any:
        return create_onnx_session(self.onnx)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.onnx, self.width, self.front_end)

    @cached_property
    def _inputs(self) -> list[Any]:
        return list(self.session.get_inputs())

    @cached_property
    def supports_batching(self) -> bool:
        """Whether the graph's batch axis accepts more than one stream."""
        return bool(self._inputs[0].shape[0] != 1)

    def create_initial_state(self) -> list[Floats]:
        return [np.zeros([1, *graph_input.shape[1:]], np.float32) for graph_input in self._inputs[1:]]

    def encode_spectra(self, magnitude: Floats, states: Sequence[list[Floats]]) -> Floats:
        """Map (streams, seconds, frames, bins) to (streams, seconds, width), and update `states` in place."""
        stream_count, second_count, _, bin_count = magnitude.shape
        inputs = [magnitude.reshape(stream_count, -1, bin_count), *map(np.concatenate, zip(*states, strict=True))]
        features, *next_state = self.session.run(
            None, {graph_input.name: value for graph_input, value in zip(self._inputs, inputs, strict=True)}
        )
        for stream_index, state in enumerate(states):
            for tensor, next_tensor in zip(state, next_state, strict=True):
                tensor[0] = next_tensor[stream_index]
        return np.asarray(features).reshape(stream_count, second_count, -1)


@dataclass(frozen=True, eq=False)
class Tagger:
    """An ONNX graph from a (frames, bands) patch of mel power to an embedding, and a linear estimator of that."""

    onnx: bytes
    front_end: FrontEnd
    mel: Floats
    """(bins, bands)"""
    estimate_weights: Floats
    """(encoder width, tagger width)"""
    estimate_bias: Floats
    late_interval_s: int = DEFAULT_LATE_INTERVAL_S
    """The interval between patches in a long segment, whose mean a further patch barely changes."""

    @property
    def width(self) -> int:
        return len(self.estimate_bias)

    @cached_property
    def session(self) -> Any:
        return create_onnx_session(self.onnx)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tagger, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _mel_blocks(self) -> list[tuple[slice, Floats]]:
        blocks = []
        for block in np.array_split(self.mel, min(MEL_BLOCK_COUNT, self.mel.shape[1]), axis=1):
            nonzero_bins = np.flatnonzero(block.any(axis=1))
            bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
            blocks.append((bins, block[bins].copy()))
        return blocks

    def compute_mel_power(self, magnitude: Floats) -> Floats:
        """Convert one second's (frames, bins) magnitudes to (frames, bands) mel power.

        The filter bank is sparse, and block-wise products skip most of its zeros. They are also too small to start
        OpenBLAS's threads, if those are enabled, which would cost far more than the product.
        """
        power = np.square(magnitude)
        return np.concatenate([power[:, bins] @ block for bins, block in self._mel_blocks], axis=1)

    def estimate_embedding(self, encoded: Floats) -> Floats:
        return encoded @ self.estimate_weights + self.estimate_bias

    def embed_patch(self, mel_power: Floats) -> Floats:
        return np.asarray(self.session.run(None, {"mel": mel_power})[0]).ravel()


class PatchBuffer:
    """Buffers the tagger's input for the last PATCH_S seconds of one stream."""

    def __init__(self, tagger: Tagger) -> None:
        self._tagger = tagger
        self._spectra: list[Floats] = []
        """Each second's magnitudes, which `end_batch` converts to the smaller mel power."""
        self._encoded: list[Floats] = []

    def push(self, magnitude: Floats, encoded: Floats, audible: bool) -> None:
        """Add one second's spectra and encoder features. A silent second clears the buffer."""
        self._spectra = [*self._spectra[1 - PATCH_S :], magnitude] if audible else []
        self._encoded = [*self._encoded[1 - PATCH_S :], encoded] if audible else []

    def _to_mel_power(self, spectra: Floats) -> Floats:
        return self._tagger.compute_mel_power(spectra) if spectra.shape[1] == len(self._tagger.mel) else spectra

    def run_tagger(self) -> Floats | None:
        """Return the residual of the estimate for the last PATCH_S seconds, or None if fewer are buffered."""
        if len(self._spectra) < PATCH_S:
            return None
        embedding = self._tagger.embed_patch(np.concatenate([self._to_mel_power(spectra) for spectra in self._spectra]))
        return embedding - self._tagger.estimate_embedding(sum(self._encoded[1:], self._encoded[0]) / PATCH_S)

    def end_batch(self) -> None:
        """Release the references to the batch's spectrogram."""
        self._spectra = [self._to_mel_power(spectra) for spectra in self._spectra[1 - PATCH_S :]]
