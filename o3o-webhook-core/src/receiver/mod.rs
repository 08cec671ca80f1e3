//! Joins verification, ordering and the store. Adapters call nothing else.

pub(crate) mod address;
mod body;
mod builder;
mod detached;
mod inline;
mod readiness;
mod receive;
#[cfg(feature = "signal")]
pub(crate) mod shutdown;
pub(crate) mod tenants;
pub(crate) mod worker;

use std::fmt;
use std::sync::Arc;

pub use builder::ReceiverBuilder;
pub use inline::Outcome;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::base::error_text::describe;
use crate::engine::context::Engine;
use crate::engine::dispatcher::Dispatcher;
use crate::engine::handler_error::HandlerError;
use crate::engine::maintenance::run_maintenance;
use crate::engine::retained::serve_invocations;
use crate::event::delivery::Delivery;
use crate::inbox::Inbox;
use crate::store::{Store, StoreError};
use crate::verify::refusal::{Code, Refusal};
use crate::verify::secrets::Secrets;
use crate::verify::verifier::Verifier;
use detached::Detached;
use inline::{Request, SpawnHandler};
use receive::Senders;
use tenants::Tenants;

/// Turns requests into events that are authentic, handled once, and in order. Clones share everything.
///
/// Give it to an adapter. To support another framework, call [`receive_at`](Self::receive_at), then
/// [`handle`](Self::handle) or [`enqueue`](Self::enqueue), and answer a refusal with
/// [`Code::response`]. All of them need a Tokio runtime with timers.
#[derive(Clone)]
pub struct Receiver(Arc<Shared>);

