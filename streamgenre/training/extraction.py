"""Extracts the features of clips with the daemon's stages, and caches them by content and settings."""

import hashlib
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from streamgenre.arrays import SAMPLE_RATE, Floats, Ints
from streamgenre.dsp.features import Features
from streamgenre.dsp.handcrafted import MFCC_COUNT, FilterBanks
from streamgenre.dsp.moments import Moments, TextureWindow
from streamgenre.dsp.spectrum import FrontEnd
from streamgenre.errors import ConfigError, DataError, StreamgenreError
from streamgenre.files import write_atomically
from streamgenre.model.serialization import load_model
from streamgenre.pipeline.analyzer import ClipStatistics, compute_clip_statistics
from streamgenre.pipeline.options import Options
from streamgenre.sources.samples import ClipReader
from streamgenre.training.datasets.acousticbrainz import read_features
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.parallel import TaskRunner
from streamgenre.training.repeats import MAX_FINGERPRINT_S, compute_fingerprint, find_copies

CACHE_VERSION = 3
"""Increment this when the same audio and settings give different features."""
CLIPS_PER_TASK = 24
MAX_WINDOW_COUNT = 6
MEL_BAND_COUNT = 40
DEFAULT_FRAME_SIZE = 512
"""Samples in a frame of the handcrafted features."""

Reducer = Callable[[Features, ClipStatistics], Floats]
"""Reduces a clip's statistics to its feature vectors, (rows, features)."""


def build_filter_banks(frame_samples: int) -> FilterBanks:
    from librosa import filters
    from scipy.fft import dct

    dct_matrix = dct(np.eye(MEL_BAND_COUNT, dtype=np.float32), norm="ortho")[:, :MFCC_COUNT]
    mel = filters.mel(sr=SAMPLE_RATE, n_fft=frame_samples, n_mels=MEL_BAND_COUNT)
    chroma = filters.chroma(sr=SAMPLE_RATE, n_fft=frame_samples)
    return FilterBanks(
        FrontEnd.from_frame_size(frame_samples), *map(np.ascontiguousarray, (mel.T, dct_matrix, chroma.T))
    )


def create_feature_preset(name: str, frame_samples: int) -> Features:
    """Return the preset "encoder", "handmade" or "both". `frame_samples` applies to the handcrafted features."""
    encoder_features = Features() if name == "handmade" else load_model().features
    return (
        encoder_features if name == "encoder" else replace(encoder_features, filters=build_filter_banks(frame_samples))
    )


def select_features(
    dataset: Dataset, preset: str | None = None, frame_size: int | None = None, window_s: int | None = None
) -> Features | None:
    """Return the features to extract from `dataset`, or None if it has precomputed ones.

    `preset` defaults to "handmade" with a `frame_size`, and otherwise to "encoder". Raise ConfigError for an argument
    that does not apply.
    """
    if dataset.columns:
        if preset or frame_size or window_s:
            raise ConfigError(
                f"{dataset.name} has precomputed features; --features, --frame-size and --window need audio"
            )
        return None
    if frame_size and preset == "encoder":
        raise ConfigError("--frame-size applies to the handcrafted features, not to --features encoder")
    return create_feature_preset(preset or ("handmade" if frame_size else "encoder"), frame_size or DEFAULT_FRAME_SIZE)


def compute_clip_vector(features: Features, statistics: ClipStatistics) -> Floats:
    return features.compute_vectors(statistics.seconds.merge_rows(), statistics.tagger_residual)


def sample_window_vectors(window_s: int, features: Features, statistics: ClipStatistics) -> Floats:
    """Return up to MAX_WINDOW_COUNT evenly spaced texture windows of `window_s` seconds, as feature vectors."""
    windows = TextureWindow(window_s).push(statistics.seconds)
    full_indexes = np.flatnonzero(windows.seconds == windows.seconds.max())
    count = min(MAX_WINDOW_COUNT, math.ceil(len(full_indexes) / window_s))
    return features.compute_vectors(
        windows.select_rows(full_indexes[np.linspace(0, len(full_indexes) - 1, count).astype(int)]),
        statistics.tagger_residual,
    )


class _ClipAnalysis(NamedTuple):
    """A cache entry."""

    statistics: ClipStatistics
    fingerprint: Ints
    truncation: str


class _ExtractedClip(NamedTuple):
    clip: Clip
    vectors: Floats
    fingerprint: Ints
    """Empty for a file of precomputed features."""
    truncation: str = ""


