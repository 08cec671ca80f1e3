//! Signs a request as Standard Webhooks specifies.

use std::env;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const VARIABLE: &str = "O3O_RELAY_FORWARD_SECRET";
/// The least that the specification allows.
const SHORTEST: usize = 24;

pub struct Signer(Hmac<Sha256>);

impl Signer {
    /// A variable that is set but blank is an error, or a lost secret would turn signing off.
    pub fn from_env() -> anyhow::Result<Option<Self>> {
        let Some(secret) = env::var_os(VARIABLE) else { return Ok(None) };
        let secret = secret.as_encoded_bytes().trim_ascii();
        // Without the decoder's error, which quotes a byte of the secret.
        let key = STANDARD.decode(secret.strip_prefix(b"whsec_").unwrap_or(secret)).ok();
        let key = key.with_context(|| format!("{VARIABLE} must be whsec_ and then base64, with no quotes"))?;
        ensure!(key.len() >= SHORTEST, "{VARIABLE} must hold at least {SHORTEST} bytes, or be unset");
        Ok(Some(Self(Hmac::new_from_slice(&key)?)))
    }

    /// The value of `webhook-signature`.
    pub fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let tag = self.0.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(body).finalize();
        format!("v1,{}", STANDARD.encode(tag.into_bytes()))
    }
}
