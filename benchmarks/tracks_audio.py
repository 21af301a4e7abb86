"""Audio for the track recognition benchmark: cached corpus files, and simulated plays of them."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import BenchmarkContext
from streamgenre.arrays import SAMPLE_RATE, Floats
from streamgenre.sources.samples import read_samples
from tests.support import run_ffmpeg

PLAY_S = 30
TALK_OVER_S = 12
TALK_GAIN = 2.0
"""The RMS of talk relative to that of the music under it, which is 6 dB."""
_PROCESSING = (
    "equalizer=f=100:t=o:w=1.5:g=5,equalizer=f=3000:t=o:w=1.5:g=4,"
    "acompressor=threshold=0.03:ratio=8:attack=5:release=150:makeup=8,alimiter=limit=0.9"
)
_MP3 = ("mp3", "libmp3lame")
_AAC = ("adts", "aac")
_OPUS = ("ogg", "libopus")


class Condition(NamedTuple):
    """A simulated transmission chain. Every chain ends in a mono codec at 48 kbit/s."""

    codec: tuple[str, str]
    filters: str = "anull"
    is_late: bool = False
    has_talk: bool = False
    speed: float = 1.0


CONDITIONS = {
    "MP3": Condition(_MP3),
    "compressed, AAC": Condition(_AAC, _PROCESSING),
    "late start, compressed, Opus": Condition(_OPUS, _PROCESSING, is_late=True),
    "talk over, compressed, MP3": Condition(_MP3, _PROCESSING, has_talk=True),
    "1.3% fast": Condition(_MP3, f"asetrate=16208,{_PROCESSING}", speed=1.013),
    "3% fast": Condition(_MP3, f"asetrate=16480,{_PROCESSING}", speed=1.03),
    "3% fast, time-stretched": Condition(_MP3, f"atempo=1.03,{_PROCESSING}", speed=1.03),
}


def normalize_level(samples: Floats, rms: float = 0.08) -> Floats:
    return np.asarray(samples * (rms / max(float(samples.std()), 1e-6)), np.float32)


class AudioCache:
    """Decodes and degrades the audio of one corpus split, and caches the results in the work directory."""

    def __init__(self, context: BenchmarkContext, split: str) -> None:
        self._corpus_directory = context.corpus_directory
        self._directory = context.work_directory / "tracks"
        self._directory.mkdir(exist_ok=True)
        with (context.corpus_directory / "songs.tsv").open(encoding="utf-8") as file:
            self.songs = [row["path"] for row in csv.DictReader(file, delimiter="\t") if row["split"] == split]
        rows = [row for row in context.read_clip_rows() if row["split"] == split]
        self.songs += [row["path"] for row in rows if row["set"] == "jamendolyrics"]
        self.clips = [row["path"] for row in rows if row["set"] == "panda4q"]
        self.utterances = [row["path"] for row in rows if row["set"] in ("iban", "librispeech")]

    def _get_path(self, *keys: str) -> Path:
        return self._directory / ("-".join(keys).replace("/", "-") + ".npy")

    def read_audio(self, name: str) -> Floats:
        path = self._get_path(name)
        if not path.exists():
            np.save(path, read_samples(self._corpus_directory / name).astype(np.float16))
        return np.asarray(np.load(path), np.float32)

    def read_talk(self, names: Sequence[str]) -> Floats:
        return np.concatenate([normalize_level(self.read_audio(name)) for name in names])

    def transmit_audio(self, samples: Floats, condition: Condition, *keys: str) -> Floats:
        """Return `samples` after the filters and the codec of `condition`. `keys` identify the cache entry."""
        path = self._get_path(*keys)
        if not path.exists():
            raw_path, encoded_path = path.with_suffix(".raw"), path.with_suffix(".encoded")
            samples.astype("<f4").tofile(raw_path)
            container, encoder = condition.codec
            encoding = ["-ar", 48000 if encoder == "libopus" else 32000, "-c:a", encoder, "-b:a", "48k"]
            raw_input = ["-f", "f32le", "-ar", SAMPLE_RATE, "-i", raw_path]
            run_ffmpeg(*raw_input, "-af", condition.filters, *encoding, "-f", container, encoded_path)
            np.save(path, read_samples(encoded_path).astype(np.float16))
            raw_path.unlink()
            encoded_path.unlink()
        return np.asarray(np.load(path), np.float32)

    def make_plays(self, names: Sequence[str], condition_name: str) -> list[tuple[float, Floats]]:
        """Return a simulated play of each name: its start in the file in seconds, and about PLAY_S of audio."""
        condition = CONDITIONS[condition_name]
        rng = np.random.default_rng(0)
        length = PLAY_S * SAMPLE_RATE
        starts, excerpts = [], []
        for name in names:
            samples = self.read_audio(name)
            start = int(rng.uniform(0.1, 0.5) * len(samples)) if condition.is_late else int(rng.integers(4000))
            excerpt = normalize_level(samples[start : start + length])
            excerpt = np.pad(excerpt, (0, length - len(excerpt)))
            if condition.has_talk:
                talk = self.read_talk(rng.choice(self.utterances[::4], 4))[: TALK_OVER_S * SAMPLE_RATE]
                intro = excerpt[: len(talk)]
                intro[:] = 0.5 * intro + normalize_level(talk, 0.5 * TALK_GAIN * float(intro.std()))
            starts.append(start / SAMPLE_RATE)
            excerpts.append(excerpt)
        audio = self.transmit_audio(np.concatenate(excerpts), condition, condition_name, names[0], str(len(names)))
        edges = np.round(np.arange(1, len(names)) * length / condition.speed).astype(int)
        return list(zip(starts, np.split(audio, edges), strict=True))
