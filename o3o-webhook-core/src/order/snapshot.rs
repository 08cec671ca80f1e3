//! What the holder of a lease knows of its subject, and the changes that it has yet to commit.

use std::sync::Arc;

use jiff::Timestamp;

pub(crate) use super::cache::{EntryCache, Read};
use super::entry::{DecodedEntry, Interruption};
use super::fingerprint::Fingerprint;
use super::keys::{Keys, KeysUpdate};
use super::retry::RetryState;
use super::rules::Rules;
use super::schedule::{Queue, Schedule};
use super::sort_key::{LIVE, SortKey};
use super::state::State;
use super::summary::EventSummary;
use super::version::Sequencing;

/// The inputs of a decision besides the snapshot.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) rules: &'a Rules,
    pub(crate) now: Timestamp,
    /// Uniformly random, from 0 to 1.
    pub(crate) jitter: f64,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Snapshot {
    pub(crate) state: State,
    /// Why the state is unreadable. It is then never written, unless an operator forces an entry.
    pub(crate) corruption: Option<String>,
    pub(crate) entries: EntryCache,
    pub(crate) mark: Option<Mark>,
    /// The managed document's keys, once they have been read for the next invocation.
    pub(crate) keys: Option<Option<Keys>>,
    /// Must be applied before the next commit, so that a crash in between repeats the event.
    pub(crate) keys_update: Option<KeysUpdate>,
    pub(crate) request: Option<InlineRequest>,
    pub(crate) changes: Changes,
    /// Whether this execution has had an invocation.
    pub(crate) has_invoked: bool,
    /// Whether one has run since the new entries were read.
    pub(crate) may_have_arrivals: bool,
}

/// The entry that the store has marked as started.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    /// By this lease's grant, so that it can be invoked with no commit.
    Own(Fingerprint),
    /// By an earlier holder. A commit would erase it, so the plan accounts for it first.
    Interrupted(Fingerprint, Interruption),
}

/// The inline request for which an execution runs. The execution ends once its entry has a disposition.
#[derive(Debug, Clone, Copy)]
pub(crate) struct InlineRequest {
    pub(crate) fingerprint: Fingerprint,
    /// Whether it has yet to start a retry cycle.
    pub(crate) is_new: bool,
    pub(crate) disposition: Option<Disposition>,
}

/// What has become of an entry in this execution.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Disposition {
    Handled,
    Duplicate,
    Stale,
    /// Its invocation did not succeed, and it is still live.
    Failed,
    /// A dead letter because of the ordering rules.
    OutOfOrder,
    /// A dead letter for any other reason.
    Dead,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Changes {
    pub(crate) is_state_changed: bool,
    pub(crate) updates: Vec<DecodedEntry>,
    pub(crate) removals: Vec<Fingerprint>,
    /// Log lines and metrics, to emit after the commit.
    pub(crate) notices: Vec<(Arc<EventSummary>, Notice)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Notice {
    /// The value of the field `outcome`, for an event that needs no attention.
    Outcome(&'static str),
    VersionRestarted,
    Failed {
        attempts: u32,
        cause: String,
    },
    DeadLetter {
        attempts: u32,
        cause: String,
    },
    Interrupted {
        crash_count: u32,
    },
    Cancelled {
        cause: String,
    },
}

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        !self.is_state_changed && self.updates.is_empty() && self.removals.is_empty()
    }
}

impl Snapshot {
    /// Whether the changes are complete enough to commit.
    pub(crate) fn is_committable(&self) -> bool {
        !matches!(self.mark, Some(Mark::Interrupted(..))) && self.keys_update.is_none()
    }

    pub(crate) fn get_queue(&self) -> Queue {
        let is_retry = |retry: &RetryState| retry.failing_since.is_some() || self.entries.has_unread(LIVE);
        let needs_retry_queue = |entry: &DecodedEntry| entry.route.is_some() || entry.metadata.delayed_until.is_some();
        let has_retry = self.state.retry.as_ref().is_some_and(is_retry);
        if has_retry || self.entries.list_cached(LIVE).iter().any(needs_retry_queue) {
            Queue::Retry
        } else {
            Queue::New
        }
    }

    /// A subject that has had an invocation goes to the back of its queue.
    pub(crate) fn get_schedule(&self, now: Timestamp) -> Option<Schedule> {
        let has_work = !self.entries.list_cached(LIVE).is_empty() || self.entries.has_unread(LIVE);
        let retry_at = self.state.retry.as_ref().map_or(now, |retry| retry.retry_at);
        let scheduled_at = if self.has_invoked { retry_at.max(now) } else { retry_at };
        has_work.then(|| Schedule { queue: self.get_queue(), scheduled_at })
    }

    pub(super) fn get_state_mut(&mut self) -> &mut State {
        self.changes.is_state_changed = true;
        &mut self.state
    }

    pub(super) fn get_retry_mut(&mut self, now: Timestamp) -> &mut RetryState {
        self.get_state_mut().retry.get_or_insert_with(|| RetryState::new(now))
    }

    /// Makes the subject due no later than `time`.
    pub(super) fn advance_retry(&mut self, time: Timestamp) {
        let retry = self.get_retry_mut(time);
        retry.retry_at = retry.retry_at.min(time);
    }

    pub(super) fn update_entry(&mut self, entry: DecodedEntry) {
        self.changes.updates.retain(|it| it.fingerprint != entry.fingerprint);
        self.changes.updates.push(entry.clone());
        self.entries.insert(entry);
    }

    /// Moves the entry to the position that its version gives it.
    pub(super) fn sort_entry(&mut self, entry: DecodedEntry, now: Timestamp) {
        self.get_retry_mut(now);
        self.update_entry(DecodedEntry { sort_key: entry.compute_sort_key(), ..entry });
    }

    /// Has the entry sorted again, in a retry cycle that starts now.
    pub(super) fn requeue_entry(&mut self, entry: DecodedEntry, now: Timestamp) {
        self.advance_retry(now);
        self.update_entry(DecodedEntry { sort_key: SortKey::NEW, ..entry });
    }

    pub(super) fn remove_entry(&mut self, fingerprint: Fingerprint, disposition: Disposition) {
        self.changes.updates.retain(|it| it.fingerprint != fingerprint);
        self.changes.removals.push(fingerprint);
        self.entries.remove(fingerprint);
        self.set_disposition(fingerprint, disposition);
    }

    pub(super) fn dead_letter_entry(&mut self, mut entry: DecodedEntry, cause: String, disposition: Disposition) {
        let metadata = &mut entry.metadata;
        (metadata.last_error, metadata.delayed_until) = (Some(cause.clone()), None);
        // Forcing lasts for one run of attempts. The ordering rules apply to a later retry.
        if metadata.forced.take().is_some() {
            metadata.sequencing.take_if(|sequencing| *sequencing == Sequencing::Unordered);
        }
        self.add_notice(&entry.event, Notice::DeadLetter { attempts: entry.metadata.attempts, cause });
        self.set_disposition(entry.fingerprint, disposition);
        self.update_entry(DecodedEntry { sort_key: SortKey::DEAD, ..entry });
    }

    pub(super) fn set_disposition(&mut self, fingerprint: Fingerprint, disposition: Disposition) {
        if let Some(request) = self.request.as_mut().filter(|request| request.fingerprint == fingerprint) {
            request.disposition = Some(disposition);
        }
    }

    pub(super) fn add_notice(&mut self, event: &Arc<EventSummary>, notice: Notice) {
        self.changes.notices.push((event.clone(), notice));
    }
}
