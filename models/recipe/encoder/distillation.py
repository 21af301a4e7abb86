"""Distils the teachers into the encoder. Each step has its own seed, so resuming does not change the result."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from recipe.encoder.batches import (
    DEGRADED_CROP_COUNT,
    DISTILLED_CROP_COUNT,
    MUSIC_CROP_COUNT,
    UNKNOWN_KIND,
    Batch,
    BatchSampler,
)
from recipe.encoder.network import KINDS, Student
from recipe.encoder.validation import compute_validation_metrics
from recipe.mel import TRAINING_DTYPE
from streamgenre.files import write_atomically

CHECKPOINT_INTERVAL_STEPS = 500
LOSS_WEIGHTS = {"tags": 20.0, "genres": 20.0, "embedding": 1.0, "logits": 0.7, "sound": 0.7}
PROBABILITY_HEADS = ("tags", "genres")
CONSISTENCY_WEIGHTS = {"tags": 0.3, "genres": 0.3, "embedding": 0.3}
"""The loss weight of the difference between a head's outputs for a clean crop and for its degraded copy."""
MUON_PARAMETER_SUFFIXES = (
    "flatten.weight",
    "planes.1.convolution.weight",
    "planes.2.convolution.weight",
    "taps.weight",
)
"""The inner weight matrices. AdamW trains the other parameters."""


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates (Jordan et al., 2024)."""

    def __init__(self, weights: list[torch.nn.Parameter], learning_rate: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": learning_rate, "decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        group = self.param_groups[0]
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.07)
            update = weight.grad.lerp(momentum, 0.93).reshape(len(weight), -1)
            update = (update / (update.norm() + 1e-12)).to(TRAINING_DTYPE)
            for _ in range(4):  # Newton-Schulz iterations.
                gram = update @ update.T
                polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                update = torch.addmm(update, polynomial, update, beta=3.4445)
            weight.mul_(1 - group["lr"] * group["decay"]).sub_(update.reshape(weight.shape), alpha=group["lr"])


def _compute_loss(student: Student, batch: Batch) -> Tensor:
    hidden = student(batch.mel)
    logits = student.heads["kind"](hidden).flatten(0, 1)
    kinds = batch.kinds.flatten()
    loss = 0.7 * functional.cross_entropy(logits, kinds, ignore_index=UNKNOWN_KIND, label_smoothing=0.005)
    loss = loss + functional.mse_loss(student.heads["detail"](hidden[:DISTILLED_CROP_COUNT]), batch.feature_maps)
    patches = hidden[:DISTILLED_CROP_COUNT].unflatten(1, (2, -1)).mean(2)
    for name, target in batch.targets.items():
        criterion = functional.binary_cross_entropy_with_logits if name in PROBABILITY_HEADS else functional.mse_loss
        output = student.heads[name](patches)
        head_loss = criterion(output, target) + criterion(output.mean(1), target.mean(1))
        loss = loss + LOSS_WEIGHTS[name] * head_loss / 2
        if name in CONSISTENCY_WEIGHTS:
            clean, degraded = output[:DEGRADED_CROP_COUNT].mean(1), output[MUSIC_CROP_COUNT:].mean(1)
            loss = loss + CONSISTENCY_WEIGHTS[name] * functional.mse_loss(clean, degraded)
    return loss


def _create_student(sampler: BatchSampler) -> Student:
    torch.manual_seed(0)
    batch = sampler.sample_batch(0)
    head_widths = {name: values.shape[-1] for name, values in (batch.targets | {"detail": batch.feature_maps}).items()}
    student = Student(head_widths | {"kind": len(KINDS)})
    for name in PROBABILITY_HEADS:
        student.heads[name].bias.data = torch.from_numpy(sampler.targets[name].mean(axis=(0, 1))).logit()
    return student.to(memory_format=torch.channels_last)


def train_student(sampler: BatchSampler, checkpoint_path: Path, step_count: int, job_count: int) -> Student:
    """Train up to `step_count`, from the checkpoint if it exists. One process trains; the others sample batches."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    student = _create_student(sampler)
    parameters = dict(student.named_parameters())
    matrices = [parameters.pop(name) for name in list(parameters) if name.endswith(MUON_PARAMETER_SUFFIXES)]
    optimisers = [Muon(matrices, 0.01, 0.05), torch.optim.AdamW(parameters.values(), 2e-3, (0.9, 0.98), fused=True)]
    components: list[torch.nn.Module | torch.optim.Optimizer] = [student, *optimisers]
    last_step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        last_step = checkpoint["step"]
        for component, state in zip(components, checkpoint["states"], strict=True):
            component.load_state_dict(state)
    start_time, losses = time.monotonic(), []
    steps = range(last_step + 1, step_count + 1)
    loader = DataLoader(steps, batch_size=None, collate_fn=sampler.sample_batch, num_workers=job_count - 1)
    for step, batch in zip(steps, loader, strict=True):
        loss = _compute_loss(student, batch)
        loss.backward()
        losses.append(loss.item())
        schedule_factor = min(step / 60, 1, 0.01 + (1 - step / step_count) / 0.7)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * schedule_factor
            optimiser.step()
            optimiser.zero_grad()
        if step % CHECKPOINT_INTERVAL_STEPS == 0 or step == step_count:
            with write_atomically(checkpoint_path) as file:
                torch.save({"step": step, "states": [component.state_dict() for component in components]}, file)
            progress = f"step {step}/{step_count}, {time.monotonic() - start_time:.0f} s, loss {np.mean(losses):.3f}"
            print(progress, "held out:", compute_validation_metrics(student, sampler), flush=True)
            losses.clear()
    return student.eval()
