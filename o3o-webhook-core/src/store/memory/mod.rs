//! A store that lives and dies with the process.

mod tables;

use std::convert::Infallible;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::contract::Store;
use super::due::{DueQuery, DueSubject};
use super::entry::{Counts, Insertion, PageLimit, ScanQuery, StoredEntry};
use super::error::StoreError;
use super::lease::{Commit, CommitResult, Lease, LeaseGrant, LeaseRequest};
use super::subject::{Namespace, Subject};
use crate::order::fingerprint::Fingerprint;
use crate::order::sort_key::{EntryRange, SortKey};
use tables::Tables;

type Result<T> = std::result::Result<T, StoreError>;

/// Keeps everything in memory: for tests, and for applications that can afford to forget on restart.
///
/// When it is full, new subjects and entries get a 503. Nothing is evicted to make room.
pub struct MemoryStore(Mutex<Tables>);

impl MemoryStore {
    /// A store of up to about 256 MiB, which is half a million documents.
    pub fn new() -> Self {
        Self::with_capacity(256 << 20)
    }

    /// A store of up to about `bytes`.
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Mutex::new(Tables::new(bytes)))
    }

    /// Does what a database does with a completion token, for a test store that wraps this one and
    /// [supports completions](Store::supports_completions). Returns whether the token was valid.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn complete(&self, token: &str) -> bool {
        let parsed = token.split_once('_').and_then(|(id, token)| Some((id.parse().ok()?, token.parse().ok()?)));
        parsed.is_some_and(|(id, token)| self.0.lock().complete_invocation(id, token))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn insert_entry(&self, insertion: Insertion) -> Result<()> {
        self.0.lock().insert_entry(insertion)
    }

    async fn acquire_lease(&self, request: LeaseRequest) -> Result<Option<LeaseGrant>> {
        self.0.lock().acquire_lease(request)
    }

    async fn renew_lease(&self, subject: Subject, lease: Lease) -> Result<bool> {
        Ok(self.0.lock().renew_lease(&subject, lease))
    }

    async fn commit(&self, commit: Commit) -> Result<CommitResult> {
        Ok(self.0.lock().commit(commit))
    }

    async fn get_state(&self, subject: Subject) -> Result<Option<Bytes>> {
        Ok(self.0.lock().get_state(&subject))
    }

    async fn get_entry(&self, subject: Subject, fingerprint: Fingerprint) -> Result<Option<StoredEntry>> {
        Ok(self.0.lock().get_entry(&subject, &fingerprint))
    }

    async fn list_entries(&self, subject: Subject, range: EntryRange, limit: PageLimit) -> Result<Vec<StoredEntry>> {
        Ok(self.0.lock().list_entries(&subject, range, limit))
    }

    async fn scan_entries(&self, query: ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>> {
        let tables = self.0.lock();
        let entries = tables.scan_entries(&query.namespace, query.after_id);
        let matching = entries.filter(|stored| stored.entry.sort_key >= query.min_sort_key);
        let Ok(page) = limit.take_page(matching.map(Ok::<_, Infallible>));
        Ok(page)
    }

    async fn list_due(&self, query: DueQuery) -> Result<Vec<DueSubject>> {
        Ok(self.0.lock().list_due(&query))
    }

    async fn list_subjects(&self, start: Subject, limit: usize) -> Result<Vec<Subject>> {
        Ok(self.0.lock().list_subjects(&start, limit))
    }

    async fn count_entries(&self, namespace: Namespace, now: Timestamp) -> Result<Counts> {
        let mut counts = Counts::default();
        for StoredEntry { entry, schedule, .. } in self.0.lock().scan_entries(&namespace, 0) {
            if entry.sort_key == SortKey::DEAD {
                counts.dead += 1;
                continue;
            }
            let is_later = schedule.is_some_and(|schedule| schedule.scheduled_at > now);
            *(if is_later { &mut counts.retrying } else { &mut counts.ready }) += 1;
            counts.oldest.get_or_insert(entry.received_at);
        }
        Ok(counts)
    }

    async fn prune(&self, namespace: Namespace, before: Timestamp) -> Result<()> {
        self.0.lock().prune(&namespace, before);
        Ok(())
    }

    fn supports_completions(&self) -> bool {
        false
    }
}
