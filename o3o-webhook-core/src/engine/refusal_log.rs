//! Logs refusals without letting a stranger fill the log.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::telemetry;
use crate::verify::refusal::{Code, Refusal};

/// Each code gets this many lines a period, so a flood of one cannot hide another.
const LINES: u64 = 10;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct RefusalLog(Mutex<HashMap<Code, Period>>);

struct Period {
    start: Instant,
    refusals: u64,
}

impl RefusalLog {
    /// `explain` runs only for a line that is written, as it may be costly.
    pub(crate) fn note(&self, code: Code, explain: impl FnOnce() -> Refusal) {
        telemetry::count_refusal(code);
        let Some(unlogged) = self.take_line(code) else { return };
        let unlogged = (unlogged > 0).then_some(unlogged);
        if code.status().is_server_error() && code != Code::Deferred {
            tracing::error!(unlogged, "{}", explain());
        } else {
            tracing::warn!(unlogged, "refused a request: {}", explain());
        }
    }

    /// If a line may be written: how many were left out before it.
    fn take_line(&self, code: Code) -> Option<u64> {
        let mut periods = self.0.lock();
        let fresh = || Period { start: Instant::now(), refusals: 0 };
        let period = periods.entry(code).or_insert_with(fresh);
        let ended = (period.start.elapsed() >= PERIOD).then(|| std::mem::replace(period, fresh()));
        period.refusals += 1;
        (period.refusals <= LINES).then(|| ended.map_or(0, |ended| ended.refusals.saturating_sub(LINES)))
    }
}
