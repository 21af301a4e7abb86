"""The segments that a user has corrected or confirmed, as a data set."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.errors import DataError
from streamgenre.genres import normalize_name
from streamgenre.history.corrections import CorrectedSegment, list_corrected_segments
from streamgenre.history.query import read_genre_parents
from streamgenre.model.model import Model
from streamgenre.text import split_title
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.repeats import cluster_plays

MIN_STATIC_TITLE_CLUSTER_COUNT = 3


def _convert_features(segment: CorrectedSegment, model: Model) -> Floats | None:
    return None if segment.features is None else model.convert_vector(segment.features, segment.feature_identity)


def _get_skip_reason(segment: CorrectedSegment, model: Model) -> str | None:
    """Return why `segment` cannot be a training example, or None if it can."""
    if segment.kind != "music" or not segment.genres:
        return "have no genre"
    if segment.features is None:
        return "have no features, since their segments had no excerpt when they were corrected"
    if _convert_features(segment, model) is None:
        return "were analysed by a model with different features; pass that model to --extend"
    return None


def _normalize_title(segment: CorrectedSegment) -> str:
    """Return the letters and digits of the title in lower case, or "" if there is no title."""
    return "".join(filter(str.isalnum, normalize_name(segment.title or "")))


def _build_clip(segment: CorrectedSegment, cluster: int) -> Clip:
    artist, _ = split_title(normalize_name(segment.title or ""))
    return Clip(
        Path(segment.id),
        frozenset(segment.genres),
        artist=artist,
        track=_normalize_title(segment),
        recording_ids=frozenset([str(cluster), *([f"track {segment.track_id}"] if segment.track_id else [])]),
    )


def _drop_static_titles(clips: list[Clip]) -> list[Clip]:
    """Remove the titles that name a station or a programme: those shared by dissimilar clips with no common genre."""
    clips_by_title = defaultdict(list)
    for clip in clips:
        clips_by_title[clip.track].append(clip)
    static_titles = {
        title
        for title, titled_clips in clips_by_title.items()
        if len({clip.recording_ids for clip in titled_clips}) >= MIN_STATIC_TITLE_CLUSTER_COUNT
        and not frozenset.intersection(*(clip.labels for clip in titled_clips))
    }
    return [replace(clip, artist="", track="") if clip.track in static_titles else clip for clip in clips]


def read_corrections(state_directory: Path, model: Model, notify: Callable[[str], None]) -> Dataset:
    """Read the corrections whose features `model` can use. `notify` gets a count of the others for each reason.

    Artists are parsed from the stream titles. Plays of one song are linked by their track and by equal titles, and
    by similar features too, since a history may hold plays from before tracks were recognized.
    """
    segments = []
    skip_counts: Counter[str] = Counter()
    for segment in list_corrected_segments(state_directory):
        if reason := _get_skip_reason(segment, model):
            skip_counts[reason] += 1
        else:
            segments.append(segment)
    skip_messages = [f"{count} of the corrections {reason}" for reason, count in skip_counts.items()]
    if not segments:
        detail = "; ".join(skip_messages) or "make some on the page, or with `streamgenre correct`"
        raise DataError(f"{state_directory}: the history has no usable corrections: {detail}")
    for message in skip_messages:
        notify(f"skipped: {message}")
    genres = {genre for segment in segments for genre in segment.genres}
    parents = read_genre_parents(state_directory)
    taxonomy = {genre: parent for genre, parent in parents.items() if parent and genre in genres}
    values: Floats = np.array([_convert_features(segment, model) for segment in segments], np.float64)
    clusters = cluster_plays(values, list(map(_normalize_title, segments)), model.background)
    clips = _drop_static_titles(list(map(_build_clip, segments, clusters.tolist())))
    return Dataset("the corrections", clips, taxonomy=taxonomy, values=values)
