//! What every layer may use: time, set-up errors, text that is fit for a log, and TLS.

pub(crate) mod clock;
pub(crate) mod config_error;
pub(crate) mod error_text;
#[cfg(any(feature = "auth", feature = "postgres"))]
pub(crate) mod tls;
