//! The three stores, on real files and a real Postgres. `.ci/postgres` starts one for the ignored tests.
#![allow(clippy::unwrap_used)]

mod broken;
mod deploy;
mod differential;
mod formats;
#[path = "../support/operations.rs"]
mod operations;
mod postgres;
mod postgres_locks;
mod postgres_rights;
mod shared;
#[path = "../support/sql.rs"]
mod sql;
mod sqlite;
mod sqlite_busy;
mod sqlite_corruption;
mod sqlite_files;

use o3o_webhook_core::{MemoryStore, testing};

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_store_conforms() {
    let store = std::sync::Arc::new(MemoryStore::new());
    testing::check_store(async || store.clone(), async |_| false).await.unwrap();
    shared::text_is_unchanged(MemoryStore::new()).await;
}
