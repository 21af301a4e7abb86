"""The history's schema, its row type and errors, and connections to it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from streamgenre.database import connect_versioned, get_schema_version
from streamgenre.errors import StreamgenreError
from streamgenre.kinds import NON_MUSIC_CATEGORIES

HISTORY_FILE_NAME = "history.sqlite"
MAX_SPAN_S = 3700
"""The maximum duration of a row of `spans`. It lets an index on `end_time` serve any range query."""

_MODEL_FROM_EVENTS = """(
    SELECT json_extract(body, '$.model') FROM events
    WHERE events.source = spans.source AND type = 'segment' AND events.seq = spans.seq AND json_valid(body)
)"""
_DETAIL_IN_SCHEMA_1 = "CASE kind WHEN 'dead_air' THEN 'silence' END"
_SCHEMA_3_TABLES = (
    "error_rates (id INTEGER PRIMARY KEY, model TEXT NOT NULL, rates TEXT)",
    "audits (id INTEGER PRIMARY KEY, time REAL NOT NULL, digest TEXT NOT NULL, request TEXT NOT NULL)",
    """audit_frames (
        audit INTEGER NOT NULL, source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL,
        sampled INTEGER NOT NULL
    )""",
    """audit_draws (
        audit INTEGER NOT NULL, position INTEGER NOT NULL, source TEXT NOT NULL, time REAL NOT NULL,
        rate REAL NOT NULL, sort_key REAL NOT NULL, skipped INTEGER NOT NULL DEFAULT 0, UNIQUE (audit, position)
    )""",
    """recordings (
        source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL, path BLOB NOT NULL,
        offset_s REAL NOT NULL, file_duration_s REAL NOT NULL, fingerprint TEXT NOT NULL, playable INTEGER NOT NULL
    )""",
    """plays (
        source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL, track_id INTEGER NOT NULL,
        offset_s REAL NOT NULL
    )""",
    """tracks (
        id INTEGER PRIMARY KEY, label_origin TEXT, kind TEXT, genres TEXT, category TEXT, title TEXT, confidence REAL,
        is_short INTEGER NOT NULL DEFAULT 0, is_pinned INTEGER NOT NULL DEFAULT 0,
        library_title TEXT, library_genres TEXT, library_duration_s REAL
    )""",
    """former_spans (
        source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL, UNIQUE (source, start_time)
    )""",
    "track_revision (number INTEGER NOT NULL)",
)
_SCHEMA_3_SPAN_COLUMNS = {
    "scores": "TEXT",
    "error_rates_id": "INTEGER",
    "corrected_category": "TEXT",
    "corrected_title": "TEXT",
    "this_play": "INTEGER",
    "track_id": "INTEGER",
    "purity": "REAL",
}
IS_TITLED_SONG = "track_id IS NOT NULL AND title IS NOT NULL AND end_time - start_time > 62"
"""The condition of the partial index `spans_by_title`."""
IS_CORRECTED = "coalesce(corrected_kind, corrected_title) IS NOT NULL"
"""Matches the rows of `spans` that have a correction of their own, as opposed to one of their track."""

MIGRATIONS = (
    """
    CREATE TABLE identity (daemon TEXT NOT NULL);
    INSERT INTO identity VALUES (lower(hex(randomblob(6))));
    CREATE TABLE events (
        source TEXT NOT NULL, type TEXT NOT NULL, seq INTEGER NOT NULL, time REAL NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (source, type, seq)
    );
    CREATE INDEX events_by_time ON events (time);
    CREATE TABLE spans (
        source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL,
        kind TEXT NOT NULL, genres TEXT NOT NULL, title TEXT, seq INTEGER
    );
    CREATE INDEX spans_by_end ON spans (end_time);
    CREATE UNIQUE INDEX outages ON spans (source, start_time) WHERE kind = 'outage';
    CREATE TABLE drafts (source TEXT PRIMARY KEY, segments TEXT NOT NULL);
    CREATE TABLE counters (topic TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;
    """,
    f"""
    ALTER TABLE spans ADD COLUMN confidence REAL;
    ALTER TABLE spans ADD COLUMN model TEXT;
    ALTER TABLE spans ADD COLUMN detail TEXT;
    ALTER TABLE spans ADD COLUMN corrected_kind TEXT;
    ALTER TABLE spans ADD COLUMN corrected_genres TEXT;
    UPDATE spans SET model = {_MODEL_FROM_EVENTS}, detail = {_DETAIL_IN_SCHEMA_1};
    CREATE INDEX spans_by_source ON spans (source, end_time);
    CREATE INDEX alerts ON events (time) WHERE type = 'alert';
    CREATE TABLE corrections (
        number INTEGER PRIMARY KEY, segment TEXT NOT NULL, time REAL NOT NULL,
        kind TEXT NOT NULL, genres TEXT NOT NULL, features TEXT, statistics BLOB
    );
    CREATE INDEX corrections_by_segment ON corrections (segment);
    CREATE TABLE genres (name TEXT PRIMARY KEY, parent TEXT) WITHOUT ROWID;
    """,
    f"""
    {"".join(f"ALTER TABLE spans ADD COLUMN {name} {affinity};" for name, affinity in _SCHEMA_3_SPAN_COLUMNS.items())}
    ALTER TABLE corrections RENAME TO previous_corrections;
    CREATE TABLE corrections (
        number INTEGER PRIMARY KEY, segment TEXT NOT NULL, time REAL NOT NULL, kind TEXT, genres TEXT,
        features TEXT, statistics BLOB, category TEXT, title TEXT, track_id INTEGER, this_play INTEGER
    );
    INSERT INTO corrections SELECT *, NULL, NULL, NULL, NULL FROM previous_corrections;
    DROP TABLE previous_corrections;
    CREATE INDEX corrections_by_segment ON corrections (segment);
    CREATE INDEX corrections_by_track ON corrections (track_id) WHERE track_id IS NOT NULL;
    {"".join(f"CREATE TABLE {table};" for table in _SCHEMA_3_TABLES)}
    CREATE INDEX audit_frames_by_audit ON audit_frames (audit);
    CREATE INDEX audit_draws_by_source ON audit_draws (source, time);
    CREATE INDEX recordings_by_source ON recordings (source, end_time);
    CREATE INDEX plays_by_source ON plays (source, end_time);
    CREATE INDEX plays_by_track ON plays (track_id, end_time);
    CREATE INDEX spans_by_track ON spans (track_id, end_time) WHERE track_id IS NOT NULL;
    CREATE INDEX spans_by_title ON spans (title, track_id) WHERE {IS_TITLED_SONG};
    CREATE INDEX tracks_by_title ON tracks (title) WHERE title IS NOT NULL;
    CREATE INDEX library_genres ON tracks (library_genres) WHERE library_genres IS NOT NULL;
    """,
)

# Temporary tables and views are local to a connection, and shadow the file's tables.
_NULL_SCHEMA_3_COLUMNS = ", ".join(f"NULL AS {name}" for name in _SCHEMA_3_SPAN_COLUMNS)
_EMPTY_SCHEMA_3_TABLES = "".join(f"CREATE TEMP TABLE {table};" for table in _SCHEMA_3_TABLES)
_COMPATIBILITY_VIEWS = {
    1: f"""
    CREATE TEMP VIEW spans AS SELECT *, NULL AS confidence, {_MODEL_FROM_EVENTS} AS model,
        {_DETAIL_IN_SCHEMA_1} AS detail, NULL AS corrected_kind, NULL AS corrected_genres, {_NULL_SCHEMA_3_COLUMNS}
    FROM main.spans;
    CREATE TEMP TABLE corrections (
        number, segment, time, kind, genres, features, statistics, category, title, track_id, this_play
    );
    CREATE TEMP TABLE genres (name, parent);
    {_EMPTY_SCHEMA_3_TABLES}
    """,
    2: f"""
    CREATE TEMP VIEW spans AS SELECT *, {_NULL_SCHEMA_3_COLUMNS} FROM main.spans;
    CREATE TEMP VIEW corrections AS
    SELECT *, NULL AS category, NULL AS title, NULL AS track_id, NULL AS this_play FROM main.corrections;
    {_EMPTY_SCHEMA_3_TABLES}
    """,
}
# A correction that a segment had before its track was known yields to one of the track.
_USES_OWN_CORRECTION = "corrected_kind IS NOT NULL AND (this_play OR tracks.label_origin IS NOT 'track')"


def _format_span_select(table: str, is_open: bool = False, scores: str = "NULL") -> str:
    """Return a SELECT of the columns of `Span`, in order, that applies corrections and tracks' labels to `table`."""
    return f"""SELECT
        source, start_time, end_time,
        iif({_USES_OWN_CORRECTION}, corrected_kind, coalesce(tracks.kind, spans.kind)) AS kind,
        iif({_USES_OWN_CORRECTION}, corrected_genres, coalesce(tracks.genres, spans.genres)) AS genres,
        coalesce(corrected_title, tracks.title, spans.title) AS title, seq,
        iif(tracks.label_origin = 'pool', tracks.confidence, spans.confidence) AS confidence, model, detail,
        iif(coalesce(corrected_kind, tracks.kind) IS NULL, NULL, spans.kind) AS model_kind,
        iif(coalesce(corrected_kind, tracks.kind) IS NULL, NULL, spans.genres) AS model_genres, {is_open} AS open,
        iif(
            {_USES_OWN_CORRECTION},
            coalesce(corrected_category, iif(corrected_kind = 'music' AND NOT is_short, 'song', NULL)),
            tracks.category
        ) AS category,
        error_rates_id, track_id, iif({_USES_OWN_CORRECTION}, 'play', tracks.label_origin) AS label_origin,
        {scores} AS scores
    FROM {table} AS spans LEFT JOIN tracks ON tracks.id = spans.track_id"""


# Only audits need the scores, which would slow every other query.
_SPAN_VIEWS = f"""
    CREATE TEMP VIEW closed_spans AS {_format_span_select("spans")};
    CREATE TEMP VIEW scored_spans AS {_format_span_select("spans", scores="scores")};
    CREATE TEMP VIEW draft_spans AS SELECT
        source, json_extract(value, '$.start_time') AS start_time, json_extract(value, '$.end_time') AS end_time,
        iif(json_extract(value, '$.dead_air'), 'dead_air', json_extract(value, '$.kind')) AS kind,
        json_extract(value, '$.genres') AS genres, json_extract(value, '$.title') AS title, NULL AS seq,
        json_extract(value, '$.confidence') AS confidence, json_extract(value, '$.model') AS model,
        json_extract(value, '$.detail') AS detail,
        (SELECT max(error_rates.id) FROM error_rates WHERE model = json_extract(value, '$.model')) AS error_rates_id,
        iif(json_extract(value, '$.dead_air'), NULL, json_extract(value, '$.track_id')) AS track_id,
        NULL AS corrected_kind, NULL AS corrected_genres, NULL AS corrected_category, NULL AS corrected_title,
        NULL AS this_play
    FROM drafts, json_each(iif(json_valid(segments), segments, '[]'));
    CREATE TEMP VIEW open_spans AS {_format_span_select("draft_spans", is_open=True)};
"""

REVIEWED_ORIGINS = ("play", "track")
DATABASE_ERRORS = (sqlite3.Error, msgspec.MsgspecError, UnicodeDecodeError)
"""The exceptions that reading or writing the history can raise."""

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=2e11)]
StoredGenres = tuple[str, ...]
StoredScores = dict[str, int]


