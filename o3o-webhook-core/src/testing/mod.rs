//! Helps to test handlers and stores with no O3O server.
//!
//! ```
//! use o3o_webhook_core::testing::{self, TestCallback};
//! use o3o_webhook_core::{MemoryStore, Receiver};
//!
//! let receiver = Receiver::new(testing::secrets(), MemoryStore::new());
//! let request = TestCallback::saved("report-7", 1).request("/o3o/callback"); // for axum's `oneshot`
//! ```

mod callback;
mod stand_in;
mod store_suite;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

pub use callback::TestCallback;
pub use stand_in::{Attempt, Faults, StandIn};
pub use store_suite::{StoreFaults, check_store};

use crate::base::clock;
use crate::base::clock::Clock;
use crate::inbox::entry::Due;
use crate::receiver::Receiver;
use crate::verify::secrets::{Secrets, Sender};

/// The gate's callback secret in tests. It is public, so never use it elsewhere.
pub const GATE_SECRET: &str = "only-for-tests-gate-callback-secret";
/// DocBuilder's callback secret in tests.
pub const DOCBUILDER_SECRET: &str = "only-for-tests-docbuilder-callback-secret";
/// The secret with which a [`StandIn`] checks both kinds of token.
pub const JWT_SECRET: &str = "only-for-tests-json-web-token-secret";
/// The API key that a [`StandIn`] accepts.
pub const API_KEY: &str = "o3o_only-for-tests-api-key";

/// The secrets that sign a [`TestCallback`], unless it is told otherwise.
pub fn secrets() -> Secrets {
    let gate = Secrets::new(Sender::Gate, GATE_SECRET);
    gate.and_then(|gate| gate.and(Sender::DocBuilder, DOCBUILDER_SECRET)).expect("the test secrets are valid")
}

/// Waits like [`idle`], and then insists that every event was handled, or superseded by one that was.
///
/// # Panics
/// As `idle` does, and with each handler's error if an event is left to be retried or is a dead letter.
pub async fn all_handled(receiver: &Receiver) {
    idle(receiver).await;
    let left = receiver.inbox().list(0, 10).await.expect("the store answers");
    let lines = left.iter().map(|entry| {
        let event = entry.delivery.as_ref().map(|delivery| delivery.event());
        let (name, subject) = event.map_or(("unreadable", None), |event| (event.name(), event.subject()));
        format!("\n{name} {:?}: {}", subject.unwrap_or_default(), entry.last_error.as_deref().unwrap_or("not tried"))
    });
    assert!(left.is_empty(), "events are left in the inbox:{}", lines.collect::<String>());
}

/// Waits until no request is in flight and nothing in the inbox is due. Later retries do not count.
///
/// It returns normally after a handler has failed. Unless the test is about that, use [`all_handled`].
///
/// # Panics
/// If the store fails, or the inbox makes no progress for 30 seconds, as when no worker runs.
pub async fn idle(receiver: &Receiver) {
    while receiver.has_requests() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let (mut counts, mut changed) = (None, tokio::time::Instant::now());
    loop {
        let now = receiver.inbox().count().await.expect("the store answers");
        if now.ready == 0 && (now.retrying == 0 || !has_due_entry(receiver).await) {
            return;
        }
        if counts.replace(now) != Some(now) {
            changed = tokio::time::Instant::now();
        }
        assert!(changed.elapsed() < Duration::from_secs(30), "the inbox is stuck at {now:?}: is a worker running?");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// A count takes the time first, so a subject that is released meanwhile looks as if it waited for a retry.
async fn has_due_entry(receiver: &Receiver) -> bool {
    let inbox = receiver.inbox();
    let entries = inbox.list(0, usize::MAX).await.expect("the store answers");
    let now = Due::At(inbox.engine.now());
    entries.iter().any(|entry| entry.due <= now)
}

/// A clock that moves only when told. Clones share their time.
#[derive(Debug, Clone)]
pub struct ManualClock(Arc<Mutex<Timestamp>>);

impl ManualClock {
    /// A clock that stands at `time`.
    pub fn new(time: Timestamp) -> Self {
        Self(Arc::new(Mutex::new(time)))
    }

    /// Moves it forward. Beyond 300 s, sign requests with [`TestCallback::at`] to match.
    pub fn advance(&self, duration: Duration) {
        let mut time = self.0.lock();
        *time = clock::after(*time, duration);
    }
}

/// Stands at the present.
impl Default for ManualClock {
    fn default() -> Self {
        Self::new(Timestamp::now())
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Timestamp {
        *self.0.lock()
    }
}
