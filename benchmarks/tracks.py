"""Track recognition on the corpus's test split: recall, wrong IDs, delay, CPU time and scale, beside audfprint.

audfprint runs if its command (`pip install audfprint2`) is on the PATH. It gets every fourth recording and its plays.
"""

import re
import shutil
import time
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from benchmarks import tracks_station
from benchmarks.common import BenchmarkContext, print_result
from benchmarks.tracks_audio import CONDITIONS, AudioCache
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import BATCH_S
from streamgenre.dsp.fingerprint import FRAME_RATE, HASH, FingerprintChunk, Fingerprints
from streamgenre.events import Segment
from streamgenre.tracks.follower import TrackFollower
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.library import add_library_track, compute_fingerprints
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from tests.support import COMMAND

CLIP_COUNT = 38
AUDFPRINT_STRIDE = 4
MAX_DELAY_S = 10
SYNTHETIC_TRACK_S = 210
TRACK_COUNTS = (1000, 100_000)
CPU_AUDIO_S = 600


def _fingerprint_audio(samples: Floats) -> Fingerprints:
    return compute_fingerprints(np.split(samples, range(BATCH_S * SAMPLE_RATE, len(samples), BATCH_S * SAMPLE_RATE)))


def _split_seconds(fingerprints: Fingerprints) -> list[FingerprintChunk]:
    """Return the chunks that a fingerprinter yields for each second of audio."""
    parts = np.split(fingerprints, range(FRAME_RATE // 2, len(fingerprints), FRAME_RATE))
    return [FingerprintChunk(max(index - 0.5, 0), part) for index, part in enumerate(parts)]


def _print_recognition(description: str, index: TrackIndex, plays: Sequence[tuple[int, Fingerprints]]) -> int:
    """Recognize each (track ID, fingerprints) as a live stream. Return how many plays got another track's ID."""
    right_count = wrong_count = 0
    delays_s = []
    for track_id, fingerprints in plays:
        recognizer = TrackRecognizer(index, "plays", float)
        live_ids = []
        for chunk in _split_seconds(fingerprints):
            recognizer.push([chunk])
            live_ids.append(recognizer.live_match.track_id if recognizer.live_match else None)
        final_ids = {play.track_id for play in recognizer.close()}
        right_count += track_id in final_ids
        if other_ids := {*final_ids, *live_ids} - {track_id, None}:
            wrong_count += 1
            print_result(f"  track {track_id} was confused with", f"{other_ids}; final {final_ids}")
        delays_s.append(live_ids.index(track_id) + 1 if track_id in live_ids else np.inf)
    timely_fraction = np.mean(np.array(delays_s) <= MAX_DELAY_S)
    print_result(
        description,
        f"{right_count} of {len(plays)} ({right_count / len(plays):.1%}); "
        f"live within {MAX_DELAY_S} s {timely_fraction:.1%}, median {np.median(delays_s):.0f} s",
    )
    return wrong_count


def _print_first_plays(state_dir: Path, songs: dict[str, Fingerprints]) -> None:
    """Air each song once as one segment, and count those that are not learned as exactly one new track."""
    names: dict[int, str] = {}
    learned_count = 0
    with TrackIndex(state_dir) as index:
        for name, fingerprints in songs.items():
            recognizer = TrackRecognizer(index, name, float, is_live=False)
            segment = Segment(start=0, end=len(fingerprints) / FRAME_RATE, kind="music", genres=[], scores={}, model="")
            plays = recognizer.push([FingerprintChunk(0, fingerprints)], [segment]) + recognizer.close()
            learned_count += [play.track_id in names for play in plays] == [False]
            for play in plays:
                if names.setdefault(play.track_id, name) != name:
                    print_result(f"  {name} as {names[play.track_id]}", f"{play.end_time - play.start_time:.0f} s")
    print_result("first plays learned as a new track", f"{learned_count} of {len(songs)}")


def _print_false_matches(index: TrackIndex, unknown: Sequence[Fingerprints]) -> None:
    follower = TrackFollower(index)
    chunks = _split_seconds(np.concatenate(unknown))
    matches = set()
    for chunk in chunks:
        follower.push(chunk)
        matches.add(follower.live_match)
    print_result("live matches in unknown music and talk", f"{len(matches - {None})} in {len(chunks) // 60} minutes")


def _write_wav(path: Path, samples: Floats) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


class _Audfprint:
    """Runs audfprint with its default settings."""

    def __init__(self, context: BenchmarkContext, references: dict[int, Floats]) -> None:
        self._context = context
        paths = [_write_wav(context.scratch_directory / f"{key}.wav", samples) for key, samples in references.items()]
        self._run_command("new", paths)

    def _run_command(self, verb: str, paths: Sequence[Path]) -> tuple[str, float]:
        """Return the command's log and its CPU seconds."""
        directory = self._context.scratch_directory
        command = ["audfprint", verb, *paths, "--dbase", directory / "audfprint.pklz", "--verbose"]
        cost = self._context.measure_command(["sh", "-c", '"$@" 2>&1', "sh", *command])
        return cost.stdout.decode(), cost.cpu_s

    def print_recognition(self, plays: dict[int, Floats]) -> None:
        paths = [_write_wav(self._context.scratch_directory / f"q{key}.wav", samples) for key, samples in plays.items()]
        pairs = re.findall(r"Matched .*/q(\d+)\.wav .* as .*/(\d+)\.wav", self._run_command("match", paths)[0])
        right_count = sum(query == reference for query, reference in pairs)
        print_result("  audfprint", f"{right_count} of {len(plays)}, {len(pairs) - right_count} with another ID")

    def measure_cpu(self, samples: Floats) -> float:
        """Return the CPU seconds per hour to match `samples`, excluding start-up."""
        path = self._context.scratch_directory / "cpu.wav"
        long_s, short_s = (
            self._run_command("match", [_write_wav(path, part)])[1] for part in (samples, samples[:16000])
        )
        return (long_s - short_s) * 3600 * SAMPLE_RATE / len(samples)


def _measure_cpu(context: BenchmarkContext, audio: AudioCache, audfprint: _Audfprint | None) -> None:
    airings, samples = tracks_station.transmit_programme(audio)
    steps = tracks_station.label_programme(samples)
    label_s, startup_s = (
        context.measure_command([*COMMAND, "label", context.make_audio_file("mp3", duration_s)]).cpu_s
        for duration_s in (3600, 2)
    )
    print_result("labelling an hour of MP3, excluding start-up", f"{label_s - startup_s:.2f} CPU s")
    for name, is_live, batch_shape in (("import", False, (1, BATCH_S)), ("live", True, (BATCH_S, 1))):
        plays, cpu_s = tracks_station.recognize_steps(steps, context.scratch_directory / name, is_live)
        fingerprint_s = tracks_station.measure_fingerprint_cpu(samples, *batch_shape)
        total_s = fingerprint_s + cpu_s * 3600 / len(steps)
        print_result(
            f"added to an hour of the station, {name}",
            f"{total_s:.2f} CPU s ({total_s / (label_s - startup_s):.1%}), of which fingerprints {fingerprint_s:.2f}",
        )
    if audfprint:
        print_result("  audfprint", f"{audfprint.measure_cpu(samples[: CPU_AUDIO_S * SAMPLE_RATE]):.2f} CPU s")
    tracks_station.print_accuracy(airings, plays)


def _add_synthetic_tracks(index: TrackIndex, real_hashes: np.ndarray, track_count: int) -> None:
    """Fill `index` with tracks whose hashes are the halves of two real ones, which keeps most bit correlations."""
    rng = np.random.default_rng(track_count)
    while (missing_count := track_count - index.count_tracks()) > 0:
        high, low = rng.choice(real_hashes, (2, min(missing_count, 500), SYNTHETIC_TRACK_S * HASH_RATE))
        with index.open_transaction():
            for hashes in (high & 0xFFFFC000) | (low & 0x3FFF):
                index.spans.add_hashes(index.insert_track(1), 0, hashes, None)


def _measure_lookup_cpu(index: TrackIndex, queries: Sequence[Fingerprints]) -> float:
    """Return the CPU seconds per hour of live look-ups. The fastest pass has the files mapped, as a worker does."""
    costs = []
    chunks = [chunk for fingerprints in queries for chunk in _split_seconds(fingerprints)]
    for _ in range(3):
        follower = TrackFollower(index)
        start_cpu_s = time.thread_time()
        for chunk in chunks:
            follower.push(chunk)
        costs.append((time.thread_time() - start_cpu_s) * 3600 / len(chunks))
    return min(costs)


def _measure_scale(
    state_dir: Path,
    references: Sequence[Fingerprints],
    plays: Sequence[tuple[int, Fingerprints]],
    unknown: Sequence[Fingerprints],
) -> None:
    real_hashes = np.concatenate([fingerprints[:: STRIDE // 4, 0, HASH] for fingerprints in references])
    with TrackIndex(state_dir, max_unrecognized_hours=0) as index:
        for track_count in TRACK_COUNTS:
            _add_synthetic_tracks(index, real_hashes[real_hashes != 0], track_count)
            size_mb = sum(path.stat().st_size for path in index.directory.iterdir()) / 1e6
            memory = psutil.Process().memory_info()
            unknown_s, known_s = (_measure_lookup_cpu(index, queries) for queries in (unknown, [p for _, p in plays]))
            new_memory = psutil.Process().memory_info()
            private_mb = (new_memory.rss - new_memory.shared - memory.rss + memory.shared) / 1e6
            print_result(
                f"{track_count} tracks",
                f"{size_mb:.0f} MB on disk, {private_mb:+.0f} MB private; look-ups for an hour: "
                f"unknown {unknown_s:.2f}, known {known_s:.2f} CPU s",
            )
            _print_recognition("  3% fast", index, plays)
            _print_false_matches(index, unknown)


def main(context: BenchmarkContext) -> None:
    audio = AudioCache(context, "test")
    names = audio.songs + audio.clips[:CLIP_COUNT]
    references = [_fingerprint_audio(audio.read_audio(name)) for name in names]
    _print_first_plays(context.scratch_directory / "learned", dict(zip(audio.songs, references, strict=False)))
    state_dir = context.scratch_directory / "library"
    with TrackIndex(state_dir, max_unrecognized_hours=0) as index:
        track_ids = [add_library_track(index, fingerprints) for fingerprints in references]
        unknown = [_fingerprint_audio(audio.read_audio(name)) for name in audio.clips[CLIP_COUNT : 3 * CLIP_COUNT]]
        _print_false_matches(index, [*unknown, _fingerprint_audio(audio.read_talk(audio.utterances[:100]))])
        subset = range(0, len(names), AUDFPRINT_STRIDE)
        audfprint = None
        if shutil.which("audfprint"):
            audfprint = _Audfprint(context, {number: audio.read_audio(names[number]) for number in subset})
        wrong_count, plays = 0, {}
        for condition in CONDITIONS:
            excerpts = [samples for _, samples in audio.make_plays(names, condition)]
            plays[condition] = list(zip(track_ids, map(_fingerprint_audio, excerpts), strict=True))
            wrong_count += _print_recognition(condition, index, plays[condition])
            if audfprint:
                audfprint.print_recognition({number: excerpts[number] for number in subset})
        print_result("plays with another track's ID", f"{wrong_count} of {len(names) * len(CONDITIONS)}")
    _measure_cpu(context, audio, audfprint)
    _measure_scale(state_dir, references, plays["3% fast"], unknown)
