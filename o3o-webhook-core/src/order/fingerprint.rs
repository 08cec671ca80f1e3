//! Hashes that recognise a copy of an event: in the inbox, and among what has been handled.

use serde::{Deserialize, Serialize};

use super::keys::Key;
use crate::event::delivery::Delivery;
use crate::event::{Checksum, Event};

/// A hash that is equal for copies of one event. It identifies an entry among those of its subject.
pub type Fingerprint = [u8; 16];

/// A save's version already makes its retry a duplicate, so these matter only around a new epoch.
const SAVES: usize = 4;
/// For other events they are all there is. This many cannot pass while a request can be replayed.
const OTHERS: usize = 512;

type Short = [u8; 8];

/// Equal for a replay under any delivery id, and never for two events that must both be handled.
pub(crate) fn of_entry(delivery: &Delivery) -> Fingerprint {
    let checksum = match (delivery.event(), of_request(delivery)) {
        // The link tells two epochs of a key apart, and a restamped retry still matches.
        (Event::Saved(saved), _) => {
            let file = saved.file();
            Checksum::of_parts(&[&saved.version.to_le_bytes(), file.sha256.as_bytes(), file.url.expose().as_bytes()])
        }
        // Only the time tells a second close of one version from the first.
        (Event::Closed(closed), _) => {
            Checksum::of_parts(&[&closed.version.to_le_bytes(), &closed.timestamp.as_nanosecond().to_le_bytes()])
        }
        (_, request) => Checksum::of(request.unwrap_or_else(|| of_delivery(delivery))),
    };
    // All keys of a managed document share its inbox.
    Key::of(delivery).map_or(checksum, |key| Checksum::of_parts(&[checksum.as_bytes(), &key.session])).short()
}

/// Equal for O3O's delivery attempts of one event. It binds the unsigned delivery id to signed content, leaving out
/// the time that a retry may restamp.
fn of_delivery(delivery: &Delivery) -> Short {
    let (id, name) = (delivery.id().as_bytes(), delivery.event().name().as_bytes());
    let checksum = match (delivery.event(), delivery.event().document()) {
        (_, Some(document)) => {
            let sha256 = document.file().map(|file| file.sha256.0).unwrap_or_default();
            Checksum::of_parts(&[id, name, &document.version.to_le_bytes(), &sha256])
        }
        (Event::Unknown(_), _) => Checksum::of_parts(&[id, name, &undated(delivery)]),
        // A job has each outcome once, whichever delivery brings it.
        _ => Checksum::of_parts(&[name]),
    };
    checksum.short()
}

/// Equal for one signed request under any delivery id. Saves and jobs need none: their content says as much.
fn of_request(delivery: &Delivery) -> Option<Short> {
    match delivery.event() {
        // With no date in the body, only the signature tells a second event from the first.
        Event::Unknown(_) if delivery.json::<Dated>().is_err() => delivery.signed().seal.map(|seal| seal.tag),
        Event::Closed(_) | Event::Unknown(_) => Some(Checksum::of(delivery.body()).short()),
        _ => None,
    }
}

#[derive(Deserialize)]
struct Dated {
    #[serde(rename = "timestamp")]
    _timestamp: serde::de::IgnoredAny,
}

pub(crate) fn undated(delivery: &Delivery) -> Vec<u8> {
    delivery.rewritten(&[("timestamp", "null")])
}

/// The hashes by which a handled event is recognised.
#[derive(Debug, Clone, Copy)]
pub(crate) struct EventHashes {
    is_save: bool,
    delivery: Short,
    request: Option<Short>,
}

impl EventHashes {
    pub(super) fn new(delivery: &Delivery) -> Self {
        let is_save = matches!(delivery.event(), Event::Saved(_));
        Self { is_save, delivery: of_delivery(delivery), request: of_request(delivery) }
    }
}

/// The events that were handled last, newest first. The field order is part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HandledEvents {
    saves: Vec<Short>,
    others: Vec<Short>,
}

impl HandledEvents {
    pub(super) fn contains(&self, event: EventHashes) -> bool {
        let hashes = if event.is_save { &self.saves } else { &self.others };
        hashes.contains(&event.delivery) || event.request.is_some_and(|request| hashes.contains(&request))
    }

    pub(super) fn insert(&mut self, event: EventHashes) {
        let (hashes, limit) = if event.is_save { (&mut self.saves, SAVES) } else { (&mut self.others, OTHERS) };
        push_bounded(hashes, event.delivery, limit);
        self.insert_retry(event);
    }

    /// Adds the request hash of a known delivery, and returns whether it was new. The reverse would let a
    /// replay consume the delivery id that it has borrowed.
    pub(super) fn insert_retry(&mut self, event: EventHashes) -> bool {
        let request =
            event.request.filter(|request| !self.others.contains(request) && self.others.contains(&event.delivery));
        request.map(|request| push_bounded(&mut self.others, request, OTHERS)).is_some()
    }
}

fn push_bounded(hashes: &mut Vec<Short>, hash: Short, limit: usize) {
    hashes.truncate(limit - 1);
    hashes.insert(0, hash);
}
