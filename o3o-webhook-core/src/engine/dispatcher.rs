//! Starts an execution for each subject that is due, as far as its permits allow.
//!
//! Each worker has a dispatcher, and each receiver has one for inline retries. They differ only in their handlers.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use super::context::Engine;
use super::executor::{Caller, Execution, ExecutionResult};
use super::invocation::Invocation;
use super::locks::{Priority, SubjectLock};
use super::permits::{PERMIT_TIMEOUT, Permit, Permits, Pool, Reservation};
use super::shutdown::{TaskGroup, TaskGuard};
use super::timeout::run_with_timeout;
use super::{codec, telemetry};
use crate::base::clock;
use crate::event::delivery::Delivery;
use crate::order::entry::DecodedEntry;
use crate::order::outcome::{InvocationOutcome, PlannedInvocation};
use crate::order::plan::{HandlerKind, ORIGINAL_HEAD_GRACE, Plan, plan_next_action};
use crate::order::snapshot::{Context, Snapshot};
use crate::store::{DueQuery, LeaseRequest, Namespace, Queue, StoreError, Subject};

pub(crate) const DEFAULT_CONCURRENCY: usize = 32;
/// How long an execution goes on to its subject's next entries while other subjects wait for a permit.
const TIME_SLICE: Duration = Duration::from_millis(100);
/// Minimum sleep until a due time, so that retries which are due close together share a query.
const MIN_SLEEP: Duration = Duration::from_millis(10);

/// Runs an invocation with a clone of the worker's handler, whose type it hides.
pub(crate) type WorkerHandler = Box<dyn Fn(Invocation) -> BoxFuture<'static, InvocationOutcome> + Send>;

enum Handlers {
    Worker(Mutex<WorkerHandler>, Arc<TaskGroup>),
    /// Those that inline requests have left.
    Retained,
}

pub(crate) struct Dispatcher {
    engine: Arc<Engine>,
    handlers: Handlers,
    permits: Permits,
    wakeup: Arc<Notify>,
    /// Due subjects on which an execution made no progress since the last poll.
    skipped: Mutex<HashSet<Subject>>,
    runtime: Handle,
    span: Span,
}

/// One pass over the queues.
#[derive(Default)]
struct Pass {
    contended: Vec<Arc<Pool>>,
    /// Whether due subjects may be left although there is capacity.
    must_repeat: bool,
    next_due: Option<Timestamp>,
}

/// Where the listing of one queue resumes.
#[derive(Default)]
struct QueuePosition {
    /// The tenant that was served last, so that tenants take turns.
    after_scope: Option<Namespace>,
    /// How many rows of the last page were locked in this process.
    locked_count: usize,
}

impl Dispatcher {
    /// Its executions are tasks of `task_group`. A quarter of the permits is kept from retries, however many stall.
    pub(crate) fn for_worker(
        engine: Arc<Engine>,
        handler: WorkerHandler,
        task_group: Arc<TaskGroup>,
        concurrency: usize,
    ) -> Arc<Self> {
        let wakeup = engine.locks.worker_wakeup.clone();
        let permits = Permits::new(concurrency, concurrency - concurrency.div_ceil(4), &wakeup);
        Self::new(engine, Handlers::Worker(Mutex::new(handler), task_group), permits, wakeup)
    }

    pub(crate) async fn run_inline_retries(engine: Arc<Engine>) -> ! {
        let wakeup = engine.locks.inline_retry_wakeup.clone();
        let permits = Permits::new(DEFAULT_CONCURRENCY, DEFAULT_CONCURRENCY, &wakeup);
        Self::new(engine, Handlers::Retained, permits, wakeup).run_polling(ORIGINAL_HEAD_GRACE * 2 / 5).await
    }

    fn new(engine: Arc<Engine>, handlers: Handlers, permits: Permits, wakeup: Arc<Notify>) -> Arc<Self> {
        let (skipped, runtime, span) = (Mutex::default(), Handle::current(), Span::current());
        Arc::new(Self { engine, handlers, permits, wakeup, skipped, runtime, span })
    }

    /// Stores a new event. If `worker` has capacity and no backlog, the same operation leases the subject for it,
    /// so that the entry is neither listed nor read back.
    pub(crate) async fn enqueue_event(
        engine: &Engine,
        worker: Option<Arc<Self>>,
        delivery: Delivery,
    ) -> Result<(), StoreError> {
        let insertion = codec::create_insertion(&engine.settings.namespace, &delivery, None, engine.now());
        let subject = insertion.entry.subject.clone();
        let admitted = worker.filter(|worker| !worker.permits.is_contended(&subject, Queue::New)).and_then(|worker| {
            let (reservation, lock) =
                (worker.permits.try_reserve(&subject, Queue::New)?, engine.locks.try_lock(&subject)?);
            Some((reservation, (lock, worker.track_task()), worker))
        });
        let Some((reservation, guards, worker)) = admitted else {
            engine.insert_entry(insertion).await?;
            telemetry::emit_recorded(&delivery);
            engine.locks.wake_dispatchers_when_unlocked(&subject);
            return Ok(());
        };
        let (payload, request) = (insertion.entry.payload.clone(), engine.leases.create_request(subject.clone()));
        let granted = engine
            .leases
            .try_acquire(LeaseRequest { insertion: Some(insertion.clone()), must_sync: true, ..request })
            .await;
        let granted = granted.inspect_err(|_| engine.outage_buffer.push(insertion))?;
        telemetry::emit_recorded(&delivery);
        if let Some(granted) = granted {
            let execution = Execution::new(worker.engine.clone(), guards, granted, Some((&delivery, &payload)));
            worker.clone().spawn_task(worker.run_execution(subject, reservation, execution));
        }
        Ok(())
    }

