//! Receives the callbacks of O3O Office, so that your handler sees only authentic events, once, in order.
//!
//! This crate makes every decision and knows no web framework. Most applications depend on
//! `o3o-webhook-axum` or `o3o-webhook-actix` instead, which re-export all of it.
//!
//! - [`Receiver`] joins [`Secrets`] to a [`store`], and is what an adapter takes.
//! - A handler gets a [`Delivery`], whose [`Event`] says what happened, and fails with a [`HandlerError`].
//! - [`Worker`] handles recorded events in the background, and [`Inbox`] shows what is stuck.
//! - [`Verifier`] checks signatures on its own, with no runtime and no store.
//!
//! | Feature | Adds |
//! |---|---|
//! | `sqlite` | `SqliteStore`, for one machine |
//! | `postgres` | `PostgresStore`, for several replicas |
//! | `download` | `Downloader`, which fetches and verifies files; implies `auth` |
//! | `tokens` | the `auth` module's tokens and API keys, with no HTTP client and no TLS |
//! | `auth` | the rest of that module, which is job lookup; implies `tokens` |
//! | `signal` | `shutdown_signal` and `Receiver::serve_until_signal`; the adapters turn it on |
//! | `metrics` | counters and gauges on the `metrics` facade |
//! | `testing` | the `testing` module: signed requests, a stand-in O3O and the store suite; implies `auth` |
//! | `cli` | the `o3o-webhook` binary |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "tokens")]
pub mod auth;
mod base;
#[cfg(feature = "auth")]
mod client;
mod documents;
mod engine;
mod event;
mod inbox;
mod order;
mod receiver;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tokens")]
mod tokens;
mod verify;

pub use jiff::Timestamp;

pub use base::clock::Clock;
pub use base::config_error::ConfigError;
#[cfg(feature = "auth")]
pub use client::FetchError;
#[cfg(feature = "download")]
pub use client::download::{Downloadable, Downloader};
pub use documents::Documents;
pub use engine::conflict::Conflict;
pub use engine::handler_error::HandlerError;
pub use event::completion::{Completion, NoCompletion};
pub use event::delivery::Delivery;
pub use event::{Checksum, Document, Event, File, Job, JobError, Link, Output, Saved, Unknown, User, Users};
pub use inbox::Inbox;
pub use inbox::command::Tally;
pub use inbox::entry::{Due, InboxEntry};
pub use inbox::selection::{Selected, Selection};
pub use inbox::status::{Share, Status};
pub use receiver::address::Address;
#[cfg(feature = "signal")]
pub use receiver::shutdown::shutdown_signal;
pub use receiver::tenants::Tenants;
pub use receiver::worker::Worker;
pub use receiver::{Outcome, Receiver, ReceiverBuilder};
#[cfg(feature = "postgres")]
pub use store::PostgresStore;
#[cfg(feature = "sqlite")]
pub use store::SqliteStore;
pub use store::{Counts, MemoryStore, StoreError};
pub use verify::headers::Headers;
pub use verify::refusal::{Code, Refusal};
pub use verify::secrets::{Secrets, Sender};
pub use verify::verifier::{Verified, Verifier};
