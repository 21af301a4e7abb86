"""The clips and data sets that every reader returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamgenre.arrays import Floats
from streamgenre.events import Kind
from streamgenre.genres import normalize_name

ALL_LABELS = "*"
"""In `Clip.unknown`, the wildcard for every label that is not in `Clip.labels`."""
MAX_EXAMPLE_COUNT = 3


def format_examples(names: Sequence[str], max_count: int = MAX_EXAMPLE_COUNT) -> str:
    """Return the first `max_count` names and the number of the others, for a one-line message."""
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder


@dataclass(frozen=True, slots=True)
class Clip:
    """A file, or an excerpt of one, with its labels and metadata."""

    path: Path
    labels: frozenset[str]
    unknown: frozenset[str] = frozenset()
    """The labels that are neither true nor false for this clip."""
    kind: Kind = "music"
    artist: str = ""
    album: str = ""
    track: str = ""
    """Shared by excerpts of one track in different files."""
    start_s: float = 0.0
    end_s: float | None = None
    recording_ids: frozenset[str] = frozenset()
    """Detected from the audio or its features. Clips that have one in common are repeats of one recording."""

    @classmethod
    def from_labels(
        cls, path: Path, labels: Iterable[str], artist: str = "", album: str = "", track: str = ""
    ) -> "Clip":
        """Build a clip. A sole label `speech` or `noise` sets the kind. Without labels, all genres are unknown."""
        names = frozenset(map(normalize_name, labels))
        kind: Kind = "speech" if names == {"speech"} else "noise" if names == {"noise"} else "music"
        unknown = frozenset() if names else frozenset([ALL_LABELS])
        return cls(
            path,
            names if kind == "music" else frozenset(),
            unknown,
            kind,
            normalize_name(artist),
            normalize_name(album),
            track,
        )

    def with_renamed_labels(self, new_names: Mapping[str, str]) -> "Clip":
        """Return a copy in which the labels that are keys of `new_names` are renamed."""
        labels = frozenset(new_names.get(label, label) for label in self.labels)
        return replace(self, labels=labels, unknown=frozenset(new_names.get(label, label) for label in self.unknown))


@dataclass(frozen=True)
class Dataset:
    """Labelled clips, independent of the format that they were read from."""

    name: str
    clips: list[Clip]
    labels: tuple[str, ...] = ()
    """The labels to use, in order. If empty, those of the clips are used, sorted."""
    taxonomy: Mapping[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    """The names of the precomputed features. Empty if features are extracted from audio."""
    values: Floats | None = None
    """(clips, features), if the data set holds its feature matrix."""
    warnings: tuple[str, ...] = ()
    """One-line messages about the files and rows that did not become clips."""
    label_hint: str = ""
    """Appended to an error about unusable labels, if the data set has another source of labels."""
