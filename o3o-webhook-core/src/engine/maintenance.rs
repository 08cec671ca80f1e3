//! Periodic work: gauges, pruning, and subjects that no dispatcher serves.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::context::Engine;
use super::executor::Execution;
use super::timeout::run_with_timeout;
use crate::base::clock;
use crate::base::error_text::describe;
use crate::order::commands::{plan_expiry, plan_release};
use crate::order::plan::Plan;
use crate::order::snapshot::{Context, Snapshot};
use crate::store::{DueQuery, DueSubject, LeaseRequest, Queue, SortKey, StoreError};

type Result<T = ()> = std::result::Result<T, StoreError>;

const TICK: Duration = Duration::from_secs(15);
/// A subject that has been due for this long is overdue.
const OVERDUE_AFTER: Duration = Duration::from_mins(1);
const PAGE_SIZE: usize = 256;

/// Each operation runs whether or not the one before it failed.
pub(crate) async fn run_maintenance(engine: &Arc<Engine>) -> ! {
    let (namespace, mut second) = (&engine.settings.namespace, 0u64);
    let log_failure = |operation: &str, result: Result| {
        if let Err(error) = result {
            tracing::warn!(
                operation,
                namespace = namespace.names().0,
                cause = describe(&error),
                "store maintenance failed"
            );
        }
    };
    loop {
        let now = engine.now();
        #[cfg(feature = "metrics")]
        {
            let counts = engine.store.count_entries(namespace.clone(), now).await;
            log_failure(
                "update_gauges",
                counts.map(|counts| super::telemetry::set_inbox_gauges(namespace, counts, now)),
            );
        }
        if second.is_multiple_of(3600) {
            log_failure(
                "prune",
                engine.store.prune(namespace.clone(), clock::before(now, engine.settings.retention)).await,
            );
        }
        // Not at the start, when a worker has had no time to begin.
        if second % 60 == 15 {
            log_failure("reset_future_schedules", reset_future_schedules(engine).await);
            log_failure("check_overdue", check_overdue(engine).await);
        }
        if second % 600 == 300 {
            log_failure("drop_finished_handlers", drop_finished_handlers(engine).await);
        }
        tokio::time::sleep(TICK).await;
        second += TICK.as_secs();
    }
}

/// A clock that ran ahead has scheduled these subjects later than any backoff would.
async fn reset_future_schedules(engine: &Arc<Engine>) -> Result {
    let rules = &engine.settings.rules;
    for (queue, horizon) in [(Queue::New, rules.tolerance), (Queue::Retry, rules.get_schedule_horizon())] {
        let start = clock::after(engine.now(), horizon);
        reschedule_subjects(engine, queue, start..=Timestamp::MAX, plan_release).await?;
    }
    Ok(())
}

async fn check_overdue(engine: &Arc<Engine>) -> Result {
    if engine.shutdown.has_worker() {
        return Ok(());
    }
    let get_range = |age: Duration| Timestamp::MIN..=clock::before(engine.now(), age.max(OVERDUE_AFTER));
    let mut overdue = list_subjects(engine, Queue::New, get_range(OVERDUE_AFTER), 1).await?;
    overdue.extend(list_subjects(engine, Queue::Retry, get_range(OVERDUE_AFTER), 1).await?);
    let Some(oldest) = overdue.iter().map(|row| row.scheduled_at).min() else { return Ok(()) };
    tracing::error!(
        %oldest,
        "entries are overdue, and nothing attends to them: they need a Worker or, if they came inline, \
         a new callback to the same URL"
    );
    reschedule_subjects(engine, Queue::Retry, get_range(engine.settings.rules.retry_for), plan_expiry).await
}

/// Executes `plan` for each subject in the range, which the plan moves it out of.
async fn reschedule_subjects(
    engine: &Arc<Engine>,
    queue: Queue,
    scheduled: RangeInclusive<Timestamp>,
    plan: fn(Snapshot, Context<'_>) -> Plan,
) -> Result {
    let mut previous_page = Vec::new();
    loop {
        let page = list_subjects(engine, queue, scheduled.clone(), PAGE_SIZE).await?;
        for DueSubject { subject, .. } in &page {
            let Some(lock) = engine.locks.try_lock(subject) else { continue };
            let request =
                LeaseRequest { due_by: Some(*scheduled.end()), ..engine.leases.create_request(subject.clone()) };
            let Some(granted) = engine.leases.try_acquire(request).await? else { continue };
            Execution::new(engine.clone(), (lock, engine.shutdown.track_task()), granted, None)?
                .run_command(plan)
                .await?;
        }
        if page.len() < PAGE_SIZE || page == previous_page {
            return Ok(());
        }
        previous_page = page;
    }
}

async fn list_subjects(
    engine: &Engine,
    queue: Queue,
    scheduled: RangeInclusive<Timestamp>,
    limit_per_scope: usize,
) -> Result<Vec<DueSubject>> {
    let namespace = engine.settings.namespace.clone();
    let query =
        DueQuery { namespace, after_scope: None, queue, scheduled, routes: None, limit: PAGE_SIZE, limit_per_scope };
    run_with_timeout(engine.store.list_due(query)).await
}

/// Drops the retained handlers whose entry another process or an operator has finished.
async fn drop_finished_handlers(engine: &Engine) -> Result {
    for (subject, fingerprint, _) in engine.retained.list_originals() {
        let stored = run_with_timeout(engine.store.get_entry(subject.clone(), fingerprint)).await?;
        if stored.is_none_or(|stored| stored.entry.sort_key == SortKey::DEAD) {
            engine.retained.remove_originals(&subject, [fingerprint]);
        }
    }
    Ok(())
}
