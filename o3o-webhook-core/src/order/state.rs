//! What is stored about a subject, apart from its entries.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::entry::DecodedEntry;
use super::epoch::Epoch;
use super::key_state::KeyState;
use super::keys::{Key, Session};
use super::retry::RetryState;
use super::revisions::Revisions;
use super::rules::Rules;
use super::version::{ContentVersion, Decision};

/// A document has several keys with events only when old sessions linger.
const MAX_KEYS: usize = 4;

/// The field order is part of the stored format. Format 2 has one more field at the end, which is not read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    /// Only a managed document has several: first the key that gave it content last, which is never
    /// evicted, and then the others from least to most recently used.
    pub(super) keys: Vec<(Option<Session>, KeyState)>,
    pub(super) revisions: Revisions,
    /// Present while the subject has a sorted live entry. Without it, entries run in order of arrival.
    pub(super) retry: Option<RetryState>,
}

impl State {
    /// Returns the version that was handled last under `key`, and whether it is closed.
    pub(crate) fn get_last_handled(&self, key: &str) -> Option<(u64, bool)> {
        let handled = self.get_key(Key::parse(key).map(|key| key.session))?.last_handled;
        (handled.version.version > 0 || handled.is_closed).then_some((handled.version.version, handled.is_closed))
    }

    pub(super) fn classify_entry(&self, entry: &DecodedEntry, rules: &Rules, now: Timestamp) -> Decision {
        let classify = |key: &KeyState| key.classify_event(&entry.event, entry.content_version(), rules, now);
        self.get_key(entry.event.session).map_or_else(|| classify(&KeyState::default()), classify)
    }

    pub(super) fn list_in_doubt_versions(&self) -> Vec<ContentVersion> {
        self.keys.iter().filter_map(|(_, key)| key.in_doubt_version).collect()
    }

    /// For a save that is about to become the content. The result is the same after a crash.
    pub(super) fn assign_revision(&mut self, session: Option<Session>, version: ContentVersion) -> u64 {
        let in_doubt = self.get_key(session).and_then(|key| key.in_doubt_version).filter(|&it| it != version);
        let floor = self.revisions.floor.max(in_doubt.map_or(0, |it| self.revisions.get_revision(it)));
        self.revisions.assign_revision(version, floor)
    }

    /// Returns the highest revision that may have taken effect.
    fn get_highest_effect(&self) -> u64 {
        let in_doubt = self.list_in_doubt_versions().into_iter();
        in_doubt.map(|version| self.revisions.get_revision(version)).fold(self.revisions.floor, u64::max)
    }

    /// Returns a revision above all so far, for content from outside the order. It is `previous`, which the
    /// same content had in its last invocation, if no other content has come in between.
    pub(super) fn assign_unordered_revision(&mut self, previous: u64, now: Timestamp) -> u64 {
        if previous == 0 || previous != self.revisions.floor || previous < self.get_highest_effect() {
            self.revisions.floor = self.get_next_serial(now);
        }
        self.revisions.floor
    }

    /// It follows the clock, so that revisions also rise when the state has been pruned. It has whole
    /// milliseconds, as stores do, so that a rerun gets the same.
    pub(super) fn get_next_serial(&self, now: Timestamp) -> u64 {
        let newest = self.keys.iter().map(|(_, key)| key.epoch.as_ref().map(Epoch::get_newest).unwrap_or_default());
        let highest =
            newest.map(|version| self.revisions.get_revision(version)).fold(self.get_highest_effect(), u64::max);
        highest.saturating_add(1).max(now.as_millisecond().saturating_mul(1000).try_into().unwrap_or_default())
    }

    pub(super) fn get_key(&self, session: Option<Session>) -> Option<&KeyState> {
        self.keys.iter().find(|(it, _)| *it == session).map(|(_, key)| key)
    }

    pub(super) fn get_key_mut(&mut self, session: Option<Session>) -> &mut KeyState {
        let index = self.touch_key(session);
        &mut self.keys[index].1
    }

    /// Protects the key of a save that is about to become the content from eviction.
    pub(super) fn pin_key(&mut self, session: Option<Session>) {
        let index = self.touch_key(session);
        self.keys.swap(0, index);
    }

    /// Finds or inserts a key, marks it as most recently used, and returns its index.
    fn touch_key(&mut self, session: Option<Session>) -> usize {
        match self.keys.iter().position(|(it, _)| *it == session) {
            Some(0) => return 0,
            Some(index) => self.keys[index..].rotate_left(1),
            None => {
                if self.keys.len() >= MAX_KEYS {
                    self.keys.remove(1);
                }
                self.keys.reserve_exact(1);
                self.keys.push((session, KeyState::default()));
            }
        }
        self.keys.len() - 1
    }
}
