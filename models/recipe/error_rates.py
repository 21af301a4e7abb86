"""Measures the error rates of a finished model, for each collection of the train split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from recipe.corpus import CLIP_S, CorpusClip, read_clips
from streamgenre import Labeler, Segment
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.model.error_rates import ErrorRates
from streamgenre.model.model import Model
from streamgenre.parallel import map_in_processes
from streamgenre.sources.samples import read_samples
from streamgenre.training.error_rates import Observation, count_confusions, pair_genres

NON_MUSIC_STRIDE = 4
"""One clip of speech or noise in this many is labelled."""


def select_clips(corpus: Path, split: str) -> list[CorpusClip]:
    """Return the clips of music that have exactly one top-level genre, and a sample of the speech and noise."""
    clips = read_clips(corpus, split)
    other_clips = [clip for clip in clips if clip.kind != "music"]
    return [clip for clip in clips if clip.single_genre] + other_clips[::NON_MUSIC_STRIDE]


def label_clips(model: Model, clips: Sequence[CorpusClip]) -> list[list[Segment]]:
    """Return the segments, other than silence, in the first CLIP_S seconds of each clip."""
    segments = []
    for clip in clips:
        labeler = Labeler(model, windows=False)
        events = labeler.push(read_samples(clip.path)[: CLIP_S * SAMPLE_RATE]) + labeler.close()
        segments.append([event for event in events if isinstance(event, Segment) and event.kind != "silence"])
    return segments


def _weigh_segments(segments: Sequence[Segment]) -> Iterator[tuple[Segment, float]]:
    total_s = sum(segment.end - segment.start for segment in segments)
    return ((segment, (segment.end - segment.start) / total_s) for segment in segments)


def count_errors(model: Model, clips: Sequence[CorpusClip], segments: Sequence[Sequence[Segment]]) -> ErrorRates:
    parents = {label: model.taxonomy.get(label) for label in model.labels}
    kinds: list[Observation] = []
    genres: list[Observation] = []
    for clip, clip_segments in zip(clips, segments, strict=True):
        for segment, weight in _weigh_segments(clip_segments):
            kinds.append((clip.collection, clip.kind, segment.kind, weight))
            if clip.genres and segment.genres:
                true_genres = {*clip.genres, clip.single_genre}
                genres.append((clip.collection, *pair_genres(true_genres, segment.genres, parents), weight))
    return ErrorRates(count_confusions(kinds), count_confusions(genres))


def add_error_rates(model: Model, corpus: Path, job_count: int = 1) -> Model:
    """Return `model` with its error rates. The clips go through the whole pipeline, so `model` must be final."""
    clips = select_clips(corpus, "train")
    batch_size = -(-len(clips) // job_count)
    batches = [clips[start : start + batch_size] for start in range(0, len(clips), batch_size)]
    label_batch = partial(label_clips, model)
    results = map_in_processes(label_batch, batches, job_count) if job_count > 1 else map(label_batch, batches)
    return replace(model, error_rates=count_errors(model, clips, list(chain.from_iterable(results))))
