use std::time::Duration;

use futures_util::TryFutureExt;
use o3o_webhook_core::{Delivery, Receiver, Worker as CoreWorker};

use crate::HandlerError;

/// The [core's worker](CoreWorker) for this crate's [`HandlerError`], so that one handler function serves
/// both [`Callback::handle`](crate::Callback::handle) and inbox mode.
#[derive(Debug)]
#[must_use = "a worker does nothing until it is run"]
pub struct Worker(CoreWorker);

impl Worker {
    /// A worker that calls a clone of `handler` for each event.
    pub fn new<H, F>(receiver: Receiver, handler: H) -> Self
    where
        H: FnOnce(Delivery) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        Self(CoreWorker::new(receiver, |delivery| handler(delivery).map_err(|error| error.cause)))
    }

    /// See [`CoreWorker::run`].
    pub async fn run(self, shutdown: impl Future) {
        self.0.run(shutdown).await;
    }

    /// See [`CoreWorker::concurrency`].
    pub fn concurrency(self, subjects: usize) -> Self {
        Self(self.0.concurrency(subjects))
    }

    /// See [`CoreWorker::poll_interval`].
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self(self.0.poll_interval(interval))
    }
}
