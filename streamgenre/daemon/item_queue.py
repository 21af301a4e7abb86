"""The queue between a worker's reader threads and its analysis thread."""

import queue
from collections import deque
from collections.abc import Container

from streamgenre.daemon.reader import QueuedItem, SourceReader


class ItemQueue:
    """Groups the items in `inbox` by reader, and discards those whose reader is no longer in `active_readers`.

    Any thread may put into `inbox`. Only the analysis thread may receive or use `pending`.
    """

    def __init__(self, active_readers: Container[SourceReader]) -> None:
        self.inbox: queue.SimpleQueue[QueuedItem | None] = queue.SimpleQueue()
        self.pending: dict[SourceReader, deque[QueuedItem]] = {}
        """The received items of each reader, in the order in which the readers will be served. No deque is empty."""
        self._active_readers = active_readers

    def wake_consumer(self) -> None:
        self.inbox.put(None)

    def wait_for_item(self, timeout_s: float) -> bool:
        """Receive one item or wake-up. Return False on timeout."""
        try:
            self._add_pending(self.inbox.get(timeout=timeout_s))
        except queue.Empty:
            return False
        return True

    def receive_items(self) -> None:
        """Move the contents of `inbox` to `pending`, without blocking."""
        for _ in range(self.inbox.qsize()):
            self._add_pending(self.inbox.get())

    def _add_pending(self, queued_item: QueuedItem | None) -> None:
        if queued_item and queued_item.reader in self._active_readers:
            self.pending.setdefault(queued_item.reader, deque()).append(queued_item)
