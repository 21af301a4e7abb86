"""Synthetic recordings, and a station that airs them to a track recognizer with chosen segments."""

from functools import cache

import numpy as np

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.dsp.fingerprint import FRAME_RATE, FingerprintChunk
from streamgenre.events import Segment
from streamgenre.tracks.library import compute_fingerprints
from streamgenre.tracks.recognizer import TrackRecognizer
from streamgenre.tracks.records import Discovery

SEGMENT_DELAY_S = 10
_NOTE_SAMPLES = 2900


@cache
def _make_chords():
    rng = np.random.default_rng(0)
    spectra = np.zeros((400, _NOTE_SAMPLES // 2 + 1), complex)
    bins = np.exp(rng.uniform(np.log(20), np.log(900), (400, 30))).astype(int)
    np.put_along_axis(spectra, bins, rng.lognormal(size=bins.shape) * np.exp(7j * rng.random(bins.shape)), axis=1)
    return (20 * np.fft.irfft(spectra) * np.hanning(_NOTE_SAMPLES) ** 0.3).astype(np.float32)


def make_recording(duration_s, seed):
    """Return random chords, which are far quicker to make than `make_music`. Other seeds give unrelated audio."""
    sample_count = round(duration_s * SAMPLE_RATE)
    indexes = np.random.default_rng(seed).integers(400, size=sample_count // _NOTE_SAMPLES + 1)
    return _make_chords()[indexes].ravel()[:sample_count]


def cut_audio(samples, start_s, end_s=None):
    return samples[round(start_s * SAMPLE_RATE) : end_s and round(end_s * SAMPLE_RATE)]


def fingerprint_audio(samples):
    return compute_fingerprints(np.split(samples, range(16 * SAMPLE_RATE, len(samples), 16 * SAMPLE_RATE)))


def air_segments(index, *segments, source="fm", start_time=0.0, live_matches=None):
    """Air each (kind, samples, ...) as one segment of one run. Return the plays, and fill `live_matches` by second."""
    recognizer = TrackRecognizer(index, source, lambda position: start_time + position, live_matches is not None)
    edges = np.cumsum([0, *(sum(map(len, parts)) / SAMPLE_RATE for _, *parts in segments)]).tolist()
    pending = [
        Segment(start=start, end=end, kind=segment[0], genres=[], scores={}, model="test")
        for segment, start, end in zip(segments, edges, edges[1:], strict=False)
    ]
    fingerprints = fingerprint_audio(np.concatenate([part for _, *parts in segments for part in parts]))
    plays = []
    for second in range(int(edges[-1])):
        closed = [pending.pop(0)] if pending[0].end + SEGMENT_DELAY_S <= second else []
        chunk = FingerprintChunk(second, fingerprints[second * FRAME_RATE : (second + 1) * FRAME_RATE])
        plays += recognizer.push([chunk], closed)
        if live_matches is not None:
            live_matches.append(recognizer.live_match)
    return plays + recognizer.push([], pending) + recognizer.close()


def build_log(index, plays):
    """Return `plays` and the discovered first plays as a history would hold them: revised, and in order of time."""
    first_plays = [revision.play for _, revision in index.read_revisions(0) if isinstance(revision, Discovery)]
    revised = [part for play in plays + first_plays for part in index.update_play(play)]
    return sorted(revised, key=lambda play: play.start_time)
