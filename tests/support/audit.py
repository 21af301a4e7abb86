"""Sums one source's history, to check the time invariants in docs/daemon.md."""

from typing import NamedTuple

from streamgenre.history.query import Query, query_spans


class HistoryAudit(NamedTuple):
    audio_s: float
    outage_s: float
    overlap_s: float
    ahead_s: float
    """The number of seconds by which the latest span ends after `now`."""

    @classmethod
    def from_history(cls, state_dir, source, now):
        spans = list(query_spans(state_dir, Query(sources=(source,))))
        overlap_s = latest_end_time = 0.0
        for span in spans:
            overlap_s += max(min(latest_end_time, span.end_time) - span.start_time, 0)
            latest_end_time = max(latest_end_time, span.end_time)
        outage_s = sum(span.duration_s for span in spans if span.kind == "outage")
        return cls(
            sum(span.duration_s for span in spans) - outage_s, outage_s, overlap_s, max(latest_end_time - now, 0)
        )

    @property
    def total_s(self):
        return self.audio_s + self.outage_s
