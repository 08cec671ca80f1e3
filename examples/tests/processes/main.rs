//! The relay as real processes, which are killed, paused, starved of disk and flooded.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

mod application;
mod crashes;
mod flood;
mod memory;
mod once;
mod replicas;
#[path = "../support/server.rs"]
mod server;

use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Inbox, store};

/// The answer's status, or 0 if none came.
async fn post(url: &str, callback: &TestCallback) -> u16 {
    callback.post(url).await.map_or(0, |(status, _)| status.as_u16())
}

async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("waited a minute for {what}");
}

async fn until_inbox_is_empty(location: &str, namespace: &str) {
    let inbox = Inbox::new(store::open_existing(location).await.unwrap()).namespace(namespace);
    until("an empty inbox", async || inbox.list(0, 1).await.unwrap().is_empty()).await;
}

fn sqlite() -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let location = format!("sqlite:{}/o3o.db", folder.path().display());
    (folder, location)
}
