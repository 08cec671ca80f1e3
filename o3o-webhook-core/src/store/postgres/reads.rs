//! Queries that change nothing.

use bytes::Bytes;
use jiff::Timestamp;
use tokio_postgres::{Row, types::Type};

use super::database::{Database, Param, column};
use crate::order::fingerprint::Fingerprint;
use crate::order::sort_key::{Direction, EntryRange, SortKey};
use crate::store::due::{DueQuery, DueSubject};
use crate::store::entry::{Counts, Entry, PageLimit, ScanQuery, StoredEntry};
use crate::store::error::StoreError;
use crate::store::sql::{DEAD, to_integer, to_schedule, to_timestamp};
use crate::store::subject::{Namespace, Subject};

type Result<T> = std::result::Result<T, StoreError>;

fn read_bytes(row: &Row, index: usize) -> Result<Bytes> {
    column::<Vec<u8>>(row, index).map(Bytes::from)
}

async fn query_page(
    database: &Database,
    condition: &str,
    order: &str,
    params: &[Param<'_>],
    limit: PageLimit,
) -> Result<Vec<StoredEntry>> {
    let (count, bytes) = (to_integer(limit.count), to_integer(limit.bytes));
    let sql = format!(
        "SELECT id, subject, fingerprint, sort_key, received_at, route, payload, metadata, queue, scheduled_at FROM (
            SELECT *, sum(length(payload)) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - length(payload) AS bytes_before
            FROM o3o_inbox WHERE {condition} ORDER BY {order} LIMIT {count}
        ) AS page, LATERAL (SELECT queue, scheduled_at FROM o3o_subjects WHERE subject = page.subject OFFSET 0) AS schedule
        WHERE bytes_before < {bytes} ORDER BY {order}"
    );
    let read_entry = |row: Row| {
        let entry = Entry {
            subject: Subject::from_bytes(read_bytes(&row, 1)?),
            fingerprint: column::<&[u8]>(&row, 2)?.try_into().map_err(StoreError::backend)?,
            sort_key: SortKey(column(&row, 3)?),
            received_at: to_timestamp(column(&row, 4)?),
            route: column(&row, 5)?,
            payload: read_bytes(&row, 6)?,
            metadata: read_bytes(&row, 7)?,
        };
        let schedule = to_schedule(column(&row, 8)?, column(&row, 9)?);
        Ok(StoredEntry { id: column::<i64>(&row, 0)?.unsigned_abs(), entry, schedule })
    };
    database.query(&sql, params).await?.into_iter().map(read_entry).collect()
}

