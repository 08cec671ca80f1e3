//! Short forms of the store's operations, inside a namespace of the case's own.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use jiff::Timestamp;

use crate::store::{Commit, CommitResult, DueQuery, Entry, EntryUpdate, Insertion, Lease, LeaseGrant, LeaseRequest};
use crate::store::{
    Namespace, PageLimit, Queue, ScanQuery, Schedule, SortKey, Store, StoreError, StoredEntry, Subject,
};

pub(super) type CaseResult = Result<(), Box<dyn Error + Send + Sync>>;
pub(super) type Complete = Arc<dyn Fn(String) -> BoxFuture<'static, bool> + Send + Sync>;

/// Longer than any case takes, so that a lease with this TTL never expires by accident.
pub(super) const CASE_TIMEOUT: Duration = Duration::from_mins(1);
pub(super) const SHORT_TTL: Duration = Duration::from_millis(200);
pub(super) const NO_LIMIT: PageLimit = PageLimit { count: 1000, bytes: 1 << 30 };
pub(super) const APPLIED: CommitResult = CommitResult::Applied { has_waiter: false };

/// Times far from the present, which exposes a store that reads its own clock for them.
pub(super) fn to_time(second: i64) -> Timestamp {
    Timestamp::constant(1_000_000_000 + second, 0)
}

pub(super) fn to_schedule(queue: Queue, second: i64) -> Option<Schedule> {
    Some(Schedule { queue, scheduled_at: to_time(second) })
}

pub(super) fn create_lease(ttl: Duration) -> Lease {
    Lease { token: fastrand::i64(1..), ttl }
}

/// A new entry that is due at second 0. Its fingerprint and payload are made of `tag`.
pub(super) fn create_insertion(subject: &Subject, tag: u8) -> Insertion {
    let (subject, payload, metadata) = (subject.clone(), vec![tag, 0, 0xFF].into(), Bytes::new());
    let entry = Entry {
        subject,
        fingerprint: [tag; 16],
        received_at: to_time(0),
        sort_key: SortKey::NEW,
        route: None,
        payload,
        metadata,
    };
    Insertion { entry, schedule: to_schedule(Queue::New, 0) }
}

pub(super) fn create_dead_letter(subject: &Subject, tag: u8) -> Insertion {
    Insertion { entry: Entry { sort_key: SortKey::DEAD, ..create_insertion(subject, tag).entry }, schedule: None }
}

pub(super) fn create_update(tag: u8, sort_key: SortKey) -> EntryUpdate {
    EntryUpdate { fingerprint: [tag; 16], sort_key, metadata: vec![tag, 1].into() }
}

pub(super) fn create_request(subject: &Subject, lease: Lease) -> LeaseRequest {
    LeaseRequest::new(subject.clone(), lease, NO_LIMIT)
}

pub(super) fn create_release(subject: &Subject, lease: Lease) -> Commit {
    Commit::new(subject.clone(), lease.token, to_time(0))
}

pub(super) fn list_tags(entries: &[StoredEntry]) -> Vec<u8> {
    entries.iter().map(|stored| stored.entry.fingerprint[0]).collect()
}

#[derive(Clone)]
pub(super) struct Fixture {
    handles: Arc<[Arc<dyn Store>]>,
    call_count: Arc<AtomicUsize>,
    pub(super) complete: Complete,
    pub(super) name: String,
    pub(super) namespace: Namespace,
}

impl Fixture {
    pub(super) fn new(handles: Vec<Arc<dyn Store>>, complete: Complete) -> Self {
        let name = format!("suite-{:x}", fastrand::u64(..));
        Self { handles: handles.into(), call_count: Arc::default(), complete, namespace: Namespace::new(&name), name }
    }

    pub(super) fn with_name(&self, name: String) -> Self {
        Self { namespace: Namespace::new(&name), name, ..self.clone() }
    }

    /// Each call returns another handle, as if for another process.
    pub(super) fn get_store(&self) -> &dyn Store {
        &*self.handles[self.call_count.fetch_add(1, Relaxed) % self.handles.len()]
    }

    pub(super) async fn insert_entries(
        &self,
        subject: &Subject,
        tags: impl IntoIterator<Item = u8>,
    ) -> Result<(), StoreError> {
        for tag in tags {
            self.get_store().insert_entry(create_insertion(subject, tag)).await?;
        }
        Ok(())
    }

    pub(super) async fn is_granted(&self, request: LeaseRequest) -> Result<bool, StoreError> {
        Ok(self.get_store().acquire_lease(request).await?.is_some())
    }

    pub(super) async fn require_grant(&self, request: LeaseRequest) -> Result<LeaseGrant, StoreError> {
        self.get_store()
            .acquire_lease(request)
            .await?
            .ok_or_else(|| StoreError::backend("a free subject was not leased"))
    }

    /// Leases the subject, commits the change and releases it. Returns the grant.
    pub(super) async fn commit_change(
        &self,
        subject: &Subject,
        edit: impl FnOnce(&mut Commit),
    ) -> Result<LeaseGrant, StoreError> {
        let lease = create_lease(CASE_TIMEOUT);
        let (grant, mut commit) =
            (self.require_grant(create_request(subject, lease)).await?, create_release(subject, lease));
        edit(&mut commit);
        let result = self.get_store().commit(commit).await?;
        (result == APPLIED)
            .then_some(grant)
            .ok_or_else(|| StoreError::backend(format!("the holder's commit returned {result:?}")))
    }

    /// Matches the subjects of `queue` that are due by `second`.
    pub(super) fn create_due_query(&self, queue: Queue, second: i64) -> DueQuery {
        let (namespace, scheduled) = (self.namespace.clone(), Timestamp::MIN..=to_time(second));
        DueQuery { namespace, after_scope: None, queue, scheduled, routes: None, limit: 1000, limit_per_scope: 1000 }
    }

    /// Returns the last byte of each subject, as text.
    pub(super) async fn list_due(&self, query: DueQuery) -> Result<String, StoreError> {
        let rows = self.get_store().list_due(query).await?;
        Ok(rows.iter().filter_map(|row| row.subject.as_bytes().last().copied().map(char::from)).collect())
    }

    pub(super) async fn scan_entries(&self) -> Result<Vec<StoredEntry>, StoreError> {
        let query = ScanQuery { namespace: self.namespace.clone(), after_id: 0, min_sort_key: SortKey::NEW };
        self.get_store().scan_entries(query, NO_LIMIT).await
    }
}
