//! The memory store's rows and indexes.

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map};
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::{Route, Schedule};
use crate::order::sort_key::{Cursor, Direction, EntryRange, SortKey};
use crate::store::due::{DueQuery, DueSubject};
use crate::store::entry::{Entry, Insertion, PageLimit, StoredEntry};
use crate::store::error::StoreError;
use crate::store::lease::{Commit, CommitResult, InterruptedInvocation, Lease, LeaseGrant, LeaseRequest};
use crate::store::subject::{Namespace, Subject};

/// The bytes that a subject or an entry is charged for its indexes, in addition to its own.
const ROW_OVERHEAD: usize = 400;

pub(super) struct Tables {
    rows: HashMap<Subject, Row>,
    inbox: Inbox,
}

#[derive(Default)]
struct Row {
    state: Option<(Bytes, Timestamp)>,
    /// The token and its expiry.
    lease: Option<(i64, Instant)>,
    /// The priority and its expiry.
    waiter: Option<(i64, Instant)>,
    /// The marked entry, and whether its invocation is completed.
    started: Option<(Fingerprint, bool)>,
    ids: BTreeMap<Fingerprint, u64>,
    cursors: BTreeSet<Cursor>,
    schedule: Option<Schedule>,
}

#[derive(Default)]
struct Inbox {
    entries: BTreeMap<u64, Entry>,
    /// For each queue, the scheduled subjects by scope.
    queues: [BTreeMap<Bytes, BTreeSet<(Timestamp, Subject)>>; 2],
    last_id: u64,
    used_bytes: usize,
    capacity: usize,
}

fn get_unexpired(value: Option<(i64, Instant)>) -> Option<i64> {
    value.filter(|&(_, expiry)| expiry > Instant::now()).map(|(value, _)| value)
}

fn with_expiry(value: i64, ttl: Duration) -> (i64, Instant) {
    (value, Instant::now() + ttl)
}

impl Row {
    fn token(&self) -> Option<i64> {
        self.lease.map(|(token, _)| token)
    }

    fn is_free(&self) -> bool {
        get_unexpired(self.lease).is_none() && get_unexpired(self.waiter).is_none()
    }
}

impl Inbox {
    fn reserve_bytes(&mut self, bytes: usize) -> Result<(), StoreError> {
        let used_bytes = Some(self.used_bytes + bytes + ROW_OVERHEAD).filter(|&used| used <= self.capacity);
        self.used_bytes = used_bytes.ok_or(StoreError::Full)?;
        Ok(())
    }

    fn get_entry(&self, row: &Row, id: u64) -> Option<StoredEntry> {
        Some(StoredEntry { id, entry: self.entries.get(&id)?.clone(), schedule: row.schedule })
    }

    fn insert_entry(&mut self, row: &mut Row, Insertion { entry, schedule }: Insertion) -> Result<(), StoreError> {
        if let std::collections::btree_map::Entry::Vacant(vacant) = row.ids.entry(entry.fingerprint) {
            self.reserve_bytes(entry.payload.len())?;
            self.last_id += 1;
            vacant.insert(self.last_id);
            row.cursors.insert(Cursor { sort_key: entry.sort_key, id: self.last_id });
            self.set_schedule(&entry.subject, row, Schedule::merge(row.schedule, schedule));
            self.entries.insert(self.last_id, entry);
        }
        Ok(())
    }

    fn set_schedule(&mut self, subject: &Subject, row: &mut Row, schedule: Option<Schedule>) {
        let scope = subject.scope();
        if let Some(old) = std::mem::replace(&mut row.schedule, schedule)
            && let Some(subjects) = self.queues[old.queue as usize].get_mut(scope.as_bytes())
        {
            subjects.remove(&(old.scheduled_at, subject.clone()));
        }
        if let Some(Schedule { queue, scheduled_at }) = schedule {
            self.queues[queue as usize].entry(scope.into_bytes()).or_default().insert((scheduled_at, subject.clone()));
        }
    }

    fn has_route(&self, row: &Row, routes: &[Route]) -> bool {
        let live = row.cursors.iter().take_while(|cursor| cursor.sort_key != SortKey::DEAD);
        live.filter_map(|cursor| self.entries.get(&cursor.id)?.route).any(|route| routes.binary_search(&route).is_ok())
    }
}

impl Tables {
    pub(super) fn new(capacity: usize) -> Self {
        Self { rows: HashMap::new(), inbox: Inbox { capacity, ..Inbox::default() } }
    }

