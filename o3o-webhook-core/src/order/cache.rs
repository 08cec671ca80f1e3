//! The part of a subject's entries that has been read, and which ranges have not.

use std::ops::Range;

use super::entry::DecodedEntry;
use super::fingerprint::Fingerprint;
use super::sort_key::{ALL, Cursor, Direction, EntryRange};

/// Beyond this many entries the cache is emptied. It exceeds all that one plan needs at once.
const MAX_ENTRIES: usize = 512;

/// What a plan needs from the store before it can continue.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Read {
    /// One page. The changes so far must be committed first.
    Page(EntryRange),
    Entry(Fingerprint),
    /// The keys of the managed document.
    Keys,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct EntryCache {
    /// By ascending cursor.
    entries: Vec<DecodedEntry>,
    /// The store may have more entries in these ranges.
    unread: Vec<Range<Cursor>>,
    /// Fingerprints that were looked up in vain.
    absent: Vec<Fingerprint>,
}

fn intersect_ranges(first: &Range<Cursor>, second: &Range<Cursor>) -> Option<Range<Cursor>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|range| !range.is_empty())
}

impl EntryCache {
    /// `entries` are all of the subject's before `unread_from`, or all of them if that is `None`.
    pub(crate) fn new(entries: Vec<DecodedEntry>, unread_from: Option<Cursor>) -> Self {
        Self { entries, unread: Vec::from_iter(unread_from.map(|start| start..ALL.end)), absent: Vec::new() }
    }

    /// `last` is the cursor at which the page ended, if it reached its limit.
    pub(crate) fn insert_page(&mut self, range: EntryRange, page: Vec<DecodedEntry>, last: Option<Cursor>) {
        if self.entries.len() >= MAX_ENTRIES {
            *self = Self::new(Vec::new(), Some(ALL.start));
        }
        let read = match (last, range.direction) {
            (None, _) => range.cursors,
            (Some(last), Direction::Ascending) => range.cursors.start..last.successor(),
            (Some(last), Direction::Descending) => last..range.cursors.end,
        };
        let outside = [ALL.start..read.start, read.end..ALL.end];
        let unread = self.unread.iter().flat_map(|gap| outside.iter().filter_map(|side| intersect_ranges(gap, side)));
        self.unread = unread.collect();
        page.into_iter().for_each(|entry| self.insert(entry));
    }

    pub(crate) fn insert_lookup(&mut self, fingerprint: Fingerprint, entry: Option<DecodedEntry>) {
        match entry {
            Some(entry) => self.insert(entry),
            None => self.absent.push(fingerprint),
        }
    }

    /// Replaces any entry with the same fingerprint.
    pub(super) fn insert(&mut self, entry: DecodedEntry) {
        self.remove(entry.fingerprint);
        self.entries.insert(self.entries.partition_point(|it| it.cursor() < entry.cursor()), entry);
    }

    pub(super) fn remove(&mut self, fingerprint: Fingerprint) {
        self.entries.retain(|entry| entry.fingerprint != fingerprint);
    }

    pub(super) fn invalidate_range(&mut self, range: Range<Cursor>) {
        self.unread.push(range);
    }

    pub(super) fn has_unread(&self, range: Range<Cursor>) -> bool {
        self.unread.iter().any(|gap| intersect_ranges(gap, &range).is_some())
    }

    /// Returns the entries in `range` that have been read, which may not be all.
    pub(super) fn list_cached(&self, range: Range<Cursor>) -> &[DecodedEntry] {
        let [start, end] = [range.start, range.end].map(|at| self.entries.partition_point(|it| it.cursor() < at));
        &self.entries[start..end]
    }

    pub(crate) fn find_entry(&self, fingerprint: Fingerprint) -> Result<Option<&DecodedEntry>, Read> {
        match self.entries.iter().find(|entry| entry.fingerprint == fingerprint) {
            None if !self.unread.is_empty() && !self.absent.contains(&fingerprint) => Err(Read::Entry(fingerprint)),
            found => Ok(found),
        }
    }

    /// Returns the subject's first `count` entries in `range`, or the read that is missing for that.
    pub(super) fn list_first(&self, range: Range<Cursor>, count: usize) -> Result<&[DecodedEntry], Read> {
        let cached = self.list_cached(range.clone());
        let end = cached.get(count - 1).map_or(range.end, DecodedEntry::cursor);
        match self.list_gaps(&range).filter(|gap| gap.start < end).min_by_key(|gap| gap.start) {
            Some(cursors) => Err(Read::Page(EntryRange { cursors, direction: Direction::Ascending })),
            None => Ok(&cached[..count.min(cached.len())]),
        }
    }

    /// Like [`list_first`](Self::list_first), from the other end. The result is ascending too.
    pub(super) fn list_last(&self, range: Range<Cursor>, count: usize) -> Result<&[DecodedEntry], Read> {
        let cached = self.list_cached(range.clone());
        let start = cached.len().checked_sub(count).map_or(range.start, |index| cached[index].cursor().successor());
        match self.list_gaps(&range).filter(|gap| gap.end > start).max_by_key(|gap| gap.end) {
            Some(cursors) => Err(Read::Page(EntryRange { cursors, direction: Direction::Descending })),
            None => Ok(&cached[cached.len().saturating_sub(count)..]),
        }
    }

    fn list_gaps(&self, range: &Range<Cursor>) -> impl Iterator<Item = Range<Cursor>> {
        self.unread.iter().filter_map(|gap| intersect_ranges(gap, range))
    }
}
