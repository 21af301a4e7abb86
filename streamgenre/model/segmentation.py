"""The parts of a model that classify kinds and detect track boundaries."""

from dataclasses import dataclass

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.model.predictors import Predictor
from streamgenre.model.scorers import LinearScorer

BOUNDARY_FEATURE_COUNT = 12
"""The length of the vector that `pipeline.boundaries.compute_boundary_features` returns."""
SONG_FEATURE_COUNT = 64
"""The length of the vector that `pipeline.song_features.SongHistory.extract_features` returns."""


@dataclass(frozen=True, eq=False)
class NoveltyModel:
    """Detects boundaries by embedding distance. New verses trigger it too, so the genres must also differ."""

    contrast: Floats
    """(leading features, dimensions): a projection in which tracks differ more than the sections of one track."""
    threshold: float
    """The embedding distance that marks a track boundary."""

    def compute_embeddings(self, means: Floats, spectra: Floats) -> Floats:
        """Return (seconds, dimensions) from each second's feature means. `spectra` is unused."""
        return means[:, : len(self.contrast)] @ self.contrast


def compute_spectral_shape(spectra: Floats) -> Floats:
    """Return level-normalised log spectra, which carry a recording's key, tuning and mastering."""
    logs = np.log(spectra + 1e-3 * spectra.mean(axis=1, keepdims=True) + 1e-9)
    return np.asarray(logs - logs.mean(axis=1, keepdims=True))


def _project_features(means: Floats, spectra: Floats, contrast: Floats, spectral_contrast: Floats) -> Floats:
    shapes = compute_spectral_shape(spectra[:, : len(spectral_contrast)])
    return means[:, : len(contrast)] @ contrast + shapes @ spectral_contrast


@dataclass(frozen=True, eq=False)
class BoundaryClassifier:
    """Distinguishes a new track from a new section of the same track, even within one genre."""

    contrast: Floats
    """(leading features, dimensions), as in NoveltyModel."""
    spectral_contrast: Floats
    """(lowest bins, dimensions): the projection of the spectral shape, which is added to the embedding."""
    min_step_distance: float
    """The minimum embedding distance across a position for it to be a boundary candidate."""
    early_scorer: LinearScorer
    """Scores a candidate's boundary features in the first seconds after it."""
    late_scorer: LinearScorer
    """Scores them again, with much more audio after the candidate."""

    def compute_embeddings(self, means: Floats, spectra: Floats) -> Floats:
        """Return (seconds, dimensions) from each second's feature means and mean magnitude spectrum."""
        return _project_features(means, spectra, self.contrast, self.spectral_contrast)


@dataclass(frozen=True, eq=False)
class SongBoundaryModel:
    """Scores a track boundary from the whole track before it: its material, key, tempo, level and duration."""

    contrast: Floats
    spectral_contrast: Floats
    """Both as in BoundaryClassifier."""
    centre: Floats
    """(dimensions,): the mean projection of music, which is subtracted from each embedding."""
    min_step_distance: float
    hidden_layer: LinearScorer
    """(boundary features, units), followed by a ReLU."""
    output_layer: LinearScorer
    """(units, 1): the log-odds of a boundary."""
    change_log_odds: float
    """A candidate above this becomes a pending boundary."""
    withdrawal_log_odds: float
    """A pending boundary below this is withdrawn before its final review."""
    final_log_odds: float
    """A boundary below this in its final review is withdrawn."""

    def compute_embeddings(self, means: Floats, spectra: Floats) -> Floats:
        """Return (seconds, dimensions) from each second's feature means and mean magnitude spectrum."""
        return _project_features(means, spectra, self.contrast, self.spectral_contrast) - self.centre

    def compute_log_odds(self, features: Floats) -> Floats:
        """Map (..., boundary features) to (...)."""
        return self.output_layer.compute_margins(np.maximum(self.hidden_layer.compute_margins(features), 0))[..., 0]


BoundaryModel = NoveltyModel | BoundaryClassifier | SongBoundaryModel


@dataclass(frozen=True, eq=False)
class SegmentationModel:
    """The parts that determine where segments begin."""

    kind_predictor: Predictor
    """Scores music, speech and noise from the texture vector. Silence is detected by level."""
    kind_window_s: int
    boundary_model: BoundaryModel
