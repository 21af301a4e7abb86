"""Recognizes the files that a source's history was imported from, although their paths or timestamps have changed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from streamgenre.history.moves import Move
from streamgenre.history.recordings import RecordedInterval
from streamgenre.importer.labelling import MAX_STREAM_GAP_S
from streamgenre.importer.timestamps import TimestampedFile
from streamgenre.sources.file_identity import FileFingerprint

_DATED_NAME = re.compile(r"(?:\D*\d){8}")
"""A name with fewer digits, such as 0700.mp3, recurs in other directories."""


class FileMatch(NamedTuple):
    """A stored recording, and a file that may hold its audio."""

    recording: RecordedInterval
    file: TimestampedFile

    @property
    def shift_s(self) -> float:
        """How much later the file starts than the history has it."""
        return round(self.file.start_time - self.recording.file_start_time, 3)


class FileMatcher:
    """Matches recordings to `files` by path, by a dated name, or by the status that a renamed file keeps.

    Equal content alone is not a match, since a repeat or a silent hour may be an exact copy of another broadcast.
    """

    def __init__(self, files: Sequence[TimestampedFile]) -> None:
        self._files_by_key: dict[str | tuple[int, int], list[TimestampedFile]] = defaultdict(list)
        for file in files:
            path = file.absolute_path
            self._files_by_key[path].append(file)
            if _DATED_NAME.match(name := os.path.basename(path)):
                self._files_by_key[name].append(file)
            with suppress(OSError):
                status = os.stat(path)
                self._files_by_key[status.st_size, status.st_mtime_ns].append(file)

    def _list_candidates(self, recording: RecordedInterval) -> list[FileMatch]:
        files = self._files_by_key[recording.path]
        if not files:
            files = self._files_by_key[os.path.basename(recording.path)]
        if not files and not os.path.isfile(recording.path):
            fingerprint = FileFingerprint.decode_text(recording.fingerprint)
            files = self._files_by_key[fingerprint.size_bytes, fingerprint.modified_ns]
        return sorted((FileMatch(recording, file) for file in files), key=lambda match: abs(match.shift_s))

    def _iter_best_candidates(self, recordings: Iterable[RecordedInterval]) -> Iterator[FileMatch]:
        for recording in recordings:
            with suppress(ValueError):
                yield from self._list_candidates(recording)[:1]

    def find_relocated(self, recordings: Iterable[RecordedInterval]) -> list[FileMatch]:
        """Return the recordings whose file has left its path but has the same time. Playback verifies the content."""
        return [
            match
            for match in self._iter_best_candidates(recordings)
            if not match.shift_s and not os.path.isfile(match.recording.path)
        ]

    def find_shifted(self, recordings: Iterable[RecordedInterval]) -> list[FileMatch]:
        """Return the recordings whose file has the same content but another start time."""
        return [
            match
            for match in self._iter_best_candidates(recordings)
            if match.shift_s
            and FileFingerprint.decode_text(match.recording.fingerprint).matches_file(str(match.file.path))
        ]


def plan_moves(matches: Iterable[FileMatch]) -> list[Move]:
    """Return the moves for the sorted `matches`. Consecutive files move as one, since a segment may span them."""
    moves: list[Move] = []
    for match in matches:
        move = Move(match.recording.start_time, match.recording.end_time, match.shift_s)
        if moves and moves[-1].shift_s == move.shift_s and move.start_time - moves[-1].end_time <= MAX_STREAM_GAP_S:
            move = move._replace(start_time=moves.pop().start_time)
        moves.append(move)
    return moves
