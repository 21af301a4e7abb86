"""The HTTP API that docs/page.md describes: live state, history, tracks, reports, health, metrics and corrections."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from streamgenre.errors import ConfigError
from streamgenre.genres import format_suggestion
from streamgenre.history import corrections
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import Query, find_segment, query_spans, span_to_dict, validate_query_names
from streamgenre.history.track_query import list_tracks, summary_to_dict
from streamgenre.output.colours import COLOURS, get_colour
from streamgenre.reports.airtime import build_report
from streamgenre.web.metrics import MetricsCollector
from streamgenre.web.requests import (
    DiskThreadPool,
    authorize_and_decode,
    make_json_response,
    make_ranged_response,
    parse_integer_parameter,
    parse_query,
)
from streamgenre.web.state import LiveSourceState, LiveState
from streamgenre.web.view_models import build_segment_view, find_playable_ids, get_segment_styles

DEFAULT_ROW_COUNT = 1000
MAX_ROW_COUNT = 100_000
_STATUS_FIELDS = (
    *("source", "state", "detail", "since"),
    *("audio_s", "outage_s", "dropped_s", "reconnects", "decode_errors"),
)


def _source_to_dict(source: LiveSourceState) -> dict[str, Any]:
    window = source.latest_window
    return {
        **{name: getattr(source.status, name) for name in _STATUS_FIELDS},
        "title": source.title,
        "playing": source.playing,
        "kind": window and window.kind,
        "genres": window.genres if window else [],
        "level_db": window and window.level_db,
        "dead_air": window and window.dead_air,
        "open": source.open_changes,
    }


class ApiRoutes:
    """The read-only routes."""

    def __init__(self, state: LiveState, state_dir: Path) -> None:
        self._state = state
        self._state_dir = state_dir
        self._read_pool = DiskThreadPool()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/sources", self._get_sources),
            web.get("/api/scores", self._get_scores),
            web.get("/api/colours", self._get_colours),
            web.get("/api/history", self._get_history),
            web.get("/api/tracks", self._get_tracks),
            web.get("/api/report", self._get_report),
            web.get("/healthz", self._get_health),
            web.get("/metrics", self._get_metrics),
        ]

    async def _get_sources(self, _: web.Request) -> web.Response:
        sources = [_source_to_dict(source) for _, source in sorted(self._state.sources.items())]
        return make_json_response({"time": time.time(), "sources": sources, "alerts": self._state.health.alerts})

    async def _get_scores(self, request: web.Request) -> web.Response:
        name = request.query.get("source", "")
        if (source := self._state.sources.get(name)) is None:
            return web.json_response(
                {"error": f"no such source{format_suggestion(name, self._state.sources)}"}, status=404
            )
        scores = {
            label: [percentages[column] / 100 for _, percentages in source.score_history]
            for column, label in enumerate(source.score_labels)
        }
        return make_json_response({"times": [timestamp for timestamp, _ in source.score_history], "scores": scores})

    async def _get_colours(self, _: web.Request) -> web.Response:
        return make_json_response({name: get_colour(name) for name in (*COLOURS, *self._state.health.genres)})

    def _check_query_names(self, query: Query) -> dict[str, str]:
        """Return a `warning` field if `query` has an unknown name. It is no error: a new source has no history yet."""
        try:
            validate_query_names(self._state_dir, query)
        except ConfigError as error:
            return {"warning": str(error)}
        return {}

    async def _get_rows(self, request: web.Request, list_rows: Callable[[Query, int], list[Any]]) -> web.Response:
        query = parse_query(request, "limit", "track_id")
        limit = parse_integer_parameter(request, "limit", DEFAULT_ROW_COUNT, MAX_ROW_COUNT)

        def build_body() -> object:
            rows = list_rows(query, limit)
            return {"rows": rows, "truncated": len(rows) == limit, **self._check_query_names(query)}

        return await self._read_pool.run_as_json(build_body)

    async def _get_history(self, request: web.Request) -> web.Response:
        def list_rows(query: Query, limit: int) -> list[Any]:
            return [span_to_dict(span, query.zone) for span in query_spans(self._state_dir, query, limit)]

        return await self._get_rows(request, list_rows)

    async def _get_tracks(self, request: web.Request) -> web.Response:
        def list_rows(query: Query, limit: int) -> list[Any]:
            return [summary_to_dict(summary, query.zone) for summary in list_tracks(self._state_dir, query, limit)]

        return await self._get_rows(request, list_rows)

    async def _get_report(self, request: web.Request) -> web.Response:
        query = parse_query(request, "by")
        group_by = request.query.get("by", "total")
        return await self._read_pool.run_as_json(
            lambda: build_report(self._state_dir, query, group_by).to_dict() | self._check_query_names(query)
        )

    async def _get_health(self, _: web.Request) -> web.Response:
        health = self._state.health
        body = {
            "ok": health.is_healthy,
            "analysing": health.is_analyzing,
            "history_fault": health.history_error,
            "overloaded": health.is_overloaded,
            "sink_faults": {sink.name: sink.error for sink in health.sinks if sink.error},
        }
        return web.json_response(body, status=200 if health.is_healthy else 503)

    async def _get_metrics(self, _: web.Request) -> web.Response:
        text = generate_latest(MetricsCollector(self._state))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


class _SegmentRequest(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    this_play: bool = False


class _CorrectionRequest(_SegmentRequest):
    kind: str | None = None
    genres: list[str] | None = None
    category: str | None = None
    title: str | None = None


class CorrectionRoutes:
    """Serves excerpts, and stores and undoes corrections."""

    def __init__(self, state_dir: Path, audio: SegmentAudio) -> None:
        self._state_dir = state_dir
        self._audio = audio
        self._write_pool = DiskThreadPool(1)
        self._read_pool = DiskThreadPool()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/excerpt", self._get_excerpt),
            web.post("/api/correct", self._post_correction),
            web.post("/api/undo", self._post_undo),
        ]

    async def _get_excerpt(self, request: web.Request) -> web.StreamResponse:
        segment_id = request.query.get("id", "")
        if not re.fullmatch(r"(?s).+@[0-9]{1,15}", segment_id):
            raise ConfigError("id must be a segment id from /api/history (SOURCE@MILLISECONDS)")
        time_text = request.query.get("time")
        if time_text is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", time_text):
            raise ConfigError("time must be in Unix seconds")
        timestamp = float(time_text) if time_text else None
        if content := await self._read_pool.run_in_thread(lambda: self._read_wav(segment_id, timestamp)):
            return make_ranged_response(request, content, "audio/wav")
        return web.json_response({"error": "no audio is available for that segment id"}, status=404)

    def _read_wav(self, segment_id: str, timestamp: float | None) -> bytes | None:
        """Return the audio only if its segment is in the history, since files are deleted after rows."""
        try:
            span = find_segment(self._state_dir, segment_id)
        except ConfigError:
            return None
        return self._audio.read_wav(span, timestamp)

    async def _post_correction(self, request: web.Request) -> web.Response:
        body = await authorize_and_decode(request, _CorrectionRequest)
        return await self._run_write(
            lambda: corrections.correct_segment(
                self._state_dir,
                body.id,
                body.kind,
                body.genres,
                allow_new=True,
                category=body.category,
                title=body.title,
                this_play=body.this_play,
            )
        )

    async def _post_undo(self, request: web.Request) -> web.Response:
        body = await authorize_and_decode(request, _SegmentRequest)
        return await self._run_write(lambda: corrections.undo_correction(self._state_dir, body.id, body.this_play))

    async def _run_write(self, write: Callable[[], corrections.CorrectionResult]) -> web.Response:
        def build_body() -> object:
            span, play_count = write()
            segment = build_segment_view(span, find_playable_ids(self._audio, [span]))
            return {"segment": segment, "play_count": play_count, "paints": get_segment_styles([segment])}

        return await self._write_pool.run_as_json(build_body)
