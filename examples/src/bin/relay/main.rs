//! A sidecar that receives O3O's callbacks and forwards each event, in order, to an HTTP or HTTPS endpoint.

mod forward;
mod options;
mod prometheus;
mod routes;
mod signature;
// The core's own rules, so that a certificate counts here as it does for Postgres and downloads.
#[expect(dead_code, reason = "the core also reads roots from PEM text")]
#[path = "../../../../o3o-webhook-core/src/base/tls.rs"]
mod tls;

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use o3o_webhook_core::{Receiver, Secrets, Worker, shutdown_signal, store};
use o3o_webhook_examples::{log_to_stderr_from, serve};
use tracing::Level;

use forward::Forwarder;
use options::{Framework, Mode, Options};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    log_to_stderr_from(if options.discard { Level::WARN } else { Level::INFO });
    ensure!(
        options.concurrency.is_none() || options.mode == Mode::Inbox,
        "--concurrency needs --mode inbox: inline, each request forwards its own event"
    );
    let (secrets, target) = (Secrets::from_env()?, options.forward.as_deref().map(forward::Target::new).transpose()?);
    if let Some(address) = &options.metrics_listen {
        prometheus::start(address).await.context("cannot serve metrics on --metrics-listen")?;
    }
    let mut builder = Receiver::builder(secrets, store::open(&options.store).await?).namespace(&options.namespace);
    if let Some(seconds) = options.timeout {
        builder = builder.handler_timeout(Duration::from_secs(seconds.get().into()));
    }
    let receiver = builder.build()?;
    let forwarder = Forwarder::new(target, receiver.inbox());

    // Before the worker starts, or a port that is taken would cut its first calls off.
    let listener = serve::listen(&options.listen).await.context("cannot listen on --listen")?;
    tokio::spawn(exit_on_second_signal(shutdown_signal()));
    let worker = (options.mode == Mode::Inbox).then(|| {
        let forwarder = forwarder.clone();
        let worker = Worker::new(receiver.clone(), |delivery| forwarder.forward(delivery));
        let worker = options.concurrency.into_iter().fold(worker, |worker, most| worker.concurrency(most.get()));
        tokio::spawn(worker.run(shutdown_signal()))
    });
    let (mode, shared) = (options.mode, receiver.clone());
    match options.framework {
        Framework::Axum => serve::axum(listener, receiver, routes::axum(mode, shared, forwarder)).await?,
        Framework::Actix => {
            serve::actix(listener, receiver, move |config| routes::actix(config, mode, &shared, &forwarder)).await?;
        }
    }
    if let Some(worker) = worker {
        worker.await?;
    }
    Ok(())
}

async fn exit_on_second_signal(first: impl Future) {
    first.await;
    let second = shutdown_signal();
    eprintln!("shutting down: a second signal ends the relay at once");
    second.await;
    eprintln!("ended by a second signal: the events that were being forwarded stay in the store");
    std::process::exit(1);
}