    pub(crate) async fn run_polling(self: &Arc<Self>, poll_interval: Duration) -> ! {
        let is_worker = matches!(self.handlers, Handlers::Worker(..));
        let (mut positions, mut next_poll) = (<[QueuePosition; 2]>::default(), Instant::now());
        loop {
            if Instant::now() >= next_poll {
                self.skipped.lock().clear();
                next_poll = Instant::now() + poll_interval;
            }
            let routes = (!is_worker).then(|| self.engine.retained.list_routes());
            if routes.as_ref().is_some_and(|routes| routes.is_empty() || self.engine.shutdown.has_begun()) {
                self.engine.retained.route_added.notified().await;
                continue;
            }
            let (mut pass, namespace) = (Pass::default(), self.engine.settings.namespace.clone());
            let scheduled = Timestamp::MIN..=clock::after(self.engine.now(), poll_interval);
            let mut query = DueQuery {
                namespace,
                after_scope: None,
                queue: Queue::Retry,
                scheduled,
                routes,
                limit: 0,
                limit_per_scope: 0,
            };
            let mut dispatched = self.dispatch_queue(&mut query, &mut positions[0], &mut pass).await;
            if is_worker && dispatched.is_ok() {
                query.queue = Queue::New;
                dispatched = self.dispatch_queue(&mut query, &mut positions[1], &mut pass).await;
            }
            if let Err(error) = dispatched {
                self.engine.log_store_error(&error);
                sleep_until(next_poll).await;
            } else if !pass.must_repeat {
                self.permits.reset_contention(&pass.contended);
                let until_due =
                    pass.next_due.map(|due| due.duration_since(self.engine.now()).try_into().unwrap_or(MIN_SLEEP));
                let wake_at = until_due.map_or(next_poll, |delay| next_poll.min(Instant::now() + delay.max(MIN_SLEEP)));
                tokio::select! {
                    biased;
                    () = self.wakeup.notified() => {}
                    () = self.engine.store.wait_for_change(), if is_worker => {}
                    () = sleep_until(wake_at) => {}
                }
            }
        }
    }

    /// Lists one queue from `position` to its end, or until the capacity is exhausted.
    async fn dispatch_queue(
        self: &Arc<Self>,
        query: &mut DueQuery,
        position: &mut QueuePosition,
        pass: &mut Pass,
    ) -> Result<(), StoreError> {
        let (queue, is_resumed) = (query.queue, position.after_scope.is_some());
        loop {
            let capacity = self.permits.get_capacity(queue);
            if capacity == 0 {
                self.permits.mark_contended(None, queue, &mut pass.contended);
                return Ok(());
            }
            query.limit_per_scope = capacity.saturating_add(1 + self.skipped.lock().len() + 2 * position.locked_count);
            query.limit = query.limit_per_scope.max(DEFAULT_CONCURRENCY).saturating_mul(2);
            query.after_scope = position.after_scope.take();
            let page = run_with_timeout(self.engine.store.list_due(query.clone())).await?;
            let (now, is_backlog) = (self.engine.now(), page.len() >= query.limit_per_scope);
            let (leasing, mut last_started, mut locked_count) = (TaskTracker::new(), None, 0);
            for row in &page {
                if row.scheduled_at > now {
                    pass.next_due = Some(pass.next_due.map_or(row.scheduled_at, |due| due.min(row.scheduled_at)));
                } else if !self.skipped.lock().contains(&row.subject) {
                    let Some(lock) = self.engine.locks.try_lock(&row.subject) else {
                        self.engine.locks.wake_dispatchers_when_unlocked(&row.subject);
                        locked_count += 1;
                        continue;
                    };
                    let Some(reservation) = self.permits.try_reserve(&row.subject, queue) else {
                        self.permits.mark_contended(Some(&row.subject), queue, &mut pass.contended);
                        continue;
                    };
                    self.start_execution(row.subject.clone(), lock, reservation, &leasing, is_backlog);
                    last_started = Some(&row.subject);
                }
            }
            let has_more_locked = locked_count > std::mem::replace(&mut position.locked_count, locked_count);
            pass.must_repeat |= is_backlog && (last_started.is_some() || has_more_locked);
            let (is_exhausted, is_last_page) = (self.permits.get_capacity(queue) == 0, page.len() < query.limit);
            let last_scope = page.last().map(|row| row.subject.scope());
            position.after_scope = match last_started.filter(|_| is_exhausted) {
                Some(subject) => {
                    Some(subject.scope()).filter(|scope| !is_last_page || Some(scope) != last_scope.as_ref())
                }
                None if is_exhausted => query.after_scope.take(),
                None => last_scope.filter(|_| !is_last_page),
            };
            // The next listing would return these subjects again. One that is locked in the store delays no other.
            leasing.close();
            let _ = timeout(PERMIT_TIMEOUT, leasing.wait()).await;
            if position.after_scope.is_none() {
                pass.must_repeat |= is_resumed;
                return Ok(());
            }
        }
    }

