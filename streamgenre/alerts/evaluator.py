"""Applies the `[[alerts]]` tables to the state of each source. It does no I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from streamgenre.events import Alert, AlertRule, Status
from streamgenre.settings import Config

MIN_TICK_S = 0.2
MIN_RECOVERY_S = 10.0
MAX_RECOVERY_S = 60.0
QUOTA_RECOVERY_FACTOR = 10
"""A share near its limit crosses it with every track, so a quota takes this many times `after_s` to clear."""
MAX_QUOTA_RECOVERY_S = 3600.0


@dataclass
class AlertTrigger:
    """The hysteresis timers of one alert.

    `failing_s` rises while the condition fails and falls while it is healthy, so a flapping source that is down more
    than it is up reaches `after_s`. A raised alert clears only after `recovery_s` of continuous health.
    """

    after_s: float
    recovery_s: float
    is_raised: bool = False
    failing_s: float = 0.0
    healthy_s: float = 0.0

    @property
    def is_idle(self) -> bool:
        return not self.is_raised and self.failing_s == 0

    def advance_time(self, elapsed_s: float, is_failing: bool) -> bool:
        """Add `elapsed_s` of failing or healthy time. Return whether `is_raised` changed."""
        was_raised = self.is_raised
        if is_failing:
            self.healthy_s = 0.0
            self.failing_s += elapsed_s
            self.is_raised = self.is_raised or self.failing_s >= self.after_s
        else:
            self.healthy_s += elapsed_s
            self.failing_s = max(self.failing_s - elapsed_s, 0.0)
            if self.healthy_s >= self.recovery_s:
                self.is_raised = False
                self.failing_s = 0.0
        return self.is_raised != was_raised


class AlertSubject(NamedTuple):
    """The source and rule, and for the rule `quota` the quota's name, that an alert applies to."""

    source: str
    rule: AlertRule
    quota: str | None = None


class AlertCondition(NamedTuple):
    """The latest state of a subject. `detail` becomes the `detail` of its alerts."""

    is_failing: bool
    detail: str


_AlertKey = tuple[AlertSubject, float]
"""A subject and an `after_s`. Tables that agree on both share one alert."""


def _get_alert_key(alert: Alert) -> _AlertKey:
    return AlertSubject(alert.source, alert.rule, alert.quota), alert.after_s


def select_active_alerts(alerts: Iterable[Alert]) -> list[Alert]:
    """Return the members of `alerts` that were raised and not subsequently cleared."""
    latest_by_key = {_get_alert_key(alert): alert for alert in sorted(alerts, key=lambda alert: alert.seq)}
    return [alert for alert in latest_by_key.values() if alert.state == "raised"]


