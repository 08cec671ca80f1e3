//! Names of any length and content, reduced to short byte strings that every database can index.

use std::ops::Range;

use bytes::Bytes;

use crate::event::Checksum;

/// Longer names are hashed. Shorter ones are kept, so that related keys stay close in an index.
const MAX_PLAIN: usize = 100;
const HASHED_NAMESPACE: u8 = 0xFF;
const TENANT: u8 = b't';

/// Separates applications that share a store.
///
/// For scanning and counting, the core also narrows one to a tenant. So compare with its
/// [`range`](Self::range) there, and not for equality with a subject's namespace.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Namespace(Bytes);

impl Namespace {
    /// Any text is a valid name. The default namespace has the empty one.
    pub fn new(name: &str) -> Self {
        Self(if name.len() <= MAX_PLAIN {
            [&[name.len() as u8], name.as_bytes()].concat().into()
        } else {
            [&[HASHED_NAMESPACE][..], Checksum::of(name).as_bytes()].concat().into()
        })
    }

    /// The bytes with which each of its subjects starts.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn into_bytes(self) -> Bytes {
        self.0
    }

    /// The span of byte strings that holds its subjects and no others.
    pub fn range(&self) -> Range<Vec<u8>> {
        self.0.to_vec()..[self.as_bytes(), &[0xFF]].concat()
    }

    /// The part of it that is one tenant's. With the empty name that is all of it.
    pub(crate) fn tenant(&self, name: &str) -> Self {
        if name.is_empty() {
            self.clone()
        } else {
            Self([self.as_bytes(), &[TENANT], Self::new(name).as_bytes()].concat().into())
        }
    }

    /// The subject of a document key.
    pub fn document(&self, key: &str) -> Subject {
        self.subject(b'd', key)
    }

    /// The subject of a job id.
    pub fn job(&self, id: &str) -> Subject {
        self.subject(b'j', id)
    }

    /// Its name and its tenant's. A long one is known only by its hash.
    pub(crate) fn names(&self) -> (String, Option<String>) {
        let name = |bytes: &[u8]| match bytes.split_first() {
            Some((&HASHED_NAMESPACE, digest)) => const_hex::encode(digest),
            _ => String::from_utf8_lossy(bytes.get(1..).unwrap_or_default()).into_owned(),
        };
        let (namespace, tenant) = self.0.split_at(name_length(&self.0));
        (name(namespace), tenant.strip_prefix(&[TENANT]).map(name))
    }

    pub(crate) fn subject(&self, kind: u8, name: &str) -> Subject {
        Subject(if name.len() <= MAX_PLAIN {
            [self.as_bytes(), &[kind], name.as_bytes()].concat().into()
        } else {
            [self.as_bytes(), &[kind.to_ascii_uppercase()], Checksum::of(name).as_bytes()].concat().into()
        })
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self::new("")
    }
}

/// A document or a job, inside its namespace: at most 304 bytes of any value, NUL included.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subject(Bytes);

impl Subject {
    /// Takes back what [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    /// The key to store it under.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The subject that holds the keys of this managed document.
    pub(crate) fn of_keys(&self) -> Self {
        Self([self.as_bytes(), b"k"].concat().into())
    }

    /// The namespace that it belongs to.
    pub fn namespace(&self) -> Namespace {
        Namespace(self.0.slice(..name_length(&self.0)))
    }

    /// Sorts after every subject of its tenant or, with none, of its kind in its namespace.
    pub(crate) fn after_its_kind(&self) -> Self {
        let (namespace, scope) = (self.namespace().0.len(), self.scope());
        if scope.0.len() > namespace {
            return Self(scope.range().end.into());
        }
        let kind = self.0.get(namespace).map_or(0, |kind| kind.saturating_add(1));
        Self([&self.0[..namespace], &[kind]].concat().into())
    }

    pub(crate) fn has_tenant(&self) -> bool {
        self.0.get(name_length(&self.0)) == Some(&TENANT)
    }

    /// Its namespace, narrowed to its tenant if it has one. Scopes sort as their bytes do.
    pub fn scope(&self) -> Namespace {
        let namespace = name_length(&self.0);
        let tenant = self.0[namespace..].strip_prefix(&[TENANT]).map_or(0, |rest| 1 + name_length(rest));
        Namespace(self.0.slice(..namespace + tenant))
    }
}

/// The length of the name that [`Namespace::new`] has put at the start of these bytes.
fn name_length(bytes: &[u8]) -> usize {
    let length = match bytes.first() {
        Some(&HASHED_NAMESPACE) => 32,
        length => length.copied().unwrap_or_default().into(),
    };
    bytes.len().min(1 + length)
}
