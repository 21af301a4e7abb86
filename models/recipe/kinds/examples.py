"""Renders the kind head's examples: speech, noise, singing and audiences, alone, mixed, and next to music.

A shard holds the encoder's `trunk` output and the true `kinds` for each second, and `is_held_out`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from recipe import effects
from recipe.corpus import CorpusClip, read_clips, shuffle_clips
from recipe.encoder.batches import MUSIC, NOISE, SPEECH, UNKNOWN_KIND
from recipe.encoder.trunk import run_trunk
from recipe.kinds import ambience
from recipe.kinds.sounds import EXCERPT_S, EXCERPT_SAMPLES, iter_sounds, read_trimmed_recordings, simulate_transmission
from recipe.shards import write_shards
from streamgenre.arrays import SAMPLE_RATE, Floats, Ints
from streamgenre.dsp.networks import Encoder
from streamgenre.sources.samples import read_samples

SHARD_PREFIX = "kinds"
SINGING_CLIP_COUNT = 320
AUDIENCE_CLIP_COUNT = 320
MUSIC_CLIPS_PER_SHARD = 16
AUDIENCES_PER_SHARD = 3
TRANSITION_PROBABILITY = 0.25
KINDS_BY_CATEGORY = {"speech": SPEECH, "singing": MUSIC, "noise": NOISE, "audience": NOISE}


def _add_transition(samples: Floats, kind: int, music: Floats, rng: Generator) -> tuple[Floats, Ints]:
    """Cut or fade to or from `music`. Return the samples, and the kind of each second."""
    times_s = np.arange(EXCERPT_SAMPLES) / SAMPLE_RATE
    ramp = np.clip((times_s - rng.uniform(2, EXCERPT_S - 2)) / rng.choice([0.01, 0.01, 0.5, 1.5]) + 0.5, 0, 1)
    music_share = ramp[:: rng.choice([1, -1])]
    music = effects.normalise_level(music, effects.compute_level_db(samples) + rng.normal(0, 5))
    share_by_second = music_share.reshape(EXCERPT_S, -1).mean(axis=1)
    kinds = np.select([share_by_second < 0.3, share_by_second > 0.7], [kind, MUSIC], UNKNOWN_KIND)
    return (samples * (1 - music_share) + music * music_share).astype(np.float32), kinds


def _pick_excerpt(recordings: Sequence[Floats], rng: Generator) -> Floats:
    return effects.cut_excerpt(recordings[rng.integers(len(recordings))], EXCERPT_SAMPLES, rng.random())


def _iter_mixtures(
    category: str, recordings: list[Floats], music: list[Floats], rng: Generator
) -> Iterator[tuple[Floats, int]]:
    """Yield excerpts with their kinds. Speech stays speech over any background, and music stays music over a crowd."""
    if category == "audience":
        for _ in recordings:
            audience = ambience.make_audience(recordings, EXCERPT_SAMPLES, rng)
            yield audience, NOISE
            yield effects.mix_audio(_pick_excerpt(music, rng), audience, rng.uniform(3, 20)), MUSIC
        return
    audiences = [ambience.make_audience(recordings, EXCERPT_SAMPLES, rng) for _ in range(AUDIENCES_PER_SHARD)]
    for sound in iter_sounds(category, recordings, rng):
        yield sound, KINDS_BY_CATEGORY[category]
        if category == "speech":
            background = _pick_excerpt(music if rng.random() < 0.75 else audiences, rng)
            yield effects.mix_audio(sound, background, rng.uniform(5, 24)), SPEECH


def _iter_examples(
    category: str, music_clips: Sequence[CorpusClip], trunk: Encoder, clips: Sequence[CorpusClip], rng: Generator
) -> Iterator[dict[str, object]]:
    music = [read_samples(clip.path) for clip in shuffle_clips(music_clips, rng)[:MUSIC_CLIPS_PER_SHARD]]
    for is_held_out in (False, True):
        recordings = read_trimmed_recordings([clip for clip in clips if clip.is_held_out == is_held_out])
        for samples, kind in _iter_mixtures(category, recordings, music, rng) if recordings else ():
            kinds = np.full(EXCERPT_S, kind)
            if rng.random() < TRANSITION_PROBABILITY:
                samples, kinds = _add_transition(samples, kind, _pick_excerpt(music, rng), rng)
            samples = simulate_transmission(category, effects.apply_random_eq(samples, rng, rng.uniform(0, 3)), rng)
            yield {"trunk": run_trunk(trunk, samples), "kinds": kinds, "is_held_out": is_held_out}


def render_kind_examples(corpus: Path, trunk: Encoder, directory: Path, job_count: int) -> None:
    music = [clip for clip in read_clips(corpus, "train", "music") if not clip.is_held_out and not clip.is_whole_song]
    speech, noise = (
        shuffle_clips(read_clips(corpus, "train", kind), np.random.default_rng(0)) for kind in ("speech", "noise")
    )
    clips_by_category = {
        "speech": speech,
        "singing": speech[:SINGING_CLIP_COUNT],
        "noise": noise * 2,
        "audience": speech[-AUDIENCE_CLIP_COUNT:],
    }
    for category, clips in clips_by_category.items():
        render_examples = partial(_iter_examples, category, music, trunk)
        write_shards(render_examples, clips, directory, f"{SHARD_PREFIX}-{category}", job_count)
