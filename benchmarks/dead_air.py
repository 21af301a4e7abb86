"""Dead air detection: recall on synthetic anomalies, false positives on music, applause and crowds, and CPU time."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.common import BenchmarkContext, print_result
from streamgenre import Options
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.dead_air import AnomalyDetector
from streamgenre.dsp.spectrum import Framer
from tests.support import audience, dead_air, run_ffmpeg

DEAD_AIR_S = Options().dead_air_s
ANOMALY_DURATION_S = 30
TRIAL_COUNT = 60
HISS_BANDS_HZ = ((20, 11000), (20, 11000), (300, 3400), (20, 1000), (2000, 11000))
HUM_HARMONICS = ([1], [2], [1, 2, 3], [1, 3, 5, 7, 9], range(2, 21, 2), range(1, 40))
TONE_FREQUENCIES_HZ = ([1000], [997], [440], [400], [3150], [350, 440])
LOOP_PERIOD_RANGES_S = ((0.003, 0.5), (0.5, 8))
CLAP_RATES_PER_S = (30, 100, 300, 1000, 3000)
VOICE_COUNTS = (30, 100, 300)
COMPRESSOR_FILTER = "acompressor=threshold=0.03:ratio=8:attack=5:release=100:makeup=8,alimiter=limit=0.35"

_T = TypeVar("_T")


def _generate_anomalies(music_clips: Sequence[Floats], seed: int) -> Iterator[tuple[str, Floats]]:
    """Yield each anomaly's cause and audio, at a level from -60 to -10 dB. The trials cycle through the codecs."""
    rng = np.random.default_rng(seed)

    def choose_item(items: Sequence[_T]) -> _T:
        return items[rng.integers(len(items))]

    for trial_index in range(TRIAL_COUNT):
        slope, band_hz = choose_item([0, 1, 2]), choose_item(HISS_BANDS_HZ)
        hiss = dead_air.make_hiss(rng, ANOMALY_DURATION_S, slope, band_hz)
        hiss_gain = choose_item([0, 0.01, 0.1, 0.5])
        mains_hz, harmonics = choose_item([50, 60]), choose_item(HUM_HARMONICS)
        frequencies_hz = choose_item(TONE_FREQUENCIES_HZ)
        hum = dead_air.make_hum(rng, ANOMALY_DURATION_S, mains_hz, harmonics, choose_item([0.5, 1, 2]))
        tone = dead_air.make_tone(ANOMALY_DURATION_S, *frequencies_hz)
        anomalies = [("hiss", hiss), ("hum", hum + hiss_gain * hiss), ("tone", tone + hiss_gain * hiss)]
        for min_period_s, max_period_s in LOOP_PERIOD_RANGES_S:
            period_s = np.exp(rng.uniform(np.log(min_period_s), np.log(max_period_s)))
            music = choose_item(music_clips)[5 * SAMPLE_RATE :]
            anomalies.append(("loop", dead_air.make_loop(music, ANOMALY_DURATION_S, period_s)))
        codec = dead_air.CODECS[trial_index % len(dead_air.CODECS)]
        for cause, samples in anomalies:
            yield cause, dead_air.simulate_broadcast(samples, rng.uniform(-60, -10), codec)


def _detect_dead_air(audio: Floats) -> tuple[int, str] | None:
    """Return the first second at which an anomaly has lasted `DEAD_AIR_S`, and its cause, or None."""
    for elapsed_s, anomaly in enumerate(dead_air.detect_anomalies(audio), 1):
        if anomaly and anomaly.duration_s >= DEAD_AIR_S:
            return elapsed_s, anomaly.cause
    return None


def _decode_file(path: Path, sample_rate: int) -> Floats:
    return np.frombuffer(run_ffmpeg("-i", path, "-ac", 1, "-ar", sample_rate, "-f", "f32le", "-"), "f4")


def _read_test_music(context: BenchmarkContext) -> Iterator[tuple[list[str], Floats]]:
    """Yield the genres and audio, of shape (seconds, SAMPLE_RATE), of each music clip in the test split."""
    for row in context.read_clip_rows():
        if (row["split"], row["kind"]) == ("test", "music"):
            samples = _decode_file(context.corpus_directory / row["path"], SAMPLE_RATE)
            sample_count = len(samples) // SAMPLE_RATE * SAMPLE_RATE
            yield row["genres"].split("|"), samples[:sample_count].reshape(-1, SAMPLE_RATE)


