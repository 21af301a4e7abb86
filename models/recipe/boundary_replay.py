"""Runs the segmenter on cached features, to select the boundary model's thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from recipe.boundary_data import ProgrammeFeatures
from recipe.boundary_metrics import ProgrammeScore
from streamgenre.arrays import Floats
from streamgenre.dsp.features import Features
from streamgenre.events import Change, Segment
from streamgenre.model.model import Model
from streamgenre.model.predictors import Predictor
from streamgenre.model.segmentation import SegmentationModel, SongBoundaryModel
from streamgenre.pipeline.boundaries import compute_kind_evidence
from streamgenre.pipeline.dead_air import DeadAirTracker
from streamgenre.pipeline.options import Options
from streamgenre.pipeline.patches import PatchScheduler
from streamgenre.pipeline.segment_buffer import SecondFeatures, SegmentBuffer
from streamgenre.pipeline.segmenter import Segmenter
from streamgenre.pipeline.song_features import append_details
from streamgenre.training.segmentation_metrics import TimelineItem

LOG_ODDS_THRESHOLDS = (-1.75, -1.25, -0.75, -0.25)
WITHDRAWAL_MARGIN = 2.0
"""A boundary is withdrawn early only this far below the threshold, so that change events do not toggle."""
FALSE_CHANGE_COST = 0.002
"""The cost of one false change event an hour, relative to boundary F and the share of songs in one segment."""


class ProgrammeSeconds(NamedTuple):
    """The arguments of `SongHistory.push` for each second."""

    rows: Floats
    is_audible: list[bool]
    evidence: list[list[float]]


class _BoundarySegmenter(Segmenter):
    """A segmenter that predicts no genres, on which a SongBoundaryModel does not depend."""

    def _compute_vector(self, buffer: SegmentBuffer) -> None:
        return None

    def _run_tagger_if_due(self) -> bool:
        return False


def compute_seconds(
    model: SongBoundaryModel, programme: ProgrammeFeatures, kind_predictor: Predictor
) -> ProgrammeSeconds:
    means, spectra = programme.means.astype(np.float32), programme.spectra.astype(np.float32)
    return ProgrammeSeconds(
        append_details(model.compute_embeddings(means, spectra), spectra, programme.contours),
        programme.is_audible.tolist(),
        compute_kind_evidence(kind_predictor(means).scores, programme.is_audible).tolist(),
    )


def replay_programme(
    boundary_model: SongBoundaryModel, programme: ProgrammeFeatures, kind_predictor: Predictor
) -> list[Change | Segment]:
    segmentation = SegmentationModel(kind_predictor, 1, boundary_model)
    model = Model(
        name="replay",
        genre_predictor=kind_predictor,
        labels=(),
        taxonomy={},
        features=Features(),
        window_s=1,
        segmentation=segmentation,
    )
    options, no_features = Options(), np.zeros(0)
    dead_air = DeadAirTracker(options.dead_air_s)
    segmenter = _BoundarySegmenter(model, options, dead_air, PatchScheduler(model.features))
    events = []
    for row, audible, evidence in zip(*compute_seconds(boundary_model, programme, kind_predictor), strict=True):
        dead_air.push(audible, None)
        events += segmenter.push(SecondFeatures(audible, no_features, no_features, evidence), row)
    return events + segmenter.close()


def score_programmes(
    model: SongBoundaryModel, programmes: Sequence[ProgrammeFeatures], kind_predictor: Predictor
) -> dict[str, float]:
    score = ProgrammeScore()
    for programme in programmes:
        timeline = [TimelineItem(row.start, row.end, row.kind, frozenset()) for row in programme.timeline]
        score.add_programme(timeline, programme.roles, replay_programme(model, programme, kind_predictor))
    return score.compute_metrics()


def _compute_objective(
    model: SongBoundaryModel, programmes: Sequence[ProgrammeFeatures], kind_predictor: Predictor
) -> float:
    songs = score_programmes(model, [item for item in programmes if "song" in item.roles], kind_predictor)
    clips = score_programmes(model, [item for item in programmes if "song" not in item.roles], kind_predictor)
    print(f"validation at {model.change_log_odds}: whole songs {songs}; clips {clips}", flush=True)
    accuracy = songs["songs_in_one_segment"] + songs["boundary_f"] + clips["boundary_f"]
    return accuracy - FALSE_CHANGE_COST * songs["false_changes_per_hour"]


def select_thresholds(
    model: SongBoundaryModel, programmes: Sequence[ProgrammeFeatures], kind_predictor: Predictor, job_count: int
) -> SongBoundaryModel:
    """Return `model` with the one of LOG_ODDS_THRESHOLDS that segments `programmes` best."""
    models = [
        replace(model, change_log_odds=value, withdrawal_log_odds=value - WITHDRAWAL_MARGIN, final_log_odds=value)
        for value in LOG_ODDS_THRESHOLDS
    ]
    objectives = Parallel(job_count)(delayed(_compute_objective)(item, programmes, kind_predictor) for item in models)
    return models[int(np.argmax(objectives))]
