//! How a handler says that it failed.

use std::error::Error;
use std::fmt;

use crate::base::error_text::{chain, describe};
use crate::order::outcome::{DoubtCause, InvocationOutcome};

type BoxError = Box<dyn Error + Send + Sync>;

/// A handler's failure. Any error converts into one with `?`, and is retried unless marked permanent.
///
/// Its text has the whole chain of causes, with the query of any URL removed.
#[derive(Debug, Clone)]
pub struct HandlerError {
    text: String,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Retryable,
    Permanent,
    InDoubt,
}

impl HandlerError {
    /// A failure that no retry can cure. The event becomes a dead letter at once.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self { kind: Kind::Permanent, ..Self::from(error) }
    }

    /// A failure after which the work may have taken effect all the same, such as a request that was sent
    /// and not answered. The event is retried, and no older save is handed over from then on.
    pub fn in_doubt(error: impl Into<BoxError>) -> Self {
        Self { kind: Kind::InDoubt, ..Self::from(error) }
    }

    /// What `?` makes of an error, for one that is borrowed or is not `Send`.
    pub fn of(error: &(dyn Error + 'static)) -> Self {
        let is_permanent = chain(error).any(|cause| cause.is::<Permanent>());
        Self { text: describe(error), kind: if is_permanent { Kind::Permanent } else { Kind::Retryable } }
    }

    /// Whether retrying is pointless.
    pub fn is_permanent(&self) -> bool {
        self.kind == Kind::Permanent
    }

    pub(super) fn to_outcome(&self) -> InvocationOutcome {
        let cause = self.text.clone();
        match self.kind {
            Kind::Retryable => InvocationOutcome::RetryableError(cause),
            Kind::Permanent => InvocationOutcome::PermanentError(cause),
            Kind::InDoubt => InvocationOutcome::InDoubt(DoubtCause::Failure(cause)),
        }
    }
}

/// Ends the chain of an error that no retry can cure. Unlike a downcast of the error itself, this
/// is still found after `anyhow` or the user's own error type has wrapped it.
#[derive(Debug, thiserror::Error)]
#[error("retrying cannot help")]
pub(crate) struct Permanent;

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self::of(&*error.into())
    }
}

impl AsRef<Self> for HandlerError {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
