//! One operation in the writer's queue.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::writes::Writes;
use crate::store::error::StoreError;
use crate::store::lease::Lease;
use crate::store::subject::Subject;

/// Maximum wait for the write lock. It is below the core's timeout, so that the error is `Busy`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum JobKind {
    /// Applied even if its caller has stopped waiting. With `may_linger`, it waits briefly to share a sync.
    Write { must_sync: bool, may_linger: bool },
    /// Skipped if its caller has stopped waiting, as a lease with no holder would only block its subject.
    Lease { must_sync: bool },
    /// Applied when the file is free, even after its caller got `Busy`.
    Renewal(Subject, Lease),
    /// Checkpoints, as the process is about to exit.
    Flush,
}

impl JobKind {
    pub(super) fn must_sync(&self) -> bool {
        matches!(self, Self::Write { must_sync: true, .. } | Self::Lease { must_sync: true })
    }
}

pub(super) trait Job: Send {
    fn kind(&self) -> &JobKind;
    fn has_timed_out(&self) -> bool;
    /// Runs again if its transaction is rolled back and retried.
    fn apply(&mut self, writes: &mut Writes<'_>) -> rusqlite::Result<()>;
    /// Called once the transaction has ended, so that no caller acts on a write that is rolled back.
    fn respond(self: Box<Self>, committed: Result<(), StoreError>);
}

struct Operation<F, T> {
    kind: JobKind,
    queued_at: Instant,
    work: F,
    output: Option<T>,
    caller: oneshot::Sender<Result<T, StoreError>>,
}

/// Returns the job and the receiver of its result.
pub(super) fn create_job<T: Send + 'static>(
    kind: JobKind,
    work: impl Fn(&mut Writes<'_>) -> rusqlite::Result<T> + Send + 'static,
) -> (Box<dyn Job>, oneshot::Receiver<Result<T, StoreError>>) {
    let (caller, result) = oneshot::channel();
    (Box::new(Operation { kind, queued_at: Instant::now(), work, output: None, caller }), result)
}

impl<F: Fn(&mut Writes<'_>) -> rusqlite::Result<T> + Send, T: Send> Job for Operation<F, T> {
    fn kind(&self) -> &JobKind {
        &self.kind
    }

    fn has_timed_out(&self) -> bool {
        let timeout = if let JobKind::Renewal(_, lease) = &self.kind { lease.ttl / 16 } else { LOCK_TIMEOUT };
        self.queued_at.elapsed() >= timeout.min(LOCK_TIMEOUT)
    }

    fn apply(&mut self, writes: &mut Writes<'_>) -> rusqlite::Result<()> {
        if matches!(self.kind, JobKind::Write { .. }) || !self.caller.is_closed() {
            self.output = Some((self.work)(writes)?);
        }
        Ok(())
    }

    fn respond(self: Box<Self>, committed: Result<(), StoreError>) {
        let Self { output, caller, .. } = *self;
        if let Some(result) = committed.map(|()| output).transpose() {
            // The caller may have stopped waiting.
            let _ = caller.send(result);
        }
    }
}
