//! How a store is reached: locations, TLS, and networks that misbehave. `.ci/postgres` is for the ignored tests.
#![cfg(unix)]
#![allow(clippy::unwrap_used)]

#[path = "../support/certificates.rs"]
mod certificates;
mod cluster;
mod locations;
mod network;
mod proxy;
mod settings;
mod tls;

use o3o_webhook_core::{HandlerError, StoreError};

/// The error with its causes, as the log has it.
fn text(error: StoreError) -> String {
    HandlerError::from(error).to_string()
}
