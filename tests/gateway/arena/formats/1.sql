-- A dump of a votes file of format 1. Never change it; add one for each new format.
PRAGMA application_id = 1280068950;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE comparisons (
            id TEXT NOT NULL UNIQUE,
            arena TEXT NOT NULL,
            model_a TEXT NOT NULL,
            model_b TEXT NOT NULL,
            a_has_answered INTEGER NOT NULL DEFAULT 0,
            b_has_answered INTEGER NOT NULL DEFAULT 0
        );
INSERT INTO "comparisons" VALUES('decided','text','alpha','百川',1,1);
INSERT INTO "comparisons" VALUES('answered','text','alpha','百川',1,1);
CREATE TABLE tallies (
            arena TEXT, model_a TEXT, model_b TEXT, winner TEXT, votes INTEGER NOT NULL,
            PRIMARY KEY (arena, model_a, model_b, winner)
        ) WITHOUT ROWID;
INSERT INTO "tallies" VALUES('text','alpha','百川','a',1);
CREATE TABLE votes (
            comparison TEXT PRIMARY KEY,
            arena TEXT NOT NULL,
            model_a TEXT NOT NULL,
            model_b TEXT NOT NULL,
            winner TEXT NOT NULL CHECK (winner IN ('a', 'b', 'tie', 'both_bad')),
            cast_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
        );
INSERT INTO "votes" VALUES('decided','text','alpha','百川','a','2027-01-02 16:28:36');
CREATE TRIGGER count_vote AFTER INSERT ON votes BEGIN
            INSERT INTO tallies VALUES (new.arena, new.model_a, new.model_b, new.winner, 1)
            ON CONFLICT (arena, model_a, model_b, winner) DO UPDATE SET votes = votes + 1;
        END;
CREATE TRIGGER discount_vote AFTER DELETE ON votes BEGIN
            UPDATE tallies SET votes = votes - 1 WHERE (arena, model_a, model_b, winner)
                = (old.arena, old.model_a, old.model_b, old.winner);
        END;
COMMIT;
