"""Runs the segmenter on synthetic per-second evidence."""

from typing import NamedTuple

import numpy as np

from streamgenre import Change, Options, Segment
from streamgenre.dsp.contours import LEVEL_COUNT, ONSET_COUNT
from streamgenre.dsp.dead_air import Anomaly
from streamgenre.dsp.features import Features
from streamgenre.model.meta_predictors import NO_PARENT, LabelSelector, ScoreNormalizer
from streamgenre.model.model import Model
from streamgenre.model.predictors import BinaryRelevancePredictor
from streamgenre.model.scorers import LinearScorer, logit
from streamgenre.model.segmentation import SONG_FEATURE_COUNT, BoundaryClassifier, SegmentationModel, SongBoundaryModel
from streamgenre.pipeline.boundaries import (
    MAX_EVIDENCE,
    MUSIC,
    SILENCE,
)
from streamgenre.pipeline.dead_air import DeadAirTracker
from streamgenre.pipeline.patches import PatchScheduler
from streamgenre.pipeline.segment_buffer import SecondFeatures
from streamgenre.pipeline.segmenter import Segmenter
from streamgenre.pipeline.song_features import append_details

LABELS = ("jazz", "rock", "pop", "metal", "punk")
PARENTS = np.array([NO_PARENT, NO_PARENT, NO_PARENT, 1, 1])
JAZZ, ROCK = (0.8, 0.1, 0.05, 0.01, 0.01), (0.05, 0.8, 0.1, 0.01, 0.01)
CLASSIFIER = BoundaryClassifier(
    np.zeros((1, 32)),
    np.zeros((1, 32)),
    2.9,
    LinearScorer(np.c_[[1.6, 5.1, -3.1, 0.8, -0.5, -0.9, -0.1, -0.6, 0.2, 0.2, 1.5, 1.5]], np.array([-12.6])),
    LinearScorer(np.c_[[3.0, 4.5, -1.9, 2.8, -1.3, -2.1, 0.3, 0.2, 0.2, 0.1, 3.8, 1.3]], np.array([-24.1])),
)
"""The boundary model of models of format 2, with the rounded weights of streamgenre-24-v3."""
NEAREST_DISTANCE_INDEX = 4
"""The boundary feature that is the log of the smallest distance between a window of the tail and one of the head."""
HEAD_DURATION_INDEX = -4


def make_song_model(dimension_count=32):
    """Return a boundary model whose log-odds depend only on whether the tail returns to material of the head."""
    hidden_layer = LinearScorer(np.eye(SONG_FEATURE_COUNT)[:, [NEAREST_DISTANCE_INDEX]], np.zeros(1))
    output_layer = LinearScorer(np.array([[4.0]]), np.array([-7.0]))
    contrast = np.zeros((1, dimension_count))
    return SongBoundaryModel(contrast, contrast, contrast[0], 1.5, hidden_layer, output_layer, 0.0, -2.0, 0.0)


def make_model(boundary_model=None):
    """Return a model whose features are the log-odds of its genres."""
    predictor = BinaryRelevancePredictor(LinearScorer(np.eye(5), np.zeros(5)))
    return Model(
        name="toy",
        genre_predictor=LabelSelector(
            ScoreNormalizer(predictor, PARENTS, np.ones(5), 0.2), PARENTS, np.full(5, 0.1), 0.6, 0.6, 3
        ),
        labels=LABELS,
        taxonomy={"metal": "rock", "punk": "rock"},
        features=Features(),
        window_s=5,
        segmentation=SegmentationModel(predictor, 1, boundary_model or make_song_model()),
    )


class Part(NamedTuple):
    duration_s: int
    kind: int = MUSIC
    genres: tuple = JAZZ
    track_id: int = 0
    """Parts with the same ID have similar embeddings."""
    anomaly: str | None = None
    title: str | None = None
    level_db: float = 0.0
    """Relative to full programme level."""
    offset: float = 0.0
    """Added to the first dimension of the embeddings, to make a contrasting section."""


def make_evidence(kind):
    return [0.0 if other_kind == kind else -MAX_EVIDENCE for other_kind in range(4)]


def run_segmenter(*parts, model=None, closes=True, **options):
    model = model or make_model()
    options = Options(**options)
    dimension_count = model.segmentation.boundary_model.contrast.shape[1]
    tracker = DeadAirTracker(options.dead_air_s)
    generator = np.random.default_rng(0)
    events = []
    segmenter = Segmenter(model, options, tracker, PatchScheduler(model.features))
    for part in parts:
        centre = np.random.default_rng(part.track_id).normal(0, 4 / dimension_count**0.5, dimension_count)
        for age_s in range(1, part.duration_s + 1):
            audible = part.kind != SILENCE
            tracker.push(audible, Anomaly(part.anomaly, age_s) if part.anomaly and age_s >= 3 else None)
            second = SecondFeatures(
                audible,
                logit(np.array(part.genres)),
                np.zeros(5),
                make_evidence(part.kind),
                part.title,
                bool(part.anomaly),
            )
            embedding = centre + generator.normal(0, 1 / dimension_count**0.5, dimension_count)
            embedding[0] += part.offset
            if isinstance(model.segmentation.boundary_model, SongBoundaryModel):
                contours = np.r_[np.full(LEVEL_COUNT, part.level_db), np.zeros(ONSET_COUNT)]
                (embedding,) = append_details(embedding[None], np.ones((1, 257)), contours[None])
            events += segmenter.push(second, embedding)
    return events + segmenter.close() if closes else events


def list_segments(events, *fields):
    return [
        (event.start, event.end, *(getattr(event, name) for name in fields))
        for event in events
        if isinstance(event, Segment)
    ]


def list_changes(events):
    return [(event.start, event.genres[:1]) for event in events if isinstance(event, Change)]
