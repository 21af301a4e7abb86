"""Labels whole sources from start to end, one at a time or in parallel."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.features import BATCH_S, Features
from streamgenre.dsp.moments import Moments
from streamgenre.errors import DataError, SourceError
from streamgenre.events import AnyEvent, Segment
from streamgenre.model.model import Model
from streamgenre.model.serialization import load_model
from streamgenre.parallel import WorkerDiedError, map_in_processes
from streamgenre.pipeline.analyzer import compute_clip_statistics
from streamgenre.pipeline.labeler import Labeler, ModelLike
from streamgenre.pipeline.options import Options
from streamgenre.sources.base import AudioGap, Items, Recording, SourceSettings, TitleChange
from streamgenre.sources.location import expand_location, redact_location
from streamgenre.sources.samples import ClipReader, is_regular_audio_file, open_items

Progress = Callable[[float, float | None], None]
"""Receives the seconds labelled so far, and the total if it is known."""
Outcome = AnyEvent | SourceError
"""An event, or the error that ended a source."""

_load_cached_model = cache(load_model)


def make_too_short_error(duration_s: float) -> SourceError:
    return SourceError(f"too short to label: the duration is {duration_s:g} s, and the minimum is 1 s")


def _generate_events(items: Items, labeler: Labeler, progress: Progress | None) -> Iterator[AnyEvent]:
    batch: list[Floats] = []
    batch_size = 1
    duration_s = None
    try:
        for item in items:
            if isinstance(item, np.ndarray):
                batch.append(item)
                if len(batch) < batch_size:
                    continue
            ready_blocks = batch
            batch = []
            yield from labeler.push_mono(ready_blocks)
            if isinstance(item, Recording):
                batch_size = BATCH_S if item.is_prerecorded else 1
                duration_s = item.duration_s
            elif isinstance(item, TitleChange):
                yield from labeler.set_title(item.title)
            elif isinstance(item, AudioGap):
                yield from labeler.skip(item.duration_s)
            if progress:
                progress(labeler.position_s, duration_s)
    except (SourceError, KeyboardInterrupt):
        yield from labeler.push_mono(batch) + labeler.close()
        raise
    yield from labeler.push_mono(batch) + labeler.close()
    if labeler.position_s < 1:
        raise make_too_short_error(labeler.position_s)


def _label_items(
    location: str, items: Items, model: Model, windows: bool, options: Options | None, progress: Progress | None
) -> Iterator[AnyEvent]:
    """Label the `items` of `location`. Its redacted form is the events' source, and prefixes any error."""
    source_name = redact_location(location)
    labeler = Labeler(model, source=source_name, windows=windows, options=options)
    try:
        yield from (
            event for event in _generate_events(items, labeler, progress) if windows or isinstance(event, Segment)
        )
    except SourceError as error:
        raise SourceError(f"{source_name}: {error}") from None


def label(
    source: str | os.PathLike[str],
    model: ModelLike = None,
    *,
    windows: bool = False,
    options: Options | None = None,
    progress: Progress | None = None,
    user_agent: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Iterator[AnyEvent]:
    """Label a source, and yield each segment as it closes.

    Args:
        source: The path of a file or of a directory of audio files, "-" for standard input, a URL or "device:NAME".
        model: A model from `load_model`, the path of a model file, or "bundled". Default: None, the bundled model.
        windows: Whether to yield the window, change and title events too. Default: False.
        options: The analysis options. Default: None, which means `Options()`.
        progress: Called with the seconds labelled so far in the current file or stream, and its total seconds or None
            if that is unknown. Default: None.
        user_agent: The HTTP User-Agent. Default: None, streamgenre's own.
        headers: Extra HTTP request headers, sent only to the server that `source` names. Default: None.

    Raises:
        SourceError: If the source fails or is shorter than 1 s. The audio decoded until then is labelled first.
        ModelError: If the model file cannot be loaded.
        ConfigError: If `user_agent` or `headers` is invalid.
    """
    settings = SourceSettings(user_agent=user_agent, headers=headers or {})
    loaded_model = model if isinstance(model, Model) else load_model(model)
    for location in expand_location(os.fspath(source)):
        with open_items(location, settings) as items:
            yield from _label_items(location, items, loaded_model, windows, options, progress)


@dataclass(frozen=True)
class LabelTask:
    """The arguments for labelling any number of locations. It is pickled for worker processes."""

    model_path: Path | None
    windows: bool
    options: Options
    settings: SourceSettings

    def iter_outcomes(
        self, location: str, progress: Progress | None = None, prefetch: bool = False
    ) -> Iterator[Outcome]:
        try:
            with open_items(location, self.settings, prefetch=prefetch) as items:
                model = _load_cached_model(self.model_path)  # Loaded after opening, so that prefetching overlaps it.
                yield from _label_items(location, items, model, self.windows, self.options, progress)
        except SourceError as error:
            yield error

    def list_outcomes(self, location: str) -> list[Outcome]:
        return list(self.iter_outcomes(location))


def label_locations(
    task: LabelTask, locations: Sequence[str], worker_count: int = 1, progress: Progress | None = None
) -> Generator[Iterator[Outcome], None, None]:
    """Yield an iterator over the outcomes of each location, in order. Exhaust each before taking the next.

    With several workers and locations, regular files are labelled ahead in worker processes, any other source is
    labelled in this process when it is reached, and `progress` is not called. Raise WorkerDiedError if a worker dies.
    """
    worker_count = min(worker_count, len(locations))
    if worker_count <= 1:
        yield from (task.iter_outcomes(location, progress, prefetch=True) for location in locations)
        return
    file_paths = [location for location in locations if is_regular_audio_file(location)]
    file_path_set = set(file_paths)
    with closing(map_in_processes(task.list_outcomes, file_paths, worker_count)) as results:
        for index, location in enumerate(locations):
            try:
                yield iter(next(results)) if location in file_path_set else task.iter_outcomes(location)
            except WorkerDiedError as error:
                raise WorkerDiedError(
                    f"{error}; {len(locations) - index} of {len(locations)} sources were not labelled, "
                    f"starting at {redact_location(location)}"
                ) from None


def compute_file_moments(path: Path, features: Features, notify: Callable[[str], None]) -> Moments:
    """Return the feature moments of each second of a file, without running the tagger.

    `notify` is called with a message if the file is truncated. Raise DataError if it is shorter than 1 s.
    """
    reader = ClipReader(path.absolute())
    statistics = compute_clip_statistics(reader.read_batches(), replace(features, tagger=None), Options().silence_db)
    if statistics is None:
        raise DataError("shorter than 1 s")
    if reader.truncation:
        notify(f"read only part of {path}: {reader.truncation}")
    return statistics.seconds
