//! An authentic event, with what came along with it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::value::RawValue;

use crate::event::completion::{Completion, NoCompletion};
use crate::event::{Checksum, Event};
use crate::verify::headers;
use crate::verify::refusal::{Code, Refusal};
use crate::verify::secrets::Sender;
use crate::verify::verifier::{Seal, Verified};

/// An authentic event. It is cheap to clone.
///
/// The only sources are a verified request, the inbox and an authenticated job lookup.
#[derive(Clone)]
pub struct Delivery {
    inner: Arc<Inner>,
    /// Set if the address of its request is known.
    pub(crate) head: Option<RequestHead>,
    /// Set on the copy that a handler gets.
    pub(crate) call: Option<CallFacts>,
}

struct Inner {
    signed: Signed,
    event: Event,
}

/// A body whose origin is established, whether or not it can be read.
#[derive(Clone)]
pub(crate) struct Signed {
    pub(crate) id: String,
    pub(crate) sender: Sender,
    pub(crate) body: Bytes,
    pub(crate) recovered: bool,
    pub(crate) seal: Option<Seal>,
    pub(crate) tenant: Option<Arc<str>>,
}

/// What inline retries need to know of a request's head.
#[derive(Clone, Copy)]
pub(crate) struct RequestHead {
    /// Entries with the same route may be retried with each other's heads.
    pub(crate) route: i64,
    /// The route that format 2 stored for such a request, which ignores the forwarding headers.
    pub(crate) format_2_route: i64,
    pub(crate) size: usize,
}

/// What a handler is told about its call.
#[derive(Clone)]
pub(crate) struct CallFacts {
    pub(crate) document_id: Option<Arc<str>>,
    pub(crate) revision: i64,
    /// The entry's id and the lease's token, if the store takes completions.
    pub(crate) completion: Option<(u64, i64)>,
}

impl Verified<'_> {
    /// Reads the event from the signed body, and checks that `X-O3O-Event` agrees with it.
    pub fn parse(&self) -> Result<Delivery, Refusal> {
        self.parse_shared(Bytes::copy_from_slice(self.body), None)
    }

    /// `body` is the verified body, which the caller already owns.
    pub(crate) fn parse_shared(&self, body: Bytes, tenant: Option<Arc<str>>) -> Result<Delivery, Refusal> {
        let delivery = self.signed(body, tenant).parse()?;
        let signed = delivery.event().name();
        if signed != self.event {
            let cause = format!("X-O3O-Event says {:?}, but the signed body is {signed:?}", self.event);
            return Err(Refusal::new(Code::EventMismatch, cause));
        }
        Ok(delivery)
    }

    pub(crate) fn signed(&self, body: Bytes, tenant: Option<Arc<str>>) -> Signed {
        Signed {
            id: self.delivery.to_owned(),
            sender: self.sender(),
            body,
            recovered: false,
            seal: Some(self.seal),
            tenant,
        }
    }
}

impl Signed {
    /// When it was sent, by the sender's clock.
    pub(crate) fn signed_at(&self) -> Option<jiff::Timestamp> {
        jiff::Timestamp::from_second(self.seal?.signed_at.try_into().ok()?).ok()
    }

    pub(crate) fn parse(self) -> Result<Delivery, Refusal> {
        let event = Event::parse(self.sender, &self.body).map_err(|cause| Refusal::new(Code::BodyUnreadable, cause))?;
        Ok(Delivery { inner: Arc::new(Inner { signed: self, event }), head: None, call: None })
    }
}

impl Delivery {
    /// For bytes whose origin is established by other means than a signature.
    #[cfg(feature = "auth")]
    pub(crate) fn trusted(id: String, sender: Sender, body: Bytes, recovered: bool) -> Result<Self, Refusal> {
        Signed { id, sender, body, recovered, seal: None, tenant: None }.parse()
    }

    pub(crate) fn signed(&self) -> &Signed {
        &self.inner.signed
    }

    pub(crate) fn with_call(&self, call: Option<CallFacts>) -> Self {
        Self { inner: self.inner.clone(), head: self.head, call }
    }

    /// What happened.
    pub fn event(&self) -> &Event {
        &self.inner.event
    }

    /// The `X-O3O-Delivery` id. It is outside the signature: fine for logs, not for decisions.
    pub fn id(&self) -> &str {
        &self.signed().id
    }

    /// Who sent it.
    pub fn sender(&self) -> Sender {
        self.signed().sender
    }

