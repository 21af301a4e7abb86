"""The main process: loads the settings and runs the event loop."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq

from streamgenre.daemon import clock
from streamgenre.daemon.dispatcher import EventDispatcher, validate_sink_config
from streamgenre.daemon.messages import ResumeState, SourceJob, WorkerPlan
from streamgenre.daemon.pool import WorkerPool
from streamgenre.daemon.retention import RetentionEnforcer
from streamgenre.daemon.sequencer import EventSequencer
from streamgenre.daemon.system import SignalFlags, notify_systemd
from streamgenre.daemon.tracker import SourceTracker
from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.events import AnyEvent
from streamgenre.files import lock_state_dir, resolve_state_dir
from streamgenre.history.schema import HISTORY_FILE_NAME
from streamgenre.history.writer import HistoryWriter
from streamgenre.model import BUNDLED_MODEL_NAME
from streamgenre.model.model import Model
from streamgenre.model.serialization import load_model
from streamgenre.settings import RELOADABLE_KEYS, Config, Source
from streamgenre.sinks.base import DaemonHealth
from streamgenre.sources.factory import may_be_live
from streamgenre.sources.location import DEVICE_PREFIX, STDIN_LOCATION

POLL_TIMEOUT_MS = 400
MIN_REPUBLISH_INTERVAL_S = 0.5
REVISION_INTERVAL_S = 60.0
WORKER_STOPPED_DETAIL = "its worker process stopped"
NO_SOURCES_MESSAGE = "no sources: pass them as arguments, or add [[sources]] to a --config file"
log = logging.getLogger(__name__)


def _get_state_dir(config: Config) -> Path:
    return resolve_state_dir(config.state_dir).absolute()


def _require_page_content(config: Config) -> None:
    """Raise ConfigError unless a daemon without sources has a page to serve, with quotas or a history."""
    if config.http == "off" or not (config.quotas or (_get_state_dir(config) / HISTORY_FILE_NAME).exists()):
        raise ConfigError(NO_SOURCES_MESSAGE)


def _is_enabled(setting: bool | None, source: Source) -> bool:
    """Return `setting`. If it is None, return whether `source` cannot be a microphone."""
    may_be_microphone = source.location == STDIN_LOCATION or source.location.startswith(DEVICE_PREFIX)
    return not may_be_microphone if setting is None else setting


@dataclass(frozen=True)
class LoadedConfig:
    """Validated settings with their model. `model_id` changes whenever the model file's contents do."""

    config: Config
    model: Model
    model_id: str

    @classmethod
    def from_config(cls, config: Config) -> "LoadedConfig":
        if not config.sources:
            _require_page_content(config)
        path = None if config.model == BUNDLED_MODEL_NAME else config.model
        model = load_model(path)
        validate_sink_config(config, model.labels)
        return cls(config, model, hashlib.sha256(Path(path).read_bytes()).hexdigest() if path else BUNDLED_MODEL_NAME)

    def build_jobs(self) -> tuple[SourceJob, ...]:
        return tuple(
            SourceJob(
                source,
                self.config.get_source_options(source),
                keeps_excerpts=_is_enabled(source.excerpts, source) and self.config.excerpts_mb > 0,
                recognizes_tracks=_is_enabled(source.tracks, source),
            )
            for source in self.config.sources
        )


