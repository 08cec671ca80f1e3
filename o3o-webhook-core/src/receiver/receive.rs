//! From a request to a [`Delivery`]: the headers, the body, the tenant, the signature, and the event.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;

use super::address::Address;
use super::tenants::Tenants;
use super::{Receiver, Shared};
use crate::engine::codec;
use crate::event::delivery::Delivery;
use crate::verify::headers::Headers;
use crate::verify::refusal::{Code, Refusal};
use crate::verify::verifier::{Claim, Verified, Verifier, check_headers};

/// Where a receiver's secrets come from.
#[derive(Debug)]
pub(super) enum Senders {
    One(Verifier),
    Tenants(Tenants),
}

impl Receiver {
    /// [`receive_at`](Self::receive_at), for a request whose address is not known. It cannot name a tenant, and
    /// after a restart only a worker finishes what [`handle`](Self::handle) kept of it.
    pub async fn receive<'a, E>(
        &self,
        headers: impl Into<Headers<'a>>,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Delivery, Refusal> {
        self.read(None, headers.into(), body).await
    }

    /// Checks the headers, then reads, verifies and parses the raw body.
    ///
    /// It touches the store only to keep a signed body that it must refuse, as a dead letter.
    pub async fn receive_at<'a, E>(
        &self,
        address: Address<'_>,
        headers: impl Into<Headers<'a>>,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Delivery, Refusal> {
        self.read(Some(address), headers.into(), body).await
    }

    async fn read<E>(
        &self,
        address: Option<Address<'_>>,
        headers: Headers<'_>,
        body: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Delivery, Refusal> {
        let Shared { senders, bodies, limits, engine, .. } = &*self.0;
        let refuse = |refusal| engine.log_refusal(refusal);
        let claim = check_headers(&headers, engine.now(), engine.settings.rules.tolerance).map_err(refuse)?;
        let body = bodies.read(body, headers.declared_length(), limits).await.map_err(refuse)?;
        let (verified, tenant) = match senders {
            Senders::One(verifier) => (self.verify(verifier, &claim, &body)?, String::new()),
            Senders::Tenants(tenants) => {
                Box::pin(self.verify_for(tenants, address.unwrap_or_default(), &claim, &body)).await?
            }
        };
        let head = address.map(|address| address.summarize_head(&headers, &tenant));
        let tenant = (!tenant.is_empty()).then(|| Arc::from(tenant));
        let refusal = match verified.parse_shared(body.clone(), tenant.clone()) {
            Ok(mut delivery) => {
                delivery.head = head;
                return Ok(delivery);
            }
            Err(refusal) => refusal,
        };
        let (signed, cause) = (verified.signed(body.clone(), tenant), refusal.to_string());
        let insertion = codec::create_rejected_insertion(&engine.settings.namespace, &signed, cause, engine.now());
        Box::pin(engine.insert_entry(insertion)).await.map_err(|error| engine.log_store_error(&error))?;
        let cause = format!("{}; the body is signed, so it is kept as a dead letter", refusal.cause());
        Err(refuse(Refusal::new(refusal.code(), cause)))
    }

    fn verify<'a>(&self, verifier: &Verifier, claim: &Claim<'a>, body: &'a [u8]) -> Result<Verified<'a>, Refusal> {
        verifier.check_body(claim, body).inspect_err(|refusal| {
            self.0.engine.refusal_log.note(refusal.code(), || verifier.explain_mismatch(claim, body));
        })
    }

    async fn verify_for<'a>(
        &self,
        tenants: &Tenants,
        address: Address<'_>,
        claim: &Claim<'a>,
        body: &'a [u8],
    ) -> Result<(Verified<'a>, String), Refusal> {
        let refuse = |refusal| self.0.engine.log_refusal(refusal);
        // The same code as for a wrong signature, so that the answer does not tell which tenants exist.
        let unknown = |cause: String| refuse(Refusal::new(Code::SignatureMismatch, cause));
        let name = tenants.name(address).ok_or_else(|| unknown(format!("{address:?} names no tenant")))?;
        let kept = tenants.find(&name, false).await.map_err(refuse)?;
        if let Some(verified) = kept.and_then(|verifier| verifier.check_body(claim, body).ok()) {
            return Ok((verified, name));
        }
        // The secret may have been changed since.
        let verifier = tenants.find(&name, true).await.map_err(refuse)?;
        let verifier = verifier.ok_or_else(|| unknown(format!("there is no tenant {name:?}")))?;
        Ok((self.verify(&verifier, claim, body)?, name))
    }
}
