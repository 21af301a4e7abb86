"""The schema of the track index. Its version also covers the fingerprint algorithm and the memory-mapped files.

A span is consecutive stored hashes, one every STRIDE frames from `start_frame` on its track's timeline. A negative
`track_id` has no row in `tracks`: it is the unrecognized audio of one run of a stream, from which short items are
discovered. A span of a library file, or one whose origin was deleted, has no `source`.
"""

from streamgenre.dsp.fingerprint import FRAME_RATE

STRIDE = 8
HASH_RATE = FRAME_RATE // STRIDE
"""Stored hashes per second."""

MIGRATIONS = (
    """
    CREATE TABLE tracks (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        is_library INTEGER NOT NULL,
        is_pinned INTEGER NOT NULL,
        play_count INTEGER NOT NULL,
        used_time REAL NOT NULL
    );
    CREATE INDEX tracks_by_use ON tracks (used_time);
    CREATE INDEX evictable_tracks ON tracks (used_time) WHERE NOT is_pinned;
    CREATE TABLE spans (
        address INTEGER PRIMARY KEY,
        length INTEGER NOT NULL,
        track_id INTEGER NOT NULL,
        start_frame INTEGER NOT NULL,
        source TEXT,
        start_time REAL,
        stored_time REAL NOT NULL
    );
    CREATE INDEX spans_by_track ON spans (track_id, start_frame);
    CREATE INDEX unrecognized_spans ON spans (stored_time) WHERE track_id < 0;
    CREATE TABLE free_ranges (address INTEGER PRIMARY KEY, length INTEGER NOT NULL);
    CREATE INDEX free_ranges_by_length ON free_ranges (length);
    INSERT INTO free_ranges VALUES (1, 134217727);

    CREATE TABLE usage (is_track INTEGER PRIMARY KEY, hash_count INTEGER NOT NULL);
    INSERT INTO usage VALUES (0, 0), (1, 0);
    CREATE TRIGGER count_insert AFTER INSERT ON spans BEGIN
        UPDATE usage SET hash_count = hash_count + new.length WHERE is_track = (new.track_id > 0);
    END;
    CREATE TRIGGER count_delete AFTER DELETE ON spans BEGIN
        UPDATE usage SET hash_count = hash_count - old.length WHERE is_track = (old.track_id > 0);
    END;
    CREATE TRIGGER count_update AFTER UPDATE OF length, track_id ON spans BEGIN
        UPDATE usage SET hash_count = hash_count - old.length WHERE is_track = (old.track_id > 0);
        UPDATE usage SET hash_count = hash_count + new.length WHERE is_track = (new.track_id > 0);
    END;

    CREATE TABLE cuts (track_id INTEGER, frame INTEGER, side TEXT, PRIMARY KEY (track_id, frame, side)) WITHOUT ROWID;
    CREATE TABLE transitions (
        from_address INTEGER PRIMARY KEY,
        to_address INTEGER NOT NULL,
        count INTEGER NOT NULL,
        last_time REAL NOT NULL
    );
    CREATE TABLE revisions (id INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
    CREATE TABLE library_files (
        path BLOB PRIMARY KEY,
        size_bytes INTEGER NOT NULL,
        modified_ns INTEGER NOT NULL,
        track_id INTEGER NOT NULL
    );
    CREATE INDEX library_files_by_track ON library_files (track_id);
    """,
)
