"""Mixes programmes from the train split, and extracts the per-second features that the boundary model is fitted on."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Memory, Parallel, delayed
from numpy.random import Generator

from recipe import effects, playout
from recipe.corpus import SONG_COLLECTION, CorpusClip, read_clips, read_songs, shuffle_clips
from recipe.programmes import TimelineRow
from streamgenre.arrays import SAMPLE_RATE, Bools, Floats
from streamgenre.dsp.contours import compute_contours
from streamgenre.dsp.features import BATCH_S, FeatureExtractor, Features
from streamgenre.dsp.networks import Encoder
from streamgenre.dsp.spectrum import compute_mean_spectra
from streamgenre.pipeline.options import Options
from streamgenre.sources.samples import read_samples

GROUP_COUNTS = {"fit": 15, "validation": 5}
"""A group of songs, clips and utterances is decoded once, and mixed into several programmes."""
CLIPS_PER_GROUP = 72
UTTERANCES_PER_GROUP = 24
VOCAL_SONGS_PER_GROUP = 2
SONG_PASS_COUNT = 3
"""The number of programmes in which each song of a group is played. Each clip is played in two."""
ARRANGEMENT_PROBABILITY = 0.5
BIN_COUNT = 225
"""The spectrum bins up to 7 kHz, which every codec keeps."""
WARM_UP_S = 3
"""The audio that the encoder needs before its output no longer depends on its initial state."""
MARGIN_S = 5
"""A track's own features are reused only at this distance from a transition."""
COMPRESSOR_BLOCK_SAMPLES = 80
REFERENCE_LEVEL_DB = -19


class ProgrammeFeatures(NamedTuple):
    """The ground truth of a programme, and its features with one row for each second."""

    timeline: list[TimelineRow]
    roles: list[str]
    """The role of each row of `timeline`, as in PlaylistItem."""
    means: Floats
    spectra: Floats
    contours: Floats
    level_db: Floats

    @property
    def is_audible(self) -> Bools:
        return self.level_db > Options().silence_db


class _Group(NamedTuple):
    songs: list[CorpusClip]
    clips: list[CorpusClip]
    utterances: list[CorpusClip]
    seed: int


