"""Runs the teacher YAMNet on one thread."""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import Builder

from streamgenre.arrays import SAMPLE_RATE, Floats

WINDOW_SAMPLES = 15600
OUTPUT_TENSOR_SUFFIXES = ("layer29/fc/BiasAdd", "layer28/reduce_mean")
"""The logits and the embedding. The published output is quantised to steps of 1/256, too coarse for genres."""


class Yamnet:
    """YAMNet's TFLite model, modified to output its logits and its embedding."""

    def __init__(self, directory: Path) -> None:
        model = tflite.ModelT.InitFromPackedBuf((directory / "yamnet.tflite").read_bytes(), 0)
        graph = model.subgraphs[0]
        names = [tensor.name.decode() for tensor in graph.tensors]
        graph.outputs = [
            next(index for index, name in enumerate(names) if name.endswith(suffix))
            for suffix in OUTPUT_TENSOR_SUFFIXES
        ]
        model.signatureDefs = None
        builder = Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        self._interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=1)
        self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_details = self._interpreter.get_output_details()
        self.labels = (directory / "labels.txt").read_text().splitlines()

    def __call__(self, samples: Floats) -> tuple[Floats, Floats]:
        """Return the logits, (seconds, 521), and the embeddings, (seconds, 1024)."""
        logits: list[Floats] = []
        embeddings: list[Floats] = []
        for start in range(0, len(samples) - WINDOW_SAMPLES + 1, SAMPLE_RATE):
            self._interpreter.set_tensor(self._input_index, samples[start : start + WINDOW_SAMPLES])
            self._interpreter.invoke()
            for rows, details in zip((logits, embeddings), self._output_details, strict=True):
                scale, zero_point = details["quantization"]
                quantised = self._interpreter.get_tensor(details["index"]).ravel()
                rows.append((quantised.astype(np.float32) - zero_point) * scale)
        return np.array(logits), np.array(embeddings)
