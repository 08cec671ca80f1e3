//! The receiver's settings, with the reason for each default.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::body::Limits;
use super::receive::Senders;
use super::{Receiver, Shared};
use crate::base::clock::Clock;
use crate::base::config_error::{ConfigError, require};
use crate::engine::conflict::{Conflict, ConflictHandler};
use crate::engine::context::{Engine, Settings};
use crate::engine::handler_error::HandlerError;
use crate::store::{Namespace, Store};

/// Sets up a [`Receiver`]. Start with [`Receiver::builder`].
#[derive(Debug)]
#[must_use]
pub struct ReceiverBuilder {
    senders: Senders,
    store: Arc<dyn Store>,
    settings: Settings,
    limits: Limits,
}

impl ReceiverBuilder {
    pub(super) fn new(senders: Senders, store: Arc<dyn Store>) -> Self {
        let limits = Limits { max_body: 1 << 20, body_timeout: Duration::from_secs(10), max_in_flight: 10_000 };
        Self { senders, store, settings: Settings::default(), limits }
    }

    /// Separates this receiver's state and inbox from others in the same store. Default: the empty name.
    ///
    /// Changing it later starts from nothing, and leaves the old inbox unattended.
    pub fn namespace(mut self, name: &str) -> Self {
        self.settings.namespace = Namespace::new(name);
        self
    }

    /// Replaces the system clock, for tests.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.settings.clock = Arc::new(clock);
        self
    }

    /// How far a request's timestamp may be from the clock. Default: 300 s, as O3O asks.
    ///
    /// More gives a captured request longer to be replayed.
    pub fn tolerance(mut self, tolerance: Duration) -> Self {
        self.settings.rules.tolerance = tolerance;
        self
    }

    /// The largest body, in bytes. Default: 1 MiB, over a thousand times a usual callback.
    ///
    /// A real callback above it is lost.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.limits.max_body = bytes;
        self
    }

    /// How long a body may take to arrive. Default: 10 s, after which O3O has hung up anyway.
    pub fn body_timeout(mut self, limit: Duration) -> Self {
        self.limits.body_timeout = limit;
        self
    }

    /// How long one handler call may run before it is dropped and retried. Default: 5 minutes.
    ///
    /// That fits a large download. Later events of the same document wait for as long.
    pub fn handler_timeout(mut self, limit: Duration) -> Self {
        self.settings.rules.handler_timeout = limit;
        self
    }

    /// How many verified requests may be in progress before more get a 503. Default: 10,000.
    ///
    /// Each holds its body in memory.
    pub fn max_in_flight(mut self, requests: usize) -> Self {
        self.limits.max_in_flight = requests.min(Semaphore::MAX_PERMITS);
        self
    }

    /// How long a crashed process keeps a subject. Default: 8 s, so O3O's retry after 10 s gets through.
    ///
    /// At most 10 s. With less, a short stall of the store or the process cancels running handlers.
    pub fn lease(mut self, ttl: Duration) -> Self {
        self.settings.lease_ttl = ttl;
        self
    }

    /// Events further apart than this may belong to different epochs of a key. Default: 30 minutes,
    /// far above O3O's 70 s of retries and far below the day for which it remembers a key.
    ///
    /// `None` orders by version alone, so the saves of a key that O3O has forgotten are dropped as stale.
    pub fn key_reuse_window(mut self, window: Option<Duration>) -> Self {
        self.settings.rules.reuse_window = window;
        self
    }

    /// The backoff after a document's first failed retry cycle. Default: 1 s.
    ///
    /// Later ones add the time for which it has been failing, up to 600 times this, with jitter.
    pub fn first_retry(mut self, pause: Duration) -> Self {
        self.settings.rules.first_retry = pause;
        self
    }

    /// How long an event may keep failing before it is a dead letter. Default: 24 hours, the default
    /// life of O3O's download links.
    pub fn retry_for(mut self, limit: Duration) -> Self {
        self.settings.rules.retry_for = limit;
        self
    }

    /// How long the state of an idle subject is kept. Default: 7 days, long after its links expire.
    ///
    /// An event for a forgotten subject counts as new.
    pub fn retention(mut self, idle: Duration) -> Self {
        self.settings.retention = idle;
        self
    }

    /// How long a shutdown may take. Default: 9 s, because Docker kills a process 10 s after SIGTERM.
    ///
    /// Handlers get three quarters of it. One that is cancelled then runs again, in another process.
    pub fn shutdown_timeout(mut self, limit: Duration) -> Self {
        self.settings.shutdown_timeout = limit;
        self
    }

    /// Asks for the [conflicts](Conflict) of [managed documents](Receiver::documents). Default: they are dead letters.
    ///
    /// A clone of `handler` is called for each, in either mode, and retried like any other. No other handler sees one.
    pub fn on_conflict<F>(mut self, handler: impl FnOnce(Conflict) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.settings.rules.has_conflict_handler = true;
        self.settings.on_conflict = Some(ConflictHandler::new(handler));
        self
    }

    /// Checks the settings against each other.
    pub fn build(self) -> Result<Receiver, ConfigError> {
        let (s, limits) = (&self.settings, &self.limits);
        let positive = "must be above zero";
        require(limits.max_body > 0, "max_body", positive)?;
        require(limits.max_in_flight > 0, "max_in_flight", positive)?;
        require(!limits.body_timeout.is_zero(), "body_timeout", positive)?;
        require(!s.rules.handler_timeout.is_zero(), "handler_timeout", positive)?;
        require(!s.shutdown_timeout.is_zero(), "shutdown_timeout", positive)?;
        require(!s.rules.first_retry.is_zero(), "first_retry", positive)?;
        require(!s.rules.tolerance.is_zero(), "tolerance", positive)?;
        let lease_range = Duration::from_millis(100)..=Duration::from_secs(10);
        require(lease_range.contains(&s.lease_ttl), "lease", "must be from 100 ms to 10 s")?;
        let outlasts_retries = s.rules.reuse_window.is_none_or(|window| window >= Duration::from_mins(2));
        require(outlasts_retries, "key_reuse_window", "must be at least 2 minutes, to outlast O3O's retries")?;
        let replayable =
            s.rules.tolerance.saturating_mul(2).max(s.rules.reuse_window.unwrap_or(Duration::from_mins(2)));
        require(s.retention >= replayable, "retention", "must cover key_reuse_window, and twice the tolerance")?;
        Ok(self.assemble())
    }

    pub(super) fn assemble(self) -> Receiver {
        let Self { senders, store, settings, limits } = self;
        let (engine, in_flight) = (Engine::new(store, settings), Semaphore::new(limits.max_in_flight));
        let (bodies, readiness, workers, background_task) = Default::default();
        let receiver = Receiver(Arc::new(Shared {
            engine,
            limits,
            senders,
            bodies,
            in_flight,
            readiness,
            workers,
            background_task,
        }));
        receiver.start_background_task();
        receiver
    }
}
