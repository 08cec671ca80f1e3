//! While somebody else holds the write lock, nobody can renew. So a lease that lapses then proves nothing.

use std::time::Duration;

use crate::store::sql::to_integer;

/// The pause between tries for the lock. SQLite's own handler backs off, and a busy neighbour then starves us.
pub(super) const RETRY: Duration = Duration::from_micros(250);
/// Time enough for every process that is waiting for the lock to try again.
pub(super) const GIVE_WAY: Duration = Duration::from_millis(10);
/// A wait that may have kept a holder from renewing.
const LONG_MS: i64 = 500;

/// What one writer knows of the write lock. Times are Unix milliseconds.
#[derive(Default)]
pub(super) struct Lockout {
    last_held: i64,
    waiting_since: Option<i64>,
    /// When the lock was last held before the latest long wait, and when that wait ended.
    latest: Option<(i64, i64)>,
}

impl Lockout {
    pub(super) fn note_asked(&mut self, now: i64) {
        self.waiting_since.get_or_insert(now);
    }

    pub(super) fn note_held(&mut self, now: i64) {
        if self.waiting_since.take().is_some_and(|since| now - since >= LONG_MS) {
            self.latest = Some((self.last_held, now));
        }
        self.last_held = now;
    }

    /// Whether the lock may have been taken for long, however short this writer's own wait was.
    pub(super) fn may_be_long(&self, now: i64) -> bool {
        now - self.last_held >= LONG_MS
    }

    /// Leases that ended after the returned time are not to be taken over yet. Those that had been over
    /// for a whole `ttl` before the wait are not spared, or frequent long locks would keep them for ever.
    pub(super) fn spares_after(&self, now: i64, ttl: Duration) -> i64 {
        let ttl = to_integer(ttl.as_millis());
        let is_recent = |(_, ended): &(i64, i64)| (0..ttl).contains(&(now - ended));
        self.latest.filter(is_recent).map_or(i64::MAX, |(held, _)| held.saturating_sub(ttl))
    }
}