class HistoryError(StreamgenreError):
    """The history is missing, corrupt, or temporarily unreadable or unwritable."""


def format_segment_id(source: str, start_time: float) -> str:
    """Return a segment's persistent id: its source, and its start in Unix milliseconds."""
    return f"{source}@{round(1000 * start_time)}"


def parse_segment_id(segment_id: str) -> tuple[str, float]:
    """Return the source and the start time in the result of `format_segment_id`."""
    source, _, milliseconds = segment_id.rpartition("@")
    return source, int(milliseconds) / 1000


class Span(NamedTuple):
    """A segment or an outage in Unix time. `label_origin` says where `kind` and `genres` come from."""

    source: str
    start_time: UnixTime
    end_time: UnixTime
    kind: str
    genres: str = "[]"
    """A JSON list, top-1 genre first."""
    title: str | None = None
    seq: int | None = None
    confidence: float | None = None
    model: str | None = None
    detail: str | None = None
    """The cause of dead air."""
    model_kind: str | None = None
    """The model's prediction, like `model_genres`. Both are None unless `label_origin` is set."""
    model_genres: str | None = None
    open: bool = False
    category: str | None = None
    """One of CATEGORIES."""
    error_rates_id: int | None = None
    """The row of `error_rates` for the model that labelled the segment."""
    track_id: int | None = None
    label_origin: str | None = None
    """None for the model's prediction. Otherwise "pool", "library", or a correction of the "track" or this "play"."""
    scores: str | None = None
    """A JSON map from the model's highest-scoring genres to their scores in percent. Only `scored_spans` has it."""

    @property
    def duration_s(self) -> float:
        return self.end_time - self.start_time

    @property
    def is_reviewed(self) -> bool:
        """Whether a user corrected or confirmed the labels, of this segment or of its track."""
        return self.label_origin in REVIEWED_ORIGINS

    @property
    def is_relabelled(self) -> bool:
        """Whether a user changed the model's labels, as opposed to confirming them."""
        if self.category in NON_MUSIC_CATEGORIES:
            return True
        return self.is_reviewed and (self.model_kind, self.model_genres) != (self.kind, self.genres)

    @property
    def id(self) -> str | None:
        """The segment id, or None for an outage or an open segment, which cannot be corrected."""
        return None if self.open or self.kind == "outage" else format_segment_id(self.source, self.start_time)


