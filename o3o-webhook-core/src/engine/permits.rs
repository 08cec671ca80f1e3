//! How many handlers a dispatcher runs, and how many subjects it leases ahead of them.
//!
//! A permit covers a handler, not the store operations around it. So that those can be batched, a subject is leased
//! on a *reservation*: there is one for each free permit, and one for each permit that was recently released after a
//! short hold. Fast handlers thus get large batches, and with slow ones nothing is marked that does not start.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};

use crate::store::{Namespace, Queue, Subject};

/// Maximum wait of a leased subject for a permit. It is then released, for any replica to take.
pub(super) const PERMIT_TIMEOUT: Duration = Duration::from_millis(100);
/// Releases are counted over this period, so that the reservations which they allow get a permit in time.
const RATE_WINDOW: Duration = PERMIT_TIMEOUT.checked_div(2).expect("the divisor is not zero");
/// Bounds the memory of subjects that are leased ahead, each with a page of entries.
const MAX_PREFETCH: usize = 512;

/// A limit on concurrent handlers: of all, of retries, or of one tenant's.
pub(super) struct Pool {
    semaphore: Semaphore,
    reservation_count: AtomicUsize,
    recent_releases: Mutex<ReleaseCounter>,
    /// Whether a due subject is waiting for capacity here. New events and chaining then yield to it.
    is_contended: AtomicBool,
    wakeup: Arc<Notify>,
}

struct ReleaseCounter {
    window_start: Instant,
    current: usize,
    previous: usize,
}

impl ReleaseCounter {
    fn advance_window(&mut self, now: Instant) -> &mut Self {
        let elapsed = now.saturating_duration_since(self.window_start);
        if elapsed >= RATE_WINDOW {
            *self = Self {
                window_start: now,
                current: 0,
                previous: if elapsed < 2 * RATE_WINDOW { self.current } else { 0 },
            };
        }
        self
    }
}

impl Pool {
    fn new(size: usize, wakeup: &Arc<Notify>) -> Arc<Self> {
        let recent_releases = Mutex::new(ReleaseCounter { window_start: Instant::now(), current: 0, previous: 0 });
        let (semaphore, (reservation_count, is_contended)) = (Semaphore::new(size.max(1)), Default::default());
        Arc::new(Self { semaphore, reservation_count, recent_releases, is_contended, wakeup: wakeup.clone() })
    }

    fn get_capacity(&self) -> usize {
        let ReleaseCounter { current, previous, .. } = *self.recent_releases.lock().advance_window(Instant::now());
        let prefetch = current.max(previous).min(MAX_PREFETCH);
        (self.semaphore.available_permits() + prefetch).saturating_sub(self.reservation_count.load(SeqCst))
    }

    fn wake_if_contended(&self) {
        if self.is_contended.load(SeqCst) {
            self.wakeup.notify_one();
        }
    }
}

/// The pools that one subject draws on: its tenant's, that of retries, and that of all.
#[derive(Default)]
struct Pools([Option<Arc<Pool>>; 3]);

impl Pools {
    fn iter(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.0.iter().flatten()
    }
}

pub(super) struct Reservation(Pools);

pub(super) struct Permit {
    pub(super) queue: Queue,
    pools: Pools,
    /// `None` until every pool has granted it.
    acquired_at: Option<Instant>,
}

pub(super) struct Permits {
    total: Arc<Pool>,
    retries: Arc<Pool>,
    tenants: Mutex<BTreeMap<Namespace, Arc<Pool>>>,
    /// Half of all, even while no other tenant waits, since a permit cannot be revoked from a stalled handler.
    tenant_size: usize,
}

impl Permits {
    /// `wakeup` is notified when a contended pool gains capacity.
    pub(super) fn new(concurrency: usize, retry_concurrency: usize, wakeup: &Arc<Notify>) -> Self {
        let (total, retries) = (Pool::new(concurrency, wakeup), Pool::new(retry_concurrency, wakeup));
        Self { total, retries, tenants: Mutex::default(), tenant_size: concurrency / 2 }
    }

