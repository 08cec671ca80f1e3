-- o3o-webhook: from format 1 to format 2. Run it once, in one transaction, as the owner of the tables.
-- It creates no function, because format-3.sql must follow and replaces them all.

UPDATE o3o_format SET version = 2;

-- `started` is the fingerprint of the entry whose call has started. `lane` is 1 for retries.
ALTER TABLE o3o_subjects ADD COLUMN started bytea, ADD COLUMN lane smallint NOT NULL DEFAULT 0;
ALTER TABLE o3o_inbox ADD COLUMN route bigint, ADD COLUMN completed boolean NOT NULL DEFAULT false;
-- The default compression takes longer than the rest of a large callback. Not every server has this one.
DO $$ BEGIN
    EXECUTE 'ALTER TABLE o3o_inbox ALTER COLUMN payload SET COMPRESSION lz4';
EXCEPTION WHEN feature_not_supported OR syntax_error THEN
END $$;

UPDATE o3o_subjects s
    SET started = (SELECT digest FROM o3o_inbox e WHERE e.subject = s.subject AND due = 0 ORDER BY due, id LIMIT 1)
    WHERE token IS NOT NULL;
