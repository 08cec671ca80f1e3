//! Chooses a store from a line of configuration.

use std::sync::Arc;

use super::contract::Store;
use super::error::StoreError;
use super::memory::MemoryStore;

/// Opens `memory`, `sqlite:PATH`, or Postgres by `postgres://…` or `host=… dbname=…`, and sets the store up if it
/// is new. White space around the location is dropped.
pub async fn open(location: &str) -> Result<Arc<dyn Store>, StoreError> {
    open_with(location, true).await
}

/// Like [`open`], for tools: it is an error if there is no store yet.
pub async fn open_existing(location: &str) -> Result<Arc<dyn Store>, StoreError> {
    open_with(location, false).await
}

async fn open_with(given: &str, create: bool) -> Result<Arc<dyn Store>, StoreError> {
    Ok(match given.trim() {
        "memory" if create => Arc::new(MemoryStore::new()),
        "memory" => return Err(StoreError::backend("a memory store is private to its process")),
        #[cfg(feature = "sqlite")]
        location if location.starts_with("sqlite:") => Arc::new(open_sqlite(given.trim_start(), create)?),
        #[cfg(feature = "postgres")]
        location if is_postgres(location) => Arc::new(super::PostgresStore::connect_to(location, create).await?),
        // The location is not quoted, as it may hold a password.
        _ => {
            return Err(StoreError::backend("expected memory, sqlite:PATH or postgres://…, with that feature enabled"));
        }
    })
}

/// Whatever is not meant as part of the name must never reach the file system, where it would make a second store.
#[cfg(feature = "sqlite")]
fn open_sqlite(location: &str, create: bool) -> Result<super::SqliteStore, StoreError> {
    let written = location.strip_prefix("sqlite://").or(location.strip_prefix("sqlite:")).unwrap_or(location);
    let (path, options) = written.trim().split_once('?').unwrap_or((written.trim(), ""));
    if path != written && std::path::Path::new(written).exists() {
        return Err(StoreError::backend(format!(
            "the location means {path:?}, but a file named {written:?} exists and may hold events: \
             rename or remove it, with its -wal and -shm files"
        )));
    }
    if path.contains(char::is_control) {
        return Err(StoreError::backend("the SQLite path has a line end or another control character in it"));
    }
    match options {
        "" | "mode=rwc" if create => super::SqliteStore::open(path),
        "" | "mode=rwc" | "mode=rw" => super::SqliteStore::open_existing(path),
        _ => Err(StoreError::backend("a SQLite location takes no option but mode=rwc or mode=rw")),
    }
}

#[cfg(feature = "postgres")]
fn is_postgres(location: &str) -> bool {
    let rest = location.trim_start_matches(|it: char| it.is_ascii_lowercase() || it == '_');
    location.starts_with("postgres:") || location.starts_with("postgresql:") || rest.trim_start().starts_with('=')
}
