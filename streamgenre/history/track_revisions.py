"""Reads the track index's log of revisions for the history's writers."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from streamgenre.errors import StreamgenreError
from streamgenre.history.track_index import open_existing_index

if TYPE_CHECKING:
    from streamgenre.tracks.index import TrackIndex
    from streamgenre.tracks.records import Play, Revision

BUSY_TIMEOUT_S = 0.25
log = logging.getLogger(__name__)


class IndexChanges(NamedTuple):
    """The revisions that a history has not applied, and its new plays with their present track IDs."""

    revisions: list[Revision]
    last_number: int
    plays: list[Play]


class RevisionReader:
    """A lazily opened connection to the index. A missing or unreadable index has no revisions until it recovers."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._index: TrackIndex | None = None
        self._is_failing = False

    def read_changes(self, applied_number: int, plays: Iterable[Play]) -> IndexChanges:
        changes = IndexChanges([], applied_number, list(plays))
        try:
            self._index = self._index or open_existing_index(self._state_dir, BUSY_TIMEOUT_S)
            if self._index:
                changes = self._read_index(self._index, applied_number, changes.plays)
            else:  # An index that is created later numbers its revisions from 1.
                changes = changes._replace(last_number=0)
            self._is_failing = False
        except (StreamgenreError, msgspec.MsgspecError) as error:
            if not self._is_failing:
                log.warning("cannot read the revisions of tracks: %s", error)
            self._is_failing = True
            self.close()
        return changes

    @staticmethod
    def _read_index(index: TrackIndex, applied_number: int, plays: Iterable[Play]) -> IndexChanges:
        with index.convert_errors():
            if applied_number > index.get_last_revision():  # The index was removed, so its numbers have restarted.
                applied_number = 0
            numbered = index.read_revisions(applied_number)
            updated_plays = [part for play in plays for part in index.update_play(play)]
        last_number = numbered[-1][0] if numbered else applied_number
        return IndexChanges([revision for _, revision in numbered], last_number, updated_plays)

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None
