"""The private routes of the live page. They change with its scripts, and are not part of the API."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from aiohttp import web

from streamgenre.errors import ConfigError
from streamgenre.events import Alert
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.query import Query, list_sources, query_spans, read_genre_parents
from streamgenre.history.schema import HistoryError, Span
from streamgenre.history.track_query import TrackSummary, list_tracks, query_review_queue
from streamgenre.output.lines import format_alert_headline
from streamgenre.reports.airtime import build_report
from streamgenre.reports.audits import list_audits
from streamgenre.sinks.base import MAX_HEALTH_AGE_S, DaemonHealth
from streamgenre.web.filter import SourceFilter
from streamgenre.web.requests import DiskThreadPool, make_json_response, parse_integer_parameter, parse_query
from streamgenre.web.server import make_index_route
from streamgenre.web.state import LiveState
from streamgenre.web.view_models import (
    build_airtime_view,
    build_label_choices,
    build_segment_list,
    build_source_card,
    build_timeline,
    build_track_view,
    find_playable_ids,
    get_label_styles,
    get_open_spans,
    get_segment_styles,
)

MAX_UNCOMPRESSED_CARD_COUNT = 50
MAX_TIMELINE_COUNT = 60
DEFAULT_TIMELINE_S = 900
MAX_TIMELINE_S = 6 * 3600
MAX_LISTED_SEGMENT_COUNT = 200
MAX_REVIEW_SEGMENT_COUNT = 50
MAX_CANDIDATE_COUNT = 5000
"""How many rows of a track list are searched for those that have an excerpt."""

_TrackQuery = Callable[[Path, Query, int], list[TrackSummary]]


@lru_cache(8192)
def _get_natural_sort_key(name: str) -> list[str]:
    """Return a key that sorts fm2 before fm10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name.casefold())]


def _list_problems(health: DaemonHealth) -> list[str]:
    problems = [f"{sink.name} is not delivering: {sink.error}" for sink in health.sinks if sink.error]
    if health.history_error:
        problems.append(f"The history cannot be written: {health.history_error}")
    if time.monotonic() - health.check_time > MAX_HEALTH_AGE_S:
        problems.append("The daemon's main loop has stalled, so what is shown here is out of date.")
    if health.is_overloaded:
        problems.append("The daemon is overloaded, so some audio is dropped. Remove sources or add processors.")
    return problems


def _build_alert_view(alert: Alert) -> dict[str, object]:
    suffix = format_alert_headline(alert).removeprefix(alert.source)
    return {"source": alert.source, "trouble": suffix, "time": alert.time, "detail": alert.detail}


