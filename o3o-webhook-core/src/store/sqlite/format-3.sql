-- From format 2 to format 3. Every write of an older process uses `o3o_active`, so it fails once that is dropped.
--
-- In `o3o_inbox`, `digest` is the fingerprint and `due` the sort key. They keep their names because SQLite
-- rejects RENAME COLUMN while any view in the file is invalid, and the file may be the application's.

UPDATE o3o_format SET version = 3;

ALTER TABLE o3o_inbox ADD COLUMN metadata BLOB NOT NULL DEFAULT x'';
-- Format 1 stored retry times there. The subject's due time is the earliest of them.
UPDATE o3o_inbox SET due = 0 WHERE due BETWEEN 1 AND (1 << 47) - 1;

-- Only subjects with a lease, a waiter, a schedule or an entry. The table stays small, so a lease does not dirty a
-- page of `o3o_state`. Its ids rise with time, so the inbox's indexes grow at one end however scattered the keys are.
CREATE TABLE o3o_subjects (
    id INTEGER PRIMARY KEY,
    subject BLOB NOT NULL UNIQUE,
    scope BLOB NOT NULL,
    queue INTEGER NOT NULL,
    scheduled_at INTEGER,
    token INTEGER,
    leased_until INTEGER NOT NULL,
    -- The fingerprint of the entry whose invocation has started, and whether the application has completed it.
    started BLOB,
    completed INTEGER NOT NULL DEFAULT 0,
    waiter_priority INTEGER NOT NULL DEFAULT 0,
    waiter_until INTEGER NOT NULL DEFAULT 0,
    duplicate_count INTEGER NOT NULL DEFAULT 0
);
-- After its namespace, a tenant's subject has `t`, then a length byte and the name, or 0xFF and a sha256.
INSERT INTO o3o_subjects (id, subject, scope, queue, scheduled_at, token, leased_until, started, completed)
    SELECT id, subject, substr(subject, 1, CASE
            WHEN substr(subject, length(namespace), 1) <> x'74' THEN length(namespace) - 1
            WHEN substr(subject, length(namespace) + 1, 1) = x'FF' THEN length(namespace) + 33
            ELSE length(namespace) + 1 + unicode(CAST(substr(subject, length(namespace) + 1, 1) AS TEXT))
        END),
        substr(namespace, -1) = x'01', wake_at, token, leased_until, started, completed
    FROM o3o_active;
CREATE INDEX o3o_subjects_due ON o3o_subjects (queue, scope, scheduled_at) WHERE scheduled_at IS NOT NULL;
DROP VIEW IF EXISTS o3o_completions;
DROP TABLE o3o_active;

-- A view, so that no row is left behind.
CREATE VIEW o3o_completions (token) AS SELECT NULL WHERE 0;
CREATE TRIGGER o3o_complete INSTEAD OF INSERT ON o3o_completions BEGIN
    UPDATE o3o_subjects SET completed = 1 WHERE NOT completed AND (id, started, NEW.token) IN (
        SELECT owner, digest, entry.id || '_' || o3o_subjects.token
        FROM o3o_inbox AS entry WHERE entry.id = CAST(NEW.token AS INTEGER)
    ) AND id = (SELECT owner FROM o3o_inbox WHERE id = CAST(NEW.token AS INTEGER));
    SELECT RAISE(ROLLBACK, 'the o3o completion token is used up, dead or made up') WHERE changes() = 0;
END;
