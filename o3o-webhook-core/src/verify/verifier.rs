//! Checks that a request came from O3O. No I/O, no clock, no allocation on success.

use std::time::Duration;

use jiff::Timestamp;

use crate::verify::headers::{Headers, digits};
use crate::verify::refusal::{Code, Refusal};
use crate::verify::secrets::{Key, Secrets, Sender};

/// Longest event name or delivery id, in bytes. They are unsigned, and both end up in the store.
const MAX_LABEL: usize = 256;

/// Verifies callback signatures. It needs no runtime and no store.
///
/// ```
/// use o3o_webhook_core::{Delivery, Refusal, Timestamp, Verifier};
///
/// fn check(verifier: &Verifier, headers: &http::HeaderMap, body: &[u8]) -> Result<Delivery, Refusal> {
///     verifier.verify(headers, body, Timestamp::now())?.parse()
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Verifier {
    secrets: Secrets,
    tolerance: Duration,
}

/// Proof that a body carries a valid, fresh signature. Only a [`Verifier`] makes one.
///
/// ```compile_fail,E0451
/// fn forge(real: o3o_webhook_core::Verified<'static>) -> o3o_webhook_core::Verified<'static> {
///     o3o_webhook_core::Verified { body: b"{}", ..real }
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Verified<'a> {
    pub(crate) event: &'a str,
    pub(crate) delivery: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) seal: Seal,
}

/// What tells one signed request from all others, under any delivery id. It is part of the stored format.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Seal {
    /// The start of its signature.
    pub(crate) tag: [u8; 8],
    /// Its `X-O3O-Timestamp`.
    pub(crate) signed_at: u64,
}

impl<'a> Verified<'a> {
    /// The signed bytes.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// Whose secret signed them.
    pub fn sender(&self) -> Sender {
        Sender::of_event(self.event)
    }
}

impl std::fmt::Debug for Verified<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Verified").field("event", &self.event).field("delivery", &self.delivery).finish_non_exhaustive()
    }
}

/// Well-formed headers with a fresh timestamp: all that can be checked before the body is read.
pub(crate) struct Claim<'a> {
    event: &'a str,
    delivery: &'a str,
    timestamp: &'a [u8],
    signed_at: u64,
    tag: [u8; 32],
}

impl Verifier {
    /// A verifier that allows 300 seconds between the sender's clock and yours.
    pub fn new(secrets: Secrets) -> Self {
        Self { secrets, tolerance: Duration::from_secs(300) }
    }

    /// Changes the 300 seconds that O3O asks for. More gives a captured request longer to be replayed.
    pub fn tolerance(self, tolerance: Duration) -> Self {
        Self { tolerance, ..self }
    }

