"""Groups related clips, and assigns the groups to cross-validation folds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import GroupKFold

from streamgenre.arrays import Ints
from streamgenre.errors import DataError
from streamgenre.training.datasets.base import Clip

GROUP_NAMES = {"artist": "artists", "album": "albums", "random": "tracks", "interleaved": "tracks"}
"""For each split, the plural noun for its groups."""


def get_group_keys(clip: Clip, split: str) -> list[tuple[str, str]]:
    """Return the keys that `clip` must not share with a clip in another fold. Without an artist, use the album."""
    group_name = {"artist": clip.artist, "album": clip.album}.get(_get_grouping_field(clip, split))
    recording_keys = [("recording", recording_id) for recording_id in clip.recording_ids]
    return [("track", clip.track or str(clip.path)), *recording_keys, *([("group", group_name)] if group_name else [])]


def assign_groups(clips: Sequence[Clip], split: str) -> Ints:
    """Return a group ID for each clip, numbered by first appearance. Clips that share a key are in one group."""
    first_row_by_key: dict[tuple[str, str], int] = {}
    edges = np.array(
        [
            (row, first_row_by_key.setdefault(key, row))
            for row, clip in enumerate(clips)
            for key in get_group_keys(clip, split)
        ]
    )
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(len(clips), len(clips)))
    return np.asarray(connected_components(graph, directed=False)[1])


@dataclass(frozen=True)
class Grouping:
    """How clips were grouped into folds, which depends on their metadata as well as on the requested split."""

    split: str
    """A key of GROUP_NAMES, or "mixed" if the clips are not all grouped by the same field."""
    group_count: int
    clip_counts: dict[str, int]
    """The number of clips grouped by each of "artist", "album" and "track". Zero counts are omitted."""

    @property
    def unit(self) -> str:
        """The plural noun for the groups."""
        return GROUP_NAMES.get(self.split, "groups")

    def format_clip_counts(self) -> str:
        """Return, for example, "clips: 8 by artist, 12 by track"."""
        return "clips: " + ", ".join(f"{count} by {field}" for field, count in self.clip_counts.items())

    def require_groups(self, fold_count: int) -> None:
        """Raise DataError if there are fewer groups than folds."""
        if self.group_count < fold_count:
            remedy = "" if self.unit == "tracks" else ", or another --split"
            raise DataError(
                f"{fold_count} folds need {fold_count} {self.unit}, and there are {self.group_count};"
                f" use fewer --folds{remedy}"
            )


def _get_grouping_field(clip: Clip, split: str) -> str:
    if split == "artist" and clip.artist:
        return "artist"
    return "album" if split in ("artist", "album") and clip.album else "track"


def describe_grouping(clips: Sequence[Clip], split: str) -> Grouping:
    """Return the grouping that `assign_groups(clips, split)` applies. A clip with several rows counts once."""
    counts = Counter(_get_grouping_field(clip, split) for clip in set(clips))
    if len(counts) > 1:
        effective_split = "mixed"
    elif "track" in counts:
        effective_split = "interleaved" if split == "interleaved" else "random"
    else:
        (effective_split,) = counts
    clip_counts = {field: counts[field] for field in ("artist", "album", "track") if field in counts}
    return Grouping(effective_split, int(assign_groups(clips, split).max()) + 1, clip_counts)


def assign_folds(group_ids: Ints, fold_count: int, split: str, seed: int) -> Ints:
    """Return the index of each row's test fold. There must be at least `fold_count` groups."""
    if split == "interleaved":
        return group_ids % fold_count
    shuffled_ids = np.random.default_rng(seed).permutation(group_ids.max() + 1)[group_ids]
    fold_ids = np.zeros(len(group_ids), int)
    for index, (_, test_rows) in enumerate(GroupKFold(fold_count).split(group_ids, groups=shuffled_ids)):
        fold_ids[test_rows] = index
    return fold_ids
