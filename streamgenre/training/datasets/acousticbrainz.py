"""The MediaEval AcousticBrainz Genre Task: ground truth, feature files and submissions."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.errors import DataError
from streamgenre.files import write_atomically
from streamgenre.sources.location import scan_directory
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.datasets.csv_reader import read_csv_rows

MAX_FEATURE_FILE_BYTES = 16 << 20
_STATISTICS = ("mean", "var", "dmean", "dmean2", "dvar", "dvar2")
_SPECTRAL_DESCRIPTORS = (
    "centroid complexity decrease energy entropy flux kurtosis rms rolloff skewness spread strongpeak".split()
)
_SHAPE_DESCRIPTORS = ("crest", "flatness_db", "kurtosis", "skewness", "spread")
_FRAME_DESCRIPTORS = (
    *(f"lowlevel_{scale}bands_{shape}" for scale in ("bark", "erb", "mel") for shape in _SHAPE_DESCRIPTORS),
    *(f"lowlevel_spectral_{name}" for name in _SPECTRAL_DESCRIPTORS),
    *(f"lowlevel_spectral_energyband_{band}" for band in ("low", "middle_low", "middle_high", "high")),
    *(f"lowlevel_silence_rate_{level}dB" for level in (20, 30, 60)),
    *(f"lowlevel_{name}" for name in ("dissonance", "hfc", "pitch_salience", "zerocrossingrate")),
    *(
        f"rhythm_bpm_histogram_{peak}_peak_{name}"
        for peak in ("first", "second")
        for name in ("bpm", "spread", "weight")
    ),
    *("rhythm_beats_loudness", "tonal_chords_strength", "tonal_hpcp_entropy"),
)
ACOUSTICBRAINZ_FEATURES = (
    *(f"{name}_{statistic}" for name in _FRAME_DESCRIPTORS for statistic in _STATISTICS),
    *(
        f"lowlevel_spectral_contrast_{name}_{statistic}_{band}"
        for name in ("coeffs", "valleys")
        for statistic in _STATISTICS
        for band in range(6)
    ),
    *("lowlevel_average_loudness", "lowlevel_dynamic_complexity"),
    *(f"rhythm_{name}" for name in ("beats_count", "bpm", "danceability", "onset_rate")),
    *(f"tonal_chords_histogram_{index}" for index in range(24)),
    *(f"tonal_chords_{name}" for name in ("changes_rate", "number_rate", "key", "scale")),
    *(f"tonal_key_{name}" for name in ("strength", "key", "scale")),
    *(
        f"tonal_tuning_{name}"
        for name in ("diatonic_strength", "equal_tempered_deviation", "frequency", "nontempered_energy_ratio")
    ),
)
# Four features are categorical. A key is coded by its index on the circle of fifths, so that related keys are close.
_CATEGORY_CODES = (
    {key: index for index, key in enumerate("C G D A E B F# C# G# D# A# F".split())}
    | {key: index for index, key in enumerate("Gb Db Ab Eb Bb".split(), 6)}
    | {"minor": 0, "major": 1}
)


def _flatten_json(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten_json(child, f"{name}_{key}")
    else:
        yield name, _CATEGORY_CODES.get(value, value) if isinstance(value, str) else value


def read_features(path: Path) -> Floats:
    """Return the values of ACOUSTICBRAINZ_FEATURES. The metadata, which can name the genre, is never read."""
    if path.stat().st_size > MAX_FEATURE_FILE_BYTES:
        raise DataError(f"the feature file exceeds the limit of {MAX_FEATURE_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(path.read_bytes())
        values_by_name = dict(
            pair for group in ("lowlevel", "rhythm", "tonal") for pair in _flatten_json(document[group], group)
        )
        values = np.array([values_by_name[name] for name in ACOUSTICBRAINZ_FEATURES], float)
    except KeyError as error:
        raise DataError(f"the feature file has no key {error.args[0]!r}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"not an AcousticBrainz feature file ({error})") from None
    if not np.isfinite(values).all():
        raise DataError(f"the feature {ACOUSTICBRAINZ_FEATURES[np.isfinite(values).argmin()]} is not a finite number")
    return values


def read_ground_truth(path: Path, data_directory: Path) -> Dataset:
    """Read a ground-truth TSV. Feature files are located by name, at any depth below `data_directory`."""
    scan = scan_directory(data_directory, keep_duplicates=True, suffix=".json")
    directories_by_name = {name: parent for parent, name in map(os.path.split, scan.audio_paths)}
    clips = []
    for row in read_csv_rows(path, ["recordingmbid"], allow_extra_cells=True):
        recording_id = row["recordingmbid"].lower()
        labels = [cell for name, cell in row.cells.items() if cell and not name.endswith("mbid")] + row.extra_cells
        feature_path = Path(directories_by_name.get(f"{recording_id}.json", data_directory), f"{recording_id}.json")
        clips.append(Clip.from_labels(feature_path, labels, album=row["releasegroupmbid"], track=recording_id))
    return Dataset(path.name, clips, columns=ACOUSTICBRAINZ_FEATURES, warnings=tuple(scan.errors))


def write_submission(path: Path, clips: Sequence[Clip], label_sets: Sequence[Sequence[str]]) -> None:
    with write_atomically(path) as file:
        for clip, labels in zip(clips, label_sets, strict=True):
            file.write("\t".join([clip.track or clip.path.stem, *sorted(labels)]).encode() + b"\n")
