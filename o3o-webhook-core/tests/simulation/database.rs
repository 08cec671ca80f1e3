//! The real store behind the simulation. Its operations take no virtual time.

use std::sync::Arc;

use o3o_webhook_core::store::async_trait;
use o3o_webhook_core::testing::ManualClock;
use o3o_webhook_core::{Clock, MemoryStore, SqliteStore, StoreError, Timestamp};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::operations::{Middleware, Operation, Output};

#[derive(Debug)]
pub enum Database {
    Memory(MemoryStore),
    Sqlite(SqliteDatabase),
}

#[derive(Debug)]
pub struct SqliteDatabase {
    store: SqliteStore,
    /// Follows virtual time, which the store's own threads cannot read.
    clock: ManualClock,
    start: Instant,
    application: Mutex<rusqlite::Connection>,
    _directory: tempfile::TempDir,
}

const START_TIME: Timestamp = Timestamp::constant(1_000_000_000, 0);

impl Database {
    pub fn create_memory() -> Self {
        Self::Memory(MemoryStore::new())
    }

    pub fn create_sqlite() -> Self {
        let (_directory, clock) = (tempfile::tempdir().unwrap(), ManualClock::new(START_TIME));
        let path = _directory.path().join("o3o.db");
        let store = SqliteStore::open_with_clock(&path, clock.clone()).unwrap();
        let application = Mutex::new(rusqlite::Connection::open(&path).unwrap());
        Self::Sqlite(SqliteDatabase { store, clock, start: Instant::now(), application, _directory })
    }

    /// Returns whether the token was valid.
    pub fn commit_completion(&self, token: &str) -> bool {
        match self {
            Self::Memory(store) => store.complete(token),
            Self::Sqlite(it) => {
                it.application.lock().execute("INSERT INTO o3o_completions (token) VALUES (?)", [token]).is_ok()
            }
        }
    }
}

#[async_trait]
impl Middleware for Database {
    async fn handle_operation(self: Arc<Self>, operation: Operation) -> Result<Output, StoreError> {
        match &*self {
            Self::Memory(store) => operation.apply_to(store).await,
            Self::Sqlite(SqliteDatabase { store, clock, start, .. }) => {
                clock.advance(start.elapsed() - clock.now().duration_since(START_TIME).unsigned_abs());
                // If the task yielded, the runtime would be idle and advance its time.
                pollster::block_on(tokio::task::coop::unconstrained(operation.apply_to(store)))
            }
        }
    }
}
