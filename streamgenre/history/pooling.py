"""Pools the model's answers for the plays of one track."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from streamgenre.history.schema import decode_genres, decode_scores


class Evidence(NamedTuple):
    """The model's answer for one play. `genres` and `scores` are JSON, as in `spans`."""

    weight: float
    kind: str
    genres: str
    scores: str | None
    confidence: float | None


class PooledLabels(NamedTuple):
    """One answer for all plays."""

    kind: str
    genres: list[str]
    confidence: float | None


class _Prediction(NamedTuple):
    weight: float
    genres: tuple[str, ...]
    scores: dict[str, int]
    confidence: float


def _decode_prediction(evidence: Evidence) -> _Prediction:
    genres = decode_genres(evidence.genres)
    scores = decode_scores(evidence.scores) if evidence.scores else dict.fromkeys(genres[:1], 50)
    return _Prediction(evidence.weight, genres, scores, evidence.confidence or 0.0)


def _pool_genres(predictions: Sequence[_Prediction]) -> list[str]:
    """Return the predicted genre with the best mean score, and then those that most of the evidence has."""
    scores: dict[str, float] = defaultdict(float)
    votes: dict[str, float] = defaultdict(float)
    ranks: dict[str, float] = defaultdict(float)
    for prediction in predictions:
        for genre, score in prediction.scores.items():
            scores[genre] += prediction.weight * score
        for rank, genre in enumerate(prediction.genres):
            votes[genre] += prediction.weight
            ranks[genre] += prediction.weight * rank
    # A parent has at least its subgenre's score and votes, and a lower rank, so it stays before it.
    genres = sorted(votes, key=lambda genre: (-scores[genre], -votes[genre], ranks[genre], genre))
    total_weight = sum(prediction.weight for prediction in predictions if prediction.genres)
    return genres[:1] + [genre for genre in genres[1:] if votes[genre] > total_weight / 2]


def _get_confidence_in(genre: str, prediction: _Prediction) -> float:
    """Return a play's confidence in its top-1 genre, or the part of the remainder that `genre` can claim."""
    if prediction.genres[:1] == (genre,):
        return prediction.confidence
    score_ratio = prediction.scores.get(genre, 0) / max(prediction.scores.values(), default=1)
    return min(prediction.confidence * score_ratio, 1 - prediction.confidence)


def pool_evidence(plays: Sequence[Evidence]) -> PooledLabels:
    """Return the labels of a track with at least one play. Errors repeat, so confidences are averaged."""
    kind_weights: dict[str, float] = defaultdict(float)
    for play in plays:
        kind_weights[play.kind] += play.weight
    kind = max(sorted(kind_weights), key=lambda name: (name != "silence", kind_weights[name]))
    predictions = [_decode_prediction(play) for play in plays if play.kind == kind == "music"]
    genres = _pool_genres(predictions)
    if not genres or all(play.confidence is None for play in plays):
        return PooledLabels(kind, genres, None)
    confidence = sum(prediction.weight * _get_confidence_in(genres[0], prediction) for prediction in predictions)
    return PooledLabels(kind, genres, round(confidence / kind_weights[kind], 3))
