//! Queries that change nothing.

use bytes::Bytes;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Params, Result, Row, params};

use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::Schedule;
use crate::order::sort_key::{Direction, EntryRange, SortKey};
use crate::store::due::{DueQuery, DueSubject};
use crate::store::entry::{Counts, Entry, PageLimit, ScanQuery, StoredEntry};
use crate::store::lease::Lease;
use crate::store::sql::{DEAD, to_integer, to_schedule, to_timestamp};
use crate::store::subject::{Namespace, Subject};

/// The columns that [`read_entry`] reads. The payload follows them.
pub(super) const ENTRY_COLUMNS: &str = "entry.id, digest, due, received_at, route, metadata";
pub(super) const GET_STATE: &str = "SELECT state FROM o3o_state WHERE subject = ?";
/// Restricts a query to the entries of the subject in `?1`.
const OF_SUBJECT: &str = "o3o_subjects AS subjects CROSS JOIN o3o_inbox AS entry
    WHERE subjects.subject = ?1 AND owner = subjects.id";

/// The SQL condition that the expiry in `column` is in the future at the time in the parameter `now`.
pub(super) fn format_is_unexpired(column: &str, now: &str) -> String {
    format!("{column} - {now} BETWEEN 1 AND {}", Lease::MAX_TTL.as_millis())
}

pub(super) fn read_bytes(row: &Row<'_>, index: usize) -> Result<Bytes> {
    row.get::<_, Vec<u8>>(index).map(Bytes::from)
}

pub(super) fn read_entry(row: &Row<'_>, subject: Subject, schedule: Option<Schedule>) -> Result<StoredEntry> {
    let entry = Entry {
        subject,
        fingerprint: row.get(1)?,
        sort_key: SortKey(row.get(2)?),
        received_at: to_timestamp(row.get(3)?),
        route: row.get(4)?,
        metadata: read_bytes(row, 5)?,
        payload: read_bytes(row, 6)?,
    };
    Ok(StoredEntry { id: row.get::<_, i64>(0)?.unsigned_abs(), entry, schedule })
}

/// `source` is the query from the first table on.
fn query_page(
    connection: &Connection,
    source: &str,
    params: impl Params,
    limit: PageLimit,
) -> Result<Vec<StoredEntry>> {
    let sql = format!("SELECT {ENTRY_COLUMNS}, payload, entry.subject, queue, scheduled_at FROM {source}");
    let read_row = |row: &Row<'_>| {
        read_entry(row, Subject::from_bytes(read_bytes(row, 7)?), to_schedule(row.get(8)?, row.get(9)?))
    };
    limit.take_page(connection.prepare(&sql)?.query_map(params, read_row)?)
}

pub(super) fn get_entry(
    connection: &Connection,
    subject: &Subject,
    fingerprint: Fingerprint,
) -> Result<Option<StoredEntry>> {
    let (source, limit) = (format!("{OF_SUBJECT} AND digest = ?2"), PageLimit { count: 1, bytes: 1 });
    Ok(query_page(connection, &source, params![subject.as_bytes(), &fingerprint[..]], limit)?.pop())
}

pub(super) fn list_entries(
    connection: &Connection,
    subject: &Subject,
    EntryRange { cursors, direction }: &EntryRange,
    limit: PageLimit,
) -> Result<Vec<StoredEntry>> {
    let order = if *direction == Direction::Descending { "DESC" } else { "ASC" };
    let (start, end) = (cursors.start, cursors.end);
    // SQLite seeks by the id only where the sort key is compared for equality.
    let sort_keys = if start.sort_key == end.sort_key {
        "due = ?2 AND entry.id >= ?3 AND entry.id < ?5"
    } else {
        "due BETWEEN ?2 AND ?4 AND (due > ?2 OR entry.id >= ?3) AND (due < ?4 OR entry.id < ?5)"
    };
    let source = format!("{OF_SUBJECT} AND {sort_keys} ORDER BY due {order}, entry.id {order}");
    let params =
        params![subject.as_bytes(), start.sort_key.0, to_integer(start.id), end.sort_key.0, to_integer(end.id)];
    query_page(connection, &source, params, limit)
}

pub(super) fn scan_entries(connection: &Connection, query: &ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>> {
    // By id and not by subject, or each page would sort the whole namespace.
    let source = "o3o_inbox AS entry NOT INDEXED CROSS JOIN o3o_subjects AS subjects ON subjects.id = owner
        WHERE entry.subject >= ? AND entry.subject < ? AND due >= ? AND entry.id > ? ORDER BY entry.id";
    let range = query.namespace.range();
    query_page(
        connection,
        source,
        params![range.start, range.end, query.min_sort_key.0, to_integer(query.after_id)],
        limit,
    )
}

pub(super) fn has_token(connection: &Connection, subject: &Subject, token: i64) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT 1 FROM o3o_subjects WHERE subject = ? AND token = ?)";
    connection.query_row(sql, params![subject.as_bytes(), token], |row| row.get(0))
}

