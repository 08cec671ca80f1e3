//! Secrets, headers, the signature and refusals. No I/O.

pub(crate) mod headers;
pub(crate) mod refusal;
pub(crate) mod secrets;
pub(crate) mod verifier;
