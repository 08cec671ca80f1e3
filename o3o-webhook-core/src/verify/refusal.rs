//! Why a request was not answered 2xx, and the one place where that becomes HTTP.

use std::borrow::Cow;

use http::StatusCode;

/// The stable class of a [`Refusal`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// `X-O3O-Signature` is absent.
    SignatureMissing,
    /// `X-O3O-Signature` is not `sha256=` and 64 hex digits.
    SignatureMalformed,
    /// No secret of the sender made this signature.
    SignatureMismatch,
    /// `X-O3O-Timestamp` is absent.
    TimestampMissing,
    /// `X-O3O-Timestamp` is not a number of Unix seconds.
    TimestampMalformed,
    /// `X-O3O-Timestamp` is too far from the clock.
    TimestampOutOfRange,
    /// `X-O3O-Event` is absent or unusable.
    EventMissing,
    /// `X-O3O-Delivery` is absent or unusable.
    DeliveryMissing,
    /// `X-O3O-Event` names another event than the signed body.
    EventMismatch,
    /// The body broke off, or is signed but is not an event.
    BodyUnreadable,
    /// The body is over the limit.
    BodyTooLarge,
    /// The body did not arrive in time.
    BodyTimeout,
    /// The handler failed, panicked or ran out of time.
    HandlerFailed,
    /// The application is wired wrongly.
    Misconfigured,
    /// The store is unavailable or full.
    StoreUnavailable,
    /// Too many requests are in flight.
    Overloaded,
    /// The event is in the store and will be handled, but not while its sender waits.
    Deferred,
    /// The look-up of the tenant's secrets failed, or took too long.
    TenantUnavailable,
}

impl Code {
    /// The name in answers, logs and metrics.
    pub fn as_str(self) -> &'static str {
        self.row().0
    }

    /// The status to answer with.
    pub fn status(self) -> StatusCode {
        self.row().1
    }

    fn row(self) -> (&'static str, StatusCode, &'static str) {
        use StatusCode as S;
        match self {
            Self::SignatureMissing => ("signature_missing", S::UNAUTHORIZED, "The signature is missing."),
            Self::SignatureMalformed => ("signature_malformed", S::UNAUTHORIZED, "The signature is malformed."),
            Self::SignatureMismatch => ("signature_mismatch", S::UNAUTHORIZED, "The signature is wrong."),
            Self::TimestampMissing => ("timestamp_missing", S::UNAUTHORIZED, "The timestamp is missing."),
            Self::TimestampMalformed => ("timestamp_malformed", S::UNAUTHORIZED, "The timestamp is malformed."),
            Self::TimestampOutOfRange => ("timestamp_out_of_range", S::UNAUTHORIZED, "The timestamp is too far off."),
            Self::EventMissing => ("event_missing", S::BAD_REQUEST, "The event header is missing."),
            Self::DeliveryMissing => ("delivery_missing", S::BAD_REQUEST, "The delivery header is missing."),
            Self::EventMismatch => ("event_mismatch", S::BAD_REQUEST, "The event header contradicts the body."),
            Self::BodyUnreadable => ("body_unreadable", S::BAD_REQUEST, "The body is not a readable event."),
            Self::BodyTooLarge => ("body_too_large", S::PAYLOAD_TOO_LARGE, "The body is too large."),
            Self::BodyTimeout => ("body_timeout", S::REQUEST_TIMEOUT, "The body did not arrive in time."),
            Self::HandlerFailed => ("handler_failed", S::INTERNAL_SERVER_ERROR, "The handler failed."),
            Self::Misconfigured => ("misconfigured", S::INTERNAL_SERVER_ERROR, "The receiver is misconfigured."),
            Self::StoreUnavailable => ("store_unavailable", S::SERVICE_UNAVAILABLE, "Try again later."),
            Self::Overloaded => ("overloaded", S::SERVICE_UNAVAILABLE, "Try again later."),
            Self::TenantUnavailable => ("tenant_unavailable", S::SERVICE_UNAVAILABLE, "Try again later."),
            Self::Deferred => ("deferred", S::SERVICE_UNAVAILABLE, "Try again later."),
        }
    }

    /// The answer for the sender: fixed text, so nothing internal can leak through it.
    pub fn response(self) -> http::Response<String> {
        let (code, status, message) = self.row();
        let mut response = http::Response::new(format!(r#"{{"error":{{"code":"{code}","message":"{message}"}}}}"#));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
        if status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(http::header::RETRY_AFTER, http::HeaderValue::from_static("10"));
        }
        response
    }
}

/// A request that must not be answered 2xx.
///
/// Its text names the likely cause and is for your log. The sender gets [`Code::response`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", code.as_str())]
pub struct Refusal {
    code: Code,
    cause: Cow<'static, str>,
}

impl Refusal {
    pub(crate) fn new(code: Code, cause: impl Into<Cow<'static, str>>) -> Self {
        Self { code, cause: cause.into() }
    }

    /// For adapters: logs how to fix the application's wiring, and refuses the request.
    pub fn misconfigured(fix: &'static str) -> Self {
        tracing::error!(code = Code::Misconfigured.as_str(), "{fix}");
        Self::new(Code::Misconfigured, fix)
    }

    pub(crate) fn cause(&self) -> &str {
        &self.cause
    }

    /// The stable class of this refusal.
    pub fn code(&self) -> Code {
        self.code
    }
}
