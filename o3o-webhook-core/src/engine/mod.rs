//! Carries out the plans of `order`: leases, permits, invocations and commits.
//!
//! [`executor`] processes one subject under one lease. Its callers are an inline request, a [`dispatcher`], which
//! serves a worker or inline retries, and the commands of operators, uploads and [`maintenance`].

pub(crate) mod codec;
pub(crate) mod conflict;
pub(crate) mod context;
pub(crate) mod dispatcher;
pub(crate) mod executor;
pub(crate) mod handler_error;
mod heartbeat;
pub(crate) mod invocation;
pub(crate) mod keys;
pub(crate) mod lease;
pub(crate) mod locks;
pub(crate) mod maintenance;
pub(crate) mod outage_buffer;
mod permits;
pub(crate) mod refusal_log;
pub(crate) mod retained;
pub(crate) mod shutdown;
pub(crate) mod telemetry;
pub(crate) mod timeout;
