//! The bytes that stores keep: a format byte, then postcard. Changing a field here changes the format.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::event::Checksum;
use crate::event::delivery::{Delivery, Signed};
use crate::order::entry::{DecodedEntry, EntryMetadata, Interruption};
use crate::order::fingerprint;
use crate::order::format_1::Format1State;
use crate::order::keys::{Key, Keys};
use crate::order::state::State;
use crate::order::summary::EventSummary;
use crate::order::version::Sequencing;
use crate::store::{Entry, EntryUpdate, FORMAT, Insertion, Namespace, Queue, Route, Schedule, SortKey};
use crate::store::{StoreError, StoredEntry, Subject};
use crate::verify::secrets::Sender;
use crate::verify::verifier::Seal;

type Result<T> = std::result::Result<T, StoreError>;

/// The kind of subject that holds one signed body which was rejected.
pub(crate) const REJECTED_KIND: u8 = b'x';

/// The start of a payload. Formats 1 and 2 follow it with the metadata, and formats 2 and 3 end with [`Origin`].
#[derive(Serialize, Deserialize)]
struct StoredEvent<'a> {
    delivery_id: &'a str,
    is_from_gate: bool,
    is_recovered: bool,
    #[serde(serialize_with = "serialize_bytes")]
    body: &'a [u8],
}

/// The signature's prefix and time, and the tenant.
type Origin<'a> = (Option<Seal>, Option<&'a str>);

