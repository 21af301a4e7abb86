"""Mixes programmes as a radio playout system does: whole songs, talk and short items, with several transitions.

The ground truth is as follows. An item starts at its first audible sample, so a gap belongs to the item before it. A
crossfade's boundary is its middle. Talk over a song's intro or outro is speech, and the song is the rest.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipe import effects
from recipe.programmes import TimelineRow
from streamgenre.arrays import SAMPLE_RATE, Floats

CUE_BLOCK_SAMPLES = SAMPLE_RATE // 20
CUE_IN_DB = -35
CUE_OUT_DB = -30
"""Cue points are at these levels relative to a track's mean level."""
SPEECH_LEVEL_DB = -21
DUCKING_RAMP_SAMPLES = SAMPLE_RATE // 2


class Track(NamedTuple):
    """Decoded music at its playout level, from its cue-in point."""

    samples: Floats
    genres: frozenset[str]


class PlaylistItem(NamedTuple):
    """An item before mixing."""

    samples: Floats
    role: str
    """`song` for a whole song, `excerpt` for other music, or `speech`."""
    track: Track | None = None
    offset: int = 0
    """The index of the first sample in `track`."""
    fade_out_samples: int = 0


class Placement(NamedTuple):
    """The position of an item in a programme."""

    item: PlaylistItem
    start: int
    unmixed: range
    """The programme's samples that equal the item's."""


class Programme(NamedTuple):
    samples: Floats
    timeline: list[TimelineRow]
    placements: list[Placement]
    """One for each row of `timeline`."""


def _draw_sample_count(rng: Generator, min_s: float, max_s: float) -> int:
    return int(rng.uniform(min_s, max_s) * SAMPLE_RATE)