def format_span_columns(*unused_fields: str) -> str:
    """Return the SELECT list for a view of spans. NULL replaces `unused_fields`, which speeds up long scans."""
    return ", ".join("NULL" if name in unused_fields else name for name in Span._fields)


@lru_cache(1 << 14)
def decode_genres(genres_json: str) -> StoredGenres:
    return msgspec.json.decode(genres_json, type=StoredGenres)


def decode_scores(scores_json: str) -> StoredScores:
    return msgspec.json.decode(scores_json, type=StoredScores)


def read_spans(rows: sqlite3.Cursor) -> Iterator[Span]:
    """Yield the rows of `closed_spans` or `open_spans`, validated to detect corruption that SQLite misses."""
    while batch := rows.fetchmany(1000):
        for span in msgspec.convert(batch, list[Span], strict=False):
            decode_genres(span.genres)
            yield span


def is_corruption(error: Exception) -> bool:
    """Return whether `error` indicates corruption, as opposed to a full disk, a lock or a permission error."""
    # An error without a SQLite name comes from decoding a malformed row.
    return getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def describe_database_error(state_dir: Path, error: Exception) -> str:
    path = state_dir / HISTORY_FILE_NAME
    if is_corruption(error):
        return f"{path} is corrupt ({str(error)[:80]}); stop the daemon and run `streamgenre history --repair`"
    return f"{path}: {error}"


