//! The ordering rules for the events of one key or job.

use std::cmp::Ordering;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::epoch::{Epoch, EpochMatch, ObservedVersion};
use super::fingerprint::HandledEvents;
use super::rules::Rules;
use super::summary::EventSummary;
use super::version::{ContentVersion, Decision, Sequencing};

/// The field order is part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct KeyState {
    pub(super) last_handled: LastHandled,
    /// The last version that was handled in the epoch before that of `last_handled`.
    pub(super) previous_epoch_end: Option<ContentVersion>,
    pub(super) epoch: Option<Epoch>,
    pub(super) handled_events: HandledEvents,
    /// The highest version whose invocation may have taken effect, while none as high is handled.
    pub(super) in_doubt_version: Option<ContentVersion>,
}

/// The last save or `closed` that the handler finished. Times are Unix nanoseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct LastHandled {
    pub(super) version: ContentVersion,
    pub(super) timestamp: i128,
    pub(super) is_closed: bool,
    /// The timestamp of its save, if that was a final one.
    pub(super) final_save_at: Option<i128>,
}

impl KeyState {
    /// Also returns whether the version counter has restarted. `new_epoch` is the id for an epoch that the event
    /// starts, and its timestamp is believed if that was not in the future at `as_of`.
    pub(super) fn assign_version(
        &mut self,
        event: &EventSummary,
        rules: &Rules,
        new_epoch: u64,
        as_of: Timestamp,
    ) -> Result<(Sequencing, bool), Decision> {
        if self.has_handled(event) {
            return Err(Decision::Duplicate);
        }
        let Some(observed) = ObservedVersion::new(event, rules, as_of) else {
            return Ok((Sequencing::Unordered, false));
        };
        let (epoch, handled) = (self.epoch.get_or_insert_with(|| Epoch::new(new_epoch)), self.last_handled.version);
        let handled_version = if handled.epoch == epoch.id { handled.version } else { 0 };
        let epoch_match = epoch.match_event(&observed, rules.reuse_window, handled_version)?;
        let is_new_epoch = epoch_match != EpochMatch::Same;
        let has_restarted = is_new_epoch && observed.version <= epoch.get_newest().version;
        let version =
            ContentVersion { epoch: if is_new_epoch { new_epoch } else { epoch.id }, version: observed.version };
        let decision = self.last_handled.classify_version(version, &observed);
        if decision != Decision::Duplicate {
            epoch.insert_event(&observed, epoch_match, new_epoch);
        }
        match decision {
            Decision::Duplicate | Decision::Stale => Err(decision),
            _ => Ok((Sequencing::Ordered(version), has_restarted)),
        }
    }

    pub(super) fn classify_event(
        &self,
        event: &EventSummary,
        version: Option<ContentVersion>,
        rules: &Rules,
        now: Timestamp,
    ) -> Decision {
        if self.has_handled(event) {
            return Decision::Duplicate;
        }
        let Some((version, observed)) = version.zip(ObservedVersion::new(event, rules, now)) else {
            return Decision::Invoke;
        };
        let handled = self.last_handled;
        if version.epoch < handled.version.epoch {
            let is_superseded = self.previous_epoch_end.is_some_and(|end| end.epoch == version.epoch && end >= version);
            let age = handled.timestamp.saturating_sub(observed.timestamp).max(0).unsigned_abs();
            let is_old = rules.reuse_window.is_some_and(|window| age > window.as_nanos());
            let is_stale =
                is_superseded || version.version == 0 || (is_old && version.version <= handled.version.version);
            return if is_stale { Decision::Stale } else { Decision::EarlierEpoch };
        }
        match (handled.classify_version(version, &observed), self.in_doubt_version) {
            (Decision::Invoke | Decision::SaveFirst, Some(in_doubt)) if version < in_doubt => {
                Decision::Blocked(in_doubt)
            }
            (decision, _) => decision,
        }
    }

    pub(super) fn record_handled(&mut self, event: &EventSummary, version: Option<ContentVersion>) {
        event.hashes.into_iter().for_each(|hashes| self.handled_events.insert(hashes));
        let Some((version, document)) = version.zip(event.document) else { return };
        let previous = self.last_handled;
        if version.epoch > previous.version.epoch && previous.version.version > 0 {
            self.previous_epoch_end = Some(previous.version);
        }
        let (timestamp, is_closed) = (document.timestamp.as_nanosecond(), document.is_closed);
        let final_save_at = if is_closed { previous.final_save_at } else { document.is_final.then_some(timestamp) };
        self.last_handled = LastHandled { version, timestamp, is_closed, final_save_at };
        self.in_doubt_version.take_if(|in_doubt| *in_doubt <= version);
    }

    pub(super) fn record_in_doubt(&mut self, version: Option<ContentVersion>) {
        if version > Some(self.last_handled.version) {
            self.in_doubt_version = self.in_doubt_version.max(version);
        }
    }

    fn has_handled(&self, event: &EventSummary) -> bool {
        event.hashes.is_some_and(|hashes| self.handled_events.contains(hashes))
    }
}

impl LastHandled {
    fn classify_version(&self, version: ContentVersion, event: &ObservedVersion) -> Decision {
        let is_closed = self.is_closed && event.is_comparable_to(self.timestamp) && event.timestamp <= self.timestamp;
        match (version.cmp(&self.version), event.is_closed) {
            (Ordering::Less, _) => Decision::Stale,
            (Ordering::Equal, true) if !is_closed => Decision::Invoke,
            (Ordering::Equal, _) => Decision::Duplicate,
            (Ordering::Greater, true) if version.version > 0 => Decision::SaveFirst,
            (Ordering::Greater, _) => Decision::Invoke,
        }
    }
}
