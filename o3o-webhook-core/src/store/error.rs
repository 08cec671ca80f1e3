//! How a store fails.

use std::error::Error;
use std::sync::Arc;

/// The stored format that this release writes.
pub(crate) const FORMAT: u8 = 3;

/// A store could not do what was asked. The sender sees only a 503.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It has no room left.
    #[error("the store is full")]
    Full,
    /// It did not answer in time.
    #[error("the store did not answer in time")]
    Timeout,
    /// Another transaction holds a lock that it needs.
    #[error("the store is locked by another transaction")]
    Busy,
    /// A handler has held the document or job for longer than the caller waits.
    #[error("a handler is busy with that subject: try later")]
    Leased,
    /// A later release wrote this data. It has not been touched.
    #[error("the stored data has format version {found}, and this release reads up to {supported}: upgrade it")]
    NewerFormat {
        /// The data's version.
        found: i64,
        /// The newest that this release knows.
        supported: i64,
    },
    /// There is no store at the given place, and none was to be created.
    #[error("no o3o-webhook store exists at {0}")]
    Missing(String),
    /// Anything else, with its cause.
    #[error("the store failed")]
    Backend(#[source] Arc<dyn Error + Send + Sync>),
}

impl StoreError {
    /// Wraps a driver's error.
    pub fn backend(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Backend(error.into().into())
    }

    pub(crate) fn check_format(found: i64) -> Result<(), Self> {
        let supported = FORMAT.into();
        if found > supported { Err(Self::NewerFormat { found, supported }) } else { Ok(()) }
    }
}
