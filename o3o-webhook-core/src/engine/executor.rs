//! Executes a subject's plans under its lease. No other code changes a subject's state or entries.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use super::context::Engine;
use super::invocation::Invocation;
use super::lease::{LEASE_ACQUIRE_TIMEOUT, LeaseHandle, PAGE_LIMIT, WAITER_TTL};
use super::locks::{Priority, SubjectLock};
use super::shutdown::TaskGuard;
use super::timeout::run_with_timeout;
use super::{codec, keys, telemetry};
use crate::base::error_text::describe;
use crate::event::delivery::{CallFacts, Delivery};
use crate::order::commands::plan_commit;
use crate::order::entry::{DecodedEntry, Interruption};
use crate::order::keys::{Keys, KeysUpdate};
use crate::order::outcome::{EventSource, InvocationOutcome, PlannedInvocation, apply_outcome};
use crate::order::plan::{Action, Plan};
use crate::order::snapshot::{Context, Disposition, EntryCache, Mark, Read, Snapshot};
use crate::order::sort_key::ALL;
use crate::order::state::State;
use crate::store::{Commit, CommitResult, EntryUpdate, LeaseGrant, LeaseRequest, Schedule, SortKey};
use crate::store::{StoreError, StoredEntry, Subject, Waiter};

type Result<T> = std::result::Result<T, StoreError>;

/// Who an execution runs for.
pub(crate) trait Caller {
    /// Whether a sender or an operator waits for the execution to end.
    const IS_AWAITED: bool = true;
    /// After an invocation, the execution yields to local waiters of this priority or higher.
    const YIELDS_TO: Priority = Priority::Command;