class Service:
    """The daemon's main process.

    `read_config` is called at startup and on every SIGHUP. `is_fast` reads recordings as fast as possible. Files are
    held until there are `min_subscriber_count` subscribers. `observer` is called with each published event.
    """

    def __init__(
        self,
        read_config: Callable[[], Config],
        is_fast: bool = False,
        min_subscriber_count: int = 0,
        observer: Callable[[AnyEvent], None] | None = None,
    ) -> None:
        self._read_config = read_config
        self._is_fast = is_fast
        self._min_subscriber_count = min_subscriber_count
        self._observer = observer
        self._is_holding_files = min_subscriber_count > 0
        self._next_revision_time = 0.0
        self._has_new_subscriber = False
        """Whether a client has subscribed since the statuses were last republished."""

    def run(self) -> bool:
        """Run until a stop signal or the end of all sources. Return False if they all ended and one had failed."""
        self._signals = SignalFlags()
        self._loaded = LoadedConfig.from_config(self._read_config())
        with ExitStack() as stack:
            self._open_components(stack)
            if not self._loaded.config.sources:
                log.info("no sources, so the daemon only serves the history in %s", self._state_dir)
            try:
                self._assign_jobs(self._loaded.config.sources)
                self._run_event_loop()
            finally:
                notify_systemd("STOPPING=1")
                self._shut_down()
        return self._signals.is_stop_requested or not self._tracker.has_failed_source

    def _open_components(self, stack: ExitStack) -> None:
        config = self._loaded.config
        self._state_dir = state_dir = _get_state_dir(config)
        state_dir.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_state_dir(state_dir))
        self._history = stack.enter_context(closing(HistoryWriter(state_dir)))
        self._max_track_id = self._history.get_max_track_id()
        self._retention = stack.enter_context(closing(RetentionEnforcer(self._history, state_dir)))
        self._sequencer = EventSequencer(self._history, state_dir, len(config.sources))
        self._dispatcher = stack.enter_context(
            EventDispatcher(config, self._loaded.model.labels, state_dir, self._history)
        )
        stack.callback(self._sequencer.close)
        self._tracker = SourceTracker(self._history, self._sequencer, self._dispatcher.replay_endpoint)
        self._pool = WorkerPool(config.workers, self._handle_worker_exit)

    def _assign_jobs(self, new_sources: Sequence[Source] = ()) -> None:
        loaded = self._loaded
        self._history.add_model(loaded.model)
        self._retention.apply_config(loaded.config)
        resume_states = self._tracker.register_sources(
            [source.name for source in new_sources], time.time(), clock.measure_wall_offset()
        )
        plan = WorkerPlan(
            loaded.build_jobs(),
            loaded.model_id,
            self._is_fast,
            self._is_holding_files,
            self._state_dir,
            loaded.config.excerpts_mb,
            self._max_track_id,
        )
        self._pool.assign_plan(plan, loaded.model, resume_states)
        notify_systemd(f"READY=1\nSTATUS={len(plan.jobs)} sources")

    def _reload_config(self) -> None:
        self._signals.is_reload_requested = False
        notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        old_config = self._loaded.config
        try:
            new_config = self._read_config()
            if old_config.sources and not new_config.sources:  # A truncated file must not stop all monitoring.
                raise ConfigError(NO_SOURCES_MESSAGE)
            self._loaded = LoadedConfig.from_config(new_config)
        except (StreamgenreError, OSError) as error:
            log.error("reload failed, so the previous settings stay in effect: %s", error)
            notify_systemd("READY=1")
            return
        changed_keys = [
            name for name in new_config.__struct_fields__ if getattr(old_config, name) != getattr(new_config, name)
        ]
        restart_keys = ", ".join(name for name in changed_keys if name not in RELOADABLE_KEYS)
        log.info("reloaded%s", f"; these keys need a restart: {restart_keys}" if restart_keys else "")
        self._retention.request_scan()
        self._dispatcher.apply_config(new_config, self._loaded.model.labels)
        removed_names = {source.name for source in old_config.sources} - {source.name for source in new_config.sources}
        for name in sorted(removed_names - self._pool.get_assigned_sources()):  # A worker ends the others.
            self._tracker.mark_ended(name, "removed", "removed", time.time())
        old_sources = set(old_config.sources)
        self._assign_jobs([source for source in new_config.sources if source not in old_sources])

    def _handle_worker_exit(self, source: Source) -> ResumeState | None:
        """Return the resume state of a live `source`. A file is not restarted, since it may have crashed the worker."""
        if self._tracker.has_finished(source.name):
            return None
        if not may_be_live(source.location):
            self._tracker.mark_ended(source.name, "failed", WORKER_STOPPED_DETAIL, time.time())
            return None
        return self._tracker.mark_lost(source.name, WORKER_STOPPED_DETAIL, time.time())

    def _run_event_loop(self) -> None:
        maintenance_interval_s = min(1.0, int(os.environ.get("WATCHDOG_USEC", 4_000_000)) / 4e6)
        next_maintenance_time = 0.0
        next_republish_time = 0.0
        while not self._signals.is_stop_requested:
            self._poll_inputs()
            now = time.monotonic()
            if self._has_new_subscriber and now >= next_republish_time:
                self._has_new_subscriber = False
                next_republish_time = now + MIN_REPUBLISH_INTERVAL_S
                self._tracker.republish_statuses()
            self._publish_events()
            if (
                self._is_holding_files
                and self._dispatcher.subscriber_count >= self._min_subscriber_count
                and not self._has_new_subscriber
            ):
                self._is_holding_files = False
                self._assign_jobs()
            if self._signals.is_reload_requested:
                self._reload_config()
            self._pool.supervise_workers()
            if now >= next_maintenance_time:
                next_maintenance_time = now + maintenance_interval_s
                self._run_maintenance(now)
            sources = self._loaded.config.sources
            if sources and all(self._tracker.has_finished(source.name) for source in sources):
                self._dispatcher.extend_drain_timeout(lambda: self._signals.is_stop_requested)
                return

    def _poll_inputs(self) -> None:
        inputs: list[Any] = [self._signals.descriptor, *self._dispatcher.sockets, *self._pool.get_descriptors()]
        readable = [item for item, _ in zmq.zmq_poll([(item, zmq.POLLIN) for item in inputs], POLL_TIMEOUT_MS)]
        if self._signals.descriptor in readable:
            self._signals.drain_wakeup_pipe()
        # Serve replays before recording updates, since a replay must contain only published events.
        self._has_new_subscriber |= self._dispatcher.serve_sockets(readable)
        for update in self._pool.receive_updates(readable):
            self._tracker.record_update(update)

    def _publish_events(self) -> None:
        for alert in self._dispatcher.pop_due_alerts():
            self._sequencer.add_event(alert)
        events = self._sequencer.commit_events()
        self._dispatcher.publish_events(events)
        if self._observer:
            for event in events:
                self._observer(event)

    def _run_maintenance(self, now: float) -> None:
        if self._pool.is_healthy:
            notify_systemd("WATCHDOG=1")
        if now >= self._next_revision_time:  # An import or `tracks add` that was killed may have left revisions.
            self._next_revision_time = now + REVISION_INTERVAL_S
            self._history.add_plays([])
        self._retention.enforce_retention(self._loaded.config.retention_days)
        self._dispatcher.update_health(
            DaemonHealth(
                is_analyzing=self._pool.is_healthy,
                is_overloaded=self._pool.is_overloaded,
                history_error=self._history.write_error,
                unrecorded_event_count=self._history.dropped_event_count,
                worker_restart_count=self._pool.restart_count,
                dropped_excerpt_count=self._pool.dropped_excerpt_count,
            )
        )

    def _shut_down(self) -> None:
        dropped_before_s = self._tracker.get_dropped_seconds()
        for update in self._pool.stop_workers():
            self._tracker.record_update(update)
        locations = {source.name: source.location for source in self._loaded.config.sources}
        for name in self._tracker.list_running_sources():
            if name in locations and may_be_live(locations[name]) and not self._is_fast:
                self._tracker.stop_live_source(name, time.time())
            else:
                self._tracker.mark_ended(name, "stopped", "stopped", time.time())
        if (dropped_s := self._tracker.get_dropped_seconds() - dropped_before_s) > 0:
            log.warning("stopped before %.1f s of audio was labelled; it is counted in dropped_s", dropped_s)
        self._publish_events()
