"""Fits the conversion of the bundled model's feature vectors, which users have stored with corrections, to new ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge

from recipe.corpus import CorpusClip
from recipe.tagger.examples import PATCH_COUNT
from streamgenre.arrays import Floats
from streamgenre.dsp.features import Features
from streamgenre.dsp.networks import PATCH_S
from streamgenre.model.model import FeatureMigration
from streamgenre.model.serialization import load_model
from streamgenre.training import extraction
from streamgenre.training.parallel import TaskRunner

CLIP_STRIDE = 2
RIDGE_PENALTY = 1.0


def fit_feature_migrations(
    features: Features, clips: Sequence[CorpusClip], vectors: Floats, work_directory: Path, job_count: int
) -> tuple[FeatureMigration, ...]:
    """Return a migration to `features` from the bundled model and from each that it migrates from.

    `vectors` has the new features of the first PATCH_COUNT patches of each of `clips`.
    """
    previous = load_model()
    if previous.features.identity == features.identity:
        return previous.feature_migrations
    dataset_clips = [replace(clip.dataset_clip, end_s=PATCH_COUNT * PATCH_S) for clip in clips[::CLIP_STRIDE]]
    _, previous_vectors = extraction.extract_features(
        dataset_clips,
        previous.features,
        extraction.compute_clip_vector,
        work_directory / "cache",
        TaskRunner(job_count),
    )
    ridge = Ridge(RIDGE_PENALTY).fit(np.concatenate(previous_vectors), vectors[::CLIP_STRIDE])
    weights = ridge.coef_.T.astype(np.float32)
    latest = FeatureMigration(previous.features.identity, np.ascontiguousarray(weights), ridge.intercept_)
    earlier = (
        FeatureMigration(migration.identity, migration.weights @ weights, latest(migration.bias))
        for migration in previous.feature_migrations
    )
    return (*earlier, latest)