    fn plan_action(&mut self, snapshot: Snapshot, context: Context<'_>) -> Plan;

    /// Called before each invocation and each read of entries. After `false`, the lease is released instead.
    async fn acquire_permit(&mut self, snapshot: &Snapshot, is_read: bool) -> bool;

    async fn invoke_handler(&mut self, planned: &PlannedInvocation, invocation: Invocation) -> InvocationOutcome;
}

/// Makes a [`Caller`] of a plan that invokes nothing.
struct Command(fn(Snapshot, Context<'_>) -> Plan);

impl Caller for Command {
    fn plan_action(&mut self, snapshot: Snapshot, context: Context<'_>) -> Plan {
        self.0(snapshot, context)
    }

    async fn acquire_permit(&mut self, _: &Snapshot, is_read: bool) -> bool {
        is_read
    }

    async fn invoke_handler(&mut self, _: &PlannedInvocation, _: Invocation) -> InvocationOutcome {
        unreachable!("a command gets no permit for an invocation")
    }
}

/// Work on one subject under one lease.
pub(crate) struct Execution {
    engine: Arc<Engine>,
    lease: LeaseHandle,
    pub(crate) snapshot: Snapshot,
    /// The events of the last page that was read, by entry id. The snapshot holds no body.
    deliveries: Vec<(u64, Delivery)>,
    /// Entries that cannot be decoded, which become dead letters with their bytes unchanged.
    unreadable: Vec<EntryUpdate>,
    /// The disposition of the inline request's entry, as of the last commit.
    pub(crate) committed_disposition: Option<Disposition>,
    lock: SubjectLock,
    task: TaskGuard,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ExecutionResult {
    /// The plan had nothing more to do, and left this schedule.
    Finished(Option<Schedule>),
    /// It had, but a waiter, a missing permit or a shutdown came first.
    Yielded,
}

impl Execution {
    /// After an error the lease expires by itself, which leaves data of a newer format to an upgraded process.
    pub(crate) fn new(
        engine: Arc<Engine>,
        (lock, task): (SubjectLock, TaskGuard),
        (lease, grant): (LeaseHandle, LeaseGrant),
        known: Option<(&Delivery, &Bytes)>,
    ) -> Result<Self> {
        let (state, corruption) = match codec::decode_state(grant.state) {
            Ok(state) => (state, None),
            Err(error @ StoreError::NewerFormat { .. }) => return Err(error),
            Err(error) => (State::default(), Some(describe(&error))),
        };
        let interrupted = grant.interrupted.map(|interrupted| {
            let interruption = match interrupted.is_completed {
                true => Interruption::Completed,
                false if engine.leases.has_issued(interrupted.token) => Interruption::LeaseLost,
                false => Interruption::Crash,
            };
            Mark::Interrupted(interrupted.fingerprint, interruption)
        });
        let snapshot =
            Snapshot { state, corruption, mark: interrupted.or(grant.started.map(Mark::Own)), ..Snapshot::default() };
        let (deliveries, unreadable, committed_disposition) = Default::default();
        let mut execution = Self { engine, lease, snapshot, deliveries, unreadable, committed_disposition, lock, task };
        let unread_from =
            (!grant.has_all_entries).then(|| grant.entries.last().map_or(ALL.start, |it| it.cursor().successor()));
        execution.snapshot.entries = EntryCache::new(execution.decode_page(&grant.entries, known)?, unread_from);
        Ok(execution)
    }

    /// Starts a command after the subject's current invocation, in whichever process that runs.
    pub(crate) async fn start_command(engine: &Arc<Engine>, subject: &Subject) -> Result<Self> {
        let deadline = Instant::now() + LEASE_ACQUIRE_TIMEOUT;
        let lock = timeout_at(deadline, engine.locks.lock(subject, Priority::Command))
            .await
            .map_err(|_| StoreError::Leased)?;
        let waiter = Some(Waiter { priority: i64::MIN, ttl: WAITER_TTL });
        let request = LeaseRequest { waiter, ..engine.leases.create_request(subject.clone()) };
        let granted = engine.leases.acquire_before(request, deadline).await?;
        let mut execution = Self::new(engine.clone(), (lock, engine.shutdown.track_task()), granted, None)?;
        execution.run_command(plan_commit).await?;
        Ok(execution)
    }

    pub(crate) async fn run_command(&mut self, plan: fn(Snapshot, Context<'_>) -> Plan) -> Result<()> {
        self.process_subject(&mut Command(plan)).await.map(drop)
    }

    /// Runs an application's own work with the lease kept alive.
    pub(crate) async fn run_under_lease<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.engine.heartbeats.run_under_lease(&self.lease, work).await
    }

    /// Plans, commits and acts, until a plan releases the lease or returns to its command.
    pub(crate) async fn process_subject<C: Caller>(&mut self, caller: &mut C) -> Result<ExecutionResult> {
        // Until a failure is committed, the application's completion overrides it. That restarts from here.
        let mut before_failure: Option<Box<(Snapshot, PlannedInvocation)>> = None;
        let (mut error, mut has_remote_waiter) = (None, false);
        loop {
            let Plan { snapshot, schedule, mut action } =
                caller.plan_action(std::mem::take(&mut self.snapshot), self.engine.get_context());
            self.snapshot = snapshot;

            let mut result = ExecutionResult::Finished(schedule);
            if !self.snapshot.is_committable() {
                error.take().map_or(Ok(()), Err)?;
            } else if error.is_some() || !self.may_proceed(caller, &action, has_remote_waiter).await {
                (action, result) = (Action::Release, ExecutionResult::Yielded);
            }
            if let Action::Invoke(planned) = &action
                && self.deliveries.iter().all(|(id, _)| *id != planned.source_entry().id)
            {
                error = Box::pin(self.load_delivery(planned.source_entry())).await.err();
                continue;
            }

            let must_commit = match &action {
                Action::Release => true,
                Action::Invoke(planned) => !planned.is_marked,
                Action::Commit | Action::Read(Read::Page(_)) => {
                    !self.snapshot.changes.is_empty() || !self.unreadable.is_empty()
                }
                Action::Read(_) | Action::UpdateKeys(_) => false,
            };
            if must_commit {
                let may_linger = !C::IS_AWAITED && schedule.is_none();
                match (
                    self.commit_changes(&action, schedule, before_failure.is_some(), may_linger).await?,
                    before_failure.take(),
                ) {
                    (CommitResult::Applied { has_waiter }, _) => {
                        has_remote_waiter = has_waiter && self.snapshot.has_invoked
                    }
                    (_, before_failure) => {
                        let (snapshot, planned) = *before_failure.ok_or_else(|| self.lease.create_lost_error())?;
                        self.snapshot =
                            apply_outcome(snapshot, &planned, InvocationOutcome::Succeeded, self.engine.get_context());
                        continue;
                    }
                }
            }

            match action {
                Action::Read(read) => error = Box::pin(self.read_store(read)).await.err(),
                Action::UpdateKeys(update) => error = Box::pin(self.update_keys(update)).await.err(),
                Action::Invoke(_) if has_remote_waiter => {}
                Action::Invoke(planned) => {
                    let invocation = self.create_invocation(&planned)?;
                    let outcome = caller.invoke_handler(&planned, invocation).await;
                    let snapshot = std::mem::take(&mut self.snapshot);
                    before_failure = (outcome != InvocationOutcome::Succeeded)
                        .then(|| Box::new((snapshot.clone(), planned.clone())));
                    self.snapshot = apply_outcome(snapshot, &planned, outcome, self.engine.get_context());
                }
                Action::Commit | Action::Release => return error.map_or(Ok(result), Err),
            }
        }
    }

    async fn may_proceed<C: Caller>(&self, caller: &mut C, action: &Action, has_remote_waiter: bool) -> bool {
        let is_read = matches!(action, Action::Read(Read::Page(_) | Read::Entry(_)));
        if !is_read && !matches!(action, Action::Invoke(_)) {
            return true;
        }
        let has_waiter = has_remote_waiter || (self.snapshot.has_invoked && self.lock.has_waiter(C::YIELDS_TO));
        !has_waiter && !self.task.group.cancelled.is_cancelled() && caller.acquire_permit(&self.snapshot, is_read).await
    }

    async fn commit_changes(
        &mut self,
        action: &Action,
        schedule: Option<Schedule>,
        unless_completed: bool,
        may_linger: bool,
    ) -> Result<CommitResult> {
        let (engine, subject, changes) =
            (&self.engine, self.lease.subject.clone(), std::mem::take(&mut self.snapshot.changes));
        let dead_letters = changes.updates.iter().filter(|entry| entry.is_dead()).map(|entry| entry.fingerprint);
        let finished: Vec<_> = dead_letters.chain(changes.removals.iter().copied()).collect();
        let writes_state = changes.is_state_changed && self.snapshot.corruption.is_none();
        let commit = Commit {
            state: writes_state.then(|| codec::encode_state(&self.snapshot.state)),
            updates: changes
                .updates
                .into_iter()
                .map(codec::encode_update)
                .chain(self.unreadable.iter().cloned())
                .collect(),
            removals: changes.removals,
            schedule,
            next_lease: (!matches!(action, Action::Release)).then(|| engine.leases.create_lease()),
            start: if let Action::Invoke(planned) = action { Some(planned.entry.fingerprint) } else { None },
            unless_completed,
            may_linger,
            ..Commit::new(subject, self.lease.lease.token, engine.now())
        };
        let result = self.lease.send_commit(commit).await?;
        if let CommitResult::Applied { .. } = result {
            (self.snapshot.mark, self.committed_disposition) =
                (None, self.snapshot.request.and_then(|it| it.disposition));
            self.unreadable.clear();
            engine.retained.remove_originals(&self.lease.subject, finished);
            changes.notices.into_iter().for_each(|(event, notice)| telemetry::emit_notice(&event, notice));
            if schedule.is_some() {
                engine.locks.wake_dispatchers_when_unlocked(&self.lease.subject);
            }
        }
        Ok(result)
    }

    async fn read_store(&mut self, read: Read) -> Result<()> {
        let (store, subject) = (&self.engine.store, self.lease.subject.clone());
        match read {
            Read::Page(range) => {
                let page = run_with_timeout(store.list_entries(subject, range.clone(), PAGE_LIMIT)).await?;
                let last = page.last().filter(|_| PAGE_LIMIT.is_reached_by(&page)).map(StoredEntry::cursor);
                let entries = self.decode_page(&page, None)?;
                self.snapshot.entries.insert_page(range, entries, last);
            }
            Read::Entry(fingerprint) => {
                let stored = run_with_timeout(store.get_entry(subject, fingerprint)).await?;
                let entry = self.decode_page(stored.as_slice(), None)?.pop();
                self.snapshot.entries.insert_lookup(fingerprint, entry);
            }
            Read::Keys => self.snapshot.keys = Some(keys::read_keys(&self.engine, &subject).await?),
        }
        Ok(())
    }

    /// Reads the body of an entry that the snapshot has from an earlier page.
    async fn load_delivery(&mut self, entry: &DecodedEntry) -> Result<()> {
        let stored =
            run_with_timeout(self.engine.store.get_entry(self.lease.subject.clone(), entry.fingerprint)).await?;
        let stored = stored.filter(|stored| stored.id == entry.id).ok_or_else(|| self.lease.create_lost_error())?;
        self.deliveries = vec![(entry.id, codec::decode_entry(&stored, None)?.1)];
        Ok(())
    }

    fn decode_page(&mut self, page: &[StoredEntry], known: Option<(&Delivery, &Bytes)>) -> Result<Vec<DecodedEntry>> {
        if !page.is_empty() {
            self.deliveries.clear();
        }
        let mut entries = Vec::with_capacity(page.len());
        for stored in page {
            match codec::decode_entry(stored, known) {
                Ok((entry, delivery)) => self.deliveries.push((entries.push_mut(entry).id, delivery)),
                Err(error @ StoreError::NewerFormat { .. }) => return Err(error),
                Err(_) if stored.entry.sort_key == SortKey::DEAD => {}
                Err(error) => {
                    tracing::error!(
                        entry = stored.id,
                        cause = describe(&error),
                        "an inbox entry is unreadable, and is now a dead letter"
                    );
                    let (fingerprint, metadata) = (stored.entry.fingerprint, stored.entry.metadata.clone());
                    self.unreadable.retain(|update| update.fingerprint != fingerprint);
                    self.unreadable.push(EntryUpdate { fingerprint, sort_key: SortKey::DEAD, metadata });
                }
            }
        }
        Ok(entries)
    }

    async fn update_keys(&mut self, update: KeysUpdate) -> Result<()> {
        let apply_update = |keys: &mut Option<Keys>| {
            keys.iter_mut().for_each(|keys| keys.apply_update(update));
            keys.clone()
        };
        match self.run_under_lease(keys::modify_keys(&self.engine, &self.lease.subject, apply_update)).await.flatten() {
            Ok(keys) => self.snapshot.keys = Some(keys),
            // The key is then issued again, which reopens O3O's working copy and loses nothing.
            Err(error) if matches!(update, KeysUpdate::Close { .. }) => {
                tracing::warn!(cause = describe(&error), "could not retire a closed key, so it is used once more");
            }
            Err(error) => return Err(error),
        }
        self.snapshot.keys_update = None;
        Ok(())
    }

    /// Takes the body out of the execution, so that it is freed with the invocation.
    fn create_invocation(&mut self, planned: &PlannedInvocation) -> Result<Invocation> {
        let (engine, is_source) = (&self.engine, |(id, _): &mut (u64, Delivery)| *id == planned.source_entry().id);
        let (_, mut delivery) =
            self.deliveries.extract_if(.., is_source).next().expect("process_subject has loaded it");
        if let EventSource::RecoveredSave = planned.source {
            let save = delivery.recovered_save().map_err(StoreError::backend)?;
            self.deliveries.push((planned.entry.id, std::mem::replace(&mut delivery, save)));
        }
        let completion = engine.store.supports_completions().then_some((planned.entry.id, self.lease.lease.token));
        let (document_id, revision) = (planned.document_id.clone(), codec::to_public_revision(planned.revision));
        delivery.call = Some(CallFacts { document_id, revision, completion });
        Ok(Invocation {
            delivery,
            lease: self.lease.clone(),
            heartbeats: engine.heartbeats.clone(),
            task_group: self.task.group.clone(),
            handler_timeout: engine.settings.rules.handler_timeout,
            on_conflict: engine.settings.on_conflict.as_ref().filter(|_| planned.is_conflict).cloned(),
        })
    }
}
