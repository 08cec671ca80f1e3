use std::error::Error;
use std::fmt;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use o3o_webhook_core::{Code, HandlerError as CoreHandlerError};

use crate::answer::refuse;

/// A handler's failure. Any error converts into one with `?`, and is retried unless marked permanent.
///
/// An [`actix_web::Error`] keeps its status, and any other answers 500. The text goes to the log and the
/// inbox, never to the sender. For a `Box<dyn Error + Send + Sync>`, use [`new`](Self::new).
#[derive(Debug, Clone)]
pub struct HandlerError {
    pub(crate) cause: CoreHandlerError,
    status: Option<StatusCode>,
}

impl HandlerError {
    /// From the two types that `?` cannot convert: a `Box<dyn Error + Send + Sync>`, and the core's own error.
    pub fn new(error: impl Into<CoreHandlerError>) -> Self {
        Self { cause: error.into(), status: None }
    }

    /// A failure that no retry can cure. The event becomes a dead letter at once.
    pub fn permanent(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(CoreHandlerError::permanent(error))
    }

    /// A failure after which the work may have taken effect. See [`CoreHandlerError::in_doubt`].
    pub fn in_doubt(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(CoreHandlerError::in_doubt(error))
    }

    /// Whether retrying is pointless.
    pub fn is_permanent(&self) -> bool {
        self.cause.is_permanent()
    }

    pub(crate) fn response(&self) -> HttpResponse {
        let mut response = refuse(Code::HandlerFailed);
        // O3O would take a 2xx for success.
        if let Some(status) = self.status.filter(|status| status.as_u16() >= 300) {
            *response.status_mut() = status;
        }
        response
    }
}

/// Not `Send + Sync`, which an `actix_web::Error` is not.
impl<E: Into<Box<dyn Error>>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        let error: Box<dyn Error> = error.into();
        let mut chain = std::iter::successors(Some(&*error), |&error| error.source());
        let status = chain.find_map(|it| it.downcast_ref::<actix_web::Error>()).map(|it| it.error_response().status());
        Self { cause: CoreHandlerError::of(&*error), status }
    }
}

impl AsRef<CoreHandlerError> for HandlerError {
    fn as_ref(&self) -> &CoreHandlerError {
        &self.cause
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}
