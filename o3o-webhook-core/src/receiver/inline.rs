//! An inline request: it waits for its subject, executes until its own entry has a disposition, and leaves its
//! handler behind if the entry stays in the inbox.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::base::clock;
use crate::engine::codec;
use crate::engine::context::Engine;
use crate::engine::executor::{Caller, Execution, ExecutionResult};
use crate::engine::handler_error::HandlerError;
use crate::engine::invocation::{Invocation, InvocationResult};
use crate::engine::lease::{WAITER_TTL, iterate_poll_delays};
use crate::engine::locks::Priority;
use crate::engine::retained::{MessageReceiver, RetainedHandler};
use crate::engine::shutdown::TaskGuard;
use crate::event::delivery::Delivery;
use crate::order::entry::DecodedEntry;
use crate::order::outcome::{EventSource, InvocationOutcome, PlannedInvocation};
use crate::order::plan::{Action, HandlerKind, ORIGINAL_HEAD_GRACE, Plan, plan_next_action};
use crate::order::schedule::Schedule;
use crate::order::snapshot::{Context, Disposition, InlineRequest, Snapshot};
use crate::store::{Insertion, LeaseRequest, Route, StoreError, Waiter};
use crate::verify::refusal::{Code, Refusal};

/// An event that has waited this long for its subject is stored durably, in case the process dies.
const PERSIST_AFTER: Duration = Duration::from_secs(2);
/// O3O has disconnected by then, though not every server notices.
const SENDER_TIMEOUT: Duration = Duration::from_secs(10);
/// A request that has waited this long leaves its event to an inline retry.
const WAIT_TIMEOUT: Duration = Duration::from_mins(1);

/// What became of an authentic event. All but `Failed` are answered 2xx.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome<T, E> {
    /// The handler returned this, and the commit is durable.
    Handled(T),
    /// The handler returned this error, and the event is kept in the inbox.
    Failed(E),
    /// The event had been handled already.
    Duplicate,
    /// A newer event had been handled already.
    Stale,
}

/// Starts a task that serves the handler, on this thread if it is not `Send`.
pub(super) type SpawnHandler<H> = fn(Arc<Mutex<H>>, MessageReceiver);

pub(super) struct Request<'a, H, T, E> {
    engine: &'a Arc<Engine>,
    /// Its share of `max_in_flight`.
    permit: Option<SemaphorePermit<'a>>,
    delivery: Delivery,
    insertion: Insertion,
    handler: Arc<Mutex<H>>,
    spawn_handler: SpawnHandler<H>,
    task: TaskGuard,
    disconnected: CancellationToken,
    started_at: Instant,
    is_persisted: bool,
    /// The route on which the handler is to be retained for the entry: `None` once the entry is finished, or if
    /// it arrived on another.
    route: Option<Route>,
    /// Whether this request inserted the entry, and has yet to offer its handler as a fallback.
    is_first_delivery: Option<bool>,
    /// The result of the last invocation, if that was for this request's entry.
    result: Option<InvocationResult<T, E>>,
}

