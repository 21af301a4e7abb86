"""The tagger's stem: musicnn's first layer, which is 90% of its cost, as a fast ONNX graph.

Only the live filters are kept, quantised to 8 bits. A convolution over one channel underuses SIMD registers, so each
filter is replicated at a block of neighbouring offsets, with the block's input as channels. Each patch is first
normalised to the reference level, which makes the output gain-invariant.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from recipe.mel import BAND_COUNT
from recipe.musicnn import PATCH_FRAMES, REFERENCE_AMPLITUDE, ConvLayer, Musicnn, to_reference_power

BLOCK_FRAMES = 16
BLOCK_BANDS = 48
INPUT_SCALE, INPUT_ZERO_POINT = 3 / 255, 96
"""musicnn's scaled input ranges from -1.13 to about 1.8."""
MAX_QUANTISED_WEIGHT = 63
"""Without VNNI, x86 processors overflow on full 8-bit weights."""
OPSET_VERSION, IR_VERSION = 18, 8
STEM_INPUT_NAME, STEM_OUTPUT_NAME = "mel", "front"


class _GraphBuilder:
    """Collects the nodes and initializers of an ONNX graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def _resolve_input(self, value: object) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def add_node(self, operator: str, *inputs: object, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output's name. Each input is a tensor's name or a constant."""
        output = output or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._resolve_input, inputs)), [output], **attributes))
        return output


class _QuantisedFilters(NamedTuple):
    """The filters of one kernel shape as integers, each times its scale's sign so that pooling is a max."""

    weights: Tensor
    """(filters, frames, bands)"""
    accumulator_scale: Tensor
    """The real value of one unit of each filter's integer sum."""
    output_offset: Tensor
    """The real response that an output of 0 represents."""
    output_scale: Tensor

    @classmethod
    def from_layer(cls, layer: ConvLayer, calibration_inputs: Tensor) -> "_QuantisedFilters":
        signed = layer.weight[:, 0] * layer.scale.sign()[..., None]
        weight_scale = signed.abs().amax((1, 2)) / MAX_QUANTISED_WEIGHT
        # Rounding the cumulative sum preserves each filter's total, and so its response to the overall level.
        totals = (signed / weight_scale[:, None, None]).flatten(1).cumsum(1).round()
        weights = totals.diff(prepend=torch.zeros(len(totals), 1)).view_as(signed)
        batches = calibration_inputs.split(16)
        responses = torch.cat([layer.compute_max_responses(batch, torch.float32) for batch in batches])
        minimum, maximum = responses.amin((0, 2)), responses.amax((0, 2))
        return cls(weights, weight_scale * INPUT_SCALE, minimum, 1.1 * (maximum - minimum) / 255)


def _add_convolution(
    graph: _GraphBuilder, blocks: str, filters: _QuantisedFilters, kernels: list[Tensor], pool_shape: list[int]
) -> str:
    """Convolve channels-last `blocks` and max-pool them, giving (..., filters, offsets).

    `kernels` holds a (filters, height, width, channels) tensor for each offset.
    """
    weights = torch.stack(kernels, 1).flatten(0, 1).permute(0, 3, 1, 2).to(torch.int8).contiguous()
    scales = (filters.accumulator_scale / filters.output_scale).repeat_interleave(len(kernels))
    bias = (-filters.output_offset / filters.accumulator_scale).round().to(torch.int32).repeat_interleave(len(kernels))
    planes = graph.add_node("Transpose", blocks, perm=[0, 3, 1, 2])
    zero_points = np.zeros(len(scales), np.int8)
    operands = (1.0, np.uint8(INPUT_ZERO_POINT), weights, scales, zero_points, 1.0, np.uint8(0), bias)
    pooled = graph.add_node("MaxPool", graph.add_node("QLinearConv", planes, *operands), kernel_shape=pool_shape)
    channels_last = graph.add_node("Transpose", pooled, perm=[0, 2, 3, 1])
    return graph.add_node("Reshape", channels_last, [-1, len(filters.weights), len(kernels)])


def _add_padding(graph: _GraphBuilder, frames: str, before_count: int, after_count: int) -> str:
    return graph.add_node("Pad", frames, [before_count, 0, after_count, 0], np.uint8(INPUT_ZERO_POINT))


