//! Gathers the calls that arrive while one statement runs into the next.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::database::{Database, TIME_LIMIT};
use crate::store::{StoreError, Subject};

/// The most calls in one statement. The functions search their array arguments linearly.
const MAX_BATCH: usize = 128;
/// A statement ends with the call that brings its payloads to this size. The driver copies them twice.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// Between the tries of a call that is known to meet a lock.
const PAUSE: Duration = Duration::from_millis(75);

struct Call<In, Out> {
    subject: Subject,
    payload_bytes: usize,
    input: In,
    caller: oneshot::Sender<Result<Out, StoreError>>,
    met_lock: Arc<AtomicBool>,
}

pub(super) struct Batcher<In, Out>(mpsc::UnboundedSender<Call<In, Out>>);

/// Returns one output for each input, in order.
type Statement<In, F> = fn(Database, Arc<[In]>) -> F;

/// Sends one kind of statement, and keeps the calls that meet a lock out of the others' way.
struct Sender<In, Out, F> {
    database: Database,
    statement: Statement<In, F>,
    /// The subjects that are known to be locked, with the calls that wait for each.
    locked: Mutex<HashMap<Subject, VecDeque<Call<In, Out>>>>,
    /// Those calls share one connection, beside that of the main queue.
    side_connection: Semaphore,
}

impl<In: Clone + Send + Sync + 'static, Out: Send + 'static> Batcher<In, Out> {
    pub(super) fn start<F>(database: Database, statement: Statement<In, F>) -> Self
    where
        F: Future<Output = Result<Vec<Out>, StoreError>> + Send + 'static,
    {
        let (calls, mut queue) = mpsc::unbounded_channel();
        let sender =
            Arc::new(Sender { database, statement, locked: Mutex::default(), side_connection: Semaphore::new(1) });
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let mut batch = vec![first];
                fill_batch(&mut batch, || queue.try_recv().ok());
                let blocked = sender.send(sender.without_locked(batch)).await;
                if !blocked.is_empty() {
                    tokio::spawn(sender.clone().isolate(blocked));
                }
            }
        });
        Self(calls)
    }

    pub(super) async fn call(&self, subject: Subject, payload_bytes: usize, input: In) -> Result<Out, StoreError> {
        let ((caller, answer), met_lock) = (oneshot::channel(), Arc::new(AtomicBool::new(false)));
        // If the task is gone, this drops `caller` and the wait below fails.
        let _ = self.0.send(Call { subject, payload_bytes, input, caller, met_lock: met_lock.clone() });
        let late = |_| if met_lock.load(Relaxed) { StoreError::Busy } else { StoreError::Timeout };
        let answer = timeout(TIME_LIMIT, answer).await.map_err(late)?;
        answer.map_err(|_| StoreError::backend("the runtime on which this store was connected has stopped"))?
    }
}

fn fill_batch<In, Out>(batch: &mut Vec<Call<In, Out>>, mut take_call: impl FnMut() -> Option<Call<In, Out>>) {
    let mut bytes: usize = batch.iter().map(|call| call.payload_bytes).sum();
    while batch.len() < MAX_BATCH
        && bytes < MAX_BATCH_BYTES
        && let Some(call) = take_call()
    {
        bytes += batch.push_mut(call).payload_bytes;
    }
}

impl<In, Out> Clone for Batcher<In, Out> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<In, Out, F> Sender<In, Out, F>
where
    In: Clone + Send + Sync + 'static,
    Out: Send + 'static,
    F: Future<Output = Result<Vec<Out>, StoreError>> + Send + 'static,
{
    /// Answers the calls, or gives them back if one of them met a lock.
    async fn send(&self, mut calls: Vec<Call<In, Out>>) -> Vec<Call<In, Out>> {
        // Skipping callers that gave up lets the queue empty during an outage.
        calls.retain(|call| !call.caller.is_closed());
        if calls.is_empty() {
            return calls;
        }
        let inputs = calls.iter().map(|call| call.input.clone()).collect();
        match (self.statement)(self.database.clone(), inputs).await {
            Ok(outputs) => calls.drain(..).zip(outputs).for_each(|(call, output)| drop(call.caller.send(Ok(output)))),
            Err(StoreError::Busy) => calls.iter().for_each(|call| call.met_lock.store(true, Relaxed)),
            Err(error) => calls.drain(..).for_each(|call| drop(call.caller.send(Err(error.clone())))),
        }
        calls
    }

    /// Puts the calls for locked subjects with those that already wait, and returns the rest.
    fn without_locked(&self, mut calls: Vec<Call<In, Out>>) -> Vec<Call<In, Out>> {
        for (subject, waiting) in &mut *self.locked.lock() {
            waiting.extend(calls.extract_if(.., |call| call.subject == *subject));
        }
        calls
    }

    /// Halves a blocked batch until each part that is still blocked has only one subject.
    async fn isolate(self: Arc<Self>, mut blocked: Vec<Call<In, Out>>) {
        let _turn = self.side_connection.acquire().await;
        blocked.sort_by(|a, b| a.subject.cmp(&b.subject));
        let mut parts = vec![blocked];
        while let Some(mut part) = parts.pop() {
            let (Some(first), Some(last)) = (part.first(), part.last()) else { continue };
            if first.subject != last.subject {
                let second = part.split_off(part.len() / 2);
                for half in [part, second] {
                    parts.push(self.send(self.without_locked(half)).await);
                }
                continue;
            }
            match self.locked.lock().entry(first.subject.clone()) {
                Entry::Occupied(waiting) => waiting.into_mut().extend(part),
                Entry::Vacant(place) => {
                    tokio::spawn(self.clone().wait_for(place.key().clone()));
                    place.insert(part.into());
                }
            }
        }
    }

    /// Tries a locked subject's calls until none is left.
    async fn wait_for(self: Arc<Self>, subject: Subject) {
        let (mut calls, mut is_blocked) = (Vec::new(), true);
        loop {
            if is_blocked {
                sleep(PAUSE).await;
            }
            {
                let mut locked = self.locked.lock();
                let waiting = locked.entry(subject.clone()).or_default();
                fill_batch(&mut calls, || waiting.pop_front());
                if calls.is_empty() {
                    locked.remove(&subject);
                    return;
                }
            }
            let _turn = self.side_connection.acquire().await;
            calls = self.send(calls).await;
            is_blocked = !calls.is_empty();
        }
    }
}
