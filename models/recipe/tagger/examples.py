"""Renders the tagger's training examples: excerpts of clips and whole songs, with the FCN's and YAMNet's logits.

Each excerpt is followed by a degraded copy of its first DEGRADED_PATCH_COUNT patches. A shard holds the outputs of the
two frozen networks for both, `stem` by patch and `trunk` by second, and `fcn`, `yamnet`, `clip`, `is_altered` and
`is_held_out`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from recipe import effects
from recipe.corpus import CorpusClip
from recipe.encoder.excerpts import RARE_GENRES, alter_music
from recipe.encoder.trunk import run_trunk
from recipe.mel import BAND_COUNT, compute_mel_power
from recipe.musicnn import PATCH_FRAMES
from recipe.shards import write_shards
from recipe.tagger.stem import STEM_INPUT_NAME
from recipe.teachers import TeacherPaths, load_teachers
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.networks import PATCH_S, Encoder, create_onnx_session
from streamgenre.sources.samples import read_samples

PATCH_COUNT = 9
"""Enough for the FCN's input."""
DEGRADED_PATCH_COUNT = 3
PATCH_SAMPLES = PATCH_S * SAMPLE_RATE
EXCERPT_SAMPLES = PATCH_COUNT * PATCH_SAMPLES
ALTERED_EXCERPT_COUNT = 2
"""For each clip. One with a rare genre gets one more."""
SONG_POSITIONS = (0, 0.5, 1)
"""A whole song gets an unaltered excerpt at each: only they have introductions and endings."""
SHARD_PREFIX = "music"


def _iter_excerpts(
    clip: CorpusClip, samples: Floats, other_tracks: list[Floats], rng: Generator
) -> Iterator[tuple[Floats, bool]]:
    """Yield each excerpt, and whether it is altered."""
    for position in SONG_POSITIONS if clip.is_whole_song else [0]:
        yield effects.cut_excerpt(samples, EXCERPT_SAMPLES, position), False
    if not clip.is_held_out and not clip.is_whole_song:
        for _ in range(ALTERED_EXCERPT_COUNT + bool(clip.genres & RARE_GENRES)):
            yield alter_music(samples, other_tracks, EXCERPT_SAMPLES, rng), True


def _degrade_music(samples: Floats, rng: Generator) -> Floats:
    if rng.random() < 0.35:
        return effects.compress_heavily(samples, rng)
    return effects.simulate_channel(effects.simulate_venue(samples, rng, 0.2), rng)


def _iter_examples(
    teacher_paths: TeacherPaths, stem_graph: bytes, trunk: Encoder, clips: Sequence[CorpusClip], rng: Generator
) -> Iterator[dict[str, object]]:
    teachers, stem = load_teachers(teacher_paths), create_onnx_session(stem_graph)
    tracks = [read_samples(clip.path) for clip in clips]
    training_tracks = [samples for clip, samples in zip(clips, tracks, strict=True) if not clip.is_held_out]
    for clip, samples in zip(clips, tracks, strict=True):
        for excerpt, is_altered in _iter_excerpts(clip, samples, training_tracks, rng):
            versions = excerpt, _degrade_music(excerpt[: DEGRADED_PATCH_COUNT * PATCH_SAMPLES], rng)
            patches = np.concatenate(list(map(compute_mel_power, versions))).reshape(-1, PATCH_FRAMES, BAND_COUNT)
            first_seconds = np.clip(excerpt, -1, 1).reshape(PATCH_COUNT, -1)[:, :SAMPLE_RATE]
            yield {
                "stem": np.array([stem.run(None, {STEM_INPUT_NAME: patch})[0][0] for patch in patches], np.float16),
                "trunk": np.concatenate([run_trunk(trunk, version) for version in versions]),
                "fcn": teachers.fcn(excerpt),
                "yamnet": teachers.yamnet(first_seconds.ravel())[0].astype(np.float16),
                "clip": clip.key,
                "is_altered": is_altered,
                "is_held_out": clip.is_held_out,
            }


def render_music_examples(
    clips: Sequence[CorpusClip],
    teacher_paths: TeacherPaths,
    stem_graph: bytes,
    trunk: Encoder,
    directory: Path,
    job_count: int,
) -> None:
    write_shards(partial(_iter_examples, teacher_paths, stem_graph, trunk), clips, directory, SHARD_PREFIX, job_count)
