//! Calls the functions of `format-3.sql`, each for a batch of requests.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio_postgres::{Row, types::Type};

use super::database::{Database, Param, column};
use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::Schedule;
use crate::order::sort_key::SortKey;
use crate::store::entry::{Entry, Insertion, StoredEntry};
use crate::store::error::StoreError;
use crate::store::lease::{Commit, CommitResult, InterruptedInvocation, Lease, LeaseGrant, LeaseRequest};
use crate::store::sql::{to_columns, to_integer, to_schedule, to_timestamp};
use crate::store::subject::{Namespace, Subject};

type Result<T> = std::result::Result<T, StoreError>;

/// Returns one field of every item, as an array parameter.
fn to_array<'a, T, U>(items: &'a [T], field: impl Fn(&'a T) -> U) -> Vec<U> {
    items.iter().map(field).collect()
}

fn to_milliseconds(duration: Duration) -> i64 {
    to_integer(duration.as_millis())
}

async fn call_function(database: &Database, name: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
    let placeholders: Vec<_> = (1..=params.len()).map(|index| format!("${index}")).collect();
    database.query(&format!("SELECT * FROM {name}({})", placeholders.join(", ")), params).await
}

/// Calls a function whose first arguments are those of `o3o_insert_entries`.
async fn call_with_insertions(
    database: &Database,
    name: &str,
    insertions: &[(&Subject, Option<&Insertion>)],
    other_params: &[Param<'_>],
) -> Result<Vec<Row>> {
    let scopes = to_array(insertions, |(subject, _)| subject.scope());
    let entries = to_array(insertions, |(_, insertion)| insertion.map(|it| &it.entry));
    let schedules = to_array(insertions, |(_, insertion)| to_columns(insertion.and_then(|it| it.schedule)));
    let params: [Param<'_>; 10] = [
        (&to_array(insertions, |(subject, _)| subject.as_bytes()), Type::BYTEA_ARRAY),
        (&to_array(&scopes, Namespace::as_bytes), Type::BYTEA_ARRAY),
        (&to_array(&entries, |entry| entry.map(|it| &it.fingerprint[..])), Type::BYTEA_ARRAY),
        (&to_array(&entries, |entry| entry.map(|it| it.sort_key.0)), Type::INT8_ARRAY),
        (&to_array(&entries, |entry| entry.map(|it| it.received_at.as_millisecond())), Type::INT8_ARRAY),
        (&to_array(&entries, |entry| entry.and_then(|it| it.route)), Type::INT8_ARRAY),
        (&to_array(&entries, |entry| entry.map(|it| &it.payload[..])), Type::BYTEA_ARRAY),
        (&to_array(&entries, |entry| entry.map(|it| &it.metadata[..])), Type::BYTEA_ARRAY),
        (&to_array(&schedules, |(queue, _)| queue), Type::INT2_ARRAY),
        (&to_array(&schedules, |(_, scheduled_at)| scheduled_at), Type::INT8_ARRAY),
    ];
    call_function(database, name, &[&params, other_params].concat()).await
}

pub(super) async fn insert_entries(database: Database, insertions: Arc<[Insertion]>) -> Result<Vec<()>> {
    let insertions = to_array(&insertions, |insertion| (&insertion.entry.subject, Some(insertion)));
    call_with_insertions(&database, "o3o_insert_entries", &insertions, &[]).await?;
    Ok(vec![(); insertions.len()])
}

pub(super) async fn acquire_leases(
    database: Database,
    requests: Arc<[LeaseRequest]>,
) -> Result<Vec<Option<LeaseGrant>>> {
    let insertions = to_array(&requests, |request| (&request.subject, request.insertion.as_ref()));
    let params: [Param<'_>; 7] = [
        (&to_array(&requests, |it| it.lease.token), Type::INT8_ARRAY),
        (&to_array(&requests, |it| to_milliseconds(it.lease.ttl)), Type::INT8_ARRAY),
        (&to_array(&requests, |it| it.due_by.map(Timestamp::as_millisecond)), Type::INT8_ARRAY),
        (&to_array(&requests, |it| it.waiter.map(|waiter| waiter.priority)), Type::INT8_ARRAY),
        (&to_array(&requests, |it| it.waiter.map(|waiter| to_milliseconds(waiter.ttl))), Type::INT8_ARRAY),
        (&to_array(&requests, |it| to_integer(it.page_limit.count)), Type::INT8_ARRAY),
        (&to_array(&requests, |it| to_integer(it.page_limit.bytes)), Type::INT8_ARRAY),
    ];
    let rows = call_with_insertions(&database, "o3o_acquire_leases", &insertions, &params).await?;
    let grants = match_rows(&rows, requests.len())?.into_iter().zip(&*requests);
    grants.map(|(row, request)| row.map(|row| read_grant(row, request)).transpose()).collect()
}

/// Reads an `o3o_lease_grant`.
fn read_grant(row: &Row, request: &LeaseRequest) -> Result<LeaseGrant> {
    let (schedule, limit) = (to_schedule(column(row, 2)?, column(row, 3)?), request.page_limit);
    let mark = column::<Option<&[u8]>>(row, 4)?.map(to_fingerprint).transpose()?;
    let is_completed = column::<Option<bool>>(row, 6)? == Some(true);
    let interrupted = mark.zip(column(row, 5)?);
    let interrupted =
        interrupted.map(|(fingerprint, token)| InterruptedInvocation { fingerprint, token, is_completed });
    let page = match column::<Option<i64>>(row, 7)?.zip(request.insertion.as_ref()) {
        Some((id, Insertion { entry, .. })) if entry.payload.len() <= limit.bytes => {
            vec![Some(StoredEntry { id: id.unsigned_abs(), entry: entry.clone(), schedule })]
        }
        Some(_) => vec![None],
        None => read_page(row, &request.subject, schedule)?,
    };
    let (row_count, entries) = (page.len(), page.into_iter().map_while(|stored| stored).collect::<Vec<_>>());
    Ok(LeaseGrant {
        state: column::<Option<Vec<u8>>>(row, 1)?.map(Bytes::from),
        has_all_entries: entries.len() == row_count && !limit.is_reached_by(&entries),
        entries,
        interrupted,
        started: mark.filter(|_| interrupted.is_none()),
    })
}

/// An entry whose payload is over the limit is `None`.
fn read_page(row: &Row, subject: &Subject, schedule: Option<Schedule>) -> Result<Vec<Option<StoredEntry>>> {
    let Some(ids) = column::<Option<Vec<i64>>>(row, 8)? else { return Ok(Vec::new()) };
    let keys = column::<Vec<&[u8]>>(row, 9)?.into_iter().zip(column::<Vec<i64>>(row, 10)?);
    let arrivals = column::<Vec<i64>>(row, 11)?.into_iter().zip(column::<Vec<Option<i64>>>(row, 12)?);
    let contents = column::<Vec<Option<Vec<u8>>>>(row, 13)?.into_iter().zip(column::<Vec<Vec<u8>>>(row, 14)?);
    let mut page = Vec::new();
    for ((id, (fingerprint, sort_key)), ((received_at, route), (payload, metadata))) in
        ids.into_iter().zip(keys).zip(arrivals.zip(contents))
    {
        let (fingerprint, sort_key, received_at) =
            (to_fingerprint(fingerprint)?, SortKey(sort_key), to_timestamp(received_at));
        page.push(payload.map(|payload| {
            let (subject, payload, metadata) = (subject.clone(), payload.into(), metadata.into());
            let entry = Entry { subject, fingerprint, received_at, sort_key, route, payload, metadata };
            StoredEntry { id: id.unsigned_abs(), entry, schedule }
        }));
    }
    Ok(page)
}

fn to_fingerprint(bytes: &[u8]) -> Result<Fingerprint> {
    bytes.try_into().map_err(StoreError::backend)
}

pub(super) async fn renew_leases(database: Database, leases: Arc<[(Subject, Lease)]>) -> Result<Vec<bool>> {
    let params: [Param<'_>; 3] = [
        (&to_array(&leases, |(subject, _)| subject.as_bytes()), Type::BYTEA_ARRAY),
        (&to_array(&leases, |(_, lease)| lease.token), Type::INT8_ARRAY),
        (&to_array(&leases, |(_, lease)| to_milliseconds(lease.ttl)), Type::INT8_ARRAY),
    ];
    let rows = call_function(&database, "o3o_renew_leases", &params).await?;
    Ok(to_array(&match_rows(&rows, leases.len())?, Option::is_some))
}

pub(super) async fn commit_changes(database: Database, commits: Arc<[Commit]>) -> Result<Vec<CommitResult>> {
    let indexed = (1i64..).zip(&*commits);
    let removals: Vec<_> =
        indexed.clone().flat_map(|(index, it)| it.removals.iter().map(move |it| (index, it))).collect();
    let updates: Vec<_> = indexed.flat_map(|(index, it)| it.updates.iter().map(move |it| (index, it))).collect();
    let params: [Param<'_>; 17] = [
        (&to_array(&commits, |commit| commit.subject.as_bytes()), Type::BYTEA_ARRAY),
        (&to_array(&commits, |commit| commit.token), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| commit.now.as_millisecond()), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| commit.state.as_deref()), Type::BYTEA_ARRAY),
        (&to_array(&commits, |commit| commit.written_at().as_millisecond()), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| to_columns(commit.schedule).0), Type::INT2_ARRAY),
        (&to_array(&commits, |commit| to_columns(commit.schedule).1), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| commit.next_lease.map(|lease| lease.token)), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| commit.next_lease.map(|lease| to_milliseconds(lease.ttl))), Type::INT8_ARRAY),
        (&to_array(&commits, |commit| commit.start.as_ref().map(|it| &it[..])), Type::BYTEA_ARRAY),
        (&to_array(&commits, |commit| commit.unless_completed), Type::BOOL_ARRAY),
        (&to_array(&removals, |(index, _)| index), Type::INT8_ARRAY),
        (&to_array(&removals, |(_, fingerprint)| &fingerprint[..]), Type::BYTEA_ARRAY),
        (&to_array(&updates, |(index, _)| index), Type::INT8_ARRAY),
        (&to_array(&updates, |(_, update)| &update.fingerprint[..]), Type::BYTEA_ARRAY),
        (&to_array(&updates, |(_, update)| update.sort_key.0), Type::INT8_ARRAY),
        (&to_array(&updates, |(_, update)| &update.metadata[..]), Type::BYTEA_ARRAY),
    ];
    let rows = call_function(&database, "o3o_commit_changes", &params).await?;
    let read_result = |row: Option<&Row>| match row {
        None => Ok(CommitResult::LeaseLost),
        Some(row) if column(row, 1)? => Ok(CommitResult::Completed),
        Some(row) => Ok(CommitResult::Applied { has_waiter: column(row, 2)? }),
    };
    match_rows(&rows, commits.len())?.into_iter().map(read_result).collect()
}

pub(super) async fn prune(database: &Database, namespace: &Namespace, before: Timestamp) -> Result<()> {
    let (range, before) = (namespace.range(), before.as_millisecond());
    let mut next_start = Some(range.start);
    while let Some(start) = next_start.take() {
        let params = [(&start as _, Type::BYTEA), (&range.end as _, Type::BYTEA), (&before as _, Type::INT8)];
        for row in call_function(database, "o3o_prune", &params).await? {
            next_start = column(&row, 0)?;
        }
    }
    Ok(())
}

/// Returns the row of each request. A row's first column is the index of its request, from 1.
fn match_rows(rows: &[Row], request_count: usize) -> Result<Vec<Option<&Row>>> {
    let mut matched = vec![None; request_count];
    for row in rows {
        let index = column::<i64>(row, 0)?;
        let slot = usize::try_from(index).ok().and_then(|index| matched.get_mut(index.checked_sub(1)?));
        let unknown = || StoreError::backend(format!("Postgres returned a row for request {index} of {request_count}"));
        *slot.ok_or_else(unknown)? = Some(row);
    }
    Ok(matched)
}