    /// Whether this stands in for a callback that did not come: a save made from the `closed` after
    /// it, or a job outcome that was looked up.
    pub fn is_recovered(&self) -> bool {
        self.signed().recovered
    }

    /// The JSON as it was signed. It contains the download link, so keep it out of logs.
    pub fn body(&self) -> &Bytes {
        &self.signed().body
    }

    /// Reads the body as your own type or a `serde_json::Value`, to reach fields that O3O adds.
    pub fn json<'a, T: serde::Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(self.body())
    }

    /// The id that you gave to [`Documents::open`](crate::Documents::open), if the event's key came from there.
    ///
    /// Only a handler is told. It can hold any character: escape it in paths.
    pub fn document_id(&self) -> Option<&str> {
        self.call.as_ref()?.document_id.as_deref()
    }

    /// For a save: a number that rises with each newer content of its key, and is the same on a rerun.
    ///
    /// Unlike `version`, it goes on rising when O3O counts from 1 again, across the keys of a managed
    /// document, and after pruning. It has gaps, and fits a `bigint`. A `closed` has that of its save, and other events have 0.
    /// Outside a handler call it is the version.
    pub fn revision(&self) -> i64 {
        let version = || self.event().document().map_or(0, |it| it.version.try_into().unwrap_or(i64::MAX));
        self.call.as_ref().map_or_else(version, |call| call.revision)
    }

    /// The token with which your own transaction completes this call, so that its effects happen exactly once.
    pub fn completion(&self) -> Result<Completion, NoCompletion> {
        let call = self.call.as_ref().ok_or(NoCompletion::NotInHandler)?;
        call.completion.map(Completion::new).ok_or(NoCompletion::NoDatabase)
    }

    /// The [tenant](crate::Tenants) whose secret signed it, if the receiver has tenants.
    pub fn tenant(&self) -> Option<&str> {
        self.signed().tenant.as_deref()
    }

    /// Says whose event this is, for one that did not come as a request, such as a job that was looked up.
    pub fn for_tenant(self, name: &str) -> Self {
        let signed = Signed { tenant: (!name.is_empty()).then(|| name.into()), ..self.signed().clone() };
        Self { inner: Arc::new(Inner { signed, event: self.event().clone() }), ..self }
    }

    /// For adapters: makes a request's headers describe this delivery, if they came with another.
    pub fn describe(&self, map: &mut http::HeaderMap) {
        let tag = |value: &http::HeaderValue| const_hex::decode_to_array(value.as_bytes().get(7..23)?).ok();
        if self.signed().seal.is_some_and(|own| Some(own.tag) == map.get(headers::SIGNATURE).and_then(tag)) {
            return;
        }
        map.remove(headers::SIGNATURE);
        map.insert(http::header::CONTENT_LENGTH, self.body().len().into());
        for (name, value) in [(headers::EVENT, self.event().name()), (headers::DELIVERY, self.id())] {
            if let Ok(value) = value.parse() {
                map.insert(name, value);
            }
        }
    }

    /// The save that this `closed` names.
    pub(crate) fn recovered_save(&self) -> Result<Self, Refusal> {
        // The close's own flags say nothing of the save, and `modifiedByUser: false` invites a handler to skip it.
        let fields = [("status", r#""saved""#), ("savedBy", "null"), ("modifiedByUser", "true"), ("final", "true")];
        let body = self.rewritten(&fields);
        let id = Checksum::of_parts(&[b"recovered", self.id().as_bytes()]);
        let (id, body) = (uuid(id.short()), body.into());
        Signed { id, body, recovered: true, seal: None, ..self.signed().clone() }.parse()
    }

    /// The body with some top-level fields replaced, and every other value byte for byte.
    pub(crate) fn rewritten(&self, replacements: &[(&str, &str)]) -> Vec<u8> {
        let rewrite = || {
            let mut fields: BTreeMap<String, &RawValue> = self.json()?;
            for (name, json) in replacements {
                fields.insert((*name).to_owned(), serde_json::from_str(json)?);
            }
            serde_json::to_vec(&fields)
        };
        rewrite().expect("the body has been read as a JSON object before")
    }
}

/// Spells 16 bytes as a UUID of version 8, the one for ids that an application derives itself.
pub(crate) fn uuid(bytes: [u8; 16]) -> String {
    let hex = const_hex::encode(bytes);
    format!("{}-{}-8{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("id", &self.id())
            .field("tenant", &self.tenant())
            .field("recovered", &self.is_recovered())
            .field("event", self.event())
            .finish_non_exhaustive()
    }
}