class PageRoutes:
    """Serves the live state, the timelines, a source's airtime and segments, and the track and review lists."""

    def __init__(self, state: LiveState, state_dir: Path, audio: SegmentAudio) -> None:
        self._state = state
        self._state_dir = state_dir
        self._audio = audio
        self._fast_query_pool = DiskThreadPool()
        self._slow_query_pool = DiskThreadPool()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            make_index_route("live.html"),
            web.get("/page/present", self._get_live_state),
            web.get("/page/timelines", self._get_timelines),
            web.get("/page/airtime", self._get_airtime),
            web.get("/page/review", partial(self._get_track_list, query_review_queue, MAX_REVIEW_SEGMENT_COUNT)),
            web.get("/page/tracks", partial(self._get_track_list, list_tracks, MAX_LISTED_SEGMENT_COUNT)),
            web.get("/page/choices", self._get_label_choices),
            web.get("/page/recorded", self._get_recorded_sources),
        ]

    async def _get_live_state(self, request: web.Request) -> web.Response:
        health = self._state.health
        sources = self._state.sources
        source_name = request.query.get("source")
        alerts = [alert for alert in health.alerts if source_name in (None, alert.source)]
        alerts_by_source = defaultdict(list)
        for alert in alerts:
            alerts_by_source[alert.source].append(alert)
        names = sorted((name for name in sources if source_name in (None, name)), key=_get_natural_sort_key)
        cards = [build_source_card(sources[name], alerts_by_source.get(name, ())) for name in names]
        source_filter = SourceFilter(request.query.get("filter", ""), health.genres)
        matching_cards = list(filter(source_filter.matches_card, cards))
        body = {
            "time": time.time(),
            "states": Counter(sorted(card.state for card in cards)),
            "sources": matching_cards,
            "filter_note": source_filter.describe_result(matching_cards, cards),
            "alerts": list(map(_build_alert_view, alerts)),
            "problems": _list_problems(health),
            "paints": get_label_styles({*health.genres, *(label for card in matching_cards for label in card.labels)}),
        }
        response = make_json_response(body)
        if len(matching_cards) > MAX_UNCOMPRESSED_CARD_COUNT:
            response.enable_compression()
        return response

    async def _get_timelines(self, request: web.Request) -> web.Response:
        names = request.query.getall("source", [])
        if not 1 <= len(names) <= MAX_TIMELINE_COUNT:
            raise ConfigError(f"expected 1 to {MAX_TIMELINE_COUNT} source parameters, got {len(names)}")
        now = time.time()
        duration_s = parse_integer_parameter(request, "seconds", DEFAULT_TIMELINE_S, MAX_TIMELINE_S)
        query = Query(tuple(names), since=now - duration_s, until=now)
        live_sources = self._state.sources
        open_spans = {name: get_open_spans(live_sources[name], now) for name in names if name in live_sources}

        def build_body() -> object:
            stored_spans: dict[str, list[Span]] = defaultdict(list)
            playable_ids: set[str | None] = set()
            problem = None
            try:
                spans = list(query_spans(self._state_dir, query))
                for span in spans:
                    stored_spans[span.source].append(span)
                playable_ids = find_playable_ids(self._audio, spans)
            except HistoryError as error:
                problem = str(error)
            timelines = [build_timeline(stored_spans[name], open_spans.get(name, ()), playable_ids) for name in names]
            styles = get_segment_styles(block for blocks in timelines for block in blocks)
            return {"timelines": timelines, "problem": problem, "paints": styles}

        return await self._fast_query_pool.run_as_json(build_body)

    async def _get_airtime(self, request: web.Request) -> web.Response:
        query = parse_query(request)
        if len(query.sources) != 1:
            raise ConfigError(f"expected one source parameter, got {len(query.sources)}")

        def build_body() -> object:
            airtime = build_airtime_view(build_report(self._state_dir, query), query.sources[0])
            latest_spans = list(query_spans(self._state_dir, query, MAX_LISTED_SEGMENT_COUNT, include_open=True))
            segments = build_segment_list(latest_spans, find_playable_ids(self._audio, latest_spans))
            styles = get_segment_styles(segments) | get_label_styles(row["name"] for row in airtime["rows"])
            is_truncated = len(latest_spans) == MAX_LISTED_SEGMENT_COUNT
            return {"airtime": airtime, "segments": segments, "truncated": is_truncated, "paints": styles}

        return await self._slow_query_pool.run_as_json(build_body)

    def _iter_track_views(self, summaries: Sequence[TrackSummary], batch_size: int) -> Iterator[dict[str, Any]]:
        """Yield the views lazily, since the search for a track's audio can read many plays."""
        for start in range(0, len(summaries), batch_size):
            batch = summaries[start : start + batch_size]
            playable_ids = find_playable_ids(self._audio, [summary.span for summary in batch])
            yield from (build_track_view(summary, playable_ids) for summary in batch)

    async def _get_track_list(self, query_tracks: _TrackQuery, row_count: int, request: web.Request) -> web.Response:
        """Respond with the first `row_count` results of `query_tracks`, and the sources that the user can select."""
        query = parse_query(request, "playable")
        only_playable = request.query.get("playable") == "true"

        def build_body() -> object:
            summaries = query_tracks(self._state_dir, query, MAX_CANDIDATE_COUNT if only_playable else row_count + 1)
            views = self._iter_track_views(summaries, row_count + 1)
            matches = list(islice((view for view in views if view["excerpt"] or not only_playable), row_count + 1))
            return {
                "segments": matches[:row_count],
                "truncated": len(matches) > row_count,
                "sources": sorted(list_sources(self._state_dir), key=_get_natural_sort_key),
                "paints": get_segment_styles(matches),
            }

        return await self._slow_query_pool.run_as_json(build_body)

    async def _get_label_choices(self, _: web.Request) -> web.Response:
        return await self._fast_query_pool.run_as_json(lambda: build_label_choices(read_genre_parents(self._state_dir)))

    async def _get_recorded_sources(self, _: web.Request) -> web.Response:
        """List the sources that are in the history but not running, and count the newest audit's open items."""
        live_names = set(self._state.sources)

        def build_body() -> object:
            newest_items = next((audit.items for audit in list_audits(self._state_dir)), [])
            return {
                "sources": sorted(set(list_sources(self._state_dir)) - live_names, key=_get_natural_sort_key),
                "unanswered_count": sum(item.state == "unanswered" for item in newest_items),
            }

        return await self._fast_query_pool.run_as_json(build_body)
