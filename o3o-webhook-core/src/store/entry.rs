//! Inbox entries, as a store sees them.

use std::fmt;

use bytes::Bytes;
use jiff::Timestamp;

use super::subject::{Namespace, Subject};
use crate::order::fingerprint::Fingerprint;
use crate::order::schedule::{Route, Schedule};
use crate::order::sort_key::{Cursor, SortKey};

/// Which of a namespace's entries to scan.
#[derive(Debug, Clone)]
pub struct ScanQuery {
    /// Only subjects in its [range](Namespace::range).
    pub namespace: Namespace,
    /// Only higher ids.
    pub after_id: u64,
    /// Only this sort key and higher ones.
    pub min_sort_key: SortKey,
}

/// Bounds a page. It ends with the entry that reaches either limit, so it is empty only if nothing matches.
#[derive(Debug, Clone, Copy)]
pub struct PageLimit {
    /// The number of entries; at least 1.
    pub count: usize,
    /// The sum of their payload lengths; at least 1.
    pub bytes: usize,
}

impl PageLimit {
    /// Whether more entries may follow `page`.
    pub fn is_reached_by(self, page: &[StoredEntry]) -> bool {
        page.len() >= self.count || page.iter().map(|stored| stored.entry.payload.len()).sum::<usize>() >= self.bytes
    }

    /// Takes one page from `entries`, and does not advance the iterator beyond it.
    pub fn take_page<E>(self, entries: impl Iterator<Item = Result<StoredEntry, E>>) -> Result<Vec<StoredEntry>, E> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for stored in entries.take(self.count) {
            bytes += page.push_mut(stored?).entry.payload.len();
            if bytes >= self.bytes {
                break;
            }
        }
        Ok(page)
    }
}

/// An event in the inbox.
#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    /// What it is about.
    pub subject: Subject,
    /// Equal for copies of one event.
    pub fingerprint: Fingerprint,
    /// When it first arrived. A store keeps milliseconds.
    pub received_at: Timestamp,
    /// Its order among its subject's entries.
    pub sort_key: SortKey,
    /// Where it arrived, if it came inline.
    pub route: Option<Route>,
    /// The event, opaque to the store. It never changes.
    pub payload: Bytes,
    /// The core's record of the entry's invocations, opaque to the store. It may be empty.
    pub metadata: Bytes,
}

/// Omits the payload, which contains a signed link.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { subject, sort_key, .. } = self;
        f.debug_struct("Entry").field("subject", subject).field("sort_key", sort_key).finish_non_exhaustive()
    }
}

/// Adds an entry. It changes nothing if the subject already has one with that fingerprint.
#[derive(Debug, Clone)]
pub struct Insertion {
    /// The entry.
    pub entry: Entry,
    /// [Merged](Schedule::merge) into the subject's schedule.
    pub schedule: Option<Schedule>,
}

/// An [`Entry`] as a store returns it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoredEntry {
    /// Positive, ascending in order of insertion, and never reused.
    pub id: u64,
    /// The entry.
    pub entry: Entry,
    /// Its subject's schedule.
    pub schedule: Option<Schedule>,
}

impl StoredEntry {
    /// Its position among its subject's entries.
    pub fn cursor(&self) -> Cursor {
        Cursor { sort_key: self.entry.sort_key, id: self.id }
    }
}

/// The size of an inbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// Live entries whose subject is due, or being handled.
    pub ready: u64,
    /// Live entries whose subject is scheduled for later.
    pub retrying: u64,
    /// Dead letters.
    pub dead: u64,
    /// When the live entry with the lowest id was received.
    pub oldest: Option<Timestamp>,
}
