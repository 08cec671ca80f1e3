//! HS256 tokens under O3O's rules.
//!
//! This is not `jsonwebtoken`, which panics unless the whole application enables exactly one back end.

use std::fmt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use jiff::Timestamp;
use serde_json::Value;

use crate::verify::secrets::Key;

/// `{"alg":"HS256","typ":"JWT"}`
const HEADER: &str = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9";
pub(super) const SKEW: f64 = 60.0;
pub(super) const MAX_LIFETIME: f64 = 24.0 * 3600.0;

/// A token's payload.
pub type Claims = serde_json::Map<String, Value>;

/// A signed token. It grants access, so formatting hides it.
#[derive(Clone, PartialEq, Eq, serde::Serialize)]
#[serde(transparent)]
pub struct Token(String);

impl Token {
    /// The token's text, to send and not to log.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// The rule for which O3O would refuse a token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// It is not a JWT.
    #[error("not a JWT: {0}")]
    Malformed(&'static str),
    /// Its header names this algorithm.
    #[error("the algorithm (alg) is {0:?}, and O3O accepts only HS256")]
    Algorithm(String),
    /// It was not signed with this secret, or was changed since.
    #[error("the signature does not match: another secret signed it, or it was changed")]
    Signature,
    /// This claim is missing or has the wrong type.
    #[error("the claim `{0}` is missing or has the wrong type")]
    Claim(&'static str),
    /// It expired this many seconds ago.
    #[error("it expired {0} s ago, and O3O allows 60 s of clock skew")]
    Expired(u64),
    /// Its `nbf` is this many seconds ahead.
    #[error("it is not valid for another {0} s (nbf)")]
    NotYetValid(u64),
    /// Its `iat` is this many seconds ahead.
    #[error("it was issued {0} s in the future (iat), and O3O allows 60 s of clock skew")]
    IssuedInFuture(u64),
    /// It has an `aud` claim.
    #[error("it names an audience (aud), and O3O expects none")]
    Audience,
    /// It is valid for this many seconds.
    #[error("its lifetime is {0} s, and O3O allows at most 24 hours")]
    Lifetime(u64),
}

pub(super) fn sign(key: &Key, mut claims: Claims, now: Timestamp, lifetime: i64) -> Token {
    claims.insert("iat".to_owned(), now.as_second().into());
    claims.insert("exp".to_owned(), (now.as_second() + lifetime).into());
    let payload = BASE64.encode(Value::Object(claims).to_string());
    let signature = BASE64.encode(key.sign(HEADER.as_bytes(), payload.as_bytes()));
    Token(format!("{HEADER}.{payload}.{signature}"))
}

/// Checks all but the lifetime, which each kind counts differently. Returns the claims and `exp`.
pub(super) fn open(key: &Key, token: &str, now: Timestamp) -> Result<(Claims, f64), TokenError> {
    let [header, payload, signature] = token.splitn(4, '.').collect::<Vec<_>>()[..] else {
        return Err(TokenError::Malformed("it does not have exactly two dots"));
    };
    let object = |part, problem| {
        BASE64
            .decode(part)
            .ok()
            .and_then(|json| serde_json::from_slice::<Claims>(&json).ok())
            .ok_or(TokenError::Malformed(problem))
    };
    match object(header, "its header is not a JSON object in base64url")?.get("alg").and_then(Value::as_str) {
        Some("HS256") => {}
        other => return Err(TokenError::Algorithm(other.unwrap_or_default().chars().take(20).collect())),
    }
    let tag = BASE64.decode(signature).map_err(|_| TokenError::Malformed("its signature is not in base64url"))?;
    if !tag.try_into().is_ok_and(|tag| key.signed(header.as_bytes(), payload.as_bytes(), &tag)) {
        return Err(TokenError::Signature);
    }
    let claims = object(payload, "its payload is not a JSON object in base64url")?;
    let expires = seconds(&claims, "exp")?.ok_or(TokenError::Claim("exp"))?;
    let now = now.as_second() as f64;
    let ahead = |name| Ok(seconds(&claims, name)?.map_or(0.0, |time| time - now));
    match (now - expires, ahead("nbf")?, ahead("iat")?) {
        (late, ..) if late > SKEW => Err(TokenError::Expired(late as u64)),
        (_, early, _) if early > SKEW => Err(TokenError::NotYetValid(early as u64)),
        (.., early) if early > SKEW => Err(TokenError::IssuedInFuture(early as u64)),
        _ if claims.contains_key("aud") => Err(TokenError::Audience),
        _ => mistyped_label(&claims).map_or(Ok((claims, expires)), |name| Err(TokenError::Claim(name))),
    }
}

/// The first claim that has to be a string and is not.
pub(super) fn mistyped_label(claims: &Claims) -> Option<&'static str> {
    ["sub", "jti"].into_iter().find(|&name| claims.get(name).is_some_and(|value| !value.is_string()))
}

pub(super) fn seconds(claims: &Claims, name: &'static str) -> Result<Option<f64>, TokenError> {
    claims.get(name).map(|value| value.as_f64().ok_or(TokenError::Claim(name))).transpose()
}

pub(super) fn check_lifetime(seconds: f64) -> Result<(), TokenError> {
    if seconds > MAX_LIFETIME { Err(TokenError::Lifetime(seconds.ceil() as u64)) } else { Ok(()) }
}
