"""Seeded synthetic audio, as mono samples at the analysis rate, for tests that do not measure accuracy.

The model classifies `make_music` and `make_piano` as music, of unspecified genres, and `make_speech` as speech. No
signal repeats exactly. One that a test plays in a loop is eventually detected as dead air.
"""

import io
import subprocess
import wave

import numpy as np
import soxr

from streamgenre.arrays import SAMPLE_RATE
from tests.support import require_program

_WORDS = (
    "good morning and welcome to the programme today we talk about the weather in the north where heavy rain closed "
    "several roads last night our reporter visited a farmer who says that nobody remembers such a difficult winter"
).split()


def _make_plucked_note(note, seconds, rolloff, decay_s):
    """Return a plucked string, whose higher partials are weaker and decay faster."""
    hertz = 440 * 2 ** ((note - 69) / 12)
    time = np.arange(int(seconds * SAMPLE_RATE), dtype=np.float32) / SAMPLE_RATE
    partials = np.arange(1, min(12, int(SAMPLE_RATE / 2 / hertz)), dtype=np.float32)[:, None]
    waves = np.sin(np.float32(2 * np.pi * hertz) * partials * time) * np.exp(-time * partials**0.5 / decay_s)
    edges = np.minimum(np.minimum(time * 200, (seconds - time) * 30), 1)
    return (waves * partials**-rolloff).sum(axis=0) * edges


def _mix_into(track, samples, at_s):
    region = track[int(at_s * SAMPLE_RATE) :][: len(samples)]
    region += samples[: len(region)]


def _normalize_peak(track):
    return (0.6 * track / np.abs(track).max()).astype(np.float32)


def make_music(seconds, seed=0):
    """Return a band: drums, a bass and a tune, over random chords."""
    rng = np.random.default_rng(seed)
    track = np.zeros(round(seconds * SAMPLE_RATE))
    step_s = 15 / rng.uniform(120, 132)
    time = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    kick = np.sin(2 * np.pi * (48 * time + 4 * (1 - np.exp(-35 * time)))) * np.exp(-12 * time)
    for step in range(int(seconds / step_s) + 1):
        if step % 16 == 0:
            root = rng.choice([33, 29, 31, 36, 38])
        at_s = step * step_s + rng.uniform(0, 0.006)
        noise = rng.standard_normal(len(time) + 1)
        _mix_into(track, 0.12 * _make_plucked_note(root + rng.choice([36, 43, 48, 39]), 2 * step_s, 1, 0.3), at_s)
        _mix_into(track, kick if step % 4 == 0 else 0.3 * _make_plucked_note(root, step_s, 1, 0.4), at_s)
        _mix_into(track, 0.06 * np.diff(noise) * np.exp(-time * (25 if step % 4 == 2 else 90)), at_s)
        if step % 8 == 4:
            _mix_into(track, 0.25 * noise[1:] * np.exp(-25 * time), at_s)
    return _normalize_peak(track)


def make_piano(seconds, seed=0):
    """Return broken chords with no drums, in contrast to `make_music`."""
    rng = np.random.default_rng(seed)
    track = np.zeros(round(seconds * SAMPLE_RATE))
    step_s = rng.uniform(0.22, 0.27)
    chords = (48, 55, 64, 67), (47, 55, 62, 67), (45, 57, 60, 64), (41, 53, 60, 69), (43, 55, 59, 65)
    for step in range(int(seconds / step_s) + 1):
        if step % 8 == 0:
            chord = rng.choice(chords)
        notes = [chord[(0, 1, 2, 3, 2, 3, 2, 1)[step % 8]]]
        if step % 2 == 0:
            notes.append(rng.choice(chord[1:]) + 12)
        for note in notes:
            _mix_into(
                track,
                rng.uniform(0.6, 1) * _make_plucked_note(note, 1.6, 1.7, 0.9),
                step * step_s + rng.uniform(0, 0.02),
            )
    return _normalize_peak(track)


def make_speech(seconds, seed=0):
    """Return random words, spoken by espeak-ng."""
    words = np.random.default_rng(seed).choice(_WORDS, (int(seconds / 2) + 1, 9))
    text = ". ".join(" ".join(sentence) for sentence in words)
    command = [require_program("espeak-ng"), "--stdout", "-v", "en-us", text]
    with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
        return _normalize_peak(soxr.resample(samples, file.getframerate(), SAMPLE_RATE)[: round(seconds * SAMPLE_RATE)])


def make_hiss(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, round(seconds * SAMPLE_RATE)).astype(np.float32)


def make_silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def _encode_clips(clips, *arguments):
    reading = ["-v", "error", "-y", "-f", "f32le", "-ar", SAMPLE_RATE, "-ac", 1, "-i", "-", "-ar", 44100, "-ac", 2]
    command = [require_program("ffmpeg"), *map(str, [*reading, *arguments])]
    samples = np.concatenate(clips).astype("<f4")
    return subprocess.run(command, input=samples.tobytes(), stdout=subprocess.PIPE, check=True).stdout


def write_audio(path, *clips):
    """Write `clips` in order, as 44.1 kHz stereo in the format that the path's suffix names. Return the path."""
    _encode_clips(clips, "-b:a", "128k", path)
    return path


def encode_mp3_stream(*clips):
    """Return `clips` as a station sends them: MP3 with no header, at 16,000 bytes a second."""
    return _encode_clips(
        clips, "-b:a", "128k", "-compression_level", 7, "-write_xing", 0, "-id3v2_version", 0, "-f", "mp3", "-"
    )
