"""The model file: a ZIP of `model.json` and the arrays that it references. docs/training.md has the format.

The tags and the stored field names are the file format: changing one needs a new format version and a migration. A
class can be renamed freely, and an attribute with an entry in `_STORED_FIELD_NAMES`.
"""

import dataclasses
import io
import json
import os
import zipfile
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from streamgenre.dsp.features import Features
from streamgenre.dsp.handcrafted import FilterBanks
from streamgenre.dsp.networks import Encoder, Tagger
from streamgenre.dsp.spectrum import FrontEnd
from streamgenre.errors import ModelError
from streamgenre.files import write_atomically
from streamgenre.model import BUNDLED_MODEL_NAME, predictors, scorers
from streamgenre.model.error_rates import ErrorRates
from streamgenre.model.meta_predictors import (
    CalibratedPredictor,
    ConfidenceCalibrator,
    CrossSourceVotePredictor,
    EnsemblePredictor,
    FineTunedPredictor,
    LabelSelector,
    ScoreNormalizer,
    SubstitutionPredictor,
    ThresholdPredictor,
)
from streamgenre.model.migrations import MODEL_MIGRATIONS
from streamgenre.model.model import Classifier, FeatureMigration, Model, TableModel
from streamgenre.model.segmentation import BoundaryClassifier, NoveltyModel, SegmentationModel, SongBoundaryModel
from streamgenre.model.validation import validate_model
from streamgenre.text import replace_surrogates

MODEL_FORMAT_NAME = "streamgenre-model"
MODEL_FORMAT_VERSION = len(MODEL_MIGRATIONS) + 1
MAX_MODEL_BYTES = 2 << 30

PART_CLASSES: dict[str, type] = {
    "audio-model": Model,
    "table-model": TableModel,
    "features": Features,
    "feature-migration": FeatureMigration,
    "front-end": FrontEnd,
    "encoder": Encoder,
    "tagger": Tagger,
    "filter-banks": FilterBanks,
    "boundaries": SegmentationModel,
    "novelty": NoveltyModel,
    "join-judge": BoundaryClassifier,
    "song-boundaries": SongBoundaryModel,
    "linear-scorer": scorers.LinearScorer,
    "trees": scorers.FlatTrees,
    "tree-scorer": scorers.TreeScorer,
    "linear-chooser": scorers.LinearLabelSetClassifier,
    "tree-chooser": scorers.TreeLabelSetClassifier,
    "neighbours": scorers.NeighbourIndex,
    "ml-knn": predictors.MlKnnPredictor,
    "iblr": predictors.IblrPredictor,
    "columns": predictors.ColumnSlicePredictor,
    "binary-relevance": predictors.BinaryRelevancePredictor,
    "label-powerset": predictors.LabelPowersetPredictor,
    "rakel": predictors.RakelPredictor,
    "calibrated-label-ranking": predictors.LabelRankingPredictor,
    "homer": predictors.HomerPredictor,
    "branch": predictors.SubgenreBranch,
    "genre-hierarchy": predictors.HierarchyPredictor,
    "ensemble": EnsemblePredictor,
    "calibrated": CalibratedPredictor,
    "thresholded": ThresholdPredictor,
    "label-substitution": SubstitutionPredictor,
    "cross-source-vote": CrossSourceVotePredictor,
    "shares": ScoreNormalizer,
    "shortlist": LabelSelector,
    "confidence": ConfidenceCalibrator,
    "taught": FineTunedPredictor,
    "error-rates": ErrorRates,
}
PART_TAGS = {part_class: tag for tag, part_class in PART_CLASSES.items()}

_STORED_FIELD_NAMES: dict[str, dict[str, str]] = {
    "audio-model": {"genre_predictor": "genre", "metadata": "about", "segmentation": "boundaries"},
    "table-model": {"genre_predictor": "genre", "metadata": "about"},
    "tagger": {"estimate_weights": "guess_weights", "estimate_bias": "guess_bias"},
    "boundaries": {"kind_predictor": "kind", "boundary_model": "joins"},
    "join-judge": {"min_step_distance": "least_jump", "early_scorer": "opening", "late_scorer": "review"},
    "tree-scorer": {"positive_fraction": "share"},
    "linear-chooser": {"label_sets": "sets"},
    "tree-chooser": {"majority_class": "best", "label_fractions": "shares", "label_sets": "sets"},
    "label-powerset": {"classifier": "chooser"},
    "calibrated-label-ranking": {"label_count": "labels"},
    "genre-hierarchy": {"genre_predictor": "top", "fallback_label": "commonest"},
    "thresholded": {"max_label_count": "most"},
    "cross-source-vote": {
        "target_predictor": "home",
        "auxiliary_predictors": "guests",
        "target_weight": "home_weight",
        "min_vote_fraction": "share",
    },
    "label-substitution": {"ancestor_columns": "ancestor"},
    "shares": {"parents": "parent", "residual_score": "rest"},
    "shortlist": {
        "parents": "parent",
        "min_subgenre_ratio": "subgenre_share",
        "min_score_ratio": "closeness",
        "max_genre_count": "most",
    },
}
"""For each tag, the attributes that the file stores under another name. Add an entry when an attribute is renamed."""


