"""The messages between the main process and its workers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from streamgenre.events import AnyEvent, Ending, Segment, Status
from streamgenre.history.schema import Span
from streamgenre.model.model import Model
from streamgenre.pipeline.options import Options
from streamgenre.settings import Source
from streamgenre.tracks.records import Play


class StreamPosition(NamedTuple):
    """A source's progress, in Unix times. It is enough to close the open segments or to resume after them."""

    counted_until: float
    """The history is final before this time."""
    open_from: float
    """The start of the open outage or, if there is none, of the open segments."""
    wall_offset: float
    """The wall clock's offset from the monotonic clock when these times were computed."""
    position_s: float = 0.0
    analyzed_until: float = 0.0
    """The air time of `position_s`."""
    audio_s: float = 0.0
    pulse_source: str | None = None
    """The name of the PulseAudio source that a device is pinned to."""


@dataclass(frozen=True)
class ResumeState:
    """The state from which a source resumes, taken from the history or from a terminated worker."""

    position: StreamPosition
    status: Status | None = None
    """Set if the source was being monitored, in which case the time since `position` is an outage."""


@dataclass(frozen=True)
class SourceJob:
    """A source with its effective options."""

    source: Source
    options: Options
    keeps_excerpts: bool
    recognizes_tracks: bool = False


@dataclass(frozen=True)
class WorkerPlan:
    """The jobs to run, and the settings that they share."""

    jobs: tuple[SourceJob, ...]
    model_id: str
    is_fast: bool
    holds_files: bool
    state_dir: Path
    excerpts_mb: float
    max_track_id: int = 0
    """The highest track ID that the history had when the daemon started."""


@dataclass(frozen=True)
class Assignment:
    """The complete desired state of one worker."""

    plan: WorkerPlan
    """Contains only this worker's jobs."""
    model: Model | None
    """None if the worker already has the plan's model."""
    resume_states: dict[str, ResumeState]
    """By name, for each source that is new to the worker."""
    core: int | None
    """The CPU core to pin the worker to, if any."""


@dataclass(frozen=True)
class StopRequest:
    """Tells a worker to end its sources and exit."""

    ending: Ending


class MatchChange(NamedTuple):
    """A live match begins at the stream position `start`, or ends there if `track_id` is None."""

    track_id: int | None
    start: float
    at: float
    """The stream position at which this was decided."""


@dataclass
class SourceUpdate:
    """The changes to one source since the previous update."""

    source: str
    events: list[AnyEvent] = field(default_factory=list)
    drafts: list[Segment] | None = None
    """The open segments, or None if they were not refreshed."""
    outages: list[Span] = field(default_factory=list)
    position: StreamPosition | None = None
    shift_back_to: float | None = None
    """After a backward step of the wall clock, the Unix time by which the source's stored spans must end."""
    plays: list[Play] = field(default_factory=list)
    match_changes: list[MatchChange] = field(default_factory=list)


class WorkerReport(NamedTuple):
    """A message from a worker. With no updates, it is a heartbeat of the analysis thread."""

    updates: list[SourceUpdate]
    dropped_excerpt_count: int
