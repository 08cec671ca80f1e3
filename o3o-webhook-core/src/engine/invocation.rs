//! One run of a handler, under its lease and its timeout.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;
use tracing::Instrument;

use super::conflict::ConflictHandler;
use super::handler_error::HandlerError;
use super::heartbeat::Heartbeats;
use super::lease::LeaseHandle;
use super::shutdown::TaskGroup;
use super::telemetry;
use crate::base::error_text::describe;
use crate::event::delivery::Delivery;
use crate::order::outcome::{DoubtCause, InvocationOutcome};
use crate::store::StoreError;

/// A handler that has run for this long is logged.
const SLOW_THRESHOLD: Duration = Duration::from_secs(30);

/// An invocation that the store has marked as started. It can be sent to the thread on which its handler lives.
pub(crate) struct Invocation {
    pub(crate) delivery: Delivery,
    pub(super) lease: LeaseHandle,
    pub(super) heartbeats: Arc<Heartbeats>,
    pub(super) task_group: Arc<TaskGroup>,
    pub(super) handler_timeout: Duration,
    /// Replaces the caller's handler, if the save is a conflict.
    pub(super) on_conflict: Option<ConflictHandler>,
}

pub(crate) enum InvocationResult<T, E> {
    Returned(Result<T, E>),
    /// The conflict handler returned this.
    Conflict(Result<(), HandlerError>),
    /// A panic or the handler timeout.
    Aborted(HandlerError),
    Shutdown,
    LeaseLost(StoreError),
}

impl<T, E: AsRef<HandlerError>> InvocationResult<T, E> {
    pub(crate) fn to_outcome(&self) -> InvocationOutcome {
        let cancel = |cause| InvocationOutcome::InDoubt(DoubtCause::Cancelled(cause));
        match self {
            Self::Returned(Ok(_)) | Self::Conflict(Ok(())) => InvocationOutcome::Succeeded,
            Self::Returned(Err(error)) => error.as_ref().to_outcome(),
            Self::Conflict(Err(error)) | Self::Aborted(error) => error.to_outcome(),
            Self::Shutdown => cancel("its invocation was cancelled by a shutdown".to_owned()),
            Self::LeaseLost(error) => cancel(describe(error)),
        }
    }
}

impl Invocation {
    pub(crate) async fn run_handler<T, E, F>(mut self, handler: impl FnOnce(Delivery) -> F) -> InvocationResult<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        match self.on_conflict.take() {
            None => self.supervise_handler(handler, InvocationResult::Returned).await,
            Some(it) => Box::pin(self.supervise_handler(move |save| it.call(save), InvocationResult::Conflict)).await,
        }
    }

    async fn supervise_handler<T, E, F: Future>(
        &self,
        handler: impl FnOnce(Delivery) -> F,
        wrap_output: fn(F::Output) -> InvocationResult<T, E>,
    ) -> InvocationResult<T, E> {
        let Self { delivery, handler_timeout, .. } = self;
        let abort = |cause: String| InvocationResult::Aborted(HandlerError::in_doubt(cause));
        let _timer = telemetry::start_handler_timer(delivery);
        // Pinned, or each wrapper around the handler would hold its own copy of the future.
        let running = pin!(AssertUnwindSafe(async { handler(delivery.clone()).await }).catch_unwind());
        let supervised = pin!(async {
            tokio::select! {
                biased;
                ended = timeout(*handler_timeout, running) => match ended {
                    Ok(Ok(output)) => wrap_output(output),
                    Ok(Err(panic)) => abort(format!("the handler panicked: {}", get_panic_message(&*panic))),
                    Err(_) => abort(format!("the handler exceeded handler_timeout={handler_timeout:?}")),
                },
                () = self.wait_for_cancellation() => InvocationResult::Shutdown,
            }
        });
        let result = self.heartbeats.run_under_lease(&self.lease, supervised);
        result.instrument(telemetry::create_span(delivery)).await.unwrap_or_else(InvocationResult::LeaseLost)
    }

    async fn wait_for_cancellation(&self) {
        let TaskGroup { draining, cancelled, .. } = &*self.task_group;
        if timeout(SLOW_THRESHOLD, draining.cancelled()).await.is_err() {
            telemetry::log_slow_handler(&self.delivery, SLOW_THRESHOLD);
            draining.cancelled().await;
        }
        telemetry::log_awaited_handler(&self.delivery);
        cancelled.cancelled().await;
    }
}

fn get_panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
