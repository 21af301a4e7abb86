"""User corrections. All are logged in `corrections`, and apply to a segment's track if it has one."""

import json
import logging
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.errors import ConfigError, StreamgenreError
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.genres import UNSURE, find_label, get_ancestors, get_parent, require_label
from streamgenre.history.correction_log import CorrectedValues, update_corrected_columns
from streamgenre.history.excerpt_keys import iter_track_excerpt_keys
from streamgenre.history.genres import select_genre_parents
from streamgenre.history.query import select_segment
from streamgenre.history.schema import Span, decode_genres, open_transaction, parse_segment_id
from streamgenre.history.splitting import Row, insert_row, select_rows
from streamgenre.history.track_index import pin_corrected_tracks
from streamgenre.history.track_labels import refresh_tracks, select_track_info
from streamgenre.kinds import NON_MUSIC_CATEGORIES, SEGMENT_KINDS, SPAN_KINDS, parse_category, parse_kind
from streamgenre.text import to_printable

MAX_GENRE_COUNT = 10
MAX_GENRE_LENGTH = 60
MAX_TITLE_LENGTH = 300
_FEATURE_DTYPE = "<f4"
log = logging.getLogger(__name__)


class CorrectedSegment(NamedTuple):
    """A corrected or confirmed segment, as a training example."""

    id: str
    source: str
    start_time: float
    kind: str
    genres: tuple[str, ...]
    title: str | None
    feature_identity: str | None
    """Identifies the feature extractor that computed `features`."""
    features: Floats | None
    track_id: int | None


class CorrectionResult(NamedTuple):
    """The segment after a correction or an undo, and the number of stored plays that the change applied to."""

    span: Span
    play_count: int


def _resolve_genres(database: sqlite3.Connection, names: Sequence[str], allow_new: bool) -> list[str]:
    """Return `names` in the history's spelling, with each subgenre preceded by its ancestors."""
    if len(names) > MAX_GENRE_COUNT:
        raise ConfigError(f"a segment has at most {MAX_GENRE_COUNT} genres, not {len(names)}")
    parents = select_genre_parents(database)
    if not parents.keys() >= set(names):  # Schema 1 has no `genres` table. The fallback scan is slow.
        for (genres_json,) in database.execute("SELECT DISTINCT genres FROM spans"):
            for genre in decode_genres(genres_json):
                parent = get_parent(genre, parents)
                parents.setdefault(genre, parent if parent in decode_genres(genres_json) else None)
    genres = []
    for name in map(str.strip, names):
        if not name or to_printable(name) != name or len(name) > MAX_GENRE_LENGTH:
            raise ConfigError(f"a genre name must have 1 to {MAX_GENRE_LENGTH} printable characters")
        if name.lower() in (*SPAN_KINDS, UNSURE) and name.lower() not in parents:
            raise ConfigError(f"{name!r} cannot be a genre, since reports reserve that name")
        genre = (find_label(name, parents) or name.lower()) if allow_new else require_label(name, sorted(parents))
        genres += [*get_ancestors(genre, parents), genre]
    return list(dict.fromkeys(genres))


def _read_features(database: sqlite3.Connection, state_dir: Path, span: Span) -> Row:
    """Return the feature identity and the serialized vector from an excerpt of any play, if one still exists."""
    excerpts = ExcerptStore(state_dir)
    keys = iter_track_excerpt_keys(database, span)
    features = next(filter(None, (excerpts.read_features(*key) for key in keys)), None)
    return {"features": features.feature_identity, "statistics": features.encode_vector()} if features else {}


def _resolve_labels(
    database: sqlite3.Connection,
    span: Span,
    kind: str | None,
    genres: Sequence[str] | None,
    category: str | None,
    allow_new: bool,
) -> CorrectedValues:
    """Validate the given labels, and complete them from those of `span`."""
    if category is not None:
        category = parse_category(category)
    elif kind is None and genres is None:
        category = span.category
    if kind is None:
        kind = "music" if genres or category == "song" else span.kind
    kind = parse_kind(kind, SEGMENT_KINDS)
    if genres and kind != "music":
        raise ConfigError(f"only music has genres, not {kind}")
    if category == "song" and kind != "music":
        raise ConfigError(f"only music can be a song, not {kind}")
    if genres is not None:
        genres = _resolve_genres(database, genres, allow_new)
    else:
        genres = decode_genres(span.genres) if kind == "music" else []
    return CorrectedValues(kind, json.dumps(genres, ensure_ascii=False), category)


def _validate_title(title: str) -> str:
    title = title.strip()
    if to_printable(title) != title or len(title) > MAX_TITLE_LENGTH:
        raise ConfigError(f"a title must have at most {MAX_TITLE_LENGTH} characters, all printable")
    return title


def _propagate_change(database: sqlite3.Connection, span: Span, correction: Row) -> CorrectionResult:
    """Update what `correction` applies to, after its insertion or deletion."""
    with suppress(ConfigError):  # The play on which a track was corrected may have expired.
        corrected_span = select_segment(database, correction["segment"])
        update_corrected_columns(database, corrected_span.source, corrected_span.start_time)
    play_count = 1
    if track_id := correction["track_id"]:
        refresh_tracks(database, [track_id])
        is_exempt = "this_play IS true" if correction["kind"] else "corrected_title IS NOT NULL"
        statement = f"SELECT count(*) FROM spans WHERE track_id = ? AND NOT {is_exempt}"
        (play_count,) = database.execute(statement, (track_id,)).fetchone()
    return CorrectionResult(select_segment(database, str(span.id)), play_count)


