"""Builds synthetic radio programmes, with their reference timelines, from corpus clips."""

import math
from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipe import effects
from recipe.corpus import CLIP_S, INSTRUMENTAL_COLLECTION, CorpusClip, read_clips, shuffle_clips
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.output.tables import write_csv
from streamgenre.output.wav import write_wav
from streamgenre.sources.samples import read_samples

SONGS_PER_PROGRAMME = 30
SPEECH_PROBABILITY = 0.6
MUSIC_BED_PROBABILITY = 0.3
TELEPHONE_PROBABILITY = 0.15
SILENCE_PROBABILITY = 0.04
CROSSFADE_PROBABILITY = 0.4


class ProgrammeItem(NamedTuple):
    """A song, a stretch of speech or a silence."""

    samples: Floats
    kind: str
    genres: frozenset[str] = frozenset()


class TimelineRow(NamedTuple):
    """A row of a timeline's CSV file. Times are in seconds."""

    start: float
    end: float
    kind: str
    genres: str


def _make_speech(speech_clips: Iterator[CorpusClip], beds: Iterator[CorpusClip], rng: Generator) -> Floats:
    utterances: list[Floats] = []
    min_sample_count = rng.uniform(8, 25) * SAMPLE_RATE
    while sum(map(len, utterances)) < min_sample_count:
        utterances.append(effects.normalise_level(read_samples(next(speech_clips).path), -22))
    speech = np.concatenate(utterances)
    if rng.random() < TELEPHONE_PROBABILITY:
        return effects.simulate_telephone(speech)
    if rng.random() < MUSIC_BED_PROBABILITY:
        return effects.mix_audio(speech, read_samples(next(beds).path), rng.uniform(10, 18))
    return speech


def _iter_items(
    songs: list[CorpusClip], speech_clips: Iterator[CorpusClip], beds: Iterator[CorpusClip], rng: Generator
) -> Iterator[ProgrammeItem]:
    for song in songs:
        samples = read_samples(song.path)[: int(rng.uniform(20, 60) * SAMPLE_RATE)]
        yield ProgrammeItem(effects.normalise_level(samples, rng.uniform(-22, -16)), "music", song.genres)
        if rng.random() < SILENCE_PROBABILITY:
            yield ProgrammeItem(np.zeros(int(rng.uniform(6, 15) * SAMPLE_RATE), np.float32), "silence")
        elif rng.random() < SPEECH_PROBABILITY:
            yield ProgrammeItem(_make_speech(speech_clips, beds, rng), "speech")


def concatenate_items(items: Iterable[ProgrammeItem], rng: Generator) -> tuple[Floats, list[TimelineRow]]:
    """Return the audio of `items`, with random crossfades, and its timeline. A crossfade's boundary is its middle."""
    chunks: list[Floats] = []
    labels: list[tuple[str, str]] = []
    starts_s = []
    sample_count = 0
    for samples, kind, genres in items:
        has_crossfade = chunks and "silence" not in (kind, labels[-1][0]) and rng.random() < CROSSFADE_PROBABILITY
        overlap = int(rng.uniform(0.5, 3) * SAMPLE_RATE) if has_crossfade else 0
        if overlap:
            ramp = np.linspace(0, 1, overlap, dtype=np.float32)
            chunks[-1][-overlap:] = chunks[-1][-overlap:] * np.sqrt(1 - ramp) + samples[:overlap] * np.sqrt(ramp)
        starts_s.append((sample_count - overlap / 2) / SAMPLE_RATE)
        labels.append((kind, "|".join(sorted(genres))))
        chunks.append(samples[overlap:])
        sample_count += len(chunks[-1])
    spans = zip(starts_s, [*starts_s[1:], sample_count / SAMPLE_RATE], labels, strict=True)
    return np.concatenate(chunks), [TimelineRow(round(start, 2), round(end, 2), *label) for start, end, label in spans]


def write_recording(path: Path, samples: Floats, timeline: list[TimelineRow], is_compressed: bool) -> None:
    write_wav(path, effects.compress_moderately(samples) if is_compressed else samples)
    with path.with_suffix(".csv").open("w", encoding="utf-8") as file:
        write_csv([TimelineRow._fields, *timeline], file)


def build_programmes(corpus: Path, split: str, programme_count: int, directory: Path) -> list[Path]:
    """Write N.wav and N.csv for each programme, unless all exist. Every second programme is compressed."""
    rng = np.random.default_rng(0)
    music = shuffle_clips(read_clips(corpus, split, "music"), rng)
    speech_clips = cycle(shuffle_clips(read_clips(corpus, split, "speech"), rng))
    songs = [clip for clip in music if clip.genres and not clip.dataset_clip.unknown and not clip.is_whole_song]
    programme_count = min(programme_count, math.ceil(len(songs) / SONGS_PER_PROGRAMME))
    paths = [directory / f"{index}.wav" for index in range(programme_count)]
    if all(path.with_suffix(".csv").exists() for path in paths):
        return paths
    beds = cycle(clip for clip in music if clip.collection == INSTRUMENTAL_COLLECTION)
    directory.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(paths):
        items = _iter_items(songs[index * SONGS_PER_PROGRAMME :][:SONGS_PER_PROGRAMME], speech_clips, beds, rng)
        write_recording(path, *concatenate_items(items, rng), is_compressed=index % 2 == 1)
    return paths


def build_genre_sequences(corpus: Path, split: str, directory: Path) -> list[Path]:
    """Write a recording for each genre: the first CLIP_S seconds of its clips, in sequence and at one level."""
    rng = np.random.default_rng(0)
    clips = [clip for clip in read_clips(corpus, split, "music") if not clip.is_whole_song]
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, genre in enumerate(sorted({clip.single_genre for clip in clips if clip.single_genre})):
        songs = shuffle_clips([clip for clip in clips if clip.single_genre == genre], rng)
        items = []
        for song in songs[:SONGS_PER_PROGRAMME]:
            samples = effects.normalise_level(read_samples(song.path)[: CLIP_S * SAMPLE_RATE], -19)
            items.append(ProgrammeItem(samples, "music", song.genres))
        paths.append(directory / f"{genre}.wav")
        write_recording(paths[-1], *concatenate_items(items, rng), is_compressed=index % 2 == 1)
    return paths
