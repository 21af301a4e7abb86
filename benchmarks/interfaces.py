"""The CPU time of each input format and interface, compared with decoding alone, and of each neural network."""

import time
from timeit import timeit

import numpy as np

import streamgenre
from benchmarks.common import DECODE_COMMAND, PROGRAMME_PATH, BenchmarkContext, print_result
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.dsp.features import BATCH_S
from streamgenre.dsp.networks import PATCH_S
from streamgenre.dsp.spectrum import FRAME_SAMPLES, Framer
from streamgenre.sources.samples import read_samples
from tests.support import COMMAND

AUDIO_DURATION_S = 1200
ENCODER_RUN_COUNT = 100
TAGGER_RUN_COUNT = 1000


def _measure_commands(context: BenchmarkContext) -> None:
    def measure_cpu_time(*arguments: object) -> float:
        return context.measure_command([*COMMAND, *arguments]).cpu_s

    for suffix in ("mp3", "wav", "flac", "aac", "opus"):
        path = context.make_audio_file(suffix, AUDIO_DURATION_S)
        with path.open("rb") as file:
            stdin_s = context.measure_command([*COMMAND, "label", "-"], stdin=file).cpu_s
        file_s = measure_cpu_time("label", path)
        decode_s = context.measure_command([*DECODE_COMMAND, path]).cpu_s
        print_result(f"{suffix}: a file, stdin, PyAV's decoding alone", f"{file_s:.2f}, {stdin_s:.2f}, {decode_s:.2f}")
    mp3_path = context.make_audio_file("mp3", AUDIO_DURATION_S)
    print_result("mp3: label --windows", f"{measure_cpu_time('label', '--windows', '--format', 'jsonl', mp3_path):.2f}")
    daemon_options = ["--bind", "tcp://127.0.0.1:*", "--http", "127.0.0.1:0", "--state-dir", context.scratch_directory]
    print_result("mp3: run --fast", f"{measure_cpu_time('run', '--fast', *daemon_options, mp3_path):.2f}")


def _measure_labeler(samples: np.ndarray, sample_rate: int, block_s: float) -> float:
    """Return the CPU seconds that a `Labeler` takes for `samples`, pushed in blocks of `block_s`."""
    labeler = streamgenre.Labeler(rate=sample_rate, windows=False)
    block_samples = round(sample_rate * block_s)
    start_cpu_s = time.process_time()
    for offset in range(0, len(samples), block_samples):
        labeler.push(samples[offset : offset + block_samples])
    labeler.close()
    return time.process_time() - start_cpu_s


def _measure_networks(samples: Floats) -> None:
    features = streamgenre.load_model().features
    magnitude = Framer(FRAME_SAMPLES).push(samples.reshape(-1, SAMPLE_RATE)[30 : 30 + BATCH_S]).magnitude
    state = features.encoder.create_initial_state()
    encoder_s = timeit(
        lambda: features.encoder.encode_spectra(magnitude[None], [state]),
        number=ENCODER_RUN_COUNT,
        timer=time.process_time,
    )
    print_result("the encoder alone", f"{ENCODER_RUN_COUNT * BATCH_S / encoder_s:.0f} times real time")
    patch = np.concatenate(magnitude[:PATCH_S]) ** 2 @ features.tagger.mel
    tagger_s = timeit(lambda: features.tagger.embed_patch(patch), number=TAGGER_RUN_COUNT, timer=time.process_time)
    print_result("the tagger alone", f"{1000 * tagger_s / TAGGER_RUN_COUNT:.2f} ms per patch")


def main(context: BenchmarkContext) -> None:
    print(f"CPU seconds for {AUDIO_DURATION_S} s of audio")
    _measure_commands(context)
    mono = np.resize(read_samples(PROGRAMME_PATH), AUDIO_DURATION_S * SAMPLE_RATE)
    stereo = (np.c_[mono, mono].repeat(3, axis=0) * 20000).astype(np.int16)
    for name, samples, sample_rate in (("16 kHz mono", mono, SAMPLE_RATE), ("48 kHz stereo", stereo, 3 * SAMPLE_RATE)):
        cpu_times_s = [_measure_labeler(samples, sample_rate, block_s) for block_s in (0.01, 0.1, 1, 10)]
        print_result(
            f"Labeler, {name}, blocks of 0.01, 0.1, 1 and 10 s", ", ".join(f"{cpu_s:.2f}" for cpu_s in cpu_times_s)
        )
    _measure_networks(mono)
