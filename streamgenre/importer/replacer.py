"""Collects the batches of `import --replace`, and commits them in one transaction."""

import math
from collections.abc import Sequence

from streamgenre.errors import ConfigError
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.recordings import RecordedInterval
from streamgenre.history.replacement import NewSegment, Replacement, ReplacementSummary
from streamgenre.history.spans import segment_to_span
from streamgenre.importer.batch_writer import trim_segments_before
from streamgenre.importer.labelling import BatchResult
from streamgenre.importer.relocation import FileMatch, FileMatcher, plan_moves
from streamgenre.importer.settings import ImportSettings
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.intervals import Interval, iter_intervals_after, merge_intervals
from streamgenre.tracks.records import Play

MAX_OVERWRITTEN_S = 300
"""Some loggers overlap consecutive files by a minute or two."""


def _check_destinations(
    matches: Sequence[FileMatch], recordings: Sequence[RecordedInterval], files: Sequence[TimestampedFile]
) -> None:
    """Raise ConfigError if a file would move onto one that is not among `files`. That one is probably misplaced too."""
    destinations = merge_intervals(move.destination for move in plan_moves(matches))
    known_paths = {file.absolute_path for file in files} | {match.recording.path for match in matches}
    for recording in recordings:
        start, end = next(iter_intervals_after(destinations, recording.start_time), (math.inf, math.inf))
        overlap_s = min(end, recording.end_time) - max(start, recording.start_time)
        tolerance_s = min(MAX_OVERWRITTEN_S, (recording.end_time - recording.start_time) / 4)
        if overlap_s > tolerance_s and recording.path not in known_paths:
            raise ConfigError(
                f"the new start times would overwrite the time imported from {recording.path}; "
                "pass that file too, or remove its time with `streamgenre delete`"
            )


class Replacer:
    """Replaces the time of `files`. The history does not change before `commit`."""

    def __init__(self, history: ImportWriter, settings: ImportSettings, files: Sequence[TimestampedFile]) -> None:
        self._history = history
        self._source = settings.source
        self._excerpts = ExcerptStore(settings.state_dir, settings.excerpts_mb)
        stored_recordings = history.list_recordings(settings.source)
        self._shifted_matches = FileMatcher(files).find_shifted(stored_recordings)
        _check_destinations(self._shifted_matches, stored_recordings, files)
        self._segments: list[NewSegment] = []
        self._recordings: list[RecordedInterval] = []
        self._plays: list[Play] | None = [] if settings.recognize_tracks else None
        """None keeps the stored plays."""

    def get_vacated_intervals(self) -> list[Interval]:
        """Return the stored times of the files that are moving to other times."""
        return merge_intervals(
            (match.recording.start_time, match.recording.end_time) for match in self._shifted_matches
        )

    def add_result(self, result: BatchResult) -> None:
        """Add the next batch, whose segments and excerpts have the name of the staging source."""
        trimmed = trim_segments_before(self._segments[-1].span.end_time if self._segments else 0, result.segments)
        originals = result.segments[len(result.segments) - len(trimmed) :]
        for segment, original in zip(trimmed, originals, strict=True):
            span = segment_to_span(segment)._replace(source=self._source, seq=None)
            if span.duration_s > 0:
                self._segments.append(NewSegment(span, original.start_time))
        if result.is_recognition_incomplete:
            self._plays = None
        elif self._plays is not None:
            self._plays += result.plays + result.first_plays
        self._recordings += [recording._replace(source=self._source) for recording in result.recordings]

    def commit(self) -> ReplacementSummary | None:
        """Apply the replacement atomically. Return None if nothing was labelled."""
        if not self._segments:
            return None
        labelled_paths = {recording.path for recording in self._recordings}
        moves = plan_moves(match for match in self._shifted_matches if match.file.absolute_path in labelled_paths)
        with self._history.open_transaction() as database:
            replacement = Replacement(database, self._excerpts, self._source, self._segments)
            summary = replacement.apply_changes(moves, self._recordings, self._plays)
        replacement.publish_excerpts()
        return summary
