-- o3o-webhook: from format 2 to format 3. Run it once, in one transaction, as the owner of the tables.
-- It drops the functions of older formats, so an older replica rejects every callback from then on.
--
-- Each write is one call of one function. That is one round trip, it needs no session state, and a client that
-- stalls cannot be holding a lock. Every function locks subjects in ascending order, and before it touches their
-- entries. Its lock timeout is short, and the client then splits the batch, so that only the locked subject waits.
-- Sequential scans are off because a plan that was cached while the inbox was empty would otherwise outlive that.

UPDATE o3o_format SET version = 3;

DO $$
DECLARE
    signature regprocedure;
BEGIN
    FOR signature IN
        SELECT oid FROM pg_proc WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'o3o_inbox'::regclass)
            AND proname ~ '^o3o_((record|lease|lease_due|commit)(_2)?|grant|renew|is_free|prune|complete)$'
    LOOP
        EXECUTE format('DROP FUNCTION %s CASCADE', signature);
    END LOOP;
END $$;
DROP TYPE IF EXISTS o3o_leased;

ALTER TABLE o3o_inbox RENAME digest TO fingerprint;
ALTER TABLE o3o_inbox RENAME due TO sort_key;
ALTER TABLE o3o_inbox ADD metadata bytea NOT NULL DEFAULT '';
-- Format 1 stored retry times there. The subject's due time is the earliest of them.
UPDATE o3o_inbox SET sort_key = 0 WHERE sort_key BETWEEN 1 AND (1::bigint << 47) - 1;

DROP INDEX o3o_subjects_line;
ALTER TABLE o3o_subjects RENAME namespace TO scope;
ALTER TABLE o3o_subjects RENAME lane TO queue;
ALTER TABLE o3o_subjects RENAME wake_at TO scheduled_at;
ALTER TABLE o3o_subjects ADD waiter_priority bigint NOT NULL DEFAULT 0, ADD waiter_until bigint NOT NULL DEFAULT 0;
-- After its namespace, a tenant's subject has `t`, then a length byte and the name, or 0xFF and a sha256. A subject
-- with no entry gets its scope with its next insertion or lease.
UPDATE o3o_subjects SET scope = substr(subject, 1, length(scope) + 2
        + CASE get_byte(subject, length(scope) + 1) WHEN 255 THEN 32 ELSE get_byte(subject, length(scope) + 1) END)
    WHERE subject IN (SELECT subject FROM o3o_inbox) AND substr(subject, length(scope) + 1, 1) = 't';
CREATE INDEX o3o_subjects_due ON o3o_subjects (queue, scope, scheduled_at) WHERE scheduled_at IS NOT NULL;

-- An expiry over two minutes ahead was dated by a wrong clock.
CREATE FUNCTION o3o_is_unexpired(expiry bigint, moment bigint) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT expiry - moment BETWEEN 1 AND 120000
$$;

-- An element whose fingerprint is null is skipped.
CREATE FUNCTION o3o_insert_entries(
    subjects bytea[], scopes bytea[], fingerprints bytea[], sort_keys bigint[], arrivals bigint[], routes bigint[],
    payloads bytea[], metadatas bytea[], queues smallint[], due_times bigint[]
) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms' AS $$
BEGIN
    PERFORM o3o_require_sync();
    -- Duplicates are filtered first, as a conflict would wait for a transaction that is completing the entry.
    WITH new AS MATERIALIZED (
        SELECT * FROM unnest(subjects, scopes, fingerprints, sort_keys, arrivals, routes, payloads, metadatas, queues, due_times)
            WITH ORDINALITY AS r (subject, scope, fingerprint, sort_key, received_at, route, payload, metadata, queue, due_time, n)
        WHERE fingerprint IS NOT NULL
            AND (SELECT id FROM o3o_inbox e WHERE e.subject = r.subject AND e.fingerprint = r.fingerprint) IS NULL
    ), locked AS (
        INSERT INTO o3o_subjects AS s (subject, scope, queue, scheduled_at)
            SELECT subject, scope, max(queue), min(due_time) FROM new GROUP BY 1, 2 ORDER BY 1
            ON CONFLICT (subject) DO UPDATE SET scope = excluded.scope, queue = greatest(s.queue, excluded.queue),
                scheduled_at = least(s.scheduled_at, excluded.scheduled_at)
            RETURNING subject
    )
    INSERT INTO o3o_inbox (subject, fingerprint, sort_key, received_at, route, payload, metadata)
        SELECT subject, fingerprint, sort_key, received_at, route, payload, metadata FROM new
        WHERE (SELECT count(*) FROM locked) > 0 ORDER BY n
        ON CONFLICT ON CONSTRAINT o3o_inbox_copy DO NOTHING;