pub(super) async fn get_entry(
    database: &Database,
    subject: &Subject,
    fingerprint: Fingerprint,
) -> Result<Option<StoredEntry>> {
    let params: [Param<'_>; 2] = [(&subject.as_bytes(), Type::BYTEA), (&&fingerprint[..], Type::BYTEA)];
    let limit = PageLimit { count: 1, bytes: 1 };
    Ok(query_page(database, "subject = $1 AND fingerprint = $2", "fingerprint", &params, limit).await?.pop())
}

pub(super) async fn list_entries(
    database: &Database,
    subject: &Subject,
    EntryRange { cursors, direction }: EntryRange,
    limit: PageLimit,
) -> Result<Vec<StoredEntry>> {
    let [start, end] = [cursors.start, cursors.end].map(|it| format!("({}, {})", it.sort_key.0, to_integer(it.id)));
    let condition = format!("subject = $1 AND (sort_key, id) >= {start} AND (sort_key, id) < {end}");
    let order = if direction == Direction::Descending { "sort_key DESC, id DESC" } else { "sort_key, id" };
    query_page(database, &condition, order, &[(&subject.as_bytes(), Type::BYTEA)], limit).await
}

pub(super) async fn scan_entries(database: &Database, query: &ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>> {
    let (range, min_sort_key, after_id) = (query.namespace.range(), query.min_sort_key.0, to_integer(query.after_id));
    let condition = format!("subject >= $1 AND subject < $2 AND sort_key >= {min_sort_key} AND id > {after_id}");
    query_page(database, &condition, "id", &[(&range.start, Type::BYTEA), (&range.end, Type::BYTEA)], limit).await
}

pub(super) async fn get_state(database: &Database, subject: &Subject) -> Result<Option<Bytes>> {
    let sql = "SELECT state FROM o3o_subjects WHERE subject = $1 AND state IS NOT NULL";
    let rows = database.query(sql, &[(&subject.as_bytes(), Type::BYTEA)]).await?;
    rows.first().map(|row| read_bytes(row, 0)).transpose()
}

pub(super) async fn list_due(database: &Database, query: &DueQuery) -> Result<Vec<DueSubject>> {
    let scopes = query.scope_range();
    let params: [Param<'_>; 8] = [
        (&scopes.start, Type::BYTEA),
        (&scopes.end, Type::BYTEA),
        (&(query.queue as i16), Type::INT2),
        (&query.scheduled.start().as_millisecond(), Type::INT8),
        (&query.scheduled.end().as_millisecond(), Type::INT8),
        (&query.routes, Type::INT8_ARRAY),
        (&to_integer(query.limit), Type::INT8),
        (&to_integer(query.limit_per_scope), Type::INT8),
    ];
    let read_row = |row| {
        Ok(DueSubject {
            subject: Subject::from_bytes(read_bytes(row, 0)?),
            scheduled_at: to_timestamp(column(row, 1)?),
        })
    };
    let rows = database.query("SELECT * FROM o3o_list_due($1, $2, $3, $4, $5, $6, $7, $8)", &params).await?;
    rows.iter().map(read_row).collect()
}

pub(super) async fn list_subjects(database: &Database, start: &Subject, limit: usize) -> Result<Vec<Subject>> {
    let sql = "SELECT subject FROM o3o_subjects s WHERE subject >= $1
        AND (state IS NOT NULL OR EXISTS (SELECT FROM o3o_inbox WHERE subject = s.subject OFFSET 0)) ORDER BY 1 LIMIT $2";
    let rows = database.query(sql, &[(&start.as_bytes(), Type::BYTEA), (&to_integer(limit), Type::INT8)]).await?;
    rows.iter().map(|row| read_bytes(row, 0).map(Subject::from_bytes)).collect()
}

pub(super) async fn count_entries(database: &Database, namespace: &Namespace, now: Timestamp) -> Result<Counts> {
    let sql = format!(
        "SELECT live - retrying, retrying, dead, (SELECT received_at FROM o3o_inbox WHERE id = first) FROM (
            SELECT count(*) FILTER (WHERE sort_key < {DEAD}) AS live,
                count(*) FILTER (WHERE sort_key = {DEAD}) AS dead,
                min(id) FILTER (WHERE sort_key < {DEAD}) AS first
            FROM o3o_inbox WHERE subject >= $1 AND subject < $2
        ) AS sums, (
            SELECT count(*) AS retrying FROM o3o_subjects JOIN o3o_inbox USING (subject)
            WHERE queue IN (0, 1) AND scope >= $1 AND scope < $2 AND scheduled_at > $3 AND sort_key < {DEAD}
        ) AS later"
    );
    let (range, now) = (namespace.range(), now.as_millisecond());
    let rows =
        database.query(&sql, &[(&range.start, Type::BYTEA), (&range.end, Type::BYTEA), (&now, Type::INT8)]).await?;
    let row = rows.first().ok_or_else(|| StoreError::backend("Postgres returned no row for a count"))?;
    let read_count = |index| column(row, index).map(i64::unsigned_abs);
    let oldest = column::<Option<i64>>(row, 3)?.map(to_timestamp);
    Ok(Counts { ready: read_count(0)?, retrying: read_count(1)?, dead: read_count(2)?, oldest })
}
