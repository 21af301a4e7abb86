"""The private routes of the page's audit view. They never send the model's labels, which would bias the answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web

from streamgenre.errors import ConfigError
from streamgenre.history import corrections
from streamgenre.history.query import read_genre_parents
from streamgenre.reports import audits
from streamgenre.reports.audits import Audit, AuditItem
from streamgenre.reports.quota_tables import (
    format_interval,
    format_quota_terms,
    format_reason,
    format_share,
    get_verdict_style,
)
from streamgenre.reports.verdicts import QuotaResult
from streamgenre.times import to_local_datetime
from streamgenre.web.requests import DiskThreadPool, authorize_and_decode, parse_integer_parameter
from streamgenre.web.view_models import build_label_choices, get_span_labels

EXTENSION_ITEM_COUNT = 50
MAX_AUDIT_ID = 999_999_999


class _AuditRequest(msgspec.Struct, forbid_unknown_fields=True):
    audit: Annotated[int, msgspec.Meta(ge=1, le=MAX_AUDIT_ID)]


class _ExtensionRequest(_AuditRequest):
    item_count: Annotated[int, msgspec.Meta(ge=0)]
    """The sample size that the user saw, so that a repeated request draws nothing more."""


class _ItemRequest(_AuditRequest):
    id: str


class _AnswerRequest(_ItemRequest):
    kind: str | None = None
    genres: list[str] | None = None
    category: str | None = None


_Body = TypeVar("_Body", bound=_AuditRequest)


def _format_title(audit: Audit) -> str:
    start, end = (f"{to_local_datetime(time, audit.zone):%Y-%m-%d %H:%M}" for time in (audit.since, audit.until))
    return f"Audit of {', '.join(quota.name for quota in audit.quotas)}, from {start} to {end}"


def _build_current_item_view(item: AuditItem, zone: tzinfo | None) -> dict[str, Any]:
    caption_parts = item.span.source, f"{to_local_datetime(item.time, zone):%Y-%m-%d %H:%M:%S}", item.span.title
    return {
        "id": item.span.id,
        "source": item.span.source,
        "time": item.time,
        "caption": " · ".join(filter(None, caption_parts)),
    }


def _build_previous_item_view(item: AuditItem) -> dict[str, Any]:
    labels = get_span_labels(item.span) if item.state == "answered" else None
    return {"id": item.span.id, "source": item.span.source, "labels": labels}


def _build_quota_view(result: QuotaResult) -> dict[str, Any]:
    return {
        "name": result.quota.name,
        "terms": f"{result.source}, {result.period.label}: {format_quota_terms(result.quota)}",
        "verdict": result.verdict,
        "style": get_verdict_style(result),
        "figures": f"Share {format_share(result)}, 95% interval {format_interval(result)}",
        "reason": format_reason(result),
        "allowed_range": result.quota.share_range,
        "interval": (result.lower_bound, result.upper_bound),
    }


def _find_item(audit: Audit, segment_id: str) -> AuditItem:
    for item in audit.items:
        if item.span.id == segment_id:
            return item
    raise ConfigError(f"audit {audit.id} has no segment {segment_id!r}; reload the page")


class AuditRoutes:
    """Serves an audit's progress and intervals, and stores its answers."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._read_pool = DiskThreadPool()
        self._write_pool = DiskThreadPool(1)

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/page/audit", self._get_audit),
            web.get("/page/audit/quotas", self._get_quotas),
            self._make_write_route("answer", _AnswerRequest, self._answer_item),
            self._make_write_route("skip", _ItemRequest, self._skip_item),
            self._make_write_route("undo", _ItemRequest, self._undo_item),
            self._make_write_route("unskip", _AuditRequest, self._unskip_items),
            self._make_write_route("extend", _ExtensionRequest, self._extend_sample),
        ]

    def _find_last_handled_item(self, items: Sequence[AuditItem]) -> AuditItem | None:
        """Return the item that was answered or skipped last. Answers from an earlier audit may follow it in `items`."""
        answered_ids = [item.span.id for item in items if item.span.id and item.state == "answered"]
        last_id = corrections.find_last_corrected_id(self._state_dir, answered_ids)
        return next((item for item in reversed(items) if item.state == "skipped" or item.span.id == last_id), None)

    def _build_audit_view(self, audit: Audit) -> dict[str, Any]:
        """Return the first unanswered item as `current`, and the one that Undo reverts as `previous`."""
        states = [item.state for item in audit.items]
        index = states.index("unanswered") if "unanswered" in states else len(states)
        previous_item = self._find_last_handled_item(audit.items[:index])
        quota_genres = [genre for quota in audit.quotas for genre in quota.genres]
        choices = build_label_choices(read_genre_parents(self._state_dir), quota_genres)
        if quota_genres:  # Music without a genre does not answer a genre's quota.
            choices["kinds"] = [kind for kind in choices["kinds"] if kind != "music"]
        return {
            "id": audit.id,
            "title": _format_title(audit),
            "item_count": len(states),
            "answered_count": states.count("answered"),
            "skipped_count": states.count("skipped"),
            "current": _build_current_item_view(audit.items[index], audit.zone) if index < len(states) else None,
            "previous": previous_item and _build_previous_item_view(previous_item),
            "paints": choices.pop("paints"),
            "choices": choices,
        }

    async def _get_audit(self, request: web.Request) -> web.Response:
        audit_id = parse_integer_parameter(request, "audit", 0, MAX_AUDIT_ID) if "audit" in request.query else None

        def build_body() -> object:
            stored_audits = audits.list_audits(self._state_dir)
            if not stored_audits:
                return {"audit": None}
            audit = audits.read_audit(self._state_dir, audit_id) if audit_id else stored_audits[0]
            view = self._build_audit_view(audit)
            other_audits = [
                {"id": other.id, "title": _format_title(other)} for other in stored_audits if other.id != audit.id
            ]
            return {"audit": view, "other_audits": other_audits, "paints": view["paints"]}

        return await self._read_pool.run_as_json(build_body)

    async def _get_quotas(self, request: web.Request) -> web.Response:
        """Evaluate the audit's quotas for the `source` parameters, or for all its sources if there are none."""
        audit_id = parse_integer_parameter(request, "audit", 0, MAX_AUDIT_ID)
        sources = tuple(request.query.getall("source", ()))

        def build_body() -> object:
            audit = audits.read_audit(self._state_dir, audit_id)
            results = audits.evaluate_audit(self._state_dir, replace(audit, sources=sources or audit.sources))
            return {"quotas": list(map(_build_quota_view, results))}

        return await self._read_pool.run_as_json(build_body)

    def _make_write_route(
        self, action: str, body_type: type[_Body], write: Callable[[Audit, _Body], Audit | None]
    ) -> web.RouteDef:
        """Return a route that calls `write`, and responds with the new view of the audit, or of the one it returns."""

        def write_and_build_view(body: _Body) -> object:
            new_audit = write(audits.read_audit(self._state_dir, body.audit), body)
            return self._build_audit_view(new_audit or audits.read_audit(self._state_dir, body.audit))

        async def post_action(request: web.Request) -> web.Response:
            body = await authorize_and_decode(request, body_type)
            return await self._write_pool.run_as_json(lambda: write_and_build_view(body))

        return web.post(f"/page/audit/{action}", post_action)

    def _answer_item(self, audit: Audit, body: _AnswerRequest) -> None:
        _find_item(audit, body.id)
        if not (body.kind or body.genres or body.category):  # This would confirm labels that the user has not seen.
            raise ConfigError("an answer needs kind, genres or category")
        corrections.correct_segment(self._state_dir, body.id, body.kind, body.genres, True, body.category)

    def _skip_item(self, audit: Audit, body: _ItemRequest) -> None:
        audits.set_skipped(self._state_dir, audit.id, _find_item(audit, body.id).position, True)

    def _undo_item(self, audit: Audit, body: _ItemRequest) -> None:
        item = _find_item(audit, body.id)
        if item.state == "answered":
            corrections.undo_correction(self._state_dir, body.id)
        audits.set_skipped(self._state_dir, audit.id, item.position, False)

    def _unskip_items(self, audit: Audit, _: _AuditRequest) -> None:
        for item in audit.items:
            if item.state == "skipped":
                audits.set_skipped(self._state_dir, audit.id, item.position, False)

    def _extend_sample(self, audit: Audit, body: _ExtensionRequest) -> Audit:
        extended_audit = audits.extend_audit(self._state_dir, audit, body.item_count + EXTENSION_ITEM_COUNT)
        if extended_audit.id == audit.id and len(extended_audit.items) <= body.item_count:
            raise ConfigError("every segment that can be sampled is already in this audit")
        return extended_audit
