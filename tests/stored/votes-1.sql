BEGIN TRANSACTION;
CREATE TABLE excerpts (id INTEGER PRIMARY KEY, track TEXT NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL);
INSERT INTO "excerpts" VALUES(1,'a.mp3',0,30);
INSERT INTO "excerpts" VALUES(2,'a.mp3',40,70);
CREATE TABLE genres (name TEXT PRIMARY KEY);
INSERT INTO "genres" VALUES('jazz');
INSERT INTO "genres" VALUES('soul');
CREATE TABLE votes (
        listener TEXT NOT NULL, excerpt INTEGER NOT NULL REFERENCES excerpts, genre TEXT NOT NULL, time REAL NOT NULL,
        PRIMARY KEY (listener, excerpt)
    );
INSERT INTO "votes" VALUES('ann',2,'soul',1.79890608935643601419e+09);
COMMIT;
PRAGMA user_version = 1;