def _add_timbral_filters(graph: _GraphBuilder, frames: str, filters: _QuantisedFilters) -> str:
    """Convolve over the bands in overlapping blocks, or in one block for a wide filter."""
    _, length, width = filters.weights.shape
    block_width = BLOCK_BANDS if width < BLOCK_BANDS else BAND_COUNT
    max_offset = block_width - width
    starts = [min(start, BAND_COUNT - block_width) for start in range(0, BAND_COUNT - width + 1, max_offset + 1)]
    padded = _add_padding(graph, frames, length // 2, length // 2)
    slices = [graph.add_node("Slice", padded, [start], [start + block_width], [1]) for start in starts]
    blocks = graph.add_node("Reshape", graph.add_node("Concat", *slices, axis=1), [1, -1, len(starts), block_width])
    kernels = [
        functional.pad(filters.weights, (offset, max_offset - offset))[:, :, None] for offset in range(max_offset + 1)
    ]
    responses = _add_convolution(graph, blocks, filters, kernels, [1, len(starts)])
    return graph.add_node("Transpose", graph.add_node("ReduceMax", responses, [2], keepdims=0))


def _add_temporal_filters(graph: _GraphBuilder, frames: str, filters: _QuantisedFilters) -> str:
    """Convolve over time in blocks of BLOCK_FRAMES."""
    filter_count, length, _ = filters.weights.shape
    before_count = (length - 1) // 2
    bands = graph.add_node("Transpose", _add_padding(graph, frames, before_count, length - before_count))
    blocks = graph.add_node("Reshape", bands, [1, BAND_COUNT, -1, BLOCK_FRAMES])
    kernels = [
        functional.pad(filters.weights[..., 0], (offset, BLOCK_FRAMES - offset)).view(filter_count, 1, -1, BLOCK_FRAMES)
        for offset in range(BLOCK_FRAMES)
    ]
    responses = _add_convolution(graph, blocks, filters, kernels, [BAND_COUNT, 1])
    responses = graph.add_node("Transpose", responses, perm=[1, 0, 2])
    return graph.add_node("Reshape", responses, [filter_count, PATCH_FRAMES])


def _add_input_scaling(graph: _GraphBuilder, musicnn: Musicnn) -> str:
    """Normalise the level, apply `Musicnn.scale_input`, and quantise."""
    amplitude = graph.add_node("Add", graph.add_node("ReduceMean", graph.add_node("Sqrt", STEM_INPUT_NAME)), 1e-9)
    gain = graph.add_node("Div", 1e4 * REFERENCE_AMPLITUDE**2, graph.add_node("Mul", amplitude, amplitude))
    logs = graph.add_node("Log", graph.add_node("Add", graph.add_node("Mul", STEM_INPUT_NAME, gain), 1.0))
    scaled = graph.add_node("Mul", logs, float(musicnn.input_scale) / np.log(10))
    shifted = graph.add_node("Add", scaled, float(musicnn.input_shift))
    return graph.add_node("QuantizeLinear", shifted, INPUT_SCALE, np.uint8(INPUT_ZERO_POINT))


def build_stem_graph(musicnn: Musicnn, calibration_patches: Tensor) -> onnx.ModelProto:
    """Return a graph from mel power, (PATCH_FRAMES, BAND_COUNT), to (1, live filters, PATCH_FRAMES).

    `calibration_patches` holds mel amplitudes, which set each filter's quantisation range.
    """
    graph, layers = _GraphBuilder(), musicnn.stem_layers
    frames = _add_input_scaling(graph, musicnn)
    calibration_inputs = musicnn.scale_input(to_reference_power(calibration_patches))
    filter_groups = [_QuantisedFilters.from_layer(layer, calibration_inputs) for layer in layers]
    max_responses = [
        (_add_temporal_filters if filters.weights.shape[2] == 1 else _add_timbral_filters)(graph, frames, filters)
        for filters in filter_groups
    ]
    scale = torch.cat([layer.scale for layer in layers])
    shift = torch.cat([layer.shift for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    output_scale = torch.cat([filters.output_scale for filters in filter_groups])[:, None] * scale.sign()
    offset = torch.cat([filters.output_offset for filters in filter_groups])[:, None] * scale.sign() + bias[:, None]
    responses = graph.add_node("Cast", graph.add_node("Concat", *max_responses, axis=0), to=onnx.TensorProto.FLOAT)
    responses = graph.add_node("Add", graph.add_node("Mul", responses, output_scale), offset)
    scaled = graph.add_node("Mul", graph.add_node("Relu", responses), scale)
    graph.add_node("Add", scaled, shift[None], output=STEM_OUTPUT_NAME)
    input_info = helper.make_tensor_value_info(STEM_INPUT_NAME, onnx.TensorProto.FLOAT, [PATCH_FRAMES, BAND_COUNT])
    output_info = helper.make_tensor_value_info(STEM_OUTPUT_NAME, onnx.TensorProto.FLOAT, [1, len(bias), PATCH_FRAMES])
    return helper.make_model(
        helper.make_graph(graph.nodes, STEM_OUTPUT_NAME, [input_info], [output_info], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
    )
