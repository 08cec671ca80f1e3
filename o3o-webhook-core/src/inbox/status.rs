//! Answers for an operator: where one document stands, and where entries are.

use super::Inbox;
use super::entry::InboxEntry;
use crate::engine::codec;
use crate::engine::keys::read_keys;
use crate::store::{Counts, StoreError, Subject};

/// More than anybody reads. The counts have the rest.
const MAX_ENTRIES: usize = 1000;

/// Where a key stands.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Status {
    /// The version that was handled last. It is `None` if none was, or its state has been pruned.
    pub version: Option<u64>,
    /// Whether its `closed` was handled too.
    pub is_closed: bool,
    /// The id of its document, if the key is a managed one.
    pub document_id: Option<String>,
    /// What is waiting or dead, oldest first: up to 1,000 entries, for any key of its document.
    pub entries: Vec<InboxEntry>,
}

/// The entries of a namespace, or of one tenant in it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The namespace. A name of over 100 bytes is given as its sha256.
    pub namespace: String,
    /// The tenant, likewise. With `None`, the counts are for the whole namespace.
    pub tenant: Option<String>,
    /// How many there are.
    pub counts: Counts,
}

impl Inbox {
    /// What has become of a document key. It does not wait for a running handler.
    pub async fn status(&self, key: &str) -> Result<Status, StoreError> {
        let subject = codec::get_key_subject(&self.scope, key);
        let state = codec::decode_state(self.engine.store.get_state(subject.clone()).await?)?;
        let mut document_id = None;
        if subject != self.scope.document(key) {
            document_id = read_keys(&self.engine, &subject).await?.map(|keys| keys.id);
        }
        let mut entries = Vec::new();
        self.visit_subject(&subject, MAX_ENTRIES, |stored| entries.push(InboxEntry::new(stored, self.engine.now())))
            .await?;
        entries.sort_by_key(|entry| entry.id);
        let (version, is_closed) = state.get_last_handled(key).unzip();
        Ok(Status { version, is_closed: is_closed == Some(true), document_id, entries })
    }

    /// Counts the whole store: each namespace that has entries, followed by each of its tenants that has.
    pub async fn count_everywhere(&self) -> Result<Vec<Share>, StoreError> {
        let (store, mut shares) = (&self.engine.store, Vec::new());
        let (mut from, mut namespace) = (Subject::from_bytes(""), None);
        while let Some(subject) = self.find_subject(from, &[]).await? {
            let is_new = namespace.replace(subject.namespace()) != Some(subject.namespace());
            let has_tenant = subject.has_tenant();
            for scope in is_new.then(|| subject.namespace()).into_iter().chain(has_tenant.then(|| subject.scope())) {
                let (namespace, tenant) = scope.names();
                let counts = store.count_entries(scope, self.engine.now()).await?;
                shares.extend((counts != Counts::default()).then_some(Share { namespace, tenant, counts }));
            }
            from = subject.after_its_kind();
        }
        Ok(shares)
    }
}
