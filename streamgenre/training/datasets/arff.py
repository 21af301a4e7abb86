"""ARFF files, dense or sparse, with the labels named in a Mulan XML file."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError

import arff
import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from streamgenre.errors import DataError
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.datasets.csv_reader import read_text


def _read_label_file(arff_path: Path) -> tuple[list[str], dict[str, str]]:
    """Return the labels and the taxonomy from the XML file beside `arff_path`."""
    stems = (arff_path.stem, re.sub(r"-(train|test)$", "", arff_path.stem))
    candidates = [arff_path.with_name(stem + suffix) for stem in stems for suffix in (".xml", ".XML")]
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        raise DataError(f"{arff_path}: the label file {candidates[0].name} is missing")
    try:
        nodes = [node for node in ElementTree.fromstring(read_text(path).strip()).iter() if "name" in node.attrib]
    except (ParseError, DefusedXmlException) as error:
        raise DataError(f"{path}: invalid XML ({error})") from None
    taxonomy = {child.attrib["name"]: node.attrib["name"] for node in nodes for child in node if "name" in child.attrib}
    return [node.attrib["name"] for node in nodes], taxonomy


def _format_parse_error(error: Exception) -> str:
    """Format the parser's message by hand. It is a format string, which a % in the offending line breaks."""
    return str(getattr(error, "message", error)).replace("%d", str(getattr(error, "line", "?")))[:200]


def read_arff(path: Path) -> Dataset:
    labels, taxonomy = _read_label_file(path)
    text = "\n".join(line.strip() for line in read_text(path).splitlines())
    try:
        document = arff.loads(text, encode_nominal=True)
    except (arff.ArffException, IndexError, ValueError, OverflowError) as error:
        raise DataError(f"{path}: invalid ARFF: {_format_parse_error(error)}") from None
    attribute_types = {name.replace("\\'", "'"): attribute_type for name, attribute_type in document["attributes"]}
    if missing_labels := [label for label in labels if label not in attribute_types]:
        raise DataError(f"{path}: no attribute for the label {missing_labels[0]!r}")
    cells = np.array(document["data"], dtype=object).reshape(-1, len(attribute_types))
    targets: dict[str, list[int | None]] = {}
    features: dict[str, object] = {}
    for (name, attribute_type), column in zip(attribute_types.items(), cells.T, strict=True):
        is_nominal = isinstance(attribute_type, list)
        if name in labels:
            raw_values = [attribute_type[value] if is_nominal and value is not None else value for value in column]
            if not set(raw_values) <= {"0", "1", 0, 1, None}:
                raise DataError(f"{path}: the values of the label {name!r} must be 0, 1 or ?")
            targets[name] = [value if value is None else int(value) for value in raw_values]
        elif is_nominal and len(attribute_type) > 2:
            features |= {f"{name}={value}": column == index for index, value in enumerate(attribute_type)}
        elif attribute_type != "STRING":
            features[name] = column
    if not features or not targets:
        raise DataError(f"{path}: needs at least one feature and one label")
    values = np.array(list(features.values()), float).T
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise DataError(
            f"{path}: data row {row + 1} has no finite value for {list(features)[column]!r}; fill it in or remove it"
        )
    clips = [
        Clip(
            path,
            frozenset(name for name, column in targets.items() if column[row]),
            frozenset(name for name, column in targets.items() if column[row] is None),
            track=str(row),
        )
        for row in range(len(values))
    ]
    return Dataset(path.name, clips, tuple(targets), taxonomy, tuple(features), values)
