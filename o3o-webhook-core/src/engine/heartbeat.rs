//! Renews leases while handlers run, in separate tasks so that it continues during `block_in_place`.
//!
//! Most invocations end before their first renewal. So each only joins a batch, and one timer starts the tasks
//! of those that are still running.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use slab::Slab;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::lease::LeaseHandle;
use crate::store::StoreError;

/// `None` once its timer has fired. Each sender is dropped when its lease can no longer be renewed.
type Batch = Mutex<Option<Slab<(LeaseHandle, oneshot::Sender<()>)>>>;

/// The open batch of each runtime. actix-web has one runtime for each thread, and none may depend on another.
#[derive(Default)]
pub(super) struct Heartbeats(Mutex<Vec<(runtime::Id, Weak<Batch>)>>);

/// Keeps a lease renewed until it is dropped.
struct Heartbeat {
    batch: Arc<Batch>,
    index: usize,
    stopped: oneshot::Receiver<()>,
}

impl Heartbeats {
    /// Runs `work`, but never polls it under a lease that may have expired, as another holder may then have
    /// started. If the lease cannot be renewed, `work` is dropped.
    pub(super) async fn run_under_lease<T>(
        &self,
        lease: &LeaseHandle,
        work: impl Future<Output = T>,
    ) -> Result<T, StoreError> {
        let mut work = pin!(work);
        let mut must_renew = lease.expires_at() <= Instant::now() + lease.lease.ttl / 2;
        loop {
            if must_renew && !lease.renew_lease().await? {
                return Err(lease.create_lost_error());
            }
            let (mut heartbeat, is_new_batch) = self.join_batch(lease);
            if is_new_batch {
                tokio::spawn(start_tasks(heartbeat.batch.clone(), lease.lease.ttl / 8));
                // Lets that task set its timer, in case the handler blocks this thread.
                tokio::task::yield_now().await;
            }
            let output = poll_fn(|context| {
                // The clock is read as well, because after a suspension of the process the task has yet to notice.
                match heartbeat.stopped.poll_unpin(context).is_ready() || Instant::now() >= lease.expires_at() {
                    true => Poll::Ready(None),
                    false => work.as_mut().poll(context).map(Some),
                }
            });
            if let Some(output) = output.await {
                return Ok(output);
            }
            must_renew = true;
        }
    }

    /// Also returns whether the batch is new.
    fn join_batch(&self, lease: &LeaseHandle) -> (Heartbeat, bool) {
        let (runtime, (sender, stopped)) = (Handle::current().id(), oneshot::channel());
        let (mut batches, member) = (self.0.lock(), (lease.clone(), sender));
        if let Some(batch) = batches.iter().find(|(id, _)| *id == runtime).and_then(|(_, batch)| batch.upgrade())
            && let Some(members) = &mut *batch.lock()
        {
            return (Heartbeat { batch: batch.clone(), index: members.insert(member), stopped }, false);
        }
        let mut members = Slab::new();
        let (index, batch) = (members.insert(member), Arc::new(Mutex::new(Some(members))));
        batches.retain(|(id, batch)| *id != runtime && batch.strong_count() > 0);
        batches.push((runtime, Arc::downgrade(&batch)));
        (Heartbeat { batch, index, stopped }, true)
    }
}

async fn start_tasks(batch: Arc<Batch>, delay: Duration) {
    sleep(delay).await;
    let members = batch.lock().take();
    for (_, (lease, mut heartbeat)) in members.into_iter().flatten() {
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = heartbeat.closed() => {}
                () = renew_until_lost(lease) => {}
            }
        });
    }
}

async fn renew_until_lost(lease: LeaseHandle) {
    let ttl = lease.lease.ttl;
    loop {
        sleep_until(lease.expires_at() - ttl * 3 / 4).await;
        match timeout_at(lease.expires_at(), lease.renew_lease()).await {
            Ok(Ok(true)) => {}
            Ok(Err(_)) if Instant::now() < lease.expires_at() => sleep(ttl / 20).await,
            _ => return,
        }
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        let _member = self.batch.lock().as_mut().and_then(|members| members.try_remove(self.index));
    }
}
