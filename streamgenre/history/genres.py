"""Reads the taxonomy that a history stores."""

import sqlite3

from streamgenre.genres import get_parent
from streamgenre.history.schema import decode_genres

SCHEMA_1_GENRES = (
    *("ambient", "blues", "classical", "country", "electronic", "folk", "hip-hop", "jazz", "latin", "pop", "reggae"),
    *("rock", "soul", "world", "alternative", "dance", "disco", "funk", "hard rock", "house", "metal", "opera"),
    *("punk", "techno"),
)
"""The genres assumed when the `genres` table is empty or, as in schema 1, absent."""
_SELECT_USER_GENRES = """
    SELECT genres FROM corrections WHERE genres IS NOT NULL
    UNION SELECT DISTINCT library_genres FROM tracks WHERE library_genres IS NOT NULL
"""


def select_model_genres(database: sqlite3.Connection) -> dict[str, str | None]:
    """Return the parent of each genre in the history's models."""
    parents = dict(database.execute("SELECT name, parent FROM genres"))
    return parents or {genre: get_parent(genre, {}) for genre in SCHEMA_1_GENRES}


def select_genre_parents(database: sqlite3.Connection) -> dict[str, str | None]:
    """Return the parent of each genre in the history's models, corrections and library tags."""
    parents = select_model_genres(database)
    for (genres_json,) in database.execute(_SELECT_USER_GENRES):
        parents |= {genre: get_parent(genre, parents) for genre in decode_genres(genres_json)}
    return parents
