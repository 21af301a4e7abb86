"""Genre labels: normalisation, aliases and the taxonomy."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from streamgenre.errors import ConfigError, DataError

Taxonomy = Mapping[str, str]
"""Maps a subgenre to its parent. Top-level genres are not keys."""
Parents = Mapping[str, str | None]
"""Maps a genre to its parent, or to None if it is top-level."""
Node = TypeVar("Node")

UNSURE = "unsure"
"""The placeholder genre of music with an empty genre set."""
SUBGENRE_SEPARATOR = "---"
"""A label of the form `parent---child` names its parent."""

_WORD_SEPARATORS = re.compile(r"[\s_./'\u2019\u2010-\u2015-]+")
_ALIASES = {
    "alternative": ("alternative rock", "alt rock"),
    "classical": ("classical music",),
    "country": ("country & western", "country music"),
    "dance": ("edm", "electronic dance"),
    "electronic": ("electronic music",),
    "folk": ("folk music",),
    "hip-hop": ("hip-hop/rap", "rap/hip-hop", "rap & hip-hop", "hip-hop & rap"),
    "latin": ("latino", "latin music"),
    "pop": ("pop music",),
    "punk": ("punk rock",),
    "rock": ("rock & roll", "rock'n'roll"),
    "soul": ("r&b", "rnb", "rhythm & blues", "r&b/soul", "soul/r&b", "soul-rnb"),
    "world": ("world music", "international"),
}
"""The names that file tags, shops and public data sets use for the common genres."""
_SUBGENRES = {
    "classical": ("opera", "baroque"),
    "electronic": ("dance", "house", "techno", "trance", "industrial"),
    "rock": ("alternative", "hard rock", "metal", "punk"),
    "soul": ("disco", "funk"),
    "world": ("indian", "celtic", "middle eastern"),
}
_ALIAS_SUBGENRES = {"electronica": "electronic", "heavy metal": "metal", "rap": "hip-hop"}
"""Each key is a subgenre of its value in a label set that has both, and otherwise an alias of it."""
DEFAULT_TAXONOMY: Taxonomy = {
    child: parent for parent, children in _SUBGENRES.items() for child in children
} | _ALIAS_SUBGENRES


def normalize_name(name: str) -> str:
    """Return a label, artist or album name in NFC and lower case, with its whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def split_labels(cell: str) -> list[str]:
    """Split `cell` into normalised labels at `|` and `;`, or at commas if it contains neither."""
    separator = "[|;]" if re.search("[|;]", cell) else ","
    return list(filter(None, map(normalize_name, re.split(separator, cell))))


def normalize_label(name: str) -> str:
    """Return the comparison key of a label: `hiphop`, `Hip Hop` and `hip-hop` have the same key."""
    folded_name = unicodedata.normalize("NFKC", name).casefold()
    return _WORD_SEPARATORS.sub("", folded_name.replace("&", "and")) or folded_name


_CANONICAL_KEYS = {normalize_label(alias): normalize_label(genre) for alias, genre in _ALIAS_SUBGENRES.items()} | {
    normalize_label(alias): normalize_label(genre) for genre, aliases in _ALIASES.items() for alias in aliases
}


def _get_canonical_key(name: str) -> str:
    key = normalize_label(name)
    return _CANONICAL_KEYS.get(key, key)


def find_matching_labels(name: str, labels: Iterable[str]) -> list[str]:
    """Return the labels that are spellings of `name` or, if there are none, those that are aliases of it."""
    labels = list(labels)
    spellings = [label for label in labels if normalize_label(label) == normalize_label(name)]
    return spellings or [label for label in labels if _get_canonical_key(label) == _get_canonical_key(name)]


