"""Migrations of the part tree in `model.json`, each from one format version to the next."""

from collections.abc import Callable
from typing import Any

_V1_TAG_RENAMES = {
    "Model": "audio-model",
    "TableModel": "table-model",
    "Features": "features",
    "Network": "encoder",
    "FilterBanks": "filter-banks",
    "Ear": "boundaries",
    "LinearBank": "linear-scorer",
    "Trees": "trees",
    "TreeBank": "tree-scorer",
    "LinearChooser": "linear-chooser",
    "TreeChooser": "tree-chooser",
    "Neighbours": "neighbours",
    "NeighbourPosterior": "ml-knn",
    "NeighbourRegression": "iblr",
    "Columns": "columns",
    "Independent": "binary-relevance",
    "Powerset": "label-powerset",
    "Labelsets": "rakel",
    "Pairwise": "calibrated-label-ranking",
    "LabelTree": "homer",
    "Branch": "branch",
    "Hierarchy": "genre-hierarchy",
    "Ensemble": "ensemble",
    "Calibrated": "calibrated",
    "Thresholded": "thresholded",
    "Substituted": "label-substitution",
    "Vote": "cross-source-vote",
}


def _build_v1_front_end(frame_samples: int) -> dict[str, Any]:
    hop_samples = next((hop for hop in (125, 250, 500, 1000) if frame_samples < 3 * hop), 2000)
    fields = {"sample_rate": 16000, "frame_samples": frame_samples, "hop_samples": hop_samples, "input": "magnitude"}
    return {"part": "front-end", "fields": fields}


def _migrate_v1_to_v2(value: Any) -> Any:
    """Migrate a version 1 tree, whose tags are class names and whose front ends are implicit."""
    if isinstance(value, list):
        return [_migrate_v1_to_v2(item) for item in value]
    if not isinstance(value, dict) or "part" not in value:
        return value
    fields = {name: _migrate_v1_to_v2(field) for name, field in value["fields"].items()}
    if "bank" in fields:
        fields["scorer"] = fields.pop("bank")
    match value["part"]:
        case "Model":
            fields["boundaries"] = fields.pop("ear")
            if (sample_rate := fields.pop("sample_rate")) != 16000:
                raise ValueError(f"sample_rate must be 16000, not {sample_rate!r}")
        case "Features":
            fields = {"encoder": fields["network"], "filters": fields["banks"]}
        case "Network":
            fields["front_end"] = _build_v1_front_end(512)
        case "FilterBanks":
            fields["front_end"] = _build_v1_front_end(fields.pop("frame_samples"))
        case "Ear":
            novelty = {"contrast": fields.pop("contrast"), "threshold": fields.pop("novelty")}
            fields["joins"] = {"part": "novelty", "fields": novelty}
    return {"part": _V1_TAG_RENAMES[value["part"]], "fields": fields}


def _migrate_v2_to_v3(root: Any) -> Any:
    """Migrate a version 2 tree, which has no error rates."""
    return root | {"fields": root["fields"] | {"error_rates": None}}


MODEL_MIGRATIONS: tuple[Callable[[Any], Any], ...] = (_migrate_v1_to_v2, _migrate_v2_to_v3)
"""Entry i migrates version i + 1 to i + 2. Append only."""
