"""Builds the tagger's stem and its fine-tuned body, and computes both networks' features for the training examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from sklearn.linear_model import Ridge
from torch import nn

from recipe.corpus import CorpusClip
from recipe.mel import MEL_BANK, compute_mel_amplitudes
from recipe.musicnn import Musicnn
from recipe.shards import read_shards
from recipe.tagger.examples import PATCH_COUNT, PATCH_SAMPLES, SHARD_PREFIX
from recipe.tagger.export import export_tagger, fit_output_layer
from recipe.tagger.network import TaggerBody
from recipe.tagger.stem import build_stem_graph
from recipe.tagger.training import TrainingSet, compute_all_embeddings, compute_degradation_shift
from streamgenre.arrays import Bools, Floats
from streamgenre.dsp.networks import PATCH_S, Tagger
from streamgenre.dsp.spectrum import FRAME_SAMPLES, FrontEnd
from streamgenre.sources.samples import read_samples

CALIBRATION_STRIDE = 8
"""A patch of one clip in this many sets the stem's quantisation ranges."""
ESTIMATE_PENALTY = 30
LATE_INTERVAL_S = 24


class ExampleFeatures(NamedTuple):
    """The model's feature vector for each training example, with the teachers' targets."""

    vectors: Floats
    perturbations: Floats
    """The change that degradation makes to each vector."""
    tag_logits: Floats
    yamnet_scores: Floats
    clip_keys: list[str]
    is_altered: Bools


def calibrate_stem(musicnn: Musicnn, clips: Sequence[CorpusClip]) -> onnx.ModelProto:
    second_patches = (read_samples(clip.path)[PATCH_SAMPLES:] for clip in clips[::CALIBRATION_STRIDE])
    mels = [compute_mel_amplitudes(np.resize(samples, PATCH_SAMPLES)) for samples in second_patches]
    return build_stem_graph(musicnn, torch.from_numpy(np.array(mels)).float())


@torch.no_grad()
def build_tagger(
    stem_graph: onnx.ModelProto, body: TaggerBody, encoder_head: nn.Module, training_set: TrainingSet, directory: Path
) -> tuple[Tagger, ExampleFeatures]:
    """Export the tagger, with a linear estimate of its features from the encoder's. `directory` has the examples."""
    shards = read_shards(directory, SHARD_PREFIX, ("trunk", "clip", "is_altered"))
    encoded = torch.cat([encoder_head(batch.float()) for batch in torch.from_numpy(shards["trunk"]).split(100)])
    embeddings = compute_all_embeddings(body, training_set.stem_outputs)
    output_layer = fit_output_layer(body, embeddings[:, :PATCH_COUNT].mean(1).double().numpy())
    patches = torch.cat([encoded.unflatten(1, (-1, PATCH_S)).mean(2), output_layer(embeddings)], 2).double()
    examples = ExampleFeatures(
        vectors=patches[:, :PATCH_COUNT].mean(1).numpy(),
        perturbations=compute_degradation_shift(patches).numpy(),
        tag_logits=training_set.tag_logits.mean(1).double().numpy(),
        yamnet_scores=training_set.yamnet_scores.double().numpy(),
        clip_keys=shards["clip"].tolist(),
        is_altered=shards["is_altered"],
    )
    ridge = Ridge(ESTIMATE_PENALTY).fit(*np.split(examples.vectors, [encoded.shape[-1]], axis=1))
    tagger = Tagger(
        export_tagger(stem_graph, body, output_layer),
        FrontEnd.from_frame_size(FRAME_SAMPLES, "mel power"),
        np.ascontiguousarray(MEL_BANK),
        np.ascontiguousarray(ridge.coef_.T),
        ridge.intercept_,
        LATE_INTERVAL_S,
    )
    return tagger, examples
