"""Evaluates segmentation on the test split, through the command line, and prints the metrics of the model card."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from recipe import playout
from recipe.boundary_metrics import ProgrammeScore, is_one_segment
from recipe.command_line import label_sources
from recipe.corpus import CorpusClip, read_clips, read_songs, shuffle_clips
from recipe.icy_server import serve_with_titles
from recipe.programmes import build_genre_sequences, build_programmes, write_recording
from streamgenre.events import Segment
from streamgenre.sources.samples import read_samples
from streamgenre.training.segmentation_metrics import TimelineItem, read_timeline

CLIP_PROGRAMME_COUNT = 8
SONGS_PER_PROGRAMME = 10
VOCAL_PROGRAMME_COUNT = 6
TITLED_PROGRAMME_COUNT = 6
MAX_TITLE_OFFSET_S = 20
SLOGANS = ("Radio One", "More music, less talk", "")
SLOGAN_INTERVAL_S = 20


class _Recording(NamedTuple):
    """A WAV file, next to which is its timeline's CSV file."""

    path: Path
    roles: Sequence[str] = ()
    """The role of each row of the timeline, as in PlaylistItem, or empty for a programme of clips."""

    def read_timeline(self) -> list[TimelineItem]:
        return read_timeline(self.path.with_suffix(".csv"))


def _load_tracks(clips: Sequence[CorpusClip], rng: Generator) -> list[playout.Track]:
    return [playout.prepare_track(read_samples(clip.path), clip.genres, rng) for clip in clips]


def build_song_programmes(corpus: Path, playlists: Sequence[Sequence[CorpusClip]], directory: Path) -> list[_Recording]:
    """Write a programme for each list of songs, with talk and clips from the test split. Every second is compressed."""
    rng = np.random.default_rng(0)
    clips = [clip for clip in read_clips(corpus, "test", "music") if not clip.is_whole_song]
    speech = read_clips(corpus, "test", "speech")
    news = [clip for clip in speech if clip.collection == "iban"]
    directory.mkdir(parents=True, exist_ok=True)
    recordings = []
    for index, songs in enumerate(playlists):
        items = [playout.cue_song(track, rng) for track in _load_tracks(songs, rng)]
        utterances = [read_samples(clip.path) for pool in (speech, news) for clip in shuffle_clips(pool, rng)[:8]]
        playlist = list(playout.iter_playlist(items, _load_tracks(shuffle_clips(clips, rng)[:8], rng), utterances, rng))
        samples, timeline, _ = playout.mix_programme(playlist, rng)
        recordings.append(_Recording(directory / f"{index}.wav", [item.role for item in playlist]))
        write_recording(recordings[-1].path, samples, timeline, is_compressed=index % 2 == 1)
    return recordings


def _print_score(name: str, score: ProgrammeScore) -> None:
    hours, boundary_count = score.timelines.airtime_s / 3600, score.timelines.true_boundary_count
    counts = f"{hours:.1f} h, {boundary_count} boundaries, {len(score.song_results)} whole songs"
    print(f"{name} ({counts}):", score.compute_metrics(), flush=True)


def _print_programme_metrics(name: str, model_path: Path, recordings: Sequence[_Recording]) -> None:
    events = label_sources(model_path, [recording.path for recording in recordings], "--windows")
    score = ProgrammeScore()
    for recording in recordings:
        score.add_programme(recording.read_timeline(), recording.roles, events[str(recording.path)])
    _print_score(name, score)


def _print_single_song_metrics(name: str, model_path: Path, songs: Sequence[CorpusClip]) -> None:
    """Label each file alone. The song is what lies between the silence segments at its start and its end."""
    single_count = covered_count = 0
    for events in label_sources(model_path, [song.path for song in songs]).values():
        segments = [event for event in events if isinstance(event, Segment) and event.kind != "silence"]
        single_count += [segment.kind for segment in segments] == ["music"]
        covered_count += is_one_segment(
            TimelineItem(segments[0].start, segments[-1].end, "music", frozenset()), segments
        )
    print(f"{name} ({len(songs)}): {single_count} are only one segment, and one covers {covered_count}", flush=True)


