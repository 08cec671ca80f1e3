//! Listing the subjects that are due.

use std::ops::{Range, RangeInclusive};

use jiff::Timestamp;

use super::subject::{Namespace, Subject};
use crate::order::schedule::{Queue, Route};

/// Which scheduled subjects to list.
#[derive(Debug, Clone)]
pub struct DueQuery {
    /// Only its subjects.
    pub namespace: Namespace,
    /// Only [scopes](Subject::scope) that sort after this one.
    pub after_scope: Option<Namespace>,
    /// Only this queue.
    pub queue: Queue,
    /// Only these due times.
    pub scheduled: RangeInclusive<Timestamp>,
    /// Only subjects with a live entry that has one of these routes, which are sorted.
    pub routes: Option<Vec<Route>>,
    /// The maximum number of subjects in the result.
    pub limit: usize,
    /// The maximum number from one scope. The rest of a tenant's backlog must not be read.
    pub limit_per_scope: usize,
}

impl DueQuery {
    /// The range that contains the bytes of each matching scope, and of no other.
    pub fn scope_range(&self) -> Range<Vec<u8>> {
        let Range { start, end } = self.namespace.range();
        self.after_scope.as_ref().map_or(start, |scope| [scope.as_bytes(), &[0]].concat())..end
    }
}

/// A row of [`Store::list_due`](crate::store::Store::list_due).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DueSubject {
    /// The subject.
    pub subject: Subject,
    /// When it is due.
    pub scheduled_at: Timestamp,
}
