"""A data set as the feature and target matrices that learners are fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.dsp.features import Features
from streamgenre.errors import DataError
from streamgenre.genres import (
    DEFAULT_TAXONOMY,
    Taxonomy,
    get_lineage,
    get_top_level_genre,
    respell_taxonomy,
    restrict_taxonomy,
)
from streamgenre.learners import UNKNOWN
from streamgenre.training import extraction
from streamgenre.training.datasets.base import ALL_LABELS, Clip, Dataset, format_examples
from streamgenre.training.parallel import TaskRunner


@dataclass(frozen=True)
class FeatureTable:
    """The features and targets of a data set, row by row."""

    name: str
    clips: list[Clip]
    """The clip of each row. With a texture window, a clip has several rows."""
    features: Floats
    """(rows, features)"""
    targets: Ints
    """(rows, labels): 1, 0 or UNKNOWN."""
    labels: tuple[str, ...]
    taxonomy: dict[str, str]
    columns: tuple[str, ...] = ()
    """The names of the features, if they are precomputed."""

    def select_rows(self, index: Ints | Bools) -> "FeatureTable":
        rows = np.arange(len(self.clips))[index]
        return replace(
            self, clips=[self.clips[row] for row in rows], features=self.features[rows], targets=self.targets[rows]
        )

    @property
    def is_subgenre(self) -> Bools:
        return np.array([label in self.taxonomy for label in self.labels])

    def get_single_genres(self) -> list[str | None]:
        """Return each row's only top-level genre, or None if it has none, several, or another marked as unknown."""
        genres = []
        for clip, row in zip(self.clips, self.targets, strict=True):
            true_genres = {
                get_top_level_genre(self.labels[column], self.taxonomy) for column in np.flatnonzero(row == 1)
            }
            unknown_genres = {get_top_level_genre(label, self.taxonomy) for label in clip.unknown - {ALL_LABELS}}
            genres.append(true_genres.pop() if len(true_genres) == 1 and unknown_genres <= true_genres else None)
        return genres

    def compute_statistics(self) -> dict[str, object]:
        cardinality = float((self.targets == 1).sum(axis=1).mean())
        return {
            "name": self.name,
            "rows": len(self.features),
            "features": self.features.shape[1],
            "labels": len(self.labels),
            "cardinality": cardinality,
            "density": cardinality / len(self.labels),
        }


def build_target_matrix(clips: Sequence[Clip], labels: Sequence[str], taxonomy: Taxonomy) -> Ints:
    """Return (clips, labels) targets. A subgenre implies its ancestors; an unknown genre has unknown subgenres."""
    lineages = {
        label: get_lineage(label, taxonomy) for label in {*labels, *(name for clip in clips for name in clip.labels)}
    }
    columns = {label: column for column, label in enumerate(labels)}
    targets = np.zeros((len(clips), len(labels)), np.int8)
    for row, clip in zip(targets, clips, strict=True):
        if clip.unknown:
            is_unknown = [
                ALL_LABELS in clip.unknown or not clip.unknown.isdisjoint(lineages[label]) for label in labels
            ]
            row[is_unknown] = UNKNOWN
        row[[columns[name] for label in clip.labels for name in lineages[label] if name in columns]] = 1
    return targets


@dataclass(frozen=True)
class FeatureTableBuilder:
    """Converts data sets to feature tables."""

    cache_directory: Path
    runner: TaskRunner
    taxonomy: Taxonomy | None = None
    """Replaces the built-in taxonomy and the data set's."""
    require_labels: bool = True
    """Whether to skip the clips whose labels are all unknown."""

    def get_taxonomy(self, dataset: Dataset) -> Taxonomy:
        """Return the taxonomy for `dataset`. The built-in one only links the data set's labels, and adds none."""
        labels = {*dataset.labels, *(label for clip in dataset.clips for label in clip.labels)}
        if self.taxonomy is not None:
            return respell_taxonomy(self.taxonomy, labels)
        if dataset.columns:
            return dataset.taxonomy
        return {**restrict_taxonomy(respell_taxonomy(DEFAULT_TAXONOMY, labels), labels), **dataset.taxonomy}

    def __call__(self, dataset: Dataset, features: Features | None, window_s: int | None = None) -> FeatureTable:
        """Build the table of the music clips: a row for each clip, or for each texture window of `window_s` seconds.

        `features` is None for a data set with precomputed features.
        """
        clips = [clip for clip in dataset.clips if clip.kind == "music"]
        is_usable = [bool(clip.labels) or ALL_LABELS not in clip.unknown or not self.require_labels for clip in clips]
        if not any(is_usable):
            raise DataError(f"{dataset.name}: no music clip has a genre")
        if len(clips) < len(dataset.clips):
            self.runner.notify(f"{len(dataset.clips) - len(clips)} clips are not music, and are not used for genres")
        if skipped_paths := [str(clip.path) for clip, usable in zip(clips, is_usable, strict=True) if not usable]:
            examples = format_examples(skipped_paths)
            self.runner.notify(f"skipped {len(skipped_paths)} music clips that have no genre: {examples}")
        clips = list(compress(clips, is_usable))
        if dataset.values is not None:
            feature_matrix = dataset.values[is_usable]
        else:
            reducer = (
                partial(extraction.sample_window_vectors, window_s) if window_s else extraction.compute_clip_vector
            )
            clips, clip_vectors = extraction.extract_features(
                clips, features, reducer, self.cache_directory, self.runner
            )
            clips = [clip for clip, vectors in zip(clips, clip_vectors, strict=True) for _ in vectors]
            feature_matrix = np.concatenate(clip_vectors)
        taxonomy = self.get_taxonomy(dataset)
        clip_labels = {label for clip in clips for label in clip.labels}
        labels = dataset.labels or tuple(
            sorted({name for label in clip_labels for name in get_lineage(label, taxonomy)})
        )
        targets = build_target_matrix(clips, labels, taxonomy)
        return FeatureTable(
            dataset.name, clips, feature_matrix, targets, labels, restrict_taxonomy(taxonomy, labels), dataset.columns
        )
