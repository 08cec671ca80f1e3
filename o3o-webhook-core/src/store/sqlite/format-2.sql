-- From format 1 to format 2, except for the objects that format-3.sql replaces.

UPDATE o3o_format SET version = 2;

ALTER TABLE o3o_inbox ADD COLUMN route INTEGER;
ALTER TABLE o3o_active ADD COLUMN started BLOB;
ALTER TABLE o3o_active ADD COLUMN completed INTEGER;

-- `namespace` gains a last byte for the queue.
UPDATE o3o_active SET
    namespace = CAST(namespace || x'00' AS BLOB),
    completed = 0,
    started = CASE WHEN token IS NOT NULL THEN
        (SELECT digest FROM o3o_inbox WHERE owner = o3o_active.id AND due = 0 ORDER BY id LIMIT 1) END;
