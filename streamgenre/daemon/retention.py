"""Applies `retention_days`, and deletes the excerpts of segments that have left the history."""

import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from streamgenre.errors import StreamgenreError
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.deletion import delete_expired_references
from streamgenre.history.orphans import delete_orphans
from streamgenre.history.recordings import update_playable
from streamgenre.history.schema import MAX_SPAN_S, open_transaction
from streamgenre.history.track_index import prune_index
from streamgenre.history.writer import HistoryWriter
from streamgenre.settings import Config

SCAN_INTERVAL_S = 3600.0
MIN_ORPHAN_AGE_S = 60.0
"""A worker writes an excerpt before the main process stores its segment, so a newer file may not be an orphan."""
MAX_CLIP_AGE_S = 2 * MAX_SPAN_S
MAX_QUEUED_TASK_COUNT = 100
CLOSE_TIMEOUT_S = 0.3
QUOTA_SOURCES_RATIO = 3
"""The sources that quotas name get at least this many times as much of the reserve as all the others together."""
T = TypeVar("T")
log = logging.getLogger(__name__)


def _compute_reserve_weights(config: Config) -> dict[str, float]:
    """Return the weight of each source that a quota names, unless a quota applies to all sources."""
    names = {source.name for source in config.sources if source.excerpts is not False}
    quota_names = names & {name for quota in config.quotas for name in quota.sources or names}
    weight = QUOTA_SOURCES_RATIO * len(names - quota_names) / max(len(quota_names), 1)
    return dict.fromkeys(quota_names, weight) if weight > 1 else {}


class RetentionEnforcer:
    """Prunes the history on the caller's thread, and deletes excerpt files on a background thread.

    The files of a removed segment are deleted at once. A periodic scan of the directory finds all other orphans,
    and the expired recordings, audit rows and tracks are deleted as often.
    """

    def __init__(self, history: HistoryWriter, state_dir: Path) -> None:
        self._history = history
        self._state_dir = state_dir
        self._excerpts = ExcerptStore(state_dir)
        self._started_at = time.monotonic()
        self._next_scan_at = 0.0
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run_tasks, name="retention", daemon=True)
        self._thread.start()

    def request_scan(self) -> None:
        """Make the next call of `enforce_retention` scan for orphans."""
        self._next_scan_at = 0.0

    def apply_config(self, config: Config) -> None:
        """Store the reserve's weights, and the `excerpts` keys that turn playback from imported files on or off."""
        self._tasks.put(partial(self._excerpts.set_reserve_weights, _compute_reserve_weights(config)))
        if playable := {source.name: source.excerpts for source in config.sources if source.excerpts is not None}:
            self._tasks.put(partial(self._run_transaction, update_playable, playable))

    def _run_transaction(self, write: Callable[[sqlite3.Connection, T], None], argument: T) -> None:
        with open_transaction(self._state_dir, write=True) as database:
            write(database, argument)

    def enforce_retention(self, retention_days: float | None) -> None:
        """Run one bounded step of pruning. If `retention_days` is None, delete only orphans."""
        now = time.time()
        if retention_days:
            self._history.delete_expired(now - retention_days * 86400)
        removed_segments = self._history.pop_removed_segments()
        if self._tasks.qsize() >= MAX_QUEUED_TASK_COUNT:
            self.request_scan()
            return
        if removed_segments:
            self._tasks.put(partial(self._excerpts.delete_excerpts, removed_segments))
        # While the history has uncommitted segments, their excerpts cannot be distinguished from orphans.
        if time.monotonic() >= self._next_scan_at and not self._history.has_pending_writes:
            self._next_scan_at = time.monotonic() + SCAN_INTERVAL_S
            before = now - retention_days * 86400 if retention_days else None
            if before is not None:
                self._tasks.put(partial(self._run_transaction, delete_expired_references, before))
            self._tasks.put(partial(self._scan_directory, now, time.monotonic() - self._started_at))
            self._tasks.put(partial(prune_index, self._state_dir, before))

    def _scan_directory(self, now: float, uptime_s: float) -> None:
        """Delete stale files and orphans. A file older than `uptime_s` is from a previous run, so no worker uses it."""
        self._excerpts.delete_temporary_files(now - min(uptime_s, MAX_CLIP_AGE_S))
        if not delete_orphans(self._state_dir, now - min(uptime_s, MIN_ORPHAN_AGE_S)):
            self.request_scan()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except (OSError, StreamgenreError) as error:
                log.warning("cannot clean up the history, its excerpts or its tracks: %s", error)

    def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_S` for queued deletions. The scan at the next start deletes the remainder."""
        self._tasks.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)
