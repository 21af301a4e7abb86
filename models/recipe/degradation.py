"""Degraded copies of test clips. Compression, echo and MP3 come from FFmpeg, not from the effects used in training."""

import subprocess
import zlib
from pathlib import Path

import numpy as np

from recipe import effects
from recipe.corpus import CLIP_S, INSTRUMENTAL_COLLECTION, CorpusClip, read_clips
from streamgenre.arrays import SAMPLE_RATE
from streamgenre.output.wav import write_wav
from streamgenre.sources.samples import read_samples

CLIP_STRIDE = 3
"""One clip in this many gets degraded copies."""
_FFMPEG_ARGUMENTS = {
    "quiet": ("-af", "volume=-24dB", "-ar", str(SAMPLE_RATE)),
    "compressed": (
        *("-af", "acompressor=threshold=-30dB:ratio=20:attack=5:release=80:makeup=8,alimiter"),
        *("-ar", str(SAMPLE_RATE)),
    ),
    "echo": ("-af", "aecho=0.8:0.6:180|390:0.5|0.3", "-ar", str(SAMPLE_RATE)),
    "mp3-48k": ("-b:a", "48k", "-compression_level", "7"),
}
_COMMON_CONDITIONS = ("quiet", "compressed", "mp3-48k", "room", "hall")
CONDITIONS = {
    "music": _COMMON_CONDITIONS,
    "speech": (*_COMMON_CONDITIONS, "echo", "telephone", "music bed"),
}


def _write_copy(clip: CorpusClip, condition: str, output_path: Path, beds: list[CorpusClip]) -> None:
    if condition in _FFMPEG_ARGUMENTS:
        command = ["ffmpeg", "-v", "fatal", "-y", "-t", str(CLIP_S), "-i", str(clip.path), "-vn"]
        subprocess.run([*command, *_FFMPEG_ARGUMENTS[condition], output_path], check=True)
        return
    rng = np.random.default_rng(zlib.crc32(clip.path.name.encode()))
    samples = read_samples(clip.path)[: CLIP_S * SAMPLE_RATE]
    if condition == "music bed":
        samples = effects.mix_audio(samples, read_samples(beds[rng.integers(len(beds))].path), rng.uniform(10, 18))
    elif condition == "room":
        samples = effects.simulate_room(samples, rng)
    elif condition == "hall":
        samples = effects.add_reverberation(samples, rng, rt60_s=rng.uniform(1, 2), wet_db=0, predelay_s=0.02)
    else:
        samples = effects.simulate_telephone(samples)
    write_wav(output_path, effects.normalise_level(samples, -22))


def build_degraded_copies(corpus: Path, directory: Path) -> dict[tuple[str, str], list[tuple[CorpusClip, Path]]]:
    """Write any missing copies, and return the (clip, path of its copy) pairs of each (kind, condition)."""
    beds = [clip for clip in read_clips(corpus, "test", "music") if clip.collection == INSTRUMENTAL_COLLECTION]
    copies = {}
    for kind, conditions in CONDITIONS.items():
        clips = read_clips(corpus, "test", kind)[::CLIP_STRIDE]
        for condition in conditions:
            (directory / condition).mkdir(parents=True, exist_ok=True)
            suffix = "mp3" if condition == "mp3-48k" else "wav"
            copies[kind, condition] = [(clip, directory / condition / f"{clip.path.stem}.{suffix}") for clip in clips]
            for clip, path in copies[kind, condition]:
                if not path.exists():
                    temporary_path = path.with_stem("partial")
                    _write_copy(clip, condition, temporary_path, beds)
                    temporary_path.replace(path)
    return copies
