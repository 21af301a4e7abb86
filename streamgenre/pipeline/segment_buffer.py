"""Buffers the per-second features of a segment that is not final yet."""

from dataclasses import dataclass, replace

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.dsp.moments import Moments
from streamgenre.dsp.networks import PATCH_S
from streamgenre.events import KINDS
from streamgenre.model.model import GenrePrediction

MIN_RECENT_S = 50
"""A boundary can be backdated by at least this much."""
MERGE_BATCH_S = 10
"""Older seconds are merged into the summary this many at a time."""


@dataclass(slots=True)
class SecondFeatures:
    """The segmenter's input for one second."""

    audible: bool
    mean: Floats
    variance: Floats
    evidence: list[float]
    """The log-odds of each kind relative to the most probable one."""
    title: str | None = None
    is_anomaly: bool = False
    """Whether the second is hiss, hum or dead air, which is never part of a track."""
    patch_weight_s: int = 0
    """The weight of the patch that ends with this second, or 0 if there is none."""
    tagger_residual: Floats | None = None


@dataclass(frozen=True)
class _Summary:
    """The merged statistics of consecutive seconds."""

    moments: Moments
    """One row."""
    evidence: Floats
    patch_weight_s: int
    residual_sum: Floats | float
    """The sum of the patches' residuals, each multiplied by its weight."""

    @classmethod
    def from_seconds(cls, seconds: list[SecondFeatures]) -> "_Summary":
        moments = Moments(
            np.array([[second.audible for second in seconds]], float),
            np.array([[second.mean for second in seconds]], float),
            np.array([[second.variance for second in seconds]], float),
        )
        return cls(
            moments.pool_last_axis(),
            np.array([second.evidence for second in seconds]).sum(axis=0),
            sum(second.patch_weight_s for second in seconds),
            sum(
                second.patch_weight_s * second.tagger_residual
                for second in seconds
                if second.tagger_residual is not None
            ),
        )

    def __add__(self, other: "_Summary") -> "_Summary":
        return _Summary(
            Moments.concatenate([self.moments, other.moments]).merge_rows(),
            self.evidence + other.evidence,
            self.patch_weight_s + other.patch_weight_s,
            self.residual_sum + other.residual_sum,
        )


class SegmentBuffer:
    """Stores recent seconds individually, since a boundary may be backdated into them, and older ones merged."""

    def __init__(self, start: int, kind: int | None, seconds: list[SecondFeatures]) -> None:
        self.start = start
        self.end = start + len(seconds)
        self.kind = kind
        """An index into KINDS, or None until a boundary or the buffer's evidence determines it."""
        self.prediction: GenrePrediction | None = None
        """The most recent genre prediction."""
        self._recent = seconds
        self._merged: _Summary | None = None

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def latest(self) -> SecondFeatures:
        return self._recent[-1]

    @property
    def max_tail_s(self) -> int:
        """The maximum length of the tail that `split_tail` can return."""
        return len(self._recent)

    @property
    def has_recent_anomaly(self) -> bool:
        return any(second.is_anomaly for second in self._recent)

    def append(self, second: SecondFeatures) -> None:
        self._recent.append(second)
        self.end += 1
        if len(self._recent) >= MIN_RECENT_S + MERGE_BATCH_S:
            self._merged = self._summarize_with(self._recent[:-MIN_RECENT_S])
            self._recent = self._recent[-MIN_RECENT_S:]

    def _summarize_with(self, seconds: list[SecondFeatures]) -> _Summary:
        """Return the summary of the merged seconds followed by `seconds`."""
        if self._merged is None:
            return _Summary.from_seconds(seconds)
        return self._merged + _Summary.from_seconds(seconds) if seconds else self._merged

    def split_tail(self, tail_s: int, kind: int | None) -> tuple["SegmentBuffer", "SegmentBuffer"]:
        """Return new buffers for the head and the last `tail_s` seconds. A patch that spans the split is dropped."""
        head = SegmentBuffer(self.start, self.kind, self._recent[:-tail_s])
        head.end = self.end - tail_s
        head._merged = self._merged
        tail_seconds = self._recent[-tail_s:]
        tail_seconds[: PATCH_S - 1] = [
            replace(second, patch_weight_s=0, tagger_residual=None) for second in tail_seconds[: PATCH_S - 1]
        ]
        return head, SegmentBuffer(head.end, kind, tail_seconds)

    def merge_previous(self, previous: "SegmentBuffer") -> None:
        """Prepend `previous`, which ends where this buffer starts."""
        if self._merged:
            self._merged = previous._summarize_with(previous._recent) + self._merged
        else:
            self._merged = previous._merged
            self._recent = previous._recent + self._recent
        self.start = previous.start

    def count_untagged_s(self) -> int:
        """Return the seconds since the last patch, or since the start if there is none."""
        ages = (age for age, second in enumerate(reversed(self._recent)) if second.patch_weight_s)
        return next(ages, len(self._recent))

    def compute_statistics(self) -> tuple[Moments, Floats | None]:
        """Return the pooled moments, and the weighted mean residual of the patches or None if there are none."""
        summary = self._summarize_with(self._recent)
        return summary.moments, np.asarray(
            summary.residual_sum
        ) / summary.patch_weight_s if summary.patch_weight_s else None

    def estimate_kind(self) -> int:
        if self.kind is not None:
            return self.kind
        merged_evidence = self._merged.evidence if self._merged else np.zeros(len(KINDS))
        return int((merged_evidence + np.sum([second.evidence for second in self._recent], axis=0)).argmax())
