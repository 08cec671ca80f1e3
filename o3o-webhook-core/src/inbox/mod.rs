//! Operator commands: list, count, retry, force and discard.

pub(crate) mod command;
pub(crate) mod entry;
mod event_id;
pub(crate) mod selection;
pub(crate) mod status;

use std::fmt;
use std::sync::Arc;

use crate::engine::codec;
use crate::engine::context::{Engine, Settings};
use crate::engine::timeout::run_with_timeout;
use crate::order::sort_key::ALL;
use crate::store::{Counts, Cursor, Direction, EntryRange, Namespace, PageLimit, ScanQuery, SortKey};
use crate::store::{Store, StoreError, StoredEntry, Subject};
use command::{Command, SubjectEntries, run_command};
use entry::InboxEntry;

/// What an operator's read has in memory at a time.
const PAGE_LIMIT: PageLimit = PageLimit { count: 128, bytes: 4 << 20 };

/// Counts, lists, retries and discards inbox entries. It is safe to use while the application runs.
///
/// Get it from [`Receiver::inbox`](crate::Receiver::inbox) or, with no secrets, from [`Inbox::new`].
#[derive(Clone)]
pub struct Inbox {
    pub(crate) engine: Arc<Engine>,
    /// The namespace, or one tenant's part of it.
    scope: Namespace,
}

impl Inbox {
    /// The inbox of a store's default namespace.
    pub fn new(store: impl Store) -> Self {
        Self::from_engine(Engine::new(Arc::new(store), Settings::default()))
    }

    pub(crate) fn from_engine(engine: Arc<Engine>) -> Self {
        Self { scope: engine.settings.namespace.clone(), engine }
    }

    /// The inbox of another namespace in the same store.
    pub fn namespace(self, name: &str) -> Self {
        Self::from_engine(Engine::new(
            self.engine.store.clone(),
            Settings { namespace: Namespace::new(name), ..self.engine.settings.clone() },
        ))
    }

    /// Only the entries and keys of this [tenant](crate::Tenants). The empty name narrows nothing.
    pub fn tenant(self, name: &str) -> Self {
        Self { scope: self.engine.settings.namespace.tenant(name), ..self }
    }

    /// How many entries are ready, retrying and dead.
    pub async fn count(&self) -> Result<Counts, StoreError> {
        self.engine.store.count_entries(self.scope.clone(), self.engine.now()).await
    }

    /// Up to `limit` entries, oldest first. `after` is 0, or the last id of the page before.
    pub async fn list(&self, after: u64, limit: usize) -> Result<Vec<InboxEntry>, StoreError> {
        self.list_entries(SortKey::NEW, after, limit).await
    }

    /// [`list`](Self::list), for dead letters only.
    pub async fn dead_letters(&self, after: u64, limit: usize) -> Result<Vec<InboxEntry>, StoreError> {
        self.list_entries(SortKey::DEAD, after, limit).await
    }

    /// The entry with this id, if it is still there.
    pub async fn get(&self, id: u64) -> Result<Option<InboxEntry>, StoreError> {
        Ok(self.find_entry(id).await?.map(|stored| InboxEntry::new(stored, self.engine.now())))
    }

    /// Makes an entry due at once, with a new allowance of retries. Returns whether it was there.
    ///
    /// It goes through the ordering rules again, so it cannot overwrite newer content.
    pub async fn retry(&self, id: u64) -> Result<bool, StoreError> {
        self.change_entry(id, Command::Retry).await
    }

    /// Like [`retry`](Self::retry), but the handler gets the event whatever the ordering rules say.
    ///
    /// A save gets a revision above all before it, so **it may overwrite newer content**. A `closed` comes
    /// without its save. If the subject's state is corrupt, it starts afresh.
    pub async fn force(&self, id: u64) -> Result<bool, StoreError> {
        self.change_entry(id, Command::Force).await
    }

    /// Deletes an entry for good. Returns whether it was there.
    pub async fn discard(&self, id: u64) -> Result<bool, StoreError> {
        self.change_entry(id, Command::Discard).await
    }