    /// A new subject is charged here, so that a full store rejects an event before its handler runs.
    fn get_or_insert_row(&mut self, subject: &Subject) -> Result<(&mut Row, &mut Inbox), StoreError> {
        let row = match self.rows.entry(subject.clone()) {
            hash_map::Entry::Occupied(row) => row.into_mut(),
            hash_map::Entry::Vacant(vacant) => {
                self.inbox.reserve_bytes(subject.as_bytes().len())?;
                vacant.insert(Row::default())
            }
        };
        Ok((row, &mut self.inbox))
    }

    pub(super) fn insert_entry(&mut self, insertion: Insertion) -> Result<(), StoreError> {
        let (row, inbox) = self.get_or_insert_row(&insertion.entry.subject)?;
        inbox.insert_entry(row, insertion)
    }

    pub(super) fn acquire_lease(&mut self, mut request: LeaseRequest) -> Result<Option<LeaseGrant>, StoreError> {
        let ((row, inbox), limit) = (self.get_or_insert_row(&request.subject)?, request.page_limit);
        request.insertion.take().map(|insertion| inbox.insert_entry(row, insertion)).transpose()?;
        let must_yield = get_unexpired(row.waiter).is_some_and(|priority| request.yields_to(priority));
        if must_yield || !request.accepts_schedule(row.schedule) {
            return Ok(None);
        }
        if get_unexpired(row.lease).is_some() {
            row.waiter = request.waiter.map(|waiter| with_expiry(waiter.priority, waiter.ttl));
            return Ok(None);
        }
        let interrupted = row.started.zip(row.token());
        let interrupted = interrupted.map(|((fingerprint, is_completed), token)| InterruptedInvocation {
            fingerprint,
            token,
            is_completed,
        });
        let first_new = row.cursors.first().filter(|first| first.sort_key == SortKey::NEW && interrupted.is_none());
        let started = first_new.and_then(|first| inbox.entries.get(&first.id)).map(|entry| entry.fingerprint);
        row.started = row.started.or(started.map(|fingerprint| (fingerprint, false)));
        (row.lease, row.waiter) = (Some(with_expiry(request.lease.token, request.lease.ttl)), None);

        let entries = row.cursors.iter().filter_map(|cursor| inbox.get_entry(row, cursor.id));
        let entries = entries.take_while(|stored| stored.entry.payload.len() <= limit.bytes);
        let Ok(entries) = limit.take_page(entries.map(Ok::<_, Infallible>));
        let has_all_entries = entries.len() == row.cursors.len() && !limit.is_reached_by(&entries);
        let state = row.state.as_ref().map(|(state, _)| state.clone());
        Ok(Some(LeaseGrant { state, entries, has_all_entries, interrupted, started }))
    }

    pub(super) fn renew_lease(&mut self, subject: &Subject, lease: Lease) -> bool {
        let row = self.rows.get_mut(subject).filter(|row| row.token() == Some(lease.token));
        row.map(|row| row.lease = Some(with_expiry(lease.token, lease.ttl))).is_some()
    }

    pub(super) fn commit(&mut self, mut commit: Commit) -> CommitResult {
        let (Some(row), inbox) = (self.rows.get_mut(&commit.subject), &mut self.inbox) else {
            return CommitResult::LeaseLost;
        };
        let applied = CommitResult::Applied { has_waiter: get_unexpired(row.waiter).is_some() };
        if row.token() != Some(commit.token) {
            let is_repeat = commit.next_lease.is_some_and(|next| row.token() == Some(next.token));
            return if is_repeat { applied } else { CommitResult::LeaseLost };
        }
        if commit.unless_completed && matches!(row.started, Some((_, true))) {
            return CommitResult::Completed;
        }
        for update in commit.updates.drain(..) {
            if let Some(&id) = row.ids.get(&update.fingerprint)
                && let Some(entry) = inbox.entries.get_mut(&id)
            {
                row.cursors.remove(&Cursor { sort_key: entry.sort_key, id });
                row.cursors.insert(Cursor { sort_key: update.sort_key, id });
                (entry.sort_key, entry.metadata) = (update.sort_key, update.metadata);
            }
        }
        for fingerprint in &commit.removals {
            if let Some(id) = row.ids.remove(fingerprint)
                && let Some(entry) = inbox.entries.remove(&id)
            {
                row.cursors.remove(&Cursor { sort_key: entry.sort_key, id });
                inbox.used_bytes -= entry.payload.len() + ROW_OVERHEAD;
            }
        }
        if row.ids.is_empty() {
            // An emptied tree keeps its root node, which most subjects would retain until they are pruned.
            (row.ids, row.cursors) = Default::default();
        }
        if let Some(state) = commit.state.take() {
            row.state = Some((state, commit.written_at()));
        }
        row.lease = commit.next_lease.map(|lease| with_expiry(lease.token, lease.ttl));
        row.started = commit.start.map(|fingerprint| (fingerprint, false));
        let has_new_entry = row.cursors.first().is_some_and(|first| first.sort_key == SortKey::NEW);
        inbox.set_schedule(&commit.subject, row, commit.resolve_schedule(row.schedule, has_new_entry));
        applied
    }

