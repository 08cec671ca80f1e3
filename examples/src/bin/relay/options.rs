//! The command line.

use std::num::{NonZeroU32, NonZeroUsize};

use clap::{ArgGroup, Parser, ValueEnum};

/// Receives O3O's callbacks on POST /o3o/callback, and forwards each event, in order, to your application.
///
/// Secrets come from O3O_EMBED_CALLBACK_SECRET and O3O_DOCBUILDER_CALLBACK_SECRET. With O3O_RELAY_FORWARD_SECRET,
/// what is forwarded is signed as Standard Webhooks specifies.
#[derive(Parser)]
#[command(name = "relay", group = ArgGroup::new("destination").required(true))]
pub struct Options {
    /// The http:// or https:// URL that gets each event's JSON
    #[arg(long, value_name = "URL", group = "destination")]
    pub forward: Option<String>,
    /// Acknowledge and destroy every event, also those that wait in the store: for benchmarks
    #[arg(long, group = "destination")]
    pub discard: bool,
    /// memory, sqlite:PATH or postgres://…
    #[arg(long, env = "O3O_WEBHOOK_STORE", hide_env_values = true)]
    pub store: String,
    /// Where to serve callbacks, /healthz and /readyz
    #[arg(long, value_name = "ADDR")]
    pub listen: String,
    /// Where to serve /metrics for Prometheus
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<String>,
    /// Separates this relay's events from others in the same store
    #[arg(long, value_name = "NAME", default_value = "")]
    pub namespace: String,
    /// How many events are forwarded at once in inbox mode [default: 32]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<NonZeroUsize>,
    /// How long the application may take over one event [default: 300]
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<NonZeroU32>,
    /// When O3O gets its answer
    #[arg(long, default_value = "inbox")]
    pub mode: Mode,
    /// The web server
    #[arg(long, default_value = "axum")]
    pub framework: Framework,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Framework {
    Axum,
    Actix,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// Once the application has answered
    Inline,
    /// Once the event is in the store
    Inbox,
}
