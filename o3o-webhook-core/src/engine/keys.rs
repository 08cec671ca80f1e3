//! Reads and changes the keys of a managed document.
//!
//! They have a subject of their own, with no entries and with leases of milliseconds, so that opening a document
//! never waits for its handler.

use tokio::time::{Instant, timeout_at};

use super::codec;
use super::context::Engine;
use super::lease::LEASE_ACQUIRE_TIMEOUT;
use super::locks::Priority;
use super::timeout::run_with_timeout;
use crate::order::keys::Keys;
use crate::store::{Commit, StoreError, Subject};

/// `document` is the subject of the document's events.
pub(crate) async fn read_keys(engine: &Engine, document: &Subject) -> Result<Option<Keys>, StoreError> {
    codec::decode_keys(run_with_timeout(engine.store.get_state(document.of_keys())).await?)
}

/// Stores the keys if `modify` has changed them.
pub(crate) async fn modify_keys<T>(
    engine: &Engine,
    document: &Subject,
    modify: impl FnOnce(&mut Option<Keys>) -> T,
) -> Result<T, StoreError> {
    let (subject, deadline) = (document.of_keys(), Instant::now() + LEASE_ACQUIRE_TIMEOUT);
    let _lock =
        timeout_at(deadline, engine.locks.lock(&subject, Priority::Request)).await.map_err(|_| StoreError::Leased)?;
    let (mut lease, grant) =
        engine.leases.acquire_before(engine.leases.create_request(subject.clone()), deadline).await?;
    let mut commit = Commit::new(subject, lease.lease.token, engine.now());
    let output = codec::decode_keys(grant.state).map(|before| {
        let mut keys = before.clone();
        let output = modify(&mut keys);
        if let Some(keys) = keys.filter(|keys| Some(keys) != before.as_ref()) {
            (commit.state, commit.is_pinned) = (Some(codec::encode_keys(&keys)), keys.is_open());
        }
        output
    });
    lease.send_commit(commit).await?;
    output
}
