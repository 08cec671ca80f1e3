//! An inbox entry, as an operator sees it.

use std::fmt;

use bytes::Bytes;
use jiff::Timestamp;

use crate::base::error_text::describe;
use crate::engine::codec;
use crate::event::delivery::Delivery;
use crate::order::entry::EntryMetadata;
use crate::store::{SortKey, StoredEntry};

/// An event in the inbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct InboxEntry {
    /// Rises in order of arrival, and is never used twice.
    pub id: u64,
    /// The event. It is `None` only if it is unreadable, and `last_error` then says why.
    pub delivery: Option<Delivery>,
    /// Whose it is, if the receiver has tenants.
    pub tenant: Option<String>,
    /// When it first arrived.
    pub received_at: Timestamp,
    /// When its document or job is next tried. [`Due::Never`] marks a dead letter.
    pub due: Due,
    /// How often it has failed.
    pub attempts: u32,
    /// How often its process has died while running it again after a crash.
    pub crashes: u32,
    /// Why it last failed.
    pub last_error: Option<String>,
    body: Bytes,
}

/// When an entry is to be handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// As soon as possible.
    Now,
    /// At this time, after a failure.
    At(Timestamp),
    /// Not until an operator says so: a dead letter.
    Never,
}

impl InboxEntry {
    /// The body as it was signed, even if it is unreadable. It contains the download link.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    pub(super) fn new(StoredEntry { id, entry, schedule }: StoredEntry, now: Timestamp) -> Self {
        let (delivery, metadata, tenant, body) = match codec::decode_payload(&entry) {
            Ok((signed, metadata)) => (signed.clone().parse().ok(), metadata, signed.tenant, signed.body),
            Err(error) => {
                (None, EntryMetadata { last_error: Some(describe(&error)), ..Default::default() }, None, entry.payload)
            }
        };
        let EntryMetadata { attempts, crash_count, last_error, retried_at, delayed_until, .. } = metadata;
        let is_untried = entry.sort_key == SortKey::NEW && (attempts == 0 || retried_at.is_some());
        let due = match schedule.map(|schedule| schedule.scheduled_at).max(delayed_until) {
            _ if entry.sort_key == SortKey::DEAD => Due::Never,
            Some(due_at) if due_at > now || !is_untried => Due::At(due_at),
            _ => Due::Now,
        };
        let (tenant, crashes) = (tenant.as_deref().map(str::to_owned), crash_count.saturating_sub(1));
        Self { id, delivery, tenant, received_at: entry.received_at, due, attempts, crashes, last_error, body }
    }
}

/// Without the body, which holds a signed link.
impl fmt::Debug for InboxEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InboxEntry")
            .field("id", &self.id)
            .field("delivery", &self.delivery)
            .field("received_at", &self.received_at)
            .field("due", &self.due)
            .field("attempts", &self.attempts)
            .field("crashes", &self.crashes)
            .field("last_error", &self.last_error)
            .finish_non_exhaustive()
    }
}
