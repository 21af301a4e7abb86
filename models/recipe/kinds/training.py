"""Trains the kind head on the encoder's trunk, which is frozen."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from recipe.encoder.batches import MUSIC, UNKNOWN_KIND, detect_spoken_excerpts
from recipe.encoder.export import ENCODER_WIDTH, KIND_COLUMNS
from recipe.encoder.network import KINDS
from recipe.encoder.trunk import TRUNK_WIDTH
from recipe.kinds import examples as kind_examples
from recipe.shards import read_shards
from recipe.tagger import examples as music_examples

HIDDEN_WIDTH = 128
STEP_COUNT = 3000
MUSIC_BATCH_SIZE, OTHER_BATCH_SIZE = 384, 256
"""Seconds from the tagger's examples and from the kinds' examples. Their ratio sets the prior of music."""
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.1
DROPOUT = 0.1


class KindHead(nn.Module):
    """Passes the distilled features through, and adds a correction to the kind logits among them."""

    def __init__(self) -> None:
        super().__init__()
        self.correction = nn.Sequential(
            nn.Dropout(DROPOUT), nn.Linear(TRUNK_WIDTH, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, len(KINDS))
        )

    def forward(self, trunk_output: Tensor) -> Tensor:
        start, stop = KIND_COLUMNS
        before, logits, after = trunk_output[..., :start], trunk_output[..., start:stop], trunk_output[..., stop:]
        return torch.cat([before, logits + self.correction(trunk_output), after[..., : ENCODER_WIDTH - stop]], -1)


def _compute_logits(head: KindHead, seconds: Tensor) -> Tensor:
    return head(seconds.float())[:, slice(*KIND_COLUMNS)]


def _select_seconds(trunk: np.ndarray, kinds: np.ndarray, is_selected: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the trunk output and the kind of each second of the selected examples whose kind is known."""
    mask = is_selected[:, None] & (kinds != UNKNOWN_KIND)
    return torch.from_numpy(trunk[mask]), torch.from_numpy(kinds[mask])


def train_kind_head(directory: Path) -> KindHead:
    """Train on the shards in `directory`, and print the recall of each kind for the held-out artists and speakers."""
    music = read_shards(directory, music_examples.SHARD_PREFIX, ("trunk", "yamnet", "is_held_out"))
    music_kinds = np.where(detect_spoken_excerpts(music["yamnet"]), UNKNOWN_KIND, MUSIC)
    music["kinds"] = np.broadcast_to(music_kinds[:, None], music["trunk"].shape[:2])
    shard_sets = music, read_shards(directory, kind_examples.SHARD_PREFIX)
    training_sets = [_select_seconds(rows["trunk"], rows["kinds"], ~rows["is_held_out"]) for rows in shard_sets]
    torch.manual_seed(0)
    head = KindHead()
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, STEP_COUNT, pct_start=0.05)
    for _ in range(STEP_COUNT):
        batches = []
        for (seconds, kinds), batch_size in zip(training_sets, (MUSIC_BATCH_SIZE, OTHER_BATCH_SIZE), strict=True):
            indices = torch.randint(len(kinds), (batch_size,))
            batches.append((seconds[indices], kinds[indices]))
        seconds, kinds = map(torch.cat, zip(*batches, strict=True))
        functional.cross_entropy(_compute_logits(head, seconds), kinds, label_smoothing=0.005).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    head.eval()
    for name, rows in zip(("music", "mixed"), shard_sets, strict=True):
        seconds, kinds = _select_seconds(rows["trunk"], rows["kinds"], rows["is_held_out"])
        logits = {"before": seconds[:, slice(*KIND_COLUMNS)], "after": _compute_logits(head, seconds)}
        for stage, values in logits.items():
            is_correct = (values.argmax(1) == kinds).float()
            recalls = {KINDS[kind]: round(is_correct[kinds == kind].mean().item(), 4) for kind in kinds.unique()}
            print(f"kind recall for held-out {name} seconds, {stage} training:", recalls, flush=True)
    return head
