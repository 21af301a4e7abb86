"""Reads the corpus's `clips.tsv` and `songs.tsv`."""

import csv
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recipe.genres import TAXONOMY
from streamgenre.training.datasets.base import ALL_LABELS, Clip

CLIP_S = 30
"""The genre heads are fitted, and the model is evaluated, on this much of the start of each clip."""
INSTRUMENTAL_COLLECTION = "musifeast17"
SONG_COLLECTION = "songs"


@dataclass(frozen=True)
class CorpusClip:
    """A row of `clips.tsv`, or of `songs.tsv` with its album as `artist`."""

    path: Path
    collection: str
    kind: str
    genres: frozenset[str]
    source_labels: frozenset[str]
    artist: str

    @property
    def dataset_clip(self) -> Clip:
        """The clip as `streamgenre.training` represents it. AllMusic's Pop/Rock makes both of those genres unknown."""
        unknown = {"pop", "rock"} if "Pop/Rock" in self.source_labels else set()
        return Clip(self.path, self.genres, frozenset(unknown if self.genres else [ALL_LABELS]), artist=self.artist)

    @property
    def single_genre(self) -> str | None:
        """The top-level genre, if there is exactly one and no label is unknown."""
        genres = {TAXONOMY.get(genre, genre) for genre in self.genres}
        return genres.pop() if len(genres) == 1 and not self.dataset_clip.unknown else None

    @property
    def is_whole_song(self) -> bool:
        return self.collection in ("jamendolyrics", SONG_COLLECTION)

    @property
    def is_held_out(self) -> bool:
        """One artist in ten is excluded from the networks' training, as their validation set."""
        return zlib.crc32(self.artist.encode()) % 10 == 0

    @property
    def key(self) -> str:
        """The name of the clip in shards."""
        return f"{self.path.parent.name}/{self.path.name}"


def _read_rows(table_path: Path, split: str) -> list[dict[str, str]]:
    with table_path.open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if row["split"] == split]


def read_clips(corpus: Path, split: str, kind: str | None = None) -> list[CorpusClip]:
    return [
        CorpusClip(
            corpus / row["path"],
            row["set"],
            row["kind"],
            frozenset(filter(None, row["genres"].split("|"))),
            frozenset(filter(None, row["source_labels"].split("|"))),
            row["artist"],
        )
        for row in _read_rows(corpus / "clips.tsv", split)
        if kind in (None, row["kind"])
    ]


def read_songs(corpus: Path, split: str) -> list[CorpusClip]:
    """Return the whole songs of `songs.tsv`, which are instrumental and have no genres."""
    return [
        CorpusClip(corpus / row["path"], SONG_COLLECTION, "music", frozenset(), frozenset(), row["album"])
        for row in _read_rows(corpus / "songs.tsv", split)
    ]


def shuffle_clips(clips: Sequence[CorpusClip], rng: np.random.Generator) -> list[CorpusClip]:
    return [clips[index] for index in rng.permutation(len(clips))]
