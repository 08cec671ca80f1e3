//! Acquiring, renewing and committing under a subject's lease.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::timeout::run_with_timeout;
use crate::store::{Commit, CommitResult, Lease, LeaseGrant, LeaseRequest, PageLimit, Store, StoreError, Subject};

/// What an execution reads at a time. It holds about 32 entries of the usual size.
pub(crate) const PAGE_LIMIT: PageLimit = PageLimit { count: 32, bytes: 32 << 10 };
/// Maximum wait of a command for its subject. It outlasts the lease of a crashed holder.
pub(crate) const LEASE_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(20);
/// Ten times the longest poll delay, so that a waiter stays registered for as long as it polls.
pub(crate) const WAITER_TTL: Duration = Duration::from_secs(1);
/// Maximum wait of a commit for an application's transaction that has outlived its invocation.
const COMMIT_LOCK_TIMEOUT: Duration = Duration::from_mins(1);
/// The low bits of a token are a keyed hash of the others, by which a process recognises its own.
const TAG_BITS: u32 = 20;

/// The delays between attempts to lease a subject that another process holds.
pub(crate) fn iterate_poll_delays() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(2)), |delay| Some(Duration::from_millis(100).min(*delay * 2)))
}

/// Acquires the leases of one process.
#[derive(Clone)]
pub(crate) struct LeaseIssuer {
    store: Arc<dyn Store>,
    ttl: Duration,
    tag_key: u64,
}

/// An acquired lease. Clones share its expiry.
#[derive(Clone)]
pub(crate) struct LeaseHandle {
    issuer: LeaseIssuer,
    pub(crate) subject: Subject,
    pub(crate) lease: Lease,
    /// When the last successful request for it was sent, so that it expires here no later than in the store.
    requested_at: Arc<Mutex<Instant>>,
}

impl LeaseIssuer {
    pub(super) fn new(store: Arc<dyn Store>, ttl: Duration) -> Self {
        Self { store, ttl, tag_key: fastrand::u64(..) }
    }

    fn append_tag(&self, prefix: i64) -> i64 {
        prefix << TAG_BITS | fastrand::Rng::with_seed(self.tag_key ^ prefix.unsigned_abs()).i64(0..1 << TAG_BITS)
    }

    pub(super) fn create_lease(&self) -> Lease {
        Lease { token: self.append_tag(fastrand::i64(1..=i64::MAX >> TAG_BITS)), ttl: self.ttl }
    }

    pub(super) fn has_issued(&self, token: i64) -> bool {
        self.append_tag(token >> TAG_BITS) == token
    }

    pub(crate) fn create_request(&self, subject: Subject) -> LeaseRequest {
        LeaseRequest::new(subject, self.create_lease(), PAGE_LIMIT)
    }

    pub(crate) async fn try_acquire(
        &self,
        mut request: LeaseRequest,
    ) -> Result<Option<(LeaseHandle, LeaseGrant)>, StoreError> {
        // The request's own payload is in memory already.
        request.page_limit.bytes += request.insertion.as_ref().map_or(0, |insertion| insertion.entry.payload.len());
        let (subject, lease, requested_at) = (request.subject.clone(), request.lease, Instant::now());
        let Some(grant) = run_with_timeout(self.store.acquire_lease(request)).await? else { return Ok(None) };
        Ok(Some((
            LeaseHandle { issuer: self.clone(), subject, lease, requested_at: Arc::new(requested_at.into()) },
            grant,
        )))
    }

    /// Polls until the lease is granted, or fails with [`StoreError::Leased`] at `deadline`.
    pub(super) async fn acquire_before(
        &self,
        request: LeaseRequest,
        deadline: Instant,
    ) -> Result<(LeaseHandle, LeaseGrant), StoreError> {
        for delay in iterate_poll_delays() {
            match self.try_acquire(request.clone()).await? {
                Some(granted) => return Ok(granted),
                None if Instant::now() < deadline => sleep(delay).await,
                None => break,
            }
        }
        Err(StoreError::Leased)
    }
}

impl LeaseHandle {
    pub(super) fn expires_at(&self) -> Instant {
        *self.requested_at.lock() + self.lease.ttl
    }

    pub(crate) fn create_lost_error(&self) -> StoreError {
        let (subject, ttl) = (self.subject.as_bytes().escape_ascii(), self.lease.ttl);
        StoreError::backend(format!("lease on subject \"{subject}\" was not renewed within ttl={ttl:?}"))
    }

    /// Returns whether the lease is still this handle's.
    pub(super) async fn renew_lease(&self) -> Result<bool, StoreError> {
        let requested_at = Instant::now();
        let is_held = run_with_timeout(self.issuer.store.renew_lease(self.subject.clone(), self.lease)).await?;
        if is_held {
            *self.requested_at.lock() = requested_at;
        }
        Ok(is_held)
    }

    /// Retries for as long as the lease lasts. A lost lease is an error.
    pub(crate) async fn send_commit(&mut self, commit: Commit) -> Result<CommitResult, StoreError> {
        let (start, retry_delay) = (Instant::now(), self.lease.ttl / 20);
        let send = || run_with_timeout(self.issuer.store.commit(commit.clone()));
        let mut result = send().await;
        while let Err(error) = &result {
            if matches!(error, StoreError::Busy) && start.elapsed() < COMMIT_LOCK_TIMEOUT {
                // If this fails too, the lease expires and ends the loop.
                let _ = self.renew_lease().await;
            }
            let Some(remaining) = self.expires_at().checked_duration_since(Instant::now() + retry_delay) else { break };
            sleep(retry_delay).await;
            result = timeout(remaining, send()).await.unwrap_or(Err(StoreError::Timeout));
        }
        match (result?, commit.next_lease) {
            (CommitResult::LeaseLost, _) => Err(self.create_lost_error()),
            (applied @ CommitResult::Applied { .. }, Some(next)) => {
                (self.lease, self.requested_at) = (next, Arc::new(start.into()));
                Ok(applied)
            }
            (result, _) => Ok(result),
        }
    }
}
