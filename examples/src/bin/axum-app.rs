//! Runs the axum example on `APP_LISTEN`, or else 127.0.0.1:3000.

use o3o_webhook_axum::shutdown_signal;
use o3o_webhook_examples::{axum_app, library::Library, log_to_stderr, serve};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    log_to_stderr();
    let library = Library::from_env()?;
    let worker = tokio::spawn(library.worker().run(shutdown_signal()));

    let listener = serve::listen(&std::env::var("APP_LISTEN").unwrap_or("127.0.0.1:3000".to_owned())).await?;
    serve::axum(listener, library.receiver.clone(), axum_app::app(library)).await?;
    Ok(worker.await?)
}