    async fn change_entry(&self, id: u64, command: Command) -> Result<bool, StoreError> {
        let Some(stored) = self.find_entry(id).await? else { return Ok(false) };
        if command != Command::Discard {
            codec::decode_entry(&stored, None)?;
        }
        let entries = SubjectEntries { subject: stored.entry.subject, entries: vec![(id, stored.entry.fingerprint)] };
        let changed = parking_lot::Mutex::new(false);
        run_command(&self.engine, &entries, command, &|_| true, &|tally| *changed.lock() |= tally.changed > 0).await?;
        Ok(changed.into_inner())
    }

    async fn list_entries(
        &self,
        min_sort_key: SortKey,
        after_id: u64,
        limit: usize,
    ) -> Result<Vec<InboxEntry>, StoreError> {
        let mut entries = Vec::new();
        self.scan_entries(min_sort_key, after_id, limit, |stored| {
            entries.push(InboxEntry::new(stored, self.engine.now()))
        })
        .await?;
        Ok(entries)
    }

    /// Visits up to `limit` entries of the scope, by ascending id.
    async fn scan_entries(
        &self,
        min_sort_key: SortKey,
        mut after_id: u64,
        mut limit: usize,
        mut visit: impl FnMut(StoredEntry),
    ) -> Result<(), StoreError> {
        while limit > 0 {
            let query = ScanQuery { namespace: self.scope.clone(), after_id, min_sort_key };
            let page_limit = PageLimit { count: limit.min(PAGE_LIMIT.count), ..PAGE_LIMIT };
            let page = self.engine.store.scan_entries(query, page_limit).await?;
            limit = if page_limit.is_reached_by(&page) { limit.saturating_sub(page.len()) } else { 0 };
            after_id = page.last().map_or(after_id, |last| last.id);
            page.into_iter().for_each(&mut visit);
        }
        Ok(())
    }

    /// Visits up to `limit` entries of one subject, by ascending sort key.
    async fn visit_subject(
        &self,
        subject: &Subject,
        mut limit: usize,
        mut visit: impl FnMut(StoredEntry),
    ) -> Result<(), StoreError> {
        let mut cursors = Some(ALL);
        while let Some(range) = cursors.take().filter(|_| limit > 0) {
            let page_limit = PageLimit { count: limit.min(PAGE_LIMIT.count), ..PAGE_LIMIT };
            let query = EntryRange { cursors: range.clone(), direction: Direction::Ascending };
            let page = self.engine.store.list_entries(subject.clone(), query, page_limit).await?;
            // A store seeks to an id only within one sort key, so a long run of equal keys is read by itself.
            cursors = match page.last().filter(|_| page_limit.is_reached_by(&page)).map(StoredEntry::cursor) {
                Some(last) if page[0].entry.sort_key == last.sort_key => {
                    Some(last.successor()..Cursor::span(last.sort_key, last.sort_key).end)
                }
                Some(last) => Some(last.successor()..ALL.end),
                None => (range.end != ALL.end).then_some(range.end..ALL.end),
            };
            limit = limit.saturating_sub(page.len());
            page.into_iter().for_each(&mut visit);
        }
        Ok(())
    }

    async fn find_entry(&self, id: u64) -> Result<Option<StoredEntry>, StoreError> {
        let mut found = None;
        run_with_timeout(self.scan_entries(SortKey::NEW, id.saturating_sub(1), 1, |stored| found = Some(stored)))
            .await?;
        Ok(found.filter(|stored| stored.id == id))
    }

    /// Returns the store's first subject at or after `start`, if it begins with `prefix`.
    async fn find_subject(&self, start: Subject, prefix: &[u8]) -> Result<Option<Subject>, StoreError> {
        Ok(self
            .engine
            .store
            .list_subjects(start, 1)
            .await?
            .pop()
            .filter(|subject| subject.as_bytes().starts_with(prefix)))
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("namespace", &self.engine.settings.namespace).finish_non_exhaustive()
    }
}
