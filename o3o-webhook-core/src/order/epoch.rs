//! Detects that O3O has forgotten a key, and counts its versions from 1 again.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::rules::Rules;
use super::summary::EventSummary;
use super::version::{ContentVersion, Decision};
use crate::base::clock;

const SECOND: i128 = 1_000_000_000;
/// O3O's last delivery attempt starts 70 s after the first, or 90 s if the two before it timed out.
const RETRY_SPAN: i128 = 120 * SECOND;
/// An epoch keeps its first save and its last seven, and up to the maximum while they can still be retried.
const MIN_KNOWN_SAVES: usize = 8;
const MAX_KNOWN_SAVES: usize = 32;

/// The saves of one epoch of a key that have arrived, handled or not. The field order is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Epoch {
    pub(super) id: u64,
    /// By ascending version. A `closed` reports its save too.
    saves: Vec<KnownSave>,
    /// The timestamp of the newest event, in Unix nanoseconds.
    newest_at: Option<i128>,
    previous: Option<PreviousEpoch>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct PreviousEpoch {
    saves: Vec<KnownSave>,
    newest_at: Option<i128>,
    /// The earliest timestamp that is known to be of the next epoch.
    ended_by: i128,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct KnownSave {
    version: u64,
    file: [u8; 8],
    /// The Unix second by which it had been made.
    made_by: i64,
}

/// The ordering fields of a save or a `closed`. Times are Unix nanoseconds.
pub(super) struct ObservedVersion {
    pub(super) version: u64,
    pub(super) is_closed: bool,
    pub(super) timestamp: i128,
    file: [u8; 8],
    /// When O3O made this delivery attempt. A replay arrives later, but cannot change it.
    signed_at: i128,
    /// Timestamps after this are in the future.
    horizon: i128,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum EpochMatch {
    Same,
    New,
    /// A new one, so much later that timestamps alone distinguish the two.
    AfterGap,
}

impl ObservedVersion {
    pub(super) fn new(event: &EventSummary, rules: &Rules, now: Timestamp) -> Option<Self> {
        let document = event.document?;
        let signed_at = event.signed_at.unwrap_or(now).clamp(clock::before(now, rules.tolerance), now);
        Some(Self {
            version: document.version,
            is_closed: document.is_closed,
            timestamp: document.timestamp.as_nanosecond(),
            file: document.file,
            signed_at: signed_at.as_nanosecond(),
            horizon: clock::after(now, rules.tolerance).as_nanosecond(),
        })
    }

    /// A timestamp in the future came from a clock that has been corrected since, unless this event's did too.
    pub(super) fn is_comparable_to(&self, timestamp: i128) -> bool {
        timestamp <= self.horizon || self.timestamp > self.horizon
    }

    fn contradicts(&self, saves: &[KnownSave]) -> bool {
        saves.iter().any(|save| save.version == self.version && save.file != self.file)
    }

    fn matches_save(&self, save: &KnownSave) -> bool {
        (save.version, save.file) == (self.version, self.file)
    }
}

impl Epoch {
    pub(super) fn new(id: u64) -> Self {
        Self { id, saves: Vec::new(), newest_at: None, previous: None }
    }

    /// Format 1 stored only the last event.
    pub(super) fn from_format_1(version: u64, file: [u8; 8], at: i128) -> Self {
        let (mut epoch, is_closed) = (Self::new(0), false);
        epoch.insert_event(
            &ObservedVersion { version, is_closed, timestamp: at, file, signed_at: at, horizon: at },
            EpochMatch::Same,
            0,
        );
        epoch
    }

    pub(super) fn get_newest(&self) -> ContentVersion {
        ContentVersion { epoch: self.id, version: get_last_version(&self.saves) }
    }

    /// `handled_version` is the highest of this epoch that the handler has finished.
    pub(super) fn match_event(
        &self,
        event: &ObservedVersion,
        reuse_window: Option<Duration>,
        handled_version: u64,
    ) -> Result<EpochMatch, Decision> {
        let (Some(window), Some(newest_at)) = (reuse_window, self.newest_at) else { return Ok(EpochMatch::Same) };
        // A retry keeps the timestamp that a wrong clock gave it, so it may look later than it was made.
        let is_misdated = event.timestamp > event.horizon
            && newest_at <= event.horizon
            && event.signed_at.saturating_sub(newest_at) <= RETRY_SPAN;
        let offset = if is_misdated {
            Some(0)
        } else {
            event.is_comparable_to(newest_at).then(|| event.timestamp.saturating_sub(newest_at))
        };
        let is_far = offset.is_some_and(|offset| offset.unsigned_abs() > window.as_nanos());
        let is_after = offset.is_none_or(|offset| offset > 0);
        let contradicts = event.contradicts(&self.saves);
        let closes_newest =
            event.is_closed && self.saves.last().map_or(event.version == 0, |save| event.matches_save(save));

        if is_after && !closes_newest && (contradicts || is_far || self.is_too_late_for_retry(event)) {
            return Ok(if is_far { EpochMatch::AfterGap } else { EpochMatch::New });
        }
        if let Some(previous) = &self.previous
            && !self.saves.iter().any(|save| event.matches_save(save))
            && event.is_comparable_to(previous.ended_by)
            && (event.timestamp < previous.ended_by || (is_misdated && previous.ended_by <= event.horizon))
        {
            let is_unseen = event.version > get_last_version(&self.saves).min(get_last_version(&previous.saves));
            let is_known = previous.saves.iter().any(|save| event.matches_save(save));
            let is_older = previous.newest_at.is_some_and(|at| event.is_comparable_to(at) && event.timestamp <= at);
            if is_unseen && !is_known && (is_older || !event.contradicts(&previous.saves)) {
                return Err(Decision::EarlierEpoch);
            } else if is_known || event.version == 0 || is_older {
                return Err(Decision::Stale);
            }
        }
        match (is_far && !is_after, contradicts) {
            (true, _) if event.version <= handled_version => Err(Decision::Stale),
            (true, _) | (_, true) => Err(Decision::EarlierEpoch),
            (false, false) => Ok(EpochMatch::Same),
        }
    }

    /// Whether every delivery attempt of this version in this epoch was over before the event's timestamp.
    fn is_too_late_for_retry(&self, event: &ObservedVersion) -> bool {
        self.saves.iter().any(|save| {
            // A save's version was made before the save was sent. A `closed` may come any time after its own.
            let is_later = save.version > event.version || (save.version == event.version && !event.is_closed);
            let has_same_clock = (save.timestamp() > event.horizon) == (event.timestamp > event.horizon);
            is_later && has_same_clock && save.is_beyond_retries(event)
        })
    }

    /// `new_id` is for the epoch that the event starts, if it does.
    pub(super) fn insert_event(&mut self, event: &ObservedVersion, epoch_match: EpochMatch, new_id: u64) {
        if epoch_match != EpochMatch::Same {
            let Self { saves, newest_at, .. } = std::mem::replace(self, Self::new(new_id));
            self.previous = (epoch_match == EpochMatch::New).then_some(PreviousEpoch {
                saves,
                newest_at,
                ended_by: event.timestamp,
            });
        }
        // The epoch's first event may have been a retry with a new timestamp.
        if let Some(previous) = &mut self.previous
            && event.is_comparable_to(previous.ended_by)
            && (self.saves.iter().any(|save| event.matches_save(save)) || event.contradicts(&previous.saves))
        {
            previous.ended_by = previous.ended_by.min(event.timestamp);
        }
        if event.version >= get_last_version(&self.saves) {
            self.newest_at = Some(event.timestamp);
        }
        if let (1.., Err(index)) = (event.version, self.saves.binary_search_by_key(&event.version, |save| save.version))
        {
            let made_by = event.timestamp.div_euclid(SECOND).try_into().unwrap_or(i64::MAX);
            self.saves.insert(index, KnownSave { version: event.version, file: event.file, made_by });
        }
        // Once the next save is beyond its retries, the timestamp reveals a repeated version, and the sha256 is needless.
        while self.saves.len() > MAX_KNOWN_SAVES
            || (self.saves.len() > MIN_KNOWN_SAVES && self.saves[2].is_beyond_retries(event))
        {
            self.saves.remove(1);
        }
    }
}

impl KnownSave {
    fn timestamp(&self) -> i128 {
        i128::from(self.made_by) * SECOND
    }

    fn is_beyond_retries(&self, event: &ObservedVersion) -> bool {
        event.timestamp.saturating_sub(self.timestamp()) > RETRY_SPAN
    }
}

fn get_last_version(saves: &[KnownSave]) -> u64 {
    saves.last().map_or(0, |save| save.version)
}
