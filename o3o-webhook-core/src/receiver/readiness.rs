//! Proves to a load balancer that the store takes writes.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Receiver;
use crate::base::error_text::describe;
use crate::engine::codec;
use crate::engine::context::Engine;
use crate::engine::timeout::run_with_timeout;
use crate::order::state::State;
use crate::store::{Commit, StoreError};

/// How long a result is reused. A failed check's lease is shorter, so it never blocks the next.
const RESULT_TTL: Duration = Duration::from_secs(1);

pub(super) struct Readiness {
    /// Names a subject that no other process uses. It never has an entry, and is pruned like any other.
    subject_name: u64,
    last_result: Mutex<Option<(Instant, Result<(), StoreError>)>>,
}

impl Default for Readiness {
    fn default() -> Self {
        Self { subject_name: fastrand::u64(..), last_result: Mutex::default() }
    }
}

impl Receiver {
    /// Whether a callback could be recorded now: for a readiness probe. It answers within 5 seconds.
    ///
    /// It makes a small durable write, because a read-only database still answers reads. Callers share an
    /// answer for a second, so the route may be public. A failure is logged: do not send its text out.
    pub async fn ready(&self) -> Result<(), StoreError> {
        // A task, so that callers who disconnect cannot cause more writes.
        let shared = self.0.clone();
        tokio::spawn(async move { shared.readiness.check_store(&shared.engine).await })
            .await
            .map_err(StoreError::backend)?
    }
}

impl Readiness {
    async fn check_store(&self, engine: &Engine) -> Result<(), StoreError> {
        let mut last_result = self.last_result.lock().await;
        if let Some((_, result)) = last_result.as_ref().filter(|(at, _)| at.elapsed() < RESULT_TTL) {
            return result.clone();
        }
        let result = run_with_timeout(self.write_state(engine)).await;
        if let Err(error) = &result {
            tracing::error!(cause = describe(error), "not ready: the store takes no writes");
        }
        *last_result = Some((Instant::now(), result.clone()));
        result
    }

    async fn write_state(&self, engine: &Engine) -> Result<(), StoreError> {
        let subject = engine.settings.namespace.subject(b'r', &self.subject_name.to_string());
        let mut request = engine.leases.create_request(subject.clone());
        request.lease.ttl = RESULT_TTL / 2;
        let (mut lease, _) = engine.leases.try_acquire(request).await?.ok_or(StoreError::Leased)?;
        // A state makes the commit durable, as an event's is.
        let state = Some(codec::encode_state(&State::default()));
        lease.send_commit(Commit { state, ..Commit::new(subject, lease.lease.token, engine.now()) }).await.map(drop)
    }
}
