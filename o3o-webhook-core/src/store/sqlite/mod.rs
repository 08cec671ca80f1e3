//! The embedded, durable store.

mod error;
mod files;
mod job;
mod lockout;
mod open;
mod reads;
mod session;
mod watch;
mod writer;
mod writes;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use rusqlite::Connection;

use super::contract::Store;
use super::due::{DueQuery, DueSubject};
use super::entry::{Counts, Insertion, PageLimit, ScanQuery, StoredEntry};
use super::error::StoreError;
use super::lease::{Commit, CommitResult, Lease, LeaseGrant, LeaseRequest};
use super::subject::{Namespace, Subject};
use crate::base::clock::{Clock, SystemClock};
use crate::order::fingerprint::Fingerprint;
use crate::order::sort_key::EntryRange;
use error::{explain_corruption, to_store_error};
use job::JobKind;
use writer::Writer;
use writes::Writes;

type Result<T> = std::result::Result<T, StoreError>;

/// Keeps everything in one SQLite file, which several processes on one machine may share.
///
/// One thread does all the writing, and commits whatever is waiting as a group, with one sync.
/// Its tables start with `o3o_`. Do not put the file on a network file system.
///
/// Dropping the last clone closes the file, and blocks for up to 3 seconds to do so.
#[derive(Debug, Clone)]
pub struct SqliteStore(Arc<Connections>);

#[derive(Debug)]
struct Connections {
    /// One for each [`Reader`]. They close first, because SQLite removes the log only if the last connection
    /// closes alone.
    readers: [Mutex<Connection>; 2],
    writer: Writer,
    path: PathBuf,
    clock: Arc<dyn Clock>,
}

/// Reads have their own connections, so that a scan delays neither a write nor a lookup.
enum Reader {
    Lookup,
    Scan,
}

impl SqliteStore {
    /// Opens the file, and creates it if need be, readable by its owner only: it holds signed links.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::start(path.as_ref(), true, Arc::new(SystemClock))
    }

    /// Opens a store that must already exist, as a tool should: a mistyped path is an error.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self> {
        Self::start(path.as_ref(), false, Arc::new(SystemClock))
    }

    /// Like [`open`](Self::open), with leases that expire by `clock`.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn open_with_clock(path: impl AsRef<Path>, clock: impl Clock) -> Result<Self> {
        Self::start(path.as_ref(), true, Arc::new(clock))
    }

    fn start(path: &Path, create: bool, clock: Arc<dyn Clock>) -> Result<Self> {
        if create {
            open::create_file(path)?;
        }
        let started = open::start(path, create, clock.clone());
        let (writer, readers) = started.map_err(|error| explain_corruption(error, path))?;
        let path = std::path::absolute(path).map_err(StoreError::backend)?;
        Ok(Self(Arc::new(Connections { readers: readers.map(Mutex::new), writer, path, clock })))
    }

    async fn run_read<T: Send + 'static>(
        &self,
        reader: Reader,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let connections = self.0.clone();
        let result = tokio::task::spawn_blocking(move || query(&connections.readers[reader as usize].lock())).await;
        result.map_err(StoreError::backend)?.map_err(|error| explain_corruption(to_store_error(error), &self.0.path))
    }

    async fn run_write<T: Send + 'static>(
        &self,
        kind: JobKind,
        work: impl Fn(&mut Writes<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.writer.run(kind, work).await.map_err(|error| explain_corruption(error, &self.0.path))
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn insert_entry(&self, insertion: Insertion) -> Result<()> {
        let kind = JobKind::Write { must_sync: true, may_linger: false };
        self.run_write(kind, move |writes| writes.insert_entry(&insertion)).await
    }

    async fn acquire_lease(&self, request: LeaseRequest) -> Result<Option<LeaseGrant>> {
        self.run_write(JobKind::Lease { must_sync: request.must_sync }, move |writes| writes.acquire_lease(&request))
            .await
    }

    async fn renew_lease(&self, subject: Subject, lease: Lease) -> Result<bool> {
        let (kind, renewed) = (JobKind::Renewal(subject.clone(), lease), subject.clone());
        match self.run_write(kind, move |writes| writes.renew_lease(&renewed, lease)).await {
            // No takeover is possible either, and the writer renews the lease as soon as the file is free.
            Err(StoreError::Busy) => {
                self.run_read(Reader::Lookup, move |it| reads::has_token(it, &subject, lease.token)).await
            }
            result => result,
        }
    }

    async fn commit(&self, commit: Commit) -> Result<CommitResult> {
        let must_sync = commit.must_sync();
        let kind = JobKind::Write { must_sync, may_linger: must_sync && commit.may_linger };
        self.run_write(kind, move |writes| writes.commit(&commit)).await
    }

    async fn get_state(&self, subject: Subject) -> Result<Option<Bytes>> {
        self.run_read(Reader::Lookup, move |it| reads::get_state(it, &subject)).await
    }

    async fn get_entry(&self, subject: Subject, fingerprint: Fingerprint) -> Result<Option<StoredEntry>> {
        self.run_read(Reader::Lookup, move |it| reads::get_entry(it, &subject, fingerprint)).await
    }

    async fn list_entries(&self, subject: Subject, range: EntryRange, limit: PageLimit) -> Result<Vec<StoredEntry>> {
        self.run_read(Reader::Lookup, move |it| reads::list_entries(it, &subject, &range, limit)).await
    }

    async fn scan_entries(&self, query: ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>> {
        self.run_read(Reader::Scan, move |it| reads::scan_entries(it, &query, limit)).await
    }

    async fn list_due(&self, query: DueQuery) -> Result<Vec<DueSubject>> {
        let now = self.0.clock.now().as_millisecond();
        self.run_read(Reader::Lookup, move |it| reads::list_due(it, &query, now)).await
    }

    async fn list_subjects(&self, start: Subject, limit: usize) -> Result<Vec<Subject>> {
        self.run_read(Reader::Scan, move |it| reads::list_subjects(it, &start, limit)).await
    }

    async fn count_entries(&self, namespace: Namespace, now: Timestamp) -> Result<Counts> {
        self.run_read(Reader::Scan, move |it| reads::count_entries(it, &namespace, now)).await
    }

    async fn prune(&self, namespace: Namespace, before: Timestamp) -> Result<()> {
        // In slices, so that callbacks are committed in between.
        let mut remaining = Some(namespace.range());
        while let Some(range) = remaining {
            let kind = JobKind::Write { must_sync: false, may_linger: false };
            remaining = self.run_write(kind, move |writes| writes.prune_slice(&range, before)).await?;
        }
        Ok(())
    }

    async fn wait_for_change(&self) {
        self.0.writer.changes.next().await;
    }

    async fn flush(&self) -> Result<()> {
        self.run_write(JobKind::Flush, |_| Ok(())).await
    }

    fn supports_completions(&self) -> bool {
        true
    }
}
