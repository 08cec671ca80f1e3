//! Ending a process on a signal, with no handler cancelled that could have finished.

use std::pin::pin;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::Receiver;

/// Completes on Ctrl-C or, on Unix, on the SIGTERM that a deploy sends.
///
/// It listens from the moment that it is made, which must be inside a Tokio runtime with I/O enabled.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        let listen = |kind| signal(kind).expect("a handler for SIGINT and SIGTERM can be installed");
        (listen(SignalKind::interrupt()), listen(SignalKind::terminate()))
    };
    async move {
        #[cfg(unix)]
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        #[cfg(not(unix))]
        let _ = tokio::signal::ctrl_c().await;
    }
}

impl Receiver {
    /// Runs a server until [`shutdown_signal`], then [shuts down](Self::shutdown) this receiver and its
    /// workers, and only then stops the server. It returns within 9 seconds of the signal by default.
    ///
    /// `serve` gets the future to pass to axum's `with_graceful_shutdown` or actix-web's `shutdown_signal`.
    pub async fn serve_until_signal<S, E>(&self, serve: impl FnOnce(BoxFuture<'static, ()>) -> S) -> Result<(), E>
    where
        S: IntoFuture<Output = Result<(), E>>,
    {
        let (signal, (stop_server, stopped)) = (shutdown_signal(), oneshot::channel());
        let server = pin!(serve(Box::pin(async { drop(stopped.await) })).into_future());
        let out_of_time = async {
            signal.await;
            let start = Instant::now();
            self.shutdown().await;
            let _ = stop_server.send(());
            // A server waits for every open request, even one that a stranger never finishes.
            sleep((self.0.engine.settings.shutdown_timeout / 20 * 19).saturating_sub(start.elapsed())).await;
            tracing::warn!("shutdown no longer waits for the server's open connections");
        };
        tokio::select! {
            served = server => served,
            () = out_of_time => Ok(()),
        }
    }
}
