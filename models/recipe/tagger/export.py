"""Fits the tagger's output layer, and merges its stem and its body into one ONNX graph.

The output features are linear in the embedding: the logits of the 50 tags of musicnn and the FCN, YAMNet's score for
each genre, and the principal components of the residual.
"""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn

from recipe.tagger.network import TaggerBody
from recipe.tagger.stem import OPSET_VERSION, STEM_OUTPUT_NAME
from streamgenre.arrays import Floats

COMPONENT_COUNT = 22
BODY_INPUT_NAME = "stem_output"


@torch.no_grad()
def fit_output_layer(body: TaggerBody, embeddings: Floats) -> nn.Linear:
    """Fit the layer to `embeddings`, which has the mean embedding of each example."""
    mean = embeddings.mean(axis=0)
    centred = embeddings - mean
    heads = torch.cat([body.tags.weight, body.yamnet.weight]).double().numpy()
    residual_projection = np.eye(len(mean)) - heads.T @ np.linalg.lstsq(centred @ heads.T, centred)[0]
    axes = np.linalg.svd(centred @ residual_projection, full_matrices=False)[2][:COMPONENT_COUNT]
    components = residual_projection @ axes.T
    components /= (centred @ components[:, 0]).std()
    layer = nn.Linear(len(mean), len(heads) + COMPONENT_COUNT)
    layer.weight.data = torch.tensor(np.r_[heads, components.T]).float()
    layer.bias.data = torch.cat([body.tags.bias, body.yamnet.bias, torch.tensor(-mean @ components).float()])
    return layer


def export_tagger(stem_graph: onnx.ModelProto, body: TaggerBody, output_layer: nn.Linear) -> bytes:
    module = nn.Sequential(body, output_layer).eval()
    example_input = torch.zeros([axis.dim_value for axis in stem_graph.graph.output[0].type.tensor_type.shape.dim])
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as buffer:
        torch.onnx.export(
            module,
            (example_input,),
            buffer,
            input_names=[BODY_INPUT_NAME],
            output_names=["features"],
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
        body_graph = onnx.load_from_string(buffer.getvalue())
    connections = [(STEM_OUTPUT_NAME, BODY_INPUT_NAME)]
    return onnx.compose.merge_models(stem_graph, body_graph, connections).SerializeToString()