    #[cfg(feature = "testing")]
    pub(super) fn complete_invocation(&mut self, id: u64, token: i64) -> bool {
        let Some(Entry { subject, fingerprint, .. }) = self.inbox.entries.get(&id) else { return false };
        let row = self.rows.get_mut(subject).filter(|row| row.token() == Some(token));
        let row = row.filter(|row| row.started == Some((*fingerprint, false)));
        row.map(|row| row.started = Some((*fingerprint, true))).is_some()
    }

    pub(super) fn prune(&mut self, namespace: &Namespace, before: Timestamp) {
        let is_prunable = |subject: &Subject, row: &mut Row| {
            let is_idle = row.ids.is_empty() && row.schedule.is_none() && get_unexpired(row.lease).is_none();
            is_idle && row.state.as_ref().is_none_or(|(_, at)| *at < before) && subject.namespace() == *namespace
        };
        for (subject, _) in self.rows.extract_if(is_prunable) {
            self.inbox.used_bytes -= subject.as_bytes().len() + ROW_OVERHEAD;
        }
        self.inbox.queues.iter_mut().for_each(|scopes| scopes.retain(|_, subjects| !subjects.is_empty()));
    }

    pub(super) fn get_state(&self, subject: &Subject) -> Option<Bytes> {
        Some(self.rows.get(subject)?.state.as_ref()?.0.clone())
    }

    pub(super) fn get_entry(&self, subject: &Subject, fingerprint: &Fingerprint) -> Option<StoredEntry> {
        let row = self.rows.get(subject)?;
        self.inbox.get_entry(row, *row.ids.get(fingerprint)?)
    }

    pub(super) fn list_entries(&self, subject: &Subject, range: EntryRange, limit: PageLimit) -> Vec<StoredEntry> {
        let Some(row) = self.rows.get(subject) else { return Vec::new() };
        let entries = row.cursors.range(range.cursors).filter_map(|cursor| self.inbox.get_entry(row, cursor.id));
        let Ok(page) = match range.direction {
            Direction::Ascending => limit.take_page(entries.map(Ok::<_, Infallible>)),
            Direction::Descending => limit.take_page(entries.rev().map(Ok)),
        };
        page
    }

    pub(super) fn scan_entries(&self, namespace: &Namespace, after_id: u64) -> impl Iterator<Item = StoredEntry> {
        let entries = self.inbox.entries.range(after_id.saturating_add(1)..);
        let entries = entries.filter(|(_, entry)| entry.subject.as_bytes().starts_with(namespace.as_bytes()));
        entries.filter_map(|(&id, entry)| self.inbox.get_entry(self.rows.get(&entry.subject)?, id))
    }

    pub(super) fn list_due(&self, query: &DueQuery) -> Vec<DueSubject> {
        let (scopes, start) = (query.scope_range(), (*query.scheduled.start(), Subject::from_bytes("")));
        let is_match =
            |row: &Row| row.is_free() && query.routes.as_ref().is_none_or(|it| self.inbox.has_route(row, it));
        let scopes = self.inbox.queues[query.queue as usize].range(Bytes::from(scopes.start)..Bytes::from(scopes.end));
        let due = scopes.flat_map(|(_, subjects)| {
            let due = subjects.range(&start..).take_while(|(at, _)| at <= query.scheduled.end());
            due.filter(|(_, subject)| self.rows.get(subject).is_some_and(is_match)).take(query.limit_per_scope)
        });
        due.take(query.limit).map(|(at, subject)| DueSubject { subject: subject.clone(), scheduled_at: *at }).collect()
    }

    pub(super) fn list_subjects(&self, start: &Subject, limit: usize) -> Vec<Subject> {
        let rows =
            self.rows.iter().filter(|(subject, row)| *subject >= start && (row.state.is_some() || !row.ids.is_empty()));
        let mut subjects: Vec<_> = rows.map(|(subject, _)| subject).collect();
        if limit < subjects.len() {
            subjects.select_nth_unstable(limit);
            subjects.truncate(limit);
        }
        subjects.sort_unstable();
        subjects.into_iter().cloned().collect()
    }
}