def _iter_titles(timeline: Sequence[TimelineItem], max_offset_s: int, rng: Generator) -> Iterator[tuple[float, str]]:
    """Title each track of 20 s or more. With an offset, every second song's title alternates with SLOGANS."""
    tracks = [
        (index, item) for index, item in enumerate(timeline) if item.kind == "music" and item.end - item.start >= 20
    ]
    starts_s = [0.0, *sorted(item.start + rng.uniform(-max_offset_s, max_offset_s) for _, item in tracks[1:])]
    for (index, item), start_s, end_s in zip(tracks, starts_s, [*starts_s[1:], timeline[-1].end], strict=True):
        has_slogans = max_offset_s and index % 2
        for step, time_s in enumerate(np.arange(start_s, end_s, SLOGAN_INTERVAL_S) if has_slogans else [start_s]):
            yield time_s, SLOGANS[step // 2 % len(SLOGANS)] if step % 2 else _format_title(item)


def _format_title(item: TimelineItem) -> str:
    return f"Artist - Track at {item.start}"


def _print_title_metrics(name: str, model_path: Path, recordings: Sequence[_Recording], max_offset_s: int) -> None:
    rng = np.random.default_rng(0)
    score, is_correct = ProgrammeScore(), []
    for recording in recordings:
        timeline = recording.read_timeline()
        with serve_with_titles(recording.path, list(_iter_titles(timeline, max_offset_s, rng))) as url:
            events = label_sources(model_path, [url], "--windows")[url]
        score.add_programme(timeline, recording.roles, events)
        for item in (item for item in timeline if item.kind == "music" and item.end - item.start >= 20):
            middle_s = (item.start + item.end) / 2
            segment = next(event for event in events if isinstance(event, Segment) and event.end > middle_s)
            is_correct.append(segment.title == _format_title(item))
    _print_score(name, score)
    print(f"{name}: {sum(is_correct)} of {len(is_correct)} tracks have their own title", flush=True)


def print_segmentation_metrics(model_path: Path, corpus: Path, work_directory: Path) -> None:
    rng = np.random.default_rng(0)
    vocal_songs = [clip for clip in read_clips(corpus, "test", "music") if clip.is_whole_song]
    songs = shuffle_clips(read_songs(corpus, "test") + vocal_songs, rng)
    playlists = [songs[start : start + SONGS_PER_PROGRAMME] for start in range(0, len(songs), SONGS_PER_PROGRAMME)]
    song_recordings = build_song_programmes(corpus, playlists, work_directory / "song-programmes")
    _print_programme_metrics("programmes of whole songs", model_path, song_recordings)
    _print_single_song_metrics("whole songs alone", model_path, songs)

    playlists = [shuffle_clips(vocal_songs, rng) for _ in range(VOCAL_PROGRAMME_COUNT)]
    recordings = build_song_programmes(corpus, playlists, work_directory / "vocal-programmes")
    _print_programme_metrics(f"programmes of {len(vocal_songs)} songs with vocals", model_path, recordings)
    _print_single_song_metrics("songs with vocals alone", model_path, vocal_songs)

    paths = build_programmes(corpus, "test", CLIP_PROGRAMME_COUNT, work_directory / "programmes-test")
    _print_programme_metrics("programmes of clips", model_path, list(map(_Recording, paths)))
    sequences = list(map(_Recording, build_genre_sequences(corpus, "test", work_directory / "runs-test")))
    _print_programme_metrics("single-genre sequences of clips", model_path, sequences)

    _print_title_metrics("single-genre sequences with exact titles", model_path, sequences, 0)
    recordings = song_recordings[:TITLED_PROGRAMME_COUNT]
    _print_title_metrics("whole songs with offset titles and slogans", model_path, recordings, MAX_TITLE_OFFSET_S)
