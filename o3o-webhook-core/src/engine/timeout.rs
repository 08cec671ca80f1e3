//! The timeout of store operations.

use std::time::Duration;

use futures_util::FutureExt;

use crate::store::StoreError;

/// A hung store must become a 503 well inside the 10 s that O3O waits.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// Not an `async fn`, which would hold a second copy of the future.
pub(crate) fn run_with_timeout<T>(
    operation: impl Future<Output = Result<T, StoreError>>,
) -> impl Future<Output = Result<T, StoreError>> {
    tokio::time::timeout(STORE_TIMEOUT, operation).map(|result| result.unwrap_or(Err(StoreError::Timeout)))
}
