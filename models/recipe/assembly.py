"""Assembles the two networks, the boundary model and the genre ensemble into a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from recipe.boundaries import fit_boundary_model
from recipe.confidence import fit_confidence
from recipe.corpus import CorpusClip, read_clips
from recipe.encoder.export import KIND_COLUMNS
from recipe.encoder.network import KINDS
from recipe.error_rates import add_error_rates
from recipe.feature_migrations import fit_feature_migrations
from recipe.genre_predictor import build_genre_predictor
from recipe.genres import LABELS, TAXONOMY
from recipe.heads import MEMBER_COUNT, fit_genre_heads
from recipe.tagger.build import ExampleFeatures
from streamgenre.arrays import Floats
from streamgenre.dsp.features import Features
from streamgenre.model.model import Model
from streamgenre.model.predictors import ColumnSlicePredictor, LabelPowersetPredictor, Predictor
from streamgenre.model.scorers import LinearLabelSetClassifier, LinearScorer
from streamgenre.model.segmentation import SegmentationModel
from streamgenre.training.fine_tuning import sample_background
from streamgenre.training.fit import DEFAULT_WINDOW_S

MODEL_NAME = "streamgenre-24-v4"
MUSIC_LOG_PRIOR = 0.5
"""Added to the logit of music, so that rap and sparse vocals are less often taken for talk over a music bed."""


def select_clip_vectors(examples: ExampleFeatures, clips: list[CorpusClip]) -> Floats:
    """Return the vector of the unaltered excerpt at the start of each of `clips`."""
    rows = {examples.clip_keys[row]: row for row in np.flatnonzero(~examples.is_altered)[::-1]}
    return examples.vectors[[rows[clip.key] for clip in clips]]


def build_kind_predictor() -> Predictor:
    """Return the softmax of the encoder's kind logits."""
    scorer = LinearScorer(np.eye(len(KINDS)), MUSIC_LOG_PRIOR * (np.array(KINDS) == "music"))
    softmax = LinearLabelSetClassifier(scorer, np.eye(len(KINDS), dtype=bool))
    return ColumnSlicePredictor(LabelPowersetPredictor(softmax), *KIND_COLUMNS)


def assemble_model(
    features: Features,
    examples: ExampleFeatures,
    tag_names: list[str],
    corpus: Path,
    work_directory: Path,
    job_count: int,
) -> Model:
    """Fit every part of the model but its networks, on the train split."""
    all_clips = read_clips(corpus, "train", "music")
    all_vectors = select_clip_vectors(examples, all_clips)
    clips = [clip for clip in all_clips if clip.genres and not clip.is_whole_song]
    vectors, kind_predictor = select_clip_vectors(examples, clips), build_kind_predictor()
    heads = fit_genre_heads(examples, clips, vectors, tag_names)
    boundary_model = fit_boundary_model(corpus, features, kind_predictor, work_directory, job_count)
    model = Model(
        name=MODEL_NAME,
        features=features,
        window_s=DEFAULT_WINDOW_S,
        segmentation=SegmentationModel(kind_predictor, kind_window_s=1, boundary_model=boundary_model),
        genre_predictor=build_genre_predictor(heads, clips, vectors),
        labels=LABELS,
        taxonomy=TAXONOMY,
        feature_migrations=fit_feature_migrations(features, all_clips, all_vectors, work_directory, job_count),
        metadata={
            "learner": f"max rule over {MEMBER_COUNT} members of Binary Relevance",
            "data": "built on musicnn, and taught by an FCN and YAMNet; models/README.md gives its accuracy and terms",
            "musicnn": "by Jordi Pons and Xavier Serra; ISC licence, as in NOTICE",
        },
    )
    background = sample_background(model, all_vectors)
    model = replace(model, confidence=fit_confidence(model, clips, vectors), background=background)
    return add_error_rates(model, corpus, job_count)