END $$;

-- `request` is the index in the arguments. The page is the request's own entry, `entry_id`, or else the arrays, in
-- which a payload over the limit is null.
CREATE TYPE o3o_lease_grant AS (
    request bigint, state bytea, queue smallint, scheduled_at bigint, mark bytea, interrupted_token bigint,
    is_completed boolean, entry_id bigint, ids bigint[], fingerprints bytea[], sort_keys bigint[], arrivals bigint[],
    routes bigint[], payloads bytea[], metadatas bytea[]
);

-- Returns a row for each lease that it grants. The first ten arguments are those of o3o_insert_entries.
CREATE FUNCTION o3o_acquire_leases(
    subjects bytea[], scopes bytea[], fingerprints bytea[], sort_keys bigint[], arrivals bigint[], routes bigint[],
    payloads bytea[], metadatas bytea[], queues smallint[], due_times bigint[], tokens bigint[], ttls bigint[],
    due_bys bigint[], priorities bigint[], waiter_ttls bigint[], max_counts bigint[], max_bytes bigint[]
) RETURNS SETOF o3o_lease_grant
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms' AS $$
DECLARE
    moment bigint := o3o_clock();
    idle bigint[];
    granted bigint[] := '{}';
    result o3o_lease_grant;
    locked o3o_subjects;
    i int;
