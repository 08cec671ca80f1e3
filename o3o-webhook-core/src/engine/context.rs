//! What the executions of one process share.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::conflict::ConflictHandler;
use super::heartbeat::Heartbeats;
use super::lease::LeaseIssuer;
use super::locks::SubjectLocks;
use super::outage_buffer::OutageBuffer;
use super::refusal_log::RefusalLog;
use super::retained::RetainedHandlers;
use super::shutdown::Shutdown;
use super::timeout::run_with_timeout;
use crate::base::clock::{Clock, SystemClock};
use crate::base::error_text::describe;
use crate::order::rules::Rules;
use crate::order::snapshot::Context;
use crate::store::{Insertion, Namespace, Store, StoreError};
use crate::verify::refusal::{Code, Refusal};

/// The builder's setters give the reason for each default.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) namespace: Namespace,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) rules: Rules,
    pub(crate) lease_ttl: Duration,
    pub(crate) retention: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) on_conflict: Option<ConflictHandler>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: Namespace::default(),
            clock: Arc::new(SystemClock),
            rules: Rules::default(),
            lease_ttl: Duration::from_secs(8),
            retention: Duration::from_hours(7 * 24),
            shutdown_timeout: Duration::from_secs(9),
            on_conflict: None,
        }
    }
}

/// One process's state for one namespace of a store.
pub(crate) struct Engine {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) settings: Settings,
    pub(crate) leases: LeaseIssuer,
    pub(crate) locks: Arc<SubjectLocks>,
    pub(crate) retained: RetainedHandlers,
    pub(crate) outage_buffer: OutageBuffer,
    pub(crate) shutdown: Shutdown,
    pub(crate) refusal_log: RefusalLog,
    pub(super) heartbeats: Arc<Heartbeats>,
}

impl Engine {
    pub(crate) fn new(store: Arc<dyn Store>, settings: Settings) -> Arc<Self> {
        let leases = LeaseIssuer::new(store.clone(), settings.lease_ttl);
        let (locks, retained, outage_buffer, shutdown, refusal_log, heartbeats) = Default::default();
        Arc::new(Self { store, settings, leases, locks, retained, outage_buffer, shutdown, refusal_log, heartbeats })
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.settings.clock.now()
    }

    pub(crate) fn get_context(&self) -> Context<'_> {
        Context { rules: &self.settings.rules, now: self.now(), jitter: fastrand::f64() }
    }

    /// After an error the entry is only in the outage buffer, so the sender must still be rejected.
    pub(crate) async fn insert_entry(&self, insertion: Insertion) -> Result<(), StoreError> {
        let inserted = run_with_timeout(self.store.insert_entry(insertion.clone())).await;
        inserted.inspect_err(|_| self.outage_buffer.push(insertion))
    }

    pub(crate) fn log_refusal(&self, refusal: Refusal) -> Refusal {
        self.refusal_log.note(refusal.code(), || refusal.clone());
        refusal
    }

    pub(crate) fn log_store_error(&self, error: &StoreError) -> Refusal {
        self.log_refusal(Refusal::new(Code::StoreUnavailable, describe(error)))
    }
}
