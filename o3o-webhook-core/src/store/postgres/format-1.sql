-- o3o-webhook: the tables of format 1. On an empty database run this, format-2.sql and format-3.sql, in
-- one transaction. Times are Unix milliseconds.
--
-- Signed links are kept here, and entries are not verified again. So the tables are closed to all but
-- their owner and the application's role, which you name first if it is another:
--
--     SET o3o.application_role = 'app';

CREATE TABLE o3o_format (version bigint NOT NULL);
INSERT INTO o3o_format VALUES (1);

CREATE TABLE o3o_subjects (
    subject bytea PRIMARY KEY,
    namespace bytea NOT NULL,
    state bytea,
    written_at bigint NOT NULL DEFAULT 0,
    token bigint,
    leased_until bigint NOT NULL DEFAULT 0,
    wake_at bigint
) WITH (fillfactor = 70);
CREATE INDEX o3o_subjects_line ON o3o_subjects (namespace, wake_at) WHERE wake_at IS NOT NULL;

-- `digest` is the fingerprint, and `due` the sort key: 0 for a new entry, the largest bigint for a dead letter.
CREATE TABLE o3o_inbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subject bytea NOT NULL,
    digest bytea NOT NULL,
    due bigint NOT NULL,
    received_at bigint NOT NULL,
    payload bytea NOT NULL,
    CONSTRAINT o3o_inbox_copy UNIQUE (subject, digest)
);
CREATE INDEX o3o_inbox_queue ON o3o_inbox (subject, due, id);

CREATE FUNCTION o3o_clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

-- 2xx means on disk, even where the database's default is otherwise.
CREATE FUNCTION o3o_require_sync() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

DO $$
DECLARE
    stranger text;
    application text := nullif(current_setting('o3o.application_role', true), '');
BEGIN
    -- Default privileges have granted these.
    FOR stranger IN
        SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl)
        WHERE oid IN ('o3o_inbox'::regclass, 'o3o_inbox_id_seq'::regclass) AND grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON o3o_format, o3o_subjects, o3o_inbox, o3o_inbox_id_seq FROM %s', stranger);
    END LOOP;
    IF application IS NOT NULL THEN
        EXECUTE format('GRANT SELECT ON o3o_format TO %I', application);
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON o3o_subjects, o3o_inbox TO %I', application);
    END IF;
END $$;
