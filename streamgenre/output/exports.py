"""Exports the segments of one source as CSV, Audacity labels, WebVTT, a CUE sheet, JAMS or a summary."""

import html
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath

from streamgenre import __version__
from streamgenre.errors import ConfigError
from streamgenre.events import Segment
from streamgenre.genres import get_primary_lineage
from streamgenre.output.lines import format_labels
from streamgenre.text import escape_spreadsheet_cell, format_duration, to_printable

SEGMENT_CSV_HEADER = ("source", "start", "end", "kind", "genres", "scores", "title", "confidence", "dead_air")
MAX_CUE_TRACK_COUNT = 99
CUE_FRAMES_PER_SECOND = 75


def segment_to_csv_row(segment: Segment) -> tuple[object, ...]:
    scores = "|".join(f"{segment.scores[genre]:.3f}" for genre in segment.genres)
    labels = segment.kind, "|".join(segment.genres), scores
    return segment.source, segment.start, segment.end, *labels, segment.title, segment.confidence, segment.detail


def _format_caption(segment: Segment) -> str:
    labels = f"dead air: {segment.detail}" if segment.detail else format_labels(segment)
    return to_printable(labels + (f" ({segment.title})" if segment.title else ""))


def format_audacity_labels(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{segment.start:.6f}\t{segment.end:.6f}\t{escape_spreadsheet_cell(_format_caption(segment))}\n"
        for segment in segments
    )


def _format_vtt_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def format_webvtt(segments: Sequence[Segment]) -> str:
    cues = (
        f"{_format_vtt_timestamp(segment.start)} --> {_format_vtt_timestamp(segment.end)}\n"
        f"{html.escape(_format_caption(segment), False)}\n"
        for segment in segments
    )
    return "\n".join(["WEBVTT\n", *cues])


def format_cue_sheet(segments: Sequence[Segment]) -> str:
    if len(segments) > MAX_CUE_TRACK_COUNT:
        raise ConfigError(
            f"{len(segments)} segments exceed a CUE sheet's limit of {MAX_CUE_TRACK_COUNT} tracks; use another --format"
        )

    def quote_text(text: str) -> str:
        return '"' + to_printable(text).replace('"', "'") + '"'

    path = PurePath(segments[0].source)
    lines = [f"FILE {quote_text(path.name)} {({'.mp3': 'MP3', '.aiff': 'AIFF'}).get(path.suffix.lower(), 'WAVE')}"]
    for number, segment in enumerate(segments, 1):
        seconds, frames = divmod(round(segment.start * CUE_FRAMES_PER_SECOND), CUE_FRAMES_PER_SECOND)
        lines += [f"  TRACK {number:02} AUDIO", f"    TITLE {quote_text(_format_caption(segment))}"]
        lines += [f"    INDEX 01 {seconds // 60:02}:{seconds % 60:02}:{frames:02}"]
    return "\n".join(lines) + "\n"


def format_jams(segments: Sequence[Segment]) -> str:
    def build_annotation(namespace: str, get_values: Callable[[Segment], dict[str, float | None]]) -> dict[str, object]:
        observations = [
            {
                "time": segment.start,
                "duration": round(segment.end - segment.start, 3),
                "value": value,
                "confidence": confidence,
            }
            for segment in segments
            for value, confidence in get_values(segment).items()
        ]
        metadata = {
            "annotation_tools": f"streamgenre {__version__}",
            "data_source": f"model-labelled by {segments[0].model}",
        }
        return {"namespace": namespace, "data": observations, "annotation_metadata": metadata, "sandbox": {}}

    document = {
        "file_metadata": {"title": segments[0].source, "duration": segments[-1].end, "jams_version": "0.3.4"},
        "annotations": [
            build_annotation("segment_open", lambda segment: {segment.kind: None}),
            build_annotation("tag_open", lambda segment: {genre: segment.scores[genre] for genre in segment.genres}),
        ],
        "sandbox": {
            "confidence": [
                {"time": segment.start, "value": segment.confidence} for segment in segments if segment.genres
            ]
        },
    }
    return json.dumps(document, indent=1) + "\n"


def _format_genre_shares(segments: Sequence[Segment]) -> str:
    """Return text like "rock 60% (metal 20%), jazz 40%". Each second counts once, and a genre includes subgenres."""
    ms_by_genre: Counter[str] = Counter()
    ms_by_subgenre: dict[str, Counter[str]] = defaultdict(Counter)
    for segment in segments:
        genre, *subgenres = get_primary_lineage(segment.genres, {})
        duration_ms = _get_duration_ms(segment)
        ms_by_genre[genre] += duration_ms
        ms_by_subgenre[genre].update(dict.fromkeys(subgenres, duration_ms))
    total_ms = ms_by_genre.total()
    parts = []
    for genre, duration_ms in ms_by_genre.most_common():
        suffix = f" ({_format_shares(ms_by_subgenre[genre], total_ms)})" if ms_by_subgenre[genre] else ""
        parts.append(f"{genre} {duration_ms / total_ms:.0%}{suffix}")
    return ", ".join(parts)


def _get_duration_ms(segment: Segment) -> int:
    return round(1000 * (segment.end - segment.start))


def _format_shares(ms_by_label: Counter[str], total_ms: int) -> str:
    return ", ".join(f"{label} {duration_ms / total_ms:.0%}" for label, duration_ms in ms_by_label.most_common())


def format_summary(segments: Sequence[Segment]) -> str:
    """Return one line with each kind's share of the duration, and each genre's share of the music."""
    ms_by_kind: Counter[str] = Counter()
    for segment in segments:
        ms_by_kind["dead air" if segment.dead_air else segment.kind] += _get_duration_ms(segment)
    parts = [format_duration(ms_by_kind.total() / 1000), _format_shares(ms_by_kind, ms_by_kind.total())]
    if ms_by_kind["music"]:
        music_segments = [segment for segment in segments if segment.kind == "music" and not segment.dead_air]
        parts.append(f"of the music: {_format_genre_shares(music_segments)}")
    return to_printable(f"{segments[0].source}: {'; '.join(parts)}") + "\n"


DOCUMENT_FORMATTERS = {
    "audacity": format_audacity_labels,
    "vtt": format_webvtt,
    "cue": format_cue_sheet,
    "jams": format_jams,
    "summary": format_summary,
}
