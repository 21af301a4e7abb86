"""A model's measured error rates, from which reports derive confidence intervals."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

RATED_KINDS = ("speech", "noise", "music")
"""Silence is decided by the level, not by a classifier."""
_Row = Annotated[dict[str, Annotated[float, Meta(gt=0, le=1e9)]], Meta(min_length=1)]
ConfusionCounts = dict[str, dict[str, _Row]]
"""Maps a collection, then a true label, then a predicted label, to a number of clips."""


@dataclass(frozen=True)
class ErrorRates:
    """Confusion matrices for each collection of labelled audio. An empty field means that it was not measured."""

    kinds: ConfusionCounts
    genres: ConfusionCounts
    """A label is the last genre of a primary lineage. Music that was given no genre is left out."""
