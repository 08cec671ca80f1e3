//! Events that the store could not take. O3O gives up after 70 seconds, and a failover can take longer.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::locks::SubjectLocks;
use super::timeout::run_with_timeout;
use super::{codec, telemetry};
use crate::store::{Entry, Fingerprint, Insertion, Store, Subject};

/// About 80,000 callbacks of the usual size.
const MAX_BYTES: usize = 64 << 20;
const BATCH_SIZE: usize = 64;
const RETRY_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct OutageBuffer {
    queue: Mutex<Queue>,
    pushed: Notify,
}

#[derive(Default)]
struct Queue {
    /// In order of arrival.
    insertions: VecDeque<Insertion>,
    keys: BTreeSet<(Subject, Fingerprint)>,
    bytes: usize,
    is_closed: bool,
}

fn get_key(entry: &Entry) -> (Subject, Fingerprint) {
    (entry.subject.clone(), entry.fingerprint)
}

fn log_dropped_entry(entry: &Entry, cause: &str) {
    let delivery = codec::decode_payload(entry).ok().and_then(|(signed, _)| signed.parse().ok());
    telemetry::log_dropped_event(delivery.as_ref(), cause);
}

const CLOSED: &str = "the process is shutting down while the store is failing";

impl OutageBuffer {
    pub(crate) fn push(&self, insertion: Insertion) {
        let (mut queue, entry) = (self.queue.lock(), &insertion.entry);
        if queue.keys.contains(&get_key(entry)) {
            return;
        }
        if queue.is_closed || queue.bytes >= MAX_BYTES {
            let cause = if queue.is_closed { CLOSED } else { "the outage buffer is full at 64 MiB" };
            drop(queue);
            return log_dropped_entry(entry, cause);
        }
        queue.keys.insert(get_key(entry));
        queue.bytes += entry.payload.len();
        queue.insertions.push_back(insertion);
        self.pushed.notify_one();
    }

    fn remove_entry(&self, entry: &Entry) {
        let mut queue = self.queue.lock();
        let index = queue
            .insertions
            .iter()
            .position(|it| it.entry.fingerprint == entry.fingerprint && it.entry.subject == entry.subject);
        if let Some(removed) = index.and_then(|index| queue.insertions.remove(index)) {
            queue.bytes -= removed.entry.payload.len();
            queue.keys.remove(&get_key(entry));
        }
    }

    /// Inserts the events as soon as the store is back, whatever the handlers are doing.
    pub(crate) async fn run_flusher(&self, store: &dyn Store, locks: &SubjectLocks) -> ! {
        loop {
            self.pushed.notified().await;
            sleep(RETRY_DELAY).await;
            self.flush_buffer(store, locks, RETRY_DELAY).await;
        }
    }

    /// Returns once the buffer is empty. The store's errors were logged when the events were rejected.
    pub(crate) async fn flush_buffer(&self, store: &dyn Store, locks: &SubjectLocks, retry_delay: Duration) {
        let insert = async |insertion: &Insertion| {
            run_with_timeout(store.insert_entry(insertion.clone())).await.inspect(|()| {
                self.remove_entry(&insertion.entry);
                locks.wake_dispatchers_when_unlocked(&insertion.entry.subject);
            })
        };
        loop {
            let batch: Vec<_> = self.queue.lock().insertions.iter().take(BATCH_SIZE).cloned().collect();
            if batch.is_empty() {
                return;
            }
            if join_all(batch.iter().map(insert)).await.iter().any(Result::is_err) {
                sleep(retry_delay).await;
            }
        }
    }

    /// Drops and logs each event that is left, and each that is pushed later.
    pub(crate) fn close_buffer(&self) {
        let queue = std::mem::replace(&mut *self.queue.lock(), Queue { is_closed: true, ..Queue::default() });
        queue.insertions.iter().for_each(|insertion| log_dropped_entry(&insertion.entry, CLOSED));
    }
}
