"""Runs the teacher musicnn, fast enough to compute new targets for every training batch.

Weight decay left 90% of its first-layer filters at zero. Skipping them gives the same outputs at a sixth of the cost.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from recipe.mel import BAND_COUNT, TRAINING_DTYPE

MAX_DEAD_WEIGHT = 1e-4
"""A filter is dead, with a constant output, if none of its weights exceeds this in magnitude."""
PATCH_FRAMES = 192
REFERENCE_AMPLITUDE = 0.2
"""The mean mel amplitude of a typically mastered recording."""


def to_reference_power(mel: Tensor) -> Tensor:
    """Convert mel amplitudes, (..., frames, bands), to mel power at the reference level."""
    return (mel * (REFERENCE_AMPLITUDE / (mel.mean((-2, -1), keepdim=True) + 1e-9))).square()


class MusicnnOutput(NamedTuple):
    """musicnn's outputs for a batch of patches."""

    tags: Tensor
    """(patches, 50) probabilities."""
    embedding: Tensor
    """(patches, 200)"""
    feature_maps: Tensor
    """(patches, channels, frames): the activations before pooling."""


class ConvLayer:
    """A convolution, a ReLU, and a scale and shift for each filter. Only the live filters' parameters are kept."""

    def __init__(self, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> None:
        scale, shift = scale.flatten(), shift.flatten()
        self.is_live = weight.flatten(1).abs().amax(1) > MAX_DEAD_WEIGHT
        self.constant_output = bias.relu() * scale + shift
        """Each filter's output if it is dead."""
        self.weight, self.bias = weight[self.is_live], bias[self.is_live]
        self.scale, self.shift = scale[self.is_live, None], shift[self.is_live, None]

    def compute_max_responses(self, mel: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each live filter's maximum signed response over the bands, from one matrix product."""
        filter_count, _, frame_count, band_count = self.weight.shape
        padded = functional.pad(mel, (0, 0, (frame_count - 1) // 2, frame_count // 2)).to(dtype)
        if band_count == 1:
            matrix = _build_toeplitz_matrix(self, 2, padded.shape[1], dtype)
            responses = padded.permute(2, 0, 1).flatten(0, 1) @ matrix
            return responses.view(BAND_COUNT, len(mel), -1, filter_count).amax(0).mT
        matrix = _build_toeplitz_matrix(self, 3, BAND_COUNT, dtype)
        responses = matrix.T @ padded.unfold(1, frame_count, 1).mT.flatten(2).flatten(0, 1).T
        return responses.view(-1, filter_count, *mel.shape[:2]).amax(0).transpose(0, 1)

    def convolve_spectrogram(self, mel: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the live filters' outputs, max-pooled over the bands."""
        responses = self.compute_max_responses(mel, dtype)
        return (responses * self.scale.sign() + self.bias[:, None]).relu() * self.scale + self.shift

    def convolve_channels(self, channels: Tensor, input_mask: Tensor | slice = slice(None)) -> Tensor:
        """Return the outputs of all filters. `channels` holds only the input channels that `input_mask` selects."""
        responses = functional.conv1d(channels, self.weight[:, input_mask], self.bias, padding="same")
        outputs = self.constant_output[:, None].repeat(len(channels), 1, channels.shape[2])
        outputs[:, self.is_live] = responses.relu() * self.scale + self.shift
        return outputs


@cache
def _build_toeplitz_matrix(layer: ConvLayer, axis: int, length: int, dtype: torch.dtype) -> Tensor:
    """Return a column for each filter at each offset along `axis`, times its scale's sign so that pooling is a max."""
    signed = (layer.weight * layer.scale.sign()[..., None, None]).movedim(axis, -1)
    max_offset = length - signed.shape[-1]
    shifted = [functional.pad(signed, (offset, max_offset - offset)).flatten(1) for offset in range(max_offset + 1)]
    return torch.cat(shifted).to(dtype).T


class Musicnn:
    """The variant of musicnn with the Million Song Dataset's tags."""

    def __init__(self, directory: Path) -> None:
        self.labels = (directory / "musicnn-msd.txt").read_text().splitlines()
        nodes = onnx.load(directory / "musicnn-msd.onnx").graph.node
        constants = [numpy_helper.to_array(node.attribute[0].t) for node in nodes if node.op_type == "Constant"]
        weights = [torch.tensor(constant) for constant in constants if constant.dtype == "float32"]
        self.input_scale, self.input_shift = (weight.squeeze() for weight in weights[:2])
        self.dense_parameters = weights[34:]
        layers = [ConvLayer(*weights[start : start + 4]) for start in range(2, 34, 4)]
        self.stem_layers, self.middle_layers = layers[:5], layers[5:]
        self.is_live_stem_filter = torch.cat([layer.is_live for layer in self.stem_layers])
        self.constant_outputs = torch.cat([layer.constant_output for layer in layers])
        middle_filter_count = len(self.constant_outputs) - len(self.is_live_stem_filter)
        self.is_computed_channel = functional.pad(self.is_live_stem_filter, (0, middle_filter_count), value=True)
        """Marks the channels in `feature_maps`: all but the dead stem filters."""

    def scale_input(self, power: Tensor) -> Tensor:
        """Convert mel power to the network's input."""
        return torch.log10(1 + 1e4 * power) * self.input_scale + self.input_shift

    def run_at_reference_level(self, mel: Tensor) -> MusicnnOutput:
        """Run on mel amplitudes, (..., frames, bands). The encoder is gain-invariant, so its targets must be too."""
        return self(to_reference_power(mel).reshape(-1, PATCH_FRAMES, BAND_COUNT), TRAINING_DTYPE)

    @torch.no_grad()
    def __call__(self, power: Tensor, dtype: torch.dtype = torch.float32) -> MusicnnOutput:
        """Run on mel power, (patches, about 3 s of frames, bands)."""
        mel = self.scale_input(power)
        stem_output = torch.cat([layer.convolve_spectrogram(mel, dtype) for layer in self.stem_layers], 1)
        middle_outputs = [self.middle_layers[0].convolve_channels(stem_output, self.is_live_stem_filter)]
        for layer in self.middle_layers[1:]:
            middle_outputs.append(layer.convolve_channels(middle_outputs[-1]) + middle_outputs[-1])
        feature_maps = torch.cat([stem_output, *middle_outputs], 1)
        pooled = self.constant_outputs[:, None].repeat(len(mel), 1, 2)
        pooled[:, self.is_computed_channel] = torch.stack([feature_maps.amax(2), feature_maps.mean(2)], 2)
        scale, shift, weight, bias, next_scale, next_shift, tag_weight, tag_bias = self.dense_parameters
        embedding = ((pooled.flatten(1) * scale + shift) @ weight + bias).relu() * next_scale + next_shift
        return MusicnnOutput((embedding @ tag_weight + tag_bias).sigmoid(), embedding, feature_maps)