def find_label(name: str, labels: Iterable[str]) -> str | None:
    """Return the item of `labels` that matches `name`, or None. `Hip Hop` and `rap` both match `hip-hop`."""
    matches = find_matching_labels(name, labels)
    if name in matches:
        return name
    return matches[0] if matches else None


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a suffix for an error about `name`, such as "; did you mean 'jazz'?", or "" if no known name is close."""
    names_by_key = {normalize_label(known_name): known_name for known_name in known_names}
    close_keys = difflib.get_close_matches(normalize_label(name), names_by_key, n=1)
    return f"; did you mean {names_by_key[close_keys[0]]!r}?" if close_keys else ""


def require_label(name: str, labels: Iterable[str]) -> str:
    """Return the item of `labels` that matches `name`, or raise ConfigError with a suggestion."""
    labels = list(labels)
    label = find_label(name, labels)
    if label is None:
        raise ConfigError(f"there is no genre {name!r}{format_suggestion(name, labels)}")
    return label


def trace_lineage(node: Node, find_parent: Callable[[Node], Node | None]) -> list[Node]:
    """Return the path from the root down to `node`. In a cycle, the path ends before any node repeats."""
    lineage = [node]
    while (parent := find_parent(lineage[0])) is not None and parent not in lineage:
        lineage.insert(0, parent)
    return lineage


def _find_parent(label: str, taxonomy: Taxonomy) -> str | None:
    return taxonomy.get(label) or label.rpartition(SUBGENRE_SEPARATOR)[0] or None


def get_lineage(label: str, taxonomy: Taxonomy) -> list[str]:
    """Return the path from the top-level genre down to `label`. Raise DataError if `taxonomy` has a cycle there."""
    lineage = trace_lineage(label, lambda child: _find_parent(child, taxonomy))
    if repeated_genre := _find_parent(lineage[0], taxonomy):
        raise DataError(f"the taxonomy has a cycle: {repeated_genre!r} is its own subgenre")
    return lineage


def get_top_level_genre(label: str, taxonomy: Taxonomy) -> str:
    """Return the highest ancestor of `label` in `taxonomy`, or `label` itself. SUBGENRE_SEPARATOR is not parsed."""
    return trace_lineage(label, taxonomy.get)[0]


def get_parent(genre: str, parents: Parents) -> str | None:
    """Return the parent of `genre` in `parents`. For other genres, use DEFAULT_TAXONOMY or the label's prefix."""
    return parents[genre] if genre in parents else _find_parent(genre, DEFAULT_TAXONOMY)


def get_ancestors(genre: str, parents: Parents) -> list[str]:
    """Return the ancestors of `genre`, top-level first. A cycle in `parents`, which is stored data, is no error."""
    return trace_lineage(genre, lambda child: get_parent(child, parents) or None)[:-1]


def get_primary_lineage(genres: Sequence[str], parents: Parents) -> list[str]:
    """Return the one path down the taxonomy that gets a segment's airtime when each second counts once.

    The path runs through `genres[0]` and continues to the first of its subgenres in `genres`.
    """
    if not genres:
        return [UNSURE]
    lineage = [name for name in get_ancestors(genres[0], parents) if name in genres] + [genres[0]]
    for genre in genres:
        if genre not in lineage and lineage[-1] in (ancestors := get_ancestors(genre, parents)):
            lineage = [name for name in ancestors if name in genres] + [genre]
    return lineage


def respell_taxonomy(taxonomy: Taxonomy, labels: Iterable[str]) -> dict[str, str]:
    """Return `taxonomy` with its genres spelt as in `labels`."""
    labels_by_key = {normalize_label(label): label for label in labels}
    return {
        labels_by_key.get(normalize_label(child), child): labels_by_key.get(normalize_label(parent), parent)
        for child, parent in taxonomy.items()
    }


def restrict_taxonomy(taxonomy: Taxonomy, labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to its nearest ancestor in `labels`, if it has one."""
    unique_labels = dict.fromkeys(labels)
    ancestors_by_label = {
        label: [name for name in get_lineage(label, taxonomy)[:-1] if name in unique_labels] for label in unique_labels
    }
    return {label: ancestors[-1] for label, ancestors in ancestors_by_label.items() if ancestors}


def select_leaf_genres(genres: Iterable[str], taxonomy: Taxonomy) -> list[str]:
    """Return the items of `genres` that are not the parent of another item."""
    genres = list(genres)
    parents = {taxonomy.get(genre) for genre in genres}
    return [genre for genre in genres if genre not in parents]
