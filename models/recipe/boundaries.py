"""Fits the song boundary model on programmes from the train split, and selects its thresholds on other albums."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.signal
from joblib import Parallel, delayed
from numpy.random import Generator
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from recipe.boundary_data import BIN_COUNT, ProgrammeFeatures, render_programmes
from recipe.boundary_replay import ProgrammeSeconds, compute_seconds, select_thresholds
from streamgenre.arrays import Bools, Floats
from streamgenre.dsp.features import Features
from streamgenre.model.predictors import Predictor
from streamgenre.model.scorers import LinearScorer
from streamgenre.model.segmentation import SONG_FEATURE_COUNT, SongBoundaryModel, compute_spectral_shape
from streamgenre.pipeline.boundaries import MAX_REVIEW_S, STEP_S, BoundaryContext, StepPeakFinder
from streamgenre.pipeline.review import MAX_INTERLUDE_S
from streamgenre.pipeline.song_boundaries import MAX_MOVE_S, SCORING_AGES_S
from streamgenre.pipeline.song_features import SongHistory
from streamgenre.training.fit import fit_contrast

EMBEDDING_WIDTH = 64
CANDIDATES_PER_HOUR = 500
"""Sets the minimum step distance."""
TOLERANCE_S = 2.0
"""A candidate within this distance of a true boundary is positive."""
IGNORED_DISTANCE_S = 2.8
"""A candidate between TOLERANCE_S and this distance is neither positive nor negative."""
REVIEW_AGES_S = (*SCORING_AGES_S, 40, MAX_REVIEW_S)
NEGATIVE_PROBABILITY = 0.25
"""This fraction of the negative examples is used, and each is weighted to compensate."""
FOLD_COUNT = 3
NETWORK_COUNT = 6
UNIT_COUNT = 48
EPOCH_COUNT = 12
WEIGHT_DECAY = 0.3


class _Example(NamedTuple):
    context: BoundaryContext
    is_boundary: bool


def _iter_music_intervals(programme: ProgrammeFeatures) -> Iterator[slice]:
    """Yield the seconds of each track, without those that a transition may affect."""
    for row in programme.timeline:
        if row.kind == "music" and row.end - row.start >= 17:
            yield slice(int(row.start) + 3, int(row.end) - 2)


def fit_embedding(programmes: Sequence[ProgrammeFeatures]) -> SongBoundaryModel:
    """Return a model with a fitted embedding and candidate threshold, and with placeholders for the rest."""
    tracks = []
    for programme in programmes:
        features = np.c_[programme.means, compute_spectral_shape(programme.spectra.astype(np.float32))]
        for interval in _iter_music_intervals(programme):
            blocks = features[interval][programme.is_audible[interval]]
            blocks = blocks[: len(blocks) // 4 * 4].reshape(-1, 4, features.shape[1])
            tracks += [np.concatenate(blocks[:: 1 + len(blocks) // 12])] if len(blocks) >= 3 else []
    contrast = fit_contrast(tracks, EMBEDDING_WIDTH).astype(np.float32)
    centre = np.mean([track.mean(axis=0) for track in tracks], axis=0) @ contrast
    layers = LinearScorer(np.zeros((SONG_FEATURE_COUNT, 1)), np.zeros(1)), LinearScorer(np.zeros((1, 1)), np.zeros(1))
    model = SongBoundaryModel(contrast[:-BIN_COUNT], contrast[-BIN_COUNT:], centre, 0.0, *layers, 0.0, 0.0, 0.0)
    peaks = np.sort(np.concatenate([_find_step_peaks(model, programme) for programme in programmes]))
    hours = sum(len(programme.means) for programme in programmes) / 3600
    return replace(model, min_step_distance=float(peaks[-round(CANDIDATES_PER_HOUR * hours)]))


def _find_step_peaks(model: SongBoundaryModel, programme: ProgrammeFeatures) -> Floats:
    """Return the local maxima of the step distance."""
    sums = model.compute_embeddings(programme.means, programme.spectra.astype(np.float32)).cumsum(axis=0, dtype=float)
    steps = (sums[2 * STEP_S :] - 2 * sums[STEP_S:-STEP_S] + sums[: -2 * STEP_S]) / STEP_S
    distances = np.vecdot(steps, steps)
    return distances[scipy.signal.find_peaks(distances)[0]]


def _find_candidates(model: SongBoundaryModel, seconds: ProgrammeSeconds) -> list[int]:
    history = SongHistory(EMBEDDING_WIDTH)
    peak_finder = StepPeakFinder(history.embeddings, model.min_step_distance, SCORING_AGES_S[:2])
    positions = set()
    for row in zip(*seconds, strict=True):
        history.push(*row)
        positions.update(peak_finder.update(STEP_S))
    return sorted(positions)


def _iter_contexts(start_s: int, head_end_s: int, position_s: int, end_s: int) -> Iterator[BoundaryContext]:
    """Yield the contexts in which a boundary at `position_s` is scored, if the item after it ends at `end_s`."""
    for age_s in REVIEW_AGES_S:
        if position_s + age_s <= end_s + STEP_S:  # The next boundary takes STEP_S to detect.
            yield BoundaryContext(start_s, head_end_s, position_s, position_s + age_s)
    if STEP_S <= end_s - position_s < MAX_REVIEW_S and head_end_s == position_s:
        yield BoundaryContext(start_s, head_end_s, position_s, end_s, is_tail_closed=True)


def _draw_head(start_s: int, position_s: int, rng: Generator) -> tuple[int, int]:
    """Return the head of a false boundary in a track that began at `start_s`. One in ten ends before an interlude."""
    interlude_s = int(rng.integers(STEP_S, MAX_INTERLUDE_S)) if rng.random() < 0.1 else 0
    return start_s, max(position_s - interlude_s, start_s + STEP_S)


def _iter_examples(programme: ProgrammeFeatures, candidates: Sequence[int], rng: Generator) -> Iterator[_Example]:
    """Yield the evaluations that the detector would make, had it found every other boundary."""
    timeline = programme.timeline
    for index, row in enumerate(timeline):
        if row.kind != "music":
            continue
        start_s, end_s = round(row.start), round(row.end)
        follows_track = index > 0 and timeline[index - 1].kind == "music"
        pending_start_s = round(timeline[index - 1].start) if follows_track else start_s
        following = timeline[index + 1 : index + 3]
        for position_s in (position_s for position_s in candidates if position_s > row.start + IGNORED_DISTANCE_S):
            if position_s < row.end - IGNORED_DISTANCE_S:
                contexts = _iter_contexts(*_draw_head(start_s, position_s, rng), position_s, end_s)
                yield from (_Example(context, False) for context in contexts if rng.random() < NEGATIVE_PROBABILITY)
                if follows_track and position_s - start_s <= MAX_MOVE_S:
                    yield _Example(BoundaryContext(pending_start_s, position_s, position_s, position_s + STEP_S), False)
            elif abs(position_s - row.end) <= TOLERANCE_S and following and following[0].kind == "music":
                contexts = _iter_contexts(start_s, position_s, position_s, round(following[0].end))
                for context in contexts:
                    yield _Example(context, True)
                    if follows_track and end_s - start_s < MAX_REVIEW_S and rng.random() < 0.3:
                        yield _Example(context._replace(head_start_s=pending_start_s), True)
        if len(following) == 2 and following[0].kind == "speech" and following[0].end - row.end <= MAX_INTERLUDE_S:
            contexts = _iter_contexts(start_s, end_s, round(following[1].start), round(following[1].end))
            yield from (_Example(context, True) for context in contexts)


def extract_examples(
    model: SongBoundaryModel, programme: ProgrammeFeatures, kind_predictor: Predictor, seed: int
) -> tuple[Floats, Bools]:
    """Return the features and the targets of the examples in `programme`."""
    seconds = compute_seconds(model, programme, kind_predictor)
    examples_by_end: dict[int, list[_Example]] = {}
    for example in _iter_examples(programme, _find_candidates(model, seconds), np.random.default_rng(seed)):
        if example.context.tail_end_s - example.context.head_end_s <= MAX_REVIEW_S:
            examples_by_end.setdefault(example.context.tail_end_s, []).append(example)
    history = SongHistory(EMBEDDING_WIDTH)
    features, targets = [], []
    for now_s, row in enumerate(zip(*seconds, strict=True), 1):
        history.push(*row)
        for context, is_boundary in examples_by_end.get(now_s, ()):
            features.append(history.extract_features(context))
            targets.append(is_boundary)
    return np.array(features), np.array(targets)


def extract_training_set(
    programmes: Sequence[ProgrammeFeatures], kind_predictor: Predictor, job_count: int
) -> tuple[Floats, Bools]:
    """Return the examples of `programmes`, in which those of programmes of whole songs occur twice.

    An embedding separates the tracks that it was fitted on too well, so each fold is embedded with the others'. The
    features do not depend on the embedding's axes.
    """
    folds = [index * FOLD_COUNT // len(programmes) for index in range(len(programmes))]
    models = [
        fit_embedding([programme for programme, other in zip(programmes, folds, strict=True) if other != fold])
        for fold in range(FOLD_COUNT)
    ]
    examples = Parallel(job_count)(
        delayed(extract_examples)(models[folds[index]], programme, kind_predictor, index)
        for index, programme in enumerate(programmes)
    )
    examples += [pair for pair, programme in zip(examples, programmes, strict=True) if "song" in programme.roles]
    features, targets = map(np.concatenate, zip(*examples, strict=True))
    return features, targets


def fit_network(model: SongBoundaryModel, features: Floats, targets: Bools) -> SongBoundaryModel:
    """Fit NETWORK_COUNT networks, and store the mean of their log-odds as one wider network."""
    mean, deviation = features.mean(axis=0), features.std(axis=0) + 1e-3
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        networks = [
            MLPClassifier(
                (UNIT_COUNT,),
                alpha=WEIGHT_DECAY,
                batch_size=512,
                learning_rate_init=0.003,
                max_iter=EPOCH_COUNT,
                random_state=seed,
            ).fit((features - mean) / deviation, targets)
            for seed in range(NETWORK_COUNT)
        ]
    weights = np.hstack([network.coefs_[0] for network in networks]) / deviation[:, None]
    bias = np.hstack([network.intercepts_[0] for network in networks]) - mean @ weights
    output_weights = np.vstack([network.coefs_[1] for network in networks]) / NETWORK_COUNT
    output_bias = np.mean([network.intercepts_[1] for network in networks], axis=0) + np.log(NEGATIVE_PROBABILITY)
    return replace(
        model, hidden_layer=LinearScorer(weights, bias), output_layer=LinearScorer(output_weights, output_bias)
    )


def fit_boundary_model(
    corpus: Path, features: Features, kind_predictor: Predictor, work_directory: Path, job_count: int
) -> SongBoundaryModel:
    """Fit every parameter and threshold on the train split. `kind_predictor` takes the encoder's features."""
    assert features.encoder is not None
    programmes = render_programmes(corpus, "fit", features.encoder, work_directory, job_count)
    model = fit_network(fit_embedding(programmes), *extract_training_set(programmes, kind_predictor, job_count))
    programmes = render_programmes(corpus, "validation", features.encoder, work_directory, job_count)
    return select_thresholds(model, programmes, kind_predictor, job_count)
