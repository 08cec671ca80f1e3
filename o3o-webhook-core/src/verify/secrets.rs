//! The keys that O3O signs callbacks with.

use std::{env, fmt};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::base::config_error::ConfigError;

/// What `.env` files put around a value, and some of their readers leave there.
const QUOTES: &[u8] = b"\"'`";

/// The O3O service that sent a callback. Each has its own secrets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sender {
    /// Sends the `document.*` events.
    Gate,
    /// Sends the `job.*` events.
    DocBuilder,
}

impl Sender {
    /// DocBuilder's bodies name their event freely, so a name outside `document.*` can only be its.
    pub(crate) fn of_event(name: &str) -> Self {
        if name.starts_with("document.") { Self::Gate } else { Self::DocBuilder }
    }

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Gate => Self::DocBuilder,
            Self::DocBuilder => Self::Gate,
        }
    }

    /// The environment variable that holds its callback secret, here and on the O3O server.
    pub fn variable(self) -> &'static str {
        match self {
            Self::Gate => "O3O_EMBED_CALLBACK_SECRET",
            Self::DocBuilder => "O3O_DOCBUILDER_CALLBACK_SECRET",
        }
    }
}

/// An HMAC-SHA256 key, expanded once.
#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    pub(crate) fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// The tag of `head.tail`, which is the shape of both a callback signature and a JWT's.
    #[inline]
    pub(crate) fn sign(&self, head: &[u8], tail: &[u8]) -> [u8; 32] {
        let mut mac = self.0.clone();
        mac.update(head);
        mac.update(b".");
        mac.update(tail);
        mac.finalize().into_bytes().into()
    }

    #[inline]
    pub(crate) fn signed(&self, head: &[u8], tail: &[u8], tag: &[u8; 32]) -> bool {
        // `subtle` pays an optimisation barrier per element, so give it two elements, not 32.
        let halves = |bytes: &[u8; 32]| [0, 1].map(|half| u128::from_ne_bytes(bytes.as_chunks().0[half]));
        subtle::ConstantTimeEq::ct_eq(&halves(&self.sign(head, tail))[..], &halves(tag)).into()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Secret {
    pub(crate) sender: Sender,
    pub(crate) key: Key,
    /// The same secret with or without a line end. It only ever explains a mismatch.
    pub(crate) near_miss: Key,
    /// The same secret with or without quotes, for the same purpose.
    pub(crate) misquoted: Vec<Key>,
}

/// The callback secrets of one or both senders. There is no way to make an empty set.
///
/// ```
/// use o3o_webhook_core::{Secrets, Sender};
///
/// let secrets = Secrets::new(Sender::Gate, "the new secret")?.and(Sender::Gate, "the old secret")?;
/// # Ok::<_, o3o_webhook_core::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Secrets(Vec<Secret>);

impl Secrets {
    /// Starts with one secret, which must not be blank or contain `CHANGE_ME`.
    pub fn new(sender: Sender, secret: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        Self(Vec::new()).and(sender, secret)
    }

    /// Adds the other sender's secret, or one more for rotation. Secrets are tried in the order given.
    pub fn and(self, sender: Sender, secret: impl AsRef<[u8]>) -> Result<Self, ConfigError> {
        self.and_named(sender, secret.as_ref(), sender.variable())
    }

    /// Reads `O3O_EMBED_CALLBACK_SECRET`, `O3O_DOCBUILDER_CALLBACK_SECRET`, and each with `_PREVIOUS`.
    ///
    /// A variable that is empty, or holds only quotes, counts as unset. At least one must be set.
    pub fn from_env() -> Result<Self, ConfigError> {
        let mut secrets = Self(Vec::new());
        for sender in [Sender::Gate, Sender::DocBuilder] {
            for suffix in ["", "_PREVIOUS"] {
                let name = format!("{}{suffix}", sender.variable());
                if let Some(secret) = variable(&name) {
                    secrets = secrets.and_named(sender, &secret, &name)?;
                }
            }
        }
        if secrets.0.is_empty() { Err(ConfigError::NoSecret) } else { Ok(secrets) }
    }

    fn and_named(mut self, sender: Sender, secret: &[u8], name: &str) -> Result<Self, ConfigError> {
        check(secret, name)?;
        let trimmed = secret.trim_ascii();
        let near_miss = if trimmed == secret { [secret, b"\n"].concat() } else { trimmed.to_vec() };
        let misquoted = match inside_quotes(secret) {
            Some(bare) => vec![Key::new(bare)],
            None => QUOTES.iter().map(|&quote| Key::new(&[&[quote], trimmed, &[quote]].concat())).collect(),
        };
        self.0.push(Secret { sender, key: Key::new(secret), near_miss: Key::new(&near_miss), misquoted });
        Ok(self)
    }

    pub(crate) fn of(&self, sender: Sender) -> impl Iterator<Item = &Secret> {
        self.0.iter().filter(move |secret| secret.sender == sender)
    }
}

/// A variable's bytes. Blank counts as unset.
pub(crate) fn variable(name: &str) -> Option<Vec<u8>> {
    Some(env::var_os(name)?.into_encoded_bytes()).filter(|value| !is_blank(value))
}

/// An empty setting can arrive as `\r` from a CRLF file, as `""`, or with those quotes escaped.
fn is_blank(value: &[u8]) -> bool {
    value.iter().all(|byte| byte.is_ascii_whitespace() || QUOTES.contains(byte) || *byte == b'\\')
}

pub(crate) fn inside_quotes(secret: &[u8]) -> Option<&[u8]> {
    match secret.trim_ascii() {
        [first, bare @ .., last] if first == last && QUOTES.contains(first) => Some(bare),
        _ => None,
    }
}

/// For a secret that only the other side can check. It is no error, as that side may have the same quotes.
#[cfg(any(feature = "tokens", feature = "postgres"))]
pub(crate) fn warn_of_quotes(secret: &[u8], name: &str) {
    if inside_quotes(secret).is_some() {
        tracing::warn!(
            "{name} is inside quotes, which count as part of it: remove them unless the server has them too"
        );
    }
}

/// Refuses the secrets that anyone could guess.
pub(crate) fn check(secret: &[u8], name: &str) -> Result<(), ConfigError> {
    const PLACEHOLDER: &[u8] = b"CHANGE_ME";
    if is_blank(secret) {
        Err(ConfigError::EmptySecret(name.to_owned()))
    } else if secret.windows(PLACEHOLDER.len()).any(|window| window == PLACEHOLDER) {
        Err(ConfigError::PlaceholderSecret(name.to_owned()))
    } else {
        Ok(())
    }
}
