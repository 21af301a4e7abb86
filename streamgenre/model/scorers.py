"""Fitted base classifiers.

A scorer evaluates many binary tasks at once. A label set classifier predicts one of the label sets seen in training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamgenre.arrays import Bools, Floats, Ints

MAX_CELL_COUNT = 2_000_000
"""Rows are processed in chunks whose intermediate arrays have about this many cells."""


def sigmoid(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * values)


def logit(scores: Floats) -> Floats:
    scores = np.clip(scores.astype(float), 1e-7, 1 - 1e-7)
    return np.log(scores / (1 - scores))


def split_into_chunks(features: Floats, cells_per_row: int) -> list[Floats]:
    """Split `features` by row to respect MAX_CELL_COUNT. An empty input gives one empty chunk."""
    chunk_row_count = max(1, MAX_CELL_COUNT // max(cells_per_row, 1))
    return [features[start : start + chunk_row_count] for start in range(0, max(len(features), 1), chunk_row_count)]


@dataclass(frozen=True, eq=False)
class LinearScorer:
    """A logistic regression for each binary task."""

    weights: Floats
    """(features, tasks), with any feature scaling folded in."""
    bias: Floats

    def compute_margins(self, features: Floats) -> Floats:
        return features @ self.weights + self.bias

    def __call__(self, features: Floats) -> Floats:
        return sigmoid(self.compute_margins(features))


@dataclass(frozen=True, eq=False)
class FlatTrees:
    """Any number of decision trees in flat arrays. A leaf is its own child."""

    roots: Ints
    feature: Ints
    threshold: Floats
    children: Ints
    """(nodes, 2): the next node when the feature is at most the threshold, and when it is above."""

    def find_leaves(self, features: Floats) -> Ints:
        """Return the leaf that each row reaches in each tree, as (rows, trees)."""
        values = features.astype(np.float32)
        nodes = np.tile(self.roots, (len(features), 1))
        row_indices = np.arange(len(features))[:, None]
        while True:
            is_above = values[row_indices, self.feature[nodes]] > self.threshold[nodes]
            next_nodes = self.children[nodes, is_above.view(np.int8)]
            if (next_nodes == nodes).all():
                return nodes
            nodes = next_nodes


@dataclass(frozen=True, eq=False)
class TreeScorer:
    """A tree or a forest for each binary task."""

    trees: FlatTrees
    positive_fraction: Floats
    """(nodes,): the fraction of each node's training rows that are positive."""
    first_tree: Ints
    """(tasks,): the index of each task's first tree. Its trees end where the next task's begin."""

    def __call__(self, features: Floats) -> Floats:
        tree_count = len(self.trees.roots)
        sums = [
            np.add.reduceat(self.positive_fraction[self.trees.find_leaves(chunk)], self.first_tree, axis=1, dtype=float)
            for chunk in split_into_chunks(features, tree_count)
        ]
        return np.concatenate(sums) / np.diff(self.first_tree, append=tree_count)


@dataclass(frozen=True, eq=False)
class LinearLabelSetClassifier:
    """A softmax over the label sets seen in training."""

    scorer: LinearScorer
    label_sets: Bools
    """(classes, labels)"""

    def __call__(self, features: Floats) -> tuple[Floats, Bools]:
        """Return each label's total probability over the classes that contain it, and the best class's labels."""
        margins = self.scorer.compute_margins(features)
        exponentials = np.exp(margins - margins.max(axis=-1, keepdims=True))
        predicted = np.take_along_axis(self.label_sets, margins.argmax(axis=-1)[..., None], axis=-2)
        return np.minimum(exponentials @ self.label_sets / exponentials.sum(axis=-1, keepdims=True), 1), predicted

    @classmethod
    def from_stacked(cls, members: Sequence["LinearLabelSetClassifier"]) -> "LinearLabelSetClassifier":
        """Return one classifier that evaluates all `members` at once, along a new first axis."""
        class_count = max(len(member.label_sets) for member in members)
        weights = np.zeros((len(members), len(members[0].scorer.weights), class_count))
        bias = np.full((len(members), 1, class_count), -np.inf)
        label_sets = np.zeros((len(members), class_count, members[0].label_sets.shape[1]), bool)
        for index, member in enumerate(members):
            classes = slice(len(member.label_sets))
            weights[index, :, classes] = member.scorer.weights
            bias[index, :, classes] = member.scorer.bias
            label_sets[index, classes] = member.label_sets
        return cls(LinearScorer(weights, bias), label_sets)


@dataclass(frozen=True, eq=False)
class TreeLabelSetClassifier:
    """Trees that vote among the label sets seen in training."""

    trees: FlatTrees
    majority_class: Ints
    """(nodes,)"""
    label_fractions: Floats
    """(nodes, labels): the fraction of each node's training rows that have each label."""
    label_sets: Bools
    """(classes, labels)"""

    def __call__(self, features: Floats) -> tuple[Floats, Bools]:
        leaves = self.trees.find_leaves(features)
        votes = np.zeros((len(features), len(self.label_sets)), np.int32)
        scores = np.zeros((len(features), self.label_sets.shape[1]))
        for tree_leaves in leaves.T:
            votes[np.arange(len(features)), self.majority_class[tree_leaves]] += 1
            scores += self.label_fractions[tree_leaves]
        return np.minimum(scores / leaves.shape[1], 1), self.label_sets[votes.argmax(axis=1)]


@dataclass(frozen=True, eq=False)
class NeighbourIndex:
    """Counts, for each label, how many of a row's `k` nearest training rows have it."""

    points: Floats
    """(training rows, features), already centred and scaled."""
    labels: Bools
    centre: Floats
    scale: Floats
    k: int

    @cached_property
    def _half_squared_norms(self) -> Floats:
        return np.asarray(0.5 * (self.points**2).sum(axis=1))

    def find_nearest(self, scaled_features: Floats, exclude_self: bool = False) -> Ints:
        """Return (rows, k) indices into `points`. With `exclude_self`, row i must be point i, which it skips."""
        index_chunks = []
        offset = 0
        for chunk in split_into_chunks(scaled_features, len(self.points)):
            distances = self._half_squared_norms - chunk @ self.points.T
            if exclude_self:
                distances[np.arange(len(chunk)), offset + np.arange(len(chunk))] = np.inf
            index_chunks.append(np.argpartition(distances, self.k - 1, axis=1)[:, : self.k].copy())
            offset += len(chunk)
        return np.concatenate(index_chunks)

    def __call__(self, features: Floats) -> Ints:
        scaled_features = ((features - self.centre) * self.scale).astype(self.points.dtype)
        return np.asarray(self.labels[self.find_nearest(scaled_features)].sum(axis=1))


Scorer = LinearScorer | TreeScorer
LabelSetClassifier = LinearLabelSetClassifier | TreeLabelSetClassifier
