//! When a subject is due, and for which dispatcher.

use jiff::Timestamp;

/// A hash of the address to which an inline request was sent.
pub type Route = i64;

/// There are two queues, so that retries cannot starve new events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// Subjects with no failure, whose entries only a worker handles.
    New = 0,
    /// Subjects that have failed, or have an inline entry.
    Retry = 1,
}

/// A subject's queue and due time. A subject with no work has none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Schedule {
    /// Its queue.
    pub queue: Queue,
    /// When it is due. A store keeps milliseconds.
    pub scheduled_at: Timestamp,
}

impl Schedule {
    /// Combines two schedules into the higher queue and the earlier time.
    pub fn merge(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        let (Some(first), Some(second)) = (first, second) else { return first.or(second) };
        Some(Self { queue: first.queue.max(second.queue), scheduled_at: first.scheduled_at.min(second.scheduled_at) })
    }
}
