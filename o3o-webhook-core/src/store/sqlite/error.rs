//! SQLite's errors as the store's.

use std::path::Path;

use rusqlite::{Error, ErrorCode};

use crate::store::error::StoreError;

pub(super) fn to_store_error(error: Error) -> StoreError {
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => StoreError::Full,
        Some(ErrorCode::DatabaseBusy) => StoreError::Busy,
        _ => StoreError::backend(error),
    }
}

pub(super) fn is_corruption(error: &StoreError) -> bool {
    let StoreError::Backend(cause) = error else { return false };
    cause.downcast_ref::<Error>().is_some_and(|error| {
        error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt)
            || matches!(error, Error::InvalidColumnType(..) | Error::FromSqlConversionFailure(..))
    })
}

/// Adds the file's path and the recovery procedure to an error that reports corruption.
pub(super) fn explain_corruption(error: StoreError, path: &Path) -> StoreError {
    match &error {
        StoreError::Backend(cause) if is_corruption(&error) => StoreError::backend(format!(
            "the SQLite file {path:?} is corrupt ({cause}): stop every process that uses it, then restore a \
             backup, or salvage it with sqlite3's .dump as docs/sqlite.md describes under Corruption"
        )),
        _ => error,
    }
}
