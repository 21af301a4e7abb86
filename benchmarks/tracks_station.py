"""A simulated station for the track benchmark: the real labeler and recognizer, from an empty index."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_result
from benchmarks.tracks_audio import CONDITIONS, AudioCache, normalize_level
from streamgenre import Labeler
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.fingerprint import FRAME_RATE, FingerprintChunk, Fingerprinter
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer
from streamgenre.events import Segment
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.records import Discovery, Play

SONG_COUNT = 10
ROTATION_COUNT = 3
ITEM_DURATIONS_S = (6, 8, 15, 20, 30, 30)
BED_GAIN = 0.3


class Airing(NamedTuple):
    """An interval of the programme. Talk has the name ""."""

    name: str
    start: float
    end: float


Step = tuple[list[FingerprintChunk], list[Segment]]


def _iter_programme(audio: AudioCache) -> Iterator[tuple[str, Floats]]:
    """Yield shuffled songs, with talk after most of them. Talk may have a bed, and be followed by short items."""
    rng = np.random.default_rng(0)
    utterances = iter(rng.permutation(audio.utterances))
    bed = normalize_level(audio.read_audio(audio.clips[-1]))

    def read_talk(count: int) -> Floats:
        return audio.read_talk([next(utterances) for _ in range(count)])

    items = []
    for index, duration_s in enumerate(ITEM_DURATIONS_S):
        music = np.resize(normalize_level(audio.read_audio(audio.clips[index])), duration_s * SAMPLE_RATE)
        items.append(music if duration_s < 10 else BED_GAIN * music + np.resize(read_talk(5), len(music)))
    songs = audio.songs[:: -(len(audio.songs) // SONG_COUNT)][:SONG_COUNT]
    for name in np.concatenate([rng.permutation(songs) for _ in range(ROTATION_COUNT)]):
        yield name, normalize_level(audio.read_audio(name))
        if rng.random() < 0.7:
            talk = read_talk(3)
            yield "", talk + BED_GAIN * np.resize(bed, len(talk)) * (rng.random() < 0.4)
            for index in rng.permutation(len(items))[: rng.integers(4)]:
                yield f"item {index}", items[index]
            yield "", read_talk(1)


def transmit_programme(audio: AudioCache) -> tuple[list[Airing], Floats]:
    names, parts = zip(*_iter_programme(audio), strict=True)
    edges = np.cumsum([0, *map(len, parts)]) / SAMPLE_RATE
    samples = audio.transmit_audio(np.concatenate(parts), CONDITIONS["compressed, AAC"], "station", audio.songs[0])
    return list(map(Airing, names, edges[:-1], edges[1:])), samples


def label_programme(samples: Floats) -> list[Step]:
    """Return the recognizer's input for each second."""
    labeler, fingerprinter = Labeler(windows=False), Fingerprinter()
    labeler.set_fingerprinter(fingerprinter)
    steps: list[Step] = []
    for start in range(0, len(samples), 4 * SAMPLE_RATE):
        events = labeler.push_mono([samples[start : start + 4 * SAMPLE_RATE]])
        for start_s, frames in fingerprinter.pop_chunks():
            for first in range(0, len(frames), FRAME_RATE):
                steps.append(([FingerprintChunk(start_s + first / FRAME_RATE, frames[first : first + FRAME_RATE])], []))
        steps[-1][1].extend(event for event in events if isinstance(event, Segment))
    return [*steps, ([], [event for event in labeler.close() if isinstance(event, Segment)])]


def recognize_steps(steps: Sequence[Step], state_dir: Path, is_live: bool) -> tuple[list[Play], float]:
    """Return every play after all revisions, and the recognizer's CPU seconds."""
    with TrackIndex(state_dir) as index:
        recognizer = TrackRecognizer(index, "station", float, is_live)
        start_cpu_s = time.thread_time()
        plays = [play for step in steps for play in recognizer.push(*step)] + recognizer.close()
        cpu_s = time.thread_time() - start_cpu_s
        plays += [revision.play for _, revision in index.read_revisions(0) if isinstance(revision, Discovery)]
        return [part for play in plays for part in index.update_play(play)], cpu_s


def _get_overlap_s(airing: Airing, play: Play) -> float:
    return max(min(airing.end, play.end_time) - max(airing.start, play.start_time), 0)


def print_accuracy(airings: Sequence[Airing], plays: Sequence[Play]) -> None:
    """An airing is right if one track covers most of it, and that track and its name are each other's most frequent."""
    overlaps_s: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for airing in airings:
        for play in plays:
            overlaps_s[airing.name][play.track_id] += _get_overlap_s(airing, play)
    owners = {play.track_id: max(overlaps_s, key=lambda name: overlaps_s[name][play.track_id]) for play in plays}
    airing_counts = Counter(airing.name for airing in airings)
    for group, is_item in (("songs", False), ("short items", True)):
        selected = [a for a in airings if a.name and a.name.startswith("item") == is_item and airing_counts[a.name] > 1]
        errors_s, wrong_count = [], 0
        for airing in selected:
            track_id = overlaps_s[airing.name].most_common(1)[0][0]
            half_s = (airing.end - airing.start) / 2
            overlapping = [play for play in plays if _get_overlap_s(airing, play) > 1]
            own = [play for play in overlapping if play.track_id == track_id and owners[track_id] == airing.name]
            if sum(_get_overlap_s(airing, play) for play in own) > half_s:
                errors_s.append(abs(min(play.start_time for play in own) - airing.start))
                errors_s.append(abs(max(play.end_time for play in own) - airing.end))
            wrong_count += any(
                owners[play.track_id] != airing.name and _get_overlap_s(airing, play) > half_s for play in overlapping
            )
        median_s, high_s = np.quantile(errors_s, [0.5, 0.9])
        print_result(
            f"station, learned {group}: plays with one ID",
            f"{len(errors_s) // 2} of {len(selected)}, {wrong_count} with another's; "
            f"boundary error {median_s:.1f} s median, {high_s:.1f} s at 90%",
        )
    print_result("station: tracks made of talk", str(list(owners.values()).count("")))


def measure_fingerprint_cpu(samples: Floats, stream_count: int, batch_s: int) -> float:
    """Return the CPU seconds per hour for fingerprints, excluding the spectra."""
    seconds = samples[: 640 * SAMPLE_RATE].reshape(-1, stream_count, batch_s, SAMPLE_RATE)
    framer, fingerprinters = Framer(FRAME_SAMPLES), [Fingerprinter() for _ in range(stream_count)]
    cpu_s = 0.0
    for batch in seconds:
        magnitudes = [framer.push(stream).magnitude for stream in batch]
        start_cpu_s = time.thread_time()
        Fingerprinter.push_batch(list(zip(fingerprinters, magnitudes, strict=True)))
        cpu_s += time.thread_time() - start_cpu_s
    return cpu_s * 3600 / 640
