//! Work that outlives the request that started it.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// Runs a future in place, and moves it to a task of its own only if it is dropped unfinished.
///
/// The usual request pays for no task, and the handler keeps the request's span and task-locals.
pub(super) struct Detached<F> {
    unfinished: Option<Pin<Box<F>>>,
    spawn: fn(Pin<Box<F>>),
    /// Tells the work that nobody waits for its result any more.
    disconnected: CancellationToken,
}

impl<F: Future + 'static> Detached<F> {
    pub(super) fn new(work: impl FnOnce(CancellationToken) -> F) -> Self
    where
        F: Send,
    {
        Self::with(work, |work| drop(tokio::spawn(async { drop(work.await) })))
    }

    pub(super) fn local(work: impl FnOnce(CancellationToken) -> F) -> Self {
        Self::with(work, |work| drop(tokio::task::spawn_local(work)))
    }

    fn with(work: impl FnOnce(CancellationToken) -> F, spawn: fn(Pin<Box<F>>)) -> Self {
        let disconnected = CancellationToken::new();
        Self { unfinished: Some(Box::pin(work(disconnected.clone()))), spawn, disconnected }
    }
}

impl<F: Future> Future for Detached<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out while it runs, so that one that panics is not spawned.
        let mut work = self.unfinished.take().expect("not polled after it finished");
        let poll = work.as_mut().poll(context);
        self.unfinished = poll.is_pending().then_some(work);
        poll
    }
}

impl<F> Drop for Detached<F> {
    fn drop(&mut self) {
        if let Some(work) = self.unfinished.take()
            && Handle::try_current().is_ok()
        {
            self.disconnected.cancel();
            (self.spawn)(work);
        }
    }
}
