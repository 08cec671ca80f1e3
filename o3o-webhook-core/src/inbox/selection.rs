//! Retrying and discarding many inbox entries at once.

use std::collections::HashMap;
use std::fmt;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Inbox;
use super::command::{Command, SubjectEntries, Tally, run_command};
use super::entry::{Due, InboxEntry};
use crate::engine::codec::{self, REJECTED_KIND};
use crate::store::{Namespace, SortKey, StoreError, StoredEntry, Subject};

/// How many subjects are changed at once, so that they share the store's syncs.
const MAX_CONCURRENT_SUBJECTS: usize = 32;

/// Which entries [`Inbox::select`] finds. An entry must meet every condition.
#[derive(Debug, Clone)]
#[must_use]
pub struct Selection {
    is_dead: bool,
    key: Option<String>,
    error: Option<String>,
}

impl Selection {
    /// Every entry: waiting, retrying or dead.
    pub fn all() -> Self {
        Self { is_dead: false, key: None, error: None }
    }

    /// Every dead letter.
    pub fn dead() -> Self {
        Self { is_dead: true, ..Self::all() }
    }

    /// Only those of this document key or job id.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Only those whose last error contains this text.
    pub fn error(self, text: impl Into<String>) -> Self {
        Self { error: Some(text.into()), ..self }
    }

    fn matches(&self, entry: &InboxEntry) -> bool {
        let key = entry.delivery.as_ref().and_then(|delivery| delivery.event().subject());
        (!self.is_dead || entry.due == Due::Never)
            && self.key.as_deref().is_none_or(|expected| key == Some(expected))
            && self.error.as_deref().is_none_or(|text| entry.last_error.as_ref().is_some_and(|it| it.contains(text)))
    }
}

/// The entries that matched a [`Selection`]. Each is checked again just before it is changed.
///
/// A document's entries are changed under one lease, so no handler starts on some before the rest are due.
/// Each method calls `progress` as it goes. After an error, what was changed stays changed.
#[must_use = "nothing changes until the entries are retried or discarded"]
pub struct Selected {
    inbox: Inbox,
    selection: Selection,
    /// In order of arrival, within a subject and by each subject's first.
    groups: Vec<SubjectEntries>,
}

impl Inbox {
    /// Finds entries, to retry or discard them together. It reads the inbox once, or with a key only that
    /// key's entries, and keeps no bodies.
    ///
    /// ```
    /// # use o3o_webhook_core::{Inbox, Selection, StoreError};
    /// # async fn example(inbox: Inbox) -> Result<(), StoreError> {
    /// let tally = inbox.select(Selection::dead().error("disk full")).await?.retry(|_| ()).await?;
    /// println!("{} entries are due", tally.changed);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn select(&self, selection: Selection) -> Result<Selected, StoreError> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        let mut visit = |stored: StoredEntry| {
            if self.is_selected(&stored, &selection) {
                groups.entry(stored.entry.subject).or_default().push((stored.id, stored.entry.fingerprint));
            }
        };
        if let Some(key) = &selection.key {
            for subject in self.list_key_subjects(key).await? {
                self.visit_subject(&subject, usize::MAX, &mut visit).await?;
            }
        } else {
            self.scan_entries(if selection.is_dead { SortKey::DEAD } else { SortKey::NEW }, 0, usize::MAX, visit)
                .await?;
        }
        let mut groups: Vec<_> =
            groups.into_iter().map(|(subject, entries)| SubjectEntries { subject, entries }).collect();
        for SubjectEntries { entries, .. } in &mut groups {
            // An entry whose sort key changes during the read can be seen twice.
            entries.sort_unstable();
            entries.dedup();
        }
        groups.sort_unstable_by_key(|group| group.entries[0]);
        Ok(Selected { inbox: self.clone(), selection, groups })
    }

    /// Returns the subjects that can have entries with `key`: in each tenant of the scope, those of the document
    /// and of the job, and those of rejected requests, which are named by their bodies.
    async fn list_key_subjects(&self, key: &str) -> Result<Vec<Subject>, StoreError> {
        let (mut subjects, mut last_scope) = (Vec::new(), None::<Namespace>);
        let mut start = Subject::from_bytes(self.scope.range().start);
        while let Some(subject) = self.find_subject(start, self.scope.as_bytes()).await? {
            let scope = subject.scope();
            if last_scope.replace(scope.clone()).as_ref() != Some(&scope) {
                subjects.extend([codec::get_key_subject(&scope, key), scope.job(key)]);
            }
            let first_rejected = scope.subject(REJECTED_KIND, "");
            start = if subject.as_bytes().starts_with(first_rejected.as_bytes()) {
                Subject::from_bytes([subjects.push_mut(subject).as_bytes(), &[0]].concat())
            } else if subject.has_tenant() && subject < first_rejected {
                first_rejected
            } else {
                subject.after_its_kind()
            };
        }
        subjects.sort();
        subjects.dedup();
        Ok(subjects)
    }

    fn is_selected(&self, stored: &StoredEntry, selection: &Selection) -> bool {
        selection.matches(&InboxEntry::new(stored.clone(), self.engine.now()))
    }
}

impl Selected {
    /// Their ids, in rising order.
    pub fn ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.groups.iter().flat_map(|group| &group.entries).map(|&(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    /// [`Inbox::retry`] for each.
    pub async fn retry(self, progress: impl FnMut(Tally) + Send) -> Result<Tally, StoreError> {
        self.apply_command(Command::Retry, progress).await
    }

    /// [`Inbox::force`] for each, so **they may overwrite newer content**.
    ///
    /// From the first entry of a document that the ordering rules would stop, they go in order of arrival.
    pub async fn force(self, progress: impl FnMut(Tally) + Send) -> Result<Tally, StoreError> {
        self.apply_command(Command::Force, progress).await
    }

    /// [`Inbox::discard`] for each.
    pub async fn discard(self, progress: impl FnMut(Tally) + Send) -> Result<Tally, StoreError> {
        self.apply_command(Command::Discard, progress).await
    }

    async fn apply_command(self, command: Command, progress: impl FnMut(Tally) + Send) -> Result<Tally, StoreError> {
        let shared = parking_lot::Mutex::new((Tally::default(), progress));
        let report = |more: Tally| {
            let (tally, progress) = &mut *shared.lock();
            tally.changed += more.changed;
            tally.gone += more.gone;
            tally.busy += more.busy;
            tally.unreadable += more.unreadable;
            progress(*tally);
        };
        let is_selected = |stored: &StoredEntry| self.inbox.is_selected(stored, &self.selection);
        let apply_to =
            async |group: &SubjectEntries| match run_command(&self.inbox.engine, group, command, &is_selected, &report)
                .await
            {
                Err(StoreError::Leased) => {
                    report(Tally { busy: group.entries.len() as u64, ..Tally::default() });
                    Ok(())
                }
                result => result,
            };
        let (mut waiting, mut running, mut result) = (self.groups.iter(), FuturesUnordered::new(), Ok(()));
        loop {
            // After an error the running ones finish, since a lease that is abandoned looks like a crash.
            while let Some(group) =
                (result.is_ok() && running.len() < MAX_CONCURRENT_SUBJECTS).then(|| waiting.next()).flatten()
            {
                running.push(apply_to(group));
            }
            let Some(ended) = running.next().await else { return result.map(|()| shared.lock().0) };
            result = result.and(ended);
        }
    }
}

impl fmt::Debug for Selected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Selected").field("selection", &self.selection).finish_non_exhaustive()
    }
}
