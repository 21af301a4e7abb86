"""Inference for each multi-label method, shared by cross-validation and the daemon."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Bools, Floats, Ints
from streamgenre.model.scorers import (
    LabelSetClassifier,
    LinearLabelSetClassifier,
    LinearScorer,
    NeighbourIndex,
    Scorer,
    split_into_chunks,
)


class Prediction(NamedTuple):
    """Label scores and predicted labels, both (rows, labels)."""

    scores: Floats
    predicted: Bools


class Predictor(ABC):
    """A fitted multi-label method, which needs only NumPy."""

    @abstractmethod
    def __call__(self, features: Floats) -> Prediction:
        """Predict for (rows, features)."""


def _predict_in_chunks(
    predict: Callable[[Floats], tuple[Floats, Bools]], features: Floats, cells_per_row: int
) -> Prediction:
    chunk_predictions = map(predict, split_into_chunks(features, cells_per_row))
    return Prediction(*map(np.concatenate, zip(*chunk_predictions, strict=True)))


@dataclass(frozen=True, eq=False)
class ColumnSlicePredictor(Predictor):
    """Passes only the feature columns `start:stop` to `inner`."""

    inner: Predictor
    start: int
    stop: int

    def __call__(self, features: Floats) -> Prediction:
        return self.inner(features[:, self.start : self.stop])


@dataclass(frozen=True, eq=False)
class BinaryRelevancePredictor(Predictor):
    """Binary Relevance: one binary classifier for each label."""

    scorer: Scorer

    def __call__(self, features: Floats) -> Prediction:
        scores = self.scorer(features)
        return Prediction(scores, scores >= 0.5)


@dataclass(frozen=True, eq=False)
class LabelPowersetPredictor(Predictor):
    """Label Powerset: predicts one of the label sets seen in training."""

    classifier: LabelSetClassifier

    def __call__(self, features: Floats) -> Prediction:
        return Prediction(*self.classifier(features))


@dataclass(frozen=True, eq=False)
class RakelPredictor(Predictor):
    """RAkEL: Label Powerset members vote on small label subsets, which together cover every label."""

    members: tuple[LabelSetClassifier, ...]
    subsets: Ints
    """(members, subset size)"""

    @cached_property
    def _stacked_classifier(self) -> LinearLabelSetClassifier | None:
        """All members as one classifier, if all are linear."""
        linear_members = [member for member in self.members if isinstance(member, LinearLabelSetClassifier)]
        if len(linear_members) < len(self.members):
            return None
        return LinearLabelSetClassifier.from_stacked(linear_members)

    @cached_property
    def _output_to_label(self) -> Floats:
        """(members * subset size, labels): a one-hot matrix from the members' outputs to labels."""
        return np.eye(self.subsets.max() + 1)[self.subsets.ravel()]

    def _predict_chunk(self, features: Floats) -> tuple[Floats, Bools]:
        stacked, mapping = self._stacked_classifier, self._output_to_label
        outputs = stacked(features) if stacked else zip(*(member(features) for member in self.members), strict=True)
        scores, votes = (np.swapaxes(output, 0, 1).reshape(len(features), len(mapping)) @ mapping for output in outputs)
        voter_counts = mapping.sum(axis=0)
        return scores / voter_counts, 2 * votes >= voter_counts

    def __call__(self, features: Floats) -> Prediction:
        return _predict_in_chunks(self._predict_chunk, features, len(self.members) * len(self.members[0].label_sets))


@dataclass(frozen=True, eq=False)
class LabelRankingPredictor(Predictor):
    """Calibrated Label Ranking: predicts the labels that win as many pairwise votes as the calibration label."""

    scorer: Scorer
    """One binary task for each label, then one for each pair: its first label against its second."""
    pairs: Ints
    label_count: int

    def _predict_chunk(self, features: Floats) -> tuple[Floats, Bools]:
        task_scores = self.scorer(features)
        relevance = task_scores[:, : self.label_count]
        winners = np.where(task_scores[:, self.label_count :] >= 0.5, self.pairs[:, 0], self.pairs[:, 1])
        winners += self.label_count * np.arange(len(features))[:, None]
        votes = np.bincount(winners.ravel(), minlength=relevance.size).reshape(relevance.shape) + (relevance >= 0.5)
        predicted = votes >= (relevance < 0.5).sum(axis=1, keepdims=True)
        return (votes + relevance) / (self.label_count + 1), predicted  # Relevance breaks ties in votes.

    def __call__(self, features: Floats) -> Prediction:
        return _predict_in_chunks(self._predict_chunk, features, len(self.pairs))