    fn get_pools(&self, subject: Option<&Subject>, queue: Queue) -> Pools {
        let get_tenant_pool = |subject: &Subject| {
            self.tenants
                .lock()
                .entry(subject.scope())
                .or_insert_with(|| Pool::new(self.tenant_size, &self.total.wakeup))
                .clone()
        };
        let tenant = subject.filter(|subject| subject.has_tenant()).map(get_tenant_pool);
        Pools([tenant, (queue == Queue::Retry).then(|| self.retries.clone()), Some(self.total.clone())])
    }

    /// Returns how many subjects of `queue` can be reserved for, whatever their tenants.
    pub(super) fn get_capacity(&self, queue: Queue) -> usize {
        self.get_pools(None, queue).iter().map(|pool| pool.get_capacity()).min().unwrap_or_default()
    }

    pub(super) fn try_reserve(&self, subject: &Subject, queue: Queue) -> Option<Reservation> {
        let pools = self.get_pools(Some(subject), queue);
        let has_capacity = pools.iter().all(|pool| pool.get_capacity() > 0);
        has_capacity.then(|| {
            pools.iter().for_each(|pool| _ = pool.reservation_count.fetch_add(1, SeqCst));
            Reservation(pools)
        })
    }

    /// Returns `None` after [`PERMIT_TIMEOUT`].
    pub(super) async fn acquire_permit(&self, subject: &Subject, queue: Queue) -> Option<Permit> {
        let mut permit = Permit { queue, pools: Pools::default(), acquired_at: None };
        let acquire_all = async {
            for (acquired, pool) in permit.pools.0.iter_mut().zip(self.get_pools(Some(subject), queue).0) {
                if let Some(pool) = pool {
                    pool.semaphore.acquire().await.ok()?.forget();
                    *acquired = Some(pool);
                }
            }
            Some(Instant::now())
        };
        permit.acquired_at = Some(timeout(PERMIT_TIMEOUT, acquire_all).await.ok()??);
        Some(permit)
    }

    pub(super) fn is_contended(&self, subject: &Subject, queue: Queue) -> bool {
        self.get_pools(Some(subject), queue).iter().any(|pool| pool.is_contended.load(SeqCst))
    }

    /// After a failed reservation: marks the exhausted pools as contended, and adds them to `contended`.
    pub(super) fn mark_contended(&self, subject: Option<&Subject>, queue: Queue, contended: &mut Vec<Arc<Pool>>) {
        let (pools, mut is_exhausted) = (self.get_pools(subject, queue), false);
        for pool in pools.iter() {
            // Set before the check, so that a concurrent release is seen by one or the other.
            let was_contended = pool.is_contended.swap(true, SeqCst);
            if pool.get_capacity() > 0 {
                pool.is_contended.store(was_contended, SeqCst);
                continue;
            }
            is_exhausted = true;
            if contended.iter().rev().take(3).all(|other| !Arc::ptr_eq(other, pool)) {
                contended.push(pool.clone());
            }
        }
        if !is_exhausted {
            self.total.wakeup.notify_one();
        }
    }

    /// After a complete pass over the queues: only the pools in `contended` stay marked.
    pub(super) fn reset_contention(&self, contended: &[Arc<Pool>]) {
        let mut tenants = self.tenants.lock();
        for pool in tenants.values().chain([&self.retries, &self.total]).filter(|pool| pool.is_contended.load(SeqCst)) {
            pool.is_contended.store(contended.iter().any(|other| Arc::ptr_eq(other, pool)), SeqCst);
        }
        tenants.retain(|_, pool| Arc::strong_count(pool) > 1 || pool.get_capacity() > self.tenant_size.max(1));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for pool in self.0.iter() {
            pool.reservation_count.fetch_sub(1, SeqCst);
            pool.wake_if_contended();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let now = Instant::now();
        for pool in self.pools.iter() {
            if self.acquired_at.is_some_and(|acquired_at| now - acquired_at < RATE_WINDOW) {
                pool.recent_releases.lock().advance_window(now).current += 1;
            }
            pool.semaphore.add_permits(1);
            pool.wake_if_contended();
        }
    }
}
