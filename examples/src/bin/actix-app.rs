//! Runs the actix-web example on `APP_LISTEN`, or else 127.0.0.1:3000.

use o3o_webhook_actix::shutdown_signal;
use o3o_webhook_examples::{actix_app, library::Library, log_to_stderr, serve};

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    log_to_stderr();
    let library = Library::from_env()?;
    let worker = tokio::spawn(library.worker().run(shutdown_signal()));

    let listener = serve::listen(&std::env::var("APP_LISTEN").unwrap_or("127.0.0.1:3000".to_owned())).await?;
    serve::actix(listener, library.receiver.clone(), move |config| actix_app::configure(config, library.clone()))
        .await?;
    Ok(worker.await?)
}
