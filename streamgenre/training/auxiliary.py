"""Auxiliary data sets for the cross-source vote of the learners dbis-4 and dbis-5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamgenre.dsp.features import Features
from streamgenre.errors import ConfigError, DataError
from streamgenre.learners import Guest
from streamgenre.learners.hierarchy import match_genres
from streamgenre.training import folds
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.feature_table import FeatureTable, FeatureTableBuilder


def _list_top_level_genres(table: FeatureTable) -> list[str]:
    return [label for label in table.labels if label not in table.taxonomy]


@dataclass(frozen=True)
class AuxiliaryTable:
    """An auxiliary data set, with the mapping from its top-level genres to those of the target data set."""

    table: FeatureTable
    mapping: dict[str, str]
    target_genres: list[str]

    def to_guest(self, test_clips: Sequence[Clip] = (), split: str = "artist") -> Guest:
        """Return the training data, without the clips that share a track or a group with `test_clips`."""
        test_keys = {key for clip in test_clips for key in folds.get_group_keys(clip, split)}
        table = self.table.select_rows(
            np.array([test_keys.isdisjoint(folds.get_group_keys(clip, split)) for clip in self.table.clips])
        )
        if len(table.clips) < 2:
            raise DataError(f"{table.name}: fewer than 2 clips remain after excluding those of the test fold")
        mapping_matrix = np.array(
            [
                [self.mapping.get(genre) == target_genre for target_genre in self.target_genres]
                for genre in _list_top_level_genres(table)
            ]
        )
        return Guest(table.features, table.targets[:, ~table.is_subgenre], mapping_matrix)


def build_auxiliary_tables(
    target_table: FeatureTable,
    datasets: Sequence[Dataset],
    overrides: Mapping[str, str],
    builder: FeatureTableBuilder,
    features: Features | None,
    window_s: int | None,
) -> list[AuxiliaryTable]:
    """Build the tables of `datasets` with the `features` and `window_s` of `target_table`.

    Their genres are mapped to the target's by name, or by `overrides`, in which "" drops a genre.
    """
    for dataset in datasets:
        if dataset.columns != target_table.columns:
            raise ConfigError(f"{dataset.name} does not have the same features as {target_table.name}")
    tables = [builder(dataset, features, window_s) for dataset in datasets]
    target_genres = _list_top_level_genres(target_table)
    auxiliary_genres = {genre for table in tables for genre in _list_top_level_genres(table)}
    for genre, target_genre in overrides.items():
        if genre not in auxiliary_genres or target_genre not in ("", *target_genres):
            raise DataError(
                f"the mapping {genre} -> {target_genre} is not from a genre of a --guest data set"
                f" to a genre of {target_table.name}"
            )
    auxiliary_tables = []
    for table in tables:
        mapping = match_genres(_list_top_level_genres(table), target_genres, overrides)
        pairs = ", ".join(f"{genre} -> {target_genre}" for genre, target_genre in mapping.items())
        builder.runner.notify(f"genres mapped from {table.name}: {pairs or 'none'}")
        auxiliary_tables.append(AuxiliaryTable(table, mapping, target_genres))
    return auxiliary_tables
