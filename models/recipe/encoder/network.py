"""The encoder: a causal network from mel amplitudes, 64 frames a second, to one vector a second.

A layer that needs earlier frames takes them as an input and returns the next ones, so that the exported network can
stream. Training starts every crop from zeros, as a stream does. The submodules' attribute names appear in checkpoints
and in the ONNX graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe.mel import BAND_COUNT, TRAINING_DTYPE

BLOCK_WIDTH = 256
HIDDEN_WIDTH = 512
STEPS_PER_S = 8
CONV_CONTEXT_FRAMES = 14
"""The earlier frames that the three 2-D convolutions need in total."""
DILATIONS = (1, 2, 4)
KINDS = ("music", "speech", "noise")


class StreamingState:
    """Supplies each layer's buffer of past frames, in call order, and collects the buffers for the next call."""

    def __init__(self, buffers: Sequence[Tensor] = ()) -> None:
        self._buffers = iter(buffers)
        self.next_buffers: list[Tensor] = []

    def prepend_context(self, frames: Tensor, frame_count: int) -> Tensor:
        """Prepend `frame_count` earlier frames to `frames`, whose second axis is time."""
        past = next(self._buffers, None)
        if past is None:
            past = frames.new_zeros(frames.shape[0], frame_count, *frames.shape[2:])
        frames = torch.cat([past, frames], 1)
        self.next_buffers.append(frames[:, -frame_count:])
        return frames


def normalise_frames(mel: Tensor, state: StreamingState) -> tuple[Tensor, Tensor]:
    """Return log-mel frames, each relative to its own level, and those levels relative to the last second's.

    Gain affects neither, and a compressor only the levels. A frame more than 20 dB below the last second's level is not
    amplified fully, which preserves pauses.
    """
    level = mel.mean(2).reshape(mel.shape[0], -1, 8)
    step = level.mean(2, keepdim=True)
    recent = state.prepend_context(torch.cat([step, torch.ones_like(step)], 2), STEPS_PER_S - 1)
    total = torch.stack([recent[:, lag : lag - STEPS_PER_S + 1 or None] for lag in range(STEPS_PER_S)]).sum(0)
    floor = 0.1 * total[..., :1] / total[..., 1:] + 1e-7
    gain = (1500 / (level * level + floor * floor)).reshape(mel.shape[0], -1, 1)
    return (torch.log(1 + mel * mel * gain) * 0.4 - 2)[..., None], 2 * torch.log(0.1 * level / floor + 0.1)


class Conv2dBlock(nn.Module):
    """A convolution over time and frequency that halves the bands; (batch, channels, time, bands) in and out."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, time_stride: int) -> None:
        super().__init__()
        padding = (0, (kernel_size - 1) // 2)
        self.convolution = nn.Conv2d(in_channels, out_channels, kernel_size, (time_stride, 2), padding)
        self.norm = nn.BatchNorm2d(out_channels) if in_channels > 1 else nn.Identity()

    def forward(self, planes: Tensor) -> Tensor:
        return functional.relu(self.norm(self.convolution(planes)), inplace=True)


class ResidualBlock(nn.Module):
    """A residual convolution over time with three dilated taps."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(BLOCK_WIDTH)
        self.taps = nn.Linear(3 * BLOCK_WIDTH, BLOCK_WIDTH)

    def forward(self, steps: Tensor, state: StreamingState) -> Tensor:
        dilation = self.dilation
        past = state.prepend_context(self.norm(steps), 2 * dilation)
        taps = torch.cat([past[:, : -2 * dilation], past[:, dilation:-dilation], past[:, 2 * dilation :]], 2)
        return steps + functional.gelu(self.taps(taps))


class EncoderNetwork(nn.Module):
    """2-D convolutions over the spectrogram, then residual blocks over time, pooled to one vector a second."""

    def __init__(self) -> None:
        super().__init__()
        self.planes = nn.Sequential(Conv2dBlock(1, 32, 6, 4), Conv2dBlock(32, 48, 3, 1), Conv2dBlock(48, 80, 3, 2))
        self.flatten = nn.Linear(80 * BAND_COUNT // 8, BLOCK_WIDTH)
        self.envelope = nn.Linear(8, BLOCK_WIDTH, bias=False)
        self.blocks = nn.ModuleList(map(ResidualBlock, DILATIONS))
        self.norm = nn.LayerNorm(2 * BLOCK_WIDTH)
        self.hidden = nn.Linear(2 * BLOCK_WIDTH, HIDDEN_WIDTH)

    def forward(self, mel: Tensor, state: StreamingState) -> Tensor:
        """Map (batch, seconds * 64, BAND_COUNT) to (batch, seconds, HIDDEN_WIDTH)."""
        frames, envelope = normalise_frames(mel, state)
        frames = state.prepend_context(frames, CONV_CONTEXT_FRAMES)
        steps = self.flatten(self.planes(frames.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2))
        steps = steps + self.envelope(envelope)
        for block in self.blocks:
            steps = block(steps, state)
        seconds = steps.reshape(steps.shape[0], -1, STEPS_PER_S, BLOCK_WIDTH)
        mean = sum(seconds.unbind(2)) / STEPS_PER_S  # ONNX Runtime's ReduceMean rounds differently for a single second.
        return functional.gelu(self.hidden(self.norm(torch.cat([mean, seconds.amax(2)], 2))))


class Student(nn.Module):
    """The encoder with a linear head for each target. Being linear, a head commutes with the texture window's mean."""

    def __init__(self, head_widths: dict[str, int]) -> None:
        super().__init__()
        self.encoder = EncoderNetwork()
        self.heads = nn.ModuleDict({name: nn.Linear(HIDDEN_WIDTH, width) for name, width in head_widths.items()})

    def forward(self, mel: Tensor) -> Tensor:
        """Return the hidden states of crops, each from an initial state of zeros."""
        with torch.autocast("cpu", enabled=torch.bfloat16 == TRAINING_DTYPE):
            return self.encoder(mel.float(), StreamingState()).float()
