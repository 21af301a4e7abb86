"""Renders the encoder's training excerpts: mel frames of augmented audio, with the teachers' outputs.

Content augmentations (speed, equalisation, a second track) are applied before the teachers run. The start of each music
excerpt also has a degraded copy, with channel effects (compression, codec, room), which gets the same targets.

A music shard holds `mel`, `aired` (the degraded copy), musicnn's `tags` and `embedding`, YAMNet's `logits` and `sound`
(its embedding), `clip`, `altered` and `held_out`. The other shards hold only `mel`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from recipe import effects
from recipe.corpus import CorpusClip, read_clips, shuffle_clips
from recipe.kinds.sounds import EXCERPT_SAMPLES, iter_sounds, read_trimmed_recordings, simulate_transmission
from recipe.mel import compute_mel_amplitudes
from recipe.shards import write_shards
from recipe.teachers import TeacherPaths, load_teachers
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.sources.samples import read_samples

CROP_S = 6
SINGING_CLIP_COUNT = 240
RARE_GENRES = {"reggae", "latin", "country", "blues", "hip-hop", "pop", "dance", "funk", "soul"}
"""A clip with one of these gets two more excerpts."""
EXCERPTS_PER_CLIP = {"tyiannak_id3": 4, "emotify": 7, "musifeast17": 7, "jamendolyrics": 30}
"""By collection. The default is 8."""


def alter_music(samples: Floats, other_tracks: list[Floats], sample_count: int, rng: Generator) -> Floats:
    """Return a random excerpt with another speed and equalisation. Some are mixed with one of `other_tracks`."""
    speed = 2 ** (rng.uniform(-4, 4) / 12)
    excerpt = effects.cut_excerpt(samples, int(sample_count * speed) + 16, rng.random())
    excerpt = effects.change_speed(excerpt, speed)[:sample_count]
    other_excerpt = effects.cut_excerpt(other_tracks[rng.integers(len(other_tracks))], sample_count, rng.random())
    if (random_value := rng.random()) < 0.25:
        excerpt = effects.mix_audio(excerpt, other_excerpt, rng.uniform(0, 10))
    elif random_value < 0.4:
        excerpt = effects.apply_crossover(other_excerpt, excerpt, 150 * 2 ** rng.uniform(0, 3))
    return effects.normalise_level(effects.apply_random_eq(excerpt, rng, 3), effects.compute_level_db(samples))


def _iter_music_excerpts(
    clip: CorpusClip, samples: Floats, other_tracks: list[Floats], rng: Generator
) -> Iterator[Floats]:
    """Yield two unaltered excerpts, from near the clip's ends, then augmented ones unless the clip is held out."""
    for position in (0.1, 0.9):
        yield effects.cut_excerpt(samples, EXCERPT_SAMPLES, position)
    if clip.is_held_out:
        return
    excerpt_count = EXCERPTS_PER_CLIP.get(clip.collection, 8) + 2 * bool(clip.genres & RARE_GENRES)
    for _ in range(excerpt_count - 2):
        yield alter_music(samples, other_tracks, EXCERPT_SAMPLES, rng)


def _render_music_examples(
    teacher_paths: TeacherPaths, clips: Sequence[CorpusClip], rng: Generator
) -> Iterator[dict[str, object]]:
    musicnn, yamnet, _ = load_teachers(teacher_paths)
    tracks = [read_samples(clip.path) for clip in clips]
    training_tracks = [samples for clip, samples in zip(clips, tracks, strict=True) if not clip.is_held_out]
    for clip, samples in zip(clips, tracks, strict=True):
        for index, excerpt in enumerate(_iter_music_excerpts(clip, samples, training_tracks, rng)):
            mel = compute_mel_amplitudes(excerpt)
            musicnn_output = musicnn.run_at_reference_level(torch.from_numpy(mel).float())
            yamnet_logits, yamnet_embeddings = yamnet(np.clip(excerpt, -1, 1))
            yield {
                "mel": mel,
                "aired": compute_mel_amplitudes(effects.simulate_channel(excerpt[: CROP_S * SAMPLE_RATE], rng)),
                "tags": musicnn_output.tags.numpy(),
                "embedding": musicnn_output.embedding.numpy(),
                "logits": yamnet_logits.astype(np.float16),
                "sound": yamnet_embeddings.astype(np.float16),
                "clip": clip.key,
                "altered": index > 1,
                "held_out": clip.is_held_out,
            }


def _render_other_examples(category: str, clips: Sequence[CorpusClip], rng: Generator) -> Iterator[dict[str, object]]:
    """Yield examples of `category`: speech, noise or singing."""
    for sound in iter_sounds(category, read_trimmed_recordings(clips), rng):
        yield {"mel": compute_mel_amplitudes(simulate_transmission(category, sound, rng))}


def render_excerpts(corpus: Path, teacher_paths: TeacherPaths, directory: Path, job_count: int) -> None:
    for category in ("singing", "noise", "speech", "music"):
        clips = read_clips(corpus, "train", "speech" if category == "singing" else category)
        clips = shuffle_clips(clips, np.random.default_rng(0))
        if category == "singing":
            clips = clips[:SINGING_CLIP_COUNT]
        if category == "music":
            render_examples = partial(_render_music_examples, teacher_paths)
        else:
            render_examples = partial(_render_other_examples, category)
        write_shards(render_examples, clips, directory, category, job_count)
