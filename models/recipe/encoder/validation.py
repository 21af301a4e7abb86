"""Measures the encoder's agreement with its teachers on held-out clips."""

import numpy as np
import torch

from recipe.encoder.batches import CROP_FRAMES, BatchSampler
from recipe.encoder.export import compute_hidden_states
from recipe.encoder.network import Student
from recipe.genres import GENRE_TAG_COLUMNS
from recipe.metrics import compute_mean_correlation
from streamgenre.arrays import Floats


@torch.no_grad()
def _predict_teacher_scores(student: Student, mels: Floats) -> dict[str, Floats]:
    """Return the student's estimates of both teachers' scores, averaged over each excerpt's 3 s patches."""
    patches = torch.from_numpy(compute_hidden_states(student, mels)).unflatten(1, (-1, 3)).mean(2)
    return {name: student.heads[name](patches).sigmoid().mean(1).numpy() for name in ("tags", "genres")}


def compute_validation_metrics(student: Student, sampler: BatchSampler) -> dict[str, float]:
    """On the held-out artists, correlate the student with each teacher, and clean crops with their degraded copies."""
    music = sampler.music
    indices = np.flatnonzero(music["held_out"])
    student.eval()
    scores, clean_scores, degraded_scores = (
        _predict_teacher_scores(student, mels)
        for mels in (music["mel"][indices], music["mel"][indices, :CROP_FRAMES], music["aired"][indices])
    )
    student.train()
    targets = {name: sampler.targets[name][indices].mean(axis=1) for name in scores}
    clean, degraded = np.hstack(list(clean_scores.values())), np.hstack(list(degraded_scores.values()))
    return {
        "musicnn": compute_mean_correlation(
            scores["tags"][:, GENRE_TAG_COLUMNS], targets["tags"][:, GENRE_TAG_COLUMNS]
        ),
        "YAMNet": compute_mean_correlation(scores["genres"], targets["genres"]),
        "degraded": compute_mean_correlation(clean, degraded),
    }
