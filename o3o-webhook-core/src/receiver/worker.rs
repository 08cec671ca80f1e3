//! Handles what is in the inbox.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tracing::{Instrument, Span};

use super::Receiver;
use crate::engine::dispatcher::{DEFAULT_CONCURRENCY, Dispatcher, WorkerHandler};
use crate::engine::handler_error::HandlerError;
use crate::engine::shutdown::TaskGroup;
use crate::event::delivery::Delivery;

/// Far beyond any real setting, and low enough that no sum of permits overflows.
const MAX_CONCURRENCY: usize = 1 << 20;
const MAX_POLL_INTERVAL: Duration = Duration::from_hours(365 * 24);

/// Runs a handler on the inbox's events: several subjects at once, each in arrival order.
///
/// It also finishes inline events that were kept. Any number of workers may share a store.
///
/// ```
/// # use o3o_webhook_core::{Receiver, Worker};
/// # async fn example(receiver: Receiver, shutdown: impl Future<Output = ()>) {
/// let worker = Worker::new(receiver, |delivery| async move {
///     println!("{:?}", delivery.event());
///     Ok(())
/// });
/// worker.run(shutdown).await;
/// # }
/// ```
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    receiver: Receiver,
    handler: WorkerHandler,
    concurrency: usize,
    poll_interval: Duration,
    span: Span,
}

impl Worker {
    /// A worker that calls a clone of `handler` for each event.
    pub fn new<H, F>(receiver: Receiver, handler: H) -> Self
    where
        H: FnOnce(Delivery) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let handler: WorkerHandler =
            Box::new(move |invocation| Box::pin(invocation.run_handler(handler.clone()).map(|it| it.to_outcome())));
        Self {
            receiver,
            handler,
            concurrency: DEFAULT_CONCURRENCY,
            poll_interval: Duration::from_millis(250),
            span: Span::current(),
        }
    }

    /// How many handlers run at once; at least 1. Default: 32, so that a few stalled
    /// downloads hold up nobody. More is more load on O3O and on your own storage.
    ///
    /// Retries get at most three quarters of them.
    pub fn concurrency(self, subjects: usize) -> Self {
        Self { concurrency: subjects.clamp(1, MAX_CONCURRENCY), ..self }
    }

    /// How often to look for due retries and for what other processes recorded. Default: 250 ms,
    /// well under the first retry's second. What this process records is seen at once.
    pub fn poll_interval(self, poll_interval: Duration) -> Self {
        Self { poll_interval: poll_interval.clamp(Duration::from_millis(1), MAX_POLL_INTERVAL), ..self }
    }

    /// Works until `shutdown` completes or the receiver [shuts down](Receiver::shutdown).
    ///
    /// Running handlers then get the time that a shutdown gives them. A failing store is logged and tried
    /// again. Dropping this future cancels the running handlers at once, and their events run again.
    ///
    /// Handlers run in this future's tracing span or, if it has none, in that in which the worker was made.
    pub async fn run(self, shutdown: impl Future) {
        let Self { receiver, handler, concurrency, poll_interval, span } = self;
        let span = Some(Span::current()).filter(|span| !span.is_none()).unwrap_or(span);
        let (engine, task_group) = (receiver.engine(), Arc::<TaskGroup>::default());
        let worker_task = engine.shutdown.workers.track_task();
        let _cancel_on_drop = [&task_group.draining, &task_group.cancelled].map(|token| token.drop_guard_ref());
        let dispatcher =
            span.in_scope(|| Dispatcher::for_worker(engine.clone(), handler, task_group.clone(), concurrency));
        let registration = Registration::new(&receiver, &dispatcher);
        tokio::select! {
            biased;
            _ = shutdown => {}
            () = worker_task.group.draining.cancelled() => {}
            _ = dispatcher.run_polling(poll_interval).instrument(span) => {}
        }
        drop(registration);
        task_group.drain_tasks(engine.settings.shutdown_timeout).await;
    }
}

/// Has the receiver offer new events to a dispatcher, until it is dropped.
struct Registration<'a>(&'a Receiver, &'a Arc<Dispatcher>);

impl<'a> Registration<'a> {
    fn new(receiver: &'a Receiver, dispatcher: &'a Arc<Dispatcher>) -> Self {
        receiver.start_background_task();
        receiver.0.workers.lock().push(dispatcher.clone());
        Self(receiver, dispatcher)
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.0.workers.lock().retain(|dispatcher| !Arc::ptr_eq(dispatcher, self.1));
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
