//! Notices the commits of other connections, which SQLite does not announce.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::writes::Writes;

const INTERVAL: Duration = Duration::from_millis(10);

/// The side that waits.
#[derive(Debug, Default)]
pub(super) struct Changes {
    /// A process with no worker never looks.
    is_wanted: AtomicBool,
    noticed: Notify,
}

impl Changes {
    pub(super) async fn next(&self) {
        self.is_wanted.store(true, Relaxed);
        self.noticed.notified().await;
    }
}

/// The side that looks, on the writer's connection: its own commits leave `data_version` as it is.
pub(super) struct Watch {
    changes: Arc<Changes>,
    version: Option<i64>,
    looked_at: Instant,
}

impl Watch {
    pub(super) fn new(changes: Arc<Changes>) -> Self {
        Self { changes, version: None, looked_at: Instant::now() }
    }

    /// Looks if it is time to, and returns how long it is until the next look.
    pub(super) fn look(&mut self, writes: &mut Writes<'_>) -> Duration {
        if !self.changes.is_wanted.load(Relaxed) {
            return Duration::MAX;
        }
        if self.looked_at.elapsed() >= INTERVAL {
            let version = writes.data_version().ok();
            if std::mem::replace(&mut self.version, version) != version {
                self.changes.noticed.notify_waiters();
            }
            self.looked_at = Instant::now();
        }
        INTERVAL.saturating_sub(self.looked_at.elapsed())
    }
}
