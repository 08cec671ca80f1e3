//! The adapters, over real sockets.
#![allow(clippy::unwrap_used)]

mod actix_stack;
mod axum_stack;
mod client;
mod own_errors;
mod scenarios;
mod servers;

use std::sync::{Mutex, Once};

use o3o_webhook_core::{MemoryStore, Receiver, testing};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Runs `action`, and says whether this text was logged meanwhile.
async fn logs(text: &str, action: impl Future) -> bool {
    static INSTALL: Once = Once::new();
    // The log is shared, and two tests may look for the same text.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    INSTALL.call_once(|| tracing_subscriber::fmt().with_writer(|| Log).init());
    let _turn = TURN.lock().await;
    LOG.lock().unwrap().clear();
    action.await;
    String::from_utf8_lossy(&LOG.lock().unwrap()).contains(text)
}

fn receiver() -> Receiver {
    Receiver::new(testing::secrets(), MemoryStore::new())
}
