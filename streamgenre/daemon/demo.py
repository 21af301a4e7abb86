"""Synthesises the one-minute programme that `streamgenre demo` labels."""

from pathlib import Path

import numpy as np

from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.output.wav import write_wav

TRACK_DURATION_S = 20


def _midi_to_hz(note: float) -> float:
    return float(440 * 2 ** ((note - 69) / 12))


def _synthesize_note(note: float, duration_s: float, rolloff: float, decay_s: float) -> Floats:
    """Return a struck-string tone at MIDI `note`, whose higher partials are weaker and decay faster."""
    times_s = np.arange(int(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    partials = np.arange(1.0, min(24, int(SAMPLE_RATE / 2 / _midi_to_hz(note))))[:, None]
    waves = (
        np.sin(2 * np.pi * _midi_to_hz(note) * partials * times_s)
        * partials**-rolloff
        * np.exp(-times_s * partials**0.5 / decay_s)
    )
    return np.asarray(waves.sum(axis=0) * np.minimum(np.minimum(times_s * 200, (duration_s - times_s) * 30), 1))


def _mix_into(track: Floats, samples: Floats, start_s: float) -> None:
    destination = track[int(start_s * SAMPLE_RATE) :][: len(samples)]
    destination += samples[: len(destination)]


def _synthesize_dance_track(rng: np.random.Generator) -> Floats:
    track = np.zeros(TRACK_DURATION_S * SAMPLE_RATE)
    step_s = 15 / 128
    times_s = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    kick = np.sin(2 * np.pi * (48 * times_s + 4 * (1 - np.exp(-35 * times_s)))) * np.exp(-12 * times_s)
    for step in range(int(TRACK_DURATION_S / step_s)):
        root = (33, 33, 29, 31)[step // 16 % 4]
        noise = rng.standard_normal(len(times_s) + 1)  # Reused noise would be detected as a loop.
        voices = [0.1 * _synthesize_note(root + (36, 43, 48, 39)[step % 4], step_s, 1, 0.3)]
        voices.append(kick if step % 4 == 0 else 0.3 * _synthesize_note(root, step_s, 1, 0.4))
        voices.append(np.diff(noise) * np.exp(-times_s * (25 if step % 4 == 2 else 90)) * 0.06)
        if step % 8 == 4:
            voices.append(noise[1:] * np.exp(-25 * times_s) * 0.25)
        for samples in voices:
            _mix_into(track, samples, step * step_s)
    return track


def _synthesize_keyboard_track(rng: np.random.Generator) -> Floats:
    track = np.zeros(TRACK_DURATION_S * SAMPLE_RATE)
    step_s = 0.24
    chords = ((48, 55, 64, 67), (47, 55, 62, 67), (45, 57, 60, 64), (41, 53, 60, 69), (43, 55, 59, 65))
    for step in range(int(TRACK_DURATION_S / step_s)):
        chord = chords[step // 8 % len(chords)]
        notes = [chord[(0, 1, 2, 3, 2, 3, 2, 1)[step % 8]]]
        if step % 2 == 0:
            notes.append(rng.choice(chord[1:]) + 12)
        for note in notes:
            samples = _synthesize_note(note, 1.6, 1.7, 0.9) * rng.uniform(0.6, 1)
            _mix_into(track, samples, step * step_s + rng.uniform(0, 0.02))
    return track


def write_programme(path: Path) -> None:
    """Write a WAV file of a dance track, silence, a keyboard track, and hiss that is too short to be dead air."""
    rng = np.random.default_rng(0)
    dance, keyboard = (
        0.6 * track / np.abs(track).max() for track in (_synthesize_dance_track(rng), _synthesize_keyboard_track(rng))
    )
    write_wav(path, np.concatenate([dance, np.zeros(6 * SAMPLE_RATE), keyboard, rng.normal(0, 0.05, 14 * SAMPLE_RATE)]))
