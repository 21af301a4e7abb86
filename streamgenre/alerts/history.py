"""Reads the active alerts from the history."""

from pathlib import Path

from streamgenre.alerts.evaluator import select_active_alerts
from streamgenre.events import Alert
from streamgenre.history.query import Query, query_alerts


def query_active_alerts(state_dir: Path, query: Query) -> list[Alert]:
    """Return the alerts that match `query` and have not been cleared, whether inside or outside its time range."""
    matches = query_alerts(state_dir, query)
    active_ids = {(alert.source, alert.seq) for alert in select_active_alerts(query_alerts(state_dir, Query()))}
    return [alert for alert in matches if (alert.source, alert.seq) in active_ids]
