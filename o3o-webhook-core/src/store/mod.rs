//! The contract between the receiver and its storage. Read this to write a store of your own.
//!
//! For each [`Subject`] a store keeps an opaque state, inbox [entries](Entry), a [`Schedule`], a [`Lease`], and a
//! mark on the entry whose invocation has started. It is given sort keys and due times, and only compares them.
//! Check yours with `testing::check_store`, from the `testing` feature.

mod contract;
mod due;
mod entry;
mod error;
mod lease;
mod location;
mod memory;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
mod subject;

pub use async_trait::async_trait;
pub use bytes::Bytes;

pub use crate::order::fingerprint::Fingerprint;
pub use crate::order::schedule::{Queue, Route, Schedule};
pub use crate::order::sort_key::{Cursor, Direction, EntryRange, SortKey};
pub use contract::Store;
pub use due::{DueQuery, DueSubject};
pub use entry::{Counts, Entry, Insertion, PageLimit, ScanQuery, StoredEntry};
pub(crate) use error::FORMAT;
pub use error::StoreError;
pub use lease::{Commit, CommitResult, EntryUpdate, InterruptedInvocation, Lease, LeaseGrant, LeaseRequest, Waiter};
pub use location::{open, open_existing};
pub use memory::MemoryStore;
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use subject::{Namespace, Subject};
