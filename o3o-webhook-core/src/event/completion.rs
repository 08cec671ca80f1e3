//! The token with which an application's own transaction completes a handler call.

use std::fmt;

/// Completes one handler call from inside your own transaction on the store's database.
///
/// Run `INSERT INTO o3o_completions (token) VALUES ($1)` with [`expose`](Self::expose). If the transaction
/// commits, the event is handled for good, whatever the handler does afterwards. The statement fails if
/// the token was used, or its call has ended.
#[derive(Clone, PartialEq, Eq)]
pub struct Completion(String);

impl Completion {
    pub(super) fn new((entry, lease): (u64, i64)) -> Self {
        Self(format!("{entry}_{lease}"))
    }

    /// The token, as plain ASCII. Bind it, and keep it out of logs.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Completion(..)")
    }
}

/// Why a delivery has no [`Completion`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NoCompletion {
    /// The store is not a database that the application can write to.
    #[error("this store takes no completion tokens: use SQLite or Postgres, not the memory store")]
    NoDatabase,
    /// No receiver or worker is calling a handler with this delivery.
    #[error("only the delivery that a receiver or worker gives to a handler has a completion token")]
    NotInHandler,
}