def _get_stored_names(tag: str) -> dict[str, str]:
    """Map each attribute of the part `tag` to its field name in the file."""
    renamed = _STORED_FIELD_NAMES.get(tag, {})
    return {field.name: renamed.get(field.name, field.name) for field in dataclasses.fields(PART_CLASSES[tag])}


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes) -> str:
    archive.writestr(zipfile.ZipInfo(name), content)  # No timestamp, so that the file is reproducible.
    return name


def _encode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    """Return `value` as a JSON tree, and write its arrays and byte strings to `archive`."""
    if dataclasses.is_dataclass(value):
        tag = PART_TAGS[type(value)]
        fields = {
            stored_name: _encode_value(getattr(value, name), archive)
            for name, stored_name in _get_stored_names(tag).items()
        }
        return {"part": tag, "fields": fields}
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return {"array": _write_member(archive, f"{len(archive.filelist)}.npy", buffer.getvalue())}
    if isinstance(value, bytes):
        return {"bytes": _write_member(archive, f"{len(archive.filelist)}.bin", value)}
    if isinstance(value, tuple):
        return [_encode_value(item, archive) for item in value]
    if isinstance(value, dict):
        return {"map": value}
    return value.item() if isinstance(value, np.generic) else value


def _decode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    match value:
        case {"part": tag, "fields": fields}:
            attributes = {stored_name: name for name, stored_name in _get_stored_names(tag).items()}
            return PART_CLASSES[tag](
                **{attributes[stored_name]: _decode_value(field, archive) for stored_name, field in fields.items()}
            )
        case {"array": name}:
            return np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
        case {"bytes": name}:
            return archive.read(name)
        case {"map": entries}:
            return entries
        case list():
            return tuple(_decode_value(item, archive) for item in value)
    return value


def save_model(model: Classifier, path: Path) -> None:
    """Write `model` to `path` atomically."""
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        manifest = {
            "format": MODEL_FORMAT_NAME,
            "version": MODEL_FORMAT_VERSION,
            "model": _encode_value(model, archive),
        }
        _write_member(archive, "model.json", json.dumps(manifest, indent=1).encode())


def load_classifier(path: str | os.PathLike[str]) -> Model | TableModel:
    """Load and validate a model of audio or of precomputed features. Raise ModelError on any failure."""
    if os.fspath(path) == BUNDLED_MODEL_NAME:
        return _load_bundled_model()
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.filelist) > MAX_MODEL_BYTES:
                raise ModelError(f"{path}: the uncompressed size exceeds the limit of {MAX_MODEL_BYTES >> 30} GiB")
            manifest = json.loads(archive.read("model.json"))
            # A label named after a non-UTF-8 directory has lone surrogates, which events and SQLite cannot encode.
            manifest = json.loads(replace_surrogates(json.dumps(manifest, ensure_ascii=False)))
            if manifest["format"] != MODEL_FORMAT_NAME:
                raise ValueError(f"format is {manifest['format']!r}, not {MODEL_FORMAT_NAME!r}")
            if manifest["version"] > MODEL_FORMAT_VERSION:
                raise ModelError(
                    f"{path}: model format {manifest['version']} is newer than this release supports"
                    f" ({MODEL_FORMAT_VERSION}); upgrade streamgenre"
                )
            tree = manifest["model"]
            for migrate in MODEL_MIGRATIONS[manifest["version"] - 1 :]:
                tree = migrate(tree)
            model: Model | TableModel = _decode_value(tree, archive)
            validate_model(model)
            return model
    except ModelError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ModelError(f"{path}: cannot read the model: {error.strerror}") from error
    except Exception as error:  # Corruption can surface anywhere in zipfile, json, NumPy or ONNX Runtime.
        raise ModelError(f"{path}: corrupt, or not a streamgenre model ({error})") from error


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """Load and validate a model that labels audio.

    Args:
        path: A model file written by `streamgenre train`. None (the default) or "bundled" selects the bundled model,
            which is loaded once in each process.

    Raises:
        ModelError: The file is unreadable, corrupt or in a newer format, or its model was trained on precomputed
            features.
    """
    model = load_classifier(BUNDLED_MODEL_NAME if path is None else path)
    if isinstance(model, TableModel):
        raise ModelError(f"{path}: the model was trained on a table of features, so it cannot label audio")
    return model


def read_format_version(path: str | os.PathLike[str]) -> int:
    """Return the format version stored in a model file that `load_classifier` accepts."""
    with zipfile.ZipFile(_get_bundled_path() if os.fspath(path) == BUNDLED_MODEL_NAME else path) as archive:
        return int(json.loads(archive.read("model.json"))["version"])


def _get_bundled_path() -> str:
    return str(resources.files("streamgenre") / "bundled.sgm")


@cache
def _load_bundled_model() -> Model:
    return load_model(_get_bundled_path())
