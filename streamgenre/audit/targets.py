"""Decides which labels count toward a quota, and which stratum of an audit a segment is in."""

from __future__ import annotations

from bisect import bisect_right
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING

from streamgenre.genres import Parents, find_matching_labels, get_ancestors, get_primary_lineage, normalize_label
from streamgenre.history.schema import Span, decode_genres, decode_scores
from streamgenre.kinds import NON_AIRTIME_KINDS, NON_MUSIC_CATEGORIES, parse_category, parse_kind

if TYPE_CHECKING:
    from streamgenre.settings.schema import Quota

SCORE_THRESHOLDS = (0.03, 0.08, 0.16, 0.3, 0.5)
"""The scores at which a genre quota's strata of music begin, after the first."""
GENRE_SAMPLING_RATES = (0.45, 0.75, 1.0, 1.0, 1.0, 1.0, 0.75)
"""The relative sampling rate of other kinds, then of each stratum of music. It approximates Neyman allocation."""
KIND_SAMPLING_RATE = 0.5
MAX_ADVERT_S = 90
_SCORES_BY_RANK = (0.4, 0.1)
"""For a span with no stored scores: the assumed score if the quota's genre is its top-1 genre, or a later one."""


class Outcome(IntEnum):
    """How a segment's time counts toward a share."""

    MATCH = 0
    MISMATCH = 1
    UNKNOWN = 2
    EXCLUDED = 3
    """In neither the numerator nor the denominator."""


class QuotaTarget:
    """The labels whose share `quota` limits. `parents` is the history's taxonomy."""

    def __init__(self, quota: Quota, parents: Parents) -> None:
        self.kind = parse_kind(quota.kind) if quota.kind else None
        self.category = parse_category(quota.category) if quota.category else None
        self._keys = {
            genre: frozenset(map(normalize_label, (genre, *find_matching_labels(genre, parents))))
            for genre in quota.genres
        }
        self.genre_keys = frozenset[str]().union(*self._keys.values())
        self.genres = quota.genres
        self.is_share_of_music = quota.of == "music"
        self.parents = parents
        self._identity = (self.genres, self.kind, self.category, self.is_share_of_music)
        self.classify_labels = cache(self._classify_labels)
        self._is_scored = cache(self._is_highest_target_genre)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuotaTarget) and (self._identity, self.parents) == (other._identity, other.parents)

    def __hash__(self) -> int:
        return hash(self._identity)

    def _is_highest_target_genre(self, genre: str) -> bool:
        """Return whether `genre` is in the target and its ancestors, whose scores include its own, are not."""
        ancestor_keys = map(normalize_label, get_ancestors(genre, self.parents))
        return normalize_label(genre) in self.genre_keys and self.genre_keys.isdisjoint(ancestor_keys)

    def is_within(self, genre: str, ancestor: str) -> bool:
        """Return whether `genre` is `ancestor`, one of the target's genres, or a subgenre of it."""
        return not self._keys[ancestor].isdisjoint(map(normalize_label, [*get_ancestors(genre, self.parents), genre]))

    def includes_genre(self, genre: str) -> bool:
        """Return whether `genre` is one of the target's genres, or a subgenre of one."""
        return any(self.is_within(genre, ancestor) for ancestor in self.genres)

    def _classify_labels(self, kind: str, genres_json: str, category: str | None) -> Outcome:
        if kind in NON_AIRTIME_KINDS:
            return Outcome.EXCLUDED
        is_music = kind == "music" and category not in NON_MUSIC_CATEGORIES
        if self.category:
            is_match = is_music if self.category == "song" else category == self.category
        elif self.kind:
            is_match = kind == self.kind and category not in NON_MUSIC_CATEGORIES
        elif not is_music:
            return Outcome.EXCLUDED if self.is_share_of_music else Outcome.MISMATCH
        elif genres := decode_genres(genres_json):
            is_match = not self.genre_keys.isdisjoint(map(normalize_label, get_primary_lineage(genres, self.parents)))
        else:
            return Outcome.UNKNOWN
        return Outcome.MATCH if is_match else Outcome.MISMATCH

    def classify_answer(self, span: Span) -> Outcome:
        """Return the outcome according to the user: UNKNOWN, unless `span` was corrected or confirmed."""
        return self.classify_labels(span.kind, span.genres, span.category) if span.is_reviewed else Outcome.UNKNOWN

    def _get_score(self, span: Span) -> float:
        if span.scores:
            return sum(score for genre, score in decode_scores(span.scores).items() if self._is_scored(genre)) / 100
        genres_json = span.model_genres or span.genres
        if self.classify_labels("music", genres_json, None) != Outcome.MISMATCH:
            return _SCORES_BY_RANK[0]
        return _SCORES_BY_RANK[1] if any(map(self.includes_genre, decode_genres(genres_json))) else 0.0

    def get_stratum(self, span: Span) -> int:
        """Return the stratum of `span`, from the model's output alone. Adjacent strata have similar shares."""
        kind = span.model_kind or span.kind
        if self.kind:
            return int(kind == self.kind)
        if kind != "music":
            return 0
        if self.category:
            return 1 if span.duration_s <= MAX_ADVERT_S else 2
        return 1 + bisect_right(SCORE_THRESHOLDS, self._get_score(span))

    def get_sampling_rate(self, span: Span) -> float:
        """Return the relative rate, up to 1, at which an audit for this target samples each second of `span`."""
        return GENRE_SAMPLING_RATES[self.get_stratum(span)] if self.genres else KIND_SAMPLING_RATE
