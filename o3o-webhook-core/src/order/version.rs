//! The position of an event among its subject's contents, and the decision that follows from it.

use serde::{Deserialize, Serialize};

/// Orders a subject's contents. The field order is part of the stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ContentVersion {
    /// Identifies one epoch of a key. It is above every serial that the subject had when the epoch began.
    pub(super) epoch: u64,
    pub(super) version: u64,
}

impl ContentVersion {
    /// Increases with the version. No epoch has 2^40 saves, and the cap keeps an absurd one from exhausting the range.
    pub(super) fn serial(self) -> u64 {
        self.epoch.saturating_add(self.version.min(1 << 40))
    }
}

/// Whether the ordering rules apply to an entry. The variant order is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Sequencing {
    /// A save or a `closed`.
    Ordered(ContentVersion),
    /// A job outcome, an unknown event, or one that an operator forced out of order.
    Unordered,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Decision {
    Invoke,
    /// Invoke the handler for the save that this `closed` names, then classify the `closed` again.
    SaveFirst,
    /// The invocation for this newer version may have taken effect.
    Blocked(ContentVersion),
    Duplicate,
    Stale,
    /// Content that was never handled, from before O3O forgot the key. Only an operator can order it.
    EarlierEpoch,
}
