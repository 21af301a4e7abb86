"""Drives a worker's analysis thread one iteration at a time, with readers that the test feeds."""

from collections import defaultdict

from streamgenre import Options, load_model
from streamgenre.daemon import clock, worker
from streamgenre.daemon.messages import (
    Assignment,
    ResumeState,
    SourceJob,
    StreamPosition,
    WorkerPlan,
)
from streamgenre.daemon.reader import SourceReader
from streamgenre.settings import Source


class WorkerDriver:
    """Runs a worker on a fake clock, and acts as its connection to the main process."""

    def __init__(self, monkeypatch, state_directory, names, recognizes_tracks=False):
        self.now = 1000.0
        self.messages = []
        self.events = defaultdict(list)
        monkeypatch.setattr(clock, "read_monotonic", lambda: self.now)
        monkeypatch.setattr(clock, "measure_wall_offset", lambda: 0.0)
        monkeypatch.setattr(SourceReader, "start", lambda _: None)
        jobs = tuple(
            SourceJob(Source(name=name, location=f"http://127.0.0.1/{name}"), Options(), False, recognizes_tracks)
            for name in names
        )
        resume_states = dict.fromkeys(names, ResumeState(StreamPosition(0, self.now, 0)))
        plan = WorkerPlan(jobs, "model", False, False, state_directory, 0)
        self.assignment = Assignment(plan, load_model(), resume_states, None)
        self.worker = worker.Worker(self, self.assignment)
        self.worker._apply_assignment(self.assignment)
        self.supervisor = self.worker._supervisor
        self.readers = {reader.source.name: reader for reader in self.supervisor.processors}
        for reader in self.readers.values():
            reader._may_be_live = True
            reader._stall_monitor.stall_s = 1000

    def send(self, message):
        self.messages.append(message)
        for update in getattr(message, "updates", ()):
            self.events[update.source] += update.events

    def enqueue_audio(self, blocks, names=None):
        """Queue one block a second for each source."""
        for block in blocks:
            self.now += 1
            for name in names or self.readers:
                self.readers[name]._enqueue_item(block)

    def drain_queue(self):
        while self.supervisor.item_queue.pending or self.supervisor.item_queue.inbox.qsize():
            self.worker._run_iteration()

    def stop_worker(self):
        self.worker._stopping.set()
        self.worker._end_sources(list(self.supervisor.processors), "stopped")

    def get_events(self, name, event_type):
        return [event for event in self.events[name] if isinstance(event, event_type)]
