//! Retry cycles. While all of a subject's invocations fail, each cycle has at most three.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::rules::Rules;
use crate::base::clock;

const MAX_FAILURES_PER_CYCLE: usize = 3;

/// The field order is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RetryState {
    /// The entries that have failed in the current cycle.
    failed_ids: Vec<u64>,
    /// The start of the current run of failures.
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::optional")]
    pub(super) failing_since: Option<Timestamp>,
    /// When the next invocation is due.
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")]
    pub(super) retry_at: Timestamp,
}

impl RetryState {
    pub(super) fn new(retry_at: Timestamp) -> Self {
        Self { failed_ids: Vec::new(), failing_since: None, retry_at }
    }

    pub(super) fn is_in_cycle(&self) -> bool {
        !self.failed_ids.is_empty()
    }

    /// Chooses among the entries that may run: `ordered` from oldest to newest, and `unordered` by fewest attempts.
    ///
    /// The oldest goes first, so that a backlog is handled in order. The second invocation tests whether only
    /// that one is at fault. The last is for the newest, which nothing may block.
    pub(super) fn select_id(&self, ordered: &[u64], unordered: &[u64]) -> Option<u64> {
        let is_untried = |id: &&u64| !self.failed_ids.contains(id);
        let (oldest, newest) = (ordered.iter().find(is_untried), ordered.iter().rfind(is_untried));
        let unordered = unordered.iter().find(is_untried);
        match self.failed_ids.len() {
            _ if ordered.iter().all(|id| is_untried(&id)) => oldest.or(unordered),
            1 => unordered.or(oldest),
            _ => newest.or(unordered),
        }
        .copied()
    }

    pub(super) fn record_failure(&mut self, id: u64, rules: &Rules, jitter: f64, now: Timestamp) {
        self.failed_ids.push(id);
        self.retry_at = now;
        self.failing_since = Some(self.failing_since.map_or(now, |since| since.min(now)));
        if self.failed_ids.len() >= MAX_FAILURES_PER_CYCLE {
            self.end_cycle(rules, jitter, now);
        }
    }

    /// Backs off for about as long as the subject has been failing, which doubles with each cycle however many
    /// events arrive. `jitter` is from 0 to 1, and spreads the subjects of one outage by a quarter either way.
    pub(super) fn end_cycle(&mut self, rules: &Rules, jitter: f64, now: Timestamp) {
        let failed_at = now.min(self.retry_at);
        let failing_for = failed_at.duration_since(self.failing_since.unwrap_or(failed_at)).as_secs_f64().max(0.0);
        let doublings = (1.0 + failing_for / rules.first_retry.as_secs_f64()).log2().round() as u32;
        let backoff = rules.first_retry.saturating_mul(2u32.saturating_pow(doublings)).min(rules.get_max_backoff());
        self.failed_ids.clear();
        self.retry_at = clock::after(failed_at, backoff.saturating_mul(750 + (500.0 * jitter) as u32) / 1000);
    }
}