BEGIN
    PERFORM o3o_require_sync();
    -- Locks every subject. The usual request inserts a new entry for an idle one, which this leases.
    WITH leased AS (
        INSERT INTO o3o_subjects AS s (subject, scope, token, leased_until, started, queue, scheduled_at)
            SELECT DISTINCT ON (subject) subject, scopes[n], CASE WHEN is_new THEN tokens[n] END,
                CASE WHEN is_new THEN moment + ttls[n] ELSE 0 END, CASE WHEN is_new THEN fingerprints[n] END,
                CASE WHEN is_new THEN queues[n] ELSE 0 END, CASE WHEN is_new THEN due_times[n] END
            FROM unnest(subjects) WITH ORDINALITY AS a (subject, n), LATERAL (SELECT sort_keys[n] = 0) AS b (is_new)
            ORDER BY subject, n
            ON CONFLICT (subject) DO UPDATE SET (scope, token, leased_until, started, queue, scheduled_at) = (
                excluded.scope, excluded.token, excluded.leased_until, excluded.started, excluded.queue, excluded.scheduled_at
            ) WHERE excluded.token IS NOT NULL AND s.token IS NULL AND s.scheduled_at IS NULL AND s.waiter_until = 0
            RETURNING s.subject, s.token
    ) SELECT array_agg(array_position(subjects, subject)) INTO idle FROM leased WHERE token IS NOT NULL;
    -- A second statement, whose snapshot includes the dead letters of a commit that the first had to wait for.
    FOR result IN
        WITH inserted AS (
            INSERT INTO o3o_inbox (subject, fingerprint, sort_key, received_at, route, payload, metadata)
                SELECT subjects[n], fingerprints[n], 0, arrivals[n], routes[n], payloads[n], metadatas[n] FROM unnest(idle) n
                WHERE (SELECT id FROM o3o_inbox WHERE subject = subjects[n] ORDER BY sort_key LIMIT 1) IS NULL
                RETURNING id, subject, array_position(subjects, subject) AS n
        )
        SELECT n, (SELECT state FROM o3o_subjects WHERE subject = inserted.subject), queues[n], due_times[n],
            fingerprints[n], NULL, false, id, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM inserted
    LOOP
        granted := granted || result.request;
        RETURN NEXT result;
    END LOOP;
    IF cardinality(granted) = cardinality(subjects) THEN
        RETURN;
    END IF;

    UPDATE o3o_subjects SET token = NULL, leased_until = 0, started = NULL, queue = 0, scheduled_at = NULL
        WHERE subject = ANY (ARRAY(SELECT subjects[n] FROM unnest(idle) n WHERE n <> ALL (granted)));
    PERFORM o3o_insert_entries(subjects, scopes, fingerprints, sort_keys, arrivals, routes, payloads, metadatas, queues, due_times);
    FOR i IN SELECT n FROM generate_subscripts(subjects, 1) n WHERE n <> ALL (granted) LOOP
        SELECT * INTO locked FROM o3o_subjects WHERE subject = subjects[i];
        -- With the request's own token, this is the same request sent again after a lost connection.
        IF locked.token IS DISTINCT FROM tokens[i] THEN
            CONTINUE WHEN o3o_is_unexpired(locked.waiter_until, moment) AND (locked.waiter_priority < priorities[i]) IS NOT FALSE;
            CONTINUE WHEN due_bys[i] IS NOT NULL AND (locked.scheduled_at <= due_bys[i]) IS NOT TRUE;
            IF o3o_is_unexpired(locked.leased_until, moment) THEN
                UPDATE o3o_subjects SET waiter_priority = priorities[i], waiter_until = moment + waiter_ttls[i]
                    WHERE subject = locked.subject AND priorities[i] IS NOT NULL;
                CONTINUE;
            END IF;
        END IF;
        SELECT i, locked.state, locked.queue, locked.scheduled_at, NULL, NULL, false, NULL, array_agg(id), array_agg(fingerprint),
            array_agg(sort_key), array_agg(received_at), array_agg(route),
            array_agg(CASE WHEN length(payload) <= max_bytes[i] THEN payload END), array_agg(metadata)
        INTO result FROM (
            SELECT *, sum(length(payload)) OVER (ORDER BY sort_key, id ROWS UNBOUNDED PRECEDING) - length(payload) AS bytes_before
            FROM o3o_inbox WHERE subject = locked.subject ORDER BY sort_key, id LIMIT max_counts[i]
        ) AS page WHERE bytes_before < max_bytes[i];
        IF locked.started IS NOT NULL AND locked.token IS NOT NULL THEN
            -- A write, so that a transaction with an older snapshot fails to use the old token.
            UPDATE o3o_inbox SET completed = completed WHERE id = (
                SELECT id FROM o3o_inbox WHERE subject = locked.subject AND fingerprint = locked.started FOR UPDATE SKIP LOCKED
            ) RETURNING completed INTO result.is_completed;
            -- An open transaction is completing the invocation, and the lease lasts until that has ended.
            IF NOT FOUND AND EXISTS (SELECT FROM o3o_inbox WHERE subject = locked.subject AND fingerprint = locked.started) THEN
                UPDATE o3o_subjects SET leased_until = o3o_clock() + 500 WHERE subject = locked.subject;
                CONTINUE;
            END IF;
            result.mark := locked.started;
            result.interrupted_token := locked.token;
        ELSIF result.sort_keys[1] = 0 THEN
            result.mark := result.fingerprints[1];
        END IF;
        UPDATE o3o_subjects SET scope = scopes[i], token = tokens[i], leased_until = o3o_clock() + ttls[i],
            started = result.mark, waiter_priority = 0, waiter_until = 0 WHERE subject = locked.subject;
        RETURN NEXT result;
    END LOOP;
END $$;

-- Returns the indexes of the leases that still have their token.
CREATE FUNCTION o3o_renew_leases(subjects bytea[], tokens bigint[], ttls bigint[])
RETURNS SETOF bigint LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '25ms' AS $$
DECLARE
    r record;
BEGIN
    FOR r IN
        SELECT * FROM unnest(subjects, tokens, ttls) WITH ORDINALITY AS a (subject, token, ttl, n) ORDER BY a.subject
    LOOP
        UPDATE o3o_subjects SET leased_until = o3o_clock() + r.ttl WHERE subject = r.subject AND token = r.token;
        CONTINUE WHEN NOT FOUND;
        RETURN NEXT r.n;
    END LOOP;
END $$;

