BEGIN TRANSACTION;
CREATE TABLE counters (topic TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "counters" VALUES('segment/a/',1);
CREATE TABLE drafts (source TEXT PRIMARY KEY, segments TEXT NOT NULL);
CREATE TABLE events (
        source TEXT NOT NULL, type TEXT NOT NULL, seq INTEGER NOT NULL, time REAL NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (source, type, seq)
    );
INSERT INTO "events" VALUES('a','segment',1,1806228060.0,'{"type": "segment", "v": 1, "source": "a", "seq": 1, "time": 1806228060.0, "daemon": "4baabd448c82", "start": 0, "end": 0, "kind": "music", "genres": ["rock", "punk"], "scores": {}, "title": "Bj\u00f6rk", "model": "m", "start_time": 1806228000.0, "end_time": 1806228060.0, "dead_air": false}');
CREATE TABLE identity (daemon TEXT NOT NULL);
INSERT INTO "identity" VALUES('4baabd448c82');
CREATE TABLE spans (
        source TEXT NOT NULL, start_time REAL NOT NULL, end_time REAL NOT NULL,
        kind TEXT NOT NULL, genres TEXT NOT NULL, title TEXT, seq INTEGER
    );
INSERT INTO "spans" VALUES('a',1806228000.0,1806228060.0,'music','["rock", "punk"]','Björk',1);
INSERT INTO "spans" VALUES('a',1806228060.0,1806228090.0,'outage','[]',NULL,NULL);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX spans_by_end ON spans (end_time);
CREATE UNIQUE INDEX outages ON spans (source, start_time) WHERE kind = 'outage';
COMMIT;
PRAGMA user_version = 1;
