"""Stores audits. An answer is a correction, so only the sample is stored here."""

import json
import sqlite3
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from streamgenre.history.schema import Span
from streamgenre.intervals import Interval, iter_intervals_after, merge_intervals


class Draw(NamedTuple):
    """A sampled time. It stands for whichever segment contains it, so it outlives a change of boundaries."""

    source: str
    time: float
    rate: float
    """The relative rate at which each second of its segment was sampled."""
    sort_key: float
    """A segment is drawn before the key `k` with probability `1 - exp(-k * rate * duration_s)`."""


def _contains_span(intervals: Sequence[Interval], span: Span) -> bool:
    midpoint = (span.start_time + span.end_time) / 2
    interval = next(iter_intervals_after(intervals, midpoint), None)
    return interval is not None and interval[0] <= midpoint


@dataclass
class SourceSample:
    """One audit's sampling frame and draws for one source."""

    frame: list[Interval] = field(default_factory=list)
    """The time from which the sample was drawn."""
    reviewed: list[Interval] = field(default_factory=list)
    """The time that was left out of `frame` because a user had already reviewed it."""
    draws: list[Draw] = field(default_factory=list)
    """In order of time."""

    def select_draws(self, start: float, end: float) -> list[Draw]:
        get_time = attrgetter("time")
        return self.draws[bisect_left(self.draws, start, key=get_time) : bisect_left(self.draws, end, key=get_time)]

    def is_in_frame(self, span: Span) -> bool:
        return _contains_span(self.frame, span)

    def was_reviewed(self, span: Span) -> bool:
        return _contains_span(self.reviewed, span)


def select_source_samples(database: sqlite3.Connection, source: str) -> list[SourceSample]:
    """Return the sample of each audit that covers `source`, newest first."""
    samples: dict[int, SourceSample] = defaultdict(SourceSample)
    rows = database.execute("SELECT audit, start_time, end_time, sampled FROM audit_frames WHERE source = ?", (source,))
    for audit_id, start, end, is_sampled in msgspec.convert(rows.fetchall(), list[tuple[int, float, float, int]]):
        (samples[audit_id].frame if is_sampled else samples[audit_id].reviewed).append((start, end))
    rows = database.execute(
        "SELECT audit, time, rate, sort_key FROM audit_draws WHERE source = ? ORDER BY time", (source,)
    )
    for audit_id, *fields in msgspec.convert(rows.fetchall(), list[tuple[int, float, float, float]]):
        samples[audit_id].draws.append(Draw(source, *fields))
    for sample in samples.values():
        sample.frame, sample.reviewed = merge_intervals(sample.frame), merge_intervals(sample.reviewed)
    return [samples[audit_id] for audit_id in sorted(samples, reverse=True)]


def _choose_audit_id(database: sqlite3.Connection, digest: str) -> int:
    """Return the id of the audit with `digest`, unless some of its draws were deleted. Otherwise return a new id."""
    is_complete = "SELECT count(*) = max(position) + 1 FROM audit_draws WHERE audit = id"
    if row := database.execute(f"SELECT id FROM audits WHERE digest = ? AND ({is_complete})", (digest,)).fetchone():
        return int(row[0])
    used_ids = "SELECT id FROM audits UNION SELECT audit FROM audit_draws"
    return int(database.execute(f"SELECT coalesce(max(id), 0) + 1 FROM ({used_ids})").fetchone()[0])


def _insert_frames(database: sqlite3.Connection, audit_id: int, samples: Mapping[str, SourceSample]) -> None:
    database.execute("DELETE FROM audit_frames WHERE audit = ?", (audit_id,))
    database.executemany(
        "INSERT INTO audit_frames VALUES (?, ?, ?, ?, ?)",
        (
            (audit_id, source, start, end, is_sampled)
            for source, sample in samples.items()
            for is_sampled, intervals in ((True, sample.frame), (False, sample.reviewed))
            for start, end in intervals
        ),
    )


def insert_audit(
    database: sqlite3.Connection,
    digest: str,
    request: Mapping[str, Any],
    samples: Mapping[str, SourceSample],
    draws: Iterable[Draw],
) -> int:
    """Store an audit, or add to the one with the same `digest`, and return its id. `draws` are in order of key.

    A segment that was skipped in another audit is skipped in this one.
    """
    audit_id = _choose_audit_id(database, digest)
    database.execute(
        "INSERT OR REPLACE INTO audits VALUES (?, ?, ?, ?)", (audit_id, time.time(), digest, json.dumps(request))
    )
    _insert_frames(database, audit_id, samples)
    database.executemany(
        "INSERT OR REPLACE INTO audit_draws SELECT :audit, :position, :source, :time, :rate, :sort_key,"
        " EXISTS (SELECT 1 FROM audit_draws WHERE source = :source AND time = :time AND skipped)",
        ({"audit": audit_id, "position": position, **draw._asdict()} for position, draw in enumerate(draws)),
    )
    return audit_id
