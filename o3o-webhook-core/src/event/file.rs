//! A file that O3O holds for download.

use std::fmt;

use sha2::{Digest, Sha256};

use super::json::{Field, Unreadable, missing};

/// Where a file is, and what it must turn out to be.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct File {
    /// The download link.
    pub url: Link,
    /// Its length in bytes.
    pub size: u64,
    /// Its SHA-256.
    pub sha256: Checksum,
}

impl File {
    pub(super) fn parse(url: Field<'_>, size: Field<'_>, sha256: Field<'_>) -> Result<Self, Unreadable> {
        let digest = sha256.string().and_then(|hex| const_hex::decode_to_array(&*hex).ok());
        Ok(Self {
            url: Link(url.required_text("url")?.into()),
            size: size.required_number("size")?,
            sha256: Checksum(digest.ok_or_else(|| missing("sha256", "64 hex digits"))?),
        })
    }
}

/// A download link. Its query grants access, so formatting leaves the query out.
#[derive(Clone, PartialEq, Eq)]
pub struct Link(String);

impl Link {
    /// The whole link, to fetch and not to log.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.split_once('?') {
            Some((public, _)) => format!("{public}?…").fmt(f),
            None => self.0.fmt(f),
        }
    }
}

/// A SHA-256 digest. It displays as lower-case hex.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Checksum(pub(crate) [u8; 32]);

impl Checksum {
    /// The digest of `content`.
    pub fn of(content: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(content).into())
    }

    /// The digest's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The digest of several values, framed so that no two lists collide.
    pub(crate) fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }

    pub(crate) fn short<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|index| self.0[index])
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(const_hex::Buffer::<32>::new().format(&self.0))
    }
}

impl fmt::Debug for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
