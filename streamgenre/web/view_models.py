"""View models: sources and segments in the form that the page renders, so that its scripts need no domain logic."""

import json
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from itertools import compress, pairwise
from typing import Any

import msgspec

from streamgenre.events import Alert, Change
from streamgenre.genres import Parents, find_label
from streamgenre.history.playback import SegmentAudio
from streamgenre.history.schema import Span, decode_genres
from streamgenre.history.track_query import TrackSummary
from streamgenre.kinds import NON_AIRTIME_KINDS, NON_MUSIC_CATEGORIES, SEGMENT_KINDS
from streamgenre.output.colours import HATCHED_KINDS, get_colour, get_text_colour
from streamgenre.reports.airtime import AirtimeReport, AirtimeRow, get_corrected_share
from streamgenre.web.state import LiveSourceState, PlayingState

ADJACENCY_TOLERANCE_S = 0.5
"""Timeline blocks separated by at most this much are adjacent."""


class SourceCard(msgspec.Struct):
    """A source's card. `labels` are the open segment's. `note` is the status detail, or the title if it is live."""

    source: str
    state: str
    kind: str | None
    category: str | None
    labels: Sequence[str]
    confidence: float | None
    note: str
    alerts: Sequence[str]
    level_db: int | None
    revision: float


def build_source_card(source: LiveSourceState, alerts: Sequence[Alert]) -> SourceCard:
    status = source.status
    playing = source.playing if status.state == "live" else None
    return SourceCard(
        source=status.source,
        state=status.state,
        kind=playing.kind if playing else None,
        category=playing.category if playing else None,
        labels=_get_display_labels(playing.kind, playing.genres, playing.category) if playing else [],
        confidence=playing.confidence if playing else None,
        note=(status.detail or source.title or "") if status.state == "live" else status.detail,
        alerts=sorted({alert.rule for alert in alerts}),
        level_db=round(source.latest_window.level_db) if source.latest_window else None,
        revision=source.timeline_revision,
    )


def _get_display_labels(kind: str, genres: Sequence[str], category: str | None = None) -> Sequence[str]:
    if category and category in NON_MUSIC_CATEGORIES:
        return [category]
    return genres if kind == "music" and genres else [kind]


def get_span_labels(span: Span) -> Sequence[str]:
    return _get_display_labels(span.kind, decode_genres(span.genres), span.category)


def build_label_choices(parents: Parents, extra_genres: Iterable[str] = ()) -> dict[str, Any]:
    """Return the picker's choices: the top-level genres, the subgenres, and then the new ones of `extra_genres`."""
    genres = sorted(parents, key=lambda genre: (parents[genre] is not None, genre))
    genres += sorted({genre.lower() for genre in extra_genres if not find_label(genre, parents)})
    return {
        "genres": genres,
        "kinds": SEGMENT_KINDS,
        "categories": NON_MUSIC_CATEGORIES,
        "paints": get_label_styles([*genres, *SEGMENT_KINDS, *NON_MUSIC_CATEGORIES]),
    }


def find_playable_ids(audio: SegmentAudio, spans: Sequence[Span]) -> set[str | None]:
    return {span.id for span in compress(spans, audio.list_playable(spans))}


def _apply_labels(span: Span, labels: Change | PlayingState) -> Span:
    return span._replace(
        kind=labels.kind,
        genres=json.dumps(labels.genres),
        confidence=labels.confidence,
        track_id=labels.track_id,
        category=labels.category,
    )


def get_open_spans(source: LiveSourceState, now: float) -> list[Span]:
    """Return the spans that are not stored yet: the segments that are not final, or the ongoing outage."""
    status = source.status
    if status.state == "lost":
        return [Span(status.source, status.since, now, "outage", detail=status.detail, open=True)]
    if not source.open_changes:
        return []
    starts = [change.start_time or change.time for change in source.open_changes]
    pending_spans = [
        _apply_labels(Span(status.source, start, end, change.kind, title=change.title), change)
        for change, (start, end) in zip(source.open_changes, pairwise(starts), strict=False)
    ]
    ongoing = Span(status.source, starts[-1], now, "dead_air", title=source.title, detail=status.detail, open=True)
    if status.state == "live":
        ongoing = _apply_labels(ongoing, source.playing or source.open_changes[-1])
    return [*pending_spans, ongoing]


