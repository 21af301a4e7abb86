"""Runs the teacher FCN: the fully convolutional network of Choi and others, as trained by Won and others (2020)."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from recipe.effects import compute_rms
from streamgenre.arrays import Floats
from streamgenre.dsp.spectrum import FRAME_SAMPLES

HOP_SAMPLES = 256
FRAME_COUNT = 1600
"""25.6 s. The pooling layers discard the later frames of the 29 s on which it was trained."""
POOL_SHAPES = ((2, 4), (2, 4), (2, 4), (3, 5), (4, 4))
"""(bands, frames) after each convolution."""
INPUT_RMS = 0.12
BATCH_NORM_EPSILON = 1e-5


class Fcn:
    """Predicts the same 50 tags as musicnn."""

    def __init__(self, path: Path) -> None:
        self._weights = torch.load(path, weights_only=True, map_location="cpu")
        self._convolutions = []
        for number in range(1, len(POOL_SHAPES) + 1):
            scale, shift = self._fold_batch_norm(f"layer{number}.bn")
            weight, bias = (self._weights[f"layer{number}.conv.{name}"] for name in ("weight", "bias"))
            weight = (weight * scale[:, None, None, None]).clone(memory_format=torch.channels_last)
            self._convolutions.append((weight, bias * scale + shift))

    def _fold_batch_norm(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that the layer `name` applies."""
        scale = self._weights[f"{name}.weight"] / (self._weights[f"{name}.running_var"] + BATCH_NORM_EPSILON).sqrt()
        return scale, self._weights[f"{name}.bias"] - self._weights[f"{name}.running_mean"] * scale

    def _compute_input(self, samples: Floats) -> Tensor:
        """Return (1, 1, bands, FRAME_COUNT)."""
        frames = torch.from_numpy(samples * (INPUT_RMS / compute_rms(samples))).unfold(0, FRAME_SAMPLES, HOP_SAMPLES)
        power = torch.fft.rfft(frames[:FRAME_COUNT] * self._weights["spec.spectrogram.window"]).abs().square()
        level_db = 10 * (power @ self._weights["spec.mel_scale.fb"]).clamp(min=1e-10).log10()
        scale, shift = self._fold_batch_norm("spec_bn")
        return (level_db * scale + shift).T[None, None].clone(memory_format=torch.channels_last)

    def __call__(self, samples: Floats) -> Floats:
        """Return the tags' logits for the first FRAME_COUNT frames of `samples`."""
        planes = self._compute_input(samples)
        for (weight, bias), pool_shape in zip(self._convolutions, POOL_SHAPES, strict=True):
            # A bias and a ReLU commute with max pooling, and are cheaper after it.
            pooled = functional.max_pool2d(functional.conv2d(planes, weight, padding=1), pool_shape)
            planes = (pooled + bias[:, None, None]).relu()
        return functional.linear(planes.flatten(), self._weights["dense.weight"], self._weights["dense.bias"]).numpy()
