//! Two small applications that do the whole job, one for each framework.
//!
//! Both sign editor configs, receive saves in inbox mode, download and verify each file, and keep
//! revisions and conflicts exactly once. [`library`] and [`shelf`] are the parts that no framework touches.

pub mod actix_app;
pub mod axum_app;
pub mod library;
pub mod serve;
pub mod shelf;

/// Logs to standard error: warnings, or what `RUST_LOG` asks for.
pub fn log_to_stderr() {
    log_to_stderr_from(tracing::Level::WARN);
}

/// The same, with another level for this library's own lines.
pub fn log_to_stderr_from(level: tracing::Level) {
    use tracing_subscriber::{filter::Targets, fmt, prelude::*};

    let filter = std::env::var("RUST_LOG").ok().and_then(|text| text.parse().ok());
    let filter =
        filter.unwrap_or_else(|| Targets::new().with_default(tracing::Level::WARN).with_target("o3o_webhook", level));
    tracing_subscriber::registry().with(fmt::layer().with_writer(std::io::stderr)).with(filter).init();
}

/// Compiles the code in the manual. `.ci/newcomer.py` does the same for the README.
#[cfg(doctest)]
#[doc = include_str!("../../docs/modes.md")]
#[doc = include_str!("../../docs/documents.md")]
#[doc = include_str!("../../docs/downloads.md")]
#[doc = include_str!("../../docs/stores.md")]
#[doc = include_str!("../../docs/postgres.md")]
#[doc = include_str!("../../docs/tokens.md")]
#[doc = include_str!("../../docs/tenants.md")]
#[doc = include_str!("../../docs/testing.md")]
#[doc = include_str!("../../docs/migrating.md")]
#[doc = include_str!("../../docs/refusals.md")]
struct Manual;
