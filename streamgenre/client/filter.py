"""Filters events by the requested sources and genres. Genres match in any spelling."""

from collections.abc import Iterable

from streamgenre.client.connection import Names, to_list
from streamgenre.genres import find_label, find_matching_labels, format_suggestion, normalize_label


class EventFilter:
    """Filters by source and genre, and tracks the requested names that no daemon has. An empty filter matches all."""

    def __init__(self, sources: Names, genres: Names) -> None:
        self.sources = dict.fromkeys(to_list(sources)).keys()
        self._genres = to_list(genres)
        self._genre_keys = set(map(normalize_label, self._genres))
        self._known_sources: set[str] = set()
        self._known_genres: set[str] = set()

    def has_source(self, source: str) -> bool:
        return not self.sources or source in self.sources

    def has_any_genre(self, genres: Iterable[str]) -> bool:
        return not self._genres or any(normalize_label(genre) in self._genre_keys for genre in genres)

    def add_known_names(self, sources: Iterable[str], genres: list[str]) -> None:
        """Record a daemon's sources and labels, and resolve aliases against the labels, such as `rap` to `hip-hop`."""
        self._known_sources.update(sources)
        self._known_genres.update(genres)
        self._genre_keys.update(
            normalize_label(label) for name in self._genres for label in find_matching_labels(name, genres)
        )

    def describe_unknown_names(self) -> list[str]:
        messages = [
            f"there is no source {name!r}{format_suggestion(name, self._known_sources)}"
            for name in self.sources
            if name not in self._known_sources
        ]
        return messages + [
            f"there is no genre {name!r}{format_suggestion(name, self._known_genres)}"
            for name in self._genres
            if self._known_genres and not find_label(name, self._known_genres)
        ]