def get_default_cache_directory() -> Path:
    return platformdirs.user_cache_path("streamgenre")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _analyze_clip(clip: Clip, features: Features) -> _ClipAnalysis:
    """Decode `clip` once, for both its statistics and its fingerprint."""
    reader = ClipReader(clip.path.absolute(), clip.start_s, clip.end_s)
    fingerprint_seconds: list[Floats] = []

    def read_batches() -> Iterator[Floats]:
        for batch in reader.read_batches():
            fingerprint_seconds.extend(batch[: MAX_FINGERPRINT_S - len(fingerprint_seconds)].copy())
            yield batch

    statistics = compute_clip_statistics(read_batches(), features, Options().silence_db)
    if statistics is None:
        is_excerpt = clip.start_s or clip.end_s
        raise DataError("shorter than 1 s" + (" between its start and end" if is_excerpt else ""))
    return _ClipAnalysis(statistics, compute_fingerprint(np.concatenate(fingerprint_seconds)), reader.truncation)


def _load_or_analyze_clip(clip: Clip, features: Features, cache_path: Path) -> _ClipAnalysis:
    """Read the cache entry at `cache_path`, or compute and write it if it is missing or corrupt."""
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(cache_path) as archive:
        statistics = ClipStatistics(Moments(*(archive[name] for name in Moments._fields)), archive.get("patch_error"))
        return _ClipAnalysis(statistics, archive["fingerprint"], str(archive["truncation"]))
    statistics, fingerprint, truncation = _analyze_clip(clip, features)
    arrays = statistics.seconds._asdict() | {"fingerprint": fingerprint, "truncation": np.array(truncation)}
    if statistics.tagger_residual is not None:
        arrays["patch_error"] = statistics.tagger_residual
    with suppress(OSError):  # A cache that cannot be written only costs time.
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(cache_path, durable=False) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    return _ClipAnalysis(statistics, fingerprint, truncation)


def _extract_batch(
    clips: Sequence[Clip], features: Features | None, reducer: Reducer, cache_directory: Path
) -> list[_ExtractedClip | str]:
    """Return the features of each clip, or the message that says why it was skipped."""
    results: list[_ExtractedClip | str] = []
    for clip in clips:
        try:
            if features is None:
                results.append(_ExtractedClip(clip, read_features(clip.path)[None], np.zeros(0, np.uint16)))
                continue
            content_hash = hash_file(clip.path)
            settings = f"{CACHE_VERSION} {features.identity} {content_hash} {clip.start_s} {clip.end_s}"
            key = hashlib.sha256(settings.encode()).hexdigest()
            statistics, fingerprint, truncation = _load_or_analyze_clip(
                clip, features, cache_directory / key[:2] / f"{key}.npz"
            )
            if not statistics.seconds.seconds.any():
                raise DataError("the audio is silent")
            identified_clip = replace(clip, track=clip.track or content_hash, recording_ids=frozenset([content_hash]))
            results.append(_ExtractedClip(identified_clip, reducer(features, statistics), fingerprint, truncation))
        except (StreamgenreError, OSError) as error:
            results.append(f"skipped {clip.path}: {getattr(error, 'strerror', None) or error}")
    return results


def _link_copies(extracted_clips: Sequence[_ExtractedClip]) -> list[Clip]:
    """Return the clips, with a recording ID in common wherever two fingerprints match."""
    clips = [entry.clip for entry in extracted_clips]
    mean_vectors = np.array([entry.vectors.mean(axis=0) for entry in extracted_clips])
    for first, second in find_copies([entry.fingerprint for entry in extracted_clips], mean_vectors):
        recording_ids = clips[second].recording_ids | extracted_clips[first].clip.recording_ids
        clips[second] = replace(clips[second], recording_ids=recording_ids)
    return clips


def extract_features(
    clips: Sequence[Clip], features: Features | None, reducer: Reducer, cache_directory: Path, runner: TaskRunner
) -> tuple[list[Clip], list[Floats]]:
    """Return the readable clips and each one's feature vectors. Without `features` the clips are AcousticBrainz files.

    Identical files and re-encoded copies get a recording ID in common, so that they stay in one fold.
    """
    tasks = [
        (clips[start : start + CLIPS_PER_TASK], features, reducer, cache_directory)
        for start in range(0, len(clips), CLIPS_PER_TASK)
    ]
    results = [result for batch in runner.run_tasks("Features", _extract_batch, tasks) for result in batch]
    for message in (result for result in results if isinstance(result, str)):
        runner.notify(message)
    extracted_clips = [result for result in results if not isinstance(result, str)]
    if not extracted_clips:
        raise DataError(f"none of the {len(clips)} clips could be read")
    for entry in extracted_clips:
        if entry.truncation:
            runner.notify(f"read only part of {entry.clip.path}: {entry.truncation}")
    readable_clips = _link_copies(extracted_clips) if features else [entry.clip for entry in extracted_clips]
    return readable_clips, [entry.vectors for entry in extracted_clips]
