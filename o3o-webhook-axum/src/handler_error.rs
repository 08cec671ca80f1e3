use std::convert::Infallible;
use std::fmt;

use axum::BoxError;
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use o3o_webhook_core::Code;

/// A handler's failure. Any error converts into one with `?`. It answers 500 and shows the sender nothing.
///
/// Prefer it to `String` and the like: axum answers `Err(String)` with 200, which counts as success.
#[derive(Debug, Clone)]
pub struct HandlerError(pub o3o_webhook_core::HandlerError);

impl HandlerError {
    /// A failure that no retry can cure. The event becomes a dead letter at once.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self(o3o_webhook_core::HandlerError::permanent(error))
    }

    /// A failure after which the work may have taken effect all the same, such as a request that was sent
    /// and not answered. The event is retried, and no older save is handed over from then on.
    pub fn in_doubt(error: impl Into<BoxError>) -> Self {
        Self(o3o_webhook_core::HandlerError::in_doubt(error))
    }

    /// Whether retrying is pointless.
    pub fn is_permanent(&self) -> bool {
        self.0.is_permanent()
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self(error.into().into())
    }
}

/// Lets `receiver.handle(delivery, |event| on_event(Delivery(event)))` call a route's handler.
impl AsRef<o3o_webhook_core::HandlerError> for HandlerError {
    fn as_ref(&self) -> &o3o_webhook_core::HandlerError {
        &self.0
    }
}

impl IntoResponse for HandlerError {
    fn into_response(self) -> Response {
        let mut response = Code::HandlerFailed.response().map(Into::into);
        response.extensions_mut().insert(self);
        response
    }
}

/// Lets your own error type keep its status and body, and give its cause to the log and the inbox:
/// `(status, HandlerError::from(cause), body).into_response()`.
impl IntoResponseParts for HandlerError {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
