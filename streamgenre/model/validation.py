"""Runs every part of a model once, so that an invalid file fails on loading and not in the middle of a stream."""

from dataclasses import asdict

import msgspec
import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import FeatureExtractor, Features
from streamgenre.dsp.networks import PATCH_S, PatchBuffer
from streamgenre.dsp.spectrum import FRAME_SAMPLES, FrontEnd
from streamgenre.model.error_rates import RATED_KINDS, ErrorRates
from streamgenre.model.model import Model, TableModel
from streamgenre.model.segmentation import (
    BOUNDARY_FEATURE_COUNT,
    SONG_FEATURE_COUNT,
    BoundaryClassifier,
    SegmentationModel,
    SongBoundaryModel,
)

PROBE_ROW_COUNT = 7
MAX_WINDOW_S = 10
MAX_PATCH_INTERVAL_S = 45
"""A segment retains the patches of at least this many recent seconds."""
FRAME_SIZES = range(64, SAMPLE_RATE + 1)


def _require_true(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _require_finite_array(values: Floats, expected_shape: tuple[int, ...], name: str) -> None:
    _require_true(values.shape == expected_shape, f"{name}: expected shape {expected_shape}, got {values.shape}")
    _require_true(np.isfinite(values).all(), f"{name}: not all values are finite")


def _make_probe_vectors(width: int) -> Floats:
    """Return deterministic pseudo-random vectors, (PROBE_ROW_COUNT, width)."""
    return np.sin(np.arange(PROBE_ROW_COUNT * width) ** 2.0).reshape(PROBE_ROW_COUNT, width)


def _validate_front_ends(features: Features) -> None:
    _require_true(
        features.encoder or (features.filters and not features.tagger),
        "the features need an encoder, or filter banks and no tagger",
    )
    for name, front_end in features.front_ends.items():
        frame_samples = front_end.frame_samples if name == "handmade" else FRAME_SAMPLES
        input_type = "mel power" if name == "tagger" else "magnitude"
        is_supported = frame_samples in FRAME_SIZES and front_end == FrontEnd.from_frame_size(frame_samples, input_type)
        _require_true(is_supported, f"this release does not support the front end of the {name} features: {front_end}")


def _validate_segmentation(segmentation: SegmentationModel, texture: Floats, means: Floats, spectra: Floats) -> None:
    _require_finite_array(segmentation.kind_predictor(texture).scores, (len(texture), 3), "kind scores")
    boundary_model = segmentation.boundary_model
    embeddings = boundary_model.compute_embeddings(means, spectra)
    _require_finite_array(embeddings, (len(means), boundary_model.contrast.shape[1]), "boundary embeddings")
    if isinstance(boundary_model, BoundaryClassifier):
        threshold = boundary_model.min_step_distance
        for scorer in (boundary_model.early_scorer, boundary_model.late_scorer):
            _require_finite_array(scorer(np.zeros((1, BOUNDARY_FEATURE_COUNT))), (1, 1), "boundary scores")
    elif isinstance(boundary_model, SongBoundaryModel):
        threshold = boundary_model.min_step_distance
        hidden = boundary_model.hidden_layer(np.zeros((1, SONG_FEATURE_COUNT)))
        _require_finite_array(boundary_model.output_layer(hidden), (1, 1), "boundary scores")
        limits = [boundary_model.change_log_odds, boundary_model.withdrawal_log_odds, boundary_model.final_log_odds]
        _require_finite_array(np.array(limits, float), (3,), "boundary thresholds")
    else:
        threshold = boundary_model.threshold
    _require_true(threshold > 0, f"the track boundary threshold must be positive, not {threshold}")


def _validate_audio_pipeline(model: Model) -> None:
    features = model.features
    _validate_front_ends(features)
    for window_s in (model.window_s, model.segmentation.kind_window_s):
        _require_true(
            isinstance(window_s, int) and 1 <= window_s <= MAX_WINDOW_S,
            f"a window must be an integer from 1 to {MAX_WINDOW_S} s, not {window_s!r}",
        )
    extractor = FeatureExtractor(features, -np.inf)
    sweep = np.sin(np.arange(PATCH_S * SAMPLE_RATE) ** 2 * 1e-5).astype(np.float32).reshape(PATCH_S, SAMPLE_RATE)
    extractor.push(sweep[:1])
    moments, _, magnitude = extractor.push(sweep)
    tagger_residual = None
    if features.tagger:
        interval_s = features.tagger.late_interval_s
        _require_true(
            isinstance(interval_s, int) and PATCH_S <= interval_s <= MAX_PATCH_INTERVAL_S,
            f"a patch interval must be an integer from {PATCH_S} to {MAX_PATCH_INTERVAL_S} s, not {interval_s!r}",
        )
        patch_buffer = PatchBuffer(features.tagger)
        for spectra, mean in zip(magnitude, moments.mean, strict=True):
            patch_buffer.push(spectra, mean[: features.encoder_width], audible=True)
        tagger_residual = patch_buffer.run_tagger()
    vectors = features.compute_vectors(moments, tagger_residual)
    _require_finite_array(vectors, (PATCH_S, features.width), "feature vectors")
    for migration in model.feature_migrations:
        migrated = migration(_make_probe_vectors(len(migration.weights)))
        _require_finite_array(migrated, (PROBE_ROW_COUNT, features.width), "migrated feature vectors")
    _validate_segmentation(model.segmentation, features.compute_texture(moments), moments.mean, magnitude.mean(axis=1))


def _validate_error_rates(rates: ErrorRates) -> None:
    msgspec.convert(asdict(rates), ErrorRates)
    kinds = {kind for matrix in rates.kinds.values() for true, row in matrix.items() for kind in (true, *row)}
    _require_true(kinds <= set(RATED_KINDS), f"the error rates' kinds must be among {RATED_KINDS}")


def validate_model(model: Model | TableModel) -> None:
    """Raise ValueError if the parts of `model` are inconsistent. An exception from a part itself propagates."""
    _require_true(
        isinstance(model, Model | TableModel) and isinstance(model.name, str), "the root part is not a named model"
    )
    _require_true(all(isinstance(label, str) for label in model.labels), "a label is not a string")
    if model.error_rates is not None:
        _validate_error_rates(model.error_rates)
    if isinstance(model, Model):
        _validate_audio_pipeline(model)
    vectors = _make_probe_vectors(model.features.width if isinstance(model, Model) else len(model.columns))
    if model.background is not None:
        _require_finite_array(model.background, (len(model.background), vectors.shape[1]), "background vectors")
    for batch in (vectors, vectors[:1]):
        scores, predicted = model.predict(batch)
        _require_finite_array(scores * predicted, (len(batch), len(model.labels)), "genre scores")
        model.predict_genres(batch)