impl<'a, H, F, T, E> Request<'a, H, T, E>
where
    H: FnMut(Delivery) -> F,
    F: Future<Output = Result<T, E>>,
    E: AsRef<HandlerError>,
{
    pub(super) fn new(
        engine: &'a Arc<Engine>,
        permit: SemaphorePermit<'a>,
        delivery: Delivery,
        (handler, spawn_handler): (H, SpawnHandler<H>),
        disconnected: CancellationToken,
    ) -> Self {
        // A request with no known address has a route to itself.
        let route = Some(delivery.head.map_or_else(|| fastrand::i64(..), |head| head.route));
        let insertion = codec::create_insertion(&engine.settings.namespace, &delivery, route, engine.now());
        let (handler, task, started_at) = (Arc::new(Mutex::new(handler)), engine.shutdown.track_task(), Instant::now());
        let (permit, is_persisted, is_first_delivery, result) = (Some(permit), false, None, None);
        Self {
            engine,
            permit,
            delivery,
            insertion,
            handler,
            spawn_handler,
            task,
            disconnected,
            started_at,
            is_persisted,
            route,
            is_first_delivery,
            result,
        }
    }

    pub(super) async fn respond(&mut self) -> Result<Outcome<T, E>, Refusal> {
        let disposition = self.execute_until_finished().await;
        if self.route.is_some() {
            self.retain_original();
            self.engine.locks.wake_dispatchers_when_unlocked(&self.insertion.entry.subject);
        }
        match (disposition?, self.result.take()) {
            (Disposition::Handled, Some(InvocationResult::Returned(Ok(value)))) => Ok(Outcome::Handled(value)),
            (Disposition::Handled | Disposition::Duplicate, _) => Ok(Outcome::Duplicate),
            (Disposition::Stale | Disposition::OutOfOrder, _) => Ok(Outcome::Stale),
            (_, Some(InvocationResult::Returned(Err(error)))) => Ok(Outcome::Failed(error)),
            (_, Some(InvocationResult::Aborted(error) | InvocationResult::Conflict(Err(error)))) => {
                Err(Refusal::new(Code::HandlerFailed, error.to_string()))
            }
            (_, Some(InvocationResult::Shutdown)) => Err(self.log_deferral("a shutdown cancelled its handler")),
            (_, Some(InvocationResult::LeaseLost(error))) => Err(self.engine.log_store_error(&error)),
            _ => Err(Refusal::new(Code::HandlerFailed, "the event is a dead letter")),
        }
    }

    async fn execute_until_finished(&mut self) -> Result<Disposition, Refusal> {
        let (engine, fingerprint) = (self.engine, self.insertion.entry.fingerprint);
        if engine.shutdown.has_begun() {
            return Err(self.defer_event("the process is shutting down").await);
        }
        let mut request = InlineRequest { fingerprint, is_new: true, disposition: None };
        let mut poll_delays = iterate_poll_delays();
        loop {
            let mut execution = self.start_execution().await?;
            execution.snapshot.request = Some(request);
            let result = execution.process_subject(self).await.map_err(|error| engine.log_store_error(&error));
            if let Some(disposition) = execution.committed_disposition {
                self.route.take_if(|_| disposition != Disposition::Failed);
                let corruption = execution.snapshot.corruption.take();
                return corruption
                    .map_or(Ok(disposition), |cause| Err(engine.log_store_error(&StoreError::backend(cause))));
            }
            let result = result?;
            // A subject that is still due is waiting for the replica that has an older entry's request head.
            let is_in_grace = |schedule: Schedule| {
                (schedule.scheduled_at..=clock::after(schedule.scheduled_at, ORIGINAL_HEAD_GRACE))
                    .contains(&engine.now())
            };
            let may_continue = match result {
                ExecutionResult::Finished(schedule) => schedule.is_some_and(is_in_grace),
                ExecutionResult::Yielded => true,
            };
            if !may_continue || self.is_out_of_time() || self.task.group.cancelled.is_cancelled() {
                self.retain_original();
                return Err(self.log_deferral("other events of its subject come first"));
            }
            request.is_new = false;
            drop(execution);
            if result != ExecutionResult::Yielded {
                self.wait_for(sleep(poll_delays.next().unwrap_or_default())).await?;
            }
        }
    }

    async fn start_execution(&mut self) -> Result<Execution, Refusal> {
        let (engine, subject) = (self.engine, self.insertion.entry.subject.clone());
        let lock = self.wait_for(engine.locks.lock(&subject, Priority::Request)).await?;
        let waiter = Some(Waiter { priority: engine.now().as_millisecond(), ttl: WAITER_TTL });
        let mut poll_delays = iterate_poll_delays();
        loop {
            let request = LeaseRequest {
                insertion: Some(self.insertion.clone()),
                waiter,
                ..engine.leases.create_request(subject.clone())
            };
            let granted = engine
                .leases
                .try_acquire(request)
                .await
                .inspect_err(|_| engine.outage_buffer.push(self.insertion.clone()));
            if let Some(granted) = granted.transpose() {
                let (guards, known) =
                    ((lock, self.task.group.track_task()), Some((&self.delivery, &self.insertion.entry.payload)));
                let execution = granted.and_then(|granted| Execution::new(engine.clone(), guards, granted, known));
                return execution.map_err(|error| engine.log_store_error(&error));
            }
            self.wait_for(sleep(poll_delays.next().unwrap_or_default())).await?;
        }
    }

    /// Meanwhile it persists the event, and then releases its permit once the sender has gone.
    async fn wait_for<V>(&mut self, awaited: impl Future<Output = V>) -> Result<V, Refusal> {
        let (mut awaited, started_at) = (pin!(awaited), self.started_at);
        let mut persist_at = started_at + PERSIST_AFTER;
        loop {
            let (disconnected, cancelled) = (&self.disconnected, &self.task.group.cancelled);
            let reason = tokio::select! {
                biased;
                value = &mut awaited => return Ok(value),
                () = async { sleep_until(persist_at).await }, if !self.is_persisted => {
                    // If this fails, the lease request or the next attempt may still store it.
                    let _ = Box::pin(self.persist_event()).await;
                    persist_at = Instant::now() + PERSIST_AFTER;
                    continue;
                }
                _ = async { timeout_at(started_at + SENDER_TIMEOUT, disconnected.cancelled()).await }, if self.is_persisted && self.permit.is_some() => {
                    self.permit = None;
                    continue;
                }
                () = async { sleep_until(started_at + WAIT_TIMEOUT).await } => "its subject has been busy for a minute",
                () = cancelled.cancelled() => "the process is shutting down",
            };
            return Err(Box::pin(self.defer_event(reason)).await);
        }
    }

    async fn defer_event(&mut self, reason: &str) -> Refusal {
        match self.persist_event().await {
            Ok(()) => self.log_deferral(reason),
            Err(error) => self.engine.log_store_error(&error),
        }
    }

    async fn persist_event(&mut self) -> Result<(), StoreError> {
        if !self.is_persisted {
            // First, so that whoever invokes the entry does so with its original request head.
            self.retain_original();
            self.engine.insert_entry(self.insertion.clone()).await?;
            self.is_persisted = true;
        }
        Ok(())
    }

    fn log_deferral(&self, reason: &str) -> Refusal {
        self.engine.log_refusal(Refusal::new(Code::Deferred, format!("the event is kept, as {reason}")))
    }

    /// A request that has recovered its save always goes on to its `closed`.
    fn is_out_of_time(&self) -> bool {
        self.result.is_none() && self.started_at.elapsed() >= SENDER_TIMEOUT
    }

    fn retain_original(&self) {
        if let Some(route) = self.route.filter(|_| !self.engine.shutdown.has_begun()) {
            let entry = &self.insertion.entry;
            self.engine
                .retained
                .retain_original((entry.subject.clone(), entry.fingerprint, route), || self.spawn_retained());
        }
    }

    fn spawn_retained(&self) -> RetainedHandler {
        let (retained, messages) = RetainedHandler::new(self.delivery.head.map_or(0, |head| head.size));
        (self.spawn_handler)(self.handler.clone(), messages);
        retained
    }
}

