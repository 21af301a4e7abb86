"""Exposes the live state as Prometheus metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamgenre.events import State
from streamgenre.web.state import LiveState

_SOURCE_COUNTERS = {
    "audio_seconds": ("audio_s", "Audio analysed."),
    "outage_seconds": ("outage_s", "Time lost to outages that have ended."),
    "dropped_seconds": ("dropped_s", "Audio lost while connected."),
    "reconnects": ("reconnects", "Reconnections after an outage."),
    "decode_errors": ("decode_errors", "Packets that could not be decoded."),
}
"""For each per-source counter, its `Status` attribute and help text."""


class MetricsCollector(Collector):
    """Collects the metrics of the daemon, sinks and sources. Labels hold names, never a URL or an error detail."""

    def __init__(self, state: LiveState) -> None:
        self._health = state.health
        self._sources = state.sources

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_daemon_metrics()
        yield from self._collect_sink_metrics()
        yield from self._collect_source_metrics()

    def _collect_daemon_metrics(self) -> Iterator[Metric]:
        health = self._health
        yield GaugeMetricFamily(
            "streamgenre_healthy", "Whether analysis and the history are working.", health.is_healthy
        )
        yield GaugeMetricFamily("streamgenre_overloaded", "Whether a worker cannot keep up.", health.is_overloaded)
        yield CounterMetricFamily(
            "streamgenre_worker_restarts", "Workers that died or hung.", health.worker_restart_count
        )
        yield CounterMetricFamily(
            "streamgenre_unrecorded_events", "Events lost to a disk failure.", health.unrecorded_event_count
        )
        yield CounterMetricFamily("streamgenre_excerpts_dropped", "Excerpts not written.", health.dropped_excerpt_count)
        yield GaugeMetricFamily("streamgenre_alerts_raised", "Alerts that are not yet cleared.", len(health.alerts))
        alerts = GaugeMetricFamily("streamgenre_alert", "1 while it is raised.", labels=["source", "rule", "quota"])
        for labels in sorted({(alert.source, alert.rule, alert.quota or "") for alert in health.alerts}):
            alerts.add_metric(labels, 1)
        yield alerts

    def _collect_sink_metrics(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("streamgenre_sink_up", "Whether the sink is delivering.", labels=["sink"])
        queued = GaugeMetricFamily("streamgenre_sink_queued", "Messages in the queue.", labels=["sink"])
        dropped = CounterMetricFamily("streamgenre_sink_dropped", "Messages dropped.", labels=["sink"])
        retries = CounterMetricFamily("streamgenre_sink_retries", "Delivery retries.", labels=["sink"])
        for sink in self._health.sinks:
            up.add_metric([sink.name], sink.error is None)
            queued.add_metric([sink.name], sink.queued_count)
            dropped.add_metric([sink.name], sink.dropped_count)
            retries.add_metric([sink.name], sink.retry_count)
        yield from (up, queued, dropped, retries)

    def _collect_source_metrics(self) -> Iterator[Metric]:
        for metric_name, (attribute, help_text) in _SOURCE_COUNTERS.items():
            counter = CounterMetricFamily(f"streamgenre_{metric_name}", help_text, labels=["source"])
            for name, source in self._sources.items():
                counter.add_metric([name], getattr(source.status, attribute))
            yield counter
        states = GaugeMetricFamily("streamgenre_source_state", "1 for the current state.", labels=["source", "state"])
        levels = GaugeMetricFamily("streamgenre_level_dbfs", "The last second's level.", labels=["source"])
        segments = CounterMetricFamily("streamgenre_segments", "Segments closed.", labels=["source", "kind"])
        for name, source in self._sources.items():
            for state in get_args(State):
                states.add_metric([name, state], state == source.status.state)
            if source.latest_window:
                levels.add_metric([name], source.latest_window.level_db)
            for kind, count in source.segment_counts.items():
                segments.add_metric([name, kind], count)
        yield from (states, levels, segments)
