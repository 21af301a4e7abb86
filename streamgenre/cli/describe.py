"""`streamgenre devices` and `streamgenre model`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.cli.options import PATH_TYPE, format_option, model_option
from streamgenre.dsp.handcrafted import HANDCRAFTED_FEATURE_NAMES
from streamgenre.model import BUNDLED_MODEL_NAME
from streamgenre.model.error_rates import ErrorRates
from streamgenre.model.model import Model, TableModel
from streamgenre.model.serialization import load_classifier, read_format_version
from streamgenre.output.tables import TextTable, print_table
from streamgenre.sources.device import list_input_devices
from streamgenre.text import to_printable


@click.command()
def devices() -> None:
    """List the audio input devices, with their source names."""
    rows = [
        [f"device:{device.name}", device.channel_count, device.sample_rate, "default" if device.is_default else ""]
        for device in list_input_devices()
    ]
    if rows:
        print_table(TextTable("Sound inputs", ["source", "channels", "rate", ""], rows))
    else:
        print("No sound inputs were found.")


def _describe_inputs(model: Model | TableModel) -> dict[str, object]:
    if isinstance(model, TableModel):
        return {"features": f"{len(model.columns)} columns of a table"}
    features = model.features
    feature_groups = []
    if features.encoder:
        feature_groups.append(f"encoder ({features.encoder.width})")
    if features.filters:
        frame_samples = features.filters.front_end.frame_samples
        feature_groups.append(f"hand-made ({len(HANDCRAFTED_FEATURE_NAMES)}, frames of {frame_samples} samples)")
    if features.tagger:
        feature_groups.append(f"tagger ({features.tagger.width})")
    return {"sample_rate": SAMPLE_RATE, "features": ", ".join(feature_groups), "window_s": model.window_s}


def _describe_error_rates(rates: ErrorRates | None) -> str:
    descriptions = []
    for name, counts in asdict(rates).items() if rates else ():
        clip_count = sum(sum(row.values()) for matrix in counts.values() for row in matrix.values())
        if counts:
            descriptions.append(f"{name} (clips: {clip_count:.0f}, collections: {len(counts)})")
    return ", ".join(descriptions) or "not measured"


@click.command()
@click.argument("path", type=PATH_TYPE, required=False)
@model_option
@format_option("text", "json")
def model(path: Path | None, model: Path | None, format_name: str) -> None:
    """Describe the model at PATH, or the bundled model."""
    location = path or model or BUNDLED_MODEL_NAME
    classifier = load_classifier(location)
    properties = {
        "name": classifier.name,
        "format_version": read_format_version(location),
        **_describe_inputs(classifier),
        "error_rates": _describe_error_rates(classifier.error_rates),
        **classifier.metadata,
    }
    front_ends = classifier.features.front_ends if isinstance(classifier, Model) else {}
    if format_name == "json":
        properties["front_ends"] = {name: asdict(front_end) for name, front_end in front_ends.items()}
        label_properties = {
            "labels": classifier.labels,
            "taxonomy": classifier.taxonomy,
            "thresholds": classifier.thresholds,
        }
        print(json.dumps(properties | label_properties, indent=1))
        return
    for name, front_end in front_ends.items():
        framing = f"frame {front_end.frame_samples}, hop {front_end.hop_samples}"
        properties[name] = f"{front_end.input} at {front_end.sample_rate} Hz, {framing}"
    for name, value in properties.items():
        print(to_printable(f"{name + ':':<16}{value}"))
    print()
    thresholds = classifier.thresholds or {}
    rows = [[label, classifier.taxonomy.get(label, ""), thresholds.get(label)] for label in classifier.labels]
    print_table(TextTable("Labels", ["label", "parent", "threshold"], rows))