struct Shared {
    engine: Arc<Engine>,
    limits: body::Limits,
    senders: Senders,
    bodies: body::Budget,
    /// Has `max_in_flight` permits.
    in_flight: Semaphore,
    readiness: readiness::Readiness,
    /// The dispatchers of the workers that are running. The first is offered new events.
    workers: Mutex<Vec<Arc<Dispatcher>>>,
    background_task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Receiver {
    /// A receiver with the default settings.
    pub fn new(secrets: Secrets, store: impl Store) -> Self {
        Self::builder(secrets, store).assemble()
    }

    /// Starts from the default settings, to change some.
    pub fn builder(secrets: Secrets, store: impl Store) -> ReceiverBuilder {
        ReceiverBuilder::new(Senders::One(Verifier::new(secrets)), Arc::new(store))
    }

    /// Like [`builder`](Self::builder), for several O3O servers or for secrets that change while it runs.
    pub fn for_tenants(tenants: Tenants, store: impl Store) -> ReceiverBuilder {
        ReceiverBuilder::new(Senders::Tenants(tenants), Arc::new(store))
    }

    /// Inline mode: waits for the subject's lease, runs `handler` if the event is new, and commits.
    ///
    /// `handler` runs twice if a `closed` stands in for a missed save. If the event stays in the inbox,
    /// `handler` is kept to retry it and, after [`receive_at`](Self::receive_at), others that came the same way.
    ///
    /// Once polled, the work goes on even if this future is dropped, which is what a framework does when
    /// the sender hangs up.
    pub async fn handle<H, F, T, E>(&self, delivery: Delivery, handler: H) -> Result<Outcome<T, E>, Refusal>
    where
        H: FnMut(Delivery) -> F + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: AsRef<HandlerError> + Send + 'static,
    {
        let spawn: SpawnHandler<H> = |handler, messages| drop(tokio::spawn(serve_invocations(handler, messages)));
        Detached::new(|disconnected| self.clone().handle_inline(delivery, (handler, spawn), disconnected)).await
    }

    /// [`handle`](Self::handle) for handlers that are not `Send`. It must run on a Tokio `LocalSet`.
    pub async fn handle_local<H, F, T, E>(&self, delivery: Delivery, handler: H) -> Result<Outcome<T, E>, Refusal>
    where
        H: FnMut(Delivery) -> F + 'static,
        F: Future<Output = Result<T, E>> + 'static,
        T: 'static,
        E: AsRef<HandlerError> + 'static,
    {
        let spawn: SpawnHandler<H> =
            |handler, messages| drop(tokio::task::spawn_local(serve_invocations(handler, messages)));
        Detached::local(|disconnected| self.clone().handle_inline(delivery, (handler, spawn), disconnected)).await
    }

    /// Inbox mode: records the event durably, for a [`Worker`](crate::Worker) to handle.
    pub async fn enqueue(&self, delivery: Delivery) -> Result<(), Refusal> {
        let receiver = self.clone();
        Detached::new(|_| async move {
            let engine = &receiver.0.engine;
            let _guards = (receiver.admit_request(&delivery)?, engine.shutdown.track_task());
            let worker = receiver.0.workers.lock().first().cloned();
            Dispatcher::enqueue_event(engine, worker, delivery).await.map_err(|error| engine.log_store_error(&error))
        })
        .await
    }

    /// Ends this receiver's work and that of its workers, within 9 seconds by default.
    ///
    /// Running handlers get most of that time, and the log names them. The rest are cancelled, and their events
    /// stay in the store for another process to take at once. From now on, an inline request is recorded and
    /// answered 503. Call it *before* the server stops, or let `serve_until_signal` do so.
    pub async fn shutdown(&self) {
        let Engine { store, settings, locks, retained, outage_buffer, shutdown, .. } = &*self.0.engine;
        let (shutdown_timeout, start) = (settings.shutdown_timeout, Instant::now());
        let flush_buffer = || {
            let remaining = (shutdown_timeout / 20 * 18).saturating_sub(start.elapsed());
            timeout(remaining, outage_buffer.flush_buffer(&**store, locks, shutdown_timeout / 40))
        };
        let _ = tokio::join!(biased; shutdown.workers.drain_tasks(shutdown_timeout), shutdown.drain_tasks(shutdown_timeout), flush_buffer());
        // Again, for the events of the requests that were drained.
        let _ = flush_buffer().await;
        outage_buffer.close_buffer();
        retained.clear();
        self.flush_store().await;
    }

    /// Like [`shutdown`](Self::shutdown), but only for the requests and retries that are in flight now,
    /// including those whose sender has hung up. The receiver and its workers go on.
    pub async fn drain(&self) {
        self.0.engine.shutdown.drain_tasks(self.0.engine.settings.shutdown_timeout).await;
        self.flush_store().await;
    }

    /// The operator's view of this receiver's inbox.
    pub fn inbox(&self) -> Inbox {
        Inbox::from_engine(self.0.engine.clone())
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    #[cfg(feature = "testing")]
    pub(crate) fn has_requests(&self) -> bool {
        self.0.in_flight.available_permits() < self.0.limits.max_in_flight
    }

    async fn flush_store(&self) {
        let engine = &self.0.engine;
        let flushed = timeout(engine.settings.shutdown_timeout / 20, engine.store.flush()).await;
        if let Err(error) = flushed.unwrap_or(Err(StoreError::Timeout)) {
            tracing::warn!(cause = describe(&error), "the store is not flushed: keep all of its files together");
        }
    }

    /// Called on use too, because a receiver may be built before any runtime exists, or outlive one.
    fn start_background_task(&self) {
        let mut task = self.0.background_task.lock();
        if task.as_ref().is_none_or(AbortOnDropHandle::is_finished)
            && let Ok(runtime) = Handle::try_current()
        {
            let engine = self.0.engine.clone();
            *task = Some(AbortOnDropHandle::new(runtime.spawn(async move {
                let flusher = engine.outage_buffer.run_flusher(&*engine.store, &engine.locks);
                tokio::select! {
                    biased;
                    _ = flusher => {}
                    _ = run_maintenance(&engine) => {}
                    _ = Dispatcher::run_inline_retries(engine.clone()) => {}
                }
            })));
        }
    }

    async fn handle_inline<H, F, T, E>(
        self,
        delivery: Delivery,
        handler: (H, SpawnHandler<H>),
        disconnected: CancellationToken,
    ) -> Result<Outcome<T, E>, Refusal>
    where
        H: FnMut(Delivery) -> F,
        F: Future<Output = Result<T, E>>,
        E: AsRef<HandlerError>,
    {
        let permit = self.admit_request(&delivery)?;
        Request::new(&self.0.engine, permit, delivery, handler, disconnected).respond().await
    }

    /// Only verified requests are counted, so that strangers cannot use up the limit.
    fn admit_request(&self, delivery: &Delivery) -> Result<SemaphorePermit<'_>, Refusal> {
        // The handler's success would mark the event, and the worker would drop its copy as a duplicate.
        if delivery.call.is_some() {
            return Err(Refusal::misconfigured(
                "a handler passed its event to enqueue or handle: use inbox mode instead",
            ));
        }
        self.start_background_task();
        self.0.in_flight.try_acquire().map_err(|_| {
            let cause = "the limit on requests in flight is reached: handlers are too slow";
            self.0.engine.log_refusal(Refusal::new(Code::Overloaded, cause))
        })
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("settings", &self.0.engine.settings)
            .field("limits", &self.0.limits)
            .finish_non_exhaustive()
    }
}
