"""Validates the names in the quotas, and evaluates the quotas on a background thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from streamgenre.alerts.evaluator import AlertCondition, AlertSubject
from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.files import resolve_state_dir
from streamgenre.genres import find_label, format_suggestion
from streamgenre.guard import ExceptionGuard
from streamgenre.history.query import list_sources
from streamgenre.reports.quotas import assess_quota_risks, find_misspelt_genres
from streamgenre.settings import Config

MIN_INTERVAL_S = 1.0
MAX_INTERVAL_S = 60.0
MIN_AIRTIME_FACTOR = 10
"""A source is evaluated once its airtime in the period reaches this many times `after_s`, or 5% of the period."""
IDLE_FACTOR = 50
"""The thread sleeps for at least this many times its CPU time, which limits it to 2% of a core."""
log = logging.getLogger(__name__)


def validate_quota_names(config: Config, genres: Sequence[str]) -> None:
    """Raise ConfigError for a misspelling of one of `genres`. Only warn of other unknown genres and sources."""
    running_sources = {source.name for source in config.sources}
    for quota in config.quotas:
        misspelt_genres = find_misspelt_genres(quota, genres)
        for genre in quota.genres:
            message = f"quota {quota.name!r}: the model has no genre {genre!r}"
            if genre in misspelt_genres:
                raise ConfigError(message + format_suggestion(genre, genres))
            if not find_label(genre, genres):
                log.warning("%s, so only an audit can measure it", message)
        for name in quota.sources:
            if name not in running_sources and name not in _list_stored_sources(config):
                log.warning(
                    "quota %r: there is no source %r yet%s", quota.name, name, format_suggestion(name, running_sources)
                )


def _list_stored_sources(config: Config) -> list[str]:
    try:
        return list_sources(resolve_state_dir(config.state_dir))
    except StreamgenreError:
        return []


class QuotaChecker:
    """Evaluates the quotas against the history periodically, on a thread, until it is closed."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        self.guard = ExceptionGuard("quotas")
        self._quotas = config.quotas
        self._sources = [source.name for source in config.sources]
        self._state_dir = state_dir
        self._results: deque[dict[AlertSubject, AlertCondition]] = deque(maxlen=1)
        self._closed = threading.Event()
        delays_s = [setting.after_s for setting in config.alerts if "quota" in setting.on]
        if delays_s and config.quotas:
            self._min_airtime_s = MIN_AIRTIME_FACTOR * min(delays_s)
            interval_s = max(min(min(delays_s) / 2, MAX_INTERVAL_S), MIN_INTERVAL_S)
            threading.Thread(target=self._run_check_loop, args=[interval_s], name="quotas", daemon=True).start()

    def pop_conditions(self) -> dict[AlertSubject, AlertCondition] | None:
        """Return the latest conditions, or None if no evaluation has finished since the last call."""
        return self._results.pop() if self._results else None

    def close(self) -> None:
        self._closed.set()

    def _run_check_loop(self, interval_s: float) -> None:
        is_failing = False
        while not self._closed.is_set():
            start_cpu_s = time.thread_time()
            with self.guard:
                try:
                    self._results.append(self._evaluate_quotas())
                    is_failing = False
                except StreamgenreError as error:
                    if not is_failing:
                        log.warning("cannot evaluate the quotas: %s", error)
                    is_failing = True
            self._closed.wait(max(interval_s, IDLE_FACTOR * (time.thread_time() - start_cpu_s)))

    def _evaluate_quotas(self) -> dict[AlertSubject, AlertCondition]:
        conditions = {}
        for quota in self._quotas:
            risks = assess_quota_risks(
                self._state_dir, quota, quota.sources or self._sources, time.time(), self._min_airtime_s
            )
            for source, risk in risks.items():
                subject = AlertSubject(source, "quota", quota.name)
                conditions[subject] = AlertCondition(bool(risk), risk or "back on course")
        return conditions
