//! The exclusive right to change a subject, and what its holder writes.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

use super::entry::{Insertion, PageLimit, StoredEntry};
use super::subject::Subject;
use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::{Queue, Schedule};
use crate::order::sort_key::SortKey;

/// The terms of a lease.
#[derive(Debug, Clone, Copy)]
pub struct Lease {
    /// A positive number that identifies the holder.
    pub token: i64,
    /// How long it lasts unless renewed, by the store's own clock.
    pub ttl: Duration,
}

impl Lease {
    /// A lease or a waiter whose expiry is further ahead than this was dated by a wrong clock, and has expired.
    pub const MAX_TTL: Duration = Duration::from_mins(2);
}

/// A caller that polls for a leased subject, and gets it before any other.
#[derive(Debug, Clone, Copy)]
pub struct Waiter {
    /// A lower value goes first.
    pub priority: i64,
    /// How long the registration lasts.
    pub ttl: Duration,
}

/// Asks for a subject's lease.
///
/// It is rejected while the subject has an unexpired lease, or an unexpired [`Waiter`] that goes before this request.
/// A grant removes the subject's waiter.
#[derive(Debug, Clone)]
pub struct LeaseRequest {
    /// The subject, known to the store or not.
    pub subject: Subject,
    /// The lease to grant.
    pub lease: Lease,
    /// An entry of the subject to insert first, whether or not the lease is granted.
    pub insertion: Option<Insertion>,
    /// Whether the insertion must be durable on return. Otherwise a store that cannot crash without the
    /// holder, such as an embedded one, need not sync.
    pub must_sync: bool,
    /// Rejects the request unless the subject is scheduled at or before this time. Never set with `insertion`.
    pub due_by: Option<Timestamp>,
    /// Becomes the subject's waiter if the request is rejected, unless the current one goes first.
    pub waiter: Option<Waiter>,
    /// Bounds [`LeaseGrant::entries`].
    pub page_limit: PageLimit,
}

impl LeaseRequest {
    /// A request with no insertion and no condition.
    pub fn new(subject: Subject, lease: Lease, page_limit: PageLimit) -> Self {
        Self { subject, lease, insertion: None, must_sync: false, due_by: None, waiter: None, page_limit }
    }

    /// Whether an unexpired waiter with this priority goes before the request.
    pub fn yields_to(&self, priority: i64) -> bool {
        self.waiter.is_none_or(|waiter| priority < waiter.priority)
    }

    /// Whether a subject with this schedule satisfies `due_by`.
    pub fn accepts_schedule(&self, schedule: Option<Schedule>) -> bool {
        self.due_by.is_none_or(|due_by| schedule.is_some_and(|schedule| schedule.scheduled_at <= due_by))
    }
}

/// A subject as it was when its lease was granted.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LeaseGrant {
    /// Its last committed state.
    pub state: Option<Bytes>,
    /// The first page of its entries, ascending. It ends early, before a payload longer than `page_limit.bytes`.
    pub entries: Vec<StoredEntry>,
    /// Whether the page neither ended early nor reached the limit.
    pub has_all_entries: bool,
    /// The mark that an earlier holder left. It stays until a commit.
    pub interrupted: Option<InterruptedInvocation>,
    /// With no such mark, the grant marks the first entry as started if that is [`SortKey::NEW`]. So the usual
    /// invocation needs no write of its own.
    pub started: Option<Fingerprint>,
}

/// An entry that was marked as started by a holder that never committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct InterruptedInvocation {
    /// The entry.
    pub fingerprint: Fingerprint,
    /// The token of the expired lease.
    pub token: i64,
    /// Whether the application's own transaction completed the invocation.
    pub is_completed: bool,
}

/// A change to one subject, made by the holder of its lease. It also removes the started mark.
#[derive(Debug, Clone)]
pub struct Commit {
    /// The subject.
    pub subject: Subject,
    /// The token that the subject's lease must still have.
    pub token: i64,
    /// The time of this write.
    pub now: Timestamp,
    /// The new state, if it changes.
    pub state: Option<Bytes>,
    /// Whether that state is never to be pruned.
    pub is_pinned: bool,
    /// The entries to change, where they exist. Each appears once.
    pub updates: Vec<EntryUpdate>,
    /// The entries to delete, where they exist.
    pub removals: Vec<Fingerprint>,
    /// The schedule for the entries that the holder knows. See [`resolve_schedule`](Self::resolve_schedule).
    pub schedule: Option<Schedule>,
    /// The lease that follows, with a new token so that a late copy of this commit cannot undo a later one.
    /// `None` releases the subject.
    pub next_lease: Option<Lease>,
    /// The entry to mark as started under `next_lease`.
    pub start: Option<Fingerprint>,
    /// Change nothing if the application has completed the started invocation.
    pub unless_completed: bool,
    /// No caller waits for it, so a store may delay it for a moment to share a sync.
    pub may_linger: bool,
}

impl Commit {
    /// One that only releases the lease, of a subject with no work.
    pub fn new(subject: Subject, token: i64, now: Timestamp) -> Self {
        let (state, updates, removals, schedule, next_lease, start) = Default::default();
        let (is_pinned, unless_completed, may_linger) = (false, false, false);
        Self {
            subject,
            token,
            now,
            state,
            is_pinned,
            updates,
            removals,
            schedule,
            next_lease,
            start,
            unless_completed,
            may_linger,
        }
    }

    /// The time that pruning compares, for a commit that has a state.
    pub fn written_at(&self) -> Timestamp {
        if self.is_pinned { Timestamp::MAX } else { self.now }
    }

    /// Whether it must be durable before it returns. If only a removal is lost, the core repeats it.
    pub fn must_sync(&self) -> bool {
        self.state.is_some() || !self.updates.is_empty() || self.start.is_some()
    }

    /// Returns the subject's schedule after this commit.
    ///
    /// `has_new_entry` is whether an entry with [`SortKey::NEW`] remains. It may have arrived during the lease, unseen
    /// by the holder, so it keeps the subject due.
    pub fn resolve_schedule(&self, current: Option<Schedule>, has_new_entry: bool) -> Option<Schedule> {
        let queue = current.map_or(Queue::New, |current| current.queue);
        let due_now = has_new_entry.then_some(Schedule { queue, scheduled_at: self.now });
        Schedule::merge(self.schedule, if self.next_lease.is_some() { current } else { due_now })
    }
}

/// A new sort key and metadata for an entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntryUpdate {
    /// The entry.
    pub fingerprint: Fingerprint,
    /// Its sort key.
    pub sort_key: SortKey,
    /// Its metadata.
    pub metadata: Bytes,
}

/// The result of a [`Commit`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommitResult {
    /// Also the result, with no change, if the lease already has the token of `next_lease`.
    Applied {
        /// Whether the subject has an unexpired [`Waiter`].
        has_waiter: bool,
    },
    /// The lease has another token or none, so nothing changed.
    LeaseLost,
    /// `unless_completed` applied, so nothing changed.
    Completed,
}
