//! The store for several replicas.

mod batch;
mod checkout;
mod connect;
mod conninfo;
mod database;
mod dial;
mod migrate;
mod options;
mod reads;
mod tls;
mod writes;

use async_trait::async_trait;
use bytes::Bytes;
use deadpool_postgres::Pool;
use jiff::Timestamp;

use super::contract::Store;
use super::due::{DueQuery, DueSubject};
use super::entry::{Counts, Insertion, PageLimit, ScanQuery, StoredEntry};
use super::error::StoreError;
use super::lease::{Commit, CommitResult, Lease, LeaseGrant, LeaseRequest};
use super::subject::{Namespace, Subject};
use crate::order::fingerprint::Fingerprint;
use crate::order::sort_key::EntryRange;
use batch::Batcher;
use database::Database;

/// Keeps everything in Postgres, which any number of replicas may share.
///
/// Concurrent calls of one kind share a statement and so a commit. No session state is used, so
/// pgbouncer may run in transaction mode. Each call gives up after 4 seconds.
#[derive(Clone)]
pub struct PostgresStore {
    database: Database,
    insertions: Batcher<Insertion, ()>,
    leases: Batcher<LeaseRequest, Option<LeaseGrant>>,
    renewals: Batcher<(Subject, Lease), bool>,
    commits: Batcher<Commit, CommitResult>,
}

impl PostgresStore {
    /// The SQL that sets up an empty database, for teams that run their own migrations.
    ///
    /// Every name in it starts with `o3o_`. Once it has run, connecting needs no right to create anything.
    /// If the application has a role of its own, name it first: `SET o3o.application_role = 'app'`.
    pub const SCHEMA: &str = migrate::SCHEMA;

    /// The SQL that migrates a database from format 1, for the same teams. [`Self::UPGRADE_TO_FORMAT_3`] follows it.
    pub const UPGRADE_TO_FORMAT_2: &str = migrate::UPGRADE_TO_FORMAT_2;

    /// The SQL that migrates a database from format 2 to format 3.
    pub const UPGRADE_TO_FORMAT_3: &str = migrate::UPGRADE_TO_FORMAT_3;

    /// Connects to `postgres://user:password@host/database`, and creates the tables if need be.
    ///
    /// It also takes `host=… dbname=…`, and reads the `PG*` variables. An option means what it means to libpq, or
    /// is refused by name. The exception is `sslmode=require`, which checks the certificate and the host name as
    /// `verify-full` does, against `sslrootcert` or else the system's roots. The default, `prefer`, encrypts where
    /// it can and checks nothing.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::connect_to(url, true).await
    }

    /// Uses the application's own `deadpool-postgres` pool, and creates the tables if need be.
    ///
    /// A handler that holds the pool's last connection stops leases from being renewed: leave four to spare.
    pub async fn from_pool(pool: Pool) -> Result<Self, StoreError> {
        Self::start(Database::new(pool), true).await
    }

    pub(super) async fn connect_to(url: &str, create: bool) -> Result<Self, StoreError> {
        Self::start(Database::new(connect::pool(url)?), create).await
    }

    async fn start(database: Database, create: bool) -> Result<Self, StoreError> {
        database.migrate(create).await?;
        Ok(Self {
            insertions: Batcher::start(database.clone(), writes::insert_entries),
            leases: Batcher::start(database.clone(), writes::acquire_leases),
            renewals: Batcher::start(database.clone(), writes::renew_leases),
            commits: Batcher::start(database.clone(), writes::commit_changes),
            database,
        })
    }
}

impl std::fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn insert_entry(&self, insertion: Insertion) -> Result<(), StoreError> {
        self.insertions.call(insertion.entry.subject.clone(), insertion.entry.payload.len(), insertion).await
    }

    async fn acquire_lease(&self, request: LeaseRequest) -> Result<Option<LeaseGrant>, StoreError> {
        let bytes = request.insertion.as_ref().map_or(0, |insertion| insertion.entry.payload.len());
        self.leases.call(request.subject.clone(), bytes, request).await
    }

    async fn renew_lease(&self, subject: Subject, lease: Lease) -> Result<bool, StoreError> {
        self.renewals.call(subject.clone(), 0, (subject, lease)).await
    }

    async fn commit(&self, commit: Commit) -> Result<CommitResult, StoreError> {
        self.commits.call(commit.subject.clone(), 0, commit).await
    }

    async fn get_state(&self, subject: Subject) -> Result<Option<Bytes>, StoreError> {
        reads::get_state(&self.database, &subject).await
    }

    async fn get_entry(&self, subject: Subject, fingerprint: Fingerprint) -> Result<Option<StoredEntry>, StoreError> {
        reads::get_entry(&self.database, &subject, fingerprint).await
    }

    async fn list_entries(
        &self,
        subject: Subject,
        range: EntryRange,
        limit: PageLimit,
    ) -> Result<Vec<StoredEntry>, StoreError> {
        reads::list_entries(&self.database, &subject, range, limit).await
    }

    async fn scan_entries(&self, query: ScanQuery, limit: PageLimit) -> Result<Vec<StoredEntry>, StoreError> {
        reads::scan_entries(&self.database, &query, limit).await
    }

    async fn list_due(&self, query: DueQuery) -> Result<Vec<DueSubject>, StoreError> {
        reads::list_due(&self.database, &query).await
    }

    async fn list_subjects(&self, start: Subject, limit: usize) -> Result<Vec<Subject>, StoreError> {
        reads::list_subjects(&self.database, &start, limit).await
    }

    async fn count_entries(&self, namespace: Namespace, now: Timestamp) -> Result<Counts, StoreError> {
        reads::count_entries(&self.database, &namespace, now).await
    }

    async fn prune(&self, namespace: Namespace, before: Timestamp) -> Result<(), StoreError> {
        writes::prune(&self.database, &namespace, before).await
    }

    fn supports_completions(&self) -> bool {
        true
    }
}
