"""Fine-tunes the tagger's body to match musicnn and the FCN, to predict YAMNet's genres, and to ignore degradation."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recipe.genres import GENRE_TAG_COLUMNS, compute_yamnet_scores
from recipe.metrics import compute_mean_correlation
from recipe.shards import read_shards
from recipe.tagger.examples import DEGRADED_PATCH_COUNT, PATCH_COUNT, SHARD_PREFIX
from recipe.tagger.network import TaggerBody
from recipe.teachers import Teachers
from streamgenre.files import write_atomically

FCN_WEIGHT = 0.7
"""The FCN's weight in the mean logit of each tag. musicnn has the rest, and sets the differences between patches."""
BATCH_SIZE = 16
CHECKPOINT_INTERVAL_STEPS = 300
RELATIVE_LEARNING_RATE = 0.02
"""The learning rate as a fraction of each parameter tensor's initial RMS."""
PATCH_WEIGHT = 0.2
CONSISTENCY_WEIGHT = 0.6
"""The loss weights of single patches, and of the shift that degradation causes, relative to that of the mean."""
GENRE_TAG_WEIGHT = 3
"""The loss weight of the tags that are genres, relative to the others."""
YAMNET_WEIGHT = 0.1


class TrainingSet(NamedTuple):
    """The training examples after the stem, which is frozen, with their targets."""

    stem_outputs: Tensor
    """(examples, PATCH_COUNT + DEGRADED_PATCH_COUNT, filters, frames)"""
    tag_logits: Tensor
    """(examples, PATCH_COUNT, 50)"""
    yamnet_scores: Tensor
    """(examples, LABELS)"""
    is_held_out: Tensor


def compute_embeddings(body: TaggerBody, stem_outputs: Tensor) -> Tensor:
    """Map (..., filters, frames) to (..., embedding width)."""
    return body(stem_outputs.float().flatten(0, -3)).unflatten(0, stem_outputs.shape[:-2])


@torch.no_grad()
def compute_all_embeddings(body: TaggerBody, stem_outputs: Tensor) -> Tensor:
    """Like `compute_embeddings`, in batches that fit in the CPU's cache."""
    return torch.cat([compute_embeddings(body, batch) for batch in stem_outputs.split(2)])


def load_training_set(directory: Path, teachers: Teachers) -> TrainingSet:
    shards = read_shards(directory, SHARD_PREFIX, ("stem", "fcn", "yamnet", "is_held_out"))
    stem_outputs, musicnn_body = torch.from_numpy(shards["stem"]), TaggerBody(teachers.musicnn)
    logits = musicnn_body.tags(compute_all_embeddings(musicnn_body, stem_outputs[:, :PATCH_COUNT])).detach()
    logits += FCN_WEIGHT * (torch.from_numpy(shards["fcn"]) - logits.mean(1))[:, None]
    yamnet_scores = torch.from_numpy(compute_yamnet_scores(shards["yamnet"], teachers.yamnet.labels)).float()
    return TrainingSet(stem_outputs, logits, yamnet_scores, torch.from_numpy(shards["is_held_out"]))


def compute_degradation_shift(outputs: Tensor) -> Tensor:
    """Map (examples, patches, width) to the mean change that degradation makes, (examples, width)."""
    return (outputs[:, PATCH_COUNT:] - outputs[:, :DEGRADED_PATCH_COUNT]).mean(1)


def _compute_loss(body: TaggerBody, training_set: TrainingSet, indices: Tensor) -> Tensor:
    embeddings = compute_embeddings(body, training_set.stem_outputs[indices])
    logits, target_logits = body.tags(embeddings), training_set.tag_logits[indices]
    # An error matters most where the teachers or the tagger find a tag probable.
    weights = torch.maximum(target_logits.mean(1), logits.detach().mean(1)).sigmoid() + 0.02
    weights[:, GENRE_TAG_COLUMNS] *= GENRE_TAG_WEIGHT
    errors = logits[:, :PATCH_COUNT] - target_logits
    tag_losses = errors.mean(1).square() + PATCH_WEIGHT * errors.square().mean(1)
    tag_losses = tag_losses + CONSISTENCY_WEIGHT * compute_degradation_shift(logits).square()
    scores = body.yamnet(embeddings)
    yamnet_loss = functional.mse_loss(scores[:, :PATCH_COUNT].mean(1), training_set.yamnet_scores[indices])
    yamnet_loss = yamnet_loss + CONSISTENCY_WEIGHT * compute_degradation_shift(scores).square().mean()
    return (weights * tag_losses).sum() / weights.sum() + YAMNET_WEIGHT * yamnet_loss


@torch.no_grad()
def _compute_validation_metrics(body: TaggerBody, training_set: TrainingSet) -> dict[str, float]:
    """On the held-out artists, correlate the tagger with its targets, and clean audio with its degraded copy."""
    is_held_out = training_set.is_held_out
    embeddings = compute_all_embeddings(body, training_set.stem_outputs[is_held_out])
    logits = body.tags(embeddings)[..., GENRE_TAG_COLUMNS].numpy()
    target_logits = training_set.tag_logits[is_held_out].mean(1)[:, GENRE_TAG_COLUMNS].numpy()
    scores = body.yamnet(embeddings[:, :PATCH_COUNT].mean(1)).numpy()
    return {
        "tags": compute_mean_correlation(logits[:, :PATCH_COUNT].mean(1), target_logits),
        "YAMNet": compute_mean_correlation(scores, training_set.yamnet_scores[is_held_out].numpy()),
        "degraded": compute_mean_correlation(logits[:, :DEGRADED_PATCH_COUNT].mean(1), logits[:, PATCH_COUNT:].mean(1)),
    }


def fine_tune_body(training_set: TrainingSet, body: TaggerBody, checkpoint_path: Path, step_count: int) -> None:
    """Train `body` up to `step_count`, from the checkpoint if it exists. Each step has its own seed."""
    scales = [max(parameter.detach().square().mean().sqrt().item(), 0.02) for parameter in body.parameters()]
    optimiser = torch.optim.Adam([{"params": [parameter]} for parameter in body.parameters()], betas=(0.9, 0.99))
    last_step = 0
    if checkpoint_path.exists():
        last_step, body_state, optimiser_state = torch.load(checkpoint_path)
        body.load_state_dict(body_state)
        optimiser.load_state_dict(optimiser_state)
    training_indices = np.flatnonzero(~training_set.is_held_out)
    for step in range(last_step + 1, step_count + 1):
        indices = torch.from_numpy(np.random.default_rng(step).choice(training_indices, BATCH_SIZE))
        for half in indices.chunk(2):  # Half a batch fits in the CPU's cache.
            _compute_loss(body, training_set, half).backward()
        for group, scale in zip(optimiser.param_groups, scales, strict=True):
            group["lr"] = RELATIVE_LEARNING_RATE * scale * min(step / 50, 1.01 - step / step_count)
        optimiser.step()
        optimiser.zero_grad()
        if step % CHECKPOINT_INTERVAL_STEPS == 0 or step == step_count:
            with write_atomically(checkpoint_path) as file:
                torch.save((step, body.state_dict(), optimiser.state_dict()), file)
            metrics = _compute_validation_metrics(body, training_set)
            print(f"tagger, step {step}/{step_count}, held out:", metrics, flush=True)
    body.eval()
