"""The second paper's methods: a classifier for each genre's subgenres, and a vote across data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein
from sklearn.base import clone

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.learners.base import Learner
from streamgenre.model.meta_predictors import CrossSourceVotePredictor
from streamgenre.model.predictors import HierarchyPredictor, Predictor, SubgenreBranch


class GenreHierarchy(Learner):
    """Predicts genres, then the subgenres of each predicted genre. The fallback is the most frequent genre.

    Args:
        genre_learner: The learner for the top-level genres. Required.
        subgenre_learner: The learner that is cloned for each genre's subgenres, and fitted on its rows. Required.
        roots: For each label column, the column of its top-level genre; a genre is its own root. Default None: every
            label is a top-level genre.
    """

    def __init__(self, genre_learner: Learner, subgenre_learner: Learner, roots: Sequence[int] | None = None) -> None:
        self.genre_learner = genre_learner
        self.subgenre_learner = subgenre_learner
        self.roots = roots

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> HierarchyPredictor:
        columns = np.arange(targets.shape[1])
        roots = columns if self.roots is None else np.array(self.roots)
        genres = columns[roots == columns]
        branches = []
        for index, genre in enumerate(genres):
            subgenres = columns[(roots == genre) & (columns != genre)]
            genre_rows = np.flatnonzero(targets[:, genre] == 1)
            if len(subgenres):
                # A learner needs two rows; with one or none, its prediction is constant anyway.
                genre_rows = np.resize(genre_rows, max(len(genre_rows), 2))
                learner = clone(self.subgenre_learner).fit(
                    features[genre_rows], targets[np.ix_(genre_rows, subgenres)], groups[genre_rows]
                )
                branches.append(SubgenreBranch(index, subgenres, learner.predictor_))
        genre_predictor = clone(self.genre_learner).fit(features, targets[:, genres], groups).predictor_
        most_frequent_genre = int(genres[(targets[:, genres] == 1).sum(axis=0).argmax()])
        return HierarchyPredictor(genre_predictor, genres, tuple(branches), most_frequent_genre)


def match_genres(
    auxiliary_genres: Sequence[str], target_genres: Sequence[str], overrides: Mapping[str, str]
) -> dict[str, str]:
    """Map each auxiliary genre to the nearest target genre within one edit. An override of "" leaves it unmapped."""
    mapping = {}
    for genre in auxiliary_genres:
        distance, nearest = min((Levenshtein.distance(genre, candidate), candidate) for candidate in target_genres)
        if (target := overrides.get(genre, nearest if distance <= 1 else "")) in target_genres:
            mapping[genre] = target
    return mapping


@dataclass(frozen=True, eq=False)
class Guest:
    """The training data of an auxiliary data set, for CrossSourceVote.

    Args:
        rows: Features, (rows, features), with the target data set's columns. Required.
        truth: Targets, (rows, auxiliary genres): 1, 0 or UNKNOWN. Required.
        mapping: (auxiliary genres, top-level target genres): True where the two correspond. Required.
    """

    rows: Floats
    truth: Ints
    mapping: Bools


class CrossSourceVote(Learner):
    """Votes on the target data set's genres with classifiers that are trained on auxiliary data sets.

    Args:
        home: The learner for the target data set, which also predicts the subgenres. Its `genre_learner` is cloned for
            each auxiliary data set. Required.
        guests: The auxiliary data sets. Default: none.
        home_weight: The number of votes of the target classifier. Each other classifier has one. Default 1.
        share: The fraction of the votes that a genre needs. A classifier that predicts no target genre abstains.
            Default 0.5.
    """

    def __init__(
        self, home: GenreHierarchy, guests: Sequence[Guest] = (), home_weight: int = 1, share: float = 0.5
    ) -> None:
        self.home = home
        self.guests = guests
        self.home_weight = home_weight
        self.share = share

    def _fit_predictor(self, features: Floats, targets: Ints, groups: Ints) -> Predictor:
        target_predictor = clone(self.home).fit(features, targets, groups).predictor_
        auxiliary_predictors = tuple(
            clone(self.home.genre_learner).fit(dataset.rows, dataset.truth).predictor_ for dataset in self.guests
        )
        mappings = tuple(dataset.mapping for dataset in self.guests)
        return CrossSourceVotePredictor(target_predictor, auxiliary_predictors, mappings, self.home_weight, self.share)
