"""Plots the timelines of labelled recordings."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from streamgenre.errors import ConfigError
from streamgenre.events import Segment
from streamgenre.output.colours import HATCHED_KINDS, get_colour
from streamgenre.text import format_duration, to_printable

matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
warnings.filterwarnings("ignore", "Glyph .* missing from")
MAX_HEIGHT_INCHES = 100

Lanes = dict[str, list[tuple[float, float]]]
"""For each genre or kind, the start and duration in seconds of each of its segments."""


def _build_lanes(segments: Sequence[Segment]) -> Lanes:
    lanes: Lanes = {}
    for segment in segments:
        labels = ["dead_air"] if segment.dead_air else segment.genres or [segment.kind]
        for label in labels:
            lanes.setdefault(label, []).append((segment.start, segment.end - segment.start))
    return lanes


def _draw_timeline(axes: Axes, source: str, lanes: Lanes, duration_s: float) -> None:
    for lane_index, (label, bars) in enumerate(lanes.items()):
        hatch = "//" if label in HATCHED_KINDS else None
        axes.broken_barh(bars, (lane_index - 0.4, 0.8), facecolor=get_colour(label), edgecolor="white", hatch=hatch)
    axes.set_yticks(range(len(lanes)), list(map(to_printable, lanes)))
    axes.set_title(to_printable(source)[-90:], loc="left", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 3, 6, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
    axes.set(xlim=(0, duration_s), ylim=(len(lanes) - 0.5, -0.5))


def plot_timelines(segments_by_source: Mapping[str, Sequence[Segment]], path: Path) -> None:
    """Save a figure with one panel per source and one lane per genre or kind. The suffix of `path` sets the format."""
    lanes_by_source = {source: _build_lanes(segments) for source, segments in segments_by_source.items()}
    heights = [0.9 + 0.3 * len(lanes) for lanes in lanes_by_source.values()]
    figure = Figure(figsize=(9, min(0.4 + sum(heights), MAX_HEIGHT_INCHES)), layout="constrained")
    figure.suptitle("Genres over time")
    panels = figure.subplots(len(lanes_by_source), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (source, lanes) in zip(panels, lanes_by_source.items(), strict=True):
        _draw_timeline(axes, source, lanes, segments_by_source[source][-1].end)
    try:
        figure.savefig(path, dpi=120)
    except ValueError:
        raise ConfigError(f"{path}: unsupported image format {path.suffix!r}; use .png, .svg or .pdf") from None
