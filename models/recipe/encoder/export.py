"""Fits the encoder's output layer, and exports the encoder to ONNX.

The output features are linear in the last hidden layer: a score for each genre, the logits of the three kinds, and the
principal components of the teachers' other outputs.
"""

import re
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from sklearn.linear_model import Ridge
from torch import Tensor, nn

from recipe.encoder.network import HIDDEN_WIDTH, KINDS, StreamingState, Student
from recipe.genres import LABELS
from recipe.mel import MEL_BANK
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.networks import Encoder
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer

KIND_COLUMNS = (len(LABELS), len(LABELS) + len(KINDS))
"""The start and stop of the kind logits in the output."""
ENCODER_WIDTH = 96
QUANTISED_NODE_PATTERN = r"/planes\.[12]/(convolution/Conv|Relu)|/(flatten|taps)/MatMul"


@torch.no_grad()
def compute_hidden_states(student: Student, mels: Floats) -> Floats:
    """Return (excerpts, seconds, HIDDEN_WIDTH)."""
    return torch.cat([student(mel) for mel in torch.from_numpy(mels).split(8)]).numpy()


def fit_output_layer(student: Student, mean_states: Floats, perturbations: Floats, teacher_scores: Floats) -> nn.Linear:
    """Fit the output layer on each excerpt's mean hidden state and blended teacher scores.

    `perturbations` are changes of the hidden state to which the genre scores are fitted to be invariant.
    """
    mean = mean_states.mean(axis=0, dtype=float)
    centred = mean_states - mean
    targets = np.pad(teacher_scores, ((0, len(perturbations)), (0, 0)))
    genre_weights = Ridge(alpha=20, fit_intercept=False).fit(np.r_[centred, perturbations], targets).coef_
    heads = {name: head.weight.detach().numpy() for name, head in student.heads.items()}
    residual = np.concatenate([heads[name] / np.sqrt(len(heads[name])) for name in ("embedding", "logits", "sound")]).T
    residual = residual - genre_weights.T @ np.linalg.lstsq(centred @ genre_weights.T, centred @ residual)[0]
    component_count = ENCODER_WIDTH - KIND_COLUMNS[1]
    eigenvectors = np.linalg.eigh(np.cov((centred @ residual).T))[1]
    components = residual @ eigenvectors[:, : -component_count - 1 : -1]
    components /= (centred @ components[:, 0]).std()
    layer = nn.Linear(HIDDEN_WIDTH, ENCODER_WIDTH)
    biases = [-genre_weights @ mean, student.heads["kind"].bias.detach().numpy(), -mean @ components]
    layer.weight.data = torch.tensor(np.concatenate([genre_weights, heads["kind"], components.T])).float()
    layer.bias.data = torch.tensor(np.concatenate(biases)).float()
    return layer


class _StreamingEncoder(nn.Module):
    """The exported module: (magnitude spectra, *state) to (features, *next state)."""

    def __init__(self, student: Student, output_layer: nn.Linear) -> None:
        super().__init__()
        self.encoder, self.output = student.encoder, output_layer
        self._mel_blocks = []  # The filter bank is sparse. Three narrower products skip most of its zeros.
        for block in np.split(MEL_BANK, [48, 80], axis=1):
            first_bin, *_, last_bin = np.flatnonzero(block.any(axis=1)).tolist()
            bins = slice(first_bin, last_bin + 1)
            self._mel_blocks.append((bins, torch.tensor(block[bins])))

    def forward(self, spectra: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        state = StreamingState(past)
        power = spectra * spectra
        mel = torch.cat([power[..., bins] @ block for bins, block in self._mel_blocks], 2).sqrt()
        features = self.output(self.encoder(mel, state))
        return features, *state.next_buffers


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, audio: Iterable[Floats], state_inputs: dict[str, Floats]) -> None:
        self._audio, self._state_inputs = iter(audio), state_inputs

    def get_next(self) -> dict[str, Floats] | None:
        if (samples := next(self._audio, None)) is None:
            return None
        frames = Framer(FRAME_SAMPLES).push(np.resize(samples, (6, SAMPLE_RATE)))
        return {"spectra": frames.magnitude.reshape(1, -1, len(MEL_BANK)), **self._state_inputs}


def export_encoder(student: Student, output_layer: nn.Linear, calibration_audio: Iterable[Floats]) -> bytes:
    """Return the ONNX graph, with its most expensive layers quantised to 8 bits on `calibration_audio`."""
    module, spectra = _StreamingEncoder(student, output_layer).eval(), torch.zeros(1, 128, len(MEL_BANK))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as directory:
        state_inputs = {f"past{index}": torch.zeros_like(buffer) for index, buffer in enumerate(module(spectra)[1:])}
        float_path, quantised_path = Path(directory, "float.onnx"), Path(directory, "quantised.onnx")
        torch.onnx.export(
            module,
            (spectra, *state_inputs.values()),
            float_path,
            input_names=["spectra", *state_inputs],
            output_names=["features", *(f"next{index}" for index in range(len(state_inputs)))],
            dynamic_axes={"spectra": {1: "frames"}, "features": {1: "seconds"}},
            opset_version=18,
            dynamo=False,
        )
        nodes = onnx.load(float_path).graph.node
        quantization.quantize_static(
            float_path,
            quantised_path,
            _CalibrationReader(calibration_audio, {name: buffer.numpy() for name, buffer in state_inputs.items()}),
            quantization.QuantFormat.QOperator,
            per_channel=True,
            reduce_range=True,  # Without VNNI, x86 processors overflow on full 8-bit weights.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in nodes if re.search(QUANTISED_NODE_PATTERN, node.name)],
        )
        return quantised_path.read_bytes()


def enable_batching(encoder: Encoder) -> Encoder:
    """Declare the first axis as dynamic, for any number of streams. The graph's operations already allow it."""
    model = onnx.load_from_string(encoder.onnx)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "streams"
    del model.graph.value_info[:]
    return replace(encoder, onnx=model.SerializeToString())