impl<H, F, T, E> Caller for Request<'_, H, T, E>
where
    H: FnMut(Delivery) -> F,
    F: Future<Output = Result<T, E>>,
    E: AsRef<HandlerError>,
{
    fn plan_action(&mut self, snapshot: Snapshot, context: Context<'_>) -> Plan {
        let (own, retained) = (&self.insertion.entry, &self.engine.retained);
        let routes = self.delivery.head.map(|head| [head.route, head.format_2_route]);
        // Whoever has seen a request can send it again, with any URL and headers. So only a first delivery
        // supplies a fallback, and only the entry's own route an original.
        if self.is_first_delivery.is_none()
            && let Ok(Some(stored)) = snapshot.entries.find_entry(own.fingerprint)
        {
            let is_same_route = stored.route == own.route;
            self.is_first_delivery =
                Some(is_same_route && stored.received_at.as_millisecond() == own.received_at.as_millisecond());
            self.route =
                stored.route.filter(|route| is_same_route || routes.is_some_and(|routes| routes.contains(route)));
        }
        let fallback_routes = routes.filter(|_| self.is_first_delivery == Some(true));
        let is_fallback_for = |entry: &DecodedEntry| {
            entry.route.zip(fallback_routes).is_some_and(|(route, routes)| routes.contains(&route))
        };
        let find_handler = |entry: &DecodedEntry| match entry.fingerprint == own.fingerprint {
            true => Some(HandlerKind::Original),
            false => {
                retained.find_kind(&own.subject, entry).or(is_fallback_for(entry).then_some(HandlerKind::Fallback))
            }
        };
        let plan = plan_next_action(snapshot, &find_handler, context);
        // A replay of a handled event is inserted too, and has a disposition by now.
        if let (Some(routes), Action::Invoke(_) | Action::Release) = (fallback_routes, &plan.action) {
            self.is_first_delivery = Some(false);
            if plan.snapshot.request.is_some_and(|request| request.disposition.is_none())
                && routes.map(|route| retained.retain_fallback(route, || self.spawn_retained())).contains(&true)
            {
                self.engine.locks.wake_dispatchers();
            }
        }
        plan
    }

    async fn acquire_permit(&mut self, snapshot: &Snapshot, is_read: bool) -> bool {
        is_read || !snapshot.has_invoked || !self.is_out_of_time()
    }

    async fn invoke_handler(&mut self, planned: &PlannedInvocation, mut invocation: Invocation) -> InvocationOutcome {
        if planned.entry.fingerprint != self.insertion.entry.fingerprint {
            self.result = None;
            return Box::pin(self.engine.retained.invoke_handler(&planned.entry, invocation)).await;
        }
        if let EventSource::Entry = planned.source {
            // The request's own copy of the event is the one that its head describes.
            invocation.delivery = self.delivery.with_call(invocation.delivery.call.take());
        }
        let handler = &self.handler;
        self.result.insert(invocation.run_handler(|delivery| handler.lock()(delivery)).await).to_outcome()
    }
}
