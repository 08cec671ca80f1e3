use std::time::Duration;

use o3o_webhook_core::Receiver;

use crate::{Delivery, HandlerError};

/// Runs a handler on the inbox's events: several subjects at once, each in arrival order.
///
/// This is the [core's worker](o3o_webhook_core::Worker) for this crate's [`Delivery`] and
/// [`HandlerError`], so that one handler function serves both a route and a worker.
#[derive(Debug)]
#[must_use = "a worker does nothing until it is run"]
pub struct Worker(o3o_webhook_core::Worker);

impl Worker {
    /// A worker that calls a clone of `handler` for each event.
    pub fn new<H, F>(receiver: Receiver, handler: H) -> Self
    where
        H: FnOnce(Delivery) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let adapted = |delivery| async { handler(Delivery(delivery)).await.map_err(|error| error.0) };
        Self(o3o_webhook_core::Worker::new(receiver, adapted))
    }

    /// See [`o3o_webhook_core::Worker::concurrency`].
    pub fn concurrency(self, subjects: usize) -> Self {
        Self(self.0.concurrency(subjects))
    }

    /// See [`o3o_webhook_core::Worker::poll_interval`].
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self(self.0.poll_interval(interval))
    }

    /// See [`o3o_webhook_core::Worker::run`].
    pub async fn run(self, shutdown: impl Future) {
        self.0.run(shutdown).await;
    }
}