def _update_pins(state_dir: Path) -> None:
    try:
        pin_corrected_tracks(state_dir)
    except StreamgenreError as error:
        log.warning("the correction is stored, but its track is not yet exempt from eviction: %s", error)


def correct_segment(
    state_dir: Path,
    segment_id: str,
    kind: str | None = None,
    genres: Sequence[str] | None = None,
    allow_new: bool = False,
    category: str | None = None,
    title: str | None = None,
    this_play: bool = False,
) -> CorrectionResult:
    """Set the `kind`, `genres`, `category` and `title` of a segment's track, or with `this_play` of the segment alone.

    With none of them, confirm the current labels. A `title` alone confirms nothing, and an empty one removes the
    user's title. `genres`, or the category "song", implies music. `kind` or `genres` without `category` clears the
    category. A genre that no model of this history has raises ConfigError as a likely misspelling, unless `allow_new`
    is set.
    """
    with open_transaction(state_dir, write=True) as database:
        span = select_segment(database, segment_id)
        correction: Row = CorrectedValues()._asdict()
        if title is None or (kind, genres, category) != (None, None, None):
            correction = _resolve_labels(database, span, kind, genres, category, allow_new)._asdict()
            correction |= _read_features(database, state_dir, span)
        correction |= {
            "segment": span.id,
            "time": time.time(),
            "title": None if title is None else _validate_title(title),
            "track_id": None if this_play else span.track_id,
            "this_play": this_play,
        }
        insert_row(database, "corrections", correction)
        result = _propagate_change(database, span, correction)
    if correction["track_id"]:
        _update_pins(state_dir)
    return result


def _select_latest_correction(database: sqlite3.Connection, span: Span, this_play: bool = False) -> Row | None:
    """Return the latest correction of `span` or, unless `this_play` is set, of its track."""
    condition = "(segment = :segment AND track_id IS NULL OR track_id = :track_id) ORDER BY number DESC LIMIT 1"
    parameters = {"segment": span.id, "track_id": None if this_play else span.track_id}
    return next(iter(select_rows(database, "corrections", condition, parameters)), None)


def undo_correction(state_dir: Path, segment_id: str, this_play: bool = False) -> CorrectionResult:
    """Delete the latest correction of a segment or, unless `this_play` is set, of its track."""
    with open_transaction(state_dir, write=True) as database:
        span = select_segment(database, segment_id)
        correction = _select_latest_correction(database, span, this_play)
        if correction is None:
            raise ConfigError(f"{segment_id} has no correction {'of its own ' if this_play else ''}to undo")
        database.execute("DELETE FROM corrections WHERE number = ?", (correction["number"],))
        result = _propagate_change(database, span, correction)
    if correction["track_id"]:
        _update_pins(state_dir)
    return result


def find_last_corrected_id(state_dir: Path, segment_ids: Sequence[str]) -> str | None:
    """Return the one of `segment_ids` on which the most recent correction was made, if there is one."""
    statement = "SELECT segment, max(number) FROM corrections WHERE segment IN (SELECT value FROM json_each(?))"
    with open_transaction(state_dir) as database:
        segment_id: str | None = database.execute(statement, (json.dumps(segment_ids),)).fetchone()[0]
    return segment_id


def _select_example(database: sqlite3.Connection, segment_id: str, track_id: int | None) -> CorrectedSegment | None:
    """Return the labels of a corrected track or segment, or None if they are an advert's, a jingle's or superseded."""
    key = parse_segment_id(segment_id)
    if track_id and (track := select_track_info(database, track_id)):
        category = track.category
        example = CorrectedSegment(segment_id, *key, str(track.kind), track.genres, track.title, None, None, track_id)
    else:
        span = select_segment(database, segment_id)
        if span.label_origin != "play":
            return None
        category, genres = span.category, decode_genres(span.genres)
        example = CorrectedSegment(segment_id, *key, span.kind, genres, span.title, None, None, span.track_id)
    return None if category in NON_MUSIC_CATEGORIES else example


def list_corrected_segments(state_dir: Path) -> list[CorrectedSegment]:
    """Return one example for each corrected or confirmed track or segment, in order of first correction."""
    examples: dict[int | str, CorrectedSegment | None] = {}
    statement = "SELECT segment, track_id, features, statistics FROM corrections WHERE kind IS NOT NULL ORDER BY number"
    with open_transaction(state_dir) as database:
        for segment_id, track_id, feature_identity, feature_bytes in database.execute(statement):
            key = track_id or segment_id
            if key not in examples:
                examples[key] = _select_example(database, segment_id, track_id)
            if feature_bytes and (example := examples[key]):  # The excerpt may be deleted between two corrections.
                vector = np.frombuffer(feature_bytes, _FEATURE_DTYPE).astype(np.float32)
                examples[key] = example._replace(feature_identity=feature_identity, features=vector)
    return list(filter(None, examples.values()))
