//! What decisions and log lines need of an event. Its size does not depend on the body's.

use std::borrow::Cow;
use std::sync::Arc;

use jiff::Timestamp;

use super::fingerprint::EventHashes;
use super::keys::{Key, Session};
use crate::base::error_text::truncate_field;
use crate::event::Event;
use crate::event::delivery::Delivery;

const SAVED: &str = "document.saved";

#[derive(Debug, Clone)]
pub(crate) struct EventSummary {
    pub(crate) name: Cow<'static, str>,
    /// The document key or job id, truncated for logs.
    pub(crate) key: Option<Box<str>>,
    pub(crate) tenant: Option<Arc<str>>,
    /// Set for a save or a `closed`.
    pub(crate) document: Option<DocumentSummary>,
    /// Set if the key is a managed one.
    pub(crate) session: Option<Session>,
    pub(super) signed_at: Option<Timestamp>,
    /// `None` for a save that is recovered from a `closed`, as O3O never repeats it.
    pub(super) hashes: Option<EventHashes>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct DocumentSummary {
    pub(crate) version: u64,
    pub(crate) is_closed: bool,
    pub(super) is_final: bool,
    pub(super) timestamp: Timestamp,
    /// A prefix of the sha256, or zeros if there is no file.
    pub(super) file: [u8; 8],
}

impl EventSummary {
    pub(crate) fn new(delivery: &Delivery) -> Self {
        let event = delivery.event();
        let document = event.document().map(|document| DocumentSummary {
            version: document.version,
            is_closed: matches!(event, Event::Closed(_)),
            is_final: document.is_final,
            timestamp: document.timestamp,
            file: document.file().map(|file| file.sha256.short()).unwrap_or_default(),
        });
        Self {
            name: if let Event::Saved(_) = event {
                SAVED.into()
            } else {
                truncate_field(event.name()).to_owned().into()
            },
            key: event.subject().map(|key| truncate_field(key).into()),
            tenant: delivery.signed().tenant.clone(),
            document,
            session: Key::of(delivery).map(|key| key.session),
            signed_at: delivery.signed().signed_at(),
            hashes: Some(EventHashes::new(delivery)),
        }
    }

    pub(super) fn is_save(&self) -> bool {
        self.document.is_some_and(|document| !document.is_closed)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.document.is_some_and(|document| document.is_closed)
    }

    pub(super) fn has_same_file(&self, other: &Self) -> bool {
        let get_file = |event: &Self| event.document.map(|document| (event.session, document.version, document.file));
        get_file(self).is_some_and(|file| Some(file) == get_file(other))
    }

    /// The summary of [`Delivery::recovered_save`] for this `closed`.
    pub(super) fn to_recovered_save(&self) -> Self {
        let document = self.document.map(|closed| DocumentSummary { is_closed: false, is_final: true, ..closed });
        Self { name: SAVED.into(), document, signed_at: None, hashes: None, ..self.clone() }
    }
}
