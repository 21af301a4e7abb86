"""Splits the encoder's ONNX graph into a trunk, which is slow to train, and a head, which is trained on its output."""

import io
import warnings
from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.utils import Extractor
from torch import nn

from recipe.encoder.export import ENCODER_WIDTH
from recipe.encoder.network import BLOCK_WIDTH
from recipe.tagger.stem import OPSET_VERSION
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.networks import Encoder
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer

TRUNK_WIDTH = ENCODER_WIDTH + 2 * BLOCK_WIDTH
"""The trunk outputs the distilled features, followed by the pooled activations that they are computed from."""
_POOLED_NAME = "/encoder/norm/LayerNormalization_output_0"
_TRUNK_OUTPUT_NAME = "trunk_output"
_HEAD_PREFIX = "head/"


def _describe_trunk_output() -> onnx.ValueInfoProto:
    shape = ["streams", "seconds", TRUNK_WIDTH]
    return helper.make_tensor_value_info(_TRUNK_OUTPUT_NAME, onnx.TensorProto.FLOAT, shape)


def extract_trunk(encoder: Encoder) -> Encoder:
    """Return the trunk of a newly distilled `encoder`, or of one to which a head was attached."""
    model = onnx.load_from_string(encoder.onnx)
    graph = model.graph
    features, *states = (output.name for output in graph.output)
    if not features.startswith(_HEAD_PREFIX):
        graph.node.append(helper.make_node("Concat", [features, _POOLED_NAME], [_TRUNK_OUTPUT_NAME], axis=2))
    graph.value_info.append(_describe_trunk_output())
    trunk = Extractor(model).extract_model([value.name for value in graph.input], [_TRUNK_OUTPUT_NAME, *states])
    del trunk.graph.value_info[:]
    return replace(encoder, onnx=trunk.SerializeToString(), width=TRUNK_WIDTH)


def run_trunk(trunk: Encoder, samples: Floats) -> Floats:
    """Return (seconds, TRUNK_WIDTH) in float16, for a whole number of seconds of audio."""
    magnitude = Framer(FRAME_SAMPLES).push(samples.astype(np.float32).reshape(-1, SAMPLE_RATE)).magnitude
    return trunk.encode_spectra(magnitude[None], [trunk.create_initial_state()])[0].astype(np.float16)


def attach_head(trunk: Encoder, head: nn.Module) -> Encoder:
    """Return the encoder that applies `head`, from TRUNK_WIDTH to ENCODER_WIDTH, to each second's trunk output."""
    axes = {0: "streams", 1: "seconds"}
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as buffer:
        torch.onnx.export(
            head.eval(),
            (torch.zeros(1, 1, TRUNK_WIDTH),),
            buffer,
            input_names=["input"],
            output_names=["features"],
            dynamic_axes={"input": axes, "features": axes},
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
        head_model = onnx.compose.add_prefix(onnx.load_from_string(buffer.getvalue()), _HEAD_PREFIX)
    model = onnx.compose.merge_models(
        onnx.load_from_string(trunk.onnx), head_model, [(_TRUNK_OUTPUT_NAME, f"{_HEAD_PREFIX}input")]
    )
    model.graph.output.insert(0, model.graph.output.pop())  # The features must be the first output.
    return replace(trunk, onnx=model.SerializeToString(), width=ENCODER_WIDTH)
