"""Stores training examples in `.npz` shards, so that an interrupted run can resume."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from numpy.random import Generator

from recipe.corpus import CorpusClip
from streamgenre.arrays import Floats
from streamgenre.files import write_atomically

CLIPS_PER_SHARD = 40
ExampleRenderer = Callable[[Sequence[CorpusClip], Generator], Iterable[dict[str, object]]]


def _write_shard(render_examples: ExampleRenderer, clips: Sequence[CorpusClip], path: Path) -> None:
    examples = list(render_examples(clips, np.random.default_rng(zlib.crc32(path.name.encode()))))
    arrays = {key: np.array([example[key] for example in examples]) for key in examples[0]}
    with write_atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def write_shards(
    render_examples: ExampleRenderer, clips: Sequence[CorpusClip], directory: Path, prefix: str, job_count: int
) -> None:
    """Write the shards that are missing from `directory`. Each shard's file name is its random seed."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {start: directory / f"{prefix}-{start:04}.npz" for start in range(0, len(clips), CLIPS_PER_SHARD)}
    Parallel(job_count, verbose=10)(
        delayed(_write_shard)(render_examples, clips[start : start + CLIPS_PER_SHARD], path)
        for start, path in paths.items()
        if not path.exists()
    )


def open_shards(directory: Path, prefix: str) -> list[np.lib.npyio.NpzFile]:
    """Open the shards in order. Their arrays are read on access."""
    return [np.load(path) for path in sorted(directory.glob(f"{prefix}-*.npz"))]


def read_shards(directory: Path, prefix: str, keys: Sequence[str] = ()) -> dict[str, Floats]:
    """Return the arrays that `keys` names, or all of them, each concatenated over the shards."""
    shards = open_shards(directory, prefix)
    return {key: np.concatenate([shard[key] for shard in shards]) for key in keys or shards[0]}
