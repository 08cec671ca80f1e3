//! The statements that change the file, prepared once.

use std::ops::Range;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension, Result, Row, Statement, params};

use super::lockout::{GIVE_WAY, Lockout, RETRY};
use super::reads::{ENTRY_COLUMNS, GET_STATE, format_is_unexpired, read_bytes, read_entry};
use crate::base::clock::Clock;
use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::Schedule;
use crate::order::sort_key::SortKey;
use crate::store::entry::{Entry, Insertion, StoredEntry};
use crate::store::lease::{Commit, CommitResult, InterruptedInvocation, Lease, LeaseGrant, LeaseRequest};
use crate::store::sql::{to_columns, to_integer, to_schedule};
use crate::store::subject::Subject;

const PRUNE_SLICE: i64 = 2000;

macro_rules! statements {
    ($($name:ident: $sql:expr,)*) => {
        pub(super) struct Writes<'c> {
            connection: &'c Connection,
            clock: Arc<dyn Clock>,
            /// The clock's time, read once the write lock is held.
            now: i64,
            lockout: Lockout,
            $($name: Statement<'c>,)*
        }

        impl<'c> Writes<'c> {
            pub(super) fn prepare(connection: &'c Connection, clock: Arc<dyn Clock>) -> Result<Self> {
                Ok(Self { connection, clock, now: 0, lockout: Lockout::default(), $($name: connection.prepare(&$sql)?,)* })
            }
        }
    };
}

// `OR FAIL` spares SQLite a statement journal. Any error rolls back the whole group regardless.
statements! {
    begin: "BEGIN IMMEDIATE",
    end: "COMMIT",
    data_version: "PRAGMA data_version",
    get_subject: format!(
        "SELECT id, queue, scheduled_at, token, started, completed, leased_until, {}, CASE WHEN {} THEN waiter_priority END
            FROM o3o_subjects WHERE subject = ?1",
        format_is_unexpired("leased_until", "?2"),
        format_is_unexpired("waiter_until", "?2")
    ),
    insert_subject: "INSERT OR FAIL INTO o3o_subjects (subject, scope, queue, scheduled_at, token, leased_until, started)
        VALUES (?, ?, ?, ?, ?, ?, ?)",
    grant_lease: "UPDATE OR FAIL o3o_subjects SET token = ?2, leased_until = ?3, started = ?4, waiter_until = 0 WHERE id = ?1",
    replace_lease: "UPDATE OR FAIL o3o_subjects SET token = ?2, leased_until = ?3, started = ?4, completed = 0 WHERE id = ?1",
    renew_lease: "UPDATE OR FAIL o3o_subjects SET leased_until = ?3 WHERE subject = ?1 AND token = ?2",
    set_waiter: "UPDATE OR FAIL o3o_subjects SET waiter_priority = ?2, waiter_until = ?3 WHERE id = ?1",
    set_schedule: "UPDATE OR FAIL o3o_subjects SET queue = ?2, scheduled_at = ?3 WHERE id = ?1",
    count_duplicate: "UPDATE OR FAIL o3o_subjects SET duplicate_count = duplicate_count + 1 WHERE id = ?",
    delete_subject: "DELETE FROM o3o_subjects WHERE id = ?",
    get_state: GET_STATE,
    set_state: "INSERT OR FAIL INTO o3o_state VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET state = ?2, written_at = ?3",
    insert_entry: "INSERT OR IGNORE INTO o3o_inbox (owner, subject, digest, due, received_at, route, payload, metadata)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    update_entry: "UPDATE OR FAIL o3o_inbox SET due = ?3, metadata = ?4 WHERE owner = ?1 AND digest = ?2",
    delete_entry: "DELETE FROM o3o_inbox WHERE owner = ? AND digest = ?",
    list_entries: format!(
        "SELECT {ENTRY_COLUMNS}, CASE WHEN length(payload) <= ?2 THEN payload END FROM o3o_inbox AS entry
            WHERE owner = ?1 ORDER BY due, id"
    ),
    get_first_sort_key: "SELECT min(due) FROM o3o_inbox WHERE owner = ?",
}

