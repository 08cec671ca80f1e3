//! The order of a subject's entries: new ones, then saves and closes by version, unordered events, dead letters.

use std::ops::Range;

use super::version::ContentVersion;

const FIRST_ORDERED: i64 = 1 << 47;
pub(super) const FIRST_UNORDERED: i64 = 1 << 62;

pub(crate) const NEW: Range<Cursor> = Cursor::first_of(0)..Cursor::first_of(1);
pub(crate) const ORDERED: Range<Cursor> = NEW.end..Cursor::first_of(FIRST_UNORDERED);
pub(crate) const UNORDERED: Range<Cursor> = ORDERED.end..DEAD.start;
pub(crate) const DEAD: Range<Cursor> = Cursor::span(SortKey::DEAD, SortKey::DEAD);
pub(crate) const LIVE: Range<Cursor> = NEW.start..DEAD.start;
pub(crate) const ALL: Range<Cursor> = NEW.start..DEAD.end;

/// Orders a subject's entries, with their ids to break ties. The core chooses it, and it is never negative.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey(pub i64);

impl SortKey {
    /// The core has not sorted the entry yet.
    pub const NEW: Self = Self(0);
    /// A dead letter. Every other entry is *live*.
    pub const DEAD: Self = Self(i64::MAX);

    /// Returns the sort keys of a version's save and of its `closed`.
    pub(super) fn of_version(version: ContentVersion) -> (Self, Self) {
        let serial = i64::try_from(version.serial()).unwrap_or(i64::MAX);
        let save = serial.saturating_mul(2).saturating_add(FIRST_ORDERED).min(FIRST_UNORDERED - 2);
        (Self(save), Self(save + 1))
    }
}

/// A position among a subject's entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    /// Compared first.
    pub sort_key: SortKey,
    /// At most `i64::MAX`.
    pub id: u64,
}

impl Cursor {
    /// The range of all entries whose sort key is from `first` to `last`, inclusive.
    pub const fn span(first: SortKey, last: SortKey) -> Range<Self> {
        Self { sort_key: first, id: 0 }..Self { sort_key: last, id: i64::MAX as u64 }
    }

    const fn first_of(sort_key: i64) -> Self {
        Self { sort_key: SortKey(sort_key), id: 0 }
    }

    pub(crate) fn successor(self) -> Self {
        Self { id: self.id + 1, ..self }
    }
}

/// The end from which a range is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// The lowest cursor first.
    Ascending,
    /// The highest cursor first.
    Descending,
}

/// Which of a subject's entries to list, and in what order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntryRange {
    /// The start is never after the end.
    pub cursors: Range<Cursor>,
    /// The order of the result.
    pub direction: Direction,
}
