//! An id for an event, for a system further on that drops what it has seen before.

use super::Inbox;
use super::command::get_entry;
use crate::engine::codec;
use crate::event::delivery::{Delivery, uuid};
use crate::event::{Checksum, Event};
use crate::order::fingerprint::undated;
use crate::store::{Entry, StoreError};

impl Inbox {
    /// For a handler: a UUID that is the same on every try of its event, and that no other event has.
    ///
    /// Unlike [`Delivery::id`], it survives a replay under another delivery id, so it can serve as an
    /// idempotency key. For a `closed` or an unknown event it reads the store.
    pub async fn event_id(&self, delivery: &Delivery) -> Result<String, StoreError> {
        let entry = codec::create_insertion(&self.engine.settings.namespace, delivery, None, self.engine.now()).entry;
        let of = |parts: &[&[u8]]| {
            let kind = [entry.subject.as_bytes(), delivery.event().name().as_bytes()];
            uuid(Checksum::of_parts(&[&kind, parts].concat()).short())
        };
        Ok(match delivery.event() {
            // The link tells two epochs of a key apart, even with equal content.
            Event::Saved(saved) => {
                let file = saved.file();
                of(&[&saved.version.to_le_bytes(), file.sha256.as_bytes(), file.url.expose().as_bytes()])
            }
            Event::JobDone(_) | Event::JobFailed(_) => of(&[]),
            Event::Closed(closed) => {
                let sha256 = closed.file().map(|file| file.sha256.0).unwrap_or_default();
                of(&[&closed.version.to_le_bytes(), &sha256, self.first_id(&entry, delivery).await?.as_bytes()])
            }
            Event::Unknown(_) => of(&[&undated(delivery), self.first_id(&entry, delivery).await?.as_bytes()]),
        })
    }

    /// The delivery id with which the event entered the inbox. O3O's retry has the same one, whatever its
    /// date, and a replay under another one finds the entry that is there.
    async fn first_id(&self, entry: &Entry, delivery: &Delivery) -> Result<String, StoreError> {
        match get_entry(&self.engine, &entry.subject, entry.fingerprint).await? {
            Some(stored) => Ok(codec::decode_payload(&stored.entry)?.0.id),
            None => Ok(delivery.id().to_owned()),
        }
    }
}