/// serde would write a slice one element at a time.
fn serialize_bytes<S: serde::Serializer>(bytes: &&[u8], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// [`EntryMetadata`] as it is stored. Format 1 has the first three fields. Times are Unix milliseconds.
#[derive(Default, Serialize, Deserialize)]
struct StoredMetadata<Crashes> {
    attempts: u32,
    last_error: Option<String>,
    failing_since: Option<i64>,
    retried_at: Option<i64>,
    sequencing: Option<Sequencing>,
    crashes: Crashes,
    /// An index into [`INTERRUPTIONS`].
    interruption: Option<u32>,
    forced: Option<u64>,
    document_id: Option<String>,
}

/// Nonzero after a first crash, and the number of later ones, of which 3 made a dead letter.
type Format2Crashes = (u32, u32);
/// `crash_count`, `delayed_until` and `is_poison`.
type Crashes = (u32, Option<i64>, bool);
/// Format 2 has the first two. It counted a crash when it stored the interruption, so that one counts no more.
const INTERRUPTIONS: [Interruption; 3] = [Interruption::LeaseLost, Interruption::Completed, Interruption::Crash];

impl<C> StoredMetadata<C> {
    fn into_metadata(self, convert: fn(C) -> Crashes) -> EntryMetadata {
        let to_time = |milliseconds: Option<i64>| Timestamp::from_millisecond(milliseconds?).ok();
        let (crash_count, delayed_until, is_poison) = convert(self.crashes);
        let Self { attempts, last_error, sequencing, forced, document_id, .. } = self;
        let [failing_since, retried_at, delayed_until] =
            [self.failing_since, self.retried_at, delayed_until].map(to_time);
        let interruption = self.interruption.and_then(|index| INTERRUPTIONS.get(index as usize).copied());
        EntryMetadata {
            attempts,
            last_error,
            failing_since,
            retried_at,
            sequencing,
            crash_count,
            delayed_until,
            is_poison,
            interruption,
            forced,
            document_id,
        }
    }
}

fn encode_metadata(metadata: EntryMetadata) -> Bytes {
    let to_milliseconds = |time: Option<Timestamp>| time.map(Timestamp::as_millisecond);
    let interruption =
        (0..).zip(INTERRUPTIONS).find(|(_, it)| Some(*it) == metadata.interruption).map(|(index, _)| index);
    let crashes: Crashes = (metadata.crash_count, to_milliseconds(metadata.delayed_until), metadata.is_poison);
    let (failing_since, retried_at) = (to_milliseconds(metadata.failing_since), to_milliseconds(metadata.retried_at));
    let EntryMetadata { attempts, last_error, sequencing, forced, document_id, .. } = metadata;
    encode_value(
        &StoredMetadata {
            attempts,
            last_error,
            failing_since,
            retried_at,
            sequencing,
            crashes,
            interruption,
            forced,
            document_id,
        },
        64,
    )
}

pub(super) fn encode_update(entry: DecodedEntry) -> EntryUpdate {
    EntryUpdate { fingerprint: entry.fingerprint, sort_key: entry.sort_key, metadata: encode_metadata(entry.metadata) }
}

fn encode_payload(Signed { id, sender, body, recovered, seal, tenant }: &Signed) -> Bytes {
    let event = StoredEvent { delivery_id: id, is_from_gate: *sender == Sender::Gate, is_recovered: *recovered, body };
    let origin: Origin<'_> = (*seal, tenant.as_deref());
    encode_value(&(event, origin), id.len() + body.len() + origin.1.map_or(0, str::len) + 40)
}

/// The entry's own metadata, once it has any, replaces that in a payload of format 1 or 2.
pub(crate) fn decode_payload(entry: &Entry) -> Result<(Signed, EntryMetadata)> {
    let (format, bytes) = split_format(&entry.payload)?;
    let (event, rest): (StoredEvent<'_>, _) = decode_value(bytes)?;
    let (mut metadata, (seal, tenant)): (_, Origin<'_>) = match format {
        1 => {
            let (attempts, last_error, failing_since) = decode_value(rest)?.0;
            let stored = StoredMetadata { attempts, last_error, failing_since, ..StoredMetadata::default() };
            (stored.into_metadata(|crashes| crashes), (None, None))
        }
        2 => {
            let (stored, origin): (StoredMetadata<Format2Crashes>, _) = decode_value(rest)?.0;
            (stored.into_metadata(|(first, later)| (later.saturating_add(first.min(1)), None, later >= 3)), origin)
        }
        _ => (EntryMetadata::default(), decode_value(rest)?.0),
    };
    if !entry.metadata.is_empty() {
        metadata = decode_value::<StoredMetadata<Crashes>>(split_format(&entry.metadata)?.1)?
            .0
            .into_metadata(|crashes| crashes);
    }
    let sender = if event.is_from_gate { Sender::Gate } else { Sender::DocBuilder };
    let (id, body, tenant) =
        (event.delivery_id.to_owned(), entry.payload.slice_ref(event.body), tenant.map(Into::into));
    Ok((Signed { id, sender, body, recovered: event.is_recovered, seal, tenant }, metadata))
}

/// `known` is a delivery with its payload. If the entry is that one, its body is not parsed again.
pub(crate) fn decode_entry(
    stored: &StoredEntry,
    known: Option<(&Delivery, &Bytes)>,
) -> Result<(DecodedEntry, Delivery)> {
    let Entry { fingerprint, received_at, route, sort_key, ref payload, .. } = stored.entry;
    let (delivery, metadata) = match known {
        Some((delivery, known)) if known == payload && stored.entry.metadata.is_empty() => {
            (delivery.clone(), EntryMetadata::default())
        }
        _ => {
            let (signed, metadata) = decode_payload(&stored.entry)?;
            (signed.parse().map_err(StoreError::backend)?, metadata)
        }
    };
    let event = Arc::new(EventSummary::new(&delivery));
    Ok((DecodedEntry { id: stored.id, fingerprint, received_at, route, sort_key, event, metadata }, delivery))
}

pub(crate) fn get_subject(namespace: &Namespace, delivery: &Delivery) -> Subject {
    let scope = &namespace.tenant(delivery.tenant().unwrap_or_default());
    match (delivery.event().subject(), delivery.sender()) {
        (Some(key), Sender::Gate) => get_key_subject(scope, key),
        (Some(id), Sender::DocBuilder) => scope.job(id),
        (None, _) => scope.subject(b'u', &Checksum::of(fingerprint::undated(delivery)).to_string()),
    }
}

pub(crate) fn get_key_subject(scope: &Namespace, key: &str) -> Subject {
    Key::parse(key).map_or_else(|| scope.document(key), |key| get_managed_subject(scope, &key.document))
}

pub(crate) fn get_managed_subject(scope: &Namespace, document: &[u8; 12]) -> Subject {
    scope.subject(b'm', &const_hex::encode(document))
}

/// An inline entry, which has a `route`, is in the retry queue, as only that is served without a worker.
pub(crate) fn create_insertion(
    namespace: &Namespace,
    delivery: &Delivery,
    route: Option<Route>,
    now: Timestamp,
) -> Insertion {
    let (subject, fingerprint) = (get_subject(namespace, delivery), fingerprint::of_entry(delivery));
    let (payload, metadata) = (encode_payload(delivery.signed()), Bytes::new());
    let entry = Entry { subject, fingerprint, received_at: now, sort_key: SortKey::NEW, route, payload, metadata };
    let queue = if route.is_some() { Queue::Retry } else { Queue::New };
    Insertion { entry, schedule: Some(Schedule { queue, scheduled_at: now }) }
}

/// A dead letter for a signed body that was rejected. It has a subject of its own, so that a valid request with
/// the same body is not taken for its duplicate.
pub(crate) fn create_rejected_insertion(
    namespace: &Namespace,
    signed: &Signed,
    cause: String,
    now: Timestamp,
) -> Insertion {
    let (checksum, scope) =
        (Checksum::of(&signed.body), namespace.tenant(signed.tenant.as_deref().unwrap_or_default()));
    let (subject, payload) = (scope.subject(REJECTED_KIND, &checksum.to_string()), encode_payload(signed));
    let metadata = encode_metadata(EntryMetadata { last_error: Some(cause), ..EntryMetadata::default() });
    let entry = Entry {
        subject,
        fingerprint: checksum.short(),
        received_at: now,
        sort_key: SortKey::DEAD,
        route: None,
        payload,
        metadata,
    };
    Insertion { entry, schedule: None }
}

/// A revision as applications get it, to fit a `bigint`.
pub(crate) fn to_public_revision(revision: u64) -> i64 {
    revision.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn encode_state(state: &State) -> Bytes {
    encode_value(state, 128)
}

pub(crate) fn decode_state(bytes: Option<Bytes>) -> Result<State> {
    match bytes.as_deref().map(split_format).transpose()? {
        None => Ok(State::default()),
        Some((1, bytes)) => Ok(decode_value::<Format1State>(bytes)?.0.into()),
        Some((_, bytes)) => Ok(decode_value(bytes)?.0),
    }
}

pub(super) fn encode_keys(keys: &Keys) -> Bytes {
    encode_value(keys, 64)
}

/// Corrupt keys count as unknown, which makes dead letters and conflicts, and never overwrites content.
pub(crate) fn decode_keys(bytes: Option<Bytes>) -> Result<Option<Keys>> {
    match bytes.map(|bytes| Ok(decode_value(split_format(&bytes)?.1)?.0)).transpose() {
        Err(error @ StoreError::NewerFormat { .. }) => Err(error),
        keys => Ok(keys.unwrap_or_default()),
    }
}

fn encode_value(value: &impl Serialize, size_hint: usize) -> Bytes {
    let mut bytes = Vec::with_capacity(size_hint);
    bytes.push(FORMAT);
    postcard::to_extend(value, &mut bytes).expect("plain data always fits a Vec");
    bytes.into()
}

fn split_format(bytes: &[u8]) -> Result<(u8, &[u8])> {
    let (&format, rest) = bytes.split_first().ok_or_else(|| StoreError::backend("a stored value is empty"))?;
    StoreError::check_format(format.into()).map(|()| (format, rest))
}

fn decode_value<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8])> {
    postcard::take_from_bytes(bytes).map_err(|error| StoreError::backend(format!("a stored value is corrupt: {error}")))
}