    /// Checks the headers, the timestamp against `now`, and the signature over the raw `body`.
    #[inline]
    pub fn verify<'a>(
        &self,
        headers: impl Into<Headers<'a>>,
        body: &'a [u8],
        now: Timestamp,
    ) -> Result<Verified<'a>, Refusal> {
        self.check_body(&check_headers(&headers.into(), now, self.tolerance)?, body)
    }

    /// Like [`verify`](Self::verify), but spends a few more HMACs on naming the cause of a mismatch.
    pub fn diagnose<'a>(
        &self,
        headers: impl Into<Headers<'a>>,
        body: &'a [u8],
        now: Timestamp,
    ) -> Result<Verified<'a>, Refusal> {
        let claim = check_headers(&headers.into(), now, self.tolerance)?;
        self.check_body(&claim, body).map_err(|_| self.explain_mismatch(&claim, body))
    }

    #[inline]
    pub(crate) fn check_body<'a>(&self, claim: &Claim<'a>, body: &'a [u8]) -> Result<Verified<'a>, Refusal> {
        if self.secrets.of(Sender::of_event(claim.event)).any(|secret| claim.signed_by(&secret.key, body)) {
            Ok(Verified {
                event: claim.event,
                delivery: claim.delivery,
                body,
                seal: Seal { tag: claim.tag.as_chunks().0[0], signed_at: claim.signed_at },
            })
        } else {
            Err(Refusal::new(Code::SignatureMismatch, "none of the sender's secrets made this signature"))
        }
    }

    pub(crate) fn explain_mismatch(&self, claim: &Claim<'_>, body: &[u8]) -> Refusal {
        let sender = Sender::of_event(claim.event);
        let name = sender.variable();
        let signs = |sender, body: &[u8]| self.secrets.of(sender).any(|secret| claim.signed_by(&secret.key, body));
        let cause = if signs(sender.other(), body) {
            format!("signed with the other sender's secret: {name} and {} may be swapped", sender.other().variable())
        } else if self.secrets.of(sender).next().is_none() {
            format!("this receiver has no secret for that sender: set {name}")
        } else if body.is_empty() {
            "the body is empty: other middleware has probably consumed it already".to_owned()
        } else if self.secrets.of(sender).any(|secret| claim.signed_by(&secret.near_miss, body)) {
            format!("the secret {name} has a trailing newline or stray white space on one side only")
        } else if self.secrets.of(sender).flat_map(|secret| &secret.misquoted).any(|key| claim.signed_by(key, body)) {
            format!("the secret {name} is inside quotes on one side only: some .env readers keep them")
        } else if signs(sender, body.trim_ascii_end()) {
            "the body gained a trailing newline after it was signed".to_owned()
        } else if signs(sender, &[body, b"\n"].concat()) {
            "the body lost its trailing newline after it was signed".to_owned()
        } else if signs(sender, String::from_utf8_lossy(body.trim_ascii_end()).replace("\r\n", "\n").as_bytes()) {
            "the body's line ends were changed to CRLF after it was signed".to_owned()
        } else {
            format!("{name} differs from the O3O server's, the body was changed on the way, or this is not O3O")
        };
        Refusal::new(Code::SignatureMismatch, cause)
    }
}

#[inline]
pub(crate) fn check_headers<'a>(
    headers: &Headers<'a>,
    now: Timestamp,
    tolerance: Duration,
) -> Result<Claim<'a>, Refusal> {
    let Some(signature) = headers.signature else {
        let cause = "no X-O3O-Signature: the O3O server has no callback secret set, or this is not O3O";
        return Err(Refusal::new(Code::SignatureMissing, cause));
    };
    let mut tag = [0; 32];
    if signature
        .strip_prefix(b"sha256=")
        .is_none_or(|hex| hex.len() != 64 || const_hex::decode_to_slice(hex, &mut tag).is_err())
    {
        let cause = "X-O3O-Signature is not `sha256=` and 64 hex digits: a proxy changed it, or this is not O3O";
        return Err(Refusal::new(Code::SignatureMalformed, cause));
    }
    let Some(timestamp) = headers.timestamp else {
        return Err(Refusal::new(Code::TimestampMissing, "no X-O3O-Timestamp: a proxy may have dropped it"));
    };
    let signed_at = check_timestamp(timestamp, now, tolerance)?;
    let Some(event) = label(headers.event) else {
        return Err(Refusal::new(Code::EventMissing, "no usable X-O3O-Event: a proxy may have dropped it"));
    };
    let Some(delivery) = label(headers.delivery) else {
        return Err(Refusal::new(Code::DeliveryMissing, "no usable X-O3O-Delivery: a proxy may have dropped it"));
    };
    Ok(Claim { event, delivery, timestamp, signed_at, tag })
}

#[inline]
fn check_timestamp(timestamp: &[u8], now: Timestamp, tolerance: Duration) -> Result<u64, Refusal> {
    let Some(signed_at) = digits(timestamp) else {
        return Err(Refusal::new(Code::TimestampMalformed, "X-O3O-Timestamp is not a number of Unix seconds"));
    };
    let apart = i128::from(signed_at).abs_diff(now.as_second().into());
    if apart > tolerance.as_secs().into() {
        let cause = format!("the clocks are {apart} s apart, or this is an old request sent again");
        return Err(Refusal::new(Code::TimestampOutOfRange, cause));
    }
    Ok(signed_at)
}

impl Claim<'_> {
    #[inline]
    fn signed_by(&self, key: &Key, body: &[u8]) -> bool {
        key.signed(self.timestamp, body, &self.tag)
    }
}

#[inline]
fn label(value: Option<&[u8]>) -> Option<&str> {
    let value = value.filter(|value| (1..=MAX_LABEL).contains(&value.len()))?;
    std::str::from_utf8(value).ok()
}