def build_segment_view(span: Span, playable_ids: Container[str | None], is_stored: bool = True) -> dict[str, Any]:
    """Return the view of `span`. Only a stored, closed segment has an `id`, which playback and corrections need."""
    segment_id = span.id if is_stored else None
    return {
        "id": segment_id,
        "source": span.source,
        "start_time": span.start_time,
        "end_time": span.end_time,
        "open": bool(span.open),
        "kind": span.kind,
        "genres": decode_genres(span.genres) if span.kind == "music" else (),
        "category": span.category,
        "track_id": span.track_id,
        "label_origin": span.label_origin,
        "labels": get_span_labels(span),
        "confidence": span.confidence,
        "detail": span.detail if span.kind in NON_AIRTIME_KINDS else None,
        "title": span.title,
        "corrected": span.is_reviewed,
        "model_labels": _get_display_labels(span.model_kind, decode_genres(span.model_genres or "[]"))
        if span.model_kind
        else None,
        "excerpt": segment_id in playable_ids,
    }


def build_track_view(summary: TrackSummary, playable_ids: Container[str | None]) -> dict[str, Any]:
    """Return the view of the play that represents a track, with the totals of all its plays in the range."""
    return build_segment_view(summary.span, playable_ids) | {
        "play_count": summary.play_count,
        "airtime_s": summary.airtime_s,
        "suggested_category": summary.suggested_category,
    }


def build_segment_list(spans: Sequence[Span], playable_ids: Container[str | None]) -> list[dict[str, Any]]:
    """Return the views of `spans`, newest first. Only the newest can be `open`, unlike in the history."""
    segments = [build_segment_view(span, playable_ids) for span in reversed(spans)]
    for segment in segments[1:]:
        segment["open"] = False
    return segments


def build_timeline(
    stored_spans: Iterable[Span], open_spans: Sequence[Span], playable_ids: Container[str | None]
) -> list[dict[str, Any]]:
    """Concatenate a source's stored and open spans without overlap, merging adjacent outages."""
    blocks: list[dict[str, Any]] = []
    for span in stored_spans:
        _append_block(blocks, build_segment_view(span, playable_ids))
    for span in open_spans:
        _append_block(blocks, build_segment_view(span, playable_ids, is_stored=False))
    return blocks


def _append_block(blocks: list[dict[str, Any]], block: dict[str, Any]) -> None:
    last = blocks[-1] if blocks else None
    if last is None or block["start_time"] > last["end_time"] + ADJACENCY_TOLERANCE_S:
        blocks.append(block)
    elif last["kind"] == block["kind"] == "outage":
        blocks[-1] = block | {"start_time": last["start_time"]}
    elif block["id"]:
        blocks.append(block)
    elif block["end_time"] > last["end_time"] + ADJACENCY_TOLERANCE_S or block["open"]:
        # Otherwise the block duplicates a span that was stored before its event arrived.
        blocks.append(block | {"start_time": last["end_time"]})


def build_airtime_view(report: AirtimeReport, source: str) -> dict[str, Any]:
    """Return a source's shares, each second counted once, largest first and with subgenres under their parents."""
    total = report.totals[source]
    rows = [row for row in report.select_rows(total) if row.seconds_once]
    genres = {row.name: row for row in rows if row.group == "genre"}

    def get_sort_key(row: AirtimeRow) -> list[tuple[float, str]]:
        parent_key = get_sort_key(genres[row.parent]) if row.parent in genres else []
        return [*parent_key, (-row.seconds_once, row.name)]

    sorted_rows = [*sorted(genres.values(), key=get_sort_key), *(row for row in rows if row.group != "genre")]
    return {
        "rows": [row.to_dict() for row in sorted_rows],
        "coverage": total.coverage,
        "too_little_airtime": total.has_too_little_airtime(total.requested_s),
        "corrected": get_corrected_share(total),
    }


@lru_cache(1024)
def _get_label_style(label: str) -> dict[str, Any]:
    return {"colour": get_colour(label), "ink": get_text_colour(get_colour(label)), "hatched": label in HATCHED_KINDS}


def get_label_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the style of each label, for the `paints` field of a response."""
    return {label: _get_label_style(label) for label in labels}


def get_segment_styles(segments: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return get_label_styles({label for segment in segments for label in segment["labels"]})
