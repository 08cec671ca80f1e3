//! Metrics, on an address of their own so that they need not be public.

use std::time::Duration;

use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;

/// In seconds. Buckets, unlike the default quantiles, can be added up across replicas.
const BUCKETS: [f64; 10] = [0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 100.0, 300.0];
/// Samples pile up until they are folded in, even if nobody scrapes.
const UPKEEP: Duration = Duration::from_secs(5);

pub async fn start(address: &str) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await?;
    let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    eprintln!("metrics on {}", listener.local_addr()?);
    let shared = recorder.clone();
    let page = async move || ([("content-type", "text/plain; version=0.0.4; charset=utf-8")], shared.render());
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/metrics", get(page))).into_future());
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP).await;
            recorder.run_upkeep();
        }
    });
    Ok(())
}
