//! An inbox entry, as a plan sees it.

use std::sync::Arc;

use jiff::Timestamp;

use super::fingerprint::Fingerprint;
use super::schedule::Route;
use super::sort_key::{Cursor, FIRST_UNORDERED, SortKey};
use super::summary::EventSummary;
use super::version::{ContentVersion, Sequencing};

#[derive(Debug, Clone)]
pub(crate) struct DecodedEntry {
    pub(crate) id: u64,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) received_at: Timestamp,
    pub(crate) route: Option<Route>,
    pub(crate) sort_key: SortKey,
    pub(crate) event: Arc<EventSummary>,
    pub(crate) metadata: EntryMetadata,
}

/// What has happened to an entry so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct EntryMetadata {
    /// The number of failed invocations.
    pub(crate) attempts: u32,
    pub(crate) last_error: Option<String>,
    /// The start of its `retry_for`.
    pub(crate) failing_since: Option<Timestamp>,
    /// When an operator last retried it.
    pub(crate) retried_at: Option<Timestamp>,
    /// `None` until it is assigned a version.
    pub(crate) sequencing: Option<Sequencing>,
    /// The crashes during its invocations, since the last that returned.
    pub(crate) crash_count: u32,
    /// The end of its crash delay.
    pub(crate) delayed_until: Option<Timestamp>,
    /// Whether it is a dead letter because of crashes. Only an operator revives it.
    pub(crate) is_poison: bool,
    /// An invocation with no committed outcome, which the subject's state does not account for yet.
    pub(crate) interruption: Option<Interruption>,
    /// Set by an operator. It holds the revision once there is one, and 0 before.
    pub(crate) forced: Option<u64>,
    /// For a conflict, whose dead letter may outlive its document's keys.
    pub(crate) document_id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Interruption {
    /// Another process lost the lease. A suspension of that process looks the same.
    Crash,
    /// This process lost the lease, so it is known not to have crashed.
    LeaseLost,
    /// The application's own transaction completed the invocation.
    Completed,
}

impl DecodedEntry {
    pub(super) fn cursor(&self) -> Cursor {
        Cursor { sort_key: self.sort_key, id: self.id }
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.sort_key == SortKey::DEAD
    }

    pub(super) fn content_version(&self) -> Option<ContentVersion> {
        if let Some(Sequencing::Ordered(version)) = self.metadata.sequencing { Some(version) } else { None }
    }

    /// When it arrived, or was last retried by an operator.
    pub(super) fn queued_at(&self) -> Timestamp {
        self.metadata.retried_at.unwrap_or(self.received_at)
    }

    /// Forced entries sort by arrival, and other unordered ones by fewest attempts.
    pub(super) fn compute_sort_key(&self) -> SortKey {
        match self.content_version().map(SortKey::of_version) {
            Some((_, closed)) if self.event.is_closed() => closed,
            Some((save, _)) => save,
            None if self.metadata.forced.is_some() => SortKey(FIRST_UNORDERED),
            None => SortKey(FIRST_UNORDERED + 1 + i64::from(self.metadata.attempts)),
        }
    }
}