def _generate_audiences(context: BenchmarkContext, seed: int) -> Iterator[tuple[str, Floats]]:
    """Yield the description and audio of applause and crowd noise, and of hiss as a control, at SYNTHESIS_RATE."""
    rng = np.random.default_rng(seed)
    rows = context.read_clip_rows()

    def decode_row(row: dict[str, str]) -> Floats:
        return _decode_file(context.corpus_directory / row["path"], dead_air.SYNTHESIS_RATE)

    recordings = [decode_row(row) for row in rows if row["source_labels"] == "clapping"]
    speech_rows = [row for row in rows if row["set"] == "librispeech"]
    voices = [decode_row(speech_rows[index]) for index in rng.permutation(len(speech_rows))[: max(VOICE_COUNTS)]]
    for recording in recordings:
        yield "recorded applause", audience.extend_recording(rng, ANOMALY_DURATION_S, recording)
    for slope in (0, 1, 0):
        mix = sum(audience.extend_recording(rng, ANOMALY_DURATION_S, recording) for recording in recordings * 2)
        yield "recorded applause, summed", mix / np.std(mix)
        for claps_per_s in CLAP_RATES_PER_S:
            applause = audience.make_applause(rng, ANOMALY_DURATION_S, claps_per_s)
            yield f"{claps_per_s} claps/s", applause
            yield f"{claps_per_s} claps/s in a hall", audience.add_reverberation(rng, applause)
        for voice_count in VOICE_COUNTS:
            crowd = audience.make_crowd(rng, ANOMALY_DURATION_S, voices[:voice_count])
            yield f"{voice_count} voices in a hall", audience.add_reverberation(rng, crowd)
        hiss = dead_air.make_hiss(rng, 5, slope)
        yield "hiss, extended like the recordings", audience.extend_recording(rng, ANOMALY_DURATION_S, hiss)


def _compress_dynamics(samples: Floats, scratch_directory: Path) -> Floats:
    """Apply COMPRESSOR_FILTER at -20 dB to `samples`. Input and output have unit standard deviation."""
    path = scratch_directory / "uncompressed.f32"
    (samples / 10).astype("f4").tofile(path)
    raw_options = ["-f", "f32le", "-ar", dead_air.SYNTHESIS_RATE]
    compressed = np.frombuffer(run_ffmpeg(*raw_options, "-i", path, "-af", COMPRESSOR_FILTER, *raw_options, "-"), "f4")
    return compressed / compressed.std()


def _report_audiences(context: BenchmarkContext) -> None:
    """Print how often each kind of audience is dead air: clean, encoded, and compressed and then encoded."""
    codecs = cycle(filter(None, dead_air.CODECS))
    results_by_description = defaultdict(list)
    for description, samples in _generate_audiences(context, seed=1):
        compressed = _compress_dynamics(samples, context.scratch_directory)
        variants = [(samples, None), (samples, next(codecs)), (compressed, next(codecs))]
        results_by_description[description].append(
            [bool(_detect_dead_air(dead_air.simulate_broadcast(audio, codec=codec))) for audio, codec in variants]
        )
    for description, results in results_by_description.items():
        clean_count, encoded_count, compressed_count = np.sum(results, axis=0)
        print_result(
            f"dead air: {description}",
            f"{clean_count} clean, {encoded_count} encoded, {compressed_count} compressed, of {len(results)} each",
        )


def _measure_cpu_per_hour(clips: Sequence[Floats], batch_s: int) -> float:
    """Return the detector's CPU seconds per hour of audio, excluding the computation of spectra."""
    framer, detector = Framer(512), AnomalyDetector()
    cpu_s = 0.0
    for clip in clips:
        for start_s in range(0, len(clip), batch_s):
            batch = clip[start_s : start_s + batch_s]
            magnitude = framer.push(batch).magnitude
            start_cpu_s = time.thread_time()
            detector.push(batch, magnitude)
            cpu_s += time.thread_time() - start_cpu_s
    return cpu_s * 3600 / sum(map(len, clips))


def main(context: BenchmarkContext) -> None:
    sampled_clips = []
    clip_counts: Counter[str] = Counter()
    false_positive_counts: Counter[str] = Counter()
    for index, (genres, clip) in enumerate(_read_test_music(context)):
        groups = {"all music", *{"ambient", "classical", "electronic"}.intersection(genres)}
        clip_counts.update(groups)
        if _detect_dead_air(clip):
            false_positive_counts.update(groups)
        if index % 8 == 0 and len(clip) >= 15:
            sampled_clips.append(clip[:30])
    for group, clip_count in clip_counts.items():
        print_result(f"false positives: {group}", f"{false_positive_counts[group]} of {clip_count} clips")

    results_by_cause = defaultdict(list)
    for cause, audio in _generate_anomalies([clip.ravel() for clip in sampled_clips], seed=1):
        results_by_cause[cause].append(_detect_dead_air(audio))
    for cause, results in results_by_cause.items():
        detections = list(filter(None, results))
        correct_count = sum(detected_cause == cause for _, detected_cause in detections)
        median_s = np.median([elapsed_s for elapsed_s, _ in detections])
        print_result(
            f"{cause}, within {ANOMALY_DURATION_S} s",
            f"{len(detections)} of {len(results)} detected, {correct_count} with this cause; median {median_s:.0f} s",
        )

    _report_audiences(context)

    for batch_s in (16, 1):
        cpu_s = _measure_cpu_per_hour(sampled_clips, batch_s)
        print_result(f"an hour of music, in batches of {batch_s} s", f"{cpu_s:.2f} CPU s")
