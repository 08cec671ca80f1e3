//! The relay as a program that people deploy.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

mod answers;
mod application;
#[path = "../../../o3o-webhook-core/tests/support/certificates.rs"]
#[allow(dead_code, reason = "the core uses the rest")]
mod certificates;
mod operating;
mod requests;
#[path = "../support/server.rs"]
mod server;

use std::process::Command;
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Inbox, InboxEntry, store};
use server::Server;

/// A relay on a SQLite file of its own.
struct Relay {
    server: Server,
    store: String,
    _folder: tempfile::TempDir,
}

fn command(arguments: &[&str], variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relay"));
    command.args(["--listen", "127.0.0.1:0"]).args(arguments).env_clear().envs(variables.iter().copied());
    command
}

impl Relay {
    fn start(arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = format!("sqlite:{}/o3o.db", folder.path().display());
        Self { server: Server::start(command(arguments, variables).args(["--store", &store])), store, _folder: folder }
    }

    async fn post(&self, callback: &TestCallback) -> u16 {
        callback.post(&self.server.url()).await.unwrap().0.as_u16()
    }

    /// The first entry that has failed.
    async fn failure(&self) -> InboxEntry {
        let inbox = Inbox::new(store::open_existing(&self.store).await.unwrap());
        until(async || inbox.list(0, 10).await.unwrap().into_iter().find(|entry| entry.last_error.is_some())).await
    }
}

async fn until<T>(mut found: impl AsyncFnMut() -> Option<T>) -> T {
    let search = async {
        loop {
            match found().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), search).await.expect("it happens within a minute")
}

async fn logged(server: &Server, text: &str) -> String {
    until(async || server.log.lock().unwrap().lines().find(|line| line.contains(text)).map(String::from)).await
}