def _find_cue_points(samples: Floats, relative_level_db: float) -> tuple[int, int]:
    """Return the start of the first and the end of the last block above `relative_level_db`."""
    blocks = samples[: len(samples) // CUE_BLOCK_SAMPLES * CUE_BLOCK_SAMPLES].reshape(-1, CUE_BLOCK_SAMPLES)
    power = np.vecdot(blocks, blocks)
    indexes = np.flatnonzero(power >= power.mean() * 10 ** (relative_level_db / 10))
    return indexes[0] * CUE_BLOCK_SAMPLES, (indexes[-1] + 1) * CUE_BLOCK_SAMPLES


def prepare_track(samples: Floats, genres: frozenset[str], rng: Generator) -> Track:
    cue_in, _ = _find_cue_points(samples, CUE_IN_DB)
    return Track(effects.normalise_level(samples[cue_in:], rng.uniform(-22, -16)), genres)


def cue_song(track: Track, rng: Generator) -> PlaylistItem:
    """Play `track` to the end of its file, to its cue-out point, or to an early fade-out."""
    ending = rng.choice(["file", "cue-out", "fade-out"], p=[0.35, 0.4, 0.25])
    if ending == "file":
        return PlaylistItem(track.samples[: _find_cue_points(track.samples, -70)[1]], "song", track)
    _, cue_out = _find_cue_points(track.samples, CUE_OUT_DB)
    if ending == "cue-out":
        return PlaylistItem(track.samples[:cue_out], "song", track)
    samples = track.samples[: int(cue_out * rng.uniform(0.8, 0.97))]
    return PlaylistItem(samples, "song", track, fade_out_samples=_draw_sample_count(rng, 3, 18))


def cue_excerpt(track: Track, min_s: float, max_s: float, rng: Generator) -> PlaylistItem:
    """Play a random part of `track`, which is cut or faded out."""
    _, cue_out = _find_cue_points(track.samples, CUE_OUT_DB)
    sample_count = min(_draw_sample_count(rng, min_s, max_s), cue_out)
    offset = int(rng.integers(cue_out - sample_count + 1))
    fade_out_samples = min(_draw_sample_count(rng, 0.5, 3), sample_count // 3) if rng.random() < 0.3 else 0
    return PlaylistItem(track.samples[offset : offset + sample_count], "excerpt", track, offset, fade_out_samples)


def make_talk(utterances: Sequence[Floats], bed: Track | None, rng: Generator) -> PlaylistItem:
    """Join consecutive `utterances` for at least 8 to 25 s. With a `bed`, the result is an advert."""
    parts: list[Floats] = []
    index, min_sample_count = rng.integers(len(utterances)), _draw_sample_count(rng, 8, 25)
    while sum(map(len, parts)) < min_sample_count:
        parts.append(effects.normalise_level(utterances[(index + len(parts)) % len(utterances)], SPEECH_LEVEL_DB))
    samples = np.concatenate(parts)
    samples = samples[slice(*_find_cue_points(samples, -15))]
    return PlaylistItem(effects.mix_audio(samples, bed.samples, rng.uniform(10, 18)) if bed else samples, "speech")


def iter_playlist(
    songs: Iterable[PlaylistItem], clips: Sequence[Track], utterances: Sequence[Floats], rng: Generator
) -> Iterator[PlaylistItem]:
    """Yield `songs`, with talk, an advert, a jingle or a clip after about half of them."""
    breaks = [(), ("talk",), ("advert",), ("jingle",), ("clip",), ("talk", "jingle"), ("jingle", "advert")]
    for song in songs:
        yield song
        for name in breaks[rng.choice(len(breaks), p=[0.5, 0.28, 0.05, 0.06, 0.05, 0.03, 0.03])]:
            clip = clips[rng.integers(len(clips))]
            if name in ("talk", "advert"):
                yield make_talk(utterances, clip if name == "advert" else None, rng)
            else:
                yield cue_excerpt(clip, *((5, 15) if name == "jingle" else (15, 30)), rng)


def _apply_fade_out(item: PlaylistItem, rng: Generator) -> Floats:
    """Return a copy of the item's samples, with its fade-out."""
    samples = item.samples.copy()
    if sample_count := min(item.fade_out_samples, len(samples)):
        samples[-sample_count:] *= np.linspace(1, 0, sample_count, dtype=np.float32) ** rng.uniform(1, 2.5)
    return samples


def _duck_start(samples: Floats, sample_count: int, rng: Generator) -> None:
    """Attenuate the first `sample_count` of `samples` in place, to make them a bed for talk."""
    gain = 10 ** (-rng.uniform(12, 20) / 20)
    samples[:sample_count] *= np.interp(
        range(sample_count), [sample_count - DUCKING_RAMP_SAMPLES, sample_count], [gain, 1]
    )


def _apply_transition(roles: tuple[str, str], outgoing: Floats, incoming: Floats, rng: Generator) -> tuple[int, float]:
    """Apply a transition's gains in place. Return its overlap in samples, and the boundary as a fraction of that.

    A negative overlap is a gap.
    """
    max_overlap = min(len(outgoing), len(incoming)) // 3
    if set(roles) == {"song", "speech"} and rng.random() < 0.4:
        overlap = min(_draw_sample_count(rng, 3, 12), max_overlap)
        is_intro = roles[0] == "speech"
        _duck_start(incoming if is_intro else outgoing[::-1], overlap, rng)
        return overlap, float(is_intro)
    transition = rng.choice(["tight", "gap", "crossfade"], p=[0.4, 0.25, 0.35] if "song" in roles else [0.5, 0.1, 0.4])
    if transition != "crossfade":
        return -_draw_sample_count(rng, 0.2, 2.5) if transition == "gap" else 0, 0.0
    overlap = min(_draw_sample_count(rng, 0.5, 5 if roles == ("song", "song") else 3), max_overlap)
    ramp = np.sqrt(np.linspace(0, 1, overlap, dtype=np.float32))
    outgoing[-overlap:] *= ramp[::-1]
    incoming[:overlap] *= ramp
    return overlap, 0.5


def mix_programme(playlist: Iterable[PlaylistItem], rng: Generator) -> Programme:
    items = list(playlist)
    signals = [_apply_fade_out(item, rng) for item in items]
    starts, boundaries = [0], [0.0]
    for index in range(1, len(items)):
        roles = items[index - 1].role, items[index].role
        overlap, fraction = _apply_transition(roles, signals[index - 1], signals[index], rng)
        starts.append(starts[-1] + len(signals[index - 1]) - overlap)
        boundaries.append(starts[-1] + fraction * overlap)
    ends = [start + len(signal) for start, signal in zip(starts, signals, strict=True)]
    samples = np.zeros(ends[-1], np.float32)
    times_s = [round(boundary / SAMPLE_RATE, 2) for boundary in [*boundaries, len(samples)]]
    timeline, placements = [], []
    for index, (item, start, end) in enumerate(zip(items, starts, ends, strict=True)):
        samples[start:end] += signals[index]
        kind, genres = ("music", "|".join(sorted(item.track.genres))) if item.track else ("speech", "")
        timeline.append(TimelineRow(times_s[index], times_s[index + 1], kind, genres))
        unmixed_end = min([end - item.fade_out_samples, *starts[index + 1 : index + 2]])
        placements.append(Placement(item, start, range(max([start, *ends[:index][-1:]]), unmixed_end)))
    return Programme(samples, timeline, placements)