@contextmanager
def translate_database_errors(state_dir: Path) -> Iterator[None]:
    """Convert DATABASE_ERRORS to HistoryError."""
    try:
        yield
    except DATABASE_ERRORS as error:
        raise HistoryError(describe_database_error(state_dir, error)) from None


def require_history_file(state_dir: Path) -> Path:
    if not (state_dir / HISTORY_FILE_NAME).exists():
        raise HistoryError(f"{state_dir} has no history; run the daemon or `import` first, or pass --state-dir")
    return state_dir / HISTORY_FILE_NAME


def get_state_dir(database: sqlite3.Connection) -> Path:
    """Return the directory of the history that `database` is connected to."""
    (path,) = database.execute("SELECT cast(file AS BLOB) FROM pragma_database_list WHERE name = 'main'").fetchone()
    return Path(os.fsdecode(path)).parent


def connect_history(state_dir: Path, write: bool, busy_timeout_s: float = 30) -> sqlite3.Connection:
    """Connect to the history. With `write`, create or migrate it; otherwise views emulate the current schema."""
    database = connect_versioned(state_dir / HISTORY_FILE_NAME, MIGRATIONS, write, busy_timeout_s)
    try:
        version = get_schema_version(database)
        if version == 0:
            raise HistoryError(f"{state_dir / HISTORY_FILE_NAME} is empty; run the daemon or `import` first")
        database.executescript(_COMPATIBILITY_VIEWS.get(version, "") + _SPAN_VIEWS)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def open_transaction(state_dir: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Open an existing history for one transaction: a consistent snapshot, or with `write` an atomic change."""
    require_history_file(state_dir)
    with (
        translate_database_errors(state_dir),
        closing(connect_history(state_dir, write)) as database,
        database,
    ):
        database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield database
