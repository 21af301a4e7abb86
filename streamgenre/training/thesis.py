"""The experiments of the thesis's chapters 4 and 5."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamgenre.errors import ConfigError, DataError
from streamgenre.training import extraction
from streamgenre.training.cross_validation import CrossValidationPlan, cross_validate
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.feature_table import FeatureTableBuilder
from streamgenre.training.registry import THESIS_CLASSIFIERS, THESIS_ENSEMBLES
from streamgenre.training.report import Evaluation, format_method

THESIS_FRAME_SIZES = (256, 340, 512, 1024, 2048, 3200, 4096)
ENSEMBLE_FRAME_SIZE = 340
RANDOM_SUBSET_CLIP_COUNT = 1000


def draw_subsets(dataset: Dataset, seed: int) -> dict[str, list[Clip]]:
    """Draw the three subsets of section 4.2.1 from the clips that have at least two genres."""
    clips = [clip for clip in dataset.clips if len(clip.labels.intersection(dataset.labels or clip.labels)) >= 2]
    clips = [clips[index] for index in np.random.default_rng(seed).permutation(len(clips))]
    return {
        "Random": clips[:RANDOM_SUBSET_CLIP_COUNT],
        "UniqueArtist": list({clip.artist: clip for clip in clips if clip.artist}.values()),
        "UniqueAlbum": list({clip.album: clip for clip in clips if clip.album}.values()),
    }


def run_thesis_experiments(
    dataset: Dataset,
    builder: FeatureTableBuilder,
    plan: CrossValidationPlan,
    frame_sizes: Sequence[int] = THESIS_FRAME_SIZES,
) -> Evaluation:
    """Cross-validate the 12 classifiers on each subset at each of `frame_sizes` (samples), ignoring `plan.learners`.

    The ensembles run only at the frame size that is closest to ENSEMBLE_FRAME_SIZE.
    """
    if dataset.columns:
        raise ConfigError(f"{dataset.name} has precomputed features, and --thesis needs audio")
    subsets = draw_subsets(dataset, plan.seed)
    if len(subsets["Random"]) < plan.fold_count:
        raise DataError(
            f"{dataset.name}: --thesis needs at least {plan.fold_count} clips with two or more genres,"
            f" and there are {len(subsets['Random'])}"
        )
    ensemble_frame_size = min(frame_sizes, key=lambda frame_size: abs(frame_size - ENSEMBLE_FRAME_SIZE))
    subset_statistics, results = [], []
    for name, clips in subsets.items():
        if len(clips) < plan.fold_count:
            builder.runner.notify(
                f"skipped the subset {name}: {len(clips)} clips are too few for {plan.fold_count} folds"
            )
            continue
        subset = replace(dataset, name=name, clips=clips)
        for frame_size in frame_sizes:
            table = builder(subset, extraction.create_feature_preset("handmade", frame_size))
            learners = THESIS_CLASSIFIERS + (THESIS_ENSEMBLES if frame_size == ensemble_frame_size else ())
            for result in cross_validate(table, replace(plan, learners=learners), builder.runner):
                results.append(replace(result, settings={"subset": name, "frame_size": frame_size}))
        subset_statistics.append(table.compute_statistics())
    return Evaluation(format_method(plan.fold_count, results), subset_statistics, results)