pub(super) fn get_state(connection: &Connection, subject: &Subject) -> Result<Option<Bytes>> {
    connection.query_row(GET_STATE, [subject.as_bytes()], |row| read_bytes(row, 0)).optional()
}

/// Seeks from scope to scope, so that one tenant's backlog is not read to reach the next tenant.
pub(super) fn list_due(connection: &Connection, query: &DueQuery, now: i64) -> Result<Vec<DueSubject>> {
    let source = "o3o_subjects INDEXED BY o3o_subjects_due WHERE queue = ?1 AND scheduled_at IS NOT NULL";
    let next_scope = format!("SELECT scope FROM {source} AND scope >= ?2 AND scope < ?3 ORDER BY scope LIMIT 1");
    let [is_leased, has_waiter] = ["leased_until", "waiter_until"].map(|column| format_is_unexpired(column, "?5"));
    let subjects = format!(
        "SELECT id, subject, scheduled_at FROM {source} AND scope = ?2 AND scheduled_at BETWEEN ?3 AND ?4
            AND NOT {is_leased} AND NOT {has_waiter} ORDER BY scheduled_at"
    );
    let routes = format!("SELECT route FROM o3o_inbox WHERE owner = ? AND due < {DEAD} AND route IS NOT NULL");
    // One read transaction for all of the statements.
    let _transaction = connection.unchecked_transaction()?;
    let (mut next_scope, mut subjects) = (connection.prepare(&next_scope)?, connection.prepare(&subjects)?);
    let mut routes =
        query.routes.as_ref().map(|expected| connection.prepare(&routes).map(|it| (it, expected))).transpose()?;
    let mut has_route = |id: i64| {
        let Some((statement, expected)) = &mut routes else { return Ok(true) };
        let mut matches = statement.query_map([id], |row| Ok(expected.binary_search(&row.get(0)?).is_ok()))?;
        matches.find(|is_match| *is_match != Ok(false)).unwrap_or(Ok(false))
    };

    let (mut due, mut scopes, queue) = (Vec::new(), query.scope_range(), query.queue as i16);
    let (first, last) = (query.scheduled.start().as_millisecond(), query.scheduled.end().as_millisecond());
    while due.len() < query.limit
        && let Some(scope) =
            next_scope.query_row(params![queue, scopes.start, scopes.end], |row| row.get::<_, Vec<u8>>(0)).optional()?
    {
        let limit = query.limit.min(due.len().saturating_add(query.limit_per_scope));
        let mut rows = subjects.query(params![queue, scope, first, last, now])?;
        while due.len() < limit
            && let Some(row) = rows.next()?
        {
            if has_route(row.get(0)?)? {
                due.push(DueSubject {
                    subject: Subject::from_bytes(read_bytes(row, 1)?),
                    scheduled_at: to_timestamp(row.get(2)?),
                });
            }
        }
        scopes.start = [scope, vec![0]].concat();
    }
    Ok(due)
}

pub(super) fn list_subjects(connection: &Connection, start: &Subject, limit: usize) -> Result<Vec<Subject>> {
    let sql = "SELECT subject FROM o3o_state WHERE subject >= ?1 UNION SELECT subject FROM o3o_subjects AS subjects
        WHERE subject >= ?1 AND EXISTS (SELECT 1 FROM o3o_inbox WHERE owner = subjects.id) ORDER BY 1 LIMIT ?2";
    let read_subject = |row: &Row<'_>| read_bytes(row, 0).map(Subject::from_bytes);
    connection.prepare(sql)?.query_map(params![start.as_bytes(), to_integer(limit)], read_subject)?.collect()
}

pub(super) fn count_entries(connection: &Connection, namespace: &Namespace, now: Timestamp) -> Result<Counts> {
    let range = namespace.range();
    let (retrying, live, all, oldest): (i64, i64, i64, Option<i64>) = connection.query_row(
        "SELECT retrying, live, total, (SELECT received_at FROM o3o_inbox WHERE id = first_id) FROM (
            SELECT count(*) FILTER (WHERE due < ?4 AND scheduled_at > ?3) AS retrying, count(*) AS total,
                count(*) FILTER (WHERE due < ?4) AS live, min(entry.id) FILTER (WHERE due < ?4) AS first_id
            FROM o3o_subjects AS subjects CROSS JOIN o3o_inbox AS entry INDEXED BY o3o_inbox_queue ON owner = subjects.id
            WHERE subjects.subject >= ?1 AND subjects.subject < ?2
        )",
        params![range.start, range.end, now.as_millisecond(), DEAD],
        |row| row.try_into(),
    )?;
    let (ready, dead) = (live.abs_diff(retrying), all.abs_diff(live));
    Ok(Counts { ready, retrying: retrying.unsigned_abs(), dead, oldest: oldest.map(to_timestamp) })
}
