//! The numbers that rise with a subject's content.
//!
//! A save's revision is the serial of its version, unless content from outside the order has overtaken that: an
//! upload, or a save that an operator forced. The rest of its epoch then gets an offset.

use serde::{Deserialize, Serialize};

use super::version::ContentVersion;

/// More epochs than this do not have entries at once.
const MAX_OFFSETS: usize = 4;

/// The field order is part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Revisions {
    /// The highest that is known to have taken effect, or that was given to content from outside the order.
    pub(super) floor: u64,
    /// An epoch, and what is added to its serials.
    offsets: Vec<(u64, u64)>,
}

impl Revisions {
    pub(super) fn get_revision(&self, version: ContentVersion) -> u64 {
        let offset = self.offsets.iter().find(|(epoch, _)| *epoch == version.epoch).map_or(0, |&(_, offset)| offset);
        version.serial().saturating_add(offset)
    }

    /// Returns the revision of `version`, after raising it above `floor` if necessary.
    pub(super) fn assign_revision(&mut self, version: ContentVersion, floor: u64) -> u64 {
        if self.get_revision(version) <= floor {
            self.offsets.retain(|(epoch, _)| *epoch != version.epoch);
            self.offsets.truncate(MAX_OFFSETS - 1);
            self.offsets.insert(0, (version.epoch, floor.saturating_add(1) - version.serial()));
        }
        self.get_revision(version)
    }
}
