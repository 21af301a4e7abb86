"""Scores the events of programmes: the metrics of `streamgenre evaluate`, and those of whole songs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from recipe.genres import TAXONOMY
from streamgenre.events import AnyEvent, Change, Segment
from streamgenre.training.segmentation_metrics import BOUNDARY_TOLERANCE_S, TimelineItem, TimelineScore

MIN_COVERAGE = 0.9
MAX_OVERRUN_S = 10


def is_one_segment(song: TimelineItem, segments: Sequence[Segment]) -> bool:
    """Return whether a music segment covers MIN_COVERAGE of `song`, with less than MAX_OVERRUN_S outside it."""
    for segment in segments:
        overlap_s = min(song.end, segment.end) - max(song.start, segment.start)
        if segment.kind == "music" and overlap_s >= MIN_COVERAGE * (song.end - song.start):
            return segment.end - segment.start - overlap_s < MAX_OVERRUN_S
    return False


@dataclass
class ProgrammeScore:
    """Accumulates the metrics of any number of programmes."""

    timelines: TimelineScore = field(default_factory=TimelineScore)
    song_results: list[bool] = field(default_factory=list)
    """For each whole song, whether it is one segment."""
    excerpt_results: list[bool] = field(default_factory=list)
    """For each jingle or clip, whether both of its boundaries were found."""
    false_change_count: int = 0
    """The distinct starts of change events that are near no true boundary, even if they were withdrawn."""

    def add_programme(self, timeline: Sequence[TimelineItem], roles: Sequence[str], events: Sequence[AnyEvent]) -> None:
        """`roles` has the role of each item, as in PlaylistItem, or is empty."""
        self.timelines.add_recording(timeline, events, TAXONOMY)
        segments = [event for event in events if isinstance(event, Segment)]
        edges = [*(segment.start for segment in segments), segments[-1].end]
        for row, role in zip(timeline, roles, strict=False):
            if role == "song":
                self.song_results.append(is_one_segment(row, segments))
            elif role == "excerpt":
                self.excerpt_results.append(_is_near(row.start, edges) and _is_near(row.end, edges))
        true_starts = [row.start for row in timeline]
        starts = {event.start for event in events if isinstance(event, Change)}
        self.false_change_count += sum(not _is_near(start, true_starts) for start in starts)

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics that are defined for the programmes so far."""
        metrics = self.timelines.compute_metrics()
        metrics["false_changes_per_hour"] = self.false_change_count / self.timelines.airtime_s * 3600
        for name, results in {
            "songs_in_one_segment": self.song_results,
            "excerpts_found": self.excerpt_results,
        }.items():
            metrics[name] = sum(results) / len(results) if results else None
        return {name: round(value, 3) for name, value in metrics.items() if value is not None}


def _is_near(time_s: float, times_s: Sequence[float]) -> bool:
    return any(abs(time_s - other_s) <= BOUNDARY_TOLERANCE_S for other_s in times_s)