class _Renderer:
    """Extracts the features of programmes through one compressor, reusing those of the unmixed parts of each track."""

    def __init__(self, encoder: Encoder, rng: Generator, is_compressed: bool) -> None:
        self._features = Features(encoder)
        self._compressor = (
            (rng.uniform(3, 10), rng.uniform(15, 60), 0.3, rng.uniform(-22, -8)) if is_compressed else None
        )
        self._track_columns: dict[int, list[Floats]] = {}

    def _compress(self, seconds: Floats) -> Floats:
        """Compress at a fixed threshold, so that the result does not depend on where `seconds` were cut."""
        if self._compressor is None:
            return seconds
        blocks = seconds.reshape(-1, COMPRESSOR_BLOCK_SAMPLES)
        power = np.vecdot(blocks, blocks) / COMPRESSOR_BLOCK_SAMPLES / 10 ** (REFERENCE_LEVEL_DB / 10)
        make_up_gain = 1 / effects.compute_compressor_gain(np.ones(SAMPLE_RATE), *self._compressor)[-1]
        gains = (make_up_gain * effects.compute_compressor_gain(power, *self._compressor)).astype(np.float32)
        ramps = np.linspace(np.r_[gains[0], gains[:-1]], gains, COMPRESSOR_BLOCK_SAMPLES, axis=1, dtype=np.float32)
        return (blocks * ramps).reshape(seconds.shape)

    def _extract_columns(self, samples: Floats) -> list[Floats]:
        """Return the array fields of ProgrammeFeatures."""
        seconds = self._compress(samples[: len(samples) // SAMPLE_RATE * SAMPLE_RATE].reshape(-1, SAMPLE_RATE))
        extractor = FeatureExtractor(self._features, Options().silence_db)
        batches = []
        for start in range(0, len(seconds), BATCH_S):
            moments, level_db, magnitude = extractor.push(seconds[start : start + BATCH_S])
            spectra = compute_mean_spectra(magnitude)[:, :BIN_COUNT]
            batches.append((moments.mean, spectra, compute_contours(magnitude), level_db))
        return [np.concatenate(column, dtype=np.float16) for column in zip(*batches, strict=True)]

    def render(self, programme: playout.Programme) -> ProgrammeFeatures:
        parts = []
        position_s = 0

        def extract_until(end_s: int) -> None:
            start_s = max(position_s - WARM_UP_S, 0)
            columns = self._extract_columns(programme.samples[start_s * SAMPLE_RATE : end_s * SAMPLE_RATE])
            parts.append([column[position_s - start_s :] for column in columns])

        for item, start, unmixed in programme.placements:
            start_s, end_s = unmixed.start // SAMPLE_RATE + MARGIN_S, unmixed.stop // SAMPLE_RATE - MARGIN_S
            if item.track and end_s - start_s > WARM_UP_S:
                extract_until(start_s)
                if id(item.track) not in self._track_columns:
                    self._track_columns[id(item.track)] = self._extract_columns(item.track.samples)
                shift_s = round((item.offset - start) / SAMPLE_RATE)
                parts.append(
                    [column[start_s + shift_s : end_s + shift_s] for column in self._track_columns[id(item.track)]]
                )
                position_s = end_s
        extract_until(len(programme.samples) // SAMPLE_RATE)
        roles = [placement.item.role for placement in programme.placements]
        return ProgrammeFeatures(programme.timeline, roles, *map(np.concatenate, zip(*parts, strict=True)))


def _vary_section(section: Floats, utterances: Sequence[Floats], rng: Generator) -> Floats:
    """Return `section` without its treble or its bass, or with a voice over it."""
    match rng.integers(3):
        case 0:
            return effects.apply_band_pass(section, 30, 300 * 10 ** rng.random(), order=2)
        case 1:
            return effects.apply_band_pass(section, 150 * 5 ** rng.random(), 7900, order=2)
    voice = np.concatenate([utterances[index] for index in rng.integers(len(utterances), size=4)])
    return effects.mix_audio(section, voice, rng.uniform(-3, 6))


def _vary_arrangement(samples: Floats, utterances: Sequence[Floats], rng: Generator) -> None:
    """Add contrasting sections and stops in place: popular songs have more of them than the corpus's songs do."""
    for _ in range(1 + len(samples) // (100 * SAMPLE_RATE)):
        sample_count = min(int(rng.uniform(5, 30) * SAMPLE_RATE), len(samples) // 2)
        start = int(np.clip(rng.uniform(-0.25, 1.15), 0, 1) * (len(samples) - sample_count))
        section = samples[start : start + sample_count]
        section[:] = _vary_section(section, utterances, rng) * 10 ** (-rng.uniform(0, 8) / 20)
        if rng.random() < 0.25:
            section[-int(rng.uniform(0.3, 2) * SAMPLE_RATE) :] *= 10 ** (-rng.uniform(20, 50) / 20)


def _load_track(clip: CorpusClip, utterances: Sequence[Floats], rng: Generator) -> playout.Track:
    samples = read_samples(clip.path)
    if clip.is_whole_song and clip.collection != SONG_COLLECTION:  # These few songs are in many groups.
        samples = effects.change_speed(samples, rng.uniform(0.85, 1.15))
    if rng.random() < ARRANGEMENT_PROBABILITY * (1 if clip.is_whole_song else 0.2):
        _vary_arrangement(samples, utterances, rng)
    return playout.prepare_track(samples, clip.genres, rng)


def _iter_playlists(group: _Group, rng: Generator) -> Iterator[list[playout.PlaylistItem]]:
    utterances = [read_samples(utterance.path) for utterance in group.utterances]
    songs = [_load_track(song, utterances, rng) for song in group.songs]
    clips = [_load_track(clip, utterances, rng) for clip in group.clips]
    for _ in range(SONG_PASS_COUNT):
        items = [
            playout.cue_song(song, rng) if rng.random() < 0.9 else playout.cue_excerpt(song, 30, 180, rng)
            for song in (songs[index] for index in rng.permutation(len(songs)))
        ]
        yield list(playout.iter_playlist(items, clips, utterances, rng))
    yield [playout.cue_excerpt(clip, 15, 70, rng) for clip in clips]
    items = [playout.cue_excerpt(clips[index], 15, 70, rng) for index in rng.permutation(len(clips))]
    yield list(playout.iter_playlist(items, clips, utterances, rng))


def _render_group(group: _Group, encoder: Encoder) -> list[ProgrammeFeatures]:
    rng = np.random.default_rng(group.seed)
    renderer = _Renderer(encoder, rng, is_compressed=group.seed % 2 == 1)
    return [renderer.render(playout.mix_programme(playlist, rng)) for playlist in _iter_playlists(group, rng)]


def _select_part(clips: Sequence[CorpusClip], part: str) -> list[CorpusClip]:
    """Return the clips of `part`, shuffled. A quarter of the artists, albums and speakers is for validation."""
    selected = [clip for clip in clips if (zlib.crc32(clip.artist.encode()) % 4 == 0) == (part == "validation")]
    return shuffle_clips(selected, np.random.default_rng(0))


def _iter_groups(corpus: Path, part: str) -> Iterator[_Group]:
    """Keep albums together, and clips of one collection and genre: boundaries between those are the hardest."""
    group_count = GROUP_COUNTS[part]
    songs = sorted(_select_part(read_songs(corpus, "train"), part), key=lambda song: song.artist)
    music = _select_part(read_clips(corpus, "train", "music"), part)
    vocal_songs = [clip for clip in music if clip.is_whole_song]
    clips = list({clip.artist: clip for clip in music if not clip.is_whole_song}.values())
    clips += [clip for clip in music if not clip.is_whole_song and clip not in clips]
    clips = sorted(
        clips[: group_count * CLIPS_PER_GROUP], key=lambda clip: (clip.collection, min(clip.genres, default=""))
    )
    speech = _select_part(read_clips(corpus, "train", "speech"), part)
    news = [clip for clip in speech if clip.collection == "iban"]
    rng = np.random.default_rng(0)
    for index in range(group_count):
        yield _Group(
            songs[index * len(songs) // group_count : (index + 1) * len(songs) // group_count]
            + shuffle_clips(vocal_songs, rng)[:VOCAL_SONGS_PER_GROUP],
            clips[index * len(clips) // group_count : (index + 1) * len(clips) // group_count],
            [clip for pool in (speech, news) for clip in shuffle_clips(pool, rng)[: UTTERANCES_PER_GROUP // 2]],
            index,
        )


def render_programmes(
    corpus: Path, part: str, encoder: Encoder, work_directory: Path, job_count: int
) -> list[ProgrammeFeatures]:
    """Return the programmes of `part`, a key of GROUP_COUNTS. They are cached in `work_directory`."""
    render_group = Memory(work_directory / "boundaries", verbose=0).cache(_render_group)
    groups = Parallel(job_count)(delayed(render_group)(group, encoder) for group in _iter_groups(corpus, part))
    return [programme for group in groups for programme in group]
