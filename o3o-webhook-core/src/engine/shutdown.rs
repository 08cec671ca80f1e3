//! Ends work in bounded time: it gets a grace period, and is then cancelled.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

/// Work that is drained together.
#[derive(Default)]
pub(crate) struct TaskGroup {
    tracker: TaskTracker,
    /// Cancelled when the grace period begins.
    pub(crate) draining: CancellationToken,
    /// Cancelled when it ends.
    pub(crate) cancelled: CancellationToken,
}

/// Counts as one task of its group until it is dropped.
pub(crate) struct TaskGuard {
    pub(crate) group: Arc<TaskGroup>,
    _token: TaskTrackerToken,
}

impl TaskGroup {
    pub(crate) fn track_task(self: &Arc<Self>) -> TaskGuard {
        TaskGuard { group: self.clone(), _token: self.tracker.token() }
    }

    /// Handlers get 75% of `shutdown_timeout`, and their commits the next 15%.
    pub(crate) async fn drain_tasks(&self, shutdown_timeout: Duration) {
        self.tracker.close();
        for (token, twentieths) in [(&self.draining, 15), (&self.cancelled, 3)] {
            token.cancel();
            if timeout(shutdown_timeout / 20 * twentieths, self.tracker.wait()).await.is_ok() {
                return;
            }
        }
        let task_count = self.tracker.len();
        tracing::error!(task_count, "shutdown leaves leases to expire, because the store or a thread is blocked");
    }
}

/// The task groups of one engine.
pub(crate) struct Shutdown {
    /// New tasks join the last.
    groups: Mutex<Vec<Arc<TaskGroup>>>,
    /// Each running worker is one task, and stops when this group is drained.
    pub(crate) workers: Arc<TaskGroup>,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { groups: Mutex::new(vec![Arc::default()]), workers: Arc::default() }
    }
}

impl Shutdown {
    pub(crate) fn track_task(&self) -> TaskGuard {
        self.groups.lock().last().expect("drain_tasks adds a group before it removes any").track_task()
    }

    /// After this, no invocation starts for new work.
    pub(crate) fn has_begun(&self) -> bool {
        self.workers.draining.is_cancelled()
    }

    pub(super) fn has_worker(&self) -> bool {
        !self.workers.tracker.is_empty()
    }

    /// Later tasks are neither rejected nor awaited, so this ends under any load.
    pub(crate) async fn drain_tasks(&self, shutdown_timeout: Duration) {
        let earlier = {
            let mut groups = self.groups.lock();
            groups.retain(|group| !group.tracker.is_empty());
            let earlier = groups.clone();
            groups.push(Arc::default());
            earlier
        };
        join_all(earlier.iter().map(|group| group.drain_tasks(shutdown_timeout))).await;
    }
}
