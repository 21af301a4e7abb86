"""Draws audits for a set of quotas, and reports their progress. The `audit` command and the page share it."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from streamgenre.audit.sampling import Scope, draw_sample, is_answered
from streamgenre.audit.store import insert_audit
from streamgenre.audit.targets import QuotaTarget
from streamgenre.errors import ConfigError
from streamgenre.excerpts.sampling import load_sampling_seed
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.excerpt_keys import iter_track_excerpt_keys
from streamgenre.history.genres import select_genre_parents
from streamgenre.history.query import Query, select_segment_at
from streamgenre.history.schema import Span, open_transaction
from streamgenre.reports.quotas import evaluate_quotas, resolve_quota_scope, validate_quotas
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.settings.schema import Config, Quota
from streamgenre.times import parse_zone

DEFAULT_ITEM_COUNT = 100
MAX_ITEM_COUNT = 10_000


class _AuditRequest(msgspec.Struct):
    """The JSON in `audits.request`."""

    quotas: tuple[Quota, ...]
    sources: tuple[str, ...]
    since: float
    until: float
    tz: str | None


class AuditItem(NamedTuple):
    """A sampled segment."""

    position: int
    time: float
    """The sampled Unix time, within `span`."""
    span: Span
    state: Literal["unanswered", "answered", "skipped"]


@dataclass(frozen=True)
class Audit:
    """A stored sample, with the quotas and the range that it was drawn for."""

    id: int
    time: float
    quotas: tuple[Quota, ...]
    sources: tuple[str, ...]
    """Empty means all sources."""
    since: float
    until: float
    zone: tzinfo | None
    items: list[AuditItem]
    """In the order in which to answer them."""

    @property
    def answered_count(self) -> int:
        return sum(item.state == "answered" for item in self.items)

    def supersedes(self, other: "Audit") -> bool:
        has_same_scope = (self.quotas, self.sources, self.since) == (other.quotas, other.sources, other.since)
        return has_same_scope and self.until >= other.until and len(self.items) >= len(other.items)

    @property
    def query(self) -> Query:
        return Query(self.sources, since=self.since, until=self.until, zone=self.zone)


def _select_items(database: sqlite3.Connection, audit_id: int, quotas: Sequence[Quota]) -> list[AuditItem]:
    parents = select_genre_parents(database)
    targets = [QuotaTarget(quota, parents) for quota in quotas]
    items: dict[Span, AuditItem] = {}
    statement = "SELECT position, source, time, skipped FROM audit_draws WHERE audit = ? ORDER BY position"
    for position, source, time, is_skipped in database.execute(statement, (audit_id,)).fetchall():
        span = select_segment_at(database, source, time)
        if span and span not in items:
            item = AuditItem(position, time, span, "skipped" if is_skipped else "unanswered")
            items[span] = item._replace(state="answered") if is_answered(span, targets) else item
    return list(items.values())


def _select_audit(database: sqlite3.Connection, audit_id: int) -> Audit:
    row = database.execute("SELECT time, request FROM audits WHERE id = ?", (str(audit_id),)).fetchone()
    if row is None:
        raise ConfigError(f"the history has no audit {audit_id}")
    request = msgspec.json.decode(row[1], type=_AuditRequest)
    items = _select_items(database, audit_id, request.quotas)
    zone = parse_zone(request.tz)
    return Audit(audit_id, row[0], request.quotas, request.sources, request.since, request.until, zone, items)


def read_audit(state_dir: Path, audit_id: int) -> Audit:
    with open_transaction(state_dir) as database:
        return _select_audit(database, audit_id)


def list_audits(state_dir: Path) -> list[Audit]:
    """Return the audits, most recently drawn or extended first.

    One is left out if its segments are gone, or if it was drawn again after its range grew.
    """
    audits: list[Audit] = []
    with open_transaction(state_dir) as database:
        for (audit_id,) in database.execute("SELECT id FROM audits ORDER BY time DESC").fetchall():
            audit = _select_audit(database, audit_id)
            if audit.items and not any(newer_audit.supersedes(audit) for newer_audit in audits):
                audits.append(audit)
    return audits


def evaluate_audit(state_dir: Path, audit: Audit) -> list[QuotaResult]:
    """Return the present results of the quotas that `audit` was drawn for."""
    return evaluate_quotas(state_dir, audit.quotas, audit.query)


def _select_scopes(database: sqlite3.Connection, quotas: Sequence[Quota], query: Query) -> dict[str, list[Scope]]:
    parents = select_genre_parents(database)
    scopes: dict[str, list[Scope]] = defaultdict(list)
    for quota in quotas:
        periods, sources = resolve_quota_scope(database, quota, query)
        for source in sources if periods else ():
            scopes[source].append((QuotaTarget(quota, parents), periods))
    return scopes


def _pin_unanswered_excerpts(state_dir: Path) -> None:
    items = [item for audit in list_audits(state_dir) for item in audit.items if item.state != "answered"]
    excerpts = ExcerptStore(state_dir)
    with open_transaction(state_dir) as database:
        keys = [
            next((key for key in iter_track_excerpt_keys(database, item.span) if excerpts.find_audio(*key)), None)
            or (item.span.source, item.span.start_time)
            for item in items
        ]
    excerpts.pin_excerpts(keys)


def _draw_for_quotas(state_dir: Path, quotas: tuple[Quota, ...], query: Query, count: int) -> Audit:
    if not 1 <= count <= MAX_ITEM_COUNT:
        raise ConfigError(f"an audit has from 1 to {MAX_ITEM_COUNT} items, not {count}")
    with open_transaction(state_dir) as database:  # A long read must not block the daemon's writes.
        scopes = _select_scopes(database, quotas, query)
        sample = draw_sample(database, scopes, load_sampling_seed(state_dir), count)
    if not sample.draws:
        raise ConfigError("there is nothing to audit: no quota has unreviewed airtime in this range")
    periods = [period for source_scopes in scopes.values() for _, periods in source_scopes for period in periods]
    since, until = min(period.start for period in periods), max(period.end for period in periods)
    zone_name = None if query.zone is None else str(query.zone).removeprefix("UTC") or "UTC"
    request = _AuditRequest(quotas, query.sources, since, until, zone_name)
    with open_transaction(state_dir, write=True) as database:
        audit_id = insert_audit(database, sample.digest, msgspec.to_builtins(request), sample.frames, sample.draws)
        audit = _select_audit(database, audit_id)
    _pin_unanswered_excerpts(state_dir)
    return audit


def draw_audit(state_dir: Path, config: Config, query: Query, count: int = DEFAULT_ITEM_COUNT) -> Audit:
    """Return an audit of `config.quotas` in the query's range and sources, with at least `count` items if it can.

    Repeating a call returns the same audit, and a larger `count` adds to it.
    """
    validate_quotas(state_dir, config)
    return _draw_for_quotas(state_dir, config.quotas, query, count)


def extend_audit(state_dir: Path, audit: Audit, count: int) -> Audit:
    """Return `audit` with `count` items in all. If its segments have changed, the result is a new audit."""
    return _draw_for_quotas(state_dir, audit.quotas, audit.query, count)


def set_skipped(state_dir: Path, audit_id: int, position: int, is_skipped: bool = True) -> None:
    """Mark an item as skipped, or not, in every audit that has it. That affects listings, and not the interval."""
    with open_transaction(state_dir, write=True) as database:
        cursor = database.execute(
            "UPDATE audit_draws SET skipped = ?"
            " WHERE (source, time) = (SELECT source, time FROM audit_draws WHERE audit = ? AND position = ?)",
            (is_skipped, str(audit_id), str(position)),
        )
        if not cursor.rowcount:
            raise ConfigError(f"audit {audit_id} has no item {position}")