@dataclass(frozen=True, eq=False)
class HomerPredictor(Predictor):
    """HOMER: predicts a label if every node on its path is predicted. Its score is the product along that path."""

    scorer: Scorer
    """One binary task for each node: a cluster of labels or a single label. Parents precede children."""
    parent: Ints
    """(nodes,): the parent node, or -1 at the top level."""
    leaf: Ints
    """(labels,): each label's node."""

    @cached_property
    def _paths(self) -> Ints:
        """(depth, labels): each label's nodes from the leaf upward, padded with -1."""
        paths, parent = [self.leaf], np.append(self.parent, -1)
        for _ in self.parent:
            if (paths[-1] >= 0).any():
                paths.append(parent[paths[-1]])
        return np.array(paths)

    def __call__(self, features: Floats) -> Prediction:
        node_scores = np.where(self._paths < 0, 1, self.scorer(features)[:, self._paths])
        return Prediction(node_scores.prod(axis=1), node_scores.min(axis=1) >= 0.5)


@dataclass(frozen=True, eq=False)
class MlKnnPredictor(Predictor):
    """ML-kNN: looks up each label's posterior by its count among the nearest neighbours."""

    neighbours: NeighbourIndex
    posterior: Floats
    """(k + 1, labels): the probability of a label, given how many neighbours have it."""

    def __call__(self, features: Floats) -> Prediction:
        scores = np.take_along_axis(self.posterior, self.neighbours(features), axis=0)
        return Prediction(scores, scores > 0.5)


@dataclass(frozen=True, eq=False)
class IblrPredictor(Predictor):
    """IBLR: logistic regression on the fraction of neighbours that have each label."""

    neighbours: NeighbourIndex
    scorer: LinearScorer

    def __call__(self, features: Floats) -> Prediction:
        return BinaryRelevancePredictor(self.scorer)(self.neighbours(features) / self.neighbours.k)


@dataclass(frozen=True, eq=False)
class SubgenreBranch:
    """One genre's classifier for its subgenres."""

    genre: int
    """Index into `HierarchyPredictor.genres`."""
    subgenres: Ints
    """Label columns."""
    predictor: Predictor


@dataclass(frozen=True, eq=False)
class HierarchyPredictor(Predictor):
    """Predicts genres, then the subgenres of each predicted genre (Murauer et al., 2017)."""

    genre_predictor: Predictor
    genres: Ints
    """The label columns of the top-level genres."""
    branches: tuple[SubgenreBranch, ...]
    fallback_label: int
    """The column that is predicted when no genre is."""

    def predict_subgenres(self, features: Floats, genre_prediction: Prediction) -> Prediction:
        """Extend `genre_prediction`, which covers only the top-level genres, to all labels."""
        label_count = len(self.genres) + sum(len(branch.subgenres) for branch in self.branches)
        scores, predicted = np.zeros((len(features), label_count)), np.zeros((len(features), label_count), bool)
        scores[:, self.genres], predicted[:, self.genres] = genre_prediction
        for branch in self.branches:
            branch_prediction = branch.predictor(features)
            scores[:, branch.subgenres] = branch_prediction.scores * genre_prediction.scores[:, [branch.genre]]
            predicted[:, branch.subgenres] = branch_prediction.predicted & genre_prediction.predicted[:, [branch.genre]]
        predicted[~genre_prediction.predicted.any(axis=1), self.fallback_label] = True
        return Prediction(scores, predicted)

    def __call__(self, features: Floats) -> Prediction:
        return self.predict_subgenres(features, self.genre_predictor(features))