-- Returns a row for each commit whose lease was not lost. The last six arguments list the removals and the
-- updates, each with the index of its commit. No statement joins a table, as that plan would depend on its size.
CREATE FUNCTION o3o_commit_changes(
    subjects bytea[], tokens bigint[], nows bigint[], states bytea[], write_times bigint[], queues smallint[],
    due_times bigint[], next_tokens bigint[], ttls bigint[], starts bytea[], unless_completed boolean[],
    removers bigint[], removals bytea[], updaters bigint[], fingerprints bytea[], sort_keys bigint[], metadatas bytea[]
) RETURNS TABLE (request bigint, is_completed boolean, has_waiter boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms' AS $$
DECLARE
    c record;
    applied bigint[] := '{}';
    applied_subjects bytea[] := '{}';
    moment bigint := o3o_clock();
BEGIN
    PERFORM o3o_require_sync();
    FOR c IN
        SELECT subject, token, started, o3o_is_unexpired(waiter_until, moment) AS has_waiter FROM o3o_subjects
        WHERE subject = ANY (subjects) ORDER BY subject FOR NO KEY UPDATE
    LOOP
        has_waiter := c.has_waiter;
        FOREACH request IN ARRAY array_positions(subjects, c.subject) LOOP
            is_completed := false;
            IF c.token = tokens[request] THEN
                -- The started entry is always written or deleted. That waits for a transaction that has used
                -- the invocation's token, and fails one that has an older snapshot.
                IF unless_completed[request] OR c.started IS DISTINCT FROM removals[array_position(removers, request)] THEN
                    UPDATE o3o_inbox SET completed = completed AND unless_completed[request]
                        WHERE subject = c.subject AND fingerprint = c.started RETURNING completed INTO is_completed;
                    is_completed := FOUND AND is_completed;
                END IF;
                IF NOT is_completed THEN
                    applied := applied || request;
                    applied_subjects := applied_subjects || c.subject;
                    c.token := next_tokens[request];
                END IF;
                RETURN NEXT;
            ELSIF c.token = next_tokens[request] THEN
                RETURN NEXT;
            END IF;
        END LOOP;
    END LOOP;

    FOR i IN 1 .. cardinality(updaters) LOOP
        CONTINUE WHEN updaters[i] <> ALL (applied);
        UPDATE o3o_inbox SET sort_key = sort_keys[i], metadata = metadatas[i]
            WHERE subject = subjects[updaters[i]] AND fingerprint = fingerprints[i];
    END LOOP;
    DELETE FROM o3o_inbox WHERE id = ANY (ARRAY(
        SELECT (SELECT id FROM o3o_inbox WHERE subject = subjects[r.n] AND fingerprint = r.fingerprint)
        FROM unnest(removers, removals) AS r (n, fingerprint) WHERE r.n = ANY (applied)
    ));
    moment := o3o_clock();
    -- `kept` is the schedule that Commit::resolve_schedule merges into the commit's own.
    UPDATE o3o_subjects s SET (state, written_at, token, leased_until, started, queue, scheduled_at) = (
        SELECT coalesce(states[n], s.state), CASE WHEN states[n] IS NULL THEN s.written_at ELSE write_times[n] END,
            next_tokens[n], coalesce(moment + ttls[n], 0), starts[n],
            greatest(queues[n], CASE WHEN kept IS NOT NULL THEN s.queue END), least(due_times[n], kept)
        FROM (SELECT applied[array_position(applied_subjects, s.subject)] OFFSET 0) AS own (n), LATERAL (
            SELECT CASE WHEN next_tokens[n] IS NOT NULL THEN s.scheduled_at
                WHEN EXISTS (SELECT FROM o3o_inbox WHERE subject = s.subject AND sort_key = 0 OFFSET 0) THEN nows[n] END
            OFFSET 0
        ) AS schedule (kept)
    ) WHERE s.subject = ANY (applied_subjects);
END $$;

-- Seeks from scope to scope, so that one tenant's backlog is not read to reach the next tenant.
CREATE FUNCTION o3o_list_due(
    first_scope bytea, end_scope bytea, in_queue smallint, first_time bigint, last_time bigint, routes bigint[],
    max_count bigint, max_per_scope bigint
) RETURNS TABLE (due_subject bytea, due_time bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment bigint := o3o_clock();
    row_count bigint;
BEGIN
    WHILE max_count > 0 LOOP
        SELECT scope INTO first_scope FROM o3o_subjects
            WHERE queue = in_queue AND scope >= first_scope AND scope < end_scope AND scheduled_at IS NOT NULL
            ORDER BY scope LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN QUERY SELECT subject, scheduled_at FROM o3o_subjects s
            WHERE queue = in_queue AND scope = first_scope AND scheduled_at BETWEEN first_time AND last_time
                AND NOT o3o_is_unexpired(leased_until, moment) AND NOT o3o_is_unexpired(waiter_until, moment)
                AND (routes IS NULL OR EXISTS (
                    SELECT FROM o3o_inbox e
                    WHERE e.subject = s.subject AND sort_key < 9223372036854775807 AND route = ANY (routes) OFFSET 0
                ))
            ORDER BY scheduled_at LIMIT least(max_count, max_per_scope);
        GET DIAGNOSTICS row_count = ROW_COUNT;
        max_count := max_count - row_count;
        first_scope := first_scope || '\x00'::bytea;
    END LOOP;
END $$;

-- Prunes a slice of subjects from `first` on, and returns where the next slice starts.
CREATE FUNCTION o3o_prune(first bytea, stop bytea, idle_before bigint)
RETURNS bytea LANGUAGE plpgsql SET enable_seqscan = off SET lock_timeout = '3s' AS $$
DECLARE
    rest bytea;
    idle bytea[];
BEGIN
    SELECT subject INTO rest FROM o3o_subjects WHERE subject >= first AND subject < stop
        ORDER BY subject OFFSET 2000 LIMIT 1;
    idle := ARRAY(
        SELECT subject FROM o3o_subjects
        WHERE subject >= first AND subject < coalesce(rest, stop)
            AND written_at < idle_before AND scheduled_at IS NULL AND leased_until <= o3o_clock()
        FOR UPDATE SKIP LOCKED
    );
    DELETE FROM o3o_subjects s
        WHERE s.subject = ANY (idle) AND NOT EXISTS (SELECT FROM o3o_inbox e WHERE e.subject = s.subject);
    RETURN rest;
END $$;

-- A view, so that no row is left behind. Its trigger locks the entry and only reads the subject, so an
-- open transaction delays neither an insertion nor a renewal.
CREATE OR REPLACE VIEW o3o_completions AS SELECT NULL::text AS token WHERE false;
CREATE FUNCTION o3o_complete() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET enable_seqscan = off AS $$
DECLARE
    numbers text[] := regexp_match(NEW.token, '^([1-9][0-9]{0,17})_([0-9]{1,19})$');
    entry record;
BEGIN
    UPDATE o3o_inbox SET completed = true WHERE id = numbers[1]::bigint AND NOT completed
        RETURNING subject, fingerprint INTO entry;
    -- A second statement, to see a takeover that the first had to wait for.
    IF NOT EXISTS (
        SELECT FROM o3o_subjects s WHERE s.subject = entry.subject AND s.started = entry.fingerprint
            AND s.token::text = numbers[2]
    ) THEN
        RAISE 'the o3o completion token is used up, dead or made up' USING ERRCODE = 'check_violation';
    END IF;
    RETURN NEW;
END $$;
REVOKE ALL ON FUNCTION o3o_complete FROM PUBLIC;
CREATE TRIGGER o3o_complete INSTEAD OF INSERT ON o3o_completions FOR EACH ROW EXECUTE FUNCTION o3o_complete();

DO $$
DECLARE
    role text;
    privilege text;
BEGIN
    EXECUTE format(
        'ALTER FUNCTION o3o_complete SET search_path = %s, pg_temp',
        (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'o3o_inbox'::regclass)
    );
    -- Default privileges have granted these.
    FOR role IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM (
            SELECT (aclexplode(relacl)).grantee, relowner FROM pg_class WHERE oid = 'o3o_completions'::regclass
            UNION SELECT (aclexplode(proacl)).grantee, proowner FROM pg_proc WHERE oid = 'o3o_complete'::regproc
        ) AS granted WHERE grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON o3o_completions FROM %s', role);
        EXECUTE format('REVOKE ALL ON FUNCTION o3o_complete FROM %s', role);
    END LOOP;
    -- These stand for anybody at all.
    FOR role IN SELECT 'PUBLIC' UNION SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') LOOP
        EXECUTE format('REVOKE ALL ON o3o_format, o3o_subjects, o3o_inbox, o3o_inbox_id_seq FROM %s', role);
    END LOOP;
    -- What a role may do to the inbox extends to what is new. A database may also withhold EXECUTE from PUBLIC.
    FOR role, privilege IN
        SELECT grantee::regrole::text, privilege_type
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'o3o_inbox'::regclass AND privilege_type IN ('SELECT', 'INSERT')
    LOOP
        EXECUTE format('GRANT %s ON o3o_completions TO %s', privilege, role);
        CONTINUE WHEN privilege = 'SELECT';
        EXECUTE format(
            'GRANT EXECUTE ON FUNCTION o3o_clock, o3o_require_sync, o3o_prune, o3o_is_unexpired, '
            'o3o_insert_entries, o3o_acquire_leases, o3o_renew_leases, o3o_commit_changes, o3o_list_due TO %s', role
        );
    END LOOP;
END $$;
