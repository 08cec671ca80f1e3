//! The operations of a store.

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;

use super::due::{DueQuery, DueSubject};
use super::entry::{Counts, Insertion, PageLimit, ScanQuery, StoredEntry};
use super::error::StoreError;
use super::lease::{Commit, CommitResult, Lease, LeaseGrant, LeaseRequest};
use super::subject::{Namespace, Subject};
use crate::order::fingerprint::Fingerprint;
use crate::order::sort_key::EntryRange;

type Result<T> = std::result::Result<T, StoreError>;

/// Durable storage for a receiver. Each operation is atomic, also against other processes.
#[async_trait]
pub trait Store: Debug + Send + Sync + 'static {
    /// Applies an [`Insertion`], and returns once the entry, or the stored copy of it, is durable.
    async fn insert_entry(&self, insertion: Insertion) -> Result<()>;

    /// Grants the lease if the request's conditions hold, without waiting for the current holder.
    async fn acquire_lease(&self, request: LeaseRequest) -> Result<Option<LeaseGrant>>;

    /// Extends a lease to `lease.ttl` from now. Returns whether the subject's lease still has `lease.token`.
    ///
    /// Here and in `commit`, an expired lease is valid until it is taken over or pruned.
    async fn renew_lease(&self, subject: Subject, lease: Lease) -> Result<bool>;

    /// Applies a change. One that [must sync](Commit::must_sync) returns only once it is durable.
    async fn commit(&self, commit: Commit) -> Result<CommitResult>;

    /// Returns a subject's last committed state, even while it is leased.
    async fn get_state(&self, subject: Subject) -> Result<Option<Bytes>>;

    /// Returns a subject's entry with this fingerprint.
    async fn get_entry(&self, subject: Subject, fingerprint: Fingerprint) -> Result<Option<StoredEntry>>;

    /// Returns the first page of a subject's entries in `range`.
    async fn list_entries(&self, subject: Subject, range: EntryRange, limit: PageLimit) -> Result<Vec<StoredEntry>>;

    /// Returns the first page of a namespace's matching entries, by ascending id.
    async fn scan_entries(&self, query: ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>>;

    /// Returns the matching subjects that have no unexpired lease and no [`Waiter`](crate::store::Waiter), by
    /// ascending [scope](Subject::scope) and then `scheduled_at`.
    async fn list_due(&self, query: DueQuery) -> Result<Vec<DueSubject>>;

    /// Returns the first `limit` subjects at or after `start`, in any namespace, that have a state or an entry.
    async fn list_subjects(&self, start: Subject, limit: usize) -> Result<Vec<Subject>>;

    /// Counts the entries in the [range](Namespace::range) of `namespace`, as of `now`.
    async fn count_entries(&self, namespace: Namespace, now: Timestamp) -> Result<Counts>;

    /// Deletes the namespace's subjects whose state was last written before `before`, except those with an
    /// entry, a schedule or an unexpired lease.
    async fn prune(&self, namespace: Namespace, before: Timestamp) -> Result<()>;

    /// Completes when another process may have written, so that an idle worker need not wait for its
    /// next poll. By default it never completes.
    async fn wait_for_change(&self) {
        std::future::pending().await
    }

    /// Announces that the process may be about to exit, so that a store can checkpoint its files. Other
    /// operations may follow. Durability must not depend on it.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Whether an application's own transaction can complete a started invocation, once, while its lease has the
    /// same token. The completion token is the entry's id, `_`, and the lease's token.
    fn supports_completions(&self) -> bool;
}

macro_rules! forward_operations {
    ($($name:ident($($parameter:ident: $type:ty),*) -> $output:ty;)*) => {
        /// Lets several receivers share one store, and a store be chosen at run time.
        #[async_trait]
        impl<S: Store + ?Sized> Store for Arc<S> {
            $(async fn $name(&self, $($parameter: $type),*) -> $output {
                S::$name(self, $($parameter),*).await
            })*

            fn supports_completions(&self) -> bool {
                S::supports_completions(self)
            }
        }
    };
}

forward_operations! {
    insert_entry(insertion: Insertion) -> Result<()>;
    acquire_lease(request: LeaseRequest) -> Result<Option<LeaseGrant>>;
    renew_lease(subject: Subject, lease: Lease) -> Result<bool>;
    commit(commit: Commit) -> Result<CommitResult>;
    get_state(subject: Subject) -> Result<Option<Bytes>>;
    get_entry(subject: Subject, fingerprint: Fingerprint) -> Result<Option<StoredEntry>>;
    list_entries(subject: Subject, range: EntryRange, limit: PageLimit) -> Result<Vec<StoredEntry>>;
    scan_entries(query: ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>>;
    list_due(query: DueQuery) -> Result<Vec<DueSubject>>;
    list_subjects(start: Subject, limit: usize) -> Result<Vec<Subject>>;
    count_entries(namespace: Namespace, now: Timestamp) -> Result<Counts>;
    prune(namespace: Namespace, before: Timestamp) -> Result<()>;
    wait_for_change() -> ();
    flush() -> Result<()>;
}