    fn start_execution(
        self: &Arc<Self>,
        subject: Subject,
        lock: SubjectLock,
        reservation: Reservation,
        leasing: &TaskTracker,
        is_backlog: bool,
    ) {
        let (dispatcher, guards, leasing) = (self.clone(), (lock, self.track_task()), leasing.token());
        self.spawn_task(async move {
            let engine = dispatcher.engine.clone();
            let request = LeaseRequest { due_by: Some(engine.now()), ..engine.leases.create_request(subject.clone()) };
            let granted = engine.leases.try_acquire(request).await.transpose();
            // A store may keep listing a subject that it does not grant, which must not make a backlog spin.
            if granted.as_ref().map_or(is_backlog, Result::is_err) {
                dispatcher.skipped.lock().insert(subject.clone());
            }
            drop(leasing);
            if let Some(granted) = granted {
                let execution = granted.and_then(|granted| Execution::new(engine, guards, granted, None));
                dispatcher.run_execution(subject, reservation, execution).await;
            }
        });
    }

    async fn run_execution(
        self: Arc<Self>,
        subject: Subject,
        reservation: Reservation,
        mut execution: Result<Execution, StoreError>,
    ) {
        let (reservation, started_at) = (Some(reservation), Instant::now());
        let mut caller =
            Dispatch { dispatcher: &self, subject: &subject, reservation, permit: None, has_read: false, started_at };
        let is_stuck = match &mut execution {
            Ok(execution) => execution.process_subject(&mut caller).await.map(|result| {
                let is_due =
                    matches!(result, ExecutionResult::Finished(Some(it)) if it.scheduled_at <= self.engine.now());
                is_due && !execution.snapshot.has_invoked
            }),
            Err(error) => Err(error.clone()),
        };
        if is_stuck.map_err(|error| self.engine.log_store_error(&error)) != Ok(false) {
            self.skipped.lock().insert(subject.clone());
        }
    }

    fn spawn_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task.instrument(self.span.clone()));
    }

    fn track_task(&self) -> TaskGuard {
        match &self.handlers {
            Handlers::Worker(_, task_group) => task_group.track_task(),
            Handlers::Retained => self.engine.shutdown.track_task(),
        }
    }

    fn is_stopping(&self) -> bool {
        match &self.handlers {
            Handlers::Worker(_, task_group) => task_group.draining.is_cancelled(),
            Handlers::Retained => self.engine.shutdown.has_begun(),
        }
    }
}

/// The dispatcher's side of one execution.
struct Dispatch<'a> {
    dispatcher: &'a Dispatcher,
    subject: &'a Subject,
    reservation: Option<Reservation>,
    permit: Option<Permit>,
    /// A read can return a large entry, so the execution then keeps its permit, which bounds the memory in use.
    has_read: bool,
    started_at: Instant,
}

impl Caller for Dispatch<'_> {
    const IS_AWAITED: bool = false;
    const YIELDS_TO: Priority = Priority::Request;

    fn plan_action(&mut self, snapshot: Snapshot, context: Context<'_>) -> Plan {
        let find_handler = |entry: &DecodedEntry| match self.dispatcher.handlers {
            Handlers::Worker(..) => Some(HandlerKind::Original),
            Handlers::Retained => self.dispatcher.engine.retained.find_kind(self.subject, entry),
        };
        plan_next_action(snapshot, &find_handler, context)
    }

    async fn acquire_permit(&mut self, snapshot: &Snapshot, is_read: bool) -> bool {
        let (permits, queue) = (&self.dispatcher.permits, snapshot.get_queue());
        let is_slice_over = snapshot.has_invoked && self.started_at.elapsed() >= TIME_SLICE;
        if self.dispatcher.is_stopping() || (is_slice_over && permits.is_contended(self.subject, queue)) {
            return false;
        }
        // A subject that has begun to fail must not keep a permit of new events.
        self.permit.take_if(|permit| permit.queue != queue);
        if self.permit.is_none() {
            self.permit = permits.acquire_permit(self.subject, queue).await;
        }
        (self.reservation, self.has_read) = (None, self.has_read || is_read);
        self.permit.is_some() && !self.dispatcher.is_stopping()
    }

    async fn invoke_handler(&mut self, planned: &PlannedInvocation, invocation: Invocation) -> InvocationOutcome {
        let outcome = match &self.dispatcher.handlers {
            Handlers::Worker(handler, _) => {
                let running = handler.lock()(invocation);
                running.await
            }
            Handlers::Retained => self.dispatcher.engine.retained.invoke_handler(&planned.entry, invocation).await,
        };
        self.permit.take_if(|_| !self.has_read);
        outcome
    }
}