/// A row of `o3o_subjects`.
struct SubjectRow {
    id: i64,
    schedule: Option<Schedule>,
    token: Option<i64>,
    started: Option<Fingerprint>,
    is_completed: bool,
    leased_until: i64,
    is_leased: bool,
    waiter_priority: Option<i64>,
}

impl Writes<'_> {
    /// With `gives_way`, other processes' renewals go first after what may have been a long lock.
    pub(super) fn begin(&mut self, gives_way: bool) -> Result<()> {
        let (asked, now) = (Instant::now(), self.clock.now().as_millisecond());
        self.lockout.note_asked(now);
        self.begin.execute([])?;
        if gives_way && asked.elapsed() >= RETRY && self.lockout.may_be_long(now) {
            self.end()?;
            sleep(GIVE_WAY);
            self.begin.execute([])?;
        }
        self.now = self.clock.now().as_millisecond();
        self.lockout.note_held(self.now);
        Ok(())
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.end.execute([]).map(drop)
    }

    pub(super) fn data_version(&mut self) -> Result<i64> {
        self.data_version.query_row([], |row| row.get(0))
    }

    pub(super) fn insert_entry(&mut self, insertion: &Insertion) -> Result<()> {
        let subject = &insertion.entry.subject;
        let Some(mut row) = self.get_subject(subject)? else {
            let owner = self.insert_subject(subject, insertion.schedule, None, None)?;
            return self.insert_entry_row(owner, &insertion.entry).map(drop);
        };
        self.apply_insertion(&mut row, insertion)
    }

    pub(super) fn acquire_lease(&mut self, request: &LeaseRequest) -> Result<Option<LeaseGrant>> {
        let (subject, lease, limit) = (&request.subject, request.lease, request.page_limit);
        let mut grant = LeaseGrant::default();
        let mut is_page_cut = false;
        match self.get_subject(subject)? {
            None if !request.accepts_schedule(None) => return Ok(None),
            // The subject has no entry, so nothing needs to be read back.
            None => {
                let (entry, schedule) = request.insertion.as_ref().map(|it| (&it.entry, it.schedule)).unzip();
                grant.started = entry.filter(|entry| entry.sort_key == SortKey::NEW).map(|entry| entry.fingerprint);
                let owner = self.insert_subject(subject, schedule.flatten(), Some(lease), grant.started)?;
                if let Some(entry) = entry {
                    self.insert_entry_row(owner, entry)?;
                    let id = self.connection.last_insert_rowid().unsigned_abs();
                    is_page_cut = entry.payload.len() > limit.bytes;
                    grant.entries.extend((!is_page_cut).then(|| StoredEntry {
                        id,
                        entry: entry.clone(),
                        schedule: schedule.flatten(),
                    }));
                }
            }
            Some(mut row) => {
                request.insertion.as_ref().map(|insertion| self.apply_insertion(&mut row, insertion)).transpose()?;
                if row.waiter_priority.is_some_and(|it| request.yields_to(it))
                    || !request.accepts_schedule(row.schedule)
                {
                    return Ok(None);
                }
                if row.is_leased
                    || (row.token.is_some() && row.leased_until > self.lockout.spares_after(self.now, lease.ttl))
                {
                    if let Some(waiter) = request.waiter {
                        self.set_waiter.execute([row.id, waiter.priority, self.get_expiry(waiter.ttl)])?;
                    }
                    return Ok(None);
                }
                let is_completed = row.is_completed;
                grant.interrupted = row.started.zip(row.token).map(|(fingerprint, token)| InterruptedInvocation {
                    fingerprint,
                    token,
                    is_completed,
                });
                let mut first = None;
                let read_row = |it: &Row<'_>| {
                    first = first.or(Some((it.get::<_, Fingerprint>(1)?, SortKey(it.get(2)?))));
                    is_page_cut = it.get_ref(6)? == ValueRef::Null;
                    (!is_page_cut).then(|| read_entry(it, subject.clone(), row.schedule)).transpose()
                };
                let rows = self.list_entries.query_map([row.id, to_integer(limit.bytes)], read_row)?;
                grant.entries = limit.take_page(rows.map_while(Result::transpose))?;
                grant.started = first.filter(|it| it.1 == SortKey::NEW && grant.interrupted.is_none()).map(|it| it.0);
                let mark = grant.started.or(grant.interrupted.map(|it| it.fingerprint));
                self.grant_lease.execute(params![row.id, lease.token, self.get_expiry(lease.ttl), to_blob(&mark)])?;
            }
        }
        grant.has_all_entries = !is_page_cut && !limit.is_reached_by(&grant.entries);
        grant.state = self.get_state.query_row([subject.as_bytes()], |row| read_bytes(row, 0)).optional()?;
        Ok(Some(grant))
    }

    pub(super) fn renew_lease(&mut self, subject: &Subject, lease: Lease) -> Result<bool> {
        Ok(self.renew_lease.execute(params![subject.as_bytes(), lease.token, self.get_expiry(lease.ttl)])? > 0)
    }

    pub(super) fn commit(&mut self, commit: &Commit) -> Result<CommitResult> {
        let Some(mut row) = self.get_subject(&commit.subject)? else { return Ok(CommitResult::LeaseLost) };
        let applied = CommitResult::Applied { has_waiter: row.waiter_priority.is_some() };
        if row.token != Some(commit.token) {
            let is_repeat = commit.next_lease.is_some_and(|next| row.token == Some(next.token));
            return Ok(if is_repeat { applied } else { CommitResult::LeaseLost });
        }
        if commit.unless_completed && row.is_completed {
            return Ok(CommitResult::Completed);
        }
        if let Some(state) = &commit.state {
            self.set_state.execute(params![
                commit.subject.as_bytes(),
                &state[..],
                commit.written_at().as_millisecond()
            ])?;
        }
        for it in &commit.updates {
            self.update_entry.execute(params![row.id, &it.fingerprint[..], it.sort_key.0, &it.metadata[..]])?;
        }
        for fingerprint in &commit.removals {
            self.delete_entry.execute(params![row.id, &fingerprint[..]])?;
        }
        let first_sort_key: Option<i64> = self.get_first_sort_key.query_row([row.id], |row| row.get(0))?;
        let schedule = commit.resolve_schedule(row.schedule, first_sort_key == Some(SortKey::NEW.0));
        if first_sort_key.is_none()
            && schedule.is_none()
            && commit.next_lease.is_none()
            && row.waiter_priority.is_none()
        {
            self.delete_subject.execute([row.id])?;
        } else {
            let (token, leased_until) = self.to_lease_columns(commit.next_lease);
            self.replace_lease.execute(params![row.id, token, leased_until, to_blob(&commit.start)])?;
            self.set_schedule(&mut row, schedule)?;
        }
        Ok(applied)
    }

    /// Prunes the start of `range`, and returns the remainder.
    pub(super) fn prune_slice(&mut self, range: &Range<Vec<u8>>, before: Timestamp) -> Result<Option<Range<Vec<u8>>>> {
        let next = "SELECT subject FROM o3o_state WHERE subject >= ?1 AND subject < ?2
            UNION ALL SELECT subject FROM o3o_subjects WHERE subject >= ?1 AND subject < ?2 ORDER BY 1 LIMIT 1 OFFSET ?3";
        let next = self.connection.query_row(next, params![range.start, range.end, PRUNE_SLICE], |row| row.get(0));
        let next: Option<Vec<u8>> = next.optional()?;
        let end = next.as_ref().unwrap_or(&range.end);
        // The rows of holders and waiters that crashed.
        self.connection.execute(
            "DELETE FROM o3o_subjects AS expired WHERE subject >= ? AND subject < ? AND leased_until <= ?
                AND scheduled_at IS NULL AND NOT EXISTS (SELECT 1 FROM o3o_inbox WHERE owner = expired.id)",
            params![range.start, end, self.now.min(self.lockout.spares_after(self.now, Lease::MAX_TTL))],
        )?;
        self.connection.execute(
            "DELETE FROM o3o_state AS idle WHERE subject >= ? AND subject < ? AND written_at < ?
                AND NOT EXISTS (SELECT 1 FROM o3o_subjects WHERE subject = idle.subject)",
            params![range.start, end, before.as_millisecond()],
        )?;
        Ok(next.map(|next| next..range.end.clone()))
    }

    fn get_subject(&mut self, subject: &Subject) -> Result<Option<SubjectRow>> {
        let read_row = |row: &Row<'_>| {
            let (id, queue, scheduled_at, token, started, is_completed, leased_until, is_leased, waiter_priority) =
                row.try_into()?;
            let schedule = to_schedule(queue, scheduled_at);
            Ok(SubjectRow { id, schedule, token, started, is_completed, leased_until, is_leased, waiter_priority })
        };
        self.get_subject.query_row(params![subject.as_bytes(), self.now], read_row).optional()
    }

    /// Returns the row's id.
    fn insert_subject(
        &mut self,
        subject: &Subject,
        schedule: Option<Schedule>,
        lease: Option<Lease>,
        started: Option<Fingerprint>,
    ) -> Result<i64> {
        let (scope, (queue, scheduled_at), (token, until)) =
            (subject.scope(), to_columns(schedule), self.to_lease_columns(lease));
        self.insert_subject.insert(params![
            subject.as_bytes(),
            scope.as_bytes(),
            queue,
            scheduled_at,
            token,
            until,
            to_blob(&started)
        ])
    }

    fn apply_insertion(&mut self, row: &mut SubjectRow, insertion: &Insertion) -> Result<()> {
        if self.insert_entry_row(row.id, &insertion.entry)? {
            return self.set_schedule(row, Schedule::merge(row.schedule, insertion.schedule));
        }
        // The stored copy may not be synced yet, and SQLite syncs only a transaction that changes a page.
        self.count_duplicate.execute([row.id]).map(drop)
    }

    /// Returns `false` for a duplicate.
    fn insert_entry_row(&mut self, owner: i64, entry: &Entry) -> Result<bool> {
        let Entry { subject, fingerprint, received_at, sort_key, route, payload, metadata } = entry;
        let (subject, received_at) = (subject.as_bytes(), received_at.as_millisecond());
        let values =
            params![owner, subject, &fingerprint[..], sort_key.0, received_at, route, &payload[..], &metadata[..]];
        Ok(self.insert_entry.execute(values)? > 0)
    }

    fn set_schedule(&mut self, row: &mut SubjectRow, schedule: Option<Schedule>) -> Result<()> {
        if std::mem::replace(&mut row.schedule, schedule) != schedule {
            let (queue, scheduled_at) = to_columns(schedule);
            self.set_schedule.execute(params![row.id, queue, scheduled_at])?;
        }
        Ok(())
    }

    fn get_expiry(&self, ttl: Duration) -> i64 {
        self.now.saturating_add(to_integer(ttl.as_millis()))
    }

    fn to_lease_columns(&self, lease: Option<Lease>) -> (Option<i64>, i64) {
        lease.map_or((None, 0), |lease| (Some(lease.token), self.get_expiry(lease.ttl)))
    }
}

fn to_blob(fingerprint: &Option<Fingerprint>) -> Option<&[u8]> {
    fingerprint.as_ref().map(|fingerprint| &fingerprint[..])
}
