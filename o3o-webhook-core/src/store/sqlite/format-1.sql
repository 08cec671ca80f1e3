-- The tables of format 1, on which the later formats build. Times are Unix milliseconds.

CREATE TABLE o3o_format (version INTEGER NOT NULL);
INSERT INTO o3o_format VALUES (1);

CREATE TABLE o3o_state (
    subject BLOB PRIMARY KEY,
    state BLOB NOT NULL,
    written_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE o3o_active (
    id INTEGER PRIMARY KEY,
    subject BLOB NOT NULL UNIQUE,
    namespace BLOB NOT NULL,
    token INTEGER,
    leased_until INTEGER NOT NULL,
    wake_at INTEGER
);
CREATE INDEX o3o_active_line ON o3o_active (namespace, wake_at) WHERE wake_at IS NOT NULL;

-- `owner` is the subject's id above, `digest` the fingerprint and `due` the sort key.
CREATE TABLE o3o_inbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL,
    subject BLOB NOT NULL,
    digest BLOB NOT NULL,
    due INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    payload BLOB NOT NULL
);
CREATE UNIQUE INDEX o3o_inbox_copy ON o3o_inbox (owner, digest);
CREATE INDEX o3o_inbox_queue ON o3o_inbox (owner, due);
