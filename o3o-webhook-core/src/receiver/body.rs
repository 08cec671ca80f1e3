//! Reads bodies that are not yet verified, in bounded time and memory.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::verify::refusal::{Code, Refusal};

/// A body up to this size costs no more than its connection does, and is never turned away.
const FREE: usize = 16 << 10;
/// All larger bodies together may hold this many times the size limit.
const SHARED_BODIES: usize = 32;

/// What a request may cost.
#[derive(Debug)]
pub(super) struct Limits {
    pub(super) max_body: usize,
    pub(super) body_timeout: Duration,
    pub(super) max_in_flight: usize,
}

/// The memory that large unverified bodies share. When it runs out the oldest reader is dropped, not
/// the newest: O3O sends its body at once, and only a stranger lingers.
#[derive(Default)]
pub(super) struct Budget(Mutex<Readers>);

#[derive(Default)]
struct Readers {
    by_age: BTreeMap<u64, (usize, Arc<Notify>)>,
    total: usize,
    last: u64,
}

struct Share<'a> {
    budget: &'a Budget,
    number: u64,
    evicted: Arc<Notify>,
}

impl Budget {
    pub(super) async fn read<E>(
        &self,
        body: impl Stream<Item = Result<Bytes, E>>,
        declared: Option<u64>,
        limits: &Limits,
    ) -> Result<Bytes, Refusal> {
        if declared.is_some_and(|length| length > limits.max_body as u64) {
            return Err(too_large(limits.max_body));
        }
        timeout(limits.body_timeout, self.collect(body, limits.max_body)).await.unwrap_or_else(|_| {
            let cause =
                format!("the body was not complete after {:?}: a slow network, or not O3O", limits.body_timeout);
            Err(Refusal::new(Code::BodyTimeout, cause))
        })
    }

    async fn collect<E>(&self, body: impl Stream<Item = Result<Bytes, E>>, limit: usize) -> Result<Bytes, Refusal> {
        let broke_off = |_| Refusal::new(Code::BodyUnreadable, "the connection broke off in the middle of the body");
        let mut body = pin!(body.map(|chunk| chunk.map_err(broke_off)));
        let (mut collected, mut share) = (Vec::new(), None::<Share>);
        loop {
            let chunk = match &share {
                None => body.next().await,
                Some(share) => tokio::select! {
                    biased;
                    () = share.evicted.notified() => {
                        return Err(Refusal::new(Code::Overloaded, "too many large, unfinished bodies: probably a flood"));
                    }
                    chunk = body.next() => chunk,
                },
            };
            let Some(chunk) = chunk.transpose()? else { return Ok(collected.into()) };
            if collected.len() + chunk.len() > limit {
                return Err(too_large(limit));
            }
            // Copied, as a slice of the server's read buffer would keep all of that buffer alive.
            collected.extend_from_slice(&chunk);
            if collected.len() > FREE {
                share
                    .get_or_insert_with(|| self.join())
                    .grow_to(collected.capacity(), limit.saturating_mul(SHARED_BODIES));
            }
        }
    }

    fn join(&self) -> Share<'_> {
        let (mut readers, evicted) = (self.0.lock(), Arc::new(Notify::new()));
        readers.last += 1;
        let number = readers.last;
        readers.by_age.insert(number, (0, evicted.clone()));
        Share { budget: self, number, evicted }
    }
}

impl Share<'_> {
    fn grow_to(&self, bytes: usize, budget: usize) {
        let readers = &mut *self.budget.0.lock();
        if let Some((held, _)) = readers.by_age.get_mut(&self.number) {
            readers.total += bytes - std::mem::replace(held, bytes);
        }
        while readers.total > budget
            && let Some((_, (held, evicted))) = readers.by_age.pop_first()
        {
            readers.total -= held;
            evicted.notify_one();
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut readers = self.budget.0.lock();
        if let Some((held, _)) = readers.by_age.remove(&self.number) {
            readers.total -= held;
        }
    }
}

fn too_large(limit: usize) -> Refusal {
    Refusal::new(Code::BodyTooLarge, format!("the body is over the limit of {limit} bytes"))
}
