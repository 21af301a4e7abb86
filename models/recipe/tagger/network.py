"""The tagger's body: musicnn's layers after the stem, as trainable modules that start from its weights.

The names of submodules, parameters and buffers appear in checkpoints and in the ONNX graph.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe.genres import LABELS
from recipe.musicnn import ConvLayer, Musicnn


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Create a layer from `weight`, which is (inputs, outputs)."""
    layer = nn.Linear(*weight.shape)
    layer.weight.data = weight.T.clone()
    layer.bias.data = bias.clone()
    return layer


class _MiddleLayer(nn.Module):
    """A trainable `ConvLayer.convolve_channels`."""

    scale: Tensor
    shift: Tensor
    dead_outputs: Tensor
    """(filters, 1): each dead filter's constant output, and 0 for a live filter."""
    scatter_matrix: Tensor
    """(filters, live filters): a one-hot matrix that scatters the live filters' outputs."""

    def __init__(self, layer: ConvLayer, input_mask: Tensor | slice = slice(None)) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight[:, input_mask])
        self.bias = nn.Parameter(layer.bias.clone())
        self.register_buffer("scale", layer.scale)
        self.register_buffer("shift", layer.shift)
        self.register_buffer("dead_outputs", torch.where(layer.is_live, 0, layer.constant_output)[:, None])
        self.register_buffer("scatter_matrix", torch.eye(len(layer.is_live))[:, layer.is_live])

    def forward(self, channels: Tensor) -> Tensor:
        response = functional.conv1d(channels, self.weight, self.bias, padding=3)
        return self.scatter_matrix @ (response.relu() * self.scale + self.shift) + self.dead_outputs


class TaggerBody(nn.Module):
    """Maps the stem's output, (patches, filters, frames), to an embedding. It has heads for tags and genres."""

    scale: Tensor
    shift: Tensor
    next_scale: Tensor
    next_shift: Tensor

    def __init__(self, musicnn: Musicnn) -> None:
        super().__init__()
        first_layer, *later_layers = musicnn.middle_layers
        self.middle = nn.ModuleList(
            [_MiddleLayer(first_layer, musicnn.is_live_stem_filter), *map(_MiddleLayer, later_layers)]
        )
        scale, shift, weight, bias, next_scale, next_shift, tag_weight, tag_bias = musicnn.dense_parameters
        # Pooling gives a maximum and a mean for each channel. Those of the dead filters are folded into the bias.
        constants = musicnn.constant_outputs.repeat_interleave(2)
        is_computed = musicnn.is_computed_channel.repeat_interleave(2)
        folded_bias = bias + (constants * scale[0] + shift[0])[~is_computed] @ weight[~is_computed]
        self.register_buffer("scale", scale[0, is_computed])
        self.register_buffer("shift", shift[0, is_computed])
        self.dense = _create_linear(weight[is_computed], folded_bias)
        self.register_buffer("next_scale", next_scale[0])
        self.register_buffer("next_shift", next_shift[0])
        self.tags = _create_linear(tag_weight, tag_bias)
        self.yamnet = _create_linear(torch.zeros(len(tag_weight), len(LABELS)), torch.zeros(len(LABELS)))

    def forward(self, stem_output: Tensor) -> Tensor:
        outputs = [stem_output, self.middle[0](stem_output)]
        for layer in self.middle[1:]:
            outputs.append(layer(outputs[-1]) + outputs[-1])
        feature_maps = torch.cat(outputs, 1)
        pooled = torch.stack([feature_maps.amax(2), feature_maps.mean(2)], 2).flatten(1)
        return self.dense(pooled * self.scale + self.shift).relu() * self.next_scale + self.next_shift
