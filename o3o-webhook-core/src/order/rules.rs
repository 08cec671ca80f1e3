//! The settings that decisions depend on, and the delays that follow from them.

use std::time::Duration;

/// An event that was running in this many crashes is a dead letter.
pub(crate) const MAX_CRASHES: u32 = 6;
/// The maximum backoff, as a multiple of `first_retry`: 10 minutes by default.
const MAX_BACKOFF_FACTOR: u32 = 600;

/// The builder's setters give the reason for each default.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rules {
    /// Events further apart than this belong to different epochs. `None` orders by version alone.
    pub(crate) reuse_window: Option<Duration>,
    /// A timestamp further ahead of our clock than this is wrong.
    pub(crate) tolerance: Duration,
    pub(crate) first_retry: Duration,
    pub(crate) retry_for: Duration,
    pub(crate) handler_timeout: Duration,
    pub(crate) has_conflict_handler: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            reuse_window: Some(Duration::from_mins(30)),
            tolerance: Duration::from_mins(5),
            first_retry: Duration::from_secs(1),
            retry_for: Duration::from_hours(24),
            handler_timeout: Duration::from_mins(5),
            has_conflict_handler: false,
        }
    }
}

impl Rules {
    pub(super) fn get_max_backoff(&self) -> Duration {
        self.first_retry.saturating_mul(MAX_BACKOFF_FACTOR)
    }

    /// A due time further ahead than this was set by a wrong clock. It allows for jitter and clock skew.
    pub(crate) fn get_schedule_horizon(&self) -> Duration {
        self.get_max_backoff().saturating_mul(2)
    }

    /// The upper bound of the delay after an event's `crash_count`th crash.
    ///
    /// The first crash costs nothing, as it is usually not the event's fault. From the second on, the random
    /// delays separate a poison event from those that ran beside it. The last two span several handler timeouts,
    /// so that they also separate slow handlers.
    pub(super) fn get_max_crash_delay(&self, crash_count: u32) -> Duration {
        match crash_count {
            0 | 1 => Duration::ZERO,
            2 => Duration::from_secs(50),
            3 => Duration::from_secs(150),
            4 => Duration::from_secs(450).max(self.handler_timeout.saturating_mul(3)),
            _ => Duration::from_secs(1350).max(self.handler_timeout.saturating_mul(12)),
        }
    }
}