class AlertEvaluator:
    """Raises and clears alerts. `active_alerts` are left from an earlier run, and `now` is always a monotonic time."""

    def __init__(self, config: Config, active_alerts: Iterable[Alert], now: float) -> None:
        self._active_alerts = {_get_alert_key(alert): alert for alert in active_alerts}
        self._triggers = {
            key: AlertTrigger(alert.after_s, 0, is_raised=True) for key, alert in self._active_alerts.items()
        }
        self._conditions: dict[AlertSubject, AlertCondition] = {}
        self._due_alerts: list[Alert] = []
        self._last_tick_time = now
        self.apply_config(config)

    @property
    def active_alerts(self) -> tuple[Alert, ...]:
        return tuple(self._active_alerts.values())

    def apply_config(self, config: Config) -> None:
        self._config = config
        self._dead_air_s_by_source = {
            source.name: config.get_source_options(source).dead_air_s for source in config.sources
        }
        self._conditions = {
            subject: condition for subject, condition in self._conditions.items() if self._is_configured(subject)
        }
        for key, trigger in list(self._triggers.items()):
            subject, after_s = key
            if self._is_configured(subject) and after_s in self._get_delays(subject):
                trigger.recovery_s = self._get_recovery_s(subject, after_s)
            else:
                self._remove_trigger(key, "it is no longer in the settings")
        for subject, condition in list(self._conditions.items()):
            self._set_condition(subject, condition)

    def handle_status(self, status: Status) -> None:
        lost_subject = AlertSubject(status.source, "lost")
        dead_air_subject = AlertSubject(status.source, "dead_air")
        if status.state == "live":
            self._set_condition(lost_subject, AlertCondition(False, "audio is arriving again"))
            self._set_condition(dead_air_subject, AlertCondition(False, "the programme is back"))
        elif status.state == "dead_air":
            self._set_condition(lost_subject, AlertCondition(False, "audio is arriving again"))
            self._set_condition(dead_air_subject, AlertCondition(True, status.detail))
        elif status.state == "lost":
            self._set_condition(lost_subject, AlertCondition(True, status.detail))
            self._conditions.pop(dead_air_subject, None)  # A disconnection must not clear dead air.
        else:
            self._conditions.pop(lost_subject, None)
            self._conditions.pop(dead_air_subject, None)
            if status.ending in ("finished", "failed"):
                for key in [key for key in self._triggers if key[0] in (lost_subject, dead_air_subject)]:
                    self._remove_trigger(key, "the source has ended")

    def handle_quota_conditions(self, conditions: Mapping[AlertSubject, AlertCondition]) -> None:
        """Replace all quota conditions. The timers of an omitted subject, as early in a period, are paused."""
        self._conditions = {
            subject: condition for subject, condition in self._conditions.items() if subject.rule != "quota"
        }
        for subject, condition in conditions.items():
            if self._is_configured(subject):
                self._set_condition(subject, condition)

    def pop_due_alerts(self, now: float) -> list[Alert]:
        """Return the alerts that have been raised or cleared since the last call."""
        elapsed_s = now - self._last_tick_time
        if elapsed_s >= MIN_TICK_S:
            self._last_tick_time = now
            self._advance_triggers(elapsed_s)
        due_alerts = self._due_alerts
        self._due_alerts = []
        return due_alerts

    def _advance_triggers(self, elapsed_s: float) -> None:
        for key, trigger in list(self._triggers.items()):
            condition = self._conditions.get(key[0])
            if condition is None:
                continue
            if trigger.advance_time(elapsed_s, condition.is_failing):
                self._emit_alert(key, trigger.is_raised, condition.detail)
            if trigger.is_idle:
                del self._triggers[key]

    def _set_condition(self, subject: AlertSubject, condition: AlertCondition) -> None:
        self._conditions[subject] = condition
        if condition.is_failing:
            for after_s in self._get_delays(subject):
                trigger = AlertTrigger(after_s, self._get_recovery_s(subject, after_s))
                self._triggers.setdefault((subject, after_s), trigger)

    def _remove_trigger(self, key: _AlertKey, reason: str) -> None:
        if self._triggers.pop(key).is_raised:
            self._emit_alert(key, False, reason)

    def _emit_alert(self, key: _AlertKey, is_raised: bool, detail: str) -> None:
        (source, rule, quota), after_s = key
        alert = Alert(
            source=source,
            rule=rule,
            state="raised" if is_raised else "cleared",
            detail=detail,
            quota=quota,
            after_s=after_s,
        )
        self._due_alerts.append(alert)
        if is_raised:
            self._active_alerts[key] = alert
        else:
            del self._active_alerts[key]

    def _is_configured(self, subject: AlertSubject) -> bool:
        """Return whether the settings contain `subject`. A quota may name a source that is only imported."""
        is_running = subject.source in self._dead_air_s_by_source
        if subject.rule != "quota":
            return is_running
        return any(
            subject.source in quota.sources if quota.sources else is_running
            for quota in self._config.quotas
            if quota.name == subject.quota
        )

    def _get_delays(self, subject: AlertSubject) -> list[float]:
        """Return the distinct `after_s` values of the tables that apply to `subject`."""
        return sorted(
            {setting.after_s for setting in self._config.alerts if setting.applies_to(subject.source, subject.rule)}
        )

    def _get_recovery_s(self, subject: AlertSubject, after_s: float) -> float:
        if subject.rule == "quota":
            return max(min(after_s * QUOTA_RECOVERY_FACTOR, MAX_QUOTA_RECOVERY_S), MIN_RECOVERY_S)
        recovery_s = max(min(after_s, MAX_RECOVERY_S), MIN_RECOVERY_S)
        if subject.rule == "dead_air":  # After a click or a restart, a silent source is "live" for `dead_air_s`.
            return max(recovery_s, self._dead_air_s_by_source[subject.source] + MIN_RECOVERY_S)
        return recovery_s
